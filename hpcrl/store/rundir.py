"""Finds and reads the files of a run directory, and hands out the right to write to it."""

import contextlib
import errno
import functools
import json
import math
import os
import shutil
import time
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from hpcrl.config import Config
from hpcrl.config.changes import Changes
from hpcrl.config.loading import for_storage
from hpcrl.config.parts import PRETRAINED
from hpcrl.core.errors import InputError, RunDirGone, Superseded
from hpcrl.core.failures import cause_of
from hpcrl.core.processes import Process, open_files
from hpcrl.placement import MAIN_GROUP, Plan, Unit
from hpcrl.store.files import FORMAT, DiskFull, Fence, await_path, names_in, read_json, read_private, to_json
from hpcrl.store.identity import Change, Identity
from hpcrl.store.migrations import stored_config
from hpcrl.store.record import LIVE_STATES, Record, State

T = TypeVar("T")

RUNS = Path("runs")  # where run directories go by default
SECRET_VARIABLE = "HPCRL_SECRET_FILE"  # names a file that has the secret, as a pod's Secret does
_GENERATIONS_KEPT = 20
_RESERVE_BYTES = 256 << 10
_MAX_FOLDERS = 20_000  # to search for runs
# What a first start writes before run.json, what it writes from there on, and what only training writes.
_PREPARED = ("code", "secret", ".reserve", "config.json", "requests", "epochs")
_STARTED = ("run.json", "status.json")
_TRAINED = (
    "plan.json", "home", "best", "checkpoints", "compiled", "metrics", "league.json", "pool", "population",
    "payoffs", "videos",
)  # fmt: skip


def input_path(code: Path, key: str) -> Path:
    """Returns the path, in a run's frozen code, of the weights that a config key names."""
    suffix = "weights" if key.startswith(PRETRAINED) else "safetensors"  # the former may be torch's format
    return code / "inputs" / f"{key}.{suffix}"


class Start(Struct, frozen=True):
    """The contents of start.json: all that a role needs to join a generation, except the secret."""

    coordinator: Process
    address: str
    config: dict[str, Any]
    plan: Plan
    cwd: str
    restarts: int  # so that a resumed run does not replay the same episodes
    format: int = FORMAT


