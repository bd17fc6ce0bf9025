"""`SeatSteps`, which records the steps of seats that move at different times, and cuts them into unrolls."""

import numpy as np
import torch
from torch import Tensor

from hpcrl.config.algo_base import Cadence
from hpcrl.learning.unrolls import DeviceObservations, Unrolls, where_rows
from hpcrl.models import Tensors, to_device
from hpcrl.spaces.last_step import TASK_REWARD
from hpcrl.spaces.spec import Spec


class _Table:
    """Named tensors with `width` places for each env, [envs * width, ...], made when first written."""

    def __init__(self, envs: int, width: int, device: torch.device) -> None:
        self._shape = envs, width
        self._device = device
        self._tensors: Tensors = {}

    def write(self, envs: np.ndarray, places: np.ndarray, values: Tensors) -> None:
        """Writes a row of the values for each of `envs`. Places past the width all go to the last."""
        count, width = self._shape
        index = to_device(envs * width + places.clip(max=width - 1), self._device)
        for name, rows in values.items():
            if name not in self._tensors:
                self._tensors[name] = rows.new_zeros(count * width, *rows.shape[1:])
            self._tensors[name].index_copy_(0, index, rows)

    def by_env(self) -> Tensors:
        return {name: tensor.unflatten(0, self._shape) for name, tensor in self._tensors.items()}

    def shift(self, places: int) -> None:
        """Drops each env's first places. The tensors are new, so what `by_env` gave stays as it is."""
        self._tensors = {name: table.roll(-places, 1).flatten(0, 1) for name, table in self.by_env().items()}


class SeatSteps:
    """The steps of E envs, each of which is a series of seats that the learner holds, one match at a time.

    A step begins when its seat moves, and ends at the seat's next turn or with the match. An env that has all
    its steps may have to go on moving, so that another seat of its match gets its own. Such further steps
    wait for the next iteration only if the algorithm has a replay, as they come from older weights.
    """

    def __init__(self, spec: Spec, cadence: Cadence, envs: int, rounds: int, device: torch.device) -> None:
        self._spec = spec
        self._cadence = cadence
        self._rounds = rounds
        self._device = device
        self._new_steps = rounds * cadence.unroll_steps
        self._needed = self._new_steps + cadence.overlap
        may_wait = cadence.replay_capacity > 0 or cadence.overlap > 0
        self._room = self._needed + (max(8, self._new_steps) if may_wait else 0)
        width = self._room + 1  # the last place takes the steps for which there is no room
        self._seen, self._following, self._decisions = (_Table(envs, width, device) for _ in range(3))
        self._origins = _Table(envs, self._room // cadence.unroll_steps + 2, device)
        self._reward = np.zeros((envs, width, spec.reward_channels), np.float32)
        self._flags = np.zeros(
            (3, envs, width), bool
        )  # terminated, truncated, and whether `following` is set
        self.ended_steps = np.zeros(envs, np.int64)
        self.is_open = np.zeros(envs, bool)  # whether the env has begun a step that has not ended
        self._is_dropped = np.zeros(envs, bool)  # whether that step is not wanted

    @property
    def lacking(self) -> np.ndarray:
        """Returns which envs need more steps for this iteration."""
        return self.ended_steps < self._needed

    def starts_unroll(self, envs: np.ndarray) -> np.ndarray:
        return self.ended_steps[envs] % self._cadence.unroll_steps == 0

    def set_origins(self, envs: np.ndarray, origin: Tensors) -> None:
        self._origins.write(envs, self.ended_steps[envs] // self._cadence.unroll_steps, origin)

    def begin(self, envs: np.ndarray, seen: Tensors, decision: Tensors) -> None:
        self._seen.write(envs, self.ended_steps[envs], seen)
        self._decisions.write(envs, self.ended_steps[envs], decision)
        self.is_open[envs] = True

    def show(self, envs: np.ndarray, following: Tensors) -> None:
        """Gives open steps their next observation. One that gets none is followed by its own."""
        places = self._open_places(envs)
        self._following.write(envs, places, following)
        self._flags[2, envs, places] = True

    def end(
        self,
        envs: np.ndarray,
        reward: np.ndarray,
        terminated: np.ndarray | bool,
        truncated: np.ndarray | bool,
    ) -> None:
        places = self._open_places(envs)
        self._reward[envs, places] = reward
        self._flags[0, envs, places] = terminated
        self._flags[1, envs, places] = truncated
        self.ended_steps[envs] += ~self._is_dropped[envs]
        self.is_open[envs] = self._is_dropped[envs] = False

    def _open_places(self, envs: np.ndarray) -> np.ndarray:
        return np.where(
            self._is_dropped[envs] | ~self.is_open[envs], self._room, self.ended_steps[envs]
        ).clip(max=self._room)

    def cut(self, version: int, *, with_task_reward: bool) -> tuple[Unrolls, int]:
        """Returns each env's unrolls, one after another, and the number of steps that were dropped."""
        stride, length = self._cadence.unroll_steps, self._cadence.unroll_steps + self._cadence.overlap

        def windows(table: Tensor) -> Tensor:
            return (
                table[:, : self._needed].unfold(1, length, stride).movedim(-1, 2).flatten(0, 1).contiguous()
            )

        terminated, truncated, is_shown = (windows(to_device(flags, self._device)) for flags in self._flags)
        columns = {name: windows(table) for name, table in self._decisions.by_env().items()}
        columns["reward"] = windows(to_device(self._reward, self._device))
        columns |= {"terminated": terminated, "truncated": truncated}
        if with_task_reward:
            columns[TASK_REWARD] = columns["reward"].clone()
        seen = {name: windows(table) for name, table in self._seen.by_env().items()}
        following = seen | {
            name: where_rows(is_shown, windows(table), seen[name])
            for name, table in self._following.by_env().items()
        }
        origin = {
            name: table[:, : self._rounds].flatten(0, 1) for name, table in self._origins.by_env().items()
        }
        origin["version"] = torch.full_like(origin["first"], version, dtype=torch.int64)
        origin["env"] = torch.arange(len(terminated), device=self._device) // self._rounds
        observations = DeviceObservations(self._spec, seen, following, torch.stack([terminated, truncated]))
        return Unrolls(columns, origin, observations), self._shift()

    def _shift(self) -> int:
        """Makes room for the next iteration. An env that overflowed starts anew with its next move."""
        begun = self.ended_steps + (self.is_open & ~self._is_dropped)
        overflowed = begun > self._room
        for table in self._seen, self._following, self._decisions:
            table.shift(self._new_steps)
        self._origins.shift(self._rounds)
        self._reward = np.roll(self._reward, -self._new_steps, 1)
        self._flags = np.roll(self._flags, -self._new_steps, 2)
        self.ended_steps = np.where(overflowed, 0, self.ended_steps - self._new_steps)
        self._flags[2] &= np.arange(self._room + 1) < self.ended_steps[:, None]
        self._is_dropped |= overflowed & self.is_open
        return int((begun - self._needed)[overflowed].sum())
