"""From a label column's texts to classes, and from a client column's to clients."""

import math
import re
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from fedlightning.dataset import Names
from fedlightning.errors import UserError
from fedlightning.tables.cells import MISSING, number_name, read_number
from fedlightning.tables.names import clean, listed, name_key

MAX_CLASSES = 1_000


def class_key(label: str) -> str:
    """Equal for two spellings of one label: letter case, blanks, a final dot and a number's form do not count."""
    return name_key(_class_name(label))


def read_classes(labels: Names, classes: Mapping[str, Sequence[str]], column: str) -> Names:
    """Each row's class, or -1 without a label. A label that `classes` does not list follows them as its own class."""
    labels = without_unused(labels)
    if len(labels.names) > 10 * MAX_CLASSES or len(set(map(class_key, labels.names))) > MAX_CLASSES:
        raise UserError(
            f"The label column {column!r} has {len(labels.names):,} different values, such as "
            f"{listed(labels.names[:3])}; the limit is {MAX_CLASSES:,} classes. Set data.label to a column of classes."
        )
    meaning = {class_key(name): name for name in classes}
    stated: dict[str, str] = {}
    for name, label in ((name, label) for name, own in classes.items() for label in own if label):
        if stated.setdefault(class_key(label), name) != name:
            raise UserError(f"data.schema lists the label {label!r} under two classes. Remove it from one.")
    # A dash is a label: Zeek-style logs give it to benign rows.
    return _merge_spellings(labels, _class_name, meaning | stated, MISSING - {"-"})


def read_clients(cells: Names) -> Names:
    """Each row's client, or -1 without one."""
    return _merge_spellings(without_unused(cells), clean, {}, MISSING)


def present(names: Names, rows: np.ndarray) -> list[str]:
    """The names that these rows have, in order."""
    return list(without_unused(names[rows]).names)


def without_unused(names: Names) -> Names:
    """The same rows, without the names that none of them has."""
    used = np.bincount(names.codes, minlength=len(names.names)) > 0
    codes = (np.cumsum(used, dtype=np.int32) - 1)[names.codes]
    return Names(codes, tuple(names.names[code] for code in np.flatnonzero(used)))


def _class_name(label: str) -> str:
    label = clean(label).removesuffix(".").rstrip()
    number = read_number(label) if re.fullmatch(r"[-+.\deE]+", label) else math.nan
    return label if math.isnan(number) else number_name(number)


def _merge_spellings(cells: Names, tidy: Callable[[str], str], given: dict[str, str], missing: frozenset[str]) -> Names:
    """One name for all spellings: the `given` one for its key, otherwise the most frequent."""
    spellings = [tidy(text) for text in cells.names]
    chosen = dict(given)
    for _, spelling in sorted(zip(-np.bincount(cells.codes, minlength=len(spellings)), spellings, strict=True)):
        if name_key(spelling) not in missing:
            chosen.setdefault(name_key(spelling), spelling)
    others = sorted(set(chosen.values()) - set(given.values()), key=_natural_order)
    codes = {name: code for code, name in enumerate(dict.fromkeys([*given.values(), *others]))}
    recode = [codes[chosen[key]] if key in chosen else -1 for key in map(name_key, spellings)]
    return Names(np.array(recode, np.int32)[cells.codes], tuple(codes))


def _natural_order(name: str) -> tuple[str, str]:
    """Puts 2 before 10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name_key(name)), name
