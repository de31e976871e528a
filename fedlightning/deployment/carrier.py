"""What the links need of whatever moves their bytes."""

import logging
from collections.abc import Iterator
from functools import lru_cache
from typing import Protocol

from fedlightning.deployment.envelopes import Fault

log = logging.getLogger(__name__)

Arrival = tuple[str, bytes]  # where it came from, in words, and its content


class Carrier(Protocol):
    """For each peer it holds the newest message of each kind, and delivers it at least once, however long it takes."""

    is_live: bool  # whether what arrives comes from a peer that is running now, and is never a leftover

    def post(self, peer: str, kind: str, data: bytes | None) -> None:
        """Replace the message of this kind, or with None withdraw it. Does not wait for the peer."""

    def receive(self, seconds: float) -> Iterator[Arrival]:
        """What is new, after waiting at most this long for the first of it."""

    def describe(self, peer: str) -> str:
        """The peer's name, and what is known of the way to it."""

    def close(self) -> None: ...


class Notes:
    """Logs each remark once."""

    def __init__(self) -> None:
        self._log_once = lru_cache(maxsize=4096)(log.log)

    def warn(self, text: str) -> None:
        self._log_once(logging.WARNING, "%s", text)

    def set_aside(self, origin: str, fault: Fault) -> None:
        is_routine = fault in (Fault.HALF_COPIED, Fault.REPEATED, Fault.STALE)
        self._log_once(logging.INFO if is_routine else logging.WARNING, "Set aside %s. It is %s.", origin, fault.value)
