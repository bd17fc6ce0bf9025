"""Matches outside training: between two players, or between a person and one."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from hpcrl.algos.actors import NetworkActor
from hpcrl.comm.messages import Lineup
from hpcrl.config.validation import resolved
from hpcrl.envs import MASK
from hpcrl.envs.acting import RandomActor
from hpcrl.errors import InputError
from hpcrl.league.arena import Arena, envs_for
from hpcrl.league.cast import Cast
from hpcrl.results.standings import find_entrants, league_of
from hpcrl.roles.evaluator import play_episodes, round_size
from hpcrl.seeds import env_seeds, stream
from hpcrl.store.code import using_frozen
from hpcrl.store.rundir import RunDir


@contextlib.contextmanager
def _arena(run: RunDir, count: int) -> Iterator[tuple[Arena, Cast]]:
    league_of(run)
    with (
        using_frozen(run.code),
        contextlib.closing(envs_for(config := resolved(run.config()), count)) as arena,
    ):
        assert isinstance(arena, Arena)
        yield arena, Cast(config, arena.spec, run.code, run.read_weights)


def contest(
    run: RunDir, player: str | None, opponent: str, episodes: int, seed: int, *, greedy: bool
) -> dict[str, Any]:
    """The player's results, over all seats and in each. The opponent always plays as it does in training."""
    rng, played, limit = stream(seed, "test"), [], run.config().eval.max_episode_steps
    with _arena(run, round_size(episodes)) as (arena, cast):
        members, lineup = (
            find_entrants(run, player, "--player"),
            Lineup("", 0, find_entrants(run, opponent, "--opponent")),
        )
        chances = np.array([one.chance for one in members])
        for member, count in zip(members, rng.multinomial(episodes, chances / chances.sum()), strict=True):
            ours = cast.actor(member)
            if (
                greedy and len(members) == 1 and isinstance(ours, NetworkActor)
            ):  # a mixture is of policies as they are
                ours = NetworkActor(ours.algorithm, greedy=True)
            arena.cast(ours, cast.draw(lineup, ours))
            played += play_episodes(ours, arena, rng, episodes=count, max_steps=limit)
        seats = arena.tables[0].game.seats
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


def play_a_person(run: RunDir, opponent: str | None, seat: int | None, seed: int | None) -> None:
    """In the terminal, until the match ends or the person leaves."""
    with _arena(run, 1) as (arena, cast):
        (table,), rng = arena.tables, np.random.default_rng(seed)
        game, lineup = table.game, Lineup("", 0, find_entrants(run, opponent, "--opponent"))
        _, theirs = cast.draw(lineup, RandomActor(arena.spec))(rng)
        if not (game.is_turn_based and arena.spec.actions.is_discrete):
            raise InputError(
                "A person can play only turn-based games with Discrete actions. Try `hpcrl eval --video`."
            )
        if seat is not None and seat >= len(game.seats):
            raise InputError(f"--seat must be from 0 to {len(game.seats) - 1}.")
        arena.seat, arena.on_end = seat, lambda _: print(f"\n{game.describe(table.seat)}")
        arena.cast(theirs, lambda _: ("", theirs))
        observation = arena.reset(env_seeds(rng, 1))
        print(f"You are {game.seats[table.seat]}. Type q to leave.")
        while True:
            allowed = (
                np.flatnonzero(observation[MASK][0]).tolist()
                if MASK in observation
                else range(arena.spec.actions.outputs)
            )
            names = ", ".join(f"{one} {game.action_name(table.seat, one)}".strip() for one in allowed)
            print(f"\n{game.describe(table.seat)}")
            while (answer := _ask(f"Your move ({names}): ")) not in map(str, allowed):
                if answer in ("q", "quit"):
                    return
                print(f"{answer!r} is not among them.")
            step = arena.step(np.array([int(answer)]))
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
