"""Reads what a command is to train: a config file, a dict, or a run that it repeats."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from hpcrl.client.repeating import Original
from hpcrl.compat.loading import ConfigSource
from hpcrl.config import Config
from hpcrl.config.changes import flat
from hpcrl.config.forms import has_keys

Given = Path | Mapping[str, Any]


class Source:
    """Where new runs get their config and their code. It is read once, however many runs are made from it."""

    def __init__(self, given: Given, settings: Mapping[str, Any]) -> None:
        """`settings` has the dotted keys that the command sets or sweeps."""
        self.file: Path | None = None
        self.original: Original | None = None
        self._reader: Original | ConfigSource
        if isinstance(given, Path) and given.is_dir():
            self.original = self._reader = Original.open(given, _dotted_keys(settings))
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


def _dotted_keys(settings: Mapping[str, Any]) -> Iterator[str]:
    """Yields the keys that are set, also those inside a dict, as in model.pretrained={"actor": PATH}."""
    for key, value in settings.items():
        yield from flat(value, f"{key}.") if has_keys(value) else [key]
