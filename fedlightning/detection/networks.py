"""An address, a subnet or a MAC address, as text and as a test on windows."""

import re
from ipaddress import ip_network
from typing import NamedTuple

import numpy as np

from fedlightning.detection.verdicts import Verdicts
from fedlightning.traffic.capture.packets import address_text

_BITS = {0: 48, 4: 32, 6: 128}  # by IP version; 0 is a MAC address
_HALF = (1 << 64) - 1
_MAC = re.compile(r"[0-9a-f]{2}([:-][0-9a-f]{2}){5}", re.IGNORECASE)
_SAMPLE, _STRAY_SHARE = 1000, 0.02


class Network(NamedTuple):
    """The addresses that equal `number` in all but their last `free_bits`."""

    version: int
    number: int
    free_bits: int = 0

    @classmethod
    def parse(cls, text: str) -> "Network":
        """Raises `ValueError`."""
        if _MAC.fullmatch(text):
            return cls(0, int(re.sub("[:-]", "", text), 16))
        found = ip_network(text)
        return cls(found.version, int(found.network_address), found.max_prefixlen - found.prefixlen)

    @classmethod
    def around(cls, windows: Verdicts, earlier: "Network | None") -> "Network":
        """The smallest one with the `earlier` and these windows' destinations, but for a few strays."""
        sample = windows.take(np.linspace(0, len(windows) - 1, min(len(windows), _SAMPLE)).astype(np.int64))
        version = earlier.version if earlier else int(sample["ip_version"][0])
        numbers = sorted(
            high << 64 | low for high, low in zip(sample["dst_high"].tolist(), sample["dst_low"].tolist(), strict=True)
        )
        strays = int(_STRAY_SHARE * len(numbers))
        lowest, highest = numbers[strays], numbers[-1 - strays]
        if earlier:
            lowest, highest = min(lowest, earlier.number), max(highest, earlier.number | (1 << earlier.free_bits) - 1)
        free_bits = (lowest ^ highest).bit_length()
        return cls(version, lowest >> free_bits << free_bits, free_bits)

    @property
    def halves(self) -> tuple[int, int]:
        return self.number >> 64, self.number & _HALF

    def __str__(self) -> str:
        address = address_text(self.version, *self.halves)
        return f"{address}/{_BITS[self.version] - self.free_bits}" if self.free_bits else address

    def has(self, windows: Verdicts, end: str) -> np.ndarray:
        """Whether each window's `src` or `dst` lies in it."""
        (high, low), mask = self.halves, -1 << self.free_bits
        found = (windows["ip_version"] == self.version) & (windows[f"{end}_low"] & np.uint64(mask & _HALF) == low)
        return found & (windows[f"{end}_high"] & np.uint64(mask >> 64 & _HALF) == high) if self.version == 6 else found
