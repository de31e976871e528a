"""Simulated floods and harmless traffic, mixed into slots of a site's own benign captures."""

import zlib
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from fedlightning.dataset import BENIGN, SIMULATED_LABELS, Dataset
from fedlightning.runs.cache import cached_dataset
from fedlightning.synthetic import first_kinds, kinds
from fedlightning.synthetic.activities import Activity, packets_of
from fedlightning.synthetic.chatter import chatter
from fedlightning.synthetic.draws import Draws
from fedlightning.traffic.capture.compiled import mix
from fedlightning.traffic.capture.packets import PACKET, Skip, is_group
from fedlightning.traffic.capture.reader import CaptureReader, in_time_order
from fedlightning.traffic.capture.tracking import Tracker
from fedlightning.traffic.windows.context import BUSY_FLOWS, CONTEXT, slot_context
from fedlightning.traffic.windows.extract import Capture, WindowSettings, as_dataset
from fedlightning.traffic.windows.features import window_features
from fedlightning.traffic.windows.flows import BENIGN_CODE, Windows
from fedlightning.traffic.windows.rules import first_match

SIMULATOR = 2  # the newest
_REAL, _ORDINARY, _HARMLESS, _FLOOD, _CHATTER = range(5)
_WINDOWS_KEPT = {  # of an episode, by simulator
    1: {_REAL: 2, _ORDINARY: 1, _HARMLESS: 3, _FLOOD: 5},
    2: {_REAL: 1, _ORDINARY: 1, _HARMLESS: 3, _FLOOD: 3, _CHATTER: 12},
}
_FEW_FLOWS = 4  # the source of a flood of no more flows may also be a peer
_CHATTER_EVERY = 8  # episodes
_KIN_FLOWS, _PAIR_FLOWS, _BUSY = ([each.name for each in CONTEXT].index(n) for n in ("kin_flows", "pair_flows", "busy"))
_SLOTS_KEPT, _PACKETS_KEPT = 64, 2000  # of a capture, and of each of those slots
_ANY_HOST, _ALL_HOSTS = 0xC0000201, 0xFFFFFFFF


class _Part(NamedTuple):
    """Some of an episode's packets, each of which stands for `repeats`."""

    role: int
    packets: np.ndarray
    repeats: float = 1.0


