"""Holds the code that freezes the config file and the user's modules, so later edits do not affect a run."""

import ast
import contextlib
import importlib.abc
import importlib.machinery
import importlib.metadata
import importlib.util
import logging
import site
import sys
import sysconfig
import types
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import msgspec

from hpcrl.config import Config
from hpcrl.config.credentials import credentials_of
from hpcrl.config.loading import CONFIG_MODULE, importing_from, read_source
from hpcrl.core.errors import InputError
from hpcrl.core.user_code import restoring_env_ids, running_user_code, without_arguments
from hpcrl.store.copies import FROZEN_CONFIG, PRIVATE, mode_of, write_new
from hpcrl.store.files import FORMAT, read_json, to_json

log = logging.getLogger(__name__)

# A config file that imports nothing else cannot register an env, or change where modules are found.
_INERT_MODULES = {*sys.stdlib_module_names, "easydict", "hpcrl", "numpy", "torch"}
_INERT_MODULES -= {"importlib", "site", "sys"}
MAX_FILES = 5_000
MAX_BYTES = 100 << 20
_MOST_NAMED = 5


class Origins(msgspec.Struct):
    """The contents of origins.json, which says where the frozen code came from."""

    format: int
    roots: list[str]  # where to look for modules that are imported by a computed name
    paths: dict[str, str]  # top-level name -> the file or folder that it was copied from
    files: list[str] = []  # the copies, by their paths in the folder


def read_origins(folder: Path) -> Origins:
    try:
        return read_json(folder / "origins.json", Origins)
    except (FileNotFoundError, msgspec.DecodeError):
        raise _loss(folder, ["origins.json"]) from None


def require_frozen(folder: Path) -> None:
    """Raises InputError if the folder has lost a file, in whose place the present code would be imported."""
    if lost := [name for name in read_origins(folder).files if not (folder / name).is_file()]:
        raise _loss(folder, lost)


def _loss(folder: Path, names: list[str]) -> InputError:
    problem = f"has lost {', '.join(names[:_MOST_NAMED])}" if folder.is_dir() else "is missing"
    return InputError(
        f"{folder}, the run's copy of its code, {problem}. Restore it from a backup, or start a new run that "
        "takes the weights by init_from."
    )


def freeze(
    config: Config, config_file: Path | None, target: Path, variants: Sequence[Config] = ()
) -> set[str]:
    """Copies the config file, and the user's modules that the config names or imports, into `target`.

    `import` statements are followed from file to file. Only Python files are copied. The copy also serves the
    `variants` of the config. Returns the top-level modules that were left out, as installed or missing.
    """
    roots = [*([config_file.absolute().parent] if config_file else []), Path.cwd()]
    origins = Origins(FORMAT, [str(root) for root in roots], {})
    wanted = _top_modules(name for one in (config, *variants) for name in one.references)
    if config_file:
        source = read_source(config_file)
        write_new(target / FROZEN_CONFIG, source, PRIVATE)
        origins.paths[CONFIG_MODULE] = str(config_file.absolute())
        wanted |= imports_of(source)
    credentials = [text.encode(errors="replace") for text in credentials_of(config.model_dump())]
    seen, files, size = {CONFIG_MODULE, "hpcrl", "__main__"}, 0, 0
    with importing_from(roots):
        while wanted := wanted - seen:
            seen.add(name := wanted.pop())
            if not (origin := _own_module(name)):
                continue
            origins.paths[name] = str(origin)
            for file in _python_files(origin):
                files, size = files + 1, size + file.stat().st_size
                if files > MAX_FILES or size > MAX_BYTES:
                    raise InputError(
                        f"With {origin}, your own modules pass the limit of {MAX_FILES:,} Python files or "
                        f"{MAX_BYTES >> 20} MiB. Install the large ones with pip, without -e."
                    )
                copy = target / name / file.relative_to(origin) if origin.is_dir() else target / f"{name}.py"
                _make_folder(copy.parent, file.parent)
                source = file.read_bytes()
                is_secret = any(credential in source for credential in credentials)  # as a base config may be
                write_new(copy, source, PRIVATE if is_secret else mode_of(file))
                wanted |= imports_of(source)
    origins.files = sorted(str(path.relative_to(target)) for path in target.rglob("*.py") if path.is_file())
    (target / "origins.json").write_bytes(to_json(origins))
    return seen - origins.paths.keys() - {CONFIG_MODULE}


def _top_modules(references: Iterable[str]) -> set[str]:
    return {name.partition(":")[0].partition(".")[0] for name in references}


def unfrozen_modules(references: Iterable[str], folder: Path) -> list[str]:
    """Returns the user's modules that `module:name` references need, and of which `folder` has no copy."""
    origins = read_origins(folder)
    wanted = _top_modules(references) - origins.paths.keys() - {"hpcrl"}
    with importing_from([*map(Path, origins.roots), Path.cwd()]):
        return sorted(filter(_own_module, wanted))


def _make_folder(copy: Path, source: Path) -> None:
    """Makes a package's folder, and those above it, with the permissions of their sources."""
    if not copy.exists():
        _make_folder(copy.parent, source.parent)
        copy.mkdir(mode_of(source))


def imports_of(source: bytes) -> set[str]:
    """Returns the top-level names of the modules that the source imports by an absolute name."""
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError):  # importing it will say so, if it is ever imported
        return set()
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom) and not node.level]
    return {name.partition(".")[0] for name in names}


