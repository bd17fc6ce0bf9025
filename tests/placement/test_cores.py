"""The choice of each role's CPUs, on the layouts that the centres publish."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness import PPO
from hpcrl.config.validation import validate
from hpcrl.placement import Node, Plan, Share, Slot
from hpcrl.placement.cores import Topology, choose_cpus, choose_cpus_alone
from hpcrl.placement.sharing import transform_in_slot
from hpcrl.roles.binding import format_cpus, parse_cpus


def node(cores, near, siblings=None):
    """`siblings` is how far the number of a core's second thread is from that of its first."""
    threads = [0, siblings] if siblings else [0]
    cpus = [core + thread for core in parse_cpus(cores) for thread in threads]
    return Topology(cpus, list(map(parse_cpus, near)), len(threads))


# LUMI-G is the same. Two GPUs share a domain, and the first of every eight cores is the system's.
FRONTIER = node(
    "1-7,9-15,17-23,25-31,33-39,41-47,49-55,57-63",
    [one for one in ("48-63,112-127", "16-31,80-95", "0-15,64-79", "32-47,96-111") for _ in range(2)],
)
PERLMUTTER = node("0-63", ["48-63,112-127", "32-47,96-111", "16-31,80-95", "0-15,64-79"], 64)
ALPS = node("0-287", ["0-71", "72-143", "144-215", "216-287"])
JUWELS = node("0-47", ["18-23,66-71", "6-11,54-59", "42-47,90-95", "30-35,78-83"], 48)


def planned(topology, ranks=1, share=Share(), **sections):  # noqa: B008
    learner = dict(ranks_per_node=ranks, **sections.pop("learner", {}))
    config = validate(PPO | dict(learner=learner, collector=dict(count=ranks)) | sections)
    return transform_in_slot(config, [Node("a", len(topology.cpus), len(topology.near))], "slurm", share)


def chosen(plan, topology, kind, workers=0):
    slots = [slot for slot in plan.roles if slot.kind == kind]
    return [format_cpus(choose_cpus(plan, slot, topology, workers)) for slot in slots]


@pytest.mark.parametrize(
    ("topology", "ranks", "collectors"),
    [
        (
            FRONTIER,
            ["49-55", "57-63", "17-23", "25-31", "1-7", "9-15", "33-39", "41-47"],
            "3-7,11-15,19-23,27-31,35-39,43-47,51-55,59-63",
        ),
        (
            PERLMUTTER,
            ["48-63,112-127", "32-47,96-111", "16-31,80-95", "0-15,64-79"],
            "2-15,18-31,34-47,50-63,66-79,82-95,98-111,114-127",
        ),
        (ALPS, ["0-71", "72-143", "144-215", "216-287"], "2-71,74-143,146-215,218-287"),
        (
            JUWELS,
            ["18-23,66-71", "6-11,54-59", "42-47,90-95", "30-35,78-83"],
            "0-5,8-17,20-29,32-41,44-53,56-65,68-77,80-89,92-95",
        ),
    ],
    ids=["frontier", "perlmutter", "alps", "juwels"],
)
def test_a_full_node_is_bound_as_its_manual_advises(topology, ranks, collectors):
    plan = planned(topology, len(ranks))
    assert chosen(plan, topology, "learner") == ranks
    assert set(chosen(plan, topology, "collector")) == {collectors}


def test_packed_runs_get_the_shares_near_their_gpus():
    plans = [planned(FRONTIER, share=Share(index, 8)) for index in range(8)]
    assert [chosen(plan, FRONTIER, "learner")[0] for plan in plans] == [
        "49-55", "57-63", "17-23", "25-31", "1-7", "9-15", "33-39", "41-47",
    ]  # fmt: skip
    assert chosen(plans[2], FRONTIER, "collector") == ["19-23"]


def test_runs_on_one_gpu_divide_the_job_evenly_and_never_split_a_core():
    job = node("48-63", ["48-63,112-127"], 64)
    shares = [chosen(planned(job, share=Share(index, 2)), job, "learner")[0] for index in range(2)]
    assert shares == ["48-55,112-119", "56-63,120-127"]


