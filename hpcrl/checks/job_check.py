"""Makes a run's start-up check in its job. It prints the warnings or the error, as one line of JSON."""

import json
import sys
from pathlib import Path

from hpcrl.checks.preflight import SKIP, preflight
from hpcrl.core.errors import InputError
from hpcrl.store.rundir import RunDir


def _answer(run: RunDir) -> list[str] | str:
    try:
        return preflight(run.config(), run.code, str(Path.cwd()), [sys.executable], is_new=True).warnings
    except InputError as error:
        return str(error).replace(SKIP, "").rstrip()


if __name__ == "__main__":
    print(json.dumps(_answer(RunDir(Path(sys.argv[1])))))
