import contextlib
import itertools

import numpy as np
import pytest
from ale_py.vector_env import AtariVectorEnv
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

import toys
from harness import toy
from hpcrl import InputError, RunError
from hpcrl.config import EnvConfig
from hpcrl.config.loading import load
from hpcrl.core.errors import Crashed
from hpcrl.envs import Actions, Spec, make_envs
from hpcrl.roles.envs import make_run_envs
from hpcrl.rollout.recorder import Before, Recorder
from hpcrl.spaces import trees
from toys import Panel


def record(envs, steps, act):
    """Of the first env. Without an overlap, so the envs that have longer episodes are cut short."""
    recorder, observation, episodes = Recorder(envs.spec, steps, 0), envs.reset([7] * envs.count), []
    for t in itertools.takewhile(lambda _: not recorder.full, itertools.count()):
        result = envs.step(action := np.full(envs.count, act(t)))
        recorder.add(observation, Before.episodes(envs.spec, envs.count), {"action": action}, result, 0)
        observation = result.observation
        episodes += [episode for episode in result.episodes if episode.env == 0]
    unrolls, index = recorder.cut(), (np.zeros(steps, int), np.arange(steps))
    before, after = (unrolls.observations(*index, after=flag)["observation"] for flag in (False, True))
    envs.close()
    return unrolls.steps, before, after, episodes


BACKENDS = {
    "list": (toy("Counting", length=3), 0),
    "workers": (toy("Counting", length=3), 2),
    **{mode: (toy("counting_vector", mode=mode), 0) for mode in ("NextStep", "SameStep", "Disabled")},
    "vectors in workers": (toy("counting_vector", mode="NextStep"), 2),
    "gym 0.21": (toy("old_gym", api=21), 0),
    "gym 0.26": (toy("old_gym", api=26), 0),
}


@pytest.mark.parametrize("backend", BACKENDS)
def test_no_transition_spans_a_reset(backend):
    env, workers = BACKENDS[backend]
    steps, before, after, episodes = record(make_envs(EnvConfig(**env), 3, workers=workers), 7, lambda t: 0)
    assert before.tolist() == [[0, 0], [0, 1], [0, 2], [1, 0], [1, 1], [1, 2], [2, 0]]
    assert (after == before + [0, 1]).all()  # noqa: RUF005
    assert (steps["reward"][0, :, 0] == after[:, 1]).all()
    assert np.flatnonzero(steps["terminated"][0]).tolist() == [2]
    assert np.flatnonzero(steps["truncated"][0]).tolist() == [5]
    assert {(episode.score, episode.steps) for episode in episodes} == {(6.0, 3)}


@pytest.mark.parametrize("backend", ["list", "workers", "NextStep", "SameStep", "Disabled"])
def test_numbers_in_info_are_logged_at_the_ends_of_episodes_too(backend):
    env, workers = BACKENDS[backend]
    with contextlib.closing(
        make_envs(EnvConfig(**env, log_info=["at.step", "absent"]), 1, workers=workers)
    ) as envs:
        envs.reset([0])
        logged = [number for _ in range(5) for number in envs.step(np.zeros(1, int)).logged]
    assert logged[:4] == [("at.step", 1), ("at.step", 2), ("at.step", 3), ("at.step", 1)]


def test_an_id_of_the_old_gym_keeps_its_time_limit():
    steps, *_ = record(make_envs(EnvConfig(id="gym:MountainCar-v0"), 1), 201, lambda t: 0)
    assert np.flatnonzero(steps["truncated"]).tolist() == [199]


@pytest.mark.parametrize(
    ("fault", "error", "message"), [("raise", RunError, "toys.py"), ("die", Crashed, "exit code 3")]
)
def test_a_workers_fault_reaches_its_parent(fault, error, message):
    envs = make_envs(EnvConfig(**toy("Faulty", fault=fault)), 2, workers=2)
    with contextlib.closing(envs), pytest.raises(error, match=message):
        record(envs, 12, lambda t: t % 2)


@given(st.integers(0, 99))
def test_actions_of_any_space_survive_the_way_to_the_env_and_back(seed):
    space = spaces.Tuple([Panel.action_space, spaces.Discrete(3, start=-1), spaces.MultiBinary((2, 2))])
    actions = Actions.of(space)
    ours = actions.random(np.random.default_rng(seed), 4)
    assert all(space.contains(action) for action in actions.each(ours))
    batches = [trees.pick(actions.for_env(ours), part.path) for part in actions.parts]
    assert actions.from_env(batches) == pytest.approx(ours, abs=1e-6)


