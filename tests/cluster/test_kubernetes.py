"""On a real API server, kubelet and DNS."""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
import yaml

import hpcrl as library
from harness import DQN, KUHN, PPO, ROOT, TENSOR_PPO, Run, configured, hpcrl, toy, until
from hpcrl.placement.kubernetes import transform_for_kubernetes
from hpcrl.platforms.job.queue import Assignment
from hpcrl.results.standings import standings
from k8s_adapter.api import Api
from k8s_adapter.manifests import Manifests
from k8s_adapter.names import Names
from slurm import assert_continues, exports, shell, unsaved

pytestmark = pytest.mark.kubernetes

TESTBED = ROOT / "tests/testbed/k8s-testbed"
USER = 4321
SLOW = dict(env=toy("Slow"))


@pytest.fixture(scope="module", autouse=True)
def _cluster():
    shell(TESTBED, "down")
    shell(TESTBED, "up", env=os.environ | {"HPCRL_K8S_VENV": sys.prefix, "HPCRL_K8S_MOUNTS": str(ROOT)})
    with pytest.MonkeyPatch.context() as patch:
        for name, value in exports(TESTBED).items():
            patch.setenv(name, value.replace("$PATH", os.environ["PATH"]))
        yield
    shell(TESTBED, "down")


@pytest.fixture(autouse=True)
def _empty_namespace():
    yield
    print(shell("kubectl", "get", "pods"))
    shell("kubectl", "delete", "jobs,services", "-l", "app.kubernetes.io/name=hpcrl")
    shell("kubectl", "delete", "pods", "--all", "--now")


@pytest.fixture
def shared():
    """A run whose directory is on the claim."""
    with tempfile.TemporaryDirectory(dir=os.environ["HPCRL_K8S_SHARED"]) as folder:
        Path(folder).chmod(0o755)
        one = Run(Path(folder, "it's $(HOME) é"))
        yield one
        one.clean_up()


def flags():
    return ["--platform", "k8s", "--image", os.environ["HPCRL_K8S_IMAGE"], "--volume-claim", "hpcrl-shared"]


def pods(kind=None):
    """Those that have not ended, and are not being deleted."""
    found = Api(None).list(
        "Pod", f"hpcrl/kind={kind}" if kind else "", "status.phase!=Succeeded,status.phase!=Failed"
    )
    return sorted(pod["metadata"]["name"] for pod in found if "deletionTimestamp" not in pod["metadata"])


@pytest.mark.timeout(600)
def test_two_pods_of_two_ranks_learn_for_a_user_without_the_claim_or_root(run):
    home = Path(os.environ["HPCRL_K8S_SHARED"], "hpcrl")
    home.mkdir(exist_ok=True)
    home.chmod(0o1777)
    run.config_file.write_text((ROOT / "configs/cartpole_ppo.py").read_text())
    settings = [
        "learner.nodes=2",
        "learner.ranks_per_node=2",
        "collector.count=2",
        f"kubernetes.run_as_user={USER}",
    ]
    run.command("submit", *flags(), *(f"--set={one}" for one in [*settings, "name=2 é Poles!"]))
    roles = run.until(lambda status: len(status.roles) == 8 and status.updates > 0, 180).roles
    assert {role.name: role.port for role in roles if role.port} == {
        "coordinator": 22273, "learner-0": 22271, "learner-1": 22280, "learner-2": 22271, "learner-3": 22280,
    }  # fmt: skip
    assert len({role.host for role in roles}) == 6
    assert "reached stop.eval_return (475)" in run.command("wait").stdout
    status = run.status
    assert (len(status.weights_digests), len(set(status.weights_digests)), pods()) == (4, 1, [])
    assert "as rank 3 of 4" in run.command("logs", "learner-3").stdout
    assert "only mirrors a run" in run.command("eval", expect=2).stderr
    there = home / status.job_ids[0]
    assert (there.name.startswith("run-2-e-poles-"), (there / "status.json").stat().st_uid) == (True, USER)
    assert json.loads(hpcrl("eval", there, "--json").stdout)["mean_return"] > 350


