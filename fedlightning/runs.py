"""The run folder, and the formats of what it stores."""

import io
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import lightning
import torch
from filelock import FileLock, Timeout

from fedlightning.errors import UserError, require
from fedlightning.federation.records import Progress
from fedlightning.federation.step import state_dict_of
from fedlightning.models import Classifier
from fedlightning.strategies import ModelState

FORMAT = 1
_STATES = ("current", "previous", "best")


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def config(self) -> Path:
        return self.path / "config.yaml"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.json"

    def checkpoint(self, name: str) -> Path:
        return self.path / "checkpoints" / f"{name}.ckpt"

    def write_metrics(self, metrics: dict[str, Any]) -> None:
        write_whole(self.metrics, json.dumps(metrics, indent=2).encode())

    def read_metrics(self) -> dict[str, Any]:
        return json.loads(self.metrics.read_bytes())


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
    elif run.path.exists():
        empty = run.path.is_dir() and {path.name for path in run.path.iterdir()} <= {".lock", "config.partial"}
        require(empty, f"{out} already exists, and is not a run folder. Give an --out that is new or empty.")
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
    try:
        # Ranks of a run that was just killed need a moment to end.
        with FileLock(run.path / ".lock", timeout=5):
            yield choose_folder(name, run.path, resume)
    except Timeout as error:
        raise UserError(f"Another run is writing to {run.path}. Let it end, or give another --out.") from error


def write_whole(path: Path, content: bytes) -> None:
    """Replace the file in one move, so that a kill or a full disk leaves the old one as it was."""
    partial = path.with_suffix(".partial")
    try:
        path.parent.mkdir(exist_ok=True)
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        partial.unlink(missing_ok=True)
        raise UserError(f"Cannot write {path}: {error.strerror}. Mend that, then add --resume.") from error


def save_checkpoint(path: Path, model: Classifier, state: ModelState, ours: dict[str, Any]) -> None:
    """A Lightning checkpoint of tensors and plain values only; what is ours lies under the key `fedlightning`."""
    checkpoint = {
        "pytorch-lightning_version": lightning.__version__,
        "state_dict": state_dict_of(model, state),
        "hyper_parameters": dict(model.hparams),
        "fedlightning": {"format": FORMAT, **ours},
    }
    content = io.BytesIO()
    torch.save(checkpoint, content)
    write_whole(path, content.getvalue())


def load_checkpoint(path: Path) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    """The `state_dict`, and what is ours."""
    require(path.is_file(), f"{path} does not exist. Give the folder of a run that has finished a round.")
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        state_dict, ours = checkpoint["state_dict"], checkpoint["fedlightning"]
    except Exception as error:  # torch.load raises half a dozen types for a damaged file
        raise UserError(
            f"{path} is damaged, or is not a checkpoint of fedlightning. Restore it from a copy."
        ) from error
    require(ours["format"] <= FORMAT, f"{path} has format {ours['format']}. Upgrade fedlightning to open it.")
    return state_dict, ours


def pack_progress(progress: Progress) -> dict[str, Any]:
    packed = {field.name: getattr(progress, field.name) for field in fields(progress)}
    return packed | {name: packed[name]._asdict() for name in _STATES}


def unpack_progress(packed: dict[str, Any]) -> Progress:
    states: dict[str, Any] = {name: ModelState(**packed[name]) for name in _STATES}
    return Progress(**packed | states)
