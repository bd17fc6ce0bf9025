"""This module holds the code for matches outside training, between two players or against a person."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from hpcrl.config.validation import resolved
from hpcrl.core.errors import InputError
from hpcrl.core.seeds import env_seeds, stream
from hpcrl.envs import MASK
from hpcrl.games.lineup import Contestant
from hpcrl.games.match_env import MatchEnv
from hpcrl.league.opponents import Opponents
from hpcrl.learning.network_actor import NetworkActor
from hpcrl.results.standings import find_players, league_of
from hpcrl.roles.envs import make_run_envs
from hpcrl.rollout.episodes import MAX_ENVS, play_episodes, round_size
from hpcrl.store.code import using_frozen
from hpcrl.store.rundir import RunDir


@contextlib.contextmanager
def _open_matches(run: RunDir, count: int) -> Iterator[tuple[MatchEnv, Opponents]]:
    """Yields an env of `count` matches of the run's game, and the loader of the league's players."""
    league_of(run)
    with (
        using_frozen(run.code),
        contextlib.closing(make_run_envs(config := resolved(run.config()), count)) as match_env,
    ):
        assert isinstance(match_env, MatchEnv)
        yield match_env, Opponents(config, match_env.spec, run.code, run.read_weights)


def play_matches(
    run: RunDir, player: str | None, opponent: str, episodes: int, seed: int, *, greedy: bool
) -> dict[str, Any]:
    """Plays `episodes` matches and returns the player's results, in total and for each seat.

    `player=None` means the league's mixture. The opponent always acts as it does in training.
    """
    rng, played, limit = stream(seed, "test"), [], run.config().eval.max_episode_steps
    count = round_size(episodes, max(MAX_ENVS, run.config().learner.envs))
    with _open_matches(run, count) as (match_env, opponents):
        members = find_players(run, player, "--player")
        lineup = opponents.lineup(find_players(run, opponent, "--opponent"))
        chances = np.array([one.chance for one in members])
        for member, count in zip(members, rng.multinomial(episodes, chances / chances.sum()), strict=True):
            ours = opponents.actor(member)
            # A mixture is defined over stochastic policies, so its members are never made greedy.
            if greedy and len(members) == 1 and isinstance(ours, NetworkActor):
                ours = NetworkActor(ours.algorithm, greedy=True)
            match_env.set_players(ours, lineup)
            played += play_episodes(ours, match_env, rng, episodes=count, max_steps=limit)
        seats = match_env.games.rules.seats
    matches = [episode.match for episode in played if episode.match]

    def rates(outcomes: list[int]) -> dict[str, Any]:
        shares = {
            name: outcomes.count(one) / max(1, len(outcomes))
            for name, one in (("wins", 1), ("draws", 0), ("losses", -1))
        }
        return {"matches": len(outcomes), **shares}

    returns = [episode.score for episode in played]
    return {
        "mean_return": float(np.mean(returns)),
        "returns": returns,
        **rates([match.outcome for match in matches]),
        "seats": {
            name: rates([one.outcome for one in matches if one.seat == seat])
            for seat, name in enumerate(seats)
        },
    }


def play_human(run: RunDir, opponent: str | None, seat: int | None, seed: int | None) -> None:
    """Lets a person play one match in the terminal, until it ends or the person quits."""
    with _open_matches(run, 1) as (match_env, opponents):
        games, matches, rng = match_env.games, match_env.matches, np.random.default_rng(seed)
        seats, members = games.rules.seats, find_players(run, opponent, "--opponent")
        chances = np.array([member.chance for member in members])
        theirs = opponents.actor(members[rng.choice(len(members), p=chances / chances.sum())])
        if not (games.rules.is_turn_based and match_env.spec.actions.is_discrete):
            raise InputError(
                "A person can play only turn-based games with Discrete actions. Try `hpcrl eval --video`."
            )
        if seat is not None and seat >= len(seats):
            raise InputError(f"--seat must be from 0 to {len(seats) - 1}.")
        matches.fixed_seat = seat
        match_env.on_end = lambda _: print(f"\n{games.describe(0, own)}")
        match_env.set_players(theirs, [Contestant("", theirs, 1.0)])
        observation = match_env.reset(env_seeds(rng, 1))
        own = int(matches.seat[0])
        print(f"You are {seats[own]}. Type q to leave.")
        while True:
            allowed = (
                np.flatnonzero(observation[MASK][0]).tolist()
                if MASK in observation
                else range(match_env.spec.actions.outputs)
            )
            names = ", ".join(f"{one} {games.action_name(0, own, one)}".strip() for one in allowed)
            print(f"\n{games.describe(0, own)}")
            while (answer := _ask(f"Your move ({names}): ")) not in map(str, allowed):
                if answer in ("q", "quit"):
                    return
                print(f"{answer!r} is not among them.")
            step = match_env.step(np.array([int(answer)]))
            if step.starting[0] and (match := step.episodes[-1].match):
                print(
                    f"{('A draw', 'You win', 'You lose')[match.outcome]}, with a return of "
                    f"{step.episodes[-1].score:g}."
                )
                return
            observation = step.observation


def _ask(prompt: str) -> str:
    try:
        return input(prompt).strip().lower()
    except EOFError:
        return "q"
