"""A learner rank's feed from a dataset."""

from concurrent.futures import Future, ThreadPoolExecutor, wait

from hpcrl.comm.messages import Candidate, Tally, Weights
from hpcrl.datasets.shard import Shard
from hpcrl.replay import Unrolls
from hpcrl.roles.feed import Feed


class DatasetFeed:
    """A thread reads each iteration while the one before it is learned."""

    def __init__(self, shard: Shard, iteration_steps: int, state_size: int, to_evaluator: Feed) -> None:
        self._shard, self._steps, self._state_size = shard, iteration_steps, state_size
        self._to_evaluator = to_evaluator
        self._thread = ThreadPoolExecutor(1, "reader")
        self._reading: Future[Unrolls] | None = None

    def _read(self, env_steps: int) -> None:
        self._env_steps, self._reading = (
            env_steps,
            self._thread.submit(self._shard.draw, env_steps, self._state_size),
        )

    def advance(self, weights: Weights, env_steps: int) -> None:
        if self._reading is None:
            self._read(env_steps)

    def serve(self, tenure: int) -> None:
        raise NotImplementedError("a league plays its own matches")

    def wait(self, timeout: float) -> bool:
        assert self._reading
        return bool(wait([self._reading], timeout).done)

    def take(self) -> tuple[list[Unrolls], Tally]:
        assert self._reading
        unrolls = self._reading.result()
        self._read(self._env_steps + self._steps)
        return [unrolls], Tally()

    def offer(self, candidate: Candidate) -> None:
        self._to_evaluator.offer(candidate)
