"""The policy's head for actions whose parts point at entities or depend on each other."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from hpcrl.config import ModelConfig
from hpcrl.core.errors import InputError
from hpcrl.envs import Spec
from hpcrl.models.layers import OutputLinear
from hpcrl.models.trunk import Trunk
from hpcrl.spaces.actions import Link

Entities = Mapping[str, Tensor]  # each set's embeddings, [N, slots, width], by the name of its flags


class _Options(nn.Module):
    """A vector for each option of a discrete part: a learned one, or a projection of its entity."""

    def __init__(self, link: Link, options: int, width: int) -> None:
        super().__init__()
        self._present = link.present
        count = link.plain_options if link.present else options
        self.plain = nn.Parameter(torch.randn(1, count, width)) if count else None
        self.of_entity = nn.Linear(width, width) if link.present else None

    def forward(self, entities: Entities, rows: int) -> Tensor:
        """Returns [N, options, width]."""
        vectors = [] if self.plain is None else [self.plain.expand(rows, -1, -1)]
        if self._present and self.of_entity is not None:
            vectors.append(self.of_entity(entities[self._present]).float())
        return torch.cat(vectors, 1)


class LinkedHead(nn.Module):
    """Gives each part's scores, or its mean, after every series of the choices that it depends on.

    A part has a hidden vector for each such series, which is the sum of a query from the trunk's features and
    of the vectors of those choices. An option's score is the product of that and the option's own vector.
    """

    def __init__(self, trunk: Trunk, spec: Spec, config: ModelConfig, atoms: int = 1) -> None:
        """`spec` has what the actor sees. With several `atoms`, each option has that many outputs."""
        super().__init__()
        actions, width = spec.actions, config.attention.width
        _require_embeddings(spec, config)
        self._actions, self._width = actions, width
        self.queries = trunk.head(len(actions.contexts) * width)
        self.options = nn.ModuleList(
            _Options(actions.link(column), options, width) for column, options in enumerate(actions.choices)
        )
        sizes = [atoms * width] * len(actions.choices) + [1] * actions.numbers
        self.last = nn.ModuleList(OutputLinear(width, size) for size in sizes)

    def forward(self, features: Tensor, entities: Entities) -> Tensor:
        queries = self.queries(features).split(self._width, 1)
        options = [one(entities, features.shape[0]) for one in self.options]
        earlier: dict[
            int, Tensor
        ] = {}  # by column, the sum of the vectors of each series, [N, series, width]
        for link in self._actions.links:
            if link.after is not None:
                sums = options[link.after]
                if link.after in earlier:
                    sums = (earlier[link.after][:, :, None] + sums[:, None]).flatten(1, 2)
                earlier[link.column] = sums
        outputs = []
        for column, (query, last) in enumerate(zip(queries, self.last, strict=True)):
            result = last((query[:, None] + earlier.get(column, 0)).relu())
            outputs.append(self._scores(result, options[column]) if column < len(options) else result)
        return torch.cat([one.flatten(1) for one in outputs], 1)

    def _scores(self, hidden: Tensor, options: Tensor) -> Tensor:
        """Returns [N, series, options, atoms], in float32 as `OutputLinear` does."""
        hidden = hidden.unflatten(2, (-1, self._width))
        if hidden.shape[1:3] == (1, 1):  # three times as fast as so many products of tiny matrices
            return (options * hidden[:, 0]).sum(2)[:, None, :, None] / math.sqrt(self._width)
        if not torch.is_autocast_enabled(hidden.device.type):
            return options[:, None] @ hidden.mT / math.sqrt(self._width)
        with torch.autocast(hidden.device.type, enabled=False):
            return options[:, None] @ hidden.mT / math.sqrt(self._width)


def _require_embeddings(spec: Spec, config: ModelConfig) -> None:
    for present in filter(None, (link.present for link in spec.actions.links)):
        if config.factory:
            raise InputError(
                "A part of the action points at entities, whose embeddings come from the built-in encoder. "
                "Leave out model.factory, or points_at in env.action_parts."
            )
        if present not in spec.fields:
            raise InputError(
                f"A part of the action points at the entities of {present}, which the actor does not see. "
                "Take them out of model.critic_only, or list them in model.actor_sees."
            )


def policy_head(trunk: Trunk, spec: Spec, config: ModelConfig) -> nn.Module:
    """Returns the head for the spec's actions, which `head_outputs` runs."""
    return LinkedHead(trunk, spec, config) if spec.actions.links else trunk.head(spec.actions.outputs)


def head_outputs(head: nn.Module, features: Tensor, entities: Entities) -> Tensor:
    return head(features, entities) if isinstance(head, LinkedHead) else head(features)
