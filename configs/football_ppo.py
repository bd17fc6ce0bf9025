"""Trains PPO against a goalkeeper, starting from the weights of football_imitation.py."""

from easydict import EasyDict

config = EasyDict(
    name="football-ppo",
    init_from="runs/football-imitation",
    env=dict(factory="hpcrl.games.football:make", kwargs=dict(scenario="academy_run_to_score_with_keeper")),
    model=dict(channels=[16, 32, 32], hidden=[128]),
    algo=dict(
        name="ppo",
        learning_rate=1e-4,
        batch_steps=1024,
        epochs=4,
        entropy_weight=0.003,
        value_warmup_steps=4096,
    ),
    eval=dict(every_steps=50_000),
    stop=dict(env_steps=5_000_000, eval_return=0.9),
)
