"""rsl_rl's runner for Hover, the tensor env of the examples."""

import sys
from pathlib import Path

from rsl_rl.env import VecEnv
from rsl_rl.runners import OnPolicyRunner
from tensordict import TensorDict

sys.path.append(str(Path(__file__).parents[2] / "examples"))


class Adapter(VecEnv):
    def __init__(self, count, seed, reward_scale=1.0):
        from hover import Hover

        self.num_envs, self.num_actions, self.device, self.cfg = count, 2, "cpu", {}
        self._reward_scale = reward_scale
        self.env = Hover(count, self.device)
        self._observation, _ = self.env.reset(seed=seed)

    def get_observations(self):
        return TensorDict(self._observation, [self.num_envs])

    def step(self, actions):
        self._observation, reward, terminated, truncated, _ = self.env.step(actions.clamp(-1, 1))
        extras = {"time_outs": truncated & ~terminated}
        return self.get_observations(), reward * self._reward_scale, terminated | truncated, extras


def make_runner(envs, steps, hidden, activation, initial_std, algorithm):
    """`steps` are those of each env in an iteration, and `algorithm` has the arguments of rsl_rl's PPO."""
    network = dict(class_name="MLPModel", hidden_dims=hidden, activation=activation, obs_normalization=True)
    settings = dict(
        num_steps_per_env=steps,
        obs_groups=dict(actor=["policy"], critic=["policy", "critic"]),
        actor=network | dict(distribution_cfg=dict(class_name="GaussianDistribution", init_std=initial_std)),
        critic=dict(network),
        algorithm=dict(class_name="PPO", **algorithm),
    )
    return OnPolicyRunner(envs, settings)
