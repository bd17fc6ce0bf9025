"""Holds the first process of the coordinator's pod."""

import contextlib
import os
import signal
import sys
from pathlib import Path

from hpcrl.core.errors import HpcrlError, RunDirGone, Superseded, explain
from hpcrl.core.failures import cause_of
from hpcrl.core.processes import handling, log_to_output
from hpcrl.core.retry import Retry
from hpcrl.platforms.coordinator_watchdog import CoordinatorWatchdog
from hpcrl.runtime.coordinator.run_outcome import STOP_SIGNALS
from hpcrl.store.record import LIVE_STATES, Record
from hpcrl.store.rundir import RunDir
from k8s_adapter.api import Api, Refused
from k8s_adapter.bundle import Bundle
from k8s_adapter.launcher import KubernetesLauncher, remove_workers
from k8s_adapter.manifests import BUNDLE, CLAIM, GOES_ON, ONLY_NODE
from k8s_adapter.mirror import mirror, publish

_BACKOFF_LIMIT = 10_000
_BEAT_SECONDS = 10.0  # within which a coordinator that is still saving has written its record


def _api() -> Api:
    return Api(os.environ["HPCRL_NAMESPACE"])


class CoordinatorPod(CoordinatorWatchdog):
    """The watchdog in the coordinator's pod. It also starts the process that mirrors the run's status."""

    def _launcher(self) -> KubernetesLauncher:
        return KubernetesLauncher(
            self._run, _api(), self._job_id, os.environ["HPCRL_JOB_UID"], os.environ.get(ONLY_NODE)
        )

    def _await_predecessor(self) -> None:
        """Waits while the coordinator of an evicted pod, which the Job does not wait for, is still saving."""
        for _ in Retry(0.5).attempts(self._run.patiently(self._run.config).kubernetes.grace_seconds):
            record = self._run.patiently(self._run.record)
            if self._signals or record.state != "running" or record.silence > _BEAT_SECONDS:
                return

    def supervise(self, home: str) -> int:
        """Keeps a coordinator alive and returns the pod's exit status. `home` is passed to `mirror`."""
        ended = self._context.Event()

        def update_mirror() -> None:
            for number in STOP_SIGNALS:
                signal.signal(number, signal.SIG_IGN)
            mirror(self._run, _api(), self._job_id, home, ended.wait)

        mirroring = self._context.Process(target=update_mirror)
        mirroring.start()
        try:
            with handling(self._signals.append, *STOP_SIGNALS):
                self._await_predecessor()
                # Since this Job was made, the run may have ended or moved to another scheduler.
                if self._is_live() and not self._signals:
                    self._supervise()
                    with contextlib.suppress(Refused):  # a killed coordinator leaves its workers behind
                        remove_workers(_api(), self._job_id, spared=set(), keep_ended=True)
        except RunDirGone:
            with contextlib.suppress(Refused):
                remove_workers(_api(), self._job_id, spared=set(), keep_ended=True)
            raise
        except Superseded:
            return 0
        finally:
            ended.set()
            mirroring.join(60)
            mirroring.kill()
        return GOES_ON if self._is_live() else int(self._run.record().state == "failed")

    def _is_live(self) -> bool:
        return self._run.patiently(self._run.record).state in LIVE_STATES and bool(self._launch.kubernetes)


def main() -> int:
    log_to_output(None)
    bundle = Bundle.read(Path(BUNDLE))
    _allow_successors(bundle.label.name, allowed=True)
    try:
        status = _serve(bundle)
    except (HpcrlError, OSError) as error:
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
        publish(_api(), bundle.label.name, Record(state="failed", reason=reason), fault=reason)
        status = 1
    if status == 1:
        _allow_successors(bundle.label.name, allowed=False)
    return status


def _serve(bundle: Bundle) -> int:
    run, is_shared = bundle.locate(Path(CLAIM))
    bundle.install(run, os.environ["HPCRL_NAMESPACE"])
    _require_writable(run)
    return CoordinatorPod(run, bundle.label.name).supervise(
        "" if is_shared else str(run.path.relative_to(CLAIM))
    )


def _allow_successors(name: str, *, allowed: bool) -> None:
    """Sets whether the Job starts another pod if this one fails or is lost."""
    api = _api()
    for _ in Retry(1.0).attempts(60.0):
        try:
            failed = (api.get("Job", name) or {}).get("status", {}).get("failed", 0)
            api.patch("Job", name, {"spec": {"backoffLimit": _BACKOFF_LIMIT if allowed else failed}})
            return
        except Refused as error:
            if not error.is_transient:  # the Job of an earlier release needs no change, and allows none
                return


def _require_writable(run: RunDir) -> None:
    probe = run.path / f".probe-{os.getpid()}"
    probe.touch()
    probe.unlink()


if __name__ == "__main__":
    sys.exit(main())
