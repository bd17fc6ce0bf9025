"""Holds the code that submits runs to Kubernetes."""

import contextlib
import logging
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import yaml

from hpcrl.core.errors import InputError, Superseded
from hpcrl.core.retry import Retry
from hpcrl.placement.kubernetes import object_name, transform_for_kubernetes
from hpcrl.platforms.scheduler import Submission
from hpcrl.store.identity import KubernetesPlace, Launch, new_id
from hpcrl.store.rundir import Owner, RunDir
from k8s_adapter import bundle, pods
from k8s_adapter.api import Api, Object, Refused
from k8s_adapter.manifests import CLAIM, RUN_LABEL, Manifests

log = logging.getLogger("hpcrl.kubernetes")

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
        apis = [connected(request) for request in requests]
        modes = [needs_one_node(api, request) for api, request in zip(apis, requests, strict=True)]
        codes = [stack.enter_context(request.checked())[0] for request in requests]
        claims = [
            stack.enter_context(_claimed(request, code, api.namespace, api.context))
            for request, code, api in zip(requests, codes, apis, strict=True)
        ]
        objects = [
            _objects(replace(manifests, needs_one_node=mode), owner.run, owner.run)
            for (owner, manifests), mode in zip(claims, modes, strict=True)
        ]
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
            raise (explained(error) if isinstance(error, Refused) else error) from None
    return [manifests.name for _, manifests in claims]


def explained(error: Refused) -> InputError:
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


def require_settings(request: Submission) -> None:
    settings = request.config.kubernetes
    kinds = {slot.kind for slot in transform_for_kubernetes(request.config, "run").roles}
    if not all(settings.pod(kind).image for kind in kinds):
        raise InputError("Kubernetes needs an image that has hpcrl and your env. Give --image.")
    if not settings.volume_claim:
        raise InputError(
            "Kubernetes needs a claim that all pods can write, for the run. Give --volume-claim."
        )


def connected(request: Submission) -> Api:
    """Returns a client for the run's cluster."""
    require_settings(request)
    namespace = request.config.kubernetes.namespace
    earlier = request.run.identity().launch.kubernetes if request.run.exists() else None
    return Api(namespace or earlier.namespace, earlier.context) if earlier else Api(namespace)


def needs_one_node(api: Api, request: Submission) -> bool:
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
        raise explained(error) from None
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


@contextlib.contextmanager
def _claimed(
    request: Submission, code: Path, namespace: str | None, context: str | None
) -> Iterator[tuple[Owner, Manifests]]:
    require_settings(request)
    config, run_id = request.config, request.run.own_id() if request.run.exists() else new_id()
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
    try_on_server(api, [*objects, *(one for unit in units for one in manifests.of_unit(unit, CLAIM, 0, 0))])


def try_on_server(api: Api, objects: list[Object]) -> None:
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
