"""Which way an accused window goes: at a victim, or back from one."""

from collections.abc import Iterable

import numpy as np

from fedlightning.detection.answers import REQUEST, SOLICITED
from fedlightning.detection.attack import MAX_SOURCES, Attack
from fedlightning.detection.floods import OPENING_WINDOWS, is_flood, sure_packets
from fedlightning.detection.verdicts import Cause, Verdicts
from fedlightning.traffic.capture.compiled import mix
from fedlightning.traffic.capture.groups import Groups, find, is_among

_WELL_KNOWN_PORTS = 1024


def without_backscatter(accused: Verdicts, suspects: Verdicts, recent: Iterable[Attack]) -> Verdicts:
    """Leave out the answers to a scanner or to a flood's sources, or turn them round where the source goes on.

    A reflection consists of answers too, but their senders have not been flooded by their receiver.
    """
    places = np.flatnonzero((accused["role"] != REQUEST) & (accused["cause"] < Cause.SCAN))
    if not len(places):
        return accused
    answers, every = accused.take(places), Verdicts.joined([suspects, accused])
    solicited, requests = answers["role"] == SOLICITED, every.compress(every["role"] == REQUEST)
    victims = Groups(requests["dst"])
    starts = is_flood(victims.sums(), victims.sums(sure_packets(requests)), 1)[victims.which]
    requests = requests.compress(starts | (requests["cause"] != Cause.MODEL))
    backscatter = solicited & is_among(answers["src"], requests["dst"])
    backscatter |= is_among(mix(answers["src"], answers["dst"]), mix(requests["dst"], requests["src"]))
    for attack in recent:
        if attack.victim and (theirs := attack.victim.has(answers, "src")).any():
            backscatter |= theirs & (
                solicited | attack.has_sources(answers["dst"]) | (len(attack.sources) >= MAX_SOURCES)
            )
    turn, leave = np.zeros(len(accused), bool), np.zeros(len(accused), bool)
    by_model = answers["cause"] == Cause.MODEL
    turn[places] = (backscatter | solicited) & by_model
    leave[places] = backscatter & ((answers["replies"] == 0) | ~by_model)
    return accused.turned(turn).compress(~leave)


def turned_towards_victims(accused: Verdicts, earlier: np.ndarray) -> Verdicts:
    """With the flagged windows that a victim began turned round.

    The victim is the end that receives more flagged windows. Of a few answered flows, which may start with a reply in
    any slot, it is the `earlier` victim or else the end with a well-known port.
    """
    by_model = accused["cause"] == Cause.MODEL
    if not by_model.any():
        return accused
    receivers = Groups(accused["dst"])
    received = receivers.sizes
    by_sender = np.append(receivers.sums(), 0)[find(accused["src"], receivers.keys)]
    turn = by_sender > received
    if (few := (received < OPENING_WINDOWS) & (accused["replies"] > 0)).any():
        serves = (accused["src_port"] < _WELL_KNOWN_PORTS) & (accused["dst_port"] >= _WELL_KNOWN_PORTS)
        turn |= few & ~is_among(accused["dst"], earlier) & (serves | is_among(accused["src"], earlier))
    return accused.turned(turn & by_model)
