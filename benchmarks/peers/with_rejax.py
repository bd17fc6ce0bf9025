"""W6 and W7 in Rejax: with_rejax.py WORKLOAD FOLDER."""

import functools
import json
import sys
import time
from pathlib import Path

import jax
from rejax import PPO, SAC

workload, folder = sys.argv[1:]
if workload == "w6":
    ITERATIONS = 4  # in one compiled loop, between two reports
    algorithm = PPO.create(
        env="CartPole-v1",
        num_envs=1024,
        num_steps=32,
        num_epochs=4,
        num_minibatches=4,
        normalize_observations=True,
        max_grad_norm=0.5,
        agent_kwargs=dict(activation="tanh", hidden_layer_sizes=(64, 64)),
    )
else:
    ITERATIONS = 8
    algorithm = SAC.create(
        env="Pendulum-v1",
        num_envs=1024,
        num_epochs=2,
        batch_size=2048,
        fill_buffer=8192,
        buffer_size=2**20,
        hidden_layer_sizes=(256, 256),
    )


@functools.partial(jax.jit, donate_argnums=0)
def train(state):
    return jax.lax.fori_loop(0, ITERATIONS, lambda _, state: algorithm.train_iteration(state), state)


state = jax.tree.map(jax.numpy.array, algorithm.init_state(jax.random.PRNGKey(0)))
while True:
    state = train(state)
    trained = [getattr(state, name) for name in ("actor_ts", "critic_ts", "alpha_ts") if hasattr(state, name)]
    counted = dict(
        env_steps=int(state.global_step),
        updates=min(int(part.step) for part in trained),
        parameters=sum(leaf.size for part in trained for leaf in jax.tree.leaves(part.params)),
    )
    with Path(folder, "progress.jsonl").open("a") as file:
        print(json.dumps({"time": time.time(), **counted}), file=file)
