"""Translates the PPO settings that a simulator's task has for rsl_rl into a config."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from hpcrl.config.fields import merged
from hpcrl.core.errors import InputError
from hpcrl.core.installation import explaining_missing
from hpcrl.spaces.spec import is_within

# Settings that do not bear on what is learned, or that the env's adapter applies.
_BOOKKEEPING = {
    *("run_name", "logger", "wandb_project", "wandb_tags", "upload_model", "resume", "load_run"),
    *("load_checkpoint", "clip_actions"),
}
# Settings of which hpcrl has only these values.
_ONLY: dict[str, list[Any]] = {
    "class_name": ["OnPolicyRunner"],
    "algorithm.class_name": ["PPO"],
    "algorithm.normalize_advantage_per_mini_batch": [False],
    "algorithm.share_cnn_encoders": [False],
    "actor.class_name": ["MLPModel"],
    "critic.class_name": ["MLPModel"],
    "actor.distribution_cfg.class_name": ["GaussianDistribution"],
    "actor.distribution_cfg.std_type": ["scalar", "log"],
}
_ACTIVATIONS = {"elu": "elu", "gelu": "gelu", "relu": "relu", "swish": "silu", "tanh": "tanh"}
_OPTIMIZERS = {"adam": "adam", "adamw": "adamw", "rmsprop": "rmsprop", "sgd": "torch.optim:SGD"}
_EVALUATIONS = 10  # in a whole run


def task_config(
    env_id: str, *, envs: int, ranks: int = 1, nodes: int = 1, without: Collection[str] = (), **sections: Any
) -> dict[str, Any]:
    """Returns the config with which PPO trains a task of mjlab as its own rsl_rl settings say.

    Args:
        env_id: The task, such as "mjlab/Mjlab-Cartpole-Balance".
        envs: The envs of one rank.
        ranks: The ranks on each node.
        nodes: The learner's nodes.
        without: The settings that cannot be carried over, and may be dropped.
        **sections: Sections of a config, which are merged into the result.
    """
    suite, _, task = env_id.partition("/")
    if suite != "mjlab":
        raise InputError(
            f'task_config reads the settings of mjlab\'s tasks, such as "mjlab/Mjlab-Cartpole-Balance", and '
            f"not of {env_id!r}. Write that task's config by hand."
        )
    for name, count in ("envs", envs), ("ranks", ranks), ("nodes", nodes):
        if not isinstance(count, int) or count < 1:
            raise InputError(f"task_config: {name} must be a whole number from 1, not {count!r}.")
    with explaining_missing("hpcrl.task_config"):
        from hpcrl.envs.simulators.mjlab import task_settings

    settings = dataclasses.asdict(task_settings(task)[1])
    config = translated(settings, envs * ranks * nodes, without)
    own = {"env": {"id": env_id}, "learner": {"envs": envs, "ranks_per_node": ranks, "nodes": nodes}}
    return merged(merged(config, own), sections)


def translated(settings: Mapping[str, Any], envs: int, without: Collection[str] = ()) -> dict[str, Any]:
    """Returns the config for rsl_rl's settings and so many envs in all, but for the env and the ranks."""
    left = dict(_flattened(settings))
    if left.get("class_name") != "OnPolicyRunner":
        raise InputError(f"task_config: the task trains with {left.get('class_name')}, and not with PPO.")
    take = left.pop  # whatever is left at the end has not been carried over
    unroll_steps = take("num_steps_per_env")
    batch_steps = envs * unroll_steps
    minibatches = take("algorithm.num_mini_batches")
    if batch_steps % minibatches:
        raise InputError(
            f"task_config: {envs} envs of {unroll_steps} steps do not divide into the task's {minibatches} "
            f"minibatches. Make envs a multiple of {minibatches}."
        )
    env_steps = batch_steps * take("max_iterations")
    clip = take("algorithm.clip_param")
    desired_kl = take("algorithm.desired_kl")
    optimizer = _chosen(left, "algorithm.optimizer", _OPTIMIZERS) or "adam"
    algo = {
        "name": "ppo",
        "unroll_steps": unroll_steps,
        "batch_steps": batch_steps,
        "minibatch_size": batch_steps // minibatches,
        "epochs": take("algorithm.num_learning_epochs"),
        "learning_rate": take("algorithm.learning_rate"),
        "desired_kl": desired_kl if take("algorithm.schedule") == "adaptive" else None,
        "optimizer": optimizer,
        "optimizer_epsilon": 1e-8,
        "discount": take("algorithm.gamma"),
        "gae_lambda": take("algorithm.lam"),
        "clip": clip,
        "value_clip": clip if take("algorithm.use_clipped_value_loss") else None,
        "value_weight": take("algorithm.value_loss_coef"),
        "entropy_weight": take("algorithm.entropy_coef"),
        "max_grad_norm": take("algorithm.max_grad_norm"),
        "clip_critic_apart": True,
        "normalize_returns": False,
        "normalize_observations": _of_both(left, "obs_normalization"),
    }
    config = {
        "name": take("experiment_name"),
        "seed": take("seed"),
        "env": {"log_info": ["log"]},
        "algo": algo,
        "model": _model(left),
        "eval": {"every_steps": max(batch_steps, env_steps // _EVALUATIONS)},
        "checkpoint": {"keep_every_steps": batch_steps * take("save_interval")},
        "stop": {"env_steps": env_steps},
    }
    if refused := [f"{key}={value!r}" for key, value in left.items() if not _may_drop(key, value, without)]:
        raise InputError(
            f"task_config: hpcrl has nothing for these settings of the task: {', '.join(refused)}. To train "
            "all the same, list their keys in without=[...]."
        )
    return config


def _model(left: dict[str, Any]) -> dict[str, Any]:
    for network in "actor", "critic":  # these count only with an rnn_type, which is refused
        del left[f"{network}.rnn_hidden_dim"], left[f"{network}.rnn_num_layers"]
    if left["critic.activation"] == left["actor.activation"]:
        del left["critic.activation"]
    actor, critic = list(left.pop("actor.hidden_dims")), list(left.pop("critic.hidden_dims"))
    model = {
        "shared": False,
        "initial_weights": "torch",
        "activation": _chosen(left, "actor.activation", _ACTIVATIONS),
        "initial_std": left.pop("actor.distribution_cfg.init_std", 1.0),
    }
    if actor == critic:
        model["hidden"] = actor
    else:
        model |= {"hidden": [], "head_hidden": actor, "value_head_hidden": critic}
    left.pop("obs_groups.critic", None)  # hpcrl's critic reads every group
    # The adapter hides all other groups. Some of these may have names that would hide them too.
    model["actor_sees"] = [group for group in left.pop("obs_groups.actor", ()) if group != "actor"]
    return model


def _of_both(left: dict[str, Any], key: str) -> Any:
    """Takes the actor's value of a setting that hpcrl has once, and the critic's if that is the same."""
    value = left.pop(f"actor.{key}")
    if left[f"critic.{key}"] == value:
        del left[f"critic.{key}"]
    return value


def _chosen(left: dict[str, Any], key: str, names: Mapping[str, str]) -> str | None:
    """Takes a setting if hpcrl has a name for its value."""
    return names[left.pop(key)] if left[key] in names else None


def _may_drop(key: str, value: Any, without: Collection[str]) -> bool:
    return is_within(key, *without) or value is None or key in _BOOKKEEPING or value in _ONLY.get(key, [])


def _flattened(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
