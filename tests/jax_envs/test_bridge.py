"""The bridge from an env in JAX to a tensor env."""

import jax
import jax.numpy as jnp
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete

import hpcrl
from harness import ROOT
from hpcrl.config import EnvConfig
from hpcrl.core.errors import InputError, SpaceError
from hpcrl.envs.simulators.jax_bridge import JaxEnvs, jax_device
from hpcrl.envs.tensor import TensorEnvs


class Counter:
    """Observes its steps and a number that its reset drew. Action 1 terminates it."""

    action_space = Discrete(2)

    def __init__(self, limit=3):
        self.params, self.traces = {"max_episode_steps": limit, "pay": 2.0, "lowest": 0.0}, 0

    def reset(self, key, params):
        draw = params["lowest"] + jax.random.uniform(key)
        return {"steps": jnp.zeros(()), "draw": draw}, (0, draw)  # a step turns the 0 into a float

    def step(self, key, state, action, params):
        self.traces += 1
        steps, draw = state[0] + 1.0, state[1]
        info = {"noise": jax.random.uniform(key)}
        return {"steps": steps, "draw": draw}, (steps, draw), params["pay"], action == 1, False, info


def started(count=2, seed=0, **options):
    envs = JaxEnvs(Counter(**options), count)
    return envs, envs.reset(seed=seed)[0]


def test_time_outs_and_terminations_give_their_final_observations():
    envs, _ = started()
    steps = [envs.step(torch.tensor([0, action])) for action in (0, 1, 0, 0, 0)]
    assert [one[0]["steps"].tolist() for one in steps] == [[1, 1], [2, 0], [0, 1], [1, 2], [2, 0]]
    finals = [one[4]["final_obs"]["steps"].tolist() for one in steps]
    assert finals == [[1, 1], [2, 2], [3, 1], [1, 2], [2, 3]]
    assert torch.stack([one[2] for one in steps]).nonzero().tolist() == [[1, 1]]
    assert torch.stack([one[3] for one in steps]).nonzero().tolist() == [[2, 0], [4, 1]]
    assert envs.single_observation_space == Dict(
        steps=Box(-float("inf"), float("inf"), ()), draw=Box(-float("inf"), float("inf"), ())
    )


def test_every_episode_and_step_has_its_own_random_numbers_which_the_seed_decides():
    envs = JaxEnvs(Counter(), 4)

    def numbers(seed):
        found, rng = envs.reset(seed=seed)[0]["draw"].tolist(), torch.Generator().manual_seed(0)
        for _ in range(20):
            observation, _, terminated, truncated, extras = envs.step(torch.randint(2, (4,), generator=rng))
            found += observation["draw"][terminated | truncated].tolist() + extras["noise"].tolist()
        return found

    first, other = numbers(1), numbers(2)
    assert len({*first, *other}) == 2 * len(first) > 240
    assert numbers(1) == first
    assert numbers(None) != first


def test_the_step_is_compiled_once_and_once_more_for_a_param_that_is_set():
    envs, _ = started()
    action = torch.ones(2, dtype=torch.int64)
    for _ in range(2):
        envs.stagger()
        envs.step(action), envs.step(action), envs.reset(seed=1)
    assert envs._compiled_step._cache_size() == 1
    for pay in (3, 4.5, 5):
        envs.pay = pay
        assert envs.step(action)[1].tolist() == [pay, pay]
    assert envs._compiled_step._cache_size() == 2


def test_torch_gets_the_memory_of_jaxs_arrays():
    envs, _ = started()
    compiled, results = envs._compiled_step, []
    envs._compiled_step = lambda *arguments: results.append(compiled(*arguments)) or results[0]
    tensors = jax.tree.leaves(envs.step(torch.tensor([0, 1])))
    arrays = jax.tree.leaves(results[0][1])
    assert [one.data_ptr() for one in tensors] == [one.unsafe_buffer_pointer() for one in arrays]


def test_staggered_episodes_time_out_at_all_ages_and_later_ones_are_whole():
    envs, _ = started(64, limit=4)
    envs.stagger()
    truncated = torch.stack([envs.step(torch.zeros(64, dtype=torch.int64))[3] for _ in range(8)])
    assert truncated[:4].sum(0).tolist() == [1] * 64
    assert truncated.sum(1).min() > 5
    assert torch.equal(truncated[:4], truncated[4:])


def test_set_env_reaches_the_next_episode_and_can_be_undone():
    envs = TensorEnvs(JaxEnvs(Counter(), 2), EnvConfig(factory="its:own"), "cpu")
    envs.reset_tensors(0)
    envs.step_tensors(torch.tensor([1, 0]))  # which leaves the second env with a spare first state
    envs.set_attributes({"lowest": 10})
    assert envs.step_tensors(torch.tensor([0, 1])).observation["observation.draw"][1] >= 10
    envs.set_attributes({})
    assert envs.step_tensors(torch.tensor([1, 1])).observation["observation.draw"].max() < 1
    with pytest.raises(InputError, match="max_episode_steps must have the shape and type of its default, 3"):
        envs.set_attributes({"max_episode_steps": 2.5})
    with pytest.raises(InputError, match="has an attribute 'traces'"):
        envs.set_attributes({"traces": 1})


def test_a_step_of_five_values_is_refused():
    env = Counter()
    env.step = lambda *arguments: Counter.step(env, *arguments)[:5]
    with pytest.raises(
        SpaceError, match=r"step\(\) must return \(observation, state, reward, terminated, tr"
    ):
        JaxEnvs(env, 2).reset()


def test_a_gpu_that_jax_cannot_use_is_refused():
    with pytest.raises(InputError, match=r"trains on cuda:99, but JAX .* pip install 'jax\[cuda12\]'"):
        jax_device("cuda:99")


def test_the_example_is_learned(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    config = dict(
        env=dict(factory="slider:make"),
        algo=dict(name="ppo", unroll_steps=16, batch_steps=2048, minibatch_size=512, learning_rate=3e-3),
        learner=dict(envs=128),
        eval=dict(every_steps=20_000),
        stop=dict(env_steps=40_000),
    )
    hpcrl.run(config, run_dir="run", serial=True)
    assert hpcrl.metrics("run", "eval")[-1]["return"] > -8  # standing still earns -38
