"""Derives independent random streams from a run's seed."""

import zlib

import numpy as np


def stream(seed: int, purpose: str, *slot: int) -> np.random.Generator:
    """Returns the generator for a purpose. The integers in `slot`, such as a rank, tell its users apart."""
    return np.random.default_rng(
        np.random.SeedSequence(seed, spawn_key=(zlib.crc32(purpose.encode()), *slot))
    )


def env_seeds(rng: np.random.Generator, count: int) -> list[int]:
    return rng.integers(2**31 - 1, size=count).tolist()  # Atari takes no larger seeds
