"""`serve` and `join`, each in a forked process, over an exchange folder. `test_real_sites.py` has networks."""

import itertools
import json
import multiprocessing
import os
import random
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pytest
import torch

import fedlightning
from fedlightning.cli import main
from fedlightning.config.reading import load_config
from fedlightning.deployment import coordinator, site
from fedlightning.deployment.joining import preview
from fedlightning.deployment.protocol import Masked, from_bytes
from fedlightning.deployment.terms import shared_settings, site_settings
from fedlightning.errors import UserError
from fedlightning.federation.host import Host
from tests.samples import write_table, write_window_folders
from tests.test_commands import FLAD, SMALL_RBTNET, TABLE, assert_same_result, flags, metrics_of

SITES = ["site-0", "site-1", "site-2"]
SHORT = {"rounds": 3, "local.epochs": 1, "local.batch_size": 32, "participation": 1}
ROWS = SHORT | {key: value for key, value in SMALL_RBTNET.items() if key != "partition.clients"} | {"local.epochs": 3}
UNMASKED, TEXTS = ["--secure_aggregation=false"], ["--disclose", "classes", "kind"]


class Federation:
    """Parties that run the command line in processes of their own. Their output goes to NAME.log."""

    def __init__(self, folder):
        self.folder, self.processes = folder, []
        fedlightning.kits(out=folder / "kits", sites=SITES, coordinator="127.0.0.1:1")

    def start(self, party, command, *arguments, patch=lambda: None):
        def run():
            torch.set_num_threads(1)
            patch()
            with (self.folder / f"{party}.log").open("a") as log, pytest.MonkeyPatch.context() as streams:
                streams.setattr("sys.stdout", log), streams.setattr("sys.stderr", log)
                raise SystemExit(main([command, *map(str, arguments), *flags(common)]))

        common = {"kit": self.folder / "kits" / party, "out": self.folder / party, "exchange": self.folder / "disk"}
        self.processes.append(multiprocessing.get_context("fork").Process(target=run))
        self.processes[-1].start()
        return self.processes[-1]

    def serve(self, config, settings, *arguments, **options):
        return self.start("coordinator", "serve", f"--config={config}", *flags(settings), *arguments, **options)

    def join(self, data, *arguments, sites=SITES, **options):
        return [self.start(name, "join", f"--data.path={data / name}", *arguments, **options) for name in sites]

    def end(self, *processes):
        """Their exit statuses."""
        deadline = time.monotonic() + 90
        for process in processes:
            process.join(max(0, deadline - time.monotonic()))
        return [process.exitcode for process in processes]

    def log(self, party):
        return (self.folder / f"{party}.log").read_text()

    def run(self, config, settings, data, both=(), sites=()):
        parties = self.serve(config, settings, *both), *self.join(data, *both, *sites)
        assert self.end(*parties) == [0] * 4, [self.log(party) for party in ("coordinator", *SITES)]
        return self.folder / "coordinator"


@pytest.fixture
def federation(tmp_path):
    yield (made := Federation(tmp_path))
    for process in made.processes:
        process.kill(), process.join()


@pytest.fixture(scope="module")
def windows(tmp_path_factory):
    return write_window_folders(tmp_path_factory.mktemp("windows"), sizes=(230, 140, 90))


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    """A folder for each site. The last has no probes, and so no `icmp`."""
    folder = tmp_path_factory.mktemp("rows")
    for seed, name in enumerate(SITES):
        (folder / name).mkdir()
        path = write_table(folder / name / "rows.csv", 300, seed)
    path.write_text("".join(line for line in path.read_text().splitlines(keepends=True) if "Probe" not in line))
    return folder


def weights(run, name="last"):
    return torch.load(run / "checkpoints" / f"{name}.ckpt", weights_only=True)["state_dict"]


def simulated(config, settings, data, out):
    by_folder = {"data.client_from": "folder"} if config == TABLE else {}
    return fedlightning.fit(config, settings | by_folder | {"data.path": data, "devices": 1}, out=out, quiet=True)


