"""A collector's memory while it meets 500 snapshots of 1 MB each."""

import tempfile

import msgspec
import numpy as np
import psutil

import hpcrl
from common import ROOT, header, row
from hpcrl.comm.messages import Lease, Orders
from hpcrl.config.loading import load
from hpcrl.league.messages import LEAGUE, Matchups, PlayerRef
from hpcrl.roles.factory import make_collector
from hpcrl.store.inputs import locate

CONFIG = dict(
    env=dict(id="OpenSpiel/kuhn_poker"),
    model=dict(hidden=[352, 352]),
    algo=dict(name="ppo", unroll_steps=8, batch_steps=256),
    league=dict(period_steps=256),
    eval=dict(every_steps=None),
    stop=dict(periods=1),
)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        hpcrl.run(CONFIG, run_dir=folder, serial=True)
        data = locate(folder, "").read_bytes()
    collector, met = make_collector(load(CONFIG), 0, np.random.default_rng(0), ROOT), set()
    collector.fetch, collector.version = lambda name: met.add(name) or data, 0
    header("Snapshots met", "Resident memory")
    for wanted in 50, 100, 250, 500:
        while len(met) < wanted:
            new = [
                PlayerRef(name, name, None) for number in range(500) if (name := f"main-{number}") not in met
            ]
            collector.apply_orders(
                Orders(controllers={LEAGUE: msgspec.to_builtins(Matchups("main", 1, new))})
            )
            collector.fill(Lease(number=0, unrolls=8, oldest=0, version=0, env_steps=0))
            collector.take_events()
        row(len(met), f"{psutil.Process().memory_info().rss / 2**20:.0f} MiB")


if __name__ == "__main__":
    main()
