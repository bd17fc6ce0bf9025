"""Drives hpcrl as a user does: through its command, its status and its files."""

import contextlib
import itertools
import os
import pty
import select
import shutil
import subprocess
import sys
import termios
import time
from pathlib import Path

import psutil
import pytest
from typer.testing import CliRunner

import hpcrl as library
from hpcrl.cli import app
from hpcrl.config.fields import merged
from hpcrl.config.loading import load
from hpcrl.platforms.run_status import read_status
from hpcrl.store.logs import LogReader
from hpcrl.store.metrics import read_rows
from hpcrl.store.rundir import RunDir

ROOT = Path(__file__).parent.parent
HPCRL = [sys.executable, "-m", "hpcrl"]
needs_gpu = pytest.mark.gpu

# Small enough that a run spends its time starting.
PPO = dict(
    env=dict(id="CartPole-v1"),
    algo=dict(name="ppo", unroll_steps=16, batch_steps=128, minibatch_size=64, epochs=2),
    collector=dict(envs=4),
    eval=dict(every_steps=None),
    checkpoint=dict(every_seconds=1),
)
DQN = PPO | dict(
    algo=dict(name="dqn", prioritized=True, batch_size=16, steps_per_update=16, warmup_steps=64,
              unroll_steps=16, publish_every_steps=64, replay_capacity=2_000_000)
)  # fmt: skip
KUHN = PPO | dict(env=dict(id="OpenSpiel/kuhn_poker"), league=dict(period_steps=256))
TENSOR_PPO = PPO | dict(
    env=dict(factory="toy_tensors:Aim"),
    algo=dict(name="ppo", unroll_steps=4, batch_steps=256, minibatch_size=32, epochs=2, learning_rate=3e-3),
    learner=dict(envs=32),
)
_REPLAY = dict(batch_size=16, steps_per_update=16, warmup_steps=64, unroll_steps=8, publish_every_steps=64)
_PENDULUM = PPO | dict(env=dict(id="Pendulum-v1"), model=dict(hidden=[32]))
_TEAM = PPO | dict(env=dict(factory="toy_teams:Crew"))
ALGORITHMS = {
    "ppo": PPO | dict(model=dict(recurrent=True)),
    "dqn": DQN,
    "impala": PPO | dict(algo=dict(name="impala", unroll_steps=16, batch_steps=128)),
    "r2d2": PPO | dict(algo=dict(name="r2d2", **_REPLAY)),
    "sac": _PENDULUM | dict(algo=dict(name="sac", **_REPLAY)),
    "bc": PPO | dict(algo=dict(name="bc", expert="toys:balance", batch_steps=128, batch_size=64, epochs=2)),
    "own": PPO | dict(algo=dict(name="a2c:A2C")),
    "a2c": PPO | dict(algo=dict(name="a2c", minibatch_size=32)),
    "rnd": PPO | dict(algo=PPO["algo"] | dict(name="rnd", rnd_hidden=[16])),
    "td3": _PENDULUM | dict(algo=dict(name="td3", bc_alpha=2.5, normalize_observations=True, **_REPLAY)),
    "flashsac": _PENDULUM | dict(algo=dict(name="flashsac", **_REPLAY), model=dict(hidden=[8], blocks=1)),
    "pqn": PPO | dict(algo=PPO["algo"] | dict(name="pqn"), model=dict(hidden=[16])),
    "iql": _PENDULUM | dict(algo=dict(name="iql", **_REPLAY)),
    "mappo": _TEAM | dict(algo=PPO["algo"] | dict(name="mappo")),
    "qmix": _TEAM | dict(algo=dict(name="qmix", **_REPLAY)),
    "team_bc": _TEAM
    | dict(algo=dict(name="team_bc", expert="random", batch_steps=128, batch_size=64, epochs=2)),
    "rainbow with hindsight": DQN
    | dict(
        env=dict(factory="hpcrl.games.bit_flipping:BitFlipping", kwargs=dict(bits=4)),
        algo=DQN["algo"]
        | dict(distribution="categorical", noisy=True, hindsight="future", hindsight_steps=4),
    ),
}


def serial(base, run_dir="run", **sections):
    return library.run(merged(base, sections), run_dir=run_dir, serial=True, check=False)


def configured(base, **sections):
    return load(merged(base, sections))


def toy(name, /, **kwargs):
    """The `env` section for a class of toys.py."""
    return dict(id=None, factory=f"toys:{name}", kwargs=kwargs)


