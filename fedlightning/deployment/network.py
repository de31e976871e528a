"""The network carrier: NVFlare's F3 messaging, in this process, over connections that sites open.

F3 frames messages, names the endpoints and reconnects. Nothing above it is started: no cell, job, admin or workspace,
and so no handler but ours. Its TCP driver is replaced, because that one also trusts the system's authorities, lets one
silent peer block all new connections, never notices a dead link, and allocates up to 2 GB on a peer's word.
"""

import logging
import socket
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from nvflare.fuel.f3.comm_error import CommError
from nvflare.fuel.f3.connection import Connection
from nvflare.fuel.f3.drivers.base_driver import BaseDriver
from nvflare.fuel.f3.drivers.connector_info import ConnectorInfo, Mode
from nvflare.fuel.f3.endpoint import Endpoint
from nvflare.fuel.f3.sfm.conn_manager import ConnManager
from nvflare.fuel.f3.sfm.constants import HandshakeKeys, Types
from nvflare.fuel.f3.sfm.prefix import PREFIX_LEN, Prefix
from nvflare.fuel.f3.sfm.sfm_conn import SfmConnection

from fedlightning.deployment.carrier import Arrival, Notes
from fedlightning.deployment.envelopes import MAX_MESSAGE_BYTES, Fault, Unreadable
from fedlightning.deployment.identity import COORDINATOR, Kit
from fedlightning.deployment.tls import Channel, Gate, Refused

log = logging.getLogger(__name__)

APP_ID = 1
_MAX_GREETING_BYTES = 1024
_MAX_UNREAD_MESSAGES = 4  # of one peer; the older ones are out of date
_MAX_HANDSHAKES = 128
_FLUSH_SECONDS = 3


class NetworkCarrier:
    is_live = True

    def __init__(self, kit: Kit, notes: Notes) -> None:
        logging.getLogger("nvflare").setLevel(logging.CRITICAL)  # the notes say the same in plain words
        self.kit, self.notes = kit, notes
        peers = kit.sites if kit.is_coordinator else [COORDINATOR]
        # F3 gives dots in a name a meaning, so a party's endpoint is named by its place on the roster.
        self.endpoints = {name: f"party-{index}" for index, name in enumerate([COORDINATOR, *kit.sites])}
        self._changed = threading.Condition()  # guards all below
        self._posted: dict[str, dict[str, bytes]] = {peer: {} for peer in peers}
        self._unsent: dict[str, set[str]] = {peer: set() for peer in peers}
        self._unread: dict[str, deque[bytes]] = {peer: deque(maxlen=_MAX_UNREAD_MESSAGES) for peer in peers}
        self._connections: dict[str, Connection] = {}
        self._sending: set[str] = set()
        self._refusal: Refused | None = None
        self._closed = False

        driver = _Driver(self)
        self._engine = _Engine(self)
        self._engine.register_message_receiver(APP_ID, self)
        self._engine.add_connector(
            driver, {"url": kit.roster.address}, Mode.PASSIVE if kit.is_coordinator else Mode.ACTIVE
        )
        self._engine.start()
        for peer in peers:  # a thread for each, so that a slow link holds up no other
            threading.Thread(target=self._keep_sending, args=[peer], daemon=True).start()

    def post(self, peer: str, kind: str, data: bytes | None) -> None:
        with self._changed:
            if data is None:
                self._posted[peer].pop(kind, None)
                self._unsent[peer].discard(kind)
            else:
                self._posted[peer][kind] = data
                self._unsent[peer].add(kind)
                self._changed.notify_all()

    def receive(self, seconds: float) -> Iterator[Arrival]:
        with self._changed:
            self._changed.wait_for(lambda: self._refusal or any(self._unread.values()), seconds)
            if self._refusal:
                raise self._refusal
        for peer, unread in self._unread.items():
            for _ in range(len(unread)):
                yield f"a message from {peer}", unread.popleft()

    def describe(self, peer: str) -> str:
        return peer if peer in self._connections else f"{peer} (not connected)"

    def close(self) -> None:
        with self._changed:
            self._changed.wait_for(
                lambda: not self._sending and not any(self._unsent[peer] for peer in self._connections), _FLUSH_SECONDS
            )
            self._closed = True
            self._changed.notify_all()
        self._engine.stop()

    # The engine's threads call the methods from here on.

    def process_message(self, endpoint: Endpoint, connection: "_Connection", app_id: int, message: Any) -> None:
        with self._changed:
            self._unread[connection.peer].append(bytes(message.payload or b""))
            self._changed.notify_all()

    def connected(self, connection: "_Connection") -> None:
        """What was sent over an earlier connection may be lost, so all is sent again."""
        log.info("Connected to %s.", connection.peer)
        with self._changed:
            self._connections[connection.peer] = connection
            self._unsent[connection.peer] = set(self._posted[connection.peer])
            self._changed.notify_all()

    def disconnected(self, connection: "_Connection") -> None:
        with self._changed:
            if self._connections.get(connection.peer) is connection:
                del self._connections[connection.peer]
                self._changed.notify_all()

    def refused(self, refusal: Refused) -> None:
        with self._changed:
            self._refusal = refusal
            self._changed.notify_all()

    def _keep_sending(self, peer: str) -> None:
        while True:
            with self._changed:
                self._sending.discard(peer)
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._closed or (self._unsent[peer] and peer in self._connections))
                if self._closed:
                    return
                data = self._posted[peer][self._unsent[peer].pop()]
                self._sending.add(peer)
            with suppress(CommError, OSError):  # the connection has ended, and the next one sends this again
                self._engine.send_message(Endpoint(self.endpoints[peer]), APP_ID, None, data)


