from collections import Counter

import pytest

from fedlightning.datamodules.sources.sites import SitesFile
from fedlightning.errors import UserError
from fedlightning.traffic.windows.extract import Caps
from tests.traffic import wire
from tests.traffic.wire import A, B, C, frame


@pytest.fixture
def load(tmp_path):
    """Loads a sites file's text, beside two files of one Modbus connection and one that adds a flood of three flows."""
    folder = tmp_path / "site [1]"
    folder.mkdir()
    poll = [frame(), frame(wire.tcp(502, 40000), src=B, dst=A)]
    records = wire.spaced([*poll, *poll, *poll, *(frame(wire.udp(port, 53), src=C) for port in (1, 2, 3))])
    for name, part in {"quiet1.pcap": records[:2], "quiet2.pcap": records[2:4], "drill[1].pcap": records[4:]}.items():
        (folder / name).write_bytes(wire.pcap(part))

    def load(text, encoding="utf-8", **settings):
        (folder / "sites.yaml").write_bytes(text.encode(encoding))
        return SitesFile(str(folder / "sites.yaml"), **settings).load(seed=0)

    return load


def counts(dataset):
    pairs = zip(dataset.client.codes, dataset.label.codes, strict=True)
    return Counter((dataset.client.names[client], dataset.label.names[label]) for client, label in pairs)


def with_rule(rule):
    return f"clients:\n  a:\n    - files: drill*\n      label: benign\n      rules:\n        - {rule}\n"


