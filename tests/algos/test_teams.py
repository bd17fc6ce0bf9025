"""Teams: their data, their networks, MAPPO and QMIX."""

import dataclasses
import json
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch

import hpcrl as library
from builders import collected, collector_for, learner_for, lease_of
from harness import ALGORITHMS, KUHN, PPO, ROOT, configured, in_process, serial
from hpcrl import InputError
from hpcrl.algos import Draw, Sequences
from hpcrl.checks.env import try_env
from hpcrl.config.loading import load
from hpcrl.core.errors import HpcrlError
from hpcrl.offline.reader import EpisodeFile
from hpcrl.roles.envs import make_run_envs
from hpcrl.spaces.teams import ACTIVE
from toy_teams import OPTIONS, Crew

MAPPO, QMIX = ALGORITHMS["mappo"], ALGORITHMS["qmix"]
PAIR = dict(factory="toy_teams:CountingPair", kwargs={})
OWN, STATE = "observation.agents_0", "observation.state"


def prepared(base, **sections):
    config = configured(base, **sections)
    algorithm, trainer = learner_for(config)
    return algorithm, trainer, collected(config, config.cadence.unrolls)


@pytest.mark.parametrize("workers", [0, 2])
def test_an_unroll_has_an_agent_axis_with_flags_masks_and_true_final_observations(workers):
    collector = collector_for(configured(MAPPO, collector=dict(workers=workers)))
    unrolls, times = collector.fill(lease_of(4))[0], np.arange(8)
    collector.envs.close()
    seen, led_to = (unrolls.observations(0 * times, times, after) for after in (False, True))
    assert collector.envs.spec.agents == ["early", "late", "pilot"]
    assert seen[ACTIVE].tolist() == [[1, 0, 1], [1, 0, 1], [0, 1, 1], [0, 1, 1]] * 2
    # An agent that is not active sees the values that are nearest to 0.
    assert seen[OWN][1:3].tolist() == [[[1, 2], [1, 1]], [[1, 1], [3, 3]]]
    assert seen["observation.agents_1.radar"][2].tolist() == [[2, 3]]
    assert seen["action_mask"][2].tolist() == [1, 1, 1, *OPTIONS, 1, 1]
    assert unrolls.steps["reward"][0, :4, 0].tolist() == pytest.approx([1, 1, 5 / 3, 5 / 3])
    assert unrolls.steps["terminated"][0, :8].nonzero()[0].tolist() == [3]
    assert unrolls.steps["truncated"][0, :8].nonzero()[0].tolist() == [7]
    assert (led_to[STATE][7].tolist(), led_to[ACTIVE][7].tolist()) == ([1, 4], [0, 1, 1])
    assert unrolls.steps["action"].shape == unrolls.steps["log_prob"].shape == (4, 16, 3)


def test_a_step_limit_truncates_and_numbers_are_means_over_the_agents():
    env = dict(max_episode_steps=3, log_episode=["number"], log_info=["number"])
    envs = make_run_envs(configured(QMIX, env=env), 1)
    envs.reset([0])
    first, _, last = (envs.step(np.zeros((1, 3), int)) for _ in range(3))
    assert (last.truncated[0], last.terminated[0], last.final[STATE].tolist()) == (True, False, [[0, 3]])
    assert (last.episodes[0].score, last.episodes[0].numbers) == (pytest.approx(11 / 3), {"number": 2})
    assert first.logged == [("number", 1), ("number", 2)]


