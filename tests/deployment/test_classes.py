"""Real sites with other classes than their source's usual ones."""

import pytest
import torch

import fedlightning
from fedlightning.config.reading import load_config
from fedlightning.deployment.terms import require_agreed, shared_settings
from fedlightning.errors import UserError
from tests.deployment.test_federation import SHORT, SITES, UNMASKED, federation, rows, weights, windows  # noqa: F401
from tests.test_commands import FLAD, metrics_of


@pytest.mark.parametrize("both", [[], pytest.param(UNMASKED, marks=pytest.mark.slow)], ids=["masked", "unmasked"])
def test_sites_agree_on_the_simulations_threshold(federation, rows, tmp_path, both):  # noqa: F811
    settings = SHORT | {"data.label": "verdict", "partition": "null", "data.keep": "[kind]"}
    run = federation.run("autoencoder_table", settings, rows, both, ["--disclose", "kind"])
    settings |= {"data.path": rows, "data.client_from": "folder", "devices": 1}
    expected = fedlightning.fit("autoencoder_table", settings, out=tmp_path / "simulated", quiet=True)
    assert weights(run, "best")["log_threshold"] != 0
    for folder in (run, tmp_path / SITES[0]):
        torch.testing.assert_close(weights(folder, "best"), weights(expected.path, "best"), rtol=0, atol=1e-4)
    assert metrics_of(run)["test"]["confusion"] == expected["test"]["confusion"]


@pytest.mark.slow
def test_sites_name_their_attack_types_only_if_they_allow_it(federation, windows):  # noqa: F811
    parties = federation.serve(FLAD, SHORT | {"data.attack_types": True, "rounds": 6})
    assert federation.end(*federation.join(windows, sites=SITES[:1])) == [2]
    assert "--disclose 'classes'" in federation.log(SITES[0])
    assert federation.end(parties, *federation.join(windows, "--disclose", "classes")) == [0] * 4
    metrics = metrics_of(federation.folder / "coordinator")
    assert list(metrics["test"]["classes"]) == ["benign", *SITES]
    assert len(metrics["validation_attack_scores"]) == 101


def test_a_site_goes_on_with_settings_that_were_sent_before_some_existed():
    agreed, sent = (shared_settings(load_config("feddynst_sites")[1]) for _ in range(2))
    del sent["split"]["by"], sent["data"]["init_args"]["attack_types"]
    require_agreed(sent, agreed)
    agreed["split"]["by"] = "time"
    with pytest.raises(UserError, match=r"split.by is random, not time"):
        require_agreed(sent, agreed)
