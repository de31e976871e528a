import math
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedlightning.reports.charts import WIDTH, Scale, Series, dot_chart, line_chart, svg_file

SVG = "{http://www.w3.org/2000/svg}"


def parsed(chart):
    return ElementTree.fromstring(svg_file([chart], "simulated data"))


def dots_of(root):
    return [(float(dot.get("cx")), float(dot.get("cy"))) for dot in root.iter(f"{SVG}circle")]


@given(st.lists(st.floats(-1e99, 1e99), min_size=1), st.booleans())
def test_a_scale_holds_its_values_between_a_few_ticks(values, log):
    scale = Scale.of(values, 0, 100, log)
    assert all(0 <= scale(value) <= 100 for value in [*values, *scale.ticks])
    assert 2 <= len(set(scale.ticks)) == len(scale.ticks) <= 8


@given(st.integers(1, 100_000))
def test_rounds_have_whole_ticks(rounds):
    ticks = Scale.of([1, rounds], 0, 100, whole=True).ticks
    assert ticks and all(tick.is_integer() for tick in ticks)


def test_points_and_the_chosen_round_lie_at_their_ticks():
    root = parsed(line_chart("t", "round", [Series("a", 0, [(1, 0.2), (2, 1.0), (3, 0.6)])], chosen_round=2))
    labels = {text.text: (float(text.get("x")), float(text.get("y"))) for text in root.iter(f"{SVG}text")}
    (first, _, third) = dots = dots_of(root)
    assert (first[1], third[1]) == (labels["0.2"][1] - 4, labels["0.6"][1] - 4)  # a label's baseline is 4 lower
    assert [x for x, _ in dots[1:]] == [labels["2"][0], labels["3"][0]]
    assert root.find(".//*[@class='chosen']").get("d").startswith(f"M{dots[1][0]},")


def test_a_log_scale_spaces_powers_evenly():
    scale = Scale.of([0.001, 1], 0, 300, log=True)
    assert (scale.ticks, list(map(scale, scale.ticks))) == ([0.001, 0.01, 0.1, 1], [0, 100, 200, 300])


@given(st.lists(st.none() | st.floats(), min_size=1, max_size=20), st.text(), st.booleans())
def test_any_values_and_names_give_a_valid_picture(values, name, log):
    chart = line_chart("t", "round", [Series(name, 12, list(enumerate(values, 1)))], log_y=log)
    dots = dots_of(parsed(chart))
    assert len(dots) == sum(value is not None and math.isfinite(value) and abs(value) < 1e100 for value in values)
    assert all(0 < x < WIDTH and 0 < y < chart.height for x, y in dots)


def test_a_rows_bar_stands_at_the_mean_of_its_dots():
    root = parsed(dot_chart("t", [("<a>", [0.1, 0.2, 0.9]), ("unfinished", [])]))
    (bar,) = (path.get("d") for path in root.iter(f"{SVG}path") if path.get("stroke-width") == "2")
    assert float(bar[1:].split(",")[0]) == pytest.approx(sum(x for x, _ in dots_of(root)) / 3, abs=0.1)
    assert {"<a>", "unfinished"} <= {text.text for text in root.iter(f"{SVG}text")}
