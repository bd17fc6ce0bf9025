"""Implements `Allocation` for this machine."""

from hpcrl.placement import Share
from hpcrl.platforms.job.allocation import BEFORE_ITS_TURN, Allocation, Interruption, Sequel
from hpcrl.platforms.local.launcher import LocalLauncher
from hpcrl.store.rundir import RunDir


class ThisMachine(Allocation):
    """The machine of a command in the foreground. Nothing follows when that is interrupted."""

    def __init__(self) -> None:
        super().__init__("")

    @staticmethod
    def launcher(run: RunDir, job_id: str, share: Share) -> LocalLauncher:
        return LocalLauncher(run, run.identity().launch, share)

    def after_interruption(self, interruption: Interruption) -> Sequel:
        return Sequel("stopped", BEFORE_ITS_TURN, "")
