"""This package holds the translation of DI-engine's policies to `algo` and `model` sections.

Every default here is DI-engine's own.
"""

from collections.abc import Callable

from hpcrl.compat.keys import Keys
from hpcrl.compat.policies import continuous, imitation, on_policy, q_learning
from hpcrl.compat.policies.shared import Policy, Setting

__all__ = ["POLICIES", "Setting"]

POLICIES: dict[str, Callable[[Keys, Setting], Policy]] = {
    "dqn": q_learning.dqn,
    "c51": q_learning.c51,
    "qrdqn": q_learning.qrdqn,
    "rainbow": q_learning.rainbow,
    "mdqn": q_learning.mdqn,
    "r2d2": q_learning.r2d2,
    "ppo": on_policy.ppo,
    "a2c": on_policy.a2c,
    "impala": on_policy.impala,
    "sac": continuous.sac,
    "ddpg": continuous.ddpg,
    "td3": continuous.td3,
    "td3_bc": continuous.td3_bc,
    "bc": imitation.bc,
    "IL": imitation.imitation,
}
