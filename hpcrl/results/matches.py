"""Matches outside training: between two players, or between a person and one."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from hpcrl.algos.actors import NetworkActor
from hpcrl.config.validation import resolved
from hpcrl.envs import MASK
from hpcrl.envs.acting import Actor
from hpcrl.errors import InputError
from hpcrl.league.arena import Arena, envs_for
from hpcrl.league.cast import Cast
from hpcrl.results.standings import find_entrant, league_of
from hpcrl.roles.evaluator import play_episodes, round_size
from hpcrl.seeds import env_seeds, stream
from hpcrl.store.code import using_frozen
from hpcrl.store.rundir import RunDir


@contextlib.contextmanager
def _arena(run: RunDir, count: int) -> Iterator[tuple[Arena, Callable[[str | None, str, bool], Actor]]]:
    """With a way to get a player by what the user typed. None is the first learning player."""
    config, first = run.config(), league_of(run).learners[0].name
    with using_frozen(run.code), contextlib.closing(envs_for(resolved(config), count)) as arena:
        assert isinstance(arena, Arena)
        cast = Cast(resolved(config), arena.spec, run.code, run.read_weights)

        def actor(text: str | None, flag: str, greedy: bool) -> Actor:
            found = cast.actor(find_entrant(run, text or first, flag))
            return (
                NetworkActor(found.algorithm, greedy=True)
                if greedy and isinstance(found, NetworkActor)
                else found
            )

        yield arena, actor


def contest(
    run: RunDir, player: str | None, opponent: str, episodes: int, seed: int, *, greedy: bool
) -> dict[str, Any]:
    """The player's results, over all seats and in each. The opponent always plays as it does in training."""
    with _arena(run, round_size(episodes)) as (arena, actor):
        ours, theirs = actor(player, "--player", greedy), actor(opponent, "--opponent", False)
        arena.cast(ours, lambda _: (opponent, theirs))
        played = play_episodes(
            ours,
            arena,
            stream(seed, "test"),
            episodes=episodes,
            max_steps=run.config().eval.max_episode_steps,
        )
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
    with _arena(run, 1) as (arena, actor):
        (table,), theirs = arena.tables, actor(opponent, "--opponent", False)
        game = table.game
        if not (game.is_turn_based and arena.spec.actions.is_discrete):
            raise InputError(
                "A person can play only turn-based games with Discrete actions. Try `hpcrl eval --video`."
            )
        if seat is not None and seat >= len(game.seats):
            raise InputError(f"--seat must be from 0 to {len(game.seats) - 1}.")
        arena.seat, arena.on_end = seat, lambda _: print(f"\n{game.describe(table.seat)}")
        arena.cast(theirs, lambda _: ("", theirs))
        observation = arena.reset(env_seeds(np.random.default_rng(seed), 1))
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
            if step.episodes and (match := step.episodes[0].match):
                print(
                    f"{('A draw', 'You win', 'You lose')[match.outcome]}, with a return of "
                    f"{step.episodes[0].score:g}."
                )
                return
            observation = step.observation


def _ask(prompt: str) -> str:
    try:
        return input(prompt).strip().lower()
    except EOFError:
        return "q"
