"""Holds the aggregator, through which the ranks agree on when to report, save and stop."""

import math
import time
from collections.abc import Sized
from typing import NamedTuple

import numpy as np

from hpcrl.comm.collective import Collective
from hpcrl.comm.messages import Event, Stats
from hpcrl.config import Config
from hpcrl.runtime.coordinator_client import CoordinatorClient

_REPORT_SECONDS = 1.0
_FIRST_SAVE_SECONDS = 10.0  # the gap then doubles, so that even a very short job saves some progress
_VOTE_SECONDS = 0.05  # the time between votes that `Aggregator.stride` aims for
# How long an urgent stop waits for the iteration to end. Slurm and Kubernetes kill after 30 s by default.
GRACE_SECONDS = 15.0


class Vote(NamedTuple):
    """The flags that the ranks agree on. Each is true if it is true on any rank."""

    waiting: bool  # the next iteration's data is not ready
    ordered: bool  # the coordinator has ordered a stop
    signalled: bool
    hurried: bool  # the stop is urgent, and the run will go on later
    overdue: bool  # an urgent stop has waited for `GRACE_SECONDS`
    out_of_time: bool
    save: bool
    report: bool
    slow: bool  # votes are too far apart, so the stride is halved
    steady: bool  # votes are far enough apart, so the stride need not grow


class Aggregator:
    """One rank's part in the group's decisions. Every rank has one, and rank 0's tells the coordinator."""

    def __init__(
        self, config: Config, ranks: Collective, coordinator: CoordinatorClient, signals: Sized
    ) -> None:
        self._config, self._ranks, self._coordinator, self._signals = config, ranks, coordinator, signals
        self.stride = 1  # updates from one vote to the next, so that quick updates do not pay for one each
        self._hurried_at = math.inf
        self.begin(0.0)

    def begin(self, seconds: float) -> None:
        """Starts the training clock at `seconds`, which is the training time of the checkpoint."""
        self._voted = self._next_report = now = time.monotonic()
        self._origin = now - seconds
        self._save_gap = min(_FIRST_SAVE_SECONDS, self._config.checkpoint.every_seconds)
        self._next_save = now + self._save_gap

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._origin

    def vote(self, *, waiting: bool = False, after_updates: bool = False) -> Vote:
        """Returns the flags of all ranks combined. With `after_updates`, it also adapts `stride`."""
        now, limit, leads = time.monotonic(), self._config.stop.seconds, self._ranks.rank == 0
        gap = now - self._voted
        if self._coordinator.orders.hurry or self._signals:
            self._hurried_at = min(self._hurried_at, now)
        mine = Vote(
            waiting=waiting,
            ordered=self._coordinator.orders.stop,
            signalled=len(self._signals) > 0,
            hurried=self._hurried_at <= now,
            overdue=now - self._hurried_at >= GRACE_SECONDS,
            out_of_time=leads and limit is not None and self.seconds >= limit,
            save=leads and now >= self._next_save,
            report=leads and now >= self._next_report,
            slow=gap > 2 * _VOTE_SECONDS,
            steady=gap > _VOTE_SECONDS / 2,
        )
        vote = Vote(*map(bool, self._ranks.max(np.array(mine, np.int8))))
        self._voted = time.monotonic()
        if after_updates:
            self.stride = max(1, self.stride // 2) if vote.slow else self.stride + (not vote.steady)
        if vote.report:
            self._next_report = now + _REPORT_SECONDS
        return vote

    def save_soon(self) -> None:
        """Makes the next vote ask for a save."""
        self._next_save = time.monotonic()

    def saved(self, *, failed: bool) -> None:
        """Schedules the next save. The gap doubles after each success, up to checkpoint.every_seconds."""
        gap = _FIRST_SAVE_SECONDS if failed else 2 * self._save_gap
        self._save_gap = min(gap, self._config.checkpoint.every_seconds)
        self._next_save = time.monotonic() + self._save_gap

    def merge(self, stats: Stats) -> Stats:
        merged = Stats()
        for part in self._ranks.gather(stats):
            merged.merge(part)
        return merged

    def tell(self, event: Event) -> None:
        """Sends the event to the coordinator on rank 0, and does nothing on the other ranks."""
        if self._ranks.rank == 0:
            self._coordinator.tell(event)
