"""Rebuilds a policy from a weights file alone. Anyone may have written it, so nothing that it names runs."""

from collections.abc import Iterator
from pathlib import Path

import msgspec

from hpcrl.config.model import ModelConfig
from hpcrl.core.errors import InputError, RunError
from hpcrl.envs import Spec
from hpcrl.learning.algorithm import Algorithm
from hpcrl.learning.loading import from_weights
from hpcrl.results.output import printable
from hpcrl.runtime.learner.snapshots import Snapshot
from hpcrl.store import weights

_FIELD_TYPES = {"uint8", "int64", "float32"}
_EXPORT = "`hpcrl export RUN -o FILE.safetensors`"


def read(path: Path) -> bytes:
    """Returns the bytes of a weights file whose network is built in. Raises InputError for any other."""
    try:
        with path.open("rb") as file:
            weights.read_metadata(path)  # before a foreign file of any size is read whole
            data = file.read()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}. Check the path.") from None
    except RunError as error:
        raise InputError(printable(f"{error} Copy the whole file, or make one with {_EXPORT}.")) from None
    try:
        metadata = weights.metadata(data)  # of the very bytes that will be built
        own_parts = _own_parts(metadata)
    except (KeyError, TypeError, ValueError, msgspec.DecodeError) as error:
        raise _unusable(path, error) from None
    if own_parts:
        raise InputError(
            f"{path} needs code that is not part of hpcrl ({own_parts[0]!r:.100}), and loading a weights "
            "file never imports any. Give load_policy the run directory, which has that code, or export the "
            "policy from there as .onnx or .pt2."
        )
    if unknown := set(_field_types(metadata.spec)) - _FIELD_TYPES:  # each is looked up in torch
        raise _unusable(path, TypeError(f"an observation has the type {min(unknown)!r}"))
    return data


def rebuild(path: Path, data: bytes, like: Spec | None) -> Algorithm:
    """Returns the algorithm for the bytes that `read` gave. For `like`, see `from_weights`."""
    try:
        if model := Snapshot.from_arrays(weights.decode(data)).model:  # a file of players/ or population/
            data = weights.encode(model, weights.metadata(data))
        return from_weights(data, like=like)
    except Exception as error:  # only hpcrl's code has run, so the cause is in the file
        raise _unusable(path, error) from None


def _own_parts(metadata: weights.Metadata) -> list[str]:
    """Returns each `module:name` that building the network would import."""
    algo = metadata.config["algo"]["name"]
    references = ModelConfig.model_validate(metadata.config["model"]).references
    return [algo, *references] if ":" in algo else references


def _field_types(spec: Spec) -> Iterator[str]:
    yield from (field.dtype for field in spec.fields.values())
    for group in spec.groups:
        yield from _field_types(group.spec)


def _unusable(path: Path, error: Exception) -> InputError:
    cause = f"it lacks {error}" if isinstance(error, KeyError) else " ".join(str(error).split())
    return InputError(
        printable(
            f"{path} does not describe a network that this release of hpcrl can build ({cause:.300}). If a "
            f"newer release wrote it, upgrade. Otherwise make it again with {_EXPORT}."
        )
    )
