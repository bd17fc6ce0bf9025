"""One learner rank: the loop around an algorithm's updates."""

import contextlib
import math
import time
from collections import defaultdict
from collections.abc import Iterator, Sized

import msgspec
import torch

from hpcrl.agents import initial
from hpcrl.algos import Trainer
from hpcrl.algos.building import state_size
from hpcrl.comm.collective import Collective
from hpcrl.comm.messages import Candidate, Finished, PeriodEnded, Report, Resumed, Tally, Warned, Weights
from hpcrl.config import Config
from hpcrl.datasets.shard import Shard
from hpcrl.envs import Spec
from hpcrl.errors import RunError
from hpcrl.league.arena import envs_for
from hpcrl.models import load_arrays, to_arrays
from hpcrl.placement import MAIN_GROUP
from hpcrl.replay import Unrolls
from hpcrl.roles.aggregator import Aggregator, Verdict
from hpcrl.roles.feed import Feed
from hpcrl.roles.link import Link
from hpcrl.roles.periods import Periods
from hpcrl.roles.reader import DatasetFeed
from hpcrl.roles.saver import Saver
from hpcrl.store import weights
from hpcrl.store.checkpoints import Checkpoints
from hpcrl.store.files import Fence
from hpcrl.store.record import Progress
from hpcrl.store.rundir import RunDir

_WAIT_SECONDS = 0.1


class _Stop(Exception):
    """All ranks raise it at the same point."""

    def __init__(self, finished: Finished) -> None:
        self.finished = finished


def shared_spec(config: Config, ranks: Collective) -> Spec:
    """Only rank 0 builds an env to ask it."""
    data = b""
    if ranks.rank == 0:
        with contextlib.closing(envs_for(config, 1)) as envs:
            data = msgspec.json.encode(envs.spec)
    return msgspec.json.decode(ranks.broadcast(data), type=Spec)


