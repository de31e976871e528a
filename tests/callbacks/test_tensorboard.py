import json
import re
import subprocess
import sys
import time
from urllib.request import ProxyHandler, build_opener

import numpy as np
import pandas as pd
import pytest

import fedlightning
from fedlightning.callbacks.events import folder_names
from fedlightning.callbacks.pictures import heat_map
from tests.browser import chromium, needs_chromium
from tests.samples import write_table, write_window_folders
from tests.test_commands import FLAD, SMALL, TABLE, events_of, metrics_of

FIVE = {"accuracy": "accuracy", "precision": "precision", "recall": "recall", "F1": "f1", "AUC": "auc"}
CARDS = """[...document.querySelectorAll('scalar-card')]
  .filter(card => card.querySelector('line-chart')?.getBoundingClientRect().bottom <= innerHeight)
  .map(card => ({
    title: card.querySelector('.tag').textContent.trim(),
    lines: [...card.querySelectorAll('tb-data-table-content-row')].map(row => row.textContent.trim().split(/\\s/)[0]),
  }))"""
WEIGHT_CHARTS = """(() => {
  const inside = root => [...root.querySelectorAll('*')].flatMap(e => [e, ...e.shadowRoot ? inside(e.shadowRoot) : []]);
  const cards = inside(document).filter(e => e.localName == 'tf-custom-scalar-multi-line-chart-card');
  const matches = card => card.shadowRoot.querySelectorAll('.match-list-entry').length;
  return cards.length && cards.every(matches) && cards.map(card => [card.title, matches(card)]);
})()"""


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    return SMALL | {"data.path": write_window_folders(tmp_path_factory.mktemp("windows")), "model": "MLP"}


@pytest.fixture(scope="module")
def run(settings, tmp_path_factory):
    """Its rate is so high that a later round is worse."""
    changes = {"rounds": 8, "participation": 1, "local.learning_rate": 1, "local.epochs": 1}
    return fedlightning.fit(FLAD, settings | changes, out=tmp_path_factory.mktemp("logs") / "run").path


def curve(folder, tag):
    return {event.step: event.value for event in events_of(folder).Scalars(tag)}


def weights_of(run):
    return [json.loads(line) for line in (run / "weights.jsonl").read_text().splitlines()]


def test_the_leading_curves_repeat_the_tags_that_scripts_read(run):
    for name, key in FIVE.items():
        scripted = curve(run, f"validation/{key}")
        assert curve(run, f"Convergence/{key}") == curve(run / "scores" / name, "Convergence/Five scores") == scripted
        history = {entry["round"]: entry["validation"].get(key) for entry in metrics_of(run)["history"]}
        assert scripted[8] == pytest.approx(history[8])
    assert curve(run, "Convergence/Loss") == curve(run, "loss/cross_entropy")
    assert {"bytes/up", "client_weight/share/site-0", "client_validation/f1/site-0"} <= set(
        events_of(run).Tags()["scalars"]
    )


def test_each_client_has_a_line_in_shared_charts(run):
    for client in ("site-0", "site-3"):
        folder = run / "single_clients" / client
        assert curve(folder, "Weights/share") == curve(run, f"client_weight/share/{client}")
        assert curve(folder, "Each client/accuracy") == curve(run, f"client_validation/accuracy/{client}")
        assert curve(folder, "Each client/loss") == curve(run, f"client_loss/cross_entropy/{client}")


def test_clients_of_any_names_get_folders_of_their_own():
    assert folder_names(["plc-1", "../Werk Süd", ""]) == ["plc-1", "_Werk_Süd", "_"]
    assert folder_names(["a/b", "A b"]) == ["1_a_b", "2_A_b"]


def test_the_test_scores_stand_at_the_best_round(run):
    metrics = metrics_of(run)
    assert metrics["best_round"] < metrics["rounds"]
    assert curve(run, "test/accuracy") == {metrics["best_round"]: pytest.approx(metrics["test"]["accuracy"])}
    assert [event.step for event in events_of(run).Images("test/confusion matrix")] == [metrics["best_round"]]


