"""Holds the contents of run.json: which run this is, how it was started, and what has changed since."""

import uuid

from msgspec import Struct, structs

from hpcrl.config.changes import Changes
from hpcrl.store.files import FORMAT

# sbatch directives by their long names. True is a bare flag; None removes one that hpcrl would set.
Directives = dict[str, str | bool | None]


class Sizes(Struct, frozen=True):
    """The bytes that a run needs memory for. Each is 0 if it has not been measured."""

    replay: int = 0  # an estimate, for a full replay
    model: int = 0  # of one copy of the weights
    env_process: int = 0  # that a process takes once to have the run's envs
    env: int = 0  # that each env adds
    frame: int = 0  # that a step adds to the observations of an unroll
    input: int = 0  # of one observation, as the floats that a network reads


class PartitionFacts(Struct, frozen=True, kw_only=True):
    """What a profile says of a partition, where the site's plugins do what Slurm's settings do not show."""

    usable_cpus: int | None = None  # of one node
    megabytes_per_cpu: int | None = None  # that a job gets if it asks for no memory
    whole_nodes: bool | None = None  # a job gets, and pays for, all of each node
    gpu_type: str | None = None
    gpu_counts: tuple[int, ...] | None = None  # that a job may ask of a node; with several nodes, the largest


class SlurmOptions(Struct, frozen=True, kw_only=True):
    """What the user asked of Slurm for a run."""

    directives: Directives = {}
    collector_directives: Directives | None = None  # None: the collectors are not elastic
    partitions: dict[str, PartitionFacts] = {}  # by a name, or by a pattern such as gpu*
    replay_bytes: int = 0  # the estimated size of a full replay
    model_bytes: int = 0
    env_process_bytes: int = 0
    env_bytes: int = 0
    frame_bytes: int = 0
    input_bytes: int = 0
    parallel: int | None = None  # how many runs of the sweep may run at once
    chain: int = 0  # how many further jobs are queued ahead, behind each job

    def holding(self, sizes: Sizes, *, keeps_room: bool) -> "SlurmOptions":
        """Returns options with the sizes that have been measured. With `keeps_room`, none shrinks."""

        def chosen(old: int, new: int) -> int:
            return max(old, new) if keeps_room else new or old

        return structs.replace(
            self,
            replay_bytes=chosen(self.replay_bytes, sizes.replay),
            model_bytes=chosen(self.model_bytes, sizes.model),
            env_process_bytes=chosen(self.env_process_bytes, sizes.env_process),
            env_bytes=chosen(self.env_bytes, sizes.env),
            frame_bytes=chosen(self.frame_bytes, sizes.frame),
            input_bytes=chosen(self.input_bytes, sizes.input),
        )

    @property
    def forbids_memory(self) -> bool:
        """Returns whether `mem` has been removed, in which case no job or step asks for memory."""
        return self.directives.get("mem", "") is None

    @property
    def cluster(self) -> str | None:
        """Returns the cluster that the jobs go to, or None for that of the machine that submits them."""
        return str(self.directives.get("clusters") or "") or None


class Site(Struct, frozen=True, kw_only=True):
    """The settings that start a working Python on a compute node."""

    setup: tuple[str, ...] = ()  # shell lines at the start of each job
    wrapper: tuple[str, ...] = ()  # a command, such as a container's, that each role runs in
    python: str | None = None  # within the wrapper
    job_python: str | None = None  # of a job's first process, if not the one that submits
    srun: Directives = {}  # options for the roles' steps


class KubernetesPlace(Struct, frozen=True, kw_only=True):
    """The place of a run's objects on Kubernetes."""

    name: str  # of the run's objects
    namespace: str | None
    context: str | None  # of the kubeconfig


