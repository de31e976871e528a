"""The package as pip installs it, used from another folder."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from fedlightning.cli import main
from fedlightning.config.files import shipped_configs

ROOT = Path(__file__).parents[1]


def test_the_shipped_configs_are_copied_out_once(tmp_path, capsys):
    assert main(["configs", f"--out={tmp_path}"]) == 0
    assert {path.relative_to(tmp_path) for path in tmp_path.rglob("*.yaml")} == {
        path.relative_to(ROOT / "configs") for path in (ROOT / "configs").rglob("*.yaml")
    }
    assert main(["configs", f"--out={tmp_path}"]) == 2
    assert "already exists" in capsys.readouterr().err


@pytest.mark.slow
def test_the_main_job_runs_from_a_wheel_beside_folders_of_the_same_names(tmp_path):
    source, site, work = tmp_path / "source", tmp_path / "site", tmp_path / "work"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "logs", "*.egg-info", "__pycache__"))
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation"]
    subprocess.run([*pip, "--target", site, source], check=True, capture_output=True)
    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {"bin", "fedlightning"}
    assert len(list(site.rglob("*.py"))) == sum(
        len(list((ROOT / top).rglob("*.py"))) for top in ("fedlightning", "datamodules", "callbacks", "configs")
    )
    for name in ("datamodules", "callbacks", "configs"):
        (work / name).mkdir(parents=True)
        (work / name / "__init__.py").write_text("raise RuntimeError('the own package of a user')")

    def run(*arguments):
        environment = os.environ | {"PYTHONPATH": str(site)}
        done = subprocess.run([sys.executable, *arguments], cwd=work, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    assert run("-c", "import fedlightning.callbacks as c; print(c.__file__)").startswith(str(site))
    assert run("-m", "fedlightning", "configs").split() == list(shipped_configs())
    run("-m", "fedlightning", "fit", "--config=configs/feddynst_edge.yaml")
    assert json.loads((work / "logs/feddynst_edge/version_0/metrics.json").read_text())["test"]["accuracy"] > 0.95


@pytest.mark.parametrize("name", ["tests", "benchmarks", "examples", "fedlightning", "docs"])
def test_a_checkouts_other_folders_are_no_part_of_the_package(name):
    assert importlib.util.find_spec(f"fedlightning.{name}") is None
