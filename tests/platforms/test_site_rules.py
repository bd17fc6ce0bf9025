"""What jobs and steps ask of sites with rules of their own, against scripted answers of Slurm."""

import os
import socket
import sys
from ipaddress import ip_address
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from msgspec.structs import replace

from harness import DQN, configured
from hpcrl import InputError, RunError
from hpcrl.comm import addresses, mpich
from hpcrl.placement import Node, transform
from hpcrl.platforms import gpu_sharing
from hpcrl.platforms.site_profile import load_profile
from hpcrl.platforms.slurm import calls, commands, job_builders, job_script
from hpcrl.platforms.slurm.dry_run import Workload, describe
from hpcrl.platforms.slurm.role_steps import mpi_method
from hpcrl.platforms.slurm.step_command import site_options, step_command
from hpcrl.runtime.devices import keep_miopen_cache_on_node
from hpcrl.store.identity import Launch, Packing
from hpcrl.store.rundir import RunDir

GIB = 1 << 30
PYTHON = (sys.executable,)
NO_MEMORY = "[sbatch]\nmem = false\n"
FIXED_CORES = "[sbatch]\ncpus-per-gpu = 16\n"


@pytest.fixture(autouse=True)
def slurm(monkeypatch):
    """The answers, by a word of the question. A node has 64 CPUs and 256,000 MB, and in `gpu` 4 GPUs."""
    answers = {
        "sinfo": "cpu*|9|64|(null)|256000|n/a|infinite|c[01-09]\ngpu|9|64|gpu:4|256000|n/a|infinite|g[01-09]",
        "--mpi=list": "MPI plugin types are...\n\tnone\n\tpmi2\n",
    }

    def run(*command, script="", **_):
        found = next((answers[word] for word in command if word in answers), None)
        if (text := found(script) if callable(found) else found) is None:
            raise RunError("refused")
        return SimpleNamespace(stdout=text, stderr=text)

    monkeypatch.setattr(calls, "run", run)
    monkeypatch.setattr(commands, "has_slurm", lambda: True)
    yield answers
    job_script._routed_partition.cache_clear()


def launch(profile, partition="gpu", runs=1, **sizes):
    Path("hpcrl.toml").write_text(f'partition = "{partition}"\n' * bool(partition) + profile)
    loaded = load_profile()
    packing = Packing(name="x", runs_at_once=runs) if runs > 1 else None
    return Launch(cwd="/", site=loaded.site, slurm=replace(loaded.slurm_options(), **sizes), packing=packing)


def job(how, **sections):
    return job_builders.main_job(RunDir(Path("run")), configured(DQN, **sections), how)


def asked(how, *keys, **sections):
    return [job(how, **sections).directives.get(key) for key in keys]


def dry_run(how, **sections):
    runs = how.runs_per_job
    return describe(job(how, **sections), configured(DQN, **sections), how, Workload(runs, runs, runs))


def step(how, method="pmi2", *, gpus=True):
    return step_command(
        "x", ["a"], 2, method, PYTHON, {}, gpus=gpus, options=site_options(how.site, how.slurm)
    )


@pytest.mark.parametrize(("runs", "cores"), [(1, "10"), (3, "30")])
def test_where_memory_follows_the_cores_a_job_asks_for_enough_of_them(slurm, runs, cores):
    slurm["config"] = "DefMemPerCPU            = 2000"
    # 6,500 MB for the roles and 13,312 for the replay
    assert asked(launch(NO_MEMORY, runs=runs, replay_bytes=10 * GIB), "cpus-per-task", "mem") == [cores, None]


def test_the_memory_of_a_core_comes_from_the_directive_the_profile_the_partition_or_the_cluster(slurm):
    slurm |= {"config": "DefMemPerCPU = 100", "partition": "PartitionName=gpu DefMemPerCPU=250"}
    facts = '[partitions."*"]\nmem_per_cpu = "1M"\n[partitions.gpu]\nmem_per_cpu = 500\n'
    profiles = NO_MEMORY, NO_MEMORY + facts, f"{NO_MEMORY}mem-per-cpu = 1000\n{facts}"
    assert [asked(launch(one), "cpus-per-task")[0] for one in profiles] == ["26", "13", "7"]


