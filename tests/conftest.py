import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from harness import Run

settings.register_profile(
    "quick",
    derandomize=True,
    max_examples=60,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")
torch.set_num_threads(1)
os.environ.pop("SLURM_JOB_ID", None)  # tests may themselves run in a job


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "settings"))  # away from the user's own profile
    monkeypatch.delenv("HPCRL_PROFILE", raising=False)


@pytest.fixture
def run(tmp_path):
    """A run with awkward characters in its path. Whatever is left of it is ended afterwards."""
    one = Run(tmp_path / "it's 100% $(é) #1")
    yield one
    one.clean_up()


@pytest.fixture
def answer(tmp_path, monkeypatch):
    """Makes a command from shell code. Returns the file that gets the arguments of each call."""
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")

    def make(program, code):
        (tmp_path / program).write_text(f'#!/bin/sh\necho "$@" >>"$0.calls"\n{code}\n')
        (tmp_path / program).chmod(0o755)
        return tmp_path / f"{program}.calls"

    return make


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
