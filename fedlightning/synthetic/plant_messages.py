"""The application messages of the simulated plant. Each is valid in its protocol, and says nothing of interest."""

import struct

_FILLER = b"simulated " * 150


def filler(size: int) -> bytes:
    return _FILLER[:size]


def modbus_request(transaction: int, unit: int, function: int, count: int) -> bytes:
    """Read `count` coils (function 1) or registers (3, 4), or write the value `count` to a register (6)."""
    return _modbus(transaction, unit, struct.pack(">BHH", function, 0, count))


def modbus_response(transaction: int, unit: int, function: int, count: int) -> bytes:
    if function == 6:
        return modbus_request(transaction, unit, function, count)
    size = (count + 7) // 8 if function == 1 else 2 * count
    return _modbus(transaction, unit, bytes([function, size]) + bytes(size))


def _modbus(transaction: int, unit: int, message: bytes) -> bytes:
    return struct.pack(">HHHB", transaction & 0xFFFF, 0, 1 + len(message), unit) + message


def mqtt_connect(sensor: int) -> bytes:
    return _mqtt(0x10, _mqtt_text(b"MQTT") + struct.pack(">BBH", 4, 2, 60) + _mqtt_text(b"sensor-%d" % sensor))


MQTT_ACCEPTED = b"\x20\x02\x00\x00"


def mqtt_publish(sensor: int, size: int, number: int) -> bytes:
    """A reading of up to 100 bytes. With a `number` above 0 it asks for a confirmation."""
    topic = _mqtt_text(b"plant/sensor/%d" % sensor)
    return _mqtt(0x32, topic + number.to_bytes(2) + filler(size)) if number else _mqtt(0x30, topic + filler(size))


def mqtt_confirmation(number: int) -> bytes:
    return _mqtt(0x40, number.to_bytes(2))


def _mqtt(kind: int, rest: bytes) -> bytes:
    return bytes([kind, len(rest)]) + rest


def _mqtt_text(text: bytes) -> bytes:
    return len(text).to_bytes(2) + text


def dns(number: int, name_bytes: int, addresses: int) -> bytes:
    """A query for a host's address, or with `addresses` above 0 its answer."""
    header = struct.pack(">6H", number, 0x8180 if addresses else 0x0100, 1, addresses, 0, 0)
    question = bytes([name_bytes]) + b"h" * name_bytes + b"\x05plant\x07example\x00" + struct.pack(">HH", 1, 1)
    answers = [struct.pack(">HHHIH4B", 0xC00C, 1, 1, 300, 4, 10, 20, 0, 1 + i) for i in range(addresses)]
    return header + question + b"".join(answers)


NTP_REQUEST, NTP_RESPONSE = b"\x23" + bytes(47), b"\x24\x02" + bytes(46)


def syslog(size: int) -> bytes:
    return b"<134>Jan  1 08:00:00 device plant: " + filler(size)


def http_request(agent_bytes: int) -> bytes:
    return b"GET /status HTTP/1.1\r\nHost: hmi.plant.example\r\nUser-Agent: %b\r\n\r\n" % filler(agent_bytes)


def http_response(size: int, status: bytes = b"200 OK") -> bytes:
    return b"HTTP/1.1 %b\r\nContent-Type: text/plain\r\nContent-Length: %d\r\n\r\n%b" % (status, size, filler(size))