@pytest.mark.parametrize(
    ("config", "settings"),
    [
        (FLAD, SHORT | {"participation": 0.7}),
        (TABLE, ROWS | {"strategy": "FedBN", "finetune.epochs": 1}),
        (FLAD, SHORT | {"local.epochs": 2, "local.batch_size": 3}),
        pytest.param(FLAD, SHORT | {"strategy": "Scaffold", "model": "FedDDoS"}, marks=pytest.mark.slow),
        pytest.param(FLAD, SHORT | {"strategy": "FLAD", "strategy.steps": [2, 6]}, marks=pytest.mark.slow),
        pytest.param(FLAD, SHORT | {"strategy": "DittoScaffold", "model": "MLP"}, marks=pytest.mark.slow),
    ],
    ids=["windows", "rows", "traced", "scaffold", "flad", "ditto"],
)
def test_without_masking_sites_end_with_the_simulations_weights(federation, windows, rows, tmp_path, config, settings):
    data = rows if config == TABLE else windows
    run = federation.run(config, settings, data, UNMASKED, TEXTS)
    expected = simulated(config, settings, data, tmp_path / "simulated")
    torch.testing.assert_close(weights(run), weights(expected.path), rtol=0, atol=0)
    assert bool(metrics_of(run)["products"]) == (settings["local.batch_size"] == 3)
    assert metrics_of(run)["test"]["confusion"] == expected["test"]["confusion"]
    assert metrics_of(run)["test"]["auc"] == pytest.approx(expected["test"]["auc"], abs=0.01)
    for name in SITES:
        torch.testing.assert_close(weights(tmp_path / name, "best"), weights(expected.path, "best"), rtol=0, atol=0)
        assert metrics_of(tmp_path / name)["clients"][name]["loss"] == pytest.approx(expected["clients"][name]["loss"])


@pytest.mark.parametrize(
    "settings",
    [
        {"strategy.compare": "differences", "participation": 0.7},
        {"strategy": "Scaffold", "model": "FedDDoS"},
        pytest.param({"strategy": "FedAdam", "model": "MLP"}, marks=pytest.mark.slow),
        pytest.param({"strategy": "DynamicScaffold", "model": "MLP"}, marks=pytest.mark.slow),
        pytest.param({"strategy": "FedPer", "model": "MLP"}, marks=pytest.mark.slow),
    ],
    ids=["dynamic weights", "scaffold", "fedadam", "dynamic scaffold", "fedper"],
)
def test_with_masking_the_coordinator_gets_noise_whose_sum_is_the_simulations(federation, windows, tmp_path, settings):
    settings = SHORT | {"local.optimizer": "sgd", "local.learning_rate": 0.1} | settings  # Adam blows rounding up
    run, expected = federation.run(FLAD, settings, windows), simulated(FLAD, settings, windows, tmp_path / "simulated")
    torch.testing.assert_close(weights(run), weights(expected.path), rtol=0, atol=1e-6)
    found = metrics_of(run)
    assert (found["best_round"], found["steps"], found["clients"]) == (expected["best_round"], expected["steps"], {})
    assert found["history"][-1]["losses"] == pytest.approx(expected["history"][-1]["losses"], abs=1e-5)

    for path in (path for path in (run / "exchange").glob("*.answers") if path.stem != "1"):
        for payload in from_bytes(path.read_bytes()).values():
            entries = [entry[1] if type(entry) is list else entry for entry in from_bytes(payload.tobytes()) if entry]
            assert all(isinstance(entry, Masked) for entry in entries)
            bits = np.unpackbits(np.concatenate([part for entry in entries for part in entry]))
            assert abs(bits.mean() - 0.5) < 3 / len(bits) ** 0.5


def test_a_site_with_a_table_takes_home_a_detector_and_a_record(federation, rows, tmp_path):
    run = federation.run(TABLE, ROWS, rows, sites=TEXTS)
    assert metrics_of(run)["test"]["accuracy"] > 0.95 and (run / "report.html").exists()
    home = tmp_path / "site-2"
    assert "trained alone" in federation.log("site-2") and metrics_of(home)["training_alone"]["samples"] > 0
    assert fedlightning.test(home)["clients"] == metrics_of(home)["clients"]
    alerts = fedlightning.detect(fedlightning.export(home, tmp_path / "detector"), [rows / "site-0" / "rows.csv"])
    assert {alert["class"] for alert in alerts} == {"DoS", "Probe"}  # this site has seen no probe
    first, *rest = map(json.loads, (home / "sent.jsonl").read_text().splitlines())
    assert first["contents"][0]["values"]["description"]["features"][2]["categories"] == ["tcp", "udp"]
    assert (
        sum(rest[0]["contents"][0]["values"]["class_counts"]) > 200
        and "trained alone" in (home / "report.html").read_text()
    )
    assert len(rest) == 3 + 3 and all(part["masked"] for entry in rest for part in entry["contents"])


