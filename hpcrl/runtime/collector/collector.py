"""The collector, which steps envs with the current policy and fills leases with the unrolls."""

import json
import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from hpcrl.comm.messages import Event, Lease, Settings, Stats, Warned, Weights
from hpcrl.config import Config
from hpcrl.config.settings import with_settings
from hpcrl.envs import Envs, Step
from hpcrl.learning.loading import guide_of, training_actor
from hpcrl.learning.teaching import TeacherStudentActor
from hpcrl.replay import PackedUnrolls
from hpcrl.rollout.actors import Acting, Actor, exploration_rungs
from hpcrl.rollout.unrolls import Rollout
from hpcrl.runtime.collector.statistics import CollectorStatistics
from hpcrl.store.rundir import RunDir


def stepping_unit(config: Config) -> int:
    """Returns the size of the groups in which a collector's envs take turns. Each lease is whole groups."""
    cadence, ranks, envs = config.cadence, config.learner.ranks, config.collector.envs
    # A collector that gets all leases of an iteration can use one collection for several of them.
    if config.collector.count == 1 and cadence.unrolls % envs == 0:
        return envs
    return math.gcd(envs, *(size for rank in range(ranks) for size in cadence.lease_sizes(rank, ranks, envs)))


class CollectorHook:
    """The part of a controller that runs in each collector."""

    def on_discard(self, collector: "Collector") -> None:
        """Is called at the start, and whenever the collector has dropped its unsent steps."""

    def on_settings(self, collector: "Collector", settings: Settings) -> None:
        """Gets a lease's settings before it is filled, if they are newer than all earlier ones."""

    def on_step(self, result: Step) -> None: ...

    def add_stats(self, stats: Stats) -> None:
        """Adds to the statistics that go to a rank with a lease's unrolls."""


class Collector:
    """The role that makes the unrolls that leases ask for. Spare ones are kept for the next lease."""

    def __init__(
        self,
        config: Config,
        envs: Envs,
        index: int,
        rng: np.random.Generator,
        code: Path,
        hooks: Sequence[CollectorHook] = (),
    ) -> None:
        """`index` is the collector's number within its group, and `code` is the run's frozen code."""
        self.envs = envs
        self.index = index
        self._config = config
        self._rng = rng
        self._hooks = hooks
        self._network = training_actor(config, envs.spec)
        self._guide = guide_of(config, envs.spec, code)
        # If this is replaced, as by a `RemoteActor`, the collector fetches no weights.
        self.policy: Actor = self._network
        self.fetch: Callable[[str], bytes] = RunDir(code.parent).read_weights  # reads stored weights by name
        self.rollout = Rollout(envs, config.cadence, rng, self._network.recorded_size, index)
        self._rung = exploration_rungs(envs.count, index, config.collector.count)
        self._takes_turns = stepping_unit(config) < config.collector.envs
        warnings = [problem.text for problem in envs.problems]
        self._statistics = CollectorStatistics(config, envs, warnings)
        self._settings = Settings()
        self.discard()

    def discard(self) -> None:
        """Drops the weights version and all unsent steps. Call it when the learners have restarted."""
        self.version = self._revision = -1
        self.player_version = 0  # of the weights
        self.drop_steps()

    def drop_steps(self) -> None:
        """Drops all unsent steps, as they were made by weights that have been replaced."""
        self._outbox: list[PackedUnrolls] = []
        self.rollout.restart()
        for hook in self._hooks:
            hook.on_discard(self)

    def take_events(self) -> list[Event]:
        """Returns the events for the coordinator that have built up since the last call."""
        return [Warned(text) for text in self._statistics.take_warnings()]

    def needs_weights(self, lease: Lease) -> bool:
        """Returns whether newer weights must be loaded before the lease can be filled."""
        if self.policy is not self._network:
            return False
        is_stale = self.version < lease.version and self._usable(lease) < lease.unrolls
        return is_stale or self.player_version < lease.player_version

    def load(self, new: Weights) -> None:
        if (new.player_version, new.version) > (self.player_version, self.version):
            self._network.load(new.data)
            self.player_version = new.player_version
            self.version = new.version

    def _usable(self, lease: Lease) -> int:
        """Returns how many unsent unrolls are recent enough for the lease."""
        return sum(len(part) for part in self._outbox if part.origin["version"][0] >= lease.oldest)

    def _apply(self, new: Settings) -> None:
        """Takes a controller's settings, unless they are older than those of an earlier lease."""
        if new.revision <= self._revision:
            return
        if new.algo != self._settings.algo:
            self._network.set_config(with_settings(self._config, json.loads(new.algo)).algo)
        if new.env != self._settings.env:
            self.envs.set_attributes(json.loads(new.env))
            if self._revision < 0:  # the episodes began without settings, or with ones that were rolled back
                self.rollout.restart(new_episodes=True)
        for hook in self._hooks:
            hook.on_settings(self, new)
        self._settings = new
        self._revision = new.revision

    def fill(self, lease: Lease) -> tuple[PackedUnrolls, Stats]:
        """Collects enough for the lease, and returns its unrolls and the statistics since the last call."""
        self._apply(lease.settings)
        if self.policy is not self._network:
            self.version = max(self.version, lease.version)
            self.player_version = max(self.player_version, lease.player_version)
        self._statistics.on_discarded(sum(map(len, self._outbox)) - self._usable(lease))
        self._outbox = [part for part in self._outbox if part.origin["version"][0] >= lease.oldest]
        while (missing := lease.unrolls - self._usable(lease)) > 0:
            self._outbox.append(self._collect(lease.env_steps, missing))
        parts, wanted = [], lease.unrolls
        while wanted:
            part = self._outbox.pop(0)
            if len(part) > wanted:
                self._outbox.insert(0, part.take(slice(wanted, None)))
                part = part.take(slice(wanted))
            parts.append(part)
            wanted -= len(part)
        stats = self._statistics.take_stats()
        for hook in self._hooks:
            hook.add_stats(stats)
        return PackedUnrolls.join(parts), stats

    def _collect(self, env_steps: int, missing: int) -> PackedUnrolls:
        started, actor, envs = time.perf_counter(), self.policy, self.envs
        if self._guide:
            actor = TeacherStudentActor(actor, self._guide, self._config.algo.guide_share)
        count = (
            min(envs.count, math.ceil(missing / envs.unit) * envs.unit) if self._takes_turns else envs.count
        )
        acting = Acting(self._rng, env_steps, self._rung)
        unrolls = self.rollout.collect(actor, acting, self.version, self._on_step, count)
        self._statistics.on_collected(unrolls, time.perf_counter() - started)
        return unrolls

    def _on_step(self, result: Step) -> None:
        self._statistics.on_step(result)
        for hook in self._hooks:
            hook.on_step(result)
