"""The doctor's trials against sites that are functions or scripts, and the profile that it writes."""

import tomllib
from pathlib import Path

import pytest

from hpcrl.checks.doctor import cluster, saving
from hpcrl.checks.doctor.findings import Report
from hpcrl.checks.doctor.job_rules import JobRules, Refused
from hpcrl.checks.doctor.networks import candidates
from hpcrl.checks.doctor.ranks import launch_methods
from hpcrl.checks.doctor.steps import Steps
from hpcrl.placement import Node
from hpcrl.platforms.site_profile import Profile, load_profile, user_file
from hpcrl.platforms.slurm.commands import Partition
from hpcrl.platforms.slurm.job_script import Script
from hpcrl.store.identity import Site, SlurmOptions

GPU = Partition("gpu", 100, 128, 4, 256_000, None, None, "n[1-100]")
CPU = GPU._replace(gpus=0)
NO_MEMORY = {"mem": False}


class Job:
    """What a site sees of a job, for each node."""

    def __init__(self, directives):
        self.nodes, cores, gpus = Script(directives, (), []).size()
        self.cores, self.gpus = cores // self.nodes, gpus // self.nodes
        self.memory = any(value for key, value in directives.items() if key.startswith("mem"))
        self.requeue = directives.get("requeue")


def settings_for(accepts, words="No.", given=None, partition=GPU):
    """Returns the profile for a site that `accepts` some jobs, and refuses the others with `words`."""
    trials, report = [], Report()

    def trial(directives):
        trials.append(job := Job(directives))
        assert len(trials) < 50
        return None if accepts(job) else words.format(job=job)

    rules = JobRules(partition, SlurmOptions(directives=given or {}), trial)
    rules.report_to(report)
    assert accepts(Job(rules.job))
    return report.profile


@pytest.mark.parametrize(
    ("accepts", "sbatch"),
    [
        (lambda job: True, None),
        (lambda job: job.nodes == 1, None),
        (lambda job: job.memory, None),
        (lambda job: not job.memory, NO_MEMORY),
        (lambda job: not job.requeue, {"requeue": False}),
        (lambda job: job.cores == 32 * job.gpus, {"cpus-per-gpu": 32}),
        (lambda job: job.cores == 2 * job.gpus, {"cpus-per-gpu": 2}),
        (lambda job: job.cores <= 12 * job.gpus, {"cpus-per-gpu": 12}),
        (lambda job: job.cores == 8 * job.gpus and job.memory, {"cpus-per-gpu": 8}),
        (
            lambda job: job.cores == 16 * job.gpus and job.nodes == 1 and not (job.memory or job.requeue),
            NO_MEMORY | {"cpus-per-gpu": 16, "requeue": False},
        ),
    ],
)
def test_rules_are_found_without_a_word_of_help(accepts, sbatch):
    assert settings_for(accepts) == ({"sbatch": sbatch} if sbatch else {})


@pytest.mark.parametrize(
    ("accepts", "counts"),
    [
        (lambda job: job.gpus == 4, [4]),
        (lambda job: job.gpus == 4 or (job.gpus, job.nodes) == (1, 1), [1, 4]),
    ],
)
def test_the_gpus_that_a_job_may_ask_for(accepts, counts):
    assert settings_for(lambda job: accepts(job) and not job.memory) == {
        "sbatch": NO_MEMORY,
        "partitions": {"gpu": {"gpu_counts": counts}},
    }


def test_a_number_in_a_refusal_is_tried_and_not_trusted():
    words = "Rule 7 of queue ss11: you asked for {job.cores} cores with {job.gpus} GPUs, but need 18.0 each."
    assert settings_for(lambda job: job.cores == 18 * job.gpus, words) == {"sbatch": {"cpus-per-gpu": 18}}


@pytest.mark.parametrize("partition", [GPU, CPU])
def test_the_usable_cores_of_a_node(partition):
    found = settings_for(lambda job: job.cores <= 56, partition=partition)
    assert found == {"partitions": {"gpu": {"usable_cpus": 56}}}


def test_a_partition_that_wants_all_cores_asked_for():
    assert settings_for(lambda job: job.cores == 128, partition=CPU) == {"sbatch": {"cpus-per-task": 128}}


def test_the_users_directives_are_changed_only_if_they_are_refused():
    given = {"mem-per-cpu": "1000M", "cpus-per-task": "10", "gres": "gpu:a100:2"}
    assert settings_for(lambda job: True, given=given) == {}
    assert settings_for(lambda job: job.cores == 32 * job.gpus and not job.memory, given=given) == {
        "sbatch": {"mem": False, "mem-per-cpu": None, "cpus-per-task": None, "cpus-per-gpu": 32}
    }
    assert settings_for(lambda job: job.memory, given={"mem": None}) == {"sbatch": {"mem": None}}


def test_a_site_that_refuses_everything_is_quoted_after_few_trials():
    with pytest.raises(Refused, match=r"^Name an account, not 2\.$"):
        settings_for(lambda job: False, "Name an account, not {job.cores}.")


def test_options_that_srun_refuses_are_removed(answer, tmp_path):
    answer(
        "srun",
        'while :; do case $1 in --network*|--cpu-bind*) exit 1;; --*) shift;; *) exec "$@";; esac; done',
    )
    report = Report()
    assert Steps([Node("n1", 2, 0)], Site(), {}, tmp_path).check(report)
    assert report.profile == {"srun": {"network": False, "cpu-bind": False}}


