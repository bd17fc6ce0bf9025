"""What every algorithm must pass, a user's own too."""

import shutil

import numpy as np
import pytest
import torch

import hpcrl as library
from builders import collected, collector_for
from harness import ALGORITHMS, PPO, ROOT, configured, serial, toy
from hpcrl.algos import Samples, Sequences, Trainer
from hpcrl.comm.collective import Collective
from hpcrl.config.algos import ALGO_CONFIGS
from hpcrl.learning.factory import make_algorithm
from hpcrl.store import weights
from hpcrl.store.inputs import locate


def test_the_shared_test_covers_every_algorithm():
    assert {base["algo"]["name"] for base in ALGORITHMS.values()} > ALGO_CONFIGS.keys()


@pytest.mark.parametrize(
    "name", [pytest.param(one, marks=() if one in ("ppo", "dqn") else pytest.mark.slow) for one in ALGORITHMS]
)
def test_serially_and_then_resumed_on_two_ranks(run, name):
    shutil.copy(ROOT / "examples/a2c.py", run.config_file.parent)
    run.write(ALGORITHMS[name])
    first = library.run(
        run.config_file, run_dir=run.path, overrides={"stop.updates": 4}, serial=True, check=False
    )
    assert (first.state, first.updates) == ("completed", 4)

    after = run.start("--no-check", "--set", "learner.ranks_per_node=2").progressed()
    assert (after.updates > 4, after.restarts, len(after.weights_digests)) == (True, 1, 2)
    assert len({*after.weights_digests, *first.weights_digests}) == 2


def test_sac_learns_from_a_delayed_reward():
    """The best return is 0, and an untrained policy gets -1/3."""
    algo = dict(batch_size=64, steps_per_update=2, learning_rate=3e-3, target_step=0.05, temperature=0.02)
    sections = dict(eval=dict(every_steps=10**6, episodes=50), stop=dict(updates=500))
    assert serial(ALGORITHMS["sac"], env=toy("Aiming"), algo=algo, **sections).eval_return > -0.03


def test_the_manual_shows_the_example_as_it_is():
    source = (ROOT / "examples/a2c.py").read_text()
    assert source in (ROOT / "docs/how-to/extending.md").read_text()


def test_a_learner_repeats_what_a_recurrent_collector_computed():
    """From stored states, through terminations and truncations, whole and in minibatches."""
    config = configured(PPO, env=toy("Counting", length=3), model=dict(recurrent=True))
    unrolls, trainer = collected(config, 8), Trainer(config, Collective(), torch.device("cpu"))
    model = make_algorithm(config, collector_for(config).envs.spec).model
    assert unrolls.origin["state"][4:].any()
    batch = Sequences(unrolls, trainer)
    outputs = batch.now(model(batch.observation, batch.memory).outputs).flatten(0, 1)
    log_prob, _ = model.distribution(outputs, batch.steps["action"].flatten())
    torch.testing.assert_close(log_prob, batch.steps["log_prob"].flatten(), atol=3e-7, rtol=0)
    seen, led_to = (pick(batch.observation["observation"]) for pick in (batch.now, batch.next))
    assert (led_to == seen + torch.tensor([0, 1]))[~batch.steps["terminated"]].all()
    for part in Samples(unrolls, trainer).minibatches(unrolls.steps, 3):
        log_prob, _ = model.distribution(model(part.observation, part.memory).outputs, part.targets["action"])
        torch.testing.assert_close(log_prob, part.targets["log_prob"], atol=3e-7, rtol=0)


def test_no_gradient_flows_into_the_burn_in():
    config = configured(ALGORITHMS["r2d2"], env=toy("Counting", length=99))
    batch = Sequences(collected(config, 1), Trainer(config, Collective(), torch.device("cpu")), burn_in=4)
    model = make_algorithm(config, collector_for(config).envs.spec).model
    inputs = batch.observation["observation"].requires_grad_()
    model(batch.observation, batch.memory)[0][6].sum().backward()
    assert inputs.grad.abs().sum(1).nonzero().flatten().tolist() == [4, 5, 6]


