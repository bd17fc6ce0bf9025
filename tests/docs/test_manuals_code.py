"""Runs the code of the manual and of the README.

- A `python` block must compile, and the names that it takes from hpcrl must exist.
- One that begins with a comment such as `# my_env.py` is that file, for its page's other blocks.
- Its classes and functions are executed, and a `config` must be valid.
- A config that names code of its page trains for a few steps.
- Each `hpcrl` command in a `sh` block must parse, and the keys and recipes that it names must exist.
"""

import ast
import contextlib
import importlib.util
import json
import pkgutil
import re
import sys
from pathlib import Path

import pytest
import typer

import hpcrl
from harness import ROOT
from hpcrl.cli import app
from hpcrl.client.sweep import parse_axes
from hpcrl.config import Config
from hpcrl.config.algos import ALGO_CONFIGS
from hpcrl.config.loading import load, parse_overrides
from hpcrl.config.references import CONFIG_MODULE
from hpcrl.config.validation import known_keys, resolved
from manual import PAGES, blocks, hpcrl_commands

PYTHON = [block for page in PAGES for block in blocks(page, "python")]
SHELL = [block for page in PAGES for block in blocks(page, "sh", "bash") if "hpcrl " in block.code]
CONFIGS = [block for block in PYTHON if re.search(r"^config = (Easy)?[dD]ict\(", block.code, re.MULTILINE)]
DEFINITIONS = [block for block in PYTHON if re.search(r"^(class|def) ", block.code, re.MULTILINE)]
KEYS = {key for algo in ALGO_CONFIGS.values() for key in known_keys(Config, algo)}
SECTIONS = {key.rpartition(".")[0] for key in KEYS}
COMMAND_LINE = typer.main.get_command(app)
# Those of the sizes that an algorithm has make its run tiny.
SIZES = dict(
    unroll_steps=8,
    batch_steps=64,
    minibatch_size=32,
    epochs=1,
    batch_size=16,
    warmup_steps=32,
    steps_per_update=32,
    publish_every_steps=32,
    replay_capacity=1024,
)


def imported_names(tree):
    """Yields the dotted name of all that the code imports, or reads as an attribute of `hpcrl`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value) == "hpcrl":
            yield ast.unparse(node)


def skip_without_packages(code):
    names = " ".join(imported_names(ast.parse(code)))
    for package in "torchvision", "jax":  # `make test` installs neither
        if package in names and not importlib.util.find_spec(package):
            pytest.skip(f"needs {package}")


def is_key(key, page):
    """Whether a config may have the key: a built-in one, an entry in one's value, or the page's own."""
    section, _, name = key.rpartition(".")
    if key in KEYS or (section == "algo" and re.search(rf"^ +{name}: ", page.read_text(), re.MULTILINE)):
        return True
    return section not in SECTIONS and is_key(section, page)


@pytest.fixture
def files(block, tmp_path, monkeypatch):
    """Writes the named blocks of the block's page, and returns their code by module."""
    named = {other.file_name: other.code for other in blocks(block.page, "python") if other.file_name}
    for name, code in named.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(code)
    for folder in ROOT / "configs", ROOT / "examples", tmp_path:
        monkeypatch.syspath_prepend(folder)
    modules = {name.removesuffix(".py").replace("/", "."): code for name, code in named.items()}
    for name in modules:
        monkeypatch.delitem(sys.modules, name, raising=False)
    yield modules
    for name in modules:
        sys.modules.pop(name, None)


@pytest.mark.parametrize("block", PYTHON, ids=str)
def test_a_block_compiles_and_its_names_and_keys_exist(block):
    compile(block.code, str(block), "exec")
    skip_without_packages(block.code)
    tree = ast.parse(block.code)
    for name in imported_names(tree):
        if name.partition(".")[0] == "hpcrl":
            pkgutil.resolve_name(name)
    for statement in tree.body:
        match statement:  # a part of a config, such as `algo = dict(...)`
            case ast.Assign([ast.Name(section)], ast.Call(ast.Name("dict"), _, given)) if section in SECTIONS:
                keys = [f"{section}.{keyword.arg}" for keyword in given if keyword.arg]
                assert [key for key in keys if not is_key(key, block.page)] == []


