import numpy as np
import pytest
import torch

import hpcrl
from harness import ROOT
from hpcrl import InputError
from hpcrl.config import EnvConfig
from hpcrl.config.loading import load
from hpcrl.envs.factory import make_envs, make_one
from hpcrl.envs.simulators.mjlab import task_settings
from hpcrl.envs.state import EnvState
from hpcrl.roles.envs import make_run_envs
from hpcrl.rollout.actors import RandomActor
from hpcrl.rollout.episodes import play_episodes

TASK = "Mjlab-Cartpole-Balance"
SHORT = dict(episode_length_s=0.2)  # 4 steps


def adapter(task=TASK, count=3, rendering=False, **kwargs):
    return make_one(EnvConfig(id=f"mjlab/{task}", kwargs=kwargs), count, device="cpu", rendering=rendering)


def bare(auto_reset):
    settings, _ = task_settings(TASK)
    from mjlab.envs import ManagerBasedRlEnv

    settings.scene.num_envs = 3
    settings.episode_length_s = SHORT["episode_length_s"]
    settings.auto_reset = auto_reset
    return ManagerBasedRlEnv(settings, "cpu")


def played(env, task, steps):
    """Copies of the steps, with the first env ahead of the others, so that it is reset by itself."""
    actions = 3 * torch.randn(steps, 3, 1, generator=torch.Generator().manual_seed(0))
    env.reset(seed=5)
    task.episode_length_buf[0] = 2
    results = []
    for action in actions:
        observation, *numbers, extras = env.step(action)
        results.append((observation, *(part.clone() for part in numbers), dict(extras)))
    return results


def test_steps_are_those_of_the_bare_env():
    env, theirs = adapter(**SHORT), bare(auto_reset=True)
    ours = played(env, env.env, 9)
    for own, expected in zip(ours, played(theirs, theirs, 9), strict=True):
        torch.testing.assert_close(own[:4], expected[:4], rtol=0, atol=0)
        torch.testing.assert_close(own[4]["log"], expected[4]["log"])
    assert [step[3].sum().item() for step in ours] == [0, 1, 0, 2, 0, 1, 0, 2, 0]
    assert list(ours[1][4]["log"]) == ["Episode_Reward/smooth_reward", "Episode_Termination/time_out"]


def test_the_final_observation_is_from_before_the_reset():
    env, theirs = adapter(**SHORT), bare(auto_reset=False)
    observation, *_, extras = played(env, env.env, 2)[-1]
    torch.testing.assert_close(extras["final_obs"], played(theirs, theirs, 2)[-1][0], rtol=0, atol=0)
    assert not torch.equal(extras["final_obs"]["actor"][0], observation["actor"][0])


def test_a_step_reads_the_device_no_more_often_than_mjlabs_own():
    def reads(env, task):
        with torch.profiler.profile() as profile:
            played(env, task, 4)
        return sum(event.name in ("aten::nonzero", "aten::item") for event in profile.events())

    env, theirs = adapter(**SHORT), bare(auto_reset=True)
    assert 0 < reads(env, env.env) <= reads(theirs, theirs)


