"""Sums gradients over NCCL. MPI passes on the rendezvous address and carries all other collectives."""

import datetime
import socket
import time
from collections import deque

import torch.distributed
from torch import Tensor

from hpcrl.comm.collective import Collective
from hpcrl.core.errors import InputError

_TIMEOUT = datetime.timedelta(days=1)  # long, because the coordinator detects hangs


def use_nccl(ranks: Collective, host: str, backend: str = "nccl") -> None:
    """Makes `ranks.sum_in_place` use NCCL. All ranks call this together, each with its address as `host`."""
    if not torch.distributed.is_backend_available(backend):
        raise InputError(
            f'This torch has no {backend}. Install one for CUDA, or set cluster.allreduce="mpi".'
        )
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, 0), family=family) if ranks.rank == 0 else None
    host, port = ranks.broadcast(listener and listener.getsockname()[:2])
    store = torch.distributed.TCPStore(
        host,
        port,
        ranks.size,
        is_master=listener is not None,
        master_listen_fd=listener.detach() if listener else None,  # or it would listen on every interface
        use_libuv=torch.__version__ >= "2.8",  # an earlier libuv store takes no socket
    )
    torch.distributed.init_process_group(
        backend, store=store, rank=ranks.rank, world_size=ranks.size, timeout=_TIMEOUT
    )
    ranks.sum_in_place = _TimedSums(ranks).sum_in_place  # type: ignore[method-assign]


class _TimedSums:
    """All-reduces whose times are added to `ranks.seconds`.

    On a GPU a sum blocks the stream and not the host, so events time it, and are read once they have passed.
    """

    def __init__(self, ranks: Collective) -> None:
        self._ranks = ranks
        self._unread: deque[tuple[torch.cuda.Event, torch.cuda.Event]] = deque()

    def sum_in_place(self, buffer: Tensor) -> None:
        if not buffer.is_cuda:
            started = time.perf_counter()
            torch.distributed.all_reduce(buffer)
            self._ranks.seconds += time.perf_counter() - started
            return
        while self._unread and self._unread[0][1].query():
            before, after = self._unread.popleft()
            self._ranks.seconds += before.elapsed_time(after) / 1000
        before, after = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        before.record()
        torch.distributed.all_reduce(buffer)
        after.record()
        self._unread.append((before, after))
