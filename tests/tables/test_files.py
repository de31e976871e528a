import csv
import datetime
import gzip
import io

import lz4.frame
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedlightning.errors import UserError
from tests.tables.helpers import cells, load, spelled

PLAIN = "size,proto,label\n1.5,tcp,ok\n2,udp,bad\n1200,tcp,ok\n4,raw ip,bad\n"
CELLS = {"size": [1.5, 2, 1200, 4], "proto": ["tcp", "udp", "tcp", "raw ip"]}
LABELS = ["ok", "bad", "ok", "bad"]
HEADER, BODY = PLAIN.split("\n", 1)
ARFF = """% a comment
@RELATION 'a b'
@attribute 'size' real
@Attribute proto {tcp,udp,'raw ip'}
@attribute "label"{ok,bad}
@data

1.5,tcp,ok
% a, comment, too
2, udp, 'bad'
1200,tcp,ok
4, 'raw ip',bad
"""


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        (PLAIN, None),
        ("\ufeff" + PLAIN.replace("\n", "\r\n"), None),
        (PLAIN.replace("\n", "\r").rstrip(), None),
        (PLAIN.replace(",", "\t"), None),
        (PLAIN.replace(",", "|"), None),
        (PLAIN.replace(",", " , "), None),
        (PLAIN.replace("\n", ",\n"), None),
        (HEADER + ",\n" + BODY, None),
        (HEADER + "\n" + BODY.replace("\n", ",\n"), None),
        ("\n\n" + PLAIN.replace("ok\n", "ok\n\n  \n,,\n"), None),
        (PLAIN.replace("label", " LABEL ").replace("1200", '"1,200"'), None),
        (PLAIN.replace(",", ";").replace("1.5", "1,5").replace("1200", "1.200"), "decimal comma"),
        ('Export\n\nlabel,,\n"two\nlines",,\n' + PLAIN, "skipped 3 line(s) above the table"),
        ("sep=;\n" + PLAIN.replace(",", ";"), "skipped 1 line(s)"),
        (PLAIN.replace("1200", HEADER + "\n1200"), "1 row(s) that repeat the header"),
        (PLAIN + "7,tc", "dropped 1 line(s) without 3 fields, first line 6: '7,tc'"),
        (PLAIN + "1207.5,,\n", "Dropped 1 row(s) with nothing in the label column"),
        (ARFF, None),
        (ARFF.replace("'", '"').replace("\n", " \r\n"), None),
        (ARFF + "1,2", "first line 13"),
    ],
)
def test_forms_of_one_table(tmp_path, text, warning):
    dataset = load(tmp_path, text, "t.txt")
    assert (cells(dataset), spelled(dataset.label)) == (CELLS, LABELS)
    assert [warning in line for line in dataset.warnings] == ([True] if warning else [])


@pytest.mark.parametrize("suffix", ["gz", "GZ", "bz2", "xz", "zst", "zip"])
def test_compressed_files(tmp_path, suffix):
    pd.read_csv(io.StringIO(PLAIN)).to_csv(tmp_path / f"made.csv.{suffix.lower()}", index=False)
    assert cells(load(tmp_path, (tmp_path / f"made.csv.{suffix.lower()}").read_bytes(), f"t.csv.{suffix}")) == CELLS


def test_lz4_and_other_encodings(tmp_path):
    assert (
        cells(load(tmp_path, lz4.frame.compress(PLAIN.encode("utf-16")), "t.csv.lz4", text_encoding="utf-16")) == CELLS
    )


def test_parquet_types(tmp_path):
    table = {
        "small": pa.array([0.1, None, float("inf")], pa.float32()),
        "exact": [0.1 + 0.2, 1e300, float("nan")],
        "flag": [True, False, None],
        "when": [datetime.datetime(2024, 1, day) for day in (1, 2, 3)],
        "nested": [[1], [2], []],
        "label": pa.array(["a", "b", "a"]).dictionary_encode(),
    }
    pyarrow.parquet.write_table(pa.table(table), stream := io.BytesIO(), row_group_size=2)
    dataset = load(tmp_path, stream.getvalue(), "t.parquet")
    assert cells(dataset) == {
        "small": [0.1, None, float("inf")],
        "exact": [0.1 + 0.2, 1e300, None],
        "flag": [1, 0, None],
    }
    assert "'nested'" in dataset.warnings[0]
    assert "'when' (a timestamp)" in dataset.warnings[-1]


