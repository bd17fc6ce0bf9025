"""Holds the coordinator's handles on roles that run in Slurm job steps.

A learner group, an inference server or an evaluator with a GPU is a step of its own. A node's other roles
share one step, because each step costs Slurm's controller some work, and sites limit their number.
"""

import contextlib
import os
import re
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from hpcrl.core.processes import describe_exit, kill_tree
from hpcrl.platforms.child_process import Child, python_module
from hpcrl.platforms.site_python import agent_python
from hpcrl.platforms.slurm.calls import is_no_answer
from hpcrl.runtime.coordinator.launcher import Handle
from hpcrl.store.logs import last_lines
from hpcrl.store.rundir import RunDir

_KILL_SECONDS = 5.0
_CONFIRM_SECONDS = 10.0  # within which a node that is alive has confirmed a kill
_ENDED = re.compile(r"ended (\S+) ([0-9]+) (.*)")


def _terminate(srun: subprocess.Popen[bytes]) -> float:
    """Asks srun to kill its tasks on every node. Returns the time at which to kill srun itself."""
    srun.terminate()
    srun.send_signal(signal.SIGCONT)
    return time.monotonic() + _KILL_SECONDS


def _unanswered(log: Path, start: int) -> str | None:
    """Returns the line, after byte `start` of a log, in which srun says that Slurm does not answer."""
    lines = last_lines(log, after=start).splitlines()
    return next((line for line in lines if line.startswith("srun: ") and is_no_answer(line)), None)


class Step(Child):
    """One attempt of a unit, run as a job step of its own."""

    _kill_at: float | None = None

    def kill(self) -> None:
        if self.poll() is None and self._kill_at is None:
            self._kill_at = _terminate(self.process)

    def poll(self) -> str | None:
        if self.ending is None:
            if self._kill_at and time.monotonic() > self._kill_at:
                kill_tree(self.process.pid)
            self.is_site_fault = bool(super().poll() and _unanswered(self._log, self._log_start))
        return self.ending


class NodeStep(Handle):
    """The step on one node in which `node_agent` starts roles. They talk through srun's input and output."""

    def __init__(
        self, run: RunDir, generation: int, host: str, prefix: Sequence[str], environment: Mapping[str, str]
    ) -> None:
        super().__init__()
        self._host, self._log = host, run.log(f"step-{host}")
        self._roles: dict[tuple[str, int], Handle] = {}
        self._unsent, self._unread, self._kill_at = b"", b"", 0.0
        python = agent_python(run.identity().launch.site)
        agent = python_module("hpcrl.platforms.slurm.node_agent", run.path, generation, python=python)
        with run.fence(generation).guarding(run.logs), self._log.open("ab") as log:
            self._log_start = log.tell()
            self._srun = subprocess.Popen(
                [*prefix, *agent],
                env=environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                bufsize=0,
                start_new_session=True,
            )
        assert self._srun.stdin
        assert self._srun.stdout
        self._input, self._output = self._srun.stdin, self._srun.stdout
        for pipe in self._input, self._output:
            os.set_blocking(pipe.fileno(), False)

    @property
    def takes_roles(self) -> bool:
        return self.poll() is None and not self._kill_at

    def start(self, name: str, attempt: int) -> Handle:
        self._roles[name, attempt] = role = _NodeRole(self, name, attempt)
        self.send("start", name, attempt)
        return role

    def send(self, verb: str, name: str, attempt: int) -> None:
        self._unsent += f"{verb} {name} {attempt}\n".encode()
        self.poll()

    def poll(self) -> str | None:
        if self.ending is None:
            has_exited = self._srun.poll() is not None
            self._exchange()
            if has_exited:
                self._end()
            elif self._kill_at and time.monotonic() > self._kill_at:
                kill_tree(self._srun.pid)
        return self.ending

    def _exchange(self) -> None:
        if self._unsent and not self._input.closed:
            with contextlib.suppress(BrokenPipeError):
                self._unsent = self._unsent[self._input.write(self._unsent) or 0 :]
        *lines, self._unread = (self._unread + (self._output.read() or b"")).split(b"\n")
        for line in lines:  # a site's task prolog may print here too
            found = _ENDED.search(line.decode(errors="replace"))
            if found and (role := self._roles.pop((found[1], int(found[2])), None)):
                role.ending = found[3]

    def _end(self) -> None:
        unanswered = _unanswered(self._log, self._log_start)
        words = unanswered or last_lines(self._log, 1, after=self._log_start)
        self.ending = f"ended with its step on {self._host}, which {describe_exit(self._srun.returncode)}"
        for role in self._roles.values():
            role.ending, role.is_site_fault = self.ending + (words and f" ({words})"), bool(unanswered)
        self._input.close()
        self._output.close()

    def leave(self) -> None:
        """Ends the agent's input, so that it ends its roles and exits. That needs no answer from Slurm."""
        self._input.close()

    def kill(self) -> None:
        if self.poll() is None and not self._kill_at:
            self._kill_at = _terminate(self._srun)


class _NodeRole(Handle):
    """One attempt of a unit in a `NodeStep`."""

    def __init__(self, step: NodeStep, name: str, attempt: int) -> None:
        super().__init__()
        self._step, self._name, self._attempt = step, name, attempt
        self._confirm_by: float | None = None

    def poll(self) -> str | None:
        self._step.poll()
        if self.ending is None and self._confirm_by and time.monotonic() > self._confirm_by:
            self._step.kill()
        return self.ending

    def kill(self) -> None:
        if self.poll() is None and self._confirm_by is None:
            self._confirm_by = time.monotonic() + _CONFIRM_SECONDS
            self._step.send("kill", self._name, self._attempt)
