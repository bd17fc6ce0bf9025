"""Run under MPI. Each rank learns from its share of a batch, and compares that with learning from it all."""

import sys

import numpy as np
import torch

from builders import collector_for, lease_of
from harness import ALGORITHMS, DQN, PPO, configured
from hpcrl.algos import Draw, Trainer
from hpcrl.algos.factory import make_algorithm
from hpcrl.comm.collective import Collective
from hpcrl.comm.mpi import MpiCollective
from hpcrl.comm.nccl import use_nccl
from hpcrl.models import to_arrays
from hpcrl.store import weights

UNROLLS = 8  # which three ranks cannot share evenly


def build(config, ranks, device):
    collector = collector_for(config)
    algorithm, trainer = make_algorithm(config, collector.envs.spec), Trainer(config, ranks, device)
    trainer.prepare(algorithm)
    lease = lease_of(UNROLLS)
    return algorithm, trainer, collector.fill(lease)[0]


def on_policy(ranks, device, base, env):
    config = configured(base, env=dict(id=env), algo=dict(epochs=1, max_grad_norm=None))
    algorithm, trainer, unrolls = build(config, ranks, device)
    assert len(list(algorithm.learn(unrolls.take(slice(ranks.rank, None, ranks.size)), trainer))) == 1
    return algorithm.optimizer.gradient, dict(algorithm.model.named_buffers())  # which are the normalisers


def dqn(ranks, device):
    """The same transitions, with the same true probabilities of being drawn."""
    config = configured(DQN, algo=dict(max_grad_norm=None))
    algorithm, trainer, unrolls = build(config, ranks, device)
    algorithm.replay.add(unrolls)
    mine, rng = slice(ranks.rank, None, ranks.size), np.random.default_rng(1)
    index, overall = rng.integers(len(algorithm.replay), size=16)[mine], rng.uniform(0.001, 0.02, 16)[mine]
    draw = Draw(index, trainer.tensor(trainer.importance_weights(overall * 16 / len(index), 16, 0.4)))
    algorithm.update(algorithm.batch(draw, trainer), trainer)
    return algorithm.optimizer.gradient, {}


def tiny_minibatches(ranks, device):
    """Some ranks have no sample for an update. All must still make it, and end equal."""
    algorithm, trainer, unrolls = build(configured(PPO, algo=dict(minibatch_size=2, epochs=1)), ranks, device)
    assert len(list(algorithm.learn(unrolls.take(slice(ranks.rank, None, ranks.size)), trainer))) == 64
    assert len(set(ranks.gather(weights.encode(to_arrays(algorithm.model.state_dict()))))) == 1


WHOLE = dict(algo=PPO["algo"] | dict(minibatch_size=128))
CASES = [
    (on_policy, PPO | WHOLE, "CartPole-v1"),
    (on_policy, ALGORITHMS["ppo"] | WHOLE, "Pendulum-v1"),
    (on_policy, ALGORITHMS["impala"], "CartPole-v1"),
    (dqn,),
]


def main(size, device):
    for way in "plain", "in rank order", "overlapped":
        ranks = MpiCollective(in_rank_order=way == "in rank order")
        ranks.require_size(size)
        if way == "overlapped":  # NCCL needs a GPU for each rank; gloo runs the same code of hpcrl's
            has_gpus = device.type == "cuda" and torch.cuda.device_count() >= size
            if has_gpus:
                torch.cuda.set_device(device := torch.device("cuda", ranks.rank))
            use_nccl(ranks, "127.0.0.1", "nccl" if has_gpus else "gloo")
        for learn, *arguments in CASES:
            gradient, buffers = learn(ranks, device, *arguments)
            expected, expected_buffers = learn(Collective(), device, *arguments)
            assert expected.abs().max() > 0.01
            torch.testing.assert_close(gradient, expected, rtol=1e-4, atol=1e-6)
            torch.testing.assert_close(buffers, expected_buffers, rtol=1e-5, atol=1e-5)
        tiny_minibatches(ranks, device)
    print("equal", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]), torch.device(sys.argv[2]))
