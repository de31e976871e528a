"""A study file: which methods, settings and seeds to run, and what a paper printed for them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from fedlightning.config.choices import refuse_spelled_out_names
from fedlightning.config.files import read_yaml
from fedlightning.config.imports import check_imports
from fedlightning.config.settings import Config
from fedlightning.errors import UserError, require
from fedlightning.reports.results import Quote
from fedlightning.studies.search import check_search, is_range

EACH = "*"
MAX_SEEDS = 1000
Settings = dict[str, Any]


@dataclass(frozen=True)
class Study:
    """Each method runs at each value of each factor in `vary`, with the other factors as the base config has them.

    With `search`, the factors' values are tried as it says, and validation picks each method's best.

    Attributes:
        bases: Configs by path, each with settings that change it. The first that can read the data is the base.
        methods: Settings by the method's name. The first method is the one that the others are compared with.
        target: The validation accuracy to which the report counts rounds.
        search: `grid`, `random` or `one_at_a_time`.
        trials: How many a random search draws.
        pick_by: The validation score by which a search picks. By default, that of the base's `best_by`.
    """

    title: str
    bases: dict[str, Settings]
    methods: dict[str, Settings]
    vary: dict[str, Any] = field(default_factory=dict)
    seeds: int = 5
    target: float = 0.9
    quoted: list[dict[str, Any]] = field(default_factory=list)
    search: str | None = None
    trials: int | None = None
    pick_by: str | None = None


def read_study(path: Path, allow_import: Sequence[str]) -> Study:
    stored, known = read_yaml(path), [each.name for each in fields(Study)]
    if stored.get("search"):
        stored.setdefault("methods", {path.stem: {}})
    require(
        stored.keys() <= set(known) and "bases" in stored and "methods" in stored,
        f"{path} is not a study: it needs bases and methods, and may have no keys but {', '.join(known)}. "
        f"It has {', '.join(map(str, stored))}.",
    )
    for key in ("bases", "methods"):
        named = dict.fromkeys(stored[key]) if key == "bases" and _is_list_of_texts(stored[key]) else stored[key]
        require(
            isinstance(named, dict) and bool(named),
            f"{path}: {key} must give each of its names some settings, or {{}}.",
        )
        stored[key] = {str(name): _checked(each or {}, allow_import, path) for name, each in named.items()}
    stored["bases"] = {str(path.parent / name): settings for name, settings in stored["bases"].items()}
    stored["title"] = str(stored.get("title") or path.stem)
    study = Study(**stored)

    require(isinstance(study.vary, dict), f"{path}: vary must give each setting a list of values.")
    check_search(study.search, study.vary, study.trials, study.pick_by, path)
    for factor, values in study.vary.items():
        if is_range(values):
            _checked({factor: None}, allow_import, path)
            continue
        if isinstance(values, dict) and values:  # named cases, each with its settings
            study.vary[factor] = {name: _checked(each or {}, allow_import, path) for name, each in values.items()}
            continue
        for_each = values == EACH and factor in ("control.unseen_client", "control.unseen_attack")
        listed = isinstance(values, list) and 0 < len(values) == len(set(map(str, values)))
        require(for_each or listed, f"{path}: vary must give {factor} a list of different values.")
        for value in [None] if for_each else values:
            _checked({factor: value}, allow_import, path)
    require(
        isinstance(study.target, int | float) and 0 < study.target <= 1, f"{path}: target must be an accuracy, up to 1."
    )
    try:
        for quote in study.quoted:
            Quote(**quote)
    except (TypeError, ValueError, AttributeError) as error:
        raise UserError(f"{path}: a table under quoted is malformed: {error}") from error
    return study


def _is_list_of_texts(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


def _checked(settings: Any, allow_import: Sequence[str], path: Path) -> Settings:
    """A study's settings are passed on as flags, which may import any class. So they get a config file's checks."""
    require(isinstance(settings, dict), f"{path}: {settings!r} must be settings, such as {{strategy: FedAvg}}.")
    known = {each.name for each in fields(Config)} - {"seed", "accelerator", "devices", "threads"}
    for key in map(str, settings):
        plain = re.fullmatch(r"\w+(\.\w+)*", key) and not key.endswith(".help")
        require(bool(plain) and key.partition(".")[0] in known, f"{path}: a study cannot set {key!r}. See fit --help.")
    refuse_spelled_out_names(settings, path)
    check_imports(settings, allow_import, path)
    return settings
