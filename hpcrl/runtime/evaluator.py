"""Plays the weights that the coordinator names, to measure the policy during training."""

from collections.abc import Iterator

import numpy as np

from hpcrl.algos.factory import make_algorithm
from hpcrl.algos.network_actor import NetworkActor
from hpcrl.comm.messages import Evaluated, Evaluation, Event, Orders
from hpcrl.config import Config
from hpcrl.core.seeds import stream
from hpcrl.envs import Envs, Episode
from hpcrl.rollout.actors import Actor
from hpcrl.rollout.episodes import play_episodes, require_variant, summarize
from hpcrl.store import weights
from hpcrl.store.evaluations import EvaluationFiles
from hpcrl.store.files import Fence, await_path
from hpcrl.store.rundir import RunDir


class Evaluator:
    """The role that plays whole episodes with greedy actions."""

    def __init__(
        self, config: Config, envs: Envs, variants: dict[str, Envs], run: RunDir, fence: Fence
    ) -> None:
        """`variants` holds the envs of eval.envs, by name."""
        self.envs, self._variants, self._config, self._run, self._fence = envs, variants, config, run, fence
        for name, variant in variants.items():
            require_variant(envs.spec, variant.spec, f"eval.envs.{name}")
            variant.keep_alive = lambda: self.envs.keep_alive()
        self._actor = NetworkActor(make_algorithm(config, envs.spec), greedy=True)
        self._files = EvaluationFiles(run, fence)
        self._done: Evaluation | None = None  # the orders name it until the coordinator has the result

    def apply_orders(self, orders: Orders) -> Iterator[Event]:
        """Carries out the orders, and yields the resulting events."""
        if orders.evaluation and orders.evaluation != self._done:
            self._done = orders.evaluation
            yield self._evaluate(orders.evaluation)

    def close(self) -> None:
        for envs in self.envs, *self._variants.values():
            envs.close()

    def _play(self, actor: Actor, envs: Envs, episodes: int, rng: np.random.Generator) -> list[Episode]:
        return play_episodes(
            actor, envs, rng, episodes=episodes, max_steps=self._config.eval.max_episode_steps
        )

    def _measure(self, envs: Envs, order: Evaluation) -> dict[str, float]:
        rng = stream(self._config.seed, "retest" if order.is_retest else "evaluation", order.env_steps)
        return summarize(self._play(self._actor, envs, self._config.eval.episodes, rng))

    def _evaluate(self, order: Evaluation) -> Evaluated:
        """Plays eval.episodes episodes of the env, and of each of eval.envs."""
        path = self._files.path(order.env_steps)
        data = self._fence.do(path, await_path(path).read_bytes)
        self._actor.load(data)
        values = self._measure(self.envs, order)
        for name, envs in self._variants.items():
            values |= {f"{name}/{key}": value for key, value in self._measure(envs, order).items()}
        progress = weights.metadata(data).progress
        return Evaluated(order, progress, values.pop("return"), values.pop("return_std"), values)
