"""A sites file's YAML → each client's captures and rules. Every mistake is reported with its line."""

import glob
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from difflib import get_close_matches
from ipaddress import ip_interface
from pathlib import Path

import yaml

from fedlightning.dataset import BENIGN
from fedlightning.display import listed, printable
from fedlightning.errors import UserError
from fedlightning.traffic.capture.finding import captures_within, later_files, rotation_name, warn_of_later_files
from fedlightning.traffic.capture.packets import PROTOCOLS
from fedlightning.traffic.windows.extract import Capture
from fedlightning.traffic.windows.rules import IGNORE, Network, Rule

MAX_PROTOCOL, MAX_PORT = 255, 65_535
NEIGHBOURS_SHOWN = 12
EXAMPLE = "clients:\n  plant:\n    - {files: captures/*.pcap, label: benign}"
_NULL, _MERGE = "tag:yaml.org,2002:null", "tag:yaml.org,2002:merge"


@dataclass(frozen=True)
class Entry:
    """One item of a client's list: a capture for each file, or one for all files of a rotation. They share rules."""

    client: str
    captures: tuple[Capture, ...]
    rule_lines: tuple[int, ...]


@dataclass
class _Item:
    """An entry as it is written. `names` are the files that it matches, and `folders` the folders, by pattern."""

    client: str
    label: str
    rules: tuple[Rule, ...]
    rule_lines: tuple[int, ...]
    rotated: bool
    names: list[str] = field(default_factory=list)
    folders: list[tuple[yaml.Node, str]] = field(default_factory=list)


class _Mistake(Exception):
    def __init__(self, node: yaml.Node, message: str) -> None:
        super().__init__(f"line {_line(node)}: {message}")


def read_sites_file(path: Path, site: str | None = None) -> list[Entry]:
    """The file's entries, in its order. If it has a client called `site`, no other's files are looked for."""
    try:
        # Nodes keep each value's text and line: YAML would make numbers of `007` and `1:2`, and booleans of `no`.
        with path.open("rb") as file:
            root = yaml.compose(file, yaml.SafeLoader)
        if root is None:
            raise UserError(f"{path} is empty. A sites file looks like this:\n{EXAMPLE}")
        return _read_clients(_fields(root, "a sites file", required=["clients"])["clients"], path.parent, site)
    except OSError as error:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}. data.path wants a sites file.") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(
            f"{path} is not YAML: {printable(' '.join(str(error).split()))}. Save it as UTF-8, indent with spaces, "
            f"and quote a glob that starts with *. A sites file looks like this:\n{EXAMPLE}"
        ) from None
    except _Mistake as mistake:
        raise UserError(f"{path}, {printable(mistake)}") from None


def _read_clients(node: yaml.Node, folder: Path, site: str | None) -> list[Entry]:
    items = []
    clients = _mapping(node, "`clients`")
    if not clients:
        raise _Mistake(node, "`clients` is empty. Name at least one.")
    if site is not None and site in clients:
        clients = {site: clients[site]}
    for client, (_, nodes) in clients.items():
        taken: dict[Path, int] = {}
        items += [_read_item(item, client, folder, taken) for item in _items(nodes, f"client {client!r}")]
    named = {(folder / name).resolve() for item in items for name in item.names}
    return [_as_entry(item, folder, named) for item in items]


def _read_item(node: yaml.Node, client: str, folder: Path, taken: dict[Path, int]) -> _Item:
    """`taken` has the line of each file that this client has so far."""
    fields = _fields(node, "an entry", required=["files", "label"], optional=["rules", "rotated"])
    label = _label(fields["label"])
    rule_nodes = _items(fields["rules"], "`rules`", may_be_empty=True) if "rules" in fields else []
    rotated = "rotated" in fields and _boolean(fields["rotated"], "`rotated`")
    item = _Item(client, label, tuple(map(_read_rule, rule_nodes)), tuple(map(_line, rule_nodes)), rotated)
    for pattern in _items(fields["files"], "`files`"):
        for name in _matches(pattern, folder):
            file = (folder / name).resolve()
            if file.is_dir():
                item.folders.append((pattern, name))
                continue
            if file in taken:
                raise _Mistake(pattern, f"client {client!r} has {name} already, from line {taken[file]}. List it once.")
            taken[file] = _line(pattern)
            item.names.append(name)
    return item


