"""Events to a syslog collector, from a thread that outlasts the collector's absence.

The standard library's `SysLogHandler` blocks its caller, never reconnects over TCP, and loses a message that it writes
to a connection which has just been closed.
"""

import logging
import os
import re
import select
import socket
import struct
import sys
import threading
from collections import deque
from dataclasses import dataclass
from pathlib import Path
from time import monotonic, sleep
from typing import Any, Self

from fedlightning.detection.severity import FINDINGS, Event, is_heartbeat, is_trouble, severity_of
from fedlightning.errors import UserError, require

log = logging.getLogger(__name__)

MOST_WAITING = 10_000
RETRY_SECONDS = 2.0
_CONNECT_SECONDS, _SEND_SECONDS, _CLOSE_SECONDS = 5.0, 30.0, 3.0
_REFUSAL_SECONDS = 0.1  # for a host to answer that nothing listens on its UDP port
_MOST_DATAGRAM_BYTES = 65_000
_PORT, _PROGRAM = 514, "fedlightning"
_LOCAL5 = 21  # the facility, as in Suricata's sample settings
_CRITICAL, _ERROR, _WARNING, _NOTICE, _INFO = range(2, 7)
_LEVELS = {"high": _CRITICAL, "medium": _ERROR, "low": _WARNING}
_ADDRESS = re.compile(
    r"(?:(?P<scheme>udp|tcp)://)?(?:\[(?P<ipv6>[\w:.%-]+)\]|(?P<host>[\w.-]+))(?::(?P<port>\d{1,5}))?", re.ASCII
)
_FORMS = "Give HOST, HOST:PORT, udp://HOST:PORT, tcp://HOST:PORT or a socket such as /dev/log; IPv6 as [::1]:514."


@dataclass(frozen=True)
class Collector:
    """Where messages go: a host and its port or, without a port, the path of a local socket."""

    host: str
    port: int | None = None
    tcp: bool = False

    @classmethod
    def at(cls, address: str) -> "Collector":
        if address.startswith("/"):
            require(Path(address).is_socket(), f"--syslog {address} is not a socket. {_FORMS}")
            return cls(address)
        found = _ADDRESS.fullmatch(address)
        if not found or not 0 < (port := int(found["port"] or _PORT)) < 1 << 16:
            raise UserError(f"--syslog {address!r} is no address. {_FORMS}")
        collector = cls(found["ipv6"] or found["host"], port, found["scheme"] == "tcp")
        try:
            require(not collector.host.isdigit(), f"--syslog {address} has no host. {_FORMS}")
            collector.endpoints()
        except (OSError, UnicodeError) as error:
            if getattr(error, "errno", None) != socket.EAI_AGAIN:  # a name server that is down may come back
                raise UserError(f"--syslog {address}: the host is unknown ({error}). {_FORMS}") from None
        return collector

    def endpoints(self) -> list[tuple[int, int, Any]]:
        """The family, type and address of each socket to try."""
        if self.port is None:
            return [(socket.AF_UNIX, kind, self.host) for kind in (socket.SOCK_STREAM, socket.SOCK_DGRAM)]
        found = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM if self.tcp else socket.SOCK_DGRAM)
        return [(family, kind, address) for family, kind, _, _, address in found]

    def message(self, event: Event, line: str) -> bytes:
        """RFC 5424. A local socket gets the short form of `syslog(3)`, as journald parses no other."""
        header = f"<{8 * _LOCAL5 + _level(event)}>"
        if self.port is None:
            header += f"{_PROGRAM}[{os.getpid()}]:"
        else:
            fields = event.get("time"), event.get("sensor"), _PROGRAM, os.getpid(), event.get("event"), None
            header += "1 " + " ".join(re.sub(r"[^!-~]", "_", str(field or "-"))[:255] for field in fields)
        return f"{header} {line}".replace("\n", " ").encode(errors="backslashreplace")


def _level(event: Event) -> int:
    if event.get("event") in FINDINGS:
        return _LEVELS[severity_of(event)]
    if is_trouble(event):
        return _WARNING
    return _INFO if is_heartbeat(event) else _NOTICE


