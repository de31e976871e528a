"""From a label column's texts to classes, and from a client column's to clients."""

import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np

from fedlightning.dataset import Names, benign_class
from fedlightning.errors import UserError
from fedlightning.tables.cells import MISSING, number_name, read_number
from fedlightning.tables.names import clean, listed, name_key, natural_order

MAX_CLASSES = 1_000
_BLANK_ROWS, _BLANK_SHARE = 3, 0.1  # fewer blank labels than either of these are omissions
_TYPO_SHARE, _TYPO_LETTERS = 0.2, 5  # a mistyped label is rare beside the right one, and DoS is no typo of DDoS


def class_key(label: str) -> str:
    """Equal for two spellings of one label: letter case, blanks, a final dot and a number's form do not count."""
    return name_key(_class_name(label))


def read_classes(
    labels: Names, classes: Mapping[str, Sequence[str]], column: str, join_twins: bool, warnings: list[str]
) -> Names:
    """Each row's class, or -1 without a label. Labels that `classes` does not list follow them as further classes.

    With `join_twins`, a further class that differs from another only in blanks and hyphens becomes that one.
    """
    labels = without_unused(labels)
    if len(labels.names) > 10 * MAX_CLASSES or len(set(map(class_key, labels.names))) > MAX_CLASSES:
        raise UserError(
            f"The label column {column!r} has {len(labels.names):,} different values, such as "
            f"{listed(labels.names[:3])}; the limit is {MAX_CLASSES:,} classes. Set data.label to a column of classes."
        )
    meaning = {class_key(name): name for name in classes}
    stated: dict[str, str] = {}
    for name, label in ((name, label) for name, texts in classes.items() for label in texts):
        if stated.setdefault(class_key(label), name) != name:
            raise UserError(f"data.schema lists the label {label!r} under two classes. Remove it from one.")
    # A dash is a label: Zeek-style logs give it to benign rows.
    found = _merge_spellings(labels, _class_name, meaning | stated, MISSING - {"-"})
    if join_twins:
        found = _join_twins(found, meaning | stated, warnings)
    warnings += _typo_warnings(found, classes)
    return found


def blanks_as_benign(label: Names, allowed: Sequence[str], warnings: list[str]) -> Names:
    """Where many labels are blank and no other is benign, as in UNSW-NB15, the blank ones are the benign class.

    `allowed` lists the classes that there may be, or is empty.
    """
    blank = label.codes < 0
    name = benign_class(allowed) if allowed else benign_class(label.names) or "Normal"
    many = blank.sum() >= max(_BLANK_ROWS, _BLANK_SHARE * len(blank)) and not blank.all()
    if not name or not many or benign_class(present(label, ~blank)):
        return label
    warnings.append(
        f"{blank.sum():,} row(s) have a blank label, and no label means benign, so they are the class {name!r}. "
        "If they are unlabelled, name that class in data.drop_classes"
    )
    names = label.names if name in label.names else (*label.names, name)
    return Names(np.where(blank, names.index(name), label.codes).astype(np.int32), names)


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
    others = sorted(set(chosen.values()) - set(given.values()), key=natural_order)
    codes = {name: code for code, name in enumerate(dict.fromkeys([*given.values(), *others]))}
    recode = [codes[chosen[key]] if key in chosen else -1 for key in map(name_key, spellings)]
    return Names(np.array(recode, np.int32)[cells.codes], tuple(codes))


def _rows_by_class(label: Names) -> dict[str, int]:
    return dict(
        zip(label.names, np.bincount(label.codes + 1, minlength=len(label.names) + 1)[1:].tolist(), strict=True)
    )


def _twin_key(name: str) -> str:
    """Without the blanks and hyphens between letters."""
    return re.sub(r"(?<=[^\W\d])[ -]+(?=[^\W\d])", "", name_key(name))


def _join_twins(label: Names, given: Mapping[str, str], warnings: list[str]) -> Names:
    """Twins take the name of a `given` class (by label), otherwise the most frequent one's."""
    rows, stated = _rows_by_class(label), set(given.values())
    chosen = {_twin_key(text): name for text, name in given.items()}
    joined = {}
    for name in sorted(label.names, key=lambda name: (-rows[name], len(name))):
        joined[name] = name if name in stated else chosen.setdefault(_twin_key(name), name)
        if joined[name] != name:
            warnings.append(
                f"{rows[name]:,} row(s) with the label {name!r} count as {joined[name]!r}. "
                "To keep them apart, list both in data.classes"
            )
    names = tuple(name for name in label.names if joined[name] == name)
    recode = [*(names.index(joined[name]) for name in label.names), -1]
    return Names(np.array(recode, np.int32)[label.codes], names)


def _typo_warnings(label: Names, stated: Collection[str]) -> list[str]:
    """For each rare class that is one letter away from a frequent one, and for each plural of another."""
    rows = _rows_by_class(label)
    keys = {name: _twin_key(name) for name in rows if not re.search(r"\d", name)}
    # Two words have one of these in common if a letter was added, lost, changed or moved.
    shortened = {name: {key[:at] + key[at + 1 :] for at in range(len(key) + 1)} for name, key in keys.items()}
    return [
        f"The class {rare!r} ({rows[rare]:,} rows) may be a misspelling of {usual!r}. A schema's classes can join them"
        for rare in keys
        if rare not in stated and len(keys[rare]) >= _TYPO_LETTERS
        for usual in keys
        if keys[rare] == keys[usual] + "s"
        or (0 < rows[rare] <= _TYPO_SHARE * rows[usual] and shortened[rare] & shortened[usual])
    ]
