"""The errors that hpcrl shows as a message, with no traceback of its own."""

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
    """A fault whose message names the cause and the fix."""


class InputError(HpcrlError):
    """The config, an argument or the installation is wrong. Commands exit with status 2."""


class RunError(HpcrlError):
    """A run failed. Commands exit with status 1."""


class SpaceError(InputError):
    """An env has given something that its own spaces rule out."""


class Crashed(RunError):
    """A helper process has died. A role that meets this is replaced, as if it had died itself."""


def require(module: str, extra: str, purpose: str) -> Any:
    """Imports a module that one of hpcrl's extras installs."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(
            f"{purpose} needs {error.name}. Install hpcrl's extra: pip install '.[{extra}]'"
        ) from None


def explain(error: BaseException) -> str:
    """A message, or a traceback: the user's part if it has one, and else the whole."""
    if isinstance(error, HpcrlError):
        return str(error)
    if _users_frames(error):
        return user_traceback(error)
    return "".join(traceback.format_exception(error)).rstrip()


@contextlib.contextmanager
def explained() -> Iterator[None]:
    """For a block that runs the user's code: its exception becomes a RunError with their traceback."""
    try:
        yield
    except HpcrlError:
        raise
    except Exception as error:
        raise RunError(explain(error)) from None


def user_traceback(error: BaseException) -> str:
    """Without the frames that led hpcrl to the user's code."""
    return "".join(traceback.format_exception(type(error), error, _users_frames(error))).rstrip()


def _users_frames(error: BaseException) -> TracebackType | None:
    frames = after_ours = error.__traceback__
    while frames:
        if frames.tb_frame.f_code.co_filename.startswith(_PACKAGE):
            after_ours = frames.tb_next
        frames = frames.tb_next
    return after_ours
