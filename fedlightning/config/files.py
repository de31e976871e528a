"""Settings as plain values: read from YAML, compared, and written back."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

import fedlightning
from fedlightning.errors import UserError, require

Overrides = Sequence[str] | Mapping[str, Any]
COMPONENTS = ("data", "partition", "model", "strategy")


class StrictLoader(yaml.SafeLoader):
    """Refuses a key that is written twice, of which PyYAML would keep the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def shipped_configs() -> dict[str, Path]:
    """By name, such as `plant` or `studies/rbtnet_ablations`."""
    root = fedlightning.path_in_package("configs")
    return {path.relative_to(root).with_suffix("").as_posix(): path for path in sorted(root.rglob("*.yaml"))}


def find_config(name: str | Path) -> Path:
    """The file, if there is one. Otherwise a shipped config, with or without `configs/`, `studies/` and `.yaml`."""
    if Path(name).exists() and not Path(name).is_dir():
        return Path(name)
    key, shipped = Path(name).as_posix().removeprefix("configs/").removesuffix(".yaml"), shipped_configs()
    found = shipped.get(key) or shipped.get(f"studies/{key}")
    if not found:
        raise UserError(f"Cannot read the config {name}: no such file. `fedlightning configs` lists the shipped ones.")
    return found


def copy_configs(out: str | Path) -> Path:
    """Copy the shipped configs and studies into a folder. No file is overwritten."""
    copies = {Path(out, f"{name}.yaml"): path for name, path in shipped_configs().items()}
    for taken in filter(Path.exists, copies):
        raise UserError(f"{taken} already exists. Give another --out.")
    for copy, path in copies.items():
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(path.read_bytes())
    return Path(out)


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        stored = yaml.load(path.read_bytes(), StrictLoader)
    except OSError as error:
        raise UserError(f"Cannot read the config {path}: {error.strerror}.") from error
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML: {error}") from error
    require(isinstance(stored, dict), f"{path} must hold settings, one `key: value` a line.")
    return stored


def dump_config(resolved: dict[str, Any]) -> str:
    return yaml.safe_dump(resolved, sort_keys=False, allow_unicode=True)


def as_flags(overrides: Overrides) -> list[str]:
    if not isinstance(overrides, Mapping):
        return list(overrides)
    texts = (value if isinstance(value, str | Path) else json.dumps(value, default=str) for value in overrides.values())
    return [f"--{key}={text}" for key, text in zip(overrides, texts, strict=True)]


def flatten(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        name = prefix if key in ("init_args", "class_path") else f"{prefix}.{key}".lstrip(".")
        flat |= flatten(value, name) if isinstance(value, dict) else {name: value}
    return flat


def changed_settings(
    before: dict[str, Any], after: dict[str, Any], kept: dict[str, Any] | None = None
) -> dict[str, str]:
    """What differs between two resolved configs, in words, by dotted key. `kept` values replace those before."""
    old, new = flatten(before) | flatten(kept or {}), flatten(after)
    return {key: f"{key} was {old[key]}, and is now {new[key]}" for key in old if key in new and old[key] != new[key]}


def is_plain(value: Any) -> bool:
    """Whether YAML, and a checkpoint without code, can hold it."""
    if type(value) in (dict, list, tuple):
        return all(map(is_plain, value.items() if isinstance(value, dict) else value))
    return value is None or type(value) in (bool, int, float, str)
