"""Defines `Rollout`, the loop that steps envs with an actor to make unrolls."""

import functools
from collections.abc import Callable

import numpy as np

from hpcrl.config.algo_base import Cadence
from hpcrl.core.seeds import child_seed, env_seeds
from hpcrl.envs import Arrays, Envs, Step
from hpcrl.replay import PackedUnrolls
from hpcrl.rollout.actors import Acting, Actor, next_state
from hpcrl.rollout.recorder import Before, Overlap, Recorder
from hpcrl.spaces.last_step import TASK_REWARD


class Rollout:
    """A loop that collects unrolls from a vector env. Episodes continue from one `collect` to the next."""

    def __init__(
        self, envs: Envs, cadence: Cadence, rng: np.random.Generator, state_size: int, index: int = 0
    ) -> None:
        """Resets the envs. `state_size` is the learning policy's, so a teacher's state is not recorded.

        `index` is the collector's, from which its envs get their numbers.
        """
        self._envs = envs
        self._cadence = cadence
        self._rng = rng
        self._state_size = state_size
        self._first_env = index * envs.count
        self._observation: Arrays | None = self._start()
        self._before: Before | None = None
        # The units of envs, in the order of their turns. Shuffling spreads a turn over a collector's workers.
        self._turns = np.random.default_rng(child_seed(rng)).permutation(envs.count // envs.unit)
        self.restart()

    def _start(self) -> Arrays:
        observation = self._envs.reset(env_seeds(self._rng, self._envs.count))
        self._envs.stagger()
        return observation

    def restart(self, *, new_episodes: bool = False) -> None:
        """Drops the steps that are not yet in an unroll. With `new_episodes`, `collect` resets the envs."""
        self._recorder = Recorder(self._envs.spec, self._cadence.unroll_steps, self._cadence.overlap)
        self._recorded: list[int] = []  # the units whose overlap is in the recorder
        self._waiting: dict[int, Overlap] = {}  # that of the other units
        if new_episodes:
            self._observation = self._before = None

    def collect(
        self, actor: Actor, acting: Acting, version: int, on_step: Callable[[Step], None], count: int
    ) -> PackedUnrolls:
        """Returns an unroll for each of `count` envs. `version` is that of the actor's weights.

        If that is not all envs, they take turns, and the others wait in mid-episode. `count` must then be a
        multiple of the envs' unit.
        """
        units = sorted(self._turns[: count // self._envs.unit].tolist())
        self._turns = np.roll(self._turns, -len(units))
        play = functools.partial(self._play, actor, acting, version, on_step)
        overlap = self._cadence.overlap
        if overlap and self._recorded not in ([], units):
            self._set_aside(self._recorded)
            if new := [unit for unit in units if unit not in self._waiting]:
                play(new, lambda: len(self._recorder) == overlap)
                self._set_aside(new)
            self._recorder.go_on_from([self._waiting.pop(unit) for unit in units])
        self._recorded = units
        play(units, lambda: self._recorder.full)
        unrolls = self._recorder.cut()
        unrolls.origin["env"] = self._first_env + self._rows(units)
        return unrolls

    def _rows(self, units: list[int]) -> np.ndarray:
        return (np.array(units)[:, None] * self._envs.unit + np.arange(self._envs.unit)).ravel()

    def _set_aside(self, units: list[int]) -> None:
        self._waiting.update(zip(units, self._recorder.set_aside(len(units)), strict=True))

    def _play(
        self,
        actor: Actor,
        acting: Acting,
        version: int,
        on_step: Callable[[Step], None],
        units: list[int],
        is_done: Callable[[], bool],
    ) -> None:
        """Steps those units of envs, and records their steps."""
        envs = self._envs
        envs.env_steps = acting.env_steps
        all_seen = self._observation or self._start()
        all_before = self._before or Before.episodes(envs.spec, envs.count, actor.state_size)
        self._observation = self._before = None  # an exception may leave a step half done
        observation, before, rows = all_seen, all_before, None
        if len(units) * envs.unit < envs.count:
            rows = self._rows(units)
            acting = acting._replace(rung=np.broadcast_to(acting.rung, envs.count)[rows])
            observation = {name: array[rows] for name, array in all_seen.items()}
            before = Before._make(array[rows] for array in all_before)
        while not is_done():
            envs.keep_alive()
            decision, state = actor.act(observation, before.state, acting)
            result = envs.step(decision["action"], rows)
            if actor.state_size > self._state_size:
                before = before._replace(state=before.state[:, : self._state_size])
            if any(step.channels and step.start < self._state_size for step in actor.last_steps):
                decision[TASK_REWARD] = result.task_reward.astype(np.float32)
            self._recorder.add(observation, before, decision, result, version)
            starting = result.starting
            observation = result.observation
            state = next_state(actor, state, decision["action"], result.task_reward, starting)
            before = Before(state, starting, decision["action"])
            on_step(result)
        if rows is not None:
            observation = {name: _with_rows(all_seen[name], rows, observation[name]) for name in all_seen}
            before = Before._make(map(_with_rows, all_before, [rows] * len(before), before))
        self._observation = observation
        self._before = before


def _with_rows(whole: np.ndarray, rows: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Returns a changed copy, as recorded steps may still refer to the array."""
    whole = whole.copy()
    whole[rows] = values
    return whole
