"""This module holds the checks of the env, the controllers and the dataset. It does not need torch."""

import contextlib
import math
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from hpcrl.checks import games
from hpcrl.checks.goals import broken_rules
from hpcrl.checks.levels import is_seeded, require_varied_levels
from hpcrl.checks.statistics import may_keep_statistics, require_no_statistics
from hpcrl.comm.sockets import MAX_DATA_BYTES
from hpcrl.config import Config
from hpcrl.config.algos.transitions import with_hindsight
from hpcrl.config.simulators import suite_of
from hpcrl.core.errors import InputError
from hpcrl.core.seeds import GlobalGenerators
from hpcrl.envs import Arrays, Envs, Episode, Spec
from hpcrl.envs.base import Problem
from hpcrl.envs.goals import GoalRules
from hpcrl.envs.gymnasium_vector import GymnasiumVectorEnvs
from hpcrl.offline.replay_shard import ReplayShard
from hpcrl.offline.source import open_shard
from hpcrl.placement import MAIN_GROUP
from hpcrl.replay import PackedUnrolls
from hpcrl.replay.frames import BLOCK
from hpcrl.roles import limits
from hpcrl.roles.coordinator_main import make_controllers
from hpcrl.roles.envs import make_run_envs
from hpcrl.roles.film_process import FilmFailed, film_in_process
from hpcrl.rollout.episodes import require_variant
from hpcrl.rollout.recorder import Before, Recorder
from hpcrl.runtime.collector.statistics import MAX_DISCARDED_SHARE, out_of_bounds

_PACKING_MARGIN = 1.5  # a trained agent's frames compress less well than a random agent's
_SAMPLE_UNROLLS = 32
_STEPS = 256
_UNSEEDED = (
    "Two resets with the same seed gave different observations or rewards, so evaluations will not repeat. "
    "Draw what is random with self.np_random."
)


class EnvReport(NamedTuple):
    """An env report holds what `try_env` learned from stepping the env."""

    spec: Spec
    steps: int
    episodes: int
    step_bytes: float  # the estimated size of one step in the replay
    warnings: list[str]
    longest_episode: int = 0  # in steps, whether it ended or not
    goal_problems: Sequence[str] = ()  # of hindsight's rules, which are also among the warnings
    may_keep_statistics: bool = False
    may_ignore_rows: bool = False


class Hurry(NamedTuple):
    """Ends random play early, once it has taken both this time and these steps."""

    seconds: float = math.inf
    steps: int = 0


def steps_to_check(config: Config) -> int:
    """Returns how many random steps the warnings are based on."""
    return max(_STEPS, config.cadence.unroll_steps + config.cadence.overlap + 16)


def try_env(
    config: Config, steps: int, *, forgiving: bool, is_new: bool = True, hurry: Hurry | None = None
) -> EnvReport:
    """Takes `steps` random actions, checks the observations against their space, and measures their size.

    With `forgiving`, exceptions that the env raises while playing are ignored, because the run's
    `env.error_budget` may allow them. Unless the run `is_new`, an env that would mislead is not refused.
    """
    limits.require_sizes(config)
    with contextlib.closing(make_run_envs(config, 1)) as envs:
        report = envs.apply(_try_training_env, config, steps, hurry or Hurry(), forgiving, is_new)
    warnings = report.warnings
    if is_new:
        _require_sound_hindsight(config, report)
    if is_new and report.steps:
        with _playing(forgiving=forgiving):
            if report.may_keep_statistics:
                require_no_statistics(config)
            if report.may_ignore_rows:
                with contextlib.closing(make_run_envs(config, games.MATCHES_TO_COMPARE)) as envs:
                    envs.apply(games.require_matches_to_wait)
            if config.eval.every_steps and _UNSEEDED in warnings:
                require_varied_levels(config)
            for name, env in config.eval_envs.items():
                require_varied_levels(config.with_env(env), f"eval.envs.{name}")
    variants = {f"eval.envs.{name}": env for name, env in config.eval_envs.items()}
    if config.env.train_wrappers:
        variants["env.train_wrappers"] = config.env
    for key, env in variants.items():
        with contextlib.closing(make_run_envs(config.with_env(env), 1, training=False)) as envs:
            if env is config.env and not report.spec.suits(envs.spec):
                raise InputError(
                    f"env.train_wrappers change the spaces from {envs.spec} to {report.spec}, but evaluation "
                    "leaves them out. Move the wrapper that does so to env.wrappers."
                )
            require_variant(report.spec, envs.spec, key)
            refusals = [problem.text for problem in envs.problems if problem.refuses_new_run]
            if refusals and is_new:
                raise InputError(f"{key}: {refusals[0]}")
            warnings += [
                f"{key}: {problem.text}" for problem in envs.problems if problem.text not in warnings
            ]
    if config.eval.video_every_steps:
        _require_video(config)
    return report._replace(warnings=warnings)


