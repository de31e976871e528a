"""What a setting may be, in words, for the message about a wrong name."""

import inspect
import re
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from fedlightning import models, strategies
from fedlightning.config.files import flatten
from fedlightning.config.settings import Config
from fedlightning.datamodules import partitioners, sources, wrapped
from fedlightning.dataset import Source
from fedlightning.errors import UserError

GROUPS: dict[str, Any] = {each.name: each.type for each in fields(Config) if is_dataclass(each.type)}
_BASES: dict[str, type] = {
    "data": Source,
    "partition": partitioners.Partitioner,
    "model": models.Classifier,
    "strategy": strategies.Strategy,
}
SHIPPED_CLASSES = {
    name: found
    for module in (sources, wrapped, partitioners, models, strategies)
    for name, found in inspect.getmembers(module, inspect.isclass)
}


def wrong_name(key: str, value: Any) -> str | None:
    """For a setting that the parser has refused: the right names, if a wrong one is the cause."""
    if key in GROUPS:
        names = [each.name for each in fields(GROUPS[key])]
        meant = _closest(value, names) or next((n for n in names if value in _words(f"{key}.{n}")), names[0])
        return (
            f"{key} is {value!r}, but it is a group of settings: {', '.join(f'{key}.{name}' for name in names)}. "
            f"Give one of them a value, as in --{key}.{meant} VALUE, or in a file `{key}: {{{meant}: VALUE}}`."
        )
    own = ""
    if key in _BASES:
        usable = set(_usable(_BASES[key]))
        if "." in str(value) or value in [each.__name__ for each in usable]:
            return None
        names = sorted((name for name, each in SHIPPED_CLASSES.items() if each in usable), key=str.casefold)
        names += ["null"] if key == "partition" else []
        own = " A class of your own goes by its import path, such as my_package.MyClass."
    elif not (names := _words(key)) or value in names:
        return None
    guess = f" Did you mean {closest}?" if (closest := _closest(value, names)) else ""
    return f"{key} is {value!r}.{guess} Choose from {', '.join(names)}.{own}"


def refuse_spelled_out_names(values: dict[str, Any], path: str | Path) -> None:
    """A name such as FL-RBTNet would otherwise be refused as a foreign class, without the right ones."""
    for key in _BASES.keys() & values.keys():
        name = flatten({key: values[key]}).get(key)
        if isinstance(name, str) and re.fullmatch(r"\w+([- ]\w+)+", name):
            raise UserError(f"In {path}: {wrong_name(key, name)}")


def _usable(base: type) -> Iterator[type]:
    """All the subclasses that have been imported. The parser finds any of them by its name."""
    subclasses: list[type] = base.__subclasses__()
    for each in subclasses:
        if not inspect.isabstract(each) and not each.__name__.startswith("_"):
            yield each
        yield from _usable(each)


def _words(key: str) -> list[str]:
    """The values of a setting that takes fixed words alone, or null."""
    group, _, name = key.rpartition(".")
    owner = GROUPS.get(group) if group else Config
    hint = next((each.type for each in fields(owner) if each.name == name), None) if owner else None
    parts = (hint,) if get_origin(hint) is Literal else get_args(hint)
    if not all(part is type(None) or get_origin(part) is Literal for part in parts):
        return []
    return [str(word) for part in parts for word in get_args(part) or ["null"]]


def _closest(value: Any, names: list[str]) -> str | None:
    by_key = {name.casefold(): name for name in names}
    return next((by_key[key] for key in get_close_matches(str(value).casefold(), by_key, 1, 0.7)), None)
