"""Which Jobs a submission gets, and what a search's spare does about them."""

from pathlib import Path

import pytest
import yaml

from harness import PPO, ROOT, in_process
from hpcrl import InputError
from hpcrl.compat.loading import load_any
from k8s_adapter.names import Names
from k8s_adapter.spare import MAX_REPLACEMENTS, Spare

FLAGS = "--platform", "k8s", "--image", "a", "--volume-claim", "a", "--dry-run", "--no-check"


def jobs(run, command, *arguments, **sections):
    run.write(PPO, stop=dict(env_steps=256), **sections)
    printed = in_process(command, run.config_file, *FLAGS, *arguments).stdout
    return [one for one in yaml.safe_load_all(printed) if one["kind"] == "Job"]


def pod(job):
    return job["spec"]["template"]["spec"]


@pytest.mark.parametrize(
    ("arguments", "count", "has_token"),
    [
        (["--parallel", 2, "--sweep", "learner.nodes=1,2"], 2, True),
        (["--parallel", 9], 4, True),
        (["--runs-per-job", 2], 2, False),
        (["--runs-per-job", 2, "--parallel", 3], 1, False),
    ],
)
def test_no_more_runs_train_at_once_than_parallel_allows(run, arguments, count, has_token):
    found = jobs(run, "submit", "--seeds", "0-3", *arguments)
    assert [pod(job)["automountServiceAccountToken"] for job in found] == [has_token] * count


def test_the_gpu_resource_can_be_named_and_a_spare_takes_none(run):
    sections = dict(kubernetes=dict(gpus=1, gpu_resource="amd.com/gpu"))
    tune = dict(space={"algo.learning_rate": [0.1, 0.2]}, trials=2, parallel=2)
    found = jobs(run, "tune", "--runs-per-job", 2, tune=tune, **sections)
    assert [pod(job)["containers"][0]["resources"].get("limits") for job in found] == [
        {"amd.com/gpu": "1"},
        None,
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--runs-per-job", 2, "--sweep", "learner.nodes=1,2"], "gives a GPU to only one pod"),
        (["--parallel", 1, "--sweep", "kubernetes.coordinator.cpu=1,2"], "need the same settings"),
    ],
)
def test_runs_that_cannot_share_a_job_are_refused(run, arguments, message):
    with pytest.raises(InputError, match=message):
        jobs(run, "submit", *arguments)


def test_a_dijob_keeps_the_name_of_its_gpus():
    text = (ROOT / "tests/compat/foreign/dijob.yaml").read_text()
    Path("job.yml").write_text(text.replace("3Gi}}", "3Gi}, limits: {amd.com/gpu: 2}}"))
    learner = load_any(Path("job.yml")).kubernetes.pod("learner")
    assert (learner.gpus, learner.gpu_resource) == (2, "amd.com/gpu")


def test_a_search_cannot_vary_what_its_jobs_have_fixed(run):
    with pytest.raises(InputError, match=r"kubernetes\.learner\.env\.A"):
        jobs(run, "tune", tune=dict(space={"kubernetes.learner.env.A": ["1", "2"]}, trials=2))


def test_runs_of_one_job_have_workers_of_their_own():
    first, second = (Names("long-name-of-search-abcdef-0", "long-name-of-search-abcdef", id) for id in "ab")
    assert (first.run, second.run) == ("long-name-of-s-a", "long-name-of-s-b")
    assert first.workers != second.workers


class Cluster:
    """Has a search's one Job, its spare and its pods, as a test sets them."""

    def __init__(self):
        self.job = {"metadata": {"name": "a-0", "labels": {"hpcrl/packing": "a"}}, "status": {}}
        self.jobs, self.spares, self.pods, self.created = [], [{"metadata": {}}], [], 0
        self.spare = Spare(self, [self.job])

    def list(self, kind, labels):
        return self.pods if kind == "Pod" else self.spares if labels.endswith("spare") else self.jobs

    def create(self, job):
        self.created += 1

    def watch(self):
        """Returns whether the spare has ended, and how many Jobs it has created."""
        return any(self.spare.poll() for _ in range(200)), self.created


def test_a_spare_waits_for_the_pod_that_saves_and_gives_up_on_a_job_that_keeps_vanishing():
    cluster = Cluster()
    cluster.pods = [{"metadata": {}, "status": {"phase": "Running"}}]
    assert cluster.watch() == (False, 0)
    cluster.pods = []
    assert cluster.watch() == (True, MAX_REPLACEMENTS)


def test_a_spare_that_was_deleted_too_replaces_nothing():
    cluster = Cluster()
    cluster.spares = []
    assert cluster.watch() == (False, 0)


@pytest.mark.parametrize("ending", ["Failed", "Complete"])
def test_a_spare_does_not_replace_a_job_that_has_ended(ending):
    cluster = Cluster()
    cluster.jobs = [cluster.job | {"status": {"conditions": [{"type": ending, "status": "True"}]}}]
    assert cluster.watch() == (True, 0)
