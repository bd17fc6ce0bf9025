"""Collects the Python stacks of all roles for `hpcrl debug RUN --stacks`."""

import datetime
import sys
import threading
import traceback

from hpcrl.core.processes import Process

_ANSWER_SECONDS = 3.0


def own_stacks() -> str:
    """Returns the stacks of all threads, leaving out the calling one unless it is the main thread."""
    frames, parts = sys._current_frames(), []
    for thread in threading.enumerate():
        if thread.ident in frames and (
            thread is threading.main_thread() or thread is not threading.current_thread()
        ):
            parts.append(
                f"Thread {thread.name}:\n" + "".join(traceback.format_stack(frames[thread.ident], limit=60))
            )
    return "".join(parts)


class StackReport:
    """The roles' answers to one request for their stacks."""

    def __init__(self, roles: list[Process], now: float) -> None:
        self._titles = {one.name: f"{one.name} on {one.host}, process {one.pid}" for one in roles}
        self._deadline = now + _ANSWER_SECONDS
        self.answers = {"coordinator": own_stacks()}

    def result(self, now: float) -> str | None:
        """Returns the report once all roles have answered or the deadline has passed, and None before."""
        if now < self._deadline and self._titles.keys() - self.answers.keys():
            return None
        silence = "No answer: it is stopped, or holds the GIL. If it hangs, its log will get its stack.\n"
        parts = [f"== {title} ==\n{self.answers.get(name, silence)}" for name, title in self._titles.items()]
        return f"Stacks at {datetime.datetime.now().isoformat(' ')}\n\n" + "\n".join(parts)
