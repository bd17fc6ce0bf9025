"""Steps a single-agent tensor env in a learner rank, without waiting for its device."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hpcrl.comm.messages import Settings, Stats
from hpcrl.config import Config
from hpcrl.core.processes import reclaim_signals
from hpcrl.core.seeds import env_seeds
from hpcrl.envs.state import EnvState
from hpcrl.envs.tensor import TensorEnvs
from hpcrl.learning.compiler import Compiler
from hpcrl.learning.unrolls import DeviceObservations, Unrolls, where_rows
from hpcrl.models import Tensors
from hpcrl.rollout.actors import Acting, next_state
from hpcrl.runtime.learner.device_source import RankActors
from hpcrl.runtime.learner.device_statistics import DeviceStatistics
from hpcrl.spaces.last_step import TASK_REWARD


class _Step(NamedTuple):
    """One step of all envs. Each tensor has a row for each env."""

    seen: Tensors
    following: Tensors  # what the next step acts on
    final: Tensors  # valid at an episode's end
    columns: Tensors  # as in `Unrolls.steps`
    origin: Tensors  # as in `Unrolls.origin`; empty unless an unroll begins here


class EnvStepping:
    """The `Stepping` for a tensor env, all of whose envs take each step together."""

    def __init__(
        self, config: Config, envs: TensorEnvs, rng: np.random.Generator, compiler: Compiler | None = None
    ) -> None:
        self.envs = envs
        self.device = envs.device
        self._rng = rng
        self._compiler = compiler or Compiler(envs.device, list)
        self._cadence = config.cadence
        self._statistics = DeviceStatistics(config.env, envs)
        self._steps: list[_Step] = []  # between iterations, the overlap
        self._observation: Tensors | None = None
        self._first = torch.ones(envs.count, dtype=torch.bool, device=envs.device)
        self._action: Tensor | None = None

    def on_settings(self, settings: Settings, actors: RankActors) -> None:
        pass

    def collect(self, actors: RankActors, acting: Acting, rounds: int, version: int) -> tuple[Unrolls, Stats]:
        new_steps = rounds * self._cadence.unroll_steps
        kept = len(self._steps)
        while len(self._steps) < new_steps + self._cadence.overlap:
            self._steps.append(self._step(actors, acting))
        flags = [step.columns[name] for name in ("terminated", "truncated") for step in self._steps[kept:]]
        self.envs.check(torch.stack(flags).view(2, -1, self.envs.count))
        unrolls = self._cut(self._steps, rounds, version)
        self._steps = self._steps[new_steps:]
        return unrolls, self._statistics.take()

    def _start(self, actors: RankActors) -> Tensors:
        """Resets the envs, which by now have a checkpoint's state and the attributes that a callback set."""
        seen = self.envs.reset_tensors(env_seeds(self._rng, 1)[0])
        reclaim_signals()
        self.envs.stagger()
        EnvState(self.envs).save()  # what no checkpoint can hold is refused before any training
        self._state = torch.zeros(self.envs.count, actors.decider.state_size, device=self.device)
        return seen

    def _step(self, actors: RankActors, acting: Acting) -> _Step:
        self.envs.keep_alive()
        seen = self._observation or self._start(actors)
        decision, state = self._compiler.act(actors.decider.decide, seen, self._state, acting)
        origin = {}
        if len(self._steps) % self._cadence.unroll_steps == 0:
            origin = {
                "state": self._state[:, : actors.policy.recorded_size],
                "first": self._first,
                "previous_action": torch.zeros_like(decision["action"])
                if self._action is None
                else self._action,
            }
        result = self.envs.step_tensors(decision["action"])
        ended = result.terminated | result.truncated
        self._statistics.on_step(result, ended)
        self._observation = result.observation
        self._state = next_state(actors.decider, state, decision["action"], result.task_reward, ended)
        self._first = ended
        self._action = decision["action"]
        outcome = {"reward": result.reward, "terminated": result.terminated, "truncated": result.truncated}
        if any(last_step.channels for last_step in actors.policy.last_steps):
            outcome[TASK_REWARD] = result.task_reward
        return _Step(seen, result.observation, result.final, decision | outcome, origin)

    def _cut(self, steps: list[_Step], rounds: int, version: int) -> Unrolls:
        """Returns each env's unrolls, one after another."""
        stride = self._cadence.unroll_steps

        def windows(parts: list[Tensors], length: int, stride: int) -> Tensors:
            whole = {name: torch.stack([part[name] for part in parts], 1) for name in parts[0]}
            return {
                name: tensor.unfold(1, length, stride).movedim(-1, 2).flatten(0, 1)
                for name, tensor in whole.items()
            }

        length = stride + self._cadence.overlap
        seen = windows([step.seen for step in steps], length, stride)
        columns = windows([step.columns for step in steps], length, stride)
        ended = columns["terminated"] | columns["truncated"]
        final = windows([step.final for step in steps], length, stride)
        following = {
            name: where_rows(ended, final[name], field)
            for name, field in windows([step.following for step in steps], length, stride).items()
        }
        origins = [step.origin for step in steps[::stride][:rounds]]
        origin = {name: torch.stack([part[name] for part in origins], 1).flatten(0, 1) for name in origins[0]}
        origin["version"] = torch.full_like(origin["first"], version, dtype=torch.int64)
        origin["env"] = torch.arange(len(origin["first"]), device=ended.device) // rounds
        flags = torch.stack([columns["terminated"], columns["truncated"]])
        return Unrolls(columns, origin, DeviceObservations(self.envs.spec, seen, following, flags))