def mixed_windows(
    site: str, captures: Sequence[Capture], window: WindowSettings, episodes: int, seed: int, simulator: int = SIMULATOR
) -> Dataset:
    """Some windows of each episode. An episode is one slot, and half of them hold a flood."""
    clean = [capture for capture in captures if capture.labels == (BENIGN,)]

    def build() -> Dataset:
        rng = np.random.default_rng([seed, zlib.crc32(site.encode())])
        backgrounds = [slot for capture in clean for slot in _some_slots(capture, window, rng)]
        draws, tracker = Draws(rng, window.slot_seconds), Tracker()
        parts = [_episode(number, backgrounds, draws, tracker, window, simulator) for number in range(episodes)]
        rows, x = map(np.concatenate, zip(*parts, strict=True))
        rows["label"] = rows["label"] == _FLOOD
        return as_dataset(rows, x, SIMULATED_LABELS, site, window)

    files = [file for capture in clean for file in capture.files]
    return cached_dataset(["mixed", site, clean, window, episodes, seed, simulator], files, build)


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
    number: int, backgrounds: list[np.ndarray], draws: Draws, tracker: Tracker, window: WindowSettings, simulator: int
) -> tuple[np.ndarray, np.ndarray]:
    rng, real, host = draws.rng, np.zeros(0, PACKET), np.zeros(1, PACKET)[0]
    host["ip_version"], host["dst_low"] = 4, _ALL_HOSTS if draws.chance(0.1) else _ANY_HOST
    if backgrounds and draws.chance(0.5):
        real = draws.either(*backgrounds)
        host = real[rng.integers(len(real))]
    to_group, flooded, source = bool(is_group(host)), number % 2 == 1, int(rng.integers(1 << 30))

    def part(role: int, activity: Activity, first_source: int) -> _Part:
        return _Part(role, packets_of(activity, host, first_source, window.slot_ns, rng), activity.repeats)

    if simulator == 1:
        main = first_kinds.flood(draws, to_group) if flooded else [first_kinds.harmless(draws, to_group)]
    else:
        main = kinds.draw(draws, flooded, to_group)
    parts = [part(_FLOOD if flooded else _HARMLESS, each, source) for each in main]
    if draws.chance(0.5) and not to_group:  # the host's ordinary work goes on, also with the same peers
        strangers = flooded and (simulator == 1 or sum(each.flows for each in main) > _FEW_FLOWS)
        peer = source - 100 if strangers else draws.either(source, source - 100)
        parts.append(part(_ORDINARY, draws.ordinary(), peer))
    if simulator > 1 and number % _CHATTER_EVERY == 0:
        parts.append(_Part(_CHATTER, chatter(rng, window.slot_ns)))
    windows = _windows([*parts, _Part(_REAL, real)], number, tracker, window)

    rows, context, chosen = windows.rows, slot_context(windows.rows), np.zeros(len(windows.rows), bool)
    eligible = (rows["dst_low"] == host["dst_low"]) | (rows["label"] != _REAL)
    if simulator > 1 and flooded:  # no count tells a flood's kin from the flood
        eligible &= (rows["label"] == _FLOOD) | (context[:, _KIN_FLOWS] < BUSY_FLOWS)
    for role, count in _WINDOWS_KEPT[simulator].items():
        candidates = np.flatnonzero(eligible & (rows["label"] == role))
        order = rng.permutation(candidates) if simulator == 1 else _telling_first(context, candidates, role, rng)
        chosen[order[:count]] = True
    windows = replace(windows, context=context if window.context else None).where(chosen)
    # A real flow keeps its group, and so its side of the split. An episode's simulated flows are one group.
    windows.rows["flow"][windows.rows["label"] != _REAL] = rng.integers(1 << 62)
    return windows.rows, window_features(windows, window.packets)


def _windows(parts: list[_Part], number: int, tracker: Tracker, window: WindowSettings) -> Windows:
    """The windows of the slot of this number, labelled with their roles, and counting what each packet stands for."""
    packets = np.concatenate([part.packets for part in parts])
    # The real part comes last and gets the code 0, so a flow that it shares with another part is that one's.
    codes = np.repeat(np.arange(len(parts), dtype=np.int32)[::-1], [len(part.packets) for part in parts])
    order = np.argsort(packets["time_ns"], kind="stable")
    packets, table = packets.take(order), replace(window, context=False).flow_table()
    packets["time_ns"] += number * window.slot_ns
    packets["content"], packets["datagram"], packets["carrier"] = mix(np.arange(len(packets)), number), 0, 0
    tracker.track(packets)
    table.add(packets, codes[order])

    windows = table.flush()
    rows = windows.rows
    repeats = np.take([part.repeats for part in reversed(parts)], rows["label"])
    for count in ("packets", "replies", "bytes"):
        rows[count] = rows[count] * repeats
    rows["label"] = np.take([part.role for part in reversed(parts)], rows["label"])
    return windows


def _telling_first(context: np.ndarray, candidates: np.ndarray, role: int, rng: Generator) -> np.ndarray:
    """These windows in a random order that favours those with few kin, such as a poll that the slot's end has cut.

    A flood's windows are left out if their counts do not show it. They would teach that a lone packet is an attack.
    """
    kin, pair, busy = context[candidates][:, [_KIN_FLOWS, _PAIR_FLOWS, _BUSY]].T
    order = np.argsort(rng.exponential(size=len(candidates)) * np.sqrt(kin))
    if role == _FLOOD:
        shows = (busy > 0) & (np.maximum(kin, pair) >= min(5, kin.max(initial=0)))
        order = order[shows[order]]
    return candidates[order]
