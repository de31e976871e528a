"""A report's tables."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from statistics import mode
from typing import Any

import numpy as np

from fedlightning.display import SCORES, UNSENT_SCORES, privacy_statement
from fedlightning.reports.formats import Cell, Table
from fedlightning.reports.joining import NOTE, joining_rows
from fedlightning.reports.results import Measure, Metrics, Results, Row, at, defined_mean, megabytes, paired_difference

_COLUMNS_SHOWN = 30  # clients or classes side by side; metrics.json has them all
_SHARE_OF_ERRORS = 0.5  # that knowing the source file must remove, for a warning


def score_tables(results: Results) -> list[Table]:
    """The measured tables, each followed by those that a paper printed for it."""
    joining = _table(
        results, "joining", "Did joining beat training alone?", NOTE, joining_rows(results, _COLUMNS_SHOWN)
    )
    measured = [
        search_table(results),
        global_table(results),
        _beside_alone(results),
        _privacy(results),
        joining,
        _differences(results),
        *_clients(results),
        _personal(results),
    ]
    measured += [_classes(results), _rounds(results)]
    tables = [shown for table in measured for shown in _with_quotes(table, results)]
    return [table for table in tables if len(table.columns) > 1]


def search_table(results: Results) -> Table:
    if not results.search:
        return _table(results, "search", "", "", [])
    return _table(results, "search", results.search.title, results.search.note, results.search.rows())


def global_table(results: Results) -> Table:
    def cells(row: Row) -> dict[str, Cell]:
        scores = {name: row.spread(at("test", key)) for key, name in SCORES.items()}
        return {"seeds": len(row.runs), **scores, "weighted F1": row.spread(at("test", "weighted", "f1"))}

    note = (
        "Each run's best round by validation; mean ± standard deviation over the seeds. Precision, recall, F1 and AUC "
        "are the attack class's for windows, and macro means for tables. False positives are a share of benign samples."
    )
    return _table(results, "global", "Global test set", note, ({"": row.label} | cells(row) for row in results.rows))


def _beside_alone(results: Results) -> Table:
    """For a real site's run."""
    rows = [
        {"": label} | _spreads(row, {name: at(*place, key) for key, name in SCORES.items()})
        for row in results.rows
        for metrics in row.all_runs
        if "training_alone" in metrics
        for label, place in (("federated", ("clients", metrics["site"])), ("trained alone", ("training_alone",)))
    ]
    note = "All test scores on this page are on this site's samples alone. The curves are the whole federation's."
    return _table(results, "alone", "This site's own test samples", note, rows)


def audit_tables(results: Results) -> list[Table]:
    if not _audited(results):  # a coordinator has no samples
        return []

    def copies(metrics: Metrics) -> int:
        return metrics["test"]["samples"] - metrics["test_without_copies"]["samples"]

    counts = {"test samples": at("test", "samples"), "with a copy in training": copies}
    scores = {"accuracy": at("test", "accuracy")}
    scores |= {f"{SCORES[key]} without them": at("test_without_copies", key) for key in ("accuracy", "f1")}
    rows = ({"": row.label} | _spreads(row, counts | scores) for row in results.rows)
    note = "A copy has the same features, as read. A model can score on it by memory alone."
    copied = _table(results, "copies", "Test samples with a copy in training", note, rows, dict.fromkeys(counts, 0))

    counts = {"samples": at("audit", "samples"), "with conflicting labels": at("audit", "conflicting")}
    scores = {"commonest class": at("audit", "commonest_class"), "source file": at("audit", "source_file")}
    scores["best single feature"] = at("audit", "single_feature", "accuracy")
    shortcuts: list[dict[str, Cell]] = []
    for row in _audited(results):
        names = [name for m in row.all_runs if (name := m["audit"].get("single_feature", {}).get("name"))]
        shortcuts.append({"": row.label, **_spreads(row, counts | scores), "feature": mode(names) if names else None})
    note = (
        "Conflicting samples share their features with a sample of another class. The other figures are test "
        "accuracies of answering the commonest training class, the commonest of the sample's file, or by a small tree "
        "on the one feature that does best in validation."
    )
    return [copied, _table(results, "shortcuts", "Shortcuts", note, shortcuts, dict.fromkeys(counts, 0))]


def identical_warnings(results: Results) -> list[str]:
    return [
        f"The rows {' and '.join(map(repr, labels))} have identical results on every seed. "
        "The settings in which they differ had no effect."
        for labels in results.identical_rows
    ]