@pytest.mark.timeout(600)
def test_a_run_outlives_its_pods_and_scales_stops_and_resumes_from_afar(run):
    run.write(PPO, learner=dict(nodes=2), checkpoint=dict(every_seconds=2), **SLOW).command(
        "submit", *flags()
    )
    for kind in "collector", "learner", "coordinator", None:
        before, victims = run.progressed(), pods(kind)[-1:] if kind else pods()
        shell("kubectl", "delete", "pod", "--wait=false", *victims)
        until(lambda: not {pod["metadata"]["name"] for pod in Api(None).list("Pod")} & set(victims))  # noqa: B023
        run.until(lambda status: status.restarts == before.restarts + (kind != "collector"), 180)  # noqa: B023
    assert "The learners were sent SIGTERM, and stopped" in run.command("logs", "coordinator").stdout

    run.command("scale", "--collectors", 2)
    run.role("collector-1")
    run.command("scale", "--collectors", 1)
    until(lambda: len(pods("collector")) == 1)
    run.progressed()
    run.command("stop")
    stopped = run.status
    assert (stopped.state, stopped.checkpoint_env_steps, pods()) == ("stopped", stopped.env_steps, [])
    assert "only mirrors a run" in run.command("resume", "--local", expect=2).stderr
    run.command("resume", "--set", f"stop.updates={stopped.updates + 4}", "--set", "kubernetes.cleanup=all")
    run.command("wait")
    assert (run.status.updates, run.status.restarts) == (stopped.updates + 4, stopped.restarts + 1)
    until(lambda: not Api(None).list("Pod"))


@pytest.mark.slurm
def test_a_run_stopped_on_slurm_resumes_with_its_replay(shared):
    shared.write(DQN, **SLOW).command("submit", "--partition", "cpu")
    shared.progressed()
    shared.command("stop")
    stopped = shared.status
    shutil.copytree(shared.path, "elsewhere")
    hpcrl("resume", "elsewhere", *flags())
    assert (
        "is not on the claim, and must be, as it has checkpoints"
        in hpcrl("wait", "elsewhere", expect=1).stderr
    )

    shared.command("resume", *flags(), "--set", f"stop.env_steps={stopped.env_steps + 640}")
    shared.command("wait")
    status = shared.status
    assert (status.replay_size, status.restarts) == (stopped.replay_size + 640, 1)
    shared.assert_one_curve()


def test_the_dry_run_can_be_applied(run):
    run.write(PPO, stop=dict(updates=2), **SLOW)
    text = run.command("submit", *flags(), "--dry-run", env=os.environ | {"KUBECONFIG": "/nowhere"}).stdout
    assert not run.path.exists()
    shell("kubectl", "apply", "--validate=strict", "-f", "-", input=text)
    name = list(yaml.safe_load_all(text))[-1]["metadata"]["name"]
    shell("kubectl", "wait", "--for=condition=Complete", f"job/{name}", "--timeout=120s")
    assert "completed at" in hpcrl("wait", Path(os.environ["HPCRL_K8S_SHARED"], "hpcrl", name)).stdout
    account = f"--as=system:serviceaccount:default:{name}"
    for verb, resource in ("get", "secrets"), ("patch", f"configmap/{name}"), ("create", "pods/exec"):
        assert (
            shell(
                "sh",
                "-c",
                f"kubectl auth can-i {verb} {resource.replace('/exec', ' --subresource=exec')} "
                f"{account} || true",
            )
            == "no"
        )


