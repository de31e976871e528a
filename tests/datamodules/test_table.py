import subprocess
import sys

import numpy as np
import pytest

from fedlightning.datamodules.sources.table import Table
from fedlightning.dataset import Split
from fedlightning.errors import UserError
from fedlightning.tables.encoding import TableEncoding
from tests.samples import fit_encoder
from tests.tables.helpers import cells, load, spelled

TEXT = """src,size,proto,site,label
10.0.0.1,1,6,north,DoS
10.0.0.2,2,17,South,ok
10.0.0.1,3,6,North,dos.
10.0.0.2,4,6,North, DoS
10.0.0.2,5,1,South,ok
"""


def write(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    return str(path)


def test_a_label_is_all_that_a_table_needs(tmp_path):
    dataset = load(tmp_path, TEXT)
    assert list(cells(dataset)) == ["size", "proto", "site"]
    assert (dataset.label.names, dataset.label.codes.tolist()) == (("DoS", "ok"), [0, 1, 0, 0, 1])
    assert (dataset.client.names, dataset.origin.names) == (("all",), ("t.csv",))
    assert (len(set(dataset.group)), set(dataset.length), set(dataset.split)) == (5, {1}, {Split.UNDECIDED})
    assert "'src' (an address)" in dataset.warnings[0]


def test_settings_overrule_the_guesses(tmp_path):
    dataset = load(tmp_path, TEXT, keep=["SRC"], drop=["size"], categorical=["proto"], client_column="Site")
    assert list(cells(dataset)) == ["src", "proto"]
    assert cells(dataset)["proto"] == ["6", "17", "6", "6", "1"]
    assert (spelled(dataset.client), dataset.warnings) == (["North", "South", "North", "North", "South"], ())


def test_numbered_classes_are_in_numeric_order(tmp_path):
    dataset = load(tmp_path, "a,label\n1,10\n1,2.0\n1,2\n1,-\n1,?\n")
    assert (dataset.label.names, dataset.label.codes.tolist()) == (("-", "2", "10"), [2, 1, 1, 0])
    assert dataset.warnings[1].startswith("Only one row has the class '-', '10'")


def test_stray_words_among_numbers_are_missing_and_counted(tmp_path):
    dataset = load(tmp_path, "a,label\n1,x\n2,x\nabout 3,x\nabout 3,x\n")
    assert cells(dataset) == {"a": [1, 2, None, None]}
    assert "2 cell(s) that are no number count as missing ('about 3')" in dataset.warnings[0]


@pytest.mark.parametrize("form", ["{} ms", "${}", "{},5"])
def test_numbers_that_end_up_as_categories_are_pointed_out(tmp_path, form):
    text = "a;label\n" + "".join(f"{form.format(row)};x\n" for row in range(3))
    assert "'a' is read as categories" in load(tmp_path, text, decimal=".").warnings[0]
    assert load(tmp_path, text, decimal=".", categorical=["a"]).warnings == ()


def test_every_dropped_row_is_counted_once(tmp_path):
    dataset = load(tmp_path, TEXT + "0,6,6,,\n0,7,6,,ok\n", drop_classes=["dos"], client_column="site")
    assert (cells(dataset)["size"], dataset.label.names, dataset.client.names) == ([2, 5], ("ok",), ("South",))
    assert dataset.warnings[:3] == (
        "Dropped 1 row(s) with nothing in the label column 'label'",
        "Dropped 3 row(s) of class 'DoS' (data.drop_classes)",
        "Dropped 1 row(s) with nothing in the client column 'site'",
    )


def test_a_schema_maps_labels_and_gives_reasons(tmp_path):
    text = "label: label\nclasses: {Normal: ok, Scan: [], Attack: [dos]}\ndrop: {src: why, size: leaks, sizze: slip}"
    schema = write(tmp_path / "s.yaml", text)
    dataset = load(tmp_path, TEXT, schema=schema, keep=["src"])
    assert (dataset.label.names, dataset.label.codes.tolist()) == (("Normal", "Attack"), [1, 0, 1, 1, 0])
    assert list(cells(dataset)) == ["src", "proto", "site"]
    assert "Left out column 'size': leaks" in dataset.details
    assert "'sizze', which the table lacks" in dataset.warnings[0]
    with pytest.raises(UserError, match=r"t\.csv': 1 row.* unknown label 'worm'"):
        load(tmp_path, TEXT + "0,1,1,a,worm\n", schema=schema)


def test_another_label_leaves_the_schemas_own_out(tmp_path):
    dataset = load(tmp_path, "ts,a,label,type\n1,5,0,normal\n2,6,1,xss\n", schema="toniot", label="label")
    assert (list(cells(dataset)), dataset.label.names) == (["a"], ("0", "1"))


def test_the_water_schema_names_its_numbered_classes(tmp_path):
    text = "@relation w\n@attribute 'time' real\n@attribute 'result' {'0','7'}\n@data\n1.1,7\n1.2,0\n"
    assert spelled(load(tmp_path, text, "w.arff.txt", schema="scada_water").label) == ["Recon", "Normal"]


def test_the_2015_gas_layout_loses_its_clock_and_its_other_labels(tmp_path):
    names = ["length", "setpoint", "time", "'binary result'", "'categorized result'", "'specific result'"]
    text = "@relation gas\n" + "".join(f"@attribute {name} real\n" for name in names) + "@data\n"
    text += "".join(f"{n % 7},?,{1418682163.5 + n},{int(n % 3 > 0)},{n % 3},{n % 6}\n" for n in range(60))
    dataset = load(tmp_path, text, "t.arff", schema="scada_gas", label="categorized result")
    assert (list(cells(dataset)), len(dataset)) == (["length", "setpoint"], 60)


@pytest.mark.parametrize("pattern", ["", "**/*.?sv"])
def test_files_join_by_column_name(tmp_path, pattern):
    write(tmp_path / "a" / "day.csv", "n,w,label\n1,x,p\n")
    write(tmp_path / "b" / "day.tsv", "LABEL\tW\tN\nq\t7\t2\n")
    write(tmp_path / "b" / "._day.tsv", "junk")
    write(tmp_path / "README.txt", "junk")
    dataset = Table(str(tmp_path / pattern), label="label").load(0)
    assert cells(dataset) == {"n": [1, 2], "w": ["x", "7"]}
    assert spelled(dataset.origin) == ["a/day.csv", "b/day.tsv"]


def test_a_test_file_is_held_out_and_decides_nothing(tmp_path):
    write(tmp_path / "train.csv", TEXT)
    rows = "".join(f"ok,word{row},1\n" for row in range(30))
    test = write(tmp_path / "test.csv", "label,size,proto\n" + rows)
    dataset = Table(str(tmp_path), label="label", test_path=test, client_column="site").load(0)
    assert dataset.split.tolist() == [Split.UNDECIDED] * 5 + [Split.GLOBAL_TEST] * 30
    assert cells(dataset)["size"] == [1, 2, 3, 4, 5] + [None] * 30
    assert dataset.client.names == ("North", "South")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("size,site,label\n1,a,ok\n", "lacks the column 'proto'"),
        ("size,proto,site,label\n1,1,a,worm\n", "untrained label 'worm'"),
    ],
)
def test_a_test_file_must_fit(tmp_path, text, message):
    with pytest.raises(UserError, match=rf"test\.csv.*{message}"):
        load(tmp_path, TEXT, test_path=write(tmp_path / "test.csv", text))


