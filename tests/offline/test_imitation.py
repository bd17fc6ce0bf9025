import contextlib
import subprocess
from pathlib import Path

import gymnasium
import h5py
import minari
import numpy as np
import pytest
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer

import hpcrl as library
from builders import filled
from harness import ALGORITHMS, HPCRL, KUHN, PPO, ROOT, configured, hpcrl, serial, toy, until
from hpcrl import InputError
from hpcrl.checks import report
from hpcrl.config.loading import load
from hpcrl.envs import Spec, make_envs
from hpcrl.offline.reader import EpisodeFile
from hpcrl.offline.shard import DatasetShard
from hpcrl.offline.source import DatasetSource
from hpcrl.replay import HostStorage
from hpcrl.results.recording import record
from hpcrl.store.metrics import read_rows
from toys import Mixed, balance

BC = PPO | dict(algo=dict(name="bc", dataset="data.h5", batch_steps=512, batch_size=64, learning_rate=0.01))
CARTPOLE = Spec.of(spaces.Box(-np.inf, np.inf, (4,)), spaces.Discrete(2))


def recorded(run, script, episodes=8, **sections):
    return record(
        run.write(PPO, **sections).config_file, Path("data.h5"), episodes, script=script, seed=0, sample=False
    )


def flat(path="data.h5", steps=20, **replaced):
    """As D4RL has them: episodes of 5, 10 and 5 steps, whose observations count."""
    index = np.arange(steps)
    arrays = dict(
        observations=np.tile(index[:, None], 4).astype("f4"),
        actions=index % 2,
        terminals=index == 4,
        timeouts=index == 14,
    )
    with h5py.File(path, "w") as file:
        file.update({name: array for name, array in (arrays | replaced).items() if array is not None})


@pytest.mark.slow
def test_a_clone_on_two_ranks_plays_as_its_expert_and_starts_ppo(run):
    done = hpcrl(
        "record", run.write(PPO).config_file, "-o", "data.h5", "--episodes", 6, "--policy", "toys:balance"
    )
    assert "6 episodes" in done.stdout
    run.write(
        BC,
        algo=dict(validation_share=0.1),
        learner=dict(ranks_per_node=2),
        eval=dict(every_steps=10**6),
        stop=dict(updates=160),
    ).command("run")
    status = run.status
    assert (status.eval_return > 450, len(set(status.weights_digests))) == (True, 1)
    assert not run.dir.log("collector-0").exists()
    assert run.rows("train")[-1]["validation_accuracy"] > 0.8
    settings = dict(algo=dict(value_warmup_steps=128), eval=dict(every_steps=256), stop=dict(env_steps=256))
    assert serial(PPO, init_from=str(run.path), **settings).eval_return > 400


def test_a_resumed_clone_equals_one_that_never_stopped():
    flat()
    whole = serial(BC, "whole", stop=dict(updates=16))
    serial(BC, stop=dict(updates=8))
    assert serial(BC, stop=dict(updates=16)).weights_digests == whole.weights_digests


def test_a_recording_has_true_last_observations_and_is_never_overwritten(run):
    recorded(run, "random", 9, env=toy("Counting", length=3))
    with h5py.File("data.h5") as file:
        assert (file.attrs["hpcrl_format"], len(file)) == (1, 9)
        episode = file["episode_8"]
        assert episode["observations"][:].tolist() == [[0, 0], [0, 1], [0, 2], [0, 3]]
        assert (episode["rewards"][:].tolist(), episode["terminations"][:].tolist()) == (
            [1, 2, 3],
            [False, False, True],
        )
    with pytest.raises(InputError, match="exists"):
        recorded(run, "random")


@pytest.mark.parametrize("how", ["terminate", "kill"])
def test_an_interrupted_recording_keeps_its_finished_episodes(run, how):
    config_file, policy = (
        run.write(PPO).config_file,
        "balance" if how == "terminate" else "balance_until_killed",
    )
    command = [
        *HPCRL,
        "record",
        config_file,
        "-o",
        "data.h5",
        "--episodes",
        "100000",
        "--policy",
        f"toys:{policy}",
    ]
    with subprocess.Popen(command) as process:
        if how == "terminate":
            until(lambda: Path("data.h5").exists() and Path("data.h5").stat().st_size > 200_000)
            process.terminate()
    assert (process.returncode == -9) == (how == "kill")
    with contextlib.closing(EpisodeFile("data.h5", CARTPOLE)) as file:
        assert (len(file.lengths) >= 4, set(file.lengths)) == (True, {500})
        assert file.read(*np.divmod(np.arange(file.lengths.sum()), 500))["has_next"].all()


def test_a_damaged_list_of_episodes_is_named(run):
    recorded(run, "toys:balance", 2)
    (path := Path("data.h5")).write_bytes(path.read_bytes().replace(b"episode_1", bytes(9)))
    with pytest.raises(InputError, match="the list of episodes is damaged"):
        EpisodeFile("data.h5", CARTPOLE)


