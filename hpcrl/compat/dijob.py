"""This module holds the reader of DIJobs, which are DI-engine's job manifests for Kubernetes.

The config is taken from the job's shell command, which is never run. The pods become the `kubernetes`
section.
"""

import re
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import yaml

from hpcrl.compat.keys import Finding
from hpcrl.config.fields import require_finite_tree
from hpcrl.core.errors import InputError

_HERE_DOCUMENT = re.compile(r"<<-?\s*['\"]?(\w+)['\"]?[^\n]*\n(.*?)\n\s*\1\s*$", re.DOTALL | re.MULTILINE)
_CLEANUP = {"Running": "workers", "All": "all", "None": "none"}
_ROLES = ("coordinator", "learner", "collector", "evaluator")
_IGNORED = {
    "command": "hpcrl starts its own roles",
    "args": "only the config in it is read",
    "ports": "hpcrl has the same by default",
    "name": "hpcrl names its own",
    "imagePullPolicy": "Kubernetes' default holds",
    "group": "there is no operator",
}
_FROM_CONTAINER = ("image", "resources", "env", "volumeMounts")
_FROM_POD = {
    "nodeSelector": "node_selector",
    "tolerations": "tolerations",
    "priorityClassName": "priority_class",
}


class DIJob(NamedTuple):
    """This tuple holds what was read from a DIJob manifest."""

    source: bytes  # the Python source of the config
    sections: dict[str, Any]  # parts of the native config
    replicas: dict[str, int]  # by role, for the tasks that give a number
    findings: list[Finding]


class _Object(dict[str, Any]):
    """A part of the manifest, whose `KeyError` has the key's whole path."""

    def __init__(self, values: dict[str, Any], prefix: str) -> None:
        super().__init__(values)
        self._prefix = prefix

    def __missing__(self, key: str) -> NoReturn:
        raise KeyError(self._prefix + key)


def read_dijob(text: bytes, path: Path, *, with_images: bool) -> DIJob:
    """Parses a YAML file with one DIJob in it. The job's images are dropped unless `with_images` is set."""
    try:
        jobs = [
            one for one in yaml.safe_load_all(text) if isinstance(one, dict) and one.get("kind") == "DIJob"
        ]
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if len(jobs) != 1:
        raise InputError(f"{path} must hold one object of kind DIJob, but has {len(jobs)}.")
    require_finite_tree(jobs[0])
    try:
        return _read(_without_nulls(jobs[0]), path, with_images)
    except KeyError as error:
        raise InputError(f"The DIJob in {path} lacks the key {error.args[0]}. Add it.") from None
    except (IndexError, TypeError, AttributeError, ValueError) as error:
        raise InputError(
            f"{path} is not laid out as a DIJob is ({error!r}). Check its spec and templates."
        ) from None


def _without_nulls(value: Any, where: str = "") -> Any:
    """Returns a copy without the keys that have no value, which Kubernetes also takes for missing."""
    if isinstance(value, list):
        return [_without_nulls(one, f"{where}[{i}]") for i, one in enumerate(value) if one is not None]
    if not isinstance(value, dict):
        return value
    prefix = f"{where}." if where else ""
    kept = {key: _without_nulls(one, f"{prefix}{key}") for key, one in value.items() if one not in (None, [])}
    return _Object(kept, prefix)


