"""The audit's tables, and its findings that are grave enough for the top of the page."""

from statistics import mode

from fedlightning.display import SCORES
from fedlightning.reports.formats import Cell, Table, make_table, percent
from fedlightning.reports.results import Metrics, Results, Row, at

_ERRORS_LEFT_BY_FILE = 0.5  # of those of answering the commonest class
_ERRORS_LEFT_BY_FEATURE = 0.1
_GRAVE_COPIES = 0.2  # as a share of the test samples
_GRAVE_CONFLICTS = 0.2  # as a share of all samples


def audit_tables(results: Results) -> list[Table]:
    if not _audited(results):  # a coordinator has no samples
        return []
    counts = {"test samples": at("test", "samples"), "with a copy in training": _copies}
    scores = {"accuracy": at("test", "accuracy")}
    scores |= {f"{SCORES[key]} without them": at("test_without_copies", key) for key in ("accuracy", "f1")}
    rows = ({"": row.label} | row.spreads(counts | scores) for row in results.rows)
    note = "A copy has the same features, as read. A model can score on it by memory alone."
    copied = make_table(results, "copies", "Test samples with a copy in training", note, rows, dict.fromkeys(counts, 0))

    counts = {"samples": at("audit", "samples"), "with conflicting labels": at("audit", "conflicting")}
    scores = {"commonest class": at("audit", "commonest_class"), "source file": at("audit", "source_file")}
    scores["best single feature"] = at("audit", "single_feature", "accuracy")
    shortcuts: list[dict[str, Cell]] = [
        {"": row.label, **row.spreads(counts | scores), "feature": _best_feature(row)} for row in _audited(results)
    ]
    note = (
        "Conflicting samples share their features with a sample of another class. The other figures are test "
        "accuracies of answering the commonest training class, the commonest of the sample's file, or by a small tree "
        "on the one feature that does best in validation."
    )
    return [copied, make_table(results, "shortcuts", "Shortcuts", note, shortcuts, dict.fromkeys(counts, 0))]


def audit_warnings(results: Results) -> list[str]:
    """Each kind of finding once, for the first row that has it."""
    rows, found = _audited(results), dict[str, str]()
    for row in rows:
        for kind, finding in _findings(row, len(results.rows) == 1).items():
            found.setdefault(kind, f"{row.label}: {finding}" if len(rows) > 1 else finding)
    return list(found.values())


def _findings(row: Row, only_row: bool) -> dict[str, str]:
    def mean(*keys: str) -> float:
        return spread.mean if (spread := row.spread(at(*keys))) else 0

    found, guess, accuracy = {}, mean("audit", "commonest_class"), mean("test", "accuracy")
    against = f"of the test samples, against {percent(guess)} for the commonest class"
    if 1 - (by_file := mean("audit", "source_file")) < _ERRORS_LEFT_BY_FILE * (1 - guess):
        found["file"] = (
            f"The source file alone predicts the label of {percent(by_file)} {against}. A model may have learnt the "
            "network or the recording in place of the attack. Judge it on a client that is left out of training."
        )
    if 1 - (by_feature := mean("audit", "single_feature", "accuracy")) < _ERRORS_LEFT_BY_FEATURE * (1 - guess):
        found["feature"] = (
            f"The feature {_best_feature(row)} alone predicts the label of {percent(by_feature)} {against}. "
            "It may leak the label, or these data ask little of a model."
        )
    if (copies := row.spread(_copies)) and copies.mean > _GRAVE_COPIES * (samples := mean("test", "samples")):
        found["copies"] = f"{percent(copies.mean / samples)} of the test samples have a copy in training."
        if only_row and mean("test_without_copies", "samples"):
            without = percent(mean("test_without_copies", "accuracy"))
            found["copies"] += f" Without them, the accuracy is {without} in place of {percent(accuracy)}."
        else:
            found["copies"] += " A model can score on those by memory alone."
    if (conflicting := mean("audit", "conflicting")) > _GRAVE_CONFLICTS * (samples := mean("audit", "samples")):
        found["conflicts"] = (
            f"{percent(conflicting / samples)} of the samples have the same features as one of another class. "
            "No model can tell those apart."
        )
    if only_row and accuracy <= guess and 0 < guess < 1:
        found["guess"] = f"The model does no better than always answering the commonest class: {percent(guess)}."
    return found


def _copies(metrics: Metrics) -> int | None:
    new = at("test_without_copies", "samples")(metrics)
    return None if new is None else metrics["test"]["samples"] - new


def _best_feature(row: Row) -> str | None:
    names = [name for metrics in row.all_runs if (name := metrics["audit"].get("single_feature", {}).get("name"))]
    return mode(names) if names else None


def _audited(results: Results) -> list[Row]:
    """Of a study, the first method's rows. Without those whose audit repeats an earlier one's."""
    rows = [row for row in results.rows if row.runs and all("audit" in metrics for metrics in row.all_runs)]
    if results.kind == "study":
        rows = [row for row in rows if row.method == rows[0].method]
    return list({repr([metrics["audit"] for metrics in row.all_runs]): row for row in reversed(rows)}.values())[::-1]
