import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from fedlightning.cli import main
from fedlightning.config.reading import load_config
from fedlightning.display import table
from tests.samples import write_window_folders

CONFIGS = Path(__file__).parents[1] / "configs"
FLAD = f"--config={CONFIGS / 'feddynst_flad.yaml'}"


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("arguments", [["--help"], ["inspect", "--help"], ["inspect", "missing.pcap"]])
def test_help_and_inspect_import_no_torch(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "fedlightning", *arguments]
    imported = subprocess.run(command, capture_output=True, text=True, cwd=CONFIGS.parent).stderr
    assert " argparse\n" in imported
    assert " torch\n" not in imported


@pytest.mark.parametrize(
    ("arguments", "shown"), [(["--help"], "--local.epochs"), (["--model.help", "RBTNet"], "heads")]
)
def test_help_lists_the_settings(arguments, shown, capsys):
    with pytest.raises(SystemExit) as stopped:
        main(["fit", *arguments])
    assert not stopped.value.code
    assert shown in capsys.readouterr().out


def test_a_flag_wins_wherever_it_stands(capsys):
    assert main(["fit", "--rounds", "3", "--model.eta=0.9", FLAD, "--strategy", "FedAvg", "--print_config"]) == 0
    resolved = yaml.safe_load(capsys.readouterr().out)
    assert (resolved["rounds"], resolved["model"]["init_args"]["eta"]) == (3, 0.9)
    assert resolved["strategy"]["class_path"] == "FedAvg"


def test_another_model_starts_from_its_own_defaults_wherever_its_flags_stand():
    resolved = load_config(CONFIGS / "feddynst_flad.yaml", ["--model.keep=1", "--model", "FedDDoS"])[1]
    assert resolved["model"]["init_args"] == {"keep": 1, "channels": 32, "hidden": 32}


@pytest.mark.parametrize("config", sorted(CONFIGS.glob("*.yaml")), ids=lambda path: path.stem)
def test_a_shipped_config_loads_and_says_which_data_it_wants(config, capsys):
    assert load_config(config)[0].name == config.stem
    if not config.stem.startswith("feddynst_edge"):
        assert main(["fit", f"--config={config}"]) == 2
        assert "data.path" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["fit", "--config=missing.yaml"], "missing.yaml"),
        (["fit", FLAD, "--rounds=0"], "rounds is 0"),
        (["fit", FLAD, "--rounds=many"], "rounds"),
        (["fit", FLAD, "--round=3"], "--round"),
        (["fit", FLAD, "--local.epochs=0"], "local.epochs"),
        (["fit", FLAD, "--strategy=Best"], "Best"),
        (["fit", FLAD, "--name=../up"], "name"),
        (["fit", FLAD, "--model.eta=null"], "model.eta has no value"),
        (["fit", FLAD, "--resume"], "no run to resume"),
        (["fit", FLAD, "--data.path=nowhere"], "nowhere"),
        (["fit", f"--config={CONFIGS / 'feddynst_edge.yaml'}", "--data.path=."], "DDoS HTTP Flood Attacks.pcap"),
        (["test", "."], "not a run folder"),
    ],
)
def test_a_mistake_exits_2_names_its_cause_and_writes_nothing(arguments, named, capsys, tmp_path):
    assert main(arguments) == 2
    assert named in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_a_config_may_have_any_letter_case_but_no_key_twice(capsys):
    Path("run.yaml").write_text(
        "data: {class_path: TABLE}\nmodel: rbtnet\nstrategy: fedavg\nbest_by: F1\nname: Noë ✅\n", "utf-8"
    )
    settings = load_config("run.yaml", ["--partition", "iid"])[0]
    assert [type(part).__name__ for part in (settings.data, settings.strategy, settings.partition)] == [
        "Table",
        "FedAvg",
        "IID",
    ]
    assert settings.best_by == "f1"
    Path("run.yaml").write_text("rounds: 3\nrounds: 7\n")
    assert main(["fit", "--config=run.yaml"]) == 2
    assert "rounds is given twice" in capsys.readouterr().err


@pytest.mark.parametrize("line", ["name:", "local: {epochs: }", "partition: {class_path: IID, init_args: {clients: }}"])
def test_a_setting_left_empty_is_named(line, capsys):
    Path("run.yaml").write_text(f"data: Table\nmodel: MLP\nstrategy: FedAvg\n{line}")
    assert main(["fit", "--config=run.yaml"]) == 2
    assert line.partition(":")[0] in capsys.readouterr().err


@pytest.mark.parametrize("name", ["#1", "~", "007", "no", "[x", "null"])
def test_a_name_that_yaml_would_misread_stays_text(name):
    settings = load_config(CONFIGS / "feddynst_edge.yaml", {"data.path": name, "control.alone": name})[0]
    assert settings.data.path == settings.control.alone == (None if name == "null" else name)


def test_data_of_one_class_are_refused(tmp_path, capsys):
    assert main(["fit", FLAD, f"--data.path={write_window_folders(tmp_path, sizes=(20,))}"]) == 2
    assert "Every training sample is of the class 'benign'" in capsys.readouterr().err


@pytest.mark.parametrize(
    "spelling", ["strategy: {0}.Mine", "strategy: {{class_path: {0}.Mine}}", "strategy: '{{class_path: {0}.Mine}}'"]
)
def test_a_config_imports_only_what_the_command_line_allows(spelling, tmp_path, monkeypatch, capsys):
    package = f"mine{len(spelling)}"
    monkeypatch.syspath_prepend(tmp_path)
    Path(f"{package}.py").write_text("from fedlightning.strategies import FedAvg\nclass Mine(FedAvg): ...")
    Path("run.yaml").write_text(f"data: FladWindows\nmodel: FedDynST\n{spelling.format(package)}")
    assert main(["fit", "--config=run.yaml", "--print_config"]) == 2
    assert "--allow-import" in capsys.readouterr().err
    assert package not in sys.modules
    if "'" not in spelling:
        assert main(["fit", "--config=run.yaml", "--print_config", "--allow-import", package]) == 0


def test_a_name_from_a_file_cannot_steer_the_terminal():
    assert table([["a\x1b[2J\nb", 1000], ["c", 2]]) == "a\\x1b[2J\\nb  1,000\nc                2"
