"""Each centre's profile gives scripts that keep that centre's rules. Slurm's answers are scripted."""

import re
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import pytest

from harness import PPO, ROOT, in_process
from hpcrl.platforms import mpi_library
from hpcrl.platforms.site_profile import load_profile
from hpcrl.platforms.slurm import job_script
from hpcrl.platforms.slurm.sbatch_options import parse_megabytes, parse_time

SITES = ROOT / "sbatch/sites"


class Job:
    """What a dry run shows. The counts are for one node."""

    def __init__(self, text):
        self.text = text
        pairs = (shlex.split(one)[0].partition("=") for one in re.findall(r"^#SBATCH --(.*)", text, re.M))
        self.asks = {key: value for key, _, value in pairs}
        self.steps = [shlex.split(one) for one in re.findall(r"^# +(srun .*)", text, re.M)]
        self.nodes, self.hours = int(self.asks["nodes"]), parse_time(self.asks["time"]) / 3600
        self.cpus = int(self.asks["cpus-per-task"]) * int(self.asks["ntasks-per-node"])
        self.gpus = int((self.asks.get("gpus-per-node") or self.asks["gres"]).rpartition(":")[2])
        self.names_memory = bool(re.search(r"--mem(-per-\w+)?=", text))


def perlmutter(job):
    assert (job.asks["constraint"], job.cpus, job.names_memory) == ("gpu", 32 * job.gpus, False)
    assert "partition" not in job.asks
    assert job.hours <= 48
    assert job.asks["qos"] == "regular" or (job.nodes == 1 and job.gpus <= 2)


def frontier(job):
    assert job.asks["partition"] == "batch"
    assert job.hours <= 2
    assert job.cpus <= 56


def lumi(job):
    assert job.asks["partition"] == "small-g"
    assert job.hours <= 72
    assert job.cpus <= 56
    assert re.search(r"Each role runs in: env .*singularity exec", job.text)
    if "array" not in job.asks:  # a lone rank is billed for no more than its GPU
        assert job.cpus <= 8
        assert parse_megabytes(job.asks["mem"]) <= 64_000


def alps(job):
    assert job.asks["partition"] == "normal"
    assert job.hours <= 12
    assert "environment" not in job.asks
    assert all("--environment=/path/to/hpcrl.toml" in step for step in job.steps)
    assert job.nodes == 1 or {"--mpi=pmix", "--network=disable_rdzv_get"} <= set(job.steps[0])


def juwels(job):
    assert (job.asks["partition"], job.asks["gres"]) == ("booster", "gpu:4")
    assert "gpus-per-node" not in job.asks
    assert job.hours <= 24
    assert job.nodes == 1 or "--mpi=pspmix" in job.steps[0]


def jean_zay(job):
    assert (job.asks["constraint"], job.asks["hint"]) == ("h100", "nomultithread")
    assert (job.cpus, job.names_memory) == (24 * job.gpus, False)
    assert job.asks["account"].endswith("@h100")
    assert job.hours <= 20
    assert "\nmodule load arch/h100\n" in job.text


def alliance(job):
    assert job.asks["gpus-per-node"] == f"h100:{job.gpus}"
    assert "partition" not in job.asks
    assert 1 <= job.hours <= 168
    assert "mem" in job.asks  # the default is 256 MB a core


def trillium(job):
    assert job.gpus == 4 or (job.nodes, job.gpus) == (1, 1)
    assert (job.cpus, job.names_memory) == (24 * job.gpus, False)
    assert "partition" not in job.asks
    assert 0.25 <= job.hours <= 24
    assert load_profile().chain


class Centre(NamedTuple):
    rules: Callable[[Job], None]
    partitions: list[str]  # name|CPUs|GRES|megabytes|time limit
    gpus: tuple[int, int]  # on each node of a job of one node, and of two
    routes: dict[str, str] | None = None  # the partition for the first of these patterns that a script has
    library: str = "MPICH"
    is_billed_whole: bool = False
    for_two_nodes: tuple[str, ...] = ()