def audit_warnings(results: Results) -> list[str]:
    for row in _audited(results):
        guess, by_file = (row.spread(at("audit", key)) for key in ("commonest_class", "source_file"))
        if guess and by_file and 1 - by_file.mean < (1 - _SHARE_OF_ERRORS) * (1 - guess.mean):
            return [
                f"The source file alone predicts the label of {by_file.mean:.1%} of the test samples, against "
                f"{guess.mean:.1%} for the commonest class. A model may have learnt the network or the recording in "
                "place of the attack. Judge it on a client that is left out of training."
            ]
    return []


def confusion_tables(results: Results) -> list[Table]:
    tables: list[Table] = []
    for row in results.rows:
        tests = [metrics["test"] for metrics in row.all_runs if metrics["test"]["samples"]]
        classes = list(dict.fromkeys(name for test in tests for name in test["classes"]))
        if 0 < len(classes) <= _COLUMNS_SHOWN:
            total = np.zeros((len(classes), len(classes)), int)
            for test in tests:
                places = [classes.index(name) for name in test["classes"]]
                total[np.ix_(places, places)] += test["confusion"]
            lines = zip(classes, total.tolist(), strict=True)
            rows = ({"": name} | dict(zip(classes, line, strict=True)) for name, line in lines)
            note = f"True classes down, predicted ones across; the sum of {len(tests)} run(s)."
            tables.append(_table(results, f"confusion_{len(tables) + 1}", row.label, note, rows))
    return tables


def privacy_warnings(results: Results) -> list[str]:
    most = (
        "Of the private runs, the one that spent most. " if sum(len(row.all_runs) for row in results.rows) > 1 else ""
    )
    return [f"{most}{privacy_statement(privacy)} {UNSENT_SCORES}" for privacy in results.privacy]


def _privacy(results: Results) -> Table:
    rows = []
    for row in results.rows:
        if found := [metrics["privacy"] for metrics in row.all_runs if "privacy" in metrics]:
            most = max(found, key=lambda privacy: privacy["epsilon"])
            rows.append({"": row.label, "ε": most["epsilon"], "δ": f"{most['delta']:g}", "unit": most["unit"]})
    note = "What the client that spent most has spent in one run. Runs on the same data add up."
    return _table(results, "privacy", "Privacy", note, rows)


def _differences(results: Results) -> Table:
    measures = {"accuracy": at("test", "accuracy"), "F1": at("test", "f1"), "client accuracy": _client_mean("accuracy")}
    rows: list[dict[str, Cell]] = []
    for group in results.groups.values():
        reference = next((row for row in group if row.base), group[0])
        for row in group:
            if row is not reference:
                gaps = {name: paired_difference(row, reference, measure) for name, measure in measures.items()}
                rows.append({"": row.label, "minus": reference.label, **gaps})
    note = (
        "Runs of one seed share their split and client draws. The 95% intervals (Student's t) cover the seeds' "
        "variation on these data, each taken alone. One that spans zero shows no difference."
    )
    return _table(results, "differences", "Paired differences", note, rows)


def _clients(results: Results) -> Iterator[Table]:
    means, each = [], []
    for row in results.rows:
        names = dict.fromkeys(name for metrics in row.all_runs for name in metrics["clients"])
        accuracies = {name: spread for name in names if (spread := row.spread(at("clients", name, "accuracy")))}
        if accuracies:
            worst = min(accuracies, key=lambda name: accuracies[name].mean)
            cells = _spreads(row, {name: _client_mean(key) for key, name in SCORES.items()})
            means.append({"": row.label, **cells, "worst client": worst, "its accuracy": accuracies[worst]})
            each.append({"": row.label, **dict(list(accuracies.items())[:_COLUMNS_SHOWN])})
    note = "The mean over the clients for which a score is defined. A client that has a model of its own uses it."
    yield _table(results, "clients", "The clients' own test sets", note, means)
    yield _table(results, "by_client", "Accuracy by client", f"Of the first {_COLUMNS_SHOWN} clients at most.", each)


