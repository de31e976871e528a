"""Charts as SVG. Each is as wide as a phone, so a page sets them side by side or one below the other.

They are drawn here since every run makes some, and matplotlib takes longer for them than a small run for its rounds.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from html import escape
from itertools import groupby
from textwrap import wrap
from typing import NamedTuple

from fedlightning.display import printable, shortened

WIDTH = 360  # pixels, as are all sizes here
GREY = "#b4bac2"
_COLOURS = (
    "#0b5cad",
    "#e07b00",
    "#1a8a55",
    "#c62f3e",
    "#7b52b3",
    "#0e9fb5",
    "#8a5a3c",
    "#d457a6",
    "#8a8f00",
    "#4a525c",
)
_DASHES = ("none", "6 3", "2 4", "8 4 1 4")
_LEFT, _RIGHT, _TOP, _PLOT_HEIGHT, _BELOW = 46, 342, 40, 190, 42
_LINE, _NAMED_ROW = 17, 34
_LABEL_LENGTH = 46
_POINTS_WITH_DOTS = 30
_LARGEST = 1e100  # a diverged loss beyond it is left out, like one that is not finite
Point = tuple[float, float | None]


@dataclass(frozen=True)
class Series:
    """A y of None breaks the line.

    Attributes:
        label: Its entry in the legend, if any.
        style: Its place among the colours and dashes, or a colour.
        band: Triples of x, low and high.
        faint: Further points, such as single seeds'.
        rings: The x of the points to mark.
    """

    label: str
    style: int | str
    points: Sequence[Point] = ()
    band: Sequence[tuple[float, float, float]] = ()
    faint: Sequence[Point] = ()
    rings: Sequence[float] = ()
    dashed: bool = False

    @property
    def stroke(self) -> str:
        if isinstance(self.style, str):
            return f'stroke="{self.style}"'
        dashes, colour = divmod(self.style, len(_COLOURS))
        return f'stroke="{_COLOURS[colour]}" stroke-dasharray="{_DASHES[(dashes + self.dashed) % len(_DASHES)]}"'

    @property
    def colour(self) -> str:
        return self.style if isinstance(self.style, str) else _COLOURS[self.style % len(_COLOURS)]


@dataclass(frozen=True)
class Scale:
    """From values to pixels."""

    low: float
    high: float
    start: float
    end: float
    ticks: list[float] = field(default_factory=list)
    log: bool = False

    @classmethod
    def of(cls, values: Sequence[float], start: float, end: float, log: bool = False, whole: bool = False) -> "Scale":
        """It holds the values, with round ticks. For `whole` numbers and on a `log` scale, it ends where they do."""
        low, high = min(values, default=0), max(values, default=1)
        if log and 0 < low < high:
            powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
            factors = (1, 2, 5) if high / low < 100 else (1,)
            ticks = [tick for p in powers for factor in factors if low <= (tick := float(f"{factor}e{p}")) <= high]
            if len(ticks) > 1:
                return cls(low, high, start, end, ticks[:: math.ceil(len(ticks) / 6)], log)
        if high - low <= 1e-3 * max(abs(low), abs(high), 1e-9):
            margin = 1 if whole else 0.01 * abs(high) or 0.01
            low, high = (low - margin if low else 0), (high if high == 1 and not whole else high + margin)
        power = 10.0 ** math.floor(math.log10((high - low) / 5))
        step = max(next(power * factor for factor in (1, 2, 5, 10, 20) if (high - low) / (power * factor) <= 5), whole)
        first, last = math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9)
        ticks = [float(f"{number * step:.12g}") for number in range(first, last + 1)]
        if whole:
            return cls(low, high, start, end, [tick for tick in ticks if low <= tick <= high])
        return cls(ticks[0], ticks[-1], start, end, ticks)

    def __call__(self, value: float) -> float:
        low, high, value = map(math.log if self.log else float, (self.low, self.high, value))
        return round(self.start + (self.end - self.start) * (value - low) / (high - low), 1)


class Chart(NamedTuple):
    title: str
    height: int
    body: str

    def svg(self) -> str:
        """For a page, which sets its width."""
        return _svg(WIDTH, self.height, self.body, self.title)


def line_chart(
    title: str,
    x_name: str,
    series: Sequence[Series],
    *,
    log_x: bool = False,
    x_ticks: Sequence[float] = (),
    log_y: bool = False,
    from_zero: bool = False,
    chosen_round: int | None = None,
) -> Chart:
    bottom = _TOP + _PLOT_HEIGHT
    points = _drawable(point for each in series for point in [*each.points, *each.faint])
    edges = [edge for each in series for _, *pair in each.band for edge in pair if abs(edge) < _LARGEST]
    across = [x for x, _ in points] + ([chosen_round] if chosen_round else [])
    x = Scale.of(across, _LEFT, _RIGHT, log_x, whole=x_name == "round")
    x = replace(x, ticks=[tick for tick in x_ticks if x.low <= tick <= x.high] or x.ticks)
    y = Scale.of([y for _, y in points] + edges + ([0] if from_zero else []), bottom, _TOP, log_y)

    def path(line: Iterable[tuple[float, float]]) -> str:
        return "M" + " ".join(f"{x(a):g},{y(b):g}" for a, b in line) + "h0"

    def dots(places: Iterable[Point], colour: str, size: float, opacity: float = 1) -> str:
        return _dots([(x(a), y(b)) for a, b in _drawable(places)], colour, size, opacity)

    parts = [_title(title), *_x_axis(x, x_name, bottom)]
    for tick in y.ticks:
        parts += [_rule(f"M{_LEFT},{y(tick)}H{_RIGHT}"), _text(_LEFT - 6, y(tick) + 4, _tick(tick), "end")]
    if chosen_round:
        place = x(chosen_round)
        parts.append(f'<path class="chosen" d="M{place},{_TOP - 4}V{bottom}" stroke="#1c2024" stroke-dasharray="3 3"/>')
        parts.append(_text(min(max(place, 64), WIDTH - 64), _TOP - 8, f"chosen: round {chosen_round}", "middle"))
    for each in reversed(series):  # the first lies on top
        if band := [(a, low, high) for a, low, high in each.band if abs(low) < _LARGEST and abs(high) < _LARGEST]:
            outline = path([*((a, low) for a, low, _ in band), *((a, high) for a, _, high in reversed(band))])
            parts.append(f'<path d="{outline}z" fill="{each.colour}" fill-opacity=".12"/>')
        pieces = [_drawable(piece) for drawn, piece in groupby(each.points, _is_drawable) if drawn]
        name = f"<title>{escape(printable(each.label))}</title>" if each.label else ""
        parts.append(
            f'<path d="{"".join(map(path, pieces))}" fill="none" {each.stroke} stroke-width="1.7">{name}</path>'
        )
        few = len(each.points) <= _POINTS_WITH_DOTS and not each.dashed
        parts.append(dots(each.points if few else [piece[0] for piece in pieces if len(piece) == 1], each.colour, 4.5))
        parts.append(dots(each.faint, each.colour, 6, 0.3))
        ringed = [point for point in each.points if point[0] in each.rings]
        parts += [dots(ringed, each.colour, 10), dots(ringed, "#fff", 6)]
    legend, height = _legend([each for each in series if each.label], bottom + _BELOW)
    return Chart(title, height, "".join(parts) + legend)


def dot_chart(title: str, rows: Sequence[tuple[str, Sequence[float]]]) -> Chart:
    """Under each name, a dot for each of its values and a bar at their mean."""
    top = _TOP - 16
    bottom, x = top + _NAMED_ROW * len(rows), Scale.of([value for _, values in rows for value in values], 18, _RIGHT)
    stripes = "".join(f"M4,{level}H{WIDTH}v{_NAMED_ROW}H4z" for level in range(top, bottom, 2 * _NAMED_ROW))
    parts = [_title(title), f'<path d="{stripes}" fill="#f1f4f8"/>', *_x_axis(x, "", bottom, top)]
    for place, (name, values) in enumerate(rows):
        level = top + 24 + _NAMED_ROW * place
        parts.append(_text(8, level - 10, shortened(printable(name), _LABEL_LENGTH)))
        if values:
            parts.append(_dots([(x(value), level) for value in values], _COLOURS[0], 8, 0.45))
            parts.append(
                f'<path d="M{x(sum(values) / len(values))},{level - 6}v12" stroke="#1c2024" stroke-width="2"/>'
            )
    return Chart(title, bottom + 24, "".join(parts))


def svg_file(charts: Sequence[Chart], remark: str) -> bytes:
    """The charts side by side, under the remark."""
    lines = wrap(printable(remark), _LABEL_LENGTH)
    top = _LINE * len(lines) + 6
    width, height = WIDTH * len(charts), top + max(chart.height for chart in charts)
    parts = [f'<rect width="{width}" height="{height}" fill="#fff"/>']
    parts += [_text(4, _LINE * line, words) for line, words in enumerate(lines, 1)]
    parts += [f'<g transform="translate({WIDTH * n},{top})">{chart.body}</g>' for n, chart in enumerate(charts)]
    return _svg(width, height, "".join(parts), "; ".join(chart.title for chart in charts)).encode()


def _svg(width: int, height: int, body: str, title: str) -> str:
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" '
        f'role="img" aria-label="{escape(title)}" font-family="system-ui, sans-serif" font-size="12" fill="#3c434b" '
        f'stroke-linecap="round" stroke-linejoin="round">{body}</svg>'
    )


def _x_axis(x: Scale, name: str, bottom: float, top: float = _TOP) -> Iterator[str]:
    for tick in x.ticks:
        yield _rule(f"M{x(tick)},{top}V{bottom + 3}") + _text(x(tick), bottom + 17, _tick(tick), "middle")
    yield _text((_LEFT + _RIGHT) / 2, bottom + 34, name, "middle")


def _legend(series: Sequence[Series], top: int) -> tuple[str, int]:
    """Its entries, which fill line after line, and where they end."""
    parts, left, level = [], 4.0, top + 12
    for each in series:
        label = shortened(printable(each.label), _LABEL_LENGTH)
        width = 30 + sum(map(_letter_width, label))
        if left > 4 and left + width - 14 > WIDTH:
            left, level = 4, level + _LINE
        parts += [
            f'<path d="M{left:g},{level - 4}h16" {each.stroke} stroke-width="2.5"/>',
            _text(left + 22, level, label),
        ]
        left += width
    return "".join(parts), level + 8 if series else top


def _letter_width(letter: str) -> float:
    """Roughly, in a wide font."""
    return (
        12 if ord(letter) >= 0x2E80 else 9 if letter.isupper() or letter in "mw=" else 4 if letter in " .,:il" else 7.3
    )


def _is_drawable(point: Point) -> bool:
    return point[1] is not None and abs(point[1]) < _LARGEST


def _drawable(points: Iterable[Point]) -> list[tuple[float, float]]:
    return [(x, y) for x, y in points if y is not None and _is_drawable((x, y))]


def _dots(places: Sequence[tuple[float, float]], colour: str, size: float, opacity: float) -> str:
    circles = "".join(f'<circle cx="{x:g}" cy="{y:g}" r="{size / 2:g}"/>' for x, y in places)
    return f'<g fill="{colour}" fill-opacity="{opacity}">{circles}</g>' if places else ""


def _tick(value: float) -> str:
    return f"{value:g}".replace("e+0", "e").replace("e+", "e").replace("e-0", "e-")


def _title(title: str) -> str:
    return f'<text x="4" y="14" font-size="13" font-weight="600" fill="#1c2024">{escape(title)}</text>'


def _rule(path: str) -> str:
    return f'<path d="{path}" stroke="#e3e6ea"/>'


def _text(x: float, y: float, text: str, anchor: str = "start") -> str:
    return f'<text x="{x:g}" y="{y:g}" text-anchor="{anchor}">{escape(text)}</text>' if text else ""
