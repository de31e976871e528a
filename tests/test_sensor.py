"""The small distribution, `fedlightning-sensor`, and its systemd units."""

import json
import os
import re
import runpy
import shutil
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path
from unittest import mock

import pytest

from fedlightning.errors import UserError
from fedlightning.installs import missing_modules_explained

ROOT = Path(__file__).parents[1]
STORED = ROOT / "tests/stored/format_1"
FLOOD, TABLE_DETECTOR = STORED / "data/flood.pcap.xz", STORED / "own_strategy_detector"
SENSORS_COMMANDS = [
    ["inspect", FLOOD],
    ["test", "detector", f"--data.path={STORED}/data/sites.yaml"],
    ["calibrate", "detector", STORED / "data/pumps.pcap.xz"],
    ["detect", "detector", FLOOD, "--format=eve", "--report=report.html"],
]
OTHER_COMMANDS = [
    "fit --help",
    "fit --config plant",
    "prepare --config plant",
    f"test {STORED}/plant",
    f"export {STORED}/plant --out exported",
    f"predict {STORED}/plant --out predicted.csv",
    f"sweep --config {STORED}/data/study.yaml",
    "kits --sites a b --coordinator localhost:8002 --out kits",
    "serve --config plant --kit kit --out served",
    "join --kit kit --data.path data --out joined",
]
WITHOUT = """
import json, sys
absent, commands = json.loads(sys.argv[1])
sys.modules.update(dict.fromkeys(absent))
from fedlightning.cli import main
sys.exit(any(main(command) for command in commands))
"""


def names(requirements):
    return {re.match(r"[\w.-]+", line)[0].lower().replace("_", "-") for line in requirements}


@pytest.fixture
def described():
    """What the sensor's setup.py tells setuptools."""
    with mock.patch("setuptools.setup") as setup:
        runpy.run_path(ROOT / "sensor/setup.py")
    return setup.call_args.kwargs


def test_the_sensor_has_every_package_and_its_templates(described):
    tops = [(ROOT / "sensor" / folder).resolve() for folder in described["package_dir"].values()]
    found = {file.parent.relative_to(ROOT).parts for top in tops for file in top.rglob("__init__.py")}
    packages = {".".join(parts).removeprefix("fedlightning.") for parts in found}
    assert packages <= {package.removeprefix("fedlightning.") for package in described["packages"]}
    assert "*.html" in described["package_data"][""]


def test_a_sensors_commands_need_only_its_dependencies(described, tmp_path):
    whole = names(tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    left_out = whole - names(described["install_requires"])
    absent = [module for module, owners in metadata.packages_distributions().items() if names(owners) <= left_out]
    assert {"torch", "pandas", "scipy"} <= set(absent)
    shutil.copytree(STORED / "plant_detector", tmp_path / "detector")
    program = [sys.executable, "-c", WITHOUT, json.dumps([absent, SENSORS_COMMANDS], default=str)]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(program, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and '"event": "open"' in done.stdout, done.stderr


@pytest.mark.parametrize(
    ("installed", "module", "error"),
    [
        (["fedlightning-sensor"], "torch.nn", UserError),
        (["fedlightning-sensor"], "fedlightning.mistyped", ModuleNotFoundError),
        (["fedlightning-sensor", "fedlightning"], "torch", ModuleNotFoundError),
        ([], "torch", ModuleNotFoundError),
    ],
)
def test_only_what_a_sensor_leaves_out_is_blamed_on_it(installed, module, error, monkeypatch):
    monkeypatch.setattr(metadata, "distributions", lambda name: [name] if name in installed else [])
    with pytest.raises(error), missing_modules_explained():
        raise ModuleNotFoundError(name=module)


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd-analyze")
@pytest.mark.parametrize(("name", "most_exposure"), [("sensor", 10), ("capture@", 20)])
def test_a_unit_is_valid_and_hardened(name, most_exposure, tmp_path):
    unit = tmp_path / f"fedlightning-{name}.service"
    unit.write_text(re.sub(r"(?m)^(Exec\w+=)\S+", r"\1true", (ROOT / "sensor" / unit.name).read_text()))
    verified = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert verified.returncode == 0 and unit.stem not in verified.stderr, verified.stderr
    security = ["systemd-analyze", "security", "--offline=true", f"--threshold={most_exposure}", unit]
    rated = subprocess.run(security, capture_output=True, text=True)
    assert rated.returncode == 0, rated.stdout + rated.stderr


@pytest.mark.slow
def test_the_sensor_builds_installs_with_no_index_and_detects(tmp_path):
    source, venv = tmp_path / "source", tmp_path / "venv"
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run(*command, status=0):
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == status, done.stderr
        return done

    ignored = shutil.ignore_patterns(".*", "build", "dist", "logs", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, source, ignore=ignored), shutil.copytree(STORED / "plant_detector", tmp_path / "detector")
    run("make", "-C", source, "sensor", f"PYTHON={sys.executable}")
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    pip = [sys.executable, "-m", "pip", "--python", venv / "bin/python"]
    install, program = [*pip, "install", "--no-index", f"--find-links={source}/dist/sensor"], venv / "bin/fedlightning"
    run(*install, "fedlightning-sensor")
    assert "torch" not in run(*pip, "list").stdout
    assert sum(path.lstat().st_blocks * 512 for path in venv.rglob("*")) < 450e6
    assert len(list(venv.glob("share/fedlightning/*.service"))) == 2

    printed = [run(program, *command).stdout for command in SENSORS_COMMANDS]
    assert '"event": "open"' in printed[-1] and "1 incident" in (tmp_path / "report.html").read_text()
    for command in OTHER_COMMANDS:
        assert "which fedlightning-sensor leaves out" in run(program, *command.split(), status=2).stderr
    on_a_table = [program, "detect", TABLE_DETECTOR, STORED / "data/rows.csv"]
    assert "fedlightning-sensor[tables]" in run(*on_a_table, status=2).stderr
    run(*install, "fedlightning-sensor[tables]")
    assert '"event": "rows"' in run(*on_a_table).stdout


def test_a_sensor_tests_a_detector_from_python():
    program = f"""
import sys
sys.modules["torch"] = None
import fedlightning
fedlightning.installs._is_installed = lambda name: name == "fedlightning-sensor"
found = fedlightning.test({str(STORED / "plant_detector")!r}, {{"data.path": {str(STORED / "data/sites.yaml")!r}}})
print(found["drill"]["incidents"])
"""
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and int(done.stdout) > 0, done.stderr