def test_an_option_of_the_users_own_is_not_removed(answer, tmp_path):
    answer("srun", 'case "$*" in *--environment*) echo "no such image"; exit 1;; esac')
    report = Report()
    assert not Steps([Node("n1", 2, 0)], Site(), {"environment": "rl"}, tmp_path).check(report)
    assert report.findings[0].detail.endswith("no such image")


@pytest.mark.slow
def test_rules_that_only_a_real_submission_shows(answer, monkeypatch):
    """sbatch refuses memory but not with --test-only, and a job on two nodes waits for ever."""
    answer(
        "sbatch",
        '[ "$1" = --test-only ] && exit; grep -q -e --mem= "$1" && echo No. >&2 && exit 1\n'
        'cp "$1" last; grep -q -e --nodes=2 "$1" && touch queued; echo Submitted batch job 7',
    )
    answer("squeue", '[ ! -e queued ] || echo "7|7|PENDING|N/A|0|10:00|QOSMaxNodePerJobLimit|"')
    answer("scancel", "rm queued")
    answer("srun", "")
    monkeypatch.setattr(cluster.job_builders, "partition_of", lambda given, options: (GPU, None))
    report = Report()
    cluster.check_cluster(report, Profile(), Profile().slurm_options(), print)
    assert report.profile == {"sbatch": NO_MEMORY}
    assert ("--nodes=1" in Path("last").read_text(), Path("queued").exists()) == (True, False)


def test_every_way_to_start_ranks_is_tried():
    offered = ["none", "cray_shasta", "pmi2", "pspmix"]
    assert launch_methods(["auto", "pmix", "pmi2"], offered) == [
        "pmi2",
        "cray_shasta",
        "pspmix",
        "site",
        "mpiexec",
    ]


def test_a_fabric_is_tried_first_and_a_bridge_never():
    nodes = [dict(eth0=f"10.0.0.{i}", ib0=f"10.1.0.{i}", docker0="172.17.0.1") for i in (1, 2)]
    assert candidates(Profile(), nodes) == ["ib0", None, "eth0"]
    assert candidates(Profile(collector_partition="cpu"), nodes) == [None, "eth0", "ib0"]
    assert candidates(Profile(cluster=dict(interface="eth0")), nodes) == ["eth0", "ib0", None]


def save(partition, found):
    saving.save(saving.with_findings(partition, {"partition": partition}, found))
    return tomllib.loads(user_file().read_text())


@pytest.mark.parametrize(
    "own",
    [
        '[sbatch]\nqos = "a"\nmem = "8G"  # a guess\ncpus_per_task = 4',
        'sbatch.qos = "a"\nqos = "b"\nsbatch.mem = "8G"\nsbatch.cpus-per-task = 4\n',
        '[sbatch]\r\nqos = "a"\r\ncpus-per-task = 4\r\n',
    ],
)
def test_a_second_save_replaces_the_findings_and_keeps_the_users_lines(own):
    user_file().parent.mkdir(parents=True)
    user_file().write_text(f'account = "lab"  # ours\n{own}')
    found = {"sbatch": {"mem": False, "cpus-per-task": None}, "srun": {"network": False}}
    saved = save("gpu", found | {"partitions": {"gpu": {"usable_cpus": 56}}})
    assert (saved["sbatch"], saved["srun"]) == ({"qos": "a", "mem": False}, {"network": False})
    assert saving.profile_to_try("gpu").sbatch == {"qos": "a"}
    save("cpu", {"partitions": {"cpu": {"whole_nodes": True}}, "cluster": {"mpi": "pmix"}})
    saved = save("cpu", {"cluster": {"mpi": "site"}})
    assert (saved["sbatch"], saved["srun"], saved["cluster"]) == ({"qos": "a"}, {}, {"mpi": "site"})
    assert saved["partitions"] == {"gpu": {"usable_cpus": 56}, "cpu": {}}
    assert 'account = "lab"  # ours' in user_file().read_text()


@pytest.mark.parametrize(("encoding", "mode"), [("utf-8", 0o600), ("utf-16", 0o664)])
def test_a_saved_profile_keeps_its_permissions_and_its_text(encoding, mode):
    user_file().parent.mkdir(parents=True)
    user_file().write_text('setup = ["export TOKEN=é"]', encoding=encoding)
    user_file().chmod(mode)
    assert saving.profile_to_try("gpu").setup == ["export TOKEN=é"]
    assert save("gpu", {}) == {"setup": ["export TOKEN=é"], "partition": "gpu"}
    assert user_file().stat().st_mode & 0o777 == mode


def test_findings_go_into_an_inline_table():
    Path("hpcrl.toml").write_text(
        'sbatch = {qos = "a", mem = "8G"}\npartitions = {cpu = {usable_cpus = 4}}\n'
    )
    found = {"sbatch": {"mem": False, "requeue": False}, "partitions": {"gpu": {"usable_cpus": 56}}}
    saving.save(saving.with_findings("gpu", {}, found))
    assert load_profile().sbatch == {"qos": "a", "mem": False, "requeue": False}
    assert [table.usable_cpus for table in load_profile().partitions.values()] == [4, 56]
