"""Builds frames and capture files byte by byte from the formats' specifications, and reads them with the product."""

import io
import struct
from ipaddress import ip_address

import numpy as np

from fedlightning.traffic.capture.packets import PACKET
from fedlightning.traffic.capture.reader import CaptureReader

SECOND = 10**9
MILLISECOND = 10**6
T0 = 1_700_000_000 * SECOND  # 2023-11-14T22:13:20Z, the start of a 10 s slot
A, B, C = "10.0.0.1", "10.0.0.2", "10.0.1.3"
A6, B6 = "2001:db8::1", "fe80::ff:2"
SYN, ACK = 0x02, 0x10


def tcp(src_port=40000, dst_port=502, seq=0, ack=0, flags=ACK, window=1000, options=b"", payload=b""):
    word = (5 + len(options) // 4) << 12 | flags
    return 6, struct.pack(">HHIIHHI", src_port, dst_port, seq, ack, word, window, 0) + options + payload


def udp(src_port=40000, dst_port=9999, payload=b""):
    return 17, struct.pack(">HHHH", src_port, dst_port, 8 + len(payload), 0) + payload


def icmp(kind=8, code=0, payload=b""):
    return 1, struct.pack(">BBHI", kind, code, 0, 0) + payload


def modbus(transaction=7, unit=1, function=3, data=b"\0\0\0\1", protocol=0):
    return struct.pack(">HHHBB", transaction, protocol, 2 + len(data), unit, function) + data


def ipv4(carried, src=A, dst=B, ident=0, flags=0, offset=0, options=b"", length=None):
    protocol, payload = carried
    size = 20 + len(options)
    length = size + len(payload) if length is None else length
    header = struct.pack(">BBHHHBBH", 0x40 | size // 4, 0, length, ident, flags << 13 | offset // 8, 64, protocol, 0)
    return 0x0800, header + ip_address(src).packed + ip_address(dst).packed + options + payload


def ipv6(carried, src=A6, dst=B6):
    protocol, payload = carried
    header = struct.pack(">IHBB", 6 << 28, len(payload), protocol, 64)
    return 0x86DD, header + ip_address(src).packed + ip_address(dst).packed + payload


def options6(carried, kind=60, words=1):
    return kind, bytes([carried[0], words - 1]) + bytes(8 * words - 2) + carried[1]


def fragment6(carried, ident=1, offset=0, more=0):
    return 44, struct.pack(">BBHI", carried[0], 0, offset | more, ident) + carried[1]


def ethernet(carried):
    return bytes.fromhex("00005e005302 00005e005301") + struct.pack(">H", carried[0]) + carried[1]


def vlan(carried, number, ethertype=0x8100, priority=0):
    return ethertype, struct.pack(">HH", priority << 13 | number, carried[0]) + carried[1]


def mpls(payload, *labels):
    entries = (label << 12 | (label == labels[-1]) << 8 | 64 for label in labels)
    return 0x8847, struct.pack(f">{len(labels)}I", *entries) + payload


def gre(carried, key=None, sequence=None, checksum=None):
    extras = {0x8000: checksum, 0x2000: key, 0x1000: sequence}
    words = [value for value in extras.values() if value is not None]
    flags = sum(bit for bit, value in extras.items() if value is not None)
    return 47, struct.pack(f">HH{len(words)}I", flags, carried[0], *words) + carried[1]


def erspan2(frame, session=1, sequence=0):
    return gre((0x88BE, struct.pack(">HHI", 0x1000, session, 0) + frame), sequence=sequence)


def erspan3(frame, session=1, extra=b""):
    return gre((0x22EB, struct.pack(">HHIHH", 0x2000, session, 0, 0, bool(extra)) + extra + frame), sequence=0)


def vxlan(frame, network=1):
    return udp(50000, 4789, struct.pack(">II", 0x08 << 24, network << 8) + frame)


def tzsp(frame, tags=b""):
    return udp(50000, 37008, b"\1\0\0\1" + tags + b"\1" + frame)


def tag(carried, ethertype, fields):
    return ethertype, fields + struct.pack(">H", carried[0]) + carried[1]


def frame(carried=None, **ip):
    return ethernet(ipv4(carried or tcp(), **ip))


def spaced(frames):
    """(time, frame) records, too far apart to be a mirror's copies."""
    return [(T0 + 2 * MILLISECOND * index, data) for index, data in enumerate(frames)]


def pcap(records, link_type=1, order="<", magic=0xA1B23C4D, snap=1 << 18):
    tick = 1 if magic == 0xA1B23C4D else 1000
    extra = bytes(8 if magic == 0xA1B2CD34 else 0)
    return struct.pack(order + "IHHIIII", magic, 2, 4, 0, 0, snap, link_type) + b"".join(
        struct.pack(order + "IIII", time // SECOND, time % SECOND // tick, len(data[:snap]), len(data))
        + extra
        + data[:snap]
        for time, data in records
    )


def block(kind, body, order="<"):
    body += bytes(-len(body) % 4)
    length = struct.pack(order + "I", 12 + len(body))
    return struct.pack(order + "I", kind) + length + body + length


def section(order="<"):
    return block(0x0A0D0D0A, struct.pack(order + "IHHq", 0x1A2B3C4D, 1, 0, -1), order)


def interface(link_type=1, resolution=None, offset=None, order="<", snap=0):
    body = struct.pack(order + "HHIHH", link_type, 0, snap, 2, 3) + b"eth\0"
    if resolution is not None:
        body += struct.pack(order + "HHB3x", 9, 1, resolution)
    if offset is not None:
        body += struct.pack(order + "HHq", 14, 8, offset)
    return block(1, body + bytes(4), order)


def packet_block(ticks, data, index=0, order="<"):
    return block(6, struct.pack(order + "5I", index, *divmod(ticks, 1 << 32), len(data), len(data)) + data, order)


def pcapng(records, order="<"):
    blocks = (packet_block(time, data, order=order) for time, data in records)
    return section(order) + interface(resolution=9, order=order) + b"".join(blocks)


def every_wrapping():
    """By name: a link type, and a frame whose innermost packet is TCP from A:40000 to B:502."""
    inner = ipv4(tcp(payload=modbus()))
    ip, plain = inner[1], ethernet(inner)
    outer = {"src": "192.0.2.1", "dst": "192.0.2.2"}
    on_ethernet = {
        "ethernet": plain,
        "padded": plain + b"\xff" * 9,
        "vlan": ethernet(vlan(inner, 5)),
        "q-in-q": ethernet(vlan(vlan(inner, 5), 6, 0x88A8)),
        "snap": ethernet((8 + len(ip), b"\xaa\xaa\3\0\0\0\x08\0" + ip)),
        "mpls": ethernet(mpls(ip, 100, 200)),
        "pseudowire": ethernet(mpls(bytes(4) + plain, 100)),
        "pppoe": ethernet((0x8864, struct.pack(">BBHHH", 0x11, 0, 1, 2 + len(ip), 0x21) + ip)),
        "vn-tag": ethernet(tag(vlan(inner, 5), 0x8926, b"\x80\1\0\2")),
        "hsr": ethernet(tag(inner, 0x892F, struct.pack(">HH", 6 + len(ip), 77))),
        "prp": plain + struct.pack(">HHH", 77, 0xA000 | 6 + len(ip), 0x88FB),
        "802.1cb": ethernet(tag(inner, 0xF1C1, bytes(4))),
        "802.1br": ethernet(tag(inner, 0x893F, bytes(6))),
        "cisco metadata": ethernet(tag(inner, 0x8909, b"\1\1\0\1\0\5")),
        "802.1ah": ethernet((0x88E7, bytes(4) + plain)),
        "tzsp": frame(tzsp(plain), **outer),
        "tzsp with tags": frame(tzsp(plain, b"\0\x29\2\0\1"), **outer),
        "ip-in-ip": frame((4, ip), **outer),
        "gre": frame(gre(inner), **outer),
        "gre with every option": frame(gre(inner, key=9, sequence=3, checksum=0), **outer),
        "gre bridging": frame(gre((0x6558, plain), key=9), **outer),
        "gre on ipv6": ethernet(ipv6(gre(inner))),
        "erspan 1": frame(gre((0x88BE, plain)), **outer),
        "erspan 2": frame(erspan2(plain), **outer),
        "erspan 3": frame(erspan3(plain), **outer),
        "erspan 3 with a subheader": frame(erspan3(plain, extra=b"\x0c" + bytes(7)), **outer),
        "vxlan": frame(vxlan(plain), **outer),
        "vxlan in erspan": frame(erspan2(frame(vxlan(ethernet(vlan(inner, 5))), **outer)), **outer),
    }
    return {name: (1, data) for name, data in on_ethernet.items()} | {
        "netanalyzer": (240, b"\0\4\x46\0" + plain + bytes(4)),
        "raw": (101, ip),
        "ipv4": (228, ip),
        "null": (0, b"\2\0\0\0" + ip),
        "loop": (108, b"\0\0\0\2" + ip),
        "ppp": (9, b"\xff\3\0\x21" + ip),
        "cooked": (113, struct.pack(">HHH8xH", 0, 1, 6, 0x0800) + ip),
        "cooked 2": (276, struct.pack(">HHIHBB8x", 0x0800, 0, 1, 1, 0, 6) + ip),
        "nflog": (239, b"\2\0\0\0" + struct.pack("<HHB3xHH", 5, 10, 0, 4 + len(ip), 9) + ip),
    }


def mixed_links(frames):
    """A pcapng file of (link type, frame) pairs, with an interface for each."""
    return section() + b"".join(
        interface(link_type) + packet_block(T0 // 1000 + 2000 * index, data, index)
        for index, (link_type, data) in enumerate(frames)
    )


class Trickle:
    """A pipe: it cannot seek, and a read gives at most `size` bytes."""

    def __init__(self, data, size):
        self._data, self._size = io.BytesIO(data), size

    def read(self, size):
        return self._data.read(min(size, self._size))


def read(data, chunk=1 << 30):
    """Every frame's record, and the reader."""
    reader = CaptureReader()
    batches = list(reader.read(Trickle(data, chunk), "test.pcap"))
    return np.concatenate([np.empty(0, PACKET), *batches]), reader


def decoded(*frames, **settings):
    return read(pcap(spaced(frames), **settings))[0]
