"""This module holds the commands for leagues: `league` and `play`."""

import contextlib
import sys
from pathlib import Path
from typing import Annotated

import typer

from hpcrl.cli import display
from hpcrl.cli import parameters as p
from hpcrl.store.rundir import RunDir


def league(
    run: p.Run,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="Draw win rates to a .png, .pdf or .svg."),
    ] = None,
    json: p.Json = False,
) -> None:
    """Show a league's players, ratings and payoffs."""
    from hpcrl.results import standings

    with contextlib.redirect_stdout(sys.stderr):
        table = standings.standings(RunDir.open(run))
    if output:
        standings.draw_heat_map(table, output)
    display.print_json(table) if json else display.print_standings(table)


def play(
    run: p.Run,
    opponent: Annotated[str | None, typer.Option(help="A player's name. Default: the mixture.")] = None,
    seat: Annotated[int | None, typer.Option(min=0, help="Your seat, from 0. Default: any.")] = None,
    seed: Annotated[int | None, typer.Option(min=0, help="The random seed of the match.")] = None,
) -> None:
    """Play a turn-based game against an agent, in the terminal."""
    folder = RunDir.open(run)  # before the slow import

    from hpcrl.results.matches import play_human

    play_human(folder, opponent, seat, seed)
