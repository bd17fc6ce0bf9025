"""Holds the code that submits runs to Kubernetes."""

import contextlib
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import yaml

from hpcrl.core.errors import InputError
from hpcrl.core.retry import Retry
from hpcrl.placement.kubernetes import object_name, transform_for_kubernetes
from hpcrl.platforms.scheduler import Submission
from hpcrl.store.files import Superseded
from hpcrl.store.identity import KubernetesPlace, Launch, new_id
from hpcrl.store.rundir import Owner, RunDir
from k8s_adapter import bundle, pods
from k8s_adapter.api import Api, Object, Refused
from k8s_adapter.manifests import CLAIM, RUN_LABEL, Manifests

_LEAVING_SECONDS = 60.0


def dry_run(requests: Sequence[Submission]) -> str:
    """Returns the runs' objects as YAML. It needs no cluster, and leaves the run directories unchanged."""
    texts = []
    for request in requests:
        with tempfile.TemporaryDirectory() as folder, request.checked() as (code, _):
            copy = request.copied_to(Path(folder))
            with _claimed(copy, code, request.config.kubernetes.namespace, None) as (_, manifests):
                objects = _objects(manifests, copy.run, request.run)
        header = f"# Unless the claim holds the run already, it will be in hpcrl/{manifests.name} there.\n"
        texts.append(header + yaml.safe_dump_all(objects, sort_keys=False, explicit_start=True))
    return "".join(texts)


def submit(requests: Sequence[Submission]) -> list[str]:
    """Creates the runs' objects and returns their Jobs' names. All are checked before any is created."""
    with contextlib.ExitStack() as stack:
        apis = [_connected(request) for request in requests]
        codes = [stack.enter_context(request.checked())[0] for request in requests]
        claims = [
            stack.enter_context(_claimed(request, code, api.namespace, api.context))
            for request, code, api in zip(requests, codes, apis, strict=True)
        ]
        objects = [_objects(manifests, owner.run, owner.run) for owner, manifests in claims]
        created: list[tuple[Api, Object]] = []
        try:
            for api, (_, manifests), each in zip(apis, claims, objects, strict=True):
                _server_dry_run(api, manifests, each)
            for api, (owner, manifests), each in zip(apis, claims, objects, strict=True):
                _clear(api, manifests.name, each)
                for one in each:
                    api.create(one)
                    created.append((api, one))
                owner.record.job_ids = [manifests.name]
                with contextlib.suppress(Superseded):  # the pod has started already
                    owner.set_state("pending", "queued")
        except (Refused, KeyboardInterrupt) as error:
            for api, one in reversed(created):
                with contextlib.suppress(Refused):
                    api.delete(one["kind"], one["metadata"]["name"])
            raise (_explained(error) if isinstance(error, Refused) else error) from None
    return [manifests.name for _, manifests in claims]


def _explained(error: Refused) -> InputError:
    fixes = {
        0: "Check the kubeconfig, and that the cluster is up.",
        401: "Log in to the cluster again.",
        403: "Ask the namespace's administrator for that right, or choose another --namespace.",
    }
    return InputError(
        f"{error}\n{fixes.get(error.status, 'Correct that in the kubernetes section of the config.')}"
    )


def _require_settings(request: Submission) -> None:
    settings = request.config.kubernetes
    kinds = {slot.kind for slot in transform_for_kubernetes(request.config, "run").roles}
    if not all(settings.pod(kind).image for kind in kinds):
        raise InputError("Kubernetes needs an image that has hpcrl and your env. Give --image.")
    if not settings.volume_claim:
        raise InputError(
            "Kubernetes needs a claim that all pods can write, for the run. Give --volume-claim."
        )


def _connected(request: Submission) -> Api:
    """Returns a client for the run's cluster, after checking that the volume claim exists there."""
    _require_settings(request)
    settings = request.config.kubernetes
    earlier = request.run.identity().launch.kubernetes if request.run.exists() else None
    api = (
        Api(settings.namespace or earlier.namespace, earlier.context) if earlier else Api(settings.namespace)
    )
    try:
        if not api.get("PersistentVolumeClaim", str(settings.volume_claim)):
            others = ", ".join(one["metadata"]["name"] for one in api.list("PersistentVolumeClaim")) or "none"
            raise InputError(
                f"There is no claim {settings.volume_claim} in namespace {api.namespace}, which has: "
                f"{others}. Correct --volume-claim or --namespace."
            )
    except Refused as error:
        raise _explained(error) from None
    return api


@contextlib.contextmanager
def _claimed(
    request: Submission, code: Path, namespace: str | None, context: str | None
) -> Iterator[tuple[Owner, Manifests]]:
    _require_settings(request)
    config, run_id = request.config, request.run.identity().id if request.run.exists() else new_id()
    name = object_name(config.name, run_id)
    launch = Launch(
        cwd=request.cwd, kubernetes=KubernetesPlace(name=name, namespace=namespace, context=context)
    )
    with request.claimed(code, launch, "submitting", run_id) as owner:
        yield owner, Manifests(config, transform_for_kubernetes(config, name), name, namespace)


def _objects(manifests: Manifests, ready: RunDir, run: RunDir) -> list[Object]:
    return manifests.of_run(bundle.pack(ready, run), ready.secret())


def _server_dry_run(api: Api, manifests: Manifests, objects: list[Object]) -> None:
    """Has the API server validate the run's objects, those the coordinator will create, and their pods."""
    units = {unit.kind: unit for unit in manifests.plan.units()}.values()
    for one in [*objects, *(one for unit in units for one in manifests.of_unit(unit, CLAIM, 0, 0))]:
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
                if error.status == 0 or not error.is_transient:
                    raise


def _clear(api: Api, name: str, objects: list[Object]) -> None:
    """Deletes the objects of the run's last submission, and waits a limited time for its pods to end."""
    for one in reversed(objects):
        api.delete(one["kind"], one["metadata"]["name"])
    for _ in Retry(0.3).attempts(_LEAVING_SECONDS):
        if all(map(pods.has_ended, api.list("Pod", f"{RUN_LABEL}={name}"))):
            return
