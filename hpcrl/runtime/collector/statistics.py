"""Holds what a collector measures about its envs, and the warnings that it draws from that."""

import math

import numpy as np

from hpcrl.comm.messages import Stats
from hpcrl.config import Config
from hpcrl.envs import Envs, Spec, Step
from hpcrl.replay import PackedUnrolls

MAX_DISCARDED_SHARE = 0.1
_MIN_COLLECTIONS = 4  # before the discarded share is judged
# The bounds are checked in this many collections, and then in one of this many. It is a prime, so as not to
# follow a cycle of envs.
_BOUNDS_EVERY = 31


def discarding_warning(config: Config) -> str:
    share = math.ceil(config.cadence.unrolls / config.learner.ranks)
    setting = config.algo.setting_for(config.collector.envs * config.collector.count * config.learner.ranks)
    return (
        f"Collectors throw away over {MAX_DISCARDED_SHARE:.0%} of the steps that they simulate (see the "
        f"metric discarded_share). Choose collector.envs so that it divides {share:,}, a rank's unrolls in "
        f"an iteration, or set {setting}. For short episodes, give a vector env same-step autoreset."
    )


def out_of_bounds(spec: Spec, unrolls: PackedUnrolls) -> list[str]:
    """Returns a warning for each field whose values in the unrolls leave its bounds."""
    position = unrolls.steps["position"]
    rows = np.arange(len(position)).repeat(unrolls.length)
    return [
        f"The env gave values of {name} outside the bounds of its space. They are used as they are. If "
        "they are right, widen the space."
        for name, field in spec.inputs.items()
        if field.can_leave_bounds
        and field.leaves_bounds(unrolls.frames[name].windows(rows, position.ravel(), 1)[:, 0])
    ]


class CollectorStatistics:
    """The sums that go to a rank with the next delivery, and the warnings for the coordinator."""

    def __init__(self, config: Config, envs: Envs, warnings: list[str]) -> None:
        self._spec, self._return_weights = envs.spec, envs.return_weights
        self._unroll_steps = config.cadence.unroll_steps
        self._discarding = discarding_warning(config)
        self._stats = Stats()
        self._steps: list[Step] = []
        self._warnings = dict.fromkeys(warnings, False)  # text -> whether it has been taken
        self._collections = self._simulated = self._discarded = 0

    def on_step(self, result: Step) -> None:
        self._steps.append(result)

    def on_collected(self, unrolls: PackedUnrolls, seconds: float) -> None:
        """Adds the steps since the last call, from which the unrolls were made."""
        steps, self._steps, stats = self._steps, [], self._stats
        for step in steps:
            for key, value in step.logged:
                stats.add(f"info/{key}", value)
            for episode in step.episodes:
                if episode.may_be_partial:
                    continue
                for name, value in episode.metrics().items():
                    stats.add(name, value)
        resets = sum(int(step.skipped.sum()) for step in steps if step.skipped is not None)
        simulated = sum(len(step.reward) for step in steps) - resets
        rewards = np.concatenate([step.task_reward for step in steps]).sum(0)
        stats.add("reward_per_step", float(rewards.dot(self._return_weights)), simulated)
        stats.add("seconds/collecting", seconds)
        self._count(max(0, simulated - len(unrolls) * self._unroll_steps) if resets else 0, simulated)
        self._collections += 1
        if self._collections < _BOUNDS_EVERY or self._collections % _BOUNDS_EVERY == 0:
            self._warn(out_of_bounds(self._spec, unrolls))

    def on_discarded(self, unrolls: int) -> None:
        self._count(unrolls * self._unroll_steps, 0)

    def _count(self, discarded: int, simulated: int) -> None:
        self._stats.add("discarded_share", discarded, simulated)
        self._discarded, self._simulated = self._discarded + discarded, self._simulated + simulated
        if self._collections >= _MIN_COLLECTIONS and self._discarded > MAX_DISCARDED_SHARE * self._simulated:
            self._warn([self._discarding])

    def _warn(self, texts: list[str]) -> None:
        self._warnings = dict.fromkeys(texts, False) | self._warnings

    def take_stats(self) -> Stats:
        stats, self._stats = self._stats, Stats()
        return stats

    def take_warnings(self) -> list[str]:
        """Returns the warnings that no earlier call has returned."""
        new = [text for text, is_taken in self._warnings.items() if not is_taken]
        self._warnings |= dict.fromkeys(new, True)
        return new
