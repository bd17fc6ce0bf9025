"""Compiles whole updates, and a rank's own acting, with `torch.compile`."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from hpcrl.core.failures import first_line

Result = TypeVar("Result")
Graph = Callable[..., Sequence[Any]]


class _Float(NamedTuple):
    """A float among an update's inputs. Its tensor is shared by all updates that get that value."""

    tensor: Tensor


class Compiler:
    """Runs updates and acting eagerly until `start`, and then compiled. On a GPU they become CUDA graphs."""

    def __init__(self, device: torch.device, changed_in_place: Callable[[], list[Tensor]]) -> None:
        """`changed_in_place` returns the tensors outside any module that updates write to."""
        self.is_on = False
        self.is_busy = False
        self.compilations = 0
        self.uses_graphs = device.type == "cuda"
        self._device = device
        self._changed_in_place = changed_in_place
        self._entered: set[Callable[..., Any]] = set()  # of `_update` and `_act`
        self._compiled: dict[Callable[..., Any], Callable[..., Any]] = {}
        self._scalar = functools.lru_cache(64)(lambda value: torch.full((), value, device=device))
        self._undo = contextlib.ExitStack()

    @property
    def is_used(self) -> bool:
        """Returns whether the run has made an update, or chosen an action, through this compiler."""
        return bool(self._entered)

    def start(self, warn: Callable[[str], None]) -> None:
        """Turns compiling on. If this node cannot compile, it warns and leaves it off."""
        self.is_busy = True
        from torch import _dynamo
        from torch._functorch import config as autograd_config

        try:
            torch.compile(_trial)(torch.ones(2, device=self._device))
        except RuntimeError as error:
            self.is_busy = False
            warn(
                "Training goes on without compiling, which needs a C++ compiler such as g++ on the node. "
                f"Load one, or set learner.compile=False. torch said: {first_line(error)}"
            )
            return
        for tensor in self._changed_in_place() if self.uses_graphs else ():
            _dynamo.mark_static_address(tensor)  # or torch captures no graph that writes to it
        handler = _dynamo.callback_handler
        self._undo.callback(_dynamo.reset)
        self._undo.callback(handler.remove_start_callback, handler.register_start_callback(self._on_start))
        self._undo.callback(handler.remove_end_callback, handler.register_end_callback(self._on_end))
        # What fails to compile runs eagerly.
        self._undo.enter_context(_dynamo.config.patch(suppress_errors=True))
        # This cache loses the guards on floats, so code would keep an old value of a setting that changes.
        self._undo.enter_context(autograd_config.patch(enable_autograd_cache=False))
        if hasattr(_dynamo.config, "trace_autograd_ops"):  # without it, each backward pass ends a graph
            self._undo.enter_context(_dynamo.config.patch(trace_autograd_ops=True))
        options: dict[str, Any] = {"triton.cudagraphs": self.uses_graphs, "size_asserts": False}
        if torch.are_deterministic_algorithms_enabled() and "deterministic" in torch._inductor.list_options():
            options["deterministic"] = True  # or kernels are chosen by timing them
        # An `explore` that computes with the step count would record a CUDA graph for each of its values.
        for_acting = options | {"triton.cudagraph_skip_dynamic_graphs": True}
        for entry, own in (_update, options), (_act, for_acting):
            self._compiled[entry] = torch.compile(entry, backend=functools.partial(self._backend, own))
        self.is_on = True
        self.is_busy = False

    def stop(self) -> None:
        self._undo.close()
        self.is_on = self.is_busy = False

    def _backend(self, options: dict[str, Any], graph: torch.fx.GraphModule, inputs: list[Any]) -> Graph:
        compiled = torch._inductor.compile(graph, inputs, options)
        return WithOwnOutputs(compiled).call if self.uses_graphs else compiled

    def _on_start(self, *_: object) -> None:
        self.is_busy = True

    def _on_end(self, *_: object) -> None:
        self.is_busy = False
        self.compilations += 1

    def update(self, update: Callable[..., Result], *inputs: Any) -> Result:
        """Returns `update(*inputs)`."""
        if self._runs_eagerly(_update):
            return update(*inputs)
        # As a tensor, a scheduled number can change without a new compilation.
        inputs = tuple(_Float(self._scalar(value)) if isinstance(value, float) else value for value in inputs)
        return self._run(_update, update, inputs)

    def act(self, decide: Callable[..., Result], *inputs: Any) -> Result:
        """Returns `decide(*inputs)`, which chooses actions and needs no gradients."""
        return decide(*inputs) if self._runs_eagerly(_act) else self._run(_act, decide, inputs)

    def _runs_eagerly(self, entry: Callable[..., Any]) -> bool:
        is_first = entry not in self._entered  # that call is eager, so that any lazy state exists
        self._entered.add(entry)
        return is_first or not self.is_on

    def _run(self, entry: Callable[..., Any], function: Callable[..., Result], inputs: tuple) -> Result:
        if self.uses_graphs:
            torch.compiler.cudagraph_mark_step_begin()
        return self._compiled[entry](function, *inputs)


class WithOwnOutputs:
    """Copies the tensors that a CUDA graph made, because the next step's graphs overwrite them.

    That covers what a function returns, and also what it logs or keeps in an attribute.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._is_new: list[bool] | None = None  # for each output: whether it is no view of an input

    def call(self, *inputs: Any) -> list[Any]:
        outputs = self._graph(*inputs)
        if self._is_new is None:
            given = {_memory_of(value) for value in inputs} | {None}
            self._is_new = [_memory_of(output) not in given for output in outputs]
        return [
            output.clone() if is_new else output for output, is_new in zip(outputs, self._is_new, strict=True)
        ]


def _memory_of(value: Any) -> int | None:
    return value.untyped_storage().data_ptr() if isinstance(value, Tensor) else None


def _trial(values: Tensor) -> Tensor:
    return values.sin() + 1


# torch limits the compilations of each function, so updates and acting enter through one each.


def _update(update: Callable[..., Result], *inputs: Any) -> Result:
    # Copies, as `rate *= 2` changes a tensor in place.
    own = [value.tensor.clone() if isinstance(value, _Float) else value for value in inputs]
    return tree_map_only(Tensor, Tensor.detach, update(*own))


def _act(decide: Callable[..., Result], *inputs: Any) -> Result:
    return decide(*inputs)


@torch._disable_dynamo  # unlike torch.compiler.disable, it imports the compiler only when it is called
def outside_graph(function: Callable[..., Result], *inputs: Any) -> Result:
    """Calls a function eagerly from code that is being compiled, which ends the graph there."""
    return function(*inputs)