def test_an_inference_server_is_placed_like_a_rank():
    plan = planned(FRONTIER, learner=dict(cpus=4), inference=dict(count=1, gpus=1))
    assert chosen(plan, FRONTIER, "learner") + chosen(plan, FRONTIER, "inference") == ["49-55", "57-63"]


def test_an_evaluator_with_a_gpu_stays_near_it_and_takes_nothing_from_the_rank():
    plan = planned(ALPS, 2)
    plan.roles.append(Slot(name="evaluator", kind="evaluator", host="a", gpu=1))
    assert chosen(plan, ALPS, "learner")[1] == "72-143"
    assert chosen(plan, ALPS, "evaluator")[-1] == "74-143"


def test_a_rank_that_needs_more_than_its_domain_gets_cpus_that_are_near_no_gpu():
    plan = planned(JUWELS, 2, learner=dict(cpus=16))
    assert chosen(plan, JUWELS, "learner") == ["0-1,18-23,48-49,66-71", "2-3,6-11,50-51,54-59"]


@pytest.mark.parametrize(
    ("cores", "expected"), [("1-7", "1-7"), ("1-6,49", "1-3,49"), ("1-2,49-53", "49-53"), ("49", "49")]
)
def test_a_job_on_a_shared_node_may_have_few_cpus_near_its_gpu(cores, expected):
    job = node(cores, ["48-63"])
    assert chosen(planned(job), job, "learner") == [expected]


@pytest.mark.parametrize(
    ("cores", "workers", "expected"), [("0-4", 0, "0-4"), ("0-7", 6, "2-7"), ("0-7", 7, "0-7")]
)
def test_collectors_leave_a_ranks_cpus_only_where_there_is_room(cores, workers, expected):
    job = node(cores, ["0-63"])
    assert chosen(planned(job), job, "collector", workers) == [expected]


@pytest.mark.parametrize(("cpus", "expected"), [(3, "6-11,54-59"), (4, "0-95")])
def test_a_rank_that_sees_one_gpu_takes_its_domain_if_all_ranks_would_fit_there(cpus, expected):
    plan = planned(JUWELS, 4, learner=dict(cpus=cpus))
    assert (
        format_cpus(choose_cpus_alone(plan, plan.slot("learner-1"), JUWELS.cpus, JUWELS.near[1])) == expected
    )


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(
    cpus=st.lists(st.integers(0, 47), min_size=1, max_size=48, unique=True).map(sorted),
    domains=st.lists(st.sampled_from(["0-11", "12-23", "24-47", "0-47", "6-17", ""]), min_size=1, max_size=8),
    needs=st.lists(st.integers(1, 6), min_size=1, max_size=4),
    busy=st.integers(1, 12),
    runs=st.integers(1, 4),
)
def test_every_role_gets_what_it_was_planned_and_no_two_ranks_or_runs_meet(cpus, domains, needs, busy, runs):
    topology, needs = Topology(cpus, list(map(parse_cpus, domains))), needs[: len(domains)]
    even, of_runs = len(cpus) // runs, []
    for run in range(runs):
        roles = [
            Slot(
                name=f"learner-{i}",
                kind="learner",
                host="a",
                cpus=need,
                gpu=(run * len(needs) + i) % len(domains),
            )
            for i, need in enumerate(needs)
        ]
        roles.append(Slot(name="collector-0", kind="collector", host="a", cpus=busy))
        plan = Plan(platform="slurm", nodes=[], groups=[], roles=roles, share=Share(run, runs))
        *ranks, collector = every = [set(choose_cpus(plan, slot, topology)) for slot in roles]
        of_runs.append(set().union(*every))
        assert of_runs[-1] <= set(cpus)
        assert all(len(its) >= max(1, min(slot.cpus, even)) for its, slot in zip(every, roles, strict=True))
        assert 3 * len(collector) >= 2 * even
        if sum(needs) <= even:
            assert not any(one & other for one, other in itertools.combinations(ranks, 2))
    if even:
        assert not any(one & other for one, other in itertools.combinations(of_runs, 2))