@pytest.mark.parametrize("block", DEFINITIONS, ids=str)
def test_a_blocks_definitions_execute(block, files):
    skip_without_packages(block.code)
    tree = ast.parse(block.code)
    while not isinstance(tree.body[-1], ast.ClassDef | ast.FunctionDef):  # what follows may start a run
        tree.body.pop()
    exec(compile(tree, str(block), "exec"), {"__name__": __name__})


@pytest.mark.parametrize("block", CONFIGS, ids=str)
def test_a_config_is_valid_and_trains_with_its_pages_code(block, files):
    skip_without_packages(block.code)
    path = Path("block.py")
    path.write_text(block.code)
    config = load(path)
    modules = set(re.findall(r'"([\w.]+):[\w.]+"', json.dumps(config.model_dump())))
    if not modules & {CONFIG_MODULE, *files}:
        return
    for module in modules & files.keys():
        skip_without_packages(files[module])
    status = hpcrl.run(path, run_dir="run", overrides=tiny(config, path), serial=True, check=False)
    assert status.state == "completed"
    assert status.updates > 0
    assert status.eval_return is not None


def tiny(config, path):
    """Returns the overrides with which the config trains and evaluates within a moment."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, CONFIG_MODULE, importlib.import_module(path.stem))
        algo = resolved(config).algo
    del sys.modules[path.stem]
    sizes = {f"algo.{key}": value for key, value in SIZES.items() if key in type(algo).model_fields}
    envs = {"learner.envs": 8} if config.learner.envs else {"collector.envs": 2, "collector.count": 1}
    length = {"stop": dict(env_steps=128), "eval.every_steps": 64, "eval.episodes": 1}
    return sizes | envs | length | {"learner.cpus": 1}


@pytest.mark.parametrize("block", SHELL, ids=str)
def test_a_command_parses_and_its_keys_and_recipes_exist(block):
    for arguments in hpcrl_commands(block.code):
        with contextlib.suppress(typer.Exit):  # after --help or --version
            group = COMMAND_LINE.make_context("hpcrl", list(arguments))
            name, command, rest = COMMAND_LINE.resolve_command(group, arguments)
            command.make_context(name, list(rest), parent=group)
        keys = [
            *parse_overrides(values_of("--set", arguments)),
            *parse_axes(values_of("--sweep", arguments), None),
        ]
        assert [key for key in keys if not is_key(key, block.page)] == []
        recipes = [word for word in arguments if word.startswith(("configs/", "examples/"))]
        assert [recipe for recipe in recipes if not any(ROOT.glob(recipe))] == []


def values_of(flag, arguments):
    return [arguments[index + 1] for index, word in enumerate(arguments) if word == flag]


def test_commands_are_found_wherever_a_script_has_them():
    script = """
        flags="--seeds 0-2 --serial"
        cd hpcrl && A=1 hpcrl run a.py $flags \\
            --set 'b=[1, 2]'  # it's a comment
        salloc --nodes 2 .venv/bin/hpcrl status --json | less
    """
    assert list(hpcrl_commands(script)) == [
        ["run", "a.py", "--seeds", "0-2", "--serial", "--set", "b=[1, 2]"],
        ["status", "--json"],
    ]


@pytest.mark.parametrize(
    ("key", "exists"),
    [
        ("algo.learning_rate", True),
        ("env.kwargs.physics.mass", True),
        ("algo.reward_weight", True),
        ("algo.lr", False),
        ("model.attention.size", False),
        ("algos.name", False),
    ],
)
def test_a_wrong_key_is_told_from_a_right_one(key, exists):
    assert is_key(key, ROOT / "docs/how-to/research.md") == exists