def _require_video(config: Config) -> None:
    """Films a few random steps in the way that the evaluator will."""
    try:
        film_in_process(config, None, max_steps=2)
    except FilmFailed as error:
        raise InputError(
            f"eval.video_every_steps: {config.env.label} cannot be filmed here.\n{error}\nCorrect that, or "
            "leave out eval.video_every_steps. If only compute nodes can render, pass --no-check."
        ) from None


def _try_training_env(
    envs: Envs, config: Config, steps: int, hurry: Hurry, forgiving: bool, is_new: bool
) -> EnvReport:
    config.algo.require_support(envs.spec)
    envs.spec.for_actor(config.model.critic_only)
    _ = envs.return_weights  # which checks their number
    for problem in [*envs.problems, *_waste(config, envs)]:
        if problem.refuses_new_run and is_new:
            raise InputError(problem.text)
    warnings = [problem.text for problem in envs.problems]
    warnings += [
        f"algo.{key} has no effect without {needed}." for key, needed in config.algo.idle_keys().items()
    ]
    report = EnvReport(envs.spec, 0, 0, envs.spec.frame_bytes, [])
    with _playing(forgiving=forgiving):
        _require_small_unrolls(config, envs)
        games.require_sound_game(config, envs)
        report = _play(config, envs, steps, hurry)
        if config.learner.envs:
            from hpcrl.envs.state import EnvState  # which imports torch

            EnvState(envs).save()
    return report._replace(
        warnings=warnings + report.warnings,
        may_keep_statistics=may_keep_statistics(envs),
        may_ignore_rows=games.may_ignore_rows(envs),
    )


@contextlib.contextmanager
def _playing(*, forgiving: bool) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, InputError) or not forgiving:
            raise


def _require_sound_hindsight(config: Config, report: EnvReport) -> None:
    if report.goal_problems:
        raise InputError(report.goal_problems[0])
    algo, longest = with_hindsight(config.algo), report.longest_episode
    if algo and algo.hindsight == "final" and longest > (algo.hindsight_steps or math.inf):
        raise InputError(
            f'algo.hindsight="final" needs the end of each episode, but looks only {algo.hindsight_steps:,} '
            f"steps ahead, and an episode had {longest:,} or more. Set algo.hindsight_steps to the most "
            "steps that an episode can have."
        )


def _waste(config: Config, envs: Envs) -> list[Problem]:
    """Returns a refusal if the env is a vector env whose size makes collectors throw many steps away."""
    cadence, settings = config.cadence, config.collector
    if not (isinstance(envs, GymnasiumVectorEnvs) and config.collectors):
        return []
    size = envs.count if envs.count > 1 else math.ceil(settings.envs / max(1, settings.workers))
    simulated = math.ceil(cadence.unrolls / size) * size
    if simulated - cadence.unrolls <= MAX_DISCARDED_SHARE * simulated:
        return []
    text = (
        f"A vector env steps all its {size:,} envs at once, so it would simulate {simulated:,} unrolls for "
        f"the {cadence.unrolls:,} that an iteration learns from. Lower collector.envs or "
        f"algo.unroll_steps, or set {config.algo.setting_for(simulated)}."
    )
    return [Problem(text, refuses_new_run=True)]


def _require_small_unrolls(config: Config, envs: Envs) -> None:
    """Refuses observations that are too large to deliver or to record, from a block of compressed frames."""
    spec, rng, before = envs.spec, np.random.default_rng(0), Before.episodes(envs.spec, envs.count)
    if config.collectors and limits.delivery_bytes(config, spec.frame_bytes) > MAX_DATA_BYTES:
        recorder, observation = Recorder(spec, BLOCK, 0), _seeded_reset(envs, 0)
        while not recorder.full:
            action = spec.actions.random(rng, envs.count, spec.allowed(observation))
            recorder.add(observation, before, {"action": action}, result := envs.step(action), 0)
            observation = result.observation
        unrolls = recorder.cut()
        frames = int(unrolls.steps["position"][:, -1].sum()) + (spec.stack + 1) * len(unrolls)
        limits.require_deliverable(config, sum(one.nbytes for one in unrolls.frames.values()) / frames)
    limits.require_room_for_unrolls(config, spec, envs.count)