def test_empty_parquet(tmp_path):
    pyarrow.parquet.write_table(pa.table({"a": [1], "label": ["x"]}).slice(0, 0), stream := io.BytesIO())
    with pytest.raises(UserError, match="no rows"):
        load(tmp_path, stream.getvalue(), "t.parquet")


def test_arff_nominal_numbers_are_categories(tmp_path):
    text = (
        "@relation r\n@attribute code {1,2}\n@attribute s string\n@attribute label {a}\n@data\n1,'it\\'s, so',a\n?,x,a"
    )
    assert cells(load(tmp_path, text, "t.arff")) == {"code": ["1", None], "s": ["it's, so", "x"]}


def test_columns_without_a_header_are_numbered(tmp_path):
    assert cells(load(tmp_path, BODY, label="column_3")) == {"column_1": CELLS["size"], "column_2": CELLS["proto"]}


@pytest.mark.parametrize("text", [BODY, PLAIN, "Report,,\n\n" + BODY, BODY.replace("\n", ",\n")])
def test_a_schema_names_the_columns_without_a_header(tmp_path, text):
    (tmp_path / "s.yaml").write_text("label: label\ncolumns: [size, proto, label]")
    assert cells(load(tmp_path, text, schema=str(tmp_path / "s.yaml"))) == CELLS
    with pytest.raises(UserError, match="4 columns and no header, but the schema lists 3"):
        load(tmp_path, BODY.replace("\n", ",21\n"), schema=str(tmp_path / "s.yaml"))


def test_an_underscore_is_a_blank_in_names(tmp_path):
    dataset = load(tmp_path, "a,Attack Type\n1,port scan\n2,Port_Scan\n3,port scan\n", label="attack_type")
    assert dataset.label.names == ("port scan",)


def test_repeated_names_are_numbered(tmp_path):
    assert cells(load(tmp_path, "a, A,label\n1,2,x\n")) == {"a": [1], "A.1": [2]}


@given(
    st.lists(st.tuples(st.integers(-(10**15), 10**15), st.from_regex(r'w[a-c,;|"]{0,3}w', fullmatch=True)), min_size=1),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]),
)
def test_reads_what_the_csv_module_writes(tmp_path_factory, records, separator, quoting):
    writer = csv.writer(stream := io.StringIO(), delimiter=separator, quoting=quoting)
    writer.writerows([("n", "w", "label"), *((*record, "x") for record in records)])
    dataset = load(tmp_path_factory.mktemp("csv"), stream.getvalue(), keep=["n", "w"])
    assert list(zip(*cells(dataset).values(), strict=True)) == records


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", "", "is empty"),
        ("t.csv", HEADER, "no rows"),
        ("t.csv", PLAIN.replace(",", " "), "no columns divided by"),
        ("t.csv", PLAIN.replace("label", "lable"), "no column 'label'. Set data.label to one of 'lable', 'size'"),
        ("t.csv", BODY, "column_1 to column_3"),
        ("t.csv", PLAIN + "1,5,tcp,ok\n" * 4, "4 line.s. without 3 fields, first line 6"),
        ("t.csv", PLAIN.replace("udp", '"udp').replace("raw ip", 'raw ip"'), "runs over whole rows"),
        ("t.csv", PLAIN.replace("udp", '"udp') + BODY, "line.s. without 3 fields, first line 3"),
        ("t.csv", PLAIN.replace("udp", "é").encode("cp1252"), "data.text_encoding"),
        pytest.param("t.csv", "1," * 100_000 + "label\n", "limit is 2,000", id="wide"),
        pytest.param("t.csv.gz", gzip.compress(PLAIN.encode())[:-9], "cannot be read", id="cut-off"),
        *[(f"t.csv.{suffix}", PLAIN, "cannot be read") for suffix in ("gz", "bz2", "xz", "zst", "lz4", "zip")],
        ("t.parquet", PLAIN, "as Parquet"),
        ("t.xlsx", "PK", "as a workbook"),
        ("t.xls", PLAIN, r"\.xls file"),
        ("t.arff", ARFF.split("@data")[0], "@data"),
        ("t.arff", ARFF + "{0 1}\n", "sparse"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, name, content, message):
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        load(tmp_path, content, name)
