"""Holds the code that builds a run's Kubernetes objects, as dicts, from its config and plan."""

import base64
import signal
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hpcrl.config import Config
from hpcrl.placement import Plan, Slot, Unit
from hpcrl.platforms.child_process import python_module
from hpcrl.store.rundir import SECRET_VARIABLE
from k8s_adapter.api import Object

RUN_LABEL = "hpcrl/run"
KIND_LABEL = "hpcrl/kind"
START_LABEL = "hpcrl/start"  # names one attempt of a unit
PACKING_LABEL = "hpcrl/packing"  # names the Jobs that the runs of a sweep or a search share
GOES_ON = 75  # the exit status that makes a Job start another pod

CLAIM = "/hpcrl/claim"
BUNDLE = "/hpcrl/bundle/run.tar.gz"
_SECRET = "/hpcrl/secret"
_MOUNT_KEYS = ("mountPath", "subPath", "readOnly")
ONLY_NODE = "HPCRL_ONLY_NODE"  # the variable that gives a coordinator the node on which to keep its workers
# How often a coordinator's pod may fail before hpcrl has run in one. The first that runs lifts the limit.
_FIRST_BACKOFF_LIMIT = 1
_VERSIONS = {
    "Job": "batch/v1",
    "Role": "rbac.authorization.k8s.io/v1",
    "RoleBinding": "rbac.authorization.k8s.io/v1",
}


def status_name(name: str) -> str:
    """Returns the name of the ConfigMap that carries the run's status out and requests in."""
    return f"{name}-status"


