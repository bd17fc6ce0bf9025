"""Holds the code that builds a run's Kubernetes objects, as dicts, from its config and plan."""

import base64
import gzip
import json
import signal
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hpcrl.config import Config
from hpcrl.placement import Plan, Slot, Unit
from hpcrl.platforms.child_process import python_module
from hpcrl.platforms.job.queue import Assignment
from hpcrl.store.rundir import SECRET_VARIABLE
from k8s_adapter.api import Object
from k8s_adapter.names import KIND_LABEL, PACKING_LABEL, START_LABEL, Names, job_name

GOES_ON = 75  # the exit status that makes a Job start another pod

CLAIM = "/hpcrl/claim"
BUNDLE = "/hpcrl/bundle/run.tar.gz"
SPARE_JOBS = "/hpcrl/spare/jobs.json.gz"
_SECRET = "/hpcrl/secret"
_MOUNT_KEYS = ("mountPath", "subPath", "readOnly")
NAMESPACE = "HPCRL_NAMESPACE"  # the variable that a pod has if it may use the API
JOB_UID = "HPCRL_JOB_UID"
ONLY_NODE = "HPCRL_ONLY_NODE"  # the variable that gives a coordinator the node on which to keep its workers
# How often a coordinator's pod may fail before hpcrl has run in one. The first that runs lifts the limit.
_FIRST_BACKOFF_LIMIT = 1
_UNLESS_ENDED_FROM_OUTSIDE = {  # for a pod that cannot lift the limit
    "podFailurePolicy": {
        "rules": [
            {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
            {
                "action": "Ignore",
                "onExitCodes": {
                    "operator": "In",
                    "values": [GOES_ON, 128 + signal.SIGKILL, 128 + signal.SIGTERM],
                },
            },
        ]
    }
}
_KINDS = ("coordinator", "learner", "collector", "evaluator", "inference")  # a later run may have any
_VERSIONS = {
    "Job": "batch/v1",
    "Role": "rbac.authorization.k8s.io/v1",
    "RoleBinding": "rbac.authorization.k8s.io/v1",
}


@dataclass(frozen=True)
class Manifests:
    """A builder of the Kubernetes objects of one run, or of the Jobs that it shares with others."""

    config: Config
    plan: Plan
    names: Names
    namespace: str | None
    needs_one_node: bool = False  # the claim is ReadWriteOnce, so the coordinator must keep the pods together
    shares_pod: bool = False  # several runs train at once in the Job's own pod, which is then a learner's
    only_node: str | None = None  # for the workers
    bad_nodes: Sequence[str] = ()
    suspect_nodes: Sequence[str] = ()  # were bad earlier. Workers go there only if no other has room.

    def of_run(self, bundle: bytes, secret: bytes) -> list[Object]:
        """Returns the objects of a run with a Job of its own. The last, that Job, starts the run."""
        name = self.names.job
        return [
            *self._account([name]),
            self._secret(name, {"secret": secret}),
            self._secret(f"{name}-bundle", {Path(BUNDLE).name: bundle}),
            *self._env_secrets(),
            self._object("ConfigMap", self.names.status, data={}),
            self._service(name, self.names.labels),
            self._training_job([]),
        ]

    def of_packing(self, assignment: Assignment, *, is_search: bool) -> list[Object]:
        """Returns the Jobs that share the runs of a folder, after the objects that they need."""
        folder, packing, count = assignment.path, str(assignment.packing), assignment.jobs
        jobs = [
            replace(self, names=Names(job_name(packing, number), packing))._training_job(
                [folder, packing, count, number]
            )
            for number in range(count)
        ]
        needs_account = is_search or not self.shares_pod
        account = self._account([job["metadata"]["name"] for job in jobs]) if needs_account else []
        return [*account, *self._env_secrets(), *(self._with_spare(jobs) if is_search else jobs)]

    def _account(self, jobs: list[str]) -> list[Object]:
        """Returns the account of the named Jobs' own pods, with its rights."""
        name, status = self.names.common, [self.names.status]
        rules = [
            {"apiGroups": ["batch"], "resources": ["jobs"], "verbs": ["create", "list", "delete"]},
            {"apiGroups": ["batch"], "resources": ["jobs"], "resourceNames": jobs, "verbs": ["get", "patch"]},
            {"apiGroups": [""], "resources": ["services"], "verbs": ["create", "list", "delete"]},
            {"apiGroups": [""], "resources": ["pods"], "verbs": ["list", "watch", "delete"]},
            {"apiGroups": [""], "resources": ["events"], "verbs": ["list"]},
        ]
        if not self.names.packing:
            rules.append(
                {
                    "apiGroups": [""],
                    "resources": ["configmaps"],
                    "resourceNames": status,
                    "verbs": ["get", "patch"],
                }
            )
        return [
            self._object("ServiceAccount", name),
            self._object("Role", name, rules=rules),
            self._object(
                "RoleBinding",
                name,
                roleRef={"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": name},
                subjects=[{"kind": "ServiceAccount", "name": name}],
            ),
        ]

    def _env_secrets(self) -> list[Object]:
        """Returns the Secret with the values of kubernetes.env, if any. More people can read a Job."""
        kinds = _KINDS if self.names.packing else dict.fromkeys(slot.kind for slot in self.plan.roles)
        values = {
            _env_key(kind, index): value.encode()
            for kind in kinds
            for index, value in enumerate(self._env(kind).values())
        }
        return [self._secret(f"{self.names.common}-env", values)] if values else []

    def _env(self, kind: str) -> dict[str, str]:
        return self.config.kubernetes.pod(kind).env or {}

    def _variables(self, kind: str, defaults: dict[str, str]) -> list[Object]:
        """Returns a container's `env`, in which the config's own variables refer to `env_secrets`."""
        variables: dict[str, Object] = {name: {"value": value} for name, value in defaults.items()}
        for index, name in enumerate(self._env(kind)):
            reference = {"name": f"{self.names.common}-env", "key": _env_key(kind, index)}
            variables[name] = {"valueFrom": {"secretKeyRef": reference}}
        return [{"name": name, **source} for name, source in variables.items()]

    def _secret(self, name: str, values: dict[str, bytes]) -> Object:
        data = {key: base64.b64encode(value).decode() for key, value in values.items()}
        return self._object("Secret", name, data=data)

    def _training_job(self, arguments: Sequence[object]) -> Object:
        """Returns a Job that runs the keeper."""
        slot = self.plan.slot("learner-0" if self.shares_pod else "coordinator")
        pod = self._pod([slot], "k8s_adapter.keeper", arguments)
        if not self.names.packing:
            _mount(pod, f"{self.names.job}-bundle", BUNDLE)
        elif self.needs_one_node:
            near = {
                "labelSelector": {
                    "matchLabels": {PACKING_LABEL: self.names.common, KIND_LABEL: "coordinator"}
                },
                "topologyKey": "kubernetes.io/hostname",
            }
            pod["affinity"] = {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [near]}}
        if self.shares_pod:  # the roles run in it, so it gets no token
            return self._job(self.names.job, "coordinator", pod, _UNLESS_ENDED_FROM_OUTSIDE)
        fields = {JOB_UID: "metadata.labels['controller-uid']"}
        if self.needs_one_node:  # then the coordinator must choose a node that suits the learners
            fields[ONLY_NODE], learner = "spec.nodeName", self.config.kubernetes.pod("learner")
            pod |= _given({"nodeSelector": learner.node_selector, "tolerations": learner.tolerations})
        self._give_token(pod, fields)
        # A pod on a lost node never fails, so its successor cannot wait for that. This rules out a
        # podFailurePolicy.
        return self._job(self.names.job, "coordinator", pod, {"podReplacementPolicy": "TerminatingOrFailed"})

    def _with_spare(self, jobs: list[Object]) -> list[Object]:
        """Returns a search's Jobs, and the spare that has their manifests. It needs no volume and no GPU."""
        for job in jobs:  # a finished Job would look deleted, so the spare cleans up instead
            job["spec"].pop("ttlSecondsAfterFinished", None)
        name, settings = self.names.spare, self.config.kubernetes
        pod = self._pod([self.plan.slot("coordinator")], "k8s_adapter.spare", [settings.cleanup], gpus=0)
        pod["volumes"], pod["containers"][0]["volumeMounts"] = [], []
        _mount(pod, name, SPARE_JOBS)
        self._give_token(pod, {})
        manifests = gzip.compress(json.dumps(jobs).encode(), mtime=0)
        secret = self._secret(name, {Path(SPARE_JOBS).name: manifests})
        return [secret, *jobs, self._job(name, "spare", pod, _UNLESS_ENDED_FROM_OUTSIDE)]

    def _give_token(self, pod: Object, fields: dict[str, str]) -> None:
        """Lets a pod use the API, and tells it its namespace and further `fields` of its own."""
        pod |= {"serviceAccountName": self.names.common, "automountServiceAccountToken": True}
        pod["containers"][0]["env"] += [
            {"name": variable, "valueFrom": {"fieldRef": {"fieldPath": path}}}
            for variable, path in ({NAMESPACE: "metadata.namespace"} | fields).items()
        ]

    def _job(self, name: str, kind: str, pod: Object, policy: Object) -> Object:
        """Returns a Job of one pod, which the `policy` replaces."""
        labels = self.names.labels | {KIND_LABEL: kind}
        spec = {
            "backoffLimit": _FIRST_BACKOFF_LIMIT,
            **policy,
            "template": {"metadata": {"labels": labels}, "spec": pod},
            **({"ttlSecondsAfterFinished": 0} if self.config.kubernetes.cleanup == "all" else {}),
        }
        return self._object("Job", name, labels, spec=spec)

    def start_name(self, unit: Unit, generation: int, attempt: int) -> str:
        """Returns the name of the objects of one attempt, which is also their `START_LABEL`."""
        return (
            f"{self.names.run}-{unit.group if unit.kind == 'learner' else unit.name}-{generation}-{attempt}"
        )

    def of_unit(self, unit: Unit, run_path: str, generation: int, attempt: int) -> list[Object]:
        """Returns the objects of one attempt: a Job, and for learners a Service.

        A drain refuses pods that no Job controls. Kubernetes is told not to restart them, because its
        back-off would grow to minutes.
        """
        name = self.start_name(unit, generation, attempt)
        arguments = [run_path, unit.name, generation, attempt]
        labels = self.names.worker_labels | {KIND_LABEL: unit.kind, START_LABEL: name}
        pod = self._pod(
            [slot for slot in unit.slots if slot.host == unit.hosts[0]], "k8s_adapter.worker", arguments
        )
        pod |= _given({"affinity": self._affinity()})
        spec = {
            "backoffLimit": 0,
            "podReplacementPolicy": "Failed",
            "template": {"metadata": {"labels": labels}, "spec": pod},
        }
        if unit.kind != "learner":
            return [self._object("Job", name, labels, spec=spec)]
        del pod["hostname"]  # the Job names each pod by its index
        pod["subdomain"] = name
        spec |= {"completionMode": "Indexed", "completions": len(unit.hosts), "parallelism": len(unit.hosts)}
        return [self._service(name, labels), self._object("Job", name, labels, spec=spec)]

    def _affinity(self) -> Object:
        def term(operator: str, nodes: Sequence[str]) -> Object:
            fields = [{"key": "metadata.name", "operator": operator, "values": [node]} for node in nodes]
            return {"matchFields": fields}

        rules: Object = {}
        if self.only_node or self.bad_nodes:
            required = term("In", [self.only_node]) if self.only_node else term("NotIn", self.bad_nodes)
            rules["requiredDuringSchedulingIgnoredDuringExecution"] = {"nodeSelectorTerms": [required]}
        if self.suspect_nodes:
            preferred = {"weight": 100, "preference": term("NotIn", self.suspect_nodes)}
            rules["preferredDuringSchedulingIgnoredDuringExecution"] = [preferred]
        return {"nodeAffinity": rules} if rules else {}

    def _object(self, kind: str, name: str, labels: dict[str, str] | None = None, **body: Any) -> Object:
        metadata = {
            "name": name,
            **({"namespace": self.namespace} if self.namespace else {}),
            "labels": {"app.kubernetes.io/name": "hpcrl", **self.names.labels, **(labels or {})},
        }
        return {"apiVersion": _VERSIONS.get(kind, "v1"), "kind": kind, "metadata": metadata, **body}

    def _service(self, name: str, labels: dict[str, str]) -> Object:
        spec = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": dict(labels)}
        return self._object("Service", name, labels, spec=spec)

    def _pod(
        self, slots: Sequence[Slot], module: str, arguments: Sequence[object], *, gpus: int | None = None
    ) -> Object:
        """Returns the spec of a pod that holds the slots and runs `python -m module`.

        Runs that share Jobs have no Secret for the key to their sockets, and read it from the claim.
        """
        common, first = self.config.kubernetes, slots[0]
        settings = common.pod(first.kind)
        planned = next(node.gpus for node in self.plan.nodes if node.name == first.host)
        if gpus is None:
            gpus = planned if settings.gpus is None else settings.gpus
        secret, resource = not self.names.packing, settings.gpu_resource or "nvidia.com/gpu"
        limits = _given({"memory": settings.memory, resource: str(gpus) if gpus else None})
        ports = [slot.port for slot in slots if slot.port] + [common.aggregator_port] * (
            first.kind == "learner"
        )
        volumes: list[dict[str, Any]] = [
            {
                "name": "hpcrl-claim",
                "mountPath": CLAIM,
                "persistentVolumeClaim": {"claimName": common.volume_claim},
            },
            *(
                [{"name": "hpcrl-secret", "mountPath": _SECRET, "secret": {"secretName": self.names.job}}]
                if secret
                else []
            ),
            *(settings.volumes or ()),
        ]
        if not any(volume["mountPath"] == "/dev/shm" for volume in volumes):  # MPI needs more than 64 MiB
            volumes.append({"name": "hpcrl-shm", "mountPath": "/dev/shm", "emptyDir": {"medium": "Memory"}})
        user = common.run_as_user
        # Libraries look up the user's name and home, which the image lacks for an arbitrary user id.
        env = {"USER": "hpcrl", "HOME": "/tmp"} if user else {}
        env |= {SECRET_VARIABLE: f"{_SECRET}/secret"} if secret else {}
        container = {
            "name": first.kind,
            "image": settings.image,
            "command": [_literal(word) for word in python_module(module, *arguments, python=[common.python])],
            "env": self._variables(first.kind, env),
            "ports": [{"containerPort": port} for port in ports],
            "resources": _given({"requests": _given({"cpu": settings.cpu}) | limits, "limits": limits}),
            "volumeMounts": [
                {key: one[key] for key in ("name", *_MOUNT_KEYS) if key in one} for one in volumes
            ],
            "securityContext": {
                "allowPrivilegeEscalation": False,
                **({"capabilities": {"drop": ["ALL"]}} if user else {}),
            },
            "terminationMessagePolicy": "FallbackToLogsOnError",
        }
        identity = {
            "runAsUser": user,
            "runAsGroup": user if common.run_as_group is None else common.run_as_group,
        }
        security: Object = {
            **(identity if user is not None else {}),
            **({"runAsNonRoot": True} if user else {}),
        }
        if common.fs_group is not None:  # with this policy, a large claim is not walked at each start
            security |= {"fsGroup": common.fs_group, "fsGroupChangePolicy": "OnRootMismatch"}
        optional = {
            "imagePullSecrets": settings.pull_secret and [{"name": settings.pull_secret}],
            "nodeSelector": settings.node_selector,
            "tolerations": settings.tolerations,
            "priorityClassName": settings.priority_class,
        }
        sources = {one["name"]: {key: one[key] for key in one if key not in _MOUNT_KEYS} for one in volumes}
        return {
            "hostname": first.name,
            "subdomain": self.names.job,
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": common.grace_seconds,
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
            "securityContext": security | {"seccompProfile": {"type": "RuntimeDefault"}},
            "containers": [container],
            "volumes": list(sources.values()),
            **_given(optional),
        }


def _mount(pod: Object, secret: str, file: str) -> None:
    """Gives a pod the one file of a Secret."""
    folder = Path(file).parent
    pod["volumes"].append({"name": f"hpcrl-{folder.name}", "secret": {"secretName": secret}})
    pod["containers"][0]["volumeMounts"].append({"name": f"hpcrl-{folder.name}", "mountPath": str(folder)})


def _env_key(kind: str, index: int) -> str:
    return f"{kind}.{index}"  # a variable's name may have characters that a Secret's key may not


def _given(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value}


def _literal(text: str) -> str:
    """Escapes text in which Kubernetes would otherwise expand $(NAME)."""
    return text.replace("$", "$$")
