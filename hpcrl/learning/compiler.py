"""Compiles whole updates with `torch.compile`: the losses, their gradients and the optimisers' steps."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from hpcrl.core.failures import first_line

Result = TypeVar("Result")


class Compiler:
    """Runs updates eagerly until `start`, and compiled from then on. On a GPU they become CUDA graphs."""

    def __init__(self, device: torch.device, changed_in_place: Callable[[], list[Tensor]]) -> None:
        """`changed_in_place` returns the tensors outside any module that updates write to."""
        self._changed_in_place = changed_in_place
        self.is_on = self.is_busy = False
        self.compilations = 0
        self.has_updates = False  # whether the algorithm has made one through `call`
        self._device, self._uses_graphs = device, device.type == "cuda"
        self._scalar = functools.lru_cache(64)(lambda value: torch.full((), value, device=device))
        self._undo = contextlib.ExitStack()

    def start(self, warn: Callable[[str], None]) -> None:
        """Turns compiling on. If this node cannot compile, it warns and leaves it off."""
        self.is_busy = True
        from torch import _dynamo

        try:
            torch.compile(_trial)(torch.ones(2, device=self._device))
        except RuntimeError as error:
            self.is_busy = False
            warn(
                "Training goes on without compiling, which needs a C++ compiler such as g++ on the node. "
                f"Load one, or set learner.compile=False. torch said: {first_line(error)}"
            )
            return
        for tensor in self._changed_in_place() if self._uses_graphs else ():
            _dynamo.mark_static_address(tensor)  # or torch captures no graph that writes to it
        handler = _dynamo.callback_handler
        self._undo.callback(_dynamo.reset)
        self._undo.callback(handler.remove_start_callback, handler.register_start_callback(self._on_start))
        self._undo.callback(handler.remove_end_callback, handler.register_end_callback(self._on_end))
        self._undo.enter_context(
            _dynamo.config.patch(suppress_errors=True)
        )  # what fails to compile runs eagerly
        if hasattr(_dynamo.config, "trace_autograd_ops"):  # without it, each backward pass ends a graph
            self._undo.enter_context(_dynamo.config.patch(trace_autograd_ops=True))
        options: dict[str, Any] = {"triton.cudagraphs": self._uses_graphs, "size_asserts": False}
        if torch.are_deterministic_algorithms_enabled() and "deterministic" in torch._inductor.list_options():
            options["deterministic"] = True  # or kernels are chosen by timing them
        self._compiled = torch.compile(_detached, options=options)
        self.is_on, self.is_busy = True, False

    def stop(self) -> None:
        self._undo.close()
        self.is_on = self.is_busy = False

    def _on_start(self, *_: object) -> None:
        self.is_busy = True

    def _on_end(self, *_: object) -> None:
        self.is_busy, self.compilations = False, self.compilations + 1

    def call(self, update: Callable[..., Result], *inputs: Any) -> Result:
        """Returns `update(*inputs)`."""
        if not (self.is_on and self.has_updates):  # the first is eager, so that any lazy state exists
            self.has_updates = True
            return update(*inputs)
        if self._uses_graphs:
            torch.compiler.cudagraph_mark_step_begin()
        # As a tensor, a scheduled number can change without a new compilation.
        result = self._compiled(
            update, *(self._scalar(one) if isinstance(one, float) else one for one in inputs)
        )
        # A graph's next replay overwrites its outputs.
        return tree_map_only(Tensor, Tensor.clone, result) if self._uses_graphs else result


def _trial(values: Tensor) -> Tensor:
    return values.sin() + 1


def _detached(update: Callable[..., Result], *inputs: Any) -> Result:
    return tree_map_only(Tensor, Tensor.detach, update(*inputs))


@torch._disable_dynamo  # unlike torch.compiler.disable, it imports the compiler only when it is called
def outside_graph(function: Callable[..., Result], *inputs: Any) -> Result:
    """Calls a function eagerly from code that is being compiled, which ends the graph there."""
    return function(*inputs)
