"""Holds a thin wrapper of the official Kubernetes client, with dicts for objects and readable errors."""

import contextlib
import json
import os
from collections.abc import Iterator
from typing import Any

from pydantic import ValidationError

from hpcrl.core.errors import InputError, RunError, require

Object = dict[str, Any]

_TIMEOUT = (5, 30)  # seconds to connect, and to read
_KINDS = {  # kind -> the client's class, and the kind's name in that class's methods
    "ConfigMap": ("CoreV1Api", "config_map"),
    "Event": ("CoreV1Api", "event"),
    "Job": ("BatchV1Api", "job"),
    "PersistentVolumeClaim": ("CoreV1Api", "persistent_volume_claim"),
    "Pod": ("CoreV1Api", "pod"),
    "Role": ("RbacAuthorizationV1Api", "role"),
    "RoleBinding": ("RbacAuthorizationV1Api", "role_binding"),
    "Secret": ("CoreV1Api", "secret"),
    "Service": ("CoreV1Api", "service"),
    "ServiceAccount": ("CoreV1Api", "service_account"),
}


class Refused(RunError):
    """The error for a call that the API server rejected or did not answer."""

    def __init__(self, status: int, message: str) -> None:
        """Takes the HTTP status, or 0 if the server cannot be reached."""
        super().__init__(message)
        self.status = status

    @property
    def is_transient(self) -> bool:
        """Says whether the error may be temporary, so that the call is worth repeating."""
        return self.status in (0, 409, 429) or self.status >= 500 or "exceeded quota" in str(self)


class Api:
    """A client for one namespace of one cluster."""

    def __init__(self, namespace: str | None, context: str | None = None) -> None:
        """Loads the kubeconfig or, in a pod that has none, uses the pod's service account."""
        self._library = library = require("kubernetes", "k8s", "Kubernetes")
        settings, self.context = library.client.Configuration(), None
        path = os.environ.get("KUBECONFIG", "~/.kube/config")
        try:
            if not any(os.path.exists(os.path.expanduser(one)) for one in path.split(os.pathsep)):  # noqa: PTH110, PTH111
                library.config.load_incluster_config(settings)
                usual = "default"
            else:
                contexts, current = library.config.list_kube_config_contexts(path)
                chosen = {one["name"]: one for one in contexts}.get(context) if context else current
                if chosen is None:
                    raise LookupError(f"it has no context {context!r}, in which the run was submitted")
                self.context, usual = chosen["name"], chosen["context"].get("namespace", "default")
                library.config.load_kube_config(path, self.context, settings)
        except Exception as error:  # the client lets through whatever reading a damaged file raises
            cause = (
                "There is no kubeconfig"
                if "host/port" in str(error)
                else f"The kubeconfig cannot be used ({error})"
            )
            raise InputError(f"{cause} at {path}. Set KUBECONFIG so that `kubectl get pods` works.") from None
        settings.retries = 1
        self._client, self._host = library.client.ApiClient(settings), settings.host
        self.namespace = namespace or usual

    def _call(self, verb: str, kind: str, suffix: str = "", **arguments: Any) -> bytes:
        group, name = _KINDS[kind]
        method = getattr(
            getattr(self._library.client, group)(self._client), f"{verb}_namespaced_{name}{suffix}"
        )
        with self._explaining():
            return method(
                namespace=self.namespace, _preload_content=False, _request_timeout=_TIMEOUT, **arguments
            ).data

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        """Turns the client's errors in the block into `Refused`."""
        import urllib3

        try:
            yield
        except self._library.client.ApiException as error:
            try:
                message = json.loads(error.body)["message"]
            except (ValueError, TypeError, KeyError):
                message = str(error.reason)
            raise Refused(error.status or 0, f"Kubernetes refused: {message}") from None
        except ValidationError as error:  # newer clients check a body before the server does
            first = error.errors()[0]
            fault = "unknown field" if first["type"] == "extra_forbidden" else first["msg"]
            raise Refused(
                422, f"Kubernetes refused {'.'.join(map(str, first['loc'][1:]))}: {fault}"
            ) from None
        except (urllib3.exceptions.HTTPError, OSError) as error:
            cause = str(getattr(error, "reason", error)).rpartition(": ")[2]
            raise Refused(0, f"Cannot reach Kubernetes at {self._host}: {cause}") from None

    def create(self, body: Object, *, dry_run: bool = False) -> Object:
        options = {"field_validation": "Strict", **({"dry_run": "All"} if dry_run else {})}
        return json.loads(self._call("create", body["kind"], body=body, **options))

    def get(self, kind: str, name: str) -> Object | None:
        with _unless_missing():
            return json.loads(self._call("read", kind, name=name))
        return None

    def list(self, kind: str, labels: str = "", fields: str = "") -> list[Object]:
        return json.loads(self._call("list", kind, label_selector=labels, field_selector=fields))["items"]

    def put_data(self, name: str, data: dict[str, str]) -> None:
        """Sets keys of a ConfigMap."""
        self._call("patch", "ConfigMap", name=name, body={"data": data})

    def delete(self, kind: str, name: str, grace_seconds: int | None = None) -> None:
        with _unless_missing():
            self._call(
                "delete", kind, name=name, propagation_policy="Background", grace_period_seconds=grace_seconds
            )

    def log(self, pod: str, lines: int | None = None) -> str:
        return self._call("read", "Pod", "_log", name=pod, tail_lines=lines).decode(errors="replace")


@contextlib.contextmanager
def _unless_missing() -> Iterator[None]:
    try:
        yield
    except Refused as error:
        if error.status != 404:
            raise
