"""Reads what a command is to train: a config file, a dict, or a run that it repeats."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hpcrl.client.repeating import Original
from hpcrl.compat.loading import ConfigSource
from hpcrl.config import Config

Given = Path | Mapping[str, Any]


class Source:
    """Where new runs get their config and their code. It is read once, however many runs are made from it."""

    def __init__(self, given: Given, settings: Mapping[str, Any]) -> None:
        """`settings` has the dotted keys that the command sets or sweeps."""
        self.file: Path | None = None
        self.original: Original | None = None
        self._reader: Original | ConfigSource
        if isinstance(given, Path) and given.is_dir():
            self.original = self._reader = Original.open(given, settings)
        else:
            self.file = given if isinstance(given, Path) else None
            self._reader = ConfigSource(given)

    def load(
        self, overrides: Mapping[str, Any], defaults: Mapping[str, Any] | None = None, *, trains: bool = False
    ) -> Config:
        """Returns the validated config. The arguments are those of `ConfigSource.load`."""
        if isinstance(self._reader, Original):
            return self._reader.load(overrides, defaults)
        return self._reader.load(overrides, defaults, trains=trains)
