"""Whole federations of real processes. Each party has a network namespace, and can open only its own files."""

import re
import shlex
import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import yaml

import fedlightning
from tests.deployment.namespaces import COORDINATOR, PORT, machines, wait_until
from tests.deployment.test_federation import ROWS, SHORT, SITES, TEXTS, UNMASKED, simulated, weights
from tests.deployment.test_federation import rows as rows
from tests.deployment.test_federation import windows as windows
from tests.detection.traffic import polling, spoofed, write
from tests.test_commands import FLAD, TABLE, flags, metrics_of
from tests.test_docs import ROOT, blocks

pytestmark = pytest.mark.slow


class Parties:
    """Each party's files lie in `homes/NAME`. Its processes see that as their working folder, and `hidden` as empty."""

    def __init__(self, network, folder, hidden):
        self.network, self.homes, self.own, self.hidden = network, folder / "homes", folder / "own", hidden
        self.own.mkdir()

    def start(self, party, *arguments):
        home = self.homes / party
        mounts = [f"mount --bind {home} {self.own}", *(f"mount -t tmpfs none {p}" for p in (self.homes, *self.hidden))]
        command = shlex.join([sys.executable, "-m", "fedlightning", *map(str, arguments)])
        script = " && ".join([*mounts, f"cd {self.own}", f"FEDLIGHTNING_CACHE=cache exec {command}"])
        with (home / "log").open("a") as log:
            return self.network.start(party, ["unshare", "--mount", "sh", "-c", script], stdout=log, stderr=log)

    def log(self, party):
        return (self.homes / party / "log").read_text()

    def end(self, processes):
        for party, process in processes.items():
            assert process.wait(240) == 0, self.log(party)


@contextmanager
def parties(folder, sites, hidden=(), kits=True):
    with machines(sites) as network:
        for party in ("coordinator", *sites):
            (folder / "homes" / party).mkdir(parents=True)
        if kits:
            fedlightning.kits(out=folder / "kits", sites=sites, coordinator=network.address)
            for kit in (folder / "kits").iterdir():
                kit.rename(folder / "homes" / kit.name / "kit")
        yield Parties(network, folder, hidden)


def serve(config, settings):
    return ["serve", f"--config={config}", *flags(settings), "--kit=kit", "--out=run", "--resume"]


def join(data):
    return ["join", "--kit=kit", f"--data.path={data}", "--out=run"]


@pytest.mark.parametrize(
    ("carrier", "masked"), [("network", False), ("network", True), ("folder", False), ("folder", True)]
)
def test_the_four_public_sites_train_as_the_simulation_does(real_data, tmp_path, carrier, masked):
    captures = real_data / "captures"
    entries = yaml.safe_load((captures / "sites.yaml").read_text())["clients"]
    settings = {"rounds": 2, "local.epochs": 1, "compile": False}
    both = ([] if masked else UNMASKED) + ([f"--exchange={tmp_path / 'disk'}"] if carrier == "folder" else [])
    with parties(tmp_path, list(entries), [real_data]) as run:
        for name, own in entries.items():
            patterns = [
                each
                for entry in own
                for each in ([entry["files"]] if isinstance(entry["files"], str) else entry["files"])
            ]
            for file in (file for pattern in patterns for file in captures.glob(pattern)):
                (copy := run.homes / name / file.relative_to(captures)).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(file, copy)
            shutil.copy(captures / "sites.yaml", run.homes / name)  # the other clients' files are not there
        processes = {name: run.start(name, *join("sites.yaml"), "--compile=false", *both) for name in entries}
        run.end({"coordinator": run.start("coordinator", *serve("feddynst_sites", settings), *both), **processes})

    found, expected = (
        run.homes / "coordinator" / "run",
        simulated("feddynst_sites", settings, captures / "sites.yaml", tmp_path / "fit"),
    )
    assert metrics_of(found)["test"]["accuracy"] == pytest.approx(expected["test"]["accuracy"], abs=0.005 * masked)
    if not masked:
        torch.testing.assert_close(weights(found), weights(expected.path), rtol=0, atol=0)
    received = b"".join(path.read_bytes() for path in (found / "exchange").glob("*.answers"))
    addresses = set(re.findall(r"\d+\.\d+\.\d+\.\d+", (captures / "sites.yaml").read_text()))
    assert len(received) > 100_000 and addresses
    for secret in (*addresses, str(run.own), "sites.yaml", *(file.name for file in captures.rglob("*.*cap*"))):
        assert secret.encode() not in received
    assert not any(socket.inet_aton(a) in (found / "exchange" / "1.answers").read_bytes() for a in addresses)


