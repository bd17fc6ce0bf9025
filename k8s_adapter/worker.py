"""Holds the first process of a worker pod, which is any pod of a run but the coordinator's.

The pods of a learner group form one MPI world without sshd. Pod 0 runs MPICH's `mpiexec -launcher manual`,
which prints a command for each pod. The commands reach their pods through the run directory.
"""

import contextlib
import os
import re
import shlex
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import IO

import psutil

from hpcrl.comm.addresses import own_address
from hpcrl.core.errors import HpcrlError, InputError
from hpcrl.core.processes import handling
from hpcrl.placement import Unit
from hpcrl.platforms import mpi_library
from hpcrl.platforms.child_process import THREAD_DEFAULTS, role_command
from hpcrl.store.files import Fence
from hpcrl.store.rundir import RunDir

_PROXY = re.compile(rb"HYDRA_LAUNCH: (.*--proxy-id (\d+).*)")
# A pod may not read another process's memory. And UCX takes two pods on one node for one host.
_MPI_DEFAULTS = {"MPIR_CVAR_CH4_CMA_ENABLE": "0", "UCX_TLS": "^posix,sysv,cma"}


class Worker:
    """The parent process of the roles in one worker pod."""

    def __init__(self, run: RunDir, unit_name: str, generation: int, attempt: int) -> None:
        self._run, self._plan = run, run.start(generation).plan
        self._unit: Unit = self._plan.unit(unit_name)
        self._role = role_command(run, self._unit, generation, attempt, (sys.executable,))
        self._fence = run.fence(generation, f"{unit_name}.{attempt}")
        self._signals: list[signal.Signals] = []
        self._children: list[subprocess.Popen[bytes]] = []

    def work(self, pod: int) -> int:
        """Runs the roles of the unit's pod number `pod` until they end, and returns the exit status."""
        ranks = len(self._unit.slots)
        with (
            self._run.unit_log(self._unit).open("ab", buffering=0) as log,
            handling(self._signals.append, signal.SIGTERM),
        ):
            try:
                if len(self._unit.hosts) > 1:
                    self._join_world(pod, log)
                else:
                    self._spawn([*(mpi_library.mpiexec(ranks) if ranks > 1 else []), *self._role], log)
            except HpcrlError as error:
                log.write(f"{error}\n".encode())
                return 2
            while self._children and self._children[0].poll() is None:
                if self._signals:
                    self._pass_signal_on()
                time.sleep(0.05)
        status = self._children[0].returncode if self._children else 1
        return status if status >= 0 else 128 - status

    def _spawn(
        self, command: list[str], output: IO[bytes] | int, **variables: str
    ) -> subprocess.Popen[bytes]:
        environment = {**THREAD_DEFAULTS, **_MPI_DEFAULTS, **os.environ, **variables}
        child = subprocess.Popen(
            command, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=subprocess.STDOUT
        )
        self._children.append(child)
        return child

    def _join_world(self, pod: int, log: IO[bytes]) -> None:
        """Starts mpiexec on pod 0. Every pod then waits for its command from mpiexec and runs it."""
        if mpi_library.family() != "mpich":
            raise InputError("Several learner pods need MPICH in the image, such as hpcrl's mpich extra.")
        if pod == 0:
            unit, port = self._unit, self._plan.groups[0].aggregator_port
            program, *placing = mpi_library.mpiexec(len(unit.slots), unit.hosts)
            # With -genvnone each rank keeps its own pod's environment, and so its own GPUs.
            manual = ["-launcher", "manual", "-genvnone", "-localhost", own_address(None)]
            leader = self._spawn(
                [program, *manual, *placing, *self._role], subprocess.PIPE, MPIEXEC_PORTRANGE=f"{port}:{port}"
            )
            threading.Thread(
                target=_post_commands, args=(leader.stdout, self._fence, log), daemon=True
            ).start()
        # The other pods may wait long for room. The coordinator deletes this one if they never come.
        path = self._fence.folder / f"proxy-{pod}"
        while not self._signals and all(child.poll() is None for child in self._children):
            if path in self._fence.folder.glob("proxy-*"):  # a listing gets past NFS's cache
                self._spawn(shlex.split(path.read_text()), log)
                return
            time.sleep(0.1)

    def _pass_signal_on(self) -> None:
        """Sends SIGTERM straight to the roles, so that learners save. mpiexec would kill them instead."""
        self._signals.clear()
        found = []
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if process.cmdline() == self._role:
                    found.append(process)
                    process.terminate()
        for child in () if found else self._children:
            child.kill()


def _post_commands(output: IO[bytes], fence: Fence, log: IO[bytes]) -> None:
    """Writes each pod's command from mpiexec's output to a file, and the rest of the output to the log."""
    for line in output:
        if match := _PROXY.match(line):
            while not fence.folder.is_dir():  # the coordinator makes it just after the Job
                time.sleep(0.1)
            fence.write(fence.folder / f"proxy-{int(match[2])}", match[1])
        else:
            log.write(line)


if __name__ == "__main__":
    path, unit, generation, attempt = sys.argv[1:]
    worker = Worker(RunDir(Path(path)), unit, int(generation), int(attempt))
    sys.exit(worker.work(int(os.environ.get("JOB_COMPLETION_INDEX", 0))))
