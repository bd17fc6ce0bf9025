"""The entry point of every Job that trains runs. `manifests` writes its arguments.

A run with a Job of its own comes in a bundle. The Jobs of a packing are told its folder, its name, how many
they are, and which of them they are.
"""

import contextlib
import os
import signal
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from hpcrl.core.errors import HpcrlError, InputError, RunDirGone, Superseded, explain
from hpcrl.core.failures import cause_of
from hpcrl.core.processes import handling, log_to_output
from hpcrl.core.retry import Retry
from hpcrl.platforms.job.job import Job
from hpcrl.platforms.job.queue import Assignment, RunQueue
from hpcrl.runtime.coordinator.run_outcome import STOP_SIGNALS
from hpcrl.store.record import Record
from hpcrl.store.rundir import RunDir
from k8s_adapter import pods
from k8s_adapter.allocation import PodAllocation, own_api
from k8s_adapter.api import Api, Refused
from k8s_adapter.bundle import Bundle, places_on
from k8s_adapter.manifests import BUNDLE, CLAIM, GOES_ON
from k8s_adapter.mirror import mirroring, publish
from k8s_adapter.names import Names, job_name

_BACKOFF_LIMIT = 10_000
_BEAT_SECONDS = 30.0  # within which a pod that is still saving has written a record
_VISIBLE_SECONDS = 10.0  # for which a folder that has just been written is looked for


class _Keeper:
    """The first process of a Job's pod."""

    def __init__(self, source: Bundle | Assignment) -> None:
        self._source = source
        if isinstance(source, Bundle):
            self._names = Names(source.label.name)
        else:
            self._names = Names(job_name(str(source.packing), source.number or 0), source.packing)
        self._api = own_api()
        self._signals: list[signal.Signals] = []

    def keep(self) -> int:
        """Trains the Job's runs, and returns the pod's exit status."""
        status = 1
        with handling(self._signals.append, *STOP_SIGNALS):
            self._allow_successors(allowed=True)
            try:
                with self._assignment() as assignment:
                    status = self._serve(assignment)
            except (HpcrlError, OSError) as error:
                status = self._report(error)
            finally:
                if status == 1:  # also after a crash, which would come again
                    self._allow_successors(allowed=False)
        return status

    @contextlib.contextmanager
    def _assignment(self) -> Iterator[Assignment]:
        """Yields where the Job's runs are on the claim. A bundle's run is mirrored meanwhile."""
        if isinstance(self._source, Assignment):
            yield _on_claim(self._source)
            return
        assert self._api
        run, is_shared = self._source.locate(Path(CLAIM))
        self._source.install(run, self._api.namespace)
        with mirroring(run, self._api, self._names, "" if is_shared else str(run.path.relative_to(CLAIM))):
            yield Assignment(run.path)

    def _serve(self, assignment: Assignment) -> int:
        _require_writable(assignment.path)
        launch, name = assignment.await_launch(), self._names.job
        if not launch.kubernetes:  # the run has moved to another scheduler since this Job was made
            return 0
        launch = replace(launch, kubernetes=replace(launch.kubernetes, name=name))
        queue = RunQueue(assignment, launch, name)
        if self._api and queue.waiting:
            self._await_predecessor(self._api, queue.waiting)
        if self._signals:
            return GOES_ON
        job = Job(queue, PodAllocation(name, self._api))
        job.serve()
        if job.goes_on:
            return GOES_ON
        for error in job.errors.values():
            if not (isinstance(error, Superseded) or (assignment.packing and isinstance(error, RunDirGone))):
                raise error
        if job.errors and RunQueue(assignment, launch, name).waiting:  # another pod of this Job came between
            return GOES_ON
        return int(not assignment.packing and RunDir(assignment.path).record().state == "failed")

    def _await_predecessor(self, api: Api, runs: list[RunDir]) -> None:
        """Waits while an evicted pod, which the Job does not wait for, is still saving."""
        for _ in Retry(0.5).attempts(runs[0].patiently(runs[0].config).kubernetes.grace_seconds):
            if self._signals or all(run.patiently(run.record).silence > _BEAT_SECONDS for run in runs):
                return
            with contextlib.suppress(Refused):
                if not any(map(pods.is_leaving, api.list("Pod", self._names.coordinators))):
                    return

    def _report(self, error: HpcrlError | OSError) -> int:
        """Tells the submitter why the pod cannot work, and returns its exit status."""
        reason = (
            explain(error)
            if isinstance(error, HpcrlError)
            else (
                f"User {os.getuid()} cannot write {error.filename} ({error.strerror}). Set "
                "kubernetes.run_as_user to the owner of that folder on the claim, or set kubernetes.fs_group."
            )
        )
        print(reason, file=sys.stderr)
        if cause_of(error) == "site":
            return GOES_ON
        if self._api and not self._names.packing:
            publish(self._api, self._names, Record(state="failed", reason=reason), fault=reason)
        return 1

    def _allow_successors(self, *, allowed: bool) -> None:
        """Sets whether the Job starts another pod if this one fails or is lost."""
        if not self._api:  # then the Job has rules for that
            return
        for _ in Retry(1.0).attempts(60.0):
            try:
                failed = (self._api.get("Job", self._names.job) or {}).get("status", {}).get("failed", 0)
                limit = _BACKOFF_LIMIT if allowed else failed
                self._api.patch("Job", self._names.job, {"spec": {"backoffLimit": limit}})
                return
            except Refused as error:
                if not error.is_transient:  # the Job of an earlier release needs no change, and allows none
                    return


def _on_claim(submitted: Assignment) -> Assignment:
    """Returns the assignment with the path that its folder has in this pod."""
    for _ in Retry(1.0).attempts(_VISIBLE_SECONDS):
        for folder in places_on(Path(CLAIM), submitted.path):
            with contextlib.suppress(OSError, HpcrlError):  # such as in another user's folder
                if any((found := submitted._replace(path=folder)).members()):
                    return found
    raise InputError(
        f"{submitted.path} is not on the claim, and must be for runs that share Jobs. Move it to where the "
        "claim is mounted, and resume it there."
    )


def _require_writable(folder: Path) -> None:
    with tempfile.NamedTemporaryFile(dir=folder, prefix=".probe-"):
        pass


def _main(arguments: list[str]) -> int:
    log_to_output(None)
    if not arguments:
        return _Keeper(Bundle.read(Path(BUNDLE))).keep()
    folder, packing, jobs, number = arguments
    return _Keeper(Assignment(Path(folder), packing, int(jobs), int(number))).keep()


if __name__ == "__main__":
    sys.exit(_main(sys.argv[1:]))
