import csv
import io
import json
import re
import shutil
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from scipy import stats

import fedlightning
from fedlightning.cli import main
from fedlightning.display import printable
from fedlightning.reports import formats, tables
from fedlightning.reports.audit import audit_warnings
from fedlightning.reports.formats import Difference, Table
from fedlightning.reports.paths import without_paths
from fedlightning.reports.results import Quote, Results, Row, Spread, at
from tests.reports.conftest import NAME


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)


def row_of(label, accuracies, **more):
    def metrics(accuracy):
        return {"test": {"accuracy": accuracy}, "clients": {}, "history": []} | more

    return Row(label, label, {seed: [metrics(accuracy)] for seed, accuracy in accuracies.items()})


def table_named(name, *rows, **more):
    found = tables.score_tables(Results("", False, "", list(rows), **more))
    return next(table for table in found if table.name == name)


@pytest.fixture
def run(folders, tmp_path):
    return shutil.copytree(folders / "table", tmp_path / "run")


def test_a_fit_leaves_one_self_contained_page_in_which_names_are_text(run):
    page = Page((run / "report.html").read_text())
    assert NAME in page.texts
    assert not {"b", "script", "link"} & {tag for tag, _ in page.tags}
    assert not [attributes for _, attributes in page.tags if "src" in attributes]
    assert [tag for tag, _ in page.tags].count("svg") == 5
    files = {path.stem: ElementTree.parse(path).getroot().tag for path in run.glob("figures/*")}
    names = ("convergence_1", "loss_1", "weights_1", "curves_1")
    assert files == dict.fromkeys(names, "{http://www.w3.org/2000/svg}svg")


def test_the_page_names_the_data_but_not_their_folder(run, table_settings):
    page = (run / "report.html").read_text()
    assert "path: …/rows.csv" in page
    assert table_settings["data.path"].parents[1].name not in page


def test_a_folder_at_the_root_is_a_path_in_the_settings_alone():
    results = without_paths(Results("/login", False, "path: /data", []))
    assert (results.title, results.settings) == ("/login", "path: …/data\n")


def shown(text):
    return without_paths(Results(text, False, "{}", [])).title


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("No such file: '/home/ann/x.csv'", "No such file: '…/x.csv'"),
        ("/home/ann/x.csv is not in /srv/plant 7/y.", "…/x.csv is not in …/y."),
        ("['/a/b/x', '/a/c/x']", "['…/b/x', '…/c/x']"),
        ("path=/home/ann/data/", "path=…/data"),
        ("file:///home/ann/x", "file:…/x"),
        (r"C:\Users\Ann Lee\x.csv or \\host\share\y", "…/x.csv or …/y"),
        *((text, text) for text in ("TCP/IP/UDP", "a / b / c", "<b>x</b> y/z", "https://example.org/a/b", "runs/a/b")),
    ],
)
def test_an_absolute_path_is_cut_to_its_end_and_other_text_stays(text, expected):
    assert shown(text) == expected


@given(st.lists(st.from_regex(r"[aé._][a é.,'()-]*[aé.)]", fullmatch=True), min_size=1, max_size=4))
def test_no_folder_of_a_path_shows(folders):
    assert shown(f"Cannot read /{'/'.join(folders)}/x.csv: gone") == "Cannot read …/x.csv: gone"


def test_the_tables_hold_the_runs_figures(run):
    metrics = json.loads((run / "metrics.json").read_text())
    (line,) = csv.DictReader((run / "tables" / "global.csv").open())
    assert float(line["accuracy"]) == metrics["test"]["accuracy"]
    assert float(line["false positives"]) == 1 - metrics["test"]["classes"]["Normal"]["recall"]
    header, *lines = csv.reader((run / "tables" / "confusion_1.csv").open())
    assert [list(map(int, line[1:])) for line in lines] == metrics["test"]["confusion"]
    assert f"'{NAME}" in header
    escaped = r"=1+1 \textless{}b\textgreater{}x\textless{}/b\textgreater{} "
    escaped += r"\$a\_b\$ \textbar{} {[}c{]}(d) \textbackslash{}e \& 50\%"
    assert escaped in (run / "tables" / "confusion_1.tex").read_text()


