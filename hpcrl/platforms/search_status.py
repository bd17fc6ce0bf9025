"""This module finds the true state of a search, from its runs and from the jobs that start new ones."""

from collections.abc import Sequence
from typing import NamedTuple

from hpcrl.config.loading import load
from hpcrl.config.tune import TuneConfig
from hpcrl.core.errors import HpcrlError, SiteError
from hpcrl.platforms.run_status import Status, read_statuses
from hpcrl.platforms.scheduler import AGAIN, Scheduler, scheduler_named
from hpcrl.search.damage import code_damage, trial_damage
from hpcrl.search.trials import Trial, common_failure, metric_of, ranked, read_trials
from hpcrl.store.identity import Launch
from hpcrl.store.record import LIVE_STATES, State
from hpcrl.store.rundir import RunDir
from hpcrl.store.searches import SearchDir, SearchRecord

_ALL_FAILED = (
    "The first trials all failed in this way, so the search has stopped. `hpcrl resume` tries them again "
    "with the same code. If you correct that or the config, start a new search in another --run-dir."
)


class SearchStatus(NamedTuple):
    """A search's state, with its trials by number and the status of each of its runs."""

    search: SearchDir
    tune: TuneConfig
    metric: str
    state: State
    reason: str
    trials: list[Trial]
    statuses: list[Status]

    @property
    def leader(self) -> Trial | None:
        return next(iter(ranked(self.trials, self.tune)), None)


def shared_jobs(runs: Sequence[RunDir], *, of_search: bool) -> list[tuple[Scheduler, Launch]]:
    """Returns a scheduler and a launch for each set of shared jobs in which the runs were last started."""
    found = {}
    for run in runs:
        launch = run.identity().launch
        if run.original() or not launch.platform:  # a copy names the original's jobs
            continue
        if launch.packing and launch.packing.is_search == of_search:
            found[launch.packing.name] = launch
    return [(scheduler_named(str(launch.platform)), launch) for launch in found.values()]


def has_jobs(search: SearchDir) -> bool:
    """Returns whether a job or a command that would start the next trial is live."""
    try:
        jobs = shared_jobs(search.runs(), of_search=True)
        return search.has_foreground or any(scheduler.holds_shared(launch) for scheduler, launch in jobs)
    except HpcrlError as error:  # a scheduler that is silent, or that cannot be asked from here
        return isinstance(error, SiteError)


def read_search(search: SearchDir) -> SearchStatus:
    record = search.record()
    tune, statuses = record.tune, read_statuses(search.runs())
    trials = read_trials(search, tune, {one.run_dir: (one.state, one.reason) for one in statuses})
    state, reason = _state(search, record, trials)
    return SearchStatus(search, tune, metric_of(load(record.config)), state, reason, trials, statuses)


def _state(search: SearchDir, record: SearchRecord, trials: list[Trial]) -> tuple[State, str]:
    tune = record.tune
    states = [one.record.state for trial in trials for one in trial.runs]
    damage = trial_damage(search, trials)
    if not damage and len(states) < tune.runs and search.has_begun():
        damage = code_damage(search, record, search.code)
    if any(state in LIVE_STATES for state in states):
        return "running" if "running" in states else "pending", damage
    if damage:
        return "pending" if has_jobs(search) else "failed", damage
    # A killed run also counts as failed, but its record does not say so.
    lost = sum(
        one.record.state != "completed" and one.run.record().state != "failed"
        for trial in trials
        for one in trial.runs
    )
    failure = common_failure(read_trials(search, tune), tune)
    if failure:
        return "failed", f"{failure}\n{_ALL_FAILED}"
    if len(states) < tune.runs and has_jobs(search):
        return "pending", "waiting for a job"
    if lost or len(states) < tune.runs:
        return "stopped", f"{lost + tune.runs - len(states)} of {tune.runs} runs are left. {AGAIN}"
    if not any(trial.state == "completed" and trial.score is not None for trial in trials):
        return "failed", "No trial has trained to its end with a score. See `hpcrl status` of a failed run."
    return "completed", ""
