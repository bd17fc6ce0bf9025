"""This module adapts ViZDoom: env=dict(factory="hpcrl.games.doom:BotMatch"), `:Navigation` or `:Deathmatch`.

All three have the same screen and actions, so that each can start from another's weights.
"""

import cmath
import contextlib
import functools
import math
import os
import shlex
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import spaces

from hpcrl.core.errors import InputError, require
from hpcrl.games import loopback
from hpcrl.games.base import Game, require_option
from hpcrl.spaces.spec import Spec

_BUTTONS = ("TURN_LEFT", "TURN_RIGHT", "MOVE_FORWARD", "MOVE_LEFT", "MOVE_RIGHT", "ATTACK")
_MOVES = np.array(  # the buttons that each action holds down
    [[1, 0, 0, 0, 0, 0], [0, 1, 0, 0, 0, 0], [0, 0, 1, 0, 0, 0], [1, 0, 1, 0, 0, 0], [0, 1, 1, 0, 0, 0],
     [0, 0, 0, 1, 0, 0], [0, 0, 0, 0, 1, 0], [0, 0, 0, 0, 0, 1]]
).tolist()  # fmt: skip
_SCREEN = spaces.Box(0, 255, (60, 80, 3), np.uint8)
_SKIP = 4  # the number of tics in a step; Doom runs at 35 tics a second
_CONNECT_SECONDS, _CONNECT_ATTEMPTS = 15, 3  # all attempts together stay within coordinator.hang_seconds
_RULES = (
    "-deathmatch +sv_forcerespawn 1 +sv_noautoaim 1 +sv_respawnprotect 1 +sv_spawnfarthest 1 +sv_nocrouch 1 "
    "+viz_respawn_delay 0"
)
_FORWARD, _FIRE = 2, 7  # actions
_SIGHTINGS = ("rival_left", "rival_ahead", "rival_right")
_REWARDS = ("frags", "damage", "wounds", "ammo", "ground", "aim", "good_shots", "bad_shots", *_SIGHTINGS)
_MOST_BOTS = 15  # Doom has 16 seats
_TILE, _TILE_STEPS = 64, 175  # a tile's side in map units, and the 20 seconds after which it is new again
_AHEAD_DEGREES = 8


def _on_loopback(port: int, program: str) -> list[str]:
    """Returns the command that starts a program whose socket is at this port of the loopback interface."""
    return [sys.executable, "-I", "-S", loopback.__file__, str(port), program]


@functools.cache
def _require_loopback() -> None:
    trial = subprocess.run(
        [*_on_loopback(0, sys.executable), "-I", "-S", "-c", ""], capture_output=True, text=True, check=False
    )
    if trial.returncode:
        raise InputError(
            f"A Doom match cannot keep other hosts out here ({trial.stderr.strip()}). Run it on Linux, on "
            "x86-64 or ARM64, with a kernel that has seccomp."
        )


