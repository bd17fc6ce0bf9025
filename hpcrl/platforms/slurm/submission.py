"""Holds the code that queues runs on Slurm: a single run as a job, and a sweep as job arrays."""

import contextlib
import dataclasses
import functools
import logging
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from hpcrl.core.errors import InputError, RunError, Superseded
from hpcrl.platforms import mpi_library, packing
from hpcrl.platforms.job.queue import Assignment
from hpcrl.platforms.scheduler import Submission
from hpcrl.platforms.site_python import is_started_by_srun, may_start_only_in_jobs, python_of
from hpcrl.platforms.slurm import calls, chain, commands, job_builders, scripts
from hpcrl.platforms.slurm.calls import LimitReached, NoAnswer
from hpcrl.platforms.slurm.dry_run import Workload, describe
from hpcrl.platforms.slurm.job_script import Script
from hpcrl.platforms.slurm.ownership import JobOwners
from hpcrl.platforms.torch_build import why_gpus_would_idle
from hpcrl.store.identity import Directives, Launch, Packing
from hpcrl.store.record import LIVE_STATES
from hpcrl.store.rundir import Owner, RunDir

log = logging.getLogger(__name__)

_FIXES: dict[type, str] = {
    LimitReached: "Wait until some of your jobs have ended, or submit fewer runs at a time.",
    NoAnswer: "Try again later, or ask your site.",
}
_OTHER_FIX = (
    "Change that with a flag, or with --sbatch KEY=VALUE or KEY=. "
    "`hpcrl doctor --partition P --save` finds what your site accepts, and keeps it in your profile."
)


class _Entry(NamedTuple):
    request: Submission
    launch: Launch
    code: Path
    job: Script


def _main_job(request: Submission, launch: Launch) -> Script:
    job = job_builders.main_job(request.run, request.config, launch, request.run.record().bad_nodes)
    if launch.is_elastic:  # the coordinator submits the array later, but errors should show here
        job_builders.collector_array(request.run, request.config, launch, [0])
    return job


def _checked(submissions: Sequence[Submission], stack: contextlib.ExitStack) -> list[list[_Entry]]:
    """Checks the runs and groups them by what they ask of Slurm, as an array's tasks are all alike."""
    groups: dict[tuple, list[_Entry]] = defaultdict(list)
    for request in submissions:
        code, sizes = stack.enter_context(request.checked(set_up=True))
        # A search's jobs must also hold its later trials, so the request's own estimate may be the larger.
        options = request.slurm.holding(sizes, keeps_room=request.starts_trials)
        if options.chain and options.collector_directives is not None:
            raise InputError(
                "A chain is for sites where jobs cannot submit, and elastic collectors are submitted by "
                'the job. Give --collector-partition "" or --chain 0.'
            )
        launch = Launch(cwd=request.cwd, site=request.site, slurm=options)
        job = calls.until_answered(functools.partial(_main_job, request, launch))
        groups[() if request.starts_trials else job.shape()].append(_Entry(request, launch, code, job))
    return list(groups.values())


def _refusal(groups: Sequence[Sequence[_Entry]]) -> str | None:
    """Returns why a job could not use the GPUs that it asks for, if that can be known here."""
    requests = (one.request for group in groups for one in group if one.request.check and one.job.size()[2])
    reasons = (
        why_gpus_would_idle(request.config, python_of(request.site, set_up=True))
        for request in requests
        if not is_started_by_srun(request.site)
    )
    return next(filter(None, reasons), None)


