"""Envs that a learner rank steps itself, as tensors."""

import json
import re

import pytest
import torch

import hpcrl as library
from builders import device_source
from harness import ALGORITHMS, TENSOR_PPO, configured, in_process, serial
from hpcrl import InputError
from hpcrl.algos import Samples, Trainer
from hpcrl.comm.collective import Collective
from hpcrl.core.errors import HpcrlError
from toy_tensors import Aim, Clocks


def clocks(steps=6, rounds=1, algo=None, **kwargs):
    return configured(
        TENSOR_PPO,
        env=dict(factory=Clocks, kwargs=kwargs, log_info=["log"]),
        algo=dict(unroll_steps=steps, batch_steps=2 * steps * rounds, minibatch_size=2, **algo or {}),
        learner=dict(envs=2),
    )


@pytest.mark.parametrize(
    ("shows_final", "following"),
    [(True, [[1, 2, 1, 2, 1, 2], [1, 2, 3, 1, 2, 3]]), (False, [[1, 1, 1, 1, 1, 1], [1, 2, 2, 1, 2, 2]])],
)
def test_unrolls_hold_what_happened_though_the_env_reuses_its_tensors(shows_final, following):
    source, _ = device_source(clocks(shows_final=shows_final))
    unrolls, stats = source.take()
    assert unrolls.observations.every()["observation"][:, 0].view(2, 6).tolist() == [
        [0, 1] * 3,
        [0, 1, 2] * 2,
    ]
    assert unrolls.observations.every(after=True)["observation"][:, 0].view(2, 6).tolist() == following
    assert unrolls.steps["terminated"].tolist() == [[0, 1] * 3, [0] * 6]
    assert unrolls.steps["truncated"].tolist() == [[0] * 6, [0, 0, 1] * 2]
    assert source._stepping.envs._env.action.tolist() == (unrolls.steps["action"][:, -1] + 5).tolist()
    assert (stats["return"], stats["episode/success"], stats["info/log.pay"]) == ((7, 3), (2, 3), (12, 12))


def test_episodes_go_on_across_unrolls_and_iterations():
    source, _ = device_source(clocks(steps=2, rounds=2))
    assert source.take()[0].observations.every()["observation"][:, 0].tolist() == [0, 1, 0, 1, 0, 1, 2, 0]
    assert source.take()[1]["return"] == (2 + 2 + 3, 3)


def test_a_time_limit_bootstraps_and_a_termination_does_not():
    config = clocks(steps=3, algo=dict(discount=0.5, gae_lambda=0.0, normalize_returns=False))
    source, algorithm = device_source(config)
    trainer = Trainer(config, Collective(), torch.device("cpu"))
    trainer.prepare(algorithm)
    unrolls = source.take()[0]
    values = algorithm.model(unrolls.observations.every(after=True)).value.detach().view(2, 3)
    returns = algorithm._targets(Samples(unrolls, trainer), trainer)["return"][..., 0]
    torch.testing.assert_close(returns, 1 + 0.5 * values * torch.tensor([[1, 0, 1], [1, 1, 1]]))
    assert values.abs().min() > 1e-3


def test_two_ranks_learn_with_their_own_seeds_and_resume_evaluate_and_export(run):
    stop, evaluation = dict(eval_return=0.9, env_steps=200_000), dict(every_steps=2048, episodes=16)
    run.write(TENSOR_PPO, learner=dict(ranks_per_node=2), stop=stop, eval=evaluation)
    assert "reached stop.eval_return" in run.command("run").stdout
    status = run.status
    seeds = {re.findall(r"seed is (\d+)", run.log(f"learner-{rank}"))[-1] for rank in (0, 1)}
    assert (len(seeds), len(set(status.weights_digests)), status.warnings) == (2, 1, [])
    assert status.time_shares["stepping"] > 0
    assert not run.dir.log("collector-0").exists()
    assert json.loads(in_process("eval", run.path, "--json").stdout)["mean_return"] > 0.8
    policy = library.load_policy(run.path)
    assert policy({"policy": [0.5]}) == pytest.approx([12.5], abs=0.3)
    policy.export("policy.pt2")
    exported = torch.export.load("policy.pt2").module()({"observation.policy": torch.tensor([[0.5], [0.5]])})
    assert exported[0].item() == pytest.approx(policy({"policy": [0.5]})[0], abs=1e-4)


class Raise(library.Callback):
    def on_iteration(self, run):
        run.set_env(pay=3.0)


def test_what_a_callback_sets_reaches_the_envs_also_after_a_resume():
    serial(clocks().model_dump(), callbacks=[Raise], stop=dict(env_steps=12))
    library.resume("run", overrides={"stop.env_steps": 24}, check=False)
    assert [row["reward_per_step"] for row in library.metrics("run", "train")] == [1, 3]


@pytest.mark.parametrize("name", ["ppo", "impala", "dqn", "sac"])  # that PPO is recurrent
def test_other_algorithms_learn_from_the_ranks_envs_too(name):
    env = dict(id=None, factory=Clocks if name in ("dqn", "impala") else Aim)
    status = serial(ALGORITHMS[name], env=env, learner=dict(envs=4), stop=dict(updates=8))
    assert (status.updates, status.warnings, status.train_return is None) == (8, [], False)


class FixedSize(Aim):
    def __init__(self, device):
        super().__init__(5, device)


class Faulty(Aim):
    def __init__(self, num_envs, device, fault):
        super().__init__(num_envs, device)
        self.fault = fault

    def step(self, action):
        observation, reward, *rest = super().step(action)
        if self.fault == "rsl_rl":
            return observation, reward, rest[0], {}
        changed = dict(numpy=reward.numpy(), shape=reward[:3], nan=reward * torch.nan)
        return observation, changed[self.fault], *rest


@pytest.mark.parametrize(
    ("sections", "text"),
    [
        (dict(env=dict(factory=None, id="CartPole-v1")), "has no num_envs, device, .*leave out learner.envs"),
        (dict(env=dict(factory=FixedSize)), "was asked for 32 envs, but made 5"),
        (dict(env=dict(max_episode_steps=5)), "does not apply to a tensor env"),
        (dict(algo=dict(batch_steps=192)), "set algo.batch_steps=128 or a multiple"),
        (dict(collector=dict(count=2)), "leave out collector.count"),
        (
            dict(env=dict(factory=Faulty, kwargs=dict(fault="rsl_rl"))),
            "truncated, extras.*dict, Tensor, Tensor, dict",
        ),
        (dict(env=dict(factory=Faulty, kwargs=dict(fault="numpy"))), "reward must be a torch tensor"),
        (dict(env=dict(factory=Faulty, kwargs=dict(fault="shape"))), r"\(32,\), but .* \(3, 1\)"),
        (dict(env=dict(factory=Faulty, kwargs=dict(fault="nan"))), "reward.*(NaN|nan|finite)"),
    ],
)
def test_mistakes_are_refused_with_the_fix(sections, text):
    with pytest.raises(HpcrlError, match=text):
        serial(TENSOR_PPO, stop=dict(updates=1), **sections)


def test_there_are_no_collectors_to_scale():
    from hpcrl.client.control import scale
    from hpcrl.store.rundir import RunDir

    serial(TENSOR_PPO, stop=dict(updates=1))
    with pytest.raises(InputError, match=r"learns from learner\.envs"):
        scale(RunDir.open("run"), 2)
