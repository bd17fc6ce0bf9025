"""The command that launchers start: `python -m hpcrl.roles RUN UNIT EPOCH ATTEMPT`."""

import sys
from pathlib import Path

from hpcrl.processes import exit_with_children
from hpcrl.roles.joining import Member
from hpcrl.store.rundir import RunDir

if __name__ == "__main__":
    run, unit, epoch, attempt = sys.argv[1:]
    exit_with_children(Member(RunDir(Path(run)), unit, int(epoch), int(attempt)).serve())
