"""Clones a scripted football expert with DAgger, in which the student takes a growing share of the actions.

It needs the `football` extra.
"""

from easydict import EasyDict

config = EasyDict(
    name="football-imitation",
    env=dict(factory="hpcrl.games.football:make", kwargs=dict(scenario="academy_empty_goal")),
    model=dict(channels=[16, 32, 32], hidden=[128]),
    algo=dict(
        name="bc",
        expert="hpcrl.games.football:run_and_shoot",
        batch_steps=256,
        batch_size=64,
        epochs=3,
        student_share=0.5,
        student_ramp_steps=10_000,
    ),
    collector=dict(envs=4),
    eval=dict(every_steps=4_000, episodes=10),
    stop=dict(env_steps=40_000, eval_return=0.9),
)
