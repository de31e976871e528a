"""Frames and bytes over time, in memory that does not grow with the time."""

from dataclasses import dataclass, field

import numpy as np

from fedlightning.traffic.capture.packets import SECOND_NS

MOST_BINS, MOST_CAPTURES = 2048, 500
OTHER_CAPTURES = "all further captures"
_EMPTY_SHARE, _LEAST_GAP_SECONDS = 0.8, 600
_COARSER = {1: 2, 2: 10, 10: 30, 30: 60, 60: 120, 120: 600, 600: 1800}  # seconds; beyond these, the width doubles


@dataclass
class Track:
    """One capture's traffic. Only bins that hold frames are kept, so a gap of years costs nothing.

    Attributes:
        bins: sorted; each is the number of bin widths since the epoch.
    """

    bin_seconds: int = 1
    bins: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    frames: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    bytes: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))

    def add(self, times_ns: np.ndarray, lengths: np.ndarray) -> None:
        bins = times_ns.astype(np.int64, copy=False) // (self.bin_seconds * SECOND_NS)
        starts = _run_starts(bins)  # frames come nearly in order, so a batch has few runs
        self._keep(
            np.concatenate([self.bins, bins[starts]]),
            np.concatenate([self.frames, np.diff(starts, append=len(bins))]),
            np.concatenate([self.bytes, np.add.reduceat(lengths, starts, dtype=np.int64)]),
        )
        while len(self.bins) > MOST_BINS:
            seconds = _COARSER.get(self.bin_seconds, 2 * self.bin_seconds)
            self._keep(self.bins // (seconds // self.bin_seconds), self.frames, self.bytes)
            self.bin_seconds = seconds

    def stretches(self, most: int) -> list["Track"]:
        """The track, cut at the gaps that would leave most of a chart empty, such as a clock's step."""
        parts = [np.arange(len(self.bins))] if len(self.bins) else []
        while 0 < len(parts) < most:
            gaps = [np.diff(self.bins[part], prepend=self.bins[part[0]]) for part in parts]
            longest = [gap.max() if np.sort(gap)[1 - most :].sum() > _EMPTY_SHARE * gap.sum() else 0 for gap in gaps]
            index = int(np.argmax(longest))
            if (longest[index] - 1) * self.bin_seconds < _LEAST_GAP_SECONDS:
                break
            parts[index : index + 1] = np.split(parts[index], [gaps[index].argmax()])
        return [Track(self.bin_seconds, self.bins[part], self.frames[part], self.bytes[part]) for part in parts]

    def _keep(self, bins: np.ndarray, frames: np.ndarray, sizes: np.ndarray) -> None:
        order = np.argsort(bins, kind="stable")
        starts = _run_starts(bins[order])
        self.bins = bins[order[starts]]
        self.frames, self.bytes = np.add.reduceat(frames[order], starts), np.add.reduceat(sizes[order], starts)


def _run_starts(values: np.ndarray) -> np.ndarray:
    return np.append(0, np.flatnonzero(values[1:] != values[:-1]) + 1)


class Timeline:
    """The traffic of each capture, by name. Those after the first `MOST_CAPTURES` share one track."""

    def __init__(self) -> None:
        self.tracks: dict[str, Track] = {}

    def add(self, capture: str, times_ns: np.ndarray, lengths: np.ndarray) -> None:
        """Count a batch of frames by their timestamps, which may be in any order, and their lengths in bytes."""
        track = self.tracks.setdefault(self.track_name(capture), Track())
        if len(times_ns):
            track.add(times_ns, lengths)

    def track_name(self, capture: str) -> str:
        return capture if capture in self.tracks or len(self.tracks) < MOST_CAPTURES else OTHER_CAPTURES
