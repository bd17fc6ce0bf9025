"""dizoo.py FOLDER: `hpcrl check` on every config in an unpacked copy of DI-engine's dizoo/."""

import multiprocessing
import re
import sys
from collections import Counter
from pathlib import Path

import torch

from common import header, row
from hpcrl.checks import report
from hpcrl.compat.loading import load_any
from hpcrl.compat.script_runner import run_script
from hpcrl.core.errors import InputError

CAUSES = {
    "policy type": "Another algorithm",
    "section, which|is for .*pipeline": "A reward model, or another pipeline",
    "env type": "Another env",
    "dataset": "No dataset, or a pickled one",
    "expert": "No expert",
    "create_config|must run alone|main_config is|must define": "No whole config without DI-engine's own code",
}


def outcome(path: Path) -> str:
    torch.set_num_threads(1)
    try:
        list(report.check(load_any(path), path))
    except InputError as error:
        return next(
            (cause for pattern, cause in CAUSES.items() if re.search(pattern, str(error))), f"{path}: {error}"
        )
    except Exception as error:
        return f"FAILED {path}: {error}"
    return "Passes, but is for recording data" if run_script(path.read_bytes(), path).records else "Passes"


if __name__ == "__main__":
    files = [one for one in Path(sys.argv[1]).rglob("*.py") if "config" in one.parts or "_config" in one.name]
    # In processes that have imported torch already, which is most of what the command itself takes.
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=20) as pool:
        counts = Counter(pool.imap(outcome, sorted(one for one in files if one.name != "__init__.py")))
    header("Outcome", "Files")
    for cause, count in counts.most_common():
        row(cause, count)
    sys.exit(any(cause.startswith("FAILED") for cause in counts))
