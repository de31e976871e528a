"""Folders that are built once for given inputs and settings, and appear whole or not at all."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path

from filelock import FileLock

import fedlightning
from fedlightning.dataset import Dataset


def cache_root() -> Path:
    """`$FEDLIGHTNING_CACHE`, or `fedlightning` in the user's cache folder."""
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("FEDLIGHTNING_CACHE") or user_cache / "fedlightning")


def cached_folder(kind: str, key: object, build: Callable[[Path], None]) -> Path:
    """The folder for `key`, which `build` fills if it is not there. `key` is JSON, or values whose repr says it all."""
    digest = hashlib.sha256(json.dumps(key, default=repr).encode()).hexdigest()[:32]
    folder = cache_root() / kind / digest
    if not folder.is_dir():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if not folder.is_dir():
                _build_whole(folder, build)
    return folder


def cached_dataset(settings: object, inputs: Iterable[Path], build: Callable[[], Dataset]) -> Dataset:
    """What `build` gives, memory-mapped; built again when a setting, an input file or the reading code changes."""
    code = code_digest("dataset.py", "traffic", "synthetic", "tables", "datamodules/sources")
    key = [settings, [_file_identity(path) for path in inputs], code]
    return Dataset.open(cached_folder("datasets", key, lambda folder: build().save(folder)))


@cache
def code_digest(*parts: str) -> str:
    """A digest of these files and folders of the package, so that no entry outlives the code that made it."""
    digest = hashlib.sha256()
    for path in (Path(root, part) for root in fedlightning.__path__ for part in parts):
        for file in [path] if path.is_file() else sorted([*path.rglob("*.py"), *path.rglob("*.yaml")]):
            digest.update(file.read_bytes())
    return digest.hexdigest()


def _file_identity(path: Path) -> list[object]:
    # The change time moves with every write, even one that restores the size and the modification time.
    status = path.stat()
    return [str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]


def _build_whole(folder: Path, build: Callable[[Path], None]) -> None:
    partial = folder.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)  # a killed process may have left one
    partial.mkdir()
    try:
        build(partial)
        for file in filter(Path.is_file, partial.rglob("*")):
            with file.open("r+b") as written:
                os.fsync(written.fileno())
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
