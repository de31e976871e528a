"""Every field that we read, and every packet that we skip, against tshark's dissection of the same file."""

import shutil
import subprocess
from decimal import Decimal
from ipaddress import ip_address
from xml.etree import ElementTree

import numpy as np
import pytest

from fedlightning.traffic.capture.inspection import inspect
from fedlightning.traffic.capture.packets import Skip, timestamps_ns
from tests.traffic import wire

pytestmark = pytest.mark.skipif(not shutil.which("tshark"), reason="tshark is not installed")

# Each packet on its own, with its numbers as they are on the wire.
PREFERENCES = (
    "ip.defragment:FALSE",
    "ipv6.defragment:FALSE",
    "tcp.desegment_tcp_streams:FALSE",
    "tcp.analyze_sequence_numbers:FALSE",
    "frame.generate_md5_hash:TRUE",
)
TRANSPORTS = {6: "tcp", 17: "udp", 1: "icmp", 58: "icmpv6"}
FIELDS = {
    "tcp": {
        "src_port": "tcp.srcport",
        "dst_port": "tcp.dstport",
        "tcp_sequence": "tcp.seq_raw",
        "tcp_acknowledgement": "tcp.ack_raw",
        "tcp_header_length": "tcp.hdr_len",
        "tcp_flags": "tcp.flags",
        "tcp_window": "tcp.window_size_value",
        "tcp_payload_length": "tcp.len",
    },
    "udp": {"src_port": "udp.srcport", "dst_port": "udp.dstport", "udp_length": "udp.length"},
    "icmp": {"icmp_type": "icmp.type", "icmp_code": "icmp.code"},
    "icmpv6": {"icmp_type": "icmpv6.type", "icmp_code": "icmpv6.code"},
    "mbtcp": {
        "modbus_transaction": "mbtcp.trans_id",
        "modbus_protocol": "mbtcp.prot_id",
        "modbus_length": "mbtcp.len",
        "modbus_unit": "mbtcp.unit_id",
    },
}


