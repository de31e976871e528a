"""The allow-list: senders whose traffic is not judged, such as the site's own scanner."""

import logging
from dataclasses import dataclass
from datetime import UTC, date, datetime
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import yaml

from fedlightning.config.files import StrictLoader
from fedlightning.detection.answers import REQUEST
from fedlightning.detection.networks import Network
from fedlightning.detection.services import serves
from fedlightning.detection.verdicts import Verdicts
from fedlightning.errors import UserError, require
from fedlightning.traffic.capture.packets import EPOCH, SECOND_NS

log = logging.getLogger(__name__)

ALLOW_LIST = "allow.yaml"
_KEYS = ("source", "reason", "destination", "expires")
_EXAMPLE = "Write each entry as: - {source: 10.0.0.9, reason: our scanner, expires: 2030-12-31}"
_MAX_ENTRIES, _MAX_BYTES, _DAY_NS = 1000, 1 << 20, 86_400 * SECOND_NS


@dataclass(frozen=True)
class Allowed:
    """One entry. It holds to the end of the day `expires`, in UTC and by the packets' timestamps."""

    source: Network
    reason: str
    destination: Network | None
    expires: date | None

    def covers(self, windows: Verdicts) -> np.ndarray:
        """Which windows the source began, or are answers to it."""
        found, back = self._goes(windows, "src", "dst"), self._goes(windows, "dst", "src")
        if back.any():
            served = serves(windows["src_port"], windows["dst_port"]) & (windows["replies"] > 0)
            found |= back & ((windows["role"] != REQUEST) | served)
        if self.expires and found.any():
            found &= windows.stamps_ns("first_ns") // _DAY_NS <= (self.expires - EPOCH.date()).days
        return found

    def _goes(self, windows: Verdicts, sender: str, receiver: str) -> np.ndarray:
        found = self.source.has(windows, sender)
        return found & self.destination.has(windows, receiver) if self.destination else found


class _TextLoader(StrictLoader):
    """Every value stays text. YAML would read 00:11:22:33:44:55 as a number to the base 60."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]


def read_allow_list(folder: Path) -> tuple[Allowed, ...]:
    found = [path for path in folder.iterdir() if path.name.lower().startswith(("allow.yaml", "allow.yml"))]
    for path in found:
        misnamed = path.name != ALLOW_LIST and path.suffix.lower() in (".yml", ".yaml", ".txt")
        require(not misnamed, f"{path} is not read. Name the allow-list {ALLOW_LIST}.")
    path = folder / ALLOW_LIST
    if path not in found:
        return ()
    too_long = f"{path} is too long: it may have {_MAX_ENTRIES:,} entries. Give subnets in place of addresses."
    require(path.stat().st_size <= _MAX_BYTES, too_long)
    try:
        stored = yaml.load(path.read_bytes(), _TextLoader) or []
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML: {error}") from error
    require(isinstance(stored, list), f"{path} must hold a list. {_EXAMPLE}")
    require(len(stored) <= _MAX_ENTRIES, too_long)
    return tuple(_entry(each, f"{path}, entry {number}") for number, each in enumerate(stored, 1))


def _entry(stored: object, where: str) -> Allowed:
    if not isinstance(stored, dict) or not all(isinstance(each, str) for each in (*stored, *stored.values())):
        raise UserError(f"{where} is no entry. {_EXAMPLE}")
    given = {key.lower(): value.strip() for key, value in stored.items()}
    for key in given:
        require(key in _KEYS, f"{where} has the unknown key {key}. The keys are {', '.join(_KEYS)}.")
    for key in _KEYS[:2]:
        require(bool(given.get(key)), f"{where} has no {key}. {_EXAMPLE}")
    try:
        source, destination = (Network.parse(given[key]) if key in given else None for key in ("source", "destination"))
    except ValueError as error:
        raise UserError(f"{where}: {error}. Give an address, a subnet such as 10.0.0.0/24, or a MAC address.") from None
    try:
        expires = date.fromisoformat(given["expires"]) if "expires" in given else None
    except ValueError:
        raise UserError(f"{where} expires on '{given['expires']}'. Write the date as YYYY-MM-DD.") from None
    assert source
    require(not destination or destination.version == source.version, f"{where} mixes two kinds of address.")
    if expires and expires < datetime.now(UTC).date():
        log.warning("%s expired on %s, and holds only for packets up to that day.", where, expires)
    return Allowed(source, given["reason"], destination, expires)
