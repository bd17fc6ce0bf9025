"""Holds the format of weights files: safetensors, with metadata from which the policy can be rebuilt."""

import hashlib
from pathlib import Path
from typing import Any

import msgspec
import safetensors
import safetensors.numpy

from hpcrl.core.errors import RunError
from hpcrl.envs import Arrays, Spec
from hpcrl.store.files import FORMAT, require_known_format
from hpcrl.store.record import Progress


class Metadata(msgspec.Struct, frozen=True):
    """What a weights file says about its weights, including all that is needed to rebuild the policy."""

    spec: Spec
    config: dict[str, Any]  # of the run that made the weights
    progress: Progress
    eval_return: float | None = None
    format: int = FORMAT


def encode(arrays: Arrays, metadata: Metadata | None = None) -> bytes:
    header = {"hpcrl": msgspec.json.encode(metadata).decode()} if metadata else None
    return safetensors.numpy.save(arrays, header)


def decode(data: bytes) -> Arrays:
    return safetensors.numpy.load(data)


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def metadata(data: bytes) -> Metadata:
    """Returns the metadata in the bytes of a file that `read_metadata` has already accepted.

    A safetensors file begins with the length of its JSON header, in 8 bytes.
    """
    header = msgspec.json.decode(data[8 : 8 + int.from_bytes(data[:8], "little")])
    return msgspec.json.decode(header["__metadata__"]["hpcrl"], type=Metadata)


def read_metadata(path: Path) -> Metadata:
    """Returns a weights file's metadata. Raises `RunError` if the file is damaged or not from hpcrl."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            text = file.metadata()["hpcrl"]
        require_known_format(msgspec.json.decode(text)["format"], path)
        return msgspec.json.decode(text, type=Metadata)
    except (safetensors.SafetensorError, msgspec.DecodeError, KeyError, TypeError) as error:
        raise RunError(f"{path} is damaged, or is not a weights file of hpcrl ({error}).") from None
