"""Holds the code that submits packed runs and searches to Kubernetes, as Jobs of one pod each."""

import contextlib
from collections.abc import Sequence

import yaml
from msgspec.structs import replace

from hpcrl.core.errors import InputError, Superseded
from hpcrl.placement.kubernetes import transform_for_kubernetes
from hpcrl.platforms import packing
from hpcrl.platforms.packing import Division
from hpcrl.platforms.scheduler import Submission
from hpcrl.store.identity import KubernetesPlace, Launch
from k8s_adapter.api import Object, Refused
from k8s_adapter.manifests import Manifests
from k8s_adapter.submission import connected, explained, needs_one_node, require_settings, try_on_server


def _divided(requests: Sequence[Submission]) -> Division:
    division, first = packing.divide(requests), requests[0].config
    for request in requests:
        require_settings(request)
        packing.require_one_node(request.config, "On Kubernetes, trials and packed runs train in one pod")
        if (request.config.kubernetes, request.config.learner) != (first.kubernetes, first.learner):
            raise InputError(
                "Runs that share pods need the same kubernetes and learner sections. Submit them apart."
            )
        if division.packing.runs_at_once > 1:
            packing.require_free_ports(request.config)
    return division


def _objects(request: Submission, division: Division, namespace: str | None, one_node: bool) -> list[Object]:
    """Returns the Jobs, each after the Secret that it needs, if any."""
    config, (place, count) = request.config, division
    objects = []
    for index in range(count):
        name = f"{place.name}-{index}"
        manifests = Manifests(config, transform_for_kubernetes(config, name), name, namespace, one_node)
        objects += manifests.env_secrets()
        objects.append(manifests.shared_job(place.name, [request.run.path.parent, place.name, count, index]))
    return objects


def dry_run(requests: Sequence[Submission]) -> str:
    """Returns the Jobs as YAML. They cannot be applied, as no run directory has been written for them."""
    objects = _objects(requests[0], _divided(requests), requests[0].config.kubernetes.namespace, False)
    header = "# These Jobs need the runs' folders, which the command writes without --dry-run.\n"
    return header + yaml.safe_dump_all(objects, sort_keys=False, explicit_start=True)


def submit(requests: Sequence[Submission]) -> list[str]:
    """Creates the Jobs, and returns the name of each run's. All runs are checked before any is written."""
    division, api = _divided(requests), connected(requests[0])
    objects = _objects(requests[0], division, api.namespace, needs_one_node(api, requests[0]))
    jobs = [item for item in objects if item["kind"] == "Job"]
    names = [jobs[position % len(jobs)]["metadata"]["name"] for position in range(len(requests))]
    owners = []
    with contextlib.ExitStack() as stack:
        codes = [stack.enter_context(request.checked())[0] for request in requests]
        for position, (request, code, name) in enumerate(zip(requests, codes, names, strict=True)):
            request.run.require_data()
            launch = Launch(
                cwd=request.cwd,
                kubernetes=KubernetesPlace(name=name, namespace=api.namespace, context=api.context),
                packing=replace(division.packing, position=position),
            )
            owner = stack.enter_context(request.claimed(code, launch, "submitting"))
            owner.record.job_ids = [name]
            owner.save_record()
            owners.append(owner)
        try:
            try_on_server(api, jobs[:1])
            for item in objects:
                api.create(item)
        except (Refused, KeyboardInterrupt) as error:
            for item in reversed(objects):
                with contextlib.suppress(Refused):
                    api.delete(item["kind"], item["metadata"]["name"])
            raise (explained(error) if isinstance(error, Refused) else error) from None
    for owner in owners:
        with contextlib.suppress(Superseded):  # its pod has started already
            owner.set_state("pending", "starting, or waiting for its turn")
    return names