class Packing(Struct, frozen=True, kw_only=True):
    """A run's place in a set of shared jobs, each of which trains several runs at once or in turn."""

    name: str  # of the jobs
    runs_at_once: int  # in each job
    position: int = 0  # of J jobs, number `position % J` takes the run
    is_search: bool = False  # then the jobs also start new trials
    limit: int | None = None  # on the runs at once, if the user gave one in the foreground or on Kubernetes
    directives: Directives = {}  # of each job on Slurm, for those that the jobs submit


class Launch(Struct, frozen=True, kw_only=True):
    """The way in which the run was last started."""

    cwd: str
    platform: str | None = None  # the scheduler's name. None: the runs have no job of their own
    site: Site = Site()
    serial: bool = False
    hosts: tuple[str, ...] = ()  # machines without a scheduler
    slurm: SlurmOptions | None = None  # None: the run has no batch job of its own
    kubernetes: KubernetesPlace | None = None
    borrowed_job: str | None = None  # a batch job that also serves something else, such as a notebook
    stops_with_job: bool = False  # no new job follows the borrowed one
    packing: Packing | None = None
    chain_name: str | None = None  # of the Slurm jobs that were queued ahead
    folder: str | None = None  # the run directory that was started, by which a copy knows that it is one

    def __post_init__(self) -> None:
        if not self.platform and (self.kubernetes or self.slurm):
            structs.force_setattr(self, "platform", "k8s" if self.kubernetes else "slurm")

    def owns(self, job_id: str) -> bool:
        """Returns whether the job was made for this run alone, so that hpcrl may requeue or cancel it."""
        return self.slurm is not None and job_id != self.borrowed_job and not self.packing

    @property
    def outlives_job(self) -> bool:
        """Returns whether the run's Slurm job arranges for it to continue when the job ends."""
        return self.slurm is not None and not self.stops_with_job

    @property
    def runs_per_job(self) -> int:
        """Returns how many runs trained at once in each of a scheduler's jobs."""
        return self.packing.runs_at_once if self.packing and self.platform else 1

    @property
    def cluster(self) -> str | None:
        return self.slurm.cluster if self.slurm else None

    @property
    def is_elastic(self) -> bool:
        return self.slurm is not None and self.slurm.collector_directives is not None


class Change(Struct, frozen=True):
    """A change that was made to the config after the run began."""

    time: float
    env_steps: int
    keys: Changes


class Origin(Struct, frozen=True, kw_only=True):
    """The host, package versions and git commit with which one `run`, `submit` or `resume` started."""

    time: float
    host: str
    versions: dict[str, str]
    git_commit: str | None  # of the frozen code
    git_dirty: bool | None
    # Of the frozen code and of the data. A start by a release that computed no digests has None.
    code_digest: str | None = None
    data_digest: str | None = None
    from_start: bool = False  # the run had no checkpoint, so no earlier start has left a trace
    repeat_of: str | None = None  # the run directory from which this start took its config and code


DEFAULTS = 2  # the present edition. `migrations` lists the defaults that differ in the first.


def new_id() -> str:
    return uuid.uuid4().hex[:12]


class Identity(Struct, kw_only=True):
    """The contents of run.json. A folder is a run directory if it has this file."""

    format: int = FORMAT
    id: str
    launch: Launch
    changes: list[Change] = []
    origins: list[Origin] = []
    replay_deleted: bool = False  # by `hpcrl clean`
    check_is_due: bool = False  # the start-up check needs a GPU, so the job makes it
    defaults: int = 1  # the edition of hpcrl's defaults with which the run began

    @property
    def keeps_types(self) -> bool:
        """Returns False for a run of the first edition, which stored its tuples and arrays as lists."""
        return self.defaults > 1

    @property
    def lasting_origins(self) -> list[Origin]:
        """Returns the starts that have had a part in the run's weights."""
        first = max((index for index, origin in enumerate(self.origins) if origin.from_start), default=0)
        return self.origins[first:]

    @staticmethod
    def new(launch: Launch, run_id: str | None = None) -> "Identity":
        return Identity(id=run_id or new_id(), launch=launch, defaults=DEFAULTS)
