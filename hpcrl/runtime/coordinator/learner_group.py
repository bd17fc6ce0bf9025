"""Holds the coordinator's view of one learner group."""

from collections.abc import Sequence

from msgspec.structs import replace

from hpcrl.comm.messages import (
    Evaluated,
    Evaluation,
    EvaluationDue,
    Event,
    Iterated,
    Orders,
    Resumed,
    Settings,
)
from hpcrl.comm.transport import ServerTransport
from hpcrl.config import Config
from hpcrl.core.errors import RunError
from hpcrl.placement import MAIN_GROUP, Unit
from hpcrl.placement.home_ranks import HOME_RANKS, home_ranks
from hpcrl.runtime.coordinator.best_weights import BestWeights
from hpcrl.runtime.coordinator.controller import Controller
from hpcrl.runtime.coordinator.evaluation_queue import EvaluationQueue
from hpcrl.runtime.coordinator.progress_log import ProgressLog
from hpcrl.runtime.coordinator.supervisor import Supervisor, UnitState
from hpcrl.store.rundir import Owner


class LearnerGroup:
    """The state of one learner group, and the orders for its ranks and the roles that work for them."""

    def __init__(
        self,
        owner: Owner,
        config: Config,
        name: str,
        supervisor: Supervisor,
        controllers: Sequence[Controller],
    ) -> None:
        self.name, self._supervisor, self._controllers = name, supervisor, controllers
        self._owner = owner
        self._config = config
        self._retests = config.evaluations_can_steer
        envs = config.collectors // len(config.groups) * config.collector.envs
        envs += config.learner.envs * config.learner.ranks
        self.log = ProgressLog(owner, name, envs)
        self.learners = supervisor.units[f"learners-{name}"]
        # The count is stored across generations, so that a crash loop of requeued jobs ends too.
        self.learners.restarts.starts = self.log.record.fruitless_starts
        self.learners.fault = f"Last, the run was {owner.record.state}: {owner.record.reason}"
        self._servers = [state for state in self._units() if state.unit.kind == "inference"]
        self._orders = Orders()
        self._sent_to_evaluator = Orders()
        self._sent_to_ranks = Orders()
        self._handled = ""
        self._homes: dict[str, list[int]] | None = None  # by live collector; None while each feeds all ranks
        # The latest env steps, and the time since which the ranks have waited there.
        self._progressed = -1, 0.0
        self.begin_attempt()

    def begin_attempt(self) -> None:
        """Forgets what belonged to the last attempt of the ranks."""
        self.log.reset()
        self._evaluations = EvaluationQueue(self.log, self.learners.attempt, retests=self._retests)
        self._best = BestWeights(self._owner)
        self._has_new_evaluations = False

    def _units(self) -> list[UnitState]:
        return [state for state in self._supervisor.units.values() if state.unit.group == self.name]

    @property
    def is_training(self) -> bool:
        return self.learners.is_live and self.log.training

    @property
    def is_at_rest(self) -> bool:
        """Returns whether the group has nothing left to save, as it has finished or is not training."""
        return self.log.finished is not None or not self.is_training

    @property
    def pause_reason(self) -> str | None:
        return next(filter(None, (one.pause_reason(self.name) for one in self._controllers)), None)

    @property
    def goal_met(self) -> str | None:
        return next((controller.goal_met for controller in self._controllers if controller.goal_met), None)

    @property
    def next_evaluation(self) -> Evaluation | None:
        is_ending = self.log.finished is not None and bool(self.goal_met or self.log.spent_budget)
        return self._evaluations.next(is_ending=is_ending)

    def on_event(self, event: Event) -> None:
        """Passes an event to the progress log and the controllers. Those must not steer by a retest."""
        if isinstance(event, Evaluated) and not self._evaluations.expects(event):
            return
        self.log.on_event(event)
        if isinstance(event, Evaluated) and event.order.is_retest:
            return
        had_met_goal = self.goal_met and not isinstance(event, Resumed)
        for controller in self._controllers:
            controller.on_event(self.name, event)
        if isinstance(event, Iterated):
            self._handled = event.ticket
        elif isinstance(event, EvaluationDue):
            self._evaluations.add(event.env_steps)
        elif isinstance(event, Resumed | Evaluated) and self.name == MAIN_GROUP:
            self._has_new_evaluations = True
            if self._retests and self.goal_met and not had_met_goal:
                self._evaluations.close()

    def flush(self) -> None:
        """Writes the new rows of metrics, and then the best weights that follow from them."""
        self.log.flush()
        if self._has_new_evaluations:
            candidates = self._best.update(self.log.rows("eval"))
            self.log.forget_evaluations(wanted=candidates)
            self._has_new_evaluations = False

    def update(self, common: Orders, transport: ServerTransport) -> None:
        """Rebuilds the group's orders, and sends them at once if they have changed.

        A change for the ranks alone goes only to them.
        """
        self.log.record.fruitless_starts = self.learners.restarts.starts
        self._orders = replace(
            common,
            learners=self.learners.addresses if self.log.training else [],
            attempt=self.learners.attempt,
            evaluated_steps=self.log.evaluated_steps,
            inference=[address for state in self._servers for address in state.addresses],
        )
        before, self._sent_to_evaluator = self._sent_to_evaluator, self._common_for("evaluator")
        ranks_had, self._sent_to_ranks = self._sent_to_ranks, self.orders_for(self.learners.unit)
        ranks = [self.learners] if ranks_had != self._sent_to_ranks else []
        for state in self._units() if before != self._sent_to_evaluator else ranks:
            for contact in state.contacts.values():
                transport.send(contact.peer, self.orders_for(state.unit))

    def assign_homes(self, heard_since: float) -> None:
        """Shares the ranks among the collectors that have started, and were heard since that time."""
        ranks = len(self.learners.unit.slots)
        if ranks <= HOME_RANKS or self._orders.in_order:  # a deterministic run fixes each lease's collector
            self._homes = None
            return
        live = [
            state.unit.name
            for state in self._units()
            for contact in state.contacts.values()
            if state.unit.kind == "collector"
            and contact.heartbeat.stuck_seconds is not None
            and contact.time >= heard_since
        ]
        self._homes = {name: home_ranks(position, len(live), ranks) for position, name in enumerate(live)}

    def orders_for(self, unit: Unit) -> Orders:
        kind = unit.kind
        if kind == "collector" and self._homes is not None:
            return replace(self._common_for(kind), homes=self._homes.get(unit.name, []))
        if kind != "learner":
            return self._common_for(kind)
        settings = Settings.merged(
            [controller.settings for controller in self._controllers if controller.settings]
        )
        if self.name != MAIN_GROUP:
            return replace(self._common_for(kind), settings=settings)
        return replace(
            self._common_for(kind),
            handled=self._handled,
            settings=settings,
            states={one.name: one.state for one in self._controllers if one.state},
        )

    def _common_for(self, kind: str) -> Orders:
        """Returns the orders without the parts that change at every iteration, and concern only ranks."""
        own = {one.name: one.order(self.name, kind) for one in self._controllers if one.name}
        evaluation = self.next_evaluation if kind == "evaluator" else None
        return replace(self._orders, controllers=own, evaluation=evaluation)

    def require_data(self, now: float, limit: float, *, excused: bool) -> None:
        """Raises RunError if the ranks have waited `limit` seconds for data. `excused` restarts the timer."""
        record = self.log.record
        waiting = record.time_shares.get("waiting", 1.0) > 0.9 and not (self.is_at_rest or self.pause_reason)
        if record.progress.env_steps != self._progressed[0] or excused or not waiting:
            self._progressed = record.progress.env_steps, now
        elif now - self._progressed[1] > limit:
            raise RunError(
                f"The learners got no data for {limit:g} s (coordinator.start_seconds). "
                + self._advice_on_data()
            )

    def _advice_on_data(self) -> str:
        if self._config.algo.is_offline:
            return "They are still reading algo.dataset. Raise the limit, or put the files on a faster disk."
        advice = "If the env is that slow, raise the limit."
        if self._config.algo.is_mixing:
            advice = "If the env is that slow, or algo.dataset takes that long to read, raise the limit."
        if self._config.collectors:
            advice += (
                f" If collectors cannot reach {', '.join(self.learners.addresses)}, set cluster.interface or "
                "cluster.port_range."
            )
        return advice
