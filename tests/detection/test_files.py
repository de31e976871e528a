"""Which files are read, and which may be written."""

import gzip
import os
import shutil
import subprocess
import sys

import pytest

import fedlightning
from fedlightning.errors import UserError
from fedlightning.traffic.capture.finding import find_captures
from fedlightning.traffic.capture.listing import csv_rows
from fedlightning.traffic.windows.sites_file import read_sites_file
from tests.detection.traffic import as_bytes, polling, spoofed, write

pytestmark = pytest.mark.xdist_group("detector")


@pytest.fixture
def ring(tmp_path):
    """As `tcpdump -C` leaves it. Each file has six packets."""
    for start, name in enumerate(("cap.pcap", "cap.pcap1", "cap.pcap10", "other.pcap1")):
        write(tmp_path / name, polling(1, start=start))
    (tmp_path / "cap.pcap2.gz").write_bytes(gzip.compress(as_bytes(polling(1, start=9))))
    return tmp_path


def names(files):
    return sorted(file.name for file in files)


def sites(folder, entries):
    (folder / "sites.yaml").write_text(f"clients: {{a: [{entries}]}}")
    return [names(capture.files) for entry in read_sites_file(folder / "sites.yaml") for capture in entry.captures]


def test_a_folders_subfolders_are_read_once_and_other_files_are_named(detector, tmp_path, caplog):
    (tmp_path / "may" / "2").mkdir(parents=True)
    write(tmp_path / "a.pcap", polling(10))
    write(tmp_path / "may" / "2" / "b", spoofed(600, 25, 1))
    write(tmp_path / ".b.partial", spoofed(600, 25, 1))
    (tmp_path / "may" / "loop").symlink_to(tmp_path)
    (tmp_path / "may" / "same.pcap").symlink_to(tmp_path / "a.pcap")
    (tmp_path / "may" / "notes.txt").write_text("no capture")
    assert [alert["packets"] for alert in fedlightning.detect(detector, [tmp_path])] == [600, 600]
    assert "notes.txt" in caplog.text and ".b.partial" in caplog.text
    assert [summary.packets for summary in fedlightning.inspect([tmp_path])] == [660]


def test_a_rotation_takes_its_numbered_files_along(ring, caplog):
    whole = ["cap.pcap", "cap.pcap1", "cap.pcap10", "cap.pcap2.gz"]
    assert [names(capture.files) for capture in find_captures([ring / "cap.pcap"], rotated=True)] == [whole]
    assert fedlightning.inspect([ring / "cap.pcap", ring / "cap.pcap1"], rotated=True)[0].packets == 24
    assert names(find_captures([ring / "cap.pcap1"], rotated=True)[0].files) == ["cap.pcap1"]
    assert sites(ring, '{files: "*.pcap", label: benign, rotated: true}') == [whole]
    listed_apart = sites(ring, '{files: "*.pcap", label: benign, rotated: true}, {files: cap.pcap10, label: syn}')
    assert listed_apart == [["cap.pcap", "cap.pcap1", "cap.pcap2.gz"], ["cap.pcap10"]]
    assert "not read" not in caplog.text


def test_without_rotated_the_numbered_files_are_named(ring, caplog):
    assert names(find_captures([ring / "cap.pcap"], rotated=False)[0].files) == ["cap.pcap"]
    assert sites(ring, '{files: "*.pcap", label: benign}') == [["cap.pcap"]]
    assert caplog.text.count("cap.pcap2.gz") == 2 and "--rotated" in caplog.text and "rotated: true" in caplog.text


def test_a_sites_file_refuses_to_pass_over_a_subfolder(tmp_path):
    (tmp_path / "normal" / "june").mkdir(parents=True)
    write(tmp_path / "normal" / "a.pcap", polling(1))
    write(tmp_path / "normal" / "june" / "b.pcap", polling(1))
    with pytest.raises(UserError, match=r"line 1: .*b\.pcap.*normal/\*\*/\*"):
        sites(tmp_path, '{files: "normal/*", label: benign}')
    both = [["a.pcap"], ["b.pcap"]]
    assert sites(tmp_path, '{files: "normal/**/*", label: benign}') == both
    assert sites(tmp_path, '{files: "normal/*", label: benign}, {files: "normal/june/*", label: syn}') == both


def test_scores_replace_earlier_scores_and_nothing_else(detector, tmp_path):
    copy, capture = shutil.copytree(detector, tmp_path / "copy"), write(tmp_path / "a.pcap", polling(5))
    (tmp_path / "soft").symlink_to(capture)
    os.link(copy / "model.onnx", tmp_path / "hard")
    (tmp_path / "monday.csv").write_text("level,kind\n1,tcp\n")  # as in: --scores *.csv
    for target in (capture, copy / "detector.json", *(tmp_path / name for name in ("soft", "hard", "monday.csv"))):
        before = target.read_bytes()
        with pytest.raises(UserError, match="is not overwritten"):
            list(fedlightning.detect(copy, [capture], scores=target))
        assert target.read_bytes() == before
    for _ in range(2):
        list(fedlightning.detect(copy, [capture], scores=tmp_path / "scores.csv"))
        assert len((tmp_path / "scores.csv").read_text().splitlines()) == 4


def test_earlier_scores_that_are_an_input_are_kept_also_on_standard_input(tmp_path):
    path = tmp_path / "scores.csv"
    path.write_text("row,score,attack,class,file\n")
    with pytest.raises(UserError, match="is an input"), csv_rows(path, ["row"], [path], "--scores"):
        pass
    saved = os.dup(0)
    try:
        with path.open() as file:
            os.dup2(file.fileno(), 0)
        with pytest.raises(UserError, match="is an input"), csv_rows(path, ["row"], [], "--scores"):
            pass
    finally:
        os.dup2(saved, 0)
        os.close(saved)


def test_importing_the_package_switches_onnxruntimes_telemetry_off():
    code = "import os, fedlightning; print(os.environ['ORT_DISABLE_TELEMETRY'])"
    environment = os.environ | {"ORT_DISABLE_TELEMETRY": "0"}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment, text=True) == "1\n"
