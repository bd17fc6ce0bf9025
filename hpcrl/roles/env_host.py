"""Keeps an env in a process of its own, for a simulator that allows a process only one."""

import contextlib
import faulthandler
import multiprocessing
import os
import random
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from hpcrl.config import EnvConfig
from hpcrl.core.processes import exit_with_children, kill_tree, without_launcher_variables
from hpcrl.core.seeds import seed_globals
from hpcrl.envs import Arrays, Envs
from hpcrl.envs.workers import EnvWorkers, serve
from hpcrl.store.code import frozen_folder, using_frozen

_CLOSE_SECONDS = 10.0


class _Host(subprocess.Popen[bytes]):
    """A fresh Python, as CUDA does not survive a fork. It has the members of a worker's process."""

    def __init__(self, pipe: Connection) -> None:
        super().__init__(
            [sys.executable, "-P", "-u", "-m", "hpcrl.roles.env_host", str(pipe.fileno()), str(os.getpid())],
            pass_fds=[pipe.fileno()],
            env=without_launcher_variables(os.environ, keep_slurm=True),
            stdin=subprocess.DEVNULL,
            stdout=2,  # a simulator's chatter would spoil `hpcrl eval --json`
            start_new_session=True,  # Ctrl-C is for the parent
        )

    @property
    def exitcode(self) -> int | None:
        return self.poll()

    def join(self, seconds: float) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.wait(seconds)


class HostedEnvs(EnvWorkers):
    """The envs that `make` returns in another process. `make` must be one that can be pickled."""

    def __init__(self, make: Callable[[], Envs], config: EnvConfig) -> None:
        ours, theirs = multiprocessing.Pipe()
        with theirs:
            self._host = _Host(theirs)
        self._pipes, self._processes, self.keep_alive = [ours], [self._host], lambda: None
        try:
            ours.send((sys.path, frozen_folder()))
            ours.send(make)
            self._join(self._answers([0]), config)
            self.steps_per_second = self.apply(getattr, "steps_per_second")
        except BaseException:
            self.close()
            raise

    def apply(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return self._call("apply", {0: (function, *arguments)})[0]

    def reset(self, seeds: Sequence[int]) -> Arrays:
        # The caller's seeding of the global generators does not reach the host.
        return self.apply(_reset, seeds, self.may_start_midway, random.getrandbits(63))

    def render(self) -> np.ndarray:
        return self._call("render", {0: ()})[0]

    def close(self) -> None:
        """Waits for the host's end, so that the next one finds the GPU's memory free."""
        self._pipes[0].close()
        self._host.join(_CLOSE_SECONDS)
        if self._host.poll() is None:
            kill_tree(self._host.pid)
            self._host.wait()


def _reset(envs: Envs, seeds: Sequence[int], may_start_midway: bool, global_seed: int) -> Arrays:
    seed_globals(global_seed)
    envs.may_start_midway = may_start_midway
    return envs.reset(seeds)


def end_with(parent: int) -> None:
    """Ends this process and its children once the process `parent` is gone. Run it in a thread."""
    while os.getppid() == parent:
        time.sleep(1)
    exit_with_children(1)


def _main(pipe: Connection, parent: int) -> None:
    faulthandler.enable(all_threads=False)
    threading.Thread(target=end_with, args=[parent], daemon=True).start()
    sys.path[:], code = pipe.recv()
    import torch  # noqa: F401 (so that its generator is seeded before the env's module is imported)

    with using_frozen(code) if code else contextlib.nullcontext():
        serve(lambda: pipe.recv()(), 0, pipe)


if __name__ == "__main__":
    _main(Connection(int(sys.argv[1])), int(sys.argv[2]))
