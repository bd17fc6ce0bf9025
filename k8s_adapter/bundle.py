"""The files that travel to the coordinator in a ConfigMap, and how its pod finds or makes the run."""

import gzip
import io
import json
import shutil
import tarfile
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from hpcrl.config.validation import validate
from hpcrl.core.errors import HpcrlError, InputError
from hpcrl.store.identity import Identity
from hpcrl.store.rundir import RunDir

MAX_BYTES = 180_000  # `kubectl apply` copies a ConfigMap, in base64, into an annotation of at most 256 KiB


class Label(msgspec.Struct):
    """Says which run a bundle is of."""

    identity: Identity
    path: str  # of the run directory where it was submitted
    needs_claim: str | None  # why only that very directory will do
    continues: bool  # it stands for a run on the claim, which has checkpoints

    @property
    def name(self) -> str:
        assert self.identity.launch.kubernetes
        return self.identity.launch.kubernetes.name


def pack(run: RunDir, submitted: RunDir) -> bytes:
    """`run` is ready to start. It is the submitted directory or, in a dry run, a copy of its small files."""
    path, continues = submitted.path, submitted.record().main.checkpoint is not None
    has_trained = any(path.glob("checkpoints/*/*/manifest.json"))
    files = [run.path / "config.json", *sorted(file for file in run.code.rglob("*") if file.is_file())]
    reason = "it has checkpoints" if has_trained else None
    whole = _archive(run, Label(run.identity(), str(path), reason, continues), files)
    if len(whole) <= MAX_BYTES:
        return whole
    reason = f"its code and weights take {len(whole):,} bytes compressed, and a ConfigMap {MAX_BYTES:,}"
    return _archive(run, Label(run.identity(), str(path), reason, continues), [])


def _archive(run: RunDir, label: Label, files: list[Path]) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        contents = {str(file.relative_to(run.path)): file.read_bytes() for file in files}
        for name, data in {"label.json": msgspec.json.encode(label), **contents}.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    return gzip.compress(buffer.getvalue(), mtime=0)


class Bundle(NamedTuple):
    label: Label
    files: dict[str, bytes]

    @classmethod
    def read(cls, path: Path) -> "Bundle":
        with tarfile.open(path) as archive:
            files = {entry.name: file.read() for entry in archive if (file := archive.extractfile(entry))}
        return cls(msgspec.json.decode(files.pop("label.json"), type=Label), files)

    def locate(self, claim: Path) -> tuple[RunDir, bool]:
        """The run on the claim, and whether it is the very directory that was submitted.

        Where the submitter has mounted the claim is not known. So each tail of its path is tried.
        """
        parts = Path(self.label.path).parts[1:]
        for start in range(len(parts) + 1):
            run = RunDir(claim.joinpath(*parts[start:]))
            try:
                if run.exists() and run.identity().id == self.label.identity.id:
                    return run, True
            except (OSError, HpcrlError):  # someone else's
                continue
        run = RunDir(claim / "hpcrl" / self.label.name)
        if self.label.needs_claim:
            raise InputError(
                f"{self.label.path} is not on the claim, and must be, as {self.label.needs_claim}. "
                "Move it to where the claim is mounted, and resume it there."
            )
        if self.label.continues and not run.exists():
            raise InputError(
                f"This claim has no hpcrl/{self.label.name}, where the run's checkpoints were. Name "
                "the claim and "
                "the namespace that it was started with."
            )
        return run, False

    def install(self, run: RunDir, namespace: str) -> None:
        """Does to the directory what `submit` did to its own, unless that has been done."""
        identity = self.label.identity
        if run.exists() and identity.origins[-1] in run.identity().origins:
            return
        assert identity.launch.kubernetes
        # Which `kubectl apply` may have chosen.
        place = replace(identity.launch.kubernetes, namespace=namespace)
        identity.launch = replace(identity.launch, kubernetes=place)
        owner = run.claim()
        draft = owner.fence.folder / "code"
        for name, data in self.files.items():
            if name.startswith("code/") and ".." not in name.split("/"):
                (owner.fence.folder / name).parent.mkdir(parents=True, exist_ok=True)
                (owner.fence.folder / name).write_bytes(data)
        if self.files:
            shutil.rmtree(run.code, ignore_errors=True)
            draft.rename(run.code)
        config = validate(json.loads(self.files["config.json"])) if self.files else run.config()
        owner.set_up(config, identity, {}, "starting")
