"""`weights.jsonl`: the clients' shares in each round's mean, for the report."""

import json
from statistics import median
from typing import Any

from fedlightning.errors import UserError
from fedlightning.runs.folder import RunFolder

WEIGHTS_FILE = "weights.jsonl"
CLIENTS_BY_NAME = 64


def summary_of_shares(shares: dict[str, float]) -> dict[str, Any]:
    return {"least": min(shares.values()), "median": median(shares.values()), "most": max(shares.values())}


def read_weights(run: RunFolder) -> list[dict[str, Any]]:
    """No lines if the server saw no single update, the strategy has no shares, or an earlier release made the run."""
    path = run.path / WEIGHTS_FILE
    try:
        return list(map(json.loads, path.read_bytes().splitlines())) if path.exists() else []
    except ValueError as error:
        raise UserError(f"{path} is damaged. Restore it from a copy, or delete it to go without its plot.") from error
