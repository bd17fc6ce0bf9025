"""Run on two MPI ranks. Without a GPU, the CPU's memory stands in for one's, and gloo for NCCL."""

import faulthandler
import os
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from harness import PPO, configured
from hpcrl import InputError
from hpcrl.comm import gpu_sums, mpi, nccl
from hpcrl.models.normalizer import Normalizer

MARKER = Path("marker")


def route(device, *, deterministic=False, **cluster):
    """Returns the name of what sums on the device, and the warnings, after checking a sum."""
    ranks, warnings = mpi.MpiCollective(), []
    config = configured(PPO, cluster=cluster, deterministic=deterministic)
    gpu_sums.route_sums(config, ranks, device, "127.0.0.1", MARKER, warnings.append)
    way = ranks.sums_by_device.get(device.type)
    normalizer = Normalizer(1).to(device)
    with mock.patch.object(ranks, "_reduce", wraps=ranks._reduce) as on_host:
        normalizer.update(torch.full((1, 1), 2.0 + 4 * ranks.rank, device=device), ranks.sum)
    assert (normalizer.mean.item(), normalizer.std.item(), on_host.called) == (4, 2, way is None)
    return way and way.__qualname__.partition(".")[0], warnings


def on_the_cpu(cpu, rank):
    through_host, direct = (None, []), ("MpiCollective", [])
    with mock.patch.object(mpi.MPI, "Get_library_version", lambda: "MPI VERSION : CRAY MPICH version 8.1"):
        assert route(cpu) == through_host
        with pytest.raises(InputError, match="MPICH_GPU_SUPPORT_ENABLED=1"):
            route(cpu, cuda_aware_mpi=True)
    only_hip = mock.Mock(["MPIX_Query_cuda_support", "MPIX_Query_hip_support"])
    only_hip.MPIX_Query_cuda_support.return_value, only_hip.MPIX_Query_hip_support.return_value = 0, 1
    with mock.patch("ctypes.CDLL", lambda _: only_hip):
        with mock.patch.object(torch.version, "hip", None):
            assert route(cpu) == through_host
        with mock.patch.object(torch.version, "hip", "7.1"):
            assert route(cpu, cuda_aware_mpi=True) == direct
    with mock.patch.object(mpi.MpiCollective, "why_no_gpu_buffers", lambda *_, **__: ""):
        assert route(cpu) == direct
        assert (
            route(cpu, cuda_aware_mpi=False)
            == route(cpu, deterministic=True, allreduce="nccl")
            == through_host
        )
        assert not MARKER.exists()
        (crashing := Path(f"crashing{rank}")).mkdir()
        (crashing / "torch.py").write_text("import ctypes; ctypes.string_at(0)")
        with mock.patch.dict(os.environ, PYTHONPATH=f"{crashing}:{os.environ['PYTHONPATH']}"):
            assert route(cpu) == through_host
        with mock.patch.object(gpu_sums, "_try_in_child", lambda _: ""):
            with mock.patch.object(mpi.MpiCollective, "sum_directly", lambda *_: None):  # a wrong sum
                assert route(cpu) == through_host
            with (
                mock.patch.object(gpu_sums, "_try_together", side_effect=SystemExit),
                pytest.raises(SystemExit),
            ):
                route(cpu)
            assert route(cpu) == through_host  # the start after that crash
    with mock.patch.object(nccl, "_identity", lambda _: "the only one"):
        way, (warning,) = route(cpu, allreduce="nccl", cuda_aware_mpi=False)
        assert (way, "two ranks share a GPU" in warning) == (None, True)
    os.environ.pop("GLOO_SOCKET_IFNAME", None)
    with mock.patch.object(nccl, "_identity", lambda _: str(rank)):
        assert route(cpu, allreduce="nccl") == ("_TimedSums", [])
    assert os.environ["GLOO_SOCKET_IFNAME"] == "lo"


def on_gpus(rank):
    torch.cuda.set_device(device := torch.device("cuda", rank % torch.cuda.device_count()))
    assert route(device)[1] == []
    way, warnings = route(device, allreduce="nccl")
    assert (way == "_TimedSums") == (not warnings) == (torch.cuda.device_count() > 1)


if __name__ == "__main__":
    faulthandler.dump_traceback_later(180, exit=True)  # shows where a rank hangs
    own_rank = mpi.MpiCollective().rank
    on_gpus(own_rank) if sys.argv[1] == "cuda" else on_the_cpu(torch.device("cpu"), own_rank)
    print("routed", flush=True)
