"""Defines `Rollout`, the loop that steps envs with an actor to make unrolls."""

from collections.abc import Callable

import numpy as np

from hpcrl.config.algo_base import Cadence
from hpcrl.core.seeds import env_seeds
from hpcrl.envs import Arrays, Envs, Step
from hpcrl.replay import Unrolls
from hpcrl.rollout.actors import Acting, Actor, initial_state, reset_state
from hpcrl.rollout.recorder import Recorder


class Rollout:
    """A loop that collects unrolls from a vector env. Episodes continue from one `collect` to the next."""

    def __init__(self, envs: Envs, cadence: Cadence, rng: np.random.Generator, state_size: int) -> None:
        """Resets the envs. `state_size` is the learning policy's, so a teacher's state is not recorded."""
        self._envs, self._cadence, self._rng, self._state_size = envs, cadence, rng, state_size
        self._observation: Arrays | None = envs.reset(env_seeds(rng, envs.count))
        self._state: np.ndarray | None = None
        self.restart()

    def restart(self, *, new_episodes: bool = False) -> None:
        """Drops the steps that are not yet in an unroll. With `new_episodes`, `collect` resets the envs."""
        self._recorder = Recorder(self._envs.spec, self._cadence.unroll_steps, self._cadence.overlap)
        if new_episodes:
            self._observation = self._state = None

    def collect(self, actor: Actor, acting: Acting, version: int, on_step: Callable[[Step], None]) -> Unrolls:
        """Returns an unroll for each env. `version` is that of the actor's weights."""
        envs = self._envs
        observation = self._observation or envs.reset(env_seeds(self._rng, envs.count))
        state = initial_state(actor, envs.count) if self._state is None else self._state
        self._observation = self._state = None  # an exception may leave a step half done
        while not self._recorder.full:
            envs.keep_alive()
            decision, next_state = actor.act(observation, state, acting)
            result = envs.step(decision["action"])
            self._recorder.add(observation, state[:, : self._state_size], decision, result, version)
            observation, state = result.observation, reset_state(next_state, result)
            on_step(result)
        self._observation, self._state = observation, state
        return self._recorder.cut()
