"""Holds the thread that serves a submitter who cannot see the run directory, such as on a laptop.

The status goes out and requests come in through a ConfigMap. The logs go out through the pod's own log.
"""

import contextlib
import logging
import sys
import threading
import time
from collections.abc import Iterator

import msgspec

from hpcrl.core.errors import HpcrlError
from hpcrl.core.failures import cause_of
from hpcrl.store.logs import LogReader
from hpcrl.store.record import Record
from hpcrl.store.rundir import RunDir
from k8s_adapter.api import Api, Refused
from k8s_adapter.names import Names

log = logging.getLogger("hpcrl.kubernetes")

_SECONDS = 1.0
_LAST_SECONDS = 60.0  # for getting the final status out
_MAX_ROLES = 2000  # keeps the record well within a ConfigMap's 1 MiB


def publish(api: Api, names: Names, record: Record, **more: str) -> None:
    """Writes the record, and any further keys, into the run's status ConfigMap."""
    record.roles = record.roles[:_MAX_ROLES]
    record.hosts = record.hosts[:_MAX_ROLES]
    api.put_data(names.status, {"record": msgspec.json.encode(record).decode(), **more})


@contextlib.contextmanager
def mirroring(run: RunDir, api: Api, names: Names, home: str) -> Iterator[None]:
    """Publishes the status and logs and takes requests, about once a second, until the block ends.

    `home` is the run's path on the volume claim, or empty if the submitter sees the run directory.
    """
    ended = threading.Event()
    thread = threading.Thread(target=_mirror, args=(run, api, names, home, ended), name="mirror", daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join(_LAST_SECONDS)


def _mirror(run: RunDir, api: Api, names: Names, home: str, ended: threading.Event) -> None:
    reader, is_told = LogReader(run.logs, None), False
    while not is_told:
        last = ended.wait(_SECONDS)
        try:
            sys.stdout.writelines(reader.read(unfinished_too=last, labelled=True))
            _take_requests(run, api, names)
            publish(api, names, run.record(), home=home, collectors=str(run.config().collector.count))
            is_told = last
        except (HpcrlError, OSError) as error:
            log.warning("The status cannot be mirrored now. %s", error)
            is_told = (
                last and not (isinstance(error, Refused) and error.is_transient) and cause_of(error) != "site"
            )
            time.sleep(_SECONDS)


def _take_requests(run: RunDir, api: Api, names: Names) -> None:
    data = (api.get("ConfigMap", names.status) or {}).get("data", {})
    if data.get("wants-stop"):
        run.request_stop()
    if wanted := data.get("wants-collectors"):
        with contextlib.suppress(ValueError):
            if int(wanted) != run.config().collector.count:
                run.request_collectors(int(wanted))
            else:
                api.put_data(names.status, {"wants-collectors": ""})
