"""Gives the first episodes of a batched simulator random ages, so that their time-outs do not coincide."""

from collections.abc import Sequence
from typing import Any

from hpcrl.envs.wrappers import first_attribute


def stagger(parts: Sequence[Any]) -> None:
    """`parts` are an env that has just been reset and its wrappers, innermost first."""
    outermost_first = parts[::-1]
    if callable(own := first_attribute(outermost_first, "stagger")):
        own()
        return
    ages = first_attribute(outermost_first, "episode_length_buf")  # these are Isaac Lab's names
    limit = first_attribute(outermost_first, "max_episode_length")
    if hasattr(ages, "copy_") and limit is not None:
        ages.copy_((ages.float().clone().uniform_() * limit).floor())
