"""Sorts failures by their cause, and holds the two ways to wait for a fault of the site to pass.

| Cause | Example | What follows |
|---|---|---|
| input | A wrong config key | The run fails, and the command exits with status 2. |
| code | The user's exception, a loss that diverges | The run fails, unless env.error_budget covers it. |
| site | A scheduler's timeout, EIO, ESTALE | The call is repeated, or else the role is restarted. |
| gpu | A CUDA, HIP or NCCL error | The unit is restarted, and a node that does it twice is excluded. |
| process | A rank, an env worker or the coordinator is gone | The role exits, and is restarted. |

While the job is being ended, a role's error does not fail the run.
"""

import contextlib
import errno
import re
import time
from collections.abc import Callable, Iterator
from typing import Literal, TypeVar

from hpcrl.core.clock import Clock
from hpcrl.core.errors import Crashed, HpcrlError, InputError, RunError, SiteError, Superseded
from hpcrl.core.retry import Retry

T = TypeVar("T")
Cause = Literal["input", "code", "site", "gpu", "process"]

PATIENCE = 1800.0  # the seconds for which a run waits for a fault of the site to pass
# What NFS and Lustre return during a server's failover, or after they have evicted a client.
_PASSING = {errno.EIO, errno.ESTALE, errno.ESHUTDOWN, errno.EHOSTDOWN, errno.EROFS}
# In the run directory, which was writable when the run began, these are the site's too.
_UNWRITABLE = {errno.EACCES, errno.EPERM, errno.EBUSY, errno.EAGAIN, errno.ETIMEDOUT, errno.ENOTCONN}

# As torch, Triton, Warp and XLA word them, on NVIDIA and on AMD.
_GPU_ERROR = re.compile(
    r"(CUDA|HIP) (unknown |driver )?error|cuDNN error|NCCL (error|communicator|operation)|Triton Error|"
    r"CUDA_ERROR_|HIP_ERROR_|(CUBLAS|CUDNN|HIPBLAS)_STATUS_|miopenStatus|HSA_STATUS_ERROR|"
    r"(Memory access fault|HW Exception) by GPU|driver initialization failed|system not yet initialized"
)
# These come from the program or its installation, so another GPU would not help.
_OWN_GPU_ERROR = re.compile(
    r"out of memory|OUT_OF_MEMORY|RESOURCE_EXHAUSTED|too many resources|stream is capturing|during capture|"
    r"device-side assert triggered|thread: \[[\d,]+\] Assertion|HSA_STATUS_ERROR_(EXCEPTION|OUT_OF_RES)|"
    r"no kernel image|driver version|unsupported toolchain|invalid (argument|configuration|device|usage)|"
    r"_(ALLOC_FAILED|NOT_SUPPORTED|BAD_PARAM|INVALID_VALUE)|miopenStatus(AllocFailed|BadParm|NotImplemented)"
)
_LOST_PEER = re.compile(r"nccl(Remote|System)Error|remote process exited")
# Warp and JAX log these as they look for a GPU, and then go on.
_HARMLESS = re.compile(r"cuInit|in function \w*(cuda_init|init_cuda)|driver entry point")


class GpuFault(RunError):
    """This node's GPU is busy or broken."""


def cause_of(error: BaseException) -> Cause:
    if isinstance(error, InputError):
        return "input"
    if isinstance(error, SiteError) or (isinstance(error, OSError) and error.errno in _PASSING):
        return "site"
    if isinstance(error, GpuFault) or gpu_fault(str(error)):
        return "gpu"
    # By name, because this module may import neither mpi4py nor torch.
    is_comm_error = any(
        kind.__module__.startswith("mpi4py") or kind.__name__ == "DistError" for kind in type(error).__mro__
    )
    if isinstance(error, Crashed | Superseded) or (is_comm_error and not _OWN_GPU_ERROR.search(str(error))):
        return "process"
    return "code"


def gpu_fault(text: str) -> str | None:
    """Returns the line of an error or a log that blames this node's GPU, or None if there is none."""
    lines = [line.strip() for line in text.splitlines() if not _HARMLESS.search(line)]
    if any(_OWN_GPU_ERROR.search(line) or _LOST_PEER.search(line) for line in lines):
        return None
    return next(filter(_GPU_ERROR.search, lines), None)


def is_storage_fault(error: OSError) -> bool:
    """Returns whether an error in the run directory may pass by itself."""
    return error.errno in _PASSING | _UNWRITABLE


def first_line(error: BaseException) -> str:
    text = str(error) if isinstance(error, HpcrlError) else f"{type(error).__name__}: {error}"
    return text.partition("\n")[0]


def patiently(
    call: Callable[[], T], seconds: float = PATIENCE, on_fault: Callable[[Exception], object] = lambda _: None
) -> T:
    """Returns the result of `call`, which is repeated for up to `seconds` while the site is at fault.

    This is for work that the caller cannot go on without. `on_fault` may raise to end the wait.
    """
    for _ in Retry(0.2).attempts(seconds, longest_pause=2.0):
        try:
            return call()
        except Exception as error:
            if cause_of(error) != "site":
                raise
            on_fault(fault := error)
    raise fault


class Outage:
    """The tolerance for one piece of routine work, which the caller tries again later if the site fails."""

    def __init__(self, report: Callable[[str], object], clock: Clock = time.monotonic) -> None:
        """`report` is given the first fault of each outage."""
        self._report, self._clock = report, clock
        self._since: float | None = None

    @property
    def lasts(self) -> bool:
        """Returns whether the latest try failed."""
        return self._since is not None

    @contextlib.contextmanager
    def tolerated(self) -> Iterator[None]:
        """Suppresses a fault of the site in the block, unless every try has failed for `PATIENCE` seconds."""
        try:
            yield
        except Exception as error:
            if cause_of(error) != "site":
                raise
            if self._since is None:
                self._since = self._clock()
                self._report(first_line(error))
            if self._clock() - self._since > PATIENCE:
                raise
        else:
            self._since = None
