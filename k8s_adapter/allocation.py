"""Implements `Allocation` for a pod of a Kubernetes Job."""

import contextlib
import os
import signal
from pathlib import Path

from msgspec.structs import replace

from hpcrl.config import Config
from hpcrl.placement import Plan, Share
from hpcrl.platforms.job.allocation import Allocation, Interruption, Sequel
from hpcrl.platforms.local.launcher import LocalLauncher
from hpcrl.runtime.coordinator.launcher import Launcher
from hpcrl.store.record import State
from hpcrl.store.rundir import RunDir
from k8s_adapter.api import Api, Refused
from k8s_adapter.launcher import INTERRUPTED, KubernetesLauncher, remove_workers
from k8s_adapter.manifests import JOB_UID, NAMESPACE, ONLY_NODE
from k8s_adapter.names import Names


def own_api() -> Api | None:
    """Returns this pod's client. A pod that several runs share has none, as their roles run in it."""
    return Api(os.environ[NAMESPACE]) if NAMESPACE in os.environ else None


class _InPodLauncher(LocalLauncher):
    """Starts roles as processes of the Job's own pod, since only then can several runs use one GPU."""

    def __init__(self, run: RunDir, job_id: str, share: Share) -> None:
        super().__init__(run, run.identity().launch, share)
        self._job_id = job_id

    def plan(self, config: Config) -> Plan:
        plan = super().plan(config)
        return replace(plan, nodes=[replace(node, has_job_gpus=True) for node in plan.nodes])

    def job_ids(self) -> list[str]:
        return [self._job_id]

    def interruption(self, cause: signal.Signals | None) -> tuple[State, str]:
        return "pending", INTERRUPTED


class PodAllocation(Allocation):
    """The pod in which a Job's coordinators run. The job id is the Job's name."""

    def __init__(self, job_id: str, api: Api | None) -> None:
        super().__init__(job_id)
        self._api = api
        self._names: dict[Path, Names] = {}  # of each run's workers, for when its files are gone

    @staticmethod
    def launcher(run: RunDir, job_id: str, share: Share) -> Launcher:
        if api := own_api():
            return KubernetesLauncher(run, api, os.environ[JOB_UID], os.environ.get(ONLY_NODE))
        return _InPodLauncher(run, job_id, share)

    def on_start(self, run: RunDir) -> None:
        self._names[run.path] = Names.of(run.patiently(run.identity))

    def on_end(self, run: RunDir) -> None:
        if (names := self._names.pop(run.path, None)) and self._api:
            with contextlib.suppress(Refused):  # a killed coordinator leaves its workers behind
                remove_workers(self._api, names, spared=set(), keep_ended=True)

    def after_interruption(self, interruption: Interruption) -> Sequel:
        """The Job starts another pod. If the Job is gone, `status` sees whether a spare will replace it."""
        return Sequel("pending", INTERRUPTED, self.job_id)
