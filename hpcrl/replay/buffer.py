"""One rank's shard of the replay: a ring of unrolls with a priority for each step."""

from typing import NamedTuple

import numpy as np

from hpcrl.envs import Arrays
from hpcrl.replay.sumtree import SumTree
from hpcrl.replay.unrolls import Unrolls

_MIN_ERROR = 1e-5  # keeps every transition drawable


class Transitions(NamedTuple):
    """N n-step transitions."""

    observation: Arrays
    action: np.ndarray
    reward: np.ndarray  # [N, channels]: the discounted sum over up to n steps
    discount: np.ndarray  # [N]: on the value of next_observation; zero after termination
    next_observation: Arrays


class Replay:
    def __init__(self, capacity: int, unroll_steps: int, alpha: float = 0.0) -> None:
        """`capacity` is in transitions. `alpha` is the priorities' exponent; 0 draws uniformly."""
        self.slots = capacity // unroll_steps
        self.unroll_steps = unroll_steps
        self.added = 0  # unrolls ever; number k lies in slot k % slots
        self._alpha = alpha
        self._ring: Unrolls | None = None
        self._tree = SumTree(self.slots * unroll_steps)
        self._top_priority = 1.0

    def __len__(self) -> int:
        return len(self.held) * self.unroll_steps

    @property
    def held(self) -> range:
        """The numbers of the unrolls that have not been overwritten."""
        return range(max(0, self.added - self.slots), self.added)

    @property
    def ring(self) -> Unrolls:
        assert self._ring is not None, "the replay is empty"
        return self._ring

    def add(self, unrolls: Unrolls, priorities: np.ndarray | None = None) -> None:
        """New steps get the highest priority so far, unless given theirs as [B, unroll_steps]."""
        if self._ring is None:
            self._ring = unrolls.blank(self.slots)
        if priorities is None or not self._alpha:
            priorities = np.full((len(unrolls), self.unroll_steps), self._top_priority)
        self._top_priority = max(self._top_priority, float(priorities.max()))
        self.added += len(unrolls)
        kept = slice(-self.slots, None)
        slots = self._slots(range(self.added - len(unrolls), self.added)[kept])
        self._ring.put(slots, unrolls.take(kept))
        self._tree.set(self._leaves(slots).reshape(-1), priorities[kept].reshape(-1))

    def sample(self, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """An index from each of `count` equal slices of the mass, and its probability in this shard."""
        total = self._tree.total
        index = self._tree.find((np.arange(count) + rng.random(count)) * (total / count))
        return index, self._tree.leaves[index] / total

    def transitions(self, index: np.ndarray, n_step: int, discount: float) -> Transitions:
        rows, times = np.divmod(index, self.unroll_steps)
        reward, remaining, last = self.ring.n_step_returns(rows, times, n_step, discount)
        after = np.arange(2 * len(index)) >= len(index)
        both = self.ring.observations(np.concatenate([rows, rows]), np.concatenate([times, last]), after)
        return Transitions(
            observation={name: array[: len(index)] for name, array in both.items()},
            action=self.ring.steps["action"][rows, times],
            reward=reward,
            discount=remaining,
            next_observation={name: array[len(index) :] for name, array in both.items()},
        )

    def unrolls_at(self, index: np.ndarray) -> Unrolls:
        """The unrolls in which these steps lie."""
        return self.ring.take(index // self.unroll_steps)

    def spend(self, count: int, rng: np.random.Generator) -> Unrolls:
        """Up to so many different unrolls, where a priority is the uses that one has left. Each loses one."""
        slots = np.unique(self.sample(count, rng)[0] // self.unroll_steps)
        leaves = self._leaves(slots).reshape(-1)
        self._tree.set(leaves, self._tree.leaves[leaves] - 1)
        return self.ring.take(slots)

    def reprioritize_unrolls(self, index: np.ndarray, errors: np.ndarray) -> None:
        """Gives each error to all steps of the unroll in which its step lies."""
        steps = self._leaves(index // self.unroll_steps).reshape(-1)
        self.reprioritize(steps, errors.repeat(self.unroll_steps))

    def reprioritize(self, index: np.ndarray, errors: np.ndarray) -> None:
        # A non-finite loss ends the run; until it is noticed, the tree must stay usable.
        errors = np.nan_to_num(np.abs(errors), posinf=0.0).astype(np.float64)
        priorities = (errors + _MIN_ERROR) ** self._alpha
        self._top_priority = max(self._top_priority, float(priorities.max()))
        self._tree.set(index, priorities)

    def unrolls(self, numbers: range) -> Unrolls:
        return self.ring.take(self._slots(numbers))

    def priorities(self, numbers: range) -> np.ndarray:
        return self._tree.leaves[: self.slots * self.unroll_steps].reshape(self.slots, -1)[
            self._slots(numbers)
        ]

    def _slots(self, numbers: range) -> np.ndarray:
        return np.arange(numbers.start, numbers.stop) % self.slots

    def _leaves(self, slots: np.ndarray) -> np.ndarray:
        return slots[:, None] * self.unroll_steps + np.arange(self.unroll_steps)
