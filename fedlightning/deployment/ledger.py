"""A site's privacy ledger. It lies in the kit, so it outlasts every run and every --out folder."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from fedlightning.deployment.storage import store
from fedlightning.errors import UserError
from fedlightning.federation.ledger import Ledger
from fedlightning.runs.formats import LEDGER_FORMAT, read_stored

LEDGER_FILE = "ledger.json"


class SiteLedger(Ledger):
    """Each change is on the disk before anything that it pays for is worked out. Several joins may share it."""

    def __init__(self, epsilon: float, delta: float, run: str, path: Path) -> None:
        super().__init__(epsilon, delta, run)
        self.path = path
        self._read()

    @contextmanager
    def changing(self) -> Iterator[None]:
        try:
            with FileLock(self.path.with_suffix(".lock")):
                self._read()
                before = self.state_dict()
                yield
                if self.state_dict() != before:
                    content = {"format": LEDGER_FORMAT, "runs": self.state_dict()}
                    store(self.path, json.dumps(content, indent=1).encode())
        except OSError as error:
            raise UserError(
                f"Cannot keep the privacy ledger {self.path}: {error.strerror}. Nothing was sent."
            ) from error

    def _read(self) -> None:
        if not self.path.exists() and not self.accounts:
            return
        try:
            self.load_state_dict(read_stored(self.path, LEDGER_FORMAT)["runs"])
        except (OSError, KeyError, TypeError, AttributeError) as error:
            raise UserError(f"The privacy ledger {self.path} is damaged or gone. Restore it from a copy.") from error