def test_trees_with_images_are_recorded_and_cloned(run):
    recorded(run, "toys:repeat_hint", 40, env=toy("Mixed"))
    status = serial(
        BC,
        env=toy("Mixed"),
        model=dict(hidden=[]),
        algo=dict(batch_steps=64),
        eval=dict(every_steps=10**6),
        stop=dict(updates=20),
    )
    assert status.eval_return == 1


def test_a_recurrent_clone_remembers_and_weights_choose_among_experts():
    with h5py.File("data.h5", "w") as file:
        for number in range(40):
            cue, is_wrong = number % 2, number >= 12
            file[f"episode_{number}/observations"] = np.float32([[2 * cue - 1], [0], [0], [0]])
            file[f"episode_{number}/actions"] = [0, 0, cue ^ is_wrong]
            file[f"episode_{number}/weights"] = np.full(3, 0.05 if is_wrong else 1)
    sections = dict(
        model=dict(recurrent=True, hidden=[16]), eval=dict(every_steps=10**6), stop=dict(updates=100)
    )
    assert (
        serial(BC, env=toy("Recall"), algo=dict(batch_steps=128, unroll_steps=8), **sections).eval_return == 1
    )


def test_a_dataset_gives_unrolls_that_replay_turns_into_true_transitions():
    after = np.arange(20) + np.where(np.isin(np.arange(20), [4, 14, 19]), 0.5, 1)
    flat(rewards=10.0 * np.arange(20), next_observations=np.tile(after[:, None], 4))
    config = configured(BC, algo=dict(unroll_steps=4))
    source, replay = DatasetSource(DatasetShard(config, CARTPOLE), 512, 0), HostStorage(512, 4)
    source.request(None, 0)
    replay.add(source.take()[0])
    drawn = replay.transitions(np.arange(512), 1, 0.9)
    step, following = (one["observation"][:, 0] for one in (drawn.observation, drawn.next_observation))
    assert set(step) == set(range(20))
    assert (drawn.reward[:, 0] == 10 * step).all()
    assert (following == step + np.where(np.isin(step, [4, 14, 19]), 0.5, 1)).all()
    assert drawn.discount == pytest.approx(np.where(step == 4, 0, 0.9))  # a timeout still bootstraps


def test_ranks_cover_the_training_episodes_evenly_and_hold_the_same_ones_out():
    index = np.arange(40)
    flat(steps=40, terminals=np.isin(index, [4, 9, 19, 29]), timeouts=None)
    config, seen = configured(BC, algo=dict(unroll_steps=4, batch_steps=4096, validation_share=0.2)), []
    for rank in 0, 1:
        unrolls = DatasetShard(config, CARTPOLE, rank, 2).draw(0, 0)
        observed = unrolls.observations(*np.indices((len(unrolls), 4)).reshape(2, -1))["observation"]
        steps, held = observed[:, 0].reshape(-1, 4).astype(int), unrolls.origin["held_out"]
        assert (unrolls.steps["teacher_action"] == steps % 2).all()
        counts = np.bincount(steps[~held].ravel())
        assert counts[counts > 0].min() > 0.5 * counts.max()
        seen.append((set(steps[~held].flat), set(steps[held].flat)))
    (first, held), (second, also_held) = seen
    assert (held, first, sorted([*first, *held])) == (also_held, second, list(index))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", ["CartPole", "Mixed"])