def hpcrl(*arguments, expect=0, **options):
    done = subprocess.run(
        [*HPCRL, *map(str, arguments)], capture_output=True, text=True, timeout=240, **options
    )
    assert done.returncode == expect, done.stdout + done.stderr
    return done


def in_process(*arguments):
    """Like `hpcrl`, but it saves the seconds that a new process takes to import torch."""
    done = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)
    return result


class Terminal:
    """A command in a pseudo-terminal."""

    def __init__(self, *command):
        self._screen, inside = pty.openpty()
        termios.tcsetwinsize(inside, (40, 150))
        command = ["setsid", "--wait", "--ctty", *map(str, command)]
        environment = os.environ | {"TERM": "xterm", "SHELL": "/bin/sh", "COLUMNS": "150", "LINES": "40"}
        self.process = subprocess.Popen(command, stdin=inside, stdout=inside, stderr=inside, env=environment)
        os.close(inside)
        self._unread = b""

    def expect(self, text):
        """Returns what was shown before the text."""
        while text.encode() not in self._unread:
            assert select.select([self._screen], [], [], 120)[0], self._unread.decode()
            try:
                self._unread += os.read(self._screen, 65536)
            except OSError:
                raise AssertionError(f"It ended without {text!r}:\n{self._unread.decode()}") from None
        before, _, self._unread = self._unread.partition(text.encode())
        return before.decode()

    def type(self, text):
        os.write(self._screen, text.encode())

    def wait(self):
        with contextlib.suppress(OSError):
            while os.read(self._screen, 65536):
                pass
        os.close(self._screen)
        return self.process.wait()


class Run:
    def __init__(self, folder):
        folder.mkdir()
        self.config_file = folder / "config.py"
        self.path = folder / "run"
        self.dir = RunDir(self.path)
        self.output = folder / "output.txt"
        self.process = None
        self._started = []
        for toys in Path(__file__).parent.glob("toy*.py"):
            shutil.copy(toys, folder)

    def write(self, base, **sections):
        self.config_file.write_text(f"config = {merged(base, sections)!r}\n")
        return self

    def command(self, name, *arguments, **options):
        given = (
            [self.config_file, "--run-dir", self.path] if name in ("run", "submit", "tune") else [self.path]
        )
        return hpcrl(name, *given, *arguments, **options)

    def start(self, *arguments, **options):
        """`hpcrl run`, in the background."""
        command = [*HPCRL, "run", self.config_file, "--run-dir", self.path, *arguments]
        with self.output.open("a") as output:
            self.process = subprocess.Popen(
                command, stdout=output, stderr=output, stdin=subprocess.DEVNULL, **options
            )
        self._started.append(self.process)
        until(lambda: self.process.poll() is not None or self._is_owned_by(self.process.pid))
        return self

    def _is_owned_by(self, pid):
        record = self.dir.record()
        return record.command and record.command.pid == pid

    @property
    def status(self):
        return read_status(self.dir)

    def until(self, condition, seconds=120):
        """The first status that satisfies the condition. A failure of the run ends the wait."""

        def check():
            status = self.status
            if condition(status):
                return status
            assert status.state != "failed", status.reason
            time.sleep(0.1)
            return None

        return until(check, seconds)

    def progressed(self):
        """Waits for a checkpoint that is ahead of where the run stands now."""
        before = self.status.env_steps
        return self.until(
            lambda s: s.state == "running" and (s.checkpoint_env_steps or 0) > before and s.updates
        )

    def role(self, name):
        status = self.until(lambda s: any(role.name == name for role in s.roles))
        return next(role for role in status.roles if role.name == name)

    def replaced(self, old):
        self.until(lambda s: any(role.name == old.name and role.pid != old.pid for role in s.roles))

    def log(self, name):
        return self.dir.log(name).read_text()

    def rows(self, kind):
        return [row for row in read_rows(self.dir.metrics, "main") if row["kind"] == kind]

    def assert_one_curve(self):
        assert len(self.rows("train")) > 1
        for kind in "train", "eval":
            for earlier, later in itertools.pairwise(self.rows(kind)):
                assert earlier["env_steps"] < later["env_steps"]
                assert earlier["updates"] <= later["updates"]

    def processes(self):
        """All that have the run directory on their command line, on any testbed node too."""
        found = psutil.process_iter(["cmdline", "status"])
        return [
            one for one in found if str(self.path) in (one.info["cmdline"] or []) and one.pid != os.getpid()
        ]

    def clean_up(self):
        # pytest shows this if the test has failed.
        print("".join(LogReader(self.dir.logs, None).read(unfinished_too=True))[-8_000:])
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                process.kill()
        for process in self._started:
            process.kill()
            process.wait()
