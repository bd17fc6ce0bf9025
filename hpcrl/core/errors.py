"""Defines the errors that hpcrl shows as a plain message, and formats tracebacks of the user's code."""

import contextlib
import importlib
import os
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import TracebackType
from typing import Any

_PACKAGE = str(Path(__file__).parent.parent) + os.sep


class HpcrlError(Exception):
    """The base class of hpcrl's errors, whose messages name the cause and the fix."""


class InputError(HpcrlError):
    """The config, an argument or the installation is wrong. Commands exit with status 2."""


class RunError(HpcrlError):
    """A run failed. Commands exit with status 1."""


class SpaceError(InputError):
    """An env returned a value that does not fit the spaces that it declares."""


class Crashed(RunError):
    """A child process, such as an env worker, died. Its role is restarted as if it had died itself."""


class Superseded(RunError):
    """A process may no longer write to its run, because a newer generation has taken the run over."""

    def __init__(self, message: str = "Another coordinator has taken this run over.") -> None:
        super().__init__(message)


class RunDirGone(Superseded):
    """A process may no longer write to its run, because the run directory was moved or deleted."""


class SiteError(RunError):
    """A fault of the cluster that may pass, such as a scheduler or a file system that does not answer."""


def require(module: str, extra: str, purpose: str) -> Any:
    """Imports a module that one of hpcrl's extras installs, or raises an InputError that names the extra."""
    return imported(module, purpose, how_to_install(extra))


def how_to_install(extra: str) -> str:
    return f"Install hpcrl again with its extra `{extra}`. In its checkout: pip install '.[{extra}]'"


def imported(module: str, purpose: str, advice: str) -> Any:
    """Imports a module, or raises an InputError that names what is missing. `advice` says how to get it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(f"{purpose} needs {error.name}. {advice}") from None


def explain(error: BaseException) -> str:
    """Returns the text to show for an error.

    That is the message of an `HpcrlError`. For any other error it is the traceback, cut down to the user's
    frames if there are any.
    """
    if isinstance(error, HpcrlError):
        return str(error)
    if _users_frames(error):
        return user_traceback(error)
    return "".join(traceback.format_exception(error)).rstrip()


@contextlib.contextmanager
def explained() -> Iterator[None]:
    """Turns an exception from the user's code in the block into a RunError that holds its traceback."""
    try:
        yield
    except HpcrlError:
        raise
    except Exception as error:
        raise RunError(explain(error)) from None


def error_line(reason: str) -> str:
    """Returns the first line of a run's reason or, if that is a traceback, the line that names the error."""
    return next((line for line in reason.splitlines() if not line.startswith((" ", "Traceback"))), "")


def user_traceback(error: BaseException) -> str:
    """Returns the error's traceback without the frames that led from hpcrl to the user's code."""
    return "".join(traceback.format_exception(type(error), error, _users_frames(error))).rstrip()


def without_own_frames(error: BaseException) -> str:
    """Returns the traceback less all of hpcrl's frames, for user's code that has called back into hpcrl."""
    summary = traceback.TracebackException.from_exception(error)
    summary.stack[:] = [frame for frame in summary.stack if not frame.filename.startswith(_PACKAGE)]
    return "".join(summary.format()).rstrip()


def _users_frames(error: BaseException) -> TracebackType | None:
    """Returns the frames after the last one in hpcrl, or None if the error was raised in hpcrl."""
    frames = after_ours = error.__traceback__
    while frames:
        if frames.tb_frame.f_code.co_filename.startswith(_PACKAGE):
            after_ours = frames.tb_next
        frames = frames.tb_next
    return after_ours
