"""Implements `Envs` for Atari with ale-py's native vector env."""

from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np

from hpcrl.core.errors import InputError, require
from hpcrl.envs.base import Envs, Step
from hpcrl.spaces.spec import Arrays, Spec


class AtariEnvs(Envs):
    """Atari envs with the standard preprocessing.

    By default frames are grey and 84x84, with a frame skip of 4 and a stack of 4, and a game starts with up
    to 30 no-ops and FIRE. In training, rewards are clipped and a lost life counts as termination. This class
    does both in place of ale-py, so that episodes are still scored as whole, unclipped games.
    """

    def __init__(
        self,
        env_id: str,
        count: int,
        kwargs: Mapping[str, Any],
        *,
        training: bool,
        threads: int,
        rendering: bool,
    ) -> None:
        super().__init__(count)
        AtariVectorEnv = require("ale_py.vector_env", "atari", env_id).AtariVectorEnv
        registered = gymnasium.spec(env_id.removeprefix("ale_py:")).kwargs
        options = {"repeat_action_probability": registered["repeat_action_probability"], **kwargs}
        self._clip = options.pop("reward_clipping", True) and training
        self._lives_end = options.pop("episodic_life", True) and training
        if refused := {"grayscale", "batch_size", "life_loss_info"} & options.keys():
            raise InputError(f"env.kwargs.{refused.pop()} cannot be set for Atari. Use env.factory for that.")
        self._env = AtariVectorEnv(
            registered["game"],
            count,
            **{"num_threads": min(threads, count), **options},
            autoreset_mode="SameStep",
            reward_clipping=False,
        )
        self.steps_per_second = 60 / int(options.get("frameskip", 4))
        self._twin = None
        if rendering:  # ale-py's vector env cannot render, so a second env plays the same game in colour
            screen: dict[str, Any] = {
                "grayscale": False,
                "img_height": 210,
                "img_width": 160,
                "stack_num": 1,
                "num_threads": 1,
            }
            self._twin = AtariVectorEnv(registered["game"], 1, **options | screen, autoreset_mode="SameStep")
        space = self._env.single_observation_space
        self.spec = Spec.of(space, self._env.single_action_space, stack=options.get("stack_num", 4))
        self._lives = np.zeros(count, np.int32)

    def reset(self, seeds: Sequence[int]) -> Arrays:
        self._start_scores()
        frames, info = self._env.reset(seed=np.array(seeds))
        self._lives = info["lives"]
        if self._twin:
            self._screen = self._twin.reset(seed=np.array(seeds[:1]))[0]
        return {"observation": np.asarray(frames)}

    def step(self, actions: np.ndarray) -> Step:
        frames, reward, terminated, truncated, info = self._env.step(self.spec.actions.for_env(actions))
        if self._twin:
            self._screen = self._twin.step(actions[:1])[0]
        reward, over = reward[:, None], terminated | truncated
        episodes = self._score(reward, over.nonzero()[0].tolist())
        if self._lives_end:
            terminated = terminated | (~over & (info["lives"] < self._lives))
        self._lives = info["lives"]
        ended = terminated | truncated
        last = frames[ended]  # after a lost life the game goes on, from its last observation
        if over.any():
            last[over[ended]] = info["final_obs"][over]
        reward = np.sign(reward) if self._clip else reward
        return Step({"observation": frames}, reward, terminated, truncated, {"observation": last}, episodes)

    def render(self) -> np.ndarray:
        return self._screen[0, 0]

    def close(self) -> None:
        self._env.close()
