"""Trains serial runs in the command's own process, where `breakpoint()` has the terminal."""

from hpcrl.config.loading import on_one_rank
from hpcrl.placement import WHOLE
from hpcrl.platforms.job.job import Job
from hpcrl.platforms.job.queue import RunQueue
from hpcrl.platforms.local.allocation import ThisMachine
from hpcrl.store.rundir import RunDir


class SerialJob(Job):
    """A job whose one slot is this process, which is why it has no watchdog."""

    def __init__(self, queue: RunQueue, *, post_mortem: bool) -> None:
        super().__init__(queue, ThisMachine(), has_terminal=True)
        self._post_mortem = post_mortem

    def _occupy(self, run: RunDir, index: int) -> None:
        from hpcrl.roles.serial import run_serially

        plan = ThisMachine.launcher(run, "", WHOLE).plan(on_one_rank(run.config()))
        owner = self._queue.claim(run)
        run_serially(
            owner, plan, lambda _: self._observer([run]), self._signals, post_mortem=self._post_mortem
        )
