"""Finds the episodes in an HDF5 file, checks them against the env's spaces, and reads windows of them."""

import io
import math
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import msgspec
import numpy as np

from hpcrl.core.errors import HpcrlError, InputError, require
from hpcrl.core.user_code import absolute
from hpcrl.envs import MASK, Actions, Arrays, Spec
from hpcrl.offline import layout
from hpcrl.offline.journal import JournaledFile
from hpcrl.offline.minari_spaces import recorded_action_space

_SCAN_STEPS = 1 << 20  # the number of a D4RL file's end flags that are read at a time
# The largest accepted action, where the bounds are -1 and 1. Some datasets hold actions before clipping.
_MAX_ACTION = 1.5


class Window(NamedTuple):
    """T consecutive steps of an episode. If the episode goes on, the last step counts as truncated."""

    observation: Arrays  # [T + 1, ...]
    # [T, ...]: action, reward, terminated, truncated, weight and has_next. A reward that the file does not
    # give is NaN. If the file lacks a step's next observation, has_next is False and its own is repeated.
    steps: Arrays


class EpisodeFile:
    """An open dataset file.

    In hpcrl's, Minari's and robomimic's files each episode is an HDF5 group. In D4RL's, episodes lie end to
    end in flat arrays.
    """

    def __init__(self, source: str, spec: Spec) -> None:
        self.spec, self.path = spec, _located(absolute(source))
        try:
            self._file = file = _opened(self.path)
        except OSError as error:
            cut = "truncated" in str(error)
            fix = "is truncated. Copy it again" if cut else f"is not HDF5 ({error}). Pickles are never read"
            raise InputError(f"algo.dataset: {self.path} {fix}.") from None
        if (version := file.attrs.get("hpcrl_format", 0)) > layout.FORMAT:
            raise InputError(
                f"{self.path} has format {version}, but this hpcrl reads up to {layout.FORMAT}. "
                "Upgrade hpcrl."
            )
        made = _recorded_actions(self.path, file)
        if made and not made.matches(spec.actions):
            of_env = f", of {file.attrs['env']}" if "env" in file.attrs else ""
            theirs, ours = (", ".join(map(layout.of_action, one.parts)) for one in (made, spec.actions))
            text = f"are {made}{of_env}. The env's are {spec.actions}, or have other bounds"
            if theirs != ours:
                text = f"are stored as {theirs}{of_env}. The env's need {ours}. Use the dataset's own env"
            raise self._fault("actions", text)
        is_robomimic = isinstance(file.get("data"), h5py.Group)
        prefix, folder = ("demo_", file["data"]) if is_robomimic else ("episode_", file)
        try:
            numbers = [name.removeprefix(prefix) for name in folder if name.startswith(prefix)]
        except RuntimeError as error:
            raise self._fault(
                "the list of episodes", f"is damaged ({error}). Copy or record it again"
            ) from None
        names = [
            f"{folder.name}/{prefix}{number}" for number in sorted(filter(str.isdigit, numbers), key=int)
        ]
        self._groups, self._layout = names, layout.MINARI if names else layout.D4RL
        if is_robomimic and names:
            self._layout = _robomimic_layout(file[names[0]], spec)
        if not names and not len(file):
            raise InputError(f"algo.dataset: {self.path} has no episodes. Record some.")
        self._bounds = None if names else self._flat_bounds()
        self.episodes = len(names) if self._bounds is None else len(self._bounds) - 1

    def close(self) -> None:
        self._file.close()

    def _fault(self, field: str, text: str) -> InputError:
        return InputError(f"algo.dataset: in {self.path}, {field.lstrip('/')} {text}.")

    def _array(self, group: h5py.Group, name: str) -> h5py.Dataset:
        if not isinstance(array := group.get(name), h5py.Dataset) or not array.ndim:
            nearest = next(
                one for one in (array, group.get(name.rpartition("/")[0] or "."), group) if _is_group(one)
            )
            raise self._fault(
                f"{group.name}/{name}", f"is missing. There are: {', '.join(list(nearest)[:20])}"
            )
        return array

    def _flat_bounds(self) -> np.ndarray:
        """Returns the index at which each episode of a D4RL file starts, followed by the number of steps."""
        steps = self._steps(self._file)
        ends = [np.array([0, steps])]
        timeouts = [name for name in ("timeouts", "truncations") if name in self._file]
        for name in "terminals", *timeouts:
            flags = self._array(self._file, name)
            self._require_length(flags, steps)
            ends += [
                start + 1 + np.flatnonzero(flags[start : start + _SCAN_STEPS])
                for start in range(0, steps, _SCAN_STEPS)
            ]
        return np.unique(np.concatenate(ends + ([] if timeouts else self._jumps(steps))))

    def _jumps(self, steps: int) -> list[np.ndarray]:
        """Returns the steps of a D4RL file that do not go on from the last one's next observation."""
        name = self._layout.of_field(next(iter(self.spec.inputs.values())))
        if f"next_{name}" not in self._file:
            return []
        now, following = self._file[name], self._array(self._file, f"next_{name}")
        self._require_length(following, steps)
        size, found = max(1, _SCAN_STEPS // math.prod(now.shape[1:])), []
        for start in range(1, steps, size):
            stop = min(steps, start + size)
            differs = now[start:stop] != following[start - 1 : stop - 1]
            found.append(start + np.flatnonzero(differs.reshape(stop - start, -1).any(1)))
        return found

    def _require_length(self, array: h5py.Dataset, steps: int, extra: int = 0) -> None:
        if not steps <= len(array) <= steps + extra:
            raise self._fault(array.name, f"has {len(array):,} steps, but the actions have {steps:,}")

    def _steps(self, group: h5py.Group) -> int:
        """Returns a group's number of steps, after checking its arrays against each other and the env."""
        actions = [self._array(group, layout.of_action(part)) for part in self.spec.actions.parts]
        steps = len(actions[0])
        for part, array in zip(self.spec.actions.parts, actions, strict=True):
            self._require_length(array, steps)
            if math.prod(array.shape[1:]) != math.prod(part.shape):
                raise self._fault(
                    array.name, f"has steps of shape {array.shape[1:]}, but the env's is {part.shape}"
                )
        for name, field in self.spec.fields.items():
            if name == MASK and self._layout.of_field(field) not in group:
                continue
            self._require_length(array := self._array(group, self._layout.of_field(field)), steps, extra=1)
            if array.shape[1:] != field.shape and not _is_jpeg(array, field.shape):
                raise self._fault(
                    array.name, f"has steps of shape {array.shape[1:]}, but the env's is {field.shape}"
                )
            if field.dtype == "uint8" and array.dtype.kind == "f":
                raise self._fault(array.name, f"holds {array.dtype}, but the env's holds uint8")
        for name in layout.WEIGHTS, "rewards":
            if name in group:
                self._require_length(self._array(group, name), steps)
        return steps

    def length(self, episode: int) -> int:
        """Returns the episode's number of steps. If it is a group, its arrays' shapes are also checked."""
        if self._bounds is None:
            return self._steps(self._file[self._groups[episode]])
        return int(self._bounds[episode + 1] - self._bounds[episode])

    def read(self, episode: int, start: int, stop: int) -> Window:
        """Returns an episode's steps from `start` up to but excluding `stop`, checked against the spaces."""
        spec, count = self.spec, stop - start
        group, first = self._place(episode)
        first, name = first + start, ""

        length = (
            len(group[layout.of_action(spec.actions.parts[0])])
            if self._bounds is None
            else self.length(episode)
        )
        is_last, has_next = stop == length, np.ones(count, bool)

        def values(its_name: str, extra: int = 0) -> Any:
            nonlocal name
            name = its_name
            return group[name][first : first + count + extra]

        def with_next(its_name: str) -> Any:
            array = values(its_name, extra=not (is_last and self._bounds is not None))
            following = group.get(f"next_{its_name}") if len(array) == count else array
            has_next[-1] &= following is not None or its_name.endswith(MASK)
            last = array[-1:] if following is None else following[first + count - 1 : first + count]
            return array if len(array) > count else np.concatenate([array, last])

        try:
            observation = {}
            for key, field in spec.fields.items():
                is_there = key != MASK or self._layout.of_field(field) in group
                array = (
                    with_next(self._layout.of_field(field))
                    if is_there
                    else np.ones((count + 1, *field.shape))
                )
                array = _decoded(array) if array.shape[1:] != field.shape else array
                observation[key] = spec.checked(key, array)
            action = spec.actions.from_env([values(layout.of_action(part)) for part in spec.actions.parts])
            if (
                spec.actions.is_bounded
                and spec.actions.numbers
                and np.abs(action[:, -spec.actions.numbers :]).max() > _MAX_ACTION
            ):
                raise ValueError(f"an action is far outside the env's, which are {spec.actions}")
            if MASK in observation and not spec.actions.allows(action, observation[MASK][:count]):
                raise ValueError("the mask forbids an action")
            weight = values(layout.WEIGHTS).reshape(count) if layout.WEIGHTS in group else np.ones(count)
            if not (np.isfinite(weight) & (weight >= 0)).all():
                raise ValueError("a weight is negative or not finite")
            reward = values("rewards").reshape(count, -1) if "rewards" in group else np.empty((count, 0))
            if reward.shape[1] != spec.reward_channels:
                reward = np.full((count, spec.reward_channels), np.nan)
            flags, ended = self._layout.terminations, np.arange(count) == count - 1
            terminated = ended & bool(is_last and flags in group and values(flags)[-1:].any())
        except (OSError, ValueError, TypeError, HpcrlError) as error:
            cause = str(error).replace("The env gave", "it has").partition(". Correct")[0]
            raise self._fault(
                f"{group.name}/{name}", f"is damaged or does not suit the env: {cause}"
            ) from None
        steps = dict(action=action, reward=reward.astype(np.float32), weight=weight.astype(np.float32))
        return Window(
            observation, steps | dict(terminated=terminated, truncated=ended & ~terminated, has_next=has_next)
        )

    def require_rewards(self, episode: int, rewards: np.ndarray) -> None:
        """Raises InputError unless the rewards that were read from the episode can be learned from."""
        if not np.isfinite(rewards).all():
            array, wanted = self._array(self._place(episode)[0], "rewards"), self.spec.reward_channels
            if (channels := math.prod(array.shape[1:])) != wanted:
                raise self._fault(
                    array.name, f"has {channels} numbers for each step, but the env has {wanted}"
                )
            raise self._fault(array.name, "holds a value that is not finite. Correct it")

    def terminations(self, episode: int, start: int, stop: int) -> np.ndarray:
        """Returns the file's own flag for each step. robomimic's may be set before an episode's last."""
        group, first = self._place(episode)
        flags = self._array(group, self._layout.terminations)
        self._require_length(flags, len(group[layout.of_action(self.spec.actions.parts[0])]))
        return flags[first + start : first + stop].reshape(stop - start) != 0

    def _place(self, episode: int) -> tuple[h5py.Group, int]:
        """Returns the group that holds the episode, and the index of its first step there."""
        if self._bounds is None:
            return self._file[self._groups[episode]], 0
        return self._file, int(self._bounds[episode])


def _opened(path: Path) -> h5py.File:
    storage = JournaledFile(path, "r")
    if storage.changes:  # its recording was killed while it added an episode
        return h5py.File(storage, "r")
    storage.close()
    return h5py.File(path, "r", locking=False)  # cluster file systems may lack locks


def _is_group(entry: Any) -> bool:
    return isinstance(entry, h5py.Group)


def _recorded_actions(path: Path, file: h5py.File) -> Actions | None:
    """Returns the actions of the env that made the file, if the file or Minari's metadata beside it says."""
    if "spec" in file.attrs:
        return msgspec.json.decode(file.attrs["spec"], type=Spec).actions
    space = recorded_action_space(path, file.attrs)
    return None if space is None else Actions.of(space)


def _robomimic_layout(demo: h5py.Group, spec: Spec) -> layout.Layout:
    """Returns the layout of robomimic's demos, whose observation is always a dict.

    If the env's observation is one array, a dict with one entry stands for it.
    """
    entries = list(demo["obs"]) if _is_group(demo.get("obs")) else []
    is_wrapped = len(entries) == 1 and list(spec.inputs) == ["observation"]
    return layout.ROBOMIMIC._replace(observations=f"obs/{entries[0]}") if is_wrapped else layout.ROBOMIMIC


def _located(path: Path) -> Path:
    """Returns `path` if it is a file, or else the HDF5 file in a Minari dataset's folder."""
    found = [one for one in (path, path / "main_data.hdf5", path / "data/main_data.hdf5") if one.is_file()]
    if not found:
        what = (
            "has no main_data.hdf5, as a Minari dataset in HDF5 would" if path.is_dir() else "does not exist"
        )
        raise InputError(f"algo.dataset: {path} {what}. Check the path.")
    return found[0]


def _is_jpeg(array: h5py.Dataset, shape: tuple[int, ...]) -> bool:
    """Returns whether the array holds each image as the bytes of a JPEG file, as Minari's do."""
    return (
        len(shape) > 1
        and array.ndim <= 2
        and len(array) > 0
        and np.asarray(array[0]).tobytes()[:2] == b"\xff\xd8"
    )


def _decoded(files: np.ndarray) -> np.ndarray:
    image = require("PIL.Image", "minari", "A Minari dataset of images")
    return np.stack([np.asarray(image.open(io.BytesIO(file.tobytes()), formats=["JPEG"])) for file in files])
