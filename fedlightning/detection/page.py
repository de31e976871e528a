"""`detect --report`: one page that needs no other file, with the incidents on a timeline of the traffic."""

import math
import os
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from itertools import groupby
from pathlib import Path

import jinja2
import numpy as np

from fedlightning.detection.severity import SEVERITIES, Event, is_heartbeat, is_trouble, severity_of
from fedlightning.detection.timeline import Timeline, Track
from fedlightning.display import printable, shortened
from fedlightning.errors import require
from fedlightning.runs.folder import write_whole
from fedlightning.traffic.capture.packets import SECOND_NS, iso_time

__all__ = ["Timeline", "require_page_path", "write_page"]

MOST_LISTED, MOST_CHARTS = 100, 20
_STRETCHES, _COLUMNS = 4, 360
_LOG_FROM = 30  # a peak of so many times the usual rate would flatten the usual traffic
_LABEL_SPACING = 9  # percent of a chart's width
_DAY = 86_400
_TIME_STEPS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10_800, 21_600, 43_200)  # seconds
# For steps below so many seconds, a label is this part of an ISO time.
_TIME_PARTS = ((60, slice(11, 19)), (_DAY, slice(11, 16)), (90 * _DAY, slice(5, 10)), (math.inf, slice(0, 7)))
_START = b"<!DOCTYPE html>\n<!-- fedlightning detect --report -->"


@dataclass(frozen=True)
class Mark:
    """An incident on a chart, in percent of its width. `number` is 0 unless the page lists the incident."""

    left: float
    width: float
    severity: str
    number: int
    labelled: bool


@dataclass(frozen=True)
class Chart:
    """A stretch of one capture.

    Attributes:
        outline: of the traffic, as an SVG path in a box of `columns` by 100.
        ticks: the rate of each grid line, and its distance from the top in percent.
        times: the label of each round time, and its distance from the left in percent.
    """

    capture: str
    track: Track
    start: str
    end: str
    columns: int
    outline: str
    logarithmic: bool
    ticks: list[tuple[float, float]]
    times: list[tuple[str, float]]
    marks: list[Mark]


def require_page_path(path: str | Path) -> None:
    """Refuse a path that cannot be written, or that holds anything but an earlier page or nothing."""
    name, path = f"--report {printable(path)}", Path(os.path.realpath(path))
    require(path.parent.is_dir(), f"{name}: its folder does not exist.")
    require(path.is_file() or not path.exists(), f"{name} is not a file. Give a name such as report.html.")
    require(os.access(path.parent, os.W_OK), f"{name}: its folder cannot be written to.")
    if path.exists():
        with path.open("rb") as file:
            ours = file.read(len(_START)) in (b"", _START)
        require(ours, f"{name} holds other data, and is not overwritten. Give another path.")


def write_page(path: str | Path, timeline: Timeline, events: Iterable[Event]) -> None:
    """Write the page. It counts all events, and lists the `MOST_LISTED` gravest of each kind."""
    require_page_path(path)
    events = list(events)
    notices = [event for event in events if event.get("event") == "notice"]
    incidents = _incidents(events)
    known = ("open", "close", "notice")
    health = [event for event in events if event.get("event") not in known and not is_heartbeat(event)]
    repeats = (list(run) for _, run in groupby(health, lambda event: event | {"time": None}))
    health_runs = [(run[0], len(run)) for run in repeats]  # a silence is reported again at each heartbeat
    listed = _gravest(incidents)
    charts, undrawn = _charts(timeline, incidents, listed)

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        lstrip_blocks=True,
        finalize=_as_text,
    )
    environment.filters |= {"amount": _amount, "duration": _duration, "moment": _moment, "severity": severity_of}
    environment.filters |= {"seconds": _seconds, "short": _short}
    environment.tests |= {"trouble": is_trouble}
    page = environment.get_template("page.html").render(
        sensors=sorted({event["sensor"] for event in events if event.get("sensor")}),
        models=sorted({event["model"] for event in events if event.get("model")}),
        tracks=timeline.tracks,
        frames=sum(int(track.frames.sum()) for track in timeline.tracks.values()),
        severities=Counter(map(severity_of, incidents)),
        listed=listed,
        headlines=_gravest(listed, 5),
        charts=charts,
        undrawn=undrawn,
        notices=_gravest(notices),
        first_notices=_gravest(notices, 2),
        health=health_runs[-MOST_LISTED:],
        troubles=Counter(event.get("status", event["event"]) for event in health if is_trouble(event)),
        counts={"incidents": len(incidents), "notices": len(notices), "health": len(health_runs)},
    )
    write_whole(Path(os.path.realpath(path)), page.encode())


def _incidents(events: list[Event]) -> list[Event]:
    """Each incident as its newest event tells it, in the order in which they opened."""
    found: dict[object, Event] = {}
    for event in events:
        if event.get("event") in ("open", "close"):
            found[event.get("id", event.get("incident"))] = event
    return list(found.values())


def _gravest(events: list[Event], most: int = MOST_LISTED) -> list[Event]:
    """By severity, then by size; in their own order."""
    ranks = [(SEVERITIES.index(severity_of(event)), -(event.get("packets") or 0)) for event in events]
    return [events[index] for index in sorted(sorted(range(len(events)), key=ranks.__getitem__)[:most])]


