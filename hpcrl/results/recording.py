"""This module holds `hpcrl record`, which writes a policy's episodes as a dataset."""

import contextlib
import itertools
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
from hpcrl.core.seeds import GlobalGenerators, child_seed, stream
from hpcrl.core.user_code import absolute
from hpcrl.envs import Arrays, Envs, Step
from hpcrl.league.opponents import set_eval_opponent
from hpcrl.learning.loading import from_weights
from hpcrl.learning.network_actor import NetworkActor
from hpcrl.offline.writer import EpisodeWriter, writing
from hpcrl.roles.envs import make_run_envs
from hpcrl.rollout.actors import Acting, Actor, script_actor
from hpcrl.rollout.episodes import play_round
from hpcrl.store.code import freeze, using_frozen
from hpcrl.store.inputs import freeze_inputs, weights_of
from hpcrl.store.rundir import RunDir

_MAX_ENVS = 8  # each holds its episode in memory until it ends


class Recorded(NamedTuple):
    """This tuple summarises the episodes that `record` wrote."""

    returns: list[float]  # NaN for an episode that was given up before its end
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
        open_: dict[int, list[_Row]] = {env: [] for env in range(min(envs.count, episodes - len(returns)))}
        for turn in play_round(actor, envs, Acting(rng, 1 << 60), max_steps, len(open_)):
            step = turn.step
            for env, rows in open_.items():
                if env in turn.restarted:
                    rows.clear()
                elif step.skipped is None or not step.skipped[env]:
                    rows.append(_Row.of(env, turn.observation, turn.action, step))
            for episode in sorted(turn.finished, key=lambda one: one.env):
                _write(writer, open_.pop(episode.env), _row(step.observation, episode.env))
                returns.append(episode.score)
            if signals:
                break
    return returns


class _Row(NamedTuple):
    """One step of one env."""

    observation: Arrays
    action: np.ndarray
    reward: np.ndarray  # as a learner gets it, even where reported returns are of other rewards
    terminated: bool
    final: Arrays | None  # the next observation, if a learner's episode ends here

    @classmethod
    def of(cls, env: int, observation: Arrays, actions: np.ndarray, step: Step) -> "_Row":
        ended = step.terminated | step.truncated
        final = _row(step.final, int(ended[:env].sum())) if ended[env] else None
        return cls(_row(observation, env), actions[env], step.reward[env].copy(), step.terminated[env], final)


def _write(writer: EpisodeWriter, rows: list[_Row], following: Arrays) -> None:
    """Writes a game, as several episodes if a wrapper has ended them at lost lives."""
    ends = [count for count, row in enumerate(rows, 1) if row.final or count == len(rows)]
    for start, end in itertools.pairwise([0, *ends]):
        seen, actions, rewards, terminated, final = zip(*rows[start:end], strict=True)
        last = final[-1] or following
        observations = {name: np.stack([one[name] for one in (*seen, last)]) for name in last}
        writer.add(observations, np.stack(actions), np.stack(rewards), terminated=bool(terminated[-1]))


def _row(batch: Arrays, row: int) -> Arrays:
    return {name: array[row].copy() for name, array in batch.items()}
