"""This module holds the translation of DI-engine's PPO, A2C and IMPALA, and of its RND."""

import math

from hpcrl.compat.keys import Keys
from hpcrl.compat.policies.shared import (
    Policy,
    Section,
    Setting,
    encoder_keys,
    head_widths,
)
from hpcrl.core.errors import InputError


def _actor_critic(keys: Keys, setting: Setting) -> Section:
    keys.only("policy.model.sigma_type", "independent", "the deviations are free parameters")
    keys.only("policy.model.bound_type", None, "the mean is not squashed, but actions are clipped")
    if keys.peek("policy.action_space") == "hybrid" or keys.use("policy.multi_agent", False):
        raise InputError(
            "Hybrid actions and multi_agent are not supported in DI-engine's configs. Write a native one."
        )
    shared = keys.use(
        "policy.model.share_encoder", True, "convolutions are shared in any case" * setting.has_images
    )
    heads = {
        "head_hidden": head_widths(keys, "actor_", 64),
        "value_head_hidden": head_widths(keys, "critic_", 64),
    }
    return encoder_keys(keys, setting) | heads | {"shared": bool(shared)}


def _clipping(keys: Keys, kind: str | None, limit_key: str) -> float | None:
    """Returns `max_grad_norm`, or None for no clipping. `kind` is the policy's default clip type."""
    if keys.peek("policy.learn.grad_clip_type", kind) not in (None, "clip_norm"):
        keys.only("policy.learn.grad_clip_type", None, "the gradient's norm is clipped")
    else:
        keys.use("policy.learn.grad_clip_type")
    limit = keys.use(f"policy.learn.{limit_key}", 0.5)
    return limit if keys.peek("policy.learn.grad_clip_type", kind) else None


