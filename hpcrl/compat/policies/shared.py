"""This module holds what the translations of several policies share."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from hpcrl.compat.keys import Keys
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

    def having(self, algo: Section) -> "Policy":
        return self._replace(algo=self.algo | algo)


def encoder_keys(keys: Keys, setting: Setting) -> Section:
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


def head_widths(keys: Keys, prefix: str, width: int) -> list[int]:
    layers = int(keys.use(f"policy.model.{prefix}head_layer_num", 1))
    return [keys.count(f"policy.model.{prefix}head_hidden_size", width)] * layers


def replay_keys(
    keys: Keys, setting: Setting, *, batch: int, n_sample: int, updates: int, size: int, length: int = 1
) -> Section:
    """Returns the replay keys of an `algo` section.

    `batch`, `n_sample`, `updates` and `size` are DI-engine's defaults for the policy. `length` is the number
    of env steps in one of DI-engine's samples.
    """
    batch_size = keys.count("policy.learn.batch_size", batch, "for each rank") * setting.ranks
    if "policy.collect.n_episode" in keys and "env.n_bits" in keys:  # bitflip collects whole episodes
        n_sample = keys.count("policy.collect.n_episode", None, "in the replay ratio") * keys.count(
            "env.n_bits", None
        )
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


def dataset_path(keys: Keys, setting: Setting) -> str | None:
    """Returns the config's dataset, or None if --set replaces it. It refuses one that hpcrl cannot read."""
    path = keys.use("policy.collect.data_path", "")
    if "algo.dataset" not in setting.overrides and not path.endswith((".h5", ".hdf5")):
        found = (
            f"names {path!r}, a pickled dataset, and hpcrl unpickles nothing" if path else "names no dataset"
        )
        raise InputError(
            f"This {keys.peek('create.policy.type')} config {found}. Write one with `hpcrl record`, and give "
            "--set algo.dataset=FILE.h5."
        )
    keys.only("policy.learn.train_epoch", None, "nothing counts epochs; set stop.updates")
    return path or None
