"""Gradients over NCCL. MPI introduces the ranks to each other, and still carries everything else."""

import datetime
import socket
from collections.abc import Callable

import torch.distributed
from torch import Tensor

from hpcrl.comm.collective import Collective
from hpcrl.core.errors import InputError

_TIMEOUT = datetime.timedelta(days=1)  # hangs are the coordinator's to find


def use_nccl(ranks: Collective, host: str, backend: str = "nccl") -> None:
    """All ranks call this together. `host` is this rank's address."""
    if not torch.distributed.is_backend_available(backend):
        raise InputError(
            f'This torch has no {backend}. Install one for CUDA, or set cluster.allreduce="mpi".'
        )
    listener = socket.create_server((host, 0)) if ranks.rank == 0 else None
    host, port = ranks.broadcast(listener and listener.getsockname())
    store = torch.distributed.TCPStore(
        host,
        port,
        ranks.size,
        is_master=listener is not None,
        master_listen_fd=listener.detach() if listener else None,  # or it would listen on every interface
    )
    torch.distributed.init_process_group(
        backend, store=store, rank=ranks.rank, world_size=ranks.size, timeout=_TIMEOUT
    )
    ranks.start_sum = _start_sum


def _start_sum(buffer: Tensor) -> Callable[[], object]:
    """On a GPU, the wait holds up the stream and not the host."""
    return torch.distributed.all_reduce(buffer, async_op=True).wait
