import re
from collections import Counter
from html.parser import HTMLParser

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedlightning.detection.page import Timeline, require_page_path, write_page
from fedlightning.detection.timeline import MOST_BINS, MOST_CAPTURES
from fedlightning.errors import UserError
from fedlightning.traffic.capture.packets import SECOND_NS
from tests.detection.events import START_NS, at, event, health, incident, notice


class Page(HTMLParser):
    def __init__(self, path, timeline, events):
        super().__init__()
        write_page(path, timeline, events)
        self.tags, self._texts = [], []
        self.feed(path.read_text())
        self.text = " ".join("".join(self._texts).split())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self._texts.append(data)

    def of_class(self, name):
        return [attributes for _, attributes in self.tags if attributes.get("class") == name]


def traffic(seconds, capture="a.pcap", timeline=None):
    timeline, times_ns = timeline or Timeline(), START_NS + (np.asarray(seconds) * SECOND_NS).astype(np.int64)
    timeline.add(capture, times_ns, np.full(len(times_ns), 60, np.uint16))
    return timeline


@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.integers(0, 2**32), st.integers(3, 18), st.integers(1, 5))
def test_the_bins_hold_every_frame_in_any_order_and_batching(seed, digits, batches):
    random, timeline = np.random.default_rng(seed), Timeline()
    times_ns, lengths = random.integers(0, 10**digits, 5000), random.integers(0, 65_536, 5000, np.uint16)
    for part in np.array_split(np.arange(5000), batches):
        timeline.add("a", times_ns[part], lengths[part])
    track, frames, sizes = timeline.tracks["a"], Counter(), Counter()
    for time_ns, length in zip(times_ns.tolist(), lengths.tolist(), strict=True):
        frames[time_ns // (track.bin_seconds * SECOND_NS)] += 1
        sizes[time_ns // (track.bin_seconds * SECOND_NS)] += length
    assert len(track.bins) <= MOST_BINS
    assert list(zip(track.bins, track.frames, track.bytes, strict=True)) == [
        (place, frames[place], sizes[place]) for place in sorted(frames)
    ]


def test_an_incident_is_told_once_and_shaded_where_it_was(tmp_path):
    events = [incident(packets=5), notice(), incident("close"), health("ok"), event("new", message="A novelty.")]
    page = Page(tmp_path / "a.html", traffic(np.arange(1000) / 10), events)
    assert "1 incident, 1 notice 1,000 frames read from a.pcap. high 1. SYN flood on 10.0.0.2" in page.text
    for told in ("for 20 s", "20,000 packets", incident()["filter"], notice()["message"], "A novelty.", "10 frames/s"):
        assert told in page.text
    assert [(band["x"], band["width"]) for band in page.of_class("band")] == [("40.0%", "21.0%")]
    assert "22:13:30 22:14:00 22:14:30" in page.text and not page.of_class("warning")


def test_steps_of_the_clock_part_the_charts_and_the_incident_is_on_its_own(tmp_path):
    timeline = traffic(np.concatenate([np.arange(100) + step for step in (-1e9, 0, 1e9)]))
    page = Page(tmp_path / "a.html", timeline, [incident()])
    drawn = [attributes["class"] for _, attributes in page.tags if attributes.get("class") in ("chart", "band")]
    assert drawn == ["chart", "chart", "band", "chart"] and "still open" in page.text


@pytest.mark.parametrize(
    ("seconds", "events", "verdict"),
    [
        ([0], [health("ok")], "No incident"),
        ([0], [health("damaged"), event("overflow", packets=7)], "No incident in what could be read"),
        ([], [], "No traffic was read"),
        ([0], [notice()] * 1200, "No incident, 1,200 notices"),
    ],
)
def test_the_heading_gives_no_false_comfort(seconds, events, verdict, tmp_path):
    page = Page(tmp_path / "a.html", traffic(seconds), events)
    assert page.text.startswith(f"{verdict} ·")
    assert ("may have gone unseen" in page.text) == ("could be read" in verdict)


def test_a_long_silence_is_listed_once(tmp_path):
    events = [health("gap"), *[health("silent", time=at(30 * beat)) for beat in range(500)]]
    page = Page(tmp_path / "a.html", traffic([0]), events)
    assert "The input is gap." in page.text and "silent. 2023-11-14 22:13:20 UTC, and 499 more times" in page.text


def test_names_stay_text_and_nothing_is_fetched(tmp_path):
    name = '"><script>alert(1)</script><img src=x>\udcff'
    events = [incident(capture=name, victim=name, filter=name, sensor=name), notice(message=name), health(name)]
    page = Page(tmp_path / "a.html", traffic(np.arange(100), name), events)
    assert not {tag for tag, _ in page.tags} & {"script", "img", "link"} and "<script>alert(1)" in page.text
    ids = {f"#{attributes['id']}" for _, attributes in page.tags if "id" in attributes}
    assert {attributes["href"] for _, attributes in page.tags if "href" in attributes} <= ids


def test_a_month_with_thousands_of_events_and_captures_stays_small_and_keeps_the_gravest(tmp_path):
    timeline = traffic(np.arange(0, 30 * 86_400, 20))
    for number in range(MOST_CAPTURES + 5):
        traffic([number], f"{number}.pcap", timeline)
    events = [incident("close", n * 500, n * 500 + 9, id=str(n), severity="low") for n in range(5000)]
    events += [incident(attack="NTP reflection"), *[notice(), health("silent")] * 3000]
    page = Page(tmp_path / "a.html", timeline, events)
    assert len(timeline.tracks) == MOST_CAPTURES + 1 and (tmp_path / "a.html").stat().st_size < 300_000
    assert page.text.startswith("5,001 incidents") and re.search(r"100\. NTP reflection", page.text)
    assert f"{30 * 86_400 // 20 + MOST_CAPTURES + 5:,} frames read" in page.text


def test_only_an_earlier_page_or_an_empty_file_is_replaced(tmp_path):
    page, other = tmp_path / "a.html", tmp_path / "other.html"
    page.touch(), other.write_text("<!DOCTYPE html>\n<p>Mine")
    write_page(page, Timeline(), [])
    assert Page(page, Timeline(), [incident()]).text.startswith("1 incident")
    for path, message in {other: "holds other data", tmp_path: "not a file", page / "b.html": "does not exist"}.items():
        with pytest.raises(UserError, match=message):
            require_page_path(path)
    assert other.read_text().endswith("Mine")
