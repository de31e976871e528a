"""Results as text for a terminal."""

import logging
import math
from collections.abc import Sequence
from typing import Any

_COLUMNS = {"accuracy": "accuracy", "precision": "precision", "recall": "recall", "f1": "F1", "auc": "AUC"}
SCORES = _COLUMNS | {"false_positive_rate": "false positives"}
# What a search or an importance may go by.
CHOOSABLE_SCORES = {
    "f1": "F1",
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced accuracy",
    "auc": "AUC",
    "loss": "loss",
}
UNSENT_SCORES = "A private client sends no scores. Any that are shown here are exact, and outside the ε."
_CLIENTS_SHOWN = 30


def printable(text: object, allowed: str = "") -> str:
    """The text with control characters spelled out, so that a name from a file cannot steer the terminal."""
    return "".join(char if char.isprintable() or char in allowed else ascii(char)[1:-1] for char in str(text))


def console() -> logging.Handler:
    """Writes notes to stderr."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Printable())
    return handler


class _Printable(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record), allowed="\n")


def shortened(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"


def listed(names: Sequence[object], most: int = 5) -> str:
    """Such as "a, b and 3 more"."""
    shown = ", ".join(map(printable, names[:most]))
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


def number(value: float | None) -> str:
    return "-" if value is None else f"{value:.4f}"


def shown_loss(losses: dict[str, float]) -> float | None:
    return losses.get("cross_entropy", next(iter(losses.values()), None))


def table(rows: Sequence[Sequence[object]]) -> str:
    """Aligned columns: the first to the left, the rest to the right."""
    cells = [[f"{cell:,}" if isinstance(cell, int) else printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])] for row in cells)
    return "\n".join("  ".join(line).rstrip() for line in lines)


def best_validation(metrics: dict[str, Any]) -> dict[str, float]:
    """The best round's validation scores, without those that are undefined."""
    best = (entry for entry in metrics.get("history", ()) if entry["round"] == metrics["best_round"])
    return next((entry["validation"] for entry in best), metrics.get("validation", {}))


def few_benign(point: dict[str, Any]) -> str:
    """Why an entry of `recall_at_false_positives` has no threshold."""
    return (
        f"A threshold for {point['target'] * 100:g}% false positives takes {round(1 / point['target']):,} benign "
        f"validation samples, and there are {point['validation_benign']:,}."
    )


def privacy_statement(privacy: dict[str, Any]) -> str:
    """What a run's `privacy` promises, and what it does not."""
    unit = privacy["unit"]
    whose = f" of the site {printable(privacy['site'])}" if "site" in privacy else ""
    epsilon = math.ceil(privacy["epsilon"] * 1000) / 1000
    text = f"Differential privacy: ε = {epsilon:g} at δ = {privacy['delta']:g}, for one {unit}{whose}."
    if unit == "client":
        return f"{text} It hides a client's samples from all but the aggregator, and not that the client took part."
    return (
        f"{text} A {unit} is not an incident: an attack, a device or a connection makes many {unit}s, and ε grows "
        "with their number. Do not rely on it to hide that one occurred."
    )


def scores_table(metrics: dict[str, Any], heading: str = "") -> str:
    """The closing table of `fit` and `test`."""
    test, clients = metrics["test"], list(metrics["clients"].items())
    title = "share of the global test" if "site" in metrics else "global test"
    rows = [(title, test)]
    if "weighted" in test:
        rows = [(f"{title}, macro", test), ("  weighted by support", test | test["weighted"])]
    if "test_without_copies" in metrics:
        rows.append(("  with no copy in training", metrics["test_without_copies"]))
    if len(test.get("classes", ())) > 2 and "attack_against_benign" in metrics:
        rows.append(("  attack against benign", metrics["attack_against_benign"]))
    rows += clients[:_CLIENTS_SHOWN]
    columns = SCORES if "false_positive_rate" in test else _COLUMNS
    data = "simulated data" if metrics["simulated"] else "test data"
    model = f"model of round {metrics['best_round']}" if metrics["best_round"] else "reference model"
    parts = [(heading or f"The {model} on {data}") + ":\n" + _scores(rows, columns)]
    if len(clients) > _CLIENTS_SHOWN:
        parts[0] += f"\nand {len(clients) - _CLIENTS_SHOWN:,} more clients"
    if test.get("false_positive_rate") is not None and sum(c["support"] > 0 for c in test["classes"].values()) == 1:
        parts.append(_without_attacks(best_validation(metrics), per_class="weighted" in test))
    if "recall_at_false_positives" in metrics:
        parts.append(_at_false_positives(metrics["recall_at_false_positives"]))
    if "clients_global" in metrics:
        shared = metrics["clients_global"]
        body = [[name, number(scores["accuracy"]), number(shared[name]["accuracy"])] for name, scores in clients]
        title = "Above, the clients use their own models. Their accuracy:\n"
        parts.append(title + table([["", "own model", "global model"], *body[:_CLIENTS_SHOWN]]))
    if alone := metrics.get("training_alone"):
        pairs = [("federated", clients[0][1]), ("trained alone", alone)]
        parts.append("On this site's own test samples:\n" + _scores(pairs, columns))
    if "privacy" in metrics:
        parts.append(f"{privacy_statement(metrics['privacy'])}\n{UNSENT_SCORES}")
    if metrics.get("bad_clients"):
        parts.append(f"Simulated bad clients: {printable(', '.join(metrics['bad_clients'][:_CLIENTS_SHOWN]))}")
    if "weighted" in test:
        keys = list(_COLUMNS)[1:]
        body = [
            [name, scores["support"], *(number(scores[key]) for key in keys)]
            for name, scores in test["classes"].items()
        ]
        parts.append(table([["class", "support", *(_COLUMNS[key] for key in keys)], *body]))
    return "\n\n".join(parts)


