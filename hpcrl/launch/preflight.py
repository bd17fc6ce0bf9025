"""Tries the env and the user's code before anything is written, in a child that may import anything."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from hpcrl.config import Config
from hpcrl.config.league import RANDOM
from hpcrl.config.validation import resolved, validate
from hpcrl.errors import HpcrlError, InputError, user_traceback
from hpcrl.launch.children import python_module
from hpcrl.processes import describe_exit, exit_with_children, without_launcher_variables
from hpcrl.store.code import using_frozen

_SECONDS = 300
_SKIP = "If the env works only on compute nodes, pass --no-check."
_SAMPLE_UNROLLS = 4
_STEPS = 8


class Verdict(NamedTuple):
    replay_bytes: int  # an estimate, for a full replay
    fixed_keys: list[str]  # of the algorithm


def preflight(config: Config, code: Path, cwd: str, python: Sequence[str]) -> Verdict:
    """Raises InputError if the config cannot train."""
    with tempfile.TemporaryDirectory() as folder:
        verdict = Path(folder, "verdict.json")
        try:
            child = subprocess.run(
                python_module("hpcrl.launch.preflight", code, verdict, python=python),
                input=config.model_dump_json().encode(),
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env={
                    **without_launcher_variables(os.environ),
                    "PYTHONBREAKPOINT": "0",
                    "OMP_NUM_THREADS": "1",
                },
                cwd=cwd if Path(cwd).is_dir() else None,
                timeout=_SECONDS,
                check=False,
            )
        except subprocess.TimeoutExpired:
            raise InputError(f"Making the env took over {_SECONDS} s. {_SKIP}") from None
        except OSError as error:
            raise InputError(
                f"Cannot start {python[0]}: {error.strerror}. Correct the profile. {_SKIP}"
            ) from None
        if not verdict.exists():
            output = child.stdout.decode(errors="replace").strip()[-2000:]
            raise InputError(
                f"{output}\nThe process that made the env {describe_exit(child.returncode)}. {_SKIP}".strip()
            )
        result = json.loads(verdict.read_text())
    if isinstance(result, str):
        raise InputError(result)
    return Verdict(*result)


def _try(config: Config, code: Path) -> Verdict:
    from hpcrl.checks.env import try_dataset, try_env
    from hpcrl.league.desk import try_league

    has_own_code, config = ":" in config.algo.name or config.model.factory, resolved(config)
    cadence = config.cadence
    steps = _SAMPLE_UNROLLS * (cadence.unroll_steps + cadence.overlap) if cadence.replay_capacity else _STEPS
    env = try_env(config, steps, forgiving=True)
    try_league(config)
    try_dataset(config, env.spec)
    if (
        has_own_code or config.inputs or set(config.policies.values()) - {RANDOM}
    ):  # else spare importing torch
        from hpcrl.checks.training import try_players

        try_players(config, env.spec, code)
    return Verdict(int(env.step_bytes * cadence.replay_capacity), sorted(config.algo.fixed_keys))


def _main(code: Path, verdict: Path) -> None:
    config = validate(json.loads(sys.stdin.buffer.read()))
    try:
        with using_frozen(code):
            result: Verdict | str = _try(config, code)
    except HpcrlError as error:
        result = str(error)
    except (Exception, SystemExit) as error:
        result = f"{user_traceback(error)}\nYour code raised this; correct it or its kwargs. {_SKIP}"
    verdict.write_text(json.dumps(result))
    exit_with_children(0)


if __name__ == "__main__":
    _main(*map(Path, sys.argv[1:]))
