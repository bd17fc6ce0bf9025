"""This module holds the code that reads a league's standings, draws its heat map and finds its players."""

import contextlib
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from hpcrl.config.fields import is_script
from hpcrl.core.errors import InputError, require
from hpcrl.games import pgx_leduc
from hpcrl.league.controller import player_ref
from hpcrl.league.matchmakers import make_matchmaker
from hpcrl.league.messages import PlayerRef
from hpcrl.league.state import League
from hpcrl.league.storage import read_league
from hpcrl.results.output import replacing, require_kind
from hpcrl.store.code import using_frozen
from hpcrl.store.inputs import locate, weights_of
from hpcrl.store.rundir import RunDir

_MAX_DRAWN = 60


def league_of(run: RunDir) -> League:
    """Returns the run's saved league. Raises InputError if the run is not a league or has no players yet."""
    run.require_data()
    if not run.config().league:
        raise InputError(f"{run.path} is not a league: its config has no league section.")
    if not (league := read_league(run.league)):
        raise InputError(f"{run.path} has no players yet. Let it start first.")
    return league


def find_players(run: RunDir, text: str | None, flag: str) -> list[PlayerRef]:
    """Returns the players that `text` names, each with its probability of being drawn.

    Without `text`, they are the league's mixture. `flag` is the option to name in an error message.
    """
    league, settings = league_of(run), run.config().league
    assert settings
    chances = {text: 1.0} if text else make_matchmaker(settings).mixture(league)
    return [
        msgspec.structs.replace(_resolve_player(run, league, name, flag), chance=chance)
        for name, chance in chances.items()
    ]


def _resolve_player(run: RunDir, league: League, text: str, flag: str) -> PlayerRef:
    """Returns the player that `text` names: a league member, a script, or a path to a run or to weights."""
    players = league.players
    if text == league.learners[0].name:
        return PlayerRef(text, str(weights_of(run, "latest")[1]), None)
    if player := players.get(text):
        # A learning player uses its last period's snapshot, so that it is not untrained after a reset.
        is_learning = not player.frozen and player.periods
        return PlayerRef(text, f"{text}-{player.periods}", None) if is_learning else player_ref(player)
    if is_script(text):
        return PlayerRef(text, None, text)
    if Path(text).exists():
        return PlayerRef(text, str(locate(text, flag).absolute()), None)
    names = ", ".join(list(players)[-20:])
    raise InputError(
        f"{flag}: there is no player {text!r}. Give one of {names}; random; module:function; or a run."
    )


def standings(run: RunDir) -> dict[str, Any]:
    """Returns the league's players, payoffs, mixture and exploitability, for `hpcrl league`."""
    league, config = league_of(run), run.config()
    assert config.league
    players = list(league.players.values())
    with using_frozen(run.code):
        mixture = make_matchmaker(config.league).mixture(league)
        has_tree = config.env.label.startswith(("OpenSpiel/", pgx_leduc.ENV_ID))
        exploitability = _exploitability(run, league, mixture) if has_tree else None
    payoffs = [
        {
            "player": one.name,
            "opponent": other.name,
            "win_rate": (1 + payoff.outcome) / 2,
            "margin": payoff.margin,
            "matches": payoff.matches,
            "settled": payoff.settled,
        }
        for one in players
        for other in players
        if (payoff := league.payoff(one, other)).matches or payoff.settled
    ]
    shown = ("name", "role", "frozen", "lineage", "parent", "rating", "periods", "settings")
    return {
        "periods": league.finished,
        "training": {group: period.player for group, period in league.periods.items()},
        "players": [{key: msgspec.structs.asdict(one)[key] for key in shown} for one in players],
        "payoffs": payoffs,
        "mixture": mixture,
        "exploitability": exploitability,
    }


def _exploitability(run: RunDir, league: League, mixture: dict[str, float]) -> float | None:
    """Returns the mixture's exact exploitability, or None if the game or a player cannot be tabulated."""
    from hpcrl.games.match_env import MatchEnv
    from hpcrl.league.game_tree import GameTree
    from hpcrl.league.opponents import Opponents
    from hpcrl.roles.envs import make_run_envs

    config = run.config()
    with contextlib.closing(make_run_envs(config, 1)) as envs:
        assert isinstance(envs, MatchEnv)
        if not (tree := GameTree.of(envs.games, config.env)):
            return None
    opponents = Opponents(config, envs.spec, run.code, run.read_weights)
    tables = [tree.table(opponents.actor(player_ref(league.players[name]))) for name in mixture]
    known = [table for table in tables if table is not None]
    return tree.exploitability(known, list(mixture.values())) if len(known) == len(tables) else None


def draw_heat_map(table: dict[str, Any], path: Path) -> None:
    """Draws the win rates among the learning players and the newest frozen ones, up to 60 in all."""
    require_kind(path, (".png", ".pdf", ".svg"))
    players = sorted(table["players"], key=lambda player: not player["frozen"])[-_MAX_DRAWN:]
    places = {player["name"]: place for place, player in enumerate(players)}
    rates = np.full((len(places), len(places)), np.nan)
    for payoff in table["payoffs"]:
        if payoff["player"] in places and payoff["opponent"] in places:
            rates[places[payoff["player"]], places[payoff["opponent"]]] = payoff["win_rate"]
    side = 3.5 + 0.17 * len(places)
    figure = require("matplotlib.figure", "plot", "A heat map").Figure((side + 1, side), layout="constrained")
    axes = figure.subplots()
    axes.set_facecolor("0.8")
    figure.colorbar(
        axes.imshow(rates, cmap="RdBu", vmin=0, vmax=1),
        label="The row's win rate (grey: no matches)",
        shrink=0.8,
    )
    axes.set_xticks(range(len(places)), list(places), rotation=90, fontsize=8)
    axes.set_yticks(range(len(places)), list(places), fontsize=8)
    with replacing(path) as draft:
        figure.savefig(draft, dpi=130, bbox_inches="tight")
