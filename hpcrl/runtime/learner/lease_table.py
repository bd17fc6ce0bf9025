"""Holds the table of one learner rank's leases."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from msgspec.structs import replace

from hpcrl.comm.messages import Lease, Stats, Weights
from hpcrl.config import Config
from hpcrl.replay import PackedUnrolls

_MIN_PATIENCE = 2.0  # the fewest seconds after which a lease may expire
_MAX_LOOKAHEAD = 1000  # iterations; each has its leases in memory
_MAX_HELD = 16  # leases of one rank with one collector; well below a socket's queue


@dataclass
class _Holder:
    """The leases that one collector holds, and the number of unrolls that they add up to."""

    leases: dict[int, float] = field(default_factory=dict)  # number -> when it was granted
    unrolls: int = 0
    suspect: bool = False  # it let a lease expire, and has been silent since


class LeaseTable:
    """One rank's record of which collector may send which unrolls, and of what has arrived.

    It has no sockets or clock. With `in_order`, lease n always goes to collector n modulo their count and
    never expires, which makes a run deterministic.
    """

    def __init__(self, config: Config, rank: int, ranks: int, *, in_order: bool) -> None:
        self.in_order = in_order  # may be switched off at any time, but not on
        self._cadence = cadence = config.cadence_for(ranks)
        self._collectors, self._envs = config.collector.count, config.collector.envs
        sizes = [cadence.lease_sizes(r, ranks, self._envs) for r in range(ranks)]
        self._sizes = sizes[rank]
        # Lease numbers run across all ranks, so the ranks spread leases evenly without communicating.
        self._first, self._stride = sum(map(len, sizes[:rank])), sum(map(len, sizes))
        self._requested = self._taken = 0  # the numbers of iterations requested and consumed
        self._open: dict[int, Lease] = {}
        self._ungranted: set[int] = set()
        self._arrived: dict[int, tuple[PackedUnrolls, Stats]] = {}
        self._holders: dict[int, _Holder] = {}
        self._weights: dict[int, Weights] = {}
        self._latest = 0
        self._patience = config.coordinator.hang_seconds
        self._turnaround: float | None = None

    def request(self, weights: Weights, env_steps: int) -> None:
        """Publishes the weights, and opens the leases of the next iteration and of the lookahead."""
        pinned = {lease.version for lease in self._open.values()} if self.in_order else set()
        self._weights = {version: self._weights[version] for version in pinned} | {weights.version: weights}
        self._latest = weights.version
        while self._requested <= self._taken + min(self._cadence.max_lag, _MAX_LOOKAHEAD):
            ahead = (self._requested - self._taken) * self._cadence.iteration_steps
            if ahead and ahead >= weights.steps_left:
                break
            for number, size in zip(self._numbers(self._requested), self._sizes, strict=True):
                self._open[number] = Lease(
                    number=number,
                    unrolls=size,
                    oldest=weights.version,
                    version=weights.version,
                    env_steps=env_steps + ahead,
                    player_version=weights.player_version,
                    turn=number // self._collectors,
                    settings=weights.settings,
                )
                self._ungranted.add(number)
            self._requested += 1

    def _numbers(self, iteration: int) -> range:
        first = iteration * self._stride + self._first
        return range(first, first + len(self._sizes))

    def _trusted(self) -> list[int]:
        return sorted(collector for collector, holder in self._holders.items() if not holder.suspect)

    @property
    def has_weights(self) -> bool:
        return bool(self._weights)

    def weights(self, version: int | None) -> Weights:
        """Returns the weights of that version if they are still kept, and otherwise the latest."""
        return self._weights.get(self._latest if version is None else version, self._weights[self._latest])

    def greet(self, collector: int, *, is_new: bool) -> None:
        """Registers a collector that reports holding no lease, and takes back any that it was granted.

        `is_new` says that this process has not greeted the rank before.
        """
        # A Hello may cross a lease in transit. Granting the lease twice only wastes work, but it would break
        # the order of a deterministic run.
        if is_new or not self.in_order:
            self._revoke(collector)
            self._holders[collector] = _Holder()

    def forget(self, collector: int) -> None:
        """Takes back the leases of a collector that now feeds other ranks."""
        self._revoke(collector)
        self._holders.pop(collector, None)

    def _revoke(self, collector: int) -> None:
        if holder := self._holders.get(collector):
            self._ungranted |= holder.leases.keys()
            holder.leases, holder.unrolls = {}, 0

    def grants(self, now: float) -> Iterator[tuple[int, Lease]]:
        """Yields (collector, lease) for each lease that should be sent now."""
        if not self.in_order:
            self._expire(now)
        trusted = self._trusted() if self._ungranted else []
        for number in sorted(self._ungranted):
            lease = self._open[number]
            collector = self._choose(lease, trusted)
            if collector is None:
                continue
            holder = self._holders[collector]
            holder.leases[number] = now
            holder.unrolls += lease.unrolls
            self._ungranted.remove(number)
            yield collector, lease if self.in_order else replace(lease, version=self._latest, turn=None)

    def _choose(self, lease: Lease, trusted: list[int]) -> int | None:
        """Returns the collector for a lease, which is the least loaded candidate, or None if it is full."""
        if self.in_order:
            collector = lease.number % self._collectors
            candidates = [collector] if collector in trusted else []
        else:
            start = lease.number % max(1, len(trusted))
            candidates = trusted[start:] + trusted[:start]
        collector = min(candidates, key=lambda one: self._holders[one].unrolls, default=-1)
        holder = self._holders.get(collector)
        has_room = holder and holder.unrolls < 2 * self._envs and len(holder.leases) < _MAX_HELD
        return collector if has_room else None

    def _expire(self, now: float) -> None:
        for collector, holder in self._holders.items():
            if holder.leases and now - min(holder.leases.values()) > self._patience:
                self._revoke(collector)
                holder.suspect = True

    def deliver(
        self, collector: int, number: int, unrolls: PackedUnrolls, now: float, stats: Stats | None = None
    ) -> bool:
        """Stores a lease's first delivery, whoever holds the lease. Returns whether it was wanted.

        The collector's `stats` count in the iteration that learns from the unrolls, however early they come.
        """
        sender = self._holders.setdefault(collector, _Holder())
        if number in sender.leases:
            self._learn_turnaround(now - sender.leases[number])
        elif sender.suspect:  # it was slow, not gone
            self._learn_turnaround(self._patience)
        sender.suspect = False
        lease = self._open.get(number)
        if not lease or len(unrolls) != lease.unrolls or unrolls.origin["version"].min() < lease.oldest:
            return False
        del self._open[number]
        self._ungranted.discard(number)
        for holder in [sender] if number in sender.leases else self._holders.values():
            if holder.leases.pop(number, None) is not None:
                holder.unrolls -= lease.unrolls
        self._arrived[number] = unrolls, stats or Stats()
        return True

    def _learn_turnaround(self, seconds: float) -> None:
        """Updates the estimate of how long a lease takes to fill, which sets when leases expire."""
        self._turnaround = max(seconds, 0.9 * (self._turnaround or 0.0) + 0.1 * seconds)
        self._patience = max(_MIN_PATIENCE, 4 * self._turnaround)

    def is_ready(self) -> bool:
        return all(number in self._arrived for number in self._numbers(self._taken))

    def take(self) -> tuple[list[PackedUnrolls], Stats]:
        """Returns the next iteration's unrolls, and the statistics that came with them."""
        parts, merged = [], Stats()
        for number in self._numbers(self._taken):
            unrolls, stats = self._arrived.pop(number)
            parts.append(unrolls)
            merged.merge(stats)
        self._taken += 1
        return parts, merged
