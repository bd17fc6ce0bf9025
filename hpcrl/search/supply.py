"""Creates a search's next run for the job that has room for it."""

import contextlib
import errno
import logging
import shutil
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from hpcrl.config import Config
from hpcrl.config.algos.transitions import lacks_horizon
from hpcrl.config.class_answers import answered
from hpcrl.config.credentials import hidden
from hpcrl.config.loading import load
from hpcrl.config.validation import as_written
from hpcrl.core.errors import HpcrlError
from hpcrl.core.processes import host_name, this_command
from hpcrl.core.retry import Retry
from hpcrl.search.best_config import update_best
from hpcrl.search.damage import code_damage, require_whole, unread_folders
from hpcrl.search.space import draw
from hpcrl.search.trials import Trial, TrialRun, common_failure, read_trials
from hpcrl.store.copies import copy_code
from hpcrl.store.files import names_in, to_json
from hpcrl.store.identity import Identity, Launch
from hpcrl.store.record import Record
from hpcrl.store.rundir import RunDir
from hpcrl.store.searches import SearchDir, SearchRecord, TrialRecord, trial_path

log = logging.getLogger(__name__)

_HOLD_SECONDS = 2.0  # between tries while no run may be created
_TRIES = 3
_SILENT_SECONDS = 180.0  # after which a run that says it is live may have been killed


def missing_runs(
    search: SearchDir, record: SearchRecord, trials: Sequence[Trial], occupied: Sequence[RunDir] = ()
) -> Iterator[tuple[RunDir, Config, TrialRecord]]:
    """Yields each run that the search lacks, in order. A new trial is drawn as if the earlier ones ran.

    The `occupied` folders are left alone, and so is a trial whose values only they would know.
    """
    tune, first = record.tune, record.config.get("seed", 0)
    known = {trial.number: trial for trial in trials}
    taken = {one.run.path for trial in trials for one in trial.runs}
    unread = {run.path for run in occupied}
    taken |= unread
    seeds = range(int(first), int(first) + tune.seeds)
    for number in range(tune.trials):
        if number not in known and any(search.run(number, seed).path in unread for seed in seeds):
            continue
        for seed in seeds:
            if (run := search.run(number, seed)).path in taken:
                continue
            if number in known:
                values = known[number].runs[0].trial.values
            else:
                values = draw(record.config, number, list(known.values()))
            config = load(record.config, values | {"seed": seed, "tune.trial": number})
            config = answered(config, record.class_answers)
            if lacks_horizon(config.algo):
                config = load(as_written(config), {"algo.hindsight_steps": record.hindsight_steps})
            trial = TrialRecord(number=number, values=values)
            known.setdefault(number, Trial(number, [TrialRun(run, trial, Record())], tune.seeds))
            yield run, config, trial


class TrialSupply:
    """The source of new runs for one job.

    A run is drafted in private and renamed into place, which fails if another job was first. So no kill can
    leave half a trial, and no trial exists twice.
    """

    def __init__(self, search: SearchDir, launch: Launch, job_id: str) -> None:
        self._search, self._launch, self._job_id = search, launch, job_id
        self._patiently = RunDir(search.path).patiently
        self._holds = Retry(_HOLD_SECONDS)
        self._heard: dict[Path, tuple[float, float]] = {}  # a run's heartbeat, and when it was first seen
        self.is_exhausted = False

    def next_run(self) -> RunDir | None:
        """Returns a new pending run, or None. `is_exhausted` then says whether there will be another."""
        if self.is_exhausted or not self._holds.is_due():
            return None
        try:
            run = self._patiently(self._create_next)
        except HpcrlError as error:  # the job's other runs go on
            log.error("No further trial can start. %s", error)
            self.is_exhausted, run = True, None
        if run:
            self._holds.reset()
        return run

    def _create_next(self) -> RunDir | None:
        search = self._search
        for _ in range(_TRIES):
            if search.is_stopped:
                break
            record = search.record()
            trials = read_trials(search, record.tune)
            if common_failure(trials, record.tune):
                if self._is_undecided(trials):
                    return None
                self._stop_pending(trials)
                break
            # A rename replaces an empty folder, and no other.
            occupied = [run for run in unread_folders(search, trials) if names_in(run.path)]
            if not (missing := next(missing_runs(search, record, trials, occupied), None)):
                break
            require_whole(code_damage(search, record, search.code))
            if self._create(*missing, record):
                return missing[0]
        else:  # other jobs are quicker, or NFS does not show their runs yet
            return None
        self.is_exhausted = True
        return None

    def _is_undecided(self, trials: Sequence[Trial]) -> bool:
        """Returns whether a run is under way that may yet get past the point at which the others failed."""
        mine = [self._job_id] if self._job_id else []
        for seed in (seed for trial in trials for seed in trial.runs):
            is_next_here = seed.record.state == "pending" and seed.record.job_ids[:1] == mine
            if (seed.record.state == "running" or is_next_here) and self._silence(seed) < _SILENT_SECONDS:
                return True
        return False

    def _silence(self, seed: TrialRun) -> float:
        """Returns for how long this job has seen no new heartbeat. The run's own clock may be wrong."""
        heard = self._heard.get(seed.run.path)
        if not heard or heard[0] != seed.record.heartbeat:
            heard = self._heard[seed.run.path] = seed.record.heartbeat, time.monotonic()
        return time.monotonic() - heard[1]

    def _stop_pending(self, trials: Sequence[Trial]) -> None:
        for one in [one for trial in trials for one in trial.runs if one.record.state == "pending"]:
            one.run.request_stop()
            with contextlib.suppress(HpcrlError):  # its job has started it, and will see the request
                owner = one.run.claim(after=one.record.generation)
                owner.set_state("stopped", "its search stopped, as the first trials all failed")

    def _create(self, run: RunDir, config: Config, trial: TrialRecord, record: SearchRecord) -> bool:
        """Returns False if another job has created the run first."""
        draft = RunDir(self._search.new_draft())
        origin = replace(record.origin, time=time.time(), host=host_name())
        try:
            owner = draft.claim()
            copy_code(self._search.code, draft.code)
            owner.fence.write(trial_path(draft), to_json(trial), private=True)
            owner.set_up(config, replace(Identity.new(self._launch), origins=[origin]), {}, "starting")
            owner.record.job_ids = [self._job_id] if self._job_id else []
            owner.record.command = None if self._job_id else this_command()
            # Durably, unlike a heartbeat.
            owner.fence.write(draft.path / "status.json", to_json(owner.record), private=True)
            draft.path.rename(run.path)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
            return False
        finally:
            shutil.rmtree(draft.path, ignore_errors=True)
        if self._search.is_stopped:  # `hpcrl stop` may have listed the runs just before
            run.request_stop()
        log.info("Created %s with %s.", run.path.name, hidden(trial.values))
        return True

    def update_best(self) -> None:
        try:
            update_best(self._search)
        except (HpcrlError, OSError) as error:
            log.warning("best.py could not be updated. %s", error)
