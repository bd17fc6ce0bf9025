"""A league with 1,000 snapshots: the controller's work for each matchmaker, and a collector's memory."""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import msgspec
import numpy as np
import psutil
import torch

import hpcrl
from common import ROOT, header, row
from hpcrl.comm.messages import ControllerEvent, Lease, Settings
from hpcrl.config.loading import load
from hpcrl.league import League, Player
from hpcrl.league.controller import LeagueController
from hpcrl.league.lineups import draw_lineup
from hpcrl.league.matchmakers import BUILT_IN
from hpcrl.league.messages import LEAGUE, Matchups, PeriodEnded, Played, PlayerRef
from hpcrl.league.state import Payoff
from hpcrl.league.storage import write_league
from hpcrl.roles.factory import make_collector
from hpcrl.store.inputs import locate
from hpcrl.store.rundir import RunDir

SNAPSHOTS = 1000
CONFIG = dict(
    env=dict(id="OpenSpiel/kuhn_poker"),
    model=dict(hidden=[352, 352]),  # 1 MB
    algo=dict(name="ppo", unroll_steps=8, batch_steps=256),
    league=dict(period_steps=256),
    eval=dict(every_steps=None),
    stop=dict(periods=1),
)


def margins() -> np.ndarray:
    """Returns a table in which later players tend to be stronger, with cycles and the noise of duels."""
    rng = np.random.default_rng(0)
    strength = 1 - np.exp(-np.arange(SNAPSHOTS + 1) / 200)
    styles = rng.normal(0, 0.2, (2, SNAPSHOTS + 1, 4))
    table = strength[:, None] + styles[0] @ styles[1].T + rng.normal(0, 0.02, (SNAPSHOTS + 1,) * 2)
    return np.tanh(table - table.T)


def store_league(run: RunDir, table: np.ndarray) -> None:
    players = [
        Player(name=f"main-{number}", weights=f"main-{number}", role="main", lineage="main", frozen=True)
        for number in range(1, SNAPSHOTS + 1)
    ]
    players.append(Player(name="main", role="main", lineage="main", periods=SNAPSHOTS))
    league = League(players={player.name: player for player in players})
    for number, player in enumerate(players):
        for other, margin in zip(players[:number], table[number].tolist(), strict=False):
            league.set_payoff(player, other, Payoff(1000, 1000, margin, margin, player.frozen))
    write_league(league, run.league, run.claim().fence)


def milliseconds(work: Callable[[], object]) -> str:
    started = time.process_time()
    work()
    return f"{1000 * (time.process_time() - started):,.1f}"


def measure_controller(run: RunDir, matchmaker: str, stored: bytes, table: np.ndarray) -> None:
    run.league.write_bytes(stored)
    config = load(CONFIG, {"league.matchmaker": matchmaker, "stop.periods": None})
    now, started = [0.0], time.process_time()
    controller = LeagueController(config, run.claim(), lambda: now[0])
    turn = controller.order("main", "learner")
    start = f"{1000 * (time.process_time() - started):,.0f}"

    def tell(event: Played | PeriodEnded) -> None:
        controller.on_event("main", ControllerEvent(LEAGUE, msgspec.to_builtins(event)))

    def end_period() -> None:
        tell(PeriodEnded(turn.period.number, 256))
        while controller.duels:
            one, other = controller.duels[0]
            margin = -float(table[-1, int(one.name.removeprefix("main-")) - 1])
            tell(Played(one.name, None, {other.name: Payoff(1000, 1000, margin, margin, True)}))
        controller.order("main", "learner")

    results = {f"main-{number}": Payoff(500, 500, 0.1, 0.1) for number in range(1, 17)}
    now[0] += 10
    row(
        matchmaker,
        start,
        milliseconds(lambda: tell(Played("main", turn.period.player_version, results))),
        milliseconds(lambda: controller.order("main", "learner")),
        milliseconds(lambda: draw_lineup(turn.opponents, "main", 16, 0, 0)),
        milliseconds(controller.save),
        milliseconds(end_period),
        f"{len(msgspec.msgpack.encode(turn)) / 1000:.1f}",
    )


def measure_controllers() -> None:
    header(
        "Matchmaker", "Start, ms", "Results, ms", "Opponents, ms", "Lineup, ms", "Save, ms",
        "End of a period, ms", "Order, kB",
    )  # fmt: skip
    with tempfile.TemporaryDirectory() as folder:
        run, table = RunDir(Path(folder)), margins()
        store_league(run, table)
        stored = run.league.read_bytes()
        for matchmaker in BUILT_IN:
            measure_controller(run, matchmaker, stored, table)


def measure_memory() -> None:
    with tempfile.TemporaryDirectory() as folder:
        hpcrl.run(CONFIG, run_dir=folder, serial=True)
        data = locate(folder, "").read_bytes()
    torch.set_num_threads(1)  # as in a collector's process
    collector, met = make_collector(load(CONFIG), 0, np.random.default_rng(0), ROOT), set()
    collector.fetch, collector.version = lambda name: met.add(name) or data, 0
    names = [f"main-{number}" for number in range(SNAPSHOTS)]
    candidates = dict(enumerate(PlayerRef(name, name, None, 1 / SNAPSHOTS) for name in names))
    header("Snapshots met", "Resident memory")
    draws = 0
    for wanted in 50, 100, 250, 500:
        while len(met) < wanted:
            draws += 1
            matchups = Matchups("main", 0, draw_lineup(candidates, "main", 16, 0, draws))
            settings = Settings(draws, players=msgspec.json.encode(matchups).decode())
            collector.fill(Lease(number=0, unrolls=8, oldest=0, version=0, env_steps=0, settings=settings))
        row(len(met), f"{psutil.Process().memory_info().rss / 2**20:.0f} MiB")


if __name__ == "__main__":
    measure_memory()  # first, while the process has held no large league
    measure_controllers()
