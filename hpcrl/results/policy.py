"""Loads a trained policy from its run directory or from a weights file, and plays it."""

import contextlib
import functools
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from hpcrl.checks.levels import require_varied_levels
from hpcrl.config import Config
from hpcrl.config.loading import load
from hpcrl.core.errors import InputError, SpaceError
from hpcrl.core.seeds import child_seed, stream
from hpcrl.core.user_code import absolute
from hpcrl.envs import MASK, Arrays, Envs, Episode, Spec
from hpcrl.games.tuples import tuple_seats
from hpcrl.league.opponents import set_eval_opponent
from hpcrl.learning.algorithm import Algorithm
from hpcrl.learning.loading import from_weights
from hpcrl.learning.network_actor import NetworkActor
from hpcrl.models import to_arrays
from hpcrl.results import weights_file
from hpcrl.results.output import replacing, require_kind
from hpcrl.results.standalone import export_policy
from hpcrl.roles.envs import make_evaluation_envs
from hpcrl.rollout import video
from hpcrl.rollout.actors import Acting, Actor, evaluated, initial_state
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


class _Play(NamedTuple):
    """What playing episodes takes."""

    actor: Actor
    envs: Envs
    rng: np.random.Generator
    max_steps: int | None


class Policy:
    """A trained network that takes its best action. `load_policy` makes one.

    Call it with one observation, as the env gives it. It applies the run's normalisers, and returns an action
    in the env's own range, ready for `env.step`. A recurrent policy keeps its state between calls.

    ```python
    observation, info = env.reset()
    policy.reset()
    observation, reward, terminated, truncated, info = env.step(policy(observation))
    ```

    Attributes:
        weights (str): Which weights it has: `"best"`, `"latest"`, `"kept"` if `at` chose them, or `"file"`.
        env_steps (int): The env steps for which those weights had been trained.
        state_size (int): How many numbers its recurrent state has, or 0. An exported policy takes that many.
        model (torch.nn.Module): Its network, on the CPU.
    """

    def __init__(
        self,
        source: RunDir | Path,
        which: Which = "auto",
        at: int | None = None,
        entities: int | Mapping[str, int] | None = None,
    ) -> None:
        self._source = source
        self.weights, self._data = _chosen_weights(source, which, at)
        self._metadata = weights.metadata(self._data)
        self.env_steps = self._metadata.progress.env_steps
        like = None if entities is None else with_room_for(self._metadata.spec, entities)
        if isinstance(source, RunDir):
            self._config = source.config()
            with using_frozen(source.code):
                algorithm = from_weights(self._data, self._config, like)
            self._may_lack_masks = bool(self._config.env.masks)
        else:
            algorithm = weights_file.rebuild(source, self._data, like)
            self._may_lack_masks = bool(self._metadata.config["env"].get("masks"))
        self._actor = NetworkActor(algorithm, greedy=True)
        self.model = algorithm.model
        self.state_size = self._actor.state_size
        self._acting = Acting(stream(0, "test"))
        self.reset()

    def reset(self) -> None:
        """Clears a recurrent policy's state. Call it when an episode starts."""
        self._state = initial_state(self._actor, 1)
        self._last_action: np.ndarray | None = None

    def __call__(self, observation: Any, action_mask: Any = None, *, reward: Any = None) -> Any:
        """Chooses the best action for one observation.

        For a team, the observation, the mask and the action are each a dict with an entry for each active
        agent, or a tuple if the env has tuples.

        Args:
            observation: One observation of the env, after the run's `env.wrappers`. It is not a batch.
            action_mask: The env's mask, if that is not part of the observation.
            reward: The last step's reward. A memory that sees rewards needs it at each step but an episode's
                first, and other policies ignore it.

        Returns:
            The action, ready for `env.step`.

        Raises:
            InputError: If the observation does not fit the policy's spaces, or a mask or reward is missing.
        """
        self._enter_last_step(reward)
        spec = self._actor.algorithm.actor_spec
        if (
            any(one.has_outside_mask for one in (spec, *(group.spec for group in spec.groups)))
            and action_mask is None
            and not self._may_lack_masks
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
        """Plays episodes on seeds that training did not use, as `hpcrl eval` does.

        Args:
            episodes: How many to play.
            seed: Picks the episodes. By default it is the run's, so runs of other seeds play other episodes.
            env: The name of one of `eval.envs`, to play in place of the run's env. This is `--env`.
            overrides: Further changes to the env, by dotted keys such as `"env.kwargs.level"`. This is
                `--set`.
            sample: Whether to explore as in training, and not take the best actions. This is `--sample`.

        Returns:
            The return of each episode. It is NaN for an episode that does not end.

        Raises:
            InputError: If the policy came from a weights file, which has no env, or if the changed env has
                other spaces.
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
        """Plays one episode and saves it as a video. This needs the `video` extra, but no display.

        Args:
            path: An `.mp4` file, for up to 30,000 steps, or a `.gif` file, for up to 1,000.
            seed: Picks the episode. By default it is the run's.
            env: As in `evaluate`.
            overrides: As in `evaluate`.
            sample: As in `evaluate`.

        Raises:
            InputError: If the env gives no picture, or for the causes that `evaluate` has.
        """
        path = absolute(Path(path))
        require_kind(path, video.MAX_STEPS)
        video.prepare()
        variant = Variant(env, overrides or {}, sample)
        with self._playing(1, seed, variant, rendering=True) as play, replacing(path) as draft:
            video.film(
                play.actor, play.envs, play.rng, draft, max_steps=play.max_steps, env_steps=self.env_steps
            )

    def play(self, episodes: int, seed: int | None, variant: Variant) -> list[Episode]:
        """Does what `evaluate` does, and returns each episode's whole summary. It is for hpcrl's own use."""
        with self._playing(episodes, seed, variant) as play:
            return play_episodes(
                play.actor,
                play.envs,
                play.rng,
                episodes=episodes,
                max_steps=play.max_steps,
                env_steps=self.env_steps,
            )

    @contextlib.contextmanager
    def _playing(
        self, episodes: int, seed: int | None, variant: Variant, *, rendering: bool = False
    ) -> Iterator[_Play]:
        """Makes the envs and seats the players. The block runs with the run's frozen code."""
        if not isinstance(self._source, RunDir):
            raise InputError(
                f"{self._source} is a weights file, which does not hold the env. Make the env yourself and "
                "call the policy with its observations, or give load_policy the run directory."
            )
        seed = self._config.seed if seed is None else seed
        if episodes < 1 or seed < 0:
            raise InputError("episodes must be 1 or more, and seed 0 or more.")
        config, code, rng = variant.applied_to(self._config), self._source.code, stream(seed, "test")
        with using_frozen(code):
            if episodes > 1:  # the run may have been started without its check
                require_varied_levels(config)
            envs = make_evaluation_envs(config, episodes, seed=child_seed(rng), rendering=rendering)
            with contextlib.closing(envs):
                require_variant(self._actor.algorithm.spec, envs.spec, "An evaluation")
                actor = NetworkActor(self._sized_like(envs.spec), greedy=not variant.sample)
                set_eval_opponent(envs, config, actor, code)
                player = actor if variant.sample else evaluated(actor, envs.spec, config)
                yield _Play(player, envs, rng, config.eval.max_episode_steps)

    def _sized_like(self, spec: Spec) -> Algorithm:
        """Returns the algorithm with room for the entities of that spec, and with the weights of `model`."""
        own = self._actor.algorithm
        if sized_like(own.spec, spec) == own.spec:
            return own
        resized = from_weights(self._data, self._config, spec)
        resized.model.load_state_dict(own.model.state_dict())
        return resized

    def export(self, path: str | os.PathLike[str]) -> None:
        """Writes the policy to a file, as `hpcrl export` does.

        Args:
            path: Its ending chooses the format. A `.safetensors` file is for `load_policy` and `init_from`,
                and holds no credentials or paths. An `.onnx` file is for onnxruntime, and needs the `onnx`
                extra. A `.pt2` file, or any other, is for `torch.export.load`.
        """
        path, algorithm = Path(path), self._actor.algorithm
        if path.is_dir():
            raise InputError(f"Cannot write {path}, which is a folder. Name a file.")
        if path.suffix.lower() == ".safetensors":
            metadata = weights.for_sharing(replace(self._metadata, spec=algorithm.spec))
            with replacing(path) as draft:
                draft.write_bytes(weights.encode(to_arrays(self.model.state_dict()), metadata))
        else:
            export_policy(algorithm, path)


def _chosen_weights(source: RunDir | Path, which: Which, at: int | None) -> tuple[str, bytes]:
    """Returns the value of `Policy.weights`, and the bytes of that weights file."""
    if not isinstance(source, RunDir):
        if which != "auto" or at is not None:
            raise InputError(f"weights= and at= choose among a run's files, and {source} is one. Drop them.")
        return "file", weights_file.read(source)
    if at is not None and which != "auto":
        raise InputError(f"Give either the {which} weights or those at {at:,} env steps, and not both.")
    kind, path = weights_of(source, which) if at is None else ("kept", weights_at(source, at))
    return kind, path.read_bytes()


def load_policy(
    run_dir: str | os.PathLike[str],
    weights: Which = "auto",
    *,
    at: int | None = None,
    entities: int | Mapping[str, int] | None = None,
) -> Policy:
    """Loads a trained policy from a run directory, or from a weights file alone.

    ```python
    policy = hpcrl.load_policy("runs/a")
    policy = hpcrl.load_policy("cartpole.safetensors")
    ```

    It makes no env. From a run directory, it imports the run's frozen code if the network needs that. From a
    weights file, it never imports or runs code that the file names, so the algorithm and the network must be
    built in.

    Args:
        run_dir: A run directory, or a `.safetensors` file that a run or `hpcrl export` wrote.
        weights: Which of a run's weights to take. `"best"` are those of its best evaluation, and `"latest"`
            those of its latest checkpoint. `"auto"` takes the best if they met `stop.eval_return`, and
            otherwise the latest.
        at: Takes the weights that `checkpoint.keep_every_steps` kept for that many env steps instead.
        entities: Gives the observation's sets of entities that many slots, in place of training's. It is a
            count for all sets, or a dict of counts by key.

    Returns:
        The policy, on the CPU.

    Raises:
        InputError: If the run has no such weights, or if the file is damaged, is not from hpcrl, or needs
            code of your own.
    """
    path = Path(run_dir)
    is_file = path.is_file() or (path.suffix == ".safetensors" and not path.is_dir())
    return Policy(path if is_file else RunDir.open(run_dir), weights, at, entities)