@pytest.mark.parametrize("base", [MAPPO, QMIX], ids=["mappo", "qmix"])
def test_each_agent_acts_on_its_own_observations_and_identity_alone(base):
    algorithm, trainer, unrolls = prepared(base, model=dict(recurrent=True))
    batch = Sequences(unrolls, trainer)
    seen = batch.observation | {ACTIVE: torch.ones_like(batch.observation[ACTIVE])}
    seen = {name: one for name, one in seen.items() if name not in (STATE, "action_mask")}
    seen["action_mask"] = torch.ones_like(batch.observation["action_mask"])
    seen[OWN] = seen[OWN][:, :1].repeat(1, 2, 1)
    outputs, _ = algorithm.outputs(seen, batch.memory)
    assert (outputs[:, :3] != outputs[:, 3:6]).any(1).all()
    seen[OWN][:, 1] += 5
    moved = (algorithm.outputs(seen, batch.memory)[0] != outputs).any(0)
    assert moved.tolist() == [False] * 3 + [True] * 3 + [False] * 2


@pytest.mark.parametrize("recurrent", [False, True])
def test_the_learner_finds_each_agents_probability_as_the_collector_had_it(recurrent):
    sections = dict(env=dict(kwargs=dict(steers=True, length=5)), model=dict(recurrent=recurrent))
    mappo, trainer, unrolls = prepared(MAPPO, **sections)
    batch = Sequences(unrolls, trainer)
    outputs = batch.now(mappo.model(batch.observation, batch.memory).outputs).flatten(0, 1)
    action = batch.steps["action"].flatten(0, 1)
    log_prob, _ = mappo.model.distribution(outputs, action)
    torch.testing.assert_close(log_prob, batch.steps["log_prob"].flatten(0, 1), rtol=0, atol=2e-6)
    late = torch.distributions.Categorical(logits=outputs[:, 3:6]).log_prob(action[:, 1])
    pilot = torch.distributions.Normal(outputs[:, 6:], np.exp(-0.5)).log_prob(action[:, 2:]).sum(1)
    torch.testing.assert_close(log_prob[:, 1:], torch.stack([late, pilot], 1))


@pytest.mark.parametrize(
    ("algo", "has_state", "read"),
    [
        ({}, True, {STATE}),
        ({}, False, {OWN}),
        (dict(global_state=False), True, {OWN}),
        (dict(critic="independent"), True, set()),
    ],
)
def test_what_the_pilots_critic_reads_of_the_others(algo, has_state, read):
    mappo, trainer, unrolls = prepared(MAPPO, algo=algo, env=dict(kwargs=dict(has_state=has_state)))
    seen = Sequences(unrolls, trainer).observation
    values = {name: mappo.model(seen | {name: seen[name] + 1}).value[:, 2] for name in {OWN, STATE} & {*seen}}
    assert {name for name, value in values.items() if (value != mappo.model(seen).value[:, 2]).any()} == read


def test_mappo_learns_nothing_from_what_absent_agents_would_have_done():
    gradients, algo = [], dict(epochs=1, minibatch_size=128)
    for noise in 0, 1:
        mappo, trainer, unrolls = prepared(MAPPO, algo=algo)
        active = Sequences(unrolls, trainer).seen()[ACTIVE].numpy().reshape(unrolls.steps["log_prob"].shape)
        steps = unrolls.steps | {"log_prob": unrolls.steps["log_prob"] - noise * (1 - active)}
        (metrics,) = mappo.learn(dataclasses.replace(unrolls, steps=steps), trainer)
        gradients.append(mappo.optimizer.gradient.flat)
    torch.testing.assert_close(*gradients)
    # Each active agent has two options, though an absent one has three.
    assert metrics["entropy"].item() == pytest.approx(np.log(2), abs=1e-3)
    assert mappo.model.encoder.groups[0].normalizer.mean.tolist() == [2, 2.5]


