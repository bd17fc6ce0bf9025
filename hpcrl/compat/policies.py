"""This module holds the translation of DI-engine's policies to `algo` and `model` sections.

Every default here is DI-engine's own.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from hpcrl.compat.keys import Keys
from hpcrl.config.fields import is_script
from hpcrl.core.errors import InputError

Section = dict[str, Any]


class Setting(NamedTuple):
    """A setting holds what a policy's translation depends on, besides the policy's own keys."""

    ranks: int  # DI-engine's batches and collections are per rank
    envs: int
    has_images: bool
    overrides: Mapping[str, Any]


class Policy(NamedTuple):
    """This tuple holds the native config sections for one DI-engine policy."""

    algo: Section
    model: Section
    steps_per_update: float  # env steps; converts DI-engine's eval_freq, which counts updates
    stop: Section = {}  # noqa: RUF012


def _encoder(keys: Keys, setting: Setting) -> Section:
    widths = list(keys.use("policy.model.encoder_hidden_size_list", [128, 128, 64]))
    activation = type(keys.peek("policy.model.activation")).__name__.lower()
    if activation in ("tanh", "relu"):
        keys.use("policy.model.activation")
    keys.only("policy.model.norm_type", None, "layers are not normalised")
    model: Section = {"activation": "tanh" if activation == "tanh" else "relu", "hidden": widths}
    if not widths or (setting.has_images and len(widths) < 3):
        raise InputError(f"policy.model.encoder_hidden_size_list is {widths}, which is too short.")
    if setting.has_images and keys.use("policy.model.impala_cnn_encoder", False):
        return model | {"encoder": "impala", "channels": widths[:-1], "hidden": widths[-1:]}
    if setting.has_images and len(widths) > 4:
        keys.only("policy.model.encoder_hidden_size_list", None, "the residual blocks are left out")
    return model | {"channels": widths[:3], "hidden": widths[-1:]} if setting.has_images else model


def _head(keys: Keys, prefix: str, width: int) -> list[int]:
    layers = int(keys.use(f"policy.model.{prefix}head_layer_num", 1))
    return [keys.count(f"policy.model.{prefix}head_hidden_size", width)] * layers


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
    heads = {"head_hidden": _head(keys, "actor_", 64), "value_head_hidden": _head(keys, "critic_", 64)}
    return _encoder(keys, setting) | heads | {"shared": bool(shared)}


def _clipping(keys: Keys, kind: str | None, limit_key: str) -> float | None:
    """Returns `max_grad_norm`, or None for no clipping. `kind` is the policy's default clip type."""
    if keys.peek("policy.learn.grad_clip_type", kind) not in (None, "clip_norm"):
        keys.only("policy.learn.grad_clip_type", None, "the gradient's norm is clipped")
    else:
        keys.use("policy.learn.grad_clip_type")
    limit = keys.use(f"policy.learn.{limit_key}", 0.5)
    return limit if keys.peek("policy.learn.grad_clip_type", kind) else None


def _replay(
    keys: Keys, setting: Setting, *, batch: int, n_sample: int, updates: int, size: int, length: int = 1
) -> Section:
    """Returns the replay keys of an `algo` section.

    `batch`, `n_sample`, `updates` and `size` are DI-engine's defaults for the policy. `length` is the number
    of env steps in one of DI-engine's samples.
    """
    batch_size = keys.count("policy.learn.batch_size", batch, "for each rank") * setting.ranks
    collected = (
        keys.count("policy.collect.n_sample", n_sample, "in the replay ratio") * setting.ranks * length
    )
    random_steps = keys.use("policy.random_collect_size", 0, "as warm-up")
    keys.only("policy.other.replay_buffer.max_use", math.inf, "the replay ratio alone bounds reuse")
    return {
        "batch_size": batch_size,
        "steps_per_update": collected
        / keys.count("policy.learn.update_per_collect", updates, "in the replay ratio"),
        "replay_capacity": keys.count("policy.other.replay_buffer.replay_buffer_size", size) * length,
        "warmup_steps": int(max(random_steps, batch_size)) * length,
        "max_grad_norm": None,
    }


def _q_learning(keys: Keys, *, prioritized: bool, end: float) -> Section:
    """Returns the `algo` keys that DQN and R2D2 share. `prioritized` and epsilon's `end` are defaults."""
    buffer = "policy.other.replay_buffer."
    is_weighted = keys.use("policy.priority_IS_weight", prioritized)
    return {
        "loss": "squared",
        "dueling": keys.use("policy.model.dueling", True),
        "epsilon": {
            "schedule": "linear" if keys.use("policy.other.eps.type", "exp") == "linear" else "exponential",
            "start": keys.use("policy.other.eps.start", 0.95),
            "end": keys.use("policy.other.eps.end", end),
            "steps": keys.count("policy.other.eps.decay", 10_000),
        },
        "prioritized": keys.use("policy.priority", prioritized)
        and keys.peek("create.replay_buffer.type", "advanced") == "advanced",
        "priority_alpha": 2
        * keys.use(f"{buffer}alpha", 0.6, "doubled, as DI-engine's priorities are squared errors"),
        "priority_beta": keys.use(f"{buffer}beta", 0.4) * is_weighted,
        "priority_beta_updates": keys.use(f"{buffer}anneal_step", 100_000) * is_weighted,
    }


