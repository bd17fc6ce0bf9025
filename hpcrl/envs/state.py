"""Saves and restores what a tensor env and its wrappers keep in `state_dict()`, such as a curriculum."""

import functools
import io
import json
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from hpcrl.core.errors import InputError
from hpcrl.core.values import decoded, encoded
from hpcrl.envs.base import Envs

MAX_BYTES = 256 << 20  # of one rank's state
_PLAIN = (int, float, str, type(None), np.bool_, np.integer, np.float16, np.float32)


class EnvState:
    """The state of one rank's env. It is false if neither the env nor a wrapper has any."""

    def __init__(self, envs: Envs) -> None:
        self._envs = envs
        self._count, self._device = envs.count, envs.device
        self._owners: dict[str, Any] = {}  # innermost first
        for part in envs.parts:
            # A wrapper may pass on the method of what it wraps.
            method = getattr(part, "state_dict", None)
            if not callable(method) or any(method == one.state_dict for one in self._owners.values()):
                continue
            name = type(getattr(method, "__self__", part)).__name__
            if not hasattr(part, "load_state_dict"):
                raise InputError(
                    f"The env's {name} has state_dict(), which checkpoints hold. Give it "
                    "load_state_dict(state) too."
                )
            while name in self._owners:
                name += "'"
            self._owners[name] = part

    def __bool__(self) -> bool:
        return bool(self._owners)

    def restore_at_resets(self) -> None:
        """Makes each reset put back the present state, or a curriculum would move on from score to score."""
        if self:
            fresh = self.save()
            self._envs.before_reset = lambda: self.load(lambda _: fresh, 1, 0)

    def save(self) -> bytes:
        """Returns the state as an .npz file. Raises InputError if that cannot hold it."""
        states = {
            name: _plain(owner.state_dict(), f"{name}.state_dict()") for name, owner in self._owners.items()
        }
        arrays: list[np.ndarray] = []

        def put_aside(array: np.ndarray) -> dict[str, int]:
            arrays.append(array)
            return {"array": len(arrays) - 1}

        form = json.dumps([self._count, encoded(states)], default=put_aside).encode()
        if (size := len(form) + sum(one.nbytes for one in arrays)) > MAX_BYTES:
            raise InputError(
                f"The state_dict() of the env's {' and '.join(states)} takes {size >> 20:,} MiB, and a "
                f"checkpoint holds {MAX_BYTES >> 20} for a rank. Leave out what the env can build again."
            )
        file = io.BytesIO()
        np.savez(file, *arrays, form=np.frombuffer(form, np.uint8))
        return file.getvalue()

    def load(self, read: Callable[[int], bytes], saved_ranks: int, rank: int) -> list[str]:
        """Restores this rank's state, where `read` gives that of a rank that saved. Returns any warnings."""
        saved = functools.cache(lambda number: self._decode(read(number)))
        count, states = saved(rank % saved_ranks)
        for name, owner in self._owners.items():
            if name not in states:
                continue
            state = states[name]
            if count != self._count:
                first = rank * self._count
                rows = np.arange(first, first + self._count) % (saved_ranks * count)
                of_ranks = [saved(number)[1][name] for number in range(saved_ranks)]
                state = _dealt(state, owner.state_dict(), of_ranks, count, rows)
            owner.load_state_dict(state)
        return [
            f"The checkpoint has no state for the env's {name}, which therefore starts anew."
            for name in self._owners
            if name not in states
        ] + [
            f"The checkpoint has a state for the env's {name}, which the env no longer takes."
            for name in states
            if name not in self._owners
        ]

    def _decode(self, data: bytes) -> tuple[int, dict[str, Any]]:
        with np.load(io.BytesIO(data), allow_pickle=False) as file:
            count, form = json.loads(
                file["form"].tobytes(), object_hook=lambda place: file[f"arr_{place['array']}"]
            )
        return count, decoded(form, self._device)


def _plain(value: Any, path: str) -> Any:
    """Returns the value in Python's own containers. Raises InputError for the first part that is no data."""
    if isinstance(value, Mapping):
        return {
            _plain(key, f"a key of {path}"): _plain(one, f"{path}[{key!r}]") for key, one in value.items()
        }
    if isinstance(value, list | tuple):
        items = [_plain(one, f"{path}[{place}]") for place, one in enumerate(value)]
        return items if isinstance(value, list) else tuple(items)
    kind = type(value).__name__
    if isinstance(value, torch.Tensor):
        try:
            encoded(value.new_zeros(0))
            return value.detach()
        except (TypeError, RuntimeError):
            kind = f"tensor of {value.dtype} and {value.layout}"
    elif isinstance(value, _PLAIN) or (isinstance(value, np.ndarray) and not value.dtype.hasobject):
        return value
    raise InputError(
        f"A checkpoint cannot hold the env's {path}, which is a {kind}. Give only tensors, arrays of "
        "numbers, numbers and strings, in dicts, lists and tuples."
    )


def _dealt(own: Any, fresh: Any, of_ranks: list[Any], count: int, rows: np.ndarray) -> Any:
    """Returns a saved state for another number of envs, which are those `rows` of all ranks' envs.

    A value has a row for each env if its length was the `count` of then, and is that of now in a `fresh` env.
    """
    if isinstance(own, dict) and isinstance(fresh, Mapping):
        return {
            key: _dealt(one, fresh.get(key), [its.get(key, one) for its in of_ranks], count, rows)
            for key, one in own.items()
        }
    if (_length(own), _length(fresh)) == (count, len(rows)):
        if isinstance(own, list | tuple):
            return type(own)(of_ranks[row // count][row % count] for row in rows)
        return (np.concatenate if isinstance(own, np.ndarray) else torch.cat)(of_ranks)[rows]
    if isinstance(own, list | tuple) and {_length(one) for one in (fresh, *of_ranks)} == {len(own)}:
        return type(own)(
            _dealt(one, fresh[place], [its[place] for its in of_ranks], count, rows)
            for place, one in enumerate(own)
        )
    return own


def _length(value: Any) -> int | None:
    return len(value) if isinstance(value, list | tuple) or len(getattr(value, "shape", ())) else None
