"""Implements `Envs` with subprocesses that step in parallel."""

import multiprocessing
import os
import signal
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from hpcrl.core.errors import Crashed, HpcrlError, RunError, explain
from hpcrl.envs.base import Envs, Step
from hpcrl.spaces.spec import Arrays


class EnvWorkers(Envs):
    """A vector env whose envs are divided among subprocesses. Each builds its n envs with `make(n)`."""

    def __init__(self, make: Callable[[int], Envs], count: int, workers: int) -> None:
        # Forked, so that a worker has the run's frozen modules, and need not import anything again.
        context, self._pipes, self._processes = multiprocessing.get_context("fork"), [], []
        for worker in range(min(workers, count)):
            ours, theirs = context.Pipe()
            self._pipes.append(ours)
            arguments = (make, len(range(worker, count, workers)), theirs, self._pipes)
            self._processes.append(context.Process(target=_serve, args=arguments, daemon=False))
            self._processes[-1].start()
            theirs.close()
        self.keep_alive = lambda: None
        specs, counts = zip(*self._answers(), strict=True)
        super().__init__(sum(counts))
        self.spec, self._firsts = specs[0], np.cumsum([0, *counts[:-1]])

    def _ask(self, method: str, values: Any) -> list[Any]:
        for pipe, part in zip(self._pipes, np.split(np.asarray(values), self._firsts[1:]), strict=True):
            pipe.send((method, part.tolist() if method == "reset" else part))
        return self._answers()

    def _answers(self) -> list[Any]:
        answers = []
        for pipe, process in zip(self._pipes, self._processes, strict=True):
            try:
                answer = None
                while answer is None:  # None is a worker's sign of life during a long step
                    answer = pipe.recv()
                    self.keep_alive()
            except (EOFError, OSError):
                process.join(5)
                raise Crashed(f"An env's subprocess died, with exit code {process.exitcode}.") from None
            if isinstance(answer, HpcrlError):
                raise answer
            answers.append(answer)
        return answers

    def reset(self, seeds: Sequence[int]) -> Arrays:
        self._start_scores()
        return _joined(self._ask("reset", seeds))

    def step(self, actions: np.ndarray) -> Step:
        parts: list[Step] = self._ask("step", actions)
        return Step(
            observation=_joined([part.observation for part in parts]),
            reward=np.concatenate([part.reward for part in parts]),
            terminated=np.concatenate([part.terminated for part in parts]),
            truncated=np.concatenate([part.truncated for part in parts]),
            final=_joined([part.final for part in parts if part.final]),
            episodes=[
                episode._replace(env=episode.env + int(first))
                for part, first in zip(parts, self._firsts, strict=True)
                for episode in part.episodes
            ],
            logged=[number for part in parts for number in part.logged],
            skipped=None if parts[0].skipped is None else np.concatenate([part.skipped for part in parts]),
        )

    def close(self) -> None:
        for pipe in self._pipes:
            pipe.close()
        for process in self._processes:
            process.join(1)
            process.kill()


def _joined(parts: Sequence[Arrays]) -> Arrays:
    return {name: np.concatenate([part[name] for part in parts]) for name in (parts[0] if parts else ())}


def _serve(make: Callable[[int], Envs], count: int, pipe: Connection, parents: Sequence[Connection]) -> None:
    """Runs in a worker: builds its envs and answers the parent's calls until the pipe closes."""
    for end in parents:  # so that the parent's death closes the pipe
        end.close()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which then saves
    envs = None
    try:
        envs = make(count)
        pipe.send((envs.spec, envs.count))
        if count > 1:
            envs.keep_alive = lambda: pipe.send(None)
        while True:
            method, values = pipe.recv()
            pipe.send(getattr(envs, method)(values))
    except (EOFError, BrokenPipeError, ConnectionResetError):
        if envs:
            envs.close()
    except Exception as error:
        pipe.send(error if isinstance(error, HpcrlError) else RunError(explain(error)))
    finally:
        os._exit(0)  # the parent's exit handlers are not for this copy of it