class _Engine:
    """A wrapper of one Doom process, which plays for one seat."""

    def __init__(self, scenario: str, arguments: str = "") -> None:
        self._library = library = require("vizdoom", "doom", "ViZDoom")
        path = Path(library.scenarios_path, f"{scenario}.cfg")
        if not path.exists():
            known = ", ".join(sorted(one.stem for one in path.parent.glob("*.cfg")))
            raise InputError(f"ViZDoom has no scenario {scenario!r}. It has: {known}.")
        # Doom makes this folder in the working directory, and fails if two processes try at once.
        with contextlib.suppress(OSError):
            Path("_vizdoom").mkdir(exist_ok=True)
        self._folder = tempfile.TemporaryDirectory()  # for the settings that Doom writes
        self.game = game = library.DoomGame()
        game.load_config(str(path))
        game.set_doom_config_path(f"{self._folder.name}/doom.ini")
        game.set_window_visible(False)
        game.set_mode(library.Mode.PLAYER)
        game.set_screen_resolution(library.ScreenResolution.RES_160X120)
        game.set_screen_format(library.ScreenFormat.RGB24)
        game.set_render_hud(False)
        game.set_available_buttons([getattr(library.Button, name) for name in _BUTTONS])
        game.add_game_args(arguments)
        self.screen = np.zeros((120, 160, 3), np.uint8)
        self.labels: list[Any] = []  # of the things on that screen, if the game was asked for them

    def keep_on_loopback(self, port: int) -> None:
        """Makes the process listen at this port of the loopback interface alone. With 0, at any free one."""
        script = Path(self._folder.name, "vizdoom")
        program = Path(self._library.__file__).with_name("vizdoom")
        command = shlex.join(_on_loopback(port, str(program)))
        script.write_bytes(os.fsencode(f'#!/bin/sh\nexec {command} "$@"\n'))
        script.chmod(0o700)
        if not os.access(script, os.X_OK):
            raise InputError(
                f"A Doom match starts through a script, but {tempfile.gettempdir()} lets none run. Set "
                "TMPDIR to a folder that does."
            )
        self.game.set_vizdoom_path(str(script))

    def start(self) -> None:
        self.game.init()

    def look(self) -> np.ndarray:
        """Returns the screen at half size. After an episode's end, it returns the last screen again."""
        if state := self.game.get_state():
            self.screen, self.labels = state.screen_buffer, state.labels
        return self.screen[::2, ::2]

    def read(self, *names: str) -> list[float]:
        return [self.game.get_game_variable(getattr(self._library.GameVariable, name)) for name in names]

    def motion(self) -> tuple[complex, complex, complex, float]:
        """Returns the player's place, velocity and direction of view, as complex numbers, and its health."""
        x, y, dx, dy, angle, health = self.read(
            "POSITION_X", "POSITION_Y", "VELOCITY_X", "VELOCITY_Y", "ANGLE", "HEALTH"
        )
        return complex(x, y), complex(dx, dy), cmath.rect(1, math.radians(angle)), max(0.0, health)

    def close(self) -> None:
        self.game.close()
        self._folder.cleanup()


class Navigation(gymnasium.Env):
    """A single-player scenario. The reward's two channels are the scenario's own and the health gained."""

    observation_space, action_space = _SCREEN, spaces.Discrete(len(_MOVES))
    reward_space = spaces.Box(-np.inf, np.inf, (2,))
    metadata = {"render_fps": 35 / _SKIP}  # noqa: RUF012

    def __init__(self, scenario: str = "health_gathering") -> None:
        self._engine = _Engine(scenario)
        self._engine.start()

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self._engine.game.set_seed(int(self.np_random.integers(2**31)))
        self._engine.game.new_episode()
        return self._engine.look(), {}

    def step(self, action: int) -> tuple[np.ndarray, Any, bool, bool, dict]:
        engine, (before,) = self._engine, self._engine.read("HEALTH")
        reward = [engine.game.make_action(_MOVES[action], _SKIP), max(0.0, engine.read("HEALTH")[0] - before)]
        truncated = engine.game.is_episode_timeout_reached()
        return engine.look(), reward, engine.game.is_episode_finished() and not truncated, truncated, {}

    def render(self) -> Any:
        return self._engine.screen

    def close(self) -> None:
        self._engine.close()


class _Status(NamedTuple):
    """The player's game variables. The first four count up through a match."""

    frags: float
    damage: float
    wounds: float
    deaths: float
    is_dead: float
    ammo: float  # -1 without a weapon
    x: float
    y: float
    degrees: float  # anticlockwise

    @classmethod
    def of(cls, engine: _Engine) -> "_Status":
        counts = engine.read("FRAGCOUNT", "DAMAGECOUNT", "DAMAGE_TAKEN", "DEATHCOUNT")
        return cls(*counts, *engine.read("DEAD", "SELECTED_WEAPON_AMMO", "POSITION_X", "POSITION_Y", "ANGLE"))


def _signed(degrees: float) -> float:
    return (degrees + 180) % 360 - 180


def _sighting(bearing: float | None) -> str | None:
    if bearing is None:
        return None
    return "rival_ahead" if abs(bearing) < _AHEAD_DEGREES else "rival_left" if bearing > 0 else "rival_right"


