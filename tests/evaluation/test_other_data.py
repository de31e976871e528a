"""`test` on another data set."""

import json
import shutil

import h5py
import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

import fedlightning
from fedlightning.cli import main
from fedlightning.errors import UserError
from tests.evaluation.conftest import QUICK, fit_table, predicted_on
from tests.samples import write_table


def scored_on(run, path, **options):
    return fedlightning.test(run.path, {"data.path": path}, **options)


def test_unknown_classes_count_as_attacks_and_stay_out_of_the_scores_by_class(table_run, other, save, capsys):
    other.loc[other.verdict == "Probe", "verdict"] = "Worm"
    other.loc[:9, "verdict"] = "Quiet"  # whatever they were, so some are missed
    path = save(other.replace({"Normal": "BENIGN"}))
    assert main(["test", str(table_run.path), f"--data.path={path}", "--json"]) == 0
    found, rows = json.loads(capsys.readouterr().out), predicted_on(table_run, path)
    truth, known = other.verdict != "Normal", other.verdict.isin(["Normal", "DoS"])
    both = found["attack_against_benign"]
    assert both["confusion"] == metrics.confusion_matrix(truth, rows.predicted != "Normal").tolist()
    assert both["auc"] == pytest.approx(metrics.roc_auc_score(truth, -rows.p_Normal), abs=1e-3)
    assert 0.8 < both["recall"] < 1
    assert found["unknown_classes"] == other.verdict[~known].value_counts().to_dict()
    assert found["test"]["samples"] == known.sum()
    assert found["test"]["accuracy"] == pytest.approx((rows.predicted == other.verdict)[known].mean())
    assert found["flagged"]["Quiet"]["share"] == pytest.approx((rows.predicted[:10] != "Normal").mean())

    stored, point = table_run["recall_at_false_positives"][1], found["recall_at_false_positives"][1]
    odds = np.log((rows.p_DoS + rows.p_Probe) / rows.p_Normal)
    assert point["threshold"] == stored["threshold"]
    assert point["false_positive_rate"] == pytest.approx((odds[~truth] > stored["threshold"]).mean())

    assert main(["test", str(table_run.path), f"--data.path={path}"]) == 0
    printed = capsys.readouterr().out
    assert f"{both['f1']:.4f}" in printed.splitlines()[2]
    assert "takes 1,000 benign validation samples" in printed


def test_an_arff_file_with_one_class_for_all_attacks(table_run, other, tmp_path, capsys):
    header = "@relation r\n@attribute 'level' real\n@attribute 'noise' real\n@attribute 'kind' {'tcp','udp','icmp'}\n"
    rows = other.assign(verdict=np.where(other.verdict == "Normal", "normal", "anomaly"))
    text = f"{header}@attribute 'verdict' {{'normal', 'anomaly'}}\n@data\n{rows.to_csv(index=False, header=False)}"
    (tmp_path / "test.arff").write_text(text)
    found = scored_on(table_run, tmp_path / "test.arff")["attack_against_benign"]
    assert (found["samples"], found["classes"]["attack"]["support"]) == (300, (other.verdict != "Normal").sum())
    assert found["f1"] > 0.95
    assert main(["test", str(table_run.path), f"--data.path={tmp_path / 'test.arff'}"]) == 0
    assert "By class" not in capsys.readouterr().out  # of benign rows alone, that would mislead


def test_copies_are_found_whatever_the_order_of_columns_and_categories(table_run, other, save):
    own = pd.read_csv(table_run.path.parent / "rows.csv", dtype=str)
    trained = own.iloc[fedlightning.predict(table_run.path, split="train", details=True)["sample"]]
    rows = pd.concat([other.assign(kind=other.kind.replace({"icmp": "arp"})), own[own.kind != "icmp"].head(200)])
    features = ["level", "noise", "kind"]
    expected = len(rows.merge(trained[features].drop_duplicates(), on=features))
    found = scored_on(table_run, save(rows.iloc[:, ::-1]))
    assert 140 < found["trained_on"] == expected < 300
    assert found["test_without_copies"]["samples"] == 500 - expected
    assert found["attack_against_benign_without_copies"]["samples"] == 500 - expected


def test_without_the_training_data_the_copies_are_unknown(other, save, tmp_path, capsys):
    run = fit_table(write_table(tmp_path / "rows.csv"), tmp_path / "run", rounds=1)
    for spoil in (lambda path: write_table(path, seed=5), lambda path: path.unlink()):
        spoil(tmp_path / "rows.csv")
        found = scored_on(run, save(other))
        assert found["trained_on"] is None
        assert "test_without_copies" not in found
    assert main(["test", str(run.path), f"--data.path={save(other)}"]) == 0
    assert "an unknown number were trained on" in capsys.readouterr().out


