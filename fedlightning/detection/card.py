"""A detector's model card."""

from typing import Any

from fedlightning.detection.detector import Manifest
from fedlightning.detection.validation import Validation
from fedlightning.display import listed, printable, privacy_statement, scores_table, table

_CLIENTS_SHOWN = 100
_LEFT_OUT = "Sample counts, attack types and scores would lie outside that ε, so this detector holds none."
_WINDOW_LIMITS = """\
- It looks for floods, from packet headers and counts. It does not read payloads, and does not look for scans, forged
  commands or anything that is not IP.
- Its run's scores are for windows of the training sites' own captures. Judge it on a labelled drill of your site, with
  `fedlightning test`, and set its threshold with `fedlightning calibrate`.
- A capture of one direction alone, or a stream of hundreds of unanswered packets a second, can look like a flood.
"""
_TABLE_LIMITS = """\
- It knows the classes above and no others, and needs the columns that `detector.json` lists.
- Its run's scores are for rows of the training tables. Rows from another network or tool may score far worse.
"""
_BENIGN_ONLY = """\
- It has learnt benign samples alone, and flags whatever is unlike them, also a harmless change. A score above one half
  means an error above the threshold, and is no probability.
"""


def model_card(
    manifest: Manifest,
    metrics: dict[str, Any],
    validation: Validation,
    model: str,
    client: str | None,
    benign_only: bool,
) -> str:
    """Markdown. Names from users' files stand in indented blocks, where they stay text."""
    about = [f"run: {printable(metrics['name'])}", f"model: {model}, round {metrics['best_round']}"]
    if client is not None:
        about.append(f"personalised for: {printable(client)}")
    about.append(f"classes: {', '.join(map(printable, manifest.classes))}")
    about += [f"window.{key}: {value}" for key, value in (manifest.window or {}).items()]
    parts = [
        "# Model card\n\nA fedlightning detector. `fedlightning detect DIR INPUT` runs it, and `detector.json` "
        "holds its features, scaling, threshold and calibration.",
        _block("\n".join(about)),
        "## Data",
    ]
    if manifest.simulated:
        parts.append("The data are **simulated**, so the scores say nothing about a real network.")
    if "privacy" in metrics:
        parts += [privacy_statement(metrics["privacy"]), _LEFT_OUT]
    else:
        parts += _samples_and_scores(manifest, metrics, validation)
    limits = _WINDOW_LIMITS if manifest.table is None else _TABLE_LIMITS
    parts.append(f"## Limits\n\n{_BENIGN_ONLY if benign_only else ''}{limits}")
    return "\n\n".join(parts)


def _samples_and_scores(manifest: Manifest, metrics: dict[str, Any], validation: Validation) -> list[str]:
    parts = ["Training samples, by client and label. These are all the attack types that it has seen."]
    parts.append(_block(_training_table(metrics.get("training", {}))))
    if texts := category_texts(manifest):
        parts.append("`detector.json` holds these category texts from the training tables. Check them before sharing.")
        parts.append(_block("\n".join(texts)))
    parts += ["## Scores", _block(str(validation))]
    if metrics.get("simulated_added"):
        parts.append("The validation samples include **simulated** ones, and the test samples do not.")
    parts.append(_block(scores_table(metrics | {"history": []})))  # the validation scores stand above
    if by_label := metrics.get("labels"):
        rows = [[label, scores["samples"], f"{scores['accuracy']:.4f}"] for label, scores in by_label.items()]
        parts.append(_block(table([["label", "test samples", "accuracy"], *rows])))
    return parts


def category_texts(manifest: Manifest, most: int | None = None) -> list[str]:
    """A line for each column whose cells' texts the detector takes along, with the first `most` of them or all."""
    texts = {rule["name"]: rule.get("categories") for rule in manifest.encoder.get("rules", ())}
    return [
        f"{printable(column)}: {listed(list(map(repr, names)), most or len(names))}"
        for column, names in texts.items()
        if names
    ]


def _training_table(clients: dict[str, dict[str, int]]) -> str:
    labels = sorted({label for counts in clients.values() for label in counts if counts[label]})
    rows = [[name, *(counts.get(label, 0) for label in labels)] for name, counts in clients.items()]
    return table([["client", *labels], *rows[:_CLIENTS_SHOWN]])


def _block(text: str) -> str:
    return "\n".join(f"    {line}".rstrip() for line in text.splitlines())
