"""Starts ranks on this machine with a container's own mpiexec, all in the one container.

That mpiexec fits the container's MPI library, and ranks in one container can share memory.
"""

import os
import sys

from hpcrl.core.errors import InputError
from hpcrl.platforms.mpi_library import mpiexec


def _main(ranks: str, outer_words: str, *command: str) -> None:
    """`command` is a rank's. Its first `outer_words` would start another container, and are replaced."""
    try:
        prefix = mpiexec(int(ranks))
    except InputError as error:
        sys.exit(str(error))
    os.execv(prefix[0], [*prefix, sys.executable, *command[int(outer_words) :]])


if __name__ == "__main__":
    _main(*sys.argv[1:])
