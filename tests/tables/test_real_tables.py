"""The public tables, against their published counts and against pandas and SciPy."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest
from scipy.io import arff

from fedlightning.datamodules.sources.table import Table
from fedlightning.dataset import Split
from fedlightning.tables.encoding import TableEncoding
from tests.samples import fit_encoder
from tests.tables.helpers import spelled


@pytest.fixture
def tables(real_data):
    return real_data / "tables"


def names(dataset):
    return [feature.name for feature in dataset.features]


def column(dataset, name):
    return dataset.x[:, names(dataset).index(name)]


def test_kdd(tables):
    folder = tables / "kddcup99"
    dataset = Table(str(folder / "kddcup.data_10_percent.gz"), "kdd", test_path=str(folder / "corrected.gz")).load(0)
    training, test = dataset[dataset.split == Split.UNDECIDED], dataset[dataset.split == Split.GLOBAL_TEST]
    assert Counter(spelled(training.label)) == {"DoS": 391458, "Normal": 97278, "Probe": 4107, "R2L": 1126, "U2R": 52}
    assert names(dataset) == [line.split(":")[0] for line in (folder / "kddcup.names").read_text().splitlines()[1:]]
    assert (len(test), dataset.warnings) == (311029, ())
    encoder = fit_encoder([training], TableEncoding(categories="code"))
    assert encoder.shape == (41 - 2,)  # two columns are constant
    assert np.isfinite(encoder(test)).all()


def test_nsl_kdd_loses_its_difficulty(tables):
    dataset = Table(str(tables / "nsl_kdd" / "*.txt.gz"), "nsl_kdd").load(0)
    assert (dataset.x.shape, dataset.warnings) == ((125973 + 22544, 41), ())
    assert "difficulty" not in names(dataset)
    assert dataset.label.names == ("Normal", "DoS", "Probe", "R2L", "U2R")


@pytest.mark.parametrize("settings", [{"schema": "scada_gas"}, {"label": "result"}])
def test_gas_keeps_every_value(tables, settings):
    path = tables / "scada2014" / "10_gas_final.arff"
    expected = pd.DataFrame(arff.loadarff(path)[0])
    dataset = Table(str(path), **settings).load(0)
    np.testing.assert_array_equal(dataset.label.codes, expected.pop("result").astype(int))
    np.testing.assert_array_equal(dataset.x, expected)
    assert column(dataset, "measurement").min() < -6e37
    assert np.abs(fit_encoder([dataset], TableEncoding())(dataset)).max() <= 10


def test_toniot_keeps_ports_and_no_address(tables):
    path = tables / "ton_iot" / "train_test_network.csv.gz"
    expected = pd.read_csv(path, usecols=["src_port", "src_bytes", "service", "type"]).query("type != 'mitm'")
    dataset = Table(str(path), "toniot", drop_classes=["mitm"]).load(0)
    assert spelled(dataset.label) == list(expected["type"])
    assert dataset.warnings == ("Dropped 1,043 row(s) of class 'mitm' (data.drop_classes)",)
    for name in ("src_port", "src_bytes"):
        np.testing.assert_array_equal(column(dataset, name), expected[name])
    np.testing.assert_array_equal(np.isnan(column(dataset, "service")), expected["service"] == "-")
    assert "label" not in names(dataset)
    assert not any("192.168." in category for feature in dataset.features for category in feature.categories)


def test_edge_iiotset_reads_hex_and_one_zero(tables):
    dataset = Table(str(tables / "edge_iiotset"), "edge_iiotset").load(0)
    assert Counter(spelled(dataset.label)) == {"MITM": 1229, "Fingerprinting": 1001}
    assert (dataset.x.shape[1], dataset.warnings) == (63 - 2 - 15, ())
    assert column(dataset, "icmp.checksum")[1229] == 0x2EA2
    assert {feature.kind for feature in dataset.features} == {"log"}  # though both 0 and 0.0 occur


def test_cicddos2019_joins_both_releases_and_both_days(tables):
    folder = tables / "cicddos2019"
    dataset = Table(str(folder), "cicddos2019").load(0)
    parquet_rows = sum(len(pd.read_parquet(path, columns=["Label"])) for path in folder.glob("parquet/*"))
    csv_rows = sum(path.read_text().count("\n") - 1 for path in folder.glob("csv_heads/*"))
    assert dataset.x.shape == (parquet_rows + csv_rows, 77)
    assert ["dropped 1 line(s)" in line for line in dataset.warnings] == [True] * 9  # each head ends mid-line
    assert [name for name in dataset.label.names if "UDP" in name] == ["UDP", "UDPLag"]
    assert np.isinf(column(dataset, "Flow Packets/s")).any()
    assert np.isfinite(fit_encoder([dataset], TableEncoding("rank"))(dataset)).all()


@pytest.mark.parametrize(
    ("path", "schema"),
    [
        ("nsl_kdd/KDDTest+.txt.gz", "nsl_kdd"),
        ("scada2014", "scada_gas"),
        ("ton_iot", "toniot"),
        ("edge_iiotset", "edge_iiotset"),
        ("cicddos2019/csv_heads/Syn.csv", "cicddos2019"),
        ("cicddos2019/parquet/Syn-testing.parquet", "cicddos2019"),
    ],
)
def test_a_path_alone_reads_as_with_the_schema(tables, path, schema):
    dataset, expected = Table(str(tables / path)).load(0), Table(str(tables / path), schema).load(0)
    assert (dataset.features, dataset.label.names) == (expected.features, expected.label.names)
    np.testing.assert_array_equal(dataset.x, expected.x)
    assert f"has the columns of {schema}" in dataset.warnings[0]


@pytest.mark.parametrize(
    ("path", "label", "features", "left_out"),
    [
        ("kddcup99/corrected.gz", "column_42", 41, []),
        ("nsl_kdd/KDDTest+.txt.gz", "column_42", 42, []),
        ("ton_iot", "type", 40, ["src_ip", "dst_ip", "label"]),
        ("edge_iiotset", "attack_type", 56, ["frame.time", "ip.src_host", "arp.src.proto_ipv4"]),
        ("cicddos2019/csv_heads", "label", 82, ["Unnamed: 0", "Flow ID", "Source IP", "Destination IP", "Timestamp"]),
        ("cicddos2019/parquet", "label", 77, []),
    ],
)
def test_the_guesses_alone(tables, tmp_path, path, label, features, left_out):
    (tmp_path / "s.yaml").write_text(f"label: {label}")
    dataset = Table(str(tables / path), str(tmp_path / "s.yaml")).load(0)
    assert len(dataset.features) == features
    assert all(f"'{name}' (" in " ".join(dataset.warnings) for name in left_out)
