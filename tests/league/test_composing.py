"""A league with a replay, a dataset, kept weights, a population of trials, and determinism."""

from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces

import hpcrl as library
from builders import as_tensors, filled
from harness import DQN, KUHN, configured, in_process, serial
from hpcrl import InputError
from hpcrl.algos.dqn import DQN as DeepQ
from hpcrl.envs import Spec
from hpcrl.league import Matchmaker, Review
from hpcrl.league.controller import LeagueController
from hpcrl.league.storage import read_league, write_league
from hpcrl.learning.device_storage import DeviceStorage
from hpcrl.replay import HostStorage
from hpcrl.roles import factory
from hpcrl.runtime.learner.learner import Hook
from hpcrl.runtime.learner.snapshots import Snapshot
from hpcrl.store import weights
from hpcrl.store.checkpoints import Checkpoints
from hpcrl.store.inputs import weights_at
from hpcrl.store.rundir import RunDir

# A period is three iterations of 64 steps, of which the first is the warm-up.
KUHN_DQN = DQN | dict(
    env=KUHN["env"],
    algo=DQN["algo"] | dict(replay_capacity=1024),
    model=dict(hidden=[8]),
    league=dict(period_steps=192),
)


class Stamping(DeepQ):
    """It stamps each step with its player's own steps and a number that only its own weights carry."""

    def build(self, model):
        network = super().build(model)
        network.register_buffer("mark", torch.zeros(()))
        return network

    def explore(self, observation, memory, acting):
        decision, state = super().explore(observation, memory, acting)
        ones = torch.ones(len(decision["action"]))
        return decision | dict(clock=ones * acting.env_steps, mark=ones * self.model.mark), state

    def learn(self, unrolls, trainer):
        yield from super().learn(unrolls, trainer)
        storage = self.replay.storage
        marks = set(storage.unrolls(storage.held).steps["mark"].ravel().tolist())
        assert marks <= {0, float(self.model.mark)}
        if not self.model.mark:
            self.model.mark += trainer.player_state.period
        clock = float(unrolls.steps["clock"][:, -1].max())
        trainer.log(held=len(self.replay), clock=clock, due=trainer.updates_due())


class Turns(Matchmaker):
    restarts: bool = False

    def opponents(self, league, player):
        return {other.name: 1.0 for other in league.players.values()}

    def review(self, league, player, rng):
        return Review(restart=self.restarts)


def column(name):
    return [row[name] for row in library.metrics("run")]


def test_each_turn_has_an_empty_replay_a_warm_up_and_its_players_clock_also_after_a_resume():
    league = dict(matchmaker=Turns, roles=["main", "main"])
    serial(KUHN_DQN, algo=dict(name=Stamping), league=league, stop=dict(env_steps=192 * 2 + 64))
    for steps in 192 * 3, 192 * 4:  # from the middle of a turn, and from its end
        library.resume("run", overrides={"stop.env_steps": steps}, check=False)
    assert column("held") == [64, 128, 192] * 4
    assert column("due") == [0, 4, 4] * 4
    assert column("clock") == [0, 64, 128] * 2 + [192, 256, 320] * 2


@pytest.mark.parametrize(
    ("restarts", "held", "clock"),
    [(True, [64, 128, 192] * 2, [0, 64, 128] * 2), (False, [*range(64, 385, 64)], [*range(0, 321, 64)])],
)
def test_a_lone_player_keeps_its_replay_until_it_restarts(restarts, held, clock):
    league = dict(matchmaker=Turns, kwargs=dict(restarts=restarts))
    serial(KUHN_DQN, algo=dict(name=Stamping), league=league, stop=dict(periods=2))
    assert (column("held"), column("clock")) == (held, clock)


@pytest.mark.parametrize("on_device", [False, True], ids=["host", "device"])
def test_a_cleared_storage_draws_only_new_steps_and_keeps_its_dataset(on_device):
    def rewarded(count, reward):
        source = HostStorage(8 * count, 4)
        filled(source, count, rng)
        unrolls = source.unrolls(source.held)
        unrolls.steps["reward"][:] = reward
        return as_tensors(unrolls) if on_device else unrolls

    rng, spec = np.random.default_rng(0), Spec.of(spaces.Box(0, 255, (3,)), spaces.Discrete(9))
    sizes = 24, 4, 0.6
    storage = DeviceStorage(*sizes, None, spec, torch.device("cpu")) if on_device else HostStorage(*sizes)
    storage.pinned_slots = 2
    storage.add(rewarded(1, 7), pinned=True)
    storage.add(rewarded(4, 1), np.full((8, 4), 50.0))
    storage.clear()
    storage.add(rewarded(1, 2))
    for pinned, reward in (False, 2), (True, 7):
        index, chance = storage.sample(8, rng, pinned=pinned)
        assert (index.tolist(), chance.tolist()) == ([*storage.indices(pinned=pinned)], [1 / 8] * 8)
        assert storage.transitions(index, 1, 1.0).reward.tolist() == [[reward]] * 8


