"""Reading a run's settings from a YAML file and flags."""

import argparse
import inspect
import pkgutil
import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import asdict, fields, is_dataclass
from pathlib import Path
from typing import Any

import jsonargparse
import yaml
from lightning import LightningModule

from fedlightning.config.choices import GROUPS, SHIPPED_CLASSES, refuse_spelled_out_names, wrong_name
from fedlightning.config.files import (
    COMPONENTS,
    Overrides,
    as_flags,
    dump_config,
    find_config,
    flatten,
    read_yaml,
)
from fedlightning.config.imports import FILE_FLAG, check_imports
from fedlightning.config.objects import as_factory, described, takes_sizes
from fedlightning.config.settings import Config
from fedlightning.errors import UserError, require
from fedlightning.runs.migrations import upgraded_config

_CLASSES = {name.casefold(): name for name in SHIPPED_CLASSES}
_LOWER_CASE = {
    each.name for group in (Config, *GROUPS.values()) for each in fields(group) if "Literal" in str(each.type)
}
_LATER_DATA_SETTINGS = {"attack_types": False, "time_column": None}  # a source that lacks one does not compare it


def load_config(
    path: str | Path | None, overrides: Overrides = (), allow_import: Sequence[str] = (), **given: Any
) -> tuple[Config, dict[str, Any]]:
    """The settings as objects, and resolved as plain values that repeat the run from any folder.

    `overrides` are flags, or values by dotted key. The file may name classes of the packages in `allow_import`.
    `given` are objects for `model`, `data` or `strategy`. Without a file, the strategy is FedAvg.
    """
    stored = read_yaml(find_config(path)) if path else {"strategy": "FedAvg"}
    return resolve_config(stored, overrides, allow_import, path or "the defaults", **given)


def resolve_config(
    stored: dict[str, Any], overrides: Overrides, allow_import: Sequence[str], path: str | Path, **given: Any
) -> tuple[Config, dict[str, Any]]:
    """As `load_config`, from the values that `path` holds."""
    stored = {key: value for key, value in upgraded_config(stored).items() if key not in given}
    refuse_spelled_out_names(stored, path)
    check_imports(stored, allow_import, path)
    # A class is chosen before its settings are, wherever its flag stands.
    chooser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for component in COMPONENTS:
        chooser.add_argument(f"--{component}")
    chosen, flags = chooser.parse_known_args(as_flags(overrides))
    stored, classes = (
        _respelled(stored),
        _respelled({key: name for key, name in vars(chosen).items() if name is not None}),
    )
    for component in ("model", "strategy"):
        if classes.get(component, before := flatten(stored).get(component)) != before:
            stored.pop(component, None)  # its settings would not suit another
    sized = _takes_sizes(classes.get("model") or stored.get("model"))
    parser = _parser(set(given), sized)
    parser.add_argument(f"--{FILE_FLAG}", action="config")
    try:
        values = parser.parse_args([f"--{FILE_FLAG}", yaml.safe_dump(stored), *as_flags(classes), *flags])
        values.pop(FILE_FLAG)
        plain = values.clone().as_dict() | {key: described(value) for key, value in given.items()}
        resolved = yaml.safe_load(dump_config(plain))  # as a stored config reads back
        _require_values(Config, {k: v for k, v in resolved.items() if k not in given}, f"In {path} or a flag, ")
        objects = vars(parser.instantiate(values)) | given
    except jsonargparse.ArgumentError as error:
        reason = _wrong_name(error, stored, [*as_flags(classes), *flags]) or error
        raise UserError(f"In {path} or a flag: {reason}") from error
    if "model" in given or not sized:
        objects["model"] = as_factory(objects["model"])
    if getattr(objects["data"], "names_clients", False) and objects["partition"] and objects["draws"] == "by_name":
        # A flag wins over the file.
        by_flag = "data" in given or any(flag.startswith("--data.client_") for flag in flags)
        require(
            by_flag and "partition" not in classes and not any(flag.startswith("--partition") for flag in flags),
            f"In {path} or a flag, the table names each row's client, but `partition` would deal the rows out anew. "
            "Set one of them to null.",
        )
        objects["partition"] = resolved["partition"] = None
    return Config(**objects), _lasting(resolved)


def with_defaults(stored: dict[str, Any]) -> dict[str, Any]:
    """A run's stored settings, with those that its version did not have yet."""
    filled = upgraded_config(stored) | {name: asdict(group()) | stored.get(name, {}) for name, group in GROUPS.items()}
    return filled | {"data": filled["data"] | {"init_args": _LATER_DATA_SETTINGS | filled["data"].get("init_args", {})}}