def _as_entry(item: _Item, folder: Path, named: set[Path]) -> Entry:
    """`named` has the files of all entries. Others beside or below this one's must not be passed over in silence."""
    for pattern, name in item.folders:
        if unlisted := [file for file in captures_within(folder / name) if file.resolve() not in named]:
            raise _Mistake(
                pattern,
                f"{pattern.value} matches the folder {name}, whose captures no entry lists: {listed(unlisted)}. "
                f'Write "{Path(name).parent / "**" / "*"}" to read subfolders too, or a glob that leaves it out.',
            )
    files = [folder / name for name in item.names]
    later = later_files(files, named)
    if item.rotated:
        groups = [(rotation_name(item.names[0], len(files + later)), files + later)]
    else:
        warn_of_later_files(later, "Set `rotated: true`")
        groups = [(name, [file]) for name, file in zip(item.names, files, strict=True)]
    captures = tuple(Capture(tuple(group), item.label, item.rules, name) for name, group in groups)
    return Entry(item.client, captures, item.rule_lines)


def _matches(node: yaml.Node, folder: Path) -> list[str]:
    """The files and folders that a pattern matches. At least one is a file."""
    try:
        pattern = Path(_text(node, "`files`")).expanduser()
    except RuntimeError:
        raise _Mistake(node, f"the home folder in {node.value!r} is unknown. Write the path out.") from None
    if (folder / pattern).is_file():  # a file's name may hold [ or *
        return [str(pattern)]
    if (folder / pattern).is_dir():
        raise _Mistake(node, f'{pattern} is a folder. Write "{pattern / "**" / "*"}" for the files within it.')
    matches = glob.glob(str(pattern), root_dir=folder, recursive=True)  # noqa: PTH207 (Path.glob takes hidden files)
    if any((folder / name).is_file() for name in matches):
        return sorted(name for name in matches if (folder / name).is_file() or (folder / name).is_dir())
    nearest = next(parent for parent in (folder / pattern).parents if parent.is_dir())
    held = sorted(path.name for path in nearest.iterdir())
    raise _Mistake(
        node,
        f"no file matches {pattern}. Paths are relative to the sites file, with / between folders. "
        f"{nearest.resolve()} holds: {listed(held, NEIGHBOURS_SHOWN) or 'nothing'}",
    )


def _read_rule(node: yaml.Node) -> Rule:
    conditions = ["from", "to", "between", "protocol", "port", "start", "end"]
    fields = _fields(node, "a rule", required=["label"], optional=conditions)
    networks = {
        key: tuple(_network(item, f"`{key}`") for item in _items(fields[key], f"`{key}`")) if key in fields else ()
        for key in ("from", "to", "between")
    }
    between = networks["between"]
    if len(between) not in (0, 2):
        raise _Mistake(fields["between"], "`between` wants two addresses or networks, such as [10.0.0.1, 10.0.1.0/24].")
    start, end = (_instant(fields[key], f"`{key}`") if key in fields else None for key in ("start", "end"))
    if start and end and start >= end:
        raise _Mistake(fields["end"], "`end` is not after `start`. Correct one of them.")
    return Rule(
        label=_label(fields["label"]),
        source=networks["from"],
        destination=networks["to"],
        between=(between[0], between[1]) if between else None,
        protocol=_protocol(fields["protocol"]) if "protocol" in fields else None,
        port=_number(fields["port"], "`port`", MAX_PORT) if "port" in fields else None,
        start=start,
        end=end,
    )


def _label(node: yaml.Node) -> str:
    label = _text(node, "`label`")
    return label.lower() if label.lower() in (BENIGN, IGNORE) else label


def _network(node: yaml.Node, what: str) -> Network:
    text = _text(node, what)
    try:
        interface = ip_interface(text)
    except ValueError:
        raise _Mistake(
            node, f"{what} has {text!r}. Give an address, a network such as 10.0.0.0/24, or a [list, of, them]."
        ) from None
    if int(interface.ip) != int(interface.network.network_address):
        raise _Mistake(node, f"{text} may mean the host {interface.ip} or the network {interface.network}. Write one.")
    return interface.network


