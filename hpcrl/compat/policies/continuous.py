"""This module holds the translation of DI-engine's SAC, DDPG, TD3 and TD3+BC."""

from hpcrl.compat.keys import Keys
from hpcrl.compat.policies.shared import Policy, Section, Setting, dataset_path, head_widths, replay_keys
from hpcrl.core.errors import InputError


def sac(keys: Keys, setting: Setting) -> Policy:
    keys.only("policy.model.twin_critic", True, "there are two critics")
    keys.only("policy.learn.log_space", True, "the temperature is learned as its logarithm")
    keys.only("policy.priority", False, "replay is uniform")
    replay = replay_keys(keys, setting, batch=256, n_sample=1, updates=1, size=1_000_000)
    algo = {
        "name": "sac",
        "learning_rate": keys.use("policy.learn.learning_rate_q", 3e-4),
        "actor_learning_rate": keys.use("policy.learn.learning_rate_policy", 3e-4),
        "temperature_learning_rate": keys.use("policy.learn.learning_rate_alpha", 3e-4),
        "discount": keys.use("policy.learn.discount_factor", 0.99),
        "target_step": keys.use("policy.learn.target_theta", 0.005),
        "temperature": keys.use("policy.learn.alpha", 0.2),
        "learn_temperature": keys.use("policy.learn.auto_alpha", True),
        "target_entropy": keys.use("policy.learn.target_entropy"),
        **replay,
        "warmup_steps": replay["warmup_steps"] if "policy.random_collect_size" in keys else 10_000,
    }
    return Policy(algo, _model(keys, 64), replay["steps_per_update"])


def _model(keys: Keys, width: int) -> Section:
    head = head_widths(keys, "actor_", width)
    width = keys.count("policy.model.actor_head_hidden_size", width)
    for key, value in ("hidden_size", width), ("layer_num", len(head)):
        keys.only(f"policy.model.critic_head_{key}", value, "the critics have the actor's shape")
    return {"hidden": [width, *head]}


def ddpg(keys: Keys, setting: Setting) -> Policy:
    return _td3(keys, setting, is_twin=False)


def td3(keys: Keys, setting: Setting) -> Policy:
    return _td3(keys, setting, is_twin=True)


def td3_bc(keys: Keys, setting: Setting) -> Policy:
    keys.ignore(r"env\.norm_obs\.offline_stats\..*", "the statistics are always the dataset's")
    offline = {
        "dataset": dataset_path(keys, setting),
        "bc_alpha": keys.use("policy.learn.alpha", 2.5),
        "normalize_observations": keys.use("env.norm_obs.use_norm", False)
        or keys.use("policy.collect.normalize_states", False),
        "max_grad_norm": 1.0,
        "warmup_steps": 0,
    }
    return _td3(keys, setting, is_twin=True, width=256, size=1_000_000).having(offline)


def _td3(keys: Keys, setting: Setting, *, is_twin: bool, width: int = 64, size: int = 100_000) -> Policy:
    """`is_twin` chooses TD3's defaults over DDPG's."""
    if keys.peek("policy.action_space") == "hybrid":
        raise InputError(
            "Hybrid actions are not supported in DI-engine's ddpg. Write a native config for ppo."
        )
    keys.only("policy.priority", False, "replay is uniform")
    keys.only("policy.reward_batch_norm", False, "rewards are not normalised")
    replay = replay_keys(keys, setting, batch=256, n_sample=1, updates=1, size=size)
    every = keys.count("policy.learn.actor_update_freq", 1 + is_twin)
    theta = keys.use("policy.learn.target_theta", 0.005, "compounded over actor_update_freq" * (every > 1))
    limit = keys.use("policy.learn.noise_range.max", 0.5)
    keys.only("policy.learn.noise_range.min", -limit, "the range is symmetric")
    algo = {
        "name": "td3",
        "learning_rate": keys.use("policy.learn.learning_rate_critic", 1e-3),
        "actor_learning_rate": keys.use("policy.learn.learning_rate_actor", 1e-3),
        "discount": keys.use("policy.learn.discount_factor", 0.99),
        "critics": 2 if keys.use("policy.model.twin_critic", is_twin) else 1,
        "actor_every_updates": every,
        "target_step": round(1 - (1 - theta) ** every, 12),  # DI-engine moves its targets at every update
        "exploration_noise": keys.use("policy.collect.noise_sigma", 0.1),
        "target_noise": keys.use("policy.learn.noise_sigma", 0.2)
        * bool(keys.use("policy.learn.noise", is_twin)),
        "target_noise_clip": limit,
        **replay,
        "warmup_steps": replay["warmup_steps"] if "policy.random_collect_size" in keys else 25_000,
    }
    return Policy(algo, _model(keys, width), replay["steps_per_update"])
