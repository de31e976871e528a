"""The folder carrier. `EXCHANGE/SITE/to-site` and `EXCHANGE/SITE/to-coordinator` have one writer each."""

import hashlib
import os
import re
import stat
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from fedlightning.deployment.carrier import Arrival, Notes
from fedlightning.deployment.envelopes import MAX_MESSAGE_BYTES, Fault
from fedlightning.deployment.identity import COORDINATOR, Kit
from fedlightning.deployment.storage import SHARED, open_folder, write_into
from fedlightning.errors import UserError

_TO_SITE, _TO_COORDINATOR = "to-site", "to-coordinator"
RECHECK_SECONDS = 5.0


class FolderCarrier:
    is_live = False

    def __init__(self, kit: Kit, exchange: Path, notes: Notes) -> None:
        self._exchange, self._notes = exchange, notes
        self._subfolders = {site: site for site in kit.sites} if kit.is_coordinator else {COORDINATOR: kit.name}
        self._outbox, self._inbox = (_TO_SITE, _TO_COORDINATOR) if kit.is_coordinator else (_TO_COORDINATOR, _TO_SITE)
        self._posted: dict[tuple[str, str], bytes | None] = {}  # by peer and kind
        self._unwritten: set[tuple[str, str]] = set()
        self._stamps: dict[Path, tuple[int, ...]] = {}  # what `stat` said of each file when it was read
        self._digests: dict[Path, bytes] = {}  # of what it held then
        self._rechecked = self._active = time.monotonic()
        try:
            exchange.mkdir(parents=True, exist_ok=True)
            for subfolder in self._subfolders.values():
                with open_folder(exchange, subfolder, self._outbox, create=True):
                    pass
        except OSError as error:
            raise UserError(f"Cannot use {exchange} for the exchange: {_explain(error)}.") from error

    def post(self, peer: str, kind: str, data: bytes | None) -> None:
        self._posted[peer, kind] = data
        self._write(peer, kind)
        self._active = time.monotonic()

    def receive(self, seconds: float) -> Iterator[Arrival]:
        deadline = time.monotonic() + seconds
        while True:
            if time.monotonic() - self._rechecked >= RECHECK_SECONDS:
                self._recheck()
            for subfolder in self._subfolders.values():
                for arrival in self._scan(subfolder):
                    deadline = self._active = time.monotonic()
                    yield arrival
            now = time.monotonic()
            if now >= deadline:
                return
            time.sleep(min(deadline - now, 0.005 + (now - self._active) / 20, 0.5))  # look less often when idle

    def describe(self, peer: str) -> str:
        return f"{peer} (a file in {self._exchange / self._subfolders[peer] / self._inbox})"

    def close(self) -> None:
        for peer, kind in sorted(self._unwritten):
            if not self._write(peer, kind) and self._posted[peer, kind] is not None:
                raise UserError(f"The {kind} for {peer} is not in {self._exchange}. Mend that, and start again.")

    def _recheck(self) -> None:
        """Restore what was lost or damaged, and read everything again: a disk's time stamps may hide a change."""
        for peer, kind in self._posted:
            self._write(peer, kind)
        self._stamps.clear()
        self._rechecked = time.monotonic()

    def _write(self, peer: str, kind: str) -> bool:
        """Make the posted message the only one of its kind. Its name is new, so an old copy cannot overwrite it."""
        data, subfolder = self._posted[peer, kind], self._subfolders[peer]
        name = None if data is None else f"{kind}-{hashlib.sha256(data).hexdigest()[:16]}.message"
        try:
            with open_folder(self._exchange, subfolder, self._outbox, create=True) as folder:
                if name and data and _content(folder, name) != data:
                    write_into(folder, name, data, SHARED)
                for old in os.listdir(folder):  # noqa: PTH208
                    if old != name and re.fullmatch(rf"\.?{kind}-[0-9a-f]{{16}}\.message(\.partial)?", old):
                        with suppress(OSError):
                            os.unlink(old, dir_fd=folder)
        except OSError as error:
            place = self._exchange / subfolder / self._outbox
            self._notes.warn(f"Cannot write to {place}: {_explain(error)}. Trying again.")
            self._unwritten.add((peer, kind))
            return False
        self._unwritten.discard((peer, kind))
        return True

    def _scan(self, subfolder: str) -> Iterator[Arrival]:
        place = self._exchange / subfolder / self._inbox
        try:
            with open_folder(self._exchange, subfolder, self._inbox) as folder:
                # Sync tools give a file a hidden name until it is whole.
                paths = {place / name for name in os.listdir(folder) if not name.startswith(".")}  # noqa: PTH208
                for gone in [path for path in self._digests if path.parent == place and path not in paths]:
                    del self._digests[gone]
                for path in sorted(paths):
                    if (data := self._read_if_new(folder, path)) is not None:
                        yield str(path), data
        except FileNotFoundError:
            pass  # nothing has been brought yet, or the disk is out
        except OSError as error:
            self._notes.warn(f"Cannot read {place}: {_explain(error)}. Trying again.")

    def _read_if_new(self, folder: int, path: Path) -> bytes | None:
        try:
            status = os.stat(path.name, dir_fd=folder, follow_symlinks=False)
        except FileNotFoundError:
            return None
        stamp = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        if self._stamps.get(path) == stamp:
            return None
        self._stamps[path] = stamp
        if not stat.S_ISREG(status.st_mode):
            self._notes.warn(f"Set aside {path}. It is a link, or no plain file.")
        elif status.st_size > MAX_MESSAGE_BYTES:
            self._notes.set_aside(str(path), Fault.OVERSIZED)
        elif (data := _content(folder, path.name)) is None:
            if os.path.lexists(path):
                self._notes.warn(f"Cannot read {path}. Check its permissions.")
        elif self._digests.get(path) != (digest := hashlib.sha256(data).digest()):
            self._digests[path] = digest
            return data
        return None


def _content(folder: int, name: str) -> bytes | None:
    """Of a plain file within the size limit, without following a link or waiting on a pipe."""

    def opener(name: str, flags: int) -> int:
        return os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)

    with suppress(OSError), open(name, "rb", opener=opener) as file:
        status = os.fstat(file.fileno())
        if stat.S_ISREG(status.st_mode) and status.st_size <= MAX_MESSAGE_BYTES:
            return file.read(status.st_size)
    return None


def _explain(error: OSError) -> str:
    if isinstance(error, NotADirectoryError):
        return f"{error.filename} is a link or a file, where a folder must be"
    return str(error.strerror)
