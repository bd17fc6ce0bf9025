"""A run in one thread, under a seeded schedule of faults.

The coordinator, the supervisor, the roles' clients, the lease table, the fences and the stored files are the
real ones. The clock, the network and the scheduler are simulated, and a model is a list of unroll ids.
"""

import contextlib
import errno
import itertools
import json
import os
import random
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from harness import PPO, configured
from hpcrl.comm import messages as m
from hpcrl.comm.transport import MemoryTransport
from hpcrl.core import retry
from hpcrl.core.errors import SiteError, Superseded
from hpcrl.placement import Node, transform
from hpcrl.replay import PackedUnrolls
from hpcrl.runtime.coordinator.coordinator import Coordinator
from hpcrl.runtime.coordinator.launcher import Handle, Launcher
from hpcrl.runtime.coordinator_client import CoordinatorClient
from hpcrl.runtime.learner.lease_table import LeaseTable
from hpcrl.store.checkpoints import Checkpoints, Manifest
from hpcrl.store.identity import Identity, Launch
from hpcrl.store.metrics import read_rows
from hpcrl.store.record import PlayerState, Progress
from hpcrl.store.rundir import RunDir

HANG, FAULTY, RECOVERY = 3, 24, 60  # seconds; one tick is a second
CONFIG = configured(
    PPO,
    algo=dict(max_lag=1),  # so that leases of two iterations are open at once
    collector=dict(count=2),
    coordinator=dict(hang_seconds=HANG, start_seconds=2 * FAULTY, max_fruitless_starts=FAULTY),
)
PLAN = transform(CONFIG, [Node("here", 8)], "local")
FAULTS = ("kill", "pause", "lose", "delay", "scheduler", "disk")


class Process:
    """`writer` orders the processes that may write the same files. The greatest is the rightful one."""

    is_alive, paused_until, writer = True, 0.0, None

    def __init__(self, world):
        self.world = world
        world.processes.append(self)


class Role(Process):
    def __init__(self, world, generation, slot, attempt):
        super().__init__(world)
        self.generation, self.peer = generation, f"{slot.name} {attempt}".encode()
        self.client = client = CoordinatorClient(slot, attempt, lambda: None)
        process = replace(client._identity.process, host="elsewhere")
        client._identity = replace(client._identity, process=process)
        generation.transport.peers[self.peer] = lambda message: world.send(self, self._hear, message)
        self.unanswered = 0

    def _hear(self, message):
        self.unanswered = 0
        self.client.receive(message)
        self.is_alive &= not self.client.orders.dismissed

    def tick(self):
        self.work()
        self.world.send(
            self.generation, self.generation.transport.inbox.append, (self.peer, self.client.heartbeat())
        )
        self.unanswered += 1
        self.is_alive &= self.unanswered <= 2 * HANG


class Collector(Role):
    def __init__(self, world, generation, slot, attempt):
        super().__init__(world, generation, slot, attempt)
        self.index, self.leases, self.greeted = slot.index, [], set()

    def work(self):
        for learner, lease in self.leases:
            ids = np.array([next(self.world.ids) for _ in range(lease.unrolls)])
            origin = {"version": np.full(len(ids), lease.version), "id": ids}
            unrolls = PackedUnrolls({}, {"position": np.zeros((len(ids), 1))}, origin)
            self.world.send(learner, learner.deliver, (self.index, lease.number, unrolls))
            self.client.made_progress = True
        for address in () if self.leases else self.client.orders.learners:
            learner = self.world.addresses[address]
            self.world.send(learner, learner.greet, (self, address not in self.greeted))
            self.greeted.add(address)
        self.leases = []

    def take(self, learner_and_lease):
        self.leases.append(learner_and_lease)