def test_seeds_decide_the_episodes():
    env = adapter()
    first, again, other = (env.reset(seed=seed)[0]["actor"] for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


def test_the_time_limit_of_a_finite_horizon_is_a_termination():
    env = adapter(is_finite_horizon=True, **SHORT)
    _, _, terminated, truncated, _ = played(env, env.env, 2)[-1]
    assert (terminated.tolist(), truncated.tolist()) == ([True, False, False], [False] * 3)


def test_the_actor_reads_only_its_own_groups():
    config = load(hpcrl.task_config("mjlab/toy_tasks:Groups", envs=4))
    assert "toy_tasks:Groups" in config.references  # which are frozen with the run
    envs = make_run_envs(config, 4)
    assert sorted(envs.spec.input_keys) == ["actor", "commands", "critic", "priv_mass", "privileged.heights"]
    assert sorted(envs.spec.critic_only) == ["critic", "privileged.heights"]


@pytest.mark.parametrize(
    ("task", "kwargs", "received"),
    [(TASK, {}, [-7, 0.25]), ("toy_tasks:Groups", {}, [-0.5, 0.25]), (TASK, dict(action_bound=2), [-2, 0.5])],
    ids=["unbounded", "clipped and not scaled", "bounded"],
)
def test_actions(task, kwargs, received):
    envs = make_envs(EnvConfig(id=f"mjlab/{task}", kwargs=kwargs), 2, device="cpu")
    envs.reset_tensors(0)
    envs.step_tensors(torch.tensor([[-7.0], [0.25]]))
    assert envs.layers[-1].action_manager.action.flatten().tolist() == received


def test_staggered_episodes_end_apart():
    env = adapter(count=32, **SHORT)
    env.reset(seed=0)
    env.stagger()
    ends = torch.stack([env.step(torch.zeros(32, 1))[3] for _ in range(4)])
    assert ends.sum(0).tolist() == [1] * 32
    assert ends.any(1).all()


@pytest.mark.parametrize(("count", "levels"), [(4, [2, 2, 1, 1]), (2, [2, 1]), (6, [2, 2, 2, 1, 1, 1])])
def test_a_curriculum_goes_on_with_any_number_of_envs(count, levels):
    config = EnvConfig(id="mjlab/toy_tasks:Levels", kwargs=SHORT)
    saving, loading = (make_envs(config, size, device="cpu") for size in (4, count))
    before, after = saving.layers[0], loading.layers[0]
    before.reset(seed=0)
    before.env.episode_length_buf[:2] = 3
    for _ in range(5):
        before.step(torch.zeros(4, 1))
    EnvState(loading).load(lambda _: EnvState(saving).save(), 1, 0)
    after.reset(seed=1)
    terrain = after.env.scene.terrain
    assert terrain.terrain_levels.tolist() == levels
    assert torch.equal(after.env.scene.env_origins, terrain.terrain_origins[levels, 0])
    assert [after.step(torch.zeros(count, 1))[4] for _ in range(4)][-1]["log"]["Curriculum/promote"] == 9
    assert terrain.terrain_levels.tolist() == [level + 1 for level in levels]


def test_an_evaluation_scores_the_level_that_the_task_begins_on():
    envs = make_envs(EnvConfig(id="mjlab/toy_tasks:Levels", kwargs=SHORT), 2, training=False, device="cpu")
    terrain, levels = envs.layers[-1].scene.terrain, []
    envs.on_frame = lambda: levels.extend(terrain.terrain_levels.tolist())
    played = play_episodes(RandomActor(envs.spec), envs, np.random.default_rng(0), episodes=4, max_steps=None)
    assert [episode.steps for episode in played] == [4] * 4
    assert set(levels) == {0}


def test_kwargs_reach_the_tasks_settings():
    plain, changed = adapter(), adapter(**{"rewards.smooth_reward": dict(weight=3.0)})
    assert played(changed, changed.env, 1)[0][1] == pytest.approx(3 * played(plain, plain.env, 1)[0][1])


@pytest.mark.parametrize(
    ("task", "kwargs", "message"),
    [
        ("Mjlab-Cartpole-Balanse", {}, f"The nearest are {TASK}"),
        (TASK, {"rewards.smooth_reward.wieght": 1}, "Did you mean rewards.smooth_reward.weight"),
        (TASK, dict(scene=dict(num_envs=8)), "Set learner.envs instead"),
        (TASK, dict(episode_length_s="long"), "Give a value of the same kind"),
        (TASK, dict(action_bound=-1), "must be a positive number"),
        (TASK, dict(actor_groups=["policy"]), "has only: actor, critic"),
    ],
)
def test_slips_are_refused(task, kwargs, message):
    with pytest.raises(InputError, match=message):
        adapter(task, **kwargs)


def test_an_env_prints_nothing(capsys):
    adapter().reset(seed=0)
    assert capsys.readouterr().out == ""


def test_a_picture():
    env = adapter(count=1, rendering=True, viewer=dict(width=64, height=48))
    env.reset(seed=0)
    picture = env.render()
    env.close()
    assert picture.shape == (48, 64, 3)
    assert picture.std() > 5


def test_a_tasks_settings_carry_over():
    go1 = "mjlab/Mjlab-Velocity-Rough-Unitree-Go1"
    config = load(hpcrl.task_config(go1, envs=1024, ranks=2, nodes=2, algo=dict(epochs=3)))
    algo, model = config.algo, config.model
    assert (algo.unroll_steps, algo.batch_steps, algo.minibatch_size) == (24, 24 * 4096, 6 * 4096)
    assert (algo.epochs, algo.desired_kl, algo.value_clip, algo.entropy_weight) == (3, 0.01, 0.2, 0.01)
    assert (algo.normalize_observations, algo.normalize_returns) == (True, False)
    assert (model.hidden, model.activation, model.initial_std) == ([512, 256, 128], "elu", 1)
    assert config.stop.env_steps == 10_000 * 24 * 4096
    model = load(hpcrl.task_config("mjlab/toy_tasks:Groups", envs=4)).model
    assert (model.hidden, model.head_hidden, model.value_head_hidden) == ([], [64, 64], [32])


def test_what_cannot_be_carried_over_is_refused_by_name():
    task = "mjlab/Mjlab-Lift-Cube-Yam-Depth"
    with pytest.raises(InputError, match=r"actor.cnn_cfg.spatial_softmax=True.*critic.class_name="):
        hpcrl.task_config(task, envs=64)
    dropped = [f"{network}.{key}" for network in ("actor", "critic") for key in ("cnn_cfg", "class_name")]
    assert hpcrl.task_config(task, envs=64, without=dropped)["model"]["hidden"] == [256, 256, 128]


def test_the_example_trains_and_is_evaluated():
    overrides = {"env.kwargs": SHORT, "stop.env_steps": 4096, "eval.every_steps": 2048, "eval.episodes": 2}
    path = ROOT / "configs/mjlab_cartpole.py"
    status = hpcrl.run(path, run_dir="run", overrides=overrides, serial=True, check=False)
    assert (status.state, status.env_steps, status.updates) == ("completed", 4096, 40)
    assert hpcrl.metrics("run", "train")[-1]["info/log.Episode_Reward/smooth_reward"] > 0.5
    assert 0.15 < hpcrl.metrics("run", "eval")[-1]["return"] <= 0.2
