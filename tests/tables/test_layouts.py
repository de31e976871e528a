"""How published data sets are laid out: Zeek logs, workbooks, labels in paths, and known headers."""

import gzip
import zipfile
from xml.sax.saxutils import escape

import pytest

from fedlightning.datamodules.sources.table import Table
from fedlightning.errors import UserError
from fedlightning.tables.encoding import TableEncoding
from fedlightning.tables.recognition import SIGNATURES
from fedlightning.tables.schema import Schema, shipped_schemas
from fedlightning.tables.unlabelled import read_inputs
from tests.samples import fit_encoder
from tests.tables.helpers import cells, load, spelled

ZEEK = """#separator \\x09
#unset_field\t-
#path\thttp
#fields\tduration\tagent\tstatus\ttunnels\tlabel\tnote
#types\tinterval\tstring\tstring\tset[string]\tstring\tstring
1.500\t"odd\t200\t(empty)\tBenign\t-
-\tcurl, 8\t404\t(empty)\tMalicious\t-
#close\t2024-05-01-11-00-00
"""
IOT23 = "".join("   ".join(line.rsplit("\t", 2)) if line.count("\t") > 2 else line for line in ZEEK.splitlines(True))
CIC = " Source Port, Protocol, Flow IAT Mean, CWE Flag Count, Inbound, Label\n"
CIC += "80,6,1,0,0,BENIGN\n53,17,2,0,1,DrDoS_UDP\n54,17,3,1,0,UDP\n55,6,4,1,1,Mine\n"
NSL = "".join(f"{n},tcp,http,SF,{'0,' * 37}{label},{n}\n" for n, label in enumerate(["normal", "smurf", "normal"]))


def fit(dataset):
    return fit_encoder([dataset], TableEncoding())


def write_workbook(path, sheets):
    """The least that makes an Office Open XML workbook."""

    def cell(value):
        if isinstance(value, str):
            return f'<c t="inlineStr"><is><t>{escape(value)}</t></is></c>'
        return f"<c><v>{value}</v></c>"

    relations = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
    with zipfile.ZipFile(path, "w") as book:
        entries = "".join(f'<sheet name="{name}" sheetId="1" r:id="{name}"/>' for name in sheets)
        book.writestr("xl/workbook.xml", f'<workbook xmlns:r="{relations}"><sheets>{entries}</sheets></workbook>')
        links = "".join(
            f'<Relationship Id="{name}" Type="{relations}/worksheet" Target="worksheets/{name}.xml"/>'
            for name in sheets
        )
        book.writestr("xl/_rels/workbook.xml.rels", f"<Relationships>{links}</Relationships>")
        main = f'<Relationship Id="main" Type="{relations}/officeDocument" Target="xl/workbook.xml"/>'
        book.writestr("_rels/.rels", f"<Relationships>{main}</Relationships>")
        for name, rows in sheets.items():
            data = "".join(f"<row>{''.join(map(cell, row))}</row>" for row in rows)
            book.writestr(f"xl/worksheets/{name}.xml", f"<worksheet><sheetData>{data}</sheetData></worksheet>")


@pytest.mark.parametrize(
    "text", [ZEEK, IOT23, ZEEK.replace("\t-", "\tunset"), ZEEK.replace("\t", "|").replace("x09", "x7c")]
)
def test_a_zeek_log_goes_by_its_fields_line(tmp_path, text):
    dataset = load(tmp_path, text * 2, "http.log", drop=["tunnels", "note"])
    assert cells(dataset) == {
        "duration": [1.5, None] * 2,
        "agent": ['"odd', "curl, 8"] * 2,
        "status": ["200", "404"] * 2,
    }
    assert (spelled(dataset.label), dataset.warnings) == (["Benign", "Malicious"] * 2, ())
    assert cells(read_inputs(tmp_path / "http.log", Schema("label"), fit(dataset), None, "utf-8")) == cells(dataset)


def test_two_kinds_of_zeek_log_in_one_file_are_refused(tmp_path):
    with pytest.raises(UserError, match="one kind of Zeek log"):
        load(tmp_path, ZEEK + ZEEK.replace("agent", "host"), "all.log")


def test_a_workbook_with_a_title_row_and_a_sheet_of_notes(tmp_path):
    data = [["", "P1", "", ""], [" FIT101", "LIT101", "MV101", "Normal/Attack"], [0.1, 1234, 2, "Normal"]]
    write_workbook(tmp_path / "t.xlsx", {"Empty": [], "Notes": [["hello"]], "Data": [*data, [1e-7, 5, 1, "A, B"]]})
    (tmp_path / "~$t.xlsx").write_text("open in Excel")
    dataset = Table(str(tmp_path), label="Normal/Attack").load(0)
    assert cells(dataset) == {"FIT101": [0.1, 1e-7], "LIT101": [1234, 5], "MV101": [2, 1]}
    assert spelled(dataset.label) == ["Normal", "A, B"]
    assert "sheet, 'Data'. To read 'Notes'" in dataset.warnings[0]