def test_a_dataset_that_minari_wrote(name, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    env, buffers = gymnasium.make("CartPole-v1", max_episode_steps=100) if name == "CartPole" else Mixed(), []
    for seed in range(20):
        seen, actions, over = [env.reset(seed=seed)[0]], [], False
        while not over:
            actions.append(balance(seen[-1]) if name == "CartPole" else seen[-1]["hint"])
            observation, _, terminated, truncated, _ = env.step(actions[-1])
            seen, over = [*seen, observation], terminated or truncated
        if name == "Mixed":
            seen = dict(
                hint=[one["hint"] for one in seen],
                more=tuple(map(list, zip(*(one["more"] for one in seen), strict=True))),
            )
        ends = [False] * (len(actions) - 1) + [True]
        buffers.append(
            EpisodeBuffer(
                seed,
                observations=seen,
                actions=actions,
                rewards=[1.0] * len(ends),
                terminations=ends,
                truncations=ends,
            )
        )
    minari.create_dataset_from_buffers(
        "toy/expert-v0", buffers, action_space=env.action_space, observation_space=env.observation_space
    )
    sections = dict(env=toy("Mixed"), model=dict(hidden=[])) if name == "Mixed" else {}
    serial(
        BC, algo=dict(dataset="toy/expert-v0", batch_steps=64, epochs=6), stop=dict(updates=60), **sections
    )
    assert read_rows(Path("run/metrics"), "main")[-1]["loss"] < 0.5 < np.log(2)
    with pytest.raises(InputError, match=r"are choices among 2\. The env's are choices among 18"):
        EpisodeFile(tmp_path / "minari/toy/expert-v0", Spec.of(env.observation_space, spaces.Discrete(18)))


@pytest.mark.parametrize("is_dict", [True, False])
def test_robomimics_demos_are_read_in_order_with_their_last_observations(is_dict):
    with h5py.File("data.h5", "w") as file:
        for number in 2, 10:
            demo, seen = file.create_group(f"data/demo_{number}"), number + np.arange(4.0)[:, None]
            demo.update({"obs/arm": seen[:-1], "next_obs/arm": seen[1:], "actions": np.full((3, 1), 0.5)})
            demo.update(rewards=[0.0, 0, 1], dones=[0, 0, 1], states=np.zeros((3, 9)))
        file["mask/train"] = [b"demo_2"]
    box = spaces.Box(-99, 99, (1,))
    spec = Spec.of(spaces.Dict(arm=box) if is_dict else box, spaces.Box(-1, 1, (1,)))
    with contextlib.closing(EpisodeFile("data.h5", spec)) as file:
        steps = file.read(np.ones(3, int), np.arange(3))
    (name,) = spec.fields
    assert np.hstack([steps[f"now/{name}"], steps[f"next/{name}"]]).tolist() == [[10, 11], [11, 12], [12, 13]]
    assert steps["action"].ravel().tolist() == [0.5] * 3
    assert steps["terminated"].tolist() == [False, False, True]


@pytest.mark.parametrize(
    ("replaced", "message"),
    [
        (dict(actions=None), "data.h5, actions is missing"),
        (dict(terminals=np.zeros(19)), "data.h5, terminals has 19 steps"),
        (dict(observations=np.zeros((17, 4))), "observations has 17 steps, but the actions have 20"),
        (
            dict(observations=np.zeros((20, 3))),
            r"observations has steps of shape \(3,\), but the env's is \(4,\)",
        ),
        (dict(observations=np.full((20, 4), np.nan)), "observations .* non-finite"),
        (dict(actions=np.full(20, 2)), "actions .* outside the space"),
        (dict(weights=-np.ones(20)), "weights .* negative"),
        (None, "data.h5 is truncated"),
    ],
)
def test_a_bad_file_is_named_with_its_field(run, replaced, message):
    flat(**replaced or {})
    if replaced is None:
        Path("data.h5").write_bytes(Path("data.h5").read_bytes()[:-50])
    with pytest.raises(InputError, match=message):
        list(report.check(configured(BC), run.write(BC).config_file))


def test_a_start_refuses_a_recording_of_another_env(run):
    recorded(run, "random", 1, env=dict(id="Pendulum-v1"))
    assert (
        "data.h5, actions are 1 continuous from -2 to 2, of Pendulum-v1"
        in run.write(BC).command("run", expect=2).stderr
    )
    assert not run.path.exists()


def test_replay_gives_no_unroll_out_more_often_than_its_cap():
    source, rng = HostStorage(80, 4), np.random.default_rng(0)
    filled(source, 10, rng)
    replay, uses = HostStorage(80, 4, alpha=1.0), []
    for number in range(0, 20, 2):
        replay.add(source.unrolls(range(number, number + 2)), np.full((2, 4), 3.0))
        uses += [reward for _ in range(3) for reward in replay.spend(2, rng).steps["reward"][:, 0, 0]]
    assert np.unique(uses, return_counts=True)[1].max() == 3
    assert len(uses) + replay.priorities(replay.held)[:, 0].sum() == 60


def test_online_the_expert_acts_or_only_labels_and_its_logits_can_be_fitted():
    same = dict(eval=dict(every_steps=10**6), stop=dict(env_steps=8192))
    led = serial(ALGORITHMS["bc"], "led", algo=dict(learning_rate=0.01), **same)
    assert (led.train_return, led.eval_return > 300) == (500, True)
    serial(ALGORITHMS["bc"], "dagger", algo=dict(student_share=1.0, learning_rate=0.01), **same)
    assert next(row["return"] for row in read_rows(Path("dagger/metrics"), "main") if "return" in row) < 500
    serial(ALGORITHMS["bc"], algo=dict(expert="led", fit="logits", learning_rate=0.01), **same)
    assert np.mean(library.load_policy("run").evaluate()) > 300


def test_a_clone_is_a_leagues_initial_model_and_teacher(run):
    record(run.write(KUHN).config_file, Path("data.h5"), 16, script="toys:always_bet", seed=0, sample=False)
    serial(BC | dict(env=KUHN["env"]), "clone", stop=dict(updates=30), algo=dict(batch_steps=64))
    serial(KUHN, init_from="clone", algo=dict(teacher="clone"), stop=dict(periods=1))
    assert read_rows(Path("run/metrics"), "main")[-1]["teacher_kl"] < 0.05
    assert library.load_policy("run")(dict(observation=np.eye(11)[0], seat=0, action_mask=[1, 1])) == 1


def test_the_scripted_expert_scores_in_real_football(run):
    path = ROOT / "configs/football_imitation.py"
    assert record(path, Path("data.h5"), 2, script=load(path).algo.expert, seed=0, sample=False).returns != [
        0,
        0,
    ]
    with pytest.raises(InputError, match=r"It has: .*academy_corner"):
        make_envs(load(path, {"env.kwargs.scenario": "corner"}).env, 1)