def _charts(timeline: Timeline, incidents: list[Event], listed: list[Event]) -> tuple[list[Chart], int]:
    """The charts, those with listed incidents first if there are too many, and the number that are left out."""
    numbers = {id(incident): number for number, incident in enumerate(listed, 1)}
    by_track = defaultdict(list)
    for incident in incidents:
        by_track[timeline.track_name(incident.get("capture", ""))].append((numbers.get(id(incident), 0), incident))
    parts = [
        (name, stretch, _marks(stretch, by_track[name]))
        for name, track in timeline.tracks.items()
        for stretch in track.stretches(_STRETCHES)
    ]
    ranks = [(not any(mark.number for mark in marks), not marks) for _, _, marks in parts]
    drawn = sorted(sorted(range(len(parts)), key=ranks.__getitem__)[:MOST_CHARTS])
    return [_chart(*parts[index]) for index in drawn], len(parts) - len(drawn)


def _span_seconds(track: Track) -> tuple[int, int]:
    return int(track.bins[0]) * track.bin_seconds, (int(track.bins[-1]) + 1) * track.bin_seconds


def _marks(track: Track, incidents: list[tuple[int, Event]]) -> list[Mark]:
    """Of unlisted incidents, one in each hundredth of the chart. Of listed ones, all, and labels where they fit."""
    first, last = _span_seconds(track)
    percent_a_bin = 100 * track.bin_seconds / (last - first)
    marks: list[Mark] = []
    taken: set[int] = set()
    for number, incident in sorted(incidents, key=lambda pair: (not pair[0], SEVERITIES.index(severity_of(pair[1])))):
        start, end = ((_seconds(incident.get(key)) - first) // track.bin_seconds for key in ("start", "end"))
        start, end = start * percent_a_bin, (end + 1) * percent_a_bin  # whole bins, as the traffic is drawn
        if not (start < 100 and end > 0):
            continue
        left = min(max(start, 0), 99.4)
        if number or int(left) not in taken:
            taken.add(int(left))
            room = all(abs(left - mark.left) >= _LABEL_SPACING for mark in marks if mark.labelled)
            width = max(min(end, 100) - left, 0.6)
            marks.append(Mark(round(left, 2), round(width, 2), severity_of(incident), number, bool(number) and room))
    return marks[::-1]  # the gravest are drawn last, on top


def _chart(capture: str, track: Track, marks: list[Mark]) -> Chart:
    """A column that spans several bins shows the busiest, so that a short flood keeps its height."""
    places, rates = track.bins - track.bins[0], track.frames / track.bin_seconds
    span = int(places[-1]) + 1
    peaks = np.zeros(min(span, _COLUMNS))
    np.maximum.at(peaks, places * len(peaks) // span, rates)
    logarithmic = bool(rates.max() > _LOG_FROM * np.median(rates))
    if logarithmic:
        low, high = math.ceil(math.log10(rates.min())) - 1, math.ceil(math.log10(rates.max()))
        heights = (np.log10(np.maximum(peaks, 10.0**low)) - low) / (high - low)
        powers = range(high, low, -math.ceil((high - low) / 4))
        ticks = [(10.0**power, 100 * (high - power) / (high - low)) for power in powers]
    else:
        unit = 10.0 ** math.floor(math.log10(rates.max()))
        top = unit * next(step for step in (1, 2, 4, 6, 8, 10) if step * unit >= rates.max())
        heights, ticks = peaks / top, [(top, 0.0), (top / 2, 50.0)]
    outline = "M0 100" + "".join(f"V{100 * (1 - height):.1f}h1" for height in heights) + "V100z"
    start, end = (iso_time(seconds * SECOND_NS) for seconds in _span_seconds(track))
    return Chart(capture, track, start, end, len(peaks), outline, logarithmic, ticks, _round_times(track), marks)


def _round_times(track: Track) -> list[tuple[str, float]]:
    """Up to four, which is what a telephone has room for."""
    first, last = _span_seconds(track)
    step = next((step for step in _TIME_STEPS if 4 * step >= last - first), _DAY * math.ceil((last - first) / 4 / _DAY))
    shown = next(part for below, part in _TIME_PARTS if step < below)
    places = {
        time: round(100 * (time - first) / (last - first), 2) for time in range(first + -first % step, last, step)
    }
    return [(iso_time(time * SECOND_NS)[shown], left) for time, left in places.items() if left < 94]


def _as_text(value: object) -> object:
    """Whatever the page shows is printable and of bounded length, unless it is the page's own markup."""
    return value if hasattr(value, "__html__") else shortened(printable("" if value is None else value), 4000)


def _seconds(time: str | None) -> float:
    return datetime.fromisoformat(time).timestamp() if time else math.nan


def _moment(time: str | None) -> str:
    return f"{datetime.fromisoformat(time):%Y-%m-%d %H:%M:%S}" if time else ""


def _amount(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 or value == int(value) else f"{value:.3g}"


def _short(value: float) -> str:
    return f"{value / 1e6:g}M" if value >= 1e6 else f"{value / 1e3:g}k" if value >= 1e3 else f"{value:g}"


def _duration(seconds: float) -> str:
    for unit, length in (("days", _DAY), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{_amount(round(seconds / length, 1))} {unit}"
    return f"{_amount(round(seconds, 2))} s"