@pytest.mark.parametrize("gpus", [0, 2])
def test_every_manifest_passes_the_strict_dry_run(gpus):
    settings = dict(
        image="registry.example/team/hpcrl:1",
        volume_claim="hpcrl-shared",
        pull_secret="registry",
        run_as_user=USER,
        env=dict(THREADS=2),
        volumes=[dict(name="data", mountPath="/data", readOnly=True, emptyDir={})],
        collector=dict(cpu="500m", memory="1Gi"),
        learner=dict(
            cpu=3,
            node_selector=dict(type="gpu"),
            tolerations=[dict(key="nvidia.com/gpu", operator="Exists")],
            priority_class="high",
        ),
    )
    config = configured(
        PPO,
        learner=dict(nodes=2, ranks_per_node=4, gpus_per_rank=gpus),
        eval=dict(every_steps=1000),
        kubernetes=settings,
    )
    plan = transform_for_kubernetes(config, "strict")
    manifests = Manifests(config, plan, Names("strict"), "default", bad_nodes=["a"], suspect_nodes=["b", "c"])
    objects = manifests.of_run(b"", b"")
    for name, shares_pod in ("in-turn", False), ("packed", True):
        shared = Manifests(config, plan, Names(name, name), "default", True, shares_pod)
        objects += shared.of_packing(Assignment(Path("/runs"), name, 2), is_search=True)
    objects += [one for unit in plan.units() for one in manifests.of_unit(unit, "/run", 1, 1)]
    applied = shell(
        "kubectl",
        "apply",
        "--dry-run=server",
        "--validate=strict",
        "-f",
        "-",
        input=yaml.safe_dump_all(objects),
    )
    assert len(applied.splitlines()) == len(objects)
    (learners,) = [one for one in objects if one.get("spec", {}).get("completionMode")]
    resources = learners["spec"]["template"]["spec"]["containers"][0]["resources"]
    assert resources["requests"] == {"cpu": "3"} | ({"nvidia.com/gpu": "8"} if gpus else {})


def test_what_submit_refuses(run, tmp_path):
    run.write(PPO)
    shell("kubectl", "create", "serviceaccount", "guest")
    guest = yaml.safe_load(Path(os.environ["KUBECONFIG"]).read_text())
    guest["users"][0]["user"] = {"token": shell("kubectl", "create", "token", "guest")}
    (tmp_path / "guest").write_text(yaml.safe_dump(guest))
    for arguments, kubeconfig, message in [
        ([], "/nowhere", "There is no kubeconfig at /nowhere"),
        ([], tmp_path / "guest", "is forbidden"),
        (["--volume-claim", "typo"], None, "no claim typo in namespace default, which has: hpcrl-shared"),
        (["--set", "kubernetes.learner.priority_class=gold"], None, "no PriorityClass with name gold"),
        (["--set", "kubernetes.tolerations=[{'kye': 1}]"], None, "unknown field"),
        (["--partition", "gpu"], None, "Leave one kind out"),
    ]:
        environment = os.environ | ({"KUBECONFIG": str(kubeconfig)} if kubeconfig else {})
        assert (
            message
            in run.command("submit", *flags(), "--no-check", *arguments, expect=2, env=environment).stderr
        )
        assert not run.path.exists()
    assert not Api(None).list("Job")


@pytest.mark.parametrize(
    ("setting", "state", "cause"),
    [
        (
            "kubernetes.coordinator.image=localhost/absent:1",
            "pending",
            "the image localhost/absent:1 cannot be pulled",
        ),
        ("learner.gpus_per_rank=1", "running", "Insufficient nvidia.com/gpu"),
        ("kubernetes.python=absent", "failed", "executable file not found"),
    ],
)
def test_status_names_why_a_pod_does_not_start(run, setting, state, cause):
    run.write(PPO).command("submit", *flags(), "--no-check", "--set", setting)
    run.until(lambda status: cause in status.reason and status.state == state)
    run.command("stop")
    assert not pods()


def test_a_league_of_two_groups(shared):
    settings = dict(matchmaker="exploiters", roles=["main", "main_exploiter"], groups=2, period_steps=2048)
    shared.write(KUHN, league=settings, stop=dict(env_steps=4096)).command("submit", *flags(), "--no-check")
    shared.command("wait")
    table = standings(shared.dir)
    assert [player["name"] for player in table["players"]] == ["main", "main_exploiter", "main-1", "main-2"]
    assert (table["periods"], pods()) == (4, [])
    assert any(payoff["matches"] for payoff in table["payoffs"] if payoff["player"] == "main_exploiter")


def gate_of(run):
    """The file for which `Paid` waits, and its path in a pod."""
    gate = Path(run.path.parent, "gate")
    return gate, str(Path("/hpcrl/claim", gate.relative_to(os.environ["HPCRL_K8S_SHARED"])))


def has_token(pod):
    return "serviceaccount" in str(Api(None).get("Pod", pod)["spec"]["containers"][0]["volumeMounts"])


