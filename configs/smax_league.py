"""Trains a main agent and both kinds of exploiter from the clone, with the clone as their teacher.

It is the third step of docs/tutorials/smax.md. The scripted army is the opponent in evaluations, and never
in training.
"""

from parts import smax

config = dict(
    name="smax-league",
    init_from="runs/smax-clone",
    env=smax.env,
    model=smax.model,
    algo=smax.algo,
    league=dict(
        matchmaker="exploiters",
        roles=["main", "main_exploiter", "league_exploiter"],
        kwargs=dict(
            main_exploiter_min_periods=2,
            main_exploiter_max_periods=3,
            league_exploiter_min_periods=2,
            league_exploiter_max_periods=3,
        ),
        groups=2,
        period_steps=131_072,
        cache_size=4,  # each opponent in the lineup costs a pass of its network at every move
        eval_opponent="parts.smax:army",
    ),
    learner=dict(envs=512, cpus=1),
    eval=dict(every_steps=262_144, episodes=128),
    checkpoint=dict(every_seconds=60),
    stop=dict(env_steps=9 * 131_072),  # of each group
)
