"""Implements the two kinds of `Source` with which a rank steps the envs of learner.envs itself."""

import json
import time
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from hpcrl.algos import Algorithm, Tensors
from hpcrl.algos.base import DevicePolicy
from hpcrl.algos.batches import DeviceUnrolls
from hpcrl.comm.messages import Event, Lease, Settings, Stats, Weights
from hpcrl.config import Config
from hpcrl.core.seeds import child_seed, env_seeds
from hpcrl.envs.tensor import TensorEnvs
from hpcrl.models.modes import evaluating
from hpcrl.replay import Unrolls
from hpcrl.runtime.collector.collector import Collector
from hpcrl.runtime.learner.device_statistics import DeviceStatistics
from hpcrl.spaces.spec import require_finite

_STEPPING = "seconds/stepping"


class DeviceSource:
    """A source that acts with the learner's own model, and keeps every step on the device."""

    needs_weights = False

    def __init__(
        self,
        config: Config,
        envs: TensorEnvs,
        algorithm: Algorithm,
        policy: DevicePolicy,
        unrolls: int,
        rng: np.random.Generator,
    ) -> None:
        """`unrolls` is the rank's share of an iteration, and a multiple of the number of envs."""
        self._config, self._envs, self._model, self._policy, self._rng = (
            config,
            envs,
            algorithm.model,
            policy,
            rng,
        )
        self._rounds, self._settings = unrolls // envs.count, Settings()
        self._generator = torch.Generator(envs.device).manual_seed(child_seed(rng))
        self._statistics = DeviceStatistics(config.env, envs.count, envs.device)
        self._observation: Tensors | None = None

    def request(self, weights: Weights, env_steps: int) -> None:
        if weights.settings.env != self._settings.env:
            self._envs.set_attributes(json.loads(weights.settings.env))
        self._settings = weights.settings

    def wait(self, timeout: float) -> bool:
        return True

    @torch.no_grad()
    def take(self) -> tuple[DeviceUnrolls, Stats]:
        started, length = time.perf_counter(), self._config.cadence.unroll_steps
        with evaluating(self._model):
            seen, led_to, steps = zip(*(self._step() for _ in range(self._rounds * length)), strict=True)

        def joined(parts: tuple[Tensors, ...], name: str) -> Tensor:  # [envs * rounds, length, ...]
            return torch.stack([part[name] for part in parts], 1).unflatten(1, (-1, length)).flatten(0, 1)

        unrolls = DeviceUnrolls(
            {name: joined(seen, name).flatten(0, 1) for name in seen[0]},
            {name: joined(led_to, name).flatten(0, 1) for name in seen[0]},
            {name: joined(steps, name) for name in steps[0]},
        )
        _require_finite(
            [
                *unrolls.observation.items(),
                *unrolls.next_observation.items(),
                ("reward", unrolls.steps["reward"]),
            ]
        )
        stats = self._statistics.take()
        stats.add(_STEPPING, time.perf_counter() - started)
        return unrolls, stats

    def _step(self) -> tuple[Tensors, Tensors, Tensors]:
        """Returns the observation that was acted on, the one that followed, and the rest of the step."""
        self._envs.keep_alive()
        # The first reset waits until now, so that it sees the attributes that a callback has set.
        seen = self._observation or self._envs.reset_tensors(env_seeds(self._rng, 1)[0])
        decision = self._policy(seen, self._generator)
        result = self._envs.step_tensors(decision["action"])
        self._observation, ended = result.observation, result.terminated | result.truncated
        self._statistics.on_step(result, ended)
        led_to = {
            name: torch.where(ended.view(-1, *[1] * (one.dim() - 1)), result.final[name], one)
            for name, one in result.observation.items()
        }
        return (
            seen,
            led_to,
            decision | {name: getattr(result, name) for name in ("reward", "terminated", "truncated")},
        )

    def close(self) -> None:
        self._envs.close()


def _require_finite(named: list[tuple[str, Tensor]]) -> None:
    """Checks the tensors through their sums, so that only a faulty one is copied to the host."""
    checked = [(name, one) for name, one in named if one.is_floating_point()]
    sums = torch.stack([one.sum() for _, one in checked]).numpy(force=True)
    for (name, one), total in zip(checked, sums, strict=True):
        if not np.isfinite(total):
            require_finite(name, one.numpy(force=True))


class CollectorSource:
    """A source for algorithms that need NumPy unrolls. It holds a collector, whose envs are on the device."""

    needs_weights = True

    def __init__(
        self, collector: Collector, unrolls: int, is_on_policy: bool, tell: Callable[[Event], None]
    ) -> None:
        self._collector, self._unrolls, self._is_on_policy, self._tell = (
            collector,
            unrolls,
            is_on_policy,
            tell,
        )

    def request(self, weights: Weights, env_steps: int) -> None:
        self._collector.load(weights)
        self._lease = Lease(
            number=0,
            unrolls=self._unrolls,
            oldest=weights.version if self._is_on_policy else 0,
            version=weights.version,
            env_steps=env_steps,
            settings=weights.settings,
        )

    def wait(self, timeout: float) -> bool:
        return True

    def take(self) -> tuple[Unrolls, Stats]:
        unrolls, stats = self._collector.fill(self._lease)
        stats[_STEPPING] = stats.pop("seconds/collecting", (0.0, 0))
        for event in self._collector.take_events():
            self._tell(event)
        return unrolls, stats

    def close(self) -> None:
        self._collector.envs.close()
