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


def explain(error: BaseException) -> str:
    return str(error) if isinstance(error, HpcrlError) else user_traceback(error)


def user_traceback(error: BaseException) -> str:
    """The traceback from the last frame of hpcrl's on, so that the user's own code comes first."""
    frames = shown = error.__traceback__
    while frames:
        if frames.tb_frame.f_code.co_filename.startswith((_PACKAGE, "<frozen")):
            shown = frames.tb_next
        frames = frames.tb_next
    # With no frame left, the fault is in hpcrl or in a SyntaxError's text.
    shown = shown or (None if isinstance(error, SyntaxError) else error.__traceback__)
    return "".join(traceback.format_exception(type(error), error, shown)).rstrip()
