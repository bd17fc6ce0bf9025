"""Holds the inference server, which runs the policy for many collectors at once, and its client.

Each request carries its recurrent state, so the server keeps none and can be replaced at any time.
"""

import json
import math
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from hpcrl.comm.messages import Act, Acted, Settings, WantWeights, Weights, pack, unpack
from hpcrl.comm.sockets import MAX_DATA_BYTES, Clients, Keys, Server
from hpcrl.config import Config
from hpcrl.config.settings import with_settings
from hpcrl.core.retry import Retry
from hpcrl.envs import Arrays, Spec
from hpcrl.learning.loading import training_actor
from hpcrl.rollout.actors import Acting, Actor
from hpcrl.runtime.coordinator_client import AttemptOver, CoordinatorClient

# The keys under which the recurrent state and `Acting.rung` travel among the observation's arrays.
_STATE, _RUNG = "/state", "/rung"
_REPEAT_SECONDS = 2.0


class _Waiting(NamedTuple):
    request: Act
    arrays: Arrays
    since: float


class InferenceServer:
    """The role that batches collectors' requests and answers each batch with one forward pass."""

    def __init__(
        self, config: Config, spec: Spec, server: Server, device: torch.device, rng: np.random.Generator
    ) -> None:
        settings = config.inference
        self._server, self._rng, self._timeout = server, rng, settings.timeout_ms / 1000
        self._config, self._settings = config, Settings()
        self._actor = training_actor(config, spec, device)
        # By default a batch holds half of this server's collectors, so the others step envs meanwhile.
        collectors = math.ceil(config.collector.count / max(1, settings.count) / 2)
        self._full = settings.batch_size or collectors * config.collector.envs
        self.discard()

    def discard(self) -> None:
        """Drops the weights version and the waiting requests. Call it when the learners have restarted."""
        self._version = (0, -1)  # as in `Act`
        self._resends = Retry(_REPEAT_SECONDS)
        self._waiting: dict[bytes, _Waiting] = {}  # a collector has one request at a time

    def step(self, rank: Clients, attempt: int) -> bool:
        """Receives requests, and answers them once the batch is full or one has waited inference.timeout_ms.

        Returns whether it answered any. `rank` is the connection over which it fetches weights.
        """
        oldest = min((one.since for one in self._waiting.values()), default=None)
        wait = 0.1 if oldest is None else min(max(0.0, oldest + self._timeout - time.monotonic()), 0.1)
        for peer, request in self._server.receive(math.ceil(1000 * wait) / 1000):
            if isinstance(request, Act) and request.attempt == attempt:
                self._waiting[peer] = _Waiting(request, unpack(request.arrays), time.monotonic())
        if any(one.request.version > self._version for one in self._waiting.values()):
            self._fetch_weights(rank)
        ready = {peer: one for peer, one in self._waiting.items() if one.request.version <= self._version}
        is_full = sum(len(one.arrays[_STATE]) for one in ready.values()) >= self._full
        if not is_full and not any(time.monotonic() - one.since >= self._timeout for one in ready.values()):
            return False
        self._answer(ready)
        return True

    def _fetch_weights(self, rank: Clients) -> None:
        if self._resends.is_due():
            rank.send(0, WantWeights(None))
        for _, new in rank.receive(0.005):
            if isinstance(new, Weights):
                self._resends.reset()
                if (version := (new.player_version, new.version)) > self._version:
                    self._actor.load(new.data)
                    self._version = version
                    if new.settings.algo != self._settings.algo:
                        self._actor.set_config(
                            with_settings(self._config, json.loads(new.settings.algo)).algo
                        )
                    self._settings = new.settings

    def _answer(self, ready: dict[bytes, _Waiting]) -> None:
        parts = [one.arrays for one in ready.values()]
        observation = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        acting = Acting(
            self._rng, max(one.request.env_steps for one in ready.values()), observation.pop(_RUNG)
        )
        state = observation.pop(_STATE)
        decision, state = self._actor.act(observation, state, acting)
        start = 0
        for peer, one in ready.items():
            rows = slice(start, start := start + len(one.arrays[_STATE]))
            answer = {name: array[rows] for name, array in {**decision, _STATE: state}.items()}
            self._server.send(peer, Acted(one.request.ticket, pack(answer)))
            del self._waiting[peer]


class RemoteActor:
    """An `Actor` that gets its actions from an inference server.

    It repeats a request until it is answered, and raises `AttemptOver` if the learners' attempt ends first.
    """

    def __init__(
        self,
        coordinator: CoordinatorClient,
        keys: Keys,
        index: int,
        local: Actor,
        version: Callable[[], tuple[int, int]],
    ) -> None:
        """`index` selects the server, which acts in place of `local`, with weights of `version` or newer."""
        self.state_size = local.state_size
        self.last_steps = local.last_steps
        self._coordinator, self._keys, self._index, self._version = coordinator, keys, index, version
        self._address, self._client, self._ticket = "", Clients([], keys, MAX_DATA_BYTES), 0
        self.attempt = 0

    def act(self, observation: Arrays, state: np.ndarray, acting: Acting) -> tuple[Arrays, np.ndarray]:
        self._ticket, questions = self._ticket + 1, Retry(_REPEAT_SECONDS)
        arrays = pack(
            {**observation, _STATE: state, _RUNG: np.broadcast_to(acting.rung, len(state)).astype(float)}
        )
        request = Act(self._ticket, self.attempt, self._version(), acting.env_steps, arrays)
        while self._coordinator.serves(self.attempt):
            self._coordinator.keep_alive()
            if not (servers := self._coordinator.orders.inference):
                self._coordinator.idle()
                continue
            if (address := servers[self._index % len(servers)]) != self._address:
                self._client.close()
                self._address, self._client = address, Clients([address], self._keys, MAX_DATA_BYTES)
                questions.reset()
            if questions.is_due():
                self._client.send(0, request)
            for _, answer in self._client.receive(0.1):
                if isinstance(answer, Acted) and answer.ticket == self._ticket:
                    decision = {name: array.copy() for name, array in unpack(answer.arrays).items()}
                    return decision, decision.pop(_STATE)
        raise AttemptOver