class Syslog:
    """Sends events in order, and keeps up to `MOST_WAITING` while the collector is away. Use it in a `with`.

    Attributes:
        undelivered: the events that are known not to have arrived; complete once the `with` has ended.
    """

    def __init__(self, address: str) -> None:
        self.undelivered = 0
        self._address, self._collector = address, Collector.at(address)
        self._waiting: deque[bytes] = deque()  # the first stays here until it has been delivered
        self._changed = threading.Condition()
        self._socket: socket.socket | None = None
        self._away = self._closing = self._closed = False
        self._thread = threading.Thread(target=self._run, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        """Try once more to deliver what waits, for as long as that makes progress."""
        with self._changed:
            self._closing = True
            self._changed.notify()
        left = None
        while self._thread.is_alive() and left != len(self._waiting):
            left = len(self._waiting)
            self._thread.join(_CLOSE_SECONDS)
        with self._changed:
            self._closed = True
            self.undelivered += len(self._waiting)
            self._waiting.clear()
        if self.undelivered:
            log.error("%s event(s) were not delivered to syslog at %s.", f"{self.undelivered:,}", self._address)

    def send(self, event: Event, line: str) -> None:
        """Queue the line, under a header that tells of the event. It returns at once."""
        message = self._collector.message(event, line)
        with self._changed:
            if is_heartbeat(event) and self._away and self._waiting:
                return  # it would be stale when it arrives, and take an alert's place
            if len(self._waiting) >= MOST_WAITING:
                self._lose(f"{MOST_WAITING:,} are waiting already")
            elif len(message) > _MOST_DATAGRAM_BYTES and not self._collector.tcp:
                self._lose("it is too long for a datagram")
            else:
                self._waiting.append(message)
                self._changed.notify()

    def _lose(self, reason: str) -> None:
        self.undelivered += 1
        if self.undelivered.bit_count() == 1:  # ever more rarely
            log.warning("An event is lost to syslog, as %s. That makes %s.", reason, f"{self.undelivered:,}")

    def _run(self) -> None:
        while message := self._next():
            last_try = self._closing
            try:
                self._deliver(message)
            except OSError as error:
                if not self._away:
                    log.warning("Syslog at %s cannot be reached (%s). Its events wait.", self._address, error)
                self._away = True
                if last_try:
                    break
                with self._changed:
                    self._changed.wait_for(lambda: self._closing, RETRY_SECONDS)
                continue
            with self._changed:
                if self._closed:
                    break
                if self._away:
                    counts = f"{len(self._waiting):,} event(s) waited, and {self.undelivered:,} have been lost"
                    log.warning("Syslog at %s is reached again: %s.", self._address, counts)
                self._away = False
                self._waiting.popleft()
        self._disconnect()

    def _next(self) -> bytes | None:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._closing)
            return self._waiting[0] if self._waiting else None

    def _deliver(self, message: bytes) -> None:
        """On the open socket or else on a new one, to each of the host's addresses in turn."""
        failure = OSError()
        if self._socket:
            try:
                # In a burst, the next message meets a refusal soon enough.
                return _transmit(self._socket, message, _REFUSAL_SECONDS if len(self._waiting) == 1 else 0.001)
            except _LateRefusal:
                with self._changed:
                    self._lose("its UDP port was closed")
            except OSError:
                pass
            self._disconnect()
        for family, kind, address in self._collector.endpoints():
            try:
                self._socket = socket.socket(family, kind)
                self._socket.settimeout(_CONNECT_SECONDS)
                self._socket.connect(address)
                self._socket.settimeout(_SEND_SECONDS)
                return _transmit(self._socket, message, _REFUSAL_SECONDS)
            except OSError as error:
                failure = error
                self._disconnect()
        raise failure

    def _disconnect(self) -> None:
        if self._socket:
            if _unacknowledged_bytes(self._socket):  # discard them, or they could arrive beside their repeat
                self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self._socket.close()
        self._socket = None


class _LateRefusal(OSError):
    """The previous datagram was refused, after it had been taken for delivered."""


def _transmit(link: socket.socket, message: bytes, refusal_seconds: float) -> None:
    """Send one message, and raise an `OSError` at any sign that it did not arrive."""
    if link.type == socket.SOCK_STREAM:
        _require_open(link, 0)
        link.sendall(message + b"\n")  # RFC 6587's framing by line ends, which more collectors take than its other
        deadline = monotonic() + _SEND_SECONDS
        while _unacknowledged_bytes(link):
            if error := link.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                raise OSError(error, os.strerror(error))
            if monotonic() > deadline:
                raise TimeoutError("it does not acknowledge")
            sleep(0.001)
    elif link.family == socket.AF_UNIX:
        link.send(message)
    else:
        if link.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            raise _LateRefusal
        link.send(message)
        _require_open(link, refusal_seconds)


def _require_open(link: socket.socket, seconds: float) -> None:
    """A collector never answers, so a socket that can be read has been closed or refused."""
    if select.select([link], [], [], seconds)[0] and not link.recv(1 << 16):
        raise ConnectionError("it has closed the connection")


def _unacknowledged_bytes(link: socket.socket) -> int:
    """What TCP has yet to deliver. Only Linux tells."""
    if sys.platform != "linux" or link.type != socket.SOCK_STREAM or link.family == socket.AF_UNIX:
        return 0
    import fcntl
    import termios

    return struct.unpack("i", fcntl.ioctl(link, termios.TIOCOUTQ, bytes(4)))[0]