def _protocol(node: yaml.Node) -> int:
    name = _text(node, "`protocol`").lower()
    return PROTOCOLS.get(name) or _number(node, "`protocol`", MAX_PROTOCOL, f"{', '.join(PROTOCOLS)} or ")


def _number(node: yaml.Node, what: str, highest: int, names: str = "") -> int:
    text = _text(node, what)
    if not text.isdecimal() or len(text) > len(str(highest)) or int(text) > highest:
        raise _Mistake(node, f"{what} is {text!r}. Give {names}a whole number from 0 to {highest}.")
    return int(text)


def _instant(node: yaml.Node, what: str) -> datetime:
    text = _text(node, what)
    wanted = "Write it in ISO 8601 with its offset from UTC, such as 2024-05-01T14:30:00+02:00"
    try:
        instant = datetime.fromisoformat(text)
    except ValueError:
        raise _Mistake(node, f"{what} is {text!r}. {wanted}.") from None
    if instant.tzinfo is None:
        raise _Mistake(node, f"{what} {text} has no time zone. {wanted}.")
    return instant


def _boolean(node: yaml.Node, what: str) -> bool:
    text = _text(node, what)
    if text.lower() not in yaml.SafeLoader.bool_values:
        raise _Mistake(node, f"{what} is {text!r}. Give true or false.")
    return yaml.SafeLoader.bool_values[text.lower()]


def _text(node: yaml.Node, what: str) -> str:
    if not isinstance(node, yaml.ScalarNode):
        raise _Mistake(node, f"{what} wants a single value here, not a list or mapping.")
    text = str(node.value).strip()
    if node.tag == _NULL or not text:
        raise _Mistake(node, f"{what} has no value. Give it one.")
    if any(letter < " " or "\x7f" <= letter <= "\x9f" for letter in text):
        raise _Mistake(node, f"{what} is {text!r}. Remove the control character; in double quotes, \\ starts one.")
    return text


def _items(node: yaml.Node, what: str, may_be_empty: bool = False) -> list[yaml.Node]:
    """A list's items; a single value stands for a list of one."""
    items = node.value if isinstance(node, yaml.SequenceNode) else [] if node.tag == _NULL else [node]
    if not items and not may_be_empty:
        raise _Mistake(node, f"{what} is empty. Fill it in or remove it.")
    return list(items)


def _mapping(node: yaml.Node, what: str) -> dict[str, tuple[yaml.Node, yaml.Node]]:
    """Each key's node and its value's, with `<<` merged in."""
    if not isinstance(node, yaml.MappingNode):
        raise _Mistake(node, f"{what} wants `key: value` pairs, with a space after each colon.")
    merged: dict[str, tuple[yaml.Node, yaml.Node]] = {}
    written: dict[str, tuple[yaml.Node, yaml.Node]] = {}
    for key, value in node.value:
        if key.tag == _MERGE:
            for base in _items(value, "`<<`"):
                merged = _mapping(base, "`<<`") | merged
            continue
        name = _text(key, f"a key of {what}")
        if name in written:
            line = _line(written[name][0])
            raise _Mistake(key, f"{what} has {name!r} already, on line {line}. Join or rename them.")
        written[name] = key, value
    return merged | written


def _fields(node: yaml.Node, what: str, required: Sequence[str], optional: Sequence[str] = ()) -> dict[str, yaml.Node]:
    pairs, known = _mapping(node, what), [*required, *optional]
    for name, (key, _) in pairs.items():
        if name not in known:
            hint = "".join(f" Did you mean `{close}`?" for close in get_close_matches(name.lower(), known, n=1))
            raise _Mistake(key, f"{what} has the unknown key {name!r}.{hint} Its keys are: {', '.join(known)}.")
    for name in required:
        if name not in pairs:
            raise _Mistake(node, f"{what} lacks `{name}`. Add it.")
    return {name: value for name, (_, value) in pairs.items()}


def _line(node: yaml.Node) -> int:
    return int(node.start_mark.line) + 1
