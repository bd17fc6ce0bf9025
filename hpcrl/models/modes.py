"""Runs a network as it acts, and then gives each of its parts the mode that it had."""

import contextlib
from collections.abc import Iterator

from torch import nn


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Puts the model in `eval()` mode for the block. Parts that were in that mode before stay in it."""
    held = [module for module in model.modules() if not module.training]
    model.eval()
    try:
        yield
    finally:
        model.train()  # which a user's module may override, to keep a part of itself in `eval()`
        for module in held:
            module.training = False
