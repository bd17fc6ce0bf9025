import re
from collections import Counter

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness import DQN, KUHN, PPO, configured
from hpcrl import InputError
from hpcrl.placement import Node, Plan, transform
from hpcrl.placement.kubernetes import object_name, transform_for_kubernetes
from hpcrl.runtime.devices import gpu_ordinal
from hpcrl.store.identity import Identity, KubernetesPlace, Launch
from k8s_adapter.bundle import Bundle, Label

NODES = [Node("cpu1", 8), Node("gpu1", 8, 2), Node("gpu2", 8, 2)]


@given(
    nodes=st.integers(1, 4),
    ranks=st.integers(1, 4),
    spare=st.integers(0, 3),
    collectors=st.integers(1, 20),
    port=st.sampled_from(["auto", 30000]),
    elastic=st.booleans(),
)
def test_every_role_gets_a_place_of_its_own(nodes, ranks, spare, collectors, port, elastic):
    config = configured(
        DQN, learner=dict(nodes=nodes, ranks_per_node=ranks, port=port), collector=dict(count=collectors)
    )
    at_hand = [Node(f"c{i}", 8) for i in range(spare)] + [Node(f"g{i}", 8, 4) for i in range(nodes)]
    plan = transform(config, at_hand, "slurm", elastic=elastic)

    learners = [plan.slot(name) for name in plan.groups[0].ranks]
    assert [slot.index for slot in learners] == list(range(nodes * ranks))
    assert plan.groups[0].aggregator == learners[0].name
    assert len({(slot.host, slot.gpu) for slot in learners if slot.gpu is not None}) == len(learners)
    assert port == "auto" or len({(slot.host, slot.port) for slot in learners}) == len(learners)
    load = Counter(slot.host for slot in plan.roles if slot.kind == "collector")
    assert load.total() == collectors
    assert max(load.values()) - min(load.values()) <= 1
    assert all(host is None if elastic else host[0] == ("c" if spare else "g") for host in load)
    assert msgspec.json.decode(msgspec.json.encode(plan), type=Plan) == plan


def test_named_hosts_and_a_port_range_are_followed():
    config = configured(
        DQN,
        learner=dict(hosts=["gpu2"]),
        collector=dict(count=2, hosts=["gpu1"]),
        cluster=dict(port_range=[40000, 40010]),
    )
    assert [(slot.name, slot.host, slot.port) for slot in transform(config, NODES, "slurm").roles] == [
        ("coordinator", "cpu1", "40000-40010"),
        ("learner-0", "gpu2", "40000-40010"),
        ("collector-0", "gpu1", None),
        ("collector-1", "gpu1", None),
    ]


def test_a_cluster_config_folds_onto_one_machine():
    config = configured(DQN, learner=dict(nodes=2, ranks_per_node=2, hosts=["a", "b"], port=30000))
    learners = transform(config, [Node("laptop", 9)], "local").units()[0].slots
    assert [(s.host, s.port, s.cpus, s.gpu) for s in learners] == [
        ("laptop", 30000 + i, 2, None) for i in range(4)
    ]


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        (dict(learner=dict(hosts=["gpu9"])), "names gpu9"),
        (dict(learner=dict(nodes=4)), "only 3 are at hand"),
        (dict(learner=dict(ranks_per_node=3)), "need 3 GPUs"),
        (dict(learner=dict(hosts=["cpu1"], port=30000), coordinator=dict(port=30000)), "cpu1:30000"),
        (dict(learner=dict(ranks_per_node=2), cluster=dict(port_range=[30000, 30000])), "Widen"),
    ],
)
def test_what_cannot_be_placed_is_refused(sections, message):
    with pytest.raises(InputError, match=message):
        transform(configured(DQN, **sections), NODES, "slurm")


def test_a_rank_finds_its_gpu_whether_it_sees_one_or_all():
    assert [gpu_ordinal(planned, visible=4) for planned in range(4)] == [0, 1, 2, 3]
    assert [gpu_ordinal(planned, visible=1) for planned in range(4)] == [0, 0, 0, 0]


@given(st.text(min_size=1, max_size=100), st.integers(1, 3), st.integers(1, 9))
def test_on_kubernetes_any_name_gives_valid_hosts_with_fixed_ports(name, nodes, ranks):
    config = configured(
        PPO, algo=dict(batch_steps=1024), learner=dict(nodes=nodes, ranks_per_node=ranks, gpus_per_rank=1)
    )
    plan = transform_for_kubernetes(config, object_name(name, "0123456789ab"))
    assert all(
        re.fullmatch(r"[a-z]([-a-z0-9]{0,40}[a-z0-9])?", label)
        for slot in plan.roles
        for label in slot.host.split(".")
    )
    assert [slot.port for slot in plan.roles] == [
        22273,
        *[22271, *range(22280, 22279 + ranks)] * nodes,
        22270,
    ]
    assert (plan.groups[0].aggregator_port, sum(node.gpus for node in plan.nodes)) == (22272, nodes * ranks)


def test_a_leagues_groups_and_servers_share_nodes_but_not_gpus():
    settings = dict(matchmaker="population", roles=["main"] * 4, groups=4, groups_per_node=2)
    config = configured(
        KUHN, league=settings, learner=dict(ranks_per_node=2), inference=dict(count=1, gpus=1)
    )
    plan = transform(config, [Node("a", 32, 6), Node("b", 32, 6)], "slurm")
    assert len({(slot.host, slot.gpu) for slot in plan.roles if slot.gpu is not None}) == 12
    assert [unit.hosts for unit in plan.units() if unit.kind == "learner"] == [["a"], ["a"], ["b"], ["b"]]
    assert [plan.unit(f"collector-{index}").group for index in (0, 3, 4)] == ["main", "group4", "main"]
    with pytest.raises(InputError, match=r"Lower league\.groups_per_node"):
        transform(config, [Node("a", 32, 3), Node("b", 32, 3)], "slurm")


def test_a_stand_in_never_restarts_a_run_whose_checkpoints_are_missing_from_the_claim(tmp_path):
    place = KubernetesPlace(name="run-abc", namespace=None, context=None)
    label = Label(
        Identity(id="abc", launch=Launch(cwd="/", kubernetes=place)), "/laptop/run", None, continues=True
    )
    with pytest.raises(InputError, match="no hpcrl/run-abc"):
        Bundle(label, {}).locate(tmp_path)