class RunDir:
    """A run directory. Any process may read it and leave requests in it; `claim` gives the right to write."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.code = self.path / "code"
        self.logs = self.path / "logs"
        self.metrics = self.path / "metrics"
        self.compiled = self.path / "compiled"
        self.league = self.path / "league.json"
        self.videos = self.path / "videos"
        self._replay_mark = self.path / ".replay-deleted"
        self._requests = self.path / "requests"
        self._generations = self.path / "epochs"

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> "RunDir":
        """Returns the run at `path`, or raises `InputError` if there is not exactly one readable run."""
        run = cls(Path(path))
        if inside := cls.within(run.path):
            raise InputError(f"{path} holds several runs. Name one, such as {inside[0].path}.")
        if not run.exists():
            raise InputError(f"{path} is not a run directory. `hpcrl status` lists the runs under runs/.")
        run.identity()  # refuses a newer format
        return run

    @classmethod
    def open_all(cls, path: Path) -> list["RunDir"]:
        """Returns the runs of a sweep's folder, or a list of one run for a run directory."""
        return cls.within(path) or [cls.open(path)]

    @classmethod
    def within(cls, folder: Path) -> list["RunDir"]:
        """Returns the runs directly inside a folder, or an empty list if the folder is a run itself."""
        return (
            [] if cls(folder).exists() else [cls(path.parent) for path in sorted(folder.glob("*/run.json"))]
        )

    @classmethod
    def find_all(cls, path: Path) -> list["RunDir"]:
        """Like `open_all`, but it also finds the runs in nested folders."""
        return cls.below(path) or [cls.open(path)]

    @classmethod
    def below(cls, folder: Path) -> list["RunDir"]:
        """Returns the runs in a folder and its subfolders, or an empty list if the folder is a run itself."""
        found: list[RunDir] = []
        seen: set[Path] = set()
        for parent, folders, files in os.walk(folder, followlinks=True):
            real, is_run = Path(parent).resolve(), "run.json" in files
            found += [cls(Path(parent))] if is_run and real not in seen and seen else []
            folders[:] = [] if is_run or real in seen else sorted(name for name in folders if name[0] != ".")
            seen.add(real)
            if len(seen) > _MAX_FOLDERS:
                raise InputError(
                    f"{folder} has over {_MAX_FOLDERS:,} subfolders. Name one that is nearer the runs."
                )
        return found

    def exists(self) -> bool:
        return (self.path / "run.json").is_file()

    def require_unused(self) -> None:
        """Raises `InputError` if a new run in this folder would overwrite something."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file. Choose another --run-dir.")
        if RunDir.within(self.path):
            raise InputError(f"{self.path} holds other runs. Give --seeds or --sweep, or another --run-dir.")
        taken = self._present(*_PREPARED, *_STARTED, *_TRAINED)
        # What an interrupted first start left behind may be overwritten.
        was_cut_short = any(self._generations.glob("*/open")) and set(taken) <= set(_PREPARED)
        if taken and not was_cut_short:
            raise InputError(
                f"{self.path} is not a run directory, but already has {', '.join(taken)}. "
                "Choose another --run-dir."
            )

    def erase(self, made: Sequence[Path]) -> None:
        """Deletes a run that never started. `made` lists the folders made for it, deepest first."""
        if self._present(*_TRAINED):  # its job was quicker, or the files are somebody else's
            return
        for path in (self.path / name for name in (*_STARTED, *_PREPARED)):
            shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
        for folder in self.logs, *made:
            with contextlib.suppress(OSError):
                folder.rmdir()

    def _present(self, *names: str) -> list[str]:
        return [name for name in names if os.path.lexists(self.path / name)]

    def own_files(self) -> list[Path]:
        return [self.path / name for name in ("run.json", "config.json", "status.json")]

    def log(self, role: str) -> Path:
        return self.logs / f"{role}.log"

    def unit_log(self, unit: Unit) -> Path:
        """Returns the file for a unit's output.

        In a group of several ranks, each rank has its own log, and this file holds the output of mpiexec or
        srun.
        """
        return self.log(unit.slots[0].name if len(unit.slots) == 1 else unit.name)

    def checkpoints(self, group: str) -> Path:
        return self.path / "checkpoints" / group

    def best_weights(self, group: str) -> Path:
        return self.path / "best" / f"{group}.safetensors"

    def player_state(self, snapshot: str) -> Path:
        """Returns the file with a learning player's optimisers and other state, as of that snapshot."""
        return self.path / "players" / f"{snapshot}.safetensors"

    def snapshot(self, name: str) -> Path:
        return self.path / "pool" / f"{name}.safetensors"

    def read_weights(self, name: str) -> bytes:
        """Returns the bytes of a weights file.

        `name` is an absolute path, a config key whose weights the run has copied, or a snapshot's name.
        """
        if name.startswith("/"):
            return Path(name).read_bytes()
        return await_path(input_path(self.code, name) if "." in name else self.snapshot(name)).read_bytes()

    def identity(self) -> Identity:
        try:
            identity = read_json(self.path / "run.json", Identity)
        except msgspec.DecodeError as error:
            raise InputError(f"{self.path / 'run.json'} is damaged ({error}). Restore it.") from None
        identity.replay_deleted = identity.replay_deleted or self._replay_mark.exists()
        return identity

    def mark_replay_deleted(self) -> None:
        """Sets `Identity.replay_deleted` by a rename, which works on a full disk."""
        try:
            (self.path / "plan.json").replace(self._replay_mark)  # a run that cannot go on needs no plan
        except FileNotFoundError:
            self._replay_mark.touch()

    def original(self) -> Path | None:
        """Returns the run directory that this one was copied from, unless it has been started since.

        The jobs and processes that a copy's files name are the original's. A run that was moved has none.
        """
        try:
            identity = self.identity()
        except (FileNotFoundError, InputError):
            return None
        for path in self._started_in(identity):
            other = RunDir(path)
            # Two mounts of one folder differ in their device, and agree in the inode.
            if not os.path.isfile(path / "run.json") or path.stat().st_ino == self.path.stat().st_ino:  # noqa: PTH113
                continue
            with contextlib.suppress(InputError):  # another user's run is not this one either
                if other.identity().id != identity.id:
                    continue
            if other.home() and self._present("checkpoints"):  # that one only mirrors this one
                continue
            # A dry run works on a few files of the run itself, which lack the secret.
            return path if self._present("secret") else None
        return None

    def _started_in(self, identity: Identity) -> list[Path]:
        """Returns the folders in which the run may last have been started."""
        if identity.launch.folder:
            folder = Path(identity.launch.folder)
            # A search's new trial has the launch of an earlier trial, until its coordinator starts.
            return [folder, folder.parent / self.path.name] if identity.launch.packing else [folder]
        coordinator = self._stored_record().coordinator
        files = open_files(coordinator) if coordinator else []
        return [file.parents[1] for file in files if file.match("logs/coordinator.log")]

    def own_id(self) -> str:
        """Returns the id under which the run starts. A copy gets another, as jobs are named after it."""
        run_id = self.identity().id
        if self.original():
            return uuid.uuid5(uuid.NAMESPACE_URL, f"{run_id}{self.path.resolve().as_uri()}").hex[:12]
        return run_id

    def config(self) -> Config:
        path = self.path / "config.json"
        try:
            return stored_config(json.loads(read_private(path)), self.checkpoints(MAIN_GROUP))
        except (OSError, ValueError, KeyError) as error:
            if cause_of(error) == "site":
                raise
            raise InputError(f"Cannot read {path} ({error}). Restore it.") from None

    def record(self) -> Record:
        """Returns the contents of status.json. A copy of a live run is stopped, with no jobs or roles."""
        record = self._stored_record()
        if record.state in LIVE_STATES and (original := self.original()):
            reason = f"this is a copy of {original}, which was live when it was copied"
            return replace(record, state="stopped", reason=reason, job_ids=[], roles=[], command=None)
        return record

    def record_age(self) -> float | None:
        """Returns the seconds since status.json was written, by the file system's own time stamps.

        Returns None if this user cannot have the file system stamp the present time.
        """
        try:
            os.utime(self._requests)
            return self._requests.stat().st_mtime - (self.path / "status.json").stat().st_mtime
        except OSError:
            return None

    def _stored_record(self) -> Record:
        try:
            return read_json(self.path / "status.json", Record)
        except (FileNotFoundError, msgspec.DecodeError):  # the checkpoint has all that matters
            return Record(state="stopped", reason="status.json is missing or damaged")

    def secret(self) -> bytes:
        return await_path(Path(os.environ.get(SECRET_VARIABLE) or self.path / "secret")).read_bytes()

    def home(self) -> str | None:
        """Returns where the run's data is if this folder is only a mirror of the run, or else None."""
        return (self.path / "home").read_text(encoding="utf-8") if (self.path / "home").exists() else None

    def require_data(self) -> None:
        """Raises `InputError` if this folder is only a mirror of the run."""
        if home := self.home():
            raise InputError(
                f"{self.path} only mirrors a run that lies in {home}. Copy that here, or go there."
            )

    def update_mirror(self, home: str, files: dict[str, bytes]) -> None:
        """Writes files into a folder that mirrors the run at `home`. No coordinator owns such a folder."""
        for name, data in {"home": home.encode(), **files}.items():
            path = self.path / name
            if not path.exists() or path.read_bytes() != data:  # `record_age` counts from the last change
                Fence(self._requests).write(path, data, durable=False, private=True)

    def start(self, generation: int) -> Start:
        """Returns a generation's start.json, and waits for the file if it is not visible yet."""
        return read_json(await_path(self._generations / str(generation) / "start.json"), Start)

    def topology_file(self, generation: int, host: str) -> Path:
        """Returns the file that tells the roles on a host which CPUs are near its GPUs."""
        return self._generations / str(generation) / f"topology-{host}.json"

    def fence(self, generation: int, delegate: str = "") -> Fence:
        """Returns the fence of a generation, or the one that it delegated under the name `delegate`."""
        folder = self._generations / str(generation) / "open"
        if delegate:
            return Fence(folder / delegate)
        return Fence(folder, self._draft(generation), functools.partial(self._revoked, generation))

    def _draft(self, generation: int) -> Path:
        return self.path / f".draft-{generation}"

    def patiently(self, work: Callable[[], T]) -> T:
        """Returns the result of `work`, which is repeated while the run directory fails."""
        return Fence(self.path, revoked=self._gone).be_patient().do(self.path, work)

    def _revoked(self, generation: int) -> Superseded:
        with contextlib.suppress(OSError):  # a folder that cannot be read has not been shown to be gone
            if self.latest_generation() <= generation:
                return self._gone()
        return Superseded()

    def _gone(self) -> RunDirGone:
        return RunDirGone(f"The run directory {self.path} was moved or deleted while the run was live.")

    def latest_generation(self) -> int:
        return max(self._generation_numbers(), default=0)

    def _generation_numbers(self) -> list[int]:
        return [int(name) for name in names_in(self._generations) if name.isdigit()]

    def claim(self, after: int | None = None) -> "Owner":
        """Takes the run over in a new generation, and revokes the fences of all earlier ones.

        With `after`, this fails if another process has claimed the run since that generation.
        """
        for folder in self._generations, self._requests:
            folder.mkdir(parents=True, exist_ok=True)
        self.logs.mkdir(0o700, exist_ok=True)  # an env's messages may quote its credentials
        generation = (self.latest_generation() if after is None else after) + 1
        try:
            (self._generations / str(generation)).mkdir()
            self.fence(generation).folder.mkdir()
        except FileExistsError:
            raise self._contested() from None
        return self._take_over(generation)

    def claim_in_place(self, after: int) -> "Owner":
        """Like `claim`, but it renames the folder of generation `after`, so that it works on a full disk."""
        if not self.fence(after).folder.exists():
            return self.claim(after)
        try:
            (self._generations / str(after)).rename(self._generations / str(after + 1))
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTEMPTY, errno.EEXIST):
                raise
            raise self._contested() from None
        self._draft(after).unlink(missing_ok=True)
        return self._take_over(after + 1)

    def _contested(self) -> InputError:
        return InputError(f"Another command is starting {self.path}. See `hpcrl status`.")

    def _take_over(self, generation: int) -> "Owner":
        owner = Owner(self, generation)
        for other in self._generation_numbers():
            if other < generation:
                old = self.fence(other).folder
                owner.fence.remove(old.parent if other < generation - _GENERATIONS_KEPT else old)
                self._draft(other).unlink(missing_ok=True)
            elif other > generation:  # the newer owner may have missed this fence, so revoke it here
                shutil.rmtree(owner.fence.folder, ignore_errors=True)
        owner.fence.check()
        return owner

    def request_stop(self) -> None:
        self._request("stop", str(time.time()))

    def request_collectors(self, count: int) -> None:
        self._request("collectors", str(count))

    def _request(self, name: str, text: str) -> None:
        draft = self._requests / f".{uuid.uuid4().hex}"
        draft.write_text(text)
        draft.replace(self._requests / name)

    def request_stacks(self) -> None:
        (self._requests / "stacks").touch()

    def stacks(self) -> str:
        """Returns the stack dumps that answer the latest `request_stacks`, or "" if there are none."""
        return "".join(path.read_text(encoding="utf-8") for path in self.logs.glob("stacks.txt"))

    def requests(self) -> set[str]:
        return {name for name in names_in(self._requests) if name[0] != "."}  # this gets past NFS's cache


class Owner:
    """The holder of the latest generation, which is the one process that may write the run's own files."""

    def __init__(self, run: RunDir, generation: int) -> None:
        self.run = run
        self.generation = generation
        self.fence = run.fence(generation)
        self.record = run.record()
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
        self.record.command = None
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
        record.command = None
        # The other roles stay listed, for the next coordinator to end.
        record.roles = [role for role in record.roles if role.kind != "coordinator"]
        for group in record.groups.values():
            group.fruitless_starts = 0
        self.save_record()

    def save_config(self, config: Config, changes: Changes, identity: Identity | None = None) -> None:
        identity = identity or self.run.identity()
        if changes:
            identity.changes.append(Change(time.time(), self.record.main.progress.env_steps, changes))
        self.fence.write(self.run.path / "config.json", to_json(for_storage(config)), private=True)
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
        start = Start(coordinator, address, for_storage(config), plan, launch.cwd, restarts)
        self.record.state, self.record.warnings = "running", []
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
