"""A run's true state: its record, checked against the scheduler's word or the coordinator's life."""

import time
from collections.abc import Sequence

from msgspec import Struct

from hpcrl.errors import RunError
from hpcrl.launch.slurm import commands
from hpcrl.processes import find, host_name
from hpcrl.store.record import LIVE_STATES, Record, State
from hpcrl.store.rundir import RunDir

_STALE_SECONDS = 180.0  # well above NFS's delay and the difference between two hosts' clocks
_AGAIN = "Continue with `hpcrl resume`."


class Role(Struct, frozen=True):
    name: str
    kind: str
    host: str
    port: int | None
    pid: int


class Status(Struct, frozen=True, kw_only=True):
    """What `hpcrl status --json` prints."""

    run_dir: str
    state: State
    reason: str
    env_steps: int
    updates: int
    seconds: float
    train_return: float | None
    eval_return: float | None
    steps_per_second: float
    restarts: int
    replay_size: int | None
    weights_digests: list[str]
    checkpoint_env_steps: int | None
    checkpoint_time: float | None
    time_shares: dict[str, float]
    policy_lag: float | None
    job_ids: list[str]
    roles: list[Role]
    warnings: list[str]
    hosts: list[str]
    cpu_hours: float
    gpu_hours: float
    unresponsive: bool = False  # live, but its coordinator is paused or hangs

    @classmethod
    def of(cls, run: RunDir, record: Record, *, unresponsive: bool = False) -> "Status":
        group, running = record.main, record.state == "running"
        return cls(
            run_dir=str(run.path),
            state=record.state,
            reason=record.reason,
            env_steps=group.progress.env_steps,
            updates=group.progress.updates,
            seconds=round(group.progress.seconds, 1),
            train_return=group.train_return,
            eval_return=group.eval_return,
            steps_per_second=group.steps_per_second if running and not unresponsive else 0.0,
            restarts=group.restarts,
            replay_size=group.replay_size,
            weights_digests=group.weights_digests,
            checkpoint_env_steps=group.checkpoint.env_steps if group.checkpoint else None,
            checkpoint_time=group.checkpoint_time,
            time_shares=group.time_shares,
            policy_lag=group.policy_lag,
            job_ids=record.job_ids,
            roles=[Role(r.name, r.kind, r.host, r.port, r.pid) for r in record.roles] if running else [],
            warnings=record.warnings,
            hosts=record.hosts,
            cpu_hours=round(record.cpu_hours, 4),
            gpu_hours=round(record.gpu_hours, 4),
            unresponsive=unresponsive,
        )


class Queue:
    """Slurm's word on the jobs of many runs, from one question. An answer serves for `seconds`."""

    def __init__(self, seconds: float = 0.0) -> None:
        self._seconds = seconds
        self._expiry = 0.0
        self._asked: set[tuple[str, int, State]] = set()
        self._answer: dict[str, commands.Job] | RunError = {}

    def refresh(self, records: Sequence[Record]) -> None:
        """Asks again if the answer is old, or if a run has moved on since."""
        wanted = {
            (one.job_ids[0], one.epoch, one.state)
            for one in records
            if one.job_ids and one.state in LIVE_STATES
        }
        if time.monotonic() >= self._expiry or wanted - self._asked:
            try:
                self._answer = {
                    job.id: job for job in commands.jobs(sorted({one[0].partition("_")[0] for one in wanted}))
                }
            except RunError as error:
                self._answer = error
            self._asked, self._expiry = wanted, time.monotonic() + self._seconds

    def job(self, job_id: str) -> commands.Job | None:
        if isinstance(self._answer, RunError):
            raise self._answer
        return self._answer.get(job_id)


def read_status(run: RunDir) -> Status:
    return read_statuses([run])[0]


def read_statuses(runs: Sequence[RunDir], queue: Queue | None = None) -> list[Status]:
    records, queue = [run.record() for run in runs], queue or Queue()
    queue.refresh(records)
    return [_judge(run, record, queue) for run, record in zip(runs, records, strict=True)]


def _judge(run: RunDir, record: Record, queue: Queue) -> Status:
    if record.state not in LIVE_STATES:
        return Status.of(run, record)
    state, reason, unresponsive = _on_slurm(record, queue) if record.job_ids else _by_coordinator(record)
    if state not in LIVE_STATES and run.record() != record:  # it has ended properly, or gone on, meanwhile
        return read_status(run)
    record.state, record.reason = state, reason
    return Status.of(run, record, unresponsive=unresponsive)


def _silence(record: Record) -> float:
    return time.time() - record.heartbeat


def _by_coordinator(record: Record) -> tuple[State, str, bool]:
    coordinator = record.coordinator
    if coordinator and coordinator.host == host_name():
        process = find(coordinator)
        if process is None:
            return "failed", f"The coordinator (process {coordinator.pid}) was killed. {_AGAIN}", False
        if process.status() == "stopped" or _silence(record) > _STALE_SECONDS:
            return record.state, f"the coordinator (process {coordinator.pid}) is paused or stuck", True
    elif _silence(record) > _STALE_SECONDS:
        return "failed", f"The coordinator has been silent for {_silence(record):,.0f} s. {_AGAIN}", False
    return record.state, record.reason, False


def _on_slurm(record: Record, queue: Queue) -> tuple[State, str, bool]:
    job_id = record.job_ids[0]
    try:
        job = queue.job(job_id)
    except RunError as error:  # such as on a laptop that mounts the folder
        if record.state == "pending" or _silence(record) < _STALE_SECONDS:
            return record.state, record.reason, False
        return "pending", f"silent for {_silence(record):,.0f} s, and Slurm cannot be asked: {error}", False
    if job and job.state == "RUNNING":
        if record.state == "pending":
            return "pending", f"job {job_id} is starting or saving", False
        if _silence(record) > _STALE_SECONDS:
            return "running", f"job {job_id} runs, but its coordinator is silent", True
        return "running", record.reason, False
    if job and job.state == "COMPLETING":
        return record.state, f"job {job_id} is ending", False
    if job and job.is_live:
        return "pending", job.reason or job.state.lower(), False
    if job is None and record.state == "pending":
        return (
            "stopped",
            f"job {job_id} left the queue without training; if it was not cancelled, see its log",
            False,
        )
    if job and job.state == "CANCELLED":
        return "stopped", f"job {job_id} was cancelled", False
    ending = f"ended as {job.state}" if job else "is gone"
    return (
        "failed",
        f"Job {job_id} {ending} before the run had ended; see `hpcrl logs RUN job`. {_AGAIN}",
        False,
    )
