"""Run under MPI. Ranks with unequal shares of a batch must follow the rate of one rank that has it all."""

import faulthandler

import pytest
import torch
from sharded import build

from harness import ALGORITHMS, PPO, configured
from hpcrl.comm.collective import Collective
from hpcrl.comm.mpi import MpiCollective

ROBOT = dict(desired_kl=1e-4, value_clip=0.2, clip_critic_apart=True, minibatch_size=128, epochs=8)


def learned(base, ranks, **algo):
    algorithm, trainer, unrolls = build(configured(base, algo=ROBOT | algo), ranks, torch.device("cpu"))
    own = slice(None) if ranks.size == 1 else [slice(3), slice(3, None)][ranks.rank]
    rates = [algorithm.adaptive_rate.rate.item() for _ in algorithm.learn(unrolls.take(own), trainer)]
    assert ranks.gather(rates) == [rates] * ranks.size
    return rates, algorithm.model.state_dict()


def main():
    ranks = MpiCollective()
    for base in PPO, ALGORITHMS["ppo"] | dict(env=dict(id="Pendulum-v1")), ALGORITHMS["mappo"]:
        rates, weights = learned(base, ranks)
        expected, expected_weights = learned(base, Collective())
        assert len(set(expected)) > 2
        assert rates == pytest.approx(expected)
        torch.testing.assert_close(weights, expected_weights, rtol=1e-4, atol=1e-4)
    assert len(learned(PPO, ranks, minibatch_size=2, epochs=1)[0]) == 64  # rank 0 has no step for the last 16
    print("equal", flush=True)


if __name__ == "__main__":
    faulthandler.dump_traceback_later(150, exit=True)  # shows where a rank hangs
    main()
