"""`Trainer`, through which an algorithm gets optimisers, targets and replays that are saved and shared."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from hpcrl.comm.collective import Collective
from hpcrl.config import AlgoConfig, Config, ModelConfig
from hpcrl.core.errors import RunError
from hpcrl.core.seeds import GlobalGenerators, stream
from hpcrl.envs import Arrays, Envs
from hpcrl.learning.attributes import nearest, walk
from hpcrl.learning.batches import Batch
from hpcrl.learning.compiler import Compiler, outside_graph
from hpcrl.learning.metrics import PendingMetrics
from hpcrl.learning.optimizer import Optimizer
from hpcrl.learning.parts import PartRates
from hpcrl.learning.plain_state import PlainState
from hpcrl.learning.rank import Rank
from hpcrl.learning.registry import MODEL, Registrable, StateRegistry
from hpcrl.learning.replay import Draw, Replay
from hpcrl.learning.storages import make_storage
from hpcrl.learning.unrolls import Unrolls
from hpcrl.learning.update_rules import FusedAdam, TorchRule
from hpcrl.models import StateLayout
from hpcrl.models.encoder import Encoder
from hpcrl.models.teams import TeamEncoder

Result = TypeVar("Result")
Entry = TypeVar("Entry", bound=Registrable | Tensor)
Module = TypeVar("Module", bound=nn.Module)


class Trainer(Rank):
    """All that the runtime gives an algorithm on one learner rank. It keeps the algorithm's state.

    Attributes:
        device (torch.device): The rank's device.
        rng (np.random.Generator): This rank's own random generator.
        ranks (Collective): The rank's group. `ranks.sum(values)` sums an array or a tensor over all ranks,
            which must call it together.
        env_steps (int): The env steps of all ranks, with those of this iteration.
        new_steps (int): The env steps of all ranks in this iteration.
        updates (int): The number of updates so far.
    """

    def __init__(
        self,
        config: Config,
        ranks: Collective,
        device: torch.device,
        dataset_unrolls: int = 0,
        envs: Envs | None = None,
    ) -> None:
        """`dataset_unrolls` is this rank's share of an offline run's data, which a replay must hold whole.

        `envs` are the rank's own, if it steps any. Hindsight asks them for the rewards of other goals.
        """
        super().__init__(config, ranks, device)
        self.registry = StateRegistry(ranks, device, self.statistics)
        self.metrics = PendingMetrics()
        self.compiler = Compiler(device, self._optimizer_state)
        self.replays: list[Replay] = []
        self._applied = config.algo
        self._dataset_unrolls = dataset_unrolls
        self._envs = envs
        self._left_out: set[nn.Parameter] = set()  # given to `make_optimizer` while frozen
        self._rates = PartRates(ModelConfig(), nn.Module())  # until `prepare` has the model

    def observe(self, unrolls: Unrolls, *networks: nn.Module) -> None:
        """Adds the unrolls to the networks' observation statistics. All ranks call it together.

        Only networks that were built with `normalize_observations=True` keep any.
        """
        encoders = [encoder for network in networks for encoder in _normalizing(network)]
        if len(unrolls) and encoders:
            fields = None  # all, for a team
            if all(isinstance(encoder, Encoder) for encoder in encoders):
                fields = {name for encoder in encoders for name in encoder.vectors}  # type: ignore[union-attr]
            observation = unrolls.observations.every(fields=fields)
            for encoder in encoders:
                encoder.observe(observation, self.ranks.sum)

    def prepare(self, algorithm: Any) -> None:
        """Registers the model, calls the algorithm's `prepare`, and registers its attributes.

        The runtime calls it. It looks into containers and helper objects, at any depth.
        """
        self.state_layout = StateLayout.of(algorithm.model)
        self.register(MODEL, algorithm.model)
        self._rates = PartRates(self._config.model, algorithm.model)
        self._rates.freeze()
        # The seed is the same at every start, so that a random constant is too.
        with GlobalGenerators(int(stream(self._config.seed, "learner").integers(2**31))):
            algorithm.prepare(self)
        for found in nearest(algorithm), walk(algorithm):  # this order decides the names in checkpoints
            for kind in Registrable, nn.Parameter:  # a parameter may belong to one of the modules
                for name, part in found.items():
                    if isinstance(part, kind):
                        self.register(name, part)
            self.registry.add_stepped_parameters()
        self._check_optimizers()
        self._plain_state = PlainState(algorithm, self.registry, self.ranks, self.device)

    def _check_optimizers(self) -> None:
        made = self.registry.of_type(Optimizer).values()
        inner = [optimizer.rule.optimizer for optimizer in made if isinstance(optimizer.rule, TorchRule)]
        in_torch = self.registry.of_type(torch.optim.Optimizer)
        self._rates.check_optimizers(
            [parameter for optimizer in made for parameter in optimizer.parameters],
            {name: optimizer for name, optimizer in in_torch.items() if optimizer not in inner},
        )

    def state(self, *, all_arrays: bool = False) -> Arrays:
        """Returns all of the algorithm's state but its model and replay. All ranks call it together.

        With `all_arrays`, it can be loaded into an algorithm that has trained, and not only into a new one.
        """
        return self.registry.state() | self._plain_state.gather(all_arrays=all_arrays)

    def load(self, arrays: Arrays) -> set[str]:
        """Restores `state`. Returns the names of what it has no fitting state for."""
        return self._plain_state.restore(arrays) | self.registry.load(arrays)

    def iterate(self, algorithm: Any, unrolls: Unrolls, *, is_dataset: bool = False) -> Iterator[None]:
        """Lets the algorithm learn from an iteration's unrolls, and yields after each update.

        The runtime calls it. Schedules advance here, so their values are constant within an iteration.
        A dataset that is to lie beside live data comes first, in an iteration that has no env steps.
        """
        self.pinning = len(unrolls) if is_dataset else 0
        self.new_steps = 0 if is_dataset else self.cadence.iteration_steps
        if (current := self.algo.at(self.env_steps)) is not self._applied:
            algorithm.config = self.algo = self._applied = current
            for optimizer in self.registry.of_type(Optimizer).values():
                optimizer.max_grad_norm = current.max_grad_norm
                optimizer.weight_decay = current.weight_decay
        self.env_steps += self.new_steps
        if len(unrolls):
            unrolls = dataclasses.replace(
                unrolls, steps=unrolls.steps | {"reward": self._transformed_rewards(algorithm, unrolls)}
            )
        for metrics in algorithm.learn(unrolls, self):
            self.updates += 1
            self.metrics.add(metrics)
            yield
        self._require_unfrozen_to_train()

    def _require_unfrozen_to_train(self) -> None:
        if not any(parameter.requires_grad for parameter in self._left_out):
            return
        for name, parameter in self.registry.unstepped_parameters().items():
            if parameter in self._left_out:
                raise RunError(
                    f"{name} has been unfrozen, but no optimiser trains it, as it was frozen when the "
                    "optimiser was made. In prepare(), let it require gradients during super().prepare() or "
                    "make_optimizer(), and freeze it after that."
                )

    def _transformed_rewards(self, algorithm: Any, unrolls: Unrolls) -> Tensor:
        shape = tuple(unrolls.steps["reward"].shape)
        is_known = unrolls.steps["reward"].isfinite()  # a dataset for cloning may have no rewards
        result = algorithm.transform_rewards(unrolls, self)
        if not isinstance(result, Tensor):
            result = self.tensor(np.asarray(result, np.float32))
        if result.shape != shape:
            raise RunError(
                f'transform_rewards() must return the shape of unrolls.steps["reward"], which is {shape}: '
                f"unrolls, steps and channels. It returned {tuple(result.shape)}."
            )
        reward = result.detach().to(self.device, torch.float32)
        if not (reward.isfinite() | ~is_known).all():
            raise RunError(
                "transform_rewards() returned a non-finite reward. Correct it, or clip its result."
            )
        return reward

    def log(self, **values: Tensor | float) -> None:
        """Adds numbers to the training metrics, as if `learn` had yielded them.

        Pass a tensor as it is, because `.item()` would wait for the GPU. A name that hpcrl measures itself,
        such as `return`, becomes `algo/return`.
        """
        if torch.compiler.is_compiling():
            outside_graph(self._log_copies, values)
        else:
            self._log_copies(values)

    def _log_copies(self, values: dict[str, Tensor | float]) -> None:
        """Keeps copies, as a value may be a parameter, or another tensor that changes in place."""
        self.metrics.add(tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), values))

    def register(self, name: str, entry: Entry) -> Entry:
        """Registers a module, tensor, optimiser or scheduler to be saved and kept equal across ranks.

        Attributes of the algorithm are registered automatically. All ranks must call it together, in
        `prepare`. It returns `entry`.
        """
        self.registry.add(name, entry)
        return entry

    @torch.no_grad()
    def reinitialize(
        self, module: nn.Module, initialize: Callable[[nn.Module], object] | None = None
    ) -> None:
        """Gives the module new weights, the same on all ranks, and clears the optimisers' moments for them.

        What `model.frozen` names stays, and so does the module's target network. All ranks call it together.

        Args:
            module: The model, or any part of it or of another registered module.
            initialize: Is called with each module inside, containers too, as in `module.apply`. The default
                calls each layer's `reset_parameters`.
        """
        with self._rates.sparing_frozen(module):
            module.apply(initialize or _reset_parameters)  # type: ignore[arg-type]
        self.registry.start_anew(module)

    def make_optimizer(
        self, name: str, parameters: Iterable[nn.Parameter], epsilon: float = 1e-8, *, decays: bool = True
    ) -> Optimizer:
        """Returns a registered `algo.optimizer`, which averages the ranks' gradients and clips the mean.

        It follows `model.frozen` and `model.rates`. Several optimisers may share parameters.

        Args:
            name: Its name in checkpoints.
            parameters: What it trains.
            epsilon: The `eps` of Adam, AdamW and RMSprop.
            decays: Whether `algo.weight_decay` applies to it.
        """
        parameters = list(parameters)
        if not parameters:
            raise RunError(f"make_optimizer({name!r}) was given no parameters.")
        parameters = [parameter for parameter in parameters if self._rates.of(parameter)]
        trained = [parameter for parameter in parameters if parameter.requires_grad]
        self._left_out.update(parameter for parameter in parameters if not parameter.requires_grad)
        for parameter in trained:  # those of an extra module may still be on the CPU
            parameter.data = parameter.data.to(self.device)
        optimizer = Optimizer(
            trained,
            self.ranks,
            statistics=self.statistics,
            max_grad_norm=self.algo.max_grad_norm,
            epsilon=epsilon,
            settings=self.algo.optimizer_settings(),
            weight_decay=self.algo.weight_decay,
            decays=decays,
            rates=self._rates,
        )
        return self.register(name, optimizer)

    def _optimizer_state(self) -> list[Tensor]:
        rules = [optimizer.rule for optimizer in self.registry.of_type(Optimizer).values()]
        return [tensor for rule in rules if isinstance(rule, FusedAdam) for tensor in rule.traced_state]

    def set_config(self, algo: AlgoConfig) -> None:
        """Gives the next iteration other settings. The runtime calls it when a controller changes them."""
        self.algo = algo

    def make_target(self, name: str, module: Module) -> Module:
        """Returns a registered copy of the module that gets no gradients."""
        return self.register(name, copy.deepcopy(module).requires_grad_(False).eval())

    @staticmethod
    @torch.no_grad()
    def move_target(target: nn.Module, module: nn.Module, step: float = 1.0) -> None:
        """Moves the target's parameters the fraction `step` towards the module's, and copies its buffers."""
        parameters: list[Tensor] = list(module.parameters())
        if any(one.element_size() < 4 and one.requires_grad for one in parameters) and step < 1:
            raise RunError(
                "A target network with 16-bit weights would round a small algo.target_step away. Keep the "
                'weights that learn in float32, and set learner.precision="bf16" for speed.'
            )
        torch._foreach_lerp_(list(target.parameters()), parameters, step)
        for ours, theirs in zip(target.buffers(), module.buffers(), strict=True):
            ours.copy_(theirs)

    def make_replay(self, *, capacity: int | None = None, by_uses: bool = False) -> Replay:
        """Creates this rank's shard of a replay. Checkpoints know several replays by their order.

        Args:
            capacity: The steps that it holds over all ranks. The default is `algo.replay_capacity`.
            by_uses: Whether it serves `Replay.spend`, as IMPALA's does. Otherwise it serves `draw`, for which
                the settings must be a `ReplayConfig`.
        """
        unroll_steps = self.cadence.unroll_steps
        alpha = 1.0 if by_uses else self.replay_config.priority_alpha * self.replay_config.prioritized
        if capacity is None:
            slots = max(self.share(self.cadence.replay_capacity // unroll_steps), self._dataset_unrolls)
        else:
            slots = max(self.share(capacity // unroll_steps), 1)
        storage = make_storage(self._config, slots, alpha, self.device, self._envs, by_uses=by_uses)
        self.replays.append(Replay(storage, self))
        return self.replays[-1]

    def _replay_or_first(self, replay: Replay | None) -> Replay:
        if not self.replays:
            raise RunError("The algorithm has no replay. Call trainer.make_replay() in prepare().")
        return self.replays[0] if replay is None else replay

    def updates_due(self) -> int:
        """Returns the number of updates that the replay ratio calls for in this iteration.

        When a league replaces the weights it empties the replays, so the warm-up then begins again.
        """
        earned = self.replay_config.updates_earned
        return earned(self.player_steps) - earned(self.player_steps - self.new_steps)

    def draw(self, batches: int = 1) -> Draw:
        """Samples this rank's share of one or more batches from the first replay. All ranks call it."""
        return self._replay_or_first(None).draw(batches)

    def draws(self, replay: Replay | None = None) -> Iterator[Draw]:
        """Yields a draw for each update that is due, ready to be `read`. All ranks call it together.

        It draws from `replay`, or else from the first. It reads many uniform draws at once, which is faster
        than calling `draw` for each.
        """
        return self._replay_or_first(replay).draws(self.updates_due())

    def read(self, draw: Draw) -> Batch:
        """Returns the drawn steps as n-step transitions."""
        return self._replay_or_first(draw.replay).read(draw)

    def compiled(self, update: Callable[..., Result], *inputs: Any) -> Result:
        """Calls a function that makes one update, compiled as a whole while `learner.compile` is on.

        Floats among the inputs then arrive as tensors, so that they can change without a new compilation.
        """
        return self.compiler.update(update, *inputs)


def _normalizing(module: nn.Module) -> list[Encoder | TeamEncoder]:
    """Returns the outermost encoders in the module that keep statistics."""
    if isinstance(module, Encoder | TeamEncoder):
        return (
            [module]
            if any(isinstance(part, Encoder) and part.normalizer for part in module.modules())
            else []
        )
    return [encoder for child in module.children() for encoder in _normalizing(child)]


def _reset_parameters(layer: nn.Module) -> None:
    if callable(reset := getattr(layer, "reset_parameters", None)):
        reset()
