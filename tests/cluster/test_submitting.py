import os
import subprocess
import sys

import pytest

import hpcrl as library
from harness import DQN, HPCRL, PPO, ROOT, hpcrl, toy, until
from hpcrl.config.fields import merged
from hpcrl.store.rundir import RunDir
from slurm import OPEN_MPI, queue, shell

TWO_NODES = dict(nodes=2, gpus_per_rank=0)
REPEATABLE = dict(deterministic=True, collector=dict(count=2, envs=3), stop=dict(updates=60))


def test_qbert_trains_on_two_nodes_with_two_ranks_each_from_a_submit_without_torch(run):
    settings = ["--set", "stop.updates=50", "--set", "eval.max_episode_steps=50"]
    settings += ["--set=learner.gpus_per_rank=1", "--set=learner.device=cpu"]  # the testbed's are not real
    command = [sys.executable, "-X", "importtime", *HPCRL[1:], "submit", ROOT / "configs/qbert_dqn.py"]
    done = subprocess.run(
        [*command, "-p", "gpu", "--run-dir", run.path, *settings], capture_output=True, text=True
    )
    assert "Submitted job" in done.stdout, done.stderr
    assert not {"torch", "mpi4py"} & set(done.stderr.split())

    status = run.until(lambda status: status.updates)
    hosts = {role.name: role.host for role in status.roles if role.kind == "learner"}
    assert [hosts[f"learner-{rank}"] for rank in range(4)] == ["gpu1", "gpu1", "gpu2", "gpu2"]
    assert [run.dir.start(run.dir.record().generation).plan.slot(name).gpu for name in sorted(hosts)] == [
        0,
        1,
        0,
        1,
    ]
    run.command("wait")
    assert run.status.updates == 50
    assert len(run.status.weights_digests) == 4
    assert len(set(run.status.weights_digests)) == 1
    assert queue() == run.processes() == []


@pytest.fixture(scope="module")
def local_digests(tmp_path_factory):
    config = merged(PPO, dict(learner=TWO_NODES, **REPEATABLE))
    return library.run(config, run_dir=tmp_path_factory.mktemp("local")).weights_digests


@pytest.mark.parametrize("method", ["auto", "mpiexec"])
@pytest.mark.parametrize("library_choice", [{}, OPEN_MPI], ids=["mpich", "openmpi"])
def test_every_way_to_start_mpi_gives_the_weights_of_a_local_run(run, local_digests, library_choice, method):
    run.write(PPO, learner=TWO_NODES, cluster=dict(mpi=method), **REPEATABLE)
    run.command("submit", "-p", "gpu", env=os.environ | library_choice)
    run.command("wait")
    assert run.status.weights_digests == local_digests


def test_open_mpi_works_locally_too(run, local_digests):
    run.write(PPO, learner=TWO_NODES, **REPEATABLE).command("run", env=os.environ | OPEN_MPI)
    assert run.status.weights_digests == local_digests


def test_mpich_starts_under_pmi2_whatever_was_in_memory():
    program = (
        "import os; junk = [os.urandom(3000) for _ in range(300)]; del junk[::2]\n"
        "import hpcrl.roles.role_main; from hpcrl.comm.mpi import MpiCollective; print(MpiCollective().size)"
    )
    assert (
        shell("srun", "--time=1", "-K", "-N2", "-n2", "--mpi=pmi2", sys.executable, "-c", program) == "2\n2"
    )


def test_ranks_that_each_think_they_are_alone_are_refused(run):
    run.write(PPO, learner=TWO_NODES, cluster=dict(mpi="none")).command("submit", "-p", "gpu")
    assert "MPI made a world of 1" in run.command("wait", expect=1).stderr
    assert queue() == []


@pytest.mark.parametrize("flags", [[], ["--seeds", "0-1", "--runs-per-job", 2]], ids=["alone", "packed"])
def test_a_job_that_cannot_use_its_gpus_is_refused_or_fails_at_once(run, flags):
    refusal = run.write(PPO).command("submit", "-p", "gpu", *flags, expect=2).stderr
    assert ("built for the CPU only" in refusal, 'learner.device="cpu"' in refusal) == (True, True)
    assert queue() == []
    run.command("submit", "-p", "gpu", "--no-check", *flags)
    until(lambda: not queue())
    for folder in RunDir.within(run.path) if flags else [run.dir]:
        assert (folder.record().state, folder.record().reason[:22]) == ("failed", "The job asked for GPUs")


