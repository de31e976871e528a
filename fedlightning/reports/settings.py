"""A stored config in words. A config here is plain values by dotted key."""

import json
import re
from typing import Any

from fedlightning.config.files import COMPONENTS

Settings = dict[str, Any]
# These decide which samples train, validate and test.
SPLIT_KEYS: tuple[str, ...] = (
    "split.global_test",
    "split.validation",
    "split.test",
    "split.by",
    "split.independent",
    "draws",
)
_REFERENCES = {
    "tree": "Depth-5 tree",
    "boosting": "Gradient boosting",
    "knn": "Nearest neighbours",
    "forest": "Random forest",
}
_NO_PART_OF_A_METHOD = ("name", "seed", "devices", "accelerator", "threads", "timeout", "callbacks", "loggers")
_FEDERATION = ("model", "strategy", "local", "finetune", "faults", "rounds", "patience", "participation", "best_by")


def model_name(settings: Settings) -> str:
    if reference := settings.get("reference"):
        return _REFERENCES.get(reference, str(reference))
    return class_name(settings, "model")


def class_name(settings: Settings, component: str) -> str:
    return str(settings.get(component)).rpartition(".")[2]


def data_name(settings: Settings, simulated: bool) -> str:
    """The last name of the data's path, and never its folder."""
    name = file_name(settings.get("data.path"))
    if simulated:
        return f"{name} (simulated)" if name else "the simulated plant"
    return name or f"the data of {class_name(settings, 'data')}"


def file_name(path: object) -> str:
    return re.split(r"[/\\]", str(path or "").rstrip("/\\"))[-1]


def changes(base: Settings, other: Settings) -> Settings:
    """What `other` sets differently. A key that only one has counts if its class is another, as releases add keys."""
    replaced = [component for component in COMPONENTS if base.get(component) != other.get(component)]
    unused = (*_NO_PART_OF_A_METHOD, *((*_FEDERATION, "compile", "stack") if other.get("reference") else ()))
    return {
        key: value
        for key, value in other.items()
        if (section := key.partition(".")[0]) not in unused and (section in replaced or base.get(key, value) != value)
    }


def in_words(changed: Settings) -> str:
    """Such as "rounds: 5; strategy: FedProx (mu: 0.1)"."""

    def setting(key: str, value: Any) -> str:
        return f"{key}: {value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)}"

    parts = []
    for key, value in changed.items():
        if key in COMPONENTS:
            inner = [setting(k.partition(".")[2], v) for k, v in changed.items() if k.startswith(f"{key}.")]
            parts.append(setting(key, value) + (f" ({', '.join(inner)})" if inner else ""))
        elif "." not in key or key.partition(".")[0] not in changed:
            parts.append(setting(key, value))
    return "; ".join(parts)