def _read(job: dict[str, Any], path: Path, with_images: bool) -> DIJob:
    spec = job["spec"]
    findings: list[Finding] = []
    tasks = {role: spec[role] for role in _ROLES if role in spec} | {
        one["type"]: one for one in spec.get("tasks", ())
    }
    containers = {role: task["template"]["spec"]["containers"][0] for role, task in tasks.items()}
    shell = "\n".join(
        str(word) for one in containers.values() for word in (*one.get("command", ()), *one.get("args", ()))
    )
    sources = [body for _, body in _HERE_DOCUMENT.findall(shell) if "main_config" in body]
    if not sources:
        raise InputError(
            f"{path} has no config in a `cat <<EOF` of its commands. Submit the config file that it uses."
        )
    pods = {role: _pod(role, tasks[role], spec, findings) for role in tasks if role in _ROLES}
    for pod in () if with_images else pods.values():
        pod.pop("image", None)
    kubernetes: dict[str, Any] = _common(pods) | {role: pod for role, pod in pods.items() if pod}
    volumes: list[dict[str, Any]] = kubernetes["volumes"]
    claims = [
        one["persistentVolumeClaim"]["claimName"]
        for one in volumes
        if "persistentVolumeClaim" in one and not one.get("readOnly")
    ]
    if (policy := spec.get("cleanPodPolicy", "Running")) not in _CLEANUP:
        raise InputError(f"In {path}, spec.cleanPodPolicy must be one of {', '.join(_CLEANUP)}.")
    kubernetes |= {
        "cleanup": _CLEANUP[policy],
        "priority_class": spec.get("priorityClassName") or kubernetes.get("priority_class"),
        "namespace": job["metadata"].get("namespace"),
        "volume_claim": claims[0] if claims else None,
    }
    known = (*_ROLES, "tasks", "volumes", "cleanPodPolicy", "priorityClassName")
    findings += [_finding("spec", key, known) for key in spec if key not in _ROLES]
    sections: dict[str, Any] = {"name": job["metadata"]["name"], "kubernetes": kubernetes}
    if seed := re.search(r"\s(?:-s|--seed)[ =](\d+)", _HERE_DOCUMENT.sub("", shell)):
        sections["seed"] = int(seed[1])
    replicas = {role: int(task["replicas"]) for role, task in tasks.items() if "replicas" in task}
    return DIJob(sources[0].encode(), sections, replicas, findings)


def _finding(where: str, key: str, used: Any) -> Finding:
    if key in used:
        return Finding(f"{where}.{key}", "used", "it must have hpcrl" if key == "image" else "")
    return (
        Finding(f"{where}.{key}", "no effect", _IGNORED[key])
        if key in _IGNORED
        else Finding(f"{where}.{key}", "unsupported", "hpcrl has nothing like it")
    )


def _pod(role: str, task: dict[str, Any], spec: dict[str, Any], findings: list[Finding]) -> dict[str, Any]:
    """Returns a role's pod template as hpcrl's settings, and adds a finding for each key to `findings`."""
    pod = task["template"]["spec"]
    container = pod["containers"][0]
    findings += [
        _finding(f"spec.{role}", key, (*_FROM_POD, "volumes", "imagePullSecrets"))
        for key in pod
        if key != "containers"
    ]
    findings += [_finding(f"spec.{role}", key, _FROM_CONTAINER) for key in container]
    resources = container.get("resources", {}).get("limits", {}) | container.get("resources", {}).get(
        "requests", {}
    )
    gpu = next((name for name in resources if name.endswith("/gpu") and name != "nvidia.com/gpu"), None)
    named = {one["name"]: one for one in (*spec.get("volumes", ()), *pod.get("volumes", ()))}
    volumes = _Object(named, "spec.volumes, with a volume named ")
    findings += [
        Finding(f"spec.{role}.env.{one['name']}", "unsupported", "valueFrom is not read")
        for one in container.get("env", ())
        if "value" not in one
    ]
    settings = {
        "image": container.get("image"),
        "pull_secret": next((one["name"] for one in pod.get("imagePullSecrets", ())), None),
        "cpu": resources.get("cpu"),
        "memory": container.get("resources", {}).get("limits", {}).get("memory", resources.get("memory")),
        "gpus": int(resources.get(gpu or "nvidia.com/gpu", 0)),
        "gpu_resource": gpu,
        "env": {one["name"]: one["value"] for one in container.get("env", ()) if "value" in one},
        "volumes": [volumes[mount["name"]] | mount for mount in container.get("volumeMounts", ())],
        **{ours: pod.get(theirs) for theirs, ours in _FROM_POD.items()},
    }
    return {key: value for key, value in settings.items() if value}


def _common(pods: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """Removes the settings that all pods share and returns them, so that one flag can override each.

    The first pod's image always counts as shared, as the evaluator needs an image even if it has no pod here.
    """
    first, *others = [*pods.values()] or [{}]
    common = {
        key: value
        for key, value in first.items()
        if key == "image" or all(pod.get(key) == value for pod in others)
    }
    common["volumes"] = [
        one for one in first.get("volumes", ()) if all(one in pod.get("volumes", ()) for pod in others)
    ]
    for pod in pods.values():
        pod["volumes"] = [one for one in pod.get("volumes", ()) if one not in common["volumes"]]
        for key in [key for key, value in pod.items() if not value or common.get(key) == value]:
            del pod[key]
    return common
