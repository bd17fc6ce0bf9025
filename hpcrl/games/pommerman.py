"""This module adapts Pommerman's team game: env=dict(factory="hpcrl.games.pommerman:Teams").

The pommerman package was written for gym 0.10 and imports Docker, Flask and a window library. Only its rules
and its rule-based agent are needed, so only those modules are loaded.
"""

import importlib
import importlib.util
import random
import sys
import types
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces

from hpcrl.core.errors import InputError
from hpcrl.games.base import Game, require_option
from hpcrl.games.pommerman_sight import FEATURES, VIEW, WIDTH, Bomb, Scene, Sight, cell
from hpcrl.rollout.actors import Bot
from hpcrl.spaces.spec import Spec

_ALIAS = "_pommerman_rules"
_INSTALL = (
    "pip install jsonmerge gym, and pip install --no-deps a clone of github.com/MultiAgentLearning/playground"
)
_KINDS, _FIRST_AGENT = 9, 10  # the number of kinds of cell, and agent 0's code
_RIGID, _WOOD, _BOMB, _FLAMES, _FIRST_POWER_UP = 1, 2, 3, 4, 6  # kinds of cell
_BOARDS = {11: (36, 36, 20), 8: (8, 8, 6)}  # by side: the numbers of rigid walls, wooden walls and power-ups
_NEAR, _NEAR_PLANES = 3, 8  # the radius and the planes of a centred view
# For the floor, wood and power-ups: whether each code on the board is one.
_IS_KIND = np.array([np.arange(14) != _RIGID, np.arange(14) == _WOOD, np.isin(np.arange(14), (6, 7, 8))])

simple_agent = Bot("simple")
"""Pommerman's rule-based SimpleAgent, to be named as an opponent."""


class _SetRandom(random.Random):
    """A seedable generator that replaces the `random` module in Pommerman's rules."""

    def sample(self, population: Any, k: int) -> list[Any]:  # type: ignore[override]
        # The rules sample from sets, which Python 3.11 and later refuse.
        return super().sample(sorted(population), k)


def _rules(name: str) -> Any:
    """Imports one module of the pommerman package without running any `__init__`."""
    if _ALIAS not in sys.modules:
        found = importlib.util.find_spec("pommerman")
        if not found:
            raise InputError(f"Pommerman is not installed, and is not on PyPI. Run {_INSTALL}.")
        if not found.submodule_search_locations:
            raise InputError(f"{found.origin} hides the pommerman package. Give that file another name.")
        for part in "", ".agents":
            sys.modules[_ALIAS + part] = package = types.ModuleType(_ALIAS + part)
            package.__path__ = [path + part.replace(".", "/") for path in found.submodule_search_locations]
    try:
        return importlib.import_module(f"{_ALIAS}.{name}")
    except ModuleNotFoundError as error:
        raise InputError(f"Pommerman needs {error.name}. Run {_INSTALL}.") from None


def _simple_agents() -> Any:
    """Imports the module of SimpleAgent, which expects its package to hold its base class."""
    _rules("agents").BaseAgent = _rules("agents.base_agent").BaseAgent
    return _rules("agents.simple_agent")


