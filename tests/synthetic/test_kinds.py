"""The simulator's kinds hold what they say, and the recipe tells made-up floods from their harmless lookalikes."""

from collections import Counter

import numpy as np
import pytest

import fedlightning
from fedlightning.synthetic import kinds
from fedlightning.synthetic.activities import ACK, SYN, Activity, packets_of
from fedlightning.synthetic.chatter import FLOWS, chatter
from fedlightning.synthetic.draws import Draws
from fedlightning.synthetic.mixing import mixed_windows
from fedlightning.traffic.capture.packets import PACKET, SECOND_NS, TCP, UDP
from fedlightning.traffic.windows.extract import WindowSettings
from fedlightning.traffic.windows.features import WITH_CONTEXT
from tests.detection.traffic import polling, write
from tests.synthetic import lookalikes

SLOT_NS, HOST = 10 * SECOND_NS, np.zeros(1, PACKET)[0]
HOST["ip_version"], HOST["dst_low"] = 4, 1
EVERY_KIND = dict.fromkeys([*kinds.HARMLESS, *kinds.FLOODS, *kinds.GROUP_HARMLESS, *kinds.GROUP_FLOODS])


def windows_of(monkeypatch, tmp_path, kind, episodes=40):
    """The first packets' features, by name, of the windows of episodes that all hold this kind as their flood."""
    monkeypatch.setenv("FEDLIGHTNING_CACHE", str(tmp_path / kind.__name__))
    for table in ("HARMLESS", "FLOODS", "GROUP_HARMLESS", "GROUP_FLOODS"):
        monkeypatch.setattr(kinds, table, (kind,))
    mixed = mixed_windows("site", [], WindowSettings(context=True), episodes, 0)
    return dict(zip((feature.name for feature in WITH_CONTEXT), mixed.x[mixed.label.codes == 1, 0].T, strict=True))


@pytest.mark.parametrize("slot_seconds", [0.001, 10, 600])
@pytest.mark.parametrize("kind", EVERY_KIND, ids=lambda kind: kind.__name__)
def test_a_kind_fits_any_slot(kind, slot_seconds):
    draws = Draws(np.random.default_rng(0), slot_seconds)
    for activity in (each for _ in range(30) for each in kind(draws)):
        assert min(activity.flows, activity.sources, activity.requests) >= 1
        assert 0 <= activity.seconds <= slot_seconds and 0 <= activity.flow_seconds <= slot_seconds


def test_an_abridged_flow_counts_all_its_packets(monkeypatch, tmp_path):
    def fast_polls(draws):
        return [Activity(TCP, 1, 1, 5000, 1, 0, 10, 12, 30)]

    found = windows_of(monkeypatch, tmp_path, fast_polls, episodes=10)
    assert found["flow_packets"].tolist() == [10_000] * 5 and found["flow_answered"].tolist() == [0.5] * 5
    assert found["flow_ms"].min() > 9800


def test_one_way_streams_stop_short_of_the_floods_that_they_resemble(monkeypatch, tmp_path):
    streams, floods = (windows_of(monkeypatch, tmp_path, kind, 200) for kind in (kinds.stream, kinds.one_flow))
    packets = streams["flow_packets"][streams["is_udp"] > 0]
    assert 1500 < packets.max() <= 2200 and not streams["flow_answered"].any()
    assert ((floods["flow_packets"] >= 3999) | (floods["flow_packets"] >= 1499) & (floods["flow_ms"] <= 1000)).all()


def test_every_window_of_a_flood_is_busy(monkeypatch, tmp_path):
    for kind in (kinds.connection_flood, kinds.reflection):
        assert windows_of(monkeypatch, tmp_path, kind)["busy"].tolist().count(1) > 40
    quiet = windows_of(monkeypatch, tmp_path, lambda draws: [Activity(UDP, 3, 3, 1, 0, 1, 1, 50, 50)])
    assert not len(quiet["busy"])


def test_the_acks_of_a_download_advance_where_crafted_ones_do_not():
    rng, steps = np.random.default_rng(0), Counter()
    for flags in (None, ACK) * 20:
        p = packets_of(Activity(TCP, 1, 1, 20, 0, 0, 1, 0, 1460, flags, sent=(1, 1)), HOST, 2, SLOT_NS, rng)
        assert p["tcp_flags"].tolist() == [ACK] * 20
        steps[flags] += bool((np.diff(p["tcp_acknowledgement"].astype(int)) == 1460).all())
    assert steps[None] >= 10 and steps[ACK] == 0


def test_chatter_is_quiet_and_its_lengths_add_up():
    rng = np.random.default_rng(0)
    slots = [chatter(rng, SLOT_NS) for _ in range(20)]
    assert all(len(set(np.minimum(p["src_port"], p["dst_port"]))) <= FLOWS < 30 for p in slots)
    p = np.concatenate(slots)
    tcp = p[p["protocol"] == TCP]
    ip_header = np.where(tcp["ip_version"] == 6, 40, 20)
    assert (tcp["ip_length"] == ip_header + tcp["tcp_header_length"] + tcp["tcp_payload_length"]).all()
    assert tcp["tcp_header_length"].max() <= 60 and not tcp["tcp_payload_length"][tcp["tcp_flags"] & SYN > 0].any()
    assert 0 <= p["time_ns"].min() <= p["time_ns"].max() < SLOT_NS and (p["src_low"] != p["dst_low"]).all()


@pytest.mark.slow
def test_the_recipe_tells_floods_from_their_lookalikes(tmp_path):
    write(tmp_path / "normal.pcap", polling(120, stations=12))
    (tmp_path / "sites.yaml").write_text("clients: {pumps: [{files: normal.pcap, label: benign}]}")
    settings = {"data.path": tmp_path / "sites.yaml", "devices": 1, "accelerator": "cpu", "compile": False}
    detector = fedlightning.export(fedlightning.fit("plant", settings, out=tmp_path / "run").path, tmp_path / "model")

    capture = tmp_path / "today.pcap"

    def alarming(traffic):
        alerts = {name: list(fedlightning.detect(detector, [write(capture, traffic[name])])) for name in traffic}
        return {name for name in alerts if any("model" in alert.get("found_by", ()) for alert in alerts[name])}

    assert alarming(lookalikes.floods(100)) == set(lookalikes.floods(100))
    assert not alarming(lookalikes.harmless())
