"""This module holds `Policy` and `load_policy`, which load a trained policy from its run directory."""

import contextlib
import functools
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hpcrl.checks.levels import require_varied_levels
from hpcrl.config import Config
from hpcrl.config.loading import load
from hpcrl.core.errors import InputError, SpaceError
from hpcrl.core.seeds import child_seed, stream
from hpcrl.core.user_code import absolute
from hpcrl.envs import MASK, Arrays, Episode, Spec
from hpcrl.games.tuples import tuple_seats
from hpcrl.league.opponents import set_eval_opponent
from hpcrl.learning.algorithm import Algorithm
from hpcrl.learning.loading import from_weights
from hpcrl.learning.network_actor import NetworkActor
from hpcrl.results import video
from hpcrl.results.standalone import export_policy
from hpcrl.roles.envs import make_evaluation_envs
from hpcrl.rollout.actors import Acting, evaluated, initial_state
from hpcrl.rollout.episodes import play_episodes, require_variant
from hpcrl.spaces.slots import sized_like, with_room_for
from hpcrl.spaces.teams import Team
from hpcrl.store import weights
from hpcrl.store.code import using_frozen
from hpcrl.store.inputs import Which, weights_at, weights_of
from hpcrl.store.rundir import RunDir

_EVALUATION_KEYS = re.compile(r"env\.(?!train_wrappers)|eval\.(max_episode_steps|epsilon)")


class Variant(NamedTuple):
    """How an evaluation differs from those during training."""

    env: str | None  # a name in eval.envs
    overrides: Mapping[str, Any]
    sample: bool

    def applied_to(self, config: Config) -> Config:
        changes = dict(self.overrides)
        if leaves_league := changes.get("league", "kept") is None:
            del changes["league"]
        if refused := [key for key in changes if not _EVALUATION_KEYS.match(key)]:
            raise InputError(
                f"{refused[0]} has no effect on a trained policy. An evaluation can change only the "
                "keys under env, other than env.train_wrappers, eval.max_episode_steps and eval.epsilon. "
                "With league=none, a league's player can play an env of one agent."
            )
        if self.env is not None and self.env not in config.eval.envs:
            raise InputError(
                f"The run's eval.envs has no {self.env!r}. It has: "
                f"{', '.join(config.eval.envs) or 'nothing'}. To play another env, set env.id or env.kwargs."
            )
        env = config.env if self.env is None else config.eval_envs[self.env]
        if leaves_league and config.league:  # its returns still count the first channel by default
            alone = {
                "league": None,
                "stop.periods": None,
                "env.return_weights": env.return_weights or "first",
            }
            changes = alone | changes
        return load(config.with_env(env).model_dump(), {"eval.envs": {}, **changes})