def test_a_benign_label_of_another_name_is_asked_for(table_run, other, save, caplog):
    expected, path = scored_on(table_run, save(other, "plain.csv")), save(other.replace({"Normal": "Natural"}))
    assert scored_on(table_run, path)["test"]["samples"] == (other.verdict != "Normal").sum()
    assert "No label means benign" in caplog.text
    assert scored_on(table_run, path, benign="natural")["attack_against_benign"] == expected["attack_against_benign"]
    with pytest.raises(UserError, match=r"neither the model nor the data have: .*Natural"):
        scored_on(table_run, path, benign="fine")


def test_a_model_without_a_benign_name_is_told_its_benign_class(other, save, tmp_path):
    run = fit_table(save(other.replace({"Normal": "fine"}), "rows.csv"), tmp_path / "run", rounds=1)
    assert "attack_against_benign" not in run
    path = save(other.replace({"DoS": "Worm"}))
    with pytest.raises(UserError, match=r"does not know the classes .*--benign"):
        scored_on(run, path)
    found = scored_on(run, path, benign="fine")["attack_against_benign"]
    assert found["classes"]["benign"]["support"] == (other.verdict == "Normal").sum()
    assert fedlightning.test(run.path, benign="fine")["attack_against_benign"]["samples"] == run["test"]["samples"]


def test_rows_of_unknown_classes_alone_and_rows_without_a_label(table_run, other, save, caplog):
    attacks = other[other.verdict == "DoS"].assign(verdict="Worm").reset_index(drop=True)
    attacks.loc[:1, "verdict"] = ""
    found = scored_on(table_run, save(attacks))
    assert "Dropped 2 row(s)" in caplog.text
    assert (found["test"]["samples"], found["samples"]) == (0, len(attacks) - 2)
    assert found["attack_against_benign"]["recall"] == 1
    assert main(["test", str(table_run.path), f"--data.path={save(attacks)}"]) == 0
    with pytest.raises(UserError, match="No sample has a label"):
        scored_on(table_run, save(attacks.assign(verdict="")))


def test_a_table_without_the_models_columns_is_refused_in_the_models_name(table_run, other, save):
    with pytest.raises(UserError, match=f"the model names the column '{other.columns[0]}'"):
        scored_on(table_run, save(other.iloc[:, 1:]))


def test_one_file_of_windows(window_run, tmp_path):
    folder = window_run.path.parent / "data" / "site-0"
    for part, trained in (("train", 230), ("test", 0)):
        path = shutil.copy(folder / f"10t-10n-{part}.hdf5", tmp_path)
        found = scored_on(window_run, path)
        with h5py.File(path) as file:
            assert found["attack_against_benign"]["classes"]["attack"]["support"] == file["set_y"][:].sum()
        assert found["trained_on"] == trained
    assert found["test"] == window_run["clients"]["site-0"] | {"loss": pytest.approx(found["test"]["loss"], rel=1e-4)}


def test_clients_use_their_own_models_on_other_data(window_run, tmp_path):
    data = window_run.path.parent / "data"
    settings = QUICK | {"data.path": data, "rounds": 1, "finetune.epochs": 3}
    run = fedlightning.fit("feddynst_flad", settings, out=tmp_path / "run", quiet=True)
    found = scored_on(run, data / "site-1" / "10t-10n-test.hdf5")
    assert run["clients"]["site-1"]["loss"] != pytest.approx(run["clients_global"]["site-1"]["loss"], rel=1e-3)
    for key in ("clients", "clients_global"):
        assert found[key]["site-1"]["loss"] == pytest.approx(run[key]["site-1"]["loss"], rel=1e-4)


@pytest.mark.slow
def test_a_model_of_nsl_kdd_on_kdd_cup_99(real_data, tmp_path):
    tables = real_data / "tables"
    settings = QUICK | {"data.path": tables / "nsl_kdd/KDDTest+.txt.gz", "data.schema": "nsl_kdd", "rounds": 1}
    run = fedlightning.fit("rbtnet_kdd", settings | {"local.epochs": 1}, out=tmp_path, quiet=True)
    found = scored_on(run, tables / "kddcup99/corrected.gz")
    assert found["attack_against_benign"]["classes"]["benign"]["support"] == 60_593
    assert found["samples"] == 311_029 > found["trained_on"] > 10_000  # NSL-KDD's test file is drawn from this one
