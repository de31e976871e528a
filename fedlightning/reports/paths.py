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


def without_paths(results: Results) -> Results:
    """The results with each absolute path cut to its last name, or to as many as tell it from the others."""
    settings = yaml.safe_load(results.settings)
    parts = [replace(results, settings=""), settings]
    paths: set[str] = set()

    def collect(text: str) -> str:
        paths.update(_PATH.findall(text))
        return text

    _map_texts(parts, collect)
    endings = _endings(paths)
    shown, settings = _map_texts(parts, lambda text: _PATH.sub(lambda found: endings[found[0]], text))
    if [row.label for row in shown.rows] != [row.label for row in results.rows]:  # a run is named after its row
        missing = {_RUN_NAME.sub("runs/*-", name): _RUN_NAME.sub("runs/*-", why) for name, why in shown.missing.items()}
        shown = replace(shown, missing=missing)
    text = yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)
    return replace(
        shown, settings=text.replace("path: /", "path: …/")
    )  # a lone name, such as /data, is a path only here


def _endings(paths: Iterable[str]) -> dict[str, str]:
    names = {path: tuple(re.findall(r"[^/\\]+", path)) for path in paths}
    uses = Counter(parts[start:] for parts in set(names.values()) for start in range(len(parts)))

    def ending(parts: tuple[str, ...]) -> str:
        starts = range(len(parts) - 1, 0, -1)
        return "/".join(["…", *next((parts[start:] for start in starts if uses[parts[start:]] == 1), parts[-1:])])

    return {path: ending(parts) for path, parts in names.items()}


def _map_texts(value: Any, change: Callable[[str], str]) -> Any:
    """A copy of nested records, dicts and lists, with the change made to every text that has a slash of either kind."""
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
