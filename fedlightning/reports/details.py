"""One row in detail: its classes, its clients and its confusion matrix. Counts are sums over its runs."""

import numpy as np

from fedlightning.display import SCORES
from fedlightning.reports.alarms import Alarms
from fedlightning.reports.formats import Cell, Table, make_table
from fedlightning.reports.results import Results, Row, at

_CLASSES_IN_A_MATRIX = 30
_CLIENTS_IN_ORDER = 30  # of more, the weakest come first
_CLIENTS_OF_A_RUN, _CLIENTS_OF_A_ROW = 1000, 100  # metrics.json has them all
_SUMS = " Counts are sums over the runs, and scores their mean ± standard deviation over the seeds."


def weakest_client(row: Row) -> tuple[str, Alarms] | None:
    with_attacks = ((name, alarms) for name, alarms in row.client_alarms.items() if alarms.attacks)
    return min(with_attacks, key=lambda each: each[1].weakness, default=None)


def class_tables(results: Results, row: Row, number: int) -> list[Table]:
    tests = [metrics["test"] for metrics in row.all_runs if metrics["test"]["samples"]]
    places = {name: place for place, name in enumerate(dict.fromkeys(n for test in tests for n in test["classes"]))}
    total = np.zeros((len(places), len(places)), int)
    for test in tests:
        own = [places[name] for name in test["classes"]]
        total[np.ix_(own, own)] += test["confusion"]
    supports, mistaken, sums = total.sum(1).tolist(), (total.sum(0) - total.diagonal()).tolist(), _sums(row)

    classes, samples = [], sum(supports)
    for name, support, count in zip(places, supports, mistaken, strict=True):
        scores = {
            SCORES[key]: _score(row, "test", "classes", name, key) for key in ("precision", "recall", "f1", "auc")
        }
        rate = count / (samples - support) if samples > support else None
        classes.append({"": name, "support": support, **scores, "false positives": rate, "their number": count})
    note = "A class's false positives are the other classes' samples that were taken for it, as a share of those."
    tables = [make_table(results, f"classes_{number}", "Each class in the global test set", note + sums, classes)]

    labels = dict.fromkeys(name for metrics in row.all_runs for name in metrics.get("labels", ()))
    if labels.keys() - places.keys():
        lines = (
            {"": name, "support": sum(at("labels", name, "samples")(metrics) or 0 for metrics in row.all_runs)}
            | {"recall": _score(row, "labels", name, "accuracy")}
            for name in labels
        )
        note = "The share of each label's test samples that got the right class."
        tables.append(make_table(results, f"labels_{number}", "Each attack type", note + sums, lines))
    if len(places) <= _CLASSES_IN_A_MATRIX:
        counts = zip(places, total.tolist(), strict=True)
        lines = ({"": name} | dict(zip(places, line, strict=True)) for name, line in counts)
        note = "True classes down, predicted ones across" + (f"; the sum of {len(tests)} runs." if sums else ".")
        title = "Confusion matrix" if results.kind == "run" else f"Confusion matrix of {row.label}"
        tables.append(make_table(results, f"confusion_{number}", title, note, lines))
    return tables if places else []


def client_table(results: Results, row: Row, number: int) -> Table:
    tests, alarms = row.client_tests, row.client_alarms
    names, note = list(tests), "A client that has a model of its own uses it."
    if len(names) > _CLIENTS_IN_ORDER:
        most = _CLIENTS_OF_A_RUN if results.kind == "run" else _CLIENTS_OF_A_ROW
        names = sorted(names, key=lambda name: (alarms[name].weakness, tests[name][0]["accuracy"]))[:most]
        note += " Those that miss the largest share of their attacks come first."
        if len(tests) > most:
            note += f" These are {most:,} of {len(tests):,}; metrics.json has all."

    def line(name: str) -> dict[str, Cell]:
        counted = alarms[name].attacks + alarms[name].benign > 0
        counts = {
            "attacks": alarms[name].attacks,
            "found": alarms[name].found,
            "false alarms": alarms[name].false_alarms,
        }
        support = {"": name, "support": sum(scores["samples"] for scores in tests[name])}
        if len(row.runs) == 1:
            scores = {title: tests[name][0].get(key) for key, title in SCORES.items()}
        else:
            scores = {title: row.spread(at("clients", name, key)) for key, title in SCORES.items()}
        return support | (counts if counted else {}) | scores

    if any("weighted" in scores[0] for scores in tests.values()):
        note += " Precision, recall, F1 and AUC are macro means. An attack is found if it is taken for any attack."
    note += _sums(row)
    return make_table(results, f"client_scores_{number}", "Each client's own test samples", note, map(line, names))


def _score(row: Row, *keys: str) -> Cell:
    return at(*keys)(row.all_runs[0]) if len(row.all_runs) == 1 else row.spread(at(*keys))


def _sums(row: Row) -> str:
    return _SUMS if len(row.all_runs) > 1 else ""
