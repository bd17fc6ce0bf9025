"""Holds the scheduler that commands use for runs on Kubernetes."""

import contextlib
import time
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from hpcrl.config.loading import load
from hpcrl.core.errors import HpcrlError, SiteError
from hpcrl.platforms.scheduler import AGAIN, RunState, Scheduler, Submission
from hpcrl.platforms.silence import is_silent
from hpcrl.store.files import to_json
from hpcrl.store.identity import KubernetesPlace, Launch
from hpcrl.store.logs import continued, split_by_role
from hpcrl.store.record import LIVE_STATES, Record
from hpcrl.store.rundir import RunDir
from k8s_adapter import pods, submission
from k8s_adapter.api import Api, Object, Refused
from k8s_adapter.launcher import remove_workers
from k8s_adapter.names import KIND_LABEL, PACKING_LABEL, RUN_LABEL, Names

_ANSWER_SECONDS = 1.0  # the longest that an answer is reused; an API server, unlike Slurm, copes with polling
_BEAT_SECONDS = 30.0  # within which a live coordinator has written its record


class _Answer(NamedTuple):
    job: Object | None
    pods: list[Object]  # the Job's, oldest first
    mirror: dict[str, str]
    is_replaced: bool = False  # the Job is gone, but a spare will create it again


class Kubernetes(Scheduler):
    """Implements `Scheduler` for Kubernetes."""

    def __init__(self, seconds: float = 0.0) -> None:
        super().__init__(min(seconds, _ANSWER_SECONDS))
        self._apis: dict[tuple[str | None, str | None], Api] = {}
        self._answers: dict[str, _Answer | HpcrlError] = {}
        self._expiry = 0.0

    def submit(self, submissions: Sequence[Submission], *, is_sweep: bool) -> list[str]:
        return submission.submit(submissions, is_sweep=is_sweep)

    def dry_run(self, submissions: Sequence[Submission], *, is_sweep: bool) -> str:
        return submission.dry_run(submissions, is_sweep=is_sweep)

    def _reach(self, run: RunDir) -> tuple[Api, Names]:
        """Returns a client for the run's cluster and namespace, and the names of the run's objects."""
        return self._api(_place(run)), Names.of(run.identity())

    def _api(self, place: KubernetesPlace) -> Api:
        if (place.namespace, place.context) not in self._apis:
            self._apis[place.namespace, place.context] = Api(place.namespace, place.context)
        return self._apis[place.namespace, place.context]

    def refresh(self, runs: Sequence[RunDir]) -> None:
        is_old = time.monotonic() >= self._expiry
        for run in runs:
            if run.record().state in LIVE_STATES and (is_old or _place(run).name not in self._answers):
                try:
                    self._answers[_place(run).name] = answer = self._ask(run)
                    _reflect(run, answer.mirror)
                except HpcrlError as error:
                    self._answers[_place(run).name] = error
        if is_old:
            self._expiry = time.monotonic() + self.seconds

    def _ask(self, run: RunDir) -> _Answer:
        api, names = self._reach(run)
        job = api.get("Job", names.job)
        found = self._coordinators(run)
        if names.packing:
            spare = None if job else api.get("Job", names.spare)
            return _Answer(job, found, {}, is_replaced=bool(spare and not pods.job_has_ended(spare)))
        # The status is read last, so that a Job that has just ended comes with its final status.
        return _Answer(job, found, (api.get("ConfigMap", names.status) or {}).get("data", {}))

    def _coordinators(self, run: RunDir) -> list[Object]:
        api, names = self._reach(run)
        found = api.list("Pod", names.coordinators)
        return sorted(found, key=lambda pod: pod["metadata"]["creationTimestamp"])

    def state_of(self, run: RunDir, record: Record) -> RunState:
        name = _place(run).name
        answer = self._answers.get(name)
        if answer is None or (record.reason == "submitting" and not is_silent(run, record)):
            return RunState(record.state, record.reason)
        if isinstance(answer, HpcrlError):
            is_fresh = record.state == "running" and not run.home() and not is_silent(run, record)
            return RunState(record.state, record.reason if is_fresh else f"as last seen. {answer}")
        if fault := answer.mirror.get("fault"):
            return RunState("failed", fault)
        if (
            answer.job is None
            and record.state == "running"
            and not run.home()
            and not is_silent(run, record, _BEAT_SECONDS)
        ):
            return RunState(record.state, record.reason)  # it is saving, or this is another cluster
        if answer.is_replaced:
            return RunState("pending", f"Job {name} was deleted, and the search's spare replaces it")
        if answer.job is None:
            return RunState("stopped", f"Job {name} was deleted")
        if pods.job_has_ended(answer.job):
            ending = pods.ending(answer.pods[-1]) if answer.pods else "is gone"
            return RunState(
                "failed",
                f"The coordinator's pod {ending}\nThe image must have hpcrl, with its k8s extra. {AGAIN}",
            )
        live = [pod for pod in answer.pods if not pods.has_ended(pod)]
        if not live or pods.pending_reason(live[-1]):
            return RunState(
                "pending", self._pending_reason(run, live[-1] if live else answer.job, bool(live))
            )
        if record.state == "running" and is_silent(run, record):
            return RunState("running", f"pod {pods.name(live[-1])} runs, but its coordinator is silent", True)
        return RunState(record.state, record.reason)

    def _pending_reason(self, run: RunDir, waiting: Object, is_pod: bool) -> str:
        """Returns why a pod or Job is waiting.

        Some causes, such as a volume that cannot be mounted, show only in Kubernetes events.
        """
        usual = (
            is_pod and pods.pending_reason(waiting)
        ) or f"Job {pods.name(waiting)} is about to start a pod"
        if not is_pod or usual.endswith("is starting"):
            with contextlib.suppress(Refused):
                about = f"involvedObject.uid={waiting['metadata']['uid']},type=Warning"
                if events := self._reach(run)[0].list("Event", fields=about):
                    return f"{usual}: {events[-1]['message']}"
        return usual

    def send_request(self, run: RunDir, request: str, text: str) -> None:
        if run.identity().launch.packing:  # its folder is on the claim
            return
        self.refresh([run])
        answer = self._answers.get(_place(run).name)
        if isinstance(answer, _Answer) and answer.mirror.get("home") == "":  # the folder is shared
            return
        if isinstance(answer, HpcrlError) and run.record().state == "running" and not run.home():
            return
        try:
            api, names = self._reach(run)
            api.put_data(names.status, {f"wants-{request}": text})
        except Refused as error:
            if error.status != 404:  # then there is no coordinator to tell
                raise

    def fetch_logs(self, run: RunDir) -> None:
        self.refresh([run])
        if run.home() and (found := [pod for pod in self._coordinators(run) if not pods.pending_reason(pod)]):
            for role, text in split_by_role(self._reach(run)[0].log(pods.name(found[-1]))).items():
                path = run.log(role)
                known = path.read_bytes() if path.exists() else b""
                if (whole := continued(known, text.encode())) != known:
                    path.write_bytes(whole)

    def cancel(self, run: RunDir, record: Record) -> None:
        if not run.identity().launch.packing:
            api, names = self._reach(run)
            api.delete("Job", names.job)

    def _shared(self, launch: Launch, kind: str) -> list[Object]:
        assert launch.kubernetes
        assert launch.packing
        return self._api(launch.kubernetes).list(kind, f"{PACKING_LABEL}={launch.packing.name}")

    def holds_shared(self, launch: Launch) -> bool:
        has_ended = [
            *map(pods.job_has_ended, self._shared(launch, "Job")),
            *map(pods.has_ended, self._shared(launch, "Pod")),
        ]
        return not all(has_ended)

    def cancel_shared(self, launch: Launch) -> None:
        assert launch.kubernetes
        jobs = self._shared(launch, "Job")
        for job in sorted(jobs, key=lambda job: job["metadata"]["labels"][KIND_LABEL] != "spare"):
            self._api(launch.kubernetes).delete("Job", pods.name(job))

    def clean_up(self, run: RunDir) -> None:
        with contextlib.suppress(HpcrlError):  # such as on a machine that only mounts the claim
            remove_workers(*self._reach(run), spared=set(), keep_ended=True)

    def holds_any(self, runs: Sequence[RunDir]) -> bool:
        for api, names in (self._reach(run) for run in runs if not run.identity().launch.packing):
            if not all(map(pods.has_ended, api.list("Pod", f"{RUN_LABEL}={names.job}"))):
                return True
        return False


def _place(run: RunDir) -> KubernetesPlace:
    place = run.identity().launch.kubernetes
    assert place
    return place


def _reflect(run: RunDir, mirror: dict[str, str]) -> None:
    """Updates a run directory that the pods cannot see with the status and collector count they published."""
    if home := mirror.get("home"):
        config = load(run.config().model_dump(), {"collector.count": int(mirror["collectors"])})
        record = msgspec.json.decode(mirror["record"], type=Record)
        record.job_ids = [_place(run).name]
        where = f"{home} on the claim {config.kubernetes.volume_claim}"
        with contextlib.suppress(SiteError):
            run.update_mirror(
                where, {"config.json": to_json(config.model_dump()), "status.json": to_json(record)}
            )
