"""What a page says in words."""

import csv
import html
import json
import re
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import multilabel_confusion_matrix

import fedlightning
from fedlightning.models import MLP
from fedlightning.reports import lead, tables
from fedlightning.reports.audit import audit_warnings
from fedlightning.reports.details import class_tables, client_table
from fedlightning.reports.formats import percent
from fedlightning.reports.results import Results, Row
from fedlightning.reports.verdicts import verdicts
from tests.test_commands import TABLE


def top_of(folder):
    header = re.search("<header.*</header>", (folder / "report.html").read_text(), re.DOTALL)[0]
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", header)).split())


def table_of(folder, name):
    return {line[""]: line for line in csv.DictReader((folder / "tables" / f"{name}.csv").open(encoding="utf-8"))}


def test_a_test_file_is_no_client_and_a_page_says_what_time_order_left_out(tmp_path, caplog):
    lines = [
        f"{row % 7},{1_700_000_000 + row},{'scan' if row < 30 else ('normal', 'dos')[row % 2]}" for row in range(200)
    ]
    for name in ("past.csv", "other.csv"):
        (tmp_path / name).write_text("\n".join(["size,ts,label", *lines]))
    settings = {"data.path": tmp_path / "past.csv", "data.label": "label", "reference": "tree", "partition.clients": 2}
    fedlightning.fit(TABLE, settings | {"split.by": "strict_time"}, out=tmp_path / "time")
    assert "No sample of 'scan' is tested" in top_of(tmp_path / "time")
    fedlightning.fit(TABLE, settings | {"data.test_path": tmp_path / "other.csv"}, out=tmp_path / "file")
    assert json.loads((tmp_path / "file" / "metrics.json").read_text())["dataset"]["clients"] == 2
    caplog.clear()
    fedlightning.report([tmp_path / "file", tmp_path / "time"], out=tmp_path / "both")
    for text in (caplog.text, top_of(tmp_path / "both")):
        assert re.search("In “time[^”]*”: No sample of 'scan' is tested", text)


def scores_of(confusion, classes=("benign", "attack")):
    matrix = np.array(confusion)
    supports = matrix.sum(1).tolist()
    each = [{"support": n, "recall": confusion[i][i] / n if n else None} for i, n in enumerate(supports)]
    accuracy = float(matrix.trace() / matrix.sum())
    return {
        "samples": sum(supports),
        "accuracy": accuracy,
        "confusion": confusion,
        "classes": dict(zip(classes, each, strict=True)),
    }


def run_of(test, **more):
    return {"test": test, "clients": {}, "history": [], "best_round": 2, "rounds": 5} | more


def row_of(label, accuracies, method=None, **more):
    runs = {seed: [run_of({"accuracy": accuracy}, **more)] for seed, accuracy in accuracies.items()}
    return Row(label, method or label, runs)


def verdict(*rows):
    ((_, text),) = verdicts(Results("", False, "", list(rows)))
    return text


def test_a_runs_page_leads_with_its_model_data_round_and_result(folders):
    metrics, top = json.loads((folders / "table" / "metrics.json").read_text()), top_of(folders / "table")
    test = metrics["test"]
    assert top.startswith(f"MLP on rows.csv MLP, as of round {metrics['best_round']} of 3, classifies ")
    assert f"of {test['samples']} test rows rightly" in top and f"accuracy {test['accuracy']:.4f}" in top
    assert "trained under FedAvg by 3 clients" in top
    marks = re.findall(r"chosen: round (\d+)", (folders / "table" / "report.html").read_text())
    assert marks == [str(metrics["best_round"])] * 3  # on the scores, the loss and the weights


def test_a_reference_run_is_headed_by_its_model_and_has_no_round(folders):
    top = top_of(folders / "tree")
    assert top.startswith("Depth-5 tree on rows.csv") and "MLP" not in top and "round" not in top.lower()
    assert list(table_of(folders / "tree", "global")) == ["Depth-5 tree"]


def test_a_model_that_a_function_made_is_named_by_its_class(table_settings, tmp_path):
    settings = {key: value for key, value in table_settings.items() if key != "model"} | {"rounds": 1}
    fedlightning.fit(TABLE, settings, model=lambda shape, classes: MLP(shape, classes), out=tmp_path)
    assert top_of(tmp_path).startswith("MLP on rows.csv")


