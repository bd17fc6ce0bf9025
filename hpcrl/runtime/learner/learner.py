"""The training loop of one learner rank."""

import contextlib
import json
import math
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from pathlib import Path
from typing import Any, TypeVar

from msgspec.structs import replace

from hpcrl.comm.messages import (
    Event,
    Finished,
    Iterated,
    Orders,
    Report,
    Resumed,
    Settings,
    Stats,
    Survived,
    Warned,
    Weights,
)
from hpcrl.config import Config
from hpcrl.config.settings import with_settings
from hpcrl.core.failures import Outage
from hpcrl.core.processes import reclaim_signals
from hpcrl.envs import Arrays
from hpcrl.envs.state import EnvState
from hpcrl.learning.algorithm import Algorithm
from hpcrl.learning.trainer import Trainer
from hpcrl.learning.unrolls import Unrolls
from hpcrl.learning.withheld import is_sent
from hpcrl.models import load_arrays
from hpcrl.placement import MAIN_GROUP
from hpcrl.runtime.coordinator_client import CoordinatorClient
from hpcrl.runtime.learner.aggregator import GRACE_SECONDS, Aggregator, Vote
from hpcrl.runtime.learner.checkpointer import Checkpointer
from hpcrl.runtime.learner.compilation import Compilation
from hpcrl.runtime.learner.evaluation_requests import EvaluationRequests
from hpcrl.runtime.learner.snapshots import Snapshot
from hpcrl.runtime.learner.source import Source
from hpcrl.store import weights
from hpcrl.store.checkpoints import Checkpoints
from hpcrl.store.evaluations import EvaluationFiles
from hpcrl.store.files import Fence, await_path
from hpcrl.store.record import Progress
from hpcrl.store.rundir import RunDir

Answer = TypeVar("Answer")

_WAIT_SECONDS = 0.1
_READ_SECONDS = 120.0  # for a fault of the file system to pass, before the group is restarted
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


class Hook:
    """The part of a controller that runs in each rank. All ranks call their hooks together, and in order."""

    def restore(self, learner: "Learner", states: dict[str, str]) -> None:
        """Gets the controllers' states from the checkpoint, with those that `states` returned."""

    def on_stats(self, stats: Stats) -> None:
        """Hears this rank's new statistics, such as returns and losses."""

    def on_private_stats(self, stats: Stats) -> None:
        """Hears the statistics that came with this rank's data, and are for hooks alone."""

    def on_report(self, learner: "Learner", *, ends_row: bool) -> None:
        """Is called about once a second, before each save, and when the training curve gets a row."""

    def after_iteration(self, learner: "Learner") -> None:
        """Is called at the start and after each iteration, before the stop rules are checked."""

    def before_iteration(self, learner: "Learner") -> None:
        """Is called once no stop rule has ended the run."""

    def steps_left(self, learner: "Learner") -> float:
        """Returns after how many env steps it may replace the player. No data is made for later ones."""
        return math.inf

    def allows_evaluation(self, learner: "Learner") -> bool:
        """Returns whether the present weights belong on the evaluation curve."""
        return True

    def stored_player(self, learner: "Learner") -> Path | None:
        """Returns the `Snapshot` file in which the evaluated player waits while another trains, if any."""
        return None

    def before_last_save(self, learner: "Learner", finished: Finished) -> None: ...

    def states(self, learner: "Learner") -> dict[str, str]:
        """Returns JSON to save in a checkpoint, by name."""
        return {}


