"""Draws the few opponents that are in memory at one time from all that a matchmaker has given a chance."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np
from msgspec.structs import replace

from hpcrl.core.seeds import stream
from hpcrl.league.messages import PlayerRef


def draw_lineup(
    candidates: Mapping[int, PlayerRef], player: str, size: int, seed: int, draws: int
) -> list[PlayerRef]:
    """Returns at most `size` opponents besides `player`, with shares whose means are their chances.

    `candidates` are keyed by their numbers in the league. The player keeps its exact chance, and so does an
    opponent that would fill a whole place. The other places are drawn, and one of them anew each time that
    `draws` grows by 1.
    """
    lineup = [candidate for candidate in candidates.values() if candidate.name == player]
    numbers = [number for number, candidate in candidates.items() if candidate.name != player]
    numbers.sort(key=lambda number: -candidates[number].chance)
    chances = np.array([candidates[number].chance for number in numbers])
    left = chances[::-1].cumsum()[::-1]  # the chance of each candidate and all later ones together
    exact = len(numbers) if len(numbers) <= size else 0
    while exact < min(len(numbers), size - 1) and chances[exact] * (size - exact) >= left[exact]:
        exact += 1
    lineup += [candidates[number] for number in numbers[:exact]]
    if exact == len(numbers):
        return lineup
    others, places = np.array(numbers[exact:]), size - exact
    shares: dict[int, float] = defaultdict(float)
    for place in range(places):
        # The least of exponential times, each divided by a chance, is a draw by those chances. A candidate
        # keeps its time when the chances move or others join, so the place seldom changes hands then.
        times = stream(seed, "lineup", place, (draws + place) // size).exponential(size=others.max() + 1)
        shares[int(others[(chances[exact:] / times[others]).argmax()])] += float(left[exact]) / places
    return lineup + [replace(candidates[number], chance=share) for number, share in shares.items()]
