"""A search picks by validation, and shows the test scores of its winners alone."""

import json
import re
import shutil
from itertools import product

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import fedlightning
from fedlightning.cli import main
from fedlightning.errors import UserError
from fedlightning.reports.results import read_results
from fedlightning.studies.search import drawn, grid
from tests.samples import write_window_folders
from tests.test_commands import FLAD, flags

RATES, WIDTHS = [0.00001, 0.02], [2, 16]
SEARCH = {
    "bases": {str(FLAD): {"model": "MLP", "strategy": "FedAvg"}},
    "seeds": 2,
    "search": "grid",
    "pick_by": "accuracy",
    "vary": {"local.learning_rate": RATES, "model.hidden": WIDTHS},
}


def write_search(folder, **changes):
    study = {key: value for key, value in (SEARCH | changes).items() if value is not None}
    (folder / "search.yaml").write_text(yaml.safe_dump(study, sort_keys=False))
    return folder / "search.yaml"


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    data = write_window_folders(tmp_path_factory.mktemp("windows"))
    return {"data.path": data, "rounds": 2, "local.epochs": 1, "accelerator": "cpu", "compile": False, "devices": 1}


@pytest.fixture(scope="module")
def searched(small, tmp_path_factory):
    folder = tmp_path_factory.mktemp("search")
    fedlightning.sweep(write_search(folder), small, out=folder / "out")
    return folder


@pytest.fixture
def out(searched, tmp_path):
    return shutil.copytree(searched / "out", tmp_path / "out")


def mean_validation(arm):
    runs = [json.loads(path.read_text()) for path in arm.glob("*/metrics.json")]
    return sum(run["history"][run["best_round"] - 1]["validation"]["accuracy"] for run in runs) / len(runs)


def mark_tests(arms, accuracy):
    """Gives every test score of these arms a value that can be searched for."""

    def marked(value):
        if isinstance(value, dict):
            return {key: marked(inner) for key, inner in value.items()}
        return accuracy if isinstance(value, float) else value

    for path in (path for arm in arms for path in arm.glob("*/metrics.json")):
        metrics = json.loads(path.read_text())
        keys = ("test", "test_without_copies", "clients", "labels", "attack_against_benign")
        path.write_text(json.dumps(metrics | {key: marked(metrics[key]) for key in keys}))


def shown(out):
    page = re.sub(r"base64,[^\"]*|<svg.*?</svg>", "", (out / "report.html").read_text(), flags=re.S)
    return page + "".join(path.read_text() for path in out.glob("tables/*"))


def test_validation_picks_the_winner_and_no_other_test_score_shows(searched, small, out, capsys):
    *losers, winner = sorted((out / "runs").iterdir(), key=mean_validation)
    assert len(losers) == 3
    mark_tests(losers, 0.9973), mark_tests([winner], 0.1237)  # by test, the winner would be last
    assert main(["sweep", f"--config={searched / 'search.yaml'}", *flags(small), f"--out={out}"]) == 0
    printed = capsys.readouterr()
    assert "0 runs to do" in printed.err
    assert f"{mean_validation(winner):.4f}" in printed.out
    for text in (printed.out, shown(out)):
        assert "0.1237" in text
        assert "0.9973" not in text
    assert [row.arms for row in read_results(out).rows] == [(winner.name,)]


def test_an_unfinished_search_shows_no_test_score_and_goes_on(searched, small, out):
    arms, winner = list((out / "runs").iterdir()), read_results(out).rows[0].arms
    mark_tests(arms, 0.1237)
    fedlightning.report(out)
    shutil.rmtree(min(arms, key=mean_validation) / "seed_1")
    fedlightning.report(out)
    assert "0.1237" not in shown(out)
    assert "no winner yet" in shown(out)
    assert fedlightning.sweep(searched / "search.yaml", small, out=out).rows[0].arms == winner


