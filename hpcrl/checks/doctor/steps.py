"""Starts the steps of the doctor's job as a run would, and finds which of hpcrl's options srun accepts."""

import os
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hpcrl.checks.doctor.findings import Report, probe
from hpcrl.core.processes import describe_exit, kill_tree
from hpcrl.core.retry import Retry
from hpcrl.placement import Node
from hpcrl.platforms.site_python import python_of
from hpcrl.platforms.slurm.step_command import step_command
from hpcrl.store.identity import Directives, Site

_DISPENSABLE = ("mem", "network", "cpu-bind", "distribution", "whole", "gres")  # of hpcrl's own options
_START_SECONDS = 60.0
# Two steps meet, which they can only if neither has to wait for the other's end.
_MEET = 'touch "$0/$1"; for _ in $(seq 600); do [ -e "$0/$2" ] && exit; sleep 0.1; done; exit 1'


class Steps:
    """The steps of the job on `nodes`. `options` are the profile's, and `folder` is for scratch files."""

    def __init__(self, nodes: Sequence[Node], site: Site, options: Directives, folder: Path) -> None:
        self.nodes, self.hosts = nodes, [node.name for node in nodes]
        self.python = python_of(site)
        self._options, self._folder = options, folder

    def probe(
        self, method: str, *arguments: object, seconds: float = 180
    ) -> tuple[list[dict[str, Any]], str]:
        """Runs a probe: once on each node if `method` is "none", or else as two MPI ranks."""
        tasks = len(self.hosts) if method == "none" else 2
        prefix, environment = step_command(
            "hpcrl-doctor",
            self.hosts,
            tasks,
            method,
            self.python,
            os.environ,
            gpus=True,
            options=self._options,
        )
        return probe(prefix, self.python, environment, *arguments, seconds=seconds)

    def check(self, report: Report) -> bool:
        """Returns whether steps start. Later steps do without the options that stood in the way."""
        refused = []
        if trouble := self._trouble([]):
            refused = [key for key in _DISPENSABLE if key not in self._options]
            if self._trouble(refused):
                report.add("steps", False, trouble, "Correct the profile's [srun], or ask your site.")
                return False
            for key in list(refused):
                others = [other for other in refused if other != key]
                refused = refused if self._trouble(others) else others
        self._options |= dict.fromkeys(refused)
        for key in refused:
            report.set("srun", key, value=False)
        without = " and ".join(f"--{key}" for key in refused)
        report.add("steps", True, f"start without {without}" if refused else "start side by side", "")
        return True

    def _trouble(self, without: Sequence[str]) -> str:
        """Starts a step like the ranks' and one like the collectors' together. Returns what went wrong."""
        options, processes = self._options | dict.fromkeys(without), []
        with tempfile.TemporaryDirectory(dir=self._folder) as place, tempfile.TemporaryFile("w+") as output:
            for gpus in True, False:
                prefix, environment = step_command(
                    "hpcrl-doctor",
                    self.hosts[:1],
                    1,
                    "none",
                    self.python,
                    os.environ,
                    gpus=gpus,
                    options=options,
                )
                processes.append(
                    subprocess.Popen(
                        [*prefix, "sh", "-c", _MEET, place, str(gpus), str(not gpus)],
                        env=environment,
                        stdin=subprocess.DEVNULL,
                        stdout=output,
                        stderr=output,
                        start_new_session=True,
                    )
                )
            for _ in Retry(0.05).attempts(_START_SECONDS):
                codes = [process.poll() for process in processes]
                if any(codes) or None not in codes:
                    break
            for name in "True", "False":  # a step that has started then ends by itself
                Path(place, name).touch()
            for process in processes:
                try:
                    process.wait(5)
                except subprocess.TimeoutExpired:
                    kill_tree(process.pid)
                    process.wait()
            if codes == [0, 0]:
                return ""
            output.seek(0)
            failure = next(map(describe_exit, filter(None, codes)), "two steps do not run at once")
            return f"{failure}: {output.readline().strip()[:200]}"
