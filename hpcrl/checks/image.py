"""Checks, before a run is written, that it can train in the profile's image and be coordinated outside it."""

import sys
import tempfile
from pathlib import Path

from hpcrl.checks.preflight import try_coordinator
from hpcrl.config import Config
from hpcrl.core.errors import InputError
from hpcrl.core.installation import has_torch
from hpcrl.platforms.site_python import (
    CannotStart,
    after_setup,
    has_own_python,
    may_start_only_in_jobs,
    require_fitting,
)
from hpcrl.store.datasets import dataset_paths
from hpcrl.store.identity import Site


class SiteChecks:
    """The checks of one command. The runs of a sweep mostly ask the same, and get the same answer."""

    def __init__(self) -> None:
        self._versions: dict[str, dict[str, str] | None] = {}
        self._coordinated: set[str] = set()

    def versions(
        self, site: Site, config: Config, run: Path, cwd: str, *, set_up: bool, check: bool
    ) -> dict[str, str] | None:
        """Returns the versions with which roles will train, or None if their Python does not start here.

        Raises InputError if that Python does not fit, or cannot see what the run needs.
        """
        if not has_own_python(site):
            if (set_up or check) and not has_torch() and not site.job_python:
                raise InputError(
                    "This install of hpcrl has no torch, and the profile names no Python that has. Set its "
                    "wrapper and python, as docs/how-to/containers.md shows, or install hpcrl with its "
                    "dependencies."
                )
            return {} if has_torch() else None
        datasets = [path for path in dataset_paths(config.algo.datasets(), Path(cwd)) if path.exists()]
        paths = [run if run.exists() else run.parent, Path(cwd), *datasets]
        if check:  # which passes the code and its answer through files
            paths.append(Path(tempfile.gettempdir()))
        if (key := repr((site, paths))) not in self._versions:
            try:
                self._versions[key] = require_fitting(site, paths, set_up=set_up)
            except CannotStart as reason:
                if check and not may_start_only_in_jobs(site):
                    raise InputError(
                        f"{reason} If it starts only on compute nodes, pass --no-check."
                    ) from None
                self._versions[key] = None
        return self._versions[key]

    def require_coordinator(self, site: Site, config: Config, code: Path, cwd: str, *, set_up: bool) -> None:
        """Raises InputError if the coordinator, which stays outside the image, would lack a package."""
        if not (has_own_python(site) and (config.callbacks or config.league or config.tune)):
            return
        key = repr((code, config.callbacks, config.league, config.tune, config.algo.name))
        if key not in self._coordinated:
            try_coordinator(
                config, code, cwd, after_setup(site, [sys.executable]) if set_up else [sys.executable]
            )
            self._coordinated.add(key)
