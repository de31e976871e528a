"""How the names of columns, classes and categories are compared and shown."""

import re
import unicodedata
from collections.abc import Iterable
from difflib import get_close_matches

from fedlightning.errors import UserError


def clean(text: str) -> str:
    """`text` in Unicode's compatibility form, with single blanks and without enclosing blanks or quotes."""
    text = " ".join(unicodedata.normalize("NFKC", text).replace("\0", " ").replace("\ufeff", " ").split())
    return text[1:-1].strip() if len(text) > 1 and text[0] == text[-1] and text[0] in "\"'" else text


def name_key(text: str) -> str:
    """Equal for two spellings of the name of a column, class or client."""
    return " ".join(clean(text).casefold().replace("_", " ").split())


def cell_key(text: str) -> str:
    """The one spelling of a feature's cell."""
    return clean(text).casefold().removesuffix(".")


def listed(names: Iterable[str], limit: int = 12) -> str:
    """The first `limit` names, quoted, and the number of the others."""
    names = list(names)
    shown = ", ".join(repr(name[:60]) for name in names[:limit])
    return shown + (f" and {len(names) - limit:,} more" if len(names) > limit else "")


def offer(wanted: str, names: Iterable[str]) -> str:
    """The names to choose from, those most like `wanted` first."""
    by_key = {name_key(name): name for name in names}
    return listed(by_key[key] for key in dict.fromkeys([*get_close_matches(name_key(wanted), by_key), *by_key]))


def find_columns(wanted: Iterable[str], names: Iterable[str], asker: str) -> list[str]:
    """The table's spelling of each wanted column. `asker` is the setting, or whatever else, that wants them."""
    by_key = {name_key(name): name for name in names}
    wanted = list(wanted)
    if absent := [name for name in wanted if name_key(name) not in by_key]:
        raise UserError(
            f"{asker} names the column {listed(absent)}, which the table lacks. "
            f"Correct the name or the table, whose columns are {offer(absent[0], by_key.values())}."
        )
    return [by_key[name_key(name)] for name in wanted]


def natural_order(name: str) -> tuple[str, str]:
    """Puts 2 before 10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name_key(name)), name
