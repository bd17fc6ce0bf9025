"""Plays new episodes for a run that stored no evaluation that can be its score."""

from hpcrl.core.errors import HpcrlError, InputError
from hpcrl.core.failures import first_line
from hpcrl.envs.info import is_success
from hpcrl.results.output import printable
from hpcrl.store.inputs import Which
from hpcrl.store.rundir import RunDir


def play_retest(run: RunDir, name: str, weights: Which) -> dict[str, float]:
    """Returns the retest that a run did not store, on the env that the metric `name` is of."""
    # Imported here because torch is slow to load, and most tables have no use for it.
    from hpcrl.results.policy import Policy, Variant
    from hpcrl.rollout.episodes import summarize

    config = run.config()
    first, slash, _ = name.partition("/")
    env = first if slash and first in config.eval.envs else None
    try:
        policy = Policy(run, weights)
        episodes = policy.play(config.eval.episodes, config.seed, Variant(env, {}, False))
    except (HpcrlError, OSError, ImportError) as error:
        raise InputError(
            printable(
                f"{run.path} stored no evaluation that can stand for it, so its score needs new episodes, "
                "and they cannot be played here. Use a machine that has its env and weights. "
                f"{first_line(error)}"
            )
        ) from None
    values = {f"{env}/{key}" if env else key: value for key, value in summarize(episodes).items()}
    return ({name: 0.0} if is_success(name) else {}) | values
