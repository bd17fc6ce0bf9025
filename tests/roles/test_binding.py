"""Real processes bind themselves, on a stand-in for /sys in which each of two CPUs is near one GPU."""

import json
import os
import subprocess
import sys

import pytest

from harness import needs_gpu
from hpcrl.placement import Group, Node, Plan, Share, Slot
from hpcrl.roles import binding
from hpcrl.store.files import Fence, to_json

CPUS = sorted(os.sched_getaffinity(0))[:2]
# Prints the CPUs of its two threads and of its child, which are all older than the binding.
ROLE = """
import json, logging, os, subprocess, sys, threading, types
from pathlib import Path
import msgspec
from hpcrl.placement import Plan
from hpcrl.roles import binding
from hpcrl.store.files import Fence

name, srun, cpus = sys.argv[1], *map(json.loads, sys.argv[2:])
os.sched_setaffinity(0, cpus)
logging.basicConfig(level=logging.INFO)
binding.SYSFS = Path("sys")
gpus = [types.SimpleNamespace(pci_domain_id=9, pci_bus_id=bus, pci_device_id=0) for bus in (0xC1, 0xC2)]
cuda = types.SimpleNamespace(device_count=gpus.__len__, get_device_properties=gpus.__getitem__)
sys.modules["torch"] = types.SimpleNamespace(cuda=cuda)
plan = msgspec.json.decode(Path("plan.json").read_bytes(), type=Plan)
slot = plan.unit(name).slots[0] if name.startswith("collector") else plan.slot(name)
(thread := threading.Thread(target=threading.Event().wait, daemon=True)).start()
with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
    role = binding.Binding(plan, slot, srun, lambda host: Path(f"{host}.json"), 0)
    role.settle(lambda: Fence(Path()), on_gpu=slot.gpu is not None)
    print(flush=True)
    for one in threading.enumerate():
        if one.name == "binding":
            one.join()
    print([sorted(os.sched_getaffinity(one)) for one in (0, thread.native_id, child.pid)])
"""


def plan_of(gpus, share=Share(), platform="slurm", cpus=2, node_gpus=2):  # noqa: B008
    roles = [Slot(name=f"learner-{i}", kind="learner", host="a", gpu=gpu) for i, gpu in enumerate(gpus)]
    roles.append(Slot(name="collector-0", kind="collector", host="a"))
    groups = [Group("main", [slot.name for slot in roles[:-1]], "learner-0")]
    return Plan(
        platform=platform, nodes=[Node("a", cpus, node_gpus)], groups=groups, roles=roles, share=share
    )


@pytest.fixture
def start(tmp_path):
    for bus, cpu in ("c1", CPUS[1]), ("c2", CPUS[0]):  # in reverse, as on Perlmutter
        (folder := tmp_path / f"sys/bus/pci/devices/0009:{bus}:00.0").mkdir(parents=True)
        (folder / "local_cpulist").write_text(f"{cpu}\n")
    started = []

    def start(plan, name, srun=None):
        (tmp_path / "plan.json").write_bytes(to_json(plan))
        command = [sys.executable, "-c", ROLE, name, json.dumps(srun or {}), json.dumps(CPUS)]
        pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        started.append(subprocess.Popen(command, cwd=tmp_path, **pipes))
        started[-1].stdout.readline()
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


def outcome(process):
    output, log = process.stdout.read(), process.stderr.read()
    assert process.wait() == 0, log
    return json.loads(output), log


def test_a_rank_binds_its_threads_and_children_near_its_gpu_and_logs_it(start):
    cpus, log = outcome(start(plan_of([0, 1]), "learner-0"))
    assert cpus == [[CPUS[1]]] * 3
    assert (
        f"Bound to CPUs {CPUS[1]} of the job's {binding.format_cpus(CPUS)}; GPU 0 is near CPUs {CPUS[1]}."
        in log
    )


@pytest.mark.slow
def test_a_packed_runs_collector_follows_its_rank_to_the_share_near_the_gpu(start):
    plan = plan_of([0], Share(0, 2))
    collector = start(plan, "collector-0")
    assert os.sched_getaffinity(collector.pid) == {CPUS[0]}
    assert outcome(start(plan, "learner-0"))[0] == outcome(collector)[0] == [[CPUS[1]]] * 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("plan", "srun", "expected"),
    [
        (plan_of([0], Share(0, 2)), {"cpu-bind": "cores"}, CPUS),
        (plan_of([0], Share(0, 2)), {"gpu-bind": "closest"}, CPUS[:1]),
        (plan_of([0, 1], platform="local"), {}, CPUS),
    ],
    ids=["cpu-bind", "gpu-bind", "local"],
)
def test_the_users_own_binding_and_machine_are_left_alone(start, plan, srun, expected):
    assert outcome(start(plan, "learner-0", srun))[0] == [expected] * 3


@needs_gpu
def test_a_real_gpu_is_found_in_sys_and_a_rank_moves_near_it(tmp_path):
    import torch

    addresses, before = binding.gpu_addresses(), os.sched_getaffinity(0)
    assert len(addresses) == torch.cuda.device_count()
    folder = binding.SYSFS / "bus/pci/devices" / addresses[0]
    assert (folder / "vendor").read_text().strip() in ("0x10de", "0x1002")  # NVIDIA or AMD
    near = before & set(binding.parse_cpus((folder / "local_cpulist").read_text()))
    plan = plan_of([0], cpus=len(before), node_gpus=len(addresses))
    try:
        role = binding.Binding(plan, plan.roles[0], {}, tmp_path.joinpath, 0)
        role.settle(lambda: Fence(tmp_path), on_gpu=True)
        after = os.sched_getaffinity(0)
    finally:
        binding._move(sorted(before))
    assert after == near if len(near) >= 4 else near <= after
