"""Says what env.needs_gpu and env.allows_one_env ask of the rest of a config."""

from collections.abc import Mapping
from typing import Any

from hpcrl.config.simulators import needs_gpu, suite_of

START_SECONDS = 1800.0  # a simulator may compile for minutes, and the check in the job starts it first


def simulator_defaults(data: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the defaults that an env which needs a GPU brings. The data has not been checked yet."""
    envs = [data.get("env"), *_section(_section(data.get("eval")).get("envs")).values()]
    has_no_gpu = _section(data.get("learner")).get("gpus_per_rank") == 0  # which `require_host` explains
    is_needed = any(needs_gpu(str(env.get("id")), env.get("needs_gpu")) for env in map(_section, envs))
    if has_no_gpu or not is_needed:
        return {}
    return {"learner": {"device": "cuda"}, "coordinator": {"start_seconds": START_SECONDS}}


def _section(value: Any) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}


def require_host(config: Any) -> None:
    """Raises ValueError if the config gives an env no place that it can run in."""
    if config.learner.envs and (suite := suite_of(config.env.id)) and not suite.is_tensor_env:
        raise ValueError(
            f"{config.env.label} is not a tensor env, so collectors must step it; set collector.envs in "
            "place of learner.envs"
        )
    for env in config.env, *config.eval_envs.values():
        if (env.is_on_gpu or env.is_alone) and not config.learner.envs:
            need = "needs a GPU" if env.is_on_gpu else "allows one env in a process"
            raise ValueError(
                f"{env.label} {need}, so the ranks must step it as a tensor env; set learner.envs to the "
                "number of envs of each rank"
            )
        if env.is_on_gpu and (config.learner.device == "cpu" or config.learner.gpus_per_rank == 0):
            raise ValueError(
                f"{env.label} needs a GPU, which it shares with a rank; leave out learner.device and "
                "learner.gpus_per_rank"
            )
