"""A tensor env's curriculum goes into checkpoints, and its first episodes are staggered in training."""

import numpy as np
import pytest
import torch

import hpcrl as library
from builders import device_source
from harness import PPO, TENSOR_PPO, configured, serial
from hpcrl import InputError
from hpcrl.checks.env import try_env
from hpcrl.envs import state as env_state
from hpcrl.envs.state import EnvState
from hpcrl.roles.envs import make_run_envs
from hpcrl.rollout.actors import RandomActor
from hpcrl.rollout.episodes import play_episodes
from hpcrl.rollout.unrolls import Rollout
from hpcrl.store.checkpoints import Checkpoints
from hpcrl.store.rundir import RunDir
from toy_simulators import Course, Timer

COURSE = dict(factory="toy_simulators:Course")
TIMER = dict(factory="toy_simulators:Timer")


def made(count=2, **env):
    return make_run_envs(configured(TENSOR_PPO, env=COURSE | env), count)


def saved_steps(folder, count=32):
    """The step count of each rank's env in the latest checkpoint."""
    store = Checkpoints(RunDir.open(folder).checkpoints("main"))
    shards, counts = store.latest()[0].shards, []
    for rank in range(len(shards)):
        envs = made(count)
        EnvState(envs).load(lambda one: store.read(shards[one].env), len(shards), rank)
        counts.append(envs.parts[0].steps)
    return counts


def test_a_curriculum_goes_on_after_a_stop_and_evaluations_start_afresh():
    sections = dict(env=COURSE | dict(wrappers=["toy_simulators:Hiding"]), eval=dict(every_steps=256))
    serial(TENSOR_PPO, **sections, stop=dict(env_steps=512))
    assert saved_steps("run") == [16]
    serial(TENSOR_PPO, **sections, stop=dict(env_steps=1280))
    assert saved_steps("run") == [40]
    # Each step pays the count at the reset, which must therefore come after the restoring.
    assert library.metrics("run", "train")[-1]["return"] == 10 * 16
    assert {row["return"] for row in library.metrics("run", "eval")} == {0}
    assert library.load_policy("run").evaluate(2) == [0, 0]


@pytest.mark.slow
def test_each_rank_saves_its_own_and_further_ranks_get_one_too(run):
    run.write(TENSOR_PPO, env=COURSE, stop=dict(env_steps=512)).command("run", "--no-check")
    more = ["learner.ranks_per_node=2", "learner.envs=16", "stop.env_steps=1024"]
    run.command("resume", "--no-check", *(part for one in more for part in ("--set", one)))
    assert saved_steps(run.path, 16) == [32, 32]


def test_values_keep_their_types_and_each_wrapper_gets_its_own():
    wrappers = [f"toy_simulators:{name}" for name in ("Forwarding", "Tally", "Tally")]
    first, second = made(wrappers=wrappers), made(wrappers=wrappers)
    first.parts[0].extra = {
        3: (1.5, None, "stairs", float("inf")),
        "half": torch.tensor(0.5, dtype=torch.bfloat16),
        "grid": [np.arange(6, dtype=np.int16).reshape(2, 3).T],
    }
    first.parts[2].count, first.parts[3].count = 7, 8
    data = EnvState(first).save()
    assert EnvState(second).load(lambda rank: data, 1, 0) == []
    assert repr(second.parts[0].extra) == repr(first.parts[0].extra)
    assert (second.parts[2].count, second.parts[3].count) == (7, 8)
    assert EnvState(made()).load(lambda rank: data, 1, 0)[0].startswith("The checkpoint has a state for")


@pytest.mark.parametrize(
    ("count", "rank", "levels", "steps"),
    [(2, 1, [2, 3], 1), (2, 2, [0, 1], 0), (4, 0, [0, 1, 2, 3], 0), (1, 3, [3], 1), (3, 1, [3, 0, 1], 1)],
)
def test_rows_are_dealt_out_to_other_numbers_of_ranks_and_envs(count, rank, levels, steps):
    files = []
    for number in range(2):
        envs = made()
        course = envs.parts[0]
        course.steps, course.levels, course.extra = number, torch.arange(2.0) + 2 * number, np.array([5, 6])
        files.append(EnvState(envs).save())
    envs = made(count)
    (course := envs.parts[0]).extra = np.zeros(2)  # which is as long as the envs were only by chance
    EnvState(envs).load(files.__getitem__, 2, rank)
    assert (course.levels.tolist(), course.steps, course.extra.tolist()) == (levels, steps, [5, 6])


def test_what_no_checkpoint_can_hold_is_refused_by_name_before_training(monkeypatch):
    config = configured(TENSOR_PPO, env=COURSE | dict(kwargs=dict(extra="object")))
    name = r"Course\.state_dict\(\)\['extra'\]\['terrain'\]\['mesh'\]"
    with pytest.raises(InputError, match=name):
        try_env(config, 1, forgiving=True)
    with pytest.raises(InputError, match=name):
        device_source(config)[0].take()
    envs = made()
    for value in np.array([{}]), torch.eye(2).to_sparse(), 1j:
        envs.parts[0].extra = value
        with pytest.raises(InputError, match=r"\['extra'\], which is a"):
            EnvState(envs).save()
    monkeypatch.setattr(env_state, "MAX_BYTES", 10)
    with pytest.raises(InputError, match="Leave out what the env can build again"):
        EnvState(made()).save()
    monkeypatch.delattr(Course, "load_state_dict")
    with pytest.raises(InputError, match="Course has state_dict"):
        EnvState(made())


def test_training_starts_at_random_ages_and_reports_only_whole_episodes():
    torch.manual_seed(0)
    source, _ = device_source(configured(TENSOR_PPO, env=TIMER | dict(wrappers=["toy_simulators:Hiding"])))
    unrolls, stats = source.take()
    assert 0 < unrolls.steps["truncated"].sum() < 32  # within 8 steps
    assert "return" not in stats
    total, count = source.take()[1]["return"]
    assert total / count == 10


class Promoting(Timer):
    """It pays its level, which rises with each episode."""

    starts_whole_episodes = True

    def step(self, action):
        result = super().step(action)
        self.pay += float(result[3].any())
        return result

    def state_dict(self):
        return {"level": self.pay}

    def load_state_dict(self, state):
        self.pay = state["level"]


def test_first_episodes_that_are_whole_are_scored_before_a_curriculum_moves():
    config = configured(TENSOR_PPO, env=dict(factory=f"{__name__}:Promoting"))
    envs, rng = make_run_envs(config, 2, training=False), np.random.default_rng(0)
    played = play_episodes(RandomActor(envs.spec), envs, rng, episodes=4, max_steps=None)
    assert [episode.score for episode in played] == [10] * 4
    Rollout(envs, config.cadence, rng, 0)  # which staggers them
    firsts = [one for _ in range(10) for one in envs.step(np.zeros((2, 1), np.float32)).episodes]
    assert [episode.may_be_partial for episode in firsts] == [True, True]


def test_an_envs_own_stagger_is_called_by_collectors_and_never_by_evaluation(monkeypatch):
    calls = []
    monkeypatch.setattr(Timer, "stagger", lambda self: calls.append(self.num_envs), raising=False)
    config = configured(PPO, env=TIMER | dict(id=None))
    Rollout(envs := make_run_envs(config, 3), config.cadence, np.random.default_rng(0), 0)
    assert not envs.parts[0].episode_length_buf.any()
    serial(TENSOR_PPO, env=TIMER, eval=dict(every_steps=256), stop=dict(env_steps=512))
    assert library.load_policy("run").evaluate(2) == [10, 10]
    assert calls == [3, 32]