class Learner:
    def __init__(
        self,
        run: RunDir,
        config: Config,
        spec: Spec,
        ranks: Collective,
        device: torch.device,
        link: Link,
        feed: Feed,
        signals: Sized,
    ) -> None:
        """`signals` is where a handler notes those that ask for a save and a stop."""
        self._config = config
        self._run = run
        self._ranks = ranks
        self._link = link
        self._feed = feed
        self.aggregator = Aggregator(config, ranks, link, signals)
        self.algorithm = initial(config, spec, run.code)
        if ranks.size > 1:  # the user's network may draw on randomness that no seed reaches
            first = weights.encode(to_arrays(self.algorithm.model.state_dict())) if ranks.rank == 0 else b""
            load_arrays(self.algorithm.model, weights.decode(ranks.broadcast(first)))
        self.algorithm.model.to(device).train()
        self.trainer = Trainer(config, ranks, device)
        self.algorithm.prepare(self.trainer)
        if config.algo.datasets():
            shard = Shard(config, spec, ranks.rank, ranks.size)
            self._feed = DatasetFeed(shard, config.cadence.iteration_steps, state_size(self.algorithm), feed)
        self._periods = Periods(run, config, self.algorithm, self.trainer, ranks) if config.league else None
        self._tally = Tally()
        self._metrics: dict[str, list[torch.Tensor]] = defaultdict(list)  # still on the device
        self._ended = 0  # the last period that has a snapshot
        self._saved = (0, 0)  # env steps and updates

    def restore(self, group: str, fence: Fence) -> None:
        """Starting is resuming: a new run only has no checkpoint yet."""

        def pulse() -> None:
            if self._link.pulses:  # loading is part of the start
                self._link.pulse()

        self._fence, self._group = fence, group
        config, store = self._config, Checkpoints(self._run.checkpoints(group))
        self._saver = Saver(store, fence, self._ranks, config, self.algorithm, self.trainer, pulse)
        torch.manual_seed(config.seed + self._ranks.rank)
        checkpoint = self._saver.restore(lambda text: self._link.tell(Warned(text)))
        self._saved = self.trainer.env_steps, self.trainer.updates
        self.aggregator.begin(checkpoint.progress.seconds if checkpoint else 0.0)
        self.aggregator.tell(Resumed(checkpoint))

    @property
    def _progress(self) -> Progress:
        return Progress(self.trainer.env_steps, self.trainer.updates, self.aggregator.seconds)

    def train(self) -> None:
        """Returns after the last save."""
        self._reported_at, self._allreduce_seconds = time.perf_counter(), self._ranks.seconds
        try:
            while True:
                self._learn(self._next_unrolls())
        except _Stop as stop:
            if stop.finished.cause == "budget":
                self._end_period()
            self._save()
            if stop.finished.evaluating:
                self._offer(self._snapshot())
            self.aggregator.tell(stop.finished)

    def _next_unrolls(self) -> Unrolls:
        trainer = self.trainer
        if self._periods and self._periods.current is None:
            self._periods.follow(self._link.orders.period, self._feed.serve)
        self._end_period()
        self._stop_at("env_steps", trainer.env_steps)
        self._stop_at("updates", trainer.updates)
        if self._periods:
            self._await_period(self._periods)
        every = self._config.eval.every_steps if self._is_evaluated else None
        snapshot = self._snapshot()
        self._feed.advance(Weights(trainer.updates, snapshot), trainer.env_steps)
        evaluating = every and trainer.env_steps // every > (trainer.env_steps - trainer.new_steps) // every
        if evaluating:
            self._offer(snapshot)
        with self._timing("saving"):
            self._saver.spill()
        while True:
            with self._timing("waiting"):
                ready = self._feed.wait(_WAIT_SECONDS)
                if evaluating and self._config.deterministic and self._awaits_evaluation():
                    self._link.idle(_WAIT_SECONDS)
                    ready = False
                verdict = self.aggregator.vote(waiting=not ready)
            self._follow(verdict)
            if not verdict.waiting:
                break
        parts, tally = self._feed.take()
        self._tally.merge(tally)
        return Unrolls.join(parts)

    @property
    def _is_evaluated(self) -> bool:
        """In a league, only its first learning player is, on the first group."""
        league, every = self._config.league, self._config.eval.every_steps
        return (
            every is not None
            and self._group == MAIN_GROUP
            and (not league or self.trainer.stint.player == league.learners[0])
        )

    def _end_period(self) -> None:
        """If it is over. Until the coordinator has heard of it, a restart comes here again."""
        periods = self._periods
        if not (periods and periods.current and periods.is_over) or self._ended == periods.current.number:
            return
        self._ended = periods.current.number
        arrays = self._saver.model_arrays()
        if self._ranks.rank == 0:
            data = weights.encode(arrays, self._saver.about(self._progress))
            self._fence.write(self._run.snapshot(periods.current.snapshot), data)
        self._save()
        self.aggregator.tell(PeriodEnded(periods.current.number))

    def _await_period(self, periods: Periods) -> None:
        while periods.current is None or periods.is_over:
            periods.follow(self._link.orders.period, self._feed.serve)
            self._end_period()
            if periods.current is None or periods.is_over:
                with self._timing("waiting"):
                    self._link.idle(_WAIT_SECONDS)
                    verdict = self.aggregator.vote(waiting=True)
                if verdict.report and periods.current:  # a message can be lost with its connection
                    self.aggregator.tell(PeriodEnded(periods.current.number))
                self._follow(verdict)

    def _awaits_evaluation(self) -> bool:
        """So that a stop for a good return falls on the same update every time."""
        return self._link.orders.evaluated_steps < self.trainer.env_steps

    def _learn(self, unrolls: Unrolls) -> None:
        trainer, aggregator = self.trainer, self.aggregator
        trainer.new_steps = self._config.algo.cadence(self._ranks.size).iteration_steps
        trainer.env_steps += trainer.new_steps
        if "version" in unrolls.origin:  # a dataset's have none
            self._tally.add(
                "policy_lag", float((trainer.updates - unrolls.origin["version"]).sum()), len(unrolls)
            )
        since_vote = 0
        for metrics in self.algorithm.learn(unrolls, trainer):
            trainer.updates += 1
            self._link.pulse()
            for name, value in metrics.items():
                self._metrics[name].append(torch.as_tensor(value).detach())
            self._stop_at("updates", trainer.updates)
            if trainer.updates == 1:
                self._report()
            since_vote += 1
            if since_vote >= aggregator.stride:
                since_vote = 0
                self._follow(aggregator.vote(after_updates=True))

    def _stop_at(self, rule: str, value: float) -> None:
        limit = getattr(self._config.stop, rule)
        if limit is not None and value >= limit:
            raise _Stop(Finished("budget", f"reached stop.{rule} ({limit:,})", self._is_evaluated))

    def _follow(self, verdict: Verdict) -> None:
        self._link.pulse()
        if verdict.ordered or verdict.signalled:
            raise _Stop(Finished("ordered" if verdict.ordered else "signal", "", False))
        if verdict.out_of_time:
            self._stop_at("seconds", math.inf)
        if verdict.save:
            self._save()
        elif verdict.report:
            self._report()

    def _snapshot(self) -> bytes:
        self._settle_metrics()
        return weights.encode(self._saver.model_arrays())

    def _offer(self, snapshot: bytes) -> None:
        if self._ranks.rank == 0:
            self._feed.offer(Candidate(self._progress, snapshot))

    def _settle_metrics(self) -> None:
        """Fetches them from the device. It is also where a non-finite loss is caught."""
        self.trainer.settle()
        for name, values in self._metrics.items():
            total = float(torch.stack(values).sum(dtype=torch.float64))
            if not math.isfinite(total):
                raise RunError(
                    f"Training diverged: the {name} became non-finite ({total}) by update "
                    f"{self.trainer.updates:,}. No checkpoint holds that. Lower algo.learning_rate, or scale "
                    "the env's rewards and observations down."
                )
            self._tally.add(name, total, len(values))
        self._metrics.clear()

    def _report(self, progress: Progress | None = None) -> None:
        self._settle_metrics()
        now, tally, self._tally = time.perf_counter(), self._tally, Tally()
        tally.add("seconds/all", now - self._reported_at)
        tally.add("seconds/allreduce", self._ranks.seconds - self._allreduce_seconds)
        self._reported_at, self._allreduce_seconds = now, self._ranks.seconds
        report = Report(progress or self._progress, self._saver.replay_size(), self.aggregator.merge(tally))
        self.aggregator.tell(report)

    def _save(self) -> None:
        progress = self._progress
        self._report(progress)
        if self._saved != (progress.env_steps, progress.updates):
            with self._timing("saving"):
                self.aggregator.tell(self._saver.save(progress))
            self._saved, self._link.fruitful = (progress.env_steps, progress.updates), True
        self.aggregator.saved()

    @contextlib.contextmanager
    def _timing(self, activity: str) -> Iterator[None]:
        started, in_collectives = time.perf_counter(), self._ranks.seconds
        yield
        self._tally.add(f"seconds/{activity}", time.perf_counter() - started)
        self._allreduce_seconds += self._ranks.seconds - in_collectives  # not to be counted twice
