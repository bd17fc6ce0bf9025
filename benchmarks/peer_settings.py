"""Translates an hpcrl config into the settings of other libraries, as far as they have them."""

import math
from typing import Any

from hpcrl.config import Config

_DEFAULT_STD = math.exp(-0.5)


def _hidden(config: Config) -> list[int]:
    return list(config.model.hidden or ([256, 256] if config.algo.name in ("sac", "td3") else [64, 64]))


def _activation(config: Config) -> str:
    return config.model.activation or ("tanh" if config.algo.name in ("ppo", "a2c") else "relu")


def _replay_envs(config: Config) -> int:
    """Returns enough envs that one step of them all earns an update."""
    return max(config.collector.envs, math.ceil(config.algo.steps_per_update))


def for_sb3(config: Config) -> dict[str, Any]:
    """Also for SBX. Where hpcrl standardises the critic's targets, these scale the rewards."""
    algo: Any = config.algo
    settings = dict(
        learning_rate=algo.learning_rate,
        gamma=algo.discount,
        activation=_activation(config),
        policy_kwargs=dict(net_arch=_hidden(config)),
    )
    scales_rewards = getattr(algo, "normalize_returns", False)
    if algo.normalize_observations or scales_rewards:
        settings["normalize"] = dict(norm_obs=algo.normalize_observations, norm_reward=scales_rewards)
    if algo.name in ("ppo", "a2c"):
        settings["policy_kwargs"]["log_std_init"] = math.log(config.model.initial_std or _DEFAULT_STD)
        settings["policy_kwargs"]["ortho_init"] = config.model.initial_weights == "orthogonal"
        settings |= dict(
            envs=algo.batch_steps // algo.unroll_steps,
            n_steps=algo.unroll_steps,
            gae_lambda=algo.gae_lambda,
            ent_coef=algo.entropy_weight,
            vf_coef=algo.value_weight,
            max_grad_norm=algo.max_grad_norm,
        )
        if algo.name == "a2c":
            return settings | dict(use_rms_prop=False, normalize_advantage=algo.standardize_advantages)
        return settings | dict(batch_size=algo.minibatch_size, n_epochs=algo.epochs, clip_range=algo.clip)
    envs = _replay_envs(config)
    settings |= dict(
        envs=envs,
        train_freq=1,
        gradient_steps=round(envs / algo.steps_per_update),
        batch_size=algo.batch_size,
        buffer_size=algo.replay_capacity,
        learning_starts=algo.warmup_steps,
        n_steps=algo.n_step,
        tau=algo.target_step,
    )
    if algo.name == "dqn":
        return settings | dict(
            target_update_interval=round(algo.target_every_updates * algo.steps_per_update),
            exploration_fraction=algo.epsilon.steps / config.stop.env_steps,
            exploration_final_eps=algo.epsilon.end,
        )
    if algo.name == "td3":
        return settings | dict(noise=algo.exploration_noise, policy_delay=algo.actor_every_updates)
    return settings | dict(ent_coef=f"auto_{algo.temperature}")


def for_rejax(config: Config) -> dict[str, Any]:
    """Rejax clips each element of a gradient, always clips PPO's values, and takes time limits for ends."""
    algo: Any = config.algo
    settings = dict(
        learning_rate=algo.learning_rate,
        gamma=algo.discount,
        normalize_observations=algo.normalize_observations,
    )
    if algo.name == "sac":
        envs = _replay_envs(config)
        updates = round(envs / algo.steps_per_update)
        return settings | dict(
            agent_kwargs=dict(activation=_activation(config)),
            hidden_layer_sizes=_hidden(config),
            num_envs=envs,
            num_epochs=updates,
            batch_size=algo.batch_size,
            buffer_size=min(algo.replay_capacity, config.stop.env_steps),
            fill_buffer=algo.warmup_steps,
            temperature=algo.temperature,
            polyak=(1 - algo.target_step) ** updates,  # its targets move once for a step of all envs
        )
    settings |= dict(
        num_envs=algo.batch_steps // algo.unroll_steps,
        num_steps=algo.unroll_steps,
        num_epochs=algo.epochs,
        num_minibatches=algo.batch_steps // algo.minibatch_size,
        max_grad_norm=algo.max_grad_norm,
    )
    if algo.name == "pqn":
        return settings | dict(td_lambda=algo.trace_decay, exploration_fraction=0.1, eps_end=0.05)
    return settings | dict(
        agent_kwargs=dict(activation=_activation(config), hidden_layer_sizes=_hidden(config)),
        normalize_rewards=algo.normalize_returns,
        gae_lambda=algo.gae_lambda,
        clip_eps=algo.clip,
        ent_coef=algo.entropy_weight,
        vf_coef=algo.value_weight,
    )


def for_rsl_rl(config: Config) -> dict[str, Any]:
    """rsl_rl cannot standardise its critic's targets, so its rewards are scaled to give values of about 1."""
    algo: Any = config.algo
    return dict(
        envs=algo.batch_steps // algo.unroll_steps,
        reward_scale=1 - algo.discount if algo.normalize_returns else 1.0,
        steps=algo.unroll_steps,
        hidden=_hidden(config),
        activation=_activation(config),
        initial_std=config.model.initial_std or _DEFAULT_STD,
        algorithm=dict(
            num_learning_epochs=algo.epochs,
            num_mini_batches=algo.batch_steps // algo.minibatch_size,
            learning_rate=algo.learning_rate,
            schedule="fixed",
            gamma=algo.discount,
            lam=algo.gae_lambda,
            clip_param=algo.clip,
            entropy_coef=algo.entropy_weight,
            value_loss_coef=algo.value_weight,
            max_grad_norm=algo.max_grad_norm,
            use_clipped_value_loss=False,
        ),
    )