@pytest.mark.parametrize(("tasks", "ranks"), [("2", 1), ("2", 4), ("1", 4), ("false", 4)])
def test_a_job_has_the_runs_cores_however_many_tasks_the_user_asks_for(tasks, ranks):
    sections = dict(learner=dict(ranks_per_node=ranks), collector=dict(count=9))
    wanted = job(launch(""), **sections).size()
    assert job(launch(f"[sbatch]\nntasks-per-node = {tasks}"), **sections).size() == wanted


def test_no_job_or_step_asks_for_memory_where_that_is_forbidden(slurm):
    slurm["config"] = "DefMemPerCPU = 1000"
    how, config = launch(f'collector_partition = "cpu"\n{NO_MEMORY}'), configured(DQN)
    array = job_builders.collector_array(RunDir(Path("run")), config, how, [0])
    debugging = job_builders.interactive(config, how.slurm)
    assert [(one["mem"], one["cpus-per-task"]) for one in (array.directives, debugging)] == [
        (None, "2"),
        (None, "8"),
    ]
    assert "--mem" not in dry_run(how)
    assert "SLURM_MEM_PER_NODE" not in step(how, "mpiexec")[1]
    assert "--mem=0" in step(launch(""))[0]


@pytest.mark.parametrize(
    ("more", "runs", "learner", "wanted"),
    [
        ("", 1, {}, ["16", "1"]),
        ("", 4, {}, ["16", "1"]),
        ("", 1, dict(ranks_per_node=4, nodes=2), ["16", "4"]),
        ("", 1, dict(gpus_per_rank=2), ["32", "2"]),
        ("gpus-per-node = 3", 1, dict(ranks_per_node=2), ["24", "3"]),
        ("", 1, dict(device="cpu"), ["4", None]),
    ],
)
def test_fixed_cores_follow_the_gpus(more, runs, learner, wanted):
    keys = "cpus-per-task", "gpus-per-node", "cpus-per-gpu"
    assert asked(launch(FIXED_CORES + more, runs=runs), *keys, learner=learner) == [*wanted, None]


@pytest.mark.parametrize(
    ("profile", "sizes", "collectors", "text"),
    [
        (FIXED_CORES, {}, 20, "21 cores.*gives 16 with 1 GPU.*more GPUs"),
        (FIXED_CORES, dict(runs=9), 1, "9 runs need 18 cores"),
        (FIXED_CORES + "mem = false", dict(replay_bytes=40 * GIB), 1, "40.0 GiB.*31.2 GiB.*more GPUs"),
        (NO_MEMORY, dict(replay_bytes=200 * GIB), 1, "200.0 GiB.*125.0 GiB.*replay_capacity"),
        ("", dict(env_bytes=4 * GIB), 20, "324.0 GiB.*for envs.*250.0 GiB"),
        ("[partitions.gpu]\nusable_cpus = 56", {}, 58, "59 cores.*have 56"),
    ],
)
def test_a_run_that_the_site_cannot_hold_is_refused(slurm, profile, sizes, collectors, text):
    slurm["config"] = "DefMemPerCPU = 2000"
    with pytest.raises(InputError, match=text):
        job(launch(profile, **sizes), collector=dict(count=collectors))


@pytest.mark.parametrize(("profile", "cores"), [("", "56"), ('[sbatch]\nhint = "nomultithread"', "28")])
def test_a_job_asks_for_no_cores_or_memory_that_the_system_keeps(slurm, profile, cores):
    slurm["g01"] = (
        "NodeName=g01 CoresPerSocket=16 CPUEfctv=56 CPUTot=64 CoreSpecCount=4 RealMemory=256000 "
        "MemSpecLimit=6000 Sockets=2"
    )
    assert asked(launch(profile, runs=14, model_bytes=2 * GIB), "cpus-per-task", "mem") == [cores, "250000M"]


