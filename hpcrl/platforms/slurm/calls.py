"""Runs Slurm's commands, and tells a controller that refuses from one that does not answer."""

import contextlib
import logging
import os
import re
import subprocess
from collections.abc import Callable, Iterator
from typing import TypeVar

from hpcrl.core.errors import RunError, SiteError
from hpcrl.core.failures import patiently

T = TypeVar("T")
log = logging.getLogger(__name__)

CALL_SECONDS = 60.0
COMMAND_PATIENCE = 300.0  # the seconds for which a command such as `hpcrl submit` waits for Slurm
# Environment variables with these prefixes would filter, reformat or redirect the commands.
_PREFERENCES = ("SQUEUE_", "SINFO_", "SCANCEL_", "SLURM_TIME_FORMAT", "SLURM_CLUSTERS")
_NO_ANSWER = re.compile(
    r"Socket timed out|Unable to contact slurm controller|Zero Bytes were transmitted|in standby mode|"
    r"Rate limit exceeded|Protocol authentication error|Munge \w+ failed|Communication connection failure|"
    r"Transport endpoint is not connected|Connection (refused|reset|timed out)",
    re.IGNORECASE,
)
_LIMIT = re.compile(r"(Max|Grp)SubmitJob|MaxJobCount|job queue full|Resource temporarily unavailable")


_answers: dict[tuple, subprocess.CompletedProcess[str]] | None = None  # inside `asking_once`


class NoAnswer(SiteError):
    """Slurm's controller did not answer. The request may or may not have taken effect."""


class LimitReached(RunError):
    """Slurm refused a job because the user or the cluster has too many jobs in the queue."""


def is_no_answer(text: str) -> bool:
    return bool(_NO_ANSWER.search(text))


def failure(program: str, status: int, text: str) -> RunError:
    """Returns the error for a command that exited with `status` and printed `text`."""
    if status < 0 or is_no_answer(text):  # a job's end also signals the commands that run in it
        return NoAnswer(f"Slurm does not answer {program}: {' '.join(text.split()) or 'it was interrupted'}")
    if _LIMIT.search(text):
        return LimitReached(f"The limit on queued jobs is reached: {' '.join(text.split())}")
    return RunError(f"{program} failed: {text.strip()}")


def run(
    *command: str, cluster: str | None = None, seconds: float = CALL_SECONDS, script: str = ""
) -> subprocess.CompletedProcess[str]:
    """Runs a command, with `script` as its input. Raises `NoAnswer`, `LimitReached` or `RunError`."""
    key = command, cluster, script
    if _answers is not None and key in _answers:
        return _answers[key]
    environment = {name: value for name, value in os.environ.items() if not name.startswith(_PREFERENCES)}
    try:
        done = subprocess.run(
            command,
            input=script,
            capture_output=True,
            text=True,
            errors="replace",
            env=environment | ({"SLURM_CLUSTERS": cluster} if cluster else {}),
            timeout=seconds,
            start_new_session=True,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise NoAnswer(f"Slurm does not answer {command[0]} within {seconds:g} s.") from None
    except OSError as error:
        raise RunError(f"{command[0]} failed: {error}") from None
    if done.returncode:
        raise failure(command[0], done.returncode, done.stderr)
    if _answers is not None:
        _answers[key] = done
    return done


@contextlib.contextmanager
def asking_once() -> Iterator[None]:
    """Makes `run` reuse its answers during the block, whose commands must therefore change nothing."""
    global _answers
    before, _answers = _answers, {}
    try:
        yield
    finally:
        _answers = before


def lines(*command: str, cluster: str | None = None, seconds: float = CALL_SECONDS) -> list[str]:
    """Runs a command like `run`, and returns the lines that it prints."""
    output = run(*command, cluster=cluster, seconds=seconds).stdout
    return [line for line in output.splitlines() if line.strip() and not line.startswith("CLUSTER: ")]


def until_answered(question: Callable[[], T], seconds: float = COMMAND_PATIENCE) -> T:
    """Returns the result of `question`, which is asked again for up to `seconds` while Slurm is silent."""
    faults: list[Exception] = []

    def report_first(error: Exception) -> None:
        if seconds and not faults:
            log.warning("%s. Trying again for up to %g s.", str(error).rstrip("."), seconds)
            faults.append(error)

    return patiently(question, seconds, report_first)