class Mixing(DeepQ):
    def learn(self, unrolls, trainer):
        yield from super().learn(unrolls, trainer)
        if trainer.new_steps:
            is_pinned = self.replay.draw().place >= self.replay.storage.indices(pinned=True).start
            trainer.log(share=is_pinned.mean(), held=len(self.replay))


def test_every_player_has_the_datasets_share():
    serial(KUHN, "first", stop=dict(periods=1))
    in_process("record", "first", "-o", "data.h5", "--episodes", 16)
    algo = dict(name=Mixing, dataset="data.h5", dataset_share=0.25)
    serial(KUHN_DQN, algo=algo, league=dict(roles=["main", "main"]), stop=dict(periods=1))
    library.resume("run", overrides={"stop.periods": 3}, check=False)
    assert (column("share"), column("held")) == ([0.25] * 9, [64, 128, 192] * 3)


def test_a_league_stored_without_its_players_steps_works_them_out(tmp_path):
    run, config = RunDir(tmp_path), configured(KUHN)
    league = LeagueController(config).league
    league.players["main"].age = 3
    write_league(league, run.league, run.claim().fence)
    assert LeagueController(config, run.claim()).order("main", "learner").period.earlier_steps == 3 * 256


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        (dict(algo=dict(dataset="data.h5")), "an offline run plays none"),
        (dict(algo=dict(warmup_steps=192), league=dict(roles=["main"] * 2)), "leaves no update"),
        (dict(algo=dict(warmup_steps=192), league=dict(matchmaker="psro")), "leaves no update"),
        (dict(deterministic=True, league=dict(roles=["main"] * 2, groups=2)), "ends its period first"),
        (dict(deterministic=True, inference=dict(count=1)), "share an inference server's batch"),
    ],
)
def test_what_a_league_refuses(sections, message):
    with pytest.raises(InputError, match=message):
        configured(KUHN_DQN, **sections)


def same(first, second):
    return first.keys() == second.keys() and all(np.array_equal(first[name], second[name]) for name in first)


def test_kept_weights_are_the_first_players():
    league, checkpoint = dict(roles=["main", "main"]), dict(keep_every_steps=384)
    serial(KUHN, league=league, checkpoint=checkpoint, stop=dict(periods=3))
    run = RunDir.open("run")
    assert sorted(Checkpoints(run.checkpoints("main")).kept()) == [0, 512, 768]
    for steps, snapshot in (384, "main-1"), (768, "main-2"):  # at 384, the other player is training
        assert same(
            weights.decode(weights_at(run, steps).read_bytes()), weights.decode(run.read_weights(snapshot))
        )


class Swapping(Hook):
    """In the second player's turn, it does what a population's trial does to take another's weights."""

    def before_iteration(self, learner):
        if learner.trainer.env_steps == 384:
            learner.export_player(path := Path("own.safetensors").absolute())
            own = learner.read_snapshot(path)
            assert same(own.model, weights.decode(learner.run.read_weights("main-1")))
            other = Snapshot({name: array + 3 for name, array in own.model.items()}, own.trainer)
            path.write_bytes(weights.encode(other.arrays()))
            learner.import_player(path)


def test_a_population_replaces_the_first_player_while_another_trains(monkeypatch):
    hooks = factory._hooks
    monkeypatch.setattr(factory, "_hooks", lambda *arguments: [*hooks(*arguments), Swapping()])
    serial(KUHN, league=dict(roles=["main", "main"]), stop=dict(periods=3))
    run = RunDir.open("run")
    means = {
        name: weights.decode(run.read_weights(name))["policy_head.0.weight"].mean()
        for name in ("main-1", "main_2-1", "main-2")
    }
    assert means == pytest.approx({"main-1": 0, "main_2-1": 0, "main-2": 3}, abs=0.1)


@pytest.mark.slow
def test_a_deterministic_league_has_the_same_weights_in_processes_and_serially(run):
    league = dict(matchmaker="pfsp", roles=["main", "main"], cache_size=2)
    sections = dict(deterministic=True, league=league, collector=dict(count=2), stop=dict(periods=6))
    run.write(KUHN_DQN, **sections).command("run", "--no-check")
    assert serial(KUHN_DQN, "serial", **sections).weights_digests == run.status.weights_digests
    ours, theirs = (read_league(folder.league) for folder in (run.dir, RunDir.open("serial")))
    assert (ours.players, ours.payoffs) == (theirs.players, theirs.payoffs)
    assert ours.payoffs