@pytest.mark.parametrize(("ranks", "nodes", "gpus"), [(1, 1, "h100:1"), (2, 1, "h100:4"), (1, 2, "h100:4")])
def test_gpus_have_the_sites_type_and_counts_where_a_plugin_picks_the_partition(slurm, ranks, nodes, gpus):
    slurm["--test-only"] = lambda script: "Job 1 in partition gpu" if f"node={gpus}" in script else None
    how = launch('[partitions."*"]\ngpu_type = "h100"\ngpu_counts = [1, 4]', partition="")
    assert asked(how, "gpus-per-node", learner=dict(ranks_per_node=ranks, nodes=nodes)) == [gpus]


def test_a_type_of_gpu_in_the_profile_asks_for_gpus_though_the_site_takes_jobs_without(slurm):
    slurm["--test-only"] = lambda script: f"Job 1 in partition {'gpu' if '--gpus' in script else 'cpu'}"
    typed = launch('[partitions."*"]\ngpu_type = "h100"', partition="")
    assert asked(typed, "gpus-per-node") == ["h100:1"]
    assert asked(typed, "gpus-per-node", learner=dict(device="cpu")) == [None]
    assert asked(launch("", partition=""), "gpus-per-node") == [None]


def test_a_job_asks_for_gpus_where_the_site_takes_none_without(slurm):
    slurm["--test-only"] = lambda script: "Job 1 in partition gpu" if "--gpus" in script else None
    assert asked(launch("", partition=""), "gpus-per-node") == ["1"]


@pytest.mark.parametrize(
    ("answers", "profile"),
    [
        ({"partition": "PartitionName=gpu OverSubscribe=EXCLUSIVE"}, ""),
        ({"config": "SelectType = select/linear"}, ""),
        ({}, "[sbatch]\nexclusive = true"),
        ({}, "[partitions.gpu]\nwhole_nodes = true"),
    ],
)
def test_a_dry_run_bills_whole_nodes_and_warns_of_idle_gpus(slurm, answers, profile):
    slurm |= answers
    text = dry_run(launch(f'time = "2h"\n{profile}'))
    assert "128.0 CPU hours and 8.0 GPU hours" in text
    assert "3 of 4 GPU(s) would be billed but idle" in text
    assert "idle" not in dry_run(launch(profile), learner=dict(ranks_per_node=4), cluster=dict(mpi="site"))


@pytest.mark.parametrize(("flags", "hours"), [("(null)", "26.0"), ("MAX_TRES", "10.0")])
def test_a_dry_run_weighs_resources_as_slurm_does(slurm, flags, hours):
    slurm["partition"] = (
        "PartitionName=gpu MaxMemPerCPU=4096 TRESBillingWeights=CPU=1.0,Mem=0.25G,GRES/gpu=10"
    )
    slurm["config"] = f"PriorityFlags = {flags}"
    text = dry_run(launch('[sbatch]\nmem = "32G"'))
    assert "asks for 4 cores and 1 GPU(s), but is billed for 8 cores" in text
    assert f"{hours} billing hours" in text


def test_a_dry_run_shows_the_steps_and_the_wrapper():
    how = launch('wrapper = ["box", "my image"]\n[srun]\nenvironment = "rl"')
    lines = dry_run(how, learner=dict(nodes=2), cluster=dict(mpi="pmi2")).splitlines()
    ranks, agent = [set(line.split()) for line in lines if line.startswith("#   srun")]
    assert {"--mpi=pmi2", "--ntasks=2", "--environment=rl"} <= ranks
    assert {"--gres=none", "--environment=rl"} <= agent
    assert "# Each role runs in: env HPCRL_IN_SITE_PYTHON=1 box 'my image' python3" in lines


