"""Prints what a Python has installed and which files it sees: `python -c SOURCE VARIABLE PACKAGES PATH...`.

It imports only the standard library, since that Python may lack hpcrl.
"""

import hashlib
import importlib.metadata
import importlib.util
import json
import os
import platform
import sys
from pathlib import Path

MARK = "hpcrl's probe found: "  # wrappers and setup lines may print too


def source_digest(package: Path) -> str:
    """Returns a digest of a package's code. Commits between two releases share a version number."""
    digest = hashlib.sha256()
    for path in sorted(package.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def file_id(path: Path) -> list[int] | None:
    """Returns what tells a mounted file from an image's own file of the same name."""
    try:
        stat = path.stat()
    except OSError:
        return None
    return [stat.st_dev, stat.st_ino]


def _folder(package: str) -> str | None:
    spec = importlib.util.find_spec(package)
    return str(Path(spec.origin).parent) if spec and spec.origin else None


def _versions(packages: list[str]) -> dict[str, str]:
    found = {"python": platform.python_version()}
    for name in packages:
        if distribution := next(iter(importlib.metadata.distributions(name=name)), None):
            found[name] = distribution.version
    return found


def _main(variable: str, packages: str, *paths: str) -> None:
    hpcrl = _folder("hpcrl")
    facts = dict(
        python=sys.executable,
        hpcrl=hpcrl,
        torch=_folder("torch"),
        digest=hpcrl and source_digest(Path(hpcrl)),
        has_variable=variable in os.environ,
        files=[file_id(Path(path)) for path in paths],
        versions=_versions(packages.split(",")),
    )
    print(MARK + json.dumps(facts))


if __name__ == "__main__":
    _main(*sys.argv[1:])
