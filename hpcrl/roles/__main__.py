"""The command that launchers start: `python -m hpcrl.roles RUN UNIT EPOCH ATTEMPT [MANNER]`."""

import sys
from pathlib import Path
from typing import cast

from hpcrl.processes import exit_with_children
from hpcrl.roles.joining import Member
from hpcrl.roles.link import Manner
from hpcrl.store.rundir import RunDir


def main(run: str, unit: str, epoch: str, attempt: str, manner: str = "launched") -> None:
    exit_with_children(
        Member(RunDir(Path(run)), unit, int(epoch), int(attempt), cast(Manner, manner)).serve()
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
