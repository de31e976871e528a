"""Which cases are one attack: floods on many hosts of a subnet, and scanners that act together."""

import numpy as np

from fedlightning.detection.attack import NEARLY_ALL, Attack
from fedlightning.detection.floods import KEEPING_SHARE, Flood, is_flood, sure_packets
from fedlightning.detection.networks import Network
from fedlightning.detection.scans import Scan
from fedlightning.detection.services import subnets
from fedlightning.detection.subnets import SUBNET_BITS
from fedlightning.detection.verdicts import Cause, Verdicts
from fedlightning.traffic.capture.compiled import mix
from fedlightning.traffic.capture.groups import Groups, is_among

SUBNET_HOSTS = 5  # flooded alike in one /16, these are one incident
SPREAD = 1  # as the `case` of a window that the model accuses: many hosts of its subnet get the like
JOINT_SCANNERS = 3  # so are these, if they begin on one /16 in one slot: a scanner with decoys, or a botnet


def with_subnets(accused: Verdicts, ongoing: dict[int, Attack], spread: np.ndarray) -> Verdicts:
    """Give the case of their subnet to the floods within a flooded one, and to several alike that begin at once.

    On the hosts of `SPREAD` windows, one flood is enough: the model often flags a flood on a subnet in patches.
    """
    cases = Groups(accused["case"])
    firsts = accused.take(cases.first)
    on_host = (firsts["case"] == firsts["dst"]) & ~is_among(cases.keys, np.fromiter(ongoing, np.uint64))
    if not on_host.any():
        return accused
    subnet, packets = subnets(firsts, "dst", SUBNET_BITS), cases.sums(accused["packets"])
    neighbours = Groups(np.where(on_host, subnet, cases.keys ^ np.uint64(1)))
    alike = on_host & (packets >= KEEPING_SHARE * neighbours.highest(packets)[neighbours.which])
    starts = is_flood(cases.sums(), cases.sums(sure_packets(accused)), 1) | (firsts["cause"] != Cause.MODEL)
    joins = alike & (neighbours.total(alike) >= SUBNET_HOSTS) & (neighbours.total(alike & starts) > 0)
    patchy = on_host & is_among(cases.keys, spread)
    joins |= patchy & (neighbours.total(patchy & starts) > 0)
    flooded = is_among(subnet, np.append(np.fromiter(ongoing, np.uint64), cases.keys))
    for key in Groups(subnet[on_host & flooded]).keys.tolist():
        victim = ongoing[key].victim if key in ongoing else None
        victim = victim or Network.around(accused.compress(accused["case"] == key), None)
        joins |= on_host & victim.has(firsts, "dst")
    return accused.replace(case=np.where(joins, subnet, cases.keys)[cases.which]) if joins.any() else accused


def with_joint_scans(accused: Verdicts, ongoing: dict[int, Attack]) -> Verdicts:
    """Give one case to scanners that begin at once, and to those that join them.

    The last moments of a flood on many targets look like a scan, and stay with the flood.
    """
    scanning = accused["cause"] == Cause.SCAN
    if not scanning.any():
        return accused
    probes, open_cases = accused.compress(scanning), np.fromiter(ongoing, np.uint64)
    scanners = Groups(probes["case"])
    firsts, alone = probes.take(scanners.first), is_among(scanners.keys, open_cases)
    joint = mix(subnets(firsts, "dst", SUBNET_BITS), Cause.SCAN)
    joins = ~alone & ((Groups(joint).total(~alone) >= JOINT_SCANNERS) | is_among(joint, open_cases))
    case = np.where(joins, joint, scanners.keys)
    for key, attack in ongoing.items() if not alone.all() else ():
        if isinstance(attack, Scan) and len(attack.sources) > 1:
            case[~alone & attack.has_sources(firsts["src"])] = key
        elif isinstance(attack, Flood) and attack.victim and not attack.is_slow:
            within = scanners.sums(attack.victim.has(probes, "dst")) >= NEARLY_ALL * scanners.sums()
            case[~alone & within & attack.has_sources(firsts["src"])] = key
    cases = accused["case"].copy()
    cases[scanning] = case[scanners.which]
    return accused.replace(case=cases)
