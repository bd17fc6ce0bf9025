"""Trains pgx's Leduc poker against itself. It needs the `pgx` extra.

A high entropy weight keeps the policy from cycling. With the `games` extra too, `hpcrl league` shows its
exploitability.
"""

config = dict(
    name="pgx-leduc-league",
    env=dict(id="pgx/leduc_holdem"),
    model=dict(hidden=[64, 64], activation="relu"),
    algo=dict(
        name="ppo",
        learning_rate=1e-3,
        learning_rate_schedule="linear",
        discount=1.0,
        entropy_weight=dict(start=0.25, end=0.1, steps=3_000_000),
        unroll_steps=8,
        batch_steps=2048 * 8,
        minibatch_size=2048,
        epochs=1,
        normalize_observations=False,
    ),
    league=dict(matchmaker="self_play", kwargs=dict(window=1), period_steps=32 * 16_384),
    learner=dict(envs=2048),
    eval=dict(every_steps=None),
    stop=dict(env_steps=6 * 32 * 16_384),
)
