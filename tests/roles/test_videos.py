"""eval.video_every_steps films without touching the run, whatever the renderer does."""

from pathlib import Path
from types import SimpleNamespace

import imageio.v2 as imageio
import numpy as np
import psutil
import pytest

import hpcrl as library
from harness import PPO, configured, serial, toy
from hpcrl import InputError
from hpcrl.checks.env import try_env
from hpcrl.comm.messages import Evaluation
from hpcrl.envs import make_envs
from hpcrl.roles import film_process, video_hook
from hpcrl.roles.film_process import FilmFailed, film_in_process
from hpcrl.rollout import video
from hpcrl.rollout.actors import script_actor
from hpcrl.store import weights
from hpcrl.store.evaluations import EvaluationFiles
from hpcrl.store.rundir import RunDir

FILMED = dict(every_steps=128, episodes=2, video_every_steps=300)


def reel(**kwargs):
    return dict(id=None, factory="toy_films:Reel", kwargs=kwargs)


def brightness(path):
    return [round(frame.mean() / 50) for frame in imageio.mimread(Path(path).absolute())]


def videos(run_dir="run"):
    return {path.name: path.read_bytes() for path in Path(run_dir, "videos").glob("*")}


def test_a_filmed_run_has_the_same_evaluations_and_weights():
    def outcome(run_dir, every_steps):
        evaluation = FILMED | dict(video_every_steps=every_steps)
        status = serial(
            PPO, run_dir, env=reel(), eval=evaluation, deterministic=True, stop=dict(env_steps=512)
        )
        returns = [row["return"] for row in library.metrics(run_dir, "eval")]
        data = max(Path(run_dir).glob("checkpoints/main/*/model.safetensors")).read_bytes()
        assert (status.warnings, len(returns)) == ([], 4)
        return returns, weights.encode(weights.decode(data))

    assert outcome("it's 100% #1", 300) == outcome("plain", None)
    assert (list(videos("it's 100% #1")), videos("plain")) == (["384.mp4"], {})
    assert brightness("it's 100% #1/videos/384.mp4") == [0, 1, 2, 3, 4]


def test_a_renderer_that_crashes_costs_only_its_video():
    status = serial(PPO, env=reel(renderer="crashes"), eval=FILMED, stop=dict(env_steps=512))
    assert (status.state, len(library.metrics("run", "eval")), videos()) == ("completed", 4, {})
    assert status.warnings == [
        "A video of eval.video_every_steps failed: The process that films was killed by SIGKILL."
    ]


def test_a_renderer_that_hangs_is_ended_while_the_evaluator_shows_life(monkeypatch):
    monkeypatch.setattr(film_process, "PLAY_SECONDS", 0)
    config = configured(PPO, env=reel(renderer="hangs"), coordinator=dict(start_seconds=1))
    before, waited_for = set(psutil.Process().children()), set()
    with pytest.raises(FilmFailed, match="took over 1 s"):
        film_in_process(config, None, keep_alive=lambda: waited_for.update(psutil.Process().children()))
    (child,) = waited_for - before
    assert not child.is_running()


@pytest.mark.parametrize(
    ("limits", "frames"), [(dict(max_steps=3), 3), (dict(max_steps=9, max_seconds=-1), 2)]
)
def test_an_endless_episode_is_cut(limits, frames):
    envs = make_envs(configured(PPO, env=reel(length=None)).env, 1, rendering=True)
    video.film(script_actor("random", envs.spec, ""), envs, np.random.default_rng(0), Path("a.mp4"), **limits)
    assert brightness("a.mp4") == list(range(frames))


def test_the_start_is_refused_without_evaluations_pictures_or_the_extra(monkeypatch):
    with pytest.raises(InputError, match=r"set eval\.every_steps"):
        configured(PPO, eval=dict(video_every_steps=300))
    with pytest.raises(InputError, match=r"toys:Counting cannot be filmed here\.\nThe env gives no picture"):
        try_env(configured(PPO, env=toy("Counting"), eval=FILMED), 8, forgiving=True)
    Path("imageio_ffmpeg.py").write_text("raise ModuleNotFoundError(name='imageio_ffmpeg')")
    monkeypatch.syspath_prepend(Path.cwd())
    with pytest.raises(InputError, match=r"pip install '\.\[video\]'"):
        try_env(configured(PPO, env=reel(), eval=FILMED), 8, forgiving=True)


@pytest.fixture
def evaluator(monkeypatch):
    """Starts an evaluator's hook, and shows it weights at those steps. A video is then just its weights."""

    def film(_config, data, **_):
        if data == b"broken":
            raise FilmFailed("No picture.")
        return data

    def start(data, *steps):
        owner, envs = RunDir(Path("run")).claim(), SimpleNamespace(keep_alive=None)
        hook = video_hook.VideoHook(configured(PPO, eval=FILMED), envs, owner.run, owner.fence)
        orders = [Evaluation(1, env_steps) for env_steps in steps]
        orders.append(Evaluation(1, steps[-1], is_retest=True))
        return [event.text for order in orders for event in hook.after_playing(order, data)]

    monkeypatch.setattr(video_hook, "film_in_process", film)
    return start


def test_a_restart_keeps_the_interval_and_drops_the_videos_that_it_has_undone(evaluator):
    evaluator(b"first", 200, 400, 500, 600, 1000)
    Path("run/videos/01000.mp4").write_bytes(b"the user's")
    assert videos().keys() == {"400.mp4", "600.mp4", "1000.mp4", "01000.mp4"}
    evaluator(b"second", 500, 700, 800)
    assert videos() == {"400.mp4": b"first", "700.mp4": b"second", "01000.mp4": b"the user's"}


def test_a_video_that_lies_between_the_checkpoint_and_the_next_evaluation_is_dropped(evaluator):
    evaluator(b"first", 400, 600)
    owner = RunDir(Path("run")).claim()
    EvaluationFiles(owner.run, owner.fence).roll_back(500)
    evaluator(b"second", 610)
    assert videos() == {"400.mp4": b"first", "610.mp4": b"second"}


def test_a_failed_video_is_not_repeated_and_three_end_the_filming(evaluator):
    assert len(evaluator(b"broken", 300, 400, 500, 600)) == 2
    *failures, last = evaluator(b"broken", 300, 600, 900, 1200)
    assert (len(failures), "filming stops" in last) == (3, True)
