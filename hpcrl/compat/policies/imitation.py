"""This module holds the translation of DI-engine's cloning policies."""

import math

from hpcrl.compat.keys import Keys
from hpcrl.compat.policies.shared import (
    Policy,
    Setting,
    dataset_path,
    encoder_keys,
    head_widths,
)
from hpcrl.config.fields import is_script
from hpcrl.core.errors import InputError


def bc(keys: Keys, setting: Setting) -> Policy:
    path = dataset_path(keys, setting)
    keys.only("policy.learn.optimizer", "Adam", "the optimiser is Adam, without weight decay")
    keys.only("policy.loss_type", "mse_loss", "the loss is the squared error")
    batch = keys.count("policy.learn.batch_size", 32) * setting.ranks
    algo = {
        "name": "bc",
        "dataset": path,
        "learning_rate": keys.use("policy.learn.learning_rate", 1e-5),
        "batch_size": batch,
        "batch_steps": 32 * batch,
        "normalize_observations": False,
        "max_grad_norm": None,
    }
    if keys.peek("policy.continuous"):
        width = keys.count("policy.model.actor_head_hidden_size", 64)
        return Policy(
            algo, {"activation": "relu", "hidden": [width, *head_widths(keys, "actor_", 64)]}, batch
        )
    model = encoder_keys(keys, setting)
    return Policy(algo, model | {"head_hidden": head_widths(keys, "", model["hidden"][-1])}, batch)


def imitation(keys: Keys, setting: Setting) -> Policy:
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