def other_data_table(metrics: dict[str, Any]) -> str:
    """What `test` prints about other data than the run's."""
    samples, trained, unknown = metrics["samples"], metrics["trained_on"], metrics["unknown_classes"]
    count = "an unknown number" if trained is None else f"{trained:,}"
    parts = [f"Of these {samples:,} samples, {count} were trained on: a training sample has the same features."]
    if not unknown:
        lone = len(metrics["clients"]) == 1 and "clients_global" not in metrics  # its row would repeat the first
        return "\n\n".join([scores_table(metrics | {"clients": {}} if lone else metrics), *parts])

    rows = [("all samples", metrics["attack_against_benign"])]
    if trained is not None:
        rows.append(("  with no copy in training", metrics["attack_against_benign_without_copies"]))
    data = "simulated data" if metrics["simulated"] else "test data"
    title = f"The model of round {metrics['best_round']} on {data} with other classes, as attack against benign:\n"
    parts.insert(0, title + _scores(rows, SCORES))
    if "recall_at_false_positives" in metrics:
        parts.append(_at_false_positives(metrics["recall_at_false_positives"]))
    body = [
        [
            name,
            found["samples"],
            number(found["share"]),
            "attack" if found["attack"] else "benign",
            "no" if name in unknown else "yes",
        ]
        for name, found in metrics["flagged"].items()
    ]
    header = ["label", "samples", "flagged", "counts as", "known to the model"]
    parts.append(table([header, *body[:_CLIENTS_SHOWN]]))
    if len(body) > _CLIENTS_SHOWN:
        parts[-1] += f"\nand {len(body) - _CLIENTS_SHOWN:,} more labels"
    if any(found["attack"] and name not in unknown for name, found in metrics["flagged"].items()):
        by_class: dict[str, Any] = {key: metrics[key] for key in ("test", "simulated", "best_round")} | {"clients": {}}
        parts.append(scores_table(by_class, "By class, on the samples whose class the model knows"))
    return "\n\n".join(parts)


def _scores(rows: Sequence[tuple[str, dict[str, Any]]], columns: dict[str, str]) -> str:
    body = [[name, scores["samples"], *(number(scores.get(key)) for key in columns)] for name, scores in rows]
    return table([["", "samples", *columns.values()], *body])


def _at_false_positives(points: Sequence[dict[str, Any]]) -> str:
    rows = [
        [f"{point['target'] * 100:g}%", number(point["recall"]), number(point["false_positive_rate"])]
        for point in points
        if point["threshold"] is not None
    ]
    lines = ["Recall of attacks, at a threshold that is set on the run's validation samples:"]
    if rows:
        lines.append(table([["false positives allowed", "recall", "false positives reached"], *rows]))
    return "\n".join(lines + [few_benign(point) for point in points if point["threshold"] is None])


def _without_attacks(validation: dict[str, float], per_class: bool) -> str:
    text = "The test data hold no attack, so a model that never alerts would score as well."
    if "auc" not in validation:  # which needs two classes
        return text
    recall = "Mean validation recall of the classes" if per_class else "Validation recall of attacks"
    rate = number(validation.get("false_positive_rate"))
    return f"{text}\n{recall}: {number(validation.get('recall'))}; false positives: {rate}."


def drill_table(drill: dict[str, Any]) -> str:
    """What `test` prints about a labelled drill."""
    rows: list[list[object]] = [["capture", "attack", "start", "seconds to alert"]]
    for capture in drill["captures"]:
        for attack in capture["attacks"]:
            delay = attack["seconds_to_alert"]
            rows.append(
                [capture["name"], attack["label"], attack["start"][:19], "missed" if delay is None else f"{delay:.1f}"]
            )
    lines = [f"The threshold {drill['threshold']:.6g} catches {drill['caught']:,} of {drill['incidents']:,} incidents."]
    if len(rows) > 1:
        lines.append(table(rows))
    rate = f": {drill['false_alerts_per_hour']:,.2f} an hour" if drill["hours"] else ""
    lines.append(f"{drill['false_alerts']:,} false alerts in {drill['hours']:,.2f} hours{rate}.")
    lines += [f"Not judged in full: {printable(failure)}" for failure in drill["failures"]]
    return "\n".join(lines)
