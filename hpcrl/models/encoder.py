"""Defines the encoders, which turn a batch of observations into feature vectors."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from hpcrl.config import ModelConfig
from hpcrl.config.arguments import restored
from hpcrl.config.references import resolve
from hpcrl.core.errors import InputError, user_traceback
from hpcrl.envs import Spec
from hpcrl.models.cnns import CNN, ImpalaResNet, NatureCNN
from hpcrl.models.modes import evaluating
from hpcrl.models.normalizer import Normalizer, SumOverRanks

Tensors = dict[str, Tensor]

CLIP = 10.0  # in standard deviations; bounds the effect of a feature that was constant so far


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
    return FieldEncoder(spec, config, normalize=normalize)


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
        fields, is_resnet = spec.inputs, config.encoder == "impala"
        # The ResNet also suits boards, which are too small for the Nature CNN.
        boards = {name for name, f in fields.items() if is_resnet and len(f.shape) == 3 and 0 not in f.shape}
        self._images = [name for name, field in fields.items() if field.is_image or name in boards]
        self._categories = {name: field for name, field in fields.items() if field.categories}
        self.vectors = [name for name in fields if name not in (*self._images, *self._categories)]
        cnns = [
            (ImpalaResNet if is_resnet else NatureCNN)(fields[name], config.channels) for name in self._images
        ]
        self.cnns = nn.ModuleList(cnns)
        numbers = sum(math.prod(fields[name].shape) for name in self.vectors)
        self.normalizer = Normalizer(numbers) if normalize and numbers else None
        one_hot = sum(field.categories * math.prod(field.shape) for field in self._categories.values())
        self.size = numbers + one_hot + sum(cnn.size for cnn in cnns)
        self.has_only_vectors = len(self.vectors) == len(fields)
        self.is_learned, self.default_hidden = bool(cnns), [512] if cnns else [64, 64]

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


class UsersEncoder(Encoder):
    """An encoder around the module that `model.factory` returns.

    The module gets batched tensors, nested in dicts and tuples as the env's own observations are.
    """

    default_hidden, is_learned = (), True

    def __init__(self, spec: Spec, config: ModelConfig, *, normalize: bool) -> None:
        super().__init__()
        self._spec = spec
        self.vectors = [name for name, field in spec.inputs.items() if field.dtype == "float32"]
        self.vectors = [name for name in self.vectors if not spec.inputs[name].is_image]
        self._widths = [math.prod(spec.inputs[name].shape) for name in self.vectors]
        self.normalizer = Normalizer(sum(self._widths)) if normalize and self.vectors else None
        name = f"model.factory {config.factory}"
        factory, space = resolve(str(config.factory), "model.factory"), spec.observation_space()
        try:
            self.module = factory(space, **restored(config.kwargs, "model.kwargs"))
            if not isinstance(self.module, nn.Module):
                raise InputError(f"{name} returned {self.module!r:.60}; it must return a torch.nn.Module.")
            with torch.no_grad(), evaluating(self):  # the pass also gives lazy layers their shapes
                features = self(example_observation(spec, 3))
        except InputError:
            raise
        except Exception as error:
            raise InputError(
                f"{user_traceback(error)}\n{name} raised this. It is called with the observation space and "
                f"model.kwargs, and its module with a batch of 3 observations: {spec}."
            ) from None
        is_tensor = isinstance(features, Tensor)
        if not (is_tensor and features.is_floating_point() and features.dim() == 2 and len(features) == 3):
            came = (
                f"{features.dtype} of shape {tuple(features.shape)}"
                if is_tensor
                else f"a {type(features).__name__}"
            )
            raise InputError(
                f"The module of {name} must return one float tensor of shape (batch, features); hpcrl adds "
                f"the heads. For a batch of 3 it returned {came}."
            )
        self.size = features.shape[1]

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
