"""Gives the first episodes of a batched simulator random ages, so that their time-outs do not coincide."""

from collections.abc import Sequence
from typing import Any


def stagger(parts: Sequence[Any]) -> None:
    """`parts` are an env that has just been reset and its wrappers, innermost first."""

    def outermost(name: str) -> Any:
        return next((found for one in parts[::-1] if (found := getattr(one, name, None)) is not None), None)

    if callable(own := outermost("stagger")):
        own()
        return
    ages, limit = outermost("episode_length_buf"), outermost("max_episode_length")  # Isaac Lab's names
    if hasattr(ages, "copy_") and limit is not None:
        ages.copy_((ages.float().clone().uniform_() * limit).floor())
