"""Holds the main loops of the learner rank, collector, evaluator and inference server processes."""

import contextlib
import functools
import gc
import logging
import os
import signal
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from hpcrl.comm.addresses import listening_host
from hpcrl.comm.collective import Collective
from hpcrl.comm.messages import Failed, Warned
from hpcrl.comm.sockets import MAX_DATA_BYTES, Clients, Keys, Server
from hpcrl.config.validation import resolved, validate
from hpcrl.core.errors import Crashed, explain
from hpcrl.core.failures import cause_of, first_line, patiently
from hpcrl.core.processes import handling, log_to_output, tune_allocator, without_launcher_variables
from hpcrl.core.seeds import stream
from hpcrl.roles.binding import Binding
from hpcrl.roles.job_check import check_if_due
from hpcrl.runtime.coordinator_client import AttemptOver, SocketCoordinatorClient, StartMode
from hpcrl.runtime.learner.lease_table import LeaseTable
from hpcrl.runtime.learner.rank_server import RankServer
from hpcrl.store.code import using_frozen
from hpcrl.store.files import Fence, await_path
from hpcrl.store.rundir import RunDir

if TYPE_CHECKING:
    import torch

    from hpcrl.envs import Envs

log = logging.getLogger(__name__)


class RoleProcess:
    """One process of a unit. It starts its heartbeats before it imports torch, which can take long."""

    def __init__(self, run: RunDir, unit_name: str, generation: int, attempt: int, mode: StartMode) -> None:
        self._run, self._generation, self._attempt = run, generation, attempt
        self._start = patiently(lambda: run.start(generation))
        self._in_job = self._start.plan.has_job_gpus
        self._config = validate(self._start.config)
        self._secret = patiently(run.secret)
        self._unit = self._start.plan.unit(unit_name)
        self._ranks = Collective()
        if len(self._unit.slots) > 1:
            from hpcrl.comm.mpi import MpiCollective

            self._ranks = MpiCollective(in_rank_order=self._config.deterministic)
        self._slot = slot = self._unit.slots[self._ranks.rank]
        srun, workers = patiently(run.identity).launch.site.srun, self._config.collector.workers
        topology_file = functools.partial(run.topology_file, generation)
        self._binding = Binding(self._start.plan, slot, srun, topology_file, workers)
        patiently(lambda: log_to_output(run.log(slot.name) if len(self._unit.slots) > 1 else None))
        log.info(
            "%s starts: generation %d, attempt %d, process %d.", slot.name, generation, attempt, os.getpid()
        )
        keys, limits = Keys.for_control(self._secret, generation), self._config.coordinator
        self._coordinator = SocketCoordinatorClient(slot, attempt, self._start, keys, limits, mode)

    def serve(self) -> int:
        """Runs the role until it is dismissed or fails, and returns the exit status."""
        work = dict(
            learner=self._learn, collector=self._collect, evaluator=self._evaluate, inference=self._infer
        )
        try:
            # An env that starts MPI of its own must not take itself for one of the ranks.
            for name in os.environ.keys() - without_launcher_variables(os.environ, keep_slurm=True).keys():
                del os.environ[name]
            with contextlib.suppress(OSError):
                os.chdir(self._start.cwd)
            gc.disable()  # collections would take a fifth of the time that torch needs to import
            from hpcrl.runtime.cpu_threads import use_threads

            gc.freeze()
            gc.enable()
            self._threads = use_threads(self._config, 1 if self._slot.kind == "learner" else self._slot.cpus)
            with using_frozen(self._run.code):
                self._config = resolved(self._config)
                work[self._slot.kind]()
            return 0
        except BaseException as error:
            log.exception("%s failed.", self._slot.name)
            if (cause := cause_of(error)) != "process" or isinstance(error, Crashed):
                text = explain(error) if cause in ("input", "code") else first_line(error)
                self._coordinator.tell(Failed(text, cause))
                self._coordinator.await_dismissal()  # exiting could hide the cause behind a peer's crash
            return 1

    def _fence(self) -> Fence:
        """Returns the fence through which this attempt writes to the run directory."""
        self._coordinator.await_orders()  # the coordinator makes the fence before it sends any orders
        fence = self._run.fence(self._generation, f"{self._unit.name}.{self._attempt}")
        await_path(fence.folder)
        return fence.be_patient(self._coordinator.keep_alive)

    def _take_device(self) -> "torch.device":
        """Chooses the role's device, and moves the role to the CPUs near it."""
        from hpcrl.runtime.devices import choose_device

        tell = self._coordinator.tell
        device = choose_device(self._config, self._slot, self._ranks, tell, in_job=self._in_job)
        self._binding.settle(self._fence, on_gpu=device.type == "cuda")
        return device

    def _listen(self, keys: Keys) -> tuple[str, Server]:
        """Opens this role's server and tells the coordinator its address. Returns the host and server."""
        assert self._slot.port is not None
        host = listening_host(self._start.plan, self._config.cluster.interface)
        server = Server(host, self._slot.port, keys, MAX_DATA_BYTES)
        self._coordinator.announce(server.address, server.port)
        return host, server

    @property
    def _inference_keys(self) -> Keys:
        return Keys.for_data(self._secret, self._generation, f"{self._slot.group} inference", 0)

    def _learn(self) -> None:
        config, ranks, slot, coordinator = self._config, self._ranks, self._slot, self._coordinator
        signals: list[signal.Signals] = []
        with handling(signals.append, signal.SIGTERM):
            ranks.require_size(len(self._unit.slots))
            host, server = self._listen(
                Keys.for_data(self._secret, self._generation, slot.group, self._attempt)
            )

            from hpcrl.roles.factory import make_learner
            from hpcrl.runtime.cpu_threads import use_learning_threads

            tune_allocator()
            device = self._take_device()
            if device.type == "cuda" and ranks.size > 1:
                self._route_sums(device, host)
            for text in check_if_due(self._run, signals) if ranks.rank == 0 else ():
                coordinator.tell(Warned(text))
            leases = LeaseTable(config, ranks.rank, ranks.size, in_order=coordinator.await_orders().in_order)
            cache = functools.lru_cache(config.league.cache_size if config.league else 0)
            source = RankServer(server, leases, coordinator, cache(self._run.read_weights))
            restarts, code = self._start.restarts, self._run.code
            learner = make_learner(config, slot, restarts, code, ranks, device, coordinator, source, signals)
            peers = sum((one.kind, one.host) == ("learner", slot.host) for one in self._start.plan.roles)
            peers = 1 if self._binding.is_apart else peers
            threads = use_learning_threads(config, slot.cpus, learner.algorithm.model, learner.trainer, peers)
            log.info(
                "Learning on %s with %d thread(s), as rank %d of %d.", device, threads, ranks.rank, ranks.size
            )
            learner.restore(self._run, slot.group, self._fence())
            learner.train()
            coordinator.await_dismissal()  # an exit would count as a crash
            ranks.close()

    def _route_sums(self, device: "torch.device", host: str) -> None:
        from hpcrl.comm.gpu_sums import route_sums
        from hpcrl.comm.mpi import MpiCollective

        assert isinstance(self._ranks, MpiCollective)
        marker, tell = self._run.path / f"trying-gpu-mpi-{self._slot.group}", self._coordinator.tell
        route_sums(self._config, self._ranks, device, host, marker, lambda text: tell(Warned(text)))

    def _allow_for_compiling(self, envs: "Envs") -> None:
        """Gives a tensor env the time of a start for its first work, in which a simulator compiles."""
        if envs.parts or self._config.learner.envs:  # which may be in another process
            self._coordinator.is_busy = lambda: not self._coordinator.made_progress

    def _collect(self) -> None:
        from hpcrl.roles.factory import make_collector
        from hpcrl.runtime.collector.learner_client import LearnerClient
        from hpcrl.runtime.inference import RemoteActor

        config, slot, coordinator = self._config, self._slot, self._coordinator
        # A deterministic run seeds with 0, as external launchers number attempts differently.
        incarnation = 0 if coordinator.await_orders().in_order else self._attempt
        rng = stream(config.seed, "collector", slot.index, self._start.restarts, incarnation)
        patience = config.coordinator.hang_seconds / 4
        collector = make_collector(config, slot.index, rng, self._run.code, self._threads)
        self._binding.settle(self._fence)
        collector.envs.keep_alive = coordinator.keep_alive  # not earlier: its first call ends the startup
        self._allow_for_compiling(collector.envs)
        keys = self._inference_keys
        remote = RemoteActor(
            coordinator,
            keys,
            collector.index,
            collector.policy,
            lambda: (collector.player_version, collector.version),
        )
        if config.inference.count:
            collector.policy = remote
        with contextlib.closing(collector.envs):
            for ranks, attempt in self._learner_attempts(slice(None)):
                collector.discard()
                remote.attempt = attempt
                client = LearnerClient(collector, coordinator, ranks, time.monotonic, attempt, patience)
                with contextlib.suppress(AttemptOver):
                    while coordinator.serves(attempt):
                        client.step()

    def _infer(self) -> None:
        _, server = self._listen(self._inference_keys)

        from hpcrl.roles.factory import seed_role, shared_spec
        from hpcrl.runtime.inference import InferenceServer

        config, slot, coordinator = self._config, self._slot, self._coordinator
        device = self._take_device()
        coordinator.is_busy = lambda: not coordinator.made_progress  # the first batch loads a GPU's kernels
        rng = stream(config.seed, "inference", slot.index, self._generation, self._attempt)
        inference = InferenceServer(config, shared_spec(config, self._ranks, slot), server, device, rng)
        seed_role(config, slot, self._start.restarts)
        rank = slot.index // len(config.groups) % config.learner.ranks
        for ranks, attempt in self._learner_attempts(slice(rank, rank + 1)):
            inference.discard()
            while coordinator.serves(attempt):
                coordinator.keep_alive()
                coordinator.made_progress |= inference.step(ranks, attempt)

    def _evaluate(self) -> None:
        from hpcrl.roles.factory import make_evaluator

        coordinator = self._coordinator
        if self._slot.gpu is not None:  # for its envs
            self._take_device()
        else:
            self._binding.settle(self._fence)
        evaluator = make_evaluator(self._config, self._run, self._fence())
        evaluator.envs.keep_alive = coordinator.keep_alive
        self._allow_for_compiling(evaluator.envs)
        with contextlib.closing(evaluator):
            while not coordinator.orders.dismissed:
                for event in evaluator.apply_orders(coordinator.orders):
                    coordinator.made_progress = True
                    coordinator.tell(event)
                coordinator.idle()

    def _learner_attempts(self, which: slice) -> Iterator[tuple[Clients, int]]:
        """Yields (connections, attempt) for each attempt of the learner group, until the role is dismissed.

        `which` selects the ranks to connect to.
        """
        while not (orders := self._coordinator.orders).dismissed:
            if not orders.learners:
                self._coordinator.idle()
                continue
            keys = Keys.for_data(self._secret, self._generation, self._slot.group, orders.attempt)
            with contextlib.closing(Clients(orders.learners[which], keys, MAX_DATA_BYTES)) as ranks:
                yield ranks, orders.attempt
