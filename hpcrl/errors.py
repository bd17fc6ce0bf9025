"""The errors that hpcrl shows as a message, with no traceback of its own."""

import os
import traceback
from pathlib import Path
from types import TracebackType

_PACKAGE = str(Path(__file__).parent) + os.sep


class HpcrlError(Exception):
    """A fault whose message names the cause and the fix."""


class InputError(HpcrlError):
    """The config, an argument or the installation is wrong. Commands exit with status 2."""


class RunError(HpcrlError):
    """A run failed. Commands exit with status 1."""


def explain(error: BaseException) -> str:
    """A message, or a traceback: the user's part if it has one, and else the whole."""
    if isinstance(error, HpcrlError):
        return str(error)
    if _users_frames(error):
        return user_traceback(error)
    return "".join(traceback.format_exception(error)).rstrip()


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