def test_another_file_is_read_as_the_model_needs_it(tmp_path):
    source = Table(write(tmp_path / "t.csv", TEXT), label="label", drop=["src"])
    training = source.load(0)
    encoder = fit_encoder([training], TableEncoding())
    # On its own, this file's size would be a row number, its site numbers, and its class "DOS".
    text = "LABEL,new,Site,Proto,Size\nDOS,1,north,6,1\n" + "".join(f"DOS,1,{n},6,{n}\n" for n in range(2, 40))
    other = source.for_model(write(tmp_path / "other.csv", text), encoder, training.label.names).load(0)
    assert other.label.names == ("DoS",)
    np.testing.assert_array_equal(encoder(other)[0], encoder(training)[0])
    more = source.for_model(write(tmp_path / "other.csv", text + "worm,1,1,1,1\n,1,1,1,1"), encoder, ["DoS"]).load(0)
    assert [more.label.names[code] for code in more.label.codes[-3:]] == ["DoS", "worm", ""]
    with pytest.raises(UserError, match="'proto'"):
        source.for_model(write(tmp_path / "other.csv", text.replace("Proto", "p")), encoder, ["DoS"]).load(0)


def test_the_cache_follows_the_file_and_the_schema(tmp_path):
    source = Table(write(tmp_path / "t.csv", TEXT), write(tmp_path / "s.yaml", "label: label"))
    assert source.load(0).x.filename == source.load(1).x.filename
    write(tmp_path / "t.csv", TEXT + "0,9,6,North,ok\n")
    assert source.load(0).x.shape == (6, 3)
    write(tmp_path / "s.yaml", "label: label\ndrop: {size: why}")
    assert source.load(0).x.shape == (6, 2)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"path": None, "schema": "kdd"}, r"--data\.path to .*kddcup\.data_10_percent\.gz.*https://kdd\.ics"),
        ({"path": None, "label": None}, r"--data\.path.*--data\.label"),
        ({"label": None}, r"Set --data\.label"),
        ({"schema": "kdd99"}, "neither a YAML file nor one of"),
        ({"path": "nowhere/*.csv"}, "nothing is at nowhere"),
        ({"test_path": "t.csv"}, "takes every file"),
        ({"keep": ["sise"]}, r"data\.keep names the column 'sise'.*are 'size'"),
        ({"drop": ["nope"]}, r"data\.drop names the column 'nope'"),
        ({"client_column": "plant"}, r"data\.client_column names the column 'plant'"),
        ({"keep": ["size"], "drop": ["Size"]}, "Remove it from one"),
        ({"keep": ["label"]}, "Remove it from one"),
        ({"client_column": "label"}, "Remove it from one"),
        ({"drop": ["size", "proto", "site"]}, "no feature column left.*'src'"),
        ({"drop_classes": ["mitm"]}, "drop_classes names 'mitm'"),
        ({"drop_classes": ["ok", "dos"]}, "No row of t.csv is left"),
        ({"text_encoding": "nope"}, "data.text_encoding"),
    ],
)
def test_a_wrong_setting_is_named(tmp_path, monkeypatch, settings, message):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "t.csv", TEXT)
    with pytest.raises(UserError, match=message):
        Table(**{"path": "t.csv", "label": "label"} | settings).load(0)


def test_limits(tmp_path):
    with pytest.raises(UserError, match="limit is 1,000 classes"):
        load(tmp_path, "a,label\n" + "".join(f"1,{row / 7}\n" for row in range(1_001)))
    with pytest.raises(UserError, match="'a' has 100,001 categories"):
        load(tmp_path, "a,label\n" + "".join(f"{row},x\n" for row in range(100_001)), categorical=["a"])


def test_tables_need_no_torch():
    modules = "fedlightning.datamodules.sources.table, fedlightning.datamodules.partitioners"
    assert (
        subprocess.run([sys.executable, "-c", f"import sys, {modules}; sys.exit('torch' in sys.modules)"]).returncode
        == 0
    )