def test_a_client_that_misses_its_attacks_is_named_though_another_has_a_lower_accuracy():
    clients = {"quiet": scores_of([[44, 0], [43, 1]]), "noisy": scores_of([[0, 60], [0, 20]])}
    row = Row("a", "a", {0: [run_of(scores_of([[44, 60], [43, 21]]), clients=clients)]})
    assert lead.result_sentences(row, {"model": "mine.Net"}) == [
        "Net, as of round 2 of 5, classifies 38.7% of 168 test samples rightly. "
        "It finds 21 of 64 attack samples, with 60 false alarms on 104 benign samples.",
        "The weakest client is quiet, which finds 1 of its 44 attacks.",
    ]
    results = Results("", False, "", [row])
    (weakest,) = next(table for table in tables.score_tables(results) if table.name == "weakest").rows
    assert (weakest["client"], weakest["found"], weakest["attacks"]) == ("quiet", 1, 44)
    assert [line["false alarms"] for line in client_table(results, row, 1).rows] == [0, 60]


def test_a_test_set_without_attacks_is_not_passed_off_as_a_success():
    (answer,) = lead.result_sentences(Row("a", "a", {0: [run_of(scores_of([[9, 0], [0, 0]]))]}), {"model": "MLP"})
    assert "a model that never alerts would score as well" in answer


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 2)), min_size=1))
def test_each_classs_support_and_false_positives_equal_scikit_learns(pairs):
    confusion = [[pairs.count((true, predicted)) for predicted in range(3)] for true in range(3)]
    row = Row("a", "a", {0: [run_of(scores_of(confusion, "xyz"))]})
    lines = class_tables(Results("", False, "", [row]), row, 1)[0].rows
    expected = multilabel_confusion_matrix(*zip(*pairs, strict=True), labels=range(3))
    for line, ((passed, false), (missed, found)) in zip(lines, expected, strict=True):
        assert (line["support"], line["their number"]) == (missed + found, false)
        assert line["false positives"] == (false / (false + passed) if false + passed else None)


def test_every_client_of_a_crowd_has_its_scores_and_the_weakest_come_first(folders):
    stored = json.loads((folders / "crowd" / "metrics.json").read_text())["clients"]
    lines = table_of(folders / "crowd", "client_scores_1")
    assert lines.keys() == {name for name, scores in stored.items() if scores["samples"]} and len(lines) > 100
    for name, line in lines.items():
        shown = [float(line[column]) for column in ("support", "precision", "recall", "F1")]
        assert shown == [stored[name][key] for key in ("samples", "precision", "recall", "f1")]
    found = [int(line["found"]) / int(line["attacks"]) for line in lines.values() if int(line["attacks"])]
    assert found == sorted(found)


@pytest.mark.parametrize(
    ("share", "text"), [(0.5, "50.0%"), (1, "100%"), (0, "0%"), (0.99996, "99.996%"), (2e-4, "0.02%")]
)
def test_a_percentage_never_rounds_to_all_or_none(share, text):
    assert percent(share) == text


def test_a_row_wins_only_if_the_seeds_tell_it_from_every_other():
    best, worse = row_of("a", {0: 0.9, 1: 0.8, 2: 0.7}), row_of("b", {0: 0.8, 1: 0.69, 2: 0.61})
    assert verdict(worse, best) == (  # the gaps have a deviation of 0.01, and t is 4.303
        "a wins: test accuracy 0.8000 against 0.7000 for b, a difference of +0.1000 "
        "(95% interval +0.0752 to +0.1248, from 3 pairs of runs)."
    )
    text = verdict(worse, best, row_of("c", {0: 0.3, 1: 0.9, 2: 0.6}))
    assert text.startswith("The seeds cannot tell a from c:") and text.endswith("a does beat b.")


