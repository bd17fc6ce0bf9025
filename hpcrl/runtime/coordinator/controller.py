"""Defines the `Controller` interface, through which a feature steers a run, and `ReturnGoal`."""

from typing import Any

from hpcrl.comm.messages import Evaluated, Event, Resumed, Settings
from hpcrl.placement import MAIN_GROUP
from hpcrl.runtime.coordinator.progress_log import ProgressLog


class Controller:
    """An object in the coordinator that hears the roles' events, gives them orders and can end the run."""

    name = ""  # the key of its orders in `Orders.controllers`, and of a `ControllerEvent` for it
    goal_met: str | None = None  # once it is set, the learners save and the run completes with this reason
    settings: Settings | None = None  # what it has changed of the algorithm and the envs
    # JSON that is saved in the main group's checkpoints. `Resumed.states` brings it back, under `name`.
    state: str | None = None

    def begin(self, log: ProgressLog) -> None:
        """Gives the controller the main group's log, which has handled each event before it does."""

    def on_event(self, group: str, event: Event) -> None:
        """Handles an event of a learner group, its collectors or the evaluator. Each event comes once."""

    def order(self, group: str, kind: str) -> Any:
        """Returns the current order for the group's roles of this kind, as a value that msgspec encodes."""

    def pause_reason(self, group: str) -> str | None:
        """Returns why the controller keeps the group idle, for `hpcrl status`, or None if it does not."""

    def save(self) -> None:
        """Writes any state that does not roll back with a checkpoint, every few seconds and at the end."""


class ReturnGoal(Controller):
    """The controller that ends a run when an evaluation reaches stop.eval_return.

    The ranks check the other stop rules themselves, because those must take effect at an exact step.
    """

    def __init__(self, goal: float | None) -> None:
        self._goal = goal

    def begin(self, log: ProgressLog) -> None:
        self._log = log

    def on_event(self, group: str, event: Event) -> None:
        if self._goal is None or group != MAIN_GROUP or not isinstance(event, Resumed | Evaluated):
            return
        self.goal_met = None  # a restart may have rolled back the evaluation that met it
        if self._log.is_retested:  # there is none, or the run had completed and the user wants more
            return
        last = self._log.rows("eval")[-1]
        if last["return"] is not None and last["return"] >= self._goal:
            self.goal_met = (
                f"reached stop.eval_return ({self._goal:g}) with {last['return']:.6g} "
                f"at {last['env_steps']:,} env steps"
            )
