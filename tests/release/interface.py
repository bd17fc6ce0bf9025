"""Lists hpcrl's public interface, so that one release can be compared with another."""

import functools
import inspect
import pkgutil

import typer

import hpcrl.algos
import hpcrl.league
from hpcrl.cli import app
from hpcrl.config import Config
from hpcrl.config.algos import ALGO_CONFIGS
from hpcrl.config.validation import known_keys
from hpcrl.league.matchmakers import BUILT_IN
from hpcrl.learning.factory import built_in

LOSSES = (
    "generalized_advantages clipped_surrogate vtrace soft_q_target rescaled unscaled q_learning_error huber "
    "categorical_loss quantile_loss munchausen_target smoothed_action td3_bc_loss expectile_loss "
    "advantage_weighted_loss policy_gradient_loss"
)
GAMES = (
    "doom:Navigation doom:Deathmatch football:make football:run_and_shoot pommerman:Teams pong:TwoPlayerPong "
    "bit_flipping:BitFlipping doom:BotMatch"
)
MEMBERS = {
    "hpcrl:Policy": "__call__ reset evaluate film export",
    "hpcrl:Callback": "on_start on_iteration on_evaluation",
    "hpcrl.algos:Algorithm": "build prepare learn outputs explore random_actions",
    "hpcrl.algos:Trainer": "make_optimizer make_target move_target make_replay updates_due draw forward "
    "tensor tensors fetch ahead learning_rate scheduled weigh standardized share player_steps",
    "hpcrl.algos:Unrolls": "n_step_returns",
    "hpcrl.algos:Sequences": "seen now next",
    "hpcrl.algos:Samples": "minibatches",
    "hpcrl.algos:Acting": "rng env_steps rung",
    "hpcrl.algos:OnPolicyConfig": "fixed_keys unsupported",
    "hpcrl.learning.optimizer:Optimizer": "step",
    "hpcrl.algos.ppo:PPO": "minibatches",
    "hpcrl.learning.replay:Replay": "add transitions unrolls_at reprioritize reprioritize_unrolls",
    "hpcrl.envs:Actions": "choices numbers outputs is_discrete",
    "hpcrl.league:Matchmaker": "roles opponents review next_learner first_settings duels mixture",
    "hpcrl.league:League": "players learners frozen win_rate payoff expected_score setting",
    "hpcrl.league:Player": "name role frozen lineage parent rating periods streak age settings",
}


def public_names():
    for module in hpcrl, hpcrl.algos, hpcrl.league:
        yield from (f"{module.__name__}:{name}" for name in module.__all__)
    yield from (f"hpcrl.algos.losses:{name}" for name in LOSSES.split())
    yield from (f"hpcrl.games.{name}" for name in GAMES.split())
    yield from (f"{owner}.{name}" for owner, names in MEMBERS.items() for name in names.split())
    for name, section in ALGO_CONFIGS.items():
        yield from (f"hpcrl.algos.{name}:{built_in(name).__name__}", f"hpcrl.config.algos:{section.__name__}")
    yield from (f"hpcrl.league.matchmakers:{kind.__name__}" for kind in BUILT_IN.values())


def parameters(name):
    """Each parameter as [name, kind, whether it is required]. Empty for what users do not call."""
    found = pkgutil.resolve_name(name)
    if not (inspect.isfunction(found) or inspect.isclass(found)) or name.endswith(("Error", ":Policy")):
        return []
    return [
        [one.name, one.kind.name, one.default is one.empty]
        for one in ([] if hasattr(found, "model_fields") else inspect.signature(found).parameters.values())
    ]


def describe_interface():
    commands = typer.main.get_command(app).commands
    keys = functools.partial(known_keys, Config)
    return {
        "names": {name: parameters(name) for name in public_names()},
        "commands": {
            name: [flag for one in command.params for flag in (*one.opts, *one.secondary_opts)]
            for name, command in commands.items()
        },
        "keys": {name: list(keys(section)) for name, section in ALGO_CONFIGS.items()},
        "matchmakers": {name: list(kind.model_fields) for name, kind in BUILT_IN.items()},
    }
