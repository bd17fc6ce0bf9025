"""Holds the launcher that runs in the coordinator's pod."""

import contextlib
import signal
import threading
import time
from collections import deque
from dataclasses import replace

from hpcrl.config import Config
from hpcrl.core.retry import Retry
from hpcrl.placement import Plan, Unit
from hpcrl.placement.kubernetes import transform_for_kubernetes
from hpcrl.platforms.job.queue import Assignment
from hpcrl.runtime.coordinator.launcher import Handle, Launcher
from hpcrl.store.record import Record, State
from hpcrl.store.rundir import RunDir
from k8s_adapter import pods
from k8s_adapter.api import Api, Object, Refused
from k8s_adapter.manifests import Manifests
from k8s_adapter.names import START_LABEL, Names
from k8s_adapter.pod_watch import PodWatch

INTERRUPTED = "the coordinator's pod was evicted or deleted, and its Job starts another"

_PAUSE_SECONDS = 0.1  # between two passes, so that one pass handles many changes
_SWEEP_SECONDS = 60.0  # between searches for objects that no attempt has
_CLOSING_SECONDS = 20.0
_JOB_SECONDS = 5.0  # within which a Job usually has its pods


class Attempt(Handle):
    """The handle of one attempt of a unit, which runs as a Job."""

    def __init__(self, objects: list[Object], size: int, changed: threading.Event) -> None:
        """Takes the objects to create, and in `size` the number of pods that they will have."""
        super().__init__()
        self.kinds, self.to_create = [one["kind"] for one in objects], objects
        self.size, self.changed, self.began = size, changed, time.monotonic()
        self.pending_reason, self.killed, self.is_removed = "its Job is being created", False, False
        self.lacks_pods = False
        self.refusal = ""  # why Kubernetes creates no pods for the Job, such as a quota

    def kill(self) -> None:
        self.killed = True
        self.changed.set()

    def observe(self, found: list[Object], *, lost_a_pod: bool) -> None:
        """Updates `ending` and `pending_reason` from the attempt's current pods."""
        if ended := [pod for pod in found if pods.has_ended(pod)]:
            self.ending = self.ending or pods.ending(ended[0])
        elif lost_a_pod or (self.is_removed and not found):
            self.ending = self.ending or "was deleted"
        if self.to_create:
            return
        self.pending_reason = next(filter(None, map(pods.pending_reason, found)), None)
        self.lacks_pods = len(found) < self.size and time.monotonic() - self.began > _JOB_SECONDS
        if len(found) < self.size:
            usual = (
                "its Job lacks pods; see `kubectl describe job`"
                if self.lacks_pods
                else "its pods are being created"
            )
            self.pending_reason = self.refusal or usual