def test_vdns_error_by_hand():
    algo = dict(mixer="vdn", n_step=1, discount=0.5, loss="squared", unroll_steps=4, double=False)
    vdn, trainer, unrolls = prepared(QMIX, algo=algo)
    for network, values in (vdn.model, [[1, 9, 2], [3, 4]]), (vdn.target, [[10, 90, 20], [30, 40]]):
        for head, bias in zip(network.heads, values, strict=True):
            head[-1].weight.data.zero_()
            head[-1].bias.data.copy_(torch.tensor(bias))
    unrolls.steps["action"][:] = 0
    trainer.draw, trainer.updates_due, trainer.updates = lambda: Draw(np.array([0]), None), lambda: 1, 1
    # Two agents are active: their value is 1 + 3, and the best next one that is allowed is 20 + 40.
    errors = np.array([1 + 30, 1 + 30, 5 / 3 + 30, 5 / 3]) - 4
    assert next(vdn.learn(unrolls, trainer))["loss"].item() == pytest.approx((errors**2).mean())


def test_the_mixers_value_rises_with_each_agents():
    qmix, trainer, unrolls = prepared(QMIX)
    seen = Sequences(unrolls, trainer).observation
    values = (5 * torch.randn(len(seen[ACTIVE]), 3)).requires_grad_()
    (slopes,) = torch.autograd.grad(qmix.model.value_mixer(values, seen).sum(), values)
    assert slopes.min() >= 0 < slopes.mean()


@pytest.mark.parametrize(("mixer", "best"), [("qmix", 8), ("vdn", 7)])
def test_the_two_step_game(mixer, best):
    overrides = {"algo.mixer": mixer, "stop.env_steps": 6000}
    library.run(
        ROOT / "configs/two_step_qmix.py", run_dir="run", overrides=overrides, serial=True, check=False
    )
    assert library.load_policy("run", "latest").evaluate(1) == [best]


def test_a_team_is_played_filmed_recorded_and_exported():
    serial(QMIX, model=dict(recurrent=True), stop=dict(updates=2))
    result = json.loads(in_process("eval", "run", "--episodes", 2, "--json", "--video", "a.gif").stdout)
    assert (result["returns"], Path("a.gif").exists()) == (pytest.approx([16 / 3] * 2), True)

    policy, env, played = library.load_policy("run"), Crew(), []
    observations, infos = env.reset(seed=0)
    with pytest.raises(InputError, match="trained with masks"):
        policy(observations)
    with pytest.raises(InputError, match="each active agent, of early, late, pilot"):
        policy({"nobody": 0}, {})
    with pytest.raises(InputError, match="a mask, or None, for each"):
        policy(observations, {"Early": OPTIONS, "pilot": None})
    while env.agents:
        masks = {agent: info.get("action_mask") for agent, info in infos.items()}
        played.append(policy({agent: observations[agent] for agent in env.agents}, masks))
        observations, *_, infos = env.step(played[-1])

    in_process("record", "run", "-o", "own.h5", "--episodes", 1)
    policy.export("team.pt2")
    exported, state = torch.export.load("team.pt2").module(), torch.zeros(1, policy.model.state_size)
    with h5py.File("own.h5") as file:
        episode = file["episode_0"]
        for step, actions in enumerate(played):
            names = OWN, "observation.agents_1.radar", ACTIVE, "action_mask"
            paths = [f"observations/{name.removeprefix('observation.').replace('.', '/')}" for name in names]
            seen = {
                name: torch.tensor(episode[path][step : step + 1])
                for name, path in zip(names, paths, strict=True)
            }
            from_file, state = exported(seen, state)
            assert {agent: from_file[agent].item() for agent in actions} == actions
            assert {agent: episode["actions"][agent][step] for agent in actions} == actions

    in_process("record", "run", "-o", "script.h5", "--episodes", 4, "--policy", "toy_teams:last_option")
    with h5py.File("script.h5") as file:
        assert file["episode_0/actions/late"][:].tolist() == [0, 0, 2, 2]
    assert serial(QMIX, "offline", algo=dict(dataset="script.h5"), stop=dict(updates=2)).updates == 2
    with pytest.raises(InputError, match=r"stored as actions/early, .* need actions/agent_0, "):
        EpisodeFile("script.h5", make_run_envs(configured(MAPPO | dict(env=PAIR)), 1).spec)


