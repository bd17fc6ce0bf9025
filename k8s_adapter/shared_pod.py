"""Holds the first process of a pod that several runs share."""

import sys
from pathlib import Path

from msgspec.structs import replace

from hpcrl.core.errors import HpcrlError, InputError
from hpcrl.core.failures import cause_of
from hpcrl.core.processes import log_to_output
from hpcrl.platforms.shared_job import Share, SharedJob, members
from hpcrl.store.identity import Launch
from k8s_adapter.manifests import CLAIM, GOES_ON


class SharedPod(SharedJob):
    """A shared job on Kubernetes. After an eviction, its Job starts another pod, which has the same runs."""

    def _find_launch(self) -> Launch:
        launch = super()._find_launch()
        assert launch.kubernetes
        return replace(launch, kubernetes=replace(launch.kubernetes, name=self._job_id))

    def _finish(self) -> None:
        self._set_state(self._waiting, "pending", "its pod was ended")
        if self._supply:
            self._supply.update_best()

    @property
    def exit_status(self) -> int:
        return 0 if self._is_done else GOES_ON


def _locate(submitted: str, name: str) -> Path:
    """Returns the folder on the claim. The submitter's mount point is unknown, so each suffix is tried."""
    parts = Path(submitted).parts[1:]
    for folder in (Path(CLAIM, *parts[start:]) for start in range(len(parts) + 1)):
        try:
            if any(members(folder, name)):
                return folder
        except (OSError, HpcrlError):  # such as another user's folder
            continue
    raise InputError(
        f"{submitted} is not on the claim, and must be for a search or for packed runs. Move it to where the "
        "claim is mounted, and resume it there."
    )


def main(submitted: str, name: str, jobs: str, index: str) -> int:
    log_to_output(None)
    try:
        pod = SharedPod(Share(_locate(submitted, name), name, int(jobs), int(index)), f"{name}-{index}")
        pod.serve()
    except HpcrlError as error:
        print(error, file=sys.stderr)
        return GOES_ON if cause_of(error) == "site" else 1
    return pod.exit_status


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
