"""Runs all roles in one process and one thread, where `breakpoint()` works.

The learner's loop drives everything. It steps the collectors when it waits for data, and the coordinator and
the evaluator whenever it has an event.
"""

import contextlib
import pdb
import signal
from bdb import BdbQuit
from typing import NamedTuple, NoReturn

from hpcrl.comm.collective import Collective
from hpcrl.comm.messages import Stats, Weights
from hpcrl.comm.transport import MemoryTransport
from hpcrl.config import Config
from hpcrl.config.loading import on_one_rank
from hpcrl.config.validation import resolved
from hpcrl.core.clock import AwakeClock
from hpcrl.core.errors import RunError, explain
from hpcrl.core.processes import handling
from hpcrl.core.seeds import GlobalGenerators, stream
from hpcrl.placement import MAIN_GROUP, Plan, Unit
from hpcrl.replay import PackedUnrolls
from hpcrl.roles import factory
from hpcrl.roles.coordinator_main import make_controllers
from hpcrl.runtime import cpu_threads, devices
from hpcrl.runtime.collector.collector import Collector
from hpcrl.runtime.coordinator.coordinator import Coordinator
from hpcrl.runtime.coordinator.launcher import Handle, Launcher
from hpcrl.runtime.coordinator.run_outcome import STOP_SIGNALS, Observer, Outcome, run_and_record
from hpcrl.runtime.coordinator_client import CoordinatorClient
from hpcrl.runtime.evaluator import Evaluator
from hpcrl.runtime.learner.lease_table import LeaseTable
from hpcrl.store.code import using_frozen
from hpcrl.store.rundir import Owner


class _Ended(BaseException):
    """Carries the coordinator's outcome out of the learner's loop."""


def run_serially(
    owner: Owner, plan: Plan, observer: Observer, signals: list[signal.Signals], *, post_mortem: bool
) -> None:
    """Runs one generation in this thread and records the outcome.

    Stop signals are appended to `signals`. With `post_mortem`, an exception opens pdb where it was raised.
    """

    def on_signal(number: signal.Signals) -> None:
        signals.append(number)
        if signals.count(signal.SIGINT) > 1:
            raise _Ended(Outcome("stopped", "interrupted twice, so without a last checkpoint"))

    def work() -> Outcome:
        with using_frozen(owner.run.code), GlobalGenerators(0), contextlib.ExitStack() as stack:
            try:
                _SerialRun(owner, plan, observer).run(signals, stack)
            except _Ended as ended:
                return ended.args[0]
            except BdbQuit:
                return Outcome("stopped", "left the debugger")
            except Exception as error:
                if post_mortem:
                    print(explain(error), flush=True)
                    original = error.__cause__ if isinstance(error, RunError) else None  # as a callback's
                    pdb.post_mortem((original or error).__traceback__)
                raise

    with handling(on_signal, *STOP_SIGNALS):
        run_and_record(owner, work)


class _SerialCollector(NamedTuple):
    collector: Collector
    client: CoordinatorClient
    generators: GlobalGenerators  # the global ones, as a process of its own would have them


class _InProcessSource:
    """A `Source` that fills each lease by calling its collector, in the order of a deterministic run."""

    needs_weights = True

    def __init__(self, config: Config, collectors: list[_SerialCollector]) -> None:
        self._collectors, self._leases = collectors, LeaseTable(config, 0, 1, in_order=True)
        for index in range(len(collectors)):
            self._leases.greet(index, is_new=True)

    def request(self, weights: Weights, env_steps: int) -> None:
        self._leases.request(weights, env_steps)

    def wait(self, timeout: float) -> bool:
        for index, lease in list(self._leases.grants(0.0)):
            collector, client, generators = self._collectors[index]
            if collector.needs_weights(lease):
                collector.load(self._leases.weights(lease.version))
            with generators:
                unrolls, stats = collector.fill(lease)
            self._leases.deliver(index, lease.number, unrolls, 0.0, stats)
            for event in collector.take_events():
                client.tell(event)
        return self._leases.is_ready()

    def take(self) -> tuple[PackedUnrolls, Stats]:
        parts, stats = self._leases.take()
        return PackedUnrolls.join(parts), stats

    def close(self) -> None:
        """Does nothing, as the run closes the collectors' envs."""