class _Batch:
    """The runs that one sbatch call queues: each in a job or array task of its own, or in shared jobs."""

    def __init__(self, entries: Sequence[_Entry], *, is_sweep: bool) -> None:
        self.entries, self._is_sweep = entries, is_sweep
        self._parallel = None if entries[0].request.starts_trials else entries[0].request.slurm.parallel
        self.jobs = len(entries)
        self._packing: Packing | None = None
        self._name = packing.new_name(entries[0].request.config)
        if packing.is_shared([one.request for one in entries], is_sweep=is_sweep):
            self._pack()

    def _pack(self) -> None:
        division = packing.divide([one.request for one in self.entries], self._parallel)
        for entry in self.entries if division.packing.runs_at_once > 1 else ():
            packing.require_free_ports(entry.request.config)
        jobs = [
            _main_job(entry.request, replace(entry.launch, packing=division.packing))
            for entry in self.entries
        ]
        folder = self.entries[0].request.run.path.parent
        directives = scripts.shared_directives(jobs, folder, self._name)
        self.jobs, self._packing = (
            division.jobs,
            replace(division.packing, name=self._name, directives=directives),
        )

    def launch(self, position: int) -> Launch:
        place = self._packing and replace(self._packing, position=position)
        entry = self.entries[position]
        return replace(
            entry.launch, packing=place, chain_name=self._name if entry.request.slurm.chain else None
        )

    @property
    def runs_at_once(self) -> int:
        return self._packing.runs_at_once if self._packing else 1

    @property
    def jobs_at_once(self) -> int:
        return min(self.jobs, (self._parallel or len(self.entries) * self.runs_at_once) // self.runs_at_once)

    def _any_task(self) -> Script:
        """Returns the script of the batch's array, without what makes it one."""
        first, launch = self.entries[0].request.run, self.launch(0)
        if self._packing:
            return scripts.first_job(Assignment.of(first, launch, self.jobs), launch)
        directives = job_builders.for_any_of([entry.job for entry in self.entries], first.path.parent)
        return job_builders.training_job(
            directives, launch, *(entry.request.run.path for entry in self.entries)
        )

    def script(self, after: str | None = None) -> Script:
        if not self._is_sweep:
            return self.entries[0].job
        changes: Directives = {"array": f"0-{self.jobs - 1}"}
        if self._parallel:
            changes = {"array": f"0-{self.jobs - 1}%{self.jobs_at_once}"}
            if after:  # Slurm applies the limit to each array apart, so they run one after another
                changes["dependency"] = f"afterany:{after}"
        job = self._any_task()
        return dataclasses.replace(job, directives=job.directives | changes)

    def submit(self, owners: Sequence[Owner], after: str | None) -> str:
        """Returns the id of the job or array. Past the site's limit, fewer jobs train the runs in turn."""
        while True:
            try:
                return self.script(after).submit()
            except LimitReached:
                if (fewer := self.jobs * 3 // 4) < 1:
                    raise
            if not self._packing:
                self._pack()
                for position, owner in enumerate(owners):
                    identity = owner.run.identity()
                    identity.launch = replace(self.launch(position), folder=identity.launch.folder)
                    owner.save_identity(identity)
            self.jobs = fewer

    def description(self) -> str:
        request = self.entries[0].request
        tune = request.config.tune if request.starts_trials else None
        runs = tune.runs if tune else len(self.entries)
        workload = Workload(runs, min(runs, self.jobs_at_once * self.runs_at_once), self.runs_at_once)
        return describe(self.script(), request.config, self.launch(0), workload)

    def job_id(self, queued: str, position: int) -> str:
        return f"{queued}_{position % self.jobs}" if self._is_sweep else queued

    def submit_followers(self, queued: str) -> list[str]:
        """Queues what waits behind the jobs: their chain, or else a search's spare. Returns the ids."""
        if (launch := self.launch(0)).chain_name:
            return chain.queue_links(self.script(), queued, launch)
        if not (self._packing and self._packing.is_search):
            return []
        tasks = [self.job_id(queued, position) for position in range(self.jobs)]
        try:
            return [scripts.following(self._any_task(), tasks, scripts.SPARE).submit()]
        except RunError as error:
            log.warning("A job that the search loses will not be replaced. %s", error)
            return []


def dry_run(submissions: Sequence[Submission], *, is_sweep: bool) -> str:
    """Returns the scripts that `submit` would queue, with their cost in comments."""
    with contextlib.ExitStack() as stack, calls.asking_once():
        groups = _checked(submissions, stack)
        batches = [_Batch(group, is_sweep=is_sweep) for group in groups]
    texts = [batch.description() for batch in batches]
    for request, launch, *_ in groups[0][:1] if groups else []:
        if launch.is_elastic:
            texts.append(
                job_builders.collector_array(
                    request.run, request.config, launch, range(request.config.collectors)
                ).text()
            )
    if refusal := _refusal(groups):
        texts.append(f"# This would not be queued. {refusal}\n")
    return "\n".join(texts)


def submit(wanted: Sequence[Submission], *, is_sweep: bool) -> list[str]:
    """Queues the runs and returns their job ids. All are checked before any is written or queued."""
    commands.require_slurm()
    for request in wanted:
        if request.config.learner.ranks > 1 and not may_start_only_in_jobs(request.site):
            mpi_library.family(python_of(request.site, set_up=True))
    unwanted = [job for request in wanted for job in _own_job(request.run)]  # of runs that are unresponsive
    with contextlib.ExitStack() as stack:
        with calls.asking_once():
            groups = _checked(wanted, stack)
            batches = [_Batch(group, is_sweep=is_sweep) for group in groups]
        if refusal := _refusal(groups):
            raise InputError(f"{refusal} If compute nodes have another torch, pass --no-check.")
        owners = [
            [
                stack.enter_context(one.request.claimed(one.code, batch.launch(position), "submitting"))
                for position, one in enumerate(batch.entries)
            ]
            for batch in batches
        ]
        queued: list[tuple[str | None, str]] = []
        job_ids = []
        for batch, members in zip(batches, owners, strict=True):
            cluster = batch.launch(0).cluster
            try:
                queued.append((cluster, batch.submit(members, queued[-1][1] if queued else None)))
            except RunError as error:
                _cancel(queued)
                raise InputError(f"{error}\n{_FIXES.get(type(error), _OTHER_FIX)}") from None
            for position, owner in enumerate(members):
                job_ids.append(batch.job_id(queued[-1][1], position))
                owner.record.job_ids = job_ids[-1:]
                try:
                    owner.set_state("pending", "queued")
                except Superseded:  # the job has started already, or `hpcrl stop` came in between
                    is_stopped = not owner.run.record().job_ids and "stop" in owner.run.requests()
                    if is_stopped and batch.launch(position).owns(job_ids[-1]):
                        unwanted.append((cluster, job_ids[-1]))
            queued += [(cluster, follower) for follower in batch.submit_followers(queued[-1][1])]
    _cancel(unwanted)
    return job_ids


def _own_job(run: RunDir) -> list[tuple[str | None, str]]:
    """Returns the cluster and id of a live run's main job, if hpcrl may cancel it."""
    if (record := run.record()).state not in LIVE_STATES:
        return []
    launch = run.identity().launch
    for job_id in filter(launch.owns, record.job_ids[:1]):
        with contextlib.suppress(NoAnswer):  # the new start supersedes the job, which then ends by itself
            if JobOwners().belongs(job_id, run):
                return [(launch.cluster, job_id)]
    return []


def _cancel(jobs: Sequence[tuple[str | None, str]]) -> None:
    for cluster, job_id in reversed(jobs):  # or a job that waits for another would start
        with contextlib.suppress(NoAnswer):  # a job that the run does not name ends when it starts
            commands.cancel([job_id], cluster=cluster)
