"""What `hpcrl check` and `hpcrl doctor` advise for GPUs."""

import re

import pytest

from builders import collector_for
from harness import DQN, PPO, TENSOR_PPO, configured
from hpcrl.checks.doctor.findings import Report
from hpcrl.checks.doctor.gradients import check_gradients
from hpcrl.checks.feeding import advice, feeding


@pytest.mark.parametrize(
    ("base", "appetite", "count", "key"),
    [
        (PPO, 1 / (2 / 64 * 0.002 + 2 / 5e6), 16, "algo.batch_steps"),
        (DQN | dict(algo=dict(name="dqn")), None, None, "algo.max_weights_age"),
    ],
    ids=["ppo", "dqn"],
)
def test_following_the_advice_keeps_every_collector_and_the_gpu_busy(base, appetite, count, key):
    config = configured(base)
    spec, speed = collector_for(config).envs.spec, 1000 if count else 100
    estimate, wanted, *_, pointer = advice(config, spec, speed)
    if count:
        assert f"would take about {appetite:,.0f}, assuming" in estimate
        assert f"collector.count={count}," in wanted
    assert (key in wanted, "learner.envs" in pointer) == (True, True)
    sections = {}
    for section, name, value in re.findall(r"(\w+)\.(\w+)=(\d+)", wanted):
        sections.setdefault(section, {})[name] = int(value)
    followed = configured(base, **sections)
    assert followed.turn_taking is None
    assert advice(followed, spec, speed)[1:] == [
        f"the {followed.collector.count} collector(s) should keep one GPU busy"
    ]


def test_advice_is_for_runs_with_collectors_that_may_use_a_gpu():
    assert re.match(r"a collector makes about [1-9][\d,]* steps/s", next(feeding(configured(PPO)))[1])
    assert list(feeding(configured(PPO, learner=dict(device="cpu")))) == []
    assert list(feeding(configured(TENSOR_PPO))) == []
    ((_, text),) = feeding(configured(TENSOR_PPO, learner=dict(envs=0)))
    assert "set learner.envs" in text


@pytest.mark.parametrize(
    ("times", "allreduce", "cuda_aware"),
    [
        (dict(host=5, direct=2, nccl=1), "nccl", "auto"),
        (dict(host=5, direct=1, nccl=2), "mpi", "auto"),
        (dict(host=5, direct=9), "mpi", False),
        (dict(host=5, nccl=1), "nccl", False),
    ],
)
def test_the_doctor_keeps_the_fastest_way_that_works(times, allreduce, cuda_aware):
    def time_sums(way):
        if way not in times:
            return [], "was killed by SIGSEGV"
        return [dict(correct=True, milliseconds=one) for one in (0.1, times[way])], ""

    check_gradients(report := Report(profile=dict(cluster=dict(mpi="pmix"))), time_sums)
    assert report.profile["cluster"] == dict(mpi="pmix", allreduce=allreduce, cuda_aware_mpi=cuda_aware)
    assert report.passed
