"""Mutual TLS between the keys that a roster pins."""

import ipaddress
import logging
import select
import socket
import ssl
import threading
from collections.abc import Callable
from contextlib import suppress

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from fedlightning.deployment.identity import CERTIFICATE_FILE, COORDINATOR, KEY_FILE, Kit, split_address
from fedlightning.errors import UserError

log = logging.getLogger(__name__)

_CONNECT_SECONDS, _HANDSHAKE_SECONDS = 5, 20
# The kernel gives a connection up after half a minute without a sign of life.
_KEEPALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 4, "TCP_USER_TIMEOUT": 30_000}
# A TLS 1.3 handshake ends for the site before the coordinator has judged it, so the coordinator sends a verdict.
_ADMITTED, _NOT_ON_ROSTER = b"Y", b"N"


class Refused(UserError):
    """One side does not accept the other's certificate, so trying again will not help."""


class Channel:
    """A TLS connection that one thread may read while another writes, which OpenSSL by itself does not allow."""

    def __init__(self, secured: ssl.SSLSocket, peer: str) -> None:
        self.peer = peer
        self._socket, self._lock = secured, threading.Lock()
        secured.setblocking(False)
        secured.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        secured.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in _KEEPALIVE.items():
            if hasattr(socket, option):
                secured.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)

    def read(self, length: int) -> bytearray:
        data = bytearray(length)
        self._transfer(self._socket.recv_into, memoryview(data))
        return data

    def write(self, data: bytes) -> None:
        self._transfer(self._socket.send, memoryview(data))

    def close(self) -> None:
        with self._lock:
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)
            self._socket.close()

    def _transfer(self, move: Callable[[memoryview], int], rest: memoryview) -> None:
        while rest:
            with self._lock:
                descriptor = self._socket.fileno()
                try:
                    count, awaited = move(rest), 0
                except ssl.SSLWantReadError:
                    count, awaited = 0, select.POLLIN
                except ssl.SSLWantWriteError:
                    count, awaited = 0, select.POLLOUT
            if awaited:
                poll = select.poll()
                poll.register(descriptor, awaited)
                poll.poll(500)  # milliseconds, after which a closed socket is noticed
            elif count == 0:
                raise ConnectionError("the peer closed the connection")
            rest = rest[count:]


class Gate:
    """Makes a kit's connections. It trusts the roster's coordinator, and none of the system's authorities."""

    def __init__(self, kit: Kit) -> None:
        self._kit = kit
        self._context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if kit.is_coordinator else ssl.PROTOCOL_TLS_CLIENT)
        self._context.minimum_version = ssl.TLSVersion.TLSv1_3
        self._context.check_hostname = False  # the key is pinned instead
        self._context.verify_mode = ssl.CERT_REQUIRED
        if kit.is_coordinator:
            self._context.num_tickets = 0  # every connection shows its certificate anew
        self._context.load_verify_locations(cadata=kit.roster.certificates[COORDINATOR].public_bytes(Encoding.DER))
        try:
            self._context.load_cert_chain(kit.path / CERTIFICATE_FILE, kit.path / KEY_FILE)
        except OSError as error:
            raise UserError(f"{kit.path / CERTIFICATE_FILE} is missing or damaged. Restore it from a copy.") from error

    def listen(self) -> socket.socket:
        """On the kit's address alone, unless that is not this machine's, as behind a forwarded port."""
        address = self._kit.roster.address
        host, port = split_address(address)
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        if not _is_local(host, family):
            log.warning("%s is not among this machine's addresses, so port %d is opened on all of them.", host, port)
            host = ""
        try:
            return socket.create_server((host, port), family=family)
        except OSError as error:
            raise UserError(f"Cannot listen on {address}: {error.strerror}. Is another `serve` running?") from error

    def admit(self, accepted: socket.socket) -> Channel:
        """At the coordinator. Raises `Refused` or `OSError`."""
        accepted.settimeout(_HANDSHAKE_SECONDS)
        try:
            secured = self._context.wrap_socket(accepted, server_side=True)
        except ssl.SSLError as error:
            if _is_about_certificates(error):
                raise Refused(f"its kit is a stranger's, or has expired ({_reason(error)})") from error
            raise
        try:
            peer = self._pinned_name(secured)
            if peer not in self._kit.sites:
                secured.sendall(_NOT_ON_ROSTER)
                raise Refused("its kit is a stranger's: its key is not on the roster")
            secured.sendall(_ADMITTED)
            return Channel(secured, peer)
        except BaseException:
            secured.close()
            raise

    def connect(self) -> Channel:
        """At a site. Raises `Refused` or `OSError`."""
        address, kit = self._kit.roster.address, self._kit.path
        remedy = "Get this federation's current roster from its coordinator."
        connected = socket.create_connection(split_address(address), _CONNECT_SECONDS)
        connected.settimeout(_HANDSHAKE_SECONDS)
        secured = self._context.wrap_socket(connected, do_handshake_on_connect=False)
        try:
            secured.do_handshake()
            if self._pinned_name(secured) != COORDINATOR:
                raise Refused(f"What answers at {address} is not the coordinator of the kit {kit}. {remedy}")
            verdict = secured.recv(1)
            if verdict == _NOT_ON_ROSTER:
                raise Refused(
                    f"The coordinator refused the kit {kit} as a stranger's: it is not on its roster. {remedy}"
                )
            if verdict != _ADMITTED:
                raise ConnectionError("the connection was closed")
            return Channel(secured, COORDINATOR)
        except BaseException as error:
            secured.close()
            if isinstance(error, ssl.SSLError) and _is_about_certificates(error):
                raise Refused(
                    f"The kit {kit} and the coordinator at {address} refuse each other ({_reason(error)}): "
                    f"the kit is a stranger's, has expired, or has been replaced by a newer one. {remedy}"
                ) from error
            raise

    def _pinned_name(self, secured: ssl.SSLSocket) -> str | None:
        certificate = x509.load_der_x509_certificate(secured.getpeercert(binary_form=True) or b"")
        return self._kit.roster.name_of(certificate.public_key())


def _is_local(host: str, family: socket.AddressFamily) -> bool:
    try:
        with socket.socket(family) as probe:
            probe.bind((host, 0))
            bound = probe.getsockname()[0]
    except OSError:
        return False
    # Debian resolves a machine's name to a loopback address, which no site could reach.
    return host in (bound, "localhost") or not ipaddress.ip_address(bound).is_loopback


def _is_about_certificates(error: ssl.SSLError) -> bool:
    reason = getattr(error, "reason", None) or ""
    return "CERTIFICATE" in reason or reason in ("TLSV1_ALERT_UNKNOWN_CA", "TLSV1_ALERT_DECRYPT_ERROR")


def _reason(error: ssl.SSLError) -> str:
    return getattr(error, "verify_message", None) or error.reason.lower().replace("_", " ")
