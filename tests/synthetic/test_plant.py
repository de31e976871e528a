import shutil
import subprocess
from collections import Counter

import dpkt
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedlightning.synthetic.plant import RECORDINGS, plant_folder, write_plant
from fedlightning.synthetic.plant_frames import ICMP, PACKET, TCP, UDP, write_pcap

TSHARK_WARNING = 0x600000
PROTOCOLS = {
    "simulated-modbus.pcap": {"modbus"},
    "simulated-mqtt.pcap": {"mqtt"},
    "simulated-services.pcap": {"dns", "ntp", "syslog"},
    "simulated-pings.pcap": {"icmp"},
    "simulated-web.pcap": {"http"},
    "simulated-http-flood.pcap": {"http"},
    "simulated-icmp-flood.pcap": {"icmp"},
    "simulated-syn-flood.pcap": {"tcp"},
    "simulated-udp-flood.pcap": {"udp"},
}


@pytest.mark.skipif(not shutil.which("tshark"), reason="tshark is not installed")
@pytest.mark.parametrize("file", [recording.file for recording in RECORDINGS])
def test_tshark_finds_the_protocols_and_no_fault(file):
    fields = ["frame.protocols", "frame.time_delta", "_ws.expert.severity", "_ws.expert.message"]
    command = ["tshark", "-n", "-r", plant_folder() / file, "-T", "fields", "-E", "aggregator=|"]
    command += [f"-e{field}" for field in fields]
    command += [f"-o{protocol}.check_checksum:TRUE" for protocol in ("ip", "tcp", "udp")]
    seen, faults = set(), Counter()
    for line in subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines():
        protocols, seconds, severities, notes = line.split("\t")
        assert float(seconds) >= 0
        seen.update(protocols.split(":"))
        if severities:
            graded = zip(severities.split("|"), notes.split("|"), strict=True)
            faults.update(note for severity, note in graded if int(severity) >= TSHARK_WARNING)
    assert PROTOCOLS[file] <= seen
    assert "_ws.malformed" not in seen
    assert set(faults) <= {"Connection reset (RST)"}


@given(
    protocol=st.sampled_from([ICMP, TCP, UDP]),
    body=st.binary(max_size=40),
    address=st.integers(0, 2**32 - 1),
    number=st.integers(1, 2**16 - 1),
)
def test_frames_equal_those_that_dpkt_builds(tmp_path_factory, protocol, body, address, number):
    packet = np.zeros(1, PACKET)
    values = {"microseconds": 3_000_004, "protocol": protocol, "source": address, "destination": 7, "ttl": 9}
    values |= {"dont_fragment": 1, "ip_id": number, "source_port": number, "destination_port": 5, "flags": 8}
    values |= {"sequence": 2**32 + number, "acknowledgement": address, "window": number, "body": [body]}
    for name, value in values.items():
        packet[name] = value
    file = tmp_path_factory.mktemp("frames") / "one.pcap"
    write_pcap(file, [packet])

    transport = {
        ICMP: dpkt.icmp.ICMP(type=8, data=dpkt.icmp.ICMP.Echo(id=number, seq=number, data=body)),
        TCP: dpkt.tcp.TCP(sport=number, dport=5, seq=number, ack=address, flags=8, win=number, data=body),
        UDP: dpkt.udp.UDP(sport=number, dport=5, ulen=8 + len(body), data=body),
    }[protocol]
    ip = dpkt.ip.IP(src=address.to_bytes(4), dst=(7).to_bytes(4), p=protocol, id=number, ttl=9, df=1, data=transport)
    frame = bytes(dpkt.ethernet.Ethernet(src=b"\2\0" + ip.src, dst=b"\2\0" + ip.dst, data=ip)).ljust(60, b"\0")
    with file.open("rb") as stream:
        assert list(dpkt.pcap.Reader(stream)) == [(pytest.approx(3.000004, abs=1e-9), frame)]


def test_the_seed_fixes_the_bytes(tmp_path):
    def same_as_cached():
        return {(tmp_path / r.file).read_bytes() == (plant_folder() / r.file).read_bytes() for r in RECORDINGS}

    write_plant(tmp_path)
    assert same_as_cached() == {True}
    write_plant(tmp_path, seed=1)
    assert same_as_cached() == {False}
