"""Defines what a trial's controller and its learner ranks tell each other at a comparison."""

from msgspec import Struct

SEARCH = "search"  # the controller's name


class Reached(Struct, frozen=True):
    """The ranks have saved at a comparison, and wait for its verdict."""

    comparison: int
    env_steps: int
    evaluated_steps: int  # of the weights to be judged: in a league, those of the first player's last turn


class Verdict(Struct, frozen=True):
    """The order to go on after a comparison. A pruned run gets the order to stop in its place."""

    comparison: int
    snapshot: str | None = None  # the file of a parent, whose weights and optimisers replace the run's own
