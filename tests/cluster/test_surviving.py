import pytest

import harness
from harness import KUHN, toy, until
from hpcrl.league.storage import read_league
from hpcrl.platforms.slurm import calls
from hpcrl.platforms.slurm.launcher import SlurmLauncher
from hpcrl.store.record import Record
from slurm import TESTBED, assert_continues, kill, occupy, queue, shell, unsaved

DQN = harness.DQN | dict(env=toy("Slow"))
# Checkpoints are rare, so that only a save on the signal can account for the last steps.
RARE = dict(every_seconds=3600)
TWO_NODES = dict(nodes=2, gpus_per_rank=0)


@pytest.mark.parametrize(
    ("partition", "flags"),
    [("gpu", []), ("grace", []), ("gpu", ["--sbatch", "no-requeue"])],
    ids=["at once", "with grace time", "without requeue"],
)
def test_preemption(run, partition, flags):
    run.write(DQN, learner=TWO_NODES, checkpoint=RARE).command("submit", "-p", partition, *flags)
    steps, (job,) = unsaved(run), run.status.job_ids
    urgent = occupy("gpu2")
    until(lambda: f"{urgent} RUNNING wrap" in queue(), 60)  # well within the grace time
    assert run.until(lambda status: status.state == "pending").roles == []
    shell("scancel", urgent)
    assert_continues(run, 1, steps)
    assert (run.status.job_ids == [job]) == (not flags)


def test_a_team_on_two_ranks_is_preempted_and_goes_on(run):
    spread = dict(factory=None, id="PettingZoo/mpe/simple_spread-v4")
    run.write(harness.ALGORITHMS["qmix"], env=spread, learner=TWO_NODES, checkpoint=RARE)
    run.command("submit", "-p", "gpu")
    steps, urgent = unsaved(run), occupy("gpu2")
    run.until(lambda status: status.state == "pending" and f"{urgent} RUNNING wrap" in queue())
    shell("scancel", urgent)
    assert_continues(run, 1, steps)
    digests = run.status.weights_digests
    assert (len(digests), len(set(digests))) == (2, 1)


def test_the_wall_limit(run):
    run.write(DQN, checkpoint=RARE).command("submit", "--time", "1m")
    unsaved(run)
    steps = run.until(lambda status: status.state == "pending").env_steps
    assert_continues(run, 1, steps)
    assert "after the wall limit" in run.log("job")


def test_where_requeue_is_refused_a_successor_follows_the_warning(run):
    run.write(DQN, checkpoint=RARE).command("submit", "--sbatch", "no-requeue")
    steps, (job,) = unsaved(run), run.status.job_ids
    shell("scancel", "--batch", "--signal=USR2", job)
    assert_continues(run, 1, steps)
    assert run.status.job_ids != [job]


def test_a_run_is_requeued_any_number_of_times_while_it_progresses(run):
    run.write(DQN, checkpoint=RARE, coordinator=dict(max_fruitless_starts=2)).command("submit")
    for restarts in range(1, 5):
        steps = unsaved(run)
        shell("scancel", "--batch", "--signal=USR2", run.status.job_ids[0])
        assert_continues(run, restarts, steps)


@pytest.mark.parametrize("node", ["gpu1", "gpu2"], ids=["the coordinator's", "another"])
def test_a_dead_node(run, node):
    run.write(DQN, learner=TWO_NODES).command("submit", "-p", "gpu")
    steps = run.progressed().checkpoint_env_steps
    shell(TESTBED, "kill-node", node)
    run.until(lambda status: status.state == "pending")
    shell(TESTBED, "revive-node", node)
    assert_continues(run, 1, steps)


