"""Writes best.py, the config of a search's leader."""

import ast
import importlib.util
from pathlib import Path

from hpcrl.config import Config
from hpcrl.config.loading import CONFIG_MODULE, load, plain_config
from hpcrl.config.source import literal
from hpcrl.search.trials import Trial, metric_of, ranked, read_trials
from hpcrl.store.code import may_register_envs, read_origins
from hpcrl.store.searches import SearchDir


def update_best(search: SearchDir) -> None:
    """Writes the file until it is current, because another job may have written an older leader meanwhile."""
    record = search.record()
    while leaders := ranked(read_trials(search, record.tune), record.tune):
        source = _source(search, leaders[0]).encode()
        if search.best.exists() and search.best.read_bytes() == source:
            return
        search.write(search.best, source)


def _source(search: SearchDir, leader: Trial) -> str:
    base = search.record().config
    config = load(base, leader.values)
    data = plain_config(base, leader.values | {"name": f"{config.name:.95}-best"})
    data = {key: value for key, value in data.items() if key != "tune" and value != {}}
    lines = [f"# Trial {leader.number}, which leads the search by {metric_of(config)!r}."]
    if leader.runs[0].trial.exploits:
        lines.append("# These are its last values. It had other values, and other trials' weights, before.")
    return "\n".join([*lines, _own_code(search.code, config), f"config = {literal(data)}", ""])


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
