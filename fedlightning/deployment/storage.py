"""Writing files that must survive a kill or a power cut."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

PRIVATE, SHARED = 0o600, 0o666  # permissions, before the umask


@contextmanager
def open_folder(root: Path, *names: str, create: bool = False) -> Iterator[int]:
    """A descriptor of `root/names…`. Below `root`, a link is an error."""
    descriptor = os.open(root, os.O_RDONLY | os.O_DIRECTORY)
    try:
        for name in names:
            if create:
                with suppress(FileExistsError):
                    os.mkdir(name, dir_fd=descriptor)
            parent = descriptor
            descriptor = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
            os.close(parent)
        yield descriptor
    finally:
        os.close(descriptor)


def write_into(folder: int, name: str, content: bytes, permissions: int) -> None:
    """Replace a file of an open folder in one move, and return when the disk has it."""
    partial = f".{name}.partial"
    with suppress(FileNotFoundError):
        os.unlink(partial, dir_fd=folder)
    with os.fdopen(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, permissions, dir_fd=folder), "wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    os.replace(partial, name, src_dir_fd=folder, dst_dir_fd=folder)
    with suppress(OSError):  # some network file systems cannot sync a folder
        os.fsync(folder)


def store(path: Path, content: bytes, permissions: int = PRIVATE) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with open_folder(path.parent) as folder:
        write_into(folder, path.name, content, permissions)