class _SerialRun(Launcher):
    """A launcher that starts no processes. Its roles talk to the coordinator through memory."""

    def __init__(self, owner: Owner, plan: Plan, observer: Observer) -> None:
        self._owner, self._plan, self._observer, self._transport = owner, plan, observer, MemoryTransport()
        self._clients = {
            slot.name: CoordinatorClient(
                slot, 1, self._step_all if slot.kind == "learner" else self._exchange
            )
            for slot in plan.roles[1:]  # the first is the coordinator
        }
        self._transport.peers = {name.encode(): client.receive for name, client in self._clients.items()}
        self._evaluator: Evaluator | None = None

    def plan(self, config: Config) -> Plan:
        return self._plan

    def start(self, unit: Unit, generation: int, attempt: int) -> Handle:
        return Handle(is_external=True)

    def _exchange(self) -> None:
        """Delivers every role's heartbeat and steps the coordinator. Raises `_Ended` if the run is over."""
        self._transport.inbox += [(name.encode(), one.heartbeat()) for name, one in self._clients.items()]
        if outcome := self._coordinator.step(0):
            raise _Ended(outcome)
        self._observer(self._owner.record)

    def _step_all(self) -> None:
        """Steps the coordinator, and then lets the evaluator carry out its orders."""
        self._exchange()
        if self._evaluator:
            for event in self._evaluator.apply_orders(self._clients["evaluator"].orders):
                self._clients["evaluator"].tell(event)

    def run(self, signals: list[signal.Signals], stack: contextlib.ExitStack) -> NoReturn:
        """Builds the roles and trains, until the coordinator ends the run through `_Ended`."""
        owner, ranks, clients = self._owner, Collective(), self._clients
        config = resolved(on_one_rank(owner.run.config()))
        controllers = make_controllers(config, owner)
        self._coordinator = Coordinator(
            owner, config, self, self._transport, AwakeClock(), controllers, signals
        )
        stack.callback(self._coordinator.close)
        self._coordinator.step(0)  # starts the units, so that their heartbeats are admitted
        self._exchange()
        cpu_threads.use_threads(config, 1)
        collectors, client = [], clients["learner-0"]
        for index in range(config.collectors):
            rng = stream(config.seed, "collector", index, owner.record.main.restarts_once_resumed, 0)
            with (generators := GlobalGenerators(0)):
                collector = factory.make_collector(config, index, rng, owner.run.code)
            stack.callback(collector.envs.close)
            collectors.append(_SerialCollector(collector, clients[f"collector-{index}"], generators))
        device = devices.choose_device(
            config, slot := self._plan.slot("learner-0"), ranks, client.tell, in_job=self._plan.has_job_gpus
        )
        if "evaluator" in clients:
            self._evaluator = factory.make_evaluator(config, owner.run, owner.fence)
            stack.callback(self._evaluator.close)
        spec = collectors[0].collector.envs.spec if collectors else None
        source, restarts = _InProcessSource(config, collectors), owner.record.main.restarts_once_resumed
        learner = factory.make_learner(
            config, slot, restarts, owner.run.code, ranks, device, client, source, spec=spec
        )
        stack.callback(learner.close)
        cpus = config.learner.cpus or self._plan.nodes[0].cpus
        cpu_threads.use_learning_threads(config, cpus, learner.algorithm.model, learner.trainer)
        learner.restore(owner.run, MAIN_GROUP, owner.fence)
        learner.train()
        while True:
            client.idle(0.01)
            self._step_all()
