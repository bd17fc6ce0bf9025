"""Each player has its own state, and a league combines with callbacks and schedulers."""

import numpy as np
import pytest
import torch

import hpcrl as library
from harness import KUHN, serial
from hpcrl.algos.ppo import PPO
from hpcrl.league import Matchmaker, Review
from hpcrl.store.metrics import read_rows
from hpcrl.store.rundir import RunDir
from toy_research import Quarter


class Counting(PPO):
    """It counts its iterations in every kind of state."""

    def extra_modules(self):
        return {"head": torch.nn.Linear(1, 1, bias=False)}

    def prepare(self, trainer):
        super().prepare(trainer)
        self.extra.head.weight.data.zero_()
        self.number, self.array = 0, np.zeros(1)
        self.first_weights = trainer.make_target("first", self.model)

    def learn(self, unrolls, trainer):
        is_new = torch.equal(self.first_weights.policy_head[0].weight, self.model.policy_head[0].weight)
        self.number += 1
        self.array += 1
        self.extra.head.weight.data += 1
        yield from super().learn(unrolls, trainer)
        steps = self.optimizer.state["steps"].max() / 4
        module = self.extra.head.weight.sum()
        trainer.log(number=self.number, array=self.array[0], module=module, adam=steps, is_new=float(is_new))


class InTurn(Matchmaker):
    restarts: bool = False

    def opponents(self, league, player):
        return {player.name: 1.0}

    def review(self, league, player, rng):
        if self.restarts and player.name == "main_2":
            return Review(freeze=False, restart=True, source=league.players["main"])
        return Review(freeze=False)


def counts():
    rows = library.metrics("run")
    assert all(row["number"] == row["array"] == row["module"] == row["adam"] for row in rows)
    assert all(row["is_new"] == (row["number"] == 1) for row in rows)
    return [row["number"] for row in rows]


def test_each_player_goes_on_with_its_own_state_also_after_a_resume():
    league = dict(matchmaker=InTurn, roles=["main", "main"])
    serial(KUHN, algo=dict(name=Counting), league=league, stop=dict(periods=3))
    library.resume("run", overrides={"stop.periods": 8}, check=False)
    assert counts() == [1, 2, 1, 2, 3, 4, 3, 4, 5, 6, 5, 6, 7, 8, 7, 8]
    kept = sorted(path.stem for path in RunDir.open("run").player_state("any").parent.iterdir())
    assert kept == ["main-3", "main-4", "main_2-3", "main_2-4"]


def test_a_player_that_restarts_has_new_state_around_its_new_weights():
    league = dict(matchmaker=InTurn, kwargs=dict(restarts=True), roles=["main", "main"])
    serial(KUHN, algo=dict(name=Counting), league=league, stop=dict(periods=4))
    assert counts() == [1, 2, 1, 2, 3, 4, 1, 2]


class Slower(InTurn):
    def first_settings(self, league, player, rng):
        return {"learning_rate": 0.125} if player.name == "main_2" else {}


def test_a_players_own_setting_wins_over_a_callbacks():
    league = dict(matchmaker=Slower, roles=["main", "main"])
    serial(KUHN, callbacks=[Quarter], league=league, stop=dict(periods=3))
    assert [row["learning_rate"] for row in library.metrics("run")] == [0.25] * 2 + [0.125] * 2 + [0.25] * 2


@pytest.mark.slow
def test_what_a_callback_sets_reaches_every_group(run):
    callbacks = ["toy_research:Quarter"]
    league = dict(roles=["main", "main"], groups=2)
    run.write(KUHN, callbacks=callbacks, league=league, stop=dict(env_steps=512)).command("run", "--no-check")
    for group in "main", "group2":
        assert {row["learning_rate"] for row in read_rows(run.dir.metrics, group)} == {0.25}


@pytest.mark.parametrize(("scheduler", "roles"), [("asha", ["main", "main"]), ("pbt", ["main", "main"])])
def test_a_scheduler_compares_leagues_whoever_is_training(scheduler, roles):
    space = {"algo.learning_rate": dict(low=1e-4, high=1e-2, log=True)}
    config = KUHN | dict(
        league=dict(period_steps=256, roles=roles),
        eval=dict(every_steps=128, episodes=4),
        stop=dict(env_steps=1024),
        tune=dict(space=space, trials=2, scheduler=scheduler, every_steps=384),
    )
    statuses = library.tune(config, run_dir="search", serial=True, check=False)
    assert [status.state for status in statuses] == ["completed"] * 2
    assert all(status.trial.judged > 0 and None not in status.trial.scores for status in statuses)
