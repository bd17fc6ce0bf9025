"""Holds the code that submits runs to Kubernetes."""

import contextlib
import logging
import tempfile
from collections.abc import Sequence
from pathlib import Path

import yaml

from hpcrl.core.errors import InputError, Superseded
from hpcrl.core.retry import Retry
from hpcrl.platforms.scheduler import Submission
from hpcrl.store.rundir import Owner, RunDir
from k8s_adapter import bundle, pods
from k8s_adapter.api import Api, Object, Refused
from k8s_adapter.batch import Batch, divide
from k8s_adapter.manifests import CLAIM
from k8s_adapter.names import RUN_LABEL

log = logging.getLogger("hpcrl.kubernetes")

_LEAVING_SECONDS = 60.0


def dry_run(requests: Sequence[Submission], *, is_sweep: bool) -> str:
    """Returns the runs' objects as YAML. It needs no cluster, and leaves the run directories unchanged."""
    return "".join(map(_described, divide(requests, is_sweep=is_sweep)))


def _described(batch: Batch) -> str:
    if batch.packing:
        header = "# These Jobs need the runs' folders, which the command writes without --dry-run.\n"
        objects = batch.shared_objects()
    else:
        request, name = batch.requests[0], batch.names(0).job
        header = f"# Unless the claim holds the run already, it will be in hpcrl/{name} there.\n"
        with tempfile.TemporaryDirectory() as folder, request.checked() as (code, _):
            copy = request.copied_to(Path(folder))
            with copy.claimed(code, batch.launch(0), "submitting", batch.run_ids[0]):
                objects = _objects(batch, copy.run)
    return header + yaml.safe_dump_all(objects, sort_keys=False, explicit_start=True)


def submit(requests: Sequence[Submission], *, is_sweep: bool) -> list[str]:
    """Creates the runs' objects and returns each run's Job. All are checked before any is created."""
    batches = divide(requests, is_sweep=is_sweep)
    apis = list(map(_connect, batches))
    with contextlib.ExitStack() as stack:
        codes = [[stack.enter_context(one.checked())[0] for one in batch.requests] for batch in batches]
        owners = [owner for each in zip(batches, codes, strict=True) for owner in _claim(*each, stack)]
        names = [owner.record.job_ids[0] for owner in owners]
        _create(apis, batches)
    for owner in owners:
        with contextlib.suppress(Superseded):  # its pod has started already
            owner.set_state(
                "pending", "starting, or waiting for its turn" if batches[0].packing else "queued"
            )
    return names


def _connect(batch: Batch) -> Api:
    """Returns a client for the batch's cluster, and tells the batch what it must know of that."""
    first, namespace = batch.requests[0], batch.namespace
    earlier = first.run.identity().launch.kubernetes if first.run.exists() else None
    api = Api(namespace or earlier.namespace, earlier.context) if earlier else Api(namespace)
    batch.namespace, batch.context = api.namespace, api.context
    batch.needs_one_node = _needs_one_node(api, first)
    return api


def _claim(batch: Batch, codes: Sequence[Path], stack: contextlib.ExitStack) -> list[Owner]:
    owners = []
    for position, (request, code) in enumerate(zip(batch.requests, codes, strict=True)):
        launch, run_id = batch.launch(position), batch.run_ids[position]
        owners.append(owner := stack.enter_context(request.claimed(code, launch, "submitting", run_id)))
        owner.record.job_ids = [batch.names(position).job]
        owner.save_record()
    return owners


def _objects(batch: Batch, ready: RunDir) -> list[Object]:
    """Returns what is created for a batch. `ready` is its first run, or that run's copy in a dry run."""
    if batch.packing:
        return batch.shared_objects()
    return batch.manifests(0).of_run(bundle.pack(ready, batch.requests[0].run), ready.secret())


