import subprocess

import pytest

from harness import DQN, HPCRL, PPO, Terminal, hpcrl, toy, until


def test_debug_opens_pdb_where_the_env_raised_and_leaves_no_run(run, tmp_path):
    terminal = Terminal(*HPCRL, "debug", run.write(PPO, env=toy("Faulty", fault="raise")).config_file)
    assert "the simulator fell over" in terminal.expect("(Pdb) ")
    terminal.type("p self.steps * 42\n")
    terminal.expect("420")
    terminal.type("q\n")
    assert terminal.wait() == 1
    assert not (tmp_path / "runs").exists()


@pytest.mark.slow
def test_roles_started_by_hand_join_or_take_over_and_show_their_stacks(run):
    run.write(PPO, coordinator=dict(hang_seconds=4)).start().progressed()
    launched = run.role("collector-0")
    stand_in = subprocess.Popen([*HPCRL, "role", "collector-0", run.path])
    run.replaced(launched)
    before = run.status.env_steps
    run.until(lambda status: status.env_steps > before + 4000)  # more than was in flight, so it collects
    extra = subprocess.Popen([*HPCRL, "role", "collector-7", run.path])
    run.role("collector-7")
    stacks = hpcrl("debug", run.path, "--stacks").stdout.split("\n== ")[1:]
    assert sorted(part.split()[0] for part in stacks) == [
        "collector-0",
        "collector-7",
        "coordinator",
        "learner-0",
    ]
    assert "in train" in next(part for part in stacks if part.startswith("learner-0"))
    assert "There is no role 'chef'" in hpcrl("role", "chef", run.path, expect=2).stderr

    by_hand = run.role("collector-0")
    stand_in.terminate()
    assert stand_in.wait() == 0
    run.replaced(by_hand)  # the launcher's own is back
    run.command("stop")
    assert extra.wait() == 0
    assert run.status.restarts == 0


@pytest.mark.slow
def test_a_list_of_hosts_needs_no_scheduler(run):
    run.write(DQN, learner=dict(hosts=["there"]), cluster=dict(interface="lo")).start("--hosts", "here,there")
    run.until(lambda status: status.reason == "waiting for `hpcrl role learners-main RUN` on there")
    learner = subprocess.Popen([*HPCRL, "role", "learner", run.path])
    run.progressed()
    run.command("stop")
    assert learner.wait() == 0
    until(lambda: not run.processes())
    assert run.status.checkpoint_env_steps == run.status.env_steps
