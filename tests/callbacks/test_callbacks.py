import contextlib
import itertools
import os
import shutil
import signal

import numpy as np
import psutil
import pytest

import hpcrl as library
from builders import collector_for, lease_of
from harness import DQN, KUHN, PPO, ROOT, configured, serial, until
from hpcrl import InputError, RunError
from hpcrl.checks.env import try_controllers
from hpcrl.comm.messages import Settings
from toy_research import Counter, FromElsewhere, Graded, Scripted

GRADED = PPO | dict(env=dict(factory="toy_research:Graded", log_episode=["level", "goal"]))
COUNTED = GRADED | dict(callbacks=["toy_research:Counter"])


def scripted(**lines):
    return [dict(name=Scripted, kwargs=lines)]


def last(kind="train", run_dir="run"):
    return library.metrics(run_dir, kind)[-1]


def resume(**overrides):
    return library.resume(
        "run", overrides={key.replace("__", "."): one for key, one in overrides.items()}, check=False
    )


def test_each_event_is_heard_once_across_resumes_even_in_mid_iteration():
    serial(COUNTED, eval=dict(every_steps=256, episodes=1), stop=dict(updates=10))  # half of the third
    assert last()["iterations"] == 2
    resume(stop__updates=None, stop__env_steps=1024)
    resume(stop__env_steps=1280)
    assert (last()["iterations"], last()["starts"], last()["episodes"]) == (10, 1, 1280 / 4)
    evaluations = library.metrics("run", "eval")
    assert [row["evaluations"] for row in evaluations] == list(range(1, len(evaluations) + 1))
    assert all(row["doubled"] == 2 * row["return"] and row["episode/level"] == 0 for row in evaluations)
    assert last()["episode/level"] >= 108  # even the first episodes of the new envs


def test_a_set_key_takes_effect_at_once_and_lasts_until_resume_sets_it():
    line = "run.set('algo.learning_rate', run.get('algo.learning_rate') / 2)"
    rate = dict(start=0.01, end=0, steps=256)
    serial(PPO, algo=dict(learning_rate=rate), callbacks=scripted(at_128=line), stop=dict(env_steps=256))
    assert [row["learning_rate"] for row in library.metrics("run")] == pytest.approx([0.01, 0.0025])
    resume(stop__env_steps=384)
    assert last()["learning_rate"] == pytest.approx(0.0025)
    resume(stop__env_steps=512, algo__learning_rate=0.003)
    assert last()["learning_rate"] == pytest.approx(0.003)


def test_a_callback_stops_the_run_at_that_iteration_and_a_new_budget_lets_it_go_on():
    status = serial(PPO, callbacks=scripted(at_256="run.stop('enough'); run.log(last=1)"))
    assert (status.state, status.reason) == ("completed", "stopped by a callback: enough")
    assert (status.env_steps, status.checkpoint_env_steps, last()["last"]) == (256, 256, 1)
    assert resume(stop__env_steps=512).env_steps == 512


def test_state_has_one_form_before_and_after_a_restart():
    store = "import numpy; run.state.update(best=float('-inf'), seen=(numpy.int64(1), numpy.ones(1)))"
    read = "assert run.state == dict(best=float('-inf'), seen=[1, [1.0]]); run.log(read=run.episodes)"
    serial(GRADED, callbacks=scripted(at_128=store, at_256=read, at_384=read), stop=dict(env_steps=256))
    resume(stop__env_steps=384)
    assert [row.get("read") for row in library.metrics("run")] == [None, 32, 32]


