"""Implements the collectives with mpi4py. Importing this module starts MPI."""

import ctypes
import os
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

import mpi4py
import numpy as np

from hpcrl.comm.collective import Collective, Values
from hpcrl.comm.mpich import avoid_long_addresses, choose_library
from hpcrl.core.errors import InputError

choose_library()
avoid_long_addresses()
# Only the main thread calls MPI. Some builds of UCX lack mpi4py's default, THREAD_MULTIPLE.
mpi4py.rc.thread_level = "funneled"

from mpi4py import MPI  # noqa: E402

if TYPE_CHECKING:
    from torch import Tensor

_SPIN_SECONDS = 300e-6  # after that, a waiting rank leaves its core to others
_SMALL = 1 << 16  # bytes; larger buffers move faster in a blocking call


class MpiCollective(Collective):
    """The collectives of a learner group whose ranks are the processes of MPI's world."""

    def __init__(self, *, in_rank_order: bool = False) -> None:
        """`in_rank_order` makes sums independent of the library's algorithm and of the ranks' placement."""
        self._world = MPI.COMM_WORLD
        self.rank, self.size = self._world.rank, self._world.size
        self._in_rank_order = in_rank_order
        # What sums the tensors on a type of device. Any others go through host memory.
        self.sums_by_device: dict[str, Callable[[Tensor], None]] = {}
        self._staging: dict[tuple, Tensor] = {}

    def require_size(self, size: int) -> None:
        if self.size != size:
            raise InputError(
                f"The plan has {size} learner ranks, but MPI made a world of {self.size}: the way they were "
                f'started does not suit {MPI.get_vendor()[0]}. Set cluster.mpi to "pmi2" for MPICH, '
                '"pmix" for Open MPI, "site" for srun\'s default, or "mpiexec" with that library\'s own '
                "mpiexec on PATH. `hpcrl doctor --partition P` finds the value that works."
            )

    def sum(self, values: Values) -> Values:
        if isinstance(values, np.ndarray | np.generic):
            result = values.copy()
            self._reduce(result, MPI.SUM)
            return result
        total = values.detach().flatten().clone()
        self.sum_in_place(total)
        return total.view(values.shape)

    def max(self, values: np.ndarray) -> np.ndarray:
        result = values.copy()
        self._reduce(result, MPI.MAX)
        return result

    def sum_in_place(self, buffer: "Tensor") -> None:
        self.sums_by_device.get(buffer.device.type, self._sum_on_host)(buffer)

    def _sum_on_host(self, buffer: "Tensor") -> None:
        import torch

        if buffer.is_cpu:
            self._reduce(buffer.numpy(), MPI.SUM)
            return
        if (kind := (buffer.shape, buffer.dtype)) not in self._staging:
            self._staging[kind] = torch.empty(buffer.shape, dtype=buffer.dtype, pin_memory=True)
        pinned = self._staging[kind].copy_(buffer)
        self._reduce(pinned.numpy(), MPI.SUM)
        buffer.copy_(pinned, non_blocking=True)

    def sum_directly(self, buffer: "Tensor") -> None:
        """Gives the library the buffer's own memory. One that cannot read a GPU's crashes."""
        import torch

        if buffer.is_cuda:
            torch.cuda.current_stream().synchronize()  # MPI knows nothing of streams
        started = time.perf_counter()
        self._world.Allreduce(MPI.IN_PLACE, buffer)
        self.seconds += time.perf_counter() - started

    def why_no_gpu_buffers(self, *, is_amd: bool) -> str:
        """Returns why the library takes no GPU's buffers, or "" if it claims to or cannot be asked."""
        if "CRAY" in MPI.Get_library_version() and os.environ.get("MPICH_GPU_SUPPORT_ENABLED") != "1":
            return "Cray MPICH needs MPICH_GPU_SUPPORT_ENABLED=1 for that, and its GTL library linked"
        library = ctypes.CDLL(MPI.__file__)
        for kind in ("hip", "rocm") if is_amd else ("cuda",):  # MPICH and Open MPI name AMD's differently
            if (query := getattr(library, f"MPIX_Query_{kind}_support", None)) and not query():
                return f"the MPI library reports no {kind.upper()} support"
        return ""

    def _gather_bytes(self, data: bytes) -> list[bytes]:
        sizes = np.zeros(self.size, np.int64)
        sizes[self.rank] = len(data)
        sizes = self.sum(sizes)
        whole = np.empty(sizes.sum(), np.uint8)
        self._world.Allgatherv(np.frombuffer(data, np.uint8), [whole, sizes.tolist()])
        return [part.tobytes() for part in np.split(whole, sizes.cumsum()[:-1])]

    def close(self) -> None:
        MPI.Finalize()

    def _reduce(self, values: np.ndarray, operation: MPI.Op) -> None:
        started = time.perf_counter()
        if self._in_rank_order and operation == MPI.SUM:
            parts = np.empty((self.size, *values.shape), values.dtype)
            _wait(self._world.Iallgather(values, parts))
            parts.sum(0, out=values)
        elif values.nbytes <= _SMALL:
            _wait(self._world.Iallreduce(MPI.IN_PLACE, values, operation))
        else:
            _wait(self._world.Ibarrier())  # a blocking call would spin until the slowest rank came
            self._world.Allreduce(MPI.IN_PLACE, values, operation)
        self.seconds += time.perf_counter() - started


def _wait(request: MPI.Request) -> None:
    """Waits for a request. It spins briefly for low latency, and then sleeps to free the core."""
    started = time.perf_counter()
    while not request.Test():
        waited = time.perf_counter() - started
        if waited < _SPIN_SECONDS:
            os.sched_yield()
        else:
            time.sleep(min(waited / 8, 1e-3))
