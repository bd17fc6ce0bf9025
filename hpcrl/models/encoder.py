"""Defines the encoders, which turn a batch of observations into feature vectors."""

import math
from collections.abc import Sequence

import torch
from msgspec.structs import replace
from torch import Tensor, nn

from hpcrl.config import ModelConfig
from hpcrl.envs import Spec
from hpcrl.models.cnns import CNN, make_cnn
from hpcrl.models.entities import EntityAttention
from hpcrl.models.normalizer import Normalizer, SumOverRanks
from hpcrl.models.users_parts import TRIAL_ROWS, feature_count, trying, users_module
from hpcrl.spaces.entities import EntitySet

Tensors = dict[str, Tensor]
"""Tensors by name. A plain observation is under "observation", and a dict's key `a` under "observation.a"."""

CLIP = 10.0  # in standard deviations; bounds the effect of a feature that was constant so far
# The numbers of axes with which a field goes to the CNN, even if it is too small to count as an image.
_BOARD_AXES = {"nature": (), "impala": (3,), "grid": (2, 3)}


class Encoder(nn.Module):
    """The base of the modules that map N observations to features, [N, size]."""

    size: int  # the number of output features
    default_hidden: Sequence[int]  # the default widths of the dense layers after it
    is_learned: bool  # whether it has CNNs or a user's module
    vectors: list[str]  # the fields that hold neither images nor categories
    normalizer: Normalizer | None  # of all their numbers

    def describe(self) -> dict[str, str]:
        """Returns how each field is encoded, by the field's name."""
        raise NotImplementedError

    def arrange(self, observation: Tensors) -> Tensors:
        """Puts images in the memory order that `forward` uses, so that repeated passes need not do so."""
        return observation

    def observe(
        self, observation: Tensors, sum_over_ranks: SumOverRanks, counted: Tensor | None = None
    ) -> None:
        """Adds a batch to the normaliser's statistics, if there is one, as `Normalizer.update` does."""
        if self.normalizer:
            self.normalizer.update(self._numbers(observation), sum_over_ranks, counted)

    def _numbers(self, observation: Tensors) -> Tensor:
        return _joined([observation[name][:, None].flatten(1).float() for name in self.vectors])


def make_encoder(spec: Spec, config: ModelConfig, *, normalize: bool = False) -> Encoder:
    if config.factory:
        return UsersEncoder(spec, config, normalize=normalize and not config.raw_inputs)
    return (EntityEncoder if spec.sets else FieldEncoder)(spec, config, normalize=normalize)


def encoded(encoder: nn.Module, observation: Tensors) -> tuple[Tensor, Tensors]:
    """Returns the features, and each set's embeddings, [N, slots, width], by the name of its flags."""
    return encoder.encode(observation) if isinstance(encoder, EntityEncoder) else (encoder(observation), {})


def example_observation(spec: Spec, count: int) -> Tensors:
    """Returns `count` constant observations of the right shapes and types, for a trial forward pass."""
    return {
        name: torch.full(
            (count, *field.shape), field.start if field.categories else 1, dtype=getattr(torch, field.dtype)
        )
        for name, field in spec.fields.items()
    }


class FieldEncoder(Encoder):
    """The default encoder, which concatenates flattened vectors, one-hot categories and CNN features."""

    def __init__(self, spec: Spec, config: ModelConfig, *, normalize: bool) -> None:
        super().__init__()
        fields, axes = spec.inputs, _BOARD_AXES[config.encoder]
        boards = {name for name, field in fields.items() if len(field.shape) in axes and 0 not in field.shape}
        self._images = [name for name, field in fields.items() if field.is_image or name in boards]
        self._categories = {name: field for name, field in fields.items() if field.categories}
        if config.encoder == "grid":  # which makes planes of a board's categories itself
            self._categories = {name: field for name, field in self._categories.items() if name not in boards}
        self.vectors = [name for name in fields if name not in (*self._images, *self._categories)]
        cnns = [make_cnn(fields[name], config) for name in self._images]
        self.cnns = nn.ModuleList(cnns)
        numbers = sum(math.prod(fields[name].shape) for name in self.vectors)
        self.normalizer = Normalizer(numbers) if normalize and numbers else None
        one_hot = sum(field.categories * math.prod(field.shape) for field in self._categories.values())
        self.size = numbers + one_hot + sum(cnn.size for cnn in cnns)
        self.has_only_vectors = len(self.vectors) == len(fields)
        self.is_learned = bool(cnns)
        self.default_hidden = [max(cnn.dense_width for cnn in cnns)] if cnns else [64, 64]

    def describe(self) -> dict[str, str]:
        cnns = zip(self._images, self.cnns, strict=True)
        return (
            {name: cnn.describe() for name, cnn in cnns if isinstance(cnn, CNN)}
            | dict.fromkeys(self._categories, "one-hot")
            | dict.fromkeys(self.vectors, "flattened" + " and normalised" * bool(self.normalizer))
        )

    def forward(self, observation: Tensors) -> Tensor:
        parts = []
        if self.vectors:
            numbers = self._numbers(observation)
            parts.append(self.normalizer(numbers).clamp_(-CLIP, CLIP) if self.normalizer else numbers)
        for name, field in self._categories.items():
            parts.append(
                nn.functional.one_hot(observation[name] - field.start, field.categories).flatten(1).float()
            )
        if self.is_learned:
            parts += [cnn(observation[name]) for name, cnn in zip(self._images, self.cnns, strict=True)]
        return _joined(parts)

    def arrange(self, observation: Tensors) -> Tensors:
        cnns = zip(self._images, self.cnns, strict=True)
        return observation | {
            name: cnn.arrange(observation[name]) for name, cnn in cnns if isinstance(cnn, CNN)
        }