@pytest.mark.parametrize("name", ["ppo", "impala", "r2d2"])
def test_memory_is_learned_and_exported(name, tmp_path):
    status = serial(
        ALGORITHMS[name],
        env=toy("Recall"),
        model=dict(recurrent=True, hidden=[16]),
        algo=dict(learning_rate=1e-2),
        eval=dict(every_steps=512, episodes=16),
        stop=dict(eval_return=1, env_steps=40_000),
    )
    assert "eval_return" in status.reason
    policy = library.load_policy("run")
    for cue in -1.0, 1.0:
        policy.reset()
        assert [policy([seen]) for seen in (cue, 0, 0)][-1] == (cue > 0)
    if name == "ppo":
        policy.export(tmp_path / "policy.pt2")
        module, state = torch.export.load(tmp_path / "policy.pt2").module(), torch.zeros(2, 32)
        for seen in [-1.0, 1.0], [0.0, 0.0], [0.0, 0.0]:
            action, state = module(torch.tensor(seen)[:, None], state)
        assert action.tolist() == [0, 1]


def test_a_tree_of_masked_actions_is_learned_and_exported(tmp_path):
    settings = dict(eval=dict(every_steps=512, episodes=16), stop=dict(eval_return=2.9, env_steps=40_000))
    assert "eval_return" in serial(PPO, env=toy("Panel"), algo=dict(learning_rate=1e-2), **settings).reason
    policy, mask = library.load_policy("run"), [1, 1, 1, 0, 1, 1, 1, 1, 1]
    action = policy(1, action_mask=mask)
    assert (action["dials"].tolist(), action["switches"].tolist()) == ([6, 7], [1, 0])
    policy.export(tmp_path / "policy.pt2")
    inputs = {"observation": torch.tensor([1]), "action_mask": torch.tensor([mask], dtype=torch.uint8)}
    exported = torch.export.load(tmp_path / "policy.pt2").module()(inputs)
    for key, value in action.items():
        assert exported[key][0].tolist() == pytest.approx(value.tolist())


@pytest.mark.parametrize("name", ["dqn", "r2d2"])
def test_q_learning_never_takes_a_forbidden_action(name):
    status = serial(ALGORITHMS[name], env=toy("Picky"), eval=dict(every_steps=128), stop=dict(updates=20))
    assert status.eval_return is not None  # the env asserts the rest


def test_the_ladder_spreads_epsilon_over_all_envs():
    epsilon = dict(start=0.5, end=0.5, ladder=7.0)
    config = configured(ALGORITHMS["dqn"], algo=dict(epsilon=epsilon), collector=dict(count=2, envs=4))
    rungs = [collector_for(config, index)._rung for index in (0, 1)]
    assert sorted(config.algo.epsilon.at(0, np.concatenate(rungs))) == pytest.approx(
        0.5 ** np.arange(8, 0, -1)
    )


def test_reward_weights_choose_what_is_learned():
    for weights_, wanted in ([1.0, 0.0], 0), ([0.0, 1.0], 1):
        algo = dict(reward_weights=weights_, learning_rate=1e-2)
        serial(PPO, str(wanted), env=toy("TwoRewards"), algo=algo, stop=dict(updates=20))
        policy = library.load_policy(str(wanted))
        assert (policy(0), policy.model.value_head[-1].out_features) == (wanted, 2)


@pytest.mark.parametrize("shared", [False, True])
def test_init_from_copies_the_weights_and_the_warm_up_moves_only_the_critic(shared):
    model = dict(shared=shared)
    serial(PPO, "source", model=model, stop=dict(updates=8))
    source = weights.decode(locate("source", "").read_bytes())
    same = dict(model=model, seed=1, init_from="source", algo=dict(value_warmup_steps=256))
    serial(PPO, stop=dict(updates=4), **same)
    shutil.rmtree("source")  # the run has its own copy
    serial(PPO, stop=dict(updates=8), **same)
    copy = weights.decode(locate("run", "").read_bytes())
    changed = {name.partition(".")[0] for name in source if (source[name] != copy[name]).any()}
    assert changed == {"value_head", "value_scale"} | (set() if shared else {"critic"})
