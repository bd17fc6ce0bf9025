"""Tells the install without torch from the whole one, and explains what it cannot do."""

import contextlib
import importlib.util
from collections.abc import Iterator

from hpcrl.core.errors import InputError

LEFT_OUT = ("h5py", "lz4", "mpi4py", "scipy", "torch")  # by the install of docs/how-to/containers.md


def has_torch() -> bool:
    return importlib.util.find_spec("torch") is not None


def missing(purpose: str, package: str) -> InputError:
    return InputError(
        f"{purpose} needs {package}, which this install of hpcrl lacks. Run it inside your image, or install "
        "hpcrl with its dependencies. See docs/how-to/containers.md."
    )


@contextlib.contextmanager
def explaining_missing(purpose: str) -> Iterator[None]:
    """Turns a failed import of a package that the install without torch leaves out into an InputError."""
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name not in LEFT_OUT:
            raise
        raise missing(purpose, error.name) from None
