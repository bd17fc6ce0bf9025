"""Defines `Trainer`, through which an algorithm uses its rank's device, replay and collectives."""

import copy
import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from hpcrl.algos.attributes import nearest, walk
from hpcrl.algos.compiler import Compiler, outside_graph
from hpcrl.algos.hindsight import make_hindsight
from hpcrl.algos.losses import Values
from hpcrl.algos.metrics import PendingMetrics
from hpcrl.algos.optimizer import Optimizer
from hpcrl.algos.plain_state import PlainState
from hpcrl.algos.registry import MODEL, Registrable, StateRegistry
from hpcrl.algos.update_rules import FusedAdam
from hpcrl.comm.collective import Collective
from hpcrl.config import AlgoConfig, Config
from hpcrl.config.algo_base import ReplayConfig
from hpcrl.core.errors import RunError
from hpcrl.core.seeds import GlobalGenerators, stream
from hpcrl.envs import Arrays
from hpcrl.models import Tensors
from hpcrl.models.encoder import FieldEncoder
from hpcrl.replay import Replay, Unrolls
from hpcrl.store.record import PlayerState

_READ_BYTES = 1 << 20  # of observations, which `Trainer.draws` reads at once

Result = TypeVar("Result")
Entry = TypeVar("Entry", bound=Registrable | Tensor)
Module = TypeVar("Module", bound=nn.Module)


class Draw(NamedTuple):
    """One rank's sample of steps from its replay shard."""

    place: np.ndarray  # [N]: the steps' indices in the replay
    weight: Tensor | None  # [N]: importance weights, or None if the draw was uniform


class Batch(NamedTuple):
    """One rank's N transitions for an update, on the device."""

    place: np.ndarray  # as in `Draw`
    weight: Tensor | None  # as in `Draw`
    observation: Tensors
    action: Tensor
    reward: Tensor  # [N]: weighted by algo.reward_weights
    discount: Tensor
    next_observation: Tensors
    next_q: Tensor | None = None  # a target network's values, if the algorithm adds them


