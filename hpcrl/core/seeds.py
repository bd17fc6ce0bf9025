"""Derives independent random streams from a run's seed, and seeds the libraries' global generators."""

import random
import sys
import zlib
from typing import Any

import numpy as np


def stream(seed: int, purpose: str, *slot: int) -> np.random.Generator:
    """Returns the generator for a purpose. The integers in `slot`, such as a rank, tell its users apart."""
    return np.random.default_rng(
        np.random.SeedSequence(seed, spawn_key=(zlib.crc32(purpose.encode()), *slot))
    )


def env_seeds(rng: np.random.Generator, count: int) -> list[int]:
    return rng.integers(2**31 - 1, size=count).tolist()  # Atari takes no larger seeds


def child_seed(rng: np.random.Generator) -> int:
    """Returns a new seed at each call, without advancing the generator's own stream."""
    return int(rng.spawn(1)[0].integers(2**63))


def seed_globals(seed: int) -> None:
    """Seeds the global generators of `random`, NumPy and, if it is imported, torch, on a GPU in use too.

    All three are the same algorithm, so each gets a different seed.
    """
    random.seed(stream(seed, "random").bytes(16))
    np.random.seed(stream(seed, "numpy").integers(2**32, size=4))
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed(seed)


class GlobalGenerators:
    """A private state of the global generators, which holds inside each `with` block on this object.

    Each block continues where the last one ended, and leaves the outer state as it was.
    """

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._own: tuple[Any, ...] | None = None

    def __enter__(self) -> None:
        self._outer = _global_state()
        _set_global_state(*self._own) if self._own else seed_globals(self._seed)

    def __exit__(self, *_: object) -> None:
        self._own = _global_state()
        _set_global_state(*self._outer)


def _global_state() -> tuple[Any, ...]:
    torch = sys.modules.get("torch")
    of_cuda = torch.cuda.get_rng_state() if torch and torch.cuda.is_initialized() else None
    return random.getstate(), np.random.get_state(), torch.get_rng_state() if torch else None, of_cuda


def _set_global_state(of_random: Any, of_numpy: Any, of_torch: Any, of_cuda: Any) -> None:
    random.setstate(of_random)
    np.random.set_state(of_numpy)
    if of_torch is not None:
        sys.modules["torch"].set_rng_state(of_torch)
    if of_cuda is not None:
        sys.modules["torch"].cuda.set_rng_state(of_cuda)
