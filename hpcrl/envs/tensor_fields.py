"""Converts between a tensor env's own observations and actions and those of a spec, on their device."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from hpcrl.core.errors import InputError, SpaceError
from hpcrl.spaces import trees
from hpcrl.spaces.masks import NEGATIVE_MASK, may_be_unused
from hpcrl.spaces.spec import MASK, Spec

Tensors = dict[str, Tensor]


class TensorFields:
    """The conversions for a batch of `count` envs. Only `check` waits for a GPU."""

    def __init__(self, spec: Spec, count: int, device: torch.device) -> None:
        self.spec = spec
        self.count = count
        self.device = device
        self._faults: dict[str, Tensor] = {}  # by message, whether it applies
        if MASK in spec.fields and spec.fields[MASK].path is None and not spec.has_outside_mask:
            raise InputError(
                f"A tensor env's {MASK} must be one tensor in the observation, with a flag per option."
            )
        if sequences := [found.name for found in spec.sets if found.path is not None]:
            raise InputError(
                f"A tensor env's {sequences[0]} cannot be a Sequence. Make it a padded table with a mask, "
                "and declare both in env.entities."
            )
        self._scalings = [
            torch.tensor(np.array(part.scaling(), np.float32), device=self.device)
            for part in spec.actions.parts
        ]
        widths = spec.actions.widths
        self._part_of_option = torch.tensor(np.arange(len(widths)).repeat(widths), device=self.device)
        self._needs_option = torch.tensor(~may_be_unused(spec.actions), device=self.device)

    def check(self) -> None:
        """Raises SpaceError for the slips that `read` cannot see without waiting for a GPU."""
        for message, applies in self._faults.items():
            if applies.item():
                raise SpaceError(message)

    def for_env(self, action: Tensor) -> Any:
        actions, table, leaves = self.spec.actions, action.reshape(self.count, -1), []
        for part, at, (scale, offset, low, high) in zip(
            actions.parts, actions.columns, self._scalings, strict=True
        ):
            values = (table[:, at] * scale + offset).clamp(low, high).to(getattr(torch, part.dtype))
            leaves.append((part.path, values.reshape(self.count, *part.shape)))
        return trees.nest(leaves)

    def read(self, tree: Any, mask: Any = None, rows: Tensor | None = None) -> Tensors:
        """Copies an observation and any separate mask. With `rows`, only the rows that it flags count."""
        found = {}
        for name, field in self.spec.fields.items():
            try:
                value = mask if field.path is None else trees.pick(tree, field.path)
            except (LookupError, TypeError):
                raise self.spec.mismatch(name, tree) from None
            if field.path is None and mask is None:
                value = torch.ones(self.count, *field.shape, dtype=torch.bool, device=self.device)
            value = self.shaped(name, value, field.shape)
            found[name] = self._allowed(value, rows) if name == MASK else self._cast(name, value, rows)
        return found

    def _allowed(self, mask: Tensor, rows: Tensor | None) -> Tensor:
        """Does on the device what `flat_masks` does: a part of the action with no option gets them all."""
        if mask.dtype.is_signed:
            self._note_fault(NEGATIVE_MASK, ~(mask >= 0), rows)
        allowed = mask.bool()
        if len(self.spec.actions.choices) == 1:
            return (allowed | ~allowed.any(1, keepdim=True)).to(torch.uint8)
        options = torch.zeros(self.count, len(self.spec.actions.choices), device=self.device)
        options.index_add_(1, self._part_of_option, allowed.float())
        return (allowed | ((options == 0) & self._needs_option)[:, self._part_of_option]).to(torch.uint8)

    def _cast(self, name: str, value: Tensor, rows: Tensor | None) -> Tensor:
        """Returns a copy in the field's type, by the rules of `Spec.checked`."""
        field = self.spec.fields[name]
        cast = value.to(getattr(torch, field.dtype), copy=True)
        if value.dtype != cast.dtype and not cast.is_floating_point():
            given = value.float()
            slack = torch.where((given > 1).any(), 1, 1e-6) if field.is_image else 1e-6
            message = (
                f"The env gave an {name} of {value.dtype}, with values that the type {field.dtype} of "
                "its space cannot hold. Correct one of them."
            )
            self._note_fault(message, ~((given - cast).abs() < slack), rows)
        return cast

    def _note_fault(self, message: str, is_wrong: Tensor, rows: Tensor | None) -> None:
        by_env = is_wrong.reshape(self.count, -1).any(1)
        applies = (by_env if rows is None else by_env & rows).any()
        self._faults[message] = applies | self._faults.get(message, False)

    def shaped(self, name: str, value: Any, shape: tuple[int, ...]) -> Tensor:
        wanted = (self.count, *shape)
        if not isinstance(value, Tensor) or value.squeeze().shape != tuple(
            size for size in wanted if size != 1
        ):
            came = f"one of shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"{value!r:.60}"
            plain = (self.count,) if shape == (1,) else wanted
            raise SpaceError(
                f"With num_envs={self.count}, the env's {name} must be a torch tensor of shape {plain}, but "
                f"it gave {came}."
            )
        return value.detach().to(self.device).reshape(wanted)