def print_settings(*flags: str) -> None:
    """Print the help of all settings, or with `--model.help NAME` and the like, of one class's."""
    parser = _parser(usage=argparse.SUPPRESS, add_help=False)
    try:
        print(parser.parse_args(flags) if flags else parser.format_help())
    except jsonargparse.ArgumentError as error:
        named = flags and wrong_name(flags[0].removeprefix("--").removesuffix(".help"), flags[-1])
        raise UserError(named or str(error)) from error


def _wrong_name(error: jsonargparse.ArgumentError, stored: dict[str, Any], flags: list[str]) -> str | None:
    """The parser's error names the key. Its value is the file's or a flag's, whichever the error comes from."""
    if not (found := re.match(r'Parser key "([\w.]+)"', str(error))):
        return None
    key, reader = found[1], argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    reader.add_argument(f"--{key}", f"--{key}.class_path", dest="value", nargs="?")
    values = [flatten(stored).get(key)]
    with suppress(yaml.YAMLError):
        if (text := reader.parse_known_args(flags)[0].value) is not None:
            values.append(flatten({key: _load_value(text)}).get(key))
    return next(filter(None, (wrong_name(key, value) for value in values if value is not None)), None)


def _parser(given: Collection[str] = (), sized: bool = True, **options: Any) -> jsonargparse.ArgumentParser:
    jsonargparse.set_loader("fedlightning", _load_value, exceptions=(yaml.YAMLError,))
    options |= {"parser_mode": "fedlightning", "exit_on_error": False, "allow_abbrev": False}
    parser = jsonargparse.ArgumentParser(prog="fedlightning", **options)
    parser.add_class_arguments(Config, skip=set(given) if sized else {*given, "model"})
    if not sized:
        parser.add_argument("--model", type=Callable[[], LightningModule], required=True)
    return parser


def _takes_sizes(model: Any) -> bool:
    """Of the class that a config or a flag names. jsonargparse says what is wrong with a name."""
    with suppress(ImportError, AttributeError, ValueError, TypeError, yaml.YAMLError):
        name = flatten({"model": yaml.safe_load(model) if isinstance(model, str) else model}).get("model", "")
        return "." not in name or takes_sizes(pkgutil.resolve_name(name))
    return True


def _load_value(text: str) -> Any:
    """jsonargparse reads every text as YAML, which makes null of a name such as `#1` or `~`."""
    value = jsonargparse.get_loader("yaml")(text)
    return text if value is None and text.strip().lower() != "null" else value


def _respelled(value: Any, key: str = "") -> Any:
    """Shipped classes and fixed words in their own letter case."""
    if isinstance(value, dict):
        return {inner_key: _respelled(inner, str(inner_key)) for inner_key, inner in value.items()}
    if isinstance(value, str) and key in (*COMPONENTS, "class_path"):
        name = _short(value)
        return _CLASSES.get(name.casefold(), name)
    return value.lower() if isinstance(value, str) and key in _LOWER_CASE else value


def _short(class_path: str) -> str:
    return re.sub(r"^fedlightning\..*\.", "", class_path)


def _require_values(owner: Any, values: dict[str, Any], where: str) -> None:
    """jsonargparse takes null for any setting, also for one that cannot be null."""
    for key, parameter in inspect.signature(owner).parameters.items():
        value, hint = values.get(key, ""), parameter.annotation
        nullable = parameter.default is None or re.search("None|Optional|Any|empty", str(hint))
        require(value is not None or bool(nullable), f"{where}{key} has no value. Give it one, or remove it.")
        if isinstance(value, dict) and "class_path" in value:
            _require_values(pkgutil.resolve_name(value["class_path"]), value.get("init_args", {}), f"{where}{key}.")
        elif isinstance(value, dict) and is_dataclass(hint):
            _require_values(hint, value, f"{where}{key}.")


def _lasting(resolved: dict[str, Any]) -> dict[str, Any]:
    """With absolute paths, and shipped classes by name alone, as their modules may move."""
    for component in filter(None, map(resolved.get, COMPONENTS)):
        component["class_path"] = _short(component["class_path"])
    data = resolved["data"].get("init_args", {})
    for key, value in data.items():
        if isinstance(value, str) and (key.endswith("path") or Path(value).suffix in (".yaml", ".yml")):
            data[key] = str(Path(value).expanduser().resolve())
    return resolved
