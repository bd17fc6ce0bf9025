from collections import Counter

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from harness import DQN, PPO, configured
from hpcrl.comm.messages import Weights
from hpcrl.replay import PackedUnrolls
from hpcrl.runtime.learner.lease_table import LeaseTable


def unrolls(lease, version=None):
    versions = np.full(lease.unrolls, lease.version if version is None else version)
    return PackedUnrolls({}, {"position": np.zeros((lease.unrolls, 1))}, {"version": versions})


def opened(config, collectors, *, rank=0, ranks=1, in_order=False):
    table = LeaseTable(config, rank, ranks, in_order=in_order)
    for collector in range(collectors):
        table.greet(collector, is_new=True)
    table.request(Weights(0, b""), 0)
    return table


@given(
    lag=st.sampled_from([0, 1, 3, None]),
    envs=st.integers(1, 12),
    collectors=st.integers(1, 5),
    ranks=st.integers(1, 3),
    random=st.randoms(use_true_random=True),
)
def test_batches_are_exact_and_fresh_though_leases_are_lost_late_or_doubled(
    lag, envs, collectors, ranks, random
):
    base = DQN if lag is None else PPO | dict(algo=PPO["algo"] | dict(max_lag=lag))
    config = configured(base, collector=dict(envs=envs, count=collectors))
    table, share = opened(config, collectors, ranks=ranks), -(-config.algo.cadence(ranks).unrolls // ranks)
    travelling, accepted, iteration = [], 0, 0
    for tick in range(100_000):
        now = 0.5 * tick**1.5
        travelling += table.grants(now)
        random.shuffle(travelling)
        if travelling and random.random() < 0.8:
            collector, lease = travelling[-1] if random.random() < 0.1 else travelling.pop()
            if random.random() < 0.9:
                accepted += lease.unrolls * table.deliver(collector, lease.number, unrolls(lease), now)
        else:
            table.greet(random.randrange(collectors), is_new=False)
        ahead = config.cadence_for(ranks).max_lag
        assert accepted <= (iteration + 1 + ahead) * share
        if table.is_ready():
            parts, _ = table.take()
            assert sum(map(len, parts)) == share
            assert all(part.origin["version"].min() >= iteration - ahead for part in parts)
            if (iteration := iteration + 1) == 8:
                break
            table.request(Weights(iteration, b""), 0)
    assert iteration == 8


def test_a_silent_collectors_lease_goes_to_another_and_only_one_delivery_counts():
    table = opened(configured(PPO, algo=dict(max_lag=0)), 2)
    (quick, first), (silent, second) = table.grants(0.0)
    assert table.deliver(quick, first.number, unrolls(first), 0.1)
    assert list(table.grants(1.0)) == []
    assert list(table.grants(3.0)) == [(quick, second)]
    assert table.deliver(quick, second.number, unrolls(second), 3.1)
    assert not table.deliver(silent, second.number, unrolls(second), 3.2)


def test_unrolls_of_older_weights_than_the_lease_allows_are_dropped():
    table = LeaseTable(configured(PPO), 0, 1, in_order=False)
    table.greet(0, is_new=True)
    table.request(Weights(40, b""), 0)
    _, lease = next(table.grants(0.0))
    assert not table.deliver(0, lease.number, unrolls(lease, version=39), 0.1)


def test_ranks_that_never_confer_spread_an_iteration_over_all_collectors():
    config = configured(PPO, algo=dict(max_lag=0), collector=dict(count=8, envs=1))
    holders = Counter(
        who for rank in range(4) for who, _ in opened(config, 8, rank=rank, ranks=4).grants(0.0)
    )
    assert holders == Counter(range(8))


def test_in_order_a_lease_waits_for_its_own_collector_and_keeps_its_weights():
    table = opened(configured(PPO, algo=dict(max_lag=1), collector=dict(count=2)), 1, in_order=True)
    assert [(who, lease.number, lease.turn) for who, lease in table.grants(0.0)] == [(0, 0, 0), (0, 2, 1)]
    table.request(Weights(5, b"later"), 0)
    table.greet(1, is_new=True)
    assert [(who, lease.version) for who, lease in table.grants(1e9)] == [(1, 0), (1, 0)]
    assert table.weights(0).version == 0


def test_no_lease_reaches_past_the_steps_that_are_left():
    table = LeaseTable(configured(PPO, algo=dict(max_lag=3), collector=dict(envs=8)), 0, 1, in_order=False)
    for collector in range(4):
        table.greet(collector, is_new=True)
    table.request(Weights(0, b"", steps_left=129), 1000)
    assert [lease.env_steps for _, lease in table.grants(0.0)] == [1000, 1128]