class Learner:
    """One rank's loop around an algorithm's updates. All ranks of a group call each method together."""

    def __init__(
        self,
        config: Config,
        algorithm: Algorithm,
        trainer: Trainer,
        coordinator: CoordinatorClient,
        source: Source[Unrolls],
        hooks: Sequence[Hook] = (),
        signals: Sized = (),
        env_state: EnvState | None = None,
        dataset: Source[Unrolls] | None = None,
    ) -> None:
        """A signal handler adds to `signals` to ask for a stop. `dataset` is to lie beside the live data."""
        self.algorithm = algorithm
        self.trainer = trainer
        self.ranks = trainer.ranks
        self.coordinator = coordinator
        self._config = config
        self._source = source
        self._dataset = dataset
        self._hooks = hooks
        self._env_state = env_state
        trainer.prepare(algorithm)
        # Until an iteration has made updates, libraries load, kernels are tuned and a simulator compiles.
        self._is_warm = False
        coordinator.is_busy = lambda: trainer.compiler.is_busy or not self._is_warm
        self._aggregator = Aggregator(config, self.ranks, coordinator, signals)
        self._saves = Outage(lambda text: self.tell(Survived(f"A checkpoint was put off. {text}")))
        self._stats = Stats()
        self._ordered = Settings()  # by the controllers
        self._overrides: Mapping[str, Any] = {}  # by a hook
        self._players = ""  # by a hook
        self._settings = Settings()  # all together, as collectors get them

    def restore(self, run: RunDir, group: str, fence: Fence) -> None:
        """Loads the group's latest checkpoint, if it has one. A new run also calls this before `train`."""

        def keep_alive() -> None:
            if self.coordinator.signs_of_life:  # a first call would end the startup, which includes loading
                self.coordinator.keep_alive()

        self.run = run
        self.fence = fence
        self._group = group
        config, store = self._config, Checkpoints(run.checkpoints(group), _READ_SECONDS)
        self._checkpointer = Checkpointer(
            store, fence, self.ranks, config, self.algorithm, self.trainer, keep_alive, self._env_state
        )
        resumed = self._checkpointer.restore(self._warn)
        if resumed.checkpoint:  # whose replay holds it
            self._close_dataset()
        self._saved = self.trainer.env_steps, self.trainer.updates
        self._compilation = Compilation(config, self.algorithm, self.trainer, run.compiled, self._warn)
        for hook in self._hooks:
            hook.restore(self, resumed.states)
        self._aggregator.begin(resumed.checkpoint.progress.seconds if resumed.checkpoint else 0.0)
        files = EvaluationFiles(run, fence)
        self._evaluations = EvaluationRequests(
            config, self.ranks, self._aggregator, self._checkpointer, files
        )
        stored = self._evaluations.roll_back(self.trainer.env_steps) if group == MAIN_GROUP else []
        self.tell(Resumed(resumed.checkpoint, resumed.states, config.turn_taking))
        for env_steps in stored if config.eval.every_steps else []:
            self._evaluations.announce(env_steps)

    def train(self) -> None:
        """Trains until a stop rule, an order or a signal ends the loop, and then saves a last checkpoint."""
        self._reported_at = time.perf_counter()
        self._allreduce_seconds = self.ranks.seconds
        restored_updates = self.trainer.updates
        try:
            while True:
                self._between_iterations()
                self._take_dataset()
                self._compilation.start_if_due(self._progress)
                self._learn(self._next_unrolls())
                self._is_warm = self.trainer.updates > restored_updates
        except _Stop as stop:
            if stop.finished.is_saved:
                self._save_at_end(stop.finished)
            # A group that has spent its budget may restart often while others finish. That is no crash loop.
            self.coordinator.made_progress |= stop.finished.cause == "budget"
            self._compilation.close()  # first, as the process may be ended at any time after that
            self.tell(stop.finished)
        finally:
            self._compilation.close()

    def close(self) -> None:
        self._source.close()
        self._close_dataset()

    # What hooks use.

    def tell(self, event: Event) -> None:
        self._aggregator.tell(event)

    def ask(
        self,
        event: Event | None,
        answer_in: Callable[[Orders], Answer | None],
        kind: type[Answer],
        *,
        may_save: bool = True,
    ) -> Answer:
        """Tells the controllers of the event, and waits until `answer_in` finds an answer in their orders.

        Meanwhile the ranks report, save and stop as usual. Without `may_save`, only a signal stops them.
        """
        if event:
            self.tell(event)
        while True:
            with self._timing("waiting"):
                if self.ranks.rank == 0 and answer_in(self.coordinator.orders) is None:
                    self.coordinator.idle(_WAIT_SECONDS)
                answer = self.ranks.broadcast(answer_in(self.coordinator.orders), kind | None)
            if answer is not None:
                return answer
            vote = self._aggregator.vote(waiting=True)
            self._act_on(vote if may_save else vote._replace(ordered=False, out_of_time=False, save=False))

    def consult_controllers(self, stats: Stats) -> None:
        """Tells the controllers where the group stands, and takes the settings with which they answer."""
        ticket = uuid.uuid4().hex
        settings = self.ask(
            Iterated(ticket, self._progress, stats),
            lambda orders: orders.settings if orders.handled == ticket else None,
            Settings,
            may_save=False,  # or a restart would tell of this iteration again
        )
        self.take_settings(settings)

    def take_settings(self, ordered: Settings) -> None:
        """Applies what the controllers have set, from the next iteration on."""
        self._ordered = ordered
        algo = json.loads(ordered.algo) | dict(self._overrides)
        settings = Settings(self._settings.revision, json.dumps(algo), ordered.env, self._players)
        if settings.algo != self._settings.algo:
            self.trainer.set_config(with_settings(self._config, algo).algo)
        if settings != self._settings:
            self._settings = replace(settings, revision=settings.revision + 1)

    def override_settings(self, algo: Mapping[str, Any]) -> None:
        """Gives keys of `algo` values that win over the controllers', until the next call."""
        self._overrides = algo
        self.take_settings(self._ordered)

    def set_players(self, players: str) -> None:
        """Sets `Settings.players` for the data that is asked for from now on."""
        if players != self._players:
            self._players = players
            self.take_settings(self._ordered)

    def write_weights(self, path: Path) -> None:
        self._write(path, self._checkpointer.model_arrays())

    def write_snapshot(self, path: Path) -> None:
        snapshot = Snapshot(self._checkpointer.model_arrays(), self.trainer.state(all_arrays=True))
        self._write(path, snapshot.arrays())

    def _write(self, path: Path, arrays: Arrays) -> None:
        if self.ranks.rank == 0:
            self.fence.write(path, weights.encode(arrays, self._checkpointer.metadata(self._progress)))

    def read_snapshot(self, path: Path) -> Snapshot:
        return Snapshot.from_arrays(weights.decode(self.fence.do(path, await_path(path).read_bytes)))

    def load(self, snapshot: Snapshot) -> None:
        """Replaces all that the algorithm has learned."""
        load_arrays(self.algorithm.model, snapshot.model)
        self.trainer.load(snapshot.trainer)

    def clear_replays(self) -> None:
        self.trainer.transfers.finish()  # which may still set priorities
        self._checkpointer.clear_replays()

    def export_player(self, path: Path) -> None:
        """Writes a `Snapshot` of the player that is evaluated, unless it has not trained yet."""
        if self._has_evaluated_weights:
            self.write_snapshot(path)
        elif stored := self._stored_player():
            self._copy(stored, path)

    def import_player(self, path: Path) -> None:
        """Replaces the player that is evaluated with a `Snapshot`, whether or not it is training now."""
        if self._has_evaluated_weights:
            self.load(self.read_snapshot(path))
        elif stored := self._stored_player():
            self._copy(path, stored)

    def _stored_player(self) -> Path | None:
        paths = (hook.stored_player(self) for hook in self._hooks)
        return next(filter(None, paths), None)

    def _copy(self, source: Path, target: Path) -> None:
        if self.ranks.rank == 0:
            self.fence.write(target, self.fence.do(source, await_path(source).read_bytes))

    def end_row_and_save(self) -> None:
        self._report(ends_row=True)
        self._save()

    def request_evaluation(self) -> int:
        """Has the present weights evaluated, if any are. Returns the env steps of the latest request."""
        if self._has_evaluated_weights and self._config.eval.every_steps:
            self._evaluations.request(self._progress)
        return self._evaluations.latest

    def has_just_passed(self, every_steps: int | None) -> bool:
        """Returns whether the last iteration reached a multiple of `every_steps`, also after a restart."""
        now = self.trainer.env_steps
        before = max(0, now - self.trainer.cadence.iteration_steps)
        return every_steps is not None and now // every_steps > before // every_steps

    def settle_metrics(self) -> None:
        """Moves the metrics from the device into the statistics. Raises RunError if one is not finite."""
        self.trainer.transfers.finish()
        self._add_stats(self.trainer.metrics.take(self.trainer.updates))

    def over_ranks(self, stats: Stats) -> Stats:
        return self._aggregator.merge(stats)

    # The loop's own steps.

    def _warn(self, text: str) -> None:
        self.coordinator.tell(Warned(text))

    @property
    def _progress(self) -> Progress:
        return Progress(self.trainer.env_steps, self.trainer.updates, self._aggregator.seconds)

    @property
    def _has_evaluated_weights(self) -> bool:
        """Returns whether the present weights are the run's result, and not those of another player."""
        return self._group == MAIN_GROUP and all(hook.allows_evaluation(self) for hook in self._hooks)

    def _keep_if_due(self) -> None:
        if self._has_evaluated_weights:
            self._checkpointer.keep_if_due(self._progress)

    def _between_iterations(self) -> None:
        trainer = self.trainer
        self._keep_if_due()
        for hook in self._hooks:
            hook.after_iteration(self)
        if ends_row(trainer.env_steps // trainer.cadence.iteration_steps):
            self._report(ends_row=True)
        self._stop_at("env_steps", trainer.env_steps)
        self._stop_at("updates", trainer.updates)
        for hook in self._hooks:
            hook.before_iteration(self)
        self._keep_if_due()  # what fell due while another player had its turn

    def _save_at_end(self, finished: Finished) -> None:
        for hook in self._hooks:
            hook.before_last_save(self, finished)
        if finished.cause == "budget":
            self.request_evaluation()
        self._save()
        while self._saves.lasts:
            self.coordinator.idle(1.0)
            self._save()

    def _take_dataset(self) -> None:
        """Gives the algorithm the dataset once, before any live data, and before its weights first act."""
        if self._dataset:
            self._dataset.request(Weights(0, b""), 0)
            self._learn(self._awaited(self._dataset), is_dataset=True)
            self._close_dataset()

    def _close_dataset(self) -> None:
        if self._dataset:
            self._dataset.close()
            self._dataset = None

    def _next_unrolls(self) -> Unrolls:
        """Publishes the current weights, waits until every rank has its data, and returns this rank's."""
        trainer = self.trainer
        self.settle_metrics()
        arrays = self._checkpointer.model_arrays() if self._source.needs_weights else {}
        data = weights.encode(
            {name: array for name, array in arrays.items() if is_sent(self.algorithm, name)}
        )
        until_stop = (self._config.stop.env_steps or math.inf) - trainer.env_steps
        steps_left = min([until_stop, *(hook.steps_left(self) for hook in self._hooks)])
        player_version = trainer.player_state.player_version
        published = Weights(trainer.updates, data, player_version, self._settings, steps_left)
        self._source.request(published, trainer.own_steps)
        if self.has_just_passed(self._config.eval.every_steps):
            self.request_evaluation()
        with self._timing("saving"):
            self._checkpointer.spill()
        return self._awaited(self._source)

    def _awaited(self, source: Source[Unrolls]) -> Unrolls:
        while True:
            awaits_evaluator = self._evaluations.is_ahead(self.coordinator.orders)
            with self._timing("evaluating" if awaits_evaluator else "waiting"):
                if awaits_evaluator:
                    self.coordinator.idle(_WAIT_SECONDS)
                vote = self._aggregator.vote(waiting=awaits_evaluator or not source.wait(_WAIT_SECONDS))
            self._act_on(vote)
            if not vote.waiting:
                break
        unrolls, stats = source.take()
        reclaim_signals()  # an env in this process may have taken them, in any reset or step
        private = stats.take_private()
        for hook in self._hooks:
            hook.on_private_stats(private)
        self._add_stats(stats)
        return unrolls

    def _add_stats(self, stats: Stats) -> None:
        self._stats.merge(stats)
        for hook in self._hooks:
            hook.on_stats(stats)

    def _learn(self, unrolls: Unrolls, *, is_dataset: bool = False) -> None:
        """Makes one iteration's updates, with a vote after every `Aggregator.stride` of them.

        A checkpoint cannot hold the rest of an iteration, so saves and stops wait for its end.
        """
        trainer, aggregator = self.trainer, self._aggregator
        started = time.monotonic()
        if not (is_dataset or self._config.algo.is_offline):
            lag = float((trainer.updates - unrolls.origin["version"]).sum())
            self._add_stats(Stats(policy_lag=(lag, len(unrolls))))
        since_vote = 0
        for _ in trainer.iterate(self.algorithm, unrolls, is_dataset=is_dataset):
            self.coordinator.keep_alive()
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
        self.coordinator.keep_alive()
        if vote.ordered and not vote.hurried:  # a controller ends the run, so these are its last weights
            self.request_evaluation()
        if vote.ordered or vote.signalled:
            raise _Stop(Finished("ordered" if vote.ordered else "signal", ""))
        if vote.out_of_time:
            self._stop_at("seconds", math.inf)
        if vote.save:
            self._save()
        elif vote.report:
            self._report()

    def _report(self, progress: Progress | None = None, *, ends_row: bool = False) -> None:
        self.settle_metrics()
        now, stats, self._stats = time.perf_counter(), self._stats, Stats()
        stats.add("seconds/all", now - self._reported_at)
        stats.add("seconds/allreduce", self.ranks.seconds - self._allreduce_seconds)
        self._reported_at, self._allreduce_seconds = now, self.ranks.seconds
        size, merged = self._checkpointer.replay_size(), self._aggregator.merge(stats)
        self.tell(
            Report(progress or self._progress, size, merged, self.trainer.player_state.player, ends_row)
        )
        for hook in self._hooks:
            hook.on_report(self, ends_row=ends_row)

    def _save(self) -> None:
        """Saves a checkpoint. If the file system fails, training goes on and the next try comes soon."""
        progress = self._progress
        self._report(progress)
        if self._saved != (progress.env_steps, progress.updates):
            with self._timing("saving"), self._saves.tolerated():
                self.tell(self._checkpointer.save(progress, self._controller_states()))
                self._saved, self.coordinator.made_progress = (progress.env_steps, progress.updates), True
                self._compilation.save_cache(self.fence)
        self._aggregator.saved(failed=self._saves.lasts)

    def _controller_states(self) -> dict[str, str]:
        states = dict(self.coordinator.orders.states)
        for hook in self._hooks:
            states |= hook.states(self)
        return states

    @contextlib.contextmanager
    def _timing(self, activity: str) -> Iterator[None]:
        """Adds the block's duration to the statistic "seconds/<activity>"."""
        started, in_collectives = time.perf_counter(), self.ranks.seconds
        yield
        self._stats.add(f"seconds/{activity}", time.perf_counter() - started)
        self._allreduce_seconds += self.ranks.seconds - in_collectives  # not to be counted twice