def test_sites_with_tables_of_their_own_end_with_the_simulations_weights(rows, tmp_path):
    with parties(tmp_path, SITES, [rows]) as run:
        for name in SITES:
            shutil.copy(rows / name / "rows.csv", run.homes / name)
        processes = {name: run.start(name, *join("rows.csv"), *UNMASKED, *TEXTS) for name in SITES}
        run.end({"coordinator": run.start("coordinator", *serve(TABLE, ROWS), *UNMASKED), **processes})
    expected = simulated(TABLE, ROWS, rows, tmp_path / "fit")
    torch.testing.assert_close(weights(run.homes / "coordinator" / "run"), weights(expected.path), rtol=0, atol=0)


def test_a_run_goes_on_after_kills_and_a_cut_link_to_the_same_weights(windows, tmp_path):
    settings = SHORT | {"model": "MLP", "strategy": "Scaffold", "rounds": 60, "compile": False}
    with parties(tmp_path, SITES, [windows]) as run:
        for name in SITES:
            shutil.copytree(windows / name, run.homes / name / "data")
        commands = {"coordinator": serve(FLAD, settings), **dict.fromkeys(SITES, join("data"))}
        processes = {party: run.start(party, *command, *UNMASKED) for party, command in commands.items()}
        for number, party in ((3, "site-1"), (15, "coordinator")):
            wait_until(lambda number=number: f"round {number} " in run.log("site-0"))
            processes[party].kill(), processes[party].wait()
            processes[party] = run.start(party, *commands[party], *UNMASKED)
        wait_until(lambda: "round 30 " in run.log("site-0"))
        run.network.cut("site-2")
        with pytest.raises(subprocess.TimeoutExpired):
            processes["coordinator"].wait(3)
        run.network.restore("site-2")
        run.end(processes)
        assert "Resuming" in run.log("coordinator")
    expected = simulated(FLAD, settings, windows, tmp_path / "fit")
    torch.testing.assert_close(weights(run.homes / "coordinator" / "run"), weights(expected.path), rtol=0, atol=0)


def test_the_manuals_page_takes_three_plants_from_nothing_to_a_detector_each(tmp_path):
    """A comment names who runs a block. A site's commands are run at all three, under each one's name."""
    plants, page = ["north", "south", "west"], ROOT / "docs" / "federation.md"
    quick = {"serve": ["--rounds=12", "--data.simulated_episodes=200", "--local.batch_size=64", "--compile=false"]}
    quick["join"] = ["--compile=false"]
    with parties(tmp_path, plants, kits=False) as run:
        for index, name in enumerate(plants):
            (run.homes / name / "normal").mkdir()
            write(run.homes / name / "normal" / "monday.pcap", polling(120, stations=8 + index))
            write(run.homes / name / "today.pcap", polling(60), spoofed(4000, 10, 20))
            (run.homes / name / "sites.yaml").write_text(blocks(page, "yaml")[0].replace("north", name))
        training, fingerprint = {}, ""
        for block in blocks(page, "shell"):
            who, *lines = block.replace("coordinator.example:8002", f"{COORDINATOR}:{PORT}").splitlines()
            for line in lines:
                started = {}
                for party in ["coordinator"] if "coordinator" in who else plants:
                    words = shlex.split(line.replace("FINGERPRINT", fingerprint))[1:]
                    words = words if party == "coordinator" else [word.replace("north", party) for word in words]
                    started[party] = run.start(party, *words, *quick.get(words[0], []))
                training |= started
                if words[0] != "serve":
                    run.end(training), training.clear()
                for name in plants if "--request" in words else ():  # what people send each other
                    shutil.copy(run.homes / name / "kit" / f"{name}.request", run.homes / "coordinator")
                for name in plants if "--approve" in words else ():
                    shutil.copy(run.homes / "coordinator" / "kit" / "roster.json", run.homes / name)
                    fingerprint = re.search(
                        r"(?i)fingerprint\D*?((?:[0-9a-f]{4}-){9}[0-9a-f]{4})", run.log("coordinator")
                    )[1]
        for name in plants:
            assert "trained alone" in run.log(name) and '"event": "open"' in run.log(name)
            assert Path(run.homes, name, "detector", "model.onnx").exists()
