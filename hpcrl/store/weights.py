"""Holds the format of weights files: safetensors, with metadata from which the policy can be rebuilt."""

import hashlib
import os
from pathlib import Path
from typing import Any

import msgspec
import safetensors
import safetensors.numpy

from hpcrl.config.credentials import HIDDEN, hidden
from hpcrl.config.env import is_atari
from hpcrl.core.errors import RunError
from hpcrl.envs import Arrays, Spec
from hpcrl.store.files import FORMAT, require_known_format
from hpcrl.store.record import Progress

_SOURCE_KEYS = ("dataset", "teacher", "expert")  # of `algo`: what a policy has learned from
_KWARGS_KEYS = ("kwargs", "critic_kwargs", "memory_kwargs")  # of `model`: what the user's own parts get
_FINGERPRINT = "sha256:"


class Metadata(msgspec.Struct, frozen=True):
    """What a weights file says about its weights, including all that is needed to rebuild the policy."""

    spec: Spec
    config: dict[str, Any]  # of the run that made the weights; a file holds only its `policy_config`
    progress: Progress
    format: int = FORMAT


def policy_config(config: dict[str, Any]) -> dict[str, Any]:
    """Returns the part of a run's config that rebuilds its policy. People pass weights files around."""
    algo = dict(config["algo"])
    for key in _SOURCE_KEYS:
        if key in algo:
            algo[key] = _without_paths(algo[key])
    env_id = config["env"].get("id")
    env: dict[str, Any] = {"id": env_id if is_atari(env_id) else HIDDEN}  # Atari has other defaults in `algo`
    if config["env"].get("masks"):  # a step may then come without a mask
        env["masks"] = True
    model = hidden(config["model"], "model")
    if pretrained := config["model"].get("pretrained"):
        model["pretrained"] = {name: fingerprint(source) for name, source in pretrained.items()}
    return {
        "seed": config["seed"],  # of any random parts that are not among the weights
        "env": env,
        "algo": hidden(algo, "algo"),
        "model": model,
        "checkpoint": {"keep_every_steps": config["checkpoint"].get("keep_every_steps")},
    }


def for_sharing(metadata: Metadata) -> Metadata:
    """Returns the metadata without any path, even one that the user's own algorithm or network is given.

    A run's own files keep those, as another run may have to build that network for a teacher or an opponent.
    """
    config = policy_config(metadata.config)
    config["algo"] = _without_paths(config["algo"])
    config["model"] |= {key: _without_paths(config["model"].get(key, {})) for key in _KWARGS_KEYS}
    return msgspec.structs.replace(metadata, config=config)


def fingerprint(path: str) -> str:
    """Returns what a weights file holds in place of a path, which tells only whether another is the same."""
    return path if path.startswith(_FINGERPRINT) else _FINGERPRINT + digest(os.fsencode(path))


def _without_paths(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_paths(item) for item in value]
    if isinstance(value, dict):
        return {_without_paths(key): _without_paths(item) for key, item in value.items()}
    return HIDDEN if isinstance(value, str) and "/" in value else value


def encode(arrays: Arrays, metadata: Metadata | None = None) -> bytes:
    if not metadata:
        return safetensors.numpy.save(arrays)
    public = msgspec.structs.replace(metadata, config=policy_config(metadata.config))
    return safetensors.numpy.save(arrays, {"hpcrl": msgspec.json.encode(public).decode()})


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
            text = (file.metadata() or {}).get("hpcrl")
        if text is None:
            raise RunError(f"{path} is not a weights file of hpcrl, as it does not describe its network.")
        require_known_format(msgspec.json.decode(text)["format"], path)
        return msgspec.json.decode(text, type=Metadata)
    except (safetensors.SafetensorError, msgspec.DecodeError, KeyError, TypeError) as error:
        raise RunError(f"{path} is damaged, or is not a weights file of hpcrl ({error}).") from None
