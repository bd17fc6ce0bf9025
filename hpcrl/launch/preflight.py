"""Tries the env before anything is written or queued. It runs in a child, which may import anything."""

import contextlib
import json
import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from hpcrl.config import Config
from hpcrl.config.validation import validate
from hpcrl.errors import HpcrlError, InputError, user_traceback
from hpcrl.launch.children import python_module
from hpcrl.processes import describe_exit, exit_with_children, without_launcher_variables
from hpcrl.store.code import using_frozen

_SECONDS = 300
_SKIP = "If the env works only on compute nodes, pass --no-check."
_SAMPLE_UNROLLS = 4
_PACKING_MARGIN = 1.5  # a trained agent sees busier screens than a random one


def preflight(config: Config, code: Path, cwd: str, python: Sequence[str]) -> int:
    """Raises InputError if the config cannot train. Returns an estimate of a full replay's bytes."""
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
    return int(result)


def _try_env(config: Config) -> int:
    import numpy as np

    from hpcrl.envs import make_envs
    from hpcrl.replay import Recorder

    cadence = config.cadence
    with contextlib.closing(make_envs(config.env, 1)) as envs:
        actions = envs.spec.actions
        if problem := config.algo.unsupported(discrete_actions=bool(actions.choices)):
            raise InputError(problem)
        if not cadence.replay_capacity:
            return 0
        recorder, rng, size = (
            Recorder(envs.spec, cadence.unroll_steps, cadence.overlap),
            np.random.default_rng(0),
            0.0,
        )
        try:
            observation = envs.reset([config.seed % 2**31])
            for _ in range(_SAMPLE_UNROLLS):
                while not recorder.full:
                    action = (
                        rng.integers(actions.choices, size=1)
                        if actions.choices
                        else np.zeros((1, actions.size))
                    )
                    result = envs.step(action)
                    recorder.add(observation, {"action": action}, result, 0)
                    observation = result.observation
                unrolls = recorder.cut()
                size = max(size, unrolls.blank(1).nbytes, _PACKING_MARGIN * unrolls.nbytes)
        except Exception:  # the run will meet this too, and may be allowed to forgive it
            size = cadence.unroll_steps * sum(
                4 * math.prod(field.shape) for field in envs.spec.fields.values()
            )
        return int((size / cadence.unroll_steps + 8) * cadence.replay_capacity)  # 8 for the priority


def _main(code: Path, verdict: Path) -> None:
    config = validate(json.loads(sys.stdin.buffer.read()))
    try:
        with using_frozen(code):
            result: int | str = _try_env(config)
    except HpcrlError as error:
        result = str(error)
    except (Exception, SystemExit) as error:
        result = f"{user_traceback(error)}\nMaking the env raised this; correct it or env.kwargs. {_SKIP}"
    verdict.write_text(json.dumps(result))
    exit_with_children(0)


if __name__ == "__main__":
    _main(*map(Path, sys.argv[1:]))
