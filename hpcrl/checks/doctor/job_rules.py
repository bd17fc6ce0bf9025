"""Finds by trial which jobs a partition accepts. It asks Slurm nothing itself: it is given a `Trial`."""

import itertools
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from hpcrl.checks.doctor.findings import Report
from hpcrl.core.errors import RunError
from hpcrl.platforms.slurm import resources
from hpcrl.platforms.slurm.commands import Partition
from hpcrl.platforms.slurm.job_script import Script
from hpcrl.platforms.slurm.partitions import facts_of
from hpcrl.platforms.slurm.sbatch_options import MEMORY_DIRECTIVES, overlay
from hpcrl.store.identity import Directives, SlurmOptions

Trial = Callable[[Directives], str | None]  # returns the site's refusal of such a job, or None

_CORES = ("cpus-per-task", "cpus-per-gpu")
_MOST_CORE_COUNTS = 8  # with up to four trials each


class Refused(RunError):
    """The site does not take the job, or will never start it."""


class Shape(NamedTuple):
    """What the trials vary. Cores and GPUs are for one node. With None, the user's directives decide."""

    nodes: int
    gpus: int | None = None
    cores: int | None = None
    memory: bool | None = None
    may_ask_requeue: bool = True


class JobRules:
    """Searches for a job that the site accepts, and for the limits around it.

    The user's directives are in `options`. They are changed only if the site refuses them.
    """

    def __init__(
        self, partition: Partition, options: SlurmOptions, trial: Trial, most_nodes: int = 2
    ) -> None:
        self._partition, self._options, self._trial = partition, options, trial
        self._given = options.directives
        # The GPUs are the doctor's to vary, unless the user has said how many to ask for.
        is_settled = _size(self._given)[1] or facts_of(options, partition.name).gpu_counts
        self._gpu_counts = range(1, 2 if is_settled else partition.gpus + 1)
        self._answers: dict[str, str | None] = {}
        self._wish = Shape(min(most_nodes, partition.nodes))
        self.shape = self._wish
        if refusal := self._refusal(self._wish):
            self.shape = self._with_fewest_changes(self._any_accepted(refusal))
        shapes = [self.shape]
        if self.shape.nodes == 1 and len(self._gpu_counts) > 1:
            # Several nodes may have to be whole. On one, two ranks need a GPU each to time their sums.
            whole = self._with_gpus(partition.gpus)._replace(nodes=self._wish.nodes)
            shapes[:0] = [whole] * (whole.nodes > 1) + [self._with_gpus(2)]
        self._job_shape = next(shape for shape in shapes if not self._refusal(shape))
        self.job = self._directives(self._job_shape)

    def _with_gpus(self, gpus: int) -> Shape:
        """Returns the accepted shape on one node, with so many GPUs and their cores."""
        cores = self.shape.cores and self.shape.cores * gpus // self._gpus()
        return self.shape._replace(nodes=1, gpus=gpus, cores=cores)

    def _directives(self, shape: Shape) -> Directives:
        partition = self._partition
        gpus = shape.gpus or min(1, partition.gpus)
        megabytes = min(4000 * (2 if gpus > 1 else 1), partition.megabytes)
        ours: Directives = {
            "cpus-per-task": str(min(2, partition.cpus)),
            "gpus-per-node": resources.gpu_request(gpus, shape.nodes, self._options, partition.name),
            "mem": f"{megabytes}M" if megabytes > 1 else None,
            "requeue": True,
        }
        changes: Directives = {"nodes": str(shape.nodes), "ntasks-per-node": "1"}
        if shape.memory is not None:
            changes |= dict.fromkeys(MEMORY_DIRECTIVES) | {"mem": ours["mem"] if shape.memory else None}
        if not shape.may_ask_requeue:
            changes["requeue"] = None
        if shape.cores:
            changes["cpus-per-task"] = str(shape.cores)
        return resources.with_given(ours, overlay(self._given, changes))

    def _refusal(self, shape: Shape) -> str | None:
        job = self._directives(shape)
        key = str(sorted(item for item in job.items() if item[1]))
        if key not in self._answers:
            self._answers[key] = self._trial(job)
        return self._answers[key]

    def _gpus(self) -> int:
        return _size(self._directives(self.shape))[1]

    def _any_accepted(self, first_refusal: str) -> Shape:
        """Returns the first of ever stranger jobs that is accepted. Several rules may apply at once."""
        gpu_counts = [None, *self._gpu_counts[1:][-1:]]
        for count in itertools.islice(self._core_counts(), _MOST_CORE_COUNTS):
            for gpus, memory in itertools.product(gpu_counts, (False, True)):
                shape = Shape(1, gpus, None, memory, may_ask_requeue=False)
                cores = count and count * (_size(self._directives(shape))[1] or 1)
                shape = shape._replace(cores=cores)
                if (cores or 0) <= self._partition.cpus and not self._refusal(shape):
                    return shape
        plainest = self._refusal(Shape(1, memory=False, may_ask_requeue=False))
        raise Refused("\n".join(dict.fromkeys([first_refusal, plainest or first_refusal])))

    def _core_counts(self) -> Iterator[int | None]:
        """Yields cores for each GPU, or for a node without GPUs. A number in a refusal comes first."""
        yield None
        share = self._partition.cpus // (self._partition.gpus or 1)
        guesses = [share, share // 2, 1, *(2**power for power in range(share.bit_length() - 1, 0, -1))]
        tried = {0}
        while True:
            said = re.findall(
                r"(?<![\w.])\d{1,4}(?=(?:\.0+)?\b)", " ".join(filter(None, self._answers.values()))
            )
            # A refusal also repeats what was asked for, so its numbers must not crowd out the guesses.
            order = [*map(int, said), *guesses] if len(tried) % 2 else [*guesses, *map(int, said)]
            count = next((one for one in order if one <= share and one not in tried), None)
            if count is None:
                return
            tried.add(count)
            yield count

    def _with_fewest_changes(self, shape: Shape) -> Shape:
        for name in "cores", "memory", "may_ask_requeue", "nodes":
            nearer = shape._replace(**{name: getattr(self._wish, name)})
            shape = shape if self._refusal(nearer) else nearer
        return shape

    def _most_cores(self) -> int:
        """Returns the most cores that the accepted job may have on a node, by bisection."""
        low, high = _size(self._directives(self.shape))[0], self._partition.cpus
        cores = high
        while low < high:
            if self._refusal(self.shape._replace(nodes=1, cores=cores)):
                high = cores - 1
            else:
                low = cores
            cores = (low + high + 1) // 2
        return low

    def report_to(self, report: Report) -> None:
        """Adds the rules to the findings, and the settings that they call for to the profile."""
        shape = self.shape
        if self._job_shape.nodes == 1:
            report.add("nodes", True, "a job has one, so nothing is checked between nodes", "")
        if shape.memory is False:
            report.set("sbatch", "mem", value=False)
        if shape.memory is not None:
            for key in MEMORY_DIRECTIVES if shape.memory else MEMORY_DIRECTIVES[1:]:
                if key in self._given:
                    report.set("sbatch", key, value=None)
        has_memory = any(map(self.job.get, MEMORY_DIRECTIVES))
        how = "may be asked for" if has_memory else "is not asked for"
        report.add("memory", True, "may not be asked for" if shape.memory is False else how, "")
        if not shape.may_ask_requeue:
            report.set("sbatch", "requeue", value=False)
        if shape.gpus or self._job_shape.nodes > shape.nodes:
            counts = [count for count in self._gpu_counts if not self._refusal(self._with_gpus(count))]
            self._set_fact(report, "gpu_counts", counts)
            report.add(
                "GPU counts", True, f"{' or '.join(map(str, counts))} on a node, and all on several", ""
            )
        report.add("cores", True, self._settle_cores(report), "")

    def _settle_cores(self, report: Report) -> str:
        shape, partition, gpus = self.shape, self._partition, self._gpus()
        if shape.cores:
            for key in filter(self._given.get, _CORES):
                report.set("sbatch", key, value=None)
        elif any(map(self._given.get, _CORES)):
            return "the number that you chose is accepted"
        cores = self._most_cores()
        if gpus and cores >= gpus and (shape.cores or self._more_gpus_bring_cores(gpus, cores)):
            report.set("sbatch", "cpus-per-gpu", value=cores // gpus)
            return f"{cores // gpus} for each GPU"
        if shape.cores:
            report.set("sbatch", "cpus-per-task", value=cores)
            return f"a job must ask for {cores} on a node"
        if cores < partition.cpus:
            self._set_fact(report, "usable_cpus", cores)
        return f"up to {cores} on a node"

    def _set_fact(self, report: Report, key: str, value: object) -> None:
        for name in self._partition.name.split(","):
            report.set("partitions", name, key, value=value)

    def _more_gpus_bring_cores(self, gpus: int, cores: int) -> bool:
        if 2 * gpus not in self._gpu_counts or 2 * cores > self._partition.cpus:
            return False
        return not self._refusal(self.shape._replace(nodes=1, gpus=2 * gpus, cores=2 * cores))


def _size(job: Directives) -> tuple[int, int]:
    """Returns the cores and the GPUs on each of the job's nodes."""
    nodes, cores, gpus = Script(job, (), []).size()
    return cores // nodes, -(-gpus // nodes)
