"""Has a rank make the start-up check that was put off because the submitting machine had no GPU."""

import json
import subprocess
import sys
from collections.abc import Sized

from hpcrl.core.errors import Crashed, InputError
from hpcrl.core.processes import describe_exit
from hpcrl.placement import MAIN_GROUP
from hpcrl.store.checkpoints import Checkpoints
from hpcrl.store.rundir import RunDir


def check_if_due(run: RunDir, signals: Sized) -> list[str]:
    """Returns the check's warnings, or raises its InputError. A run that has a checkpoint is past it."""
    if not run.identity().check_is_due or Checkpoints(run.checkpoints(MAIN_GROUP)).numbers():
        return []
    command = [sys.executable, "-P", "-m", "hpcrl.checks.job_check", str(run.path)]
    child = subprocess.run(command, stdout=subprocess.PIPE, stdin=subprocess.DEVNULL, check=False)
    if child.returncode:
        raise Crashed(f"The start-up check {describe_exit(child.returncode)}.")
    answer = json.loads(child.stdout.splitlines()[-1])
    if isinstance(answer, list):
        return answer
    # A preemption's signal also ends the check's simulator, which is no fault of the config.
    raise (Crashed if signals else InputError)(answer)
