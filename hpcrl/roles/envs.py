"""Makes a run's envs and numbers them, without importing torch unless they need a GPU."""

import functools
from typing import Any

from hpcrl.config import Config, EnvConfig
from hpcrl.config.algos.teams import TeamConfig
from hpcrl.config.validation import resolved
from hpcrl.core.errors import InputError
from hpcrl.core.processes import reclaim_signals
from hpcrl.core.seeds import GlobalGenerators
from hpcrl.envs import MASK, Envs, Spec, make_envs
from hpcrl.envs.factory import IsAGame
from hpcrl.games.batch import sides
from hpcrl.games.factory import make_games
from hpcrl.games.match_env import MatchEnv
from hpcrl.games.teams import TeamGames
from hpcrl.roles.env_host import HostedEnvs
from hpcrl.rollout.episodes import MAX_ENVS, round_size
from hpcrl.spaces.privileged import with_privileged_hidden
from hpcrl.store.code import run_frozen_config

_GAME_OPTIONS = {"first_index", "seed", "workers", "rendering", "device"}


class NeedsGpu(InputError):
    """The error for an env that needs a GPU, in a process that has none."""


def first_env_index(config: Config, kind: str, number: int) -> int:
    """Returns the `env_index` of the first env of a role, by its kind and its number among all of that kind.

    Only the first rank of each learner group makes an env, and the evaluator is numbered by eval.envs. The
    lowest indices are for commands such as `hpcrl eval`. Collectors come last, because more of them may join.
    With learner.envs, each rank is numbered as a collector.
    """
    groups, first = len(config.groups), MAX_ENVS
    for its_kind, roles, envs in (
        ("learner", groups, 1),
        ("inference", groups * config.inference.count, 1),
        ("evaluator", 1 + len(config.eval.envs), round_size(config.eval.episodes)),
    ):
        if kind == its_kind:
            return first + number * envs
        first += roles * envs
    return first + number * (config.learner.envs or config.collector.envs)


def make_evaluation_envs(config: Config, episodes: int, number: int | None = None, **options: Any) -> Envs:
    """Returns the envs that play the episodes, for the evaluator's env of that `number` or for a command.

    A tensor env plays as many at once as it has envs in a rank.
    """
    count = round_size(episodes, max(MAX_ENVS, config.learner.envs))
    first = 0 if number is None else first_env_index(config, "evaluator", number)
    if count > MAX_ENVS:  # too many for the lowest indices, so they follow the ranks'
        first = first_env_index(
            config, "collector", config.learner.ranks + (0 if number is None else 1 + number)
        )
    return make_run_envs(config, count, first_index=first, training=False, **options)


def gpu_for(env: EnvConfig) -> str:
    """Returns this process's GPU, which is the plan's in a role."""
    import torch

    if not torch.cuda.is_available():
        raise NeedsGpu(
            f"{env.label} needs a GPU, and torch {torch.__version__} finds none here. Run this command on a "
            "node that has one, as with `srun --gpus=1`."
        )
    return f"cuda:{torch.cuda.current_device()}"


def make_run_envs(config: Config, count: int, *, seed: int = 0, here: bool = False, **options: Any) -> Envs:
    """Returns a vector env of `count` envs for the run. The options are those of `make_envs`.

    `seed` also seeds the global generators meanwhile. A game becomes a `MatchEnv`, whose other
    seats play at random until they are given players.
    An env that must be alone gets a process of its own, unless it is wanted `here`.
    """
    if config.env.is_on_gpu and options.get("device", "cpu") == "cpu":
        options["device"] = gpu_for(config.env)
    elif config.learner.envs:
        options.setdefault("device", "cpu")
    if config.env.is_alone and not here:
        make = functools.partial(make_run_envs, config, count, seed=seed, here=True, **options)
        return HostedEnvs(make, config.scored_env)
    if options.get("device", "").startswith("cuda"):
        import torch

        torch.cuda.init()  # so that its generator is seeded too
        torch.cuda.set_device(options["device"])
    with GlobalGenerators(seed):
        run_frozen_config()
        envs = _make(config, count, options | {"seed": seed})
    reclaim_signals()
    try:
        envs.spec = _as_configured(envs.spec, config)
    except InputError:
        envs.close()
        raise
    return envs


def _as_configured(spec: Spec, config: Config) -> Spec:
    """Returns an env's spec as the run's networks read it."""
    if config.env.masks is False and MASK in spec.fields:
        raise InputError(
            f"env.masks=False ignores only masks that come beside the observation, and this env's {MASK} is "
            "part of it. Leave out env.masks, or take that key out with a wrapper."
        )
    if (config.env.action_parts and not spec.actions.links) or (
        config.env.entities and not any(own.sets for own in (spec, *(group.spec for group in spec.groups)))
    ):
        raise InputError(
            f"env.entities and env.action_parts do not apply to {config.env.label}, whose spaces hpcrl "
            "describes itself. Leave them out."
        )
    spec = with_privileged_hidden(spec, config.model.actor_sees, config.model.critic_only)
    return spec.with_basic_images() if config.model.images == "basic" else spec


def _make(config: Config, count: int, options: dict[str, Any]) -> Envs:
    config = resolved(config)
    if not (config.league or isinstance(config.algo, TeamConfig)):
        try:
            return make_envs(config.scored_env, count, **options)
        except IsAGame:
            if not config.algo.takes_any_game:
                raise
    envs = _match_env(config, count, {key: options[key] for key in options.keys() & _GAME_OPTIONS})
    if envs.parts and not options.get("training", True):
        from hpcrl.envs.state import EnvState  # which imports torch

        EnvState(envs).restore_at_resets()
    return envs


def _match_env(config: Config, count: int, options: dict[str, Any]) -> MatchEnv:
    """Puts the layers over a game: teams, for a team's algorithm, and then matches."""
    algo = config.algo
    is_team = isinstance(algo, TeamConfig)
    env = config.scored_env if is_team else config.env
    games = make_games(env, count, global_state=isinstance(algo, TeamConfig) and algo.global_state, **options)
    rules = games.rules
    has_rivals = config.league or not is_team or (algo.takes_any_game and len(rules.teams or ()) > 1)
    try:
        teams = [list(range(len(rules.seats)))]
        if has_rivals:
            teams = sides(rules, config.league.teams if config.league else None)
        if not is_team:
            return MatchEnv(games, teams, env)
        each_alone = [[side] for side in range(len(teams))]
        return MatchEnv(TeamGames(games, teams, env.max_entities), each_alone, env)
    except InputError:
        games.close()
        raise
