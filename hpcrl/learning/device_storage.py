"""Keeps one rank's shard of a replay on its device, for a rank that steps its own envs."""

import math
from collections import deque
from collections.abc import Collection
from typing import Protocol

import numpy as np
import psutil
import torch
from torch import Tensor

from hpcrl.core.errors import InputError
from hpcrl.envs import Spec
from hpcrl.learning.device_sumtree import DeviceSumTree
from hpcrl.learning.unrolls import DeviceObservations, Unrolls, most_truncations, n_step_span, where_rows
from hpcrl.models import Tensors, to_device
from hpcrl.replay import PackedUnrolls, Transitions
from hpcrl.replay.storage import MIN_ERROR, Storage, stratified

_CPU = torch.device("cpu")
_HEADROOM = 1.25  # of the room for final observations, over what the episodes so far call for
_USABLE_SHARE = 0.9  # of the free memory; updates need some too


class DeviceRelabel(Protocol):
    """Changes transitions as they leave the replay."""

    def observe(self, unrolls: Unrolls, steps: int) -> None:
        """Sees the unrolls that are added. Their steps after the first `steps` are the overlap."""

    def __call__(self, storage: "DeviceStorage", cells: Tensor, drawn: Transitions) -> Transitions: ...


class DeviceStorage(Storage):
    """A ring buffer of unrolls in tensors. It draws and reads as `HostStorage` does, with no wait for a GPU.

    A step's *cell* is its unroll's slot times the unroll's length, overlap included, plus its time. Each
    observation is stored once: what followed a step is in the next cell. Only what followed an unroll's or an
    episode's last step is kept apart, in a smaller ring of final observations. Those of pinned unrolls lie
    before that ring.
    """

    def __init__(
        self,
        capacity: int,
        unroll_steps: int,
        alpha: float,
        relabel: DeviceRelabel | None,
        spec: Spec,
        device: torch.device,
        *,
        by_uses: bool = False,
    ) -> None:
        super().__init__(capacity, unroll_steps, alpha)
        self._relabel = relabel
        self._spec = spec
        self._device = device
        # The uses that are left decide how many unrolls `spend` returns, which the host has to know.
        self._tree_device = _CPU if by_uses else device
        self._top_priority = torch.ones((), dtype=torch.float64, device=self._tree_device)
        self._length = 0
        self.steps: Tensors = {}  # each [cells, ...]
        self._seen: Tensors = {}  # the same
        self._origin: Tensors = {}  # each [slots, ...]
        self._finals: Tensors = {}  # each [pinned finals + room, ...]; see `_final_rows`
        self._pinned_finals = 0
        self._room = 0
        self._finals_added = 0
        self._batches: deque[tuple[int, int]] = deque()  # `added` after each, and its first final's number
        self._truncations = torch.zeros((), dtype=torch.int64, device=device)  # the most in any unroll
        self._read_truncations: int | None = None

    @property
    def length(self) -> int:
        return self._length

    def unroll_bytes(self, numbers: range) -> float:
        stored = [*self.steps.values(), *self._seen.values(), *self._origin.values()]
        return sum(tensor.nbytes for tensor in stored) / self._all_slots + _row_bytes(self._finals)

    def add(
        self,
        unrolls: Unrolls | PackedUnrolls,
        priorities: np.ndarray | Tensor | None = None,
        *,
        pinned: bool = False,
    ) -> None:
        if not len(unrolls):
            return
        if isinstance(unrolls, PackedUnrolls):
            unrolls = Unrolls.from_packed(unrolls, self._device)
        if self._relabel:
            self._relabel.observe(unrolls, self.unroll_steps)
        numbers = self._count_in(len(unrolls), pinned=pinned)
        if len(unrolls) > len(numbers):
            unrolls = unrolls.take(slice(-len(numbers), None))
        seen = unrolls.observations.every()
        if not self._length:
            self._allocate(unrolls, seen)
        self._require_alike(self.steps.keys(), unrolls.steps.keys())
        slots = self._slots_on(self._device, numbers)
        cells = self._cells_of(slots).flatten()
        for name, stored in self.steps.items():
            stored[cells] = unrolls.steps[name].flatten(0, 1).to(stored.dtype)
        for name, stored in self._seen.items():
            stored[cells] = seen[name]
        for name, stored in self._origin.items():
            stored[slots] = unrolls.origin[name].to(stored.dtype)
        ended = unrolls.steps["terminated"] | unrolls.steps["truncated"]
        has_final = (ended | (self._times == self._length - 1)).flatten()
        picked = has_final.nonzero()[:, 0]  # waits for their count
        finals = _select(unrolls.observations.every(after=True), picked)
        first = self._pin_finals(finals, len(picked)) if pinned else self._add_finals(finals, len(picked))
        self._final_numbers[cells] = torch.where(has_final, first + has_final.cumsum(0) - 1, -1)
        found = most_truncations(unrolls.steps["terminated"], unrolls.steps["truncated"])
        self._truncations = self._truncations.maximum(found)
        self._read_truncations = None
        if self.is_prioritized:
            self._add_priorities(numbers, priorities)

    def clear(self) -> None:
        if self._length and self.is_prioritized:
            index = torch.arange(len(self), device=self._tree_device)
            self._tree.set(index, self._top_priority.new_zeros(len(self)))
            self._top_priority = self._tree.leaves.max().clamp(min=1)
        self._batches.clear()
        self._finals_added = self._pinned_finals
        super().clear()

    def _allocate(self, unrolls: Unrolls, seen: Tensors) -> None:
        cells = self._all_slots * unrolls.length
        steps = {name: tensor.flatten(0, 1) for name, tensor in unrolls.steps.items()}
        # Each cell also has the number of its final observation, and may have a priority.
        cell_bytes = _row_bytes(steps) + _row_bytes(seen) + 8 + 8 * self.is_prioritized
        slot_bytes = _row_bytes(unrolls.origin) + _HEADROOM * _row_bytes(seen)
        self._require_room(cells * cell_bytes + self._all_slots * slot_bytes)
        self._length = unrolls.length
        self.steps = _empty(steps, cells)
        self._seen = _empty(seen, cells)
        self._origin = _empty(unrolls.origin, self._all_slots)
        self._finals = _empty(seen, 0)
        self._final_numbers = torch.empty(cells, dtype=torch.int64, device=self._device)  # -1: it has none
        self._times = torch.arange(self._length, device=self._device)
        if self.is_prioritized:
            self._tree = DeviceSumTree(self._all_slots * self.unroll_steps, self._tree_device)

    def _require_room(self, size: float) -> None:
        if size > (free := _USABLE_SHARE * _free_bytes(self._device)):
            steps = self._all_slots * self.unroll_steps
            key = "algo.replay_capacity" + " and the steps of algo.dataset together" * bool(self.pinned_slots)
            raise InputError(
                f"A replay of {steps:,} steps for each rank needs {size / 2**30:,.1f} GiB more on "
                f"{self._device}, which has room for {free / 2**30:,.1f} GiB. Lower {key} to "
                f"{int(steps * free / size):,} for each rank or less, use more ranks, or make the "
                "observations smaller."
            )

    def _pin_finals(self, finals: Tensors, count: int) -> int:
        """Returns the number of the first. All are pinned before the ring gets any."""
        self._finals = {name: torch.cat([stored, finals[name]]) for name, stored in self._finals.items()}
        self._pinned_finals += count
        self._finals_added = self._pinned_finals
        return self._finals_added - count

    def _add_finals(self, finals: Tensors, count: int) -> int:
        """Returns the number of the first."""
        self._batches.append((self.added, self._finals_added))
        while self._batches[0][0] <= self.held.start:
            self._batches.popleft()
        in_use = range(self._batches[0][1], self._finals_added)
        if (needed := len(in_use) + count) > self._room:
            self._grow_finals(math.ceil(_HEADROOM * needed * self.slots / len(self.held)), in_use)
        rows = self._final_rows(self._finals_added + torch.arange(count, device=self._device), self._room)
        for name, stored in self._finals.items():
            stored[rows] = finals[name]
        self._finals_added += count
        return self._finals_added - count

    def _final_rows(self, numbers: Tensor, room: int) -> Tensor:
        """Returns the rows of final observations. The first numbers are pinned, and the rest go round."""
        if not (pinned := self._pinned_finals):
            return numbers % room
        return torch.where(numbers < pinned, numbers.clamp(min=0), pinned + numbers % max(room, 1))

    def _grow_finals(self, room: int, in_use: range) -> None:
        self._require_room(room * _row_bytes(self._seen))
        larger = _empty(self._seen, self._pinned_finals + room)
        numbers = torch.arange(in_use.start, in_use.stop, device=self._device)
        for name, stored in self._finals.items():
            larger[name][: self._pinned_finals] = stored[: self._pinned_finals]
            if in_use:
                larger[name][self._final_rows(numbers, room)] = stored[self._final_rows(numbers, self._room)]
        self._finals = larger
        self._room = room

    def _add_priorities(self, numbers: range, priorities: np.ndarray | Tensor | None) -> None:
        leaves = self._leaves(self._slots_on(self._tree_device, numbers)).flatten()
        if priorities is None:
            self._tree.set(leaves, self._top_priority.expand(len(leaves)))
        else:
            given = to_device(priorities[-len(numbers) :], self._tree_device)
            self._set_priorities(leaves, given.to(self._top_priority).flatten())

    def _set_priorities(self, index: Tensor, priorities: Tensor) -> None:
        self._top_priority = self._top_priority.maximum(priorities.max())
        self._tree.set(index, priorities)

    def sample(self, count: int, rng: np.random.Generator, *, pinned: bool = False) -> tuple[Tensor, Tensor]:
        strata = to_device(stratified(count, rng), self._tree_device)
        indices = self.indices(pinned=pinned)
        if not self.is_prioritized:
            index = (strata * (len(indices) / count)).long().clamp_(max=len(indices) - 1)
            return index + indices.start, strata.new_full((), 1 / len(indices)).expand(count)
        before: Tensor | float = 0.0
        total = self._tree.total
        if self.pinned:
            of_ring = self._tree.before(self.indices(pinned=True).start)
            before, total = (of_ring, total - of_ring) if pinned else (0.0, of_ring)
        index = self._tree.find(before + strata * (total / count)).clamp_(indices[0], indices[-1])
        return index, self._tree.leaves[index] / total

    def transitions(self, index: np.ndarray | Tensor, n_step: int, discount: float) -> Transitions:
        cells = self._cells(index)
        steps = self.steps
        if n_step == 1:
            last = cells
            reward = steps["reward"].index_select(0, cells)
            remaining = (~steps["terminated"].index_select(0, cells)) * float(discount)
        else:
            covered = cells[:, None] + self._times[:n_step]
            span = n_step_span(steps["terminated"][covered], steps["truncated"][covered], discount)
            last = cells + span.steps - 1
            reward = (steps["reward"][covered] * span.weights[..., None]).sum(1)
            remaining = span.discount
        action = steps["action"].index_select(0, cells)
        drawn = Transitions(_select(self._seen, cells), action, reward, remaining, self.following(last))
        return self._relabel(self, cells, drawn) if self._relabel else drawn

    def following(self, cells: Tensor, fields: Collection[str] | None = None) -> Tensors:
        """Returns the observations that followed the steps in N cells, [N, ...]."""
        numbers = self._final_numbers.index_select(0, cells)
        is_final = numbers >= 0
        rows = self._final_rows(numbers, self._room)
        next_cells = cells + ~is_final
        return {
            name: where_rows(
                is_final,
                self._finals[name].index_select(0, rows),
                self._seen[name].index_select(0, next_cells),
            )
            for name in fields or self._seen
        }

    def sequences(self, index: np.ndarray | Tensor, length: int) -> Unrolls:
        cells = self._cells(index)
        origin = _select(self._origin, cells // self._length)
        begins_unroll = cells % self._length == 0
        before = _select(self.steps, (cells - 1).clamp(min=0))
        origin |= {
            "state": torch.zeros_like(origin["state"]),
            "first": torch.where(begins_unroll, origin["first"], before["terminated"] | before["truncated"]),
            "previous_action": where_rows(begins_unroll, origin["previous_action"], before["action"]),
        }
        return self._read(cells[:, None] + self._times[:length], origin)

    def unrolls_at(self, index: np.ndarray | Tensor) -> Unrolls:
        return self._whole(to_device(index, self._device) // self.unroll_steps)

    def spend(self, count: int, rng: np.random.Generator) -> Unrolls:
        slots = (self.sample(count, rng)[0] // self.unroll_steps).unique()
        leaves = self._leaves(slots).flatten()
        self._tree.set(leaves, self._tree.leaves[leaves] - 1)
        return self._whole(to_device(slots.numpy(force=True), self._device))

    def reprioritize_unrolls(self, index: np.ndarray | Tensor, errors: Tensor) -> None:
        leaves = self._leaves(to_device(index, self._device) // self.unroll_steps)
        self.reprioritize(leaves.flatten(), errors[:, None].expand_as(leaves).flatten())

    def reprioritize(self, index: np.ndarray | Tensor, errors: Tensor) -> None:
        # A non-finite loss ends the run; until it is noticed, the tree must stay usable.
        sizes = errors.detach().abs().nan_to_num(posinf=0.0).double()
        self._set_priorities(to_device(index, self._device), (sizes + MIN_ERROR) ** self._alpha)

    def unrolls(self, numbers: range) -> PackedUnrolls:
        return self._whole(self._slots_on(self._device, numbers)).packed()

    def priorities(self, numbers: range) -> np.ndarray:
        if not (self.is_prioritized and numbers):
            return np.ones((len(numbers), self.unroll_steps))
        return self._tree.leaves[self._leaves(self._slots_on(self._tree_device, numbers))].numpy(force=True)

    def _whole(self, slots: Tensor) -> Unrolls:
        return self._read(self._cells_of(slots), _select(self._origin, slots))

    def _read(self, cells: Tensor, origin: Tensors) -> Unrolls:
        """Returns the steps in the given cells, [B, T], as unrolls."""

        def by_unroll(tensors: Tensors) -> Tensors:
            return {name: tensor.unflatten(0, cells.shape) for name, tensor in tensors.items()}

        if self._read_truncations is None:  # once after each `add`, and not in each update
            self._read_truncations = int(self._truncations)
        flat = cells.flatten()
        steps = by_unroll(_select(self.steps, flat))
        observations = DeviceObservations(
            self._spec,
            by_unroll(_select(self._seen, flat)),
            by_unroll(self.following(flat)),
            torch.stack([steps["terminated"], steps["truncated"]]),
            min(self._read_truncations, cells.shape[1] - 1),
        )
        return Unrolls(steps, origin, observations)

    def _cells(self, index: np.ndarray | Tensor) -> Tensor:
        index = to_device(index, self._device)
        overlap = self._length - self.unroll_steps
        return index + index // self.unroll_steps * overlap if overlap else index

    def _cells_of(self, slots: Tensor) -> Tensor:
        return slots[:, None] * self._length + self._times

    def _slots_on(self, device: torch.device, numbers: range) -> Tensor:
        slots = self._all_slots if numbers.start < 0 else self.slots
        return torch.arange(numbers.start, numbers.stop, device=device) % slots

    def _leaves(self, slots: Tensor) -> Tensor:
        return slots[:, None] * self.unroll_steps + torch.arange(self.unroll_steps, device=slots.device)


def _free_bytes(device: torch.device) -> float:
    if device.type != "cuda":
        return psutil.virtual_memory().total
    unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + unused


def _row_bytes(tensors: Tensors) -> int:
    return sum(tensor.nbytes // len(tensor) for tensor in tensors.values())


def _empty(like: Tensors, rows: int) -> Tensors:
    return {name: tensor.new_empty(rows, *tensor.shape[1:]) for name, tensor in like.items()}


def _select(tensors: Tensors, index: Tensor) -> Tensors:
    return {name: tensor.index_select(0, index) for name, tensor in tensors.items()}
