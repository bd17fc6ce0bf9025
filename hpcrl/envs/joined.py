"""Implements `Envs` for several smaller vector envs that act as one."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hpcrl.config import EnvConfig
from hpcrl.envs.base import Envs, Episode, Step
from hpcrl.spaces.spec import Arrays, concatenated


class JoinedEnvs(Envs):
    """A vector env made of parts, each of which can be stepped while the others wait."""

    def __init__(self, parts: Sequence[Envs], config: EnvConfig) -> None:
        self._parts = parts
        self._join([part.summary() for part in parts], config)

    def _join(self, summaries: Sequence[tuple[Any, ...]], config: EnvConfig) -> None:
        specs, counts, units, problems, midway = zip(*summaries, strict=True)
        super().__init__(sum(counts), config, unit=units[0] if len(set(units)) == 1 else None)
        self.spec, self.problems, self._firsts = specs[0], problems[0], np.cumsum([0, *counts])
        self.may_start_midway = midway[0]

    def _call(self, method: str, arguments: dict[int, tuple[Any, ...]]) -> list[Any]:
        """Calls a method of the parts whose numbers are the keys of `arguments`, and returns the results."""
        return [getattr(self._parts[part], method)(*its) for part, its in arguments.items()]

    def reset(self, seeds: Sequence[int]) -> Arrays:
        shares = np.split(np.asarray(seeds), self._firsts[1:-1])
        return concatenated(
            self._call("reset", {part: (share.tolist(),) for part, share in enumerate(shares)})
        )

    def step(self, actions: np.ndarray, rows: np.ndarray | None = None) -> Step:
        cuts = self._firsts if rows is None else rows.searchsorted(self._firsts)
        arguments = {
            part: (actions[start:stop], None if rows is None else rows[start:stop] - self._firsts[part])
            for part, (start, stop) in enumerate(itertools.pairwise(cuts))
            if stop > start
        }
        steps: list[Step] = self._call("step", arguments)

        def column(name: str) -> Any:
            return (
                None
                if getattr(steps[0], name) is None
                else np.concatenate([getattr(one, name) for one in steps])
            )

        return Step(
            observation=concatenated([one.observation for one in steps]),
            final=concatenated([one.final for one in steps if one.final]),
            episodes=[
                episode._replace(env=episode.env + int(self._firsts[part]))
                for part, one in zip(arguments, steps, strict=True)
                for episode in one.episodes
            ],
            logged=[number for one in steps for number in one.logged],
            **{name: column(name) for name in ("reward", "terminated", "truncated", "skipped", "raw_reward")},
        )

    def episode_so_far(self, env: int, info: Mapping[str, Any] | None = None) -> Episode:
        part = int(self._firsts.searchsorted(env, "right")) - 1
        (episode,) = self._call("episode_so_far", {part: (env - int(self._firsts[part]), info)})
        return episode._replace(env=env)

    def set_attributes(self, values: Mapping[str, Any]) -> None:
        self._call("set_attributes", dict.fromkeys(range(len(self._firsts) - 1), (values,)))

    def stagger(self) -> None:
        self._call("stagger", dict.fromkeys(range(len(self._firsts) - 1), ()))

    def close(self) -> None:
        for part in self._parts:
            part.close()
