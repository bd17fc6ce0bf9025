"""This module holds the translation of a whole DI-engine file to a native config."""

import functools
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from hpcrl.compat.environments import env_section
from hpcrl.compat.keys import Finding, Keys, Translation
from hpcrl.compat.legacy_layout import modernized
from hpcrl.compat.policies import POLICIES, Setting
from hpcrl.compat.script_runner import RUNNERS, Script, run_script
from hpcrl.config.fields import merged, require_finite_tree
from hpcrl.core.errors import InputError

_OTHER_ALGORITHMS = ("reward_model", "world_model", "bco")
_REQUEST = "system.coordinator.operator_server.init_replicas_request."
_NEVER = 1e9  # DI-engine's configs turn a stop rule off with a value this large


class ForeignFile:
    """A DI-engine config file or a DIJob. Its Python runs once, however often it is translated."""

    def __init__(self, source: bytes, path: Path) -> None:
        self._source = source
        self.path = path
        self._run = functools.cache(functools.partial(run_script, path=path))

    def translate(self, overrides: Mapping[str, Any]) -> Translation:
        """Returns the native config and the findings.

        `overrides` are not applied. They only show whether the user has supplied what the file lacks.
        """
        if self.path.suffix.lower() not in (".yaml", ".yml"):
            return _from_script(self._run(self._source), self.path, overrides, {})
        from hpcrl.compat.dijob import read_dijob

        job = read_dijob(self._source, self.path, with_images="kubernetes.image" not in overrides)
        config, findings = _from_script(self._run(job.source), self.path, overrides, job.replicas)
        # Resources that the config requests from DI-engine's operator override those of the pod templates.
        requested = {"kubernetes": config["kubernetes"]}
        return Translation(merged(merged(config, job.sections), requested), job.findings + findings)


def _from_script(
    script: Script, path: Path, overrides: Mapping[str, Any], replicas: Mapping[str, int]
) -> Translation:
    """Translates a config file that has been run. `replicas` holds a DIJob's pod counts by role."""
    main, create, system = (script.names.get(f"{part}_config") for part in ("main", "create", "system"))
    if not isinstance(main, Mapping):
        raise InputError(
            f"In {path}, main_config is {main!r:.100}. It must be a dict that the file itself holds."
        )
    require_finite_tree({"main_config": main, "create_config": create, "system_config": system})
    names: dict[str, str] = {}
    if "coordinator" in main and "policy" not in main:
        values, names = modernized(main)
    elif isinstance(create, Mapping):
        values = {**main, "create": create, "system": system if isinstance(system, Mapping) else {}}
    else:
        raise InputError(
            f"{path} has no create_config, which names the env and the policy. It is for a script of its own."
        )
    keys = Keys(values | {f"{_REQUEST}{role}s.replicas": count for role, count in replicas.items()})
    _refuse_other_algorithms(keys, script)
    unknown = [
        Finding(name, "unsupported", "the main guard computes it; give it with --set")
        for name in script.unknown
    ]
    if script.records:
        unknown.append(
            Finding(script.records, "unsupported", "these settings train anew; `hpcrl record` records")
        )
    config = _sections(keys, script, overrides, is_parallel=bool(system or names))
    return Translation(
        config, [one._replace(key=names.get(one.key, one.key)) for one in keys.findings()] + unknown
    )


def _refuse_other_algorithms(keys: Keys, script: Script) -> None:
    kind = str(keys.use("create.policy.type")).removesuffix("_command")
    supported = f"hpcrl translates only {', '.join(POLICIES)}."
    if kind not in POLICIES:
        raise InputError(f"DI-engine's policy type {kind!r} is not supported: {supported}")
    is_rnd = kind == "ppo" and keys.peek("create.reward_model.type") == "rnd"
    own_runner = (
        "serial_pipeline_reward_model_onpolicy" if is_rnd else "serial_pipeline_offline" * (kind == "td3_bc")
    )
    for section in _OTHER_ALGORITHMS:
        if keys.named(rf"(create\.)?{section}\..*") and not (is_rnd and section == "reward_model"):
            raise InputError(
                f"The config has a {section} section, which makes it another algorithm than {kind}: "
                f"{supported}"
            )
    for runner in script.runners:
        if runner not in (*RUNNERS, own_runner):
            raise InputError(
                f"The config is for {runner}, which makes it another algorithm than {kind}: {supported}"
            )


