"""This module holds the probes that the doctor runs in other processes, here or on compute nodes.

Run as a script, it calls the probe that its first argument names and prints the answer as JSON.
"""

import contextlib
import json
import socket
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

from hpcrl.checks.doctor.findings import MARK
from hpcrl.comm.addresses import own_address
from hpcrl.comm.messages import Hello
from hpcrl.comm.sockets import MAX_CONTROL_BYTES, Clients, Keys, Server
from hpcrl.core.errors import HpcrlError, InputError
from hpcrl.core.processes import host_name

_GRADIENT = 1_700_000  # floats, as the Nature CNN has
_PEER_SECONDS = 75.0  # NFS may hide a new file for a minute
_CONNECT_SECONDS = 10.0


def gpus() -> dict[str, Any]:
    """Returns torch's version and the names of the usable GPUs, or the reason why there are none."""
    import torch

    try:
        torch.cuda.init()
        torch.ones(1, device="cuda").item()
    except (RuntimeError, AssertionError) as error:
        return {"torch": torch.__version__, "gpus": [], "why": str(error).splitlines()[0]}
    return {
        "torch": torch.__version__,
        "gpus": [torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())],
    }


def allreduce() -> dict[str, Any]:
    """Sums a gradient-sized array over the ranks. Returns the world size, correctness and best time."""
    import numpy as np

    from hpcrl.comm.mpi import MpiCollective

    ranks, gradient, times = MpiCollective(), np.ones(_GRADIENT, np.float32), []
    for _ in range(5):
        began = time.perf_counter()
        total = ranks.sum(gradient)
        times.append(time.perf_counter() - began)
    ranks.close()
    from mpi4py import MPI  # only now, as MpiCollective chooses the library

    return {
        "library": MPI.get_vendor()[0],
        "size": ranks.size,
        "correct": bool((total == ranks.size).all()),
        "milliseconds": 1000 * min(times),
    }


def gpu_sums(way: str, kind: str = "cuda", interface: str = "", *hosts: str) -> dict[str, Any]:
    """Times sums of a gradient on a device of that `kind`, by the way "host", "direct" or "nccl"."""
    from hpcrl.comm.mpi import MpiCollective

    ranks = MpiCollective()

    import torch

    from hpcrl.comm.gpu_sums import require_direct
    from hpcrl.comm.nccl import use_nccl, why_not_nccl

    device = torch.device(kind)
    if kind == "cuda":
        torch.cuda.set_device(device := torch.device(kind, ranks.rank % torch.cuda.device_count()))
    if way == "direct":
        require_direct(ranks, device)
    elif way == "nccl":
        if kind == "cuda" and (trouble := why_not_nccl(ranks, device)):
            raise InputError(trouble)
        use_nccl(ranks, device, own_address(interface or None, hosts) if hosts else "127.0.0.1", interface)
    gradient, times = torch.empty(_GRADIENT, device=device), []
    for _ in range(10):
        gradient.fill_(1)[0].item()  # which waits for the device
        began = time.perf_counter()
        ranks.sum_in_place(gradient)
        gradient[0].item()
        times.append(time.perf_counter() - began)
    is_correct = bool((gradient == ranks.size).all())
    if way == "nccl":
        torch.distributed.destroy_process_group()
    ranks.close()
    return {"correct": is_correct, "milliseconds": 1000 * statistics.median(times)}


def interfaces() -> dict[str, Any]:
    """Returns an address for each network interface that is up. An IPv4 address is preferred."""
    up = {name for name, stats in psutil.net_if_stats().items() if stats.isup}
    addresses = {
        name: entry.address
        for family in (socket.AF_INET6, socket.AF_INET)
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if name in up and entry.family == family and not entry.address.startswith("fe80:")
    }
    return {"addresses": addresses}


def network(folder: str, trial: str, interface: str, port: str, *hosts: str) -> dict[str, Any]:
    """Returns whether the nodes share `folder` and can reach each other.

    Each node writes its address to a file for this `trial`, and then greets every address there.
    """
    answer: dict[str, Any] = {"shared": False, "reached": False, "address": ""}
    if not Path(folder, "secret").exists():
        return answer
    keys = Keys(Path(folder, "secret").read_bytes(), "doctor")
    with contextlib.closing(
        Server(own_address(interface or None, hosts), port, keys, MAX_CONTROL_BYTES)
    ) as server:
        answer["address"], draft = server.address, Path(folder, f"{host_name()}.draft")
        draft.write_text(server.address)
        draft.replace(draft.with_suffix(f".{trial}"))
        deadline = time.monotonic() + _PEER_SECONDS
        while len(paths := list(Path(folder).glob(f"*.{trial}"))) < len(hosts):
            if time.monotonic() > deadline:
                return answer
            list(server.receive(0.0))
            time.sleep(0.2)
        answer["shared"] = True
        addresses = {path.read_text() for path in paths}
        if len(addresses) < len(hosts):  # each node would only hear itself
            return answer
        with contextlib.closing(Clients(sorted(addresses), keys, MAX_CONTROL_BYTES)) as peers:
            heard: set[bytes] = set()
            deadline = time.monotonic() + _CONNECT_SECONDS
            while time.monotonic() < deadline:
                for index in range(len(peers)):
                    peers.send(index, Hello(0))
                heard |= {peer for peer, _ in server.receive(0.1)}
                if len(heard) == len(hosts) and not answer["reached"]:
                    answer["reached"], deadline = True, time.monotonic() + 1  # so that the others hear it too
                time.sleep(0.05)
    return answer


if __name__ == "__main__":
    probes: dict[str, Callable[..., dict[str, Any]]] = {
        one.__name__: one for one in (gpus, allreduce, gpu_sums, interfaces, network)
    }
    try:
        print(MARK + json.dumps({"host": host_name(), **probes[sys.argv[1]](*sys.argv[2:])}), flush=True)
    except HpcrlError as error:
        sys.exit(str(error))