def test_the_coordinator_sets_its_thresholds_from_the_sites_histograms(federation, rows, tmp_path):
    settings = ROWS | {"rounds": 1, "split.validation": 0.4}
    found = metrics_of(federation.run(TABLE, settings, rows, UNMASKED, TEXTS))["recall_at_false_positives"]
    exact = simulated(TABLE, settings, rows, tmp_path / "simulated")["recall_at_false_positives"]
    assert found[0] == exact[0]  # too few benign samples
    assert found[1]["validation_benign"] == exact[1]["validation_benign"]
    assert exact[1]["threshold"] <= found[1]["threshold"] < exact[1]["threshold"] + 0.1


def test_no_text_of_a_table_leaves_unless_the_site_allows_it(federation, rows, tmp_path):
    federation.serve(TABLE, ROWS)
    assert federation.end(*federation.join(rows, "--disclose", "classes", sites=SITES[:1])) == [2]
    assert "--disclose 'classes' 'kind'" in federation.log("site-0")
    options = {"kit": tmp_path / "kits" / "site-0", "out": tmp_path / "site-0", "exchange": tmp_path / "disk"}
    shown = preview({"data.path": rows / "site-0"}, **options)
    assert '"categories": ["icmp", "tcp", "udp"]' in shown and "rounds: 3" in shown
    assert not list(tmp_path.glob("disk/*/to-coordinator/*")) and not (tmp_path / "site-0" / "sent.jsonl").exists()


def test_a_column_that_one_site_lacks_is_named_to_all(federation, rows, tmp_path):
    data = shutil.copytree(rows, tmp_path / "data")
    table = data / "site-1" / "rows.csv"
    table.write_text("\n".join(line.partition(",")[2] for line in table.read_text().splitlines()))
    assert federation.end(federation.serve(TABLE, ROWS), *federation.join(data, *TEXTS)) == [2] * 4
    assert all("site-1 lacks the column 'level'" in federation.log(party) for party in ("coordinator", *SITES))


def test_masking_stays_on_unless_all_turn_it_off(federation, windows):
    parties = (
        federation.serve(FLAD, SHORT | {"strategy": "Median"}, *UNMASKED),
        *federation.join(windows, sites=SITES[:1]),
    )
    assert federation.end(*parties, *federation.join(windows, *UNMASKED, sites=SITES[1:])) == [2] * 4
    assert "site-0 did not turn it off" in federation.log("coordinator")
    assert "Median needs each site's own update" in federation.log("site-2")


def test_a_site_refuses_a_coordinator_that_drops_the_masks(federation, windows):
    federation.serve(FLAD, SHORT, patch=lambda: setattr(coordinator, "Masking", lambda keys: site.Masking(None)))
    assert federation.end(*federation.join(windows)) == [2] * 3
    assert "asks for answers without masks" in federation.log("site-0")


def spoiling(change):
    """A patch under which a site changes its updates."""

    def patch():
        train = Host.train
        Host.train = lambda *arguments: {n: change(update) for n, update in train(*arguments).items()}

    return patch


def scaled(factor):
    return spoiling(lambda update: update._replace(state=update.state._replace(weights=update.state.weights * factor)))


@pytest.mark.parametrize(
    ("both", "patch", "words"),
    [
        ([], scaled(np.nan), "leaves out 1 update(s) that are not finite"),
        (UNMASKED, spoiling(lambda update: update._replace(samples=-5)), "update of site-2 in round 1 is malformed"),
    ],
    ids=["not finite", "malformed"],
)
def test_a_bad_update_is_left_out_and_the_run_goes_on(federation, windows, tmp_path, both, patch, words):
    others = federation.serve(FLAD, SHORT | {"model": "MLP"}, *both), *federation.join(windows, *both, sites=SITES[:2])
    federation.join(windows, *both, sites=SITES[2:], patch=patch)
    assert federation.end(*others) == [0] * 3
    assert words in federation.log("coordinator")
    assert all(value.isfinite().all() for value in weights(tmp_path / "coordinator").values())


def test_a_value_out_of_range_ends_the_run_for_all(federation, windows):
    others = federation.serve(FLAD, SHORT | {"model": "MLP"}), *federation.join(windows, sites=SITES[:2])
    assert federation.end(*others, *federation.join(windows, sites=SITES[2:], patch=scaled(1e15))) == [2] * 4
    assert "site-2 has stopped: A value to be summed is out of range" in federation.log("site-0")


