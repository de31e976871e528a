"""Taking absolute paths out of what a report shows. They name people, plants and machines, and reports are sent on."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import fields, is_dataclass, replace
from typing import Any

import yaml

from fedlightning.reports.results import Results

_ROOT = r"(?:(?<![\w./<…~)\]])(?<!http:)(?<!https:)/+|\b[A-Za-z]:[\\/]+|(?<![\w\\])\\\\)"
# A folder's name may hold spaces and quotes. It does not end as the text before another path does.
_FOLDER = r"""[^\s/\\][^/\\\n]*(?<![\s'"(\[=:,])[/\\]+"""
_PATH = re.compile(rf"""{_ROOT}(?:{_FOLDER})+[^\s/\\'",:;]*""")
_RUN_NAME = re.compile(r"runs/[\w-]*-(?=[0-9a-f]{8}/)")  # up to its digest
_NUMBERS = {int, float, bool, type(None)}


def without_paths(results: Results) -> Results:
    """The results with each absolute path cut to its last name, or to as many as tell it from the others."""
    settings = yaml.safe_load(results.settings)
    rest = [replace(results, settings="", rows=[]), settings]
    in_rows, elsewhere = (
        {path for text in _texts(part) for path in _PATH.findall(text)} for part in (results.rows, rest)
    )
    short = endings(in_rows | elsewhere)

    def cut(text: str) -> str:
        return _PATH.sub(lambda found: f"…/{short[found[0]]}", text)

    shown, settings = _map_texts(rest, cut)
    shown = replace(shown, rows=_map_texts(results.rows, cut) if in_rows else results.rows)
    if [row.label for row in shown.rows] != [row.label for row in results.rows]:  # a run is named after its row
        missing = {_RUN_NAME.sub("runs/*-", name): _RUN_NAME.sub("runs/*-", why) for name, why in shown.missing.items()}
        shown = replace(shown, missing=missing)
    text = yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)
    return replace(
        shown, settings=text.replace("path: /", "path: …/")
    )  # a lone name, such as /data, is a path only here


def endings(paths: Iterable[str]) -> dict[str, str]:
    """Each path's last name, or as many as tell it from the others."""
    names = {path: tuple(re.findall(r"[^/\\]+", path)) for path in paths}
    uses = Counter(parts[start:] for parts in set(names.values()) for start in range(len(parts)))

    def ending(parts: tuple[str, ...]) -> str:
        starts = range(len(parts) - 1, 0, -1)
        return "/".join(next((parts[start:] for start in starts if uses[parts[start:]] == 1), parts[-1:]))

    return {path: ending(parts) for path, parts in names.items()}


def _inner(value: Any) -> Iterable[Any]:
    if isinstance(value, dict):
        return [*value, *value.values()]
    return value if isinstance(value, list | tuple) else vars(value).values() if is_dataclass(value) else ()


def _texts(value: Any) -> set[str]:
    """The texts in nested records, dicts and lists that have a slash of either kind."""
    texts, waiting = set(), [value]
    while waiting:  # without recursion, as a crowd's metrics have a million values
        for inner in _inner(waiting.pop()):
            if type(inner) is str:
                texts.add(inner)
            elif type(inner) not in _NUMBERS:
                waiting.append(inner)
    return {text for text in texts if "/" in text or "\\" in text}


def _map_texts(value: Any, change: Callable[[str], str]) -> Any:
    """A copy of nested records, dicts and lists, with the change made to every text."""
    if isinstance(value, str):
        return change(value) if "/" in value or "\\" in value else value
    if isinstance(value, dict):
        return {_map_texts(key, change): _map_texts(inner, change) for key, inner in value.items()}
    if hasattr(value, "_make"):
        return value._make(_map_texts(inner, change) for inner in value)
    if isinstance(value, list | tuple):
        return type(value)(inner if type(inner) is float else _map_texts(inner, change) for inner in value)
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **{each.name: _map_texts(getattr(value, each.name), change) for each in fields(value)})
    return value