CENTRES = {
    "perlmutter": Centre(
        perlmutter,
        [
            "regular_milan_ss11*|256|(null)|515100|2-00:00:00",
            "gpu_ss11|128|gpu:a100:4|257100|2-00:00:00",
            "shared_gpu_ss11|128|gpu:a100:4|257100|2-00:00:00",
        ],
        (1, 4),
        {"*qos=regular*": "gpu_ss11", "*gpus-per-node*": "shared_gpu_ss11"},
        "CRAY MPICH",
        for_two_nodes=("--qos", "regular"),
    ),
    "frontier": Centre(
        frontier, ["batch*|128|gpu:8|512000|12:00:00"], (8, 8), library="CRAY MPICH", is_billed_whole=True
    ),
    "lumi": Centre(
        lumi,
        ["small-g|128|gpu:mi250:8|491520|3-00:00:00", "standard-g|128|gpu:mi250:8|491520|2-00:00:00"],
        (1, 1),
    ),
    "alps": Centre(alps, ["normal*|288|gpu:4|870000|12:00:00"], (4, 4), is_billed_whole=True),
    "juwels": Centre(
        juwels, ["booster*|96|gpu:4|515000|1-00:00:00"], (4, 4), library="ParaStation", is_billed_whole=True
    ),
    "jean-zay": Centre(
        jean_zay, ["cpu_p1*|80|(null)|191000|4-04:00:00", "gpu_p6|192|gpu:4|512000|4-04:00:00"], (1, 1)
    ),
    "alliance": Centre(
        alliance,
        [
            "cpubase_bycore_b3|192|(null)|768000|1-00:00:00",
            "gpubase_bygpu_b3|48|gpu:h100:4|1152000|1-00:00:00",
        ],
        (1, 1),
        {"*gpus-per-node=h100*": "gpubase_bygpu_b3", "*": "cpubase_bycore_b3"},
    ),
    "trillium": Centre(
        trillium,
        ["compute|96|gpu:h100:4|770000|1-00:00:00", "compute_full_node|96|gpu:h100:4|770000|1-00:00:00"],
        (1, 4),
        {"*gpus-per-node=4*": "compute_full_node", "*gpus-per-node=1*": "compute"},
    ),
}


@pytest.fixture
def dry_run(tmp_path, monkeypatch):
    def dry_run(name, *flags, **learner):
        centre = CENTRES[name]
        rows = ["{}|100|{}|{}|{}|n/a|{}|n[1-100]".format(*row.split("|")) for row in centre.partitions]
        routes = "".join(
            f"{pattern}) echo 'sbatch: Job 1 to start on nodes n1 in partition {partition}' >&2;;"
            for pattern, partition in (centre.routes or {}).items()
        )
        answers = dict(
            sinfo=f"printf '%s\\n' {shlex.join(rows)}",
            sbatch=f'case "$(cat)" in {routes} *) exit 1;; esac',
            srun=r"printf '\t%s\n' none cray_shasta pmi2 pmix pspmix",
            scontrol="exit 1",  # so that the profile alone must tell the rules
        )
        for program, code in answers.items():
            (tmp_path / program).write_text(f"#!/bin/sh\n{code}\n")
            (tmp_path / program).chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}:/usr/bin:/bin")
        monkeypatch.setattr(mpi_library, "_description", lambda *_, **__: centre.library)
        job_script._routed_partition.cache_clear()
        filled_in = re.sub(r"^# (?=\w+ = )", "", (SITES / f"{name}.toml").read_text(), flags=re.M)
        (tmp_path / "site.toml").write_text(filled_in)
        monkeypatch.setenv("HPCRL_PROFILE", str(tmp_path / "site.toml"))
        Path("config.py").write_text(f"config = {PPO | dict(learner=learner)!r}")
        return Job(in_process("submit", "config.py", "--dry-run", "--no-check", *flags).stdout)

    yield dry_run
    job_script._routed_partition.cache_clear()


def test_every_profile_loads_as_it_is_and_says_what_it_rests_on(monkeypatch):
    assert {path.stem for path in SITES.iterdir()} == CENTRES.keys()
    for path in SITES.iterdir():
        monkeypatch.setenv("HPCRL_PROFILE", str(path))
        assert load_profile().account is None
        assert re.match(r"# .*not yet been tried there.\n# Source: (.*\n# )+Fill in: ", path.read_text())
        assert f"`{path.name}`" in (ROOT / "docs/how-to/centres.md").read_text()


@pytest.mark.parametrize("kind", ["one GPU", "two nodes", "packed"])
@pytest.mark.parametrize("name", CENTRES)
def test_a_dry_run_keeps_the_centres_rules(dry_run, name, kind):
    centre, nodes = CENTRES[name], 2 if kind == "two nodes" else 1
    flags = {"two nodes": centre.for_two_nodes, "packed": ("--seeds", "0-7", "--runs-per-job", "4")}
    job = dry_run(name, *flags.get(kind, ()), nodes=nodes)
    assert (job.nodes, job.gpus) == (nodes, centre.gpus[nodes - 1])
    assert job.asks["account"]
    assert job.steps
    centre.rules(job)
    if centre.is_billed_whole:
        jobs = 2 if kind == "packed" else 1
        assert f"That is {jobs * nodes * job.hours:.1f} node hours." in job.text
        idle = nodes * job.gpus - (4 if kind == "packed" else nodes)
        assert re.findall(r"(\d+) of \d+ GPU\(s\) would be billed", job.text) == [str(idle)] * (idle > 0)


@pytest.mark.parametrize(("name", "flags"), [("frontier", ()), ("lumi", ("--partition", "standard-g"))])
def test_a_full_amd_node_asks_for_no_core_that_the_system_keeps(dry_run, name, flags):
    job = dry_run(name, *flags, "--set", "collector.count=40", ranks_per_node=8)
    assert (job.cpus, job.gpus) == (56, 8)
    assert "WARNING" not in job.text
