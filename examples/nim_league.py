"""Learns the winning strategy of nim.py by self-play: leave a multiple of four stones."""

config = dict(
    env=dict(factory="nim:Nim"),
    model=dict(hidden=[32]),
    algo=dict(name="ppo", learning_rate=1e-2, unroll_steps=4, batch_steps=1024, minibatch_size=512, epochs=2),
    league=dict(period_steps=10_240),
    learner=dict(envs=256),
    eval=dict(episodes=256),
    stop=dict(periods=5),
)
