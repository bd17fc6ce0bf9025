"""The first process of the doctor's job. It runs the checks, and writes its report after each one."""

import re
import sys
from pathlib import Path

import msgspec

from hpcrl.checks.doctor import next_job
from hpcrl.checks.doctor.findings import Report
from hpcrl.checks.doctor.networks import check_network
from hpcrl.checks.doctor.ranks import check_gpus, check_mpi
from hpcrl.checks.doctor.steps import Steps
from hpcrl.platforms.site_profile import Profile
from hpcrl.platforms.slurm import calls, commands
from hpcrl.platforms.slurm.job_script import Script
from hpcrl.platforms.slurm.step_command import site_options
from hpcrl.store.identity import Directives, SlurmOptions

# The files in the folder that the doctor shares with its job.
ORDER, REPORT, DONE = "order.json", "report.json", "done"


class Order(msgspec.Struct):
    """What the job must know."""

    profile: str  # as JSON
    directives: Directives  # its own
    partition: str
    rules: Report  # what the trials before it have found


def _check_allocation(report: Report, order: Order, steps: Steps) -> None:
    """Checks whether the job was given more than it asked for: all that a job can have of a node."""
    node, names = steps.nodes[0], order.partition.split(",")
    text = calls.until_answered(lambda: calls.run("scontrol", "show", "node", node.name)).stdout
    counts = [int(count) for count in re.findall(r"\bCPU(?:Efctv|Tot)=(\d+)", text)]
    usable = order.rules.profile.get("partitions", {}).get(names[0], {}).get("usable_cpus")
    nodes, asked, _ = Script(order.directives, (), []).size()
    is_whole = asked // nodes < node.cpus >= min([*counts, *filter(None, [usable])], default=node.cpus + 1)
    report.add("allocation", True, "whole nodes" if is_whole else "the cores that a job asks for", "")
    if is_whole and not order.directives.get("exclusive"):
        for name in names:
            report.set("partitions", name, "whole_nodes", value=True)


def _main(folder: Path) -> None:
    if (folder / DONE).exists() or not (folder / ORDER).exists():  # requeued, and not cancelled in time
        print(f"There is nothing to do in {folder}.")
        return
    order = msgspec.json.decode((folder / ORDER).read_bytes(), type=Order)
    profile, report = Profile.model_validate_json(order.profile), Report()
    job_id = commands.own_job_id() or ""

    def write() -> None:
        (folder / "draft").write_bytes(msgspec.json.encode(report))
        (folder / "draft").replace(folder / REPORT)

    nodes = calls.until_answered(lambda: commands.allocation(job_id))
    options = site_options(profile.site, SlurmOptions(directives=order.directives))
    steps = Steps(nodes, profile.site, options, folder)
    _check_allocation(report, order, steps)
    if steps.check(report):
        write()
        interface = check_network(report, steps, profile, folder)
        write()
        method = check_mpi(report, steps, profile.cluster.mpi)
        write()
        check_gpus(report, steps, method, interface)
    # A requeue ends this process. So the report first says that it works, and is corrected if it does not.
    submitting, before = next_job.try_submitting(job_id, order.directives), report
    report = Report()
    report.include(before)
    next_job.report_to(report, None, submitting, profile)
    write()
    (folder / DONE).touch()
    if requeueing := next_job.try_requeueing(job_id):
        report = before
        next_job.report_to(report, requeueing, submitting, profile)
        write()


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
