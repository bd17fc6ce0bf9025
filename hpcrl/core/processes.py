"""Holds helpers that identify, find and kill processes on this host, and set up their logs and signals."""

import contextlib
import ctypes
import faulthandler
import functools
import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NoReturn

import psutil
from msgspec import Struct

LOG_FORMAT = logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S")
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_handlers: dict[signal.Signals, Callable[[int, object], None]] = {}  # of the open `handling` blocks


class Process(Struct, frozen=True, kw_only=True):
    """The identity of a role's process, as heartbeats and status.json carry it."""

    name: str
    kind: str
    host: str
    port: int | None = None
    pid: int
    started: int  # in hundredths of a second since boot; guards against a reused pid
    boot: str | None = None  # after a reboot, another process may have the same pid and start


@functools.cache
def host_name() -> str:
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()


def cpu_count() -> int:
    """Returns the number of cores that this process may use. A job may have fewer than its node."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def this_process(name: str, kind: str, port: int | None = None) -> Process:
    return Process(
        name=name,
        kind=kind,
        host=host_name(),
        port=port,
        pid=os.getpid(),
        started=_started(os.getpid()),
        boot=_boot_id(),
    )


def this_command() -> Process:
    """Returns this process, as the record of a run that it trains in the foreground names it."""
    return this_process("command", "command")


@functools.cache
def _boot_id() -> str | None:
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text()[:8]
    except OSError:
        return None


def _started(pid: int) -> int:
    return round(100 * (psutil.Process(pid).create_time() - psutil.boot_time()))


def find(process: Process) -> psutil.Process | None:
    """Returns psutil's handle of the process if it is alive on this host, and None otherwise."""
    if process.boot and _boot_id() and process.boot != _boot_id():
        return None
    with contextlib.suppress(psutil.Error):
        if process.host == host_name() and abs(_started(process.pid) - process.started) <= 200:
            found = psutil.Process(process.pid)
            return found if found.status() != psutil.STATUS_ZOMBIE else None
    return None


def open_files(process: Process) -> list[Path]:
    """Returns the files that the process has open, or none unless it is this user's and on this host."""
    with contextlib.suppress(psutil.Error):
        if found := find(process):
            return [Path(file.path) for file in found.open_files()]
    return []


def kill_tree(pid: int) -> None:
    """Kills a process, its descendants, and what is left of the process group that it leads."""
    with contextlib.suppress(psutil.Error):
        root = psutil.Process(pid)
        for process in [root, *root.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                process.kill()
    kill_group(pid)


def kill_group(leader: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def kill_marked(variable: str, matches: Callable[[str], bool]) -> None:
    """Kills this user's other processes whose environment has a value of `variable` that `matches`.

    This finds descendants that have left their session and lost their parent, as a simulator may.
    """
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            is_other = process.pid != os.getpid() and process.uids().real == os.getuid()
            if is_other and (value := process.environ().get(variable)) and matches(value):
                process.kill()


def exit_with_children(status: int) -> NoReturn:
    """Kills this process's descendants and exits at once. Any thread may call it.

    Exit handlers are skipped, because those of MPI or of an env could block.
    """
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            child.kill()
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()
    os._exit(status)


def tune_allocator() -> None:
    """Makes glibc keep freed memory, so that large tensors are not mapped and faulted in again each time."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # the largest value that glibc accepts
        mallopt(_M_TRIM_THRESHOLD, 1 << 30)


def without_launcher_variables(environment: Mapping[str, str], *, keep_slurm: bool = False) -> dict[str, str]:
    """Returns the environment without the variables that mark a process as an MPI rank or a Slurm step.

    Settings, such as OMPI_MCA_*, are kept. With `keep_slurm`, so are all of Slurm's variables.
    """
    prefixes = (
        "PMI_",
        "PMIX_",
        "OMPI_COMM_WORLD_",
        "OMPI_UNIVERSE_",
        *(() if keep_slurm else ("SLURM_", "SRUN_")),
    )
    return {
        name: value
        for name, value in environment.items()
        if not name.startswith(prefixes) or name == "SLURM_CONF" or name.startswith("PMIX_MCA_")
    }


def log_to_output(path: Path | None) -> None:
    """Sends hpcrl's log and crash stacks to standard error. With `path`, all output goes to that file."""
    if path:
        with path.open("ab") as file:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)
    faulthandler.enable(all_threads=False)
    logger, handler = logging.getLogger("hpcrl"), logging.StreamHandler()
    handler.setFormatter(LOG_FORMAT)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    logger.addHandler(handler)


def describe_exit(code: int) -> str:
    """Returns a phrase for a `subprocess` return code, such as "was killed by SIGKILL"."""
    if 0 < -code < signal.NSIG and -code in set(signal.Signals):
        return f"was killed by {signal.Signals(-code).name}"
    return f"exited with status {code}"


@contextlib.contextmanager
def handling(handler: Callable[[signal.Signals], None], *signals: signal.Signals) -> Iterator[None]:
    """Installs `handler` for the signals during the block. Outside the main thread it does nothing.

    The handler can interrupt any statement, so it should only set a flag.
    """
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # as under nohup
        signals = tuple(one for one in signals if one != signal.SIGHUP)
    if threading.current_thread() is not threading.main_thread():
        signals = ()
    outer = {one: _handlers[one] for one in signals if one in _handlers}
    _handlers.update(dict.fromkeys(signals, lambda number, _: handler(signal.Signals(number))))
    before = {one: signal.signal(one, _handlers[one]) for one in signals}
    try:
        yield
    finally:
        for one, previous in before.items():
            signal.signal(one, previous)
            del _handlers[one]
        _handlers.update(outer)


def reclaim_signals() -> None:
    """Installs the handlers of the open `handling` blocks again, as a simulator may have set its own."""
    if threading.current_thread() is threading.main_thread():
        for number, handler in _handlers.items():
            signal.signal(number, handler)
