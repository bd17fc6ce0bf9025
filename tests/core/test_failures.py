import errno

import pytest
from torch import OutOfMemoryError
from torch.distributed import DistBackendError

from hpcrl import InputError
from hpcrl.core.errors import Crashed, SiteError
from hpcrl.core.failures import PATIENCE, Outage, cause_of

# Up to 2.11, torch ends every CUDA error with this line.
TORCH_ADVICE = "Compile with `TORCH_USE_CUDA_DSA` to enable device-side assertions."


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (InputError("unknown key"), "input"),
        (ValueError("the simulator fell over"), "code"),
        (FileNotFoundError(errno.ENOENT, "No such file"), "code"),
        (PermissionError(errno.EACCES, "Permission denied"), "code"),
        (OSError(errno.EIO, "Input/output error"), "site"),
        (OSError(errno.ESTALE, "Stale file handle"), "site"),
        (RuntimeError("CUDA error: unspecified launch failure"), "gpu"),
        (RuntimeError("CUDA error: uncorrectable ECC error encountered"), "gpu"),
        (DistBackendError("NCCL error: unhandled cuda error"), "gpu"),
        (RuntimeError("CUDA error: device-side assert triggered"), "code"),
        (RuntimeError(f"CUDA error: unspecified launch failure\n{TORCH_ADVICE}"), "gpu"),
        (RuntimeError(f"CUDA error: device-side assert triggered\n{TORCH_ADVICE}"), "code"),
        (OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"), "code"),
        (DistBackendError("NCCL error: remote process exited or there was a network error"), "process"),
        (Crashed("an env worker was killed"), "process"),
    ],
    ids=str,
)
def test_causes(error, cause):
    assert cause_of(error) == cause


def test_an_outage_is_reported_once_and_tolerated_for_a_limited_time():
    reports, now = [], [0.0]
    outage = Outage(reports.append, lambda: now[0])

    def attempt(seconds, error=None):
        now[0] += seconds
        with outage.tolerated():
            if error:
                raise error

    for seconds, error in (0, SiteError("a")), (PATIENCE, SiteError("b")), (0, None), (9, SiteError("c")):
        attempt(seconds, error)
    assert reports == ["a", "c"]
    with pytest.raises(KeyError):
        attempt(0, KeyError())
    with pytest.raises(SiteError):
        attempt(PATIENCE + 1, SiteError("d"))
