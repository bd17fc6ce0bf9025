"""How a started process becomes a role: it reads its part from the run directory and connects."""

import contextlib
import functools
import logging
import math
import os
import signal
import time
from collections.abc import Callable, Iterator

from hpcrl.comm.addresses import listening_host
from hpcrl.comm.collective import Collective
from hpcrl.comm.messages import Candidate, Entrant, Failed, WantCandidate, Warned
from hpcrl.comm.sockets import MAX_DATA_BYTES, Clients, Keys, Server
from hpcrl.config.validation import resolved, validate
from hpcrl.errors import Crashed, InputError, explain
from hpcrl.processes import cpu_count, handling, log_to_output, without_launcher_variables
from hpcrl.roles.feed import SocketFeed
from hpcrl.roles.ledger import Ledger
from hpcrl.roles.link import AttemptOver, Manner, SocketLink
from hpcrl.seeds import stream
from hpcrl.store.code import using_frozen
from hpcrl.store.files import Fence, Superseded, await_path
from hpcrl.store.rundir import RunDir

log = logging.getLogger(__name__)

_ASK_SECONDS = 10.0


class Member:
    """One process of a unit. Whatever imports torch is imported late, once heartbeats are under way."""

    def __init__(self, run: RunDir, unit_name: str, epoch: int, attempt: int, manner: Manner) -> None:
        self._run, self._epoch, self._attempt = run, epoch, attempt
        self._start = run.start(epoch)
        self._config = validate(self._start.config)
        self._secret = run.secret()
        self._unit = self._start.plan.unit(unit_name)
        self._ranks = Collective()
        if len(self._unit.slots) > 1:
            from hpcrl.comm.mpi import MpiCollective

            self._ranks = MpiCollective(
                in_rank_order=self._config.deterministic, cuda_aware=self._config.cluster.cuda_aware_mpi
            )
        self._slot = slot = self._unit.slots[self._ranks.rank]
        log_to_output(run.log(slot.name) if len(self._unit.slots) > 1 else None)
        log.info("%s starts: epoch %d, attempt %d, process %d.", slot.name, epoch, attempt, os.getpid())
        self._link = SocketLink(
            self._start,
            Keys.for_control(self._secret, epoch),
            self._config.coordinator,
            name=slot.name,
            kind=slot.kind,
            attempt=attempt,
            manner=manner,
        )

    def serve(self) -> int:
        """Returns the exit status."""
        work = {
            "learner": self._learn,
            "collector": self._collect,
            "evaluator": self._evaluate,
            "inference": self._infer,
        }
        try:
            # An env that starts MPI or srun of its own must not take itself for one of the ranks.
            for name in os.environ.keys() - without_launcher_variables(os.environ, keep_slurm=True).keys():
                del os.environ[name]
            with contextlib.suppress(OSError):
                os.chdir(self._start.cwd)
            with using_frozen(self._run.code):
                self._config = resolved(self._config)
                work[self._slot.kind]()
            return 0
        except BaseException as error:
            log.exception("%s failed.", self._slot.name)
            if not isinstance(error, Superseded | Crashed) and not self._ranks.is_own_error(error):
                self._link.tell(Failed(explain(error), bad_input=isinstance(error, InputError)))
                self._link.await_dismissal()  # exiting could hide the cause behind a peer's crash
            return 1

    def _fence(self) -> Fence:
        self._link.await_orders()  # by then the coordinator has made it
        return Fence(await_path(self._run.fence(self._epoch, f"{self._unit.name}.{self._attempt}").folder))

    def _listen(self, keys: Keys) -> tuple[str, Server]:
        assert self._slot.port is not None
        host = listening_host(self._start.plan, self._config.cluster.interface)
        server = Server(host, self._slot.port, keys, MAX_DATA_BYTES)
        self._link.announce(server.address, server.port)
        return host, server

    @property
    def _inference_keys(self) -> Keys:
        return Keys.for_data(self._secret, self._epoch, f"{self._slot.group} inference", 0)

    def _learn(self) -> None:
        config, ranks, slot, link = self._config, self._ranks, self._slot, self._link
        signals: list[signal.Signals] = []
        with handling(signals.append, signal.SIGTERM):
            ranks.require_size(len(self._unit.slots))
            host, server = self._listen(Keys.for_data(self._secret, self._epoch, slot.group, self._attempt))

            from hpcrl.roles.hardware import choose_device, tune_allocator, use_learning_threads, use_threads
            from hpcrl.roles.learner import Learner, shared_spec

            use_threads(config, 1)
            tune_allocator()
            device = choose_device(config, slot, lambda text: link.tell(Warned(text)))
            if device.type == "cuda" and config.cluster.cuda_aware_mpi:
                ranks.require_cuda_aware(device)
            if ranks.size > 1 and config.cluster.allreduce == "nccl":
                from hpcrl.comm.nccl import use_nccl

                if device.type == "cuda":  # without one, as on a laptop, the same config still runs
                    use_nccl(ranks, host)
            link.await_orders()
            cached = config.league.cache_size if config.league else 0
            ledger = Ledger(config, ranks.rank, ranks.size, in_order=link.orders.in_order)
            feed = SocketFeed(server, ledger, link, functools.lru_cache(cached)(self._run.read_weights))
            learner = Learner(
                self._run, config, shared_spec(config, ranks), ranks, device, link, feed, signals
            )
            neighbours = sum((one.kind, one.host) == ("learner", slot.host) for one in self._start.plan.roles)
            cpus = min(slot.cpus, max(1, cpu_count() // neighbours))
            threads = use_learning_threads(config, cpus, learner.algorithm.model, learner.trainer)
            log.info(
                "Learning on %s with %d thread(s), as rank %d of %d.", device, threads, ranks.rank, ranks.size
            )
            learner.restore(slot.group, self._fence())
            learner.train()
            link.await_dismissal()  # the evaluator may still want the last weights
            ranks.close()

    def _collect(self) -> None:
        from hpcrl.roles.collector import Collector
        from hpcrl.roles.courier import Courier
        from hpcrl.roles.hardware import use_threads
        from hpcrl.roles.inference import RemoteActor

        config, slot, link = self._config, self._slot, self._link
        rng = stream(config.seed, "collector", slot.index, self._start.restarts, self._incarnation())
        index = slot.index // len(config.groups)  # within its group
        collector = Collector(config, index, rng, use_threads(config, slot.cpus), link.pulse, self._run.code)
        remote = RemoteActor(
            link, self._inference_keys, index, collector.policy.state_size, lambda: collector.version
        )
        if config.inference.count:
            collector.act_with(remote)
        with contextlib.closing(collector.envs):
            for ranks, attempt, lasts in self._learner_attempts(slice(None)):
                collector.forget()
                remote.attempt = attempt
                courier = Courier(collector, index, ranks, link, attempt, config.coordinator.hang_seconds / 4)
                with contextlib.suppress(AttemptOver):
                    while lasts():
                        courier.work()

    def _infer(self) -> None:
        _, server = self._listen(self._inference_keys)

        from hpcrl.roles.hardware import choose_device, use_threads
        from hpcrl.roles.inference import InferenceServer
        from hpcrl.roles.learner import shared_spec

        config, slot, link = self._config, self._slot, self._link
        use_threads(config, slot.cpus)
        device = choose_device(config, slot, lambda text: link.tell(Warned(text)))
        rng = stream(config.seed, "inference", slot.index, self._epoch, self._attempt)
        inference = InferenceServer(config, shared_spec(config, self._ranks), server, device, rng)
        rank = slot.index // len(config.groups) % config.learner.ranks
        for ranks, attempt, lasts in self._learner_attempts(slice(rank, rank + 1)):
            inference.forget()
            while lasts():
                link.pulse()
                link.fruitful |= inference.work(ranks, attempt)

    def _incarnation(self) -> int:
        """0 for a slot's first process, whatever its attempt is called, so that seeds repeat."""
        self._link.await_orders()
        return 0 if self._link.orders.in_order else self._attempt

    def _evaluate(self) -> None:
        from hpcrl.roles.evaluator import Evaluator
        from hpcrl.roles.hardware import use_threads

        link = self._link
        use_threads(self._config, self._slot.cpus)
        evaluator = Evaluator(self._run, self._config, self._fence(), link.pulse)
        told: dict[tuple[Entrant, Entrant], float] = {}  # duel -> when
        with contextlib.closing(evaluator.envs):
            for aggregator, attempt, lasts in self._learner_attempts(slice(1)):
                done, ask_at = link.orders.evaluated_steps, 0.0
                while lasts():
                    link.pulse()
                    for (
                        duel
                    ) in link.orders.duels:  # again if it is still wanted long after: the result was lost
                        if (
                            time.monotonic() - told.get(duel, -math.inf) > _ASK_SECONDS
                            and duel in link.orders.duels
                        ):
                            link.tell(evaluator.duel(*duel))
                            told[duel], link.fruitful = time.monotonic(), True
                    if time.monotonic() >= ask_at:  # again and again, as a reconnection loses the question
                        aggregator.send(0, WantCandidate(done))
                        ask_at = time.monotonic() + _ASK_SECONDS
                    for _, candidate in aggregator.receive(0.1):
                        if isinstance(candidate, Candidate) and candidate.progress.env_steps > done:
                            link.tell(evaluator.evaluate(candidate, attempt))
                            link.fruitful, done, ask_at = True, candidate.progress.env_steps, 0.0

    def _learner_attempts(self, which: slice) -> Iterator[tuple[Clients, int, Callable[[], bool]]]:
        """Until dismissal: connections to each attempt's ranks, its number, and whether it still lasts."""
        link = self._link
        while not (orders := link.orders).dismissed:
            if not orders.learners:
                link.idle()
                continue

            def lasts(attempt: int = orders.attempt) -> bool:
                return link.orders.attempt == attempt and not link.orders.dismissed

            keys = Keys.for_data(self._secret, self._epoch, self._slot.group, orders.attempt)
            with contextlib.closing(Clients(orders.learners[which], keys, MAX_DATA_BYTES)) as ranks:
                yield ranks, orders.attempt, lasts
