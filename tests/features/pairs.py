"""Every pair of features, as a config for the task of toy_sides.py. Running this file writes their table."""

import itertools
from pathlib import Path
from typing import NamedTuple

from hpcrl import InputError
from hpcrl.config.fields import merged
from hpcrl.config.loading import load

PAGE = Path(__file__).parents[2] / "docs/reference/features.md"


class Feature(NamedTuple):
    meaning: str
    sections: dict


FEATURES = {
    "dataset": Feature(
        "[`algo.dataset`](../how-to/offline.md) without `algo.dataset_share`",
        dict(algo=dict(dataset="data.h5")),
    ),
    "tensor env": Feature("[`learner.envs`](../how-to/tensor-envs.md)", dict(learner=dict(envs=8))),
    "league": Feature("[A `league` section](../how-to/league.md)", dict(league=dict(period_steps=1024))),
    "team": Feature("[MAPPO, QMIX or `team_bc`](../how-to/teams.md)", {}),
    "recurrent": Feature(
        "[`model.recurrent`](../how-to/networks.md#memory)",
        dict(model=dict(recurrent=True), env=dict(kwargs=dict(hides=True))),
    ),
    "compile": Feature("[`learner.compile=True`](../how-to/compiling.md)", dict(learner=dict(compile=True))),
    "hindsight": Feature(
        "[`algo.hindsight`](../how-to/goals.md)",
        dict(algo=dict(hindsight="future", hindsight_steps=2, hindsight_share=0.5)),
    ),
    "privileged critic": Feature(
        "[`model.critic_only`](../how-to/research.md#a-privileged-critic)",
        dict(model=dict(critic_only=["secret"])),
    ),
    "callbacks": Feature(
        "[`callbacks`](../how-to/research.md#callbacks) that use `run.set` and `run.set_env`",
        dict(callbacks=["toy_sides:Enabling"], algo=dict(learning_rate=1e-12)),
    ),
    "inference server": Feature(
        "[`inference.count`](../how-to/league.md#the-inference-server)", dict(inference=dict(count=1))
    ),
    "env workers": Feature(
        "[`collector.workers`](../how-to/envs.md#kinds-of-env)", dict(collector=dict(workers=2))
    ),
    "deterministic": Feature("[`deterministic=True`](keys.md)", dict(deterministic=True)),
    "ranks": Feature(
        "[Two or more learner ranks](../explanations/design.md)", dict(learner=dict(ranks_per_node=2))
    ),
    "scheduler": Feature(
        "[`tune.scheduler`](../how-to/tuning.md)",
        dict(tune=dict(space={"algo.discount": [0.9, 0.95]}, trials=2, scheduler="asha", every_steps=256)),
    ),
}
PAIRS = list(itertools.combinations(FEATURES, 2))

_ON_POLICY = dict(unroll_steps=4, batch_steps=128, minibatch_size=64, epochs=4)
_REPLAY = dict(unroll_steps=4, batch_size=32, steps_per_update=4, warmup_steps=64, max_weights_age=16)
_Q = _REPLAY | dict(n_step=1, target_every_updates=8, epsilon=dict(steps=512))
SINGLE_AGENT = dict(ppo=_ON_POLICY, dqn=_Q, r2d2=_Q | dict(burn_in_steps=0), sac=_REPLAY)
TEAM = dict(mappo=_ON_POLICY, qmix=_Q)


def config_for(features, name):
    is_game = {"league", "team"} & set(features)
    env = "TwoSides" if is_game else "TensorSides" if "tensor env" in features else "Sides"
    config = dict(
        env=dict(factory=f"toy_sides:{env}", kwargs=dict(continuous=name == "sac")),
        algo=dict(name=name, learning_rate=3e-3, **(SINGLE_AGENT | TEAM)[name]),
        model=dict(hidden=[32]),
        eval=dict(every_steps=256, episodes=32),
        stop=dict(eval_return=1, env_steps=16_384),
    )
    for feature in features:
        config = merged(config, FEATURES[feature].sections)
    return config


def refusal(config):
    try:
        load(config)
    except InputError as error:
        return str(error).splitlines()[-1].strip()
    return None


def choice(pair):
    """Returns the config with the first algorithm that takes both features, or else why none does.

    The reason comes from an algorithm that takes each feature alone.
    """
    names = TEAM if "team" in pair else SINGLE_AGENT
    configs = [config_for(pair, name) for name in names]
    if working := [config for config in configs if not refusal(config)]:
        return working[0], None
    for name, config in zip(names, configs, strict=True):
        if not any(refusal(config_for([feature], name)) for feature in pair):
            return config, refusal(config)
    return configs[0], refusal(configs[0])


def page():
    choices = {pair: choice(pair) for pair in PAIRS}
    numbers = {feature: number for number, feature in enumerate(FEATURES, 1)}

    def cell(row, column):
        if row == column:
            return ""
        config, why = choices.get((row, column)) or choices[column, row]
        return "**no**" if why else config["algo"]["name"]

    return "\n".join(
        [
            "# Which features combine\n",
            "A cell names an algorithm with which both features work. For each such pair, a test trains that "
            "algorithm on a small task\nuntil it has the best return. Other algorithms may work too, and "
            "`hpcrl check` tells you. It refuses every pair that is marked **no**.\n",
            f"| Feature | {' | '.join(map(str, numbers.values()))} |",
            f"|---{'|---' * len(FEATURES)}|",
            *(
                f"| {numbers[row]} {row} | {' | '.join(cell(row, column) for column in FEATURES)} |"
                for row in FEATURES
            ),
            "\n| Feature | What turns it on |\n|---|---|",
            *(f"| {name} | {feature.meaning} |" for name, feature in FEATURES.items()),
            "\n## Why a pair is refused\n\n| Pair | Reason |\n|---|---|",
            *(
                f"| {' and '.join(pair)} | {why[0].upper()}{why[1:]}. |"
                for pair, (_, why) in choices.items()
                if why
            ),
            "\n`python tests/features/pairs.py` writes this page.\n",
        ]
    )


if __name__ == "__main__":
    PAGE.write_text(page())
