"""Writes the doctor's findings into a profile. It marks their lines, so that it can later find them anew."""

import os
import shutil
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import tomlkit
from tomlkit.items import InlineTable

from hpcrl.config.fields import merged
from hpcrl.platforms.site_profile import Profile, profile_files, profile_text, user_file
from hpcrl.store.copies import mode_of, write_new

_MARK = "found by hpcrl doctor"


def _target() -> Path:
    return (profile_files() or [user_file()])[-1].resolve()


def _users_part(partition: str) -> str:
    """Returns the text of the file to save in, without earlier findings but those on other partitions."""
    text = profile_text(_target()) if _target().exists() else ""
    marks = f"# {_MARK}", *(f"# {_MARK} on {name}" for name in partition.split(","))
    return "".join(line for line in text.splitlines(keepends=True) if not line.rstrip().endswith(marks))


def profile_to_try(partition: str) -> Profile:
    """Returns the profile without what the doctor has saved before, as the site may have changed since."""
    data: dict[str, Any] = {}
    for text in *map(profile_text, profile_files()[:-1]), _users_part(partition):
        data = merged(data, tomllib.loads(text))
    return Profile.model_validate(data)


def with_findings(partition: str, chosen: Mapping[str, Any], found: Mapping[str, Any]) -> str:
    """Returns the text to save. `chosen` is what the user's flags say. A value of None removes its key."""
    document = tomlkit.parse(_users_part(partition))
    for keys, value in _leaves(chosen):
        _set(document, keys, value, None)
    for keys, value in _leaves(found):
        _set(document, keys, value, f"{_MARK} on {keys[1]}" if keys[0] == "partitions" else _MARK)
    return tomlkit.dumps(document)


def _leaves(settings: Mapping[str, Any], *tables: str) -> Iterator[tuple[tuple[str, ...], Any]]:
    for key, value in settings.items():
        yield from _leaves(value, *tables, key) if isinstance(value, Mapping) else [((*tables, key), value)]


def _set(document: Any, keys: tuple[str, ...], value: Any, mark: str | None) -> None:
    def table() -> Any:  # tomlkit's view of dotted keys is not valid after a removal
        found = document
        for name in keys[:-1]:
            if name not in found:
                is_inline = isinstance(found, InlineTable)
                found[name] = tomlkit.inline_table() if is_inline else tomlkit.table(name == "partitions")
            found = found[name]
        return found

    key = next((key for key in table() if key.replace("_", "-") == keys[-1]), keys[-1])  # either spelling
    if table().get(key) == value:
        return
    table().pop(key, None)  # with its comment
    if value is not None:
        item = tomlkit.item(value)
        if mark and not isinstance(table(), InlineTable):  # which can hold no comments
            item.comment(mark)
        table()[key] = item


def is_saved(text: str) -> bool:
    """Returns whether the file already has the settings of `text`."""

    def settings(toml: str) -> Profile:
        return Profile.model_validate(tomllib.loads(toml))

    return _target().exists() and settings(profile_text(_target())) == settings(text)


def save(text: str) -> Path:
    """Replaces the profile of highest priority, or makes the user's own. Returns its path."""
    path = _target()
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    write_new(draft, text.encode(), mode_of(path) if path.exists() else 0o666)  # its setup may hold a token
    if path.exists():
        shutil.copymode(path, draft)  # with what the umask has taken from a group's profile
    draft.replace(path)
    return path