def saved(folder, restarts):
    """The status of the one run that trains, once both its learners have made a checkpoint."""

    def check():
        running = [one for one in library.status(folder) if one.state == "running"]
        assert len(running) <= 1
        for one in running:
            if one.restarts == restarts and one.checkpoint_env_steps and len(one.weights_digests) == 2:
                return len(one.roles) >= 4 and one
        return None

    return until(check, 180)


def replace_coordinator(folder):
    """Kills the coordinator in its pod. Returns the status of its run once another trains it there."""
    before, (pod,) = saved(folder, 0), pods("coordinator")
    assert len({role.host for role in before.roles}) == 4
    assert [has_token(one) for one in [pod, *pods("learner"), *pods("collector")]] == [True] + [False] * 3
    (pid,) = [role.pid for role in before.roles if role.kind == "coordinator"]
    shell("kubectl", "exec", pod, "--", "sh", "-c", f"kill -KILL {pid}")
    after = saved(folder, 1)
    assert len(Api(None).list("Pod", "hpcrl/kind=learner")) == 2  # the earlier ones hold nothing any more
    assert "Starting another" in after.incidents[0].text
    assert (after.run_dir, pods("coordinator")) == (before.run_dir, [pod])
    return after


TWO_PODS = dict(learner=dict(nodes=2), stop=dict(env_steps=1152), checkpoint=dict(every_seconds=1))


@pytest.mark.timeout(500)
def test_the_runs_of_a_sweep_take_turns_in_one_job_with_pods_of_their_own(shared):
    gate, in_pod = gate_of(shared)
    shared.write(PPO, env=toy("Paid", gate=in_pod), kubernetes=dict(env=dict(ANY="1")), **TWO_PODS)
    shared.command("submit", *flags(), "--no-check", "--seeds", "0-1", "--parallel", 1)
    hpcrl("scale", replace_coordinator(shared.path).run_dir, "--collectors", 2)
    until(lambda: len(pods("collector")) == 2)
    gate.touch()
    shared.command("wait")
    statuses = library.status(shared.path)
    assert [(one.state, one.restarts) for one in statuses] == [("completed", 1), ("completed", 0)]
    left = [
        one["metadata"]["name"] for kind in ("Job", "Service") for one in Api(None).list(kind, "hpcrl/run")
    ]
    assert [left] * 2 == [one.job_ids for one in statuses]


@pytest.mark.timeout(600)
def test_a_search_of_two_learner_pods_outlives_its_coordinator_and_its_only_job(shared):
    gate, in_pod = gate_of(shared)
    tune = dict(space={"env.kwargs.reward": [1, 2]}, trials=2, parallel=1)
    shared.write(PPO, env=toy("Paid", gate=in_pod), tune=tune, kubernetes=dict(cleanup="all"), **TWO_PODS)
    shared.command("tune", *flags(), "--no-check")
    (job,) = replace_coordinator(shared.path).job_ids
    shell("kubectl", "delete", "job", job)
    until(lambda: "spare replaces it" in library.status(shared.path)[0].reason)
    gate.touch()
    assert "train/return 8: env.kwargs.reward=2" in shared.command("wait").stdout
    trials = [(one.trial.number, one.state, one.restarts) for one in library.status(shared.path)]
    assert trials == [(0, "completed", 2), (1, "completed", 0)]
    until(lambda: not Api(None).list("Job"))


@pytest.mark.parametrize("way", ["hpcrl", "kubectl"])
def test_a_search_ends_for_good_with_its_spare(shared, way):
    pending = dict(coordinator=dict(node_selector=dict(type="absent")))
    shared.write(
        PPO, tune=dict(space={"algo.learning_rate": [0.1, 0.2]}, trials=2), kubernetes=pending, **TWO_PODS
    )
    shared.command("tune", *flags(), "--no-check")
    if way == "hpcrl":
        shared.command("stop")
    else:
        shell("kubectl", "delete", "job", "-l", "hpcrl/packing")
    assert ({one.state for one in library.status(shared.path)}, Api(None).list("Job")) == ({"stopped"}, [])


