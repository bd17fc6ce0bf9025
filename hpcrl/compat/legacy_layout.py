"""This module holds the reader of DI-engine's older config layout.

That layout is one mapping with `coordinator`, `learner0`, `collector0` and so on at its top.
"""

import re
from collections.abc import Mapping
from typing import Any

from hpcrl.config.changes import flat

_COMMANDER = r"coordinator\.commander\."
_ENV = _COMMANDER + r"collector_cfg\.env_kwargs\."
_RENAMED = {  # the first pattern that matches gives the key in DI-engine's newer layout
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
    """Returns the values under DI-engine's newer dotted keys, and a map from each new key to its old one."""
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
