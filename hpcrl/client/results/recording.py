"""This module holds `hpcrl record`, which writes a policy's episodes as a dataset."""

import contextlib
import signal
import tempfile
from collections.abc import Iterator, Sized
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hpcrl.compat.loading import load_any
from hpcrl.config import Config
from hpcrl.config.fields import is_script
from hpcrl.config.loading import importing_from
from hpcrl.core.errors import InputError, RunError
from hpcrl.core.processes import handling
from hpcrl.core.seeds import GlobalGenerators, child_seed, env_seeds, stream
from hpcrl.core.user_code import absolute
from hpcrl.envs import Arrays, Envs
from hpcrl.league.opponents import set_eval_opponent
from hpcrl.learning.loading import from_weights
from hpcrl.learning.network_actor import NetworkActor
from hpcrl.offline.writer import EpisodeWriter, writing
from hpcrl.roles.envs import make_run_envs
from hpcrl.rollout.actors import Acting, Actor, initial_state, reset_state, script_actor
from hpcrl.store.code import freeze, using_frozen
from hpcrl.store.inputs import freeze_inputs, weights_of
from hpcrl.store.rundir import RunDir

_MAX_ENVS = 8  # each holds its episode in memory until it ends


class Recorded(NamedTuple):
    """This tuple summarises the episodes that `record` wrote."""

    returns: list[float]
    steps: int
    interrupted: bool


def record(
    source: Path, output: Path, episodes: int, *, script: str | None, seed: int, sample: bool
) -> Recorded:
    """Plays `episodes` episodes and writes them to `output`. An interrupt keeps the finished ones.

    `source` is a run directory. If `script` names the policy, `source` may also be a config file.
    """
    if script and not is_script(script):
        raise InputError(f"--policy is {script!r}. Give module:function, or random.")
    if source.is_file() and not script:
        raise InputError("A config has no trained policy. Give --policy module:function, or name a run.")
    source, output, rng = source.absolute(), output.absolute(), stream(seed, "record")
    options: dict[str, Any] = dict(seed=child_seed(rng), training=False)
    with (
        _opened(source) as (config, code),
        contextlib.closing(make_run_envs(config, min(episodes, _MAX_ENVS), **options)) as envs,
    ):
        if script:
            with importing_from([], last=[absolute(".")]):
                actor = script_actor(script, envs.spec, "--policy")
        else:
            actor = NetworkActor(
                from_weights(weights_of(RunDir.open(source), "auto")[1].read_bytes(), config),
                greedy=not sample,
            )
        set_eval_opponent(envs, config, actor, code)
        signals: list[signal.Signals] = []
        with (
            handling(signals.append, signal.SIGINT, signal.SIGTERM, signal.SIGHUP),
            writing(output, envs.spec, config.env.label) as writer,
            GlobalGenerators(child_seed(rng)),
        ):
            returns = _play(actor, envs, writer, episodes, config.eval.max_episode_steps, rng, signals)
    return Recorded(returns, writer.steps, len(returns) < episodes)


@contextlib.contextmanager
def _opened(source: Path) -> Iterator[tuple[Config, Path]]:
    """Yields the config and the code folder of a run or a config file, with that code importable."""
    with contextlib.ExitStack() as stack:
        if source.is_file():
            config = load_any(source)
            try:
                code = Path(stack.enter_context(tempfile.TemporaryDirectory()))
                freeze(config, source, code)
                if config.league:
                    freeze_inputs(config, code)
            except OSError as error:
                raise RunError(
                    f"Cannot copy the config's code to a temporary folder: {error}. Free some space, or set "
                    "TMPDIR."
                ) from None
        else:
            config, code = (run := RunDir.open(source)).config(), run.code
        with using_frozen(code):
            yield config, code


def _play(
    actor: Actor,
    envs: Envs,
    writer: EpisodeWriter,
    episodes: int,
    max_steps: int | None,
    rng: np.random.Generator,
    signals: Sized,
) -> list[float]:
    """Plays and writes episodes until there are enough or a signal arrives, and gives their returns.

    Each round takes one episode from each env, as taking whichever end first would favour short episodes.
    """
    returns: list[float] = []
    while len(returns) < episodes and not signals:
        observation, state = envs.reset(env_seeds(rng, envs.count)), initial_state(actor, envs.count)
        open_: dict[int, list[tuple[Arrays, np.ndarray, np.ndarray]]] = {
            env: [] for env in range(min(envs.count, episodes - len(returns)))
        }
        scores = np.zeros(envs.count)
        while open_ and not signals:
            decision, state = actor.act(observation, state, Acting(rng, 1 << 60))
            step = envs.step(decision["action"])
            ended = step.terminated | step.truncated
            scores += step.task_reward.dot(envs.return_weights)
            for env, steps in list(open_.items()):
                # The file gets the rewards that a learner would, even where reported returns are of others.
                steps.append((_row(observation, env), decision["action"][env], step.reward[env].copy()))
                if ended[env] or len(steps) == max_steps:
                    seen, actions, rewards = zip(*open_.pop(env), strict=True)
                    last = (
                        _row(step.final, int(ended[:env].sum()))
                        if ended[env]
                        else _row(step.observation, env)
                    )
                    observations = {name: np.stack([one[name] for one in (*seen, last)]) for name in last}
                    writer.add(
                        observations,
                        np.stack(actions),
                        np.stack(rewards),
                        terminated=bool(step.terminated[env]),
                    )
                    returns.append(float(scores[env]))
            observation, state = step.observation, reset_state(state, step)
    return returns


def _row(batch: Arrays, row: int) -> Arrays:
    return {name: array[row].copy() for name, array in batch.items()}
