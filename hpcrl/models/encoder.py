"""From observations, as the env gives them, to features."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from hpcrl.envs import Field, Spec
from hpcrl.models.normalizer import Normalizer, SumOverRanks

Tensors = dict[str, Tensor]

_CLIP = 10.0  # deviations; bounds the effect of a feature that was constant so far


class NatureCNN(nn.Module):
    """The convolutions of Mnih et al. (2015), on uint8 images in either layout."""

    def __init__(self, field: Field) -> None:
        super().__init__()
        shape = field.shape if len(field.shape) == 3 else (1, *field.shape)
        self._shape = shape
        self._channels_first = shape[0] <= shape[2]
        channels, *sides = shape if self._channels_first else (shape[2], shape[0], shape[1])
        self.layers = nn.Sequential()
        for width, kernel, stride in (32, 8, 4), (64, 4, 2), (64, 3, 1):
            self.layers.extend([nn.Conv2d(channels, width, kernel, stride), nn.ReLU(inplace=True)])
            channels, sides = width, [(side - kernel) // stride + 1 for side in sides]
        self.size = channels * math.prod(sides)

    def forward(self, images: Tensor) -> Tensor:
        images = images.reshape(-1, *self._shape)
        if not self._channels_first:
            images = images.permute(0, 3, 1, 2)
        # Channels-last is about twice as fast, and flattening in that order copies nothing.
        pixels = images.contiguous(memory_format=torch.channels_last).float().mul_(1 / 255)
        return self.layers(pixels).permute(0, 2, 3, 1).flatten(1)


class Encoder(nn.Module):
    """Joins a CNN's features for each image with the other fields, flattened or one-hot."""

    def __init__(self, spec: Spec, *, normalize: bool = False) -> None:
        super().__init__()
        self._images = [name for name, field in spec.fields.items() if field.is_image]
        self._categories = {name: field for name, field in spec.fields.items() if field.categories}
        self._vectors = [name for name in spec.fields if name not in (*self._images, *self._categories)]
        cnns = [NatureCNN(spec.fields[name]) for name in self._images]
        self.cnns = nn.ModuleList(cnns)
        numbers = sum(math.prod(spec.fields[name].shape) for name in self._vectors)
        self.normalizer = Normalizer(numbers) if normalize and numbers else None
        self.has_images = bool(cnns)
        self.size = numbers + sum(c.size for c in cnns) + sum(f.categories for f in self._categories.values())

    def forward(self, observation: Tensors) -> Tensor:
        parts = []
        if self._vectors:
            numbers = self._numbers(observation)
            parts.append(self.normalizer(numbers).clamp_(-_CLIP, _CLIP) if self.normalizer else numbers)
        for name, field in self._categories.items():
            parts.append(nn.functional.one_hot(observation[name] - field.start, field.categories).float())
        if self.has_images:
            parts += [cnn(observation[name]) for name, cnn in zip(self._images, self.cnns, strict=True)]
        return _joined(parts)

    def observe(self, observation: Tensors, sum_over_ranks: SumOverRanks) -> None:
        """Adds a batch to the normaliser's statistics."""
        if self.normalizer:
            self.normalizer.update(self._numbers(observation), sum_over_ranks)

    def _numbers(self, observation: Tensors) -> Tensor:
        return _joined(
            [observation[name].reshape(len(observation[name]), -1).float() for name in self._vectors]
        )


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), 1)