def remove_workers(api: Api, names: Names, *, spared: set[str], keep_ended: bool) -> list[Object]:
    """Deletes the objects of all attempts not in `spared`, and returns the worker pods as they were before.

    With `keep_ended`, an attempt whose pods have all ended keeps its pods and its Job.
    """
    workers = names.workers
    found = api.list("Pod", workers)
    busy = {pod["metadata"]["labels"][START_LABEL] for pod in found if not pods.has_ended(pod)}
    ended = {pod["metadata"]["labels"][START_LABEL] for pod in found} - busy
    # Pods go first. A deleted Job gives its pods their whole grace period, which a kubelet does not shorten.
    for kind in "Pod", "Job", "Service":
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

    def __init__(self, run: RunDir, api: Api, job_uid: str, only_node: str | None) -> None:
        """With `only_node`, all workers run on that node, as a ReadWriteOnce claim needs."""
        identity = run.identity()
        self._run, self._api, self._names, self._only_node = run, api, Names.of(identity), only_node
        self._suspect_nodes = Assignment.of(run, identity.launch).bad_nodes()
        # Whoever deletes the coordinator's Job deletes the workers too.
        self._owner = {"apiVersion": "batch/v1", "kind": "Job", "name": self._names.job, "uid": job_uid}
        self._fence = run.fence(run.latest_generation())
        self._attempts: dict[str, Attempt] = {}
        self._keep_ended = run.config().kubernetes.cleanup == "none"
        self._bad_nodes: tuple[str, ...] = ()
        self._incidents: deque[str] = deque()
        self._fault = ""
        self._changed, self._tidy, self._closing = threading.Event(), False, False
        self._sweeps, self._inquiries = Retry(_SWEEP_SECONDS), Retry(_JOB_SECONDS)
        self._pods = PodWatch(api, self._names.workers, self._changed.set)
        self._thread = threading.Thread(target=self._reconcile_loop, name="kubernetes", daemon=True)

    def plan(self, config: Config) -> Plan:
        plan = transform_for_kubernetes(config, self._names.run)
        self._manifests = Manifests(
            config,
            plan,
            self._names,
            self._api.namespace,
            only_node=self._only_node,
            suspect_nodes=self._suspect_nodes,
        )
        return plan

    def clear(self, earlier: Record) -> None:
        self._pods.start()
        self._thread.start()  # the thread deletes every worker that this launcher did not start

    def start(self, unit: Unit, generation: int, attempt: int) -> Handle:
        objects = replace(self._manifests, bad_nodes=self._bad_nodes).of_unit(
            unit, str(self._run.path), generation, attempt
        )
        for one in objects:
            one["metadata"]["ownerReferences"] = [self._owner]
        handle = Attempt(objects, len(unit.hosts), self._changed)
        self._attempts[self._manifests.start_name(unit, generation, attempt)] = handle
        self._changed.set()
        return handle

    def _reconcile_loop(self) -> None:
        # Stop if another coordinator takes the run over, as the pods then belong to it.
        while not self._tidy and not self._fence.is_revoked:
            self._changed.wait(0.2 if self._closing else 1.0)
            self._changed.clear()
            try:
                self._close_down() if self._closing else self._reconcile()
            except Refused as error:
                self._note(str(error))
                self._sweeps.reset()
            time.sleep(_PAUSE_SECONDS)

    def _note(self, fault: str) -> None:
        if fault != self._fault:
            self._incidents.append(fault)
        self._fault = fault

    def _reconcile(self) -> None:
        attempts = dict(self._attempts)
        if self._sweeps.is_due():
            remove_workers(self._api, self._names, spared=set(attempts), keep_ended=self._keep_ended)
        for attempt in attempts.values():
            if not self._create(attempt):
                break  # the others would meet the same fault
        by_attempt = self._pods.by_attempt()
        for name, attempt in attempts.items():
            attempt.observe(by_attempt[name], lost_a_pod=name in self._pods.deleted)
            if (attempt.killed or attempt.ending) and not attempt.is_removed:
                self._remove(name, attempt, by_attempt[name])
            if attempt.ending:
                del self._attempts[name]
        waiting = {name: one for name, one in attempts.items() if one.lacks_pods and not one.is_removed}
        if waiting and self._inquiries.is_due():
            self._inquire(waiting)

    def _create(self, attempt: Attempt) -> bool:
        """Creates the attempt's missing objects. Returns False if a fault of the site prevents that."""
        while attempt.to_create and not (attempt.killed or attempt.ending or self._closing):
            try:
                self._api.create(attempt.to_create[0])
            except Refused as error:
                if error.is_transient:
                    attempt.pending_reason = str(error)
                    self._note(str(error))
                    return False
                if error.reason != "AlreadyExists":  # then an earlier try succeeded, but its answer was lost
                    attempt.ending = f"could not be created. {error}"
            attempt.to_create.pop(0)
        return True

    def _remove(self, name: str, attempt: Attempt, found: list[Object]) -> None:
        is_kept = self._keep_ended and bool(found) and all(map(pods.has_ended, found))
        for pod in () if is_kept else found:  # first, as in `remove_workers`
            self._api.delete("Pod", pods.name(pod), 1)
        for kind in [kind for kind in attempt.kinds if kind == "Service" or not is_kept]:
            self._api.delete(kind, name)
        attempt.is_removed = True
        self._changed.set()

    def _inquire(self, waiting: dict[str, Attempt]) -> None:
        """Finds out why Jobs lack pods: they have failed or are gone, or their pods are refused."""
        jobs = {pods.name(job): job for job in self._api.list("Job", self._names.workers)}
        for name, attempt in waiting.items():
            if name not in jobs or jobs[name]["status"].get("failed"):
                attempt.ending = "was deleted"
        with contextlib.suppress(Refused):  # the Role of an earlier release has no right to events
            for event in self._api.list("Event", fields="involvedObject.kind=Job,reason=FailedCreate"):
                if (refused := waiting.get(event["involvedObject"]["name"])) and not refused.refusal:
                    cause = event["message"].rpartition(" is forbidden: ")[2]
                    refused.refusal = f"Kubernetes refuses its pod: {cause}"
                    self._note(f"Kubernetes refuses a pod: {cause}")

    def _close_down(self) -> None:
        found = remove_workers(self._api, self._names, spared=set(), keep_ended=self._keep_ended)
        self._tidy = all(map(pods.has_ended, found))

    def node_of(self, host: str) -> str:
        found = [
            pod
            for each in self._pods.by_attempt().values()
            for pod in each
            if pod["spec"].get("hostname") == host
        ]
        newest = max(found, key=lambda pod: pod["metadata"]["creationTimestamp"], default=None)
        return newest["spec"].get("nodeName", host) if newest else host

    def exclude(self, record: Record) -> bool:
        self._bad_nodes = tuple(record.bad_nodes)
        return False

    def take_incidents(self) -> list[str]:
        return [self._incidents.popleft() for _ in range(len(self._incidents))]

    def job_ids(self) -> list[str]:
        return [self._names.job]

    def interruption(self, cause: signal.Signals | None) -> tuple[State, str]:
        return "pending", INTERRUPTED

    def close(self, *, run_goes_on: bool) -> None:
        self._closing = True
        self._changed.set()
        if self._thread.ident:
            self._thread.join(_CLOSING_SECONDS)
        self._pods.close()