class _Engine(ConnManager):
    def __init__(self, carrier: NetworkCarrier) -> None:
        super().__init__(Endpoint(carrier.endpoints[carrier.kit.name]))
        self._carrier = carrier

    def process_frame(self, sfm_conn: SfmConnection, frame: bytes) -> None:
        """In order, not in F3's pool of threads, where a message can overtake the greeting and be lost."""
        self.process_frame_task(sfm_conn, frame)

    def update_endpoint(self, sfm_conn: SfmConnection, data: dict[str, Any]) -> None:
        """The certificate says who the peer is. All that its greeting claims is ignored."""
        connection = sfm_conn.conn
        super().update_endpoint(sfm_conn, {HandshakeKeys.ENDPOINT_NAME: self._carrier.endpoints[connection.peer]})
        self._carrier.connected(connection)


class _Connection(Connection):
    def __init__(self, channel: Channel, connector: ConnectorInfo) -> None:
        super().__init__(connector)
        self.peer, self._channel = channel.peer, channel

    def get_conn_properties(self) -> dict[str, Any]:
        return {}

    def close(self) -> None:
        self._channel.close()

    def send_frame(self, frame: bytes) -> None:
        try:
            self._channel.write(frame)
        except OSError:
            self.close()
            raise

    def read_frames(self) -> None:
        """One greeting, then our messages. Any other frame, or one too long, ends the connection unread."""
        expected = Types.READY if self.connector.mode == Mode.ACTIVE else Types.HELLO
        while True:
            start = self._channel.read(PREFIX_LEN)
            prefix = Prefix.from_bytes(start)
            app_id, limit = (APP_ID, MAX_MESSAGE_BYTES) if expected == Types.DATA else (0, _MAX_GREETING_BYTES)
            if (prefix.type, prefix.app_id, prefix.header_len) != (expected, app_id, 0) or prefix.length < PREFIX_LEN:
                raise Unreadable(Fault.MALFORMED)
            if prefix.length - PREFIX_LEN > limit:
                raise Unreadable(Fault.OVERSIZED)
            self.process_frame(start + self._channel.read(prefix.length - PREFIX_LEN))
            expected = Types.DATA


class _Driver(BaseDriver):
    def __init__(self, carrier: NetworkCarrier) -> None:
        super().__init__()
        self._carrier, self._gate = carrier, Gate(carrier.kit)
        self._listener = self._gate.listen() if carrier.kit.is_coordinator else None
        self._handshakes = threading.Semaphore(_MAX_HANDSHAKES)
        self._has_connected = False

    @staticmethod
    def supported_transports() -> list[str]:
        return []

    @staticmethod
    def capabilities() -> dict[str, Any]:
        return {"send_heartbeat": False}  # the kernel's keepalive does that

    @staticmethod
    def get_urls(scheme: str, resources: dict[str, Any]) -> tuple[str, str]:
        raise CommError(CommError.NOT_SUPPORTED, "Only the kit's address is used.")

    def listen(self, connector: ConnectorInfo) -> None:
        while self._listener and not connector.stopped.is_set():
            accepted, (host, *_) = self._listener.accept()
            if self._handshakes.acquire(blocking=False):
                threading.Thread(target=self._admit, args=[accepted, host, connector], daemon=True).start()
            else:
                accepted.close()

    def connect(self, connector: ConnectorInfo) -> None:
        """Lasts as long as one connection. F3 then calls it again, after a pause that grows from 1 to 10 seconds."""
        notes = self._carrier.notes
        try:
            channel = self._gate.connect()
        except Refused as refusal:
            if self._has_connected:  # an impostor on the way must not be able to end a run
                notes.warn(f"{refusal} Trying again.")
            else:
                self._carrier.refused(refusal)
        except OSError as error:
            address = self._carrier.kit.roster.address
            notes.warn(f"Cannot reach the coordinator at {address}: {error.strerror or error}. Trying again.")
        else:
            self._has_connected = True
            self._serve(channel, connector)

    def shutdown(self) -> None:
        if self._listener:
            with suppress(OSError):
                self._listener.shutdown(socket.SHUT_RDWR)  # wakes `accept`
            self._listener.close()
        self.close_all()

    def _admit(self, accepted: socket.socket, host: str, connector: ConnectorInfo) -> None:
        try:
            channel = self._gate.admit(accepted)
        except Refused as refusal:
            self._carrier.notes.warn(f"Refused a connection from {host}: {refusal}.")
            return
        except OSError:
            self._carrier.notes.warn(f"A connection from {host} ended without showing a kit.")
            return
        finally:
            self._handshakes.release()
        self._serve(channel, connector)

    def _serve(self, channel: Channel, connector: ConnectorInfo) -> None:
        connection = _Connection(channel, connector)
        self.add_connection(connection)
        try:
            if not connector.stopped.is_set():  # otherwise `shutdown` came too early to close it
                connection.read_frames()
        except Unreadable as error:
            self._carrier.notes.set_aside(f"a message from {channel.peer}", error.fault)
        except OSError:
            if not connector.stopped.is_set():
                log.info("The connection to %s has ended.", channel.peer)
        finally:
            connection.close()
            self._carrier.disconnected(connection)
            self.close_connection(connection)