def test_a_node_that_is_cut_off_for_long_is_not_a_crash_loop(run):
    """As a dead node looks until Slurm notices, which by default takes five minutes."""
    run.write(DQN, learner=TWO_NODES, coordinator=dict(hang_seconds=4, max_fruitless_starts=2))
    run.command("submit", "-p", "gpu")
    steps = run.progressed().checkpoint_env_steps
    shell(TESTBED, "cut", "gpu1", "gpu2")
    try:
        run.until(lambda _: run.log("coordinator").count("Starting learners-main") == 4)
    finally:
        shell(TESTBED, "mend", "gpu1", "gpu2")
    assert_continues(run, 1, steps)


def test_dead_and_hung_roles_are_replaced_within_the_allocation(run):
    run.write(DQN, learner=TWO_NODES, coordinator=dict(hang_seconds=5)).command("submit", "-p", "gpu")
    run.progressed()
    kill(collector := run.role("collector-0"), "STOP")
    run.replaced(collector)
    faults = [("learner-1", "KILL"), ("learner-1", "STOP"), ("coordinator", "KILL"), ("coordinator", "STOP")]
    for restarts, (name, signal) in enumerate(faults, 1):
        steps = run.progressed().checkpoint_env_steps
        kill(run.role(name), signal)
        assert_continues(run, restarts, steps)
    assert "Restarts=0" in shell("scontrol", "show", "job", run.status.job_ids[0])
    assert len(shell("squeue", "--steps", "--noheader").splitlines()) == 3  # batch, learners, collector


def test_leftover_steps_are_killed_without_the_option_that_can_drain_a_node(run, monkeypatch):
    run.write(DQN).command("submit", "--sbatch", "hold")
    step = "srun --overlap --job-name={} bash -c 'trap \"\" TERM; sleep 600' &"
    script = " ".join([step.format(f"hpcrl-{run.dir.identity().id}-old"), step.format("own"), "wait"])
    job = shell("sbatch", "--parsable", "--output=/dev/null", "--wrap", script)

    def steps():
        return sorted(shell("squeue", "--steps", "--noheader", f"--jobs={job}", "--format=%j").split())

    until(lambda: len(steps()) == 3)
    made, original = [], calls.run
    monkeypatch.setattr(calls, "run", lambda *words, **rest: made.append(words) or original(*words, **rest))
    SlurmLauncher(run.dir, job, None).clear(Record())
    until(lambda: steps() == ["batch", "own"])
    assert [words for words in made if words[0] == "scancel"] in [[("scancel", f"{job}.{n}")] for n in (0, 1)]


def test_a_crash_loop_ends_as_failed(run):
    run.write(DQN, checkpoint=RARE, coordinator=dict(max_fruitless_starts=2)).command("submit")
    first = run.role("learner-0")
    kill(first)
    run.replaced(first)
    kill(run.role("learner-0"))
    assert "started 2 times without reaching a new checkpoint" in run.command("wait", expect=1).stderr
    assert queue() == []


@pytest.mark.parametrize("how", ["scancel", "hpcrl stop"])
def test_ending_a_running_run_saves_and_it_never_comes_back(run, how):
    run.write(DQN, learner=TWO_NODES, collector=dict(count=2), checkpoint=RARE)
    run.command("submit", "-p", "gpu", "--collector-partition", "cpu")
    steps = unsaved(run)
    if how == "scancel":
        shell("scancel", run.status.job_ids[0])
        until(lambda: not queue())
    else:
        run.command("stop")
    assert queue() == run.processes() == []
    assert run.status.state == "stopped"
    assert run.status.checkpoint_env_steps >= steps

    run.command("resume", "--set", "learner.nodes=1")
    assert_continues(run, 1, steps)
    assert len(run.status.job_ids) == 2


@pytest.mark.parametrize("how", ["scancel", "hpcrl stop"])
def test_ending_a_pending_run_leaves_an_empty_queue(run, how):
    run.write(DQN).command("submit", "--sbatch", "begin=now+1hour", "--collector-partition", "cpu")
    assert (run.status.state, run.status.reason) == ("pending", "BeginTime")
    shell("scancel", run.status.job_ids[0]) if how == "scancel" else run.command("stop")
    assert queue() == []
    assert run.status.state == "stopped"


