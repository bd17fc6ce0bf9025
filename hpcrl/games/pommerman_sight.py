"""This module works out what a Pommerman agent can foresee from the 9x9 cells that it sees.

A set of cells is an int with a bit for each cell, because a search then takes microseconds. The forecast
assumes that bombs stay where they are, and that nobody lays another.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

VIEW = 4  # how far an agent sees
WIDTH = 16  # bits for each row. The spare ones keep a step from wrapping round to the next row.
_NEW_FUSE, _FLAME_STEPS = 10, 3
_HORIZON = _NEW_FUSE + _FLAME_STEPS
_BYTES = (2 * VIEW + 1) * WIDTH // 8


def cell(row: int, column: int) -> int:
    """Returns the set of one cell. Its place counts from the board's corner, or in a sight from the agent."""
    return 1 << ((row + VIEW) * WIDTH + column + VIEW)


_OFFSETS = [(row, column) for row in range(-VIEW, VIEW + 1) for column in range(-VIEW, VIEW + 1)]
_SEEN = sum(cell(*offset) for offset in _OFFSETS)
_HERE = cell(0, 0)
_MOVES = [_HERE, cell(-1, 0), cell(1, 0), cell(0, -1), cell(0, 1)]  # where the first five actions lead
_NEXT = sum(_MOVES)
_NEAR = [cell(row, column) for row, column in _OFFSETS if abs(row) + abs(column) <= 3]
# Where the features lie among the bits of the sets that `Sight.features` joins.
_PICKED = np.array(
    [
        8 * _BYTES * index + one.bit_length() - 1
        for index, cells in enumerate([_NEAR] * 9 + [_MOVES] * 7)
        for one in cells
    ]
)
FEATURES = len(_PICKED) + 10


class Bomb(NamedTuple):
    fuse: int  # it explodes in this step from now
    place: int
    strength: int


class Scene(NamedTuple):
    """The whole board, as sets of cells."""

    floor: int  # all but rigid walls
    wood: int
    power_ups: int
    flames: Sequence[int]  # those that will still burn after one step, and after two
    bombs: Sequence[Bomb]
    agents: Sequence[int]  # by seat; empty for the dead


def _spread(cells: int) -> int:
    return cells | cells << 1 | cells >> 1 | cells << WIDTH | cells >> WIDTH