def test_an_unfinished_row_is_judged_on_the_seeds_that_both_have():
    text = verdict(row_of("lucky", {0: 0.9}), row_of("whole", {0: 0.95, 1: 0.5}), row_of("late", {}))
    assert text.startswith("whole is ahead of lucky: test accuracy 0.9500 against 0.9000. That rests on 1 pair of runs")
    assert text.endswith("finished run: late.")
    assert "share no seed" in verdict(row_of("a", {0: 0.9}), row_of("b", {1: 0.5}))
    assert verdict(row_of("a", {})) == "No run has a test score yet."


def test_a_settings_values_are_ranked_by_validation_and_not_by_test():
    rows = [
        row_of(name, {0: test, 1: test}, "m", validation={"f1": f1})
        for name, test, f1 in [("x", 0.9, 0.5), ("y", 0.6, 0.7)]
    ]
    assert verdict(*rows).startswith("y wins: validation F1 0.7000 against 0.5000")


def test_no_row_wins_over_one_with_other_test_samples():
    rows = [row_of(name, {0: score}, dataset={"test_digest": name}) for name, score in (("a", 0.9), ("b", 0.5))]
    assert "different samples, so none wins" in verdict(*rows)


def test_a_study_with_each_client_alone_says_for_how_many_joining_paid():
    def run(own, overall, **more):
        clients = {name: {"balanced_accuracy": score} for name, score in zip("xy", own, strict=True)}
        return run_of({"accuracy": overall, "balanced_accuracy": overall}, clients=clients) | more

    joined = [run((0.9, 0.7), 0.9, history=[{"clients": ["x", "y"]}])]
    alone = [run((0.8, 0.8), 0.5, alone=name) for name in "xy"]
    rows = [Row(name, name, {0: runs, 1: runs}) for name, runs in (("alone", alone), ("FedAvg", joined))]
    assert verdicts(Results("", False, "", rows))[0][1] == (
        "Against training alone, FedAvg is better for 2 of 2 clients and worse for 0 on the global test set. "
        "On their own test samples it is better for 1 of 2 clients and worse for 1."
    )


def test_a_study_says_who_won_and_what_each_row_changes(folders):
    assert re.match(
        "study tree wins: test accuracy .* from 3 pairs of runs.* Among the federations", top_of(folders / "study")
    )
    first, second, third = (line["changes"] for line in table_of(folders / "study", "changes").values())
    assert (first, third) == ("nothing", "reference: tree") and second.startswith("strategy: FedProx (mu: ")


def test_an_unfinished_study_counts_the_pairs_of_each_difference(folders):
    assert re.search("This study is unfinished.*from 2 pairs of runs", top_of(folders / "unfinished"))
    assert [line["pairs"] for line in table_of(folders / "unfinished", "differences").values()] == ["0", "2"]
    assert [line["changes"] for line in table_of(folders / "unfinished", "changes").values()][1] == "not begun"


@pytest.mark.parametrize(
    ("audit", "new_samples", "accuracy", "finding"),
    [
        ({"single_feature": {"name": "port", "accuracy": 0.97}}, 100, 0.9, "The feature port alone predicts"),
        ({"single_feature": {"name": "port", "accuracy": 0.95}}, 81, 0.9, None),
        ({}, 70, 0.9, "30.0% of the test samples have a copy in training. Without them, the accuracy is 50.0%"),
        ({"conflicting": 250}, 100, 0.9, "25.0% of the samples have the same features"),
        ({}, 100, 0.6, "no better than always answering the commonest class"),
    ],
)
def test_a_grave_finding_of_the_audit_is_a_warning(audit, new_samples, accuracy, finding):
    audit = {"samples": 1000, "conflicting": 0, "commonest_class": 0.6, "source_file": 0.6} | audit
    run = run_of(
        {"samples": 100, "accuracy": accuracy},
        audit=audit,
        test_without_copies={"samples": new_samples, "accuracy": 0.5},
    )
    warnings = audit_warnings(Results("", False, "", [Row("a", "a", {0: [run]})]))
    assert [finding in warning for warning in warnings] == ([True] if finding else [])


def test_a_runs_page_imports_no_heavy_library(folders, tmp_path):
    code = "import sys, fedlightning; fedlightning.report(sys.argv[1], out=sys.argv[2]); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code, folders / "table", tmp_path], text=True).split()
    assert (tmp_path / "report.html").exists() and not {"matplotlib", "scipy", "pandas", "torch"} & set(modules)
