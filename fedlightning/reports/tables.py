"""The tables that have a line for each of a report's rows."""

from collections.abc import Iterator
from dataclasses import replace

from fedlightning.display import SCORES, few_benign
from fedlightning.reports.details import weakest_client
from fedlightning.reports.formats import Cell, Table, make_table
from fedlightning.reports.joining import NOTE, joining_rows
from fedlightning.reports.results import (
    Measure,
    Metrics,
    Results,
    Row,
    at,
    client_mean,
    count_pairs,
    defined_mean,
    megabytes,
    paired_difference,
    validation_f1,
)

_COLUMNS_SHOWN = 30  # clients or classes side by side; metrics.json has them all


def score_tables(results: Results) -> list[Table]:
    """The measured tables, each followed by those that a paper printed for it."""
    joining = make_table(
        results, "joining", "Did joining beat training alone?", NOTE, joining_rows(results, _COLUMNS_SHOWN)
    )
    measured = [
        search_table(results),
        global_table(results),
        _changes(results),
        _differences(results),
        _beside_alone(results),
        _privacy(results),
        joining,
        _thresholds(results),
        _weakest(results),
        *_clients(results),
        _personal(results),
    ]
    measured += [_classes(results), _rounds(results)]
    tables = [shown for table in measured for shown in _with_quotes(table, results)]
    return [table for table in tables if len(table.columns) > 1]


def search_table(results: Results) -> Table:
    if not results.search:
        return make_table(results, "search", "", "", [])
    return make_table(results, "search", results.search.title, results.search.note, results.search.rows())


def global_table(results: Results) -> Table:
    choosing = results.kind == "comparison" or any(row.factor for row in results.rows)

    def cells(row: Row) -> dict[str, Cell]:
        scores = {name: row.spread(at("test", key)) for key, name in SCORES.items()}
        validation = {"validation F1": row.spread(validation_f1)} if choosing else {}
        group = {"group": row.factor.removeprefix("Group ")} if results.mismatches else {}
        return {
            **group,
            "seeds": len(row.runs),
            **validation,
            **scores,
            "weighted F1": row.spread(at("test", "weighted", "f1")),
        }

    note = (
        "Each run's best round by validation; mean ± standard deviation over the seeds. Precision, recall, F1 and AUC "
        "are the attack class's for benign against attack, and otherwise macro means. False positives are a share of "
        "benign samples."
    )
    if choosing:
        note += " To choose a setting, go by validation, or run a search."
    if results.mismatches:
        note += " Rows of different groups are not comparable."
    return make_table(
        results, "global", "Global test set", note, ({"": row.label} | cells(row) for row in results.rows)
    )


def _changes(results: Results) -> Table:
    rows = [
        {"": row.label, "runs": ", ".join(row.folders) or None}
        | {"changes": "not begun" if row.changes is None else row.changes or "nothing"}
        for row in results.rows
        if row.arms or row.folders
    ]
    base = "the first run's" if results.kind == "comparison" else "the base config's"
    if results.mismatches:
        base = f"those of the group's first row, or in that row from {base}"
    return make_table(results, "changes", "What each row changes", f"The settings that differ from {base}.", rows)


def _thresholds(results: Results) -> Table:
    def at_target(target: float, key: str) -> Measure:
        return lambda metrics: next((point[key] for point in points(metrics) if point["target"] == target), None)

    def points(metrics: Metrics) -> list[Metrics]:
        return metrics.get("recall_at_false_positives", [])

    rows, lacking = [], dict[float, str]()
    for row in results.rows:
        found = [point for metrics in row.all_runs for point in points(metrics)]
        lacking |= {point["target"]: few_benign(point) for point in found if point["threshold"] is None}
        for target in dict.fromkeys(point["target"] for point in found):
            measures = {
                "recall": at_target(target, "recall"),
                "false positives": at_target(target, "false_positive_rate"),
            }
            label = (
                {"": f"at {target * 100:g}%"} if results.kind == "run" else {"": row.label, "at": f"{target * 100:g}%"}
            )
            cells = row.spreads(measures)
            rows.append(label | cells | {"recall": cells["recall"] or "-"})
    note = "Attack against benign. The threshold is set on validation samples; the figures are what the test set gave."
    return make_table(
        results, "thresholds", "Recall at a fixed false-positive rate", " ".join([note, *lacking.values()]), rows
    )


