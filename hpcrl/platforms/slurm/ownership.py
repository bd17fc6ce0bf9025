"""Asks Slurm whose a job is, because a job id in a run's files may since have gone to another job."""

import shlex
from pathlib import Path

from hpcrl.platforms.slurm import commands
from hpcrl.store.rundir import RunDir


class JobOwners:
    """Tells which run directory a job serves. It asks Slurm once for each job or array."""

    def __init__(self) -> None:
        self._scripts: dict[tuple[str | None, str], str] = {}
        self._folders: dict[str, set[Path] | None] = {}  # by script

    def _script(self, job_id: str, cluster: str | None) -> str:
        key = cluster, job_id.partition("_")[0]
        if key not in self._scripts:
            self._scripts[key] = script = commands.batch_script(job_id, cluster)
            self._folders[script] = _folders_served(script)
        return self._scripts[key]

    def serves_another(self, job_id: str, cluster: str | None, folder: Path) -> bool:
        """Returns whether the job can be shown to serve other folders than that of this run or sweep."""
        folders = self._folders[self._script(job_id, cluster)]
        return folders is not None and folder.resolve() not in folders

    def belongs(self, job_id: str, run: RunDir) -> bool:
        """Returns whether the job can be shown to serve this very run directory."""
        launch = run.identity().launch
        script = self._script(job_id, launch.cluster)
        if (folders := self._folders[script]) is not None:
            return run.path.resolve() in folders
        # The script is the user's own. A run that started in it has kept the job's name.
        if name := launch.slurm and launch.slurm.directives.get("job-name"):
            return commands.settings(job_id, launch.cluster).get("job-name") == name
        return not launch.folder and "hpcrl" in script  # an earlier release kept neither


def _folders_served(script: str) -> set[Path] | None:
    """Returns the folders in the command of a script that hpcrl wrote, or None for another script."""
    _, is_ours, command = script.rpartition(" -P -u -m hpcrl.")
    return {Path(word).resolve() for word in shlex.split(command)[1:]} if is_ours else None