class Policy:
    """A policy is a trained network that acts greedily.

    Call it with one observation of the env, and it returns an action that is ready for `env.step`.
    """

    def __init__(
        self,
        run: RunDir,
        which: Which,
        at: int | None = None,
        entities: int | Mapping[str, int] | None = None,
    ) -> None:
        self._run, self._config = run, run.config()
        if at is not None and which != "auto":
            raise InputError(f"Give either the {which} weights or those at {at:,} env steps, and not both.")
        self.weights, path = weights_of(run, which) if at is None else ("kept", weights_at(run, at))
        self._data = path.read_bytes()
        metadata = weights.metadata(self._data)
        self.env_steps = metadata.progress.env_steps
        like = None if entities is None else with_room_for(metadata.spec, entities)
        with using_frozen(run.code):
            self._actor = NetworkActor(from_weights(self._data, self._config, like), greedy=True)
        self.model = self._actor.algorithm.model
        self.state_size = self._actor.state_size
        self._acting = Acting(stream(0, "test"))
        self.reset()

    def reset(self) -> None:
        """Clears a recurrent policy's state. Call it when an episode starts."""
        self._state = initial_state(self._actor, 1)
        self._last_action: np.ndarray | None = None

    def __call__(self, observation: Any, action_mask: Any = None, *, reward: Any = None) -> Any:
        """Returns the greedy action. Pass `action_mask` if the env gives its mask outside the observation.

        For a team, all three are dicts with an entry for each active agent, or tuples as the env has them.
        A memory that sees rewards needs the last step's as `reward`, at each step but an episode's first.
        """
        self._enter_last_step(reward)
        spec = self._actor.algorithm.actor_spec
        if (
            any(one.has_outside_mask for one in (spec, *(group.spec for group in spec.groups)))
            and action_mask is None
            and not self._config.env.masks  # which says that some steps have none
        ):
            raise InputError(f"This policy was trained with masks. Pass the env's as {MASK}=.")
        if spec.groups:
            return self._call_team(observation, action_mask)
        try:
            batch = spec.batch([observation], [action_mask])
        except SpaceError:
            hint = " For more entities, give load_policy their number as entities=." if spec.sets else ""
            raise InputError(f"The policy takes {spec}. It got {observation!r:.200}.{hint}") from None
        return self._act(batch)

    def _enter_last_step(self, reward: Any) -> None:
        for last_step in self._actor.last_steps if self._last_action is not None else ():
            rewards = np.asarray([] if reward is None else reward, np.float32)
            if last_step.channels and rewards.size != last_step.channels:
                raise InputError(
                    f"This policy's memory sees rewards. Pass the last step's {last_step.channels} number(s) "
                    "as reward=, or call reset() if an episode starts."
                )
            last_step.write(self._state, self._last_action, rewards)

    def _act(self, batch: Arrays) -> Any:
        decision, self._state = self._actor.act(batch, self._state, self._acting)
        self._last_action = decision["action"]
        return self._actor.algorithm.spec.actions.each(decision["action"])[0]

    def _call_team(self, given: Any, masks: Any) -> Any:
        agents, is_tuple = self._actor.algorithm.spec.agents, isinstance(given, tuple | list)
        observations = dict(zip(tuple_seats(len(given)), given, strict=True)) if is_tuple else given
        is_whole = not is_tuple or len(given) == len(agents)
        if not (
            is_whole and isinstance(observations, Mapping) and set(map(str, observations)) <= set(agents)
        ):
            raise InputError(
                f"The policy takes a dict with an observation for each active agent, of {', '.join(agents)}. "
                f"It got {given!r:.200}."
            )
        if is_tuple and isinstance(masks, tuple | list | np.ndarray):
            masks = dict(zip(tuple_seats(len(masks)), masks, strict=True))
        if masks is not None and not (isinstance(masks, Mapping) and observations.keys() <= masks.keys()):
            raise InputError(f"{MASK} must be a dict with a mask, or None, for each of {list(observations)}.")
        views = {str(agent): (seen, masks and masks[agent]) for agent, seen in observations.items()}
        actions = self._act(self._team.batch([views]))
        chosen = {agent: actions[str(agent)] for agent in observations}
        return tuple(chosen.values()) if is_tuple else chosen

    @functools.cached_property
    def _team(self) -> Team:
        return Team(self._actor.algorithm.actor_spec)

    def evaluate(
        self,
        episodes: int = 10,
        seed: int | None = None,
        *,
        env: str | None = None,
        overrides: Mapping[str, Any] | None = None,
        sample: bool = False,
    ) -> list[float]:
        """Plays `episodes` episodes on seeds that training did not use, and gives the return of each.

        An episode that does not end has the return NaN.
        `seed` picks the episodes. By default it is the run's, so runs of other seeds play other episodes.
        `env` names one of eval.envs, and `overrides` changes the env further, with dotted keys such as
        "env.kwargs.level". With `sample`, the policy explores as it did in training.
        """
        return [episode.score for episode in self.play(episodes, seed, Variant(env, overrides or {}, sample))]

    def film(
        self,
        path: str | os.PathLike[str],
        seed: int | None = None,
        *,
        env: str | None = None,
        overrides: Mapping[str, Any] | None = None,
        sample: bool = False,
    ) -> None:
        """Plays one episode and saves it as an .mp4 or .gif video. For the rest, see `evaluate`."""
        self.play(1, seed, Variant(env, overrides or {}, sample), video_path=absolute(Path(path)))

    def play(
        self, episodes: int, seed: int | None, variant: Variant, video_path: Path | None = None
    ) -> list[Episode]:
        """Plays and returns episodes. With `video_path`, the first env is filmed."""
        seed = self._config.seed if seed is None else seed
        if episodes < 1 or seed < 0:
            raise InputError("episodes must be 1 or more, and seed 0 or more.")
        config, code, rng = variant.applied_to(self._config), self._run.code, stream(seed, "test")
        limits = [config.eval.max_episode_steps, video.prepare(video_path) if video_path else None]
        steps = min(filter(None, limits), default=None)
        with using_frozen(code), contextlib.ExitStack() as stack:
            if episodes > 1:  # the run may have been started without its check
                require_varied_levels(config)
            options: dict[str, Any] = dict(seed=child_seed(rng), rendering=video_path is not None)
            envs = stack.enter_context(contextlib.closing(make_evaluation_envs(config, episodes, **options)))
            require_variant(self._actor.algorithm.spec, envs.spec, "An evaluation")
            actor = NetworkActor(self._sized_like(envs.spec), greedy=not variant.sample)
            set_eval_opponent(envs, config, actor, code)
            if video_path:
                add = stack.enter_context(video.recording(video_path, envs.steps_per_second))
                envs.on_frame = lambda: add(envs.render())
                envs.may_start_midway = False  # a film shows the first episode
            player = actor if variant.sample else evaluated(actor, envs.spec, config)
            return play_episodes(
                player, envs, rng, episodes=episodes, max_steps=steps, env_steps=self.env_steps
            )

    def _sized_like(self, spec: Spec) -> Algorithm:
        """Returns the algorithm with room for the entities of that spec, and with the weights of `model`."""
        own = self._actor.algorithm
        if sized_like(own.spec, spec) == own.spec:
            return own
        resized = from_weights(self._data, self._config, spec)
        resized.model.load_state_dict(own.model.state_dict())
        return resized

    def export(self, path: str | os.PathLike[str]) -> None:
        """Writes an .onnx file for onnxruntime, or else a .pt2 file for `torch.export.load`."""
        export_policy(self._actor.algorithm, Path(path))


def load_policy(
    run_dir: str | os.PathLike[str],
    weights: Which = "auto",
    *,
    at: int | None = None,
    entities: int | Mapping[str, int] | None = None,
) -> Policy:
    """Returns the policy of the run in `run_dir`. `weights` is "auto", "best" or "latest".

    "auto" takes the best weights if they met `stop.eval_return`, and otherwise the latest checkpoint's. `at`
    takes the weights that `checkpoint.keep_every_steps` kept for that many env steps. `entities` gives the
    observation's sets that many slots in place of training's: a count for all, or a dict of them by key.
    """
    return Policy(RunDir.open(run_dir), weights, at, entities)
