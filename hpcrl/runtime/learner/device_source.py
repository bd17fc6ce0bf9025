"""The `Source` with which a rank steps the envs of learner.envs itself."""

import json
import time
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
import torch

from hpcrl.comm.messages import Settings, Stats, Weights
from hpcrl.config import Config
from hpcrl.config.settings import with_settings
from hpcrl.envs import Envs
from hpcrl.learning.algorithm import Algorithm
from hpcrl.learning.loading import guide_of, training_actor
from hpcrl.learning.network_actor import NetworkActor
from hpcrl.learning.teaching import TeacherStudentActor
from hpcrl.learning.unrolls import Unrolls
from hpcrl.models import to_device
from hpcrl.rollout.actors import Acting, exploration_rungs
from hpcrl.spaces.spec import require_finite


class RankActors(NamedTuple):
    """Who acts for the learner in a rank."""

    policy: NetworkActor
    decider: NetworkActor | TeacherStudentActor  # the policy, with any teacher beside it


class Stepping(Protocol):
    """A way to make unrolls from a rank's envs."""

    device: torch.device

    @property
    def envs(self) -> Envs: ...

    def on_settings(self, settings: Settings, actors: RankActors) -> None:
        """Is called before each iteration."""

    def collect(self, actors: RankActors, acting: Acting, rounds: int, version: int) -> tuple[Unrolls, Stats]:
        """Returns `rounds` unrolls of each env, one env after another. `version` is that of the weights."""


class DeviceSource:
    """A source that acts with the learner's latest weights, and keeps every step on the device."""

    needs_weights = False

    def __init__(
        self,
        config: Config,
        stepping: Stepping,
        algorithm: Algorithm,
        rank: int,
        rng: np.random.Generator,
        code: Path,
        rounds: int | None = None,
    ) -> None:
        """`algorithm` is the one that learns. As in a collector, another instance acts.

        `take` makes `rounds` unrolls of each env, by default the rank's share of an iteration.
        """
        envs, device = stepping.envs, stepping.device
        self._config = config
        self._stepping = stepping
        self._learners_model = algorithm.model
        self._rng = rng
        self._rounds = rounds or config.cadence.unrolls // config.learner.ranks // envs.count
        policy = training_actor(config, envs.spec, device)
        guide = guide_of(config, envs.spec, code, device)
        decider = TeacherStudentActor(policy, guide, config.algo.guide_share, device) if guide else policy
        self._actors = RankActors(policy, decider)
        self._rung = exploration_rungs(envs.count, rank, config.learner.ranks)
        self._rung_on_device = to_device(self._rung, device)
        self._settings = Settings()
        self._version = self._env_steps = 0

    def request(self, weights: Weights, env_steps: int) -> None:
        new = weights.settings
        if new.algo != self._settings.algo:
            self._actors.policy.set_config(with_settings(self._config, json.loads(new.algo)).algo)
        if new.env != self._settings.env:
            self._stepping.envs.set_attributes(json.loads(new.env))
        self._stepping.on_settings(new, self._actors)
        self._settings = new
        self._version = weights.version
        self._env_steps = env_steps

    def wait(self, timeout: float) -> bool:
        return True

    @torch.no_grad()
    def take(self) -> tuple[Unrolls, Stats]:
        started = time.perf_counter()
        self._actors.policy.algorithm.model.load_state_dict(self._learners_model.state_dict(), strict=False)
        self._actors.decider.advance(self._env_steps)
        clock = torch.full((), self._env_steps, dtype=torch.float64, device=self._stepping.device)
        acting = Acting(self._rng, self._env_steps, self._rung, (clock, self._rung_on_device))
        unrolls, stats = self._stepping.collect(self._actors, acting, self._rounds, self._version)
        _require_finite(unrolls)
        stats.add("seconds/stepping", time.perf_counter() - started)
        return unrolls, stats

    def close(self) -> None:
        self._stepping.envs.close()


def _require_finite(unrolls: Unrolls) -> None:
    """Checks the tensors through their sums, so that only a faulty one is copied to the host."""
    seen, following = unrolls.observations.every(), unrolls.observations.every(after=True)
    named = [*seen.items(), *following.items(), ("reward", unrolls.steps["reward"])]
    checked = [(name, tensor) for name, tensor in named if tensor.is_floating_point()]
    sums = torch.stack([tensor.sum() for _, tensor in checked]).numpy(force=True)
    for (name, tensor), total in zip(checked, sums, strict=True):
        if not np.isfinite(total):
            require_finite(name, tensor.numpy(force=True))