SITES = """\
clients:
  007:
    - {files: quiet*.pcap, label: Benign}
  no:
    - files: drill[1].pcap
      label: BENIGN
      rules:
        - {label: Überlast, protocol: UDP}
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_clients_keep_their_names_and_order(load, encoding):
    dataset = load(SITES.replace("\n", "\r\n"), encoding)
    assert counts(dataset) == {("007", "benign"): 2, ("no", "benign"): 1, ("no", "Überlast"): 3}
    assert dataset.client.names == ("007", "no")
    assert dataset.origin.names == ("quiet1.pcap", "quiet2.pcap", "drill[1].pcap")
    assert "drill[1].pcap: rule 1 (Überlast, protocol udp): 3 packets" in dataset.details
    assert dataset.warnings == ()


def test_caps_apply(load):
    assert counts(load(SITES, caps=Caps(attack=2)))["no", "Überlast"] == 2


def test_rotated_files_are_one_capture(load):
    dataset = load("clients: {a: [{files: [quiet2.pcap, quiet1.pcap], label: benign, rotated: true}]}")
    assert dataset.length.tolist() == [4]


@pytest.mark.parametrize(
    "conditions",
    [
        f"from: {C}",
        "from: [192.0.2.1, 10.0.1.0/24, '2001:db8::/32']",
        f"between: [{B}, 10.0.1.0/255.255.255.0]",
        f"to: {B}, port: '53'",
        "protocol: 17",
        "start: 2023-11-14T22:13:20.012Z",
        "start: 2023-11-14 23:13:20.011+01:00, end: '2023-11-14T19:14:00-0300'",
    ],
)
def test_ways_to_name_the_flood(load, conditions):
    assert counts(load(with_rule(f"{{label: flood, {conditions}}}"))) == {("a", "benign"): 1, ("a", "flood"): 3}


def test_a_rule_needs_to_match_in_one_of_its_files_only(load):
    dataset = load("clients: {a: [{files: '*.pcap', label: benign, rules: [{label: ignore, port: 53}]}]}")
    assert counts(dataset) == {("a", "benign"): 3}


def test_anchors_and_merges(load):
    dataset = load("clients:\n a: [&base {files: quiet1.pcap, label: benign}]\n b: [{<<: *base, files: quiet2.pcap}]")
    assert counts(dataset) == {("a", "benign"): 1, ("b", "benign"): 1}


def test_what_is_legal_but_doubtful_is_pointed_out(load):
    dataset = load("clients: {a: [{files: quiet1.pcap, label: Normal}], b: [{files: ./quiet1.pcap, label: begnin}]}")
    assert [line.split(".yaml: ")[1] for line in dataset.warnings] == [
        "the label 'Normal' counts as an attack type. Only `benign` and `ignore` do not.",
        "the label 'begnin' counts as an attack type. Only `benign` and `ignore` do not.",
        "clients 'a' and 'b' both read quiet1.pcap.",
    ]


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ("{label: x, form: 10.0.0.1}", "unknown key 'form'. Did you mean `from`?"),
        ("{port: 53}", "lacks `label`"),
        ("{label: x, port: 53, port: 54}", "has 'port' already"),
        ("{label: x, from: }", "`from` is empty"),
        ("{label: x, from: plc}", "`from` has 'plc'"),
        ("{label: x, from: 167772161}", "`from` has '167772161'"),
        ("{label: x, to: 10.0.0.2/24}", "the host 10.0.0.2 or the network 10.0.0.0/24"),
        ("{label: x, between: [10.0.0.2]}", "wants two"),
        ("{label: x, protocol: modbus}", "Give icmp, igmp, tcp, udp"),
        ("{label: x, port: 65536}", "from 0 to 65535"),
        ("{label: x, port: [53, 54]}", "a single value"),
        ("{label: x, start: 2023-11-14T22:13:20}", "has no time zone"),
        ("{label: x, start: 2023-11-14}", "has no time zone"),
        ("{label: x, end: 14/11/2023 22:13}", "ISO 8601"),
        ("{label: x, start: 2023-11-15T00:00Z, end: 2023-11-14T00:00Z}", "not after"),
        ('{label: "\\e[2J"}', "control character"),
        ("flood", "wants `key: value` pairs"),
        ("{label: x, to: 10.9.9.9}", "(x, to 10.9.9.9) matches no packet"),
        ("{label: x, port: 54}", f"{C} > {B} (3)"),
    ],
)
def test_a_wrong_rule_is_named_with_its_line(load, rule, message):
    with pytest.raises(UserError, match=r"sites\.yaml, line 6: ") as error:
        load(with_rule(rule))
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("clients: {}", "`clients` is empty"),
        ("client: {}", "Did you mean `clients`?"),
        ("clients:\n\ta: 1", "is not YAML"),
        ("clients: {a: [{files: *.pcap, label: benign}]}", "quote a glob"),
        ("clients: &loop {<<: *loop}", "is not YAML"),
        ("clients: {a: []}", "client 'a' is empty"),
        ("clients:\n  1: []\n  '1': []", "has '1' already, on line 2"),
        ("clients: {a: [{files: quiet1.pcap}]}", "lacks `label`"),
        ("clients: {a: [{files: quiet1.pcap, label: benign, rotated: maybe}]}", "true or false"),
        ("clients: {a: [{files: new/*.cap, label: benign}]}", "holds: drill[1].pcap, quiet1.pcap, quiet2.pcap"),
        ("clients: {a: [{files: ., label: benign}]}", "is a folder"),
        ("clients: {a: [{files: '*', label: benign}]}", "sites.yaml is not a pcap"),
        ("clients: {a: [{files: q*, label: benign}, {files: quiet1.pcap, label: x}]}", "has quiet1.pcap already"),
        ("clients: {a: [{files: quiet1.pcap, label: ignore}]}", "client 'a' has no windows"),
        (with_rule("{label: x}\n        - {label: y, port: 53}"), "an earlier rule"),
    ],
)
def test_a_wrong_file_is_explained(load, text, message):
    with pytest.raises(UserError, match=r"sites\.yaml") as error:
        load(text)
    assert message in str(error.value)


def test_a_wrong_path_says_what_is_wanted(tmp_path):
    (tmp_path / "a.pcap").write_bytes(wire.pcap([(wire.T0, frame())]))
    for path in None, tmp_path, tmp_path / "gone.yaml", tmp_path / "a.pcap":
        with pytest.raises(UserError, match="sites file"):
            SitesFile(path and str(path)).load(seed=0)


def test_the_public_sites(real_data):
    dataset = SitesFile(str(real_data / "captures" / "sites.yaml")).load(seed=0)
    assert dataset.client.names == ("plc-testbed", "office", "plant", "scada-lab")
    details = "\n".join(dataset.details)
    # The counts that the sites file gives in its comments.
    assert "protocol icmp): 12,000 packets" in details
    assert "(syn_flood, to 172.27.224.250): 1,615 packets" in details
    assert "and 172.27.224.250): 1,972 packets" in details
    assert "SynFlood.pcap: 26,316 packets = 13,158 used + 13,158 skipped (13,158 duplicate)" in details
    assert counts(dataset)["plc-testbed", "icmp_flood"] == 500
    assert any("synflood.spoofed.pcap is one-way" in line for line in dataset.warnings)