@pytest.mark.parametrize(("name", "agents"), [("spread_qmix", 3), ("foraging_mappo", 2)])
def test_the_real_tasks_suit_a_team(name, agents):
    report = try_env(load(ROOT / f"configs/{name}.py"), 60, forgiving=False)
    assert (len(report.spec.agents), report.episodes > 0) == (agents, True)


def test_a_policy_answers_tuples_with_tuples():
    serial(MAPPO | dict(env=PAIR), stop=dict(updates=1))
    assert library.load_policy("run")((np.zeros(2), np.ones(2))) in {(0, 0), (0, 1), (1, 0), (1, 1)}


@pytest.mark.parametrize(
    ("base", "other", "advice"),
    [(KUHN, 1.0, ['"mappo"']), (KUHN, -1.0, []), (MAPPO, -1.0, ["a league"]), (MAPPO, 1.0, [])],
)
def test_the_check_warns_of_rivals_that_cooperate_and_of_a_team_that_competes(base, other, advice):
    config = configured(base | dict(env=PAIR), env=dict(kwargs=dict(other=other)))
    warnings = try_env(config, 12, forgiving=False).warnings
    assert len(warnings) == len(advice)
    assert all(word in text for word, text in zip(advice, warnings, strict=True))


@pytest.mark.parametrize(
    ("base", "sections", "message"),
    [
        (PPO | dict(env=MAPPO["env"]), {}, 'If they cooperate, use algo.name="mappo"'),
        (MAPPO | dict(env=PPO["env"]), {}, "CartPole-v1 is none"),
        (MAPPO, dict(env=dict(wrappers=["gymnasium.wrappers:ClipAction"])), "this is a PettingZoo env"),
        (QMIX, dict(env=dict(kwargs=dict(steers=True))), "those of pilot are 2 continuous"),
    ],
)
def test_what_does_not_suit_a_team(base, sections, message):
    with pytest.raises(InputError, match=message):
        try_env(configured(base, **sections), 1, forgiving=False)


def changed(monkeypatch, change):
    """One env of a Crew whose step's result, as a list, passes through `change(env, result)`."""

    def step(env, actions, original=Crew.step):
        change(env, result := list(original(env, actions)))
        return result

    monkeypatch.setattr(Crew, "step", step)
    envs = make_run_envs(configured(QMIX, env=dict(kwargs=dict(length=9))), 1)
    envs.reset([0])
    return lambda: envs.step(np.zeros((1, 3), int))


def test_an_agent_comes_back_and_one_flag_can_end_all(monkeypatch):
    def change(env, result):
        if env.steps == 3:
            env.agents.append("early")
            result[0]["early"] = np.ones(2)
        result[3]["__all__"] = env.steps == 4

    step = changed(monkeypatch, change)
    _, dead, back, last = (step() for _ in range(4))
    assert [one.observation[ACTIVE][0, 0] for one in (dead, back)] == [0, 1]
    assert (last.reward[0, 0], last.truncated[0]) == (pytest.approx(2), True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda env, result: result.pop(), r"step\(\) must return"),
        (lambda env, result: result.__setitem__(1, 1.0), "each a dict by agent"),
        (lambda env, result: env.agents.append("new"), "among its possible_agents"),
        (lambda env, result: result[0].update(early=[1]), "Agent early: "),
        (lambda env, result: setattr(env, "state", lambda: [1]), "algo.global_state=False"),
    ],
)
def test_a_parallel_env_that_breaks_the_api(monkeypatch, change, message):
    with pytest.raises(HpcrlError, match=message):
        changed(monkeypatch, change)()


def test_masks_that_begin_after_the_reset_are_not_ignored(monkeypatch):
    monkeypatch.setattr(Crew, "reset", lambda env, seed, original=Crew.reset: (original(env, seed)[0], {}))
    with pytest.raises(HpcrlError, match=r"Agent early gave an action_mask, .* env\.masks=True"):
        changed(monkeypatch, lambda env, result: None)()
