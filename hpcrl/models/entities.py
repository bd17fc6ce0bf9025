"""The attention by which the entities of all sets, and the rest of an observation, inform each other."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from hpcrl.config.entities import AttentionConfig


class _Layer(nn.Module):
    """A transformer layer that normalises before each branch. It knows no positions."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self._heads = heads
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        self.dense = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width)
        )

    def forward(self, tokens: Tensor, is_present: Tensor) -> Tensor:
        # Split before the axes are swapped, their gradients are joined in one plain copy.
        parts = self.project(tokens).unflatten(2, (3, self._heads, -1)).unbind(2)
        query, key, value = (part.transpose(1, 2) for part in parts)
        seen = nn.functional.scaled_dot_product_attention(query, key, value, is_present[:, None, None])
        tokens = tokens + self.merge(seen.transpose(1, 2).flatten(2))
        return tokens + self.dense(tokens)


class EntityAttention(nn.Module):
    """Embeds the entities of several sets, and sums them up in `size` features.

    A summary token holds the rest of the observation. It is always present, so that no softmax is empty.
    """

    def __init__(self, rest: int, sizes: Sequence[int], config: AttentionConfig) -> None:
        """`rest` is the number of the other features, and `sizes` has that of an entity of each set."""
        super().__init__()
        width = config.width
        self.summary = nn.Parameter(torch.zeros(width))
        self.rest = nn.Linear(rest, width, bias=False) if rest else None
        self.first = nn.ModuleList(nn.Linear(size, width) for size in sizes)
        self.second = nn.Linear(width, width)
        self.layers = nn.ModuleList(_Layer(width, config.heads) for _ in range(config.layers))
        self.norm = nn.LayerNorm(width)
        self.size = width * (1 + len(sizes))

    def forward(
        self, rest: Tensor | None, sets: Sequence[Tensor], flags: Sequence[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        """Returns the features, [N, size], and each set's embeddings, [N, slots, width], 0 where absent."""
        summary = self.summary.expand(sets[0].shape[0], 1, -1)
        # Each entity sees the rest from the first layer on, as its worth is often relative to the agent.
        if self.rest is not None:
            summary = summary + self.rest(rest)[:, None]
        entities = [first(one) + summary for first, one in zip(self.first, sets, strict=True)]
        tokens = self.second(torch.cat([summary, *entities], 1).relu())
        is_present = torch.cat([torch.ones_like(flags[0][:, :1]), *flags], 1)
        for layer in self.layers:
            tokens = layer(tokens, is_present)
        tokens = self.norm(tokens) * is_present[..., None]
        summary, *embeddings = tokens.split([1, *(one.shape[1] for one in sets)], 1)
        # Unlike attention's averages, a maximum does not fade as other entities are added.
        peaks = [one.relu().amax(1) for one in embeddings]
        return torch.cat([summary[:, 0], *peaks], 1), embeddings
