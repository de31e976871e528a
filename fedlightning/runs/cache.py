"""Private folders that are built once for given inputs and settings, and checked before each use."""

import hashlib
import json
import logging
import os
import shutil
import stat
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

import xxhash
from filelock import FileLock

import fedlightning
from fedlightning.dataset import Dataset
from fedlightning.errors import UserError, require

log = logging.getLogger(__name__)

_KINDS = ("datasets", "steps", "simulated-plant", "inductor", "matplotlib")
_KERNELS = "fedlightning-kernels-"  # the packet reader's machine code, where the install is read-only
_OTHERS = stat.S_IRWXG | stat.S_IRWXO
_OTHERS_WRITE = stat.S_IWGRP | stat.S_IWOTH


def cache_root() -> Path:
    """`$FEDLIGHTNING_CACHE`, or `fedlightning` in the user's cache folder."""
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("FEDLIGHTNING_CACHE") or user_cache / "fedlightning")


def private_folder(kind: str) -> Path:
    """The cache's folder for one kind of entry. Only this user can read or change what lies in it."""
    root = cache_root()
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    if os.name == "posix":
        _protect(root, {kind, *_KINDS})
    (root / kind).mkdir(mode=0o700, exist_ok=True)
    return root / kind


def redirect_matplotlib() -> None:
    """Have matplotlib, which torchmetrics imports too, keep its list of fonts in the cache and not in the home."""
    if "MPLCONFIGDIR" not in os.environ:
        with suppress(OSError, RuntimeError, UserError):  # a command that needs the cache says what is wrong with it
            os.environ["MPLCONFIGDIR"] = str(private_folder("matplotlib"))


def cached_folder(kind: str, key: object, build: Callable[[Path], None]) -> Path:
    """The folder for `key`, which `build` fills if it is missing or damaged.

    `key` is JSON, or values whose repr says it all.
    """
    digest = hashlib.sha256(json.dumps(key, default=repr).encode()).hexdigest()[:32]
    folder = private_folder(kind) / digest
    if not _is_intact(folder):
        with FileLock(folder.with_suffix(".lock"), mode=0o600):
            if not _is_intact(folder):
                if folder.exists():
                    log.warning("The cache's entry %s is damaged or no longer private. Building it again.", folder)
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
    for path in map(fedlightning.path_in_package, parts):
        for file in [path] if path.is_file() else sorted([*path.rglob("*.py"), *path.rglob("*.yaml")]):
            digest.update(file.read_bytes())
    return digest.hexdigest()


def _file_identity(path: Path) -> list[object]:
    # The change time moves with every write, even one that restores the size and the modification time.
    status = path.stat()
    return [str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]


def _protect(root: Path, kinds: set[str]) -> None:
    """Close the cache's folders to others, or refuse them. A chosen root that holds other things keeps its mode."""
    advice = "Set FEDLIGHTNING_CACHE to a folder that only you can change."
    names = (path.name for path in root.iterdir())
    if _is_mine(root.stat()) and (
        not os.environ.get("FEDLIGHTNING_CACHE") or all(name in kinds or name.startswith(_KERNELS) for name in names)
    ):
        _close(root)
    status = root.stat()
    require(_is_mine(status) or status.st_uid == 0, f"The cache {root} belongs to another user. {advice}")
    sticky = status.st_mode & stat.S_ISVTX  # as in /tmp, where nobody can move another's folder
    require(bool(sticky) or not status.st_mode & _OTHERS_WRITE, f"Others can write to the cache {root}. {advice}")
    for folder in filter(Path.exists, (root / kind for kind in kinds)):
        mine = _is_mine(folder.lstat()) and _is_mine(folder.stat())
        require(mine, f"The cache's folder {folder} belongs to another user. {advice}")
        _close(folder)
        require(not folder.stat().st_mode & _OTHERS, f"The disk cannot keep the cache {folder} private. {advice}")


def _is_mine(status: os.stat_result) -> bool:
    return status.st_uid == os.geteuid()


def _close(path: Path) -> None:
    """Take all rights from the group and from others."""
    if (mode := path.stat().st_mode) & _OTHERS:
        path.chmod(stat.S_IMODE(mode) & ~_OTHERS)


def _is_intact(folder: Path) -> bool:
    """Whether the entry is as it was built, and nobody else could have written it or its checksums."""
    stored = folder.with_suffix(".checksums")
    try:
        for status in map(Path.lstat, [stored, folder, *folder.rglob("*")]):
            if os.name == "posix" and (not _is_mine(status) or status.st_mode & _OTHERS_WRITE):
                return False
        return stored.read_bytes() == _checksums(folder)
    except OSError:
        return False


def _checksums(folder: Path) -> bytes:
    """A line for each file. XXH3 is about as fast as reading, and every command goes on to read all samples anyway."""
    lines = [folder.stem]
    for path in sorted(filter(Path.is_file, folder.rglob("*"))):
        with path.open("rb") as file:
            checksum = hashlib.file_digest(file, xxhash.xxh3_128)
        lines.append(f"{checksum.hexdigest()} {path.relative_to(folder).as_posix()}")
    return "\n".join(lines).encode()


def _build_whole(folder: Path, build: Callable[[Path], None]) -> None:
    partial, checksums = folder.with_suffix(".partial"), folder.with_suffix(".checksums")
    for leftover in (checksums, folder, partial):  # of a damaged entry, or of a killed process
        _remove(leftover)
    partial.mkdir()
    try:
        build(partial)
        checksums.write_bytes(_checksums(partial))
        for path in [checksums, partial, *partial.rglob("*")]:
            _close(path)
        partial.rename(folder)  # without fsync: the checksums show what a power cut has lost
    finally:
        _remove(partial)


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
