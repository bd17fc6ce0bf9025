"""What every storage of a replay shares, and the one that keeps a rank's shard on the host, packed."""

from abc import ABC, abstractmethod
from collections.abc import Set
from typing import Any, NamedTuple, Protocol

import numpy as np

from hpcrl.core.errors import RunError
from hpcrl.replay.sumtree import SumTree
from hpcrl.replay.unrolls import PackedUnrolls

MIN_ERROR = 1e-5  # keeps every transition drawable


class Transitions(NamedTuple):
    """N transitions with n-step returns: arrays in the storage, and tensors for an algorithm."""

    observation: dict[str, Any]
    action: Any
    reward: Any  # [N, channels]: the discounted sum over up to n steps
    discount: Any  # [N]: on the value of next_observation; zero after termination
    next_observation: dict[str, Any]


class Relabel(Protocol):
    """Changes transitions as they leave the replay."""

    def observe(self, unrolls: PackedUnrolls, steps: int) -> None:
        """Sees the unrolls that are added. Their steps after the first `steps` are the overlap."""

    def __call__(
        self, ring: PackedUnrolls, rows: np.ndarray, times: np.ndarray, drawn: Transitions
    ) -> Transitions: ...


def stratified(count: int, rng: np.random.Generator) -> np.ndarray:
    """Returns a uniform number from each of the intervals [0, 1), [1, 2) and so on up to `count`."""
    return np.arange(count) + rng.random(count)


class Storage(ABC):
    """A ring buffer of unrolls with a priority for each step, as far as checkpoints need to know it.

    A step's index is its unroll's slot times `unroll_steps`, plus its time within the unroll.

    After the ring's slots come those of *pinned* unrolls, a dataset's, which are never overwritten. They are
    read like any others, and sampled apart. `len`, `added` and `held` leave them out.
    """

    def __init__(self, capacity: int, unroll_steps: int, alpha: float) -> None:
        """Creates a replay for `capacity` transitions. `alpha` is the priority exponent, and 0 is uniform."""
        self.slots = capacity // unroll_steps
        self.unroll_steps = unroll_steps
        self.added = 0  # the number of unrolls ever added; unroll number k lies in slot k % slots
        self.pinned_slots = 0  # which may be set until the first unroll is stored
        self.pinned = 0
        self._alpha = alpha

    def __len__(self) -> int:
        return len(self.held) * self.unroll_steps

    @property
    def is_prioritized(self) -> bool:
        return self._alpha > 0

    @property
    def reach(self) -> int:
        """Returns how many steps in a row can be read from any step on."""
        return self.length - self.unroll_steps + 1

    @property
    def held(self) -> range:
        """Returns the serial numbers of the unrolls that have not been overwritten."""
        return range(max(0, self.added - self.slots), self.added)

    def pinned_numbers(self, order: range) -> range:
        """Returns the serial numbers of some pinned unrolls. They are negative, and count from the end."""
        return range(order.start - self.pinned_slots, order.stop - self.pinned_slots)

    def indices(self, *, pinned: bool) -> range:
        """Returns the indices of all steps in the ring, or of all pinned ones."""
        start = self.slots * self.unroll_steps
        return range(start, start + self.pinned * self.unroll_steps) if pinned else range(len(self))

    @property
    def _all_slots(self) -> int:
        return self.slots + self.pinned_slots

    def _count_in(self, count: int, *, pinned: bool) -> range:
        """Counts new unrolls. Returns the serial numbers of the last ones, as many as are to be stored."""
        if not pinned:
            self.added += count
            return range(self.added - count, self.added)[-self.slots :]
        if self.added or self.pinned + count > self.pinned_slots:
            raise RunError(
                f"With algo.dataset_share, a replay begins with the dataset's {self.pinned_slots:,} unrolls "
                "that learn() is given first, but the algorithm adds more. Add each once, and none earlier."
            )
        self.pinned += count
        return self.pinned_numbers(range(self.pinned - count, self.pinned))

    def clear(self) -> None:
        """Empties the ring. The pinned unrolls stay."""
        self.added = 0

    def _require_alike(self, stored: Set[str], new: Set[str]) -> None:
        """Takes the names of what each step records. A batch can hold only steps that agree on those."""
        if self.pinned and (names := ", ".join(map(repr, sorted(stored ^ new)))):
            raise RunError(
                f"Live steps and those of algo.dataset cannot share a batch, as only one kind has {names}. "
                'Let explore() return only "action", or let learn() fill in what unrolls.steps lacks before '
                "it adds them to the replay."
            )

    @property
    @abstractmethod
    def length(self) -> int:
        """Returns the steps of a stored unroll, with its overlap."""

    @abstractmethod
    def add(
        self, unrolls: PackedUnrolls, priorities: np.ndarray | None = None, *, pinned: bool = False
    ) -> None:
        """Stores unrolls in place of the oldest ones, or else pins them.

        Their steps get `priorities`, [B, unroll_steps], or by default the highest priority so far.
        """

    @abstractmethod
    def unrolls(self, numbers: range) -> PackedUnrolls:
        """Returns the unrolls with the given serial numbers, which must be `held` or pinned."""

    @abstractmethod
    def priorities(self, numbers: range) -> np.ndarray:
        """Returns the priorities, [B, unroll_steps], of the unrolls with the given serial numbers."""

    @abstractmethod
    def unroll_bytes(self, numbers: range) -> float:
        """Returns about how many bytes each of the unrolls with the given serial numbers takes."""


