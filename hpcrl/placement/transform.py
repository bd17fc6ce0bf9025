"""The config transform: a pure function from a config and the nodes at hand to a Plan."""

import itertools
from collections import Counter
from collections.abc import Sequence

from hpcrl.config import Config
from hpcrl.errors import InputError
from hpcrl.placement.plan import MAIN_GROUP, Group, Node, Plan, Platform, Slot

_SLURM_CPUS_PER_RANK = 2  # one to learn, one for the sockets and their encryption


def hosts_wanted(config: Config, *, elastic: bool = False) -> list[str]:
    """The nodes to ask Slurm for: those that the config names, and stand-ins for the rest."""
    learners = config.learner.hosts or [f"<learner node {i}>" for i in range(config.learner.nodes)]
    collectors = config.collector.hosts or [f"<collector node {i}>" for i in range(config.collector.nodes)]
    return list(dict.fromkeys(learners if elastic else learners + collectors))


def transform(config: Config, nodes: Sequence[Node], platform: Platform, *, elastic: bool = False) -> Plan:
    """Places every role. The coordinator goes on the first node. Elastic collectors get no node."""
    if platform == "local":  # the same file must run on a laptop, so its nodes fold into one
        learner_nodes, collector_hosts = [nodes[0]] * config.learner.nodes, [nodes[0].name]
    else:
        learner_nodes, collector_hosts = _divide(config, nodes, elastic)
    learners = _learners(config, learner_nodes, platform)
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
    for index in range(config.collector.count):
        host = None if elastic else next(hosts)
        cpus = config.collector.cpus
        roles.append(Slot(name=f"collector-{index}", kind="collector", host=host, cpus=cpus, index=index))
    if config.eval.every_steps is not None:
        load = Counter({node.name: 0 for node in nodes})
        for slot in roles:
            if slot.host:
                load[slot.host] += slot.cpus
        roles.append(Slot(name="evaluator", kind="evaluator", host=min(load, key=load.__getitem__)))
    _refuse_port_clashes(config, roles)
    group = Group(MAIN_GROUP, ranks=[slot.name for slot in learners], aggregator=learners[0].name)
    return Plan(platform=platform, nodes=list(nodes), groups=[group], roles=roles)


def _divide(config: Config, nodes: Sequence[Node], elastic: bool) -> tuple[list[Node], list[str]]:
    """The learners' nodes, and the names of the collectors'."""
    by_name = {node.name: node for node in nodes}
    named = [] if elastic else config.collector.hosts
    if missing := [host for host in config.learner.hosts + named if host not in by_name]:
        raise InputError(
            f"The config names {', '.join(missing)}, but the nodes at hand are {', '.join(by_name)}. "
            "Correct learner.hosts and collector.hosts."
        )
    if len(nodes) < config.learner.nodes:
        raise InputError(
            f"learner.nodes is {config.learner.nodes}, but only {len(nodes)} are at hand. "
            "Lower it, or ask for more nodes."
        )
    preferred = sorted(nodes, key=lambda node: (node.name in named, not node.gpus))
    learners = [by_name[host] for host in config.learner.hosts] or preferred[: config.learner.nodes]
    learners.sort(key=nodes.index)  # srun numbers tasks in the allocation's order
    spare = [node.name for node in nodes if node not in learners]
    return learners, named or spare or [node.name for node in learners]


def _learners(config: Config, nodes: Sequence[Node], platform: Platform) -> list[Slot]:
    settings = config.learner
    cpus = settings.cpus or _SLURM_CPUS_PER_RANK
    if platform == "local" and not settings.cpus:
        spare = nodes[0].cpus - config.collector.count * config.collector.cpus
        cpus = max(1, spare // settings.ranks)
    slots: list[Slot] = []
    placed: Counter[str] = Counter()
    for node in nodes:
        gpus = settings.gpus_per_rank
        if gpus is None:
            gpus = int(node.gpus > 0 and settings.device != "cpu")
        if platform != "local" and gpus * settings.ranks_per_node > node.gpus:
            raise InputError(
                f"{settings.ranks_per_node} ranks per node need {gpus * settings.ranks_per_node} GPUs, but "
                f"{node.name} has {node.gpus}. Lower learner.ranks_per_node, choose a partition with more "
                "GPUs, or set learner.gpus_per_rank=0."
            )
        for _ in range(settings.ranks_per_node):
            local, rank = placed[node.name], len(slots)
            placed[node.name] += 1
            slots.append(
                Slot(
                    name=f"learner-{rank}",
                    kind="learner",
                    host=node.name,
                    port=_port(config, settings.port, local),
                    cpus=cpus,
                    gpu=local * gpus % node.gpus if gpus and node.gpus else None,
                    index=rank,
                )
            )
    return slots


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
