"""The API reference must list each public name, and each name that it lists must have a docstring."""

import ast
import inspect
import itertools
import pkgutil
import re

import yaml

from harness import ROOT
from interface import public_names

# Their settings are public, and keys.md and league.md describe those.
CONFIGURED_BY_NAME = ("hpcrl.config.algos:", "hpcrl.league.matchmakers:")
_ENTRY = re.compile(r"^::: (\S+)\n((?: .*\n)*)", re.MULTILINE)


def shown_members(name, options):
    """Without `inherited_members`, mkdocstrings silently leaves out those that a base class defines."""
    own = vars(pkgutil.resolve_name(name)) if "members" in options else {}
    return [
        member for member in options.get("members", []) if member in own or "inherited_members" in options
    ]


def listed_members():
    """Returns the members that the reference's pages show, by the dotted name of each entry."""
    text = "".join(page.read_text() for page in sorted((ROOT / "docs/reference/api").glob("*.md")))
    settings = {name: yaml.safe_load(options) or {} for name, options in _ENTRY.findall(text)}
    return {name: shown_members(name, given.get("options", {})) for name, given in settings.items()}


LISTED = listed_members()
NAMES = [*LISTED, *(f"{owner}.{member}" for owner, members in LISTED.items() for member in members)]


def docstring(name):
    """Returns the name's own docstring, which for a variable is the string below its assignment."""
    found = pkgutil.resolve_name(name)
    if inspect.isclass(found) or hasattr(type(found), "__get__"):  # as functions and properties have
        return found.__doc__
    module, _, variable = name.rpartition(".")
    return variable_docstring(module, variable)


def variable_docstring(module, variable):
    statements = ast.parse(inspect.getsource(pkgutil.resolve_name(module))).body
    for statement, following in itertools.pairwise([*statements, None]):
        match statement, following:
            case ast.ImportFrom(source, names), _ if variable in [alias.name for alias in names]:
                return variable_docstring(source, variable)
            case ast.Assign([ast.Name(name)]), ast.Expr(ast.Constant(str(text))) if name == variable:
                return text
    return None


def is_described_by_its_class(name):
    """Whether a listed class has the name among the `Attributes:` of its docstring."""
    owner, _, member = name.rpartition(".")
    text = docstring(owner) if owner in LISTED else None
    return bool(text and re.search(rf"^ +{member}( \(.*?\))?: ", text, re.MULTILINE))


def test_the_reference_lists_every_public_name():
    names = {name.replace(":", ".") for name in public_names() if not name.startswith(CONFIGURED_BY_NAME)}
    assert sorted(name for name in names - {*NAMES} if not is_described_by_its_class(name)) == []


def test_every_name_in_the_reference_has_a_docstring():
    assert [name for name in NAMES if not docstring(name)] == []
