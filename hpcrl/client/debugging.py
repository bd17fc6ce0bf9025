"""This module holds the code behind `hpcrl debug`: terminals on compute nodes, and a live run's stacks."""

import os

from hpcrl.client.request import Request
from hpcrl.core.errors import InputError, RunError
from hpcrl.core.processes import host_name, without_launcher_variables
from hpcrl.core.retry import Retry
from hpcrl.platforms.child_process import python_module
from hpcrl.platforms.run_status import Status, read_status
from hpcrl.platforms.site_profile import load_profile
from hpcrl.platforms.site_python import job_python, python_of
from hpcrl.platforms.slurm import calls, commands, job_builders
from hpcrl.platforms.slurm.sbatch_options import as_flags, overlay
from hpcrl.platforms.slurm.step_command import site_options, without_placing
from hpcrl.store.identity import Directives, SlurmOptions
from hpcrl.store.rundir import RunDir

_STACKS_SECONDS = 90.0  # NFS's cache may delay both the request and the answer


def on_a_node(
    request: Request, options: SlurmOptions, arguments: list[str]
) -> tuple[list[str], dict[str, str]]:
    """Returns the command and environment that run `hpcrl ARGUMENTS` in a new job, on this terminal."""
    commands.require_slurm()
    directives = calls.until_answered(lambda: job_builders.interactive(request.config, options))
    added = {key: value for key, value in without_placing(request.site.srun).items() if value}
    flags = as_flags(directives | added)  # this srun makes a job, which an option that steps lose may need
    command = python_module("hpcrl", *arguments, python=python_of(request.site, set_up=True))
    return ["srun", *flags, *_terminal(), *command], without_launcher_variables(os.environ)


def _terminal() -> list[str]:
    return ["--pty"] if os.isatty(0) else ["--unbuffered"]


def _running(run: RunDir) -> Status:
    status = read_status(run)
    if status.state != "running":
        raise InputError(
            f"{run.path} is {status.state}, so there is nothing live to look into. See `hpcrl logs`."
        )
    return status


def shell(run: RunDir, role: str) -> tuple[list[str], dict[str, str]]:
    """Returns the command and environment that open a shell on the node of `role`."""
    status, program = _running(run), os.environ.get("SHELL") or "bash"
    hosts = {one.name: one.host for one in status.roles}
    if role not in hosts:
        raise InputError(f"The run has no live role {role!r}. It has: {', '.join(hosts)}.")
    if place := run.identity().launch.kubernetes:
        raise InputError(
            "The run is on Kubernetes. Use `kubectl exec -it` on one of `kubectl get pods -l "
            f"hpcrl/run={place.name}`."
        )
    if (cluster := run.identity().launch.cluster) and cluster != commands.cluster_name():
        raise InputError(f"The run is on the cluster {cluster}. Log in there to open a shell.")
    kind, _, index = role.partition("-")
    ids = [f"{array}_{index}" for array in status.job_ids[1:]] if kind == "collector" else []
    for job in commands.jobs(ids + status.job_ids[:1]):
        if job.state == "RUNNING" and hosts[role] in [node.name for node in commands.allocation(job.id)]:
            launch = run.identity().launch
            options = without_placing(site_options(launch.site, launch.slurm))
            return [*_in_job(job.number, hosts[role], options), program], without_launcher_variables(
                os.environ
            )
    if hosts[role] != host_name():
        raise InputError(
            f"{role} is on {hosts[role]}, outside any job. Log in there, or name another --role."
        )
    return [program], dict(os.environ)


def _in_job(number: str, host: str, options: Directives) -> list[str]:
    """Returns the `srun` prefix for a step on `host` that shares the resources of a running job."""
    step: Directives = {
        "overlap": True,
        "whole": True,
        "mem": "0",
        "nodes": "1",
        "ntasks": "1",
        "nodelist": host,
    }
    if commands.has_unasked_gpus(number):
        step["gpus-per-node"] = str(
            next(node.gpus for node in commands.allocation(number) if node.name == host)
        )
    return ["srun", f"--jobid={number}", *as_flags(overlay(step, options)), *_terminal()]


def node_of_own_job() -> str | None:
    """Returns the first node of this shell's Slurm allocation, if the shell runs outside that allocation.

    Many sites leave the shell on the login node after `salloc`. Returns None in any other case.
    """
    nodes = [node.name for node in commands.allocation(job)] if (job := commands.own_job_id()) else []
    return nodes[0] if nodes and host_name() not in nodes else None


def in_own_job(node: str, arguments: list[str]) -> tuple[list[str], dict[str, str]]:
    """Returns the command and environment that run `hpcrl ARGUMENTS` on a node of this shell's job."""
    profile = load_profile()
    # It runs the job's Python, outside any container, so only the options that the site refuses count.
    options = site_options(profile.site, profile.slurm_options())
    removed = dict.fromkeys(key for key, value in options.items() if not value)
    command = [
        *_in_job(os.environ["SLURM_JOB_ID"], node, removed),
        *python_module("hpcrl", *arguments, python=job_python(profile.site)),
    ]
    return command, without_launcher_variables(os.environ)


def stacks(run: RunDir) -> str:
    """Asks the coordinator for the Python stack of every role, and returns the stacks as text."""
    run.require_data()
    if run.identity().launch.serial:
        raise InputError("A serial run has one process. Use breakpoint(), or `hpcrl debug CONFIG`.")
    if _running(run).unresponsive:
        raise RunError("The coordinator is paused or stuck, so it cannot ask the roles.")
    before = run.stacks()
    run.request_stacks()
    for _ in Retry(0.2).attempts(_STACKS_SECONDS):
        if (text := run.stacks()) != before:
            return text
        if run.record().state != "running":
            break
    raise RunError("The coordinator did not answer. See `hpcrl logs RUN coordinator`.")
