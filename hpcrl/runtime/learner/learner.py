"""Holds the training loop of one learner rank."""

import contextlib
import json
import math
import time
import uuid
from collections.abc import Iterator, Sized

import torch

from hpcrl.algos import Algorithm, Trainer
from hpcrl.algos.batches import DeviceUnrolls
from hpcrl.comm.collective import Collective
from hpcrl.comm.messages import (
    Finished,
    Iterated,
    Report,
    Settings,
    Stats,
    Survived,
    Warned,
    Weights,
)
from hpcrl.config import Config
from hpcrl.config.settings import with_settings
from hpcrl.core.failures import Outage
from hpcrl.placement import MAIN_GROUP
from hpcrl.replay import Unrolls
from hpcrl.runtime.coordinator_client import CoordinatorClient
from hpcrl.runtime.learner.aggregator import GRACE_SECONDS, Aggregator, Vote
from hpcrl.runtime.learner.checkpointer import Checkpointer
from hpcrl.runtime.learner.compilation import Compilation
from hpcrl.runtime.learner.evaluation_requests import EvaluationRequests
from hpcrl.runtime.learner.source import Source
from hpcrl.store import weights
from hpcrl.store.checkpoints import Checkpoints
from hpcrl.store.evaluations import EvaluationFiles
from hpcrl.store.files import Fence
from hpcrl.store.record import Progress
from hpcrl.store.rundir import RunDir

_WAIT_SECONDS = 0.1
_READ_SECONDS = 120.0  # for a fault of the file system to pass, before the group is restarted
_UNHEARD = "iteration"  # among a checkpoint's states: the statistics that the controllers have yet to hear
_ROWS_PER_DOUBLING = 128  # of the training curve, each time that the run's length doubles