def test_an_exception_frees_every_allocation(run):
    run.write(PPO, env=toy("Faulty", fault="raise"), collector=dict(count=2), learner=dict(device="cpu"))
    run.command("submit", "-p", "gpu", "--collector-partition", "cpu")
    assert run.command("wait", expect=1).stderr.startswith("Traceback")
    assert "the simulator fell over" in run.status.reason
    assert queue() == run.processes() == []


def test_named_nodes_ports_and_directives_are_followed_from_inside_another_job(run):
    run.write(
        DQN,
        name="a 'b' $(touch x) #c",
        learner=dict(hosts=["cpu2"], port=41000),
        collector=dict(hosts=["cpu1"]),
        cluster=dict(port_range=[42000, 42003], interface="eth0"),
    )
    submit = [*HPCRL, "submit", run.config_file, "--run-dir", run.path, "--sbatch", "mem-per-cpu=2G"]
    shell("srun", "--partition=gpu", "--gpus=1", "--mem=300M", "--cpus-per-task=3", *submit)
    roles = {role.name: (role.host, role.port) for role in run.progressed().roles}
    assert (roles["learner-0"], roles["collector-0"]) == (("cpu2", 41000), ("cpu1", None))
    assert 42000 <= roles["coordinator"][1] <= 42003
    assert queue()[0].endswith("RUNNING a 'b' $(touch x) #c")
    assert run.dir.log("job").exists()


def test_a_queued_run_keeps_the_code_that_it_was_submitted_with(run):
    run.write(PPO, env=toy("Counting", length=3), stop=dict(updates=4))
    status = library.submit(run.config_file, run_dir=run.path, sbatch={"hold": True, "mem": None}, time="5m")
    assert (status.state, status.reason) in [("pending", "JobHeldUser"), ("pending", "JobHeldAdmin")]
    for path in run.config_file, run.config_file.with_name("toys.py"):
        path.write_text("raise RuntimeError('edited')")
    shell("scontrol", "release", status.job_ids[0])
    run.command("wait")
    assert run.status.train_return == 1 + 2 + 3


def test_run_inside_an_allocation_uses_its_nodes(run):
    run.write(PPO, learner=TWO_NODES, stop=dict(updates=8))
    shell("salloc", "--partition=gpu", "--nodes=2", *HPCRL, "run", run.config_file, "--run-dir", run.path)
    assert run.status.state == "completed"
    assert "Starting learners-main on gpu1, gpu2" in run.log("coordinator")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-p", "gpus"], "There is no partition 'gpus'. Choose one of: cpu, gpu"),
        (["--collector-partition", "cpus"], "There is no partition 'cpus'"),
        (["-p", "short", "--time", "1h"], "allows 0-00:10:00 at most"),
        (["-p", "gpu", "--set", "learner.ranks_per_node=3"], "need 3 GPUs"),
        (["--set", "learner.nodes=3"], "partition cpu has 2"),
        (["--set", "collector.count=30"], "--collector-partition"),
        (["--constraint", "nothing"], "Invalid feature specification"),
        (["--sbatch", "no-such-thing=1"], "unrecognized option"),
    ],
)
def test_what_slurm_cannot_run_is_refused_and_leaves_nothing(run, arguments, message):
    assert message in run.write(PPO).command("submit", *arguments, expect=2).stderr
    assert not run.path.exists()
    assert queue() == []


def test_a_refused_resubmission_leaves_the_run_as_it_was(run):
    run.write(PPO, stop=dict(updates=1)).command("run", "--serial")
    before = [path.read_bytes() for path in run.dir.own_files()]
    run.command("submit", "--set", "stop.updates=2", "--constraint", "nothing", expect=2)
    assert [path.read_bytes() for path in run.dir.own_files()] == before


def test_a_dry_run_prints_a_script_that_sbatch_accepts(run):
    script = hpcrl(
        "submit", ROOT / "configs/qbert_dqn.py", "-p", "gpu", "--dry-run", "--run-dir", run.path
    ).stdout
    assert "#SBATCH --gpus-per-node=2" in script
    shell("sbatch", "--test-only", input=script)
    assert not run.path.exists()
    assert queue() == []
