"""This module holds the commands for finding faults: `doctor`, `debug` and `role`."""

import contextlib
import os
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from hpcrl.cli import display
from hpcrl.cli import parameters as p
from hpcrl.cli.handover import hand_over
from hpcrl.client.where import Where
from hpcrl.config.loading import parse_overrides
from hpcrl.core.errors import InputError
from hpcrl.platforms.site_profile import load_profile
from hpcrl.platforms.slurm import calls, commands
from hpcrl.platforms.slurm.sbatch_options import checked, parse_directives
from hpcrl.store.rundir import RunDir


def doctor(
    save: Annotated[
        bool, typer.Option("--save", help="Save the settings that work in your profile.")
    ] = False,
    json: p.Json = False,
    partition: Annotated[
        str | None, typer.Option("--partition", "-p", help="Also test this partition with a short job.")
    ] = None,
    account: p.Account = None,
    qos: p.Plain = None,
    constraint: p.Plain = None,
    sbatch: p.Sbatch = None,
) -> None:
    """Check that this machine, or a Slurm partition, can train. Each failure is shown with its fix."""
    from hpcrl.checks.doctor import saving
    from hpcrl.checks.doctor.cluster import check_cluster
    from hpcrl.checks.doctor.findings import Report
    from hpcrl.checks.doctor.machine import check_machine

    profile, report = load_profile(), Report()
    if partition:
        profile = saving.profile_to_try(partition)
    flags = p.SlurmFlags(partition, None, account, qos, constraint, sbatch=sbatch)
    options = flags.options(profile)
    if not partition and (save or flags.given):
        raise InputError("--save and Slurm flags are for checking a partition. Add --partition P.")
    if partition:
        commands.require_slurm()
        calls.until_answered(lambda: commands.partition(partition, options.cluster))
    check_machine(report, profile)
    text = None
    if partition and check_cluster(report, profile, options, lambda news: print(news, file=sys.stderr)):
        given = {key: value for key, value in flags.named.items() if value}
        directives = {key: value or False for key, value in checked(parse_directives(sbatch)).items()}
        text = saving.with_findings(
            partition, given | ({"sbatch": directives} if directives else {}), report.profile
        )
        if not save and not saving.is_saved(text):
            report.add("settings", False, "these are not in your profile", "Add --save.", vital=False)
    display.print_json(report) if json else display.print_findings(report.findings)
    if save:
        outcome = f"Saved in {saving.save(text)}." if text else "Nothing is saved, as the job did not finish."
        print(outcome, file=sys.stderr)
    if not report.passed:
        raise typer.Exit(1)


def debug(
    target: Annotated[
        Path, typer.Argument(metavar="CONFIG|RUN", help="A config to debug, or a live run to inspect.")
    ],
    run_dir: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The run directory. Default: a temporary one.")
    ] = None,
    settings: p.Set = None,
    local: Annotated[
        bool, typer.Option("--local", help="Use this machine, even if the profile names a partition.")
    ] = False,
    role: Annotated[
        str, typer.Option(metavar="NAME", help="For a live run: open the shell on this role's node.")
    ] = "coordinator",
    stacks: Annotated[
        bool, typer.Option("--stacks", help="For a live run: print each role's Python stack.")
    ] = False,
    partition: p.Partition = None,
    time: Annotated[
        str | None, typer.Option("--time", "-t", help="Time limit. Default: 1h.", rich_help_panel="Slurm")
    ] = None,
    account: p.Account = None,
    qos: p.Plain = None,
    constraint: p.Plain = None,
    nodelist: p.Plain = None,
    sbatch: p.Sbatch = None,
) -> None:
    """Debug a config in one process, with pdb on an exception, or open a shell on a live run's node."""
    from hpcrl.cli.training import start
    from hpcrl.client import debugging
    from hpcrl.client.request import Request

    flags = p.SlurmFlags(partition, time, account, qos, constraint, nodelist, sbatch)
    if target.is_dir() or stacks:
        if flags.given or settings or run_dir:
            raise InputError("Those flags are for debugging a config. A live run takes --role and --stacks.")
        if stacks:
            print(debugging.stacks(RunDir.open(target)), end="")
            return
        command, environment = debugging.shell(RunDir.open(target), role)
        os.execvpe(command[0], command, environment)
    profile, overrides = load_profile().model_copy(update={"time": None}), parse_overrides(settings)
    flags.refuse_with_local(local)
    arguments = ["debug", "--local", *(f"--set={one}" for one in settings or [])]
    arguments += [*([f"--run-dir={run_dir}"] if run_dir else []), "--", str(target)]
    node = None if local or flags.given else debugging.node_of_own_job()
    by_profile = profile.partition and commands.has_slurm() and not commands.own_job_id()
    if is_here := local or not (flags.given or node or by_profile):
        hand_over(arguments)
    with contextlib.ExitStack() as stack:
        folder = run_dir or Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="hpcrl-debug-")))
        if is_here:
            start([target], Where(serial=True, post_mortem=True), folder, overrides, check=False)
            return
        request = Request.from_config(target, folder, overrides, profile, check=False)
    if node:
        command, environment = debugging.in_own_job(node, arguments)
    else:
        command, environment = debugging.on_a_node(request, flags.options(profile), arguments)
    os.execvpe(command[0], command, environment)


def role(
    name: Annotated[str, typer.Argument(metavar="NAME", help="learner, evaluator or collector-N.")],
    run: p.Run,
) -> None:
    """Start one role in this terminal and join it to a live run. It replaces any role of the same name."""
    from hpcrl.client.manual_role import run_role

    raise typer.Exit(run_role(RunDir.open(run), name))
