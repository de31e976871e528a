"""A detector's model card."""

from typing import Any

from fedlightning.detection.detector import Manifest
from fedlightning.display import printable, scores_table, table

_WINDOW_LIMITS = """\
- It looks for floods, from packet headers and counts. It does not read payloads, and does not look for scans, forged
  commands or anything that is not IP.
- The scores above are for windows of the training sites' own captures. Judge it on a labelled drill of your site, with
  `fedlightning test`, and set its threshold with `fedlightning calibrate`.
- A capture of one direction alone, or a stream of hundreds of unanswered packets a second, can look like a flood.
"""
_TABLE_LIMITS = """\
- It knows the classes above and no others, and needs the columns that `detector.json` lists.
- The scores above are for rows of the training tables. Rows from another network or tool may score far worse.
"""


def model_card(manifest: Manifest, metrics: dict[str, Any], model: str, client: str | None) -> str:
    """Markdown. Names from users' files stand in indented blocks, where they stay text."""
    trained_on = metrics.get("training", {})
    labels = sorted({label for counts in trained_on.values() for label in counts if counts[label]})
    counts = [
        ["client", *labels],
        *([name, *(own.get(label, 0) for label in labels)] for name, own in trained_on.items()),
    ]
    data = "The data are **simulated**, so the scores say nothing about a real network.\n\n" * manifest.simulated
    about = [f"run: {printable(metrics['name'])}", f"model: {model}, round {metrics['best_round']}"]
    about += [f"personalised for: {printable(client)}"] * (client is not None)
    about += [f"classes: {', '.join(map(printable, manifest.classes))}"]
    about += [f"window.{key}: {value}" for key, value in (manifest.window or {}).items()]
    by_label = [[label, own["samples"], f"{own['accuracy']:.4f}"] for label, own in metrics.get("labels", {}).items()]
    parts = [
        "# Model card\n\nA fedlightning detector. `fedlightning detect DIR INPUT` runs it, and `detector.json` "
        "holds its features, scaling, threshold and calibration.",
        _block("\n".join(about)),
        f"## Data\n\n{data}Training samples, by client and label. These are all the attack types that it has seen.",
        _block(table(counts[:101])),
        "## Scores",
        _block(scores_table(metrics)),
        _block(table([["label", "test samples", "accuracy"], *by_label])) if by_label else "",
        f"## Limits\n\n{_WINDOW_LIMITS if manifest.table is None else _TABLE_LIMITS}",
    ]
    return "\n\n".join(filter(None, parts))


def _block(text: str) -> str:
    return "\n".join(f"    {line}".rstrip() for line in text.splitlines())
