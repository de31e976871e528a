import argparse
import json
import shutil
import subprocess
from datetime import UTC, datetime, timedelta
from unittest.mock import Mock

import pytest

from fedlightning.deployment import identity
from fedlightning.deployment.commands import add_arguments, run_kits
from fedlightning.deployment.identity import BadSignature, Kit, split_address
from fedlightning.errors import UserError


def command(line):
    parser = argparse.ArgumentParser()
    add_arguments(parser, argparse.ArgumentParser(), argparse.ArgumentParser())
    arguments = parser.parse_args(line.split())
    return run_kits(arguments, [])


@pytest.fixture
def approved(tmp_path, monkeypatch):
    """The fingerprint, after the first two steps for real sites."""
    monkeypatch.chdir(tmp_path)
    for site in "AB":
        command(f"--request {site} --out {site}")
    command("--approve A/A.request B/B.request --coordinator hub:8002 --out hub")
    return Kit.open("hub").roster_fingerprint


def test_trial_kits_share_a_roster_and_keep_their_keys_private(federation):
    assert len({kit.roster_fingerprint for kit in federation.values()}) == 1
    for name, kit in federation.items():
        assert (kit.name, kit.sites, kit.is_coordinator) == (name, ["A", "B", "C"], name == "coordinator")
        assert [path.name for path in kit.path.iterdir() if b"PRIVATE" in path.read_bytes()] == ["key.pem"]
        assert (kit.path / "key.pem").stat().st_mode & 0o777 == 0o600


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_a_site_cannot_pass_for_a_server(federation):
    authority, site = (federation[name].path / "certificate.pem" for name in ("coordinator", "A"))
    for purpose, holds in {"sslclient": True, "sslserver": False}.items():
        result = subprocess.run(["openssl", "verify", "-CAfile", authority, "-purpose", purpose, site])
        assert (result.returncode == 0) == holds


def test_a_signature_holds_for_one_signer_purpose_and_content(federation, strangers):
    signature = federation["A"].sign("report", b"data")
    federation["B"].verify("A", "report", b"data", signature)
    for wrong in [("C", "report", b"data"), ("Z", "report", b"data"), ("A", "key", b"data"), ("A", "report", b"")]:
        with pytest.raises(BadSignature):
            federation["B"].verify(*wrong, signature)
    with pytest.raises(BadSignature):
        strangers["B"].verify("A", "report", b"data", signature)


def test_real_sites_complete_their_kits_and_renewal_keeps_the_fingerprint(approved):
    with pytest.raises(UserError, match="no roster yet"):
        Kit.open("A")
    with pytest.raises(UserError, match="does not have that fingerprint"):
        command(f"--complete hub/roster.json --fingerprint {approved[:-1]} --out A")
    assert approved in command(f"--complete hub/roster.json --fingerprint {approved.upper()} --out A")
    command("--approve B/B.request A/A.request --coordinator moved:9000 --days 700 --out hub")
    command(f"--complete hub/roster.json --fingerprint {approved} --out A")
    kit = Kit.open("A")
    assert (kit.name, kit.roster_fingerprint, kit.roster.address) == ("A", approved, "moved:9000")


def test_a_coordinator_that_swaps_a_key_is_found_out(approved):
    command("--request B --out fake")
    command("--approve A/A.request fake/B.request --coordinator hub:8002 --out hub")
    swapped = Kit.open("hub").roster_fingerprint
    assert swapped != approved
    with pytest.raises(UserError, match="does not list the key of B"):
        command(f"--complete hub/roster.json --fingerprint {swapped} --out B")


@pytest.mark.parametrize("change", [{"address": "elsewhere:1"}, {"certificates": {}}, {"signature": 5}])
def test_an_altered_roster_is_refused(approved, tmp_path, change):
    (tmp_path / "altered").write_text(json.dumps(json.loads((tmp_path / "hub/roster.json").read_text()) | change))
    with pytest.raises(UserError, match="damaged or was altered"):
        command(f"--complete altered --fingerprint {approved} --out A")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--sites A a --coordinator h:1 --out new", "name a is taken"),
        ("--sites Coordinator --coordinator h:1 --out new", "is taken"),
        ("--sites ../A --coordinator h:1 --out new", "cannot name a site"),
        ("--sites A --coordinator h:70000 --out new", "HOST:PORT"),
        ("--sites A --out new", "Give --coordinator"),
        ("--sites A --coordinator h:1 --days 0 --out new", "--days must"),
        ("--sites A --coordinator h:1 --out hub", "never overwritten"),
        ("--request C --out A", "never overwritten"),
        ("--request C --days 5 --out new", "go with --sites"),
        ("--approve A/A.request --coordinator h:1 --out A", "never overwritten"),
        ("--approve A/A.request A/A.request --coordinator h:1 --out new", "is taken"),
        ("--approve hub/roster.json --coordinator h:1 --out new", "not a signing request"),
        ("--complete hub/roster.json --out A", "go together"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(approved, tmp_path, line, words):
    before = {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}
    with pytest.raises(UserError, match=words):
        command(line)
    assert before == {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}


def test_expired_early_and_strangers_kits_are_refused(federation, strangers, tmp_path, monkeypatch):
    shutil.copy(federation["A"].path / "roster.json", tmp_path)
    shutil.copy(strangers["A"].path / "key.pem", tmp_path)
    with pytest.raises(UserError, match="stranger's kit"):
        Kit.open(tmp_path)
    for days, words in {366: "expired on", -2: "clock"}.items():
        now = datetime.now(UTC) + timedelta(days=days)
        monkeypatch.setattr(identity, "datetime", Mock(now=Mock(return_value=now)))
        with pytest.raises(UserError, match=words):
            Kit.open(federation["A"].path)


def test_addresses():
    assert split_address("hub.example.org:8002") == ("hub.example.org", 8002)
    assert split_address("[::1]:1") == ("::1", 1)