def test_elastic_collectors_come_go_and_scale_without_a_restart_of_the_learners(run):
    blocker = occupy("cpu1", "cpu2")
    run.write(DQN, coordinator=dict(hang_seconds=5), learner=dict(gpus_per_rank=0))
    run.command("submit", "-p", "gpu", "--collector-partition", "cpu")
    run.until(lambda status: status.reason == "waiting for collectors" and len(status.job_ids) == 2)
    shell("scancel", blocker)
    run.progressed()
    learner, collector = run.role("learner-0"), run.role("collector-0")

    urgent = occupy(collector.host)
    run.replaced(collector)
    run.progressed()
    shell("scancel", urgent)
    kill(collector := run.role("collector-0"), "STOP")
    run.replaced(collector)

    run.command("scale", "--collectors", 2)
    run.role("collector-1")
    run.command("scale", "--collectors", 1)
    until(lambda: len(queue()) == 2)
    assert run.progressed().restarts == 0
    assert run.role("learner-0") == learner


def test_elastic_collectors_outlast_a_requeue_but_not_a_run_that_is_cancelled_while_pending(run):
    run.write(DQN, learner=TWO_NODES).command("submit", "-p", "gpu", "--collector-partition", "cpu")
    steps, jobs = run.progressed().checkpoint_env_steps, run.until(lambda s: len(s.job_ids) == 2).job_ids
    shell("scontrol", "requeue", jobs[0])
    assert_continues(run, 1, steps)
    assert run.status.job_ids == jobs

    urgent = occupy("gpu1")
    until(lambda: any(line.startswith(f"{jobs[0]} PENDING") for line in queue()))
    shell("scancel", jobs[0], urgent)
    until(lambda: not queue())
    assert run.status.state == "stopped"


def test_a_league_of_three_groups_is_preempted_and_goes_on_whole(run):
    settings = dict(
        matchmaker="exploiters",
        roles=["main", "main_exploiter", "league_exploiter"],
        groups=3,
        period_steps=2048,
    )
    run.write(KUHN, league=settings, learner=dict(cpus=1, gpus_per_rank=0), collector=dict(nodes=1))
    run.command("submit", "--partition", "gpu", "--no-check")
    run.until(
        lambda status: (
            status.state == "running"
            and min(one.periods for one in read_league(run.dir.league).learners) >= 2
        ),
        200,
    )
    intruder = occupy("gpu1")
    run.until(lambda status: status.state == "pending" and not run.processes())
    before = read_league(run.dir.league)
    shell("scancel", intruder)
    run.until(lambda status: [group.restarts for group in status.groups] == [1, 1, 1], 200)
    run.until(lambda status: read_league(run.dir.league).finished >= before.finished + 3)
    run.command("stop")
    after = read_league(run.dir.league)
    assert [group.player for group in run.status.groups] == settings["roles"]
    assert list(after.players)[: len(before.players)] == list(before.players)
    assert len(before.frozen) >= 2
    assert any(before.payoff(one, other).matches for one in before.frozen for other in before.frozen)
    assert all(
        after.payoff(one, other) == before.payoff(one, other)
        for one in before.frozen
        for other in before.frozen
    )


def test_tensor_envs_on_two_nodes_go_on_after_a_requeue(run):
    run.write(harness.TENSOR_PPO, learner=TWO_NODES, checkpoint=RARE).command("submit")
    steps = unsaved(run)
    shell("scancel", "--batch", "--signal=USR2", run.status.job_ids[0])
    status = run.until(lambda status: status.restarts == 1 and status.state == "running")
    assert status.checkpoint_env_steps >= steps
    assert len({role.host for role in status.roles if role.kind == "learner"}) == 2
    run.until(lambda later: later.env_steps > status.env_steps and later.train_return > 0.8)
