"""Inputs at and beyond the stated limits, under caps on memory and processor time; and degenerate data."""

import gzip
import resource
import struct
import subprocess
import sys

import numpy as np
import pytest

import fedlightning
from benchmarks.captures import write_capture
from benchmarks.detect import flood_in_one_slot
from fedlightning.cli import main
from tests.detection.traffic import polling, write
from tests.samples import write_table
from tests.test_commands import SMALL, TABLE, flags
from tests.traffic import wire

FIT = ["fit", "--config=rbtnet_table", "--model=MLP", "--data.label=y", "--rounds=1", "--local.epochs=1", "--devices=1"]


def capped(*arguments, cwd):
    """The exit status and all output, with 3 GiB and 200 s of a processor."""

    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (3 * 2**30,) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (200, 200))

    command = [sys.executable, "-m", "fedlightning", *arguments]
    done = subprocess.run(command, cwd=cwd, preexec_fn=cap, capture_output=True, text=True)
    assert "Traceback" not in done.stderr
    return done.returncode, done.stdout + done.stderr


def huge_record(path):
    path.write_bytes(wire.pcap(wire.spaced([wire.frame()])) + struct.pack("<IIII", 1, 0, 2**32 - 1, 2**32 - 1))


def deep_tunnel(path):
    frame = wire.frame()
    for _ in range(1000):
        frame = wire.frame(wire.vxlan(frame))
    path.write_bytes(wire.pcap(wire.spaced([frame] * 200)))


def packed_zeros(path):
    path.write_bytes(gzip.compress(wire.pcap([])) + gzip.compress(bytes(2**24)) * 16)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "words"),
    [(huge_record, "after 1 whole packets"), (deep_tunnel, "200 tunnel_too_deep"), (packed_zeros, "0 used")],
)
def test_a_capture_beyond_a_limit(tmp_path, make, words):
    make(tmp_path / "a.pcap")
    status, output = capped("inspect", "a.pcap", cwd=tmp_path)
    assert (status, words in output) == (0, True), output


@pytest.mark.slow
def test_three_times_the_flows_that_a_slot_holds(tmp_path):
    write_capture(tmp_path / "a.pcap", flood_in_one_slot, 3 * 2**20)
    (tmp_path / "sites.yaml").write_text("clients: {a: [{files: a.pcap, label: flood}]}")
    status, output = capped("prepare", "--config=feddynst_sites", "--data.path=sites.yaml", cwd=tmp_path)
    assert (status, "2,097,152 too_many_flows" in output) == (0, True), output


def table_of(path, rows, columns, **more):
    rng = np.random.default_rng(0)
    cells = {f"c{n}": rng.integers(9, size=rows) for n in range(columns)} | {"y": rng.choice(["a", "b"], rows)} | more
    path.write_text("\n".join(",".join(map(str, row)) for row in [cells, *zip(*cells.values(), strict=True)]))


def names(distinct, rows):
    return [f"n{row % distinct}" for row in range(rows)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rows", "columns", "more", "options", "status", "words"),
    [
        (300, 1999, {}, [], 0, "global test"),
        (30, 50_000, {}, [], 2, "2,000"),
        (300_000, 2, {"kind": 100_000}, [], 0, "global test"),
        (600_000, 2, {"kind": 200_000}, ["--data.keep=[kind]"], 2, "100,000"),
        (30_000, 2, {"y": 3000}, [], 2, "1,000"),
        (300_000, 2, {}, ["--partition.clients=100000", "--participation=0.001"], 0, "more clients"),
        (300_000, 2, {}, ["--partition.clients=100001"], 2, "100,000 clients at most"),
    ],
    ids=["columns", "more columns", "categories", "more categories", "more classes", "clients", "more clients"],
)
def test_a_table_at_or_beyond_a_limit(tmp_path, rows, columns, more, options, status, words):
    table_of(tmp_path / "a.csv", rows, columns, **{name: names(count, rows) for name, count in more.items()})
    found, output = capped(*FIT, "--data.path=a.csv", *options, cwd=tmp_path)
    assert (found, words in output) == (status, True), output


@pytest.mark.parametrize("model", ["RBTNet", "MLP"])
def test_clients_of_one_sample_and_of_one_class_train_on_more_devices_than_clients(tmp_path, model):
    head, *rows = write_table(tmp_path / "a.csv").read_text().splitlines()
    sites = ["lone", *("calm" if row.endswith("Normal") and n % 2 else "rest" for n, row in enumerate(rows[1:]))]
    (tmp_path / "a.csv").write_text("\n".join(map(",".join, zip([head, *rows], ["site", *sites], strict=True))))
    data = {"data.path": tmp_path / "a.csv", "data.label": "verdict", "data.client_column": "site", "partition": None}
    settings = SMALL | data | {"model": model, "participation": 1, "rounds": 2, "devices": 4, "finetune.epochs": 1}
    run = fedlightning.fit(TABLE, settings, out=tmp_path / "run")
    assert sorted(run["history"][-1]["clients"]) == ["calm", "lone", "rest"]
    assert (run["clients"]["lone"]["accuracy"], run["clients"]["calm"]["auc"]) == (None, None)


@pytest.mark.parametrize(
    ("config", "settings", "words"),
    [
        ("rbtnet_table", {"data.path": "empty.csv", "data.label": "y"}, "empty.csv"),
        ("feddynst_sites", {"data.path": "empty.yaml"}, "empty.yaml"),
        ("feddynst_sites", {"data.path": "of_empty.yaml"}, "empty.pcap"),
        ("feddynst_sites", {"data.path": "calm.yaml"}, "--config plant"),
        ("empty.yaml", {}, "empty.yaml must hold settings"),
        ("feddynst_edge", {"accelerator": "cuda", "devices": 99}, "--"),
        ("feddynst_edge", {"accelerator": "tpu"}, "accelerator"),
    ],
)
def test_degenerate_input_is_refused_in_words(tmp_path, monkeypatch, capsys, config, settings, words):
    monkeypatch.chdir(tmp_path)
    for kind in ("csv", "yaml", "pcap"):
        (tmp_path / f"empty.{kind}").touch()
    write(tmp_path / "calm.pcap", polling(60))
    for name, capture in {"of_empty": "empty", "calm": "calm"}.items():
        (tmp_path / f"{name}.yaml").write_text(f"clients: {{a: [{{files: {capture}.pcap, label: benign}}]}}")
    assert main(["fit", f"--config={config}", *flags(settings)]) == 2
    assert words in capsys.readouterr().err
    assert not (tmp_path / "logs").exists()
