"""Trains in Rejax, on gymnax's form of the env. The settings are the algorithm's arguments."""

import jax
import jax.numpy as jnp
import rejax
from lesson import lesson
from rejax.evaluate import evaluate

temperature = lesson.settings.pop("temperature", None)  # SAC's first, for which Rejax has no argument
algorithm = rejax.get_algo(lesson.algorithm).create(
    env=lesson.env, total_timesteps=lesson.steps, **lesson.settings
)


def best_action(state, observation):
    """Rejax's own evaluation samples actions, which would cost it some of its score."""
    if algorithm.normalize_observations:
        observation = algorithm.normalize_obs(state.obs_rms_state, observation)
    if lesson.algorithm == "pqn":
        return algorithm.agent.apply(state.q_ts.params, observation[None])[0].argmax()
    actor = algorithm.actor.bind(state.actor_ts.params)
    distribution = actor._action_dist(observation[None])
    if lesson.algorithm == "sac":
        return (actor.action_loc + actor.action_scale * jnp.tanh(distribution.mode()))[0]
    return distribution.mode()[0]


@jax.jit
def train_and_evaluate(state, until):
    state = jax.lax.while_loop(lambda state: state.global_step < until, algorithm.train_iteration, state)
    _, returns = evaluate(
        lambda observation, _: best_action(state, observation),
        state.rng,
        algorithm.env,
        algorithm.env_params,
        lesson.episodes,
    )
    return state, returns.mean()


state = jax.jit(algorithm.init_state)(jax.random.PRNGKey(lesson.seed))
if temperature:
    first = state.alpha_ts.params.copy({"log_alpha": jnp.log(temperature)})
    state = state.replace(alpha_ts=state.alpha_ts.replace(params=first))
# These would otherwise change their types in training, and the second call would compile again.
if hasattr(state, "rew_rms_state"):
    state = state.replace(rew_rms_state=jax.tree.map(jnp.float32, state.rew_rms_state))
state = jax.tree.map(lambda leaf: jax.lax.convert_element_type(leaf, leaf.dtype), state)
for stage in lesson.stages():
    state, mean_return = train_and_evaluate(state, stage)
    lesson.record(state.global_step, mean_return)