def _own_module(name: str) -> Path | None:
    """Returns the file or folder of a top-level module, or None if it is missing or is installed."""
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return None
    places = list(spec.submodule_search_locations or [spec.origin or ""]) if spec else []
    path = Path(places[0] if places else "")
    installed = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    if not path.is_absolute() or any(path.resolve().is_relative_to(Path(top).resolve()) for top in installed):
        return None
    if {"site-packages", "dist-packages"} & set(path.parts):  # such as a site's `module load`
        return None
    # `pip install --target` lists its files in the same folder. An editable install lists none of the source.
    listed = (
        one.read_text("RECORD") or "" for one in importlib.metadata.distributions(path=[str(path.parent)])
    )
    if any(
        line.startswith((f"{path.name}/", f"{path.name},")) for text in listed for line in text.splitlines()
    ):
        return None
    return path if path.is_dir() or path.suffix == ".py" else None


def _python_files(path: Path, entered: Sequence[Path] = ()) -> Iterator[Path]:
    """Yields the importable files at `path`, but follows no link that leads back to an `entered` folder."""
    if path.is_file():
        yield path
    elif path.is_dir() and not (path / "run.json").exists():  # a run directory holds frozen code of its own
        real = path.resolve()
        if any(folder.is_relative_to(real) for folder in entered):
            return
        for child in sorted(path.iterdir()):
            if child.stem.isidentifier() and (child.suffix == ".py" or (child.is_dir() and not child.suffix)):
                yield from _python_files(child, [*entered, real])


@contextlib.contextmanager
def using_frozen(folder: Path) -> Iterator[None]:
    """Makes imports find the frozen copies in `folder` for the length of the block.

    That code sees an empty command line. Afterwards, the working folder and any Gymnasium id that it has
    registered anew are as before.
    """
    require_frozen(folder)
    origins = read_origins(folder)
    finder = _Finder(folder, origins)
    sys.meta_path.insert(0, finder)
    try:
        last = [Path(root) for root in origins.roots]
        with importing_from([folder], last), running_user_code(), without_arguments(), restoring_env_ids():
            yield
    finally:
        sys.meta_path.remove(finder)
        for name in finder.found:
            sys.modules.pop(name, None)


def frozen_folder() -> Path | None:
    """Returns the folder of the innermost open `using_frozen` block."""
    return next((finder.folder for finder in sys.meta_path if isinstance(finder, _Finder)), None)


def may_register_envs(source: bytes) -> bool:
    """Returns whether a config file may do more than fill in its config, and can run without DI-engine."""
    imports = imports_of(source)
    return not (imports <= _INERT_MODULES or imports & {"ding", "dizoo"})


def run_frozen_config() -> None:
    """Runs the frozen config file once, if it may register an env. Call it inside `using_frozen`.

    A config may also do what works only where it was submitted, so its failure is an error only if the run's
    code registers something.
    """
    found = None if CONFIG_MODULE in sys.modules else importlib.util.find_spec(CONFIG_MODULE)
    if not (found and found.origin and may_register_envs(Path(found.origin).read_bytes())):
        return
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*Overriding environment")
            importlib.import_module(CONFIG_MODULE)
    except Exception as error:
        if any(b"register" in path.read_bytes() for path in Path(found.origin).parent.rglob("*.py")):
            raise
        log.warning("The config file raised %r here, so what it imports may be missing.", error)


class _Finder(importlib.abc.MetaPathFinder):
    """An import hook that loads code from the frozen copy.

    A module still finds its data files and compiled extensions beside the original.
    """

    def __init__(self, folder: Path, origins: Origins) -> None:
        self.folder = folder
        self._origins = origins
        self.found: list[str] = []

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: types.ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        top, *rest = name.split(".")
        if top not in self._origins.paths:
            return None
        copy, original = self.folder.joinpath(top, *rest), Path(self._origins.paths[top], *rest)
        if (copy / "__init__.py").is_file():
            loader = _Loader(name, copy / "__init__.py", original / "__init__.py")
        elif copy.with_suffix(".py").is_file():
            loader = _Loader(name, copy.with_suffix(".py"), original.with_suffix(".py") if rest else original)
        else:
            loader = None
        if not loader and not copy.is_dir():
            return None
        if not loader and not rest and _is_installed_elsewhere(name, original):
            return None
        spec = importlib.machinery.ModuleSpec(name, loader, origin=loader.path if loader else None)
        if not loader or loader.is_package(name):
            spec.submodule_search_locations = [str(original), str(copy)]
        self.found.append(name)
        return spec


def _is_installed_elsewhere(name: str, folder: Path) -> bool:
    """Returns whether an installed package has the name of a folder without __init__.py, and so wins.

    Such a folder, say the package's repository, is frozen if only an image has the package.
    """
    spec = importlib.machinery.PathFinder.find_spec(name)
    return bool(spec and spec.origin and Path(spec.origin).parent != folder)


class _Loader(importlib.machinery.SourceFileLoader):
    def __init__(self, name: str, copy: Path, original: Path) -> None:
        super().__init__(name, str(copy))
        self._original = original

    def exec_module(self, module: types.ModuleType) -> None:
        module.__file__ = str(self._original)
        exec(compile(self.get_data(self.path), self.path, "exec", dont_inherit=True), vars(module))
