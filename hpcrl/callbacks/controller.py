"""Holds the controller that calls a config's callbacks."""

import json
from bdb import BdbQuit

from msgspec.structs import astuple

from hpcrl.callbacks.attributes import Attributes
from hpcrl.callbacks.callback import make_callback
from hpcrl.callbacks.run import Run
from hpcrl.callbacks.state import CALLBACKS, CallbackState, plain
from hpcrl.comm.messages import Evaluated, Event, Iterated, Resumed, Settings, Stats
from hpcrl.config import Config
from hpcrl.core.errors import InputError, RunError, without_own_frames
from hpcrl.envs.info import is_success, success_rates
from hpcrl.placement import MAIN_GROUP
from hpcrl.runtime.coordinator.controller import Controller
from hpcrl.runtime.coordinator.progress_log import ProgressLog
from hpcrl.store.metrics import Row, is_measured
from hpcrl.store.record import Progress
from hpcrl.store.rundir import Owner


class CallbackController(Controller):
    """Calls the callbacks once for each iteration and evaluation of the main group that the run keeps.

    Its state rolls back with the checkpoint. Whatever that holds and the state has not heard of is told after
    the restart.
    """

    name = CALLBACKS

    def __init__(self, config: Config, owner: Owner | None) -> None:
        self._config, self._owner = config, owner
        self._build()

    def _build(self) -> None:
        self._callbacks = [make_callback(entry) for entry in self._config.callbacks]
        # Known by their classes, so that adding another callback in mid-run does not shift them.
        names = [type(callback).__name__ for callback in self._callbacks]
        self._attributes = {
            f"{name} {names[:index].count(name)}": Attributes(self._callbacks[index])
            for index, name in enumerate(names)
        }

    def begin(self, log: ProgressLog) -> None:
        self._log = log

    def order(self, group: str, kind: str) -> bool | None:
        """Tells the ranks whether the settings in their orders are known yet."""
        return self.state is not None if kind == "learner" else None

    def on_event(self, group: str, event: Event) -> None:
        if group != MAIN_GROUP or not isinstance(event, Resumed | Iterated | Evaluated):
            return
        if isinstance(event, Resumed):
            self._resume(event)
        if isinstance(event, Iterated):
            self._on_iteration(event)
        else:
            self._on_evaluations()
        saved, last = self._saved, self.settings or Settings()
        saved.own = plain(saved.own, "run.state")  # so that it has the same form with and without a restart
        saved.attributes = {key: attributes.changed() for key, attributes in self._attributes.items()}
        self.state, self.goal_met = saved.encode(self._config), saved.stop
        if (now := (json.dumps(saved.algo), json.dumps(saved.env))) != (last.algo, last.env):
            self.settings = Settings(last.revision + 1, *now)

    def _resume(self, event: Resumed) -> None:
        assert self._owner
        if self.state:  # the instances have gone on since the checkpoint
            self._build()
        text, progress = event.states.get(self.name), self._log.record.progress
        fresh = CallbackState(iterated=progress.env_steps, evaluated=self._log.evaluated_steps)
        self._saved = CallbackState.decode(text, self._config) if text else fresh
        for key, attributes in self._attributes.items():
            attributes.restore(self._saved.attributes.get(key, {}))
        self._run = Run(self._config, self._owner.run.path, self._saved, self._add_metric)
        self._advance(progress)
        if not text:
            self._call("on_start")

    def _advance(self, progress: Progress) -> None:
        self._run.env_steps, self._run.updates, self._run.seconds = astuple(progress)

    def _on_iteration(self, event: Iterated) -> None:
        saved, stats = self._saved, Stats(event.stats)
        self._advance(event.progress)
        if event.progress.env_steps > saved.iterated:
            saved.iterated, self._run.episodes = event.progress.env_steps, int(stats.get("return", (0, 0))[1])
            # Many envs give a success key only when it is true.
            saved.metrics |= {name: 0.0 for name in saved.metrics if is_success(name) and self._run.episodes}
            saved.metrics |= {
                name: one for name, one in stats.means().items() if not name.startswith("seconds/")
            }
            saved.metrics |= success_rates(stats)
            self._call("on_iteration")

    def _on_evaluations(self) -> None:
        for row in self._log.rows("eval"):
            if row["env_steps"] > self._saved.evaluated:
                self._saved.evaluated = row["env_steps"]
                self._call("on_evaluation", row)

    def _add_metric(self, name: str, value: float) -> None:
        if is_measured(name) or name in self._saved.metrics:
            raise InputError(f"run.log: hpcrl logs {name!r} itself. Choose another name.")
        self._logged[name] = value

    def _call(self, method: str, row: Row | None = None) -> None:
        self._logged: dict[str, float] = {}
        for callback in self._callbacks:
            kind = type(callback).__name__
            try:
                getattr(callback, method)(self._run, *([dict(row)] if row else []))
            except BdbQuit:
                raise
            except (Exception, SystemExit) as error:
                raise RunError(f"{without_own_frames(error)}\n(in the callback {kind}.{method})") from error
        self._log.log(self._logged, row)