def ends_row(iteration: int) -> bool:
    """Returns whether the training curve gets a row after that many iterations.

    Rows thin out as a run grows. They follow the steps, not the clock, so any machine gives one curve.
    """
    doublings = (iteration // (2 * _ROWS_PER_DOUBLING)).bit_length()
    return iteration > 0 and iteration % 2**doublings == 0


class _Stop(Exception):
    """The exception that ends the training loop. All ranks raise it at the same point."""

    def __init__(self, finished: Finished) -> None:
        self.finished = finished


class Learner:
    """One rank's loop around an algorithm's updates. All ranks of a group call each method together.

    A subclass that serves a controller overrides `_before_iteration` and `_before_last_save`.
    """

    def __init__(
        self,
        config: Config,
        algorithm: Algorithm,
        ranks: Collective,
        device: torch.device,
        coordinator: CoordinatorClient,
        source: Source,
        signals: Sized,
        replay_unrolls: int = 0,
    ) -> None:
        """A signal handler adds to `signals` to ask for a stop.

        `replay_unrolls` is the number of the source's unrolls that a replay must be able to hold at once.
        """
        self._config, self._ranks, self._coordinator = config, ranks, coordinator
        self._source = source
        self._iteration_steps = config.algo.cadence(ranks.size).iteration_steps
        self.algorithm, self.trainer = algorithm, Trainer(config, ranks, device)
        self.trainer.least_replay_unrolls = replay_unrolls
        self.trainer.prepare(algorithm)
        coordinator.is_busy = lambda: self.trainer.compiler.is_busy
        self._aggregator = Aggregator(config, ranks, coordinator, signals)
        self._saves = Outage(
            lambda text: self._aggregator.tell(Survived(f"A checkpoint was put off. {text}"))
        )
        self._stats = Stats()
        self._iteration_stats = Stats()  # since the controllers last heard of an iteration
        self._settings = Settings()

    def restore(self, run: RunDir, group: str, fence: Fence) -> None:
        """Loads the group's latest checkpoint, if it has one. A new run also calls this before `train`."""

        def keep_alive() -> None:
            if self._coordinator.signs_of_life:  # a first call would end the startup, which includes loading
                self._coordinator.keep_alive()

        self._run, self._group, self._fence = run, group, fence
        config, store = self._config, Checkpoints(run.checkpoints(group), _READ_SECONDS)
        self._checkpointer = Checkpointer(
            store, fence, self._ranks, config, self.algorithm, self.trainer, keep_alive
        )
        resumed = self._checkpointer.restore(self._warn)
        self._saved = self.trainer.env_steps, self.trainer.updates
        self._compilation = Compilation(config, self.algorithm, self.trainer, run.compiled, self._warn)
        if self._ranks.rank == 0:
            self._iteration_stats.merge(json.loads(resumed.states.get(_UNHEARD, "{}")))
        self._aggregator.begin(resumed.checkpoint.progress.seconds if resumed.checkpoint else 0.0)
        files = EvaluationFiles(run, fence)
        self._evaluations = EvaluationRequests(
            config, self._ranks, self._aggregator, self._checkpointer, files
        )
        stored = self._evaluations.roll_back(self.trainer.env_steps) if group == MAIN_GROUP else []
        self._aggregator.tell(resumed)
        for env_steps in stored if config.eval.every_steps else []:
            self._evaluations.announce(env_steps)

    def _warn(self, text: str) -> None:
        self._coordinator.tell(Warned(text))

    @property
    def _progress(self) -> Progress:
        return Progress(self.trainer.env_steps, self.trainer.updates, self._aggregator.seconds)

    def train(self) -> None:
        """Trains until a stop rule, an order or a signal ends the loop, and then saves a last checkpoint."""
        self._reported_at, self._allreduce_seconds = time.perf_counter(), self._ranks.seconds
        try:
            while True:
                self._before_iteration()
                self._compilation.start_if_due(self._progress)
                self._learn(self._next_unrolls())
        except _Stop as stop:
            if stop.finished.is_saved:
                self._save_at_end(stop.finished)
            # A group that has spent its budget may restart often while others finish. That is no crash loop.
            self._coordinator.made_progress |= stop.finished.cause == "budget"
            self._compilation.close()  # first, as the process may be ended at any time after that
            self._aggregator.tell(stop.finished)
        finally:
            self._compilation.close()

    def _save_at_end(self, finished: Finished) -> None:
        self._before_last_save(finished)
        if finished.cause == "budget":
            self._request_evaluation()
        self._save()
        while self._saves.lasts:
            self._coordinator.idle(1.0)
            self._save()

    def close(self) -> None:
        self._source.close()

    def _before_iteration(self) -> None:
        self._checkpointer.keep_if_due(self._progress)
        if self._tells_of_iterations:
            self._await_controllers()
        if ends_row(self.trainer.env_steps // self._iteration_steps):
            self._report(ends_row=True)
        self._stop_at("env_steps", self.trainer.env_steps)
        self._stop_at("updates", self.trainer.updates)

    @property
    def _tells_of_iterations(self) -> bool:
        return bool(self._config.callbacks) and self._group == MAIN_GROUP

    def _await_controllers(self) -> None:
        """Tells the controllers of the last iteration, waits for their answer, and takes their settings."""
        self._settle_metrics()
        ticket, stats = uuid.uuid4().hex, self._aggregator.merge(self._iteration_stats)
        self._aggregator.tell(Iterated(ticket, self._progress, stats))
        while True:
            with self._timing("waiting"):
                if self._ranks.rank == 0 and self._coordinator.orders.handled != ticket:
                    self._coordinator.idle(_WAIT_SECONDS)
                orders = self._coordinator.orders
                answer = self._ranks.broadcast(
                    orders.settings if orders.handled == ticket else None, Settings | None
                )
            if answer:
                break
            # A save waits for the answer, or a restart would tell of this iteration again.
            self._act_on(
                self._aggregator.vote(waiting=True)._replace(ordered=False, out_of_time=False, save=False)
            )
        self._iteration_stats = Stats()
        if answer.algo != self._settings.algo:
            self.trainer.set_config(with_settings(self._config, json.loads(answer.algo)).algo)
        self._settings = answer

    def _before_last_save(self, finished: Finished) -> None:
        pass

    def _next_unrolls(self) -> Unrolls | DeviceUnrolls:
        """Publishes the current weights, waits until every rank has its data, and returns this rank's."""
        trainer, learner_only = self.trainer, self.algorithm.learner_only
        self._settle_metrics()
        arrays = self._checkpointer.model_arrays().items() if self._source.needs_weights else ()
        data = weights.encode(
            {name: one for name, one in arrays if name.partition(".")[0] not in learner_only}
        )
        published = Weights(trainer.updates, data, trainer.player_state.player_version, self._settings)
        self._source.request(published, trainer.env_steps)
        if self._has_just_passed(self._config.eval.every_steps):
            self._request_evaluation()
        with self._timing("saving"):
            self._checkpointer.spill()
        while True:
            awaits_evaluator = self._evaluations.is_ahead(self._coordinator.orders)
            with self._timing("evaluating" if awaits_evaluator else "waiting"):
                if awaits_evaluator:
                    self._coordinator.idle(_WAIT_SECONDS)
                vote = self._aggregator.vote(waiting=awaits_evaluator or not self._source.wait(_WAIT_SECONDS))
            self._act_on(vote)
            if not vote.waiting:
                break
        unrolls, stats = self._source.take()
        self._add_stats(stats)
        return unrolls

    def _add_stats(self, stats: Stats) -> None:
        self._stats.merge(stats)
        self._iteration_stats.merge(stats)

    def _idle(self) -> None:
        """Waits briefly for new orders, and still reports, saves and stops when that is due."""
        with self._timing("waiting"):
            self._coordinator.idle(_WAIT_SECONDS)
            vote = self._aggregator.vote(waiting=True)
        self._act_on(vote)

    @property
    def _is_evaluated(self) -> bool:
        return self._config.eval.every_steps is not None and self._group == MAIN_GROUP

    def _has_just_passed(self, every_steps: int | None) -> bool:
        """Returns whether the last iteration reached a multiple of `every_steps`, also after a restart."""
        now = self.trainer.env_steps
        before = max(0, now - self._iteration_steps)
        return every_steps is not None and now // every_steps > before // every_steps

    def _request_evaluation(self) -> None:
        if self._is_evaluated:
            self._evaluations.request(self._progress)

    def _learn(self, unrolls: Unrolls | DeviceUnrolls) -> None:
        """Makes one iteration's updates, with a vote after every `Aggregator.stride` of them.

        A checkpoint cannot hold the rest of an iteration, so saves and stops wait for its end.
        """
        trainer, aggregator = self.trainer, self._aggregator
        started = time.monotonic()
        if "version" in unrolls.origin and self._source.needs_weights:  # a dataset's have no lag
            lag = float((trainer.updates - unrolls.origin["version"]).sum())
            self._add_stats(Stats(policy_lag=(lag, len(unrolls))))
        since_vote = 0
        for _ in trainer.iterate(self.algorithm, unrolls):
            self._coordinator.keep_alive()
            self._stop_at("updates", trainer.updates)
            if trainer.updates == 1:
                self._report()
            since_vote += 1
            if since_vote >= aggregator.stride:
                since_vote = 0
                vote = aggregator.vote(after_updates=True)
                if vote.overdue:
                    raise _Stop(Finished("ordered" if vote.ordered else "signal", "", is_saved=False))
                if vote.report:
                    self._report()
        if time.monotonic() - started > GRACE_SECONDS * 2 / 3:  # a stop may have to abandon the next one
            aggregator.save_soon()

    def _stop_at(self, rule: str, value: float) -> None:
        limit = getattr(self._config.stop, rule)
        if limit is not None and value >= limit:
            raise _Stop(Finished("budget", f"reached stop.{rule} ({limit:,})"))

    def _act_on(self, vote: Vote) -> None:
        """Stops, saves or reports between two iterations, as the vote demands."""
        self._coordinator.keep_alive()
        if vote.ordered and not vote.hurried:  # a controller ends the run, so these are its last weights
            self._request_evaluation()
        if vote.ordered or vote.signalled:
            raise _Stop(Finished("ordered" if vote.ordered else "signal", ""))
        if vote.out_of_time:
            self._stop_at("seconds", math.inf)
        if vote.save:
            self._save()
        elif vote.report:
            self._report()

    def _settle_metrics(self) -> None:
        """Moves the metrics from the device into the statistics. Raises RunError if one is not finite."""
        self.trainer.finish_fetch()
        self._add_stats(self.trainer.metrics.take(self.trainer.updates))

    def _report(self, progress: Progress | None = None, *, ends_row: bool = False) -> None:
        self._settle_metrics()
        now, stats, self._stats = time.perf_counter(), self._stats, Stats()
        stats.add("seconds/all", now - self._reported_at)
        stats.add("seconds/allreduce", self._ranks.seconds - self._allreduce_seconds)
        self._reported_at, self._allreduce_seconds = now, self._ranks.seconds
        size, merged = self._checkpointer.replay_size(), self._aggregator.merge(stats)
        self._aggregator.tell(
            Report(progress or self._progress, size, merged, self.trainer.player_state.player, ends_row)
        )

    def _save(self) -> None:
        """Saves a checkpoint. If the file system fails, training goes on and the next try comes soon."""
        progress = self._progress
        self._report(progress)
        if self._saved != (progress.env_steps, progress.updates):
            with self._timing("saving"), self._saves.tolerated():
                self._aggregator.tell(self._checkpointer.save(progress, self._controller_states()))
                self._saved, self._coordinator.made_progress = (progress.env_steps, progress.updates), True
                self._compilation.save_cache(self._fence)
        self._aggregator.saved(failed=self._saves.lasts)

    def _controller_states(self) -> dict[str, str]:
        if not self._tells_of_iterations:
            return self._coordinator.orders.states
        return self._coordinator.orders.states | {
            _UNHEARD: json.dumps(self._aggregator.merge(self._iteration_stats))
        }

    @contextlib.contextmanager
    def _timing(self, activity: str) -> Iterator[None]:
        """Adds the block's duration to the statistic "seconds/<activity>"."""
        started, in_collectives = time.perf_counter(), self._ranks.seconds
        yield
        self._stats.add(f"seconds/{activity}", time.perf_counter() - started)
        self._allreduce_seconds += self._ranks.seconds - in_collectives  # not to be counted twice
