"""Sums a GPU's tensors over NCCL. MPI passes on the rendezvous address and carries all else."""

import datetime
import os
import socket
import time
from collections import deque

import torch.distributed
from torch import Tensor

from hpcrl.comm.collective import Collective
from hpcrl.comm.mpi import MpiCollective
from hpcrl.core.processes import host_name

_BACKENDS = {"cuda": "nccl", "cpu": "gloo"}  # on AMD too, torch says "cuda" and "nccl"
_TIMEOUT = datetime.timedelta(days=1)  # long, because the coordinator detects hangs


def why_not_nccl(ranks: Collective, device: torch.device) -> str:
    """Returns why these ranks cannot use NCCL, or "" if they can. All ranks call this together."""
    if len(set(ranks.gather(f"{host_name()} {_identity(device)}"))) < ranks.size:
        return "two ranks share a GPU, which NCCL refuses"
    if not all(ranks.gather(torch.distributed.is_backend_available(_BACKENDS[device.type]))):
        return "this torch has no NCCL"
    return ""


def _identity(device: torch.device) -> str:
    """Returns what tells a node's GPUs apart. The index does not, as each rank may see its own as 0."""
    gpu = torch.cuda.get_device_properties(device)
    return f"{gpu.uuid} {getattr(gpu, 'pci_bus_id', '')}"


def use_nccl(ranks: MpiCollective, device: torch.device, host: str, interface: str | None = None) -> None:
    """Makes NCCL sum the tensors on `device`. All ranks call this, each with its address as `host`."""
    backend = _BACKENDS[device.type]
    if interface := "lo" if host == "127.0.0.1" else interface:
        exactly = "=" if backend == "nccl" else ""  # or NCCL takes the name for a prefix
        os.environ.setdefault(f"{backend.upper()}_SOCKET_IFNAME", exactly + interface)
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
        backend,
        store=store,
        rank=ranks.rank,
        world_size=ranks.size,
        timeout=_TIMEOUT,
        device_id=device if backend == "nccl" else None,  # which makes the communicator now
    )
    ranks.sums_by_device[device.type] = _TimedSums(ranks).sum_in_place
    ranks.sum_in_place(torch.ones(1, device=device))  # the ranks connect at their first sum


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