@pytest.mark.timeout(400)
def test_a_packed_search_goes_on_after_its_pod_is_deleted_and_must_be_on_the_claim(shared, run):
    gate, in_pod = gate_of(shared)
    tune = dict(space={"env.kwargs.reward": [1, 2, 3]}, trials=3, parallel=2, scheduler="asha")
    for one in run, shared:
        one.write(PPO, env=toy("Paid", gate=in_pod), stop=dict(env_steps=1152), tune=tune)
        one.command("tune", *flags(), "--runs-per-job", 2, "--no-check")
    until(lambda: any((one.checkpoint_env_steps or 0) > 128 for one in library.status(shared.path)))
    assert "is not on the claim" in until(
        lambda: (one := library.status(run.path)[0]).state == "failed" and one.reason
    )
    (pod,) = pods("coordinator")
    assert not has_token(pod)
    shell("kubectl", "delete", "pod", pod)
    gate.touch()
    assert "train/return 12: env.kwargs.reward=3" in shared.command("wait").stdout
    statuses = library.status(shared.path)
    assert ([one.state for one in statuses], pods()) == (["completed"] * 3, [])
    assert any(one.restarts for one in statuses)


def apply(*objects):
    shell("kubectl", "create", "-f", "-", input=yaml.safe_dump_all(objects))


def thing(kind, name, **body):
    return {"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, **body}


def test_a_quota_and_a_root_owned_claim_for_one_node(run, request):
    folder = Path(tempfile.mkdtemp(dir=os.environ["HPCRL_K8S_SHARED"]))
    request.addfinalizer(lambda: shell("kubectl", "delete", "quota", "few"))
    node = {"key": "kubernetes.io/hostname", "operator": "In", "values": ["testbed"]}
    size, once = {"storage": "1Gi"}, {"accessModes": ["ReadWriteOnce"]}
    where = {
        "local": {"path": str(folder)},
        "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [node]}]}},
    }
    apply(
        thing("PersistentVolume", "disk", spec=once | where | {"capacity": size}),
        thing(
            "PersistentVolumeClaim",
            "disk",
            spec=once | {"resources": {"requests": size}, "volumeName": "disk"},
        ),
        thing("ResourceQuota", "few", spec={"hard": {"pods": 2}}),
    )
    run.write(PPO, kubernetes=dict(run_as_user=USER, fs_group=USER), **SLOW)
    assert "will share one node" in run.command("submit", *flags(), "--volume-claim", "disk").stderr
    run.until(lambda status: "exceeded quota" in status.reason and status.state == "running")
    shell("kubectl", "patch", "quota", "few", "--patch", '{"spec": {"hard": {"pods": "3"}}}')
    assert "exceeded quota" in run.progressed().incidents[0].text
    workers = Api(None).list("Pod", "hpcrl/kind in (learner, collector)")
    assert ["testbed" in str(pod["spec"]["affinity"]) for pod in workers] == [True, True]


@pytest.mark.timeout(400)
def test_a_drain_and_then_a_lost_coordinators_node(shared, request):
    request.addfinalizer(lambda: shell("kubectl", "uncordon", "testbed"))
    request.addfinalizer(lambda: shell("kubectl", "delete", "node", "lost", "--ignore-not-found"))
    shared.write(DQN, checkpoint=dict(every_seconds=3600), **SLOW).command("submit", *flags())
    steps = unsaved(shared)
    shell("kubectl", "drain", "testbed", "--delete-emptydir-data", "--timeout=100s")  # without --force

    # The next coordinator lands on a node with no kubelet, so its pod stays Terminating for ever.
    (stranded,) = until(lambda: pods("coordinator"))
    apply(thing("Node", "lost"), thing("Binding", stranded, target={"kind": "Node", "name": "lost"}))
    shell("kubectl", "uncordon", "testbed")
    shell("kubectl", "delete", "pod", stranded, "--wait=false")  # as Kubernetes does after five minutes
    assert_continues(shared, 1, steps)
    assert "deletionTimestamp" in Api(None).get("Pod", stranded)["metadata"]
    shell("kubectl", "delete", "pod", stranded, "--force")


@pytest.mark.timeout(600)
def test_learner_pods_step_tensor_envs_without_collectors(shared):
    shared.write(TENSOR_PPO, learner=dict(nodes=2), stop=dict(updates=800)).command("submit", *flags())
    shared.command("wait")
    status = shared.status
    assert (status.updates, len(set(status.weights_digests)), status.train_return > 0.6) == (800, 1, True)
