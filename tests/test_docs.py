"""The manual's links, and its commands and Python, on made-up files under the names that it uses."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
import yaml

from fedlightning.cli import main
from fedlightning.config.reading import load_config
from tests.datamodules.test_edge_iiotset import write_release
from tests.detection.traffic import polling, spoofed, write
from tests.samples import write_table

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
QUICK = ["--rounds=1", "--local.epochs=1", "--compile=false"]


def blocks(page, *kinds):
    return [text for kind, text in re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.S | re.M) if kind in kinds]


def commands(page):
    lines = (line.removeprefix("python -m ") for block in blocks(page, "sh", "bash") for line in block.splitlines())
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("fedlightning ")]


def anchors(page):
    titles = re.findall(r"^#+ (.*)", re.sub(r"^```.*?^```", "", page.read_text(), flags=re.S | re.M), re.M)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        assert not anchor or anchor in anchors(path), f"{target}#{anchor}"


def test_the_readme_lists_every_page():
    assert set(re.findall(r"\(docs/([\w-]+\.md)", PAGES[0].read_text())) == {page.name for page in PAGES[2:]}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path), monkeypatch.syspath_prepend(ROOT)
    for name in ("configs", "examples"):
        shutil.copytree(ROOT / name, name)
    Path("plant").mkdir(), write(Path("plant/monday.pcap"), polling(100, stations=12))
    write(Path("capture.pcap"), spoofed(300, 0, 20))
    entries = [{"files": "plant/monday.pcap", "label": "benign"}, {"files": "capture.pcap", "label": "syn_flood"}]
    Path("sites.yaml").write_text(yaml.safe_dump({"clients": {"pumps": entries}}))
    Path("flows.csv").write_text(write_table(Path("flows.csv")).read_text().replace("verdict", "attack_type"))
    write_release(Path("data/Edge-IIoTset dataset"))
    return tmp_path


# The engineer's page has a test of its own, with the detector's.
@pytest.mark.parametrize("page", [p for p in PAGES if commands(p) and p.stem != "engineer"], ids=lambda page: page.name)
def test_the_commands_of_a_page_run(page, folder, request, capsys):
    for command in commands(page):
        if "10_gas_final.arff" in command:
            shutil.copy(request.getfixturevalue("real_data") / "tables/scada2014/10_gas_final.arff", folder)
        more = {"fit": QUICK, "sweep": [*QUICK, "--seeds=1"]}.get(command[0], [])
        more = more + ["--data.simulated_episodes=50", "--rounds=12"] * ("plant" in command)
        assert main(command + more) == 0, capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda page: page.name)
def test_the_python_of_a_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for block in blocks(page, "python"):
        names = {"__name__": "__main__"}
        exec(block, names)
        assert len(names) > 2


def test_the_logger_of_the_extending_page_loads(folder):
    (lines,) = blocks(ROOT / "docs" / "extending.md", "yaml")
    Path("run.yaml").write_text(Path("configs/feddynst_edge.yaml").read_text() + lines)
    assert type(load_config("run.yaml", allow_import=["lightning"])[0].loggers[0]).__name__ == "CSVLogger"
