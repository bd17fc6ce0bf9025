"""A collector's side of the data path, with a clock and ranks that the test controls."""

import pytest

from builders import collector_for, lease_of
from harness import PPO, configured
from hpcrl.comm.messages import Delivery, Goodbye, Hello, Orders, Snapshot, WantSnapshot, WantWeights, Weights
from hpcrl.placement import Slot
from hpcrl.runtime.collector.learner_client import LearnerClient
from hpcrl.runtime.coordinator_client import AttemptOver, CoordinatorClient
from hpcrl.store import weights

PATIENCE = 15


class Ranks:
    """Two ranks. Waiting for them moves the clock."""

    def __init__(self, **orders):
        self.now, self.inbox, self.sent, self.on_send = 0.0, [], [], lambda: None
        self.left = []
        self.collector = collector_for(configured(PPO), index=1)
        self.coordinator = CoordinatorClient(Slot(name="collector-1", kind="collector", host=None), 1, list)
        self.coordinator.receive(Orders(attempt=1, **orders))
        self.client = LearnerClient(self.collector, self.coordinator, self, lambda: self.now, 1, PATIENCE)

    def __len__(self):
        return 2

    def send(self, rank, message):
        self.sent.append((rank, message))
        self.on_send()

    def disconnect(self, rank):
        self.left.append(rank)

    def receive(self, timeout):
        self.now += timeout
        while self.inbox:
            yield self.inbox.pop(0)

    def run(self, seconds, kind):
        """Returns the messages of that kind which were sent meanwhile."""
        self.sent, end = [], self.now + seconds
        while self.now < end:
            self.client.step()
        return [(rank, message) for rank, message in self.sent if isinstance(message, kind)]


def test_it_asks_again_for_lost_weights_and_greets_only_ranks_that_it_owes_nothing():
    ranks = Ranks()
    ranks.inbox.append((1, lease_of(4, version=5)))
    assert ranks.run(2 * PATIENCE - 1, WantWeights) == [(1, WantWeights(None))] * 2
    assert {rank for rank, _ in ranks.run(5, Hello)} == {0}
    assert not ranks.coordinator.made_progress
    ranks.inbox.append((1, Weights(5, weights.encode({}))))
    ((rank, delivery),) = ranks.run(1, Delivery)
    assert (rank, delivery.collector, ranks.coordinator.made_progress) == (1, 1, True)
    assert {rank for rank, _ in ranks.run(5, Hello)} == {0, 1}


def test_in_deterministic_order_a_lease_waits_for_its_turn():
    ranks = Ranks(in_order=True)
    ranks.inbox.append((0, lease_of(4, number=3, turn=1)))
    assert ranks.run(5, Delivery) == []
    ranks.inbox.append((1, lease_of(4, number=1, turn=0)))
    assert [delivery.lease for _, delivery in ranks.run(1, Delivery)] == [1, 3]


def test_another_players_lease_waits_for_that_players_weights_even_at_the_same_version():
    ranks = Ranks()
    ranks.inbox += [(0, lease_of(4, player_version=2)), (0, Weights(0, weights.encode({}), player_version=1))]
    assert ranks.run(1, Delivery) == []
    ranks.inbox.append((0, Weights(0, weights.encode({}), player_version=2)))
    assert len(ranks.run(1, Delivery)) == 1


def test_it_asks_its_own_rank_for_a_snapshot_until_that_comes_or_the_ranks_restart():
    ranks = Ranks()
    ranks.on_send = lambda: len(ranks.sent) == 3 and ranks.inbox.append((1, Snapshot("main-1", b"data")))
    assert (ranks.collector.fetch("main-1"), ranks.sent) == (b"data", [(1, WantSnapshot("main-1"))] * 3)
    ranks.on_send = lambda: ranks.coordinator.receive(Orders(attempt=2))
    with pytest.raises(AttemptOver):
        ranks.collector.fetch("main-2")


def test_it_feeds_only_its_home_ranks_and_gives_back_the_leases_of_one_that_it_leaves():
    ranks = Ranks(homes=[1])
    assert set(ranks.run(5, Hello)) == {(1, Hello(1))}
    ranks.inbox.append((1, lease_of(4)))
    ranks.coordinator.receive(Orders(attempt=1, homes=[0]))
    assert set(ranks.run(5, object)) == {(1, Goodbye(1)), (0, Hello(1))}
    assert ranks.left == [1]