def test_a_dry_run_hides_credentials_in_the_wrapper_and_the_steps():
    wrapper = 'wrapper = ["box", "--env", "WANDB_API_KEY=s3cr3t", "--password", "s3cr3t"]'
    text = dry_run(launch(f'{wrapper}\n[srun]\nexport = "ALL,HF_TOKEN=s3cr3t-2"'))
    assert "s3cr3t" not in text
    assert "box --env 'WANDB_API_KEY=***' --password '***' python3" in text
    assert "'--export=ALL,HF_TOKEN=***'" in text


def test_an_option_with_a_space_stays_one_word_or_is_refused():
    how = launch('[srun]\ncomment = "my run"')
    assert "--comment=my run" in step(how)[0]
    with pytest.raises(InputError, match="split --comment"):
        step(how, "mpiexec")


def test_options_for_steps_replace_or_remove_hpcrls_own():
    how = launch(
        '[srun]\ncpu_bind = "cores"\ngpu-bind = "closest"\nwhole = false\nnetwork = "job_vni"\nx11 = true'
    )
    ranks, agent = step(how, "site")[0], step(how, "none", gpus=False)[0]
    assert set(ranks) - set(step(launch(""))[0]) == {
        "--cpu-bind=cores",
        "--gpu-bind=closest",
        "--network=job_vni",
        "--x11",
    }
    assert set(step(launch(""))[0]) - set(ranks) == {"--cpu-bind=none", "--whole", "--mpi=pmi2"}
    assert set(agent) ^ set(step(launch(""), "none", gpus=False)[0]) == {"--whole", "--x11"}
    assert step(how, "mpiexec")[1]["HYDRA_LAUNCHER_EXTRA_ARGS"] == "--x11"
    assert "--network=no_vni" not in step(launch("[srun]\nnetwork = false"), "none")[0]


@pytest.mark.parametrize(
    ("profile", "text"),
    [
        ("[srun]\nntasks = 4", "srun.ntasks: hpcrl sets"),
        ('[srun]\nmpi = "pmix"', r"under \[cluster\]"),
        ("[partitions.gpu]\nusable_cpu = 4", "Did you mean partitions.NAME.usable_cpus"),
        ('[partitions.gpu]\nmem_per_cpu = "lots"', "mem_per_cpu: 'lots' is not a size"),
    ],
)
def test_a_mistaken_key_is_named(profile, text):
    with pytest.raises(InputError, match=text):
        launch(profile)


@pytest.mark.parametrize(
    ("asked_for", "is_unasked"),
    [("", True), ("TresPerNode=gres:gpu:1", True), ("TresPerJob=gres/gpu:4", True),
     ("TresPerNode=gres/gpu:a100:4", False), ("TresPerTask=cpu=2", True),
     ("TresPerTask=cpu=2,gres/gpu=1", False)],
)  # fmt: skip
def test_gpus_that_came_with_whole_nodes_are_noticed(slurm, asked_for, is_unasked):
    slurm["job"] = f"JobId=1\n   NumNodes=2 NumCPUs=8\n   JOB_GRES=gpu:a100:8\n   {asked_for}\n"
    assert commands.has_unasked_gpus("1") is is_unasked


@pytest.mark.parametrize(
    "listing",
    [
        "MPI plugin types are...\n\tnone\n\tpspmix\n"
        "specific pmix plugin versions available: pmix_v3,pmix_v4\n",
        "srun: MPI types are...\nsrun: none\nsrun: pspmix\nsrun: pmix_v3\nsrun: pmix_v4\n",
    ],
)
def test_any_plugin_that_srun_lists_is_known(slurm, listing):
    slurm["--mpi=list"] = listing
    assert commands.mpi_plugins() == ["none", "pspmix", "pmix_v3", "pmix_v4"]


