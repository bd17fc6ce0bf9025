"""Writes best.py, the config of a search's leader."""

import ast
import contextlib
import hashlib
import importlib.util
import re
from pathlib import Path

from hpcrl.config import Config
from hpcrl.config.loading import load, plain_config
from hpcrl.config.references import CONFIG_MODULE
from hpcrl.config.source import literal
from hpcrl.search.damage import unread_folders
from hpcrl.search.trials import Trial, metric_of, ranked, read_trials, standing
from hpcrl.store.code import may_register_envs, read_origins
from hpcrl.store.searches import SearchDir

# The first line. Its digest of the other lines shows whether the user has edited them.
_HEADER = re.compile(rb"# Trial ([0-9]+), which leads the search.*?(?: \[([0-9a-f]{12})\])?\n")


def update_best(search: SearchDir) -> None:
    """Writes the file until it is current, because another job may have written an older leader meanwhile.

    A file that the user has edited stays for as long as hpcrl has nothing else to write, and is then renamed.
    """
    tune = search.record().tune
    while True:
        trials, present = read_trials(search, tune), _read(search)
        if leaders := ranked(trials, tune):
            source = _source(search, leaders[0])
            if present is not None and _says_the_same(present, source):
                return
            _keep_edits(search, present)
            search.write(search.best, source)
        elif present is not None and trials and not unread_folders(search, trials):
            _keep_edits(search, present)  # the trial that led has failed, or has become NaN
            search.best.unlink(missing_ok=True)
        else:
            return


def trial_in_best(search: SearchDir) -> int | None:
    """Returns the number of the trial for which best.py was written, if it is there and says so."""
    with contextlib.suppress(PermissionError):
        if header := _HEADER.match(_read(search) or b""):
            return int(header[1])
    return None


def edited_copies(search: SearchDir) -> list[Path]:
    return sorted(search.path.glob("best-edited-*.py"))


def _read(search: SearchDir) -> bytes | None:
    try:
        return search.best.read_bytes()
    except FileNotFoundError:
        return None


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).hexdigest()[:12].encode()


def _says_the_same(present: bytes, source: bytes) -> bool:
    """Returns whether the file was written from this source, whatever the user has made of it since."""
    if (header := _HEADER.match(present)) and header[2]:
        return source.startswith(header[0])
    return _without_comments(present) == _without_comments(source)


def _without_comments(source: bytes) -> list[bytes]:
    return [line for line in source.splitlines() if not line.startswith(b"#")]


def _keep_edits(search: SearchDir, present: bytes | None) -> None:
    """Copies the file's contents to another name, unless they are just as hpcrl wrote them."""
    if not present:
        return
    header = _HEADER.match(present)
    if not header or header[2] != _digest(present[header.end() :]):
        search.write(search.path / f"best-edited-{_digest(present).decode()}.py", present)


def _source(search: SearchDir, leader: Trial) -> bytes:
    base = search.record().config
    config = load(base, leader.values)
    data = plain_config(base, leader.values | {"name": f"{config.name:.95}-best"})
    data = {key: value for key, value in data.items() if key != "tune" and value != {}}
    lines = [f"# {line}" for line in standing(leader, repr(metric_of(config)), "{:.6g}".format)]
    if leader.runs[0].trial.exploits:
        lines.append("# These are its last values. It had other values, and other trials' weights, before.")
    body = "\n".join([*lines, _own_code(search.code, config), f"config = {literal(data)}", ""]).encode()
    return b"# Trial %d, which leads the search. [%s]\n%s" % (leader.number, _digest(body), body)


def _own_code(code: Path, config: Config) -> str:
    """Returns what the config needs of the user's own file, and lines that find the modules beside it."""
    origins, named = read_origins(code), {one.partition(":")[0] for one in config.references}
    path = origins.paths.get(CONFIG_MODULE)
    source = (code / f"{CONFIG_MODULE}.py").read_bytes() if path else b""
    source = source if CONFIG_MODULE in named or may_register_envs(source) else b""
    modules = sorted(one for one in named if one != CONFIG_MODULE and one.partition(".")[0] in origins.paths)
    if not (source or modules):
        return ""
    setup = [
        "# Like your own config, this imports your modules as they are now, and not those in code/.",
        "import sys",
        f"sys.path[:0] = {literal(list(dict.fromkeys(origins.roots)), 1)}",
        *([f"__file__ = {literal(path)}"] if source else []),
        *(f"import {one}" for one in modules),
    ]
    lines = importlib.util.decode_source(source).split("\n")
    futures = [one for one in ast.parse(source).body if getattr(one, "module", None) == "__future__"]
    start = (futures[-1].end_lineno or 0) if futures else 0  # those must come first
    return "\n".join([*lines[:start], *setup, "", *lines[start:]])
