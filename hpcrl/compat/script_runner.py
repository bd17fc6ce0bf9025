"""This module holds the code that runs a DI-engine config file without DI-engine.

The file's `if __name__ == "__main__"` block (its main guard) is not run. Its pipeline calls are read from the
syntax tree.
"""

import ast
import contextlib
import importlib.abc
import importlib.machinery
import sys
import traceback
import types
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from hpcrl.config.loading import importing_from
from hpcrl.core.errors import InputError
from hpcrl.core.user_code import running_user_code

_PACKAGES = ("ding", "dizoo", "ditk")
_ARGUMENTS = ("seed", "max_env_step", "max_train_iter")
_RECORDERS = ("collect_demo_data", "collect_episodic_demo_data")
RUNNERS = ("serial_pipeline", "serial_pipeline_onpolicy", "serial_pipeline_bc", "parallel_pipeline")


class Placeholder:
    """This placeholder stands in for anything that a config file imports from DI-engine.

    It can be called and passed around, which is enough unless the config needs its real value.
    """

    def __init__(self, name: str) -> None:
        self._name = name

    def __call__(self, *arguments: Any, **_: Any) -> Any:
        return arguments[0] if self._name.startswith("ding.config.parallel_transform") else self

    def __repr__(self) -> str:
        return f"<{self._name}, which needs DI-engine>"


class _Importer(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """This import hook serves DI-engine's packages as modules whose every attribute is a `Placeholder`."""

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: types.ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        return (
            importlib.machinery.ModuleSpec(name, self, is_package=True)
            if name.split(".")[0] in _PACKAGES
            else None
        )

    def exec_module(self, module: types.ModuleType) -> None:
        def attribute(name: str) -> Placeholder:
            if name.startswith("__"):
                raise AttributeError(name)
            return Placeholder(f"{module.__name__}.{name}")

        vars(module)["__getattr__"] = attribute


@contextlib.contextmanager
def _without_di_engine() -> Iterator[None]:
    """Makes imports of DI-engine give placeholders inside the block, even if it is installed."""

    def take() -> dict[str, types.ModuleType]:
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.split(".")[0] in _PACKAGES}

    real, importer = take(), _Importer()
    sys.meta_path.insert(0, importer)
    try:
        yield
    finally:
        sys.meta_path.remove(importer)
        take()
        sys.modules.update(real)


class Script(NamedTuple):
    """A script holds what was learned from running and parsing a DI-engine config file."""

    names: dict[str, Any]  # the file's globals
    runners: list[str]  # the pipelines that its main guard calls
    arguments: dict[str, Any]  # the seed and budgets in those calls, which the config itself may lack
    unknown: list[str]  # the arguments whose values are known only by running the guard
    records: str = ""  # the function that it calls to record a trained policy's steps, if any


def run_script(source: bytes, path: Path) -> Script:
    """Runs the config file without its main guard, and returns its globals and its pipeline calls."""
    names: dict[str, Any] = {"__name__": "di_engine_config", "__file__": str(path.absolute())}
    try:
        tree = ast.parse(source, str(path))
        with (
            running_user_code(),
            _without_di_engine(),
            importing_from([path.absolute().parent]),
            contextlib.redirect_stdout(sys.stderr),
        ):
            exec(compile(tree, str(path), "exec"), names)
    except (Exception, SystemExit) as error:
        lines = [
            frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)
        ]
        where = f" at line {lines[0]}" if lines else ""
        raise InputError(
            f"{path} raised {type(error).__name__}{where}: {error}. It must run alone, without "
            "DI-engine's own code."
        ) from None
    used = [node.id for node in ast.walk(tree) if isinstance(node, ast.Name)]
    script = Script(names, [], {}, [], next((name for name in used if name in _RECORDERS), ""))
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and "_pipeline" in (name := ast.unparse(node.func).rpartition(".")[2]):
            script.runners.append(name)
            given = dict(zip(["seed"], node.args[1:], strict=False)) if name in RUNNERS else {}
            given |= {one.arg: one.value for one in node.keywords if one.arg and one.arg in _ARGUMENTS}
            for key, expression in given.items():
                value = _number(expression, tree, names)
                script.unknown.append(key) if value is None else script.arguments.update({key: value})
    return script


def _number(expression: ast.expr, tree: ast.Module, names: dict[str, Any]) -> int | None:
    """Evaluates arithmetic on the file's own numbers without running the main guard, or returns None."""
    if isinstance(expression, ast.Name) and expression.id not in names:  # the guard has assigned it
        assigned = [
            node.value
            for node in ast.walk(tree)
            if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == expression.id
        ]
        expression = assigned[0] if len(assigned) == 1 else expression
    numbers = {name: value for name, value in names.items() if isinstance(value, int | float)}
    try:
        return int(eval(ast.unparse(expression), {"__builtins__": {"int": int, "float": float}}, numbers))
    except Exception:
        return None
