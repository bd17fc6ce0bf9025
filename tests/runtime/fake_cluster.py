"""A real coordinator, with a clock, a launcher and a network that the test controls."""

from msgspec.structs import replace

from harness import PPO, configured
from hpcrl.comm import messages as m
from hpcrl.comm.transport import MemoryTransport
from hpcrl.placement import Node, transform
from hpcrl.roles.coordinator_main import make_controllers
from hpcrl.runtime.coordinator.coordinator import Coordinator
from hpcrl.runtime.coordinator.launcher import Handle, Launcher
from hpcrl.runtime.coordinator_client import CoordinatorClient
from hpcrl.store.identity import Identity, Launch
from hpcrl.store.record import Progress
from hpcrl.store.rundir import RunDir

HANG, START = 10, 100


class Role(CoordinatorClient):
    """A real client, of a process that does not exist."""

    stuck_seconds, is_silent = 0.0, False

    def __init__(self, slot, attempt, by_hand=False):
        super().__init__(slot, attempt, lambda: None)
        process = replace(self._identity.process, host="elsewhere", pid=attempt)
        self._identity = replace(self._identity, process=process, by_hand=by_hand)
        self.announce(f"tcp://{slot.name}", 1)
        self.peer, self.attempt = f"{slot.name} {attempt}".encode(), attempt


class Cluster(Launcher):
    def __init__(self, folder, controllers=(), external=(), base=PPO, **sections):
        self.now, self.roles, self.handles, self.signals = 0.0, {}, {}, []
        self.external, self.is_taken_back, self.loses = external, False, lambda: False
        self.transport, self.run = MemoryTransport(), RunDir(folder)
        limits = dict(hang_seconds=HANG, start_seconds=START, max_fruitless_starts=3)
        self.config = configured(base | dict(coordinator=limits), **sections)
        self.owner = owner = self.run.claim()
        if not self.run.exists():
            owner.set_up(self.config, Identity(id="x", launch=Launch(cwd=".")), {}, "")
        controllers = [*make_controllers(self.config, owner), *controllers]
        arguments = self.config, self, self.transport, lambda: self.now, controllers, self.signals
        self.coordinator, self.outcome = Coordinator(owner, *arguments), None
        self.advance(1)

    def plan(self, config):
        self.planned = transform(config, [Node("here", 8)], "local")
        return self.planned

    def start(self, unit, generation, attempt):
        self.handles[unit.name] = Handle(is_external=unit.kind in self.external)
        for slot in () if unit.kind in self.external else unit.slots:
            self.join(slot.name, attempt)
        return self.handles[unit.name]

    def is_ending(self):
        return self.is_taken_back

    def join(self, name, attempt, by_hand=False):
        self.roles[name] = role = Role(self.planned.slot(name), attempt, by_hand)
        self.transport.peers[role.peer] = lambda message: self.loses() or role.receive(wire(message))
        return role

    def advance(self, seconds):
        for _ in range(round(2 * seconds)):
            self.now += 0.5
            for role in self.roles.values():
                if not (role.is_silent or role.orders.dismissed or self.loses()):
                    self.transport.inbox.append((role.peer, wire(role.heartbeat(role.stuck_seconds))))
            self.outcome = self.outcome or self.coordinator.step(0)

    def tell(self, name, *events):
        for event in events:
            self.roles[name].tell(event)
        self.advance(1)

    def train(self, steps=128):
        self.tell("learner-0", m.Resumed(None), m.Report(Progress(steps, 1, 1.0), None, {}))

    def crash(self, unit):
        self.handles[unit].ending = "exited with status 3"
        self.advance(7)  # more than the longest pause

    def attempts(self):
        return {name: role.attempt for name, role in self.roles.items()}


def wire(message):
    return m.decode(m.encode(message))
