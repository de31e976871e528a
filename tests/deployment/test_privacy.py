"""Privacy and compression at real sites, each in a forked process."""

import json
import os
import shutil
import signal

import pytest
import torch

from fedlightning.config.reading import load_config
from fedlightning.deployment import joining
from fedlightning.deployment.terms import shared_settings, site_settings
from fedlightning.errors import UserError
from fedlightning.federation.host import Host
from tests.deployment import test_federation
from tests.deployment.test_federation import ROWS, SHORT, SITES, UNMASKED, simulated, weights
from tests.test_commands import FLAD, TABLE, metrics_of

federation, windows, rows = test_federation.federation, test_federation.windows, test_federation.rows
SMALL = SHORT | {"model": "MLP", "local.batch_size": 1000}
PRIVATE = "--privacy.epsilon=2"


def accounts(federation, site):
    return list(json.loads((federation.folder / "kits" / site / "ledger.json").read_text())["runs"].values())


def test_no_coordinator_loosens_a_sites_budget():
    sent = shared_settings(load_config(FLAD, {"privacy.epsilon": 40, "privacy.delta": 0.01})[1])
    privacy = site_settings(sent, "a", ["--privacy.epsilon", "2"], ())[0].privacy
    assert (privacy.epsilon, privacy.delta) == (2, 1e-5)
    with pytest.raises(UserError, match="simulated runs"):
        site_settings(sent | {"privacy": sent["privacy"] | {"unit": "client"}}, "a", [], ())


def test_a_private_preview_is_true_and_pays_nothing(federation, windows):
    flags, kit = {"data.path": windows / SITES[0], "privacy.epsilon": 2}, federation.folder / "kits" / SITES[0]
    text = joining.preview(flags, kit=kit, out=federation.folder / "site", config=FLAD)
    assert "No losses and no scores" in text and "histogram" not in text and not (kit / "ledger.json").exists()


def test_sites_keep_their_own_budgets_over_kills_and_runs(federation, windows):
    def die_in_second_round(owner, method, after):
        def patch():
            original, calls = getattr(owner, method), []

            def dying(*arguments):
                calls.append(result := original(*arguments))
                return os.kill(os.getpid(), signal.SIGKILL) if len(calls) == after else result

            setattr(owner, method, dying)

        return patch

    serving = federation.serve(FLAD, SMALL)
    steady = federation.join(windows, PRIVATE, sites=SITES[:1])
    trained = federation.join(windows, PRIVATE, sites=SITES[1:2], patch=die_in_second_round(Host, "train", 2))
    masked = federation.join(windows, PRIVATE, sites=SITES[2:], patch=die_in_second_round(joining, "record_sent", 5))
    assert federation.end(*trained) == [-signal.SIGKILL]
    assert federation.end(*federation.join(windows, sites=SITES[1:2])) == [2]
    assert "joined with ε = 2" in federation.log(SITES[1])
    again = federation.join(windows, PRIVATE, sites=SITES[1:2])
    assert federation.end(*masked) == [-signal.SIGKILL]
    assert federation.end(serving, *steady, *again, *federation.join(windows, PRIVATE, sites=SITES[2:])) == [0] * 4

    metrics = metrics_of(federation.folder / "coordinator")
    assert 1.98 < metrics["privacy"]["epsilon"] <= 2 and metrics["privacy"]["unit"] == "window"
    assert metrics["test"]["samples"] == 0 and not metrics["history"][0]["losses"] and metrics["best_round"] == 3
    assert metrics["steps"] == 8 and "budget is spent" in federation.log(SITES[1])
    assert [accounts(federation, site)[0]["taken"] for site in SITES] == [3, 3, 3]
    sent = [json.loads(line) for line in (federation.folder / SITES[2] / "sent.jsonl").read_text().splitlines()]
    assert len(sent) == len({entry["sha256"] for entry in sent}) + 1  # one answer twice, with the same bytes
    own = metrics_of(federation.folder / SITES[0])
    assert own["privacy"]["site"] == SITES[0] and own["test"]["samples"] and own["training_alone"]

    for party in ("coordinator", "disk", *SITES):
        shutil.rmtree(federation.folder / party)
    federation.serve(FLAD, SMALL)
    refused = [*federation.join(windows, PRIVATE, sites=SITES[:1]), *federation.join(windows, sites=SITES[1:2])]
    assert federation.end(*refused) == [2, 2] and not (federation.folder / SITES[0] / "sent.jsonl").exists()
    assert "other runs on these data" in federation.log(SITES[0]) and "privately before" in federation.log(SITES[1])


@pytest.mark.slow
def test_private_tables_name_no_category(federation, rows):
    stated = {"data.classes": ["Normal", "DoS", "Probe"], "data.categorical": ["kind"], "privacy.epsilon": 2}
    run = federation.run(TABLE, ROWS | stated | {"local.batch_size": 1000}, rows)
    assert metrics_of(run)["privacy"]["unit"] == "row"
    assert not any("icmp" in (federation.folder / site / "sent.jsonl").read_text() for site in SITES)


@pytest.mark.slow
def test_one_site_may_be_private_alone(federation, windows):
    parties = [federation.serve(FLAD, SMALL, *UNMASKED), *federation.join(windows, *UNMASKED, sites=SITES[1:])]
    assert federation.end(*parties, *federation.join(windows, *UNMASKED, PRIVATE, sites=SITES[:1])) == [0] * 4
    metrics = metrics_of(federation.folder / "coordinator")
    assert "privacy" not in metrics and [metrics["clients"][site]["samples"] for site in SITES] == [0, 30, 30]


def test_compression_needs_masking_off_and_then_equals_the_simulations(federation, windows, tmp_path):
    settings = SMALL | {"upload.bits": 4, "upload.keep": 0.2}
    assert federation.end(federation.serve(FLAD, settings)) == [2]
    assert "cannot be compressed" in federation.log("coordinator")
    run, expected = (
        federation.run(FLAD, settings, windows, UNMASKED),
        simulated(FLAD, settings, windows, tmp_path / "fit"),
    )
    torch.testing.assert_close(weights(run), weights(expected.path), rtol=0, atol=0)
    assert metrics_of(run)["history"][0]["bytes"] == expected["history"][0]["bytes"]