class Learner(Role):
    def __init__(self, world, generation, slot, attempt):
        super().__init__(world, generation, slot, attempt)
        self.writer = world.newest["learner"] = generation.number, attempt
        world.addresses[str(self.writer)] = self
        self.client.announce(str(self.writer), 1)
        self.fence = world.run.fence(generation.number, f"learners-main.{attempt}")
        self.table, self.collectors = LeaseTable(CONFIG, 0, 1, in_order=False), {}
        self.model, self.updates, self.life = [], 0, self._live()

    @property
    def progress(self):
        return Progress(
            self.updates * CONFIG.cadence.iteration_steps, self.updates, seconds=float(self.updates)
        )

    def greet(self, hello):
        collector, is_new = hello
        self.collectors[collector.index] = collector
        self.table.greet(collector.index, is_new=is_new)

    def deliver(self, delivery):
        self.table.deliver(*delivery, self.world.now)

    def work(self):
        next(self.life, None)
        for index, lease in self.table.grants(self.world.now):
            if collector := self.collectors.get(index):
                self.world.send(collector, collector.take, (self, lease))

    def _live(self):
        """Each `yield` is a moment at which a fault may strike."""
        self._restore()
        self.table.request(m.Weights(self.updates, b""), self.progress.env_steps)
        while not self.client.orders.stop:
            yield
            if self.table.is_ready():
                self.model += [int(one) for unrolls in self.table.take()[0] for one in unrolls.origin["id"]]
                self.updates += 1
                assert len(set(self.model)) == self.updates * CONFIG.cadence.unrolls, "a step counted twice"
                self.table.request(m.Weights(self.updates, b""), self.progress.env_steps)
                self.client.tell(m.Report(self.progress, None, {}, ends_row=True))
                if self.world.random.random() < 0.5:
                    yield from self._save()
        yield from self._save()
        self.client.tell(m.Finished("ordered", ""))

    def _restore(self):
        store = self.world.store
        manifest, faults = self.fence.be_patient().do(store.folder, store.latest)
        assert not faults, "a checkpoint is damaged"
        if manifest:
            self.model, self.updates = json.loads(store.read(manifest.model)), manifest.progress.updates
        assert self.model == self.world.committed, "a checkpoint is lost"
        self.client.tell(m.Resumed(manifest and m.Saved(self.progress, None, [])))

    def _save(self):
        store, fence = self.world.store, self.fence
        with contextlib.suppress(SiteError), fence.at_once():
            number = store.next_number()
            file = store.write(fence, store.path(number, "model"), json.dumps(self.model).encode())
            yield
            files = dict(model=file, trainer=file, shards=[], player_state=PlayerState())
            store.commit(fence, Manifest(number=number, progress=self.progress, **files), keep=2)
            self.client.tell(m.Saved(self.progress, None, []))
            self.client.made_progress = True


class Started(Handle):
    def __init__(self, world, process):
        super().__init__()
        self.world, self.process = world, process

    def poll(self):
        return self.ending or (None if self.process.is_alive else "exited with status 1")

    def kill(self):
        super().kill()
        self.process.is_alive &= self.world.strikes("scheduler") or self.process.paused_until > self.world.now


class Generation(Process, Launcher):
    """One generation's coordinator process, and its launcher."""

    def __init__(self, world):
        super().__init__(world)
        world.actor, self.transport = None, MemoryTransport()
        owner = world.run.patiently(world.run.claim)
        owner.fence.be_patient()
        self.number = owner.generation
        self.writer = world.newest["coordinator"] = world.newest["learner"] = self.number, 0
        if not world.run.exists():
            owner.set_up(CONFIG, Identity(id="x", launch=Launch(cwd=".")), {}, "")
        self.coordinator = Coordinator(owner, CONFIG, self, self.transport, self._awake_seconds, [], [])
        self.record, self.outcome, self.ticked_at = owner.record, None, world.now

    ticks = 0

    def _awake_seconds(self):
        return float(self.ticks)

    def plan(self, config):
        return PLAN

    def start(self, unit, generation, attempt):
        if not self.world.strikes("scheduler"):
            kind = Learner if unit.kind == "learner" else Collector
            return Started(self.world, kind(self.world, self, unit.slots[0], attempt))
        if self.world.random.random() < 0.5:
            raise SiteError("The scheduler does not answer.")
        handle = Handle()
        handle.ending, handle.is_site_fault = "was never started", True
        return handle

    def tick(self):
        self.ticks, self.ticked_at = self.ticks + 1, self.world.now
        self.outcome = self.outcome or self.coordinator.step(0)


