"""Reads a native or a DI-engine config. Only the second kind imports the rest of this package."""

import ast
import functools
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hpcrl.config import Config
from hpcrl.config.loading import load, read_config, read_source
from hpcrl.core.errors import InputError

if TYPE_CHECKING:
    from hpcrl.compat.keys import Finding
    from hpcrl.compat.translation import ForeignFile

_EXPERIMENT = ("env.", "policy.", "reward_model.")
# How hpcrl's algorithms differ from DI-engine's whatever a config says. The manual lists them.
_KNOWN_DIFFERENCES = (
    "policy.recompute_adv",
    "policy.other.replay_buffer.max_use",
    "policy.learn.train_epoch",
)


class ConfigSource:
    """A config file or mapping. A file runs once, however many configs are made from it."""

    def __init__(self, source: Path | Mapping[str, Any], sections: Sequence[str] = ()) -> None:
        """The `sections` may be variables beside a native file's `config`."""
        self._native: Mapping[str, Any] = {}
        self._foreign: ForeignFile | None = None
        if not isinstance(source, Path):
            self._native = source
        elif _is_foreign(text := read_source(source), source):
            from hpcrl.compat import translation

            self._foreign = translation.ForeignFile(text, source)
        else:
            self._native = read_config(source, sections=sections)

    def load(
        self,
        overrides: Mapping[str, Any] | None = None,
        defaults: Mapping[str, Any] | None = None,
        *,
        trains: bool = False,
    ) -> Config:
        """Returns the validated config."""
        return load(self.read(overrides, trains=trains), overrides, defaults)

    def read(self, overrides: Mapping[str, Any] | None, *, trains: bool = False) -> Mapping[str, Any]:
        """Returns the source as a native mapping. A DI-engine file gives a warning per unsupported key.

        A command that `trains` is refused a key without which it would learn another task, or in another way.
        """
        if not self._foreign:
            return self._native
        path = self._foreign.path
        config, findings = self._foreign.translate(overrides or {})
        for finding in findings:
            if finding.fate != "unsupported":
                continue
            problem = f"{path.name}: {finding.key} is unsupported: {finding.why}."
            if trains and finding.key.startswith(_EXPERIMENT) and finding.key not in _KNOWN_DIFFERENCES:
                raise InputError(
                    f"{problem} Training without it would be another experiment. To do so, remove the key, "
                    "or train the config that `hpcrl convert` writes. `hpcrl check` lists all such keys."
                )
            _warn(problem)
        return {"name": path.stem.lstrip("."), **config}

    def findings(self, overrides: Mapping[str, Any]) -> "list[Finding] | None":
        """Returns how each key of a DI-engine file is translated, or None for a native config."""
        return self._foreign.translate(overrides).findings if self._foreign else None


def load_any(
    source: Path | Mapping[str, Any],
    overrides: Mapping[str, Any] | None = None,
    defaults: Mapping[str, Any] | None = None,
    *,
    trains: bool = False,
) -> Config:
    """Is `ConfigSource.load`, for a source that is used once."""
    return ConfigSource(source).load(overrides, defaults, trains=trains)


def read_any(
    source: Path | Mapping[str, Any],
    overrides: Mapping[str, Any] | None,
    sections: Sequence[str] = (),
    *,
    trains: bool = False,
) -> Mapping[str, Any]:
    """Is `ConfigSource.read`, for a source that is used once."""
    return ConfigSource(source, sections).read(overrides, trains=trains)


def _is_foreign(source: bytes, path: Path) -> bool:
    """Returns whether the file is for DI-engine.

    That holds for any YAML file, and for Python that binds `main_config`, unless it also binds `config` and
    has no `create_config`.
    """
    if path.suffix.lower() in (".yaml", ".yml"):
        return True
    try:
        nodes = [
            node
            for statement in ast.parse(source).body
            if not isinstance(statement, ast.If | ast.FunctionDef)
            for node in ast.walk(statement)
        ]
    except (SyntaxError, ValueError):
        return False
    bound = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    bound |= {node.asname or node.name for node in nodes if isinstance(node, ast.alias)}
    return "main_config" in bound and ("config" not in bound or "create_config" in bound)


@functools.cache  # a sweep translates its file for each run
def _warn(text: str) -> None:
    print(f"WARNING: {text}", file=sys.stderr)
