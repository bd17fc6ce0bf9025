"""Holds the transform, a pure function that makes a `Plan` from a config and the nodes at hand."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence

from hpcrl.config import Config
from hpcrl.core.errors import InputError
from hpcrl.placement.plan import Group, Node, Plan, Platform, Slot

_SLURM_CPUS_PER_RANK = 2  # one to learn, one for the sockets and their encryption


def groups_per_node(config: Config) -> int:
    return min(len(config.groups), (config.league and config.league.groups_per_node) or len(config.groups))


def _learner_nodes(config: Config) -> int:
    return config.learner.nodes * math.ceil(len(config.groups) / groups_per_node(config))


def hosts_wanted(config: Config, *, elastic: bool = False) -> list[str]:
    """Returns the nodes to ask Slurm for: those that the config names, and placeholders for the rest."""
    learners = config.learner.hosts or [f"<learner node {i}>" for i in range(_learner_nodes(config))]
    collectors = config.collector.hosts or [f"<collector node {i}>" for i in range(config.collector.nodes)]
    return list(dict.fromkeys(learners if elastic else learners + collectors))


def transform(config: Config, nodes: Sequence[Node], platform: Platform, *, elastic: bool = False) -> Plan:
    """Places every role. The coordinator goes on the first node. Elastic collectors get no node."""
    # A cluster's config must also run on a laptop, so one machine stands in for all of its nodes.
    if platform == "local":
        learner_nodes, collector_hosts = [nodes[0]] * _learner_nodes(config), [nodes[0].name]
    else:
        learner_nodes, collector_hosts = _divide(config, nodes, elastic)
    learners: list[Slot] = []
    gpus_taken: Counter[str] = Counter()
    for number, group in enumerate(config.groups):
        first = number // groups_per_node(config) * config.learner.nodes
        learners += _learners(
            config, group, learner_nodes[first : first + config.learner.nodes], platform, learners, gpus_taken
        )
    roles = [
        Slot(
            name="coordinator",
            kind="coordinator",
            host=nodes[0].name,
            port=_port(config, config.coordinator.port),
        ),
        *learners,
    ]
    hosts = itertools.cycle(collector_hosts)
    for index in range(config.collectors):
        host = None if elastic else next(hosts)
        cpus, group = config.collector.cpus, config.groups[index % len(config.groups)]
        roles.append(
            Slot(name=f"collector-{index}", kind="collector", host=host, cpus=cpus, group=group, index=index)
        )
    roles += _inference_servers(config, learner_nodes, platform, gpus_taken)
    if config.eval.every_steps is not None or config.league:  # the evaluator also plays league matches
        load = Counter({node.name: 0 for node in nodes})
        for slot in roles:
            if slot.host:
                load[slot.host] += slot.cpus
        host, gpu = min(load, key=load.__getitem__), None
        if config.simulates_on_gpu:  # it shares the last rank's, as the first rank has more to do
            host, gpu = str(learners[-1].host), learners[-1].gpu
        roles.append(Slot(name="evaluator", kind="evaluator", host=host, gpu=gpu))
    _refuse_port_clashes(config, roles)
    members = {group: [slot.name for slot in learners if slot.group == group] for group in config.groups}
    groups = [Group(group, ranks, aggregator=ranks[0]) for group, ranks in members.items()]
    return Plan(platform=platform, nodes=list(nodes), groups=groups, roles=roles)


def _divide(config: Config, nodes: Sequence[Node], elastic: bool) -> tuple[list[Node], list[str]]:
    """Returns the learners' nodes and the names of the collectors' nodes."""
    by_name = {node.name: node for node in nodes}
    named = [] if elastic else config.collector.hosts
    if missing := [host for host in config.learner.hosts + named if host not in by_name]:
        raise InputError(
            f"The config names {', '.join(missing)}, but the nodes at hand are {', '.join(by_name)}. "
            "Correct learner.hosts and collector.hosts."
        )
    wanted = _learner_nodes(config)
    for_groups = f", and the league's groups take {wanted} in all" * (wanted != config.learner.nodes)
    if len(config.learner.hosts or nodes) < wanted:
        raise InputError(
            f"learner.nodes is {config.learner.nodes}{for_groups}, but only "
            f"{len(config.learner.hosts or nodes)} are at hand. Lower it, or ask for more nodes."
        )
    preferred = sorted(nodes, key=lambda node: (node.name in named, not node.gpus))
    learners = [by_name[host] for host in config.learner.hosts] or preferred[:wanted]
    learners.sort(key=nodes.index)  # srun numbers tasks in the allocation's order
    spare = [node.name for node in nodes if node not in learners]
    return learners, named or spare or [node.name for node in learners]


def _learners(
    config: Config,
    group: str,
    nodes: Sequence[Node],
    platform: Platform,
    earlier: Sequence[Slot],
    gpus_taken: Counter[str],
) -> list[Slot]:
    """Places one group's ranks after the ranks in `earlier`, and adds their GPUs to `gpus_taken`."""
    settings = config.learner
    cpus = settings.cpus or _SLURM_CPUS_PER_RANK
    if platform == "local" and not settings.cpus:
        spare = nodes[0].cpus - config.collectors * config.collector.cpus
        cpus = max(1, spare // (settings.ranks * len(config.groups)))
    slots: list[Slot] = []
    placed = Counter(slot.host for slot in earlier)
    for node in nodes:
        gpus = settings.gpus_per_rank
        if gpus is None:
            gpus = int(node.gpus > 0 and settings.device != "cpu")
        ranks = placed[node.name] + settings.ranks_per_node
        if platform != "local" and gpus * ranks > node.gpus:
            fewer = "league.groups_per_node" if placed[node.name] else "learner.ranks_per_node"
            raise InputError(
                f"{ranks} ranks per node need {gpus * ranks} GPUs, but {node.name} has {node.gpus}. Lower "
                f"{fewer}, choose a partition with more GPUs, or set learner.gpus_per_rank=0."
            )
        for _ in range(settings.ranks_per_node):
            slots.append(
                Slot(
                    name=f"learner-{len(earlier) + len(slots)}",
                    kind="learner",
                    host=node.name,
                    port=_port(config, settings.port, placed[node.name]),
                    cpus=cpus,
                    gpu=gpus_taken[node.name] % node.gpus if gpus and node.gpus else None,
                    group=group,
                    index=len(slots),
                )
            )
            placed[node.name] += 1
            gpus_taken[node.name] += gpus
    return slots


def _inference_servers(
    config: Config, nodes: Sequence[Node], platform: Platform, gpus_taken: Counter[str]
) -> list[Slot]:
    """Places the inference servers on the learners' nodes in turn, each on the first free GPU there."""
    settings, slots = config.inference, []
    for index in range(settings.count * len(config.groups)):
        node = nodes[index % len(nodes)]
        if settings.gpus and platform != "local" and gpus_taken[node.name] >= node.gpus:
            raise InputError(
                f"inference.gpus asks for a GPU beside the learners', but {node.name} has only {node.gpus}. "
                "Lower learner.ranks_per_node or inference.count, or set inference.gpus=0."
            )
        slots.append(
            Slot(
                name=f"inference-{index}",
                kind="inference",
                host=node.name,
                port=_port(config, "auto"),
                cpus=settings.cpus,
                gpu=gpus_taken[node.name] % node.gpus if settings.gpus and node.gpus else None,
                group=config.groups[index % len(config.groups)],
                index=index,
            )
        )
        gpus_taken[node.name] += settings.gpus
    return slots


def gpus_wanted(config: Config) -> int:
    """Returns the number of GPUs that a learner node needs, judging by the config alone."""
    learner = config.learner
    ranks = (
        (learner.gpus_per_rank or learner.device == "cuda") * learner.ranks_per_node * groups_per_node(config)
    )
    return ranks + config.inference.gpus * math.ceil(
        config.inference.count * len(config.groups) / _learner_nodes(config)
    )


def _port(config: Config, setting: int | str, offset: int = 0) -> int | str:
    if isinstance(setting, int):
        return setting + offset
    return "{}-{}".format(*config.cluster.port_range) if config.cluster.port_range else "auto"


def _refuse_port_clashes(config: Config, roles: Sequence[Slot]) -> None:
    for (host, port), count in Counter((slot.host, slot.port) for slot in roles).items():
        if isinstance(port, int) and count > 1:
            raise InputError(
                f"Two roles would listen on {host}:{port}. Move coordinator.port or learner.port."
            )
        if isinstance(port, str) and config.cluster.port_range:
            low, high = config.cluster.port_range
            if count > high - low + 1:
                raise InputError(f"{count} roles on {host} need a port each. Widen cluster.port_range.")
