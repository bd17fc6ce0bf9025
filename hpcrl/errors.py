"""The errors that hpcrl shows as a message, with no traceback of its own."""

import traceback
from pathlib import Path

_PACKAGE = str(Path(__file__).parent)


class HpcrlError(Exception):
    """A fault whose message names the cause and the fix."""


class InputError(HpcrlError):
    """The config, an argument or the installation is wrong. Commands exit with status 2."""


class RunError(HpcrlError):
    """A run failed. Commands exit with status 1."""


def user_traceback(error: BaseException) -> str:
    """The traceback of an error in the user's code, without the frames that led hpcrl there."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename.startswith((_PACKAGE, "<frozen")):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames)).rstrip()