def _beside_alone(results: Results) -> Table:
    """For a real site's run."""
    rows = [
        {"": label} | row.spreads({name: at(*place, key) for key, name in SCORES.items()})
        for row in results.rows
        for metrics in row.all_runs
        if "training_alone" in metrics
        for label, place in (("federated", ("clients", metrics["site"])), ("trained alone", ("training_alone",)))
    ]
    note = "The federation's model, beside one that this site trained on its own samples alone."
    return make_table(results, "alone", "This site's own test samples", note, rows)


def _privacy(results: Results) -> Table:
    rows = []
    for row in results.rows:
        if found := [metrics["privacy"] for metrics in row.all_runs if "privacy" in metrics]:
            most = max(found, key=lambda privacy: privacy["epsilon"])
            rows.append({"": row.label, "ε": most["epsilon"], "δ": f"{most['delta']:g}", "unit": most["unit"]})
    note = "What the client that spent most has spent in one run. Runs on the same data add up."
    return make_table(results, "privacy", "Privacy", note, rows)


def _differences(results: Results) -> Table:
    measures = {"accuracy": at("test", "accuracy"), "F1": at("test", "f1"), "client accuracy": client_mean("accuracy")}
    rows: list[dict[str, Cell]] = []
    for group in results.groups.values():
        reference = next((row for row in group if row.base), group[0])
        for row in group:
            if row is not reference:
                gaps = {name: paired_difference(row, reference, measure) for name, measure in measures.items()}
                rows.append({"": row.label, "minus": reference.label, **gaps, "pairs": count_pairs(row, reference)})
    note = (
        "Runs of one seed share their split and client draws. The 95% intervals (Student's t) cover the seeds' "
        "variation on these data, each taken alone. One that spans zero shows no difference."
    )
    return make_table(results, "differences", "Paired differences", note, rows)


def _weakest(results: Results) -> Table:
    rows = []
    for row in results.rows:
        if weakest := weakest_client(row):
            name, alarms = weakest
            scores = row.spreads({SCORES[key]: at("clients", name, key) for key in ("accuracy", "false_positive_rate")})
            rows.append({"": row.label, "client": name, "attacks": alarms.attacks, "found": alarms.found} | scores)
    note = "The one that misses the largest share of the attacks in its own test samples, summed over the seeds."
    return make_table(results, "weakest", "The weakest client", note, rows)


def _clients(results: Results) -> Iterator[Table]:
    means, each = [], []
    for row in results.rows:
        if tests := row.client_tests:
            worst = min(tests, key=lambda name: sum(scores["accuracy"] for scores in tests[name]) / len(tests[name]))
            cells = row.spreads({name: client_mean(key) for key, name in SCORES.items()})
            cells |= {"worst client": worst, "its accuracy": row.spread(at("clients", worst, "accuracy"))}
            means.append({"": row.label} | cells)
            first = {name: at("clients", name, "accuracy") for name in list(tests)[:_COLUMNS_SHOWN]}
            each.append({"": row.label} | row.spreads(first))
    note = "The mean over the clients for which a score is defined. A client that has a model of its own uses it."
    yield make_table(results, "clients", "The clients' own test sets", note, means)
    yield make_table(
        results, "by_client", "Accuracy by client", f"Of the first {_COLUMNS_SHOWN} clients at most.", each
    )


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
            label = {"": name} if results.kind == "run" else {"": row.label, "client": name}
            rows.append(label | row.spreads(measures))
    return make_table(results, "personal", "Personalised models", "Accuracy on each client's own test samples.", rows)


def _classes(results: Results) -> Table:
    rows = []
    for row in results.rows:
        measures = {name: at("labels", name, "accuracy") for m in row.all_runs for name in m.get("labels", ())}
        classes = (name for metrics in row.all_runs for name in metrics["test"].get("classes", ()))
        measures = measures or {name: at("test", "classes", name, "recall") for name in classes}
        rows.append({"": row.label} | row.spreads(dict(list(measures.items())[:_COLUMNS_SHOWN])))
    note = "The share of each class or attack type in the global test set that is classified rightly."
    return make_table(results, "recall", "Recall by label", note, rows)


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
            rows.append({"": row.label, **row.spreads(measures), "non-finite updates": left_out or None})
    note = (
        "Means over all rounds, on the clients' validation samples pooled. Rounds to the target accuracy count only "
        "the seeds that reach it. A study's runs share the machine, each on one device."
    )
    decimals = {to_target: 1, "steps": 0, "training (s)": 1, "MB up": 2, "MB down": 2}
    return make_table(results, "rounds", "Convergence", note, rows, decimals)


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
