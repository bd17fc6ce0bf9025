"""A learner group with those that serve it, as the coordinator sees them."""

from collections.abc import Callable

from msgspec.structs import replace

from hpcrl.comm.messages import Evaluated, Event, Orders
from hpcrl.config import Config
from hpcrl.errors import RunError
from hpcrl.roles.journal import Journal
from hpcrl.roles.supervisor import Supervisor
from hpcrl.store.rundir import Owner


class Squad:
    def __init__(self, owner: Owner, config: Config, group: str, supervisor: Supervisor) -> None:
        self.group, self._config, self._supervisor = group, config, supervisor
        self.journal = Journal(owner, config, group)
        self.learners = supervisor.watches[f"learners-{group}"]
        self.learners.fault = f"Last, the run was {owner.record.state}: {owner.record.reason}"
        self._servers = [watch for watch in supervisor.of_group(group) if watch.unit.kind == "inference"]
        self._orders = Orders()
        self._fed = (-1, 0.0)  # the env steps, and since when they have stood there

    @property
    def is_training(self) -> bool:
        return self.learners.is_live and self.journal.training

    @property
    def is_at_rest(self) -> bool:
        return self.journal.finished is not None or not self.is_training

    def hear(self, event: Event) -> None:
        if not isinstance(event, Evaluated) or event.attempt == self.learners.attempt:
            self.journal.hear(event)

    def update(self, common: Orders, send: Callable[[bytes, Orders], None]) -> None:
        """Tells all of a change at once, but for new chances of opponents: those go with the next answer."""
        before, self._orders = (
            self._orders,
            replace(
                common,
                learners=self.learners.addresses if self.journal.training else [],
                attempt=self.learners.attempt,
                evaluated_steps=self.journal.evaluated_steps,
                inference=[address for watch in self._servers for address in watch.addresses],
            ),
        )
        if replace(before, lineup=None) != replace(self._orders, lineup=None):
            for watch in self._supervisor.of_group(self.group):
                for contact in watch.contacts.values():
                    send(contact.peer, self.orders_for(watch.unit.kind))

    def orders_for(self, kind: str) -> Orders:
        orders = self._orders
        return replace(
            orders,
            lineup=orders.lineup if kind == "collector" else None,
            duels=orders.duels if kind == "evaluator" else [],
        )

    def refuse_starvation(self, now: float, *, excused: bool) -> None:
        record, limit = self.journal.record, self._config.coordinator.start_seconds
        waiting = record.time_shares.get("waiting", 1.0) > 0.9
        if record.progress.env_steps != self._fed[0] or excused or self.is_at_rest or not waiting:
            self._fed = record.progress.env_steps, now
        elif now - self._fed[1] > limit:
            raise RunError(
                f"The learners got no data for {limit:g} s (coordinator.start_seconds). If the env is that "
                f"slow, raise the limit. If collectors cannot reach {', '.join(self.learners.addresses)}, "
                "set cluster.interface or cluster.port_range."
            )
