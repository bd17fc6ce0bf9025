"""A whole run in one process and one thread, where `breakpoint()` works. It uses the same roles."""

import contextlib
import pdb
import signal
import time
from bdb import BdbQuit

from hpcrl.comm.collective import Collective
from hpcrl.comm.messages import Candidate, Event, Orders, PeriodEnded, Played, Tally, Warned, Weights
from hpcrl.config.loading import on_one_rank
from hpcrl.config.validation import resolved
from hpcrl.errors import explain
from hpcrl.league.desk import Desk
from hpcrl.placement import MAIN_GROUP, Plan
from hpcrl.processes import handling, this_process
from hpcrl.replay import Unrolls
from hpcrl.roles.collector import Collector
from hpcrl.roles.evaluator import Evaluator
from hpcrl.roles.hardware import choose_device, use_learning_threads, use_threads
from hpcrl.roles.journal import Journal
from hpcrl.roles.learner import Learner, shared_spec
from hpcrl.roles.ledger import Ledger
from hpcrl.roles.link import Link
from hpcrl.roles.outcome import STOP_SIGNALS, Observer, Outcome, conclude
from hpcrl.seeds import stream
from hpcrl.store.code import using_frozen
from hpcrl.store.rundir import Owner

_RECORD_SECONDS = 1.0


def run_serially(owner: Owner, plan: Plan, observer: Observer, *, post_mortem: bool) -> None:
    """With `post_mortem`, an exception opens pdb where it was raised."""
    signals: list[signal.Signals] = []

    def on_signal(number: signal.Signals) -> None:
        signals.append(number)
        if signals.count(signal.SIGINT) > 1:
            raise KeyboardInterrupt

    def work() -> Outcome:
        try:
            with using_frozen(owner.run.code), contextlib.ExitStack() as stack:
                try:
                    return _Serial(owner, plan, observer, signals, stack).run()
                except BdbQuit:
                    return Outcome("stopped", "left the debugger")
                except Exception as error:
                    if post_mortem:
                        print(explain(error), flush=True)
                        pdb.post_mortem(error.__traceback__)
                    raise
        except KeyboardInterrupt:
            return Outcome("stopped", "interrupted twice, so without a last checkpoint")

    with handling(on_signal, *STOP_SIGNALS):
        conclude(owner, work)


class _Serial:
    """Stands in for the coordinator, and is the learner's feed."""

    def __init__(
        self,
        owner: Owner,
        plan: Plan,
        observer: Observer,
        signals: list[signal.Signals],
        stack: contextlib.ExitStack,
    ) -> None:
        self._owner, self._plan, self._observer, self._signals = owner, plan, observer, signals
        self._config = config = resolved(on_one_rank(owner.run.config()))
        self._journal = stack.enter_context(contextlib.closing(Journal(owner, config, MAIN_GROUP)))
        self._desk = Desk(config, owner.run.league, owner.fence) if config.league else None
        self._link = Link(self._hear)
        self._next_record = 0.0
        record = owner.record
        record.state, record.reason, record.warnings = "running", "", []
        record.keep_groups(config.groups)
        record.roles = [this_process("coordinator", "coordinator")]
        owner.save_plan(plan)
        owner.save_record()
        use_threads(config, 1)
        restarts = record.main.restarts_once_resumed
        self._ledger = Ledger(config, 0, 1, in_order=True)
        self._collectors = []
        for index in range(config.collectors):
            collector = Collector(
                config,
                index,
                stream(config.seed, "collector", index, restarts, 0),
                1,
                self._link.pulse,
                owner.run.code,
            )
            collector.fetch = owner.run.read_weights
            stack.callback(collector.envs.close)
            self._collectors.append(collector)
            self._ledger.greet(index, is_new=True)
        if config.eval.every_steps is not None or config.league:
            self._evaluator = Evaluator(owner.run, config, owner.fence, self._link.pulse)
            stack.callback(self._evaluator.envs.close)

    def run(self) -> Outcome:
        config, owner, slot = self._config, self._owner, self._plan.slot("learner-0")
        device = choose_device(config, slot, lambda text: self._hear(Warned(text)))
        spec = self._collectors[0].envs.spec if self._collectors else shared_spec(config, Collective())
        learner = Learner(owner.run, config, spec, Collective(), device, self._link, self, self._signals)
        use_learning_threads(config, self._plan.nodes[0].cpus, learner.algorithm.model, learner.trainer)
        learner.restore(MAIN_GROUP, owner.fence)
        learner.train()
        if self._desk:
            self._desk.save()
        if completion := self._journal.completion or (self._desk and self._desk.goal_met):
            return Outcome("completed", completion)
        return Outcome(
            "stopped", f"interrupted by {self._signals[0].name}" if self._signals else "stopped by hpcrl stop"
        )

    def _hear(self, event: Event) -> None:
        journal, stop = self._journal, self._link.orders.stop
        desk = self._desk
        desk.hear(event, MAIN_GROUP) if desk and isinstance(event, Played | PeriodEnded) else journal.hear(
            event
        )
        while desk and desk.duels:
            desk.hear(self._evaluator.duel(*desk.duels[0]), MAIN_GROUP)
        period = desk.league.periods.get(MAIN_GROUP) if desk else None
        journal.record.player = period.player if period else journal.record.player
        if journal.take_news() or time.monotonic() >= self._next_record:
            self._next_record = time.monotonic() + _RECORD_SECONDS
            self._owner.charge(*self._plan.holdings(()))
            self._owner.save_record()
            stop |= "stop" in self._owner.run.requests()
        stop |= bool(journal.goal_met or (desk and desk.goal_met))
        self._link.obey(Orders(evaluated_steps=journal.evaluated_steps, period=period, stop=stop))
        self._observer(self._owner.record)

    def advance(self, weights: Weights, env_steps: int) -> None:
        self._ledger.advance(weights, env_steps)

    def serve(self, tenure: int) -> None:
        self._ledger.serve(tenure)

    def wait(self, timeout: float) -> bool:
        for index, lease in list(self._ledger.grants(0.0)):
            collector = self._collectors[index]
            if self._desk:
                collector.follow(self._desk.lineups(time.monotonic())[MAIN_GROUP])
            if collector.needs_weights(lease):
                collector.load(self._ledger.weights(lease.version))
            unrolls, tally = collector.fill(lease)
            self._ledger.deliver(index, lease.number, unrolls, 0.0)
            self._ledger.tally.merge(tally)
            if played := collector.played():
                self._hear(played)
        return self._ledger.is_ready()

    def take(self) -> tuple[list[Unrolls], Tally]:
        return self._ledger.take()

    def offer(self, candidate: Candidate) -> None:
        self._hear(self._evaluator.evaluate(candidate, 0))