def _personal(results: Results) -> Table:
    rows = []
    for row in results.rows:
        names = dict.fromkeys(name for metrics in row.all_runs for name in metrics.get("clients_global", ()))
        for name in list(names)[:_COLUMNS_SHOWN]:
            measures = {
                "own model": at("clients", name, "accuracy"),
                "global model": at("clients_global", name, "accuracy"),
                "own model, on the global test set": at("test_by_own_model", name, "accuracy"),
            }
            rows.append({"": row.label, "client": name} | _spreads(row, measures))
    return _table(results, "personal", "Personalised models", "Accuracy on each client's own test samples.", rows)


def _classes(results: Results) -> Table:
    rows = []
    for row in results.rows:
        measures = {name: at("labels", name, "accuracy") for m in row.all_runs for name in m.get("labels", ())}
        classes = (name for metrics in row.all_runs for name in metrics["test"].get("classes", ()))
        measures = measures or {name: at("test", "classes", name, "recall") for name in classes}
        rows.append({"": row.label} | _spreads(row, dict(list(measures.items())[:_COLUMNS_SHOWN])))
    note = "The share of each class or attack type in the global test set that is classified rightly."
    return _table(results, "recall", "Recall by label", note, rows)


def _rounds(results: Results) -> Table:
    def over_rounds(key: str) -> Measure:
        return lambda metrics: defined_mean(entry["validation"].get(key) for entry in metrics["history"])

    def rounds_to_target(metrics: Metrics) -> int | None:
        reached = (e["round"] for e in metrics["history"] if e["validation"].get("accuracy", 0) >= results.target)
        return next(reached, None)

    to_target = f"rounds to {results.target:g}"
    measures = {SCORES[key]: over_rounds(key) for key in list(SCORES)[:5]} | {
        to_target: rounds_to_target,
        "steps": at("steps"),
        "training (s)": at("seconds", "train"),
        "MB up": megabytes("up"),
        "MB down": megabytes("down"),
    }
    rows = []
    for row in results.rows:
        if rounds := [entry for metrics in row.all_runs for entry in metrics["history"]]:
            left_out = sum(len(entry["left_out"]) for entry in rounds)
            rows.append({"": row.label, **_spreads(row, measures), "non-finite updates": left_out or None})
    note = (
        "Means over all rounds, on the clients' validation samples pooled. Rounds to the target accuracy count only "
        "the seeds that reach it. A study's runs share the machine, each on one device."
    )
    decimals = {to_target: 1, "steps": 0, "training (s)": 1, "MB up": 2, "MB down": 2}
    return _table(results, "rounds", "Convergence", note, rows, decimals)


def _with_quotes(table: Table, results: Results) -> list[Table]:
    quoted: list[Table] = []
    for quote, same_data in results.quotes:
        if quote.beside == table.name:
            data = f"{quote.data} ({'its own sample and split' if same_data else 'other data'})"
            if table.name != "by_client":
                printed = {label: values[0] for label, values in quote.rows.items()}
                rows = [row | {f"paper's accuracy, {data}": printed.get(_label_in_paper(row))} for row in table.rows]
                table = replace(table, rows=rows)
            rows = [
                {"": label, **dict(zip(quote.columns, values, strict=True))} for label, values in quote.rows.items()
            ]
            name, title = f"{table.name}_quoted_{len(quoted) + 1}", f"Quoted from {quote.source}: {data}"
            quoted.append(Table(name, title, "Printed in the paper, and not measured here.", rows))
    return [table, *quoted]


def _label_in_paper(row: dict[str, Cell]) -> str:
    """A row's label without a remark in brackets, as a paper has it."""
    return str(row[""]).partition(" (")[0]


def _audited(results: Results) -> list[Row]:
    """The first method's rows, without those whose audit repeats an earlier one's."""
    rows = [row for row in results.rows if row.method == results.rows[0].method]
    rows = [row for row in rows if all("audit" in metrics for metrics in row.all_runs)]
    return list({repr([metrics["audit"] for metrics in row.all_runs]): row for row in reversed(rows)}.values())[::-1]


def _client_mean(key: str) -> Measure:
    return lambda metrics: defined_mean(scores.get(key) for scores in metrics["clients"].values())


def _spreads(row: Row, measures: dict[str, Any]) -> dict[str, Cell]:
    return {name: row.spread(measure) for name, measure in measures.items()}


def _table(
    results: Results, name: str, title: str, note: str, rows: Iterable[Any], decimals: dict[str, int] | None = None
) -> Table:
    return Table(name, f"{title}, simulated data" if results.simulated else title, note, list(rows), decimals or {})
