"""League training. These names are what a matchmaker of your own is written against."""

from hpcrl.league.matchmaker import Matchmaker, Review, weighted
from hpcrl.league.state import League, Player

__all__ = ["League", "Matchmaker", "Player", "Review", "weighted"]