@pytest.mark.parametrize(
    ("line", "text"),
    [
        ("1 / 0", r"(?s)in on_iteration.*ZeroDivisionError.*Scripted.on_iteration"),
        ("raise OSError(5, 'not the site')", "not the site"),
        ("exit(0)", "SystemExit"),
        ("run.state[1] = 2", r"str\(1\)"),
        ("run.state['a'] = set()", "cannot hold"),
        ("run.state['a'] = 'x' * 300_000", "256 KiB"),
        ("run.log(loss=1)", "logs 'loss' itself"),
        ("run.log(word='a')", "must be a number"),
        ("run.set('learning_rate', 1)", "only keys of algo"),
        ("run.set('algo.lr', 1)", "Did you mean algo.learning_rate"),
        ("run.set('algo.clip', -1.0)", "greater than 0"),
        ("run.set('algo.batch_steps', 256)", "size of batches"),
        ("run.set('algo.optimizer', 'adamw')", "cannot change in mid-run"),
    ],
)
def test_a_callbacks_mistake_fails_the_run(line, text):
    with pytest.raises(RunError, match=text):
        serial(PPO, callbacks=scripted(at_128=line), stop=dict(env_steps=512))
    assert (library.status("run").state, "hpcrl/callbacks" in library.status("run").reason) == (
        "failed",
        False,
    )


@pytest.mark.parametrize(
    ("entry", "text"),
    [
        (Counter(), "Give the class itself"),
        (Graded, "subclass of hpcrl.Callback"),
        (FromElsewhere, "_on_step, which would never be called"),
        (dict(name=Counter, kwargs=dict(a=1)), "cannot be built"),
    ],
)
def test_a_bad_callback_is_refused_before_the_run(entry, text):
    with pytest.raises(InputError, match=text):
        try_controllers(configured(PPO, callbacks=[entry]))


def test_the_attributes_that_a_callback_changes_last_through_a_restart_with_their_types():
    imports = "import numpy, random, torch; from collections import Counter, defaultdict, deque"
    values = (
        "[1.5, None, {2: (3, 'a')}, {4}, deque([5], 2), defaultdict(Counter, a=Counter('b')), "
        "numpy.ones(2, 'int8'), torch.tensor(6)]"
    )
    store = f"{imports}; self.a = {values}; self.b = numpy.random.default_rng(0), random.Random(0)"
    draw = "run.log(drawn=self.b[0].random() + self.b[1].random())"
    callbacks = scripted(
        at_128=store, at_256=draw, at_384=f"{imports}; assert repr(self.a) == repr({values}); {draw}"
    )
    serial(PPO, "whole", callbacks=callbacks, stop=dict(env_steps=384))
    serial(PPO, callbacks=callbacks, stop=dict(env_steps=256))
    resume(
        stop__env_steps=384,
        callbacks=["hpcrl:Callback", *configured(PPO, callbacks=callbacks).model_dump()["callbacks"]],
    )
    assert last()["drawn"] == last(run_dir="whole")["drawn"]


@pytest.mark.parametrize(
    ("line", "text"),
    [
        ("self.a = [print]", r"Scripted\.a is saved as JSON, which cannot hold"),
        ("self.is_open = True; self.file = print", "set it to None there"),
    ],
)
def test_attributes_that_a_restart_could_not_bring_back_are_refused(line, text):
    with pytest.raises(RunError, match=text):
        serial(PPO, callbacks=scripted(at_128=line), stop=dict(env_steps=256))


def test_a_run_that_a_callback_stops_is_evaluated_and_retested_where_it_ends():
    serial(PPO, callbacks=scripted(at_384="run.stop()"), eval=dict(every_steps=256, episodes=1))
    assert [row["env_steps"] for row in library.metrics("run", "eval")] == [256, 384]
    assert last("retest")["env_steps"] == 384


def test_a_league_takes_callbacks():
    serial(KUHN, callbacks=scripted(at_384="run.log(seen=1); run.stop()"))
    assert (last()["seen"], last()["env_steps"]) == (1, 384)
    with pytest.raises(InputError, match="nor a wrapper has an attribute 'a'"):
        serial(KUHN, "other", callbacks=scripted(at_128="run.set_env(a=1)"))


def episode_means(collector, revision, env):
    stats = collector.fill(lease_of(4, settings=Settings(revision, env=env)))[1].means()
    return stats["episode/level"], stats["episode/goal"]