def test_the_stored_weights_are_fedavgs_and_a_resume_keeps_each_round_once(settings, tmp_path):
    settings = settings | {"strategy": "FedAvg", "participation": 1}
    fedlightning.fit(FLAD, settings | {"rounds": 2}, out=tmp_path)
    with (tmp_path / "weights.jsonl").open("a") as file:
        file.write('{"round": 3, "least": 0}\n{"rou')  # as a kill leaves it
    fedlightning.fit(FLAD, settings | {"rounds": 3}, out=tmp_path, resume=True)
    shares = {f"site-{n}": pytest.approx(size / 521) for n, size in enumerate((230, 140, 90, 61))}
    assert [(line["round"], line["shares"]) for line in weights_of(tmp_path)] == [(n, shares) for n in (1, 2, 3)]
    assert [event.step for event in events_of(tmp_path / "scores" / "F1").Scalars("Convergence/Five scores")] == [
        0,
        1,
        2,
        3,
    ]


def test_a_crowds_weights_are_one_histogram_of_all_clients(tmp_path):
    settings = {"data.path": write_table(tmp_path / "rows.csv", 1000), "data.label": "verdict", "model": "MLP"}
    settings |= {"partition.clients": 100, "rounds": 1, "local.epochs": 1, "local.drop_last": False, "devices": 1}
    run = fedlightning.fit(TABLE, settings, out=tmp_path / "run").path
    (event,) = events_of(run).Histograms("Weights/share")
    assert (sum(event.histogram_value.bucket), event.histogram_value.sum) == (100, pytest.approx(1))
    (line,) = weights_of(run)
    assert "shares" not in line and line["least"] <= 0.01 <= line["most"]


def test_no_weights_are_shown_where_the_updates_stand_for_one_noisy_mean(settings, tmp_path):
    private = {"strategy": "FedAvg", "rounds": 1, "privacy.epsilon": 8, "privacy.unit": "client"}
    fedlightning.fit(FLAD, settings | private, out=tmp_path)
    assert not [*tmp_path.glob("weights.jsonl"), *tmp_path.glob("figures/weights*")]
    assert not [tag for tag in events_of(tmp_path).Tags()["images"] if tag.startswith("Weights")]
    assert "Weights/share" not in events_of(tmp_path / "single_clients" / "site-0").Tags()["scalars"]


@pytest.mark.parametrize("values", [[[0, 0]], [[np.nan, 0.5]], [[-1.0, np.inf]], [[1, 10**9]]])
def test_a_heat_map_takes_any_values_and_names(values):
    picture = heat_map(pd.DataFrame(values, ["$\\a\n Überlast"], ["x" * 200, ""]), "title")
    assert picture.mode == "RGB" and max(picture.size) < 1000 and len(picture.getcolors(10**6)) > 2


@needs_chromium
def test_tensorboard_opens_on_the_five_scores_and_the_loss_and_draws_the_weights_together(run, tmp_path):
    command = [sys.executable, "-m", "tensorboard.main", f"--logdir={run.parent}", "--host=127.0.0.1", "--port=0"]
    with subprocess.Popen([*command, "--load_fast=false"], stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(found[0] for line in server.stderr if (found := re.search(r"http://127.0.0.1:\d+/", line)))
            wait_until_loaded(url)
            with chromium(tmp_path) as browser:
                browser.open(url, 1280, 800)
                first, second = browser.wait_for(
                    f"(cards => cards[1]?.lines.length && cards[0].lines[4] && cards)({CARDS})"
                )
                assert (first["title"], second["title"]) == ("Convergence/Five scores", "Convergence/Loss")
                assert sorted(first["lines"]) == sorted(f"run/scores/{name}" for name in FIVE)
                browser.open(f"{url}?tagFilter=Weights/share$#timeseries", 1280, 800)
                (shares,) = browser.wait_for(f"(cards => cards[0]?.lines[3] && cards)({CARDS})")
                assert sorted(shares["lines"]) == [f"run/single_clients/site-{n}" for n in range(4)]
                browser.open(f"{url}#custom_scalars", 1280, 800)
                titles = ["Share of the mean", "A: agreement", "L: low loss", "Q: quality"]
                assert browser.wait_for(WEIGHT_CHARTS) == [[title, 4] for title in titles]
        finally:
            server.terminate()


def wait_until_loaded(url):
    """The server answers before it has read the events."""
    direct = build_opener(ProxyHandler({}))
    for _ in range(600):
        tags = json.load(direct.open(f"{url}data/plugin/scalars/tags"))
        if len(tags) == 1 + len(FIVE) + 4 and "test/accuracy" in tags["run"]:
            return
        time.sleep(0.1)
    pytest.fail("TensorBoard has not read the run")