def _dqn(keys: Keys, setting: Setting) -> Policy:
    keys.only("policy.noisy_net", False, "exploration is epsilon-greedy")
    algo = {
        "name": "dqn",
        "learning_rate": keys.use("policy.learn.learning_rate", 1e-3),
        "discount": keys.use("policy.discount_factor", 0.97),
        "n_step": keys.count("policy.nstep", 1),
        "target_every_updates": keys.count("policy.learn.target_update_freq", 100),
        **_replay(keys, setting, batch=64, n_sample=8, updates=3, size=10_000),
        **_q_learning(keys, prioritized=False, end=0.1),
    }
    model = _encoder(keys, setting)
    return Policy(
        algo, model | {"head_hidden": _head(keys, "", model["hidden"][-1])}, algo["steps_per_update"]
    )


def _r2d2(keys: Keys, setting: Setting) -> Policy:
    burn_in, n_step = int(keys.use("policy.burnin_step", 20)), keys.count("policy.nstep", 5)
    learned = keys.count("policy.learn_unroll_len", 80)
    keys.only("policy.model.res_link", False, "there is no connection around the LSTM")
    keys.only("policy.model.lstm_type", "pytorch", "the LSTM is a plain one")
    replay = _replay(keys, setting, batch=64, n_sample=32, updates=1, size=10_000, length=burn_in + learned)
    algo = {
        "name": "r2d2",
        "learning_rate": keys.use("policy.learn.learning_rate", 1e-4),
        "discount": keys.use("policy.discount_factor", 0.997),
        "n_step": n_step,
        "burn_in_steps": burn_in,
        "unroll_steps": max(1, learned - n_step),
        "rescale_values": keys.use("policy.learn.value_rescale", True),
        "target_every_updates": 1,
        "target_step": keys.use("policy.learn.target_update_theta", 0.001),
        **replay,
        **_q_learning(keys, prioritized=True, end=0.05),
    }
    model = _encoder(keys, setting)
    width = keys.count("policy.model.head_hidden_size", model["hidden"][-1])
    return Policy(
        algo, model | {"lstm_size": width, "head_hidden": _head(keys, "", width)}, replay["steps_per_update"]
    )


def _sac(keys: Keys, setting: Setting) -> Policy:
    keys.only("policy.model.twin_critic", True, "there are two critics")
    keys.only("policy.learn.log_space", True, "the temperature is learned as its logarithm")
    keys.only("policy.priority", False, "replay is uniform")
    replay = _replay(keys, setting, batch=256, n_sample=1, updates=1, size=1_000_000)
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
    head = _head(keys, "actor_", 64)
    width = keys.count("policy.model.actor_head_hidden_size", 64)
    for key, value in ("hidden_size", width), ("layer_num", len(head)):
        keys.only(f"policy.model.critic_head_{key}", value, "the critics have the actor's shape")
    return Policy(algo, {"hidden": [width, *head]}, replay["steps_per_update"])


