"""This package holds league training. It exports the names that a custom matchmaker needs."""

from hpcrl.league.matchmaker import Matchmaker, Review, weighted
from hpcrl.league.state import League, Player

__all__ = ["League", "Matchmaker", "Player", "Review", "weighted"]
