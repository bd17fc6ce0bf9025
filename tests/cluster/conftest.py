import functools
import os
from pathlib import Path

import pytest

from harness import until
from slurm import TESTBED, exports, queue, shell

# A partition whose jobs get grace time, one with a limit, and one with all nodes.
EXTRA_CONF = """
PartitionName=grace Nodes=gpu[1-2] GraceTime=120
PartitionName=short Nodes=cpu[1-2] MaxTime=10
PartitionName=all Nodes=ALL
"""


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A test is for Slurm unless it says otherwise. The tests of one testbed share a pytest worker."""
    for item in [one for one in items if one.path.is_relative_to(Path(__file__).parent)]:
        testbed = "kubernetes" if item.get_closest_marker("kubernetes") else "slurm"
        if not item.get_closest_marker(testbed):
            item.add_marker(testbed)
        item.add_marker(pytest.mark.xdist_group(testbed))


@pytest.fixture(scope="session")
def _testbed():
    """Starts the testbed unless it is up as asked. It fails, and does not skip, where it cannot start."""

    @functools.lru_cache(maxsize=1)
    def start(conf=EXTRA_CONF, job_submit="", flags=()):
        shell(TESTBED, "down")
        settings = {"SLURM_TESTBED_CONF": conf, "SLURM_TESTBED_JOB_SUBMIT": job_submit}
        shell(TESTBED, "up", *flags, env=os.environ | settings)
        os.environ.update(exports(TESTBED))

    yield start
    shell(TESTBED, "down")


@pytest.fixture(autouse=True)
def _empty_cluster(request, run):
    """The arguments of the `slurm` mark are those of the testbed."""
    if not (mark := request.node.get_closest_marker("slurm")):
        yield
        return
    request.getfixturevalue("_testbed")(**mark.kwargs)
    yield
    shell(TESTBED, "unpause")
    shell(TESTBED, "up")  # which revives dead nodes
    shell("scancel", "--user=root")
    until(lambda: not queue())
