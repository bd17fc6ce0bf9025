"""The collector: steps envs with the policy, and fills leases."""

import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from hpcrl.agents import guide_of
from hpcrl.algos.actors import NetworkActor
from hpcrl.algos.building import make_algorithm
from hpcrl.comm.messages import Lease, Lineup, Played, Tally, Weights
from hpcrl.config import Config
from hpcrl.envs import Arrays
from hpcrl.envs.acting import Acting, Actor, Guided, fresh_state, wiped
from hpcrl.envs.base import Match
from hpcrl.league.arena import Arena, envs_for
from hpcrl.league.cast import Cast, payoffs
from hpcrl.models import load_arrays
from hpcrl.replay import Recorder, Unrolls
from hpcrl.seeds import env_seeds
from hpcrl.store import weights
from hpcrl.store.rundir import input_path


class Collector:
    """Makes an unroll for each env at a time. What a lease leaves over waits for the next."""

    def __init__(
        self,
        config: Config,
        index: int,
        rng: np.random.Generator,
        threads: int,
        pulse: Callable[[], None],
        code: Path = Path(),
    ) -> None:
        """`index` is among its group's collectors. `code` is the run's frozen code."""
        self._config, self._cadence = config, config.cadence
        self._rng, self._pulse = rng, pulse
        self.envs = envs = envs_for(
            config, config.collector.envs, threads=threads, workers=config.collector.workers
        )
        self._network = NetworkActor(make_algorithm(config, envs.spec), greedy=False)
        self._guide = guide_of(config, envs.spec, code)
        self.act_with(self._network)
        # Collectors take the rungs in turn, so that those which are missing leave no gap in the ladder.
        count = config.collector.count
        self._rung = (np.arange(envs.count) * count + index % count) / max(1, envs.count * count - 1)
        self.fetch: Callable[[str], bytes] = lambda name: input_path(code, name).read_bytes()  # from the pool
        self._cast = Cast(config, envs.spec, code, lambda name: self.fetch(name)) if config.league else None
        self._lineup: Lineup | None = None
        self._observation: Arrays | None = None if config.league else self._reset()
        envs.pulse = pulse  # only now, as the first pulse ends the time allowed for starting
        self._tally = Tally()
        self.forget()

    def act_with(self, policy: Actor) -> None:
        """Another than its own network needs no weights here."""
        self.policy = policy
        self._actor = Guided(policy, self._guide, self._config.algo.guide_share) if self._guide else policy

    def _reset(self) -> Arrays:
        self._state = fresh_state(self._actor, self.envs.count)
        return self.envs.reset(env_seeds(self._rng, self.envs.count))

    def forget(self) -> None:
        """Drops all that came from learners which have since gone back to a checkpoint."""
        self.version = -1
        self._drop_unfinished()

    def _drop_unfinished(self) -> None:
        self._outbox: list[Unrolls] = []
        self._matches: list[Match] = []
        self._recorder = Recorder(self.envs.spec, self._cadence.unroll_steps, self._cadence.overlap)
        if self._config.league or self._config.inference.count:  # a step may have been left half done
            self._observation = None

    def follow(self, lineup: Lineup) -> None:
        """Matches that other weights began count for nobody."""
        assert self._cast and isinstance(self.envs, Arena)
        if self._lineup and lineup.tenure != self._lineup.tenure:
            self._drop_unfinished()
        if lineup is not self._lineup:
            self.envs.cast(self.policy, self._cast.draw(lineup, self.policy))
        self._lineup = lineup

    def played(self) -> Played | None:
        """The matches that have ended since the last call."""
        matches, self._matches, lineup = self._matches, [], self._lineup
        return Played(lineup.player, lineup.tenure, payoffs(matches)) if matches and lineup else None

    def needs_weights(self, lease: Lease) -> bool:
        return (
            self.policy is self._network
            and self._stock(lease) < lease.unrolls
            and self.version < lease.version
        )

    def load(self, new: Weights) -> None:
        if new.version > self.version:
            load_arrays(self._network.algorithm.model, weights.decode(new.data))
            self.version = new.version

    def _stock(self, lease: Lease) -> int:
        return sum(len(part) for part in self._outbox if part.origin["version"][0] >= lease.oldest)

    def fill(self, lease: Lease) -> tuple[Unrolls, Tally]:
        if self.policy is not self._network:
            self.version = max(self.version, lease.version)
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
        observation = self._observation or self._reset()
        while not self._recorder.full:
            self._pulse()
            decision, state = self._actor.act(observation, self._state, acting)
            result = self.envs.step(decision["action"])
            self._recorder.add(
                observation, self._state[:, : self.policy.state_size], decision, result, self.version
            )
            observation, self._state = result.observation, wiped(state, result)
            for key, value in result.logged:
                self._tally.add(f"info/{key}", value)
            for episode in result.episodes:
                self._tally.add("return", episode.score)
                self._tally.add("episode_steps", episode.steps)
                self._matches += [episode.match] if episode.match else []
        self._observation, unrolls = observation, self._recorder.cut()
        self._tally.add("seconds/collecting", time.perf_counter() - started)
        return unrolls
