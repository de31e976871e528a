"""`predict` and `importance`."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

import fedlightning
from fedlightning.cli import main
from fedlightning.errors import UserError
from fedlightning.evaluation.importance import shuffle
from tests.evaluation.conftest import fit_table, predicted_on
from tests.samples import make_dataset


@pytest.mark.parametrize("name", ["table_run", "window_run"])
def test_the_predictions_give_the_runs_test_scores(name, request, tmp_path):
    run = request.getfixturevalue(name)
    for _ in range(2):  # an earlier file of predictions is replaced
        assert main(["predict", str(run.path), f"--out={tmp_path / 'p.csv'}"]) == 0
    rows, classes = pd.read_csv(tmp_path / "p.csv"), list(run["test"]["classes"])
    assert list(rows) == ["client", "label", "predicted", *(f"p_{name}" for name in classes)]
    pd.testing.assert_frame_equal(rows, fedlightning.predict(run.path))
    assert metrics.confusion_matrix(rows.label, rows.predicted, labels=classes).tolist() == run["test"]["confusion"]
    assert rows.client.value_counts().to_dict() == {name: own["samples"] for name, own in run["clients"].items()}
    right = rows.iloc[:, 3:].to_numpy()[np.arange(len(rows)), list(map(classes.index, rows.label))]
    assert -np.log(right).mean() == pytest.approx(run["test"]["loss"], rel=1e-4)


def test_what_fit_returns_stands_for_its_folder(other, save, tmp_path):
    settings = {"data.path": save(other), "data.label": "verdict", "reference": "tree"}
    tree = fedlightning.fit("rbtnet_table", settings, out=tmp_path / "tree")
    assert fedlightning.report(tree) == tmp_path / "tree" / "report.html"
    with pytest.raises(UserError, match=r"^\S+tree is a run of a reference model"):
        fedlightning.predict(tree)


def test_the_stored_threshold_comes_from_the_validation_samples(table_run):
    def odds(split):
        rows = fedlightning.predict(table_run.path, split=split)
        return np.log((rows.p_DoS + rows.p_Probe) / rows.p_Normal), rows.label == "Normal"

    (validation, benign), (test, is_benign) = odds("validation"), odds("test")
    too_few, point = table_run["recall_at_false_positives"]
    assert 100 <= point["validation_benign"] == benign.sum() < 200  # so one false positive is allowed
    assert point["threshold"] == pytest.approx(np.sort(validation[benign])[-2], abs=1e-4)
    assert point["recall"] == (test[~is_benign] > point["threshold"]).mean()
    assert point["false_positive_rate"] == (test[is_benign] > point["threshold"]).mean()
    assert too_few["threshold"] is too_few["recall"] is None


def test_every_row_of_another_table_is_predicted_in_order_with_or_without_labels(table_run, other, save, caplog):
    whole = predicted_on(table_run, save(other, "whole.csv"))
    assert whole.label.tolist() == other.verdict.tolist()
    other.loc[3:4, "verdict"] = ["", "Worm"]
    partly = predicted_on(table_run, save(other, "partly.csv"))
    assert partly.label.tolist() == other.verdict.tolist()
    unlabelled = predicted_on(table_run, save(other.drop(columns="verdict")))
    assert set(unlabelled.label) == {""}
    assert "The labels are left empty" in caplog.text
    for rows in (partly, unlabelled):
        pd.testing.assert_frame_equal(rows.drop(columns="label"), whole.drop(columns="label"))
    with pytest.raises(UserError, match="'level'"):
        predicted_on(table_run, save(other.drop(columns="level")))
    with pytest.raises(UserError, match="no column 'verdikt'"):
        fedlightning.predict(table_run.path, {"data.path": save(other), "data.label": "verdikt"})


def test_names_stay_text_and_no_other_file_is_overwritten(other, save, tmp_path):
    path = save(other.replace({"DoS": "=1+1"}))
    run, before = fit_table(path, tmp_path / "run", rounds=1), path.read_bytes()
    assert "=1+1" in set(fedlightning.predict(run.path, out=tmp_path / "p.csv", details=True).label)
    assert not any(cell.startswith("=") for cell in (tmp_path / "p.csv").read_text().replace("\n", ",").split(","))
    assert main(["predict", str(run.path), f"--out={path}"]) == 2
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("predict --out p.csv --rounds 9", "no other settings"),
        ("predict --out p.csv --client client_0", "no models of their own"),
        ("predict --out p.csv --split train --data.path other.csv", "own data have splits"),
        ("predict --out absent/p.csv", "Cannot write"),
        ("importance --repeats 1", "a spread takes 2"),
        ("importance --max_samples 0", "takes 2 or more"),
    ],
)
def test_what_cannot_be_obeyed_is_refused(table_run, other, tmp_path, monkeypatch, capsys, command, message):
    monkeypatch.chdir(tmp_path)
    name, *flags = command.split()
    assert main([name, str(table_run.path), *flags]) == 2
    assert message in capsys.readouterr().err


def test_importance_finds_the_columns_that_decide(table_run, tmp_path, capsys):
    assert main(["importance", str(table_run.path), f"--out={tmp_path / 'i.csv'}"]) == 0
    assert "validation samples" in capsys.readouterr().out
    found = fedlightning.importance(table_run.path)
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "i.csv"), found)
    assert set(found.feature[:2]) == {"level", "kind"}  # `kind` is three inputs
    assert found.importance[1] > 0.2 > 0.02 > abs(found.importance[2])
    assert (found.deviation[:2] > 0).all()
    assert found.attrs["baseline"] == table_run["history"][table_run["best_round"] - 1]["validation"]["f1"]


def test_importance_is_what_a_shuffled_file_loses(table_run, other, save):
    def accuracy(rows):
        return fedlightning.test(table_run.path, {"data.path": save(rows)})["test"]["accuracy"]

    falls = [
        accuracy(other) - accuracy(other.assign(kind=other.kind.sample(frac=1, random_state=n).values))
        for n in range(4)
    ]
    found = fedlightning.importance(table_run.path, {"data.path": save(other)}, score="accuracy", repeats=20)
    assert found.set_index("feature").importance["kind"] == pytest.approx(np.mean(falls), abs=0.025)


def test_importance_of_windows_and_with_unknown_classes(window_run, table_run, other, save):
    found = fedlightning.importance(window_run.path, score="loss", max_samples=100)
    assert set(found.feature[:2]) == {"timestamp", "packet_length"}
    assert found.attrs["samples"] == "100 of 120 validation samples"
    found = fedlightning.importance(table_run.path, {"data.path": save(other.replace({"DoS": "Worm"}))})
    assert (found.feature[0], found.attrs["score"]) == ("level", "F1 of attack against benign")


@given(st.lists(st.integers(1, 4), min_size=2, max_size=8), st.integers(0, 99))
def test_a_shuffled_window_keeps_its_length_and_its_other_features(lengths, seed):
    rng, length = np.random.default_rng(seed), np.array(lengths)
    x = rng.integers(1, 3, (len(length), 4, 2)).astype(np.float32) * (np.arange(4) < length[:, None])[..., None]
    windows, donors = make_dataset(["benign"] * len(x), x=x.copy(), length=length), rng.permutation(len(x))
    expected, found = x.copy(), x.copy()
    for window, donor in enumerate(donors):
        for packet in range(length[window]):
            expected[window, packet, 1] = x[donor, packet % length[donor], 1]
    changed, shuffled = shuffle(windows, 1, donors)
    found[changed] = shuffled.x
    np.testing.assert_array_equal(found, expected)
    np.testing.assert_array_equal(windows.x, x)