def test_report_writes_the_same_page_again_and_takes_a_target(run, capsys):
    before = (run / "report.html").read_bytes()
    assert main(["report", str(run), "--target=0.01"]) == 0
    assert "rounds to 0.01" in (run / "report.html").read_text()
    assert fedlightning.report(run).read_bytes() == before
    assert main(["report", str(run.parent)]) == 2
    assert "neither a run folder nor a study folder" in capsys.readouterr().err


@given(st.text("ab1 _*`[]()<>|~&;#!\\\n:/.", min_size=1))
def test_any_name_stays_one_cell_of_text_in_markdown_and_csv(name):
    table = Table("t", "title", "note", [{"": name, "value": 1}])
    page = Page(MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(formats.as_markdown(table)))
    assert [tag for tag, _ in page.tags] == "p strong table thead tr th th tbody tr td td p".split()  # noqa: SIM905
    assert printable(name).strip() in ["", *page.texts]
    assert list(csv.reader(io.StringIO(formats.as_csv(table, False))))[1] == [printable(name), "1"]


def test_a_cell_with_parts_is_words_in_a_page_and_columns_in_csv():
    table = Table(
        "t", "", "", [{"a": Spread(0.5, 0.25, 2, 3), "b": Difference(-0.5, -1.0, 0.0), "c": None}, {"a": None}]
    )
    assert table.cells() == [["a", "b"], ["0.5000 ± 0.2500 (2 of 3)", "-0.5000 (-1.0000 to +0.0000)"], ["-", "-"]]
    assert formats.as_csv(table, True).splitlines() == [
        "a,a deviation,b,b low,b high,data",
        "0.5,0.25,-0.5,-1.0,0.0,simulated",
        ",,,,,simulated",
    ]


@pytest.mark.filterwarnings("ignore:Precision loss")
@given(st.lists(st.tuples(st.integers(0, 100), st.integers(0, 100)), min_size=2, max_size=8))
def test_a_paired_interval_equals_scipys_over_the_seeds_that_both_have(pairs):
    ours, theirs = zip(*pairs, strict=True)
    found = tables.paired_difference(
        row_of("a", dict(enumerate(ours)) | {99: 5}), row_of("b", dict(enumerate(theirs))), at("test", "accuracy")
    )
    assert found.mean == pytest.approx((sum(ours) - sum(theirs)) / len(pairs))
    if found.low != found.high:
        assert found[1:] == pytest.approx(tuple(stats.ttest_rel(ours, theirs).confidence_interval()))


def test_means_over_rounds_rounds_to_the_target_and_the_worst_client():
    history = [{"round": n, "validation": {"accuracy": a}, "left_out": []} for n, a in enumerate([0.5, 0.95, 0.8], 1)]
    row = row_of("a", {0: 1.0}, history=history, clients={"x": {"accuracy": 0.9}, "y": {"accuracy": 0.5}})
    (rounds,), (clients,) = table_named("rounds", row).rows, table_named("clients", row).rows
    assert (rounds["accuracy"].mean, rounds["rounds to 0.9"].mean) == (0.75, 2)
    assert (clients["accuracy"].mean, clients["worst client"], clients["its accuracy"].mean) == (0.7, "y", 0.5)


@pytest.mark.parametrize("same_data", [False, True])
def test_a_papers_figure_stands_beside_ours_and_says_if_its_data_are_others(same_data):
    quote = Quote("a paper", "Set", "base", "global", ["accuracy"], {"a": [0.25], "theirs alone": [0.5]})
    header, line = table_named("global", row_of("a (rebuilt)", {0: 0.5, 1: 1.0}), quotes=[(quote, same_data)]).cells()
    assert line == ["a (rebuilt)", "2", "0.7500 ± 0.3536", "0.2500"]
    assert ("other data" in header[-1]) != same_data


@pytest.mark.parametrize(("by_file", "warned"), [(0.95, True), (0.65, False)])
def test_a_warning_comes_where_the_source_file_predicts_the_label(by_file, warned):
    row = row_of("a", {0: 1.0}, audit={"commonest_class": 0.6, "source_file": by_file})
    assert bool(re.search("95.0%", "".join(audit_warnings(Results("", False, "", [row]))))) == warned