def try_controllers(config: Config) -> None:
    """Asks each controller for its first orders. In a league, that adds the players and picks opponents."""
    for controller in make_controllers(config):
        controller.order(MAIN_GROUP, "learner")


def try_dataset(config: Config, spec: Spec, *, is_new: bool = True) -> tuple[str | None, int]:
    """Checks the shapes of all episodes and the values of some.

    Returns a summary, or None if there is no dataset, and the number of steps that a full replay holds.
    """
    cadence = config.cadence
    if not config.algo.datasets():
        return None, cadence.replay_capacity
    with contextlib.closing(open_shard(config, spec)) as shard:
        if is_new and isinstance(shard, ReplayShard):
            shard.require_equal_weights()
        # Only a first iteration applies env.train_wrappers. A resumed run's replay has its rewards.
        shard.draw(0 if is_new else cadence.iteration_steps, 0, _SAMPLE_UNROLLS)
        live_steps = cadence.replay_capacity if config.algo.is_mixing else 0
        return shard.describe(), live_steps + shard.replay_unrolls * cadence.unroll_steps


def _seeded_reset(envs: Envs, seed: int) -> Arrays:
    with GlobalGenerators(seed):
        return envs.reset([seed] * envs.count)


def _play(config: Config, envs: Envs, steps: int, hurry: Hurry) -> EnvReport:
    cadence, rng, spec = config.cadence, np.random.default_rng(0), envs.spec
    recorder, before = (
        Recorder(spec, cadence.unroll_steps, cadence.overlap),
        Before.episodes(spec, envs.count),
    )
    seed, size = config.seed % 2**31, 0.0
    logged: set[str] = set()
    warnings = [] if is_seeded(envs, seed) else [_UNSEEDED]
    observation = _seeded_reset(envs, seed)
    episodes: list[Episode] = []
    rules = GoalRules(config, envs) if with_hindsight(config.algo) else None
    returns = games.GameReturns(envs)
    played: list[PackedUnrolls] = []
    brightest = {name: 0.0 for name, field in spec.inputs.items() if field.is_image}
    deadline, taken = time.monotonic() + hurry.seconds, 0
    while taken < steps and (taken < hurry.steps or time.monotonic() < deadline):
        taken += 1
        action = spec.actions.random(rng, envs.count, spec.allowed(observation))
        result = envs.step(action)
        recorder.add(observation, before, {"action": action}, result, 0)
        observation, episodes = result.observation, episodes + result.episodes
        logged |= {key for key, _ in result.logged}
        brightest = {
            name: max(most, float(np.abs(observation[name]).max())) for name, most in brightest.items()
        }
        if recorder.full:
            unrolls = recorder.cut()
            warnings += out_of_bounds(spec, unrolls)
            played += [unrolls] if rules else []
            size = max(size, unrolls.blank(1).nbytes, _PACKING_MARGIN * unrolls.nbytes / len(unrolls))
    warnings += [
        f"The pixels of {name} reached {most:g}, and are divided by {spec.fields[name].scale:g}. "
        "Give its space the true bounds and type of the pixels."
        for name, most in brightest.items()
        if not 0.01 < most / spec.fields[name].scale < 10
    ]
    longest = max(episode.steps for episode in (*episodes, envs.episode_so_far(0)))
    if rules and longest > cadence.overlap + 1:
        warnings.append(
            f"An episode had {longest:,} steps, but hindsight looks only {cadence.overlap + 1:,} ahead. "
            "To take goals from the whole episode, raise algo.hindsight_steps."
        )
    goal_problems = broken_rules(rules, played) if rules and played else []
    warnings += goal_problems + returns.warnings()
    # A simulator's task may log only when an episode ends.
    unseen = _unseen(config.env.log_info, logged) if episodes or not suite_of(config.env.id) else []
    if episodes:
        unseen += _unseen(config.env.log_episode, {key for one in episodes for key in one.numbers})
    warnings += [
        f"The env's info never had {key!r}, which the config asks to log, in {taken:,} random steps."
        for key in unseen
    ]
    if config.learner.envs:  # whose replay does not compress images
        size = max(size, (cadence.unroll_steps + cadence.overlap + 2) * spec.frame_bytes)
    step_bytes = size / cadence.unroll_steps + 8  # 8 B: the priority
    return EnvReport(
        spec, taken, len(episodes), step_bytes, list(dict.fromkeys(warnings)), longest, goal_problems
    )


def _unseen(keys: list[str], seen: set[str]) -> list[str]:
    """Returns the keys that were seen neither themselves nor as a dict with entries."""
    return [key for key in keys if not any(f"{one}.".startswith(f"{key}.") for one in seen)]
