"""Defines `Names`, from which the names and labels of a Job's objects and of its runs' workers follow."""

from typing import NamedTuple, Self

from hpcrl.store.identity import Identity

RUN_LABEL = "hpcrl/run"  # names the Job that trains the run
KIND_LABEL = "hpcrl/kind"
START_LABEL = "hpcrl/start"  # names one attempt of a unit
PACKING_LABEL = "hpcrl/packing"  # names the Jobs that the runs of a sweep or a search share
_MEMBER_LABEL = "hpcrl/member"  # tells apart the runs that take turns in one Job
_STEM_LENGTH = 14  # with a whole id, a name is then no longer than `object_name` makes one


class Names(NamedTuple):
    """The names for one Job and, in what concerns workers, for one of its runs."""

    job: str
    packing: str | None = None
    run_id: str = ""

    @classmethod
    def of(cls, identity: Identity) -> Self:
        place, packing = identity.launch.kubernetes, identity.launch.packing
        assert place
        return cls(place.name, packing.name if packing else None, identity.id)

    @property
    def common(self) -> str:
        """Returns the name of what all Jobs of one submission use, such as their account."""
        return self.packing or self.job

    @property
    def run(self) -> str:
        """Returns how the names of the run's workers begin."""
        return f"{self.packing[:_STEM_LENGTH].rstrip('-')}-{self.run_id}" if self.packing else self.job

    @property
    def status(self) -> str:
        """Returns the name of the ConfigMap that carries a run's status out and requests in."""
        return f"{self.job}-status"

    @property
    def spare(self) -> str:
        return f"{self.common}-spare"

    @property
    def labels(self) -> dict[str, str]:
        return {RUN_LABEL: self.job} | ({PACKING_LABEL: self.packing} if self.packing else {})

    @property
    def worker_labels(self) -> dict[str, str]:
        return self.labels | ({_MEMBER_LABEL: self.run_id} if self.packing else {})

    @property
    def workers(self) -> str:
        """Returns the selector of the run's workers."""
        labels = ",".join(f"{label}={value}" for label, value in self.worker_labels.items())
        return f"{labels},{KIND_LABEL},{KIND_LABEL}!=coordinator"

    @property
    def coordinators(self) -> str:
        """Returns the selector of the Job's own pods."""
        return f"{RUN_LABEL}={self.job},{KIND_LABEL}=coordinator"


def job_name(packing: str, number: int) -> str:
    return f"{packing}-{number}"
