"""Holds the code that finds a run's true state.

A killed run cannot update its record, so a record that says "pending" or "running" is checked against the
scheduler or the coordinator's process.
"""

from collections.abc import Iterator, Sequence

from msgspec import Struct, convert
from msgspec.structs import asdict

from hpcrl.core.processes import find, host_name
from hpcrl.platforms.scheduler import AGAIN, RunState, Scheduler, scheduler_name, scheduler_named
from hpcrl.platforms.silence import is_silent, watch
from hpcrl.store.record import LIVE_STATES, Incident, Record, State
from hpcrl.store.rundir import RunDir
from hpcrl.store.searches import TrialRecord, read_trial


class Role(Struct, frozen=True):
    """A running role, as a `Status` lists it."""

    name: str
    kind: str
    host: str
    port: int | None
    pid: int


class GroupStatus(Struct, frozen=True):
    """The progress of one learner group, as a `Status` lists it."""

    name: str
    player: str | None
    env_steps: int
    updates: int
    restarts: int
    weights_digests: list[str]


class Status(Struct, frozen=True, kw_only=True):
    """A run's state and progress. Its attributes are the fields that `hpcrl status --json` prints."""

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
    groups: list[GroupStatus]  # the first is the one that the fields above describe
    job_ids: list[str]
    roles: list[Role]
    warnings: list[str]
    hosts: list[str]
    cpu_hours: float
    gpu_hours: float
    incidents: list[Incident] = []
    unresponsive: bool = False  # live, but its coordinator is paused or hangs
    job_is_ending: bool = False
    trial: TrialRecord | None = None
    turn_taking: str | None = None

    @property
    def is_pruned(self) -> bool:
        return bool(self.trial and self.trial.pruned and not self.trial.has_left)

    @classmethod
    def of(
        cls, run: RunDir, record: Record, *, unresponsive: bool = False, job_is_ending: bool = False
    ) -> "Status":
        """Builds a status. Most fields are copied from the record or from its main group."""
        group, is_running = record.main, record.state == "running"
        fields = asdict(record) | asdict(group) | asdict(group.progress)
        fields |= dict(
            run_dir=str(run.path),
            seconds=round(group.progress.seconds, 1),
            steps_per_second=group.steps_per_second if is_running and not unresponsive else 0.0,
            checkpoint_env_steps=group.checkpoint.env_steps if group.checkpoint else None,
            groups=[
                {"name": name} | asdict(one) | asdict(one.progress) for name, one in record.groups.items()
            ],
            roles=[asdict(role) for role in record.roles if is_running],
            cpu_hours=round(record.cpu_hours, 4),
            gpu_hours=round(record.gpu_hours, 4),
            unresponsive=unresponsive,
            job_is_ending=job_is_ending,
            trial=read_trial(run),
        )
        return convert(fields, cls)


class Schedulers(dict[str, Scheduler]):
    """A cache of schedulers by name, each made on first use. Each may reuse its answers for `seconds`."""

    def __init__(self, seconds: float = 0.0) -> None:
        self._seconds = seconds

    def __missing__(self, name: str) -> Scheduler:
        return self.setdefault(name, scheduler_named(name, self._seconds))

    def of(self, runs: Sequence[RunDir]) -> Iterator[tuple[Scheduler, list[RunDir]]]:
        """Yields each scheduler that has any of the runs, together with its runs."""
        names = list(map(scheduler_name, runs))
        for name in dict.fromkeys(filter(None, names)):
            yield self[name], [run for run, its in zip(runs, names, strict=True) if its == name]


def read_status(run: RunDir) -> Status:
    return read_statuses([run])[0]


def read_statuses(runs: Sequence[RunDir], schedulers: Schedulers | None = None) -> list[Status]:
    """Returns the true status of each run. Each scheduler is asked about all of its runs together."""
    schedulers = Schedulers() if schedulers is None else schedulers
    live = {run: record for run in runs if (record := run.record()).state in LIVE_STATES}
    for run, record in live.items():
        watch(run, record)  # so that many silent runs take no longer than one
    for scheduler, its_runs in schedulers.of(list(live)):
        scheduler.refresh(its_runs)
    return [_true_status(run, schedulers) for run in runs]


def _true_status(run: RunDir, schedulers: Schedulers) -> Status:
    """Returns the status of a run whose scheduler has been refreshed."""
    record = run.record()
    if record.state not in LIVE_STATES:
        return Status.of(run, record)
    name, command = scheduler_name(run, record), record.command
    if name and not (command and command.host == host_name()):
        found = schedulers[name].state_of(run, record)
        if command and found.state == "pending":
            found = found._replace(reason=record.reason)
    else:
        found = _by_processes(run, record)
    if found.state not in LIVE_STATES and run.record() != record:  # the run ended or continued meanwhile
        return read_status(run)
    record.state, record.reason = found.state, found.reason
    return Status.of(run, record, unresponsive=found.unresponsive, job_is_ending=found.job_is_ending)


def _by_processes(run: RunDir, record: Record) -> RunState:
    """Returns the state of a run in the foreground, judged by its processes and its heartbeat."""
    coordinator, command = record.coordinator, record.command
    first = command or coordinator
    if not first or first.host != host_name():
        waits_for_turn = command and record.state == "pending"  # nothing writes its record meanwhile
        if not waits_for_turn and is_silent(run, record):
            return RunState("failed", f"The coordinator has been silent for minutes. {AGAIN}")
        return RunState(record.state, record.reason)
    if coordinator and (process := find(coordinator)):
        if process.status() == "stopped" or is_silent(run, record):
            return RunState(
                record.state, f"the coordinator (process {coordinator.pid}) is paused or stuck", True
            )
        return RunState(record.state, record.reason)
    if command and (process := find(command)):
        if process.status() == "stopped":
            return RunState("pending", f"its command (process {command.pid}) is paused", True)
        return RunState("pending", "starting another coordinator" if coordinator else record.reason)
    if coordinator:
        return RunState("failed", f"The coordinator (process {coordinator.pid}) was killed. {AGAIN}")
    return RunState("stopped", f"its command (process {first.pid}) ended before its turn. {AGAIN}")
