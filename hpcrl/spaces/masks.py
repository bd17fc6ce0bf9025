"""Converts action masks, in any form that Gymnasium's `sample(mask=...)` takes, to one flag per option."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hpcrl.core.errors import SpaceError
from hpcrl.spaces import trees
from hpcrl.spaces.actions import ActionPart, Actions

NEGATIVE_MASK = (
    "The env gave an action_mask with a negative number or NaN, like a mask that is added to logits. "
    "Give 1 for an option that is allowed, and 0 for one that is not."
)


def flat_masks(actions: Actions, masks: Sequence[Any]) -> np.ndarray:
    """Returns a batch of masks as uint8 [N, options]. Raises ValueError or LookupError if one does not fit.

    A finished game may allow no option. The networks need at least one, so all are allowed then.
    """
    allowed, options = None, sum(actions.choices)
    with contextlib.suppress(TypeError, ValueError):  # most masks are flat already
        array = np.asarray(masks)
        allowed = _flags(array.reshape(len(masks), options)) if array.dtype != object else None
    if allowed is None:
        allowed = np.array([_flat(actions, mask) for mask in masks]).reshape(len(masks), options)
    if len(actions.choices) == 1:
        return (allowed | ~allowed.any(1, keepdims=True)).view(np.uint8)
    has_option = np.logical_or.reduceat(allowed, np.cumsum((0, *actions.choices[:-1])), 1)
    return (allowed | ~has_option.repeat(actions.choices, 1)).view(np.uint8)


def _flags(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind in "if" and not values.min(initial=0) >= 0:
        raise SpaceError(NEGATIVE_MASK)
    return values != 0


def _flat(actions: Actions, mask: Any) -> np.ndarray:
    is_whole = isinstance(mask, np.ndarray | list) and all(np.ndim(one) == 0 for one in mask)
    if is_whole and len(mask) == sum(actions.choices) and None not in list(mask):
        return _flags(np.asarray(mask))
    return np.concatenate(
        [_of_part(part, _branch(mask, part.path)) for part in actions.parts if part.choices]
    )


def _branch(mask: Any, path: trees.Path) -> Any:
    """Returns the part of a mask at `path`. None at any level allows everything below it."""
    for key in path:
        mask = None if mask is None else trees.pick(mask, (key,))
    return mask


def _of_part(part: ActionPart, mask: Any) -> np.ndarray:
    if mask is None:
        return np.ones(sum(part.choices), bool)
    values = _joined(mask)
    if len(values) == sum(part.choices):
        return _flags(values)
    if part.kind == "MultiBinary" and len(values) == len(part.choices) and values.dtype.kind in "iu":
        return np.stack([values != 1, values != 0], 1).ravel()  # 0 and 1 force the bit, and 2 leaves it free
    raise ValueError(f"a mask has {len(values)} elements for {sum(part.choices)} options")


def _joined(mask: Any) -> np.ndarray:
    if isinstance(mask, Mapping):
        raise ValueError("a mask is a dict where the action is not")
    return (
        np.concatenate([_joined(one) for one in mask]) if isinstance(mask, tuple | list) else np.ravel(mask)
    )
