import os
import subprocess
import sys

import pytest

from harness import ROOT, needs_gpu
from hpcrl.checks.doctor.findings import probe
from hpcrl.platforms.mpi_library import mpiexec

on_each_device = pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=needs_gpu)]
)


@on_each_device
def test_sums_take_the_most_direct_way_that_is_safe(device):
    command = [*mpiexec(2), sys.executable, "-m", "mpi4py", ROOT / "tests/algos/routed.py", device]
    environment = os.environ | {"PYTHONPATH": f"{ROOT}:{ROOT}/tests", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=240)
    assert done.stdout.count("routed") == 2, done.stderr


@on_each_device
def test_the_doctor_times_nccl_or_says_that_one_gpu_is_too_few(device):
    answers, trouble = probe(mpiexec(2), [sys.executable], os.environ, "gpu_sums", "nccl", device)
    if "share a GPU" not in trouble:
        assert [one["correct"] for one in answers] == [True, True], trouble
