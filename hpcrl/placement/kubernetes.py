"""Holds the transform for Kubernetes, where a host is a pod's DNS name and every port is fixed."""

import re
import unicodedata
from collections import Counter

from msgspec.structs import replace

from hpcrl.config import Config
from hpcrl.core.errors import InputError
from hpcrl.placement.plan import Node, Plan, Slot
from hpcrl.placement.transform import transform

_PORTS = {"learner": 22271, "coordinator": 22273, "inference": 22274}
_FURTHER_RANKS = 22280
# A pod's name adds the run's id, a role, a generation, an attempt and an index, and may have 63 characters.
_NAME_LENGTH = 20


def object_name(name: str, run_id: str) -> str:
    """Returns the name of a run's Kubernetes objects, which is a valid DNS label for any run name."""
    letters = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode().lower()
    slug = "-".join(re.findall(r"[a-z0-9]+", letters))
    return f"{(slug if slug[:1].isalpha() else 'run-' + slug)[:_NAME_LENGTH].rstrip('-')}-{run_id[:6]}"


def transform_for_kubernetes(config: Config, name: str) -> Plan:
    """Returns a plan with a pod for each role, except that `learner.ranks_per_node` ranks share one.

    `name` is the name of the run's Service.
    """
    folded = transform(config, [Node("", 1)], "local")
    for kind in {"learner", "evaluator"} & {slot.kind for slot in folded.roles}:
        if config.simulates_on_gpu and config.kubernetes.pod(kind).gpus == 0:
            raise InputError(
                f"The env needs a GPU in the {kind}'s pod, as pods cannot share one. Leave out that pod's "
                "gpus=0. To do without an evaluator, set eval.every_steps=None."
            )
    roles = [_in_pod(slot, config, name) for slot in folded.roles]
    ports = Counter((slot.host, slot.port) for slot in roles)
    aggregator = config.kubernetes.aggregator_port
    if any(slot.kind == "learner" and slot.port == aggregator for slot in roles) or max(ports.values()) > 1:
        raise InputError("A rank would listen on kubernetes.aggregator_port. Move that, or learner.port.")
    nodes: dict[str, Node] = {}
    for slot in roles:
        node = nodes.get(host := str(slot.host), Node(host, 0))
        gpus = 0 if slot.gpu is None else _gpus_per_rank(config) if slot.kind == "learner" else 1
        nodes[host] = Node(host, node.cpus + slot.cpus, node.gpus + gpus)
    groups = [replace(group, aggregator_port=aggregator) for group in folded.groups]
    return Plan(platform="k8s", nodes=list(nodes.values()), groups=groups, roles=roles)


def _gpus_per_rank(config: Config) -> int:
    learner = config.learner
    if learner.gpus_per_rank is not None:
        return learner.gpus_per_rank
    requested = config.kubernetes.pod("learner").gpus or 0
    return max(requested // learner.ranks_per_node, int(learner.device == "cuda" or requested > 0))


def _in_pod(slot: Slot, config: Config, name: str) -> Slot:
    """Returns the slot with the host name, port and GPU that it has in its pod."""
    if slot.kind != "learner":
        given = {"coordinator": config.coordinator.port, "collector": config.kubernetes.collector_port}
        port = given.get(slot.kind, "auto")
        # Pods cannot share a GPU, so an evaluator that needs one gets its own.
        wants_gpu = {"inference": config.inference.gpus, "evaluator": config.simulates_on_gpu}
        gpu = 0 if wants_gpu.get(slot.kind) else None
        return replace(
            slot, host=f"{slot.name}.{name}", port=_PORTS.get(slot.kind) if port == "auto" else port, gpu=gpu
        )
    learner, gpus = config.learner, _gpus_per_rank(config)
    pod, local = divmod(slot.index, learner.ranks_per_node)
    usual = _FURTHER_RANKS + local - 1 if local else _PORTS["learner"]
    service = f"{name}-{slot.group}"
    return replace(
        slot,
        host=f"{service}-{pod}.{service}",
        port=usual if learner.port == "auto" else learner.port + local,
        cpus=learner.cpus or 2,
        gpu=local * gpus if gpus else None,
    )