def test_no_transition_of_atari_spans_a_reset():
    """Against ale-py in its other mode, where the true last observation is an ordinary one."""
    settings = dict(max_num_frames_per_episode=200, repeat_action_probability=0.0)
    envs = make_envs(EnvConfig(id="PongNoFrameskip-v4", kwargs=settings), 1)
    steps, before, after, _ = record(envs, 120, lambda t: t % 6)

    reference = AtariVectorEnv("pong", 1, autoreset_mode="NextStep", **settings)
    observation = reference.reset(seed=np.array([7]))[0].copy()
    for t in range(120):
        assert (before[t] == observation[0]).all()
        observation, _, _, truncated, _ = reference.step(np.array([t % 6]))
        assert (after[t] == observation[0]).all()
        assert steps["truncated"][0, t] == truncated[0]
        if truncated[0]:
            observation = reference.step(np.array([0]))[0]
    assert steps["truncated"].sum() >= 2
    assert not steps["terminated"].any()


def test_atari_trains_on_lives_and_clipped_rewards_but_scores_whole_games():
    config, actions = EnvConfig(id="QbertNoFrameskip-v4"), np.random.default_rng(0).integers(6, size=700)
    training, *_, games = record(make_envs(config, 1), 700, actions.__getitem__)
    testing, *_, same_games = record(make_envs(config, 1, training=False), 700, actions.__getitem__)
    assert games == same_games
    assert games[0].score == testing["reward"][0, : games[0].steps].sum() > 0
    assert (training["reward"] == np.sign(testing["reward"])).all()
    assert training["terminated"].sum() > testing["terminated"].sum() == len(games)


@pytest.mark.parametrize(
    ("algo", "kwargs", "is_clipped", "lives_end"),
    [
        (dict(name="dqn"), {}, True, True),
        (dict(name="r2d2"), {}, False, False),
        (dict(name="r2d2", rescale_values=False), {}, True, False),
        (dict(name="r2d2"), dict(episodic_life=True, reward_clipping=True), True, True),
    ],
)
def test_r2d2_trains_on_whole_games_and_true_rewards(algo, kwargs, is_clipped, lives_end):
    config = load(dict(env=dict(id="QbertNoFrameskip-v4", kwargs=kwargs), algo=algo))
    actions = np.random.default_rng(0).integers(6, size=400)
    steps, *_, games = record(make_run_envs(config, 1), 400, actions.__getitem__)
    assert steps["reward"].max() == (1 if is_clipped else 25)
    assert (steps["terminated"].sum() > len(games)) == lives_end


def test_box_actions_are_scaled_and_clipped_to_their_bounds():
    box = spaces.Box(np.float32([0, -np.inf]), np.float32([10, np.inf]))
    actions = Spec.of(box, box).actions.for_env(np.array([[-1, 7], [0, -7], [3, 0]]))
    assert actions.tolist() == [[0, 7], [5, -7], [10, 0]]


@pytest.mark.parametrize(("fault", "name"), [("nan reward", "reward"), ("inf observation", "observation")])
def test_non_finite_values_are_named(fault, name):
    with pytest.raises(RunError, match=f"non-finite {name}"):
        record(make_envs(EnvConfig(**toy("Faulty", fault=fault)), 1), 12, lambda t: t % 2)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(id="CartPol-v1"), "Did you mean CartPole-v1"),
        (dict(id="PongNoFrameskip-v0x"), "is unknown"),
        (dict(id="ALE/Pongg-v5"), "Did you mean ALE/Pong-v5"),
        (dict(id="envpool/CartPole-v1"), "unknown. Did you mean EnvPool/CartPole-v1"),
        (dict(id="mjlabs/My-Task"), "unknown. Did you mean mjlab/My-Task"),
        (dict(id="Mjlab-Cartpole-Balance"), "SUITE/TASK, and the suites are .*mjlab"),
        (dict(factory="nowhere:make"), "no module nowhere"),
        (dict(factory="toys:Nothing"), "Correct the name after the colon"),
        (dict(factory="builtins:dict"), "must return a gymnasium.Env"),
    ],
)
def test_envs_that_cannot_be_made_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        make_envs(EnvConfig(**settings), 1)


def test_a_slow_env_shows_life_between_its_copies():
    envs, pulses = make_envs(EnvConfig(**toy("Counting", length=1)), 3), []
    envs.keep_alive = lambda: pulses.append(1)
    envs.reset([0, 1, 2])
    envs.step(np.zeros(3, int))
    assert len(pulses) == 3 + 3 + 3  # resets, steps, and the resets after them


@pytest.mark.parametrize("kind", ["Panel", "Picky"])
def test_a_vector_envs_masks_are_found(kind):
    envs = make_envs(EnvConfig(**toy("vector_of", kind=kind)), 2)
    assert envs.reset([0, 1])["action_mask"].sum(1).tolist() == [8 if kind == "Panel" else 1] * 2


def test_a_users_network_is_told_the_envs_own_bounds():
    space = spaces.Dict(
        a=spaces.Box(np.float32([0, -np.inf]), np.float32([10, 3])),
        b=spaces.MultiDiscrete([2, 9], start=[1, 0]),
        c=toys.Mixed.observation_space,
    )
    assert Spec.of(space, spaces.Discrete(2)).observation_space() == space
