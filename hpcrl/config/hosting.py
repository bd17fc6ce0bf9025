"""Says what env.needs_gpu and env.allows_one_env ask of the rest of a config."""

from typing import Any

from hpcrl.config.simulators import suite_of

START_SECONDS = 1800.0  # a simulator may compile for minutes, and the check in the job starts it first


def simulator_defaults(env: Any) -> dict[str, Any]:
    """Returns the defaults of other sections for an `env` section that has not been checked yet."""
    env = env if isinstance(env, dict) else {}
    suite = suite_of(str(env.get("id")))
    given = env.get("needs_gpu")
    if not (suite and suite.needs_gpu if given is None else given is True):
        return {}
    return {"learner": {"device": "cuda"}, "coordinator": {"start_seconds": START_SECONDS}}


def require_host(config: Any) -> None:
    """Raises ValueError if the config gives an env no place that it can run in."""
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