@pytest.mark.parametrize(
    "sections",
    [
        dict(env=dict(wrappers=["gymnasium.wrappers:RecordEpisodeStatistics"])),
        dict(collector=dict(workers=2)),
        dict(env=dict(factory="toy_research:graded_vector", kwargs=dict(kind="SyncVectorEnv"))),
        dict(env=dict(factory="toy_research:graded_vector", kwargs=dict(kind="AsyncVectorEnv"))),
    ],
)
def test_attributes_reach_every_kind_of_env_in_order_and_roll_back(sections):
    collector = collector_for(configured(GRADED, **sections))
    try:
        assert episode_means(collector, 2, '{"level": 5, "goal": [1, 2]}') == (5, 3)
        assert episode_means(collector, 1, '{"level": 4}') == (5, 3)  # a late lease
        collector.discard()
        collector.version = 0
        assert episode_means(collector, 0, "{}") == (0, 0)
        with pytest.raises(InputError, match="has an attribute 'levle'"):
            episode_means(collector, 1, '{"levle": 1}')
    finally:
        collector.envs.close()


def test_a_set_key_reaches_exploration():
    collector = collector_for(configured(DQN, env=GRADED["env"] | dict(id=None)))
    greedy = Settings(1, algo='{"epsilon.start": 0.0, "epsilon.end": 0.0}')
    for settings, pairs in (Settings(), 4), (greedy, 2), (greedy, 2):
        unrolls = collector.fill(lease_of(4, settings=settings))[0]
        rows, times = divmod(np.arange(4 * 12), 12)
        seen = unrolls.observations(rows, times + 4)["observation"][:, 0]
        assert len(set(zip(seen, unrolls.steps["action"][rows, times + 4], strict=True))) == pairs


def test_a_deterministic_run_with_callbacks_equals_its_serial_twin(run):
    callbacks = [
        *COUNTED["callbacks"],
        dict(name="toy_research:Scripted", kwargs=dict(at_256="run.set_env(pay=5.0)")),
    ]
    sections = dict(
        deterministic=True, collector=dict(count=2), stop=dict(env_steps=1024), callbacks=callbacks
    )
    run.write(COUNTED, **sections).command("run", "--no-check")
    twin = serial(COUNTED, **sections)
    assert (run.status.weights_digests, run.rows("train")[-1]["iterations"]) == (twin.weights_digests, 8)
    assert (
        serial(COUNTED, "unpaid", **sections | dict(callbacks=callbacks[:1])).weights_digests
        != twin.weights_digests
    )


def test_the_curriculum_example_reaches_its_last_level():
    status = library.run(ROOT / "examples/curriculum.py", run_dir="run", serial=True, check=False)
    assert (status.reason, last()["level"]) == ("stopped by a callback: solved the last level", 12)


@pytest.mark.slow
def test_on_two_ranks_the_curriculum_goes_on_from_its_level_after_each_kind_of_kill(run):
    shutil.copy(ROOT / "examples/curriculum.py", run.config_file)
    settings = [
        "learner.ranks_per_node=2",
        "checkpoint.every_seconds=1",
        "eval.every_steps=none",
        "stop.env_steps=none",
    ]
    arguments = [word for setting in settings for word in ("--set", setting)]

    def saved_level():
        status = run.progressed()
        return max(
            (
                row.get("level", 0)
                for row in run.rows("train")
                if row["env_steps"] <= status.checkpoint_env_steps
            ),
            default=0,
        )

    run.start(*arguments)
    until(lambda: saved_level() >= 3)
    os.kill(run.role("learner-1").pid, signal.SIGKILL)
    run.until(lambda status: status.restarts == 1)
    run.progressed()
    for process in [run.process, *run.processes()]:
        with contextlib.suppress(psutil.Error):
            process.kill()
    run.process.wait()
    run.start(*arguments).until(lambda status: status.restarts == 2)
    run.progressed()
    run.command("scale", "--collectors", 2)
    run.role("collector-1")
    os.kill(run.role("collector-0").pid, signal.SIGKILL)
    until(lambda: saved_level() == 12)
    run.command("stop")
    rows = [row for row in run.rows("train") if "episode/level" in row and "level" in row]
    assert [row["level"] for row in rows] == sorted(row["level"] for row in rows)
    # An env that had lost its level would have 12 doors, and a curriculum that began again would have 1.
    for earlier, row in itertools.pairwise(rows):
        assert earlier["episode/level"] - 1 <= row["episode/level"] <= row["level"]
    run.assert_one_curve()
