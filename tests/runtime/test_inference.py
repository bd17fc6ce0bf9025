import contextlib
import os
import signal
import threading

import numpy as np
import pytest
import torch

from harness import KUHN, PPO, configured, needs_gpu
from hpcrl.comm.messages import Orders, WantWeights, Weights
from hpcrl.comm.sockets import MAX_DATA_BYTES, Clients, Keys, Server
from hpcrl.envs import make_envs
from hpcrl.learning.factory import make_algorithm
from hpcrl.learning.network_actor import NetworkActor
from hpcrl.models import to_arrays
from hpcrl.placement import Slot
from hpcrl.rollout.actors import Acting, initial_state
from hpcrl.runtime.coordinator_client import AttemptOver, CoordinatorClient
from hpcrl.runtime.inference import InferenceServer, RemoteActor
from hpcrl.store import weights


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_one_collector_gets_the_outputs_of_local_inference_though_no_batch_ever_fills(device):
    sections = dict(model=dict(recurrent=True), inference=dict(count=1, batch_size=10_000))
    config, keys = configured(PPO, **sections), Keys(b"secret", "test")
    envs = make_envs(config.env, 4)
    local = NetworkActor(make_algorithm(configured(PPO, seed=5, **sections), envs.spec), greedy=False)
    published = Weights(3, weights.encode(to_arrays(local.algorithm.model.state_dict())), player_version=2)
    answers = [Weights(3, weights.encode({}), player_version=1)]  # another player's, after as many updates
    rank, door = (Server("127.0.0.1", "auto", keys, MAX_DATA_BYTES) for _ in range(2))
    server = InferenceServer(config, envs.spec, door, torch.device(device), np.random.default_rng(1))
    done = threading.Event()

    def serve():
        with (
            contextlib.closing(Clients([rank.address], keys, MAX_DATA_BYTES)) as line,
            contextlib.closing(rank),
            contextlib.closing(door),
        ):
            while not done.is_set():
                server.step(line, 0)
                for peer, message in rank.receive(0):
                    assert isinstance(message, WantWeights)
                    rank.send(peer, answers.pop() if answers else published)

    (thread := threading.Thread(target=serve)).start()
    link = CoordinatorClient(Slot(name="collector-0", kind="collector", host=None), 1, list)
    link.receive(Orders(inference=[door.address]))
    remote, acting = RemoteActor(link, keys, 0, local, lambda: (2, 3)), Acting(np.random.default_rng(1))
    observation, ours, theirs = envs.reset(range(4)), initial_state(local, 4), initial_state(local, 4)
    try:
        for _ in range(20):
            expected, ours = local.act(observation, ours, acting)
            decision, theirs = remote.act(observation, theirs, acting)
            torch.testing.assert_close((decision, theirs), (expected, ours), rtol=1e-4, atol=1e-5)
            observation = envs.step(decision["action"]).observation
    finally:
        done.set()
        thread.join()
    link.receive(Orders(attempt=1))
    with pytest.raises(AttemptOver):
        remote.act(observation, theirs, acting)


@pytest.mark.parametrize("base", [PPO, KUHN], ids=["alone", "league"])
@pytest.mark.slow
def test_a_run_outlives_its_server_and_a_paused_collector(run, base):
    run.write(base, inference=dict(count=1), collector=dict(count=2 if base is PPO else 1)).start(
        "--no-check"
    ).progressed()
    if base is PPO:
        os.kill(run.role("collector-1").pid, signal.SIGSTOP)
        os.kill((server := run.role("inference-0")).pid, signal.SIGKILL)
        run.replaced(server)
    assert run.progressed().restarts == 0
