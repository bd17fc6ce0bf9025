"""Implements a learner rank's `Source` for a dataset."""

from concurrent.futures import Future, ThreadPoolExecutor, wait

from hpcrl.comm.messages import Stats, Weights
from hpcrl.config import Config
from hpcrl.config.algo_base import ReplayConfig
from hpcrl.envs import Spec
from hpcrl.offline.replay_shard import ReplayShard
from hpcrl.offline.shard import DatasetShard
from hpcrl.replay import PackedUnrolls


def open_shard(config: Config, spec: Spec, rank: int = 0, ranks: int = 1) -> DatasetShard | ReplayShard:
    return (ReplayShard if isinstance(config.algo, ReplayConfig) else DatasetShard)(config, spec, rank, ranks)


class DatasetSource:
    """A source whose thread reads the next iteration's unrolls while the rank learns from the current."""

    needs_weights = False

    def __init__(self, shard: DatasetShard | ReplayShard, iteration_steps: int, state_size: int) -> None:
        self._shard, self._steps, self._state_size = shard, iteration_steps, state_size
        self._thread = ThreadPoolExecutor(1, "reader")
        self._reading: list[Future[PackedUnrolls]] = []

    def request(self, weights: Weights, env_steps: int) -> None:
        for ahead in range(len(self._reading), 2):
            self._reading.append(
                self._thread.submit(self._shard.draw, env_steps + ahead * self._steps, self._state_size)
            )

    def wait(self, timeout: float) -> bool:
        return bool(wait(self._reading[:1], timeout).done)

    def take(self) -> tuple[PackedUnrolls, Stats]:
        return self._reading.pop(0).result(), Stats()

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        self._shard.close()