def _create(apis: Sequence[Api], batches: Sequence[Batch]) -> None:
    """Creates the objects of all batches, or none."""
    objects = [_objects(batch, batch.requests[0].run) for batch in batches]
    created: list[tuple[Api, Object]] = []
    try:
        for api, batch, each in zip(apis, batches, objects, strict=True):
            _try_on_server(api, [*each, *_sample_workers(batch)])
        for api, batch, each in zip(apis, batches, objects, strict=True):
            if not batch.packing:  # a packing has a new name each time
                _clear(api, batch.names(0).job, each)
            for one in each:
                api.create(one)
                created.append((api, one))
    except (Refused, KeyboardInterrupt) as error:
        for api, one in reversed(created):
            with contextlib.suppress(Refused):
                api.delete(one["kind"], one["metadata"]["name"])
        raise (_explained(error) if isinstance(error, Refused) else error) from None


def _explained(error: Refused) -> InputError:
    if error.needs_login:
        fix = "Log in to the cluster again, so that `kubectl get pods` works."
    elif error.status == 0:
        fix = "Check the kubeconfig, and that the cluster is up."
    elif error.is_transient:
        fix = "The cluster is busy, or the namespace's quota is used up. Try again later."
    elif error.status == 403:
        fix = "Ask the namespace's administrator for that right, or choose another --namespace."
    else:
        fix = "Correct that in the kubernetes section of the config."
    return InputError(f"{error}\n{fix}")


def _needs_one_node(api: Api, request: Submission) -> bool:
    """Returns whether only one node can mount the run's claim. Raises InputError if pods cannot share it."""
    name = str(request.config.kubernetes.volume_claim)
    try:
        if not (claim := api.get("PersistentVolumeClaim", name)):
            others = ", ".join(one["metadata"]["name"] for one in api.list("PersistentVolumeClaim")) or "none"
            raise InputError(
                f"There is no claim {name} in namespace {api.namespace}, which has: "
                f"{others}. Correct --volume-claim or --namespace."
            )
    except Refused as error:
        raise _explained(error) from None
    modes = (
        claim["status"].get("accessModes") or claim["spec"]["accessModes"]
    )  # the volume's, once it is bound
    if "ReadWriteMany" in modes:
        return False
    if "ReadWriteOnce" not in modes:
        raise InputError(
            f"The claim {name} is {' and '.join(modes)}, but all pods of a run must write to it. "
            "Give a --volume-claim that is ReadWriteMany or ReadWriteOnce."
        )
    log.warning("The claim %s is ReadWriteOnce, so all pods of the run will share one node.", name)
    return True


def _sample_workers(batch: Batch) -> list[Object]:
    """Returns one of each kind of worker that the coordinators will create."""
    samples = {}
    for manifests in map(batch.manifests, range(len(batch.requests))):
        for unit in () if manifests.shares_pod else manifests.plan.units():
            if (
                key := (unit.kind, manifests.config.kubernetes.pod(unit.kind).model_dump_json())
            ) not in samples:
                samples[key] = manifests.of_unit(unit, CLAIM, 0, 0)
    return [one for objects in samples.values() for one in objects]


def _try_on_server(api: Api, objects: list[Object]) -> None:
    """Has the API server validate the objects, and the pods of those that are Jobs."""
    for one in objects:
        trials = [one]
        if one["kind"] == "Job":  # a Job is admitted even if none of its pods would be
            spec = {
                key: value
                for key, value in one["spec"]["template"]["spec"].items()
                if key != "serviceAccountName"
            }
            trials.append({"apiVersion": "v1", "kind": "Pod", "metadata": one["metadata"], "spec": spec})
        for trial in [] if one["kind"] == "RoleBinding" else trials:  # a RoleBinding needs its Role
            try:
                api.create(trial, dry_run=True)
            except Refused as error:
                if error.status == 0 or not (error.is_transient or error.reason == "AlreadyExists"):
                    raise


def _clear(api: Api, name: str, objects: list[Object]) -> None:
    """Deletes the objects of the run's last submission, and waits a limited time for its pods to end."""
    for one in reversed(objects):
        api.delete(one["kind"], one["metadata"]["name"])
    for _ in Retry(0.3).attempts(_LEAVING_SECONDS):
        if all(map(pods.has_ended, api.list("Pod", f"{RUN_LABEL}={name}"))):
            return
