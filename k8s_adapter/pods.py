"""Holds functions that read the status of a pod or its Job, and describe it for the user."""

from datetime import UTC, datetime, timedelta

from k8s_adapter.api import Object

_OVERDUE = timedelta(seconds=20)
_USUAL_WAITS = ("ContainerCreating", "PodInitializing")
_PULL_FAULTS = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull")


def name(pod: Object) -> str:
    return pod["metadata"]["name"]


def has_ended(pod: Object) -> bool:
    """Says whether the pod has ended, or is overdue to. One on a lost node stays Terminating for ever."""
    deadline = pod["metadata"].get("deletionTimestamp")
    is_overdue = bool(deadline) and datetime.now(UTC) > datetime.fromisoformat(deadline) + _OVERDUE
    return is_overdue or pod["status"].get("phase") in ("Succeeded", "Failed")


def is_leaving(pod: Object) -> bool:
    """Says whether the pod is being deleted, and may still be saving."""
    is_deleted = "deletionTimestamp" in pod["metadata"]
    return is_deleted and pod["status"].get("phase") == "Running" and not has_ended(pod)


def job_has_ended(job: Object) -> bool:
    conditions = job["status"].get("conditions", ())
    return any(one["type"] in ("Failed", "Complete") and one["status"] == "True" for one in conditions)


def _container(pod: Object) -> Object:
    return (pod["status"].get("containerStatuses") or [{}])[0].get("state", {})


def ending(pod: Object) -> str:
    """Returns how the pod ended, as in "exited with status 1"."""
    status, end = pod["status"], _container(pod).get("terminated")
    if status.get("reason") or not end:
        return f"ended as {status.get('reason', status['phase'])}: {status.get('message', '')}".rstrip(": ")
    if end.get("reason") == "OOMKilled":
        return "ran out of memory (kubernetes.memory)"
    words = end.get("message", "").strip()
    return f"exited with status {end['exitCode']}" + (f":\n{words}" if words else "")


def pending_reason(pod: Object) -> str | None:
    """Returns why the pod has not started, or None if it has."""
    if pod["status"].get("phase") != "Pending":
        return None
    for condition in pod["status"].get("conditions", ()):
        if condition["type"] == "PodScheduled" and condition["status"] == "False":
            return f"pod {name(pod)} cannot be scheduled: {condition.get('message', '').partition('. ')[0]}"
    waiting = _container(pod).get("waiting", {})
    if waiting.get("reason") in _PULL_FAULTS:
        image = pod["spec"]["containers"][0]["image"]
        return (
            f"the image {image} cannot be pulled; check kubernetes.image and kubernetes.pull_secret "
            f"({waiting.get('message', waiting['reason'])})"
        )
    if waiting and waiting.get("reason") not in _USUAL_WAITS:
        return f"pod {name(pod)} cannot start: {waiting.get('message') or waiting.get('reason')}"
    return f"pod {name(pod)} is starting"