class BotMatch(gymnasium.Env):
    """A deathmatch of one player against Doom's built-in bots, all in one process.

    The defaults are the match that TLeague's report scores. `rewards` names the reward's channels, which
    docs/tutorials/doom.md explains. Unless the player is `armed`, the action that fires walks forward.
    """

    observation_space, action_space = _SCREEN, spaces.Discrete(len(_MOVES))
    metadata = {"render_fps": 35 / _SKIP}  # noqa: RUF012

    def __init__(
        self,
        bots: int = 7,
        seconds: float = 600.0,
        rewards: Sequence[str] = ("frags", "damage"),
        armed: bool = True,
    ) -> None:
        if bots not in range(_MOST_BOTS + 1):
            raise InputError(f"env.kwargs.bots is {bots!r}. It must be a number from 0 to {_MOST_BOTS}.")
        if not seconds > 0:
            raise InputError(f"env.kwargs.seconds is {seconds!r}. It must be above 0.")
        if not rewards or not set(rewards) <= set(_REWARDS):
            raise InputError(f"env.kwargs.rewards is {rewards!r}. It must list some of {list(_REWARDS)}.")
        _require_loopback()
        self.reward_space = spaces.Box(-np.inf, np.inf, (len(rewards),))
        self._bots, self._rewards, self._is_armed = int(bots), list(rewards), armed
        self._steps = round(seconds * 35 / _SKIP)
        self._engine = _Engine("cig", f"-host 1 {_RULES}")
        self._engine.keep_on_loopback(0)  # even a host without guests opens a socket
        self._engine.game.set_episode_timeout(0)
        self._engine.game.set_labels_buffer_enabled(True)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        game = self._engine.game
        if seed is None and game.is_running():
            game.new_episode()
            game.send_game_command("removebots")
        else:  # a deathmatch takes a seed only as its process starts
            game.close()
            game.set_seed(int(self.np_random.integers(2**31)))
            self._engine.start()
        for _ in range(self._bots):
            game.send_game_command("addbot")
        self._step, self._status = 0, _Status.of(self._engine)
        self._visits: dict[tuple[float, float], int] = {}  # the last step on each tile
        return self._engine.look(), {}

    def step(self, action: int) -> tuple[np.ndarray, Any, bool, bool, dict]:
        if action == _FIRE and not self._is_armed:
            action = _FORWARD
        before, bearing = self._status, self._bearing()
        self._engine.game.make_action(_MOVES[action], _SKIP)
        self._step, self._status = self._step + 1, _Status.of(self._engine)
        screen = self._engine.look()
        channels = self._channels(before, bearing, is_shot=action == _FIRE)
        reward = np.array([channels[name] for name in self._rewards], float)
        is_over = self._step >= self._steps
        return screen, reward, False, is_over, self._scoreboard() if is_over else {}

    def _channels(self, before: _Status, bearing: float | None, *, is_shot: bool) -> dict[str, float]:
        """Returns each reward of the step that began with this status and this bearing of a rival."""
        after = self._status
        is_same_life = before.deaths == after.deaths and not before.is_dead  # a new life starts elsewhere
        was, now = _sighting(bearing), _sighting(self._bearing())
        turn = _signed(after.degrees - before.degrees)
        return {
            "frags": after.frags - before.frags,
            "damage": after.damage - before.damage,
            "wounds": after.wounds - before.wounds,
            "ammo": max(0, after.ammo - before.ammo) if is_same_life and before.ammo >= 0 else 0,
            "ground": self._enter_tile() and is_same_life,
            "aim": abs(bearing) - abs(bearing - turn) if is_same_life and bearing is not None else 0,
            "good_shots": is_shot and was == "rival_ahead" and before.ammo > 0,
            "bad_shots": is_shot and was != "rival_ahead",
            # A sum of later changes tells the present state, so a critic of these must learn to spot rivals.
            **{name: (now == name) - (was == name) for name in _SIGHTINGS},
        }

    def _scoreboard(self) -> dict[str, float]:
        frags = self._engine.game.get_server_state().players_frags[1 : 1 + self._bots]
        return {"deaths": self._status.deaths, "best_bot_frags": max(frags, default=0)}

    def _bearing(self) -> float | None:
        """Returns the degrees to the left of the rival nearest the screen's middle, if one is in view."""
        me, rivals = self._status, [one for one in self._engine.labels if one.object_category == "Player"]
        angles = [math.atan2(one.object_position_y - me.y, one.object_position_x - me.x) for one in rivals]
        bearings = [_signed(math.degrees(angle) - me.degrees) for angle in angles]
        return min(bearings, key=abs, default=None)

    def _enter_tile(self) -> bool:
        """Notes where the player stands, and returns whether it has not been there lately."""
        tile = self._status.x // _TILE, self._status.y // _TILE
        is_new = self._step - self._visits.get(tile, -_TILE_STEPS) > _TILE_STEPS
        self._visits[tile] = self._step
        return is_new

    def render(self) -> Any:
        return self._engine.screen

    def close(self) -> None:
        self._engine.close()


