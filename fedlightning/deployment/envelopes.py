"""A message as signed bytes: a fixed prefix, a JSON header, the payload, and the sender's signature of all three."""

import hashlib
import json
import struct
from dataclasses import dataclass, fields
from enum import Enum

from fedlightning.deployment.identity import COORDINATOR, SIGNATURE_BYTES, BadSignature, Kit
from fedlightning.errors import require

PROTOCOL = 1
MAX_PAYLOAD_BYTES = 256 * 2**20
_MAX_HEADER_BYTES = 4096
_MAGIC = b"FEDLIGHT"
_PREFIX = struct.Struct(">8sHHQ")  # magic, protocol, and the lengths of header and payload
MAX_MESSAGE_BYTES = _PREFIX.size + _MAX_HEADER_BYTES + MAX_PAYLOAD_BYTES + SIGNATURE_BYTES

# The coordinator sends the first two. A receipt says that it has stored an answer; a refusal's payload says why.
REQUEST, RECEIPT, ANSWER, REFUSAL = "request", "receipt", "answer", "refusal"


class Fault(Enum):
    """Why a message is set aside. Each value ends the sentence "It is …"."""

    HALF_COPIED = "half-copied, and will be read when the rest has come"
    OVERSIZED = f"oversized: the limit is {MAX_PAYLOAD_BYTES // 2**20} MiB"
    MALFORMED = "malformed, or no message of fedlightning"
    OTHER_VERSION = "of another version of the protocol: every party needs the same release of fedlightning"
    STRANGER = "a stranger's: its sender's kit and this one have different rosters"
    ALTERED = "altered: its signature does not fit"
    MISDIRECTED = "meant for someone else"
    OTHER_RUN = "of another run"
    STALE = "stale: the run has moved on"
    REPEATED = "repeated"


class Unreadable(Exception):
    def __init__(self, fault: Fault) -> None:
        super().__init__(fault.value)
        self.fault = fault


@dataclass(frozen=True)
class Header:
    kind: str
    sender: str
    recipient: str
    roster: str  # its fingerprint
    run_id: str
    run_started_ns: int  # by the coordinator's clock; tells a leftover of an earlier run from a new run
    number: int
    request_digest: str  # in hexadecimal


@dataclass(frozen=True)
class Message:
    header: Header
    payload: bytes


def request_digest(roster: str, run_id: str, number: int, payload: bytes) -> bytes:
    """Leaves out the recipient, so sites that are sent the same request agree on it."""
    return hashlib.sha256(json.dumps([roster, run_id, number]).encode() + hashlib.sha256(payload).digest()).digest()


def seal(kit: Kit, header: Header, payload: bytes) -> bytes:
    text = json.dumps(vars(header)).encode()
    require(len(text) <= _MAX_HEADER_BYTES, "The run's id is too long for a message.")
    require(
        len(payload) <= MAX_PAYLOAD_BYTES,
        f"A message of {len(payload):,} bytes is {Fault.OVERSIZED.value}. Use a smaller model.",
    )
    body = b"".join([_PREFIX.pack(_MAGIC, PROTOCOL, len(text), len(payload)), text, payload])
    return body + kit.sign("message", body)


def unseal(kit: Kit, data: bytes) -> Message:
    """The message, if a party of the roster signed it and may send its kind. Otherwise raises `Unreadable`."""
    header_end = _check_lengths(data)
    header = _parse_header(data[_PREFIX.size : header_end])
    _expect(header.roster == kit.roster_fingerprint and header.sender in kit.roster.keys, Fault.STRANGER)
    try:
        kit.verify(header.sender, "message", data[:-SIGNATURE_BYTES], data[-SIGNATURE_BYTES:])
    except BadSignature as error:
        raise Unreadable(Fault.ALTERED) from error
    _expect(header.kind in ((REQUEST, RECEIPT) if header.sender == COORDINATOR else (ANSWER, REFUSAL)), Fault.MALFORMED)
    payload = data[header_end:-SIGNATURE_BYTES]
    if header.kind == REQUEST:
        digest = request_digest(header.roster, header.run_id, header.number, payload)
        _expect(header.request_digest == digest.hex(), Fault.MALFORMED)
    return Message(header, payload)


def _check_lengths(data: bytes) -> int:
    """Returns where the header ends."""
    _expect(_MAGIC.startswith(data[: len(_MAGIC)]), Fault.MALFORMED)
    _expect(len(data) >= _PREFIX.size, Fault.HALF_COPIED)
    _, protocol, header_bytes, payload_bytes = _PREFIX.unpack_from(data)
    _expect(protocol == PROTOCOL, Fault.OTHER_VERSION)
    _expect(header_bytes <= _MAX_HEADER_BYTES and payload_bytes <= MAX_PAYLOAD_BYTES, Fault.OVERSIZED)
    length = _PREFIX.size + header_bytes + payload_bytes + SIGNATURE_BYTES
    # Some tools give a file its full length at once, and then fill it.
    _expect(len(data) >= length and any(data[-SIGNATURE_BYTES:]), Fault.HALF_COPIED)
    _expect(len(data) == length, Fault.MALFORMED)
    return _PREFIX.size + header_bytes


def _parse_header(text: bytes) -> Header:
    try:
        header = Header(**json.loads(text))
    except (ValueError, TypeError, RecursionError) as error:
        raise Unreadable(Fault.MALFORMED) from error
    _expect(all(type(getattr(header, field.name)) is field.type for field in fields(Header)), Fault.MALFORMED)
    return header


def _expect(holds: bool, fault: Fault) -> None:
    if not holds:
        raise Unreadable(fault)
