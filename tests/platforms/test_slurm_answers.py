"""What the testbed cannot show, against stand-ins for Slurm's commands that give scripted answers."""

import os
import sys
from pathlib import Path

import pytest

from harness import PPO
from hpcrl import InputError, RunError
from hpcrl.client import searching
from hpcrl.client.where import Where
from hpcrl.platforms import mpi_library
from hpcrl.platforms.search_status import read_search
from hpcrl.platforms.site_profile import load_profile
from hpcrl.platforms.slurm import calls, chain, commands
from hpcrl.platforms.slurm.job_script import Script
from hpcrl.platforms.slurm.sbatch_options import from_environment
from hpcrl.platforms.slurm.step_command import step_command
from hpcrl.search.supply import TrialSupply
from hpcrl.store.copies import copy_code
from hpcrl.store.files import to_json
from hpcrl.store.identity import Launch, Packing

TIMEOUT = "error: Batch job submission failed: Socket timed out on send/recv operation"


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        (TIMEOUT, calls.NoAnswer),
        ("slurm_load_jobs error: Unable to contact slurm controller (connect failure)", calls.NoAnswer),
        ("error: Slurm backup controller in standby mode", calls.NoAnswer),
        ("error: QOSMaxSubmitJobPerUserLimit", calls.LimitReached),
        ("error: AssocMaxSubmitJobLimit", calls.LimitReached),
        ("error: Invalid account or account/partition combination specified", RunError),
    ],
)
def test_no_answer_is_not_a_refusal(text, kind):
    assert type(calls.failure("sbatch", 1, text)) is kind


@pytest.mark.parametrize("took_effect", [True, False])
def test_a_job_is_submitted_once_though_the_answer_is_lost(answer, took_effect):
    lost = f'[ -e "$0.first" ] || {{ echo "$1" >"$0.first"; echo "{TIMEOUT}" >&2; exit 1; }}'
    sent = answer("sbatch", f"{lost}; echo Submitted batch job 8")
    answer("srun", "")  # which submitit looks for
    answer("squeue", f'echo "7|$(cat "{sent.with_suffix(".first")}")"' if took_effect else "echo '3|other'")
    assert Script({}, (), ["true"]).submit() == ("7" if took_effect else "8")
    assert len(sent.read_text().splitlines()) == (1 if took_effect else 2)


@pytest.mark.parametrize(
    ("jobs", "own", "is_shared", "links"),
    [
        (["9", "11", "12"], "11", False, ["12"]),  # 11 has started early, as somebody has cancelled 10
        (["8_0", "8_1", "10_0", "10_1", "11_0", "11_1"], "10_1", True, ["11_1"]),
        (["15", "16"], "15", True, []),  # the successors of two tasks whose chains were used up
    ],
)
def test_a_job_takes_only_the_later_jobs_of_its_own_chain_for_links(answer, jobs, own, is_shared, links):
    answer("squeue", "\n".join(f"echo '{job}|1|RUNNING|N/A|0|5:00|None|'" for job in jobs))
    launch = Launch(cwd=".", chain_name="a", packing=Packing(name="a", runs_at_once=2) if is_shared else None)
    assert [job.id for job in chain.links_after(own, launch)] == links


def test_a_question_about_several_jobs_names_the_user_and_the_cluster(answer):
    asked = answer("squeue", 'echo "CLUSTER: far"; echo "1|1|RUNNING|N/A|0|5:00|$SLURM_CLUSTERS|"')
    assert [job.reason for job in commands.jobs(["1", "2"], "far")] == ["far"]
    assert f"--user={os.getuid()}" in asked.read_text().split()


def test_sbatchs_variables_become_directives():
    variables = dict(SBATCH_ACCOUNT="lab", SBATCH_TIMELIMIT="90", SBATCH_EXCLUSIVE="", SLURM_CLUSTERS="far")
    assert from_environment(variables | dict(SBATCH_OUTPUT="x", SBATCH_QOS="")) == {
        "account": "lab", "time": "0-01:30:00", "exclusive": True, "clusters": "far",
    }  # fmt: skip
    with pytest.raises(InputError, match="SBATCH_TIMELIMIT"):
        from_environment(dict(SBATCH_TIMELIMIT="soon"))


def step(method, *, gpus):
    job = dict(SLURM_JOB_ID="1", SLURM_GPUS="8", SLURM_CPUS_PER_GPU="2", SLURM_GPUS_PER_NODE="4")
    return step_command("x", ["a"], 2, method, (sys.executable,), job, gpus=gpus)


def test_a_step_asks_neither_for_all_the_jobs_gpus_nor_for_fewer_cores():
    assert step("pmi2", gpus=True)[1] == dict(SLURM_JOB_ID="1", SLURM_GPUS_PER_NODE="4")
    assert step("none", gpus=False)[1] == dict(SLURM_JOB_ID="1")


def test_only_steps_with_mpi_take_one_of_slingshots_network_ids():
    assert ["--network=no_vni" in step(method, gpus=True)[0] for method in ("none", "pmix")] == [True, False]


def test_hydra_does_not_give_every_node_the_first_ones_variables():
    assert mpi_library.family((sys.executable,)) == "mpich"
    assert "-genvnone" in step("mpiexec", gpus=True)[0]


@pytest.mark.parametrize(
    ("job", "state"), [("RUNNING", "running"), ("COMPLETING", "pending"), ("PENDING", "pending")]
)
def test_a_search_is_not_running_once_a_dead_nodes_jobs_are_requeued(answer, job, state):
    tune = dict(space={"algo.clip": [0.1, 0.2]}, trials=2, parallel=2, sampler="random")
    where = Where(serial=True)
    config = PPO | dict(stop=dict(env_steps=128), tune=tune)
    with searching.starting(config, Path("search"), {}, load_profile(), where, check=False) as start:
        start.search.path.mkdir()
        start.search.path.joinpath("search.json").write_bytes(to_json(start.record))
        copy_code(start.code, start.search.code)
    for index in range(2):
        owner = TrialSupply(start.search, Launch(cwd="."), f"7_{index}").next_run().claim()
        owner.record.job_ids = [f"7_{index}"]
        owner.set_state("running", "")
    answer("squeue", f'for task in 0 1; do echo "7_$task|8$task|{job}|N/A|1|5:00|None|"; done')
    status = read_search(start.search)
    assert [status.state, *(trial.state for trial in status.trials)] == [state] * 3