def _nearest_divisor(whole: int, wanted: float) -> int:
    small = [one for one in range(1, math.isqrt(whole) + 1) if not whole % one]
    return min([*small, *(whole // one for one in small)], key=lambda one: abs(one - wanted))


def _batches(keys: Keys, setting: Setting) -> Section:
    """Returns the `algo` keys that PPO and A2C share."""
    steps, wanted = keys.count("policy.collect.n_sample", None), keys.count("policy.learn.batch_size", 64)
    minibatch = _nearest_divisor(steps, wanted)
    keys.use(
        "policy.learn.batch_size", note=f"as {minibatch}, which divides n_sample" * (minibatch != wanted)
    )
    return {
        "gae_lambda": keys.use("policy.collect.gae_lambda", 0.95),
        "batch_steps": steps * setting.ranks,
        "unroll_steps": _nearest_divisor(steps, steps / setting.envs),
        "minibatch_size": minibatch * setting.ranks,
        "max_lag": 0,
        "normalize_observations": False,
        "value_per_channel": False,
    }


def a2c(keys: Keys, setting: Setting) -> Policy:
    keys.ignore(r"policy\.learn\.epoch_per_collect", "DI-engine does not read it for this algorithm either")
    betas, epsilon = keys.use("policy.learn.betas", (0.9, 0.999)), keys.use("policy.learn.eps", 1e-8)
    algo = {
        "name": "a2c",
        "learning_rate": keys.use("policy.learn.learning_rate", 1e-3),
        "optimizer_kwargs": {"betas": [float(one) for one in betas], "eps": epsilon},
        "discount": keys.use("policy.collect.discount_factor", 0.9),
        "value_weight": keys.use("policy.learn.value_weight", 0.5),
        "entropy_weight": keys.use("policy.learn.entropy_weight", 0.01),
        "standardize_advantages": keys.use("policy.learn.adv_norm", False),
        "normalize_returns": False,
        "max_grad_norm": keys.use("policy.learn.grad_norm", 0.5),
        **_batches(keys, setting),
    }
    return Policy(algo, _actor_critic(keys, setting), algo["batch_steps"])  # which it counts as one update


def _rnd(keys: Keys) -> Section:
    keys.only("reward_model.intrinsic_reward_type", "add", "the bonus is added to the reward")
    keys.only("reward_model.obs_norm", True, "observations are standardised")
    keys.only("reward_model.extrinsic_reward_norm_max", 1, "the env's reward is not scaled")
    keys.ignore(r"reward_model\.obs_shape", "the env's spaces say that")
    keys.ignore(
        r"reward_model\.(batch_size|clear_buffer_per_iters)", "the predictor learns from each batch once"
    )
    *hidden, outputs = keys.use("reward_model.hidden_size_list", [64, 64, 128]) or [128]
    note = "of the error over its running deviation, and not of the error scaled to [0, 1] in each batch"
    weight = keys.use("reward_model.intrinsic_reward_rescale", 0.01, note)
    return {
        "name": "rnd",
        "rnd_weight": keys.use("reward_model.intrinsic_reward_weight", weight, note),
        "rnd_hidden": hidden,
        "rnd_outputs": outputs,
        "rnd_learning_rate": keys.use("reward_model.learning_rate", 1e-3),
        "rnd_updates": keys.count("reward_model.update_per_collect", 100),
    }


def ppo(keys: Keys, setting: Setting) -> Policy:
    batches, epochs = _batches(keys, setting), keys.count("policy.learn.epoch_per_collect", 10)
    keys.only("policy.recompute_adv", False, "advantages are computed once for each batch")
    keys.only("policy.learn.adv_norm", True, "advantages are standardised")
    keys.only("policy.learn.ppo_param_init", True, "weights start orthogonal")
    keys.only("policy.learn.kl_beta", 0, "there is no KL penalty; see algo.teacher")
    algo = {
        "name": "ppo",
        "learning_rate": keys.use("policy.learn.learning_rate", 3e-4),
        "discount": keys.use("policy.collect.discount_factor", 0.99),
        "epochs": epochs,
        "clip": keys.use("policy.learn.clip_ratio", 0.2),
        "value_weight": keys.use("policy.learn.value_weight", 0.5, "halved, as DI-engine halves the loss")
        / 2,
        "entropy_weight": keys.use("policy.learn.entropy_weight", 0.0),
        "normalize_returns": keys.use("policy.learn.value_norm", True),
        "max_grad_norm": _clipping(keys, "clip_norm", "grad_clip_value"),
        **batches,
        **(_rnd(keys) if keys.use("create.reward_model.type") == "rnd" else {}),
    }
    stop = {}
    if "policy.learn.lr_scheduler.epoch_num" in keys:
        keys.only("policy.learn.lr_scheduler.min_lr_lambda", 0, "the rate falls to zero")
        rounds = keys.count("policy.learn.lr_scheduler.epoch_num", None, "the run ends there")
        algo["learning_rate_schedule"], stop["env_steps"] = "linear", rounds * algo["batch_steps"]
    return Policy(algo, _actor_critic(keys, setting), batches["minibatch_size"] / epochs, stop)


def impala(keys: Keys, setting: Setting) -> Policy:
    length = keys.count("policy.unroll_len", keys.count("policy.collect.unroll_len", 32))
    batch = keys.count("policy.learn.batch_size", 16)
    reuse = (
        keys.count("policy.learn.update_per_collect", 4, "in algo.epochs")
        * batch
        / keys.count("policy.collect.n_sample", 16, "in algo.epochs")
    )
    keys.ignore(
        r"policy\.(other\.replay_buffer\..*|random_collect_size)",
        "each batch is learned at once, as often as the replay ratio says",
    )
    keys.only("policy.priority", False, "IMPALA has no replay to prioritize")
    keys.only("policy.learn.optim", "adam", "the optimiser is Adam")
    algo = {
        "name": "impala",
        "learning_rate": keys.use("policy.learn.learning_rate", 5e-4),
        "discount": keys.use("policy.learn.discount_factor", 0.99),
        "unroll_steps": length,
        "batch_steps": batch * length * setting.ranks,
        "epochs": max(1, round(reuse)),
        "value_weight": keys.use("policy.learn.value_weight", 0.5),
        "entropy_weight": keys.use("policy.learn.entropy_weight", 1e-4),
        "trace_decay": keys.use("policy.learn.lambda_", 0.95),
        "rho_clip": keys.use("policy.learn.rho_clip_ratio", 1.0),
        "trace_clip": keys.use("policy.learn.c_clip_ratio", 1.0),
        "policy_rho_clip": keys.use("policy.learn.rho_pg_clip_ratio", 1.0),
        "normalize_observations": False,
        "max_grad_norm": _clipping(keys, None, "clip_value"),
    }
    return Policy(algo, _actor_critic(keys, setting), algo["batch_steps"] / algo["epochs"])
