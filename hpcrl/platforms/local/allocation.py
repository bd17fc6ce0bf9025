"""Implements `Allocation` for this machine."""

from hpcrl.placement import Share
from hpcrl.platforms.job.allocation import Allocation, Interruption, Sequel
from hpcrl.platforms.local.launcher import LocalLauncher
from hpcrl.platforms.scheduler import AGAIN
from hpcrl.store.rundir import RunDir


class ThisMachine(Allocation):
    """The machine of a command in the foreground. Nothing follows when that is interrupted."""

    def __init__(self) -> None:
        super().__init__("")

    @staticmethod
    def launcher(run: RunDir, job_id: str, share: Share) -> LocalLauncher:
        return LocalLauncher(run, run.identity().launch, share)

    def after_interruption(self, interruption: Interruption) -> Sequel:
        return Sequel("stopped", f"interrupted before its turn. {AGAIN}", "")
