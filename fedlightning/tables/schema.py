"""A data set's declarative description: its label, its classes, and the columns that a model must not see."""

from collections.abc import Iterable
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import yaml

from fedlightning.errors import UserError
from fedlightning.tables.names import listed, name_key, offer

_SHIPPED = Path(__file__).parent / "schemas"


@dataclass(frozen=True)
class Schema:
    """The keys of a schema file.

    Attributes:
        label: the column that holds the class; empty if no column does.
        wants: which file this describes, and where it is published.
        columns: the names of the columns, for a file without a header.
        classes: each class, in order, with the labels that mean it besides its own name. Empty: every label is a class.
        drop: each column to leave out, with the reason. A file need not have it.
        keep: columns that no guess may leave out.
        categorical: columns whose numbers are names.
        rename: another release's name for a column, with the name used here.
    """

    label: str = ""
    wants: str = ""
    columns: list[str] = field(default_factory=list)
    classes: dict[str, list[str]] = field(default_factory=dict)
    drop: dict[str, str] = field(default_factory=dict)
    keep: list[str] = field(default_factory=list)
    categorical: list[str] = field(default_factory=list)
    rename: dict[str, str] = field(default_factory=dict)

    def renamed(self, column: str) -> str:
        key = name_key(column)
        return next((new for old, new in self.rename.items() if name_key(old) == key), column)

    def keys(self, columns: Iterable[str]) -> set[str]:
        """The `name_key` of each column, under the name used here."""
        return {name_key(self.renamed(column)) for column in columns}

    def spells(self, columns: Iterable[str], classes: Iterable[str] = ()) -> bool:
        """Whether reading with this schema leaves these names of columns and classes as they are."""
        names = {name_key(label): name for name, labels in self.classes.items() for label in (*labels, name)}
        same_classes = all(names.get(name_key(name), name) == name for name in classes)
        return same_classes and all(self.renamed(column) == column for column in columns)

    def is_label(self, column: str) -> bool:
        return bool(self.label) and name_key(self.renamed(column)) == name_key(self.label)

    def no_label(self, file: str, columns: Iterable[str]) -> UserError:
        choices = offer(self.label, columns)
        return UserError(f"{file} has no column {self.label!r}. Set data.label to one of {choices}.")

    def with_label(self, label: str) -> "Schema":
        """The schema for learning another column, or none. Its classes no longer apply, and its label would leak."""
        if self.is_label(label) or not self.label:
            return self
        drop = {name: reason for name, reason in self.drop.items() if name_key(name) != name_key(label)}
        return replace(self, label=self.renamed(label), classes={}, drop=drop | {self.label: "the schema's label"})


def shipped_schemas() -> list[str]:
    return sorted(path.stem for path in _SHIPPED.glob("*.yaml"))


def load_schema(name: str, needs_label: bool = True) -> Schema:
    """A shipped schema by its name, or a YAML file. `extends` takes the keys that it lacks from a shipped one."""
    path = _SHIPPED / f"{name}.yaml" if name in shipped_schemas() else Path(name).expanduser()
    if not path.is_file():
        raise UserError(f"data.schema: {name} is neither a YAML file nor one of {listed(shipped_schemas())}.")
    try:
        # This loader leaves every scalar as text, so that a class called `no` or `010` keeps its name.
        keys = yaml.load(path.read_bytes(), yaml.BaseLoader)
    except (OSError, yaml.YAMLError) as error:
        raise UserError(f"{path} cannot be read as YAML. Correct it: {error}") from error
    if not isinstance(keys, dict) or (needs_label and not (keys.get("label") or keys.get("extends"))):
        raise UserError(f"{path} names no label column. Add a line such as `label: attack_type`.")
    base = keys.pop("extends", None)
    if base is not None and base not in shipped_schemas():
        raise UserError(f"{path}: set `extends` to one of {listed(shipped_schemas())}.")
    keys = {key: _checked(key, value, path) for key, value in keys.items()}
    return replace(load_schema(base), **keys) if base else Schema(**keys)


def _checked(key: str, value: Any, path: Path) -> Any:
    kinds = {item.name: item.type for item in fields(Schema)}
    if key not in kinds:
        raise UserError(f"{path}: {key!r} is no key of a schema. Use {offer(key, [*kinds, 'extends'])}.")
    if key == "classes" and _fits(value, list[str]):
        value = {name: [] for name in value}
    elif key == "classes" and isinstance(value, dict):
        value = {name: labels or [] for name, labels in value.items()}  # `Normal:` lists no label
        value = {name: [labels] if isinstance(labels, str) else labels for name, labels in value.items()}
    if not _fits(value, kinds[key]):
        raise UserError(f"{path}: write `{key}` in the form `{key}: {_FORMS[kinds[key]]}`.")
    return value


_FORMS: dict[Any, str] = {
    str: "text",
    list[str]: "[name, name]",
    dict[str, str]: "{column: text, column: text}",
    dict[str, list[str]]: "{class: [label, label]}",
}


def _fits(value: Any, kind: Any) -> bool:
    if kind is str:
        return isinstance(value, str)
    if not isinstance(value, kind.__origin__):
        return False
    return all(_fits(item, kind.__args__[-1]) for item in (value.values() if isinstance(value, dict) else value))
