"""The network carrier, with real processes in network namespaces."""

import json
import shutil
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path
from unittest.mock import Mock, patch

import pytest

from fedlightning.deployment.kits import kits
from tests.deployment.conftest import trial_kits
from tests.deployment.namespaces import COORDINATOR, PORT, machines, wait_until

HERE = Path(__file__).parent


class Party:
    """A process of party.py. Its output adds to that of earlier ones with the same kit."""

    def __init__(self, network, machine, kit, asks, size=400_000, flags=()):
        self.out, self.err = kit.with_suffix(".out"), kit.with_suffix(".err")
        command = [sys.executable, HERE / "party.py", kit, kit.with_suffix(".state"), asks, size, *flags]
        with self.out.open("a") as out, self.err.open("a") as err:
            self.process = network.start(machine, command, stdin=subprocess.PIPE, stdout=out, stderr=err, bufsize=0)

    def handled(self):
        return [int(line) for line in self.out.read_text().split()]

    def log(self):
        return self.err.read_text()

    def step(self):
        self.process.stdin.write(b"\n")

    def kill(self):
        self.process.kill()
        self.process.wait()

    def finish(self, status=0):
        assert self.process.wait(120) == status, self.log()
        assert "Traceback" not in self.log()


def test_the_exchange_goes_on_after_kills_and_a_cut_link(tmp_path):
    with machines(["A", "plant.b"]) as network:
        trial_kits(tmp_path, ["A", "plant.b"], network.address)
        folders = {"A": tmp_path / "A", "plant.b": tmp_path / "plant.b", "coordinator": tmp_path / "coordinator"}

        def start(name):
            return Party(network, name, folders[name], 4, flags=["step"])

        a = start("A")
        wait_until(lambda: "Cannot reach the coordinator" in a.log())
        coordinator, b = start("coordinator"), start("plant.b")
        coordinator.step()
        wait_until(lambda: coordinator.handled() == [0])
        assert [network.listening(name) for name in folders] == [[], [], [f"{COORDINATOR}:{PORT}"]]

        network.cut("plant.b")
        coordinator.step()
        wait_until(lambda: a.handled() == [0, 1])
        assert (b.handled(), coordinator.handled()) == ([0], [0])
        network.restore("plant.b")
        wait_until(lambda: coordinator.handled() == [0, 1])

        b.kill()
        coordinator.step()
        wait_until(lambda: a.handled() == [0, 1, 2])
        coordinator.kill()
        a.kill()
        coordinator = start("coordinator")
        wait_until(lambda: network.listening("coordinator"))
        a, b = start("A"), start("plant.b")
        coordinator.step(), coordinator.step()
        for party in (coordinator, a, b):
            party.finish()
            assert party.handled() == [0, 1, 2, 3]
            assert "did not confirm" not in party.log()


def test_other_kits_and_versions_are_refused_at_the_site_and_the_run_goes_on(tmp_path):
    with machines(["A"]) as network:
        for name in ("A", "dropped"):
            kits(tmp_path / name, request=name)
        for sites in (["A", "dropped"], ["A"]):
            requests = [tmp_path / name / f"{name}.request" for name in sites]
            said = kits(tmp_path / "hub", approve=requests, coordinator=network.address)
            fingerprint = said.split("Roster fingerprint: ")[1].split()[0]
            kits(tmp_path / sites[-1], complete=tmp_path / "hub/roster.json", fingerprint=fingerprint)
        # A site that was shut out still has a valid certificate, and may trust the coordinator's new one.
        roster = json.loads((tmp_path / "dropped/roster.json").read_text())
        roster["certificates"]["coordinator"] = (tmp_path / "hub/certificate.pem").read_text()
        (tmp_path / "dropped/roster.json").write_text(json.dumps(roster))
        # A kit that its own machine takes for current, so that the coordinator must refuse it.
        shutil.copytree(tmp_path / "A", tmp_path / "expired")
        shutil.copytree(tmp_path / "hub", tmp_path / "past")
        long_ago = Mock(now=Mock(return_value=datetime.now(UTC) - timedelta(days=400)))
        with patch("fedlightning.deployment.kits.datetime", long_ago):
            kits(tmp_path / "past", approve=requests, coordinator=network.address)
        certificates = json.loads((tmp_path / "past/roster.json").read_text())["certificates"]
        (tmp_path / "expired/certificate.pem").write_text(certificates["A"])
        trial_kits(tmp_path / "other", ["A"], network.address)
        coordinator = Party(network, "coordinator", tmp_path / "hub", 1)
        wait_until(lambda: network.listening("coordinator"))
        # A connection that never says anything must not hold up the others.
        silent = (
            f"import socket; link = socket.create_connection(('{COORDINATOR}', {PORT})); print(flush=True); input()"
        )
        network.start("A", [sys.executable, "-c", silent], stdin=subprocess.PIPE, stdout=subprocess.PIPE).stdout.read(1)
        refusals = {"other/A": "is a stranger's", "dropped": "not on its roster", "A": "another version"}
        refusals["expired"] = "certificate expired"
        sites = {kit: Party(network, "A", tmp_path / kit, 1, flags=["next-version"]) for kit in refusals}
        for kit, words in refusals.items():
            sites[kit].finish(2)
            assert words in sites[kit].log()
        Party(network, "A", tmp_path / "A", 1).finish()
        coordinator.finish()
        assert "its kit is a stranger's" in coordinator.log()
        assert coordinator.log().count("another version") == 1


@pytest.mark.slow
def test_a_site_closes_the_connection_on_anything_but_a_message(tmp_path):
    with machines(["A"]) as network:
        trial_kits(tmp_path, ["A"], network.address)
        command = [sys.executable, HERE / "odd_coordinator.py", tmp_path / "coordinator"]
        odd = network.start("coordinator", command, stdout=subprocess.PIPE, text=True)
        wait_until(lambda: network.listening("coordinator"))
        site = Party(network, "A", tmp_path / "A", 1)
        assert [line.split(": ")[1] for line in odd.communicate(timeout=120)[0].splitlines()] == ["closed"] * 5
        assert (site.log().count("It is malformed"), site.log().count("It is oversized")) == (1, 1)
        assert (site.handled(), site.process.poll()) == ([], None)


@pytest.mark.slow
@pytest.mark.parametrize(("count", "delay_seconds", "size"), [(20, 0, 400_000), (2, 0.1, 20_000_000)])
def test_many_sites_and_slow_links_finish(tmp_path, count, delay_seconds, size):
    sites = [f"site{index}" for index in range(count)]
    with machines(sites, delay_seconds) as network:
        names = trial_kits(tmp_path, sites, network.address)
        parties = [Party(network, name, tmp_path / name, 3, size) for name in names]
        for party in parties:
            party.finish()
            assert party.handled() == [0, 1, 2]
