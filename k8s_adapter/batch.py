"""Divides the runs of a submission among Jobs, and refuses what cannot share one."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from hpcrl.core.errors import InputError
from hpcrl.placement import hosts_wanted
from hpcrl.placement.kubernetes import object_name, transform_for_kubernetes
from hpcrl.platforms import packing
from hpcrl.platforms.job.queue import Assignment
from hpcrl.platforms.scheduler import Submission
from hpcrl.store.identity import KubernetesPlace, Launch, Packing, new_id
from k8s_adapter.api import Object
from k8s_adapter.manifests import Manifests
from k8s_adapter.names import Names, job_name

# What a search may not vary, as its Jobs and their Secret are made before its later trials are known.
_OF_THE_JOB = re.compile(r"kubernetes(?!\.(learner|collector|evaluator|inference)\.(?!env))")
_OF_A_SHARED_POD = re.compile(
    r"kubernetes|(learner|collector)\.nodes|learner\.(ranks_per_node|gpus_per_rank)"
)


@dataclass
class Batch:
    """The runs that have a set of Jobs in common: one run and its Job, or all that share a packing."""

    requests: Sequence[Submission]
    packing: Packing | None = None
    jobs: int = 1
    namespace: str | None = None
    context: str | None = None
    needs_one_node: bool = False
    run_ids: list[str] = field(init=False)

    def __post_init__(self) -> None:
        self.run_ids = [one.run.own_id() if one.run.exists() else new_id() for one in self.requests]
        self.namespace = self.requests[0].config.kubernetes.namespace

    def names(self, position: int) -> Names:
        run_id = self.run_ids[position]
        if self.packing:
            return Names(job_name(self.packing.name, position % self.jobs), self.packing.name, run_id)
        return Names(object_name(self.requests[position].config.name, run_id))

    def launch(self, position: int) -> Launch:
        place = KubernetesPlace(name=self.names(position).job, namespace=self.namespace, context=self.context)
        share = self.packing and replace(self.packing, position=position)
        return Launch(cwd=self.requests[position].cwd, kubernetes=place, packing=share)

    def manifests(self, position: int, names: Names | None = None) -> Manifests:
        config, names = self.requests[position].config, names or self.names(position)
        plan = transform_for_kubernetes(config, names.run)
        shares_pod = bool(self.packing and self.packing.runs_at_once > 1)
        return Manifests(config, plan, names, self.namespace, self.needs_one_node, shares_pod)

    def shared_objects(self, position: int = 0, jobs: int | None = None) -> list[Object]:
        """Returns the objects of a packing, as the run at this position would have them."""
        assert self.packing
        folder, name = self.requests[0].run.path.parent, self.packing.name
        return self.manifests(position, Names(name, name)).of_packing(
            Assignment(folder, name, jobs or self.jobs), is_search=self.packing.is_search
        )


def divide(requests: Sequence[Submission], *, is_sweep: bool) -> list[Batch]:
    for request in requests:
        _require_settings(request)
    limit = None if requests[0].starts_trials or not is_sweep else _parallel(requests)
    if not (packing.is_shared(requests, is_sweep=is_sweep) or (limit and limit < len(requests))):
        return [Batch([request]) for request in requests]
    share, jobs = packing.divide(requests, limit)
    batch = Batch(
        requests, replace(share, limit=limit), min(jobs, limit // share.runs_at_once) if limit else jobs
    )
    for request in requests:
        request.run.require_data()
        if share.runs_at_once > 1:
            _require_one_pod(request)
    _require_alike(batch, _OF_A_SHARED_POD if share.runs_at_once > 1 else _OF_THE_JOB)
    return [batch]


def _parallel(requests: Sequence[Submission]) -> int | None:
    """Returns how many runs of a sweep may train at once: as given, or as when it was last submitted."""
    launches = (one.run.identity().launch for one in requests if one.run.exists())
    earlier = (one.packing.limit for one in launches if one.kubernetes and one.packing)
    return requests[0].slurm.parallel or min(filter(None, earlier), default=None)


def _require_settings(request: Submission) -> None:
    settings = request.config.kubernetes
    kinds = {slot.kind for slot in transform_for_kubernetes(request.config, "run").roles}
    if not all(settings.pod(kind).image for kind in kinds):
        raise InputError("Kubernetes needs an image that has hpcrl and your env. Give --image.")
    if not settings.volume_claim:
        raise InputError(
            "Kubernetes needs a claim that all pods can write, for the run. Give --volume-claim."
        )


def _require_one_pod(request: Submission) -> None:
    if len(hosts_wanted(request.config)) > 1:
        raise InputError(
            "Kubernetes gives a GPU to only one pod, so runs that share one must each fit in that pod. "
            "Set learner.nodes=1 and collector.nodes=0, or give --runs-per-job 1."
        )
    packing.require_free_ports(request.config)


def _require_alike(batch: Batch, fixed_keys: re.Pattern[str]) -> None:
    """Raises InputError unless the same Jobs suit all runs, and all trials that are still to come."""
    first, objects = batch.requests[0], batch.shared_objects(0, jobs=1)
    space = first.config.tune.space if first.starts_trials and first.config.tune else {}
    if keys := list(filter(fixed_keys.match, space)):
        raise InputError(
            f"The Jobs of a search serve all its trials, so {keys[0]} cannot vary. Take it out of tune.space."
        )
    if any(batch.shared_objects(position, jobs=1) != objects for position in range(1, len(batch.requests))):
        raise InputError(
            "Runs that share Jobs need the same settings for those Jobs' pods, and the same kubernetes.env. "
            "Submit them apart, or without --parallel and --runs-per-job."
        )
