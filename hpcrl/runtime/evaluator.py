"""Plays the weights that the coordinator names, to measure the policy during training."""

from collections.abc import Iterator, Sequence

from hpcrl.comm.messages import Evaluated, Evaluation, Event, Orders
from hpcrl.config import Config
from hpcrl.core.seeds import stream
from hpcrl.envs import Envs
from hpcrl.learning.factory import make_algorithm
from hpcrl.learning.network_actor import NetworkActor
from hpcrl.rollout.actors import Actor, evaluated
from hpcrl.rollout.episodes import play_episodes, require_variant, summarize
from hpcrl.spaces.slots import sized_like
from hpcrl.store import weights
from hpcrl.store.evaluations import EvaluationFiles
from hpcrl.store.files import Fence, await_path
from hpcrl.store.rundir import RunDir


class EvaluatorHook:
    """Further work for the evaluator, such as a controller's."""

    def before_playing(self, envs: Envs, actor: Actor) -> None:
        """Is called before the evaluated weights play these envs."""

    def after_playing(self, order: Evaluation, weights: bytes) -> Iterator[Event]:
        """Is given the evaluated weights file before their result is reported, and yields any events."""
        return iter(())

    def apply_orders(self, orders: Orders) -> Iterator[Event]:
        """Carries out the controller's own orders, and yields the resulting events."""
        return iter(())


class Evaluator:
    """The role that plays whole episodes with greedy actions, but for eval.epsilon."""

    def __init__(
        self,
        config: Config,
        envs: Envs,
        variants: dict[str, Envs],
        run: RunDir,
        fence: Fence,
        hooks: Sequence[EvaluatorHook] = (),
    ) -> None:
        """`variants` holds the envs of eval.envs, by name."""
        self.envs = envs
        self._variants = variants
        self._config = config
        self._fence = fence
        self._hooks = hooks
        for name, variant in variants.items():
            require_variant(envs.spec, variant.spec, f"eval.envs.{name}")
            variant.keep_alive = lambda: self.envs.keep_alive()
        self._actor = NetworkActor(make_algorithm(config, envs.spec), greedy=True)
        # A variant with more or fewer slots for entities needs the same weights in a network of its size.
        self._resized = {
            name: NetworkActor(make_algorithm(config, spec), greedy=True)
            for name, variant in variants.items()
            if (spec := sized_like(envs.spec, variant.spec)) != envs.spec
        }
        self._files = EvaluationFiles(run, fence)
        self._done: Evaluation | None = None  # the orders name it until the coordinator has the result

    def apply_orders(self, orders: Orders) -> Iterator[Event]:
        """Carries out the orders, and yields the resulting events."""
        if orders.evaluation and orders.evaluation != self._done:
            self._done = orders.evaluation
            yield from self._evaluate(orders.evaluation)
        for hook in self._hooks:
            yield from hook.apply_orders(orders)

    def close(self) -> None:
        for envs in self.envs, *self._variants.values():
            envs.close()

    def _measure(self, envs: Envs, network: NetworkActor, order: Evaluation) -> dict[str, float]:
        for hook in self._hooks:
            hook.before_playing(envs, network)
        settings = self._config.eval
        rng = stream(self._config.seed, "retest" if order.is_retest else "evaluation", order.env_steps)
        actor = evaluated(network, envs.spec, self._config)
        return summarize(
            play_episodes(actor, envs, rng, episodes=settings.episodes, max_steps=settings.max_episode_steps)
        )

    def _evaluate(self, order: Evaluation) -> Iterator[Event]:
        """Plays eval.episodes episodes of the env, and of each of eval.envs."""
        path = self._files.path(order.env_steps)
        data = self._fence.do(path, await_path(path).read_bytes)
        for actor in self._actor, *self._resized.values():
            actor.load(data)
        values = self._measure(self.envs, self._actor, order)
        for name, envs in self._variants.items():
            own = self._measure(envs, self._resized.get(name, self._actor), order)
            values |= {f"{name}/{key}": value for key, value in own.items()}
        for hook in self._hooks:  # before the result, which may end the run
            yield from hook.after_playing(order, data)
        progress = weights.metadata(data).progress
        yield Evaluated(order, progress, values.pop("return"), values.pop("return_std"), values)
