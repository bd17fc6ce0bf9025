"""The older layout of one mapping, with the coordinator, `learner0` and `collector0` at its top."""

import re
from collections.abc import Mapping
from typing import Any

from hpcrl.config.changes import flat

_COMMANDER = r"coordinator\.commander\."
_ENV = _COMMANDER + r"collector_cfg\.env_kwargs\."
_RENAMED = {  # the first pattern that matches gives today's name
    _COMMANDER + r"policy\.policy_type": "create.policy.type",
    _COMMANDER + r"policy\.use_cuda": "policy.cuda",
    _COMMANDER + r"policy\.learn\.train_iteration": "policy.learn.update_per_collect",
    _COMMANDER + r"policy\.learn\.algo\.(.*)": r"policy.learn.\1",
    _COMMANDER + r"policy\.(.*)": r"policy.\1",
    _COMMANDER + r"replay_buffer_cfg\.agent\.meta_maxlen": "policy.other.replay_buffer.replay_buffer_size",
    _COMMANDER + r"replay_buffer_cfg\.agent\.(.*)": r"policy.other.replay_buffer.\1",
    _COMMANDER + r"max_iterations": "policy.learn.learner.train_iterations",
    _ENV + r"env_type": "create.env.type",
    _ENV + r"eval_stop_val": "env.stop_value",
    _ENV + r"(.*)": r"env.\1",
}


def modernized(main: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """Its keys by today's dotted names, and for each the name that it had."""
    values, names = {}, {}
    for old, value in flat(main).items():
        matches = (
            match.expand(new) for pattern, new in _RENAMED.items() if (match := re.fullmatch(pattern, old))
        )
        new = next(matches, f"system.coordinator.{old}")  # what is left is about the runtime
        values[new], names[new] = value, old
    for kind, key in (
        ("learner", "learn.learner.learner_num"),
        ("collector", "collect.collector.collector_num"),
    ):
        values[f"policy.{key}"] = sum(bool(re.fullmatch(rf"{kind}\d+", name)) for name in main) or 1
        names[f"policy.{key}"] = f"{kind}N"
    return values, names
