"""Simulated floods and harmless traffic, mixed into slots of a site's own benign captures."""

import zlib
from collections.abc import Sequence

import numpy as np
from numpy.random import Generator

from fedlightning.dataset import BENIGN, SIMULATED_LABELS, Dataset
from fedlightning.runs.cache import cached_dataset
from fedlightning.synthetic.activities import Draws, packets_of
from fedlightning.traffic.capture.compiled import mix
from fedlightning.traffic.capture.packets import PACKET, Skip, is_group
from fedlightning.traffic.capture.reader import CaptureReader, in_time_order
from fedlightning.traffic.capture.tracking import Tracker
from fedlightning.traffic.windows.extract import Capture, WindowSettings, as_dataset
from fedlightning.traffic.windows.features import window_features
from fedlightning.traffic.windows.flows import BENIGN_CODE
from fedlightning.traffic.windows.rules import first_match

_REAL, _ORDINARY, _HARMLESS, _FLOOD = range(4)
_WINDOWS_KEPT = {_REAL: 2, _ORDINARY: 1, _HARMLESS: 3, _FLOOD: 5}  # of an episode
_SLOTS_KEPT, _PACKETS_KEPT = 64, 2000  # of a capture, and of each of those slots
_ANY_HOST, _ALL_HOSTS = 0xC0000201, 0xFFFFFFFF


def mixed_windows(site: str, captures: Sequence[Capture], window: WindowSettings, episodes: int, seed: int) -> Dataset:
    """Some windows of each episode. An episode is one slot, and half of them hold a flood."""
    clean = [capture for capture in captures if capture.labels == (BENIGN,)]

    def build() -> Dataset:
        rng = np.random.default_rng([seed, zlib.crc32(site.encode())])
        backgrounds = [slot for capture in clean for slot in _some_slots(capture, window, rng)]
        draws, tracker = Draws(rng, window.slot_seconds), Tracker()
        parts = [_episode(number, backgrounds, draws, tracker, window) for number in range(episodes)]
        rows, x = map(np.concatenate, zip(*parts, strict=True))
        rows["label"] = rows["label"] == _FLOOD
        return as_dataset(rows, x, SIMULATED_LABELS, site, window)

    files = [file for capture in clean for file in capture.files]
    return cached_dataset(["mixed", site, clean, window, episodes, seed], files, build)


def _some_slots(capture: Capture, window: WindowSettings, rng: Generator) -> list[np.ndarray]:
    """The first packets of slots drawn at random, timed from the slot's start."""
    kept: list[tuple[float, np.ndarray]] = []
    for batch in CaptureReader(window.modbus_ports, timeline=False).read_files(in_time_order(capture.files)):
        benign = capture.codes[first_match(capture.rules, batch)] == BENIGN_CODE
        packets = batch.compress(benign & (batch["skip"] == Skip.NONE))
        slots, packets["time_ns"] = np.divmod(packets["time_ns"], window.slot_ns)
        for slot in rng.permutation(np.unique(slots))[:_SLOTS_KEPT]:
            kept.append((rng.random(), packets.take(np.flatnonzero(slots == slot)[:_PACKETS_KEPT])))
        kept = sorted(kept, key=lambda entry: entry[0])[:_SLOTS_KEPT]
    return [packets for _, packets in kept]


def _episode(
    number: int, backgrounds: list[np.ndarray], draws: Draws, tracker: Tracker, window: WindowSettings
) -> tuple[np.ndarray, np.ndarray]:
    rng, real, host = draws.rng, np.zeros(0, PACKET), np.zeros(1, PACKET)[0]
    host["ip_version"], host["dst_low"] = 4, _ALL_HOSTS if draws.chance(0.1) else _ANY_HOST
    if backgrounds and draws.chance(0.5):
        real = draws.either(*backgrounds)
        host = real[rng.integers(len(real))]
    to_group = bool(is_group(host))

    flooded, source = number % 2, int(rng.integers(1 << 30))
    main = draws.flood(to_group) if flooded else [draws.harmless(to_group)]
    parts = [(_FLOOD if flooded else _HARMLESS, packets_of(each, host, source, window.slot_ns, rng)) for each in main]
    if draws.chance(0.5) and not to_group:  # the host's ordinary work goes on, also with the same peers
        peer = source - 100 if flooded else draws.either(source, source - 100)
        parts.append((_ORDINARY, packets_of(draws.ordinary(), host, peer, window.slot_ns, rng)))
    parts.append((_REAL, real))
    packets = np.concatenate([part for _, part in parts])
    codes = np.repeat(np.array([code for code, _ in parts], np.int32), [len(part) for _, part in parts])
    order = np.argsort(packets["time_ns"], kind="stable")
    packets, table = packets.take(order), window.flow_table()
    packets["time_ns"] += number * window.slot_ns
    packets["content"], packets["datagram"], packets["carrier"] = mix(np.arange(len(packets)), number), 0, 0
    tracker.track(packets)
    table.add(packets, codes[order])

    windows = table.flush()
    rows, chosen = windows.rows, np.zeros(len(windows.rows), bool)
    near = (rows["dst_low"] == host["dst_low"]) | (rows["label"] != _REAL)
    for code, count in _WINDOWS_KEPT.items():
        chosen[rng.permutation(np.flatnonzero(near & (rows["label"] == code)))[:count]] = True
    windows = windows.where(chosen)
    # A real flow keeps its group, and so its side of the split. An episode's simulated flows are one group.
    windows.rows["flow"][windows.rows["label"] != _REAL] = rng.integers(1 << 62)
    return windows.rows, window_features(windows, window.packets)