class Teams(Game):
    """Pommerman for two teams of two, in which each agent sees only the cells near it.

    The reward's channels are the result (1, 0 or -1), power-ups, dead enemies and the agent's own death.
    docs/tutorials/pommerman.md describes the arguments.
    """

    seats = ["agent_0", "agent_1", "agent_2", "agent_3"]  # noqa: RUF012
    teams = [seats[::2], seats[1::2]]  # noqa: RUF012
    bots: ClassVar[tuple[str, ...]] = ("simple",)

    def __init__(
        self,
        max_steps: int = 800,
        side: int = 11,
        observation: str = "board",
        mask_suicide: bool = False,
        sudden_death: bool = False,
    ) -> None:
        require_option("side", side, list(_BOARDS))
        require_option("observation", observation, ("board", "centred", "features"))
        require_option("mask_suicide", mask_suicide, (False, True))
        require_option("sudden_death", sudden_death, (False, True))
        self._side, self._observation = side, observation
        self._masks_suicide, self._is_sudden_death = mask_suicide, sudden_death
        self._constants, self._utility = _rules("constants"), _rules("utility")
        self._model, self._bomber = _rules("forward_model").ForwardModel, _rules("characters").Bomber
        self._max_steps, self._simple_agents = max_steps, _simple_agents()
        # The bots have their own dice, so that a seed gives the same boards whoever plays.
        self._dice, self._bots_dice = _SetRandom(0), random.Random("bots 0")
        boards: dict[str, spaces.Space] = {
            "board": spaces.Box(0, 255, (side, side, _KINDS + 6), np.uint8),
            "centred": spaces.Box(0, 1, (2 * _NEAR + 1, 2 * _NEAR + 1, _NEAR_PLANES)),
            "features": spaces.Box(0, 1, (FEATURES,)),
        }
        space: dict[str, spaces.Space] = {
            "board": boards[observation],
            "abilities": spaces.Box(0, np.inf, (8 if observation == "features" else 4,)),
        }
        if mask_suicide:
            space["action_mask"] = spaces.MultiBinary(6)
        self.spec = Spec.of(spaces.Dict(space), spaces.Discrete(6), reward_channels=4)

    def reset(self, seed: int | None) -> None:
        constants, utility, (rigid, wood, items) = self._constants, self._utility, _BOARDS[self._side]
        if seed is not None:
            self._dice.seed(seed)
            self._bots_dice.seed(f"bots {seed}")
        utility.random = self._dice
        self._board = utility.make_board(self._side, rigid, wood, 4)
        self._items = utility.make_items(self._board, items)
        self._agents = [self._bomber(seat, constants.GameType.Team) for seat in range(4)]
        for seat, agent in enumerate(self._agents):
            agent.set_start_position(tuple(np.argwhere(self._board == _FIRST_AGENT + seat)[0].tolist()))
            agent.reset()
        self._bots = [self._simple_agents.SimpleAgent() for _ in range(4)]
        self._bombs: list[Any] = []
        self._flames: list[Any] = []
        self._steps, self.to_move = 0, [0, 1, 2, 3]
        self._start_returns()
        self._padded: np.ndarray | None = None
        self._scene: Scene | None = None
        self._headings = [0] * 4  # each agent's latest action that was a step

    def observe(self, seat: int) -> tuple[Any, Any]:
        agent, mate = self._agents[seat], self._agents[(seat + 2) % 4]
        seen: dict[str, Any] = {"abilities": [agent.ammo / 4, agent.blast_strength / 4]}
        if self._masks_suicide or self._observation == "features":
            self._scene = self._scene or self._as_scene()
            sight = Sight(self._scene, seat, cell(*agent.position), agent.blast_strength, agent.ammo > 0)
        if self._masks_suicide:
            seen["action_mask"] = sight.safe_actions()
        if self._observation == "features":
            (row, column), heading = agent.position, self._headings[seat]
            seen["board"] = sight.features()
            seen["abilities"] += [row / self._side, column / self._side]
            seen["abilities"] += [heading == 1, heading == 2, heading == 3, heading == 4]
        else:
            seen["board"] = self._around(seat) if self._observation == "centred" else self._whole_board(seat)
            seen["abilities"] += [agent.can_kick, mate.is_alive]
        return seen, None

    def _as_scene(self) -> Scene:
        kinds = np.zeros((len(_IS_KIND), self._side, WIDTH), bool)
        kinds[..., : self._side] = _IS_KIND.take(self._board, 1)
        floor, wood, power_ups = (
            int.from_bytes(bits.tobytes(), "little") * cell(0, 0)
            for bits in np.packbits(kinds, -1, bitorder="little")
        )
        flames = [0, 0]
        for flame in self._flames:
            for step in range(flame.life):
                flames[step] |= cell(*map(int, flame.position))
        bombs = [Bomb(bomb.life, cell(*bomb.position), bomb.blast_strength) for bomb in self._bombs]
        agents = [cell(*agent.position) * agent.is_alive for agent in self._agents]
        return Scene(floor, wood, power_ups, flames, bombs, agents)

    def _whole_board(self, seat: int) -> np.ndarray:
        planes = np.zeros((self._side, self._side, _KINDS + 6), np.uint8)
        planes[..., :_KINDS] = 255 * (self._board[..., None] == np.arange(_KINDS))
        for other, mover in enumerate(self._agents):
            if mover.is_alive:  # the planes are for itself, its mate and its enemies
                planes[(*mover.position, _KINDS + (0, 2, 1, 2)[(other - seat) % 4])] = 255
        for bomb in self._bombs:
            planes[bomb.position][_KINDS + 3 : _KINDS + 5] = 25 * bomb.life, 25 * min(bomb.blast_strength, 10)
        for flame in self._flames:
            planes[(*flame.position, _KINDS + 5)] = 80 * (flame.life + 1)
        far = [np.abs(np.arange(self._side) - centre) > VIEW for centre in self._agents[seat].position]
        planes[far[0][:, None] | far[1]] = 255 * (np.arange(_KINDS + 6) == self._constants.Item.Fog.value)
        return planes

    def _around(self, seat: int) -> np.ndarray:
        """Returns planes for walls, wood, bombs, flames, power-ups, blasts, its own team and the enemy."""
        self._padded = self._padded_planes() if self._padded is None else self._padded
        row, column = self._agents[seat].position
        near = self._padded[row : row + 2 * _NEAR + 1, column : column + 2 * _NEAR + 1]
        planes = near[..., [0, 1, 2, 3, 4, 5, 6 + seat % 2, 7 - seat % 2]]
        for bomb in sorted(self._bombs, key=lambda bomb: -bomb.life):  # the soonest blast is written last
            if max(abs(bomb.position[0] - row), abs(bomb.position[1] - column)) > VIEW:
                continue  # its blast may reach these cells, but the fog hides it
            for ray in bomb.explode().values():
                for hit_row, hit_column in ray:
                    if max(abs(hit_row - row), abs(hit_column - column)) <= _NEAR:
                        planes[hit_row - row + _NEAR, hit_column - column + _NEAR, 5] = 1 - bomb.life / 12
                    if self._padded[hit_row + _NEAR, hit_column + _NEAR, :2].any():  # a wall of either kind
                        break
        return planes

    def _padded_planes(self) -> np.ndarray:
        board = np.full((self._side + 2 * _NEAR,) * 2, _RIGID)
        board[_NEAR:-_NEAR, _NEAR:-_NEAR] = self._board
        planes = np.zeros((*board.shape, _NEAR_PLANES), np.float32)
        planes[..., :4] = board[..., None] == [_RIGID, _WOOD, _BOMB, _FLAMES]
        planes[..., 4] = (board >= _FIRST_POWER_UP) & (board < _KINDS)
        for bomb in self._bombs:
            planes[bomb.position[0] + _NEAR, bomb.position[1] + _NEAR, 2] = 1  # an agent may stand on it
        for seat, agent in enumerate(self._agents):
            planes[agent.position[0] + _NEAR, agent.position[1] + _NEAR, 6 + seat % 2] += agent.is_alive
        return planes

    def bot_move(self, name: str, seat: int) -> Any:
        """Returns the action of the package's SimpleAgent, given what the package's team env shows it."""
        # Making all four agents' observations would take longer than the bot does.
        (seen,) = self._model().get_observations(
            self._board, [self._agents[seat]], self._bombs, self._flames,
            True, VIEW, self._constants.GameType.Team, "",
        )  # fmt: skip
        seen["alive"] = [_FIRST_AGENT + agent.agent_id for agent in self._agents if agent.is_alive]
        self._simple_agents.random = self._bots_dice
        return self._bots[seat].act(seen, None)

    def play(self, moves: Mapping[int, Any]) -> None:
        before = self._board.copy()
        self._board, self._agents, self._bombs, self._items, self._flames = self._model.step(
            [moves.get(seat, 0) for seat in range(4)],
            self._board, self._agents, self._bombs, self._items, self._flames, max_blast_strength=VIEW,
        )  # fmt: skip
        self._steps, self._padded, self._scene = self._steps + 1, None, None
        living = [seat for seat in self.to_move if self._agents[seat].is_alive]
        for seat in living:
            if _FIRST_POWER_UP <= before.item(self._agents[seat].position) < _KINDS:
                self.returns[seat, 1] += 1
            if 1 <= moves[seat] <= 4:
                self._headings[seat] = int(moves[seat])
        is_decided = len(living) < len(self.to_move) and self._score_deaths()
        # By the rules, a timeout is a tie.
        self.to_move = [] if is_decided or self._steps >= self._max_steps else living

    def _score_deaths(self) -> bool:
        """Brings the returns up to date after a death, and returns whether that ends the match."""
        alive = np.array([agent.is_alive for agent in self._agents])
        own = alive.astype(int) + np.roll(alive, 2)  # the living agents of each seat's team
        self.returns[:, 2], self.returns[:, 3] = 2 - np.roll(own, 1), ~alive
        if own.all() and not self._is_sudden_death:
            return False
        self.returns[:, 0] = np.sign(own - np.roll(own, 1))
        return True
