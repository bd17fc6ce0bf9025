"""Holds the launcher that runs in the coordinator's pod."""

import logging
import signal
import threading
import time

from hpcrl.config import Config
from hpcrl.placement import Plan, Unit
from hpcrl.placement.kubernetes import transform_for_kubernetes
from hpcrl.runtime.coordinator.launcher import Handle, Launcher
from hpcrl.store.record import Record, State
from hpcrl.store.rundir import RunDir
from k8s_adapter import pods
from k8s_adapter.api import Api, Object, Refused
from k8s_adapter.manifests import KIND_LABEL, RUN_LABEL, START_LABEL, Manifests

log = logging.getLogger("hpcrl.kubernetes")

_QUERY_SECONDS = 1.0
_CLOSING_SECONDS = 20.0
_JOB_SECONDS = 20.0  # within which a Job usually has its pods


class Attempt(Handle):
    """The handle of one attempt of a unit, which runs as a pod or as a Job of pods."""

    def __init__(self, to_create: list[Object], size: int, changed: threading.Event) -> None:
        """Takes the objects to create, and in `size` the number of pods that they will have."""
        super().__init__()
        self.to_create, self.size, self.changed = to_create, size, changed
        self.pending_reason, self.killed, self.began = "its pod is being created", False, time.monotonic()
        self.seen: set[str] = set()

    def kill(self) -> None:
        self.killed = True
        self.changed.set()

    def observe(self, found: list[Object]) -> None:
        """Updates `ending` and `pending_reason` from the attempt's current pods."""
        names = set(map(pods.name, found))
        if ended := [pod for pod in found if pods.has_ended(pod)]:
            self.ending = self.ending or pods.ending(ended[0])
        elif self.seen - names or (self.killed and not found):
            self.ending = self.ending or "was deleted"
        self.seen |= names
        if self.to_create:
            return
        self.pending_reason = next(filter(None, map(pods.pending_reason, found)), None)
        if len(found) < self.size:
            is_late = time.monotonic() - self.began > _JOB_SECONDS
            self.pending_reason = (
                "its Job lacks pods; see `kubectl describe job`" if is_late else "its pods are being created"
            )


def remove_workers(api: Api, name: str, *, spared: set[str], keep_ended: bool) -> list[Object]:
    """Deletes the objects of all attempts not in `spared`, and returns the worker pods as they were before.

    With `keep_ended`, an attempt whose pods have all ended keeps its pods and its Job.
    """
    workers = f"{RUN_LABEL}={name},{KIND_LABEL},{KIND_LABEL}!=coordinator"
    found = api.list("Pod", workers)
    busy = {pod["metadata"]["labels"][START_LABEL] for pod in found if not pods.has_ended(pod)}
    ended = {pod["metadata"]["labels"][START_LABEL] for pod in found} - busy
    for kind in "Job", "Service", "Pod":
        for one in found if kind == "Pod" else api.list(kind, workers):
            metadata = one["metadata"]
            start = metadata["labels"][START_LABEL]
            is_going = metadata.get("deletionGracePeriodSeconds", 2) <= 1
            if (
                start not in spared
                and not is_going
                and not (keep_ended and start in ended and kind != "Service")
            ):
                api.delete(kind, metadata["name"], 1 if kind == "Pod" else None)
    return found


class KubernetesLauncher(Launcher):
    """Implements `Launcher` for Kubernetes. A thread creates and deletes objects to match the attempts."""

    def __init__(self, run: RunDir, api: Api, name: str, job_uid: str) -> None:
        self._run, self._api, self._name = run, api, name
        # Whoever deletes the coordinator's Job deletes the workers too.
        self._owner = {"apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": job_uid}
        self._generation = run.latest_generation()
        self._attempts: dict[str, Attempt] = {}
        self._keep_ended = run.config().kubernetes.cleanup == "none"
        self._changed, self._tidy, self._closing = threading.Event(), False, False
        self._thread = threading.Thread(target=self._reconcile_loop, name="kubernetes", daemon=True)

    def plan(self, config: Config) -> Plan:
        plan = transform_for_kubernetes(config, self._name)
        self._manifests = Manifests(config, plan, self._name, self._api.namespace)
        return plan

    def clear(self, earlier: Record) -> None:
        self._thread.start()  # the thread deletes every worker that this launcher did not start

    def start(self, unit: Unit, generation: int, attempt: int) -> Handle:
        objects = self._manifests.of_unit(unit, str(self._run.path), generation, attempt)
        for one in objects:
            one["metadata"]["ownerReferences"] = [self._owner]
        handle = Attempt(objects, len(unit.hosts), self._changed)
        self._attempts[self._manifests.start_name(unit, generation, attempt)] = handle
        self._changed.set()
        return handle

    def _reconcile_loop(self) -> None:
        # Stop if another coordinator takes the run over, as the pods then belong to it.
        while not self._tidy and self._run.latest_generation() == self._generation:
            self._changed.wait(0.2 if self._closing else _QUERY_SECONDS)
            self._changed.clear()
            try:
                self._reconcile()
            except Refused as error:
                log.warning("The pods cannot be checked now. %s", error)

    def _reconcile(self) -> None:
        closing, attempts = self._closing, dict(self._attempts)
        for attempt in attempts.values():
            self._create(attempt)
        live = (
            set() if closing else {name for name, one in attempts.items() if not (one.killed or one.ending)}
        )
        found = remove_workers(self._api, self._name, spared=live, keep_ended=self._keep_ended)
        by_start: dict[str, list[Object]] = {}
        for pod in found:
            by_start.setdefault(pod["metadata"]["labels"][START_LABEL], []).append(pod)
        for name, attempt in attempts.items():
            attempt.observe(by_start.get(name, []))
            if attempt.ending:
                del self._attempts[name]
        self._tidy = closing and all(map(pods.has_ended, found))

    def _create(self, attempt: Attempt) -> None:
        while attempt.to_create and not (attempt.killed or self._closing):
            try:
                self._api.create(attempt.to_create[0])
            except Refused as error:
                if error.status != 409:  # 409: an earlier try succeeded, but its answer was lost
                    attempt.pending_reason = str(error)
                    attempt.ending = None if error.is_transient else f"could not be created. {error}"
                    return
            attempt.to_create.pop(0)

    def job_ids(self) -> list[str]:
        return [self._name]

    def interruption(self, cause: signal.Signals | None) -> tuple[State, str]:
        return "pending", "the coordinator's pod was evicted or deleted, and its Job starts another"

    def close(self, *, run_goes_on: bool) -> None:
        self._closing = True
        self._changed.set()
        if self._thread.ident:
            self._thread.join(_CLOSING_SECONDS)
