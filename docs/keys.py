"""This script writes keys.md from the config schema. A test checks that the page is up to date."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from hpcrl.config import AlgoConfig, Config
from hpcrl.config.algos import ALGO_CONFIGS
from hpcrl.config.changes import flat
from hpcrl.config.validation import ATARI_DEFAULTS, section_type

PAGE = Path(__file__).parent / "reference/keys.md"
INTRODUCTION = """# Config keys

Use this page to look up any config key, with its default and its meaning. The first table holds the keys
that all runs share, and each algorithm's `algo` keys follow.
[The config](../how-to/config.md) says how to write one.

A dotted key names a section and a key in it. This config sets `algo.learning_rate`, among others:

```python
config = dict(env=dict(id="CartPole-v1"), algo=dict(name="ppo", learning_rate=3e-4))
```

On the command line, `--set` overrides the config's value:

```sh
hpcrl run config.py --set algo.learning_rate=1e-4 --set stop.env_steps=100_000
```

A float in `algo` may also be a [schedule](../how-to/research.md#optimisers-and-schedules).
The first rule in `stop` that is met ends the run. With no rule, the run trains until you stop it.
`python docs/keys.py` generates this page from the schema, so edit the descriptions in `hpcrl/config/`.
"""


def description_of(section: type[BaseModel], name: str) -> str | None:
    """A class that gives a key another default keeps its base's description."""
    fields = [
        getattr(base, "model_fields", {}).get(name) for base in section.__mro__ if base is not BaseModel
    ]
    return next((field.description for field in fields if field and field.description), None)


def rows(section: type[BaseModel], prefix: str, atari: dict[str, Any]) -> Iterator[str]:
    """Yields a table row for each key of a section. `atari` maps dotted keys to their Atari defaults."""
    for name, field in section.model_fields.items():
        key, inner = prefix + name, section_type(field.annotation)
        description = description_of(section, name)
        if inner and not description:
            yield from () if inner is AlgoConfig else rows(inner, f"{key}.", atari)
            continue
        default = "required" if field.is_required() else "" if inner else f"`{field.default!r}`"
        default += f"; Atari `{atari[key]!r}`" if key in atari else ""
        yield f"| `{key}` | {default.replace(chr(39), chr(34))} | {description} |"


def table(lines: Iterator[str]) -> str:
    return "\n".join(["| Key | Default | Meaning |", "|---|---|---|", *lines]) + "\n"


def page() -> str:
    parts = [INTRODUCTION, table(rows(Config, "", flat(ATARI_DEFAULTS)))]
    for name, section in ALGO_CONFIGS.items():
        fixed = ", ".join(f"`algo.{key}`" for key in sorted(section.fixed_keys))
        guide = f"../algorithms/{name.removeprefix('team_')}.md"
        parts += [f"## `{name}`\n", f"[Its page]({guide}) says which of these matter most.\n"]
        parts.append(table(rows(section, "algo.", flat(section.atari_defaults, "algo."))))
        online = " The dataset can only be set to `None`." * ("dataset" in section.fixed_keys)
        parts.append(f"These cannot change in mid-run: {fixed}.{online}\n")
        if startup := ", ".join(f"`algo.{key}`" for key in sorted(section.startup_keys)):
            parts.append(f"`hpcrl resume --set` can change these, but no schedule or callback: {startup}.\n")
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page())
