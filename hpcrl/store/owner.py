"""Writes a run's own files, which only the holder of its latest generation may do."""

import contextlib
import math
import os
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec import Struct
from msgspec.structs import replace

from hpcrl.config import Config
from hpcrl.config.changes import Changes
from hpcrl.core.processes import Process
from hpcrl.placement import Plan
from hpcrl.store.files import FORMAT, DiskFull, to_json
from hpcrl.store.identity import Change, Identity
from hpcrl.store.record import State

if TYPE_CHECKING:
    from hpcrl.store.rundir import RunDir

_RESERVE_BYTES = 256 << 10


class Start(Struct, frozen=True):
    """The contents of start.json: all that a role needs to join a generation, except the secret."""

    coordinator: Process
    address: str
    config: dict[str, Any]
    plan: Plan
    cwd: str
    restarts: int  # so that a resumed run does not replay the same episodes
    format: int = FORMAT


class Owner:
    """The holder of the latest generation, which is the one process that may write the run's own files."""

    def __init__(self, run: "RunDir", generation: int) -> None:
        self.run = run
        self.generation = generation
        self.fence = run.fence(generation)
        self.record = run.record()
        self.start_clock()

    def start_clock(self) -> None:
        """Makes `add_usage` count from now."""
        self._charged_at = time.monotonic()

    def add_usage(self, plan: Plan) -> None:
        """Adds the CPU hours and GPU hours that the run has held since the last call to the record."""
        cpus, gpus = plan.resources({role.name for role in self.record.roles})
        last, self._charged_at = self._charged_at, time.monotonic()
        record, hours = self.record, (self._charged_at - last) / 3600
        record.cpu_hours, record.gpu_hours = record.cpu_hours + cpus * hours, record.gpu_hours + gpus * hours
        record.hosts = sorted({*record.hosts, *(role.host for role in record.roles)})

    def save_record(self) -> None:
        self.record.generation, self.record.heartbeat = self.generation, time.time()
        self.fence.write(self.run.path / "status.json", to_json(self.record), durable=False, private=True)

    def set_state(self, state: State, reason: str) -> None:
        """Records a state in which no role is alive. On a full disk, it frees the reserve file to do so."""
        self.record.state, self.record.reason, self.record.roles = state, reason, []
        self.record.queued_in = None
        for group in self.record.groups.values():
            group.steps_per_second = 0.0
        try:
            self.save_record()
        except DiskFull:
            self.fence.remove(self.run.path / ".reserve")
            self.save_record()

    def set_up(
        self, config: Config, identity: Identity, changes: Changes, reason: str, began: float = math.inf
    ) -> None:
        """Writes the config, identity and secret of a new or ended run, and marks the run as pending.

        Requests are dropped, except for a stop that came after the Unix time at which this start `began`.
        """
        path = self.run.path
        is_copy = self.run.original() is not None
        if is_copy:
            identity.id = self.run.own_id()
        if not identity.launch.folder:  # a pod keeps the path by which the submitter knows the run
            identity.launch = replace(identity.launch, folder=str(path.resolve()))
        if is_copy or not (path / "secret").exists():
            draft = self.fence.folder / "secret"
            draft.touch(0o600)
            draft.write_text(os.urandom(32).hex())
            draft.replace(path / "secret")
        self.fence.write(path / ".reserve", os.urandom(_RESERVE_BYTES), durable=False)
        self.save_config(config, changes, identity)
        is_stopped = (self._take_request("stop") or 0) > began
        for request in self.run.requests() - {"stop"}:
            self.drop_request(request)
        if is_stopped:
            self.run.request_stop()
        record = self.record
        record.state, record.reason, record.bad_input, record.job_ids = "pending", reason, False, []
        record.queued_in = None
        # The other roles stay listed, for the next coordinator to end.
        record.roles = [role for role in record.roles if role.kind != "coordinator"]
        for group in record.groups.values():
            group.fruitless_starts = 0
        self.save_record()

    def save_config(self, config: Config, changes: Changes, identity: Identity | None = None) -> None:
        identity = identity or self.run.identity()
        if changes:
            identity.changes.append(Change(time.time(), self.record.main.progress.env_steps, changes))
        self.fence.write(self.run.path / "config.json", to_json(config.model_dump()), private=True)
        self.save_identity(identity)

    def save_identity(self, identity: Identity) -> None:
        self.fence.write(self.run.path / "run.json", to_json(identity), private=True)

    def save_plan(self, plan: Plan) -> None:
        self.fence.write(self.run.path / "plan.json", to_json(plan), durable=False)

    def announce(self, coordinator: Process, address: str, config: Config, plan: Plan) -> None:
        """Writes what roles need to join this generation, and marks the record as running."""
        self.save_plan(plan)
        identity = self.run.identity()
        launch = identity.launch
        if launch.packing and launch.folder and Path(launch.folder).name != self.run.path.name:
            identity.launch = replace(launch, folder=str(Path(launch.folder).with_name(self.run.path.name)))
            self.save_identity(identity)
        restarts = self.record.main.restarts_once_resumed
        start = Start(coordinator, address, config.model_dump(), plan, launch.cwd, restarts)
        self.record.state, self.record.warnings, self.record.queued_in = "running", [], None
        self.fence.write(self.fence.folder.parent / "start.json", to_json(start), private=True)

    def drop_request(self, name: str) -> None:
        self.fence.remove(self.run.path / "requests" / name)

    def save_stacks(self, text: str) -> None:
        self.fence.write(self.run.logs / "stacks.txt", text.encode(errors="replace"), durable=False)

    def take_collectors_request(self) -> int | None:
        """Returns the requested number of collectors, if there is a request, and removes the request."""
        count = self._take_request("collectors")
        return None if count is None else int(count)

    def _take_request(self, name: str) -> float | None:
        with contextlib.suppress(FileNotFoundError, ValueError):
            request = self.fence.move_in(self.run.path / "requests" / name)
            text = request.read_text()
            request.unlink()
            return float(text)
        return None