class Deathmatch(Game):
    """A free-for-all over the loopback network. The reward's two channels are frags and damage dealt.

    `observation` is "pixels", or "positions" of the player and its nearest rival, even behind a wall.
    """

    def __init__(
        self, players: int = 2, scenario: str = "cig", seconds: float = 60.0, observation: str = "pixels"
    ) -> None:
        require_option("observation", observation, ("pixels", "positions"))
        _require_loopback()
        self._has_pixels = observation == "pixels"
        self.seats = [f"player_{seat}" for seat in range(players)]
        space = _SCREEN if self._has_pixels else spaces.Box(-np.inf, np.inf, (13,))
        self.spec = Spec.of(space, spaces.Discrete(len(_MOVES)), reward_channels=2)
        self._steps, self._scenario = round(seconds * 35 / _SKIP), scenario
        self._engines: list[_Engine] = []
        self._rng = np.random.default_rng()
        # No player's call returns until all have made theirs. These threads do not hold up the exit.
        self._threads = ThreadPool(players)

    def _connect(self) -> None:
        """Starts the players' processes. Now and then one never joins, and the host gives up waiting."""
        timed_out = require("vizdoom", "doom", "ViZDoom").ViZDoomUnexpectedExitException
        for _ in range(_CONNECT_ATTEMPTS - 1):
            with contextlib.suppress(timed_out):
                return self._try_to_connect()
            self.close()
            self._threads = ThreadPool(len(self.seats))
        return self._try_to_connect()

    def _try_to_connect(self) -> None:
        with socket.socket(type=socket.SOCK_DGRAM) as probe:  # Doom cannot be asked which port it has got
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        host = f"-host {len(self.seats)} -port {port} -netmode 0 {_RULES}"
        host += f" +viz_connect_timeout {_CONNECT_SECONDS}"
        for seat in range(len(self.seats)):
            self._engines.append(_Engine(self._scenario, f"-join 127.0.0.1:{port}" if seat else host))
            self._engines[-1].keep_on_loopback(0 if seat else port)
            self._engines[-1].game.set_episode_timeout(0)
            self._engines[-1].game.set_seed(int(self._rng.integers(2**31)))
        list(self._threads.imap(_Engine.start, self._engines))

    def reset(self, seed: int | None) -> None:
        self._disconnect()  # a network game cannot start a new episode before its own has ended
        self._rng = self._rng if seed is None else np.random.default_rng(seed)
        self._connect()
        self._start_returns()
        self._before, self._left = self._counts(), self._steps
        self.to_move = range(len(self.seats))

    def _counts(self) -> np.ndarray:
        return np.array([engine.read("FRAGCOUNT", "DAMAGECOUNT") for engine in self._engines])

    def observe(self, seat: int) -> tuple[Any, Any]:
        if self._has_pixels:
            return self._engines[seat].look(), None
        others = [engine.motion() for engine in self._engines]
        place, velocity, facing, health = others.pop(seat)
        rival = min(others, key=lambda other: abs(other[0] - place))
        offset = (rival[0] - place) / facing  # dividing by a direction turns into the player's frame
        vectors = np.array([place, facing, velocity / facing, offset, rival[1] / facing])
        return [*vectors.real, *vectors.imag, np.angle(offset), health, rival[3]], None

    def play(self, moves: Mapping[int, Any]) -> None:
        def advance(seat: int, draw: bool) -> None:
            self._engines[seat].game.set_action(_MOVES[moves[seat]])
            self._engines[seat].game.advance_action(1, draw)

        for tic in range(_SKIP):  # one by one, as the players must stay in step
            list(self._threads.imap(functools.partial(advance, draw=tic == _SKIP - 1), moves))
        self.returns, self._left = self._counts() - self._before, self._left - 1
        self.truncated = not self._left
        if self.truncated or any(engine.game.is_episode_finished() for engine in self._engines):
            self.to_move = []

    def render(self) -> Any:
        self._engines[0].look()
        return self._engines[0].screen

    def _disconnect(self) -> None:
        list(self._threads.imap(_Engine.close, self._engines))
        self._engines = []

    def close(self) -> None:
        self._disconnect()
        self._threads.close()  # without waiting, as a player whose host has failed never returns