def test_a_workbook_beside_other_tables_is_passed_over_aloud(tmp_path, caplog):
    (tmp_path / "t.csv").write_text("a,label\n1,x\n")
    write_workbook(tmp_path / "features.xlsx", {"Notes": [["hello"]]})
    assert len(Table(str(tmp_path), label="label").load(0)) == 1
    assert "passed over 'features.xlsx'" in caplog.text


@pytest.fixture
def devices(tmp_path):
    for name in ("bell/benign.csv.gz", "bell/mirai/syn.csv", "camera/benign.csv"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes((gzip.compress if name.endswith("gz") else bytes)(b"Export\na,b\n1,2\n"))
    return tmp_path


@pytest.mark.parametrize(
    ("pattern", "label_from", "client_from", "labels", "clients"),
    [
        ("", "file", "folder", ["benign", "syn", "benign"], ["bell", "bell", "camera"]),
        ("b*/**/*.csv*", "file", "folder", ["benign", "syn"], ["bell", "bell"]),
        ("", "folder", "file", ["bell", "mirai", "camera"], ["bell/benign", "bell/mirai/syn", "camera/benign"]),
    ],
)
def test_classes_and_clients_from_paths(devices, pattern, label_from, client_from, labels, clients):
    table = Table(str(devices / pattern), label_from=label_from, client_from=client_from)
    dataset = table.load(0)
    assert (spelled(dataset.label), spelled(dataset.client), table.names_clients) == (labels, clients, True)
    assert cells(dataset) == {"a": [1] * len(labels), "b": [2] * len(labels)}


def test_files_of_one_name_are_one_class_unless_listed_with_their_folder(devices):
    (devices / "bell" / "gafgyt").mkdir()
    (devices / "bell" / "gafgyt" / "syn.csv").write_text("a,b\n1,2\n")
    settings = {"path": str(devices), "label_from": "file", "client_from": "folder"}
    assert any("several files named 'syn'" in line for line in Table(**settings).load(0).warnings)
    classes = ["benign", "gafgyt/syn", "mirai/syn"]
    assert spelled(Table(**settings, classes=classes).load(0).label) == [*classes, "benign"]


def test_a_schema_without_a_label_groups_file_names(devices):
    (devices / "s.yaml").write_text("classes: {Normal: benign, Flood: syn}")
    dataset = Table(str(devices), str(devices / "s.yaml"), label_from="file").load(0)
    assert spelled(dataset.label) == ["Normal", "Flood", "Normal"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"client_from": "folder"}, "in no folder within"), ({"label": "a"}, "not both")],
)
def test_paths_that_cannot_be_obeyed_are_refused(devices, settings, message):
    with pytest.raises(UserError, match=message):
        Table(str(devices / "bell"), label_from="file", **settings).load(0)


def test_every_shipped_schema_has_a_signature():
    assert sorted({name for name, _ in SIGNATURES}) == shipped_schemas()


@pytest.mark.parametrize("label", [None, "label"])
def test_a_shipped_data_set_is_known_by_its_header(tmp_path, label):
    dataset = load(tmp_path, CIC, label=label)
    assert list(cells(dataset)) == ["Protocol", "Flow IAT Mean", "CWE Flag Count"]
    assert spelled(dataset.label) == ["Benign", "UDP", "UDP", "Mine"]
    assert "has the columns of cicddos2019" in dataset.warnings[0]
    assert "'Source Port', 'Inbound'" in dataset.warnings[0]


@pytest.mark.parametrize("label", [None, "column_42"])
def test_nsl_kdd_is_known_by_its_shape_and_keeps_its_column_numbers(tmp_path, label):
    dataset = load(tmp_path, NSL, label=label, drop=["column_3"])
    assert (len(dataset.features), spelled(dataset.label)) == (40, ["Normal", "DoS", "Normal"])
    assert not {"difficulty", "service"} & set(cells(dataset))
    assert cells(read_inputs(tmp_path / "t.csv", Schema(label or ""), fit(dataset), None, "utf-8")) == cells(dataset)


def test_chosen_columns_are_read_as_they_stand(tmp_path):
    dataset = load(tmp_path, CIC, columns=["Protocol", "Inbound"])
    assert cells(dataset) == {"Protocol": [6, 17, 17, 6], "Inbound": [0, 1, 0, 1]}
    assert dataset.label.names == ("BENIGN", "DrDoS_UDP", "Mine", "UDP")


@pytest.mark.parametrize("columns", [[], ["Protocol", "Inbound"]])
def test_another_file_is_recognised_only_if_the_training_file_was(tmp_path, columns):
    training = load(tmp_path, CIC, columns=columns)
    source = Table(label="label", columns=columns).for_model(
        str(tmp_path / "t.csv"), fit(training), training.label.names
    )
    assert spelled(source.load(0).label) == spelled(training.label)