@pytest.mark.parametrize(
    ("library", "offered", "method"),
    [
        ("MPICH MPI VERSION    : CRAY MPICH version 8.1.25.17", "pmi2\ncray_shasta", "cray_shasta"),
        ("MPICH MPI VERSION    : CRAY MPICH version 8.1.25.17", "pmi2", "site"),
        ("MPICH === ParaStation MPI 5.10.0-1 ===", "pmi2\npspmix", "pspmix"),
        ("Open MPI v5", "pmi2\npspmix", "pspmix"),
        ("Open MPI v5", "pmi2", "mpiexec"),
        ("MPICH", "cray_shasta\npmi2", "pmi2"),
    ],
)
def test_each_library_is_started_in_its_own_way(slurm, library, offered, method):
    slurm["--mpi=list"] = offered + "\n"
    assert mpi_method("auto", ("sh", "-c", f"echo '{library}'")) == method


def test_a_loaded_cray_module_beats_the_wheel_under_srun_only(monkeypatch):
    cray = Path("cray/lib-abi-mpich/libmpi.so.12").resolve()
    cray.parent.mkdir(parents=True)
    cray.touch()

    def chosen(**variables):
        monkeypatch.setattr(os, "environ", {"CRAY_MPICH_DIR": str(cray.parent.parent), **variables})
        mpich.choose_library()
        return Path(os.environ["MPI4PY_LIBMPI"])

    assert chosen(SLURM_STEP_ID="0") == cray
    assert chosen() == chosen(SLURM_STEP_ID="0", MPI_LOCALNRANKS="2") == mpich.wheel_library()
    assert chosen(SLURM_STEP_ID="0", CRAY_MPICH_DIR="/outside/the/container") == mpich.wheel_library()
    assert chosen(SLURM_STEP_ID="0", MPI4PY_LIBMPI="mine") == Path("mine")


@pytest.mark.parametrize(("names", "chosen"), [({}, "10.1.0.7"), ({"n7i": "10.2.0.7"}, "10.2.0.7")])
def test_roles_listen_on_the_network_that_joins_a_machines_cells(monkeypatch, names, chosen):
    found = {
        name: [SimpleNamespace(family=socket.AF_INET, address=address, netmask="255.255.0.0")]
        for name, address in {"eth0": "10.1.0.7", "ib0": "10.2.0.7"}.items()
    }
    names = names | {"n7.site": "10.1.0.7", "n8": "10.1.0.8"}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: found)
    monkeypatch.setattr(psutil, "net_if_stats", lambda: dict.fromkeys(found, SimpleNamespace(isup=True)))
    monkeypatch.setattr(socket, "gethostname", lambda: "n7.site")
    monkeypatch.setattr(
        addresses, "_resolve", lambda host: {ip_address(names[host])} if host in names else set()
    )
    assert addresses.own_address(None, ["n8"]) == chosen


def test_runs_share_no_gpu_that_admits_one_process_unless_mps_runs(tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho Exclusive_Process\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_MPS_PIPE_DIRECTORY", str(tmp_path))
    plan = transform(configured(DQN), [Node("g", 8, 1)], "slurm")
    gpu_sharing.require_shareable(plan, 1)
    with pytest.raises(InputError, match=r"exclusive-process.*--runs-per-job"):
        gpu_sharing.require_shareable(plan, 2)
    (tmp_path / "control").touch()
    gpu_sharing.require_shareable(plan, 2)


def test_rocms_cache_goes_to_a_private_folder_of_the_node_unless_the_user_chose_one(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(os, "environ", {"MIOPEN_USER_DB_PATH": "mine"})
    keep_miopen_cache_on_node()
    folder = Path(os.environ["MIOPEN_CUSTOM_CACHE_DIR"])
    assert (folder.parent, folder.stat().st_mode & 0o777) == (tmp_path, 0o700)
    assert os.environ["MIOPEN_USER_DB_PATH"] == "mine"