def test_one_exchange_at_a_time_and_a_quorum_that_goes_on_without_a_site(federation, windows, tmp_path):
    serving = federation.serve(FLAD, SHORT | {"model": "MLP"}, *UNMASKED, "--quorum=2", "--wait_seconds=0.1")
    steady, record = federation.join(windows, *UNMASKED, sites=SITES[:2]), tmp_path / "site-2" / "sent.jsonl"
    while not record.exists() or len(record.read_text().splitlines()) < 3:  # the setup, and the first round
        assert federation.end(*federation.join(windows, *UNMASKED, "--once", sites=SITES[2:])) == [0]
    assert federation.end(serving, *steady) == [0] * 3
    assert [entry["dropped"] for entry in metrics_of(tmp_path / "coordinator")["history"]] == [
        [],
        ["site-2"],
        ["site-2"],
    ]
    assert federation.end(*federation.join(windows, *UNMASKED, sites=SITES[2:])) == [0]  # its model lay waiting
    assert (tmp_path / "site-2" / "checkpoints" / "best.ckpt").exists()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--strategy=Krum"], "Krum needs each site's own update"),
        (["--strategy=examples.strategy.Reputation"], "Reputation needs each site's own update"),
        (["--participation=0.4"], "A round would have one site"),
        (["--quorum=2"], "A masked sum needs every site"),
        (["--data.path=here"], "serve reads no data"),
        (["--faults.dropout=0.1"], "faults is for simulated runs"),
        (["--partition=IID"], "partition is for simulated runs"),
    ],
)
def test_serve_refuses_what_cannot_work_before_it_makes_a_folder(federation, tmp_path, capsys, arguments, words):
    common = flags(
        {"config": FLAD, "participation": 1, "kit": tmp_path / "kits" / "coordinator", "out": tmp_path / "run"}
    )
    assert main(["serve", *common, f"--exchange={tmp_path / 'disk'}", *arguments]) == 2
    assert words in capsys.readouterr().err and not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "change",
    [
        lambda sent: sent["data"]["init_args"].update(test_path="other.csv"),
        lambda sent: sent["data"]["init_args"].update(schema="other.yaml"),
        lambda sent: sent["data"].update({"init_args.test_path": "other.csv"}),
        lambda sent: sent.update(local="other.yaml"),
        lambda sent: sent.update(loggers=["lightning.pytorch.loggers.CSVLogger"]),
        lambda sent: sent["model"].update(class_path="canary.Model"),
    ],
)
def test_a_coordinators_settings_name_no_file_and_import_nothing(tmp_path, monkeypatch, change):
    monkeypatch.chdir(tmp_path), monkeypatch.syspath_prepend(tmp_path)
    Path("canary.py").write_text("open('imported', 'w').close()"), Path("other.yaml").write_text("epochs: 1")
    sent = shared_settings(load_config(TABLE)[1])
    assert site_settings(sent, "a", [], ())[0].site == "a"
    change(sent)
    with pytest.raises(UserError):
        site_settings(sent, "a", [], ())
    assert not Path("imported").exists()


def test_a_site_joins_only_on_the_settings_that_it_has_agreed(federation, windows):
    federation.serve(FLAD, SHORT)
    assert federation.end(*federation.join(windows, f"--config={FLAD}", sites=SITES[:1])) == [2]
    assert "rounds is 3, not 20" in federation.log("site-0")


def dying(seed, run):
    """A patch under which a process is killed just before or just after one of its writes, until its run has ended."""

    def patch():
        draw, replace = random.Random(seed), os.replace

        def die_sometimes():
            if draw.random() < 0.08 and not (run / "metrics.json").exists():
                os.kill(os.getpid(), signal.SIGKILL)

        os.replace = lambda *arguments, **options: (die_sometimes(), replace(*arguments, **options), die_sometimes())

    return patch


@pytest.mark.slow
@pytest.mark.parametrize("both", [[], UNMASKED], ids=["masked", "unmasked"])
def test_parties_that_are_killed_at_any_write_go_on_to_the_same_weights(federation, windows, tmp_path, both):
    settings = SHORT | {"model": "MLP", "strategy": "DynamicScaffold", "rounds": 4}
    (tmp_path / "whole").mkdir()
    whole = Federation(tmp_path / "whole").run(FLAD, settings, windows, both)
    starts, deadline = itertools.count(), time.monotonic() + 200

    def start(party):
        patch = dying(next(starts), tmp_path / party)
        if party == "coordinator":
            return federation.serve(FLAD, settings, "--resume", *both, patch=patch)
        return federation.join(windows, *both, sites=[party], patch=patch)[0]

    running = {party: start(party) for party in ("coordinator", *SITES)}
    while any(process.exitcode != 0 for process in running.values()):
        for party, process in running.items():
            assert process.exitcode in (None, 0, -signal.SIGKILL) and time.monotonic() < deadline, federation.log(party)
            if process.exitcode:
                running[party] = start(party)
        time.sleep(0.02)
    assert next(starts) > 15
    assert_same_result(whole, tmp_path / "coordinator")
