"""The version of each thing that is stored. A release opens the lower ones, and ignores keys that it does not know."""

import json
from dataclasses import fields
from pathlib import Path
from typing import Any, TypeVar

from fedlightning.errors import UserError, require

RUN_FORMAT = 1
CHECKPOINT_FORMAT = 2
STUDY_FORMAT = 1
DETECTOR_FORMAT = 1
BASELINE_FORMAT = 1
SENSOR_STATE_FORMAT = 1
INSPECTION_FORMAT = 1
LEDGER_FORMAT = 1
SITE_FORMAT = 1

Record = TypeVar("Record")


def read_stored(path: Path, newest_format: int) -> dict[str, Any]:
    """A JSON file that fedlightning stored."""
    try:
        stored = json.loads(path.read_bytes())
        require_format(path, stored["format"], newest_format)
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged, or was not written by fedlightning. Restore it from a copy.") from error
    return stored


def require_format(path: Path, found: int, newest: int) -> None:
    require(found <= newest, f"{path} has format {found}. Upgrade fedlightning to open it.")


def from_stored(record: type[Record], stored: dict[str, Any]) -> Record:
    """A dataclass from its stored fields, without the keys that a later release has added."""
    known = {field.name for field in fields(record)}  # type: ignore[arg-type]
    return record(**{key: value for key, value in stored.items() if key in known})
