"""The collector: steps envs with the policy, and fills the leases of learner ranks."""

import time
from collections.abc import Callable

import numpy as np

from hpcrl.algos import Acting
from hpcrl.algos.actors import NetworkActor, fresh_state, wiped
from hpcrl.algos.building import make_algorithm
from hpcrl.comm.messages import Delivery, Hello, Lease, Tally, WantWeights, Weights, pack
from hpcrl.comm.sockets import Clients
from hpcrl.config import Config
from hpcrl.envs import make_envs
from hpcrl.models import load_arrays
from hpcrl.replay import Recorder, Unrolls
from hpcrl.roles.link import Link
from hpcrl.seeds import env_seeds
from hpcrl.store import weights

_HELLO_SECONDS = 2.0


class Collector:
    """Makes an unroll for each env at a time. What a lease leaves over waits for the next."""

    def __init__(
        self, config: Config, index: int, rng: np.random.Generator, threads: int, pulse: Callable[[], None]
    ) -> None:
        self._cadence = config.cadence
        self._rng = rng
        self._pulse = pulse
        self.envs = make_envs(
            config.env, config.collector.envs, threads=threads, workers=config.collector.workers
        )
        self._actor = NetworkActor(make_algorithm(config, self.envs.spec), greedy=False)
        self._state = fresh_state(self._actor, self.envs.count)
        # Collectors take the rungs in turn, so that those which are missing leave no gap in the ladder.
        count = config.collector.count
        self._rung = (np.arange(self.envs.count) * count + index % count) / max(
            1, self.envs.count * count - 1
        )
        self._observation = self.envs.reset(env_seeds(rng, self.envs.count))
        self.envs.pulse = pulse  # only now, as the first pulse ends the time allowed for starting
        self._tally = Tally()
        self.forget()

    def forget(self) -> None:
        """Drops all that came from learners which have since gone back to a checkpoint."""
        self.version = -1
        self._outbox: list[Unrolls] = []
        self._recorder = Recorder(self.envs.spec, self._cadence.unroll_steps, self._cadence.overlap)

    def needs_weights(self, lease: Lease) -> bool:
        return self._stock(lease) < lease.unrolls and self.version < lease.version

    def load(self, new: Weights) -> None:
        if new.version > self.version:
            load_arrays(self._actor.algorithm.model, weights.decode(new.data))
            self.version = new.version

    def _stock(self, lease: Lease) -> int:
        return sum(len(part) for part in self._outbox if part.origin["version"][0] >= lease.oldest)

    def fill(self, lease: Lease) -> tuple[Unrolls, Tally]:
        self._outbox = [part for part in self._outbox if part.origin["version"][0] >= lease.oldest]
        while self._stock(lease) < lease.unrolls:
            self._outbox.append(self._collect(lease.env_steps))
        parts, wanted = [], lease.unrolls
        while wanted:
            part = self._outbox.pop(0)
            if len(part) > wanted:
                self._outbox.insert(0, part.take(slice(wanted, None)))
                part = part.take(slice(wanted))
            parts.append(part)
            wanted -= len(part)
        tally, self._tally = self._tally, Tally()
        return Unrolls.join(parts), tally

    def _collect(self, env_steps: int) -> Unrolls:
        started, acting = time.perf_counter(), Acting(self._rng, env_steps, self._rung)
        while not self._recorder.full:
            self._pulse()
            decision, state = self._actor.act(self._observation, self._state, acting)
            result = self.envs.step(decision["action"])
            self._recorder.add(self._observation, self._state, decision, result, self.version)
            self._observation, self._state = result.observation, wiped(state, result)
            for key, value in result.logged:
                self._tally.add(f"info/{key}", value)
            for episode in result.episodes:
                self._tally.add("return", episode.score)
                self._tally.add("episode_steps", episode.steps)
        unrolls = self._recorder.cut()
        self._tally.add("seconds/collecting", time.perf_counter() - started)
        return unrolls


class Courier:
    """A collector's dealings with one attempt of a learner group."""

    def __init__(self, collector: Collector, index: int, ranks: Clients, link: Link, patience: float) -> None:
        self._collector = collector
        self._index = index
        self._ranks = ranks
        self._link = link
        self._patience = patience  # seconds before it asks for weights again
        self._leases: dict[int, tuple[int, Lease]] = {}  # number -> rank, lease
        self._next_hello = [0.0] * len(ranks)
        self._ask_again = 0.0
        self._turn = 0

    def work(self) -> None:
        """Does one thing, or waits briefly for something to do."""
        self._link.pulse()
        self._listen(0)
        self._greet()
        in_order = self._link.orders.in_order
        due = [
            (rank, lease)
            for _, (rank, lease) in sorted(self._leases.items())
            if not in_order or (lease.turn or 0) <= self._turn
        ]
        if not due:
            self._listen(0.1)
            return
        rank, lease = due[0]
        if self._collector.needs_weights(lease):
            if time.monotonic() >= self._ask_again:
                self._ranks.send(rank, WantWeights(lease.version if in_order else None))
                self._ask_again = time.monotonic() + self._patience
            self._listen(0.1)
            return
        unrolls, tally = self._collector.fill(lease)
        packed = pack(unrolls.to_arrays())
        self._ranks.send(
            rank, Delivery(collector=self._index, lease=lease.number, unrolls=packed, tally=tally)
        )
        del self._leases[lease.number]
        self._turn += 1
        self._next_hello[rank] = time.monotonic() + _HELLO_SECONDS
        self._link.fruitful = True

    def _greet(self) -> None:
        busy, now = {rank for rank, _ in self._leases.values()}, time.monotonic()
        for rank, due in enumerate(self._next_hello):
            if now >= due and rank not in busy:
                self._ranks.send(rank, Hello(self._index))
                self._next_hello[rank] = now + _HELLO_SECONDS

    def _listen(self, timeout: float) -> None:
        for rank, message in self._ranks.receive(timeout):
            if isinstance(message, Lease):
                self._leases[message.number] = rank, message
            elif isinstance(message, Weights):
                self._collector.load(message)
                self._ask_again = 0.0
