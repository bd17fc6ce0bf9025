"""Holds the bundle: an archive of a run's config and code that reaches the coordinator in a Secret.

The coordinator's pod uses it to find or create the run directory on the volume claim.
"""

import gzip
import io
import json
import shutil
import tarfile
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from hpcrl.config.validation import validate
from hpcrl.core.errors import HpcrlError, InputError
from hpcrl.store.copies import PRIVATE, mode_of, write_new
from hpcrl.store.identity import Identity
from hpcrl.store.rundir import RunDir

MAX_BYTES = 180_000  # `kubectl apply` copies a Secret, in base64, into an annotation of at most 256 KiB


class Label(msgspec.Struct):
    """The description of the run that a bundle belongs to."""

    identity: Identity
    path: str  # of the run directory where it was submitted
    needs_claim: str | None  # why that directory itself must be on the volume claim, if it must
    continues: bool  # whether the run has a checkpoint, and so must exist on the volume claim already

    @property
    def name(self) -> str:
        assert self.identity.launch.kubernetes
        return self.identity.launch.kubernetes.name


def pack(run: RunDir, submitted: RunDir) -> bytes:
    """Returns the bundle of a run that is ready to start. If its files are too large, they are left out.

    `run` is the `submitted` directory itself or, in a dry run, a copy of its small files.
    """
    path, continues = submitted.path, submitted.record().main.checkpoint is not None
    has_trained = any(path.glob("checkpoints/*/*/manifest.json"))
    files = [run.path / "config.json", *sorted(run.code.rglob("*"))]
    reason = "it has checkpoints" if has_trained else None
    whole = _archive(run, Label(run.identity(), str(path), reason, continues), files)
    if len(whole) <= MAX_BYTES:
        return whole
    reason = f"its code and weights take {len(whole):,} bytes compressed, and a Secret {MAX_BYTES:,}"
    return _archive(run, Label(run.identity(), str(path), reason, continues), [])


def _archive(run: RunDir, label: Label, files: list[Path]) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        _add(archive, "label.json", msgspec.json.encode(label), PRIVATE)
        for path in files:
            data = None if path.is_dir() else path.read_bytes()
            _add(archive, str(path.relative_to(run.path)), data, mode_of(path))
    return gzip.compress(buffer.getvalue(), mtime=0)


def _add(archive: tarfile.TarFile, name: str, data: bytes | None, mode: int) -> None:
    """Adds a file, or a folder if `data` is None."""
    entry = tarfile.TarInfo(name)
    entry.mode = mode
    entry.type = tarfile.DIRTYPE if data is None else tarfile.REGTYPE
    entry.size = len(data or b"")
    archive.addfile(entry, io.BytesIO(data or b""))


def places_on(claim: Path, submitted: Path) -> list[Path]:
    """Returns where a folder may be on the claim. Where the submitter has mounted that is not known."""
    parts = submitted.parts[1:]
    return [claim.joinpath(*parts[start:]) for start in range(len(parts) + 1)]


class Bundle(NamedTuple):
    """An unpacked bundle, with its files by their paths in the run directory."""

    label: Label
    files: dict[str, bytes]
    modes: Mapping[str, int] = {}  # of the files and their folders, each folder before its contents

    @classmethod
    def read(cls, path: Path) -> "Bundle":
        with tarfile.open(path) as archive:
            files = {entry.name: file.read() for entry in archive if (file := archive.extractfile(entry))}
            modes = {entry.name: entry.mode for entry in archive}
        return cls(msgspec.json.decode(files.pop("label.json"), type=Label), files, modes)

    def locate(self, claim: Path) -> tuple[RunDir, bool]:
        """Returns the run directory on the volume claim, and whether it is the one that was submitted."""
        for run in map(RunDir, places_on(claim, Path(self.label.path))):
            try:
                if run.exists() and run.identity().id == self.label.identity.id:
                    return run, True
            except (OSError, HpcrlError):  # such as another user's run
                continue
        run = RunDir(claim / "hpcrl" / self.label.name)
        if self.label.needs_claim:
            raise InputError(
                f"{self.label.path} is not on the claim, and must be, as {self.label.needs_claim}. "
                "Move it to where the claim is mounted, and resume it there."
            )
        if self.label.continues and not run.exists():
            raise InputError(
                f"This claim has no hpcrl/{self.label.name}, where the run's checkpoints were. Name the "
                "claim and the namespace that it was started with."
            )
        return run, False

    def install(self, run: RunDir, namespace: str) -> None:
        """Writes the bundle's code and config into `run` and marks it as pending, once per submission."""
        identity = self.label.identity
        if run.exists() and identity.origins[-1] in run.identity().origins:
            return
        assert identity.launch.kubernetes
        # Record the pod's real namespace, which `kubectl apply` may have chosen.
        place = replace(identity.launch.kubernetes, namespace=namespace)
        identity.launch = replace(identity.launch, kubernetes=place)
        owner = run.claim()
        draft = owner.fence.folder / "code"
        for name, mode in self.modes.items():
            if name.startswith("code/") and ".." not in name.split("/"):
                path = owner.fence.folder / name
                path.parent.mkdir(parents=True, exist_ok=True)
                if name in self.files:
                    write_new(path, self.files[name], mode)
                else:
                    path.mkdir(mode)
        if self.files:
            shutil.rmtree(run.code, ignore_errors=True)
            draft.rename(run.code)
        config = validate(json.loads(self.files["config.json"])) if self.files else run.config()
        owner.set_up(config, identity, {}, "starting")
