"""Prepares `make test-gpu` for a node that has torch and NumPy, but no network.

`gather` runs on a machine that has a network, and `install` runs on the node, in the Python that has torch.
Both need only the standard library and pyproject.toml.
"""

import argparse
import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
MAX_BYTES = 60_000_000

_OF_THE_NODE = ("torch", "numpy")
_UNUSED = ("scipy",)  # 35 MB, for tables and leagues
_MPI = ("mpi4py", "mpich")
_TEST_TOOLS = ("hypothesis", "pytest", "pytest-timeout", "pytest-xdist")
# TensorBoard and MuJoCo declare large packages for viewers and images. Training imports only these.
_WITHOUT_DEPENDENCIES = ("tensorboard", "absl-py", "protobuf", "mujoco", "mujoco-core", "glfw", "imageio")
_FINDS_MPI = "from hpcrl.platforms.mpi_library import mpiexec; mpiexec(2)"


def requirements() -> dict[str, str]:
    """Returns what the GPU tests and benchmarks import, by name, with the ranges of pyproject.toml."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [line for lines in project["optional-dependencies"].values() for line in lines]
    ranges = {_name(line): line for line in [*extras, *project["dependencies"]]}
    names = [*map(_name, project["dependencies"]), "ale-py", *_MPI, *_TEST_TOOLS, *_WITHOUT_DEPENDENCIES]
    return {name: ranges.get(name, name) for name in names if name not in _UNUSED}


def _name(requirement: str) -> str:
    return re.split(r"[^\w.-]", requirement)[0]


def _resolved() -> list[str]:
    """Returns the requirements whose own dependencies pip is to find."""
    apart = (*_OF_THE_NODE, *_MPI, *_WITHOUT_DEPENDENCIES)
    return [line for name, line in requirements().items() if name not in apart]


def _named(*names: str) -> list[str]:
    return [requirements()[name] for name in names]


def gather(folder: Path, python_version: str, architecture: str) -> None:
    """Replaces the wheels in the folder, unless the new ones are too large."""
    # pip matches a platform's tag exactly. torch's own wheels need glibc 2.28, so the node has that.
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, 29))]
    with tempfile.TemporaryDirectory() as draft:
        download = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:"]
        download += [f"--dest={draft}", f"--constraint={ROOT / 'constraints.txt'}"]
        download += [f"--python-version={python_version}"]
        download += [f"--platform={tag}_{architecture}" for tag in tags]
        subprocess.run([*download, *_resolved()], check=True)
        subprocess.run([*download, "--no-deps", "pip", *_named(*_MPI, *_WITHOUT_DEPENDENCIES)], check=True)
        wheels = [wheel for wheel in Path(draft).iterdir() if wheel.name.split("-")[0] not in _OF_THE_NODE]
        replace_wheels(folder, wheels)


def replace_wheels(folder: Path, wheels: list[Path]) -> None:
    sizes = {wheel.name: wheel.stat().st_size for wheel in wheels}
    summary = f"{len(wheels)} wheels take {sum(sizes.values()) / 1e6:.1f} MB"
    if sum(sizes.values()) > MAX_BYTES:
        largest = ", ".join(sorted(sizes, key=sizes.__getitem__, reverse=True)[:3])
        sys.exit(f"{summary}, and the limit is {MAX_BYTES / 1e6:g} MB. The largest are {largest}.")
    folder.mkdir(exist_ok=True)
    for old in folder.glob("*.whl"):
        old.unlink()
    for wheel in wheels:
        shutil.copy(wheel, folder)
    print(f"{summary} in {folder}. Copy the checkout with it to the node, and run `make test-gpu` there.")


def install(folder: Path, prefix: Path) -> None:
    """Makes an environment with the checkout, this Python's packages, and the wheels of those it lacks.

    pip changes nothing outside a virtual environment, so the node's own packages stay as they are.
    """
    venv.create(prefix, clear=True, symlinks=True)
    # --system-site-packages would miss the packages of a virtual environment, and those of PYTHONPATH.
    inherited = [path for path in sys.path[1:] if any(Path(path).glob("*.*-info"))]
    lines = [str(ROOT), *(f"import site; site.addsitedir({path!r})" for path in inherited)]
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(prefix)}))
    (packages / "node.pth").write_text("\n".join(lines) + "\n")

    python = prefix / "bin/python"
    # Without PYTHONPATH, the node's packages come after those that are installed here.
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    # The node may have no pip, or settings for it that name other places to install from.
    environment["PIP_CONFIG_FILE"] = os.devnull
    pip = [python, next(folder.glob("pip-*.whl")) / "pip", "--isolated", "--disable-pip-version-check"]
    pip += ["install", "--quiet", "--no-index", f"--find-links={folder}", "--no-warn-conflicts"]

    def pip_install(*arguments: str, fix: str) -> None:
        if subprocess.run([*pip, *arguments], env=environment, check=False).returncode:
            sys.exit(fix)

    version = sysconfig.get_python_version()
    regather = f"Gather them with `make gpu-wheels NODE_PYTHON={version} NODE_ARCH={platform.machine()}`."
    regather = f"The wheels in {folder} do not suit this node or this checkout. {regather}"
    own = _named(*_OF_THE_NODE)
    pip_install("--no-deps", *own, fix=f"{sys.executable} needs {' and '.join(own)}. Name another as PYTHON.")
    pip_install(*_resolved(), fix=regather)
    pip_install("--no-deps", *_named("mpi4py", *_WITHOUT_DEPENDENCIES), fix=regather)
    # The site's own MPI is the one to test, if there is one.
    probe = subprocess.run([python, "-c", _FINDS_MPI], env=environment, capture_output=True, check=False)
    if probe.returncode:
        pip_install("--no-deps", "--ignore-installed", *_named(*_MPI), fix=regather)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["gather", "install"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--python-version", default=sysconfig.get_python_version())
    parser.add_argument("--architecture", default=platform.machine())
    parser.add_argument("--prefix", type=Path, default=ROOT / ".venv-node")
    arguments = parser.parse_args()
    if arguments.action == "gather":
        gather(arguments.folder, arguments.python_version, arguments.architecture)
    else:
        install(arguments.folder, arguments.prefix)


if __name__ == "__main__":
    main()
