"""Holds the coordinator's copy of its worker pods, which a watch keeps up to date."""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable

from k8s_adapter import pods
from k8s_adapter.api import Api, Object, Refused
from k8s_adapter.names import START_LABEL

log = logging.getLogger("hpcrl.kubernetes")

_WATCH_SECONDS = 300  # after which the pods are listed afresh


class PodWatch:
    """The pods that have the `labels`, as a thread hears of them. It calls `on_change` after each change."""

    def __init__(self, api: Api, labels: str, on_change: Callable[[], object]) -> None:
        self._api, self._labels, self._on_change = api, labels, on_change
        self._pods: dict[str, Object] = {}
        self._lock, self._closed = threading.Lock(), False
        self.deleted: set[str] = set()  # the attempts of which a pod was deleted
        self._thread = threading.Thread(target=self._follow, name="pods", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        self._closed = True

    def by_attempt(self) -> dict[str, list[Object]]:
        found = defaultdict(list)
        with self._lock:
            for pod in self._pods.values():
                found[pod["metadata"]["labels"][START_LABEL]].append(pod)
        return found

    def _follow(self) -> None:
        fault = ""
        while not self._closed:
            try:
                for change, subject in self._api.watch("Pod", self._labels, _WATCH_SECONDS):
                    self._apply(change, subject)
                    self._on_change()
            except (Refused, ValueError) as error:  # without the right to watch, this lists every second
                if str(error) != fault:
                    log.warning("The pods cannot be watched now. %s", fault := str(error))
            time.sleep(1.0)

    def _apply(self, change: str, subject: Object | list[Object]) -> None:
        with self._lock:
            if isinstance(subject, list):
                earlier, self._pods = self._pods, {pods.name(pod): pod for pod in subject}
                gone = [pod for name, pod in earlier.items() if name not in self._pods]
            elif change == "DELETED":
                gone = [self._pods.pop(pods.name(subject), subject)]
            else:
                self._pods[pods.name(subject)], gone = subject, []
            self.deleted.update(pod["metadata"]["labels"][START_LABEL] for pod in gone)
