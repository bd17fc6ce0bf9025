"""Finds out whether the code and data of an existing run are still those that it trained with."""

import itertools
import re
import tempfile
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from hpcrl.config import Config
from hpcrl.store.code import freeze
from hpcrl.store.copies import FROZEN_CONFIG
from hpcrl.store.digests import (
    code_digest,
    has_other_datasets,
    statements_by_file,
)
from hpcrl.store.inputs import differs_from_copy
from hpcrl.store.rundir import RunDir


class _Code(NamedTuple):
    """The user's code as it is now."""

    digest: str
    statements: dict[str, list[str]]  # by file
    installed: set[str]  # the top-level modules that it imports and that are not frozen


@dataclass
class Present:
    """The user's code and data as they are now. The runs of one command share it, so each is read once."""

    _code: dict[str, _Code] = field(default_factory=dict)
    _has_other_datasets: dict[str, bool] = field(default_factory=dict)

    def changed_code(self, run: RunDir, source: Path | RunDir | None) -> list[str]:
        """Returns the files that differ from the run's frozen ones in more than comments and layout.

        `source` is the config file, or the run that is repeated.
        """
        config_file = source if isinstance(source, Path) else None
        config, origins = run.config(), run.identity().origins
        now = self._read_code(config, source)
        recorded = origins[-1].code_digest if origins else None
        if recorded == now.digest:
            return []
        if not run.code.is_dir():
            return ["your code"] if recorded else []
        # Some runs have no digest, and a digest also changes with Python's version. So the files decide.
        frozen = statements_by_file(run.code, config)
        return [
            str(config_file or "the config file") if name == FROZEN_CONFIG else name
            for name in sorted(frozen.keys() | now.statements.keys())
            if frozen.get(name, []) != _without_unused(now.statements.get(name, []), frozen, config)
            and name.partition("/")[0].removesuffix(".py") not in now.installed
        ]

    def _read_code(self, config: Config, source: Path | RunDir | None) -> _Code:
        if isinstance(source, RunDir):
            return _Code(code_digest(source.code, config), statements_by_file(source.code, config), set())
        key = repr((source, config.references))
        if key not in self._code:
            with tempfile.TemporaryDirectory() as folder:
                code = Path(folder)
                installed = freeze(config, source, code)
                self._code[key] = _Code(
                    code_digest(code, config), statements_by_file(code, config), installed
                )
        return self._code[key]

    def changed_datasets(self, run: RunDir, cwd: str) -> list[str]:
        """Returns the run's datasets if they differ from those of its last start that could read them."""
        config = run.config()
        if not (paths := config.algo.datasets()):
            return []
        recorded = [origin.data_digest for origin in run.identity().origins]
        key = repr((paths, cwd, recorded))
        if key not in self._has_other_datasets:
            self._has_other_datasets[key] = has_other_datasets(recorded, run.code, config, Path(cwd))
        return paths if self._has_other_datasets[key] else []


def _without_unused(statements: list[str], frozen: dict[str, list[str]], config: Config) -> list[str]:
    """Leaves out new functions and classes that neither the frozen code nor its config names.

    A researcher adds one to a shared module for each new method of a sweep.
    """
    named = " ".join([config.model_dump_json(), *itertools.chain(*frozen.values())])
    kept = []
    for statement in statements:
        definition = re.match(
            r"(?:def|class) (\w+)", statement
        )  # not after a decorator, which may register it
        if not definition or re.search(rf"\b{definition[1]}\b", named):
            kept.append(statement)
    return kept


def changed_weights(config: Config, code: Path, besides: Collection[str] = ()) -> list[str]:
    """Returns the weights that the config names and that now differ from their copies in `code`."""
    return [
        f"{source} ({key})"
        for key, source in config.inputs.items()
        if key not in besides and differs_from_copy(source, key, code)
    ]


def listed(names: list[str]) -> str:
    more = f" and {len(names) - 5} more" if len(names) > 5 else ""
    return ", ".join(names[:5]) + more
