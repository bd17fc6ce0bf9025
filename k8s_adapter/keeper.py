"""Holds the first process of the coordinator's pod."""

import contextlib
import os
import signal
import sys
from pathlib import Path

from hpcrl.core.errors import HpcrlError, explain
from hpcrl.core.processes import handling, log_to_output
from hpcrl.platforms.coordinator_watchdog import CoordinatorWatchdog
from hpcrl.runtime.coordinator.run_outcome import STOP_SIGNALS
from hpcrl.store.files import Superseded
from hpcrl.store.record import LIVE_STATES, Record
from hpcrl.store.rundir import RunDir
from k8s_adapter.api import Api, Refused
from k8s_adapter.bundle import Bundle
from k8s_adapter.launcher import KubernetesLauncher, remove_workers
from k8s_adapter.manifests import BUNDLE, CLAIM
from k8s_adapter.mirror import mirror, publish

_GOES_ON = 75  # the exit status that makes the Job start another pod


def _api() -> Api:
    return Api(os.environ["HPCRL_NAMESPACE"])


class CoordinatorPod(CoordinatorWatchdog):
    """The watchdog in the coordinator's pod. It also starts the process that mirrors the run's status."""

    def _launcher(self) -> KubernetesLauncher:
        return KubernetesLauncher(self._run, _api(), self._job_id, os.environ["HPCRL_JOB_UID"])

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
                # Since this Job was made, the run may have ended or moved to another scheduler.
                if self._run.record().state in LIVE_STATES and self._launch.kubernetes:
                    self._supervise()
                    with contextlib.suppress(Refused):  # a killed coordinator leaves its workers behind
                        remove_workers(_api(), self._job_id, spared=set(), keep_ended=True)
        except Superseded:
            return 0
        finally:
            ended.set()
            mirroring.join(60)
            mirroring.kill()
        state = self._run.record().state
        return _GOES_ON if state in LIVE_STATES and self._launch.kubernetes else int(state == "failed")


def main() -> int:
    log_to_output(None)
    bundle = Bundle.read(Path(BUNDLE))
    try:
        run, is_shared = bundle.locate(Path(CLAIM))
        bundle.install(run, os.environ["HPCRL_NAMESPACE"])
        _require_writable(run)
    except (HpcrlError, OSError) as error:
        reason = (
            explain(error)
            if isinstance(error, HpcrlError)
            else (
                f"User {os.getuid()} cannot write {error.filename} ({error.strerror}). "
                "Set kubernetes.run_as_user to the owner of that folder on the claim."
            )
        )
        print(reason, file=sys.stderr)
        publish(_api(), bundle.label.name, Record(state="failed", reason=reason), fault=reason)
        return 1
    return CoordinatorPod(run, bundle.label.name).supervise(
        "" if is_shared else str(run.path.relative_to(CLAIM))
    )


def _require_writable(run: RunDir) -> None:
    probe = run.path / f".probe-{os.getpid()}"
    probe.touch()
    probe.unlink()


if __name__ == "__main__":
    sys.exit(main())
