"""Builds single parts of a run, for tests that need no process."""

from pathlib import Path

import numpy as np
import torch
from gymnasium import spaces

from hpcrl.algos import Trainer, Unrolls
from hpcrl.comm.collective import Collective
from hpcrl.comm.messages import Lease, pack, unpack
from hpcrl.envs import Spec, Step
from hpcrl.learning.factory import make_algorithm
from hpcrl.replay import PackedUnrolls
from hpcrl.roles.factory import make_collector, make_rank_envs, make_stepping
from hpcrl.rollout.recorder import Before, Recorder
from hpcrl.runtime.learner.device_source import DeviceSource

ENVS = 2


def collector_for(config, index=0):
    """Its weights are those that the seed gives a new run, which are version 0."""
    collector = make_collector(config, index, np.random.default_rng(0), Path("code"))
    collector.version = 0
    return collector


def lease_of(unrolls, **fields):
    return Lease(**dict(number=0, unrolls=unrolls, oldest=0, version=0, env_steps=0) | fields)


def as_tensors(packed, device="cpu"):
    return Unrolls.from_packed(packed, torch.device(device))


def packed_from(config, count):
    return collector_for(config).fill(lease_of(count))[0]


def collected(config, count):
    return as_tensors(packed_from(config, count))


def learner_for(config):
    """The config's algorithm, and the trainer that has prepared it on the CPU."""
    algorithm = make_algorithm(config, collector_for(config).envs.spec)
    trainer = Trainer(config, Collective(), torch.device("cpu"))
    trainer.prepare(algorithm)
    return algorithm, trainer


def device_source(config, device="cpu", compiler=None):
    """The source of a rank that steps envs itself, and the algorithm whose weights it acts with."""
    rng = np.random.default_rng(0)
    envs = make_rank_envs(config, 0, torch.device(device), rng)
    algorithm = make_algorithm(config, envs.spec)
    return DeviceSource(
        config,
        make_stepping(config, envs, torch.device(device), rng, Path("code"), compiler),
        algorithm,
        0,
        rng,
        Path("code"),
    ), algorithm


def experience(rng, *, stack, image, end_chance):
    """The spec, and endless (observation, action, Step) of random frames, stacked as Atari's are."""
    frame, dtype = ((36, 36), np.uint8) if image else ((3,), np.float32)
    box = spaces.Box(0, 255, (stack, *frame) if stack > 1 else frame, dtype)

    def frames(count):
        return rng.integers(256, size=(ENVS, count, *frame)).astype(dtype)

    def shown(windows):
        return {"observation": windows if stack > 1 else windows[:, 0]}

    def steps():
        now = frames(stack)
        while True:
            led_to = np.concatenate([now[:, 1:], frames(1)], 1)
            terminated, truncated = rng.random((2, ENVS)) < end_chance
            ended, following = terminated | truncated, led_to.copy()
            following[ended] = frames(stack)[ended]
            result = Step(
                shown(following), rng.normal(size=(ENVS, 1)), terminated, truncated, shown(led_to[ended]), []
            )
            yield shown(now), rng.integers(9, size=ENVS), result, shown(led_to)["observation"]
            now = following

    return Spec.of(box, spaces.Discrete(9), stack), steps()


def filled(replay, count, rng, n_step=1, **kind):
    """Adds so many unrolls of each env, as they come off the wire. Returns every step, kept whole."""
    spec, steps = experience(rng, **{"stack": 1, "image": False, "end_chance": 0.1, **kind})
    recorder, history = Recorder(spec, replay.unroll_steps, n_step - 1), []
    for _ in range(count):
        while not recorder.full:
            history.append(next(steps))
            observation, action, result, _ = history[-1]
            recorder.add(observation, Before.episodes(spec, ENVS), {"action": action}, result, 0)
        replay.add(PackedUnrolls.from_arrays(unpack(pack(recorder.cut().to_arrays()))))
    return history
