"""A workload with no runtime around it: limit.py WORKLOAD FOLDER [KEY=VALUE]...

One process per rank makes that rank's updates on a batch that is already in memory, with no allreduce.
Another steps the envs with the policy, and throws the steps away. Shared counters hold them to the workload's
updates per env step. Nothing is recorded, compressed, sent, drawn from replay or saved.
"""

import json
import multiprocessing
import os
import sys
import time
from pathlib import Path

from hpcrl.platforms.child_process import THREAD_DEFAULTS

os.environ.update(THREAD_DEFAULTS)

import numpy as np
import torch

from common import ROOT
from hpcrl.algos import Acting, Draw, Trainer, Unrolls
from hpcrl.comm.collective import Collective
from hpcrl.comm.messages import Lease
from hpcrl.config.loading import load, parse_overrides
from hpcrl.core.processes import tune_allocator
from hpcrl.learning.factory import make_algorithm
from hpcrl.learning.network_actor import NetworkActor
from hpcrl.placement import transform
from hpcrl.platforms.local.launcher import this_machine
from hpcrl.roles.envs import make_run_envs
from hpcrl.roles.factory import make_collector
from hpcrl.rollout.actors import initial_state
from hpcrl.runtime.cpu_threads import use_learning_threads, use_threads

SETTLED = {"algo.learning_rate": 1e-9}  # so that one batch, learned for ever, stays ordinary work


def await_count(counter, least):
    while min(counter) < least:
        time.sleep(0.001)


def act(config, acted, learned):
    use_threads(config, config.collector.cpus)
    rng = np.random.default_rng(0)
    envs = make_run_envs(config, config.collector.envs)
    actor = NetworkActor(make_algorithm(config, envs.spec), greedy=False)
    observation, state = envs.reset(range(envs.count)), initial_state(actor, envs.count)
    while True:
        await_count(learned, acted[0] - config.cadence.max_lag)
        for _ in range(config.cadence.iteration_steps // envs.count):
            observation = envs.step(actor.act(observation, state, Acting(rng))[0]["action"]).observation
        acted[0] += 1


def learn(config, slot, acted, learned, path):
    collector, ranks = make_collector(config, 0, np.random.default_rng(0), ROOT), config.learner.ranks
    algorithm, trainer = (
        make_algorithm(config, collector.envs.spec),
        Trainer(config, Collective(), torch.device("cpu")),
    )
    trainer.prepare(algorithm)
    use_learning_threads(config, slot.cpus, algorithm.model, trainer)
    steps = config.cadence.iteration_steps
    lease = Lease(number=0, unrolls=config.cadence.unrolls, oldest=-1, version=0, env_steps=0)
    unrolls, rate = Unrolls.from_packed(collector.fill(lease)[0], trainer.device), trainer.learning_rate
    if config.algo.name == "ppo":
        updates = config.algo.epochs * steps // config.algo.minibatch_size
        batch = next(algorithm.minibatches(unrolls.take(slice(None, None, ranks)), trainer))

        def update():
            algorithm.update(batch, trainer, rate, config.algo.clip, config.algo.entropy_weight, False)

    else:
        updates = round(steps / config.algo.steps_per_update)
        algorithm.replay.add(unrolls)
        batch = trainer.read(Draw(trainer.draw().place[::ranks], None))
        next_q, _ = algorithm.target(batch.next_observation)

        def update():
            upcoming = trainer.ahead(lambda: algorithm.target(batch.next_observation))
            algorithm.update(batch, next_q, trainer, rate)
            upcoming()

    parameters = sum(parameter.numel() for parameter in algorithm.model.parameters())
    while True:
        await_count(acted, learned[slot.index] + 1)
        for _ in range(updates):
            update()
        learned[slot.index] += 1
        if slot.index == 0:
            await_count(learned, done := learned[0])
            with path.open("a") as file:
                progress = dict(env_steps=done * steps, updates=done * updates, parameters=parameters)
                print(json.dumps({"time": time.time(), **progress}), file=file)


def main(workload, folder, *settings):
    tune_allocator()
    config = load(ROOT / f"benchmarks/workloads/{workload}.py", parse_overrides(settings) | SETTLED)
    slots = transform(config, [this_machine()], "local").units()[0].slots
    context = multiprocessing.get_context("fork")
    acted, learned = context.RawArray("q", 1), context.RawArray("q", len(slots))
    for slot in slots:
        context.Process(
            target=learn, args=(config, slot, acted, learned, Path(folder, "progress.jsonl"))
        ).start()
    act(config, acted, learned)


if __name__ == "__main__":
    main(*sys.argv[1:])