def test_a_failed_trial_cannot_win(out):
    *_, second, first = sorted((out / "runs").iterdir(), key=mean_validation)
    (first / "seed_0" / "metrics.json").unlink()
    study = json.loads((out / "study.json").read_text()) | {"failed": {f"runs/{first.name}/seed_0": "it crashed"}}
    (out / "study.json").write_text(json.dumps(study))
    assert read_results(out).rows[0].arms == (second.name,)


def test_a_random_search_reuses_runs_and_picks_for_each_method(small, out, tmp_path):
    methods = {"search": {}, "even": {"strategy": "Uniform"}}
    study = write_search(tmp_path, search="random", trials=2, methods=methods, seeds=1, pick_by="loss")
    results = fedlightning.sweep(study, small, out=out)
    assert len(list(out.glob("runs/*"))) == 4 + 2
    assert [row.method for row in results.rows] == ["search", "even"]
    for method, best in results.search.best.items():
        assert best.scores == min(trial.scores for trial in results.search.trials if trial.method == method)


def test_reference_models_can_be_searched(small, tmp_path):
    study = write_search(tmp_path, search="one_at_a_time", vary={"reference": ["tree", "knn"]}, seeds=1)
    search = fedlightning.sweep(study, small, out=tmp_path / "out").search
    assert [trial.state for trial in search.trials] == ["done", "done"]
    assert search.trials[0].scores >= search.trials[1].scores > [0.5]


def test_a_grid_has_every_combination():
    trials = list(grid({"a": [1, 2], "b": {"x": {"c": 3}, "y": {}}}))
    assert [tuple(words.values()) for words, _ in trials] == list(product("12", "xy"))
    assert [settings for _, settings in trials] == [{"a": 1, "c": 3}, {"a": 1}, {"a": 2, "c": 3}, {"a": 2}]


@given(st.integers(0, 2**32), st.floats(1e-9, 1e3), st.floats(1.001, 1e3))
def test_draws_lie_in_their_ranges_and_more_trials_keep_the_first(seed, low, ratio):
    ends = [low, low * ratio]
    vary = {"a": {"uniform": ends}, "b": {"log_uniform": ends}, "c": {"integers": [2, 4]}, "d": ["x", "y"]}
    trials = list(drawn(vary, 6, seed))
    assert len({repr(trial) for trial in trials}) == 6
    assert list(drawn(vary, 3, seed)) == trials[:3] != list(drawn(vary, 3, seed + 1))
    for _, values in trials:
        assert ends[0] <= min(values["a"], values["b"]) <= max(values["a"], values["b"]) <= ends[1]
        assert (values["c"], values["d"]) in product([2, 3, 4], "xy")


def test_a_logarithmic_range_fills_its_decades_evenly():
    rates = [values["a"] for _, values in drawn({"a": {"log_uniform": ["1e-4", 1]}}, 400, 0)]
    assert sum(rate < 0.01 for rate in rates) == pytest.approx(200, abs=30)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"search": "bayes"}, "choose from grid, random"),
        ({"search": "random"}, "needs trials"),
        ({"trials": 3}, "no other study"),
        ({"pick_by": "test_f1"}, "one of f1, accuracy"),
        ({"vary": None}, "needs vary"),
        ({"vary": {"rounds": {"integers": [1, 3]}}}, "only `search: random`"),
        ({"search": "random", "trials": 2, "vary": {"rounds": {"log_uniform": [0, 3]}}}, "a range such as"),
        ({"vary": {"split.validation": [0.1, 0.2]}}, "no effect"),
        ({"vary": {"control.unseen_client": ["site-0", "site-1"]}}, "validated on different samples"),
        ({"vary": {"rounds": [1, 2], "faults.scale": [2, 3]}}, "faults.scale has no effect"),
        ({"vary": {"rounds": [1, 0]}}, "rounds = 0"),
        ({"vary": {"rounds": list(range(1, 40)), "model.hidden": list(range(1, 40))}}, "1,521 trials"),
    ],
)
def test_a_faulty_search_is_refused_before_it_starts(small, tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        fedlightning.sweep(write_search(tmp_path, **changes), small, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()
