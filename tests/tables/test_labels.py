"""Blank and misspelt labels, and rows of units, in training and for a trained model."""

import pytest

from fedlightning.datamodules.sources.table import Table
from fedlightning.tables.encoding import TableEncoding
from fedlightning.tables.schema import Schema
from fedlightning.tables.unlabelled import read_inputs
from tests.samples import fit_encoder
from tests.tables.helpers import cells, load, spelled

ROWS = "1,10,tcp,normal\n2,30,udp,flood\n4,20,udp,normal\n3,40,tcp,flood\n"
HEADER = "time,size,proto,label\n"


def labelled(*labels):
    return "a,label\n" + "".join(f"{row % 2},{label}\n" for row, label in enumerate(labels))


def test_a_schema_gives_blank_labels_a_class(tmp_path):
    (tmp_path / "s.yaml").write_text('label: label\nclasses:\n  Normal: [""]\n  Scan:\n  DoS:\n')
    dataset = load(tmp_path, labelled("", "dos", " ", "normal"), schema=str(tmp_path / "s.yaml"))
    assert spelled(dataset.label) == ["Normal", "DoS", "Normal", "Normal"]


@pytest.mark.parametrize(
    ("other", "settings", "expected"),
    [
        ("scan", {}, ["Normal"] * 3),
        ("scan", {"classes": ["Benign", "dos", "scan"]}, ["Benign"] * 3),
        ("benign", {}, []),
        ("scan", {"drop_classes": ["Normal"]}, []),
        ("scan", {"columns": ["a"]}, []),
    ],
)
def test_many_blank_labels_are_benign_if_nothing_else_is(tmp_path, other, settings, expected):
    dataset = load(tmp_path, labelled("dos", other, "", "", ""), **settings)
    assert spelled(dataset.label) == ["dos", other, *expected]
    assert "3 row(s)" in dataset.warnings[0]


def test_labels_that_differ_in_blanks_and_hyphens_are_one_class(tmp_path):
    text = labelled("Attack", "A ttack", "Attack", "UDP-lag", "UDPLag", "1-2", "12")
    dataset = load(tmp_path, text)
    assert spelled(dataset.label) == ["Attack"] * 3 + ["UDPLag"] * 2 + ["1-2", "12"]
    assert any("1 row(s) with the label 'A ttack' count as 'Attack'" in line for line in dataset.warnings)
    classes = ["Attack", "A ttack", "UDP-lag", "1-2", "12"]
    assert load(tmp_path, text, classes=classes).label.names == tuple(classes)


@pytest.mark.parametrize(
    ("usual", "rare", "named"),
    [("Attack", "Atack", True), ("Normal", "Nromal", True), ("DDoS", "DoS", False), ("Normal", "Abnormal", False)],
)
def test_a_rare_label_one_letter_from_another_is_named(tmp_path, usual, rare, named):
    dataset = load(tmp_path, labelled(*[usual] * 10, rare, rare))
    assert set(dataset.label.names) == {usual, rare}
    assert any(f"misspelling of {usual!r}" in line for line in dataset.warnings) == named


def test_a_plural_of_another_label_is_named(tmp_path):
    assert "misspelling of 'Backdoor'" in load(tmp_path, labelled(*["Backdoor", "Backdoors"] * 2)).warnings[0]


@pytest.mark.parametrize("units", ["-,-,,", "s,B,-,-", "s,bytes,text,class", "[s],,,"])
@pytest.mark.parametrize("copies", [1, 2])
def test_a_row_of_units_is_skipped_and_counted(tmp_path, units, copies):
    plain = load(tmp_path, HEADER + ROWS * copies)
    trained = load(tmp_path, HEADER + units + "\n" + ROWS * copies)
    assert (cells(trained), trained.label.names) == (cells(plain), plain.label.names)
    assert "skipped 1 row(s) with units" in trained.warnings[0]

    (tmp_path / "t.csv").write_text((HEADER + units + "\n" + ROWS) * copies)
    judged = read_inputs(tmp_path / "t.csv", Schema("label"), fit_encoder([plain], TableEncoding()), None, "utf-8")
    assert cells(judged) == cells(plain)
    assert judged.group.tolist() == [0, 1, 2, 3, 5, 6, 7, 8][: 4 * copies]
    assert f"skipped {copies} row(s) with units" in judged.warnings[-1]


def test_a_row_that_only_lacks_its_numbers_is_a_sample(tmp_path):
    dataset = load(tmp_path, HEADER + "-,-,tcp,flood\n" + ROWS)
    judged = read_inputs(tmp_path / "t.csv", Schema("label"), fit_encoder([dataset], TableEncoding()), None, "utf-8")
    assert (len(dataset), len(judged), dataset.warnings, judged.warnings) == (5, 5, (), ())


def test_an_unseen_category_is_reported_with_and_without_labels(tmp_path):
    training = load(tmp_path, HEADER + ROWS)
    encoder, path = fit_encoder([training], TableEncoding()), tmp_path / "other.csv"
    path.write_text(HEADER + ROWS.replace("udp", "sctp"))
    tested = Table(label="label").for_model(str(path), encoder, training.label.names).load(0)
    for dataset in (tested, read_inputs(path, Schema("label"), encoder, None, "utf-8")):
        assert "In 2 of 4 rows, the category of column 'proto' ('sctp') is unseen" in dataset.warnings[0]
