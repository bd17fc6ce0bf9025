"""The Controller interface, through which a feature steers a run, and the controller that every run has."""

from typing import Any

from hpcrl.comm.messages import Evaluated, Event


class Controller:
    """Lives in the coordinator. It hears the roles' events, gives them orders, and can end the run."""

    name = ""  # the key of its orders in `Orders.controllers`, and of a `ControllerEvent` for it
    goal_met: str | None = None  # once it is set, the learners save and the run completes with this reason

    def on_event(self, group: str, event: Event) -> None:
        """Is called once for each event of a learner group, its collectors or the evaluator."""

    def order(self, group: str, kind: str) -> Any:
        """Returns the standing order for the group's roles of this kind, as a value that msgspec encodes."""

    def pause_reason(self, group: str) -> str | None:
        """Says why the controller keeps the group idle, if it does. `status` shows it."""

    def save(self) -> None:
        """Writes its state to the run directory. It is called every few seconds, and at the end."""


class ReturnGoal(Controller):
    """Implements stop.eval_return. The ranks check their own budgets, as those must fall on an exact step."""

    def __init__(self, goal: float | None) -> None:
        self._goal = goal

    def on_event(self, group: str, event: Event) -> None:
        if isinstance(event, Evaluated) and self._goal is not None and event.mean_return >= self._goal:
            self.goal_met = self.goal_met or (
                f"reached stop.eval_return ({self._goal:g}) with {event.mean_return:.6g} "
                f"at {event.progress.env_steps:,} env steps"
            )
