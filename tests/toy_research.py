"""Envs and callbacks for the tests of the research interface."""

import gymnasium
import numpy as np
from gymnasium import spaces

import hpcrl
from toys import Counting, Echo


class CountingBox(gymnasium.ActionWrapper):
    def __init__(self, **kwargs):
        super().__init__(Counting(**kwargs))
        self.action_space = spaces.Box(-1, 1, (1,))

    def action(self, action):
        return int(action[0] > 0)


class Informed(gymnasium.Env):
    observation_space = spaces.Dict(seen=spaces.Box(-1, 1, (1,)), state=spaces.Box(-1, 1, (2,)))
    action_space = spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 0.0, True, False, {}


class Graded(Echo):
    """Reports the level at which its episode began."""

    level, goal = 0, np.zeros(2, np.float32)

    def reset(self, **options):
        self.began_at = self.level
        return super().reset(**options)

    def step(self, action):
        *result, info = super().step(action)
        return *result, info | {"level": self.began_at, "goal": float(self.goal.sum())}


def graded_vector(num_envs, kind):
    return getattr(gymnasium.vector, kind)([Graded] * num_envs)


class Counter(hpcrl.Callback):
    """Counts its calls, and gives the envs the number of iterations as their level."""

    def on_start(self, run):
        run.state.update(starts=run.state.get("starts", 0) + 1, iterations=0, evaluations=0, episodes=0)
        run.set_env(level=100)

    def on_iteration(self, run):
        run.state["iterations"] += 1
        run.state["episodes"] += run.episodes
        run.set_env(level=100 + run.state["iterations"])
        run.log(
            starts=run.state["starts"], iterations=run.state["iterations"], episodes=run.state["episodes"]
        )

    def on_evaluation(self, run, result):
        run.state["evaluations"] += 1
        run.log(evaluations=run.state["evaluations"], doubled=2 * result["return"])


class Scripted(hpcrl.Callback):
    """Runs a line of Python after the iteration that ends at each of the given env steps."""

    def __init__(self, **lines):
        self.lines = lines

    def on_iteration(self, run):
        exec(self.lines.get(f"at_{run.env_steps}", ""))


class Quarter(hpcrl.Callback):
    def on_start(self, run):
        run.set("algo.learning_rate", 0.25)


class FromElsewhere(hpcrl.Callback):
    def _on_step(self):
        return True


class Merit(hpcrl.Callback):
    """Makes the first trial of a search the best, and the others differ from it in weights and updates."""

    def on_start(self, run):
        if run.get("tune.trial"):
            run.set("algo.epochs", 1)
            run.set("algo.learning_rate", 0.01)

    def on_evaluation(self, run, result):
        run.log(merit=-run.get("tune.trial"))