def _nearest_divisor(whole: int, wanted: float) -> int:
    small = [one for one in range(1, math.isqrt(whole) + 1) if not whole % one]
    return min([*small, *(whole // one for one in small)], key=lambda one: abs(one - wanted))


def _ppo(keys: Keys, setting: Setting) -> Policy:
    steps, wanted = keys.count("policy.collect.n_sample", None), keys.count("policy.learn.batch_size", 64)
    minibatch, epochs = _nearest_divisor(steps, wanted), keys.count("policy.learn.epoch_per_collect", 10)
    keys.use(
        "policy.learn.batch_size", note=f"as {minibatch}, which divides n_sample" * (minibatch != wanted)
    )
    keys.only("policy.recompute_adv", False, "advantages are computed once for each batch")
    keys.only("policy.learn.adv_norm", True, "advantages are standardised")
    keys.only("policy.learn.ppo_param_init", True, "weights start orthogonal")
    keys.only("policy.learn.kl_beta", 0, "there is no KL penalty; see algo.teacher")
    algo = {
        "name": "ppo",
        "learning_rate": keys.use("policy.learn.learning_rate", 3e-4),
        "discount": keys.use("policy.collect.discount_factor", 0.99),
        "gae_lambda": keys.use("policy.collect.gae_lambda", 0.95),
        "batch_steps": steps * setting.ranks,
        "unroll_steps": _nearest_divisor(steps, steps / setting.envs),
        "minibatch_size": minibatch * setting.ranks,
        "epochs": epochs,
        "max_lag": 0,
        "clip": keys.use("policy.learn.clip_ratio", 0.2),
        "value_weight": keys.use("policy.learn.value_weight", 0.5, "halved, as DI-engine halves the loss")
        / 2,
        "entropy_weight": keys.use("policy.learn.entropy_weight", 0.0),
        "normalize_returns": keys.use("policy.learn.value_norm", True),
        "normalize_observations": False,
        "value_per_channel": False,
        "max_grad_norm": _clipping(keys, "clip_norm", "grad_clip_value"),
    }
    stop = {}
    if "policy.learn.lr_scheduler.epoch_num" in keys:
        keys.only("policy.learn.lr_scheduler.min_lr_lambda", 0, "the rate falls to zero")
        rounds = keys.count("policy.learn.lr_scheduler.epoch_num", None, "the run ends there")
        algo["learning_rate_schedule"], stop["env_steps"] = "linear", rounds * algo["batch_steps"]
    return Policy(algo, _actor_critic(keys, setting), minibatch * setting.ranks / epochs, stop)


def _impala(keys: Keys, setting: Setting) -> Policy:
    length = keys.count("policy.unroll_len", keys.count("policy.collect.unroll_len", 32))
    batch = keys.count("policy.learn.batch_size", 16)
    reuse = (
        keys.count("policy.learn.update_per_collect", 4, "in algo.epochs")
        * batch
        / keys.count("policy.collect.n_sample", 16, "in algo.epochs")
    )
    keys.ignore(
        r"policy\.(other\.replay_buffer\..*|random_collect_size|priority)",
        "each batch is learned at once, as often as the replay ratio says",
    )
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


def _bc(keys: Keys, setting: Setting) -> Policy:
    path = keys.use("policy.collect.data_path", "")
    if "algo.dataset" not in setting.overrides and not path.endswith((".h5", ".hdf5")):
        found = (
            f"names {path!r}, a pickled dataset, and hpcrl unpickles nothing" if path else "names no dataset"
        )
        raise InputError(
            f"This bc config {found}. Write one with `hpcrl record`, and give --set algo.dataset=FILE.h5."
        )
    keys.only("policy.learn.optimizer", "Adam", "the optimiser is Adam, without weight decay")
    keys.only("policy.loss_type", "mse_loss", "the loss is the squared error")
    keys.only(
        "policy.learn.train_epoch",
        None,
        "nothing counts epochs; set stop.env_steps to that many times the data",
    )
    batch = keys.count("policy.learn.batch_size", 32) * setting.ranks
    algo = {
        "name": "bc",
        "dataset": path or None,
        "learning_rate": keys.use("policy.learn.learning_rate", 1e-5),
        "batch_size": batch,
        "batch_steps": 32 * batch,
        "normalize_observations": False,
        "max_grad_norm": None,
    }
    if keys.peek("policy.continuous"):
        width = keys.count("policy.model.actor_head_hidden_size", 64)
        return Policy(algo, {"activation": "relu", "hidden": [width, *_head(keys, "actor_", 64)]}, batch)
    model = _encoder(keys, setting)
    return Policy(algo, model | {"head_hidden": _head(keys, "", model["hidden"][-1])}, batch)


def _imitation(keys: Keys, setting: Setting) -> Policy:
    """Translates DI-engine's IL policy to behaviour cloning of the expert that `algo.expert` names."""
    if not isinstance(expert := setting.overrides.get("algo.expert"), str):
        raise InputError(
            "This config imitates a network that comes with DI-engine, so hpcrl needs an expert. Give --set "
            "algo.expert=RUN, or a function, as in --set algo.expert=hpcrl.games.football:run_and_shoot."
        )
    batch = keys.count("policy.learn.batch_size", 64) * setting.ranks
    reuse = keys.count("policy.other.replay_buffer.max_reuse", 10)
    epochs = max(1, reuse // 2)  # half, so that steps stay in the replay to mix with newer ones
    algo = {
        "name": "bc",
        "fit": "actions" if is_script(expert) else "logits",
        "learning_rate": keys.use("policy.learn.learning_rate", 2e-4),
        "batch_size": batch,
        "batch_steps": batch * math.ceil(keys.count("policy.learn.update_per_collect", 20) / epochs),
        "unroll_steps": math.gcd(batch // setting.ranks, 32),
        "epochs": epochs,
        "max_reuse": reuse,
        "replay_capacity": keys.count("policy.other.replay_buffer.replay_buffer_size", 100_000),
        "max_grad_norm": None,
    }
    return Policy(algo, {}, batch / epochs)


POLICIES: dict[str, Callable[[Keys, Setting], Policy]] = {
    "dqn": _dqn,
    "ppo": _ppo,
    "impala": _impala,
    "sac": _sac,
    "r2d2": _r2d2,
    "bc": _bc,
    "IL": _imitation,
}
