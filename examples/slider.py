"""An env in JAX, in which a puck is pushed to the origin. Train on it with env.factory="slider:make"."""

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box

from hpcrl.envs.simulators.jax_bridge import JaxEnvs


class Slider:
    action_space = Box(-1, 1, (2,), np.float32)

    def __init__(self, reach):
        self.params = {"reach": reach, "max_episode_steps": 50}

    def reset(self, key, params):
        position = params["reach"] * jax.random.uniform(key, (2,), minval=-1, maxval=1)
        return position, position

    def step(self, key, state, action, params):
        position = state + 0.1 * action
        distance = jnp.linalg.norm(position)
        has_arrived = distance < 0.1
        return position, position, -distance, has_arrived, False, {"success": has_arrived}


def make(num_envs, device, seed, reach=1.0):
    return JaxEnvs(Slider(reach), num_envs, device, seed)
