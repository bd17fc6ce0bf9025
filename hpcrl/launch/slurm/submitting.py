"""Queues runs: one as a job, several as job arrays. All are checked before any is written or queued."""

import contextlib
import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from hpcrl.errors import InputError, RunError
from hpcrl.launch import mpi
from hpcrl.launch.children import python_of
from hpcrl.launch.preflight import Verdict
from hpcrl.launch.request import Request
from hpcrl.launch.scheduler import Wish
from hpcrl.launch.slurm import commands, script
from hpcrl.launch.slurm.options import format_time, parse_time
from hpcrl.launch.slurm.script import Script
from hpcrl.store.files import Superseded
from hpcrl.store.identity import Launch
from hpcrl.store.record import LIVE_STATES


class _Entry(NamedTuple):
    request: Request
    launch: Launch
    code: Path
    job: Script


def _checked(wishes: Sequence[Wish], stack: contextlib.ExitStack) -> list[list[_Entry]]:
    """Grouped by what they ask of Slurm, since an array's elements are all alike."""
    groups: dict[tuple, list[_Entry]] = defaultdict(list)
    verdicts: dict[str, Verdict] = {}
    for request, options in wishes:
        assert options
        request = dataclasses.replace(request, verdicts=verdicts)
        code, replay_bytes = stack.enter_context(request.checked(set_up=True))
        options = replace(options, replay_bytes=replay_bytes or options.replay_bytes)
        launch = Launch(cwd=request.cwd, site=request.site, slurm=options)
        job = script.main_job(request.run, request.config, launch)
        if launch.is_elastic:  # the coordinator submits it; its faults should show now
            script.collector_array(request.run, request.config, launch, [0])
        groups[job.shape()].append(_Entry(request, launch, code, job))
    return list(groups.values())


def _script(group: Sequence[_Entry], *, alone: bool, after: str | None = None) -> Script:
    if alone:
        return group[0].job
    options = group[0].launch.slurm
    assert options
    runs, jobs = [entry.request.run for entry in group], [entry.job for entry in group]
    # Each array would be allowed the cap, so with one they take turns.
    return script.sweep_array(runs, jobs, options.parallel, after if options.parallel else None)


def dry_run(wishes: Sequence[Wish], *, is_sweep: bool) -> str:
    """The scripts that `submit` would queue, with their cost in comments."""
    with contextlib.ExitStack() as stack:
        groups = _checked(wishes, stack)
    texts = [_script(group, alone=not is_sweep).text() + _cost(group) for group in groups]
    for request, launch, *_ in groups[0][:1] if groups else []:
        if launch.is_elastic:
            texts.append(
                script.collector_array(
                    request.run, request.config, launch, range(request.config.collectors)
                ).text()
            )
    return "\n".join(texts)


def _cost(group: Sequence[_Entry]) -> str:
    (request, launch, _, job), runs = group[0], len(group)
    assert launch.slurm
    nodes, cpus, gpus = job.size()
    if launch.is_elastic:
        cpus += request.config.collectors * request.config.collector.cpus
    at_once = min(runs, launch.slurm.parallel or runs)
    lines = [
        f"{runs} run(s), {at_once} at a time, each with {nodes} node(s), {cpus} cores and {gpus} GPU(s)."
    ]
    seconds = parse_time(str(job.directives.get("time") or 0))
    hours, span = (
        runs * (seconds or 3600) / 3600,
        f"{format_time(seconds)}, the limit of a job" if seconds else "an hour",
    )
    lines.append(
        f"If each trains for {span}: {hours * cpus:,.1f} CPU hours and {hours * gpus:,.1f} GPU hours."
    )
    return "".join(f"# {line}\n" for line in lines)


def submit(wanted: Sequence[Wish], *, is_sweep: bool) -> list[str]:
    commands.require_slurm()
    for request, _ in wanted:
        if request.config.learner.ranks > 1:
            mpi.family(python_of(request.site, set_up=True))
    records = [request.run.record() for request, _ in wanted]
    earlier = [job for record in records if record.state in LIVE_STATES for job in record.job_ids[:1]]
    with contextlib.ExitStack() as stack:
        groups = _checked(wanted, stack)
        owners = [
            [stack.enter_context(one.request.claimed(one.code, one.launch, "submitting")) for one in group]
            for group in groups
        ]
        queued: list[str] = []
        for group, members in zip(groups, owners, strict=True):
            try:
                queued.append(
                    _script(group, alone=not is_sweep, after=queued[-1] if queued else None).submit()
                )
            except RunError as error:
                commands.cancel(queued)
                raise InputError(
                    f"{error}\nChange that with a flag, or with --sbatch KEY=VALUE or KEY=."
                ) from None
            for index, owner in enumerate(members):
                owner.record.job_ids = [f"{queued[-1]}_{index}" if is_sweep else queued[-1]]
                with contextlib.suppress(Superseded):  # the job has started already
                    owner.declare("pending", "queued")
    commands.cancel(earlier)  # of a run that was live but did not answer
    return [owner.record.job_ids[0] for members in owners for owner in members]