class Sight:
    """The part of a scene that one agent sees, centred on it, and what follows from that part."""

    def __init__(self, scene: Scene, seat: int, place: int, strength: int, has_ammo: bool) -> None:
        shift = place.bit_length() - _HERE.bit_length()
        enemies, mate = scene.agents[seat - 1] | scene.agents[seat - 3], scene.agents[seat - 2]
        self._floor, self._wood, self._power_ups, self._enemies, self._mate, *self._flames = [
            cells >> shift & _SEEN
            for cells in (scene.floor, scene.wood, scene.power_ups, enemies, mate, *scene.flames)
        ]
        bombs = [Bomb(fuse, seen, reach) for fuse, at, reach in scene.bombs if (seen := at >> shift & _SEEN)]
        self._bombs = sum(bomb.place for bomb in bombs)
        self._ground, self._strength = self._floor & ~self._wood, strength
        self._fires = self._forecast(bombs)
        self._safe = self._survivable(self._fires, self._bombs) & (~self._bombs | _HERE)
        self._fires_if_laid: list[int] = []  # stays empty unless the agent can lay a bomb and survive it
        if has_ammo and self._safe & ~self._bombs & _HERE:
            fires = self._forecast([*bombs, Bomb(_NEW_FUSE, _HERE, strength)])
            if self._survivable(fires, self._bombs | _HERE) & _HERE:
                self._fires_if_laid = fires

    def safe_actions(self) -> list[bool]:
        """Returns which actions have an effect and leave a way to survive, or all if none does."""
        safe = [self._safe & move != 0 for move in _MOVES]
        return [*safe, bool(self._fires_if_laid)] if any(safe) else [True] * 6

    def features(self) -> np.ndarray:
        """Returns `FEATURES` numbers from 0 to 1, which docs/tutorials/pommerman.md lists."""
        fires, laid, enemies, bombs = self._fires, self._fires_if_laid, self._enemies, self._bombs
        free, others = self._ground & ~bombs, enemies | self._mate
        crowd = _spread(enemies) | self._mate
        ways = [
            _way_to(self._power_ups, free & ~others),
            _way_to(self._wood, free & ~others),
            _way_to(enemies, free & ~self._mate),
            _way_to(enemies, self._floor),
        ]
        sets = [
            *(free, self._wood, bombs, enemies, self._mate, self._power_ups),
            *(_union(fires[:2]), _union(fires[:5]), _union(fires)),
            self._safe,
            self._survivable(fires, bombs | others) & ~others if others else self._safe,
            self._survivable(fires, bombs | crowd) & ~crowd if others else self._safe,
            *(cells for cells, _ in ways),
        ]
        blast = self._blast(_HERE, self._strength, self._wood) if laid else 0
        joined = b"".join([(cells & _SEEN).to_bytes(_BYTES, "little") for cells in sets])
        features = np.empty(FEATURES, np.float32)
        features[: len(_PICKED)] = np.unpackbits(np.frombuffer(joined, np.uint8), bitorder="little")[_PICKED]
        features[len(_PICKED) :] = (
            *(nearness for _, nearness in ways),
            bool(laid),
            bool(laid and (not others or self._survivable(laid, bombs | crowd | _HERE) & _HERE)),
            bool(blast & self._wood),
            bool(blast & enemies),
            self._traps_enemy(fires),
            self._traps_enemy(laid),
        )
        return features

    def _traps_enemy(self, fires: Sequence[int]) -> bool:
        threatened = self._enemies & _union(fires)
        return bool(
            threatened and threatened & ~_spread(self._survivable(fires, self._bombs | _HERE) & ~_HERE)
        )

    def _blast(self, place: int, strength: int, wood: int) -> int:
        hit = up = down = left = right = place
        floor, clear = self._floor, ~wood
        for _ in range(strength - 1):
            up, down = (up & clear) >> WIDTH & floor, (down & clear) << WIDTH & floor
            left, right = (left & clear) >> 1 & floor, (right & clear) << 1 & floor
            hit |= up | down | left | right
        return hit

    def _forecast(self, bombs: Sequence[Bomb]) -> list[int]:
        """Returns the cells that burn after each of the coming steps."""
        fires, wood, step = self._flames + [0] * (_HORIZON - len(self._flames)), self._wood, 0
        while bombs:
            step, hit = min(bombs).fuse, 0
            while due := [bomb for bomb in bombs if bomb.fuse == step or bomb.place & hit]:  # a chain
                bombs = [bomb for bomb in bombs if bomb not in due]
                for bomb in due:
                    hit |= self._blast(bomb.place, bomb.strength, wood)
            wood &= ~hit
            for later in range(step - 1, step - 1 + _FLAME_STEPS):
                fires[later] |= hit
        return fires[: step - 1 + _FLAME_STEPS]

    def _survivable(self, fires: Sequence[int], blocked: int) -> int:
        """Returns the cells from which, after the next step, one can outlive the fires.

        One may stay on a blocked cell, but not enter it.
        """
        ground = safe = self._ground
        unblocked = ~blocked
        for fire in reversed(fires):
            safe = (safe | _spread(safe & unblocked)) & ground & ~fire
        return safe


def _union(sets: Iterable[int]) -> int:
    union = 0
    for cells in sets:
        union |= cells
    return union


def _way_to(targets: int, passable: int) -> tuple[int, float]:
    """Returns the first cells of the shortest ways to a target, and 1 over their length. Both may be 0."""
    reached, earlier, length = targets, 0, 1
    while reached != earlier:
        if reached & _NEXT:
            return reached & _NEXT, 1 / length
        reached, earlier, length = reached | _spread(reached) & passable, reached, length + 1
    return 0, 0.0
