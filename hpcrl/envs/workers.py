"""Runs envs in subprocesses that step in parallel."""

import contextlib
import functools
import multiprocessing
import os
import random
import signal
from collections.abc import Callable, Iterable, Sequence
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from hpcrl.config import EnvConfig
from hpcrl.core.errors import Crashed, HpcrlError, RunError, SiteError, explain
from hpcrl.core.failures import cause_of, first_line
from hpcrl.core.seeds import seed_globals
from hpcrl.envs.base import Envs
from hpcrl.envs.joined import JoinedEnvs


class Workers:
    """Subprocesses that each hold a share of some envs or games, and call its methods on request."""

    def _start_workers(self, make: Callable[[int, int], Any], count: int, workers: int) -> list[Any]:
        """Builds each share by `make(its size, the sizes before it)`, and returns their summaries."""
        # Forked, so that a worker has the run's frozen modules, and need not import anything again.
        context = multiprocessing.get_context("fork")
        self._pipes: list[Connection] = []
        self._processes: list[Any] = []
        for share in np.array_split(np.arange(count), min(workers, count)):
            ours, theirs = context.Pipe()
            self._pipes.append(ours)
            build = functools.partial(make, len(share), int(share[0]))
            arguments = (build, random.getrandbits(63), theirs, self._pipes)
            self._processes.append(context.Process(target=serve, args=arguments, daemon=False))
            self._processes[-1].start()
            theirs.close()
        self.keep_alive: Callable[[], None] = lambda: None
        return self._answers(range(len(self._pipes)))

    def _call(self, method: str, arguments: dict[int, tuple[Any, ...]]) -> list[Any]:
        for part, its in arguments.items():
            with contextlib.suppress(OSError):  # `_answers` reports a dead worker
                self._pipes[part].send((method, its))
        return self._answers(arguments)

    def _answers(self, parts: Iterable[int]) -> list[Any]:
        answers = []
        for pipe, process in [(self._pipes[part], self._processes[part]) for part in parts]:
            try:
                answer = None
                while answer is None:  # None is a worker's sign of life during a long step
                    answer = pipe.recv()
                    self.keep_alive()
            except (EOFError, OSError):
                process.join(5)
                raise Crashed(f"An env's subprocess died, with exit code {process.exitcode}.") from None
            if isinstance(answer, Exception):
                raise answer
            answers.append(answer)
        return answers

    def close(self) -> None:
        for pipe in self._pipes:
            pipe.close()
        for process in self._processes:
            process.join(1)
            process.kill()


class EnvWorkers(Workers, JoinedEnvs):
    """A vector env whose parts step in subprocesses. Each is built by `make(envs, envs before it)`."""

    def __init__(self, make: Callable[[int, int], Envs], count: int, workers: int, config: EnvConfig) -> None:
        self._join(self._start_workers(make, count, workers), config)


def _for_parent(error: Exception) -> Exception:
    """Returns an error of the same cause that can be sent through a pipe. The user's keeps its traceback."""
    kinds = {"site": SiteError, "gpu": RuntimeError}
    cause = cause_of(error)
    return kinds[cause](first_line(error)) if cause in kinds else RunError(explain(error))


def serve(make: Callable[[], Any], seed: int, pipe: Connection, parents: Sequence[Connection] = ()) -> None:
    """Runs in a worker: builds its envs and answers the parent's calls until the pipe closes."""
    for end in parents:  # so that the parent's death closes the pipe
        end.close()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which then saves
    envs = None
    try:
        seed_globals(seed)  # or all workers would continue their parent's streams
        envs = make()
        seed_globals(seed + 1)  # again, as a module that was imported meanwhile may have set a fixed seed
        pipe.send(envs.summary())
        if envs.count > 1:
            envs.keep_alive = lambda: pipe.send(None)
        while True:
            method, arguments = pipe.recv()
            result = getattr(envs, method)(*arguments)
            pipe.send(() if result is None else result)
    except (EOFError, BrokenPipeError, ConnectionResetError):
        if envs:
            envs.close()
    except Exception as error:
        pipe.send(error if isinstance(error, HpcrlError) else _for_parent(error))
    finally:
        os._exit(0)  # the parent's exit handlers are not for this copy of it