class Trainer:
    """The services and counters that the runtime gives an algorithm on one learner rank."""

    def __init__(self, config: Config, ranks: Collective, device: torch.device) -> None:
        self.ranks = ranks
        self.device = device
        self.rng = stream(config.seed, "learner", ranks.rank)
        # The runtime keeps these counters over all ranks. `env_steps` includes the `new_steps` of the
        # current iteration.
        self.env_steps = 0
        self.new_steps = 0
        self.updates = 0
        self.player_state = PlayerState()
        self.algo = self._applied = config.algo
        self.registry = StateRegistry(ranks, device)
        self.metrics = PendingMetrics()
        self.compiler = Compiler(device, self._optimizer_state)
        self.replay: Replay | None = None
        self.least_replay_unrolls = 0  # this rank's share of a dataset, which the replay must hold whole
        self._config = config
        self._read_ahead: Batch | None = None
        self._prefetcher: ThreadPoolExecutor | None = None
        self._fetching: tuple[torch.cuda.Event, Tensor, Callable[[np.ndarray], None]] | None = None

    @property
    def player_steps(self) -> int:
        """Returns the env steps since the run began or, in a league, since the weights were last replaced."""
        return self.env_steps - self.player_state.player_began

    @property
    def learning_rate(self) -> float:
        return self.scheduled(self.algo.learning_rate)

    def scheduled(self, learning_rate: float) -> float:
        """Returns the given learning rate after applying `algo.learning_rate_schedule`."""
        last = self._config.stop.env_steps
        if self.algo.learning_rate_schedule == "linear" and last:
            return learning_rate * max(0.0, 1 - (self.env_steps - self.new_steps) / last)
        return learning_rate

    def weigh(self, reward: Values) -> Values:
        """Returns the sum of rewards [..., channels] over the channels, weighted by `algo.reward_weights`."""
        if not (weights := self.algo.reward_weights):
            return reward.sum(-1)
        return functools.reduce(operator.add, (reward[..., at] * one for at, one in enumerate(weights)))

    def standardized(self, values: Values) -> Values:
        """Standardises values by their mean and deviation over all ranks, which must call it together."""
        exact = (values if isinstance(values, Tensor) else torch.tensor(values)).double()
        (mean,), (variance,) = self._moments(exact)
        result = ((exact - mean) / (math.sqrt(max(0.0, variance)) + 1e-8)).float()
        return result if isinstance(values, Tensor) else result.numpy()

    def mean(self, values: Tensor) -> Tensor:
        """Returns the mean of all ranks' values, without a gradient. All ranks call it together."""
        if self.ranks.size == 1:
            return values.detach().mean()
        sums = torch.stack([values.detach().sum(), values.new_full((), values.numel())])
        outside_graph(self.ranks.sum_in_place, sums)
        return sums[0] / sums[1]

    def observe(self, unrolls: Unrolls, *networks: nn.Module) -> None:
        """Adds the unrolls to the networks' observation statistics. All ranks call it together."""
        encoders = [one for network in networks for one in network.modules() if isinstance(one, FieldEncoder)]
        names = {name for encoder in encoders if encoder.normalizer for name in encoder.vectors}
        if len(unrolls) and names:
            vectors = dataclasses.replace(unrolls, frames={name: unrolls.frames[name] for name in names})
            steps = np.divmod(np.arange(len(unrolls) * unrolls.length), unrolls.length)
            observation = self.tensors(vectors.observations(*steps))
            for encoder in encoders:
                encoder.observe(observation, self.ranks.sum)

    def explained_variance(self, predicted: Values, target: Values) -> dict[str, float]:
        """Returns that metric over all ranks, which must call it together. Constant targets have none."""
        (_, mean), (residual, variance) = self._moments(*map(self.tensor, (target - predicted, target)))
        return (
            {"explained_variance": 1 - residual / variance} if variance > 1e-12 * (variance + mean**2) else {}
        )

    def _moments(self, *values: Tensor) -> tuple[list[float], list[float]]:
        """Returns the mean and the variance over all ranks of each of some tensors of one shape."""
        exact = torch.stack(values).double().reshape(len(values), values[0].numel())
        sums = torch.stack([torch.ones_like(exact).sum(1), exact.sum(1), exact.square().sum(1)])
        count, total, squares = self.ranks.sum(sums.numpy(force=True))
        return (total / count).tolist(), (squares / count - (total / count) ** 2).tolist()

    def share(self, total: int) -> int:
        """Returns this rank's part of `total` items that are divided as evenly as possible among ranks."""
        return len(range(self.ranks.rank, total, self.ranks.size))

    def prepare(self, algorithm: Any) -> None:
        """Registers the model, calls the algorithm's `prepare`, and registers its attributes.

        The runtime calls it. It looks into containers and helper objects, at any depth.
        """
        self.register(MODEL, algorithm.model)
        # The seed is the same at every start, so that a random constant is too.
        with GlobalGenerators(int(stream(self._config.seed, "learner").integers(2**31))):
            algorithm.prepare(self)
        for found in nearest(algorithm), walk(algorithm):  # this order decides the names in checkpoints
            for kind in Registrable, nn.Parameter:  # a parameter may belong to one of the modules
                for name, part in found.items():
                    if isinstance(part, kind):
                        self.register(name, part)
            self.registry.add_stepped_parameters()
        self._plain_state = PlainState(algorithm, self.registry, self.ranks, self.device)

    def state(self) -> Arrays:
        """Returns all of the algorithm's state but its model and replay. All ranks call it together."""
        return self.registry.state() | self._plain_state.gather()

    def load(self, arrays: Arrays) -> set[str]:
        """Restores `state`. Returns the names of what it has no fitting state for."""
        return self._plain_state.restore(arrays) | self.registry.load(arrays)

    def iterate(self, algorithm: Any, unrolls: Any) -> Iterator[None]:
        """Lets the algorithm learn from an iteration's unrolls, and yields after each update.

        The runtime calls it. Schedules advance here, so their values are constant within an iteration.
        """
        self.new_steps = self._config.algo.cadence(self.ranks.size).iteration_steps
        if (current := self.algo.at(self.env_steps)) is not self._applied:
            algorithm.config = self.algo = self._applied = current
            for optimizer in self.registry.of_type(Optimizer).values():
                optimizer.max_grad_norm = current.max_grad_norm
                optimizer.weight_decay = current.weight_decay
        self.env_steps += self.new_steps
        if len(unrolls) and isinstance(unrolls, Unrolls):  # steps on the device have no transform
            shape = unrolls.steps["reward"].shape
            is_known = np.isfinite(unrolls.steps["reward"])  # a dataset for cloning may have no rewards
            reward = _checked_rewards(algorithm.transform_rewards(unrolls, self), shape, is_known)
            unrolls = dataclasses.replace(unrolls, steps=unrolls.steps | {"reward": reward})
        for metrics in algorithm.learn(unrolls, self):
            self.updates += 1
            self.metrics.add(metrics)
            yield

    def log(self, **values: Tensor | float) -> None:
        """Adds numbers to the training metrics, as if `learn` had yielded them."""
        if torch.compiler.is_compiling():
            outside_graph(self._log_copies, values)
        else:
            self._log_copies(values)

    def _log_copies(self, values: dict[str, Tensor | float]) -> None:
        """Keeps copies, as the next replay of a CUDA graph overwrites the tensors that it made."""
        self.metrics.add(tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), values))

    def register(self, name: str, entry: Entry) -> Entry:
        """Registers a module, tensor, optimiser or scheduler to be saved and kept equal across ranks.

        Attributes of the algorithm are registered automatically. All ranks must call it together, in
        `prepare`. It returns `entry`.
        """
        self.registry.add(name, entry)
        return entry

    def make_optimizer(
        self, name: str, parameters: Iterable[nn.Parameter], epsilon: float = 1e-8, *, decays: bool = True
    ) -> Optimizer:
        """Returns a registered `algo.optimizer`, which averages the ranks' gradients and clips the mean.

        Without `decays`, `algo.weight_decay` does not apply to it.
        """
        trained = [parameter for parameter in parameters if parameter.requires_grad]
        for parameter in trained:  # those of an extra module may still be on the CPU
            parameter.data = parameter.data.to(self.device, torch.float32)
        optimizer = Optimizer(
            trained,
            self.ranks,
            max_grad_norm=self.algo.max_grad_norm,
            epsilon=epsilon,
            settings=self.algo.optimizer_settings(),
            weight_decay=self.algo.weight_decay,
            decays=decays,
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
        torch._foreach_lerp_(list(target.parameters()), list(module.parameters()), step)
        for ours, theirs in zip(target.buffers(), module.buffers(), strict=True):
            ours.copy_(theirs)

    def make_replay(self, *, by_uses: bool = False) -> Replay:
        """Creates and returns this rank's replay shard.

        By default it serves `draw`, and the settings must be a `ReplayConfig`. With `by_uses` it serves
        `Replay.spend`, and its priorities count each unroll's remaining uses.
        """
        cadence = self._config.cadence
        alpha = 1.0 if by_uses else self._replay_config.priority_alpha * self._replay_config.prioritized
        slots = self.share(cadence.replay_capacity // cadence.unroll_steps)
        steps = max(slots, self.least_replay_unrolls) * cadence.unroll_steps
        self.replay = Replay(steps, cadence.unroll_steps, alpha, make_hindsight(self._config))
        return self.replay

    @property
    def _replay_config(self) -> ReplayConfig:
        assert isinstance(self.algo, ReplayConfig), "the algorithm's Config must be a ReplayConfig"
        return self.algo

    def updates_due(self) -> int:
        """Returns the number of updates that the replay ratio calls for in this iteration."""
        earned = self._replay_config.updates_earned
        return earned(self.env_steps) - earned(self.env_steps - self.new_steps)

    def draw(self, batches: int = 1) -> Draw:
        """Samples this rank's share of one or more batches from replay. All ranks call it together."""
        algo = self._replay_config
        assert self.replay is not None, "prepare() must call make_replay()"
        sample = self.replay.sample(batches * self.share(algo.batch_size), self.rng)
        # The sample is stratified and so sorted. Dealing it out gives each batch a step of every stratum.
        place, probability = (one.reshape(-1, batches).T.ravel() for one in sample)
        if not algo.prioritized:
            return Draw(place, None)
        weights = self.importance_weights(probability, algo.batch_size, algo.priority_beta_at(self.updates))
        return Draw(place, self.tensor(weights))

    def read(self, draw: Draw) -> Batch:
        """Returns the drawn steps as n-step transitions on the device."""
        if self._read_ahead and self._read_ahead.place is draw.place:
            return self._read_ahead._replace(weight=draw.weight)
        assert self.replay is not None, "prepare() must call make_replay()"
        drawn = self.replay.transitions(draw.place, self._replay_config.n_step, self.algo.discount)
        return Batch(
            *draw,
            observation=self.tensors(drawn.observation),
            action=self.tensor(drawn.action),
            reward=self.tensor(self.weigh(drawn.reward)),
            discount=self.tensor(drawn.discount),
            next_observation=self.tensors(drawn.next_observation),
        )

    def draws(self) -> Iterator[Draw]:
        """Yields a draw for each update that is due, ready to be `read`. All ranks call it together.

        Uniform replay is read for many updates at once, which saves calls and copies to the device.
        """
        left, count = self.updates_due(), 1
        while left:
            draw = self.draw(count)
            whole, size = self.read(draw), len(draw.place) // count
            for rows in (slice(start, start + size) for start in range(0, len(draw.place), size)):
                self._read_ahead = tree_map_only((Tensor, np.ndarray), operator.itemgetter(rows), whole)
                yield Draw(*self._read_ahead[:2])
            left, batch_bytes = left - count, sum(one.nbytes for one in whole.observation.values()) // count
            count = min(left, max(1, _READ_BYTES // batch_bytes)) if draw.weight is None else 1

    def importance_weights(self, probability: np.ndarray, batch_size: int, beta: float) -> np.ndarray:
        """Returns importance weights for this rank's share of a batch, with a maximum of 1 over all ranks.

        `probability` is each step's chance within this rank's shard, and `batch_size` counts all ranks.
        """
        weights = (probability * len(probability) / batch_size) ** -beta
        return (weights / self.ranks.max(weights.max(keepdims=True))).astype(np.float32)

    def enable_prefetch(self) -> None:
        """Gives `ahead` a background thread, which helps only with long work done mostly outside Python."""
        on_gpu = self.device.type == "cuda"
        self._prefetcher = ThreadPoolExecutor(
            1, "prefetch", lambda: torch.cuda.set_device(self.device) if on_gpu else None
        )

    def ahead(self, work: Callable[[], Result]) -> Callable[[], Result]:
        """Schedules `work` and returns a function that gives its result.

        The work runs during the next update if there is a background thread, and otherwise when the result is
        asked for. It must therefore use no random state, no collective and nothing that the update changes.
        """
        return self._prefetcher.submit(work).result if self._prefetcher else work

    def fetch(self, tensor: Tensor, use: Callable[[np.ndarray], None]) -> None:
        """Calls `use` with the tensor as a numpy array.

        For a GPU tensor the call waits until the next `fetch` or `finish_fetch`, to keep the GPU busy. A
        report may end that wait at any time, so a deterministic run has none.
        """
        if not tensor.is_cuda or self._config.deterministic:
            use(tensor.numpy(force=True))
            return
        copy, copied = tensor.detach().to("cpu", non_blocking=True), torch.cuda.Event()
        copied.record()
        self.finish_fetch()
        self._fetching = copied, copy, use

    def finish_fetch(self) -> None:
        """Completes any pending `fetch`. The runtime calls it after each iteration and before a save."""
        if self._fetching:
            (copied, copy, use), self._fetching = self._fetching, None
            copied.synchronize()
            use(copy.numpy())

    def tensor(self, array: np.ndarray | Tensor) -> Tensor:
        """Returns the array as a tensor on the device. On the CPU the two may share memory.

        A copy to a GPU does not block, so the host can prepare a batch while the GPU learns from the last.
        """
        if isinstance(array, Tensor):
            return array
        tensor = torch.from_numpy(array if array.flags.writeable else array.copy())
        return (tensor.pin_memory() if self.device.type == "cuda" else tensor).to(
            self.device, non_blocking=True
        )

    def tensors(self, arrays: Mapping[str, np.ndarray | Tensor]) -> Tensors:
        return {name: self.tensor(array) for name, array in arrays.items()}

    def forward(self, module: Callable[..., Any], *inputs: Any) -> Any:
        """Calls the module in `learner.precision`, which is float32 or bfloat16 autocast."""
        if self._config.learner.precision == "fp32":
            return module(*inputs)
        with torch.autocast(self.device.type, torch.bfloat16):
            return module(*inputs)

    def compiled(self, update: Callable[..., Result], *inputs: Any) -> Result:
        """Calls a function that makes one update, compiled as a whole while learner.compile is on.

        Floats among the inputs then arrive as tensors, so that they can change without a new compilation.
        """
        return self.compiler.call(update, *inputs)


def _checked_rewards(reward: Any, shape: tuple[int, ...], is_known: np.ndarray) -> np.ndarray:
    reward = np.asarray(reward.numpy(force=True) if isinstance(reward, Tensor) else reward, np.float32)
    if reward.shape != shape:
        raise RunError(
            f'transform_rewards() must return the shape of unrolls.steps["reward"], which is {shape}: '
            f"unrolls, steps and channels. It returned {reward.shape}."
        )
    if not np.isfinite(reward[is_known]).all():
        raise RunError("transform_rewards() returned a non-finite reward. Correct it, or clip its result.")
    return reward