class World:
    def __init__(self, folder, seed):
        self.random, self.now, self.run = random.Random(seed), 0.0, RunDir(folder)
        self.store = Checkpoints(self.run.checkpoints("main"))
        self.processes, self.in_transit, self.addresses, self.ids = [], [], {}, itertools.count()
        self.lasts_until = dict.fromkeys(FAULTS, 0.0)
        self.actor, self.newest, self.committed, self.struck = None, {}, [], set()

    def sleep(self, seconds):
        self.now += seconds

    def strikes(self, fault):
        return self.now < self.lasts_until[fault] and self.random.random() < 0.7

    def send(self, process, handler, message):
        """A message may be lost, or come late and out of order, and perhaps twice."""
        for _ in range(0 if self.strikes("lose") else 1 + self.strikes("delay")):
            delay = self.random.uniform(0, 2 * HANG) if self.strikes("delay") else 0
            self.in_transit.append((self.now + delay, process, handler, message))

    def on_change(self, target):
        """Is called once a file has been moved into the run directory."""
        if self.actor and self.actor.writer:
            kind = "learner" if isinstance(self.actor, Learner) else "coordinator"
            assert self.actor.writer == self.newest[kind], "two writers"
        if target.name == "manifest.json":
            assert self.actor.model[: len(self.committed)] == self.committed, "a checkpoint is lost"
            self.committed = self.actor.model[:]

    def _inject(self):
        fault = self.random.choice(FAULTS)
        victim = self.random.choice([one for one in self.processes if one.is_alive])
        until = min(self.now + self.random.uniform(1, 4 * HANG), FAULTY + HANG)
        self.lasts_until[fault] = until
        self.struck.add(fault)
        victim.is_alive &= fault != "kill"
        victim.paused_until = until if fault == "pause" else victim.paused_until

    def _deliver(self):
        travelling, self.in_transit = self.in_transit, []
        for one in travelling:
            due, process, handler, message = one
            if due > self.now or process.paused_until > self.now:
                self.in_transit.append(one)
            elif process.is_alive:
                handler(message)

    def _tick(self):
        self.now += 1
        if (
            not self.generation.is_alive or self.now - self.generation.ticked_at > 2 * HANG
        ):  # as the watchdog does
            self.generation = Generation(self)
        for process in [one for one in self.processes if one.is_alive and one.paused_until <= self.now]:
            self.actor = process
            try:
                process.tick()
            except Superseded:
                process.is_alive = False
            self._deliver()

    def _await(self, condition, what):
        for _ in range(RECOVERY):
            self._tick()
            if condition():
                return
        raise AssertionError(f"no {what} once the faults had ended: {self.generation.record.reason}")

    def play(self):
        self.generation = Generation(self)
        while self.now < FAULTY:
            self._tick()
            if self.random.random() < 0.3:
                self._inject()
            assert not self.generation.outcome, "the run has ended"
        self._await(lambda: self.now > FAULTY + HANG, "time")
        steps = len(self.committed) * CONFIG.cadence.unroll_steps
        self._await(
            lambda: (self.generation.record.main.checkpoint or Progress()).env_steps > steps, "progress"
        )
        self.run.request_stop()
        self._await(lambda: self.generation.outcome, "stop")
        self._audit()

    def _audit(self):
        self.actor = self.generation
        self.generation.coordinator.close()
        manifest, _ = self.store.latest()
        assert json.loads(self.store.read(manifest.model)) == self.committed, "a checkpoint is lost"
        curve = [row["env_steps"] for row in read_rows(self.run.metrics, "main")]
        assert curve == sorted(set(curve)), "a step counted twice"
        assert self.generation.outcome.state == "stopped"
        assert curve[-1] <= manifest.progress.env_steps == len(self.committed) * CONFIG.cadence.unroll_steps

    def close(self):
        for generation in [one for one in self.processes if isinstance(one, Generation)]:
            for group in generation.coordinator._groups.values():
                group.log.close()


@contextlib.contextmanager
def simulated(monkeypatch, folder, seed):
    """A world whose disk fails on its schedule, and in which nothing waits for real."""
    world = World(folder, seed)

    def failing(real):
        def call(path, *arguments):
            if world.strikes("disk"):
                number = world.random.choice([errno.EIO, errno.ESTALE, errno.EROFS])
                raise OSError(number, os.strerror(number))
            result = real(path, *arguments)
            if real is moving_in and arguments[0].parent.name != "requests":
                world.on_change(arguments[0])
            return result

        return call

    moving_in = Path.replace
    with monkeypatch.context() as patch, contextlib.closing(world):
        for name in "replace", "rename", "iterdir":
            patch.setattr(Path, name, failing(getattr(Path, name)))
        patch.setattr(os, "fsync", lambda _: None)
        patch.setattr(retry.time, "sleep", world.sleep)
        patch.setattr("hpcrl.runtime.coordinator.coordinator._LEAVING_SECONDS", 0)
        yield world
