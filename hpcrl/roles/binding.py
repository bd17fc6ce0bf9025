"""Binds a role's process to its CPUs: first to its run's share of a job, and then near the run's GPUs."""

import contextlib
import itertools
import logging
import math
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import msgspec
import psutil

from hpcrl.core.retry import Retry
from hpcrl.placement import Plan, Slot
from hpcrl.placement.cores import Topology, choose_cpus, choose_cpus_alone, core_shares, gpu_owners
from hpcrl.store.files import Fence, names_in, to_json
from hpcrl.store.identity import Directives

log = logging.getLogger(__name__)

SYSFS = Path("/sys")
_USERS_BINDINGS = {"cpu-bind", "gpu-bind", "tres-bind"}
_LONGEST_PAUSE = 10.0


def bind(plan: Plan, slot: Slot) -> None:
    """Keeps this process to its run's share of the job's cores. An elastic collector has a job of its own."""
    if plan.share.parts > 1 and _placed(plan, slot):
        _move(core_shares(_own_cpus()[0], plan.share.parts)[plan.share.index])


class Binding:
    """The binding of one role's process, which begins with `bind`.

    Only a step with GPUs can tell where they are. So the first such role of a node writes that to a file,
    for the collectors.
    """

    def __init__(
        self, plan: Plan, slot: Slot, srun: Directives, file_of: Callable[[str], Path], workers: int
    ) -> None:
        """`srun` holds the user's options for steps, and `file_of` gives that file for a host."""
        self._plan, self._slot, self._workers = plan, _placed(plan, slot) or slot, workers
        self._owners = gpu_owners(plan, self._slot.host) if self._slot.host else []
        # A machine of one's own is shared with other programs, and a pod has only one role.
        if plan.platform != "slurm" or _USERS_BINDINGS & srun.keys():
            self._owners = []
        self.is_apart = False  # whether the role no longer has to divide its CPUs with other ranks
        if self._owners:
            self._file = file_of(str(self._slot.host))
            self._cpus, self._threads_per_core = _own_cpus()
        has_own_step = slot.gpu is not None or slot.kind in ("learner", "inference")
        if not (has_own_step and srun.get("cpu-bind", "none") != "none"):
            bind(plan, slot)

    def settle(self, fence: Callable[[], Fence], *, on_gpu: bool = False) -> None:
        """Moves the role to its place by the GPUs.

        A role with a GPU calls this once it has chosen its device, and before it pins any memory, which
        Linux takes from the domain that asks for it. Any other role moves later, in the background.
        """
        if not self._owners:
            return
        if self._slot.gpu is None:
            threading.Thread(target=self._follow, name="binding", daemon=True).start()
            return
        near = list(map(_cpus_near, gpu_addresses() if on_gpu else []))
        gpus = next(node.gpus for node in self._plan.nodes if node.name == self._slot.host)
        sees_all = len(near) >= gpus and any(near)
        topology = Topology(self._cpus, near[:gpus] if sees_all else [], self._threads_per_core)
        if self._slot == self._owners[0]:
            fence().write(self._file, to_json(topology), durable=False)
        if not any(near):
            log.info("Not bound near a GPU, as it uses none, or torch and /sys do not tell where it is.")
            return
        own = near[self._slot.gpu % len(near)]
        if sees_all:
            cpus = choose_cpus(self._plan, self._slot, topology, self._workers)
        else:
            cpus = choose_cpus_alone(self._plan, self._slot, self._cpus, own)
        self._take(cpus, f"GPU {self._slot.gpu} is near CPUs {format_cpus(own) or 'unknown'}")
        self.is_apart = len(cpus) < len(
            core_shares(self._cpus, self._plan.share.parts)[self._plan.share.index]
        )

    def _follow(self) -> None:
        for _ in Retry(0.2).attempts(math.inf, _LONGEST_PAUSE):
            with contextlib.suppress(OSError):
                if self._file.name in names_in(self._file.parent):  # listing makes NFS ask the server again
                    topology = msgspec.json.decode(self._file.read_bytes(), type=Topology)
                    break
        if topology.near and topology.cpus == self._cpus:
            cpus = choose_cpus(self._plan, self._slot, topology, self._workers)
            self._take(cpus, "it has no GPU")

    def _take(self, cpus: list[int], remark: str) -> None:
        _move(cpus)
        log.info("Bound to CPUs %s of the job's %s; %s.", format_cpus(cpus), format_cpus(self._cpus), remark)


def parse_cpus(text: str) -> list[int]:
    """Reads a list in the kernel's form, such as `0-3,8`."""
    ranges = [part.split("-") for part in text.strip().split(",") if part]
    return [cpu for ends in ranges for cpu in range(int(ends[0]), int(ends[-1]) + 1)]


def format_cpus(cpus: Iterable[int]) -> str:
    groups = itertools.groupby(enumerate(sorted(cpus)), lambda pair: pair[1] - pair[0])
    ranges = [[cpu for _, cpu in group] for _, group in groups]
    return ",".join(f"{one[0]}-{one[-1]}" if len(one) > 1 else str(one[0]) for one in ranges)


def _placed(plan: Plan, slot: Slot) -> Slot | None:
    """Returns the slot with its host, which a collector's unit lacks, or None if the plan gives it none."""
    return next((role for role in plan.roles if role.name == slot.name and role.host), None)


def _listed(path: Path) -> list[int]:
    try:
        return parse_cpus(path.read_text())
    except OSError:
        return []


def gpu_addresses() -> list[str]:
    """Returns the PCI address of each GPU that torch sees, NVIDIA or AMD. An old torch tells none."""
    import torch

    gpus: Iterable[Any] = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return [
        f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0"
        for gpu in gpus
        if hasattr(gpu, "pci_bus_id")
    ]


def _cpus_near(address: str) -> list[int]:
    return _listed(SYSFS / "bus/pci/devices" / address / "local_cpulist")


def _own_cpus() -> tuple[list[int], int]:
    """Returns the CPUs that this process may use, core by core, and the most that it has of one core."""
    cores = {
        cpu: min(_listed(SYSFS / f"devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"), default=cpu)
        for cpu in os.sched_getaffinity(0)
    }
    return sorted(cores, key=lambda cpu: (cores[cpu], cpu)), max(Counter(cores.values()).values())


def _move(cpus: list[int]) -> None:
    """Binds every thread of this process and of its descendants, as Linux binds only one at a time."""
    moved: set[int] = set()
    for _ in range(3):  # a thread that is not yet bound may start another meanwhile
        for thread in _thread_ids() - moved:
            with contextlib.suppress(OSError):  # it has ended, or has changed its user
                os.sched_setaffinity(thread, cpus)
            moved.add(thread)


def _thread_ids() -> set[int]:
    this, found = psutil.Process(), set[int]()
    for process in this, *this.children(recursive=True):
        with contextlib.suppress(OSError):
            found.update(map(int, names_in(Path(f"/proc/{process.pid}/task"))))
    return found
