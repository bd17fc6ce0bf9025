"""Holds the one process of a search's spare, which creates a deleted Job of the search again.

Kubernetes replaces only pods. A Job's own pod cannot do this, as it may not have started, or have no token.
"""

import gzip
import json
import logging
import os
import sys
import time
from collections import Counter
from pathlib import Path

from hpcrl.core.processes import handling, log_to_output
from hpcrl.runtime.coordinator.run_outcome import STOP_SIGNALS
from k8s_adapter import pods
from k8s_adapter.api import Api, Object, Refused
from k8s_adapter.manifests import GOES_ON, NAMESPACE, SPARE_JOBS
from k8s_adapter.names import KIND_LABEL, PACKING_LABEL, RUN_LABEL

log = logging.getLogger("hpcrl.kubernetes")

_POLL_SECONDS = 2.0
_ABSENT_POLLS = 5  # for which a Job must be gone, as whoever deletes them all may reach the spare last
MAX_REPLACEMENTS = 10  # of one Job. Beyond that, something in the cluster does not want it.


class Spare:
    """Watches the Jobs of one search, of which it has the manifests."""

    def __init__(self, api: Api, jobs: list[Object]) -> None:
        self._api = api
        self._packing = jobs[0]["metadata"]["labels"][PACKING_LABEL]
        self._live = {pods.name(job): job for job in jobs}
        self._absences: Counter[str] = Counter()
        self._replacements: Counter[str] = Counter()

    def poll(self) -> bool:
        """Returns True once every Job has ended. One that has failed would fail again, and so stays."""
        found = {pods.name(job): job for job in self._list("Job", "coordinator")}
        for name in list(self._live):
            self._absences[name] = 0 if name in found else self._absences[name] + 1
            if name in found:
                if pods.job_has_ended(found[name]):
                    del self._live[name]
            elif self._replacements[name] == MAX_REPLACEMENTS:
                log.warning("Job %s has been deleted too often, and is not replaced again.", name)
                del self._live[name]
            elif self._absences[name] > _ABSENT_POLLS and self._may_replace(name):
                self._api.create(self._live[name])
                self._replacements[name] += 1
                self._absences[name] = 0
                log.info("Job %s was deleted, and has been replaced.", name)
        return not self._live

    def _list(self, kind: str, role: str) -> list[Object]:
        return self._api.list(kind, f"{PACKING_LABEL}={self._packing},{KIND_LABEL}={role}")

    def _may_replace(self, name: str) -> bool:
        """Says whether the Job's pods have saved and ended, and the spare itself is still wanted."""
        is_wanted = any("deletionTimestamp" not in job["metadata"] for job in self._list("Job", "spare"))
        return is_wanted and all(map(pods.has_ended, self._api.list("Pod", f"{RUN_LABEL}={name}")))


def _main(namespace: str, cleanup: str) -> None:
    log_to_output(None)
    api, jobs = Api(namespace), json.loads(gzip.decompress(Path(SPARE_JOBS).read_bytes()))
    spare = Spare(api, jobs)
    with handling(lambda _: sys.exit(GOES_ON), *STOP_SIGNALS):
        while True:
            try:
                if spare.poll():
                    break
            except Refused as error:
                if not error.is_transient:
                    sys.exit(str(error))
                log.warning("%s", error)
            time.sleep(_POLL_SECONDS)
        for job in jobs if cleanup == "all" else ():
            api.delete("Job", pods.name(job))


if __name__ == "__main__":
    _main(os.environ[NAMESPACE], *sys.argv[1:])
