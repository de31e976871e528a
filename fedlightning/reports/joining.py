"""Whether joining the federation beat training alone, for each client."""

from fedlightning.reports.formats import Cell
from fedlightning.reports.results import Difference, Measure, Metrics, Results, Row, at, count_pairs, paired_difference

NOTE = (
    "Balanced accuracy with the federation, minus that of the client's model trained alone, with 95% intervals over "
    "the seeds. Its own test samples are of the kinds it already sees; the global test set also has the others' "
    "attacks. Both are scored by the client's own model, where the run has such scores, or else by the global one."
)
_TOO_FEW = "needs two seeds"


def joining_rows(results: Results, most_clients: int | None = None) -> list[dict[str, Cell]]:
    """A row for each client and federated method, in studies that have a method with `control.alone: "*"`."""
    rows: list[dict[str, Cell]] = []
    for group in results.groups.values():
        alone = next((row for row in group if any("alone" in metrics for metrics in row.all_runs)), None)
        if alone:
            clients = list(dict.fromkeys(metrics["alone"] for metrics in alone.all_runs))[:most_clients]
            federated = [row for row in group if row.federated]
            rows += [
                _compared(client, joined, alone, bool(results.missing)) for client in clients for joined in federated
            ]
    return rows


def joining_sentence(results: Results) -> str:
    """For the first federated method. Empty unless two seeds or more can tell."""
    judged = [row for row in joining_rows(results) if row["better overall?"] not in (None, _TOO_FEW)]
    if not (rows := [row for row in judged if row["joining with"] == judged[0]["joining with"]]):
        return ""

    def counts(column: str) -> str:
        better, worse = (sum(row[column] == answer for row in rows) for answer in ("yes", "no"))
        return f"better for {better} of {len(rows)} clients and worse for {worse}"

    return (
        f"Against training alone, {rows[0]['joining with']} is {counts('better overall?')} on the global test set. "
        f"On their own test samples it is {counts('better there?')}."
    )


def _compared(client: str, joined: Row, alone: Row, unfinished: bool) -> dict[str, Cell]:
    on_client_test = at("clients", client, "balanced_accuracy")
    client_gap = paired_difference(joined, alone, on_client_test)
    global_gap = paired_difference(joined, alone, _on_global_test(client))
    return {
        "": client,
        "joining with": joined.label,
        "alone": alone.spread(on_client_test),
        "own test": client_gap,
        "better there?": _verdict(client_gap),
        "global test": global_gap,
        "better overall?": _verdict(global_gap),
        "pairs": count_pairs(joined, alone) if unfinished else None,
    }


def _on_global_test(client: str) -> Measure:
    def measure(metrics: Metrics) -> float | None:
        scores = metrics.get("test_by_own_model", {}).get(client, metrics["test"])
        return scores["balanced_accuracy"] if metrics.get("alone", client) == client else None

    return measure


def _verdict(gap: Difference | None) -> str | None:
    if gap is None:
        return None
    if gap.low is None or gap.high is None:
        return _TOO_FEW
    return "yes" if gap.low > 0 else "no" if gap.high < 0 else "no clear difference"