def dissect(path):
    """For each frame, its layers from the outside in, as (name, {field: first value})."""
    shown = "frame eth ip ipv6 ipv6.fraghdr ipv6.hopopts ipv6.dstopts ipv6.routing tcp udp icmp icmpv6 mbtcp modbus"
    command = ["tshark", "-n", "-r", path, "-T", "pdml", "-J", shown, *(f"-o{choice}" for choice in PREFERENCES)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as tshark:
        for _, element in ElementTree.iterparse(tshark.stdout):
            if element.tag == "packet":
                yield [(layer.get("name"), first_values(layer)) for layer in element.findall("proto")]
                element.clear()


def first_values(layer):
    return {field.get("name"): field.get("show") for field in reversed(list(layer.iter("field")))}


def innermost(layers):
    """The layers from the innermost IP header on; none if the innermost frame is not IP."""
    starts = [index for index, (name, _) in enumerate(layers) if name in ("ip", "ipv6", "eth")]
    return layers[starts[-1] :] if starts and layers[starts[-1]][0] != "eth" else []


def expected_fields(layers):
    name, ip = layers[0]
    want = {"ip_version": 4 if name == "ip" else 6}
    for end in "src", "dst":
        want[f"{end}_high"], want[f"{end}_low"] = divmod(int(ip_address(ip[f"{name}.{end}"])), 1 << 64)
    if name == "ip":
        want |= {"ip_length": int(ip["ip.len"]), "protocol": int(ip["ip.proto"]), "ip_flags": int(ip["ip.flags"], 0)}
        want["fragment_offset"] = 8 * int(ip["ip.frag_offset"])
    else:
        chain = ("ipv6.nxt", "ipv6.hopopts.nxt", "ipv6.dstopts.nxt", "ipv6.routing.nxt", "ipv6.fraghdr.nxt")
        (protocol,) = {int(ip[field]) for field in chain if field in ip} - {0, 43, 44, 60}
        want |= {"ip_length": 40 + int(ip["ipv6.plen"]), "protocol": protocol}
        want["ip_flags"] = int(ip.get("ipv6.fraghdr.more", 0))
        want["fragment_offset"] = 8 * int(ip.get("ipv6.fraghdr.offset", 0))
    above = dict(reversed(layers[1:]))
    if (transport := TRANSPORTS.get(want["protocol"])) and not want["fragment_offset"]:
        fields = above[transport]
        want |= {ours: int(fields[theirs], 0) for ours, theirs in FIELDS[transport].items() if theirs in fields}
    if "modbus" in above:
        want |= {ours: int(above["mbtcp"][theirs]) for ours, theirs in FIELDS["mbtcp"].items()}
        want["modbus_function"] = int(above["modbus"]["modbus.func_code"])
    else:
        want |= dict.fromkeys([*FIELDS["mbtcp"], "modbus_function"], 0)
    return want


def differences(path):
    packets, _ = wire.read(path.read_bytes())
    packets["time_ns"] = timestamps_ns(packets)
    packets["modbus_function"] &= 0x7F  # tshark shows an exception's function without its top bit
    seen = {}
    for number, (packet, layers) in enumerate(zip(packets, dissect(path), strict=True), start=1):
        frame, inner = dict(layers)["frame"], innermost(layers)
        want = expected_fields(inner) if inner else {}
        if "frame.time_epoch" in frame:
            want["time_ns"] = int(Decimal(frame["frame.time_epoch"]) * 10**9)
        # A frame that tshark's digest shows to be a copy must be skipped; so may one whose IP fields all repeat.
        time_ns, identity = want.get("time_ns", 0), repr(inner[:2] and [inner[0], want | {"time_ns": 0}])
        is_copy = abs(time_ns - seen.pop(frame["frame.md5_hash"], -np.inf)) <= wire.MILLISECOND
        may_be_copy = abs(time_ns - seen.get(identity, -np.inf)) <= wire.MILLISECOND
        seen[identity] = time_ns
        if packet["skip"] != Skip.DUPLICATE:
            seen[frame["frame.md5_hash"]] = time_ns
        copied = is_copy or (may_be_copy and packet["skip"] == Skip.DUPLICATE)
        want["skip"] = Skip.NOT_IP if not inner else Skip.DUPLICATE if copied else Skip.NONE
        if wrong := {name: (int(packet[name]), value) for name, value in want.items() if packet[name] != value}:
            yield path.name, number, wrong


def test_built_frames_read_as_tshark_reads_them(tmp_path):
    datagram = wire.udp(payload=bytes(24))
    frames = [
        wire.frame(wire.tcp(seq=2**32 - 1, ack=5, flags=0x1FF, options=b"\1" * 12, payload=b"abc"), options=b"\1" * 4),
        wire.frame(wire.tcp(502, 40001, payload=wire.modbus(function=0x83, data=b"\2"))),
        wire.frame(wire.icmp(3, 1, wire.ipv4(datagram)[1])),
        wire.frame(datagram, flags=1, ident=4),
        wire.frame((17, bytes(16)), offset=32, ident=4),
        wire.ethernet(wire.ipv6(wire.options6(wire.options6(datagram, words=2), kind=0))),
        wire.ethernet(wire.ipv6(wire.fragment6(datagram, more=1))),
        wire.ethernet(wire.ipv6(wire.fragment6((17, bytes(8)), offset=32))),
        wire.frame((41, wire.ipv6((58, b"\x80\0" + bytes(6)))[1])),
        wire.frame(wire.vxlan(wire.ethernet((0x0806, bytes(28))))),
    ]
    path = tmp_path / "built.pcapng"
    path.write_bytes(wire.mixed_links([*wire.every_wrapping().values(), *((1, frame) for frame in frames)]))
    assert list(differences(path)) == []


def test_frame_numbers_are_wiresharks_among_other_blocks(tmp_path):
    journal = b"__REALTIME_TIMESTAMP=1700000000000000\nMESSAGE=x\n"
    kinds = [0xBAD, 4, 5, 9, 0x40000BAD, 0x204, 0x216, 0x221, 0x201, 0x7777]
    path, table = tmp_path / "blocks.pcapng", tmp_path / "packets.csv"
    blocks = (wire.block(kind, journal if kind == 9 else bytes(64)) for kind in kinds)
    packets = (wire.packet_block(wire.T0, wire.frame(ident=kind & 0xFFF ^ kind >> 28)) for kind in kinds)
    path.write_bytes(wire.pcapng([]) + b"".join(map(bytes.__add__, blocks, packets)))
    (summary,) = inspect([path], packets_csv=table)
    command = ["tshark", "-r", path, "-Y", "ip", "-T", "fields", "-e", "frame.number"]
    theirs = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert [row.partition(",")[0] for row in table.read_text().splitlines()[1:]] == theirs
    assert (summary.packets, theirs[-1]) == (10, "16")


@pytest.mark.slow
@pytest.mark.parametrize("folder", ["capture-formats", "captures"])
def test_real_captures_read_as_tshark_reads_them(real_data, folder):
    paths = sorted((real_data / folder).rglob("*.pcap*"))
    assert len(paths) > 30
    assert [difference for path in paths for difference in differences(path)] == []