class EntityEncoder(Encoder):
    """The encoder of observations with sets. No weight or statistic depends on their numbers of slots."""

    is_learned, normalizer = True, None

    def __init__(self, spec: Spec, config: ModelConfig, *, normalize: bool) -> None:
        super().__init__()
        self._spec, rest = spec, spec.without_sets()
        self.rest = FieldEncoder(rest, config, normalize=normalize) if rest.inputs else None
        self._each = [FieldEncoder(_entity(spec, found), config, normalize=normalize) for found in spec.sets]
        self.sets = nn.ModuleList(self._each)
        others = self.rest.size if self.rest else 0
        self.attention = EntityAttention(others, [one.size for one in self._each], config.attention)
        self.size = others + self.attention.size
        self.default_hidden = self.rest.default_hidden if self.rest and self.rest.is_learned else [128]
        self.vectors = [name for name in spec.inputs if name not in rest.inputs]
        self.vectors += self.rest.vectors if self.rest else []

    def describe(self) -> dict[str, str]:
        described = self.rest.describe() if self.rest else {}
        for found, encoder in zip(self._spec.sets, self._each, strict=True):
            described |= {
                name: f"each entity {how}, then attention" for name, how in encoder.describe().items()
            }
            described[found.present] = "says which entities are present"
        return described

    def _entities(self, observation: Tensors, found: EntitySet) -> tuple[Tensors, Tensor]:
        """Returns a set's columns, [N * slots, ...], with the padding blanked, and its flags, [N, slots]."""
        is_present, columns = observation[found.present] != 0, {}
        for name in found.columns:
            field = self._spec.fields[name]
            is_absent = ~is_present.reshape(-1, *[1] * (len(field.shape) - 1))
            columns[name] = observation[name].flatten(0, 1).masked_fill(is_absent, field.start)
        return columns, is_present

    def encode(self, observation: Tensors) -> tuple[Tensor, Tensors]:
        rest, sets, flags = self.rest(observation) if self.rest else None, [], []
        for found, encoder in zip(self._spec.sets, self._each, strict=True):
            columns, is_present = self._entities(observation, found)
            sets.append(encoder(columns).unflatten(0, (-1, is_present.shape[1])))
            flags.append(is_present)
        features, embeddings = self.attention(rest, sets, flags)
        by_name = {found.present: one for found, one in zip(self._spec.sets, embeddings, strict=True)}
        return features if rest is None else torch.cat([rest, features], 1), by_name

    def forward(self, observation: Tensors) -> Tensor:
        return self.encode(observation)[0]

    def arrange(self, observation: Tensors) -> Tensors:
        return self.rest.arrange(observation) if self.rest else observation

    def observe(
        self, observation: Tensors, sum_over_ranks: SumOverRanks, counted: Tensor | None = None
    ) -> None:
        if self.rest:
            self.rest.observe(observation, sum_over_ranks, counted)
        for found, encoder in zip(self._spec.sets, self._each, strict=True):
            columns, is_present = self._entities(observation, found)
            weights = is_present if counted is None else is_present * counted[:, None]
            encoder.observe(columns, sum_over_ranks, weights.flatten())


def _entity(spec: Spec, found: EntitySet) -> Spec:
    """Returns the spec of one entity of a set."""
    fields = {name: replace(spec.fields[name], shape=spec.fields[name].shape[1:]) for name in found.columns}
    return Spec({name: field.detected() for name, field in fields.items()}, spec.actions)


class UsersEncoder(Encoder):
    """An encoder around the module that `model.factory` returns.

    The module gets batched tensors, nested in dicts and tuples as the env's own observations are.
    """

    default_hidden, is_learned = (), True

    def __init__(self, spec: Spec, config: ModelConfig, *, normalize: bool) -> None:
        super().__init__()
        self._spec = spec
        # Sets stay as they are, as their padding would enter the statistics.
        self.vectors = [
            name for name, field in spec.without_sets().inputs.items() if field.dtype == "float32"
        ]
        self.vectors = [name for name in self.vectors if not spec.inputs[name].is_image]
        self._widths = [math.prod(spec.inputs[name].shape) for name in self.vectors]
        self.normalizer = Normalizer(sum(self._widths)) if normalize and self.vectors else None
        key, reference = "model.factory", str(config.factory)
        use = (
            "It is called with the observation space and model.kwargs, and its module with a batch of "
            f"{TRIAL_ROWS} observations: {spec}."
        )
        self.module = users_module(key, reference, (spec.observation_space(),), config.kwargs, use)
        with trying(self, f"{key} {reference}", use):
            features = self(example_observation(spec, TRIAL_ROWS))
        self.size = feature_count(features, f"{key} {reference}")

    def describe(self) -> dict[str, str]:
        how = f"{type(self.module).__name__}, from model.factory"
        normalized = self.vectors if self.normalizer else []
        return dict.fromkeys(self._spec.inputs, how) | dict.fromkeys(normalized, f"normalised, then {how}")

    def forward(self, observation: Tensors) -> Tensor:
        if self.normalizer:
            parts = self.normalizer(self._numbers(observation)).clamp(-CLIP, CLIP).split(self._widths, 1)
            observation = observation | {
                name: part.reshape(observation[name].shape)
                for name, part in zip(self.vectors, parts, strict=True)
            }
        return self.module(self._spec.tree(observation))


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), 1)
