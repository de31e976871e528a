"""`sent.jsonl`: a site's readable record of all that it has sent."""

import hashlib
import json
import os
from dataclasses import asdict, is_dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from fedlightning.deployment.protocol import ToMask

_MOST_VALUES = 256  # a longer array is given by its shape, sum and norm


def readable(value: Any) -> Any:
    if isinstance(value, ToMask):
        return value.contents
    if isinstance(value, Tensor | np.ndarray | np.generic):
        array = np.asarray(value)
        if array.size <= _MOST_VALUES:
            return array.tolist()
        numbers = array.astype(np.float64)
        return {"shape": list(array.shape), "sum": float(numbers.sum()), "norm": float(np.linalg.norm(numbers))}
    if hasattr(value, "_asdict"):
        return readable(value._asdict())
    if is_dataclass(value) and not isinstance(value, type):
        return readable(asdict(value))
    if isinstance(value, dict):
        return {str(key): readable(inner) for key, inner in value.items()}
    return list(map(readable, value)) if isinstance(value, list | tuple) else value


def record_sent(path: Path, number: int, contents: list[dict[str, Any]], payload: bytes) -> None:
    """Before the payload leaves. A site that is killed just then records it again when it goes on."""
    entry = {
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "request": number,
        "bytes": len(payload),
        "sha256": hashlib.sha256(payload).hexdigest(),
        "contents": contents,
    }
    with path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(entry, ensure_ascii=False) + "\n")
        file.flush()
        os.fsync(file.fileno())
