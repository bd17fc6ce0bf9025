"""Isaac Lab needs a GPU, so its adapter meets a stand-in that has the habits of its source."""

import dataclasses
import sys
from types import SimpleNamespace

import gymnasium
import pytest
import torch
from gymnasium.envs.registration import EnvSpec
from gymnasium.spaces import Box, Dict

from hpcrl import InputError
from hpcrl.envs.simulators import isaac_lab, mani_skill, mjlab


@dataclasses.dataclass
class Settings:
    num_envs: int
    seed: int | None = None
    is_finite_horizon: bool = False
    compute_final_obs: bool = False


class Task(gymnasium.Env):
    """Its observation counts the steps of an episode, which has two. It keeps one dict of extras."""

    def __init__(self, cfg, render_mode=None):
        self.cfg = cfg
        self.num_envs = cfg.num_envs
        self.device = "cpu"
        self.step_dt = 0.02
        self.scene = SimpleNamespace(terrain=None)
        self.single_action_space = Box(-float("inf"), float("inf"), (1,))
        self.single_observation_space = Dict(policy=self.single_action_space, scan=self.single_action_space)
        self.episode_length_buf = torch.zeros(self.num_envs, dtype=torch.long)
        self.extras = {}

    def _observation(self):
        return dict.fromkeys(["policy", "scan"], torch.full((self.num_envs, 1), float(self._age)))

    def reset(self, seed=None, options=None):
        self._age = 0
        self.episode_length_buf += 1  # as the tasks that stagger by themselves do
        return self._observation(), self.extras

    def step(self, action):
        self._age += 1
        ended = torch.full((self.num_envs,), self._age == 2)
        if ended.any():
            if self.cfg.compute_final_obs:
                self.extras["final_obs"] = self._observation()
            self.extras["log"] = {"height": 1.0}
            self._age = 0
        return self._observation(), action[:, 0], torch.zeros_like(ended), ended, self.extras


@pytest.fixture
def launches(monkeypatch):
    calls = []

    def launch(**options):
        calls.append(options)
        monkeypatch.setitem(sys.modules, "isaaclab_tasks.utils", registry)

    registry = SimpleNamespace(
        parse_env_cfg=lambda _, device, num_envs: Settings(num_envs),
        load_cfg_from_registry=lambda *_: SimpleNamespace(clip_actions=2.0),
    )
    spec = EnvSpec("Isaac-Toy-v0", lambda cfg, **_: Task(cfg), kwargs={"rsl_rl_cfg_entry_point": "toy:PPO"})
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    monkeypatch.setitem(sys.modules, "isaaclab.app", SimpleNamespace(AppLauncher=launch))
    monkeypatch.setattr(isaac_lab, "_launchers", [])
    return calls


@pytest.mark.parametrize("is_finite", [False, True])
def test_an_episode_and_the_step_after_it(launches, is_finite):
    options = dict(num_envs=1, device="cpu", is_finite_horizon=is_finite)
    _, env = (isaac_lab.make("Isaac-Toy-v0", seed=seed, **options) for seed in (1, 2))
    assert launches == [dict(headless=True, device="cpu", enable_cameras=False)]
    assert env.env.unwrapped.cfg.seed == 2
    env.reset(seed=0)
    assert not env.env.unwrapped.episode_length_buf.any()
    _, (seen, reward, terminated, truncated, extras), after = (
        env.step(torch.tensor([[9.0]])) for _ in range(3)
    )
    assert (reward.item(), terminated.item(), truncated.item()) == (2, is_finite, not is_finite)
    assert (seen["privileged"]["scan"].item(), extras["final_obs"]["privileged"]["scan"].item()) == (0, 2)
    assert (extras["log"], after[4]) == ({"height": 1.0}, {"log": {}})


@pytest.mark.parametrize(
    ("adapter", "package"), [(isaac_lab, "isaaclab"), (mjlab, "mjlab"), (mani_skill, "mani_skill")]
)
def test_a_missing_simulator_is_named(adapter, package, monkeypatch):
    monkeypatch.setenv("MUJOCO_GL", "disable")
    with pytest.raises(InputError, match=f"env.id needs {package}. I"):
        adapter.make("Any", num_envs=1, device="cpu", seed=0)
