"""The wheels with which `make test-gpu` works without a network."""

from pathlib import Path

import pytest

from offline_node import replace_wheels


def wheel(name, megabytes):
    with Path(name).open("wb") as file:
        file.truncate(megabytes * 1_000_000)
    return Path(name)


def test_new_wheels_replace_the_old_ones_unless_they_are_too_large():
    folder = Path("wheels")
    replace_wheels(folder, [wheel("a-1.whl", 1)])
    replace_wheels(folder, [wheel("a-2.whl", 1)])
    with pytest.raises(SystemExit, match=r"61\.0 MB, and the limit is 60 MB\. The largest are b-1\.whl"):
        replace_wheels(folder, [wheel("a-3.whl", 30), wheel("b-1.whl", 31)])
    assert [path.name for path in folder.iterdir()] == ["a-2.whl"]
