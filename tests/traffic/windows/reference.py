"""Flows, windows, features and sampling in plain Python, over packets described as records."""

from collections import Counter
from dataclasses import dataclass

from hypothesis import strategies as st

from tests.traffic import wire
from tests.traffic.wire import ACK, MILLISECOND, SECOND, SYN, T0


@dataclass(frozen=True)
class Sent:
    src: str
    dst: str
    kind: str
    src_port: int
    dst_port: int
    vlan: int
    seq: int
    ack: int
    flags: int
    size: int

    def payload(self):
        return wire.modbus(self.size, 9, 3, bytes(self.size)) if self.kind == "modbus" else b"\xff" * self.size

    def frame(self):
        if self.kind == "icmp":
            carried = wire.icmp(8, 1, self.payload())
        elif self.kind == "udp":
            carried = wire.udp(self.src_port, self.dst_port, self.payload())
        else:
            carried = wire.tcp(self.src_port, self.dst_port, self.seq, self.ack, self.flags, payload=self.payload())
        ip = wire.ipv4(carried, self.src, self.dst, flags=2)
        return wire.ethernet(wire.vlan(ip, self.vlan) if self.vlan else ip)

    def protocol(self):
        return {"icmp": 1, "udp": 17}.get(self.kind, 6)

    def ends(self):
        ports = (None, None) if self.kind == "icmp" else (self.src_port, self.dst_port)
        return (self.src, ports[0]), (self.dst, ports[1])

    def flow(self):
        return frozenset(self.ends()), self.protocol(), self.vlan


@st.composite
def sent(draw):
    src, dst = draw(st.sampled_from([(wire.A, wire.B), (wire.B, wire.A), (wire.C, wire.B), (wire.B, wire.C)]))
    ports = (502, 40000) if src == wire.B else (40000, 502)
    numbers = st.sampled_from([0, 1, 5000, 2**31 + 7, 2**32 - 3])
    kind = draw(st.sampled_from(["tcp", "modbus", "modbus", "udp", "icmp"]))
    vlan, flags = draw(st.sampled_from([0, 0, 0, 7])), draw(st.sampled_from([SYN, ACK, SYN | ACK]))
    return Sent(src, dst, kind, *ports, vlan, draw(numbers), draw(numbers), flags, draw(st.integers(0, 2)))


# Steps of the clock, on and around each threshold.
STEPS = [0, 1, MILLISECOND, MILLISECOND + 1, SECOND // 2, SECOND, 9 * SECOND, 10**8 * SECOND // 99]
STEPS += [-MILLISECOND, -SECOND // 2, -SECOND]


@st.composite
def traffic(draw, steps=tuple(STEPS)):
    """(time, packet) pairs, drawn from few packets so that copies and long flows are common."""
    packets = st.sampled_from(draw(st.lists(sent(), min_size=2, max_size=10)))
    time, newest, records = T0, T0, []
    for step, packet in draw(st.lists(st.tuples(st.sampled_from(steps), packets), min_size=10, max_size=80)):
        time = max(time + step, newest - SECOND)  # larger steps back are the timeline's matter
        newest = max(newest, time) if records else time
        records.append((time, packet))
    return records


def without_copies(records):
    originals, kept = [], []
    for time, packet in records:
        near = [old for old in originals if old[1] == packet.frame() and abs(time - old[0]) <= MILLISECOND]
        if near:
            originals.remove(near[-1])
        else:
            originals.append((time, packet.frame()))
            kept.append((time, packet))
    return kept


def windows(records, label_of, slot_ns):
    """Each window as (flow, label, its packets), in the order of their first packets."""
    found = {}
    for time, packet in without_copies(records):
        if label_of(packet) != "ignore":
            found.setdefault((packet.flow(), time // slot_ns), []).append((time, packet))
    return [
        (flow, next((label_of(p) for _, p in held if label_of(p) != "benign"), "benign"), held)
        for (flow, _), held in found.items()
    ]


def features(held, window_packets):
    rows, first_numbers = [], {}

    def relative(sender, number):
        return (number - first_numbers.setdefault(sender, number) + 2**31) % 2**32 - 2**31

    for time, packet in held[:window_packets]:
        sender, receiver = packet.ends()
        size, is_tcp = len(packet.payload()), packet.protocol() == 6
        row = [max(time - held[0][0], 0) / MILLISECOND, sender != held[0][1].ends()[0]]
        row += [20 + (20 if is_tcp else 8) + size, 2, 0, packet.protocol()]
        if is_tcp:
            row += [size, 20, packet.flags, 1000, relative(sender, packet.seq)]
            row += [relative(receiver, packet.ack) if packet.flags & ACK else 0]
        else:
            row += [0] * 6
        row += [8 + size if packet.kind == "udp" else 0]
        row += [8, 1] if packet.kind == "icmp" else [0, 0]
        row += [2 + packet.size, packet.size, 0, 9, 3] if packet.kind == "modbus" else [0] * 5
        rows.append(row)
    return rows + [[0] * 20] * (window_packets - len(rows))


def sample(tickets, flows, labels, label_caps, flow_cap):
    """The indices taken when the lowest ticket goes first, and the caps are checked at every step."""
    taken, by_label, by_flow = [], Counter(), Counter()
    for _, index in sorted(zip(tickets, range(len(tickets)), strict=True)):
        flow, label = flows[index], labels[index]
        if by_label[label] < label_caps[label] and by_flow[flow, label] < flow_cap:
            by_label[label] += 1
            by_flow[flow, label] += 1
            taken.append(index)
    return sorted(taken)