class HostStorage(Storage):
    """A storage in the host's memory, whose images stay compressed."""

    def __init__(
        self, capacity: int, unroll_steps: int, alpha: float = 0.0, relabel: Relabel | None = None
    ) -> None:
        super().__init__(capacity, unroll_steps, alpha)
        self._relabel = relabel
        self._ring: PackedUnrolls | None = None
        self._tree = SumTree(0)
        self._top_priority = 1.0

    @property
    def length(self) -> int:
        return self.ring.length

    @property
    def ring(self) -> PackedUnrolls:
        assert self._ring is not None, "the replay is empty"
        return self._ring

    def unroll_bytes(self, numbers: range) -> float:
        return self.unrolls(numbers[-8:]).nbytes / len(numbers[-8:])

    def add(
        self, unrolls: PackedUnrolls, priorities: np.ndarray | None = None, *, pinned: bool = False
    ) -> None:
        if not len(unrolls):
            return
        if self._relabel:
            self._relabel.observe(unrolls, self.unroll_steps)
        if self._ring is None:
            self._ring = unrolls.blank(self._all_slots)
            self._tree = SumTree(self._all_slots * self.unroll_steps)
        self._require_alike(self._ring.steps.keys(), unrolls.steps.keys())
        if priorities is None or not self._alpha:
            priorities = np.full((len(unrolls), self.unroll_steps), self._top_priority)
        self._top_priority = max(self._top_priority, float(priorities.max()))
        slots = self._slots(self._count_in(len(unrolls), pinned=pinned))
        kept = slice(-len(slots), None)
        self._ring.put(slots, unrolls.take(kept))
        self._tree.set(self._leaves(slots).reshape(-1), priorities[kept].reshape(-1))

    def clear(self) -> None:
        if self.added:
            self._tree.set(np.arange(len(self)), np.zeros(len(self)))
        self._top_priority = max(1.0, float(self._tree.leaves.max(initial=0)))
        super().clear()

    def sample(
        self, count: int, rng: np.random.Generator, *, pinned: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns `count` indices of the ring's or the pinned steps, and their probabilities among those.

        Sampling is stratified: one index comes from each of `count` equal slices of the total priority.
        """
        indices, before, total = self.indices(pinned=pinned), 0.0, self._tree.total
        if self.pinned:
            of_ring = self._tree.before(self.indices(pinned=True).start)
            before, total = (of_ring, total - of_ring) if pinned else (0.0, of_ring)
        mass = stratified(count, rng) * (total / count)
        is_uniform = not self._alpha and total == len(indices)  # each of these steps has a mass of 1
        index = indices.start + mass.astype(np.int64) if is_uniform else self._tree.find(before + mass)
        index = index.clip(indices[0], indices[-1])  # against rounding
        return index, self._tree.leaves[index] / total

    def transitions(self, index: np.ndarray, n_step: int, discount: float) -> Transitions:
        """Returns the n-step transitions that begin at the given step indices."""
        rows, times = np.divmod(index, self.unroll_steps)
        span = self.ring.ends.n_step_span(rows, times, n_step, discount)
        after = np.arange(2 * len(index)) >= len(index)
        both = self.ring.observations(np.concatenate([rows, rows]), np.concatenate([times, span.last]), after)
        drawn = Transitions(
            observation={name: array[: len(index)] for name, array in both.items()},
            action=self.ring.steps["action"][rows, times],
            reward=(self.ring.steps["reward"][span.rows, span.times] * span.weights[..., None]).sum(1),
            discount=span.discount,
            next_observation={name: array[len(index) :] for name, array in both.items()},
        )
        return self._relabel(self.ring, rows, times, drawn) if self._relabel else drawn

    def sequences(self, index: np.ndarray, length: int) -> PackedUnrolls:
        """Returns the `length` steps from each of the given step indices on."""
        return self.unrolls_at(index).windows(index % self.unroll_steps, length)

    def unrolls_at(self, index: np.ndarray) -> PackedUnrolls:
        """Returns the unroll that contains each of the given step indices."""
        return self.ring.take(index // self.unroll_steps)

    def spend(self, count: int, rng: np.random.Generator) -> PackedUnrolls:
        """Draws up to `count` distinct unrolls and lowers each one's priority by 1.

        It is for a replay in which a priority is the number of uses that an unroll has left.
        """
        slots = np.unique(self.sample(count, rng)[0] // self.unroll_steps)
        leaves = self._leaves(slots).reshape(-1)
        self._tree.set(leaves, self._tree.leaves[leaves] - 1)
        return self.ring.take(slots)

    def reprioritize_unrolls(self, index: np.ndarray, errors: np.ndarray) -> None:
        """Sets the priority of every step in the unroll that contains `index[i]` from `errors[i]`."""
        steps = self._leaves(index // self.unroll_steps).reshape(-1)
        self.reprioritize(steps, errors.repeat(self.unroll_steps))

    def reprioritize(self, index: np.ndarray, errors: np.ndarray) -> None:
        """Sets the given steps' priorities to their absolute errors, plus a floor, to the power alpha."""
        # A non-finite loss ends the run; until it is noticed, the tree must stay usable.
        errors = np.nan_to_num(np.abs(errors), posinf=0.0).astype(np.float64)
        priorities = (errors + MIN_ERROR) ** self._alpha
        self._top_priority = max(self._top_priority, float(priorities.max()))
        self._tree.set(index, priorities)

    def unrolls(self, numbers: range) -> PackedUnrolls:
        return self.ring.take(self._slots(numbers))

    def priorities(self, numbers: range) -> np.ndarray:
        return self._tree.leaves[self._leaves(self._slots(numbers))]

    def _slots(self, numbers: range) -> np.ndarray:
        return np.arange(numbers.start, numbers.stop) % (self._all_slots if numbers.start < 0 else self.slots)

    def _leaves(self, slots: np.ndarray) -> np.ndarray:
        return slots[:, None] * self.unroll_steps + np.arange(self.unroll_steps)
