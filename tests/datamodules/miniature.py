"""Tiny captures, for folders that have the official names."""

from collections import Counter
from socket import inet_aton

import dpkt


def write_capture(file, packets):
    """Write a UDP packet for each (epoch seconds, source, destination, source port, payload bytes)."""
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("wb") as stream:
        writer = dpkt.pcap.Writer(stream)
        for seconds, source, destination, port, size in packets:
            udp = dpkt.udp.UDP(sport=port, dport=9, ulen=8 + size, data=bytes(size))
            ip = dpkt.ip.IP(src=inet_aton(source), dst=inet_aton(destination), p=17, data=udp)
            writer.writepkt(dpkt.ethernet.Ethernet(data=ip), seconds)


def counts(data):
    """Windows by client and label."""
    return {
        client: dict(Counter(data.label.names[label] for label in data.label.codes[data.client.codes == code]))
        for code, client in enumerate(data.client.names)
    }