@dataclass(frozen=True)
class Manifests:
    """A builder of the Kubernetes objects of one run."""

    config: Config
    plan: Plan
    name: str
    namespace: str | None
    needs_one_node: bool = False  # the claim is ReadWriteOnce, so the coordinator must keep the pods together
    only_node: str | None = None  # for the workers
    bad_nodes: Sequence[str] = ()

    def of_run(self, bundle: bytes, secret: bytes) -> list[Object]:
        """Returns the objects that `submit` creates. The last, the coordinator's Job, starts the run."""
        name = self.name
        rules = [
            {"apiGroups": ["batch"], "resources": ["jobs"], "verbs": ["create", "list", "delete"]},
            {
                "apiGroups": ["batch"],
                "resources": ["jobs"],
                "resourceNames": [name],
                "verbs": ["get", "patch"],
            },
            {"apiGroups": [""], "resources": ["services"], "verbs": ["create", "list", "delete"]},
            {"apiGroups": [""], "resources": ["pods"], "verbs": ["list", "watch", "delete"]},
            {"apiGroups": [""], "resources": ["events"], "verbs": ["list"]},
            {
                "apiGroups": [""],
                "resources": ["configmaps"],
                "resourceNames": [status_name(self.name)],
                "verbs": ["get", "patch"],
            },
        ]
        return [
            self._object("ServiceAccount", name),
            self._object("Role", name, rules=rules),
            self._object(
                "RoleBinding",
                name,
                roleRef={"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": name},
                subjects=[{"kind": "ServiceAccount", "name": name}],
            ),
            self._secret(name, {"secret": secret}),
            self._secret(f"{name}-bundle", {"run.tar.gz": bundle}),
            *self.env_secrets(),
            self._object("ConfigMap", status_name(name), data={}),
            self._service(name, {RUN_LABEL: name}),
            self._coordinator(),
        ]

    def env_secrets(self) -> list[Object]:
        """Returns the Secret with the values of kubernetes.env, if any. More people can read a Job."""
        values = {
            _env_key(kind, index): value.encode()
            for kind in dict.fromkeys(slot.kind for slot in self.plan.roles)
            for index, value in enumerate(self._env(kind).values())
        }
        return [self._secret(f"{self.name}-env", values)] if values else []

    def _env(self, kind: str) -> dict[str, str]:
        return self.config.kubernetes.pod(kind).env or {}

    def _variables(self, kind: str, defaults: dict[str, str]) -> list[Object]:
        """Returns a container's `env`, in which the config's own variables refer to `env_secrets`."""
        variables: dict[str, Object] = {name: {"value": value} for name, value in defaults.items()}
        for index, name in enumerate(self._env(kind)):
            reference = {"name": f"{self.name}-env", "key": _env_key(kind, index)}
            variables[name] = {"valueFrom": {"secretKeyRef": reference}}
        return [{"name": name, **source} for name, source in variables.items()]

    def _secret(self, name: str, values: dict[str, bytes]) -> Object:
        data = {key: base64.b64encode(value).decode() for key, value in values.items()}
        return self._object("Secret", name, data=data)

    def _coordinator(self) -> Object:
        pod = self._pod([self.plan.slot("coordinator")], "k8s_adapter.keeper", [])
        pod |= {"serviceAccountName": self.name, "automountServiceAccountToken": True}
        pod["volumes"].append({"name": "hpcrl-bundle", "secret": {"secretName": f"{self.name}-bundle"}})
        container = pod["containers"][0]
        container["volumeMounts"].append({"name": "hpcrl-bundle", "mountPath": BUNDLE.rpartition("/")[0]})
        fields = {
            "HPCRL_NAMESPACE": "metadata.namespace",
            "HPCRL_JOB_UID": "metadata.labels['controller-uid']",
        }
        if self.needs_one_node:  # then the coordinator must choose a node that suits the learners
            fields[ONLY_NODE], learner = "spec.nodeName", self.config.kubernetes.pod("learner")
            pod |= _given({"nodeSelector": learner.node_selector, "tolerations": learner.tolerations})
        container["env"] += [
            {"name": variable, "valueFrom": {"fieldRef": {"fieldPath": path}}}
            for variable, path in fields.items()
        ]
        spec = {
            "backoffLimit": _FIRST_BACKOFF_LIMIT,
            # A pod on a lost node never fails, so its successor cannot wait for that. This rules out a
            # podFailurePolicy.
            "podReplacementPolicy": "TerminatingOrFailed",
            "template": {
                "metadata": {"labels": {RUN_LABEL: self.name, KIND_LABEL: "coordinator"}},
                "spec": pod,
            },
            **({"ttlSecondsAfterFinished": 0} if self.config.kubernetes.cleanup == "all" else {}),
        }
        return self._object("Job", self.name, {KIND_LABEL: "coordinator"}, spec=spec)

    def shared_job(self, packing: str, arguments: Sequence[object]) -> Object:
        """Returns a Job whose one pod trains several runs. The pod is a learner's, with no API token."""
        labels = {RUN_LABEL: self.name, KIND_LABEL: "coordinator", PACKING_LABEL: packing}
        pod = self._pod([self.plan.slot("learner-0")], "k8s_adapter.shared_pod", arguments, secret=False)
        if self.needs_one_node:
            near = {
                "labelSelector": {"matchLabels": {PACKING_LABEL: packing}},
                "topologyKey": "kubernetes.io/hostname",
            }
            pod["affinity"] = {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [near]}}
        ended_from_outside = [GOES_ON, 128 + signal.SIGKILL, 128 + signal.SIGTERM]
        rules = [
            {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
            {"action": "Ignore", "onExitCodes": {"operator": "In", "values": ended_from_outside}},
        ]
        spec = {
            "backoffLimit": _FIRST_BACKOFF_LIMIT,
            "podFailurePolicy": {"rules": rules},
            "template": {"metadata": {"labels": labels}, "spec": pod},
            **({"ttlSecondsAfterFinished": 0} if self.config.kubernetes.cleanup == "all" else {}),
        }
        return self._object("Job", self.name, labels, spec=spec)

    def start_name(self, unit: Unit, generation: int, attempt: int) -> str:
        """Returns the name of the objects of one attempt, which is also their `START_LABEL`."""
        return f"{self.name}-{unit.group if unit.kind == 'learner' else unit.name}-{generation}-{attempt}"

    def of_unit(self, unit: Unit, run_path: str, generation: int, attempt: int) -> list[Object]:
        """Returns the objects of one attempt: a Job, and for learners a Service.

        A drain refuses pods that no Job controls. Kubernetes is told not to restart them, because its
        back-off would grow to minutes.
        """
        name = self.start_name(unit, generation, attempt)
        arguments = [run_path, unit.name, generation, attempt]
        labels = {RUN_LABEL: self.name, KIND_LABEL: unit.kind, START_LABEL: name}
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
        rules = [("In", self.only_node)] if self.only_node else [("NotIn", node) for node in self.bad_nodes]
        fields = [
            {"key": "metadata.name", "operator": operator, "values": [node]} for operator, node in rules
        ]
        required = {"nodeSelectorTerms": [{"matchFields": fields}]}
        return {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}} if rules else {}

    def _object(self, kind: str, name: str, labels: dict[str, str] | None = None, **body: Any) -> Object:
        metadata = {
            "name": name,
            **({"namespace": self.namespace} if self.namespace else {}),
            "labels": {"app.kubernetes.io/name": "hpcrl", RUN_LABEL: self.name, **(labels or {})},
        }
        return {"apiVersion": _VERSIONS.get(kind, "v1"), "kind": kind, "metadata": metadata, **body}

    def _service(self, name: str, labels: dict[str, str]) -> Object:
        spec = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": dict(labels)}
        return self._object("Service", name, labels, spec=spec)

    def _pod(
        self, slots: Sequence[Slot], module: str, arguments: Sequence[object], *, secret: bool = True
    ) -> Object:
        """Returns the spec of a pod that holds the slots and runs `python -m module`.

        Without `secret`, it reads each run's secret from the claim.
        """
        common, first = self.config.kubernetes, slots[0]
        settings = common.pod(first.kind)
        planned = next(node.gpus for node in self.plan.nodes if node.name == first.host)
        gpus = planned if settings.gpus is None else settings.gpus
        limits = _given({"memory": settings.memory, "nvidia.com/gpu": str(gpus) if gpus else None})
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
                [{"name": "hpcrl-secret", "mountPath": _SECRET, "secret": {"secretName": self.name}}]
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
            "subdomain": self.name,
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": common.grace_seconds,
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
            "securityContext": security | {"seccompProfile": {"type": "RuntimeDefault"}},
            "containers": [container],
            "volumes": list(sources.values()),
            **_given(optional),
        }


def _env_key(kind: str, index: int) -> str:
    return f"{kind}.{index}"  # a variable's name may have characters that a Secret's key may not


def _given(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value}


def _literal(text: str) -> str:
    """Escapes text in which Kubernetes would otherwise expand $(NAME)."""
    return text.replace("$", "$$")
