import os
from pathlib import Path

import pytest

from harness import until
from slurm import TESTBED, exports, queue, shell

# A partition whose jobs get grace time, and one with a limit.
EXTRA_CONF = """
PartitionName=grace Nodes=gpu[1-2] GraceTime=120
PartitionName=short Nodes=cpu[1-2] MaxTime=10
"""


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A test is for Slurm unless it says otherwise."""
    for item in items:
        if item.path.is_relative_to(Path(__file__).parent) and not item.get_closest_marker("kubernetes"):
            item.add_marker("slurm")


@pytest.fixture(scope="session")
def _testbed():
    """Fails, and does not skip, where the testbed cannot start."""
    shell(TESTBED, "down")
    shell(TESTBED, "up", env=os.environ | {"SLURM_TESTBED_CONF": EXTRA_CONF})
    os.environ.update(exports(TESTBED))
    yield
    shell(TESTBED, "down")


@pytest.fixture(autouse=True)
def _empty_cluster(request, run):
    if not request.node.get_closest_marker("slurm"):
        yield
        return
    request.getfixturevalue("_testbed")
    yield
    shell(TESTBED, "up")  # which revives dead nodes
    shell("scancel", "--user=root")
    until(lambda: not queue())
