"""Who plays against the learning player, and how often."""

from typing import NamedTuple

from hpcrl.rollout.actors import Actor


class Contestant(NamedTuple):
    """One opponent of a lineup. The learning player's own entry has the very actor that it acts with."""

    name: str
    actor: Actor
    share: float  # of the matches; a lineup's shares sum to 1
