"""Runs a DI-engine config file without DI-engine, and reads what its main guard would have started."""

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

_PACKAGES = ("ding", "dizoo", "ditk")
_ARGUMENTS = ("seed", "max_env_step", "max_train_iter")
RUNNERS = ("serial_pipeline", "serial_pipeline_onpolicy", "serial_pipeline_bc", "parallel_pipeline")


class Absent:
    """Stands for anything that a file imports from DI-engine. It serves until its value matters."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __call__(self, *arguments: Any, **_: Any) -> Any:
        return arguments[0] if self._name.startswith("ding.config.parallel_transform") else self

    def __repr__(self) -> str:
        return f"<{self._name}, which needs DI-engine>"


class _Importer(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: types.ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        return (
            importlib.machinery.ModuleSpec(name, self, is_package=True)
            if name.split(".")[0] in _PACKAGES
            else None
        )

    def exec_module(self, module: types.ModuleType) -> None:
        def attribute(name: str) -> Absent:
            if name.startswith("__"):
                raise AttributeError(name)
            return Absent(f"{module.__name__}.{name}")

        vars(module)["__getattr__"] = attribute


@contextlib.contextmanager
def _without_di_engine() -> Iterator[None]:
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
    names: dict[str, Any]  # its globals
    runners: list[str]  # the pipelines that its main guard calls
    arguments: dict[str, Any]  # their seed and budgets, which may stand nowhere else
    unknown: list[str]  # those of them whose values cannot be known


def run_script(source: bytes, path: Path) -> Script:
    names: dict[str, Any] = {"__name__": "di_engine_config", "__file__": str(path.absolute())}
    try:
        tree = ast.parse(source, str(path))
        with (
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
    script = Script(names, [], {}, [])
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
    """None unless it is arithmetic on the file's own numbers: the guard itself must never run."""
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