def _sections(
    keys: Keys, script: Script, overrides: Mapping[str, Any], *, is_parallel: bool
) -> dict[str, Any]:
    env, reward_weights = env_section(keys, overrides)
    learner, collector, kubernetes = _topology(keys)
    ranks = learner["nodes"] * learner["ranks_per_node"]
    setting = Setting(
        ranks,
        collector["envs"] * collector["count"],
        keys.peek("create.env.type") in ("atari", "carracing") or "football" in env.get("factory", ""),
        overrides,
    )
    policy = POLICIES[keys.peek("create.policy.type").removesuffix("_command")](keys, setting)
    keys.only(
        "policy.learn.learner.hook.load_ckpt_before_run",
        "",
        "its checkpoints are pickles, so training starts anew",
    )

    episodes = 4
    if "env.evaluator_episode_num" in keys:
        episodes = keys.count("env.evaluator_env_num", 1) * keys.count("env.evaluator_episode_num", 1)
    evaluation = {"episodes": keys.count("env.n_evaluator_episode", episodes)}
    if is_parallel:
        keys.ignore(
            r"policy\.eval\.evaluator\.eval_freq", "DI-engine's parallel pipeline does not read it either"
        )
    else:
        evaluation["every_steps"] = max(
            1, round(keys.count("policy.eval.evaluator.eval_freq", 1000) * policy.steps_per_update)
        )
    goal = keys.use("env.stop_value", _NEVER)
    updates = keys.use("policy.learn.learner.train_iterations", _NEVER)
    stop = {
        "eval_return": goal if goal < _NEVER else None,
        "updates": script.arguments.get("max_train_iter", updates if updates < _NEVER else None),
        "env_steps": script.arguments.get("max_env_step"),
    }
    name = PurePosixPath(keys.use("exp_name", "")).name.lstrip(".")[:100]
    return {
        **({"name": name} if name else {}),
        "seed": script.arguments.get("seed", keys.use("seed", 0)),
        "env": env,
        "model": policy.model,
        "algo": policy.algo | {"reward_weights": reward_weights},
        "learner": learner,
        "collector": collector,
        "eval": evaluation,
        "stop": stop | policy.stop,
        "kubernetes": kubernetes,
    }


def _topology(keys: Keys) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """Returns the sections `learner`, `collector` and `kubernetes`.

    What the config requests from DI-engine's Kubernetes operator overrides its other counts.
    """
    nodes = keys.count(f"{_REQUEST}learners.replicas", keys.count("policy.learn.learner.learner_num", 1))
    count = keys.count(
        f"{_REQUEST}collectors.replicas", keys.count("policy.collect.collector.collector_num", 1)
    )
    gpus = str(keys.use(f"{_REQUEST}learners.gpus") or 0)
    if not gpus.isdigit():
        raise InputError(f"{_REQUEST}learners.gpus is {gpus!r}, but must be a whole number.")
    learner = {
        "nodes": nodes,
        "ranks_per_node": max(1, int(keys.use("system.learner_gpu_num", 1)), int(gpus)),
        "gpus_per_rank": 1 if int(gpus) else None,
        "device": "auto" if keys.use("policy.cuda", False) else "cpu",
    }
    kubernetes = {
        role: {
            ours: keys.use(key)
            for ours, theirs in (("cpu", "cpus"), ("memory", "memory"))
            if (key := f"{_REQUEST}{role}s.{theirs}") in keys
        }
        for role in ("learner", "collector")
    }
    return learner, {"count": count, "envs": keys.count("env.collector_env_num", 8)}, kubernetes
