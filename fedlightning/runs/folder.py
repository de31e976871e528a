"""The run folder."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from fedlightning.errors import UserError, require
from fedlightning.runs.formats import RUN_FORMAT, read_stored

_LOCK = ".lock"


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def config(self) -> Path:
        return self.path / "config.yaml"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.json"

    @property
    def devices(self) -> Path:
        return self.path / "devices.jsonl"

    @property
    def ledger(self) -> Path:
        return self.path / "ledger.json"

    def checkpoint(self, name: str) -> Path:
        return self.path / "checkpoints" / f"{name}.ckpt"

    def write_metrics(self, metrics: dict[str, Any]) -> None:
        write_whole(self.metrics, json.dumps(metrics, indent=2).encode())

    def read_metrics(self) -> dict[str, Any]:
        return read_stored(self.metrics, RUN_FORMAT)


def require_unused(folder: Path, kind: str, leftovers: set[str]) -> None:
    """The folder is new, or holds only what a `kind` that was stopped at its start leaves."""
    if folder.exists():
        empty = folder.is_dir() and {path.name for path in folder.iterdir()} <= {_LOCK, *leftovers}
        require(empty, f"{folder} already exists, and is not a {kind} folder. Give an --out that is new or empty.")


def require_no_links(folder: Path) -> None:
    """Someone else's folder must not lead what is written to it elsewhere."""
    events = "scores", "scores/*", "single_clients", "single_clients/*"
    for pattern in (_LOCK, "checkpoints", "tables", "figures", *events, "runs", "runs/*", "runs/*/*"):
        for link in filter(Path.is_symlink, folder.glob(pattern)):
            raise UserError(
                f"{link} is a link, and nothing is written through one. Put what it points to in its place."
            )


@contextmanager
def locked(folder: Path, writer: str) -> Iterator[None]:
    require_no_links(folder)
    try:
        # Processes of a writer that was just killed need a moment to end.
        with FileLock(folder / _LOCK, timeout=5):
            yield
    except Timeout as error:
        raise UserError(f"Another {writer} is writing to {folder}. Let it end, or give another --out.") from error


def choose_folder(name: str, out: str | Path | None, resume: bool) -> RunFolder:
    """`out`, or `logs/NAME/version_N`: the next free number or, to resume, the highest. Writes nothing."""
    if out is None:
        versions = (re.fullmatch(r"version_(\d+)", path.name) for path in Path("logs", name).glob("version_*"))
        last = max((int(found[1]) for found in versions if found), default=-1)
        require(last >= 0 or not resume, f"logs/{name} holds no run to resume. Leave out --resume, or give --out.")
        return RunFolder(Path("logs", name, f"version_{last if resume else last + 1}"))
    run = RunFolder(Path(out))
    if run.config.exists():
        require(resume, f"{out} already holds a run. Add --resume to continue it, or give another --out.")
    else:
        require_unused(run.path, "run", {"config.partial"})
    return run


@contextmanager
def claim_folder(name: str, out: str | Path | None, resume: bool) -> Iterator[RunFolder]:
    """Make the chosen folder, and keep other runs out of it."""
    while True:
        run = choose_folder(name, out, resume)
        with suppress(FileExistsError):  # another run took this number first
            run.path.mkdir(parents=True, exist_ok=resume or out is not None)
            break
        require(
            out is None and not resume and run.path.exists(), f"Cannot make the folder {run.path}: a file is there."
        )
    with locked(run.path, "run"):
        yield choose_folder(name, run.path, resume)


def write_whole(path: Path, content: bytes, durable: bool = True) -> None:
    """Replace the file in one move, so that a kill, a full disk or, if `durable`, a power cut leaves it whole."""
    partial = path.with_suffix(".partial")
    try:
        path.parent.mkdir(exist_ok=True)
        partial.unlink(missing_ok=True)  # in someone else's folder it could be a link to any file
        with partial.open("xb") as file:
            file.write(content)
            file.flush()
            if durable:
                os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        partial.unlink(missing_ok=True)
        raise UserError(f"Cannot write {path}: {error.strerror}. Mend that; what is stored stays whole.") from error
