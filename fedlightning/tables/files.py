"""Find local table files, and read one by its format."""

import glob
import logging
import lzma
import os
import zipfile
import zlib
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path
from typing import IO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from fedlightning.compression import SUFFIXES, unpack_whole
from fedlightning.errors import UserError
from fedlightning.tables.arff import is_arff, read_arff
from fedlightning.tables.delimited import first_rows, read_delimited
from fedlightning.tables.names import listed
from fedlightning.tables.schema import Schema
from fedlightning.tables.sheet import Sheet, column_names
from fedlightning.tables.workbook import workbook_as_csv
from fedlightning.tables.zeek import is_zeek, read_zeek

log = logging.getLogger(__name__)

_PARQUET = (".parquet", ".pq")
_TABLES = (".csv", ".tsv", ".arff", *_PARQUET)
# Beside other tables, these are more often a data set's description or a program's log.
_TABLES_IF_ALONE = ((".labeled",), (".xlsx",), (".log",))
_UNSUPPORTED = (".xls", ".ods", ".json", ".jsonl", ".tar", ".tgz", ".7z", ".rar", ".pcap", ".pcapng", ".hdf5")
_PACKED = (*SUFFIXES, ".zip")
# zipfile reports a password as a RuntimeError.
_DAMAGE = (OSError, EOFError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)


def find_files(pattern: str, setting: str) -> list[Path]:
    """A file, the tables anywhere in a folder, or what a glob matches, in order of name."""
    path = Path(pattern).expanduser()
    found = glob.glob(glob.escape(str(path))) or glob.glob(str(path), recursive=True)  # noqa: PTH207
    matches = sorted(map(Path, found))
    if not matches:
        raise UserError(f"{setting}: nothing is at {pattern}. Give a local file, a folder or a glob in quotes.")
    files = [file for match in matches for file in (_tables_in(match) if match.is_dir() else [match])]
    if not files:
        raise UserError(
            f"{setting}: {pattern} holds no CSV, TSV, Parquet, ARFF, Excel or Zeek file. Name the file, or use a glob. "
            f"It holds {listed(sorted(entry.name for entry in matches[0].iterdir())) or 'nothing'}."
        )
    if odd := [str(file) for file in files if not file.is_file()]:
        raise UserError(f"{setting}: {odd[0]} is a broken link, a pipe or a device. Give regular files.")
    return list({file.resolve(): file for file in files}.values())


def path_below(pattern: str, file: Path) -> Path:
    """The path of a file that `find_files` found, from the last folder that the pattern names without a wildcard."""
    root = Path(pattern).expanduser()
    if not root.exists():
        root = Path(*takewhile(lambda part: glob.escape(part) == part, root.parts))
    return file.relative_to(root.parent if root == file else root)


def name_from_path(file: Path, folder: bool = False) -> str:
    """The file's name without its endings, or the name of the folder that holds it."""
    if folder:
        return Path(os.path.abspath(file)).parent.name  # noqa: PTH100 (a link keeps its name)
    return _uncompressed(file).stem


@dataclass(frozen=True)
class TableFile:
    """A file's content: a `Sheet` if its format marks the header, otherwise text in which a schema has to find it."""

    path: Path
    content: Sheet | str
    warnings: tuple[str, ...] = ()

    @classmethod
    def read(cls, path: Path, text_encoding: str) -> "TableFile":
        file, kind = str(path), _format(path)
        warnings: tuple[str, ...] = ()
        if kind in _UNSUPPORTED:
            raise UserError(f"{path} is a {kind} file. Give a CSV, TSV, Parquet, ARFF or .xlsx file, or a Zeek log.")
        if kind in _PARQUET:
            return cls(path, _read_parquet(_read_bytes(path), file))
        if kind == ".xlsx":
            text, warnings = workbook_as_csv(_read_bytes(path), file)
        else:
            text = _read_text(path, text_encoding)
        if not text or text.isspace():
            raise UserError(f"{path} is empty. Export or download it again.")
        if kind == ".arff" or is_arff(text):
            return cls(path, read_arff(text, file))
        return cls(path, read_zeek(text, file) if is_zeek(text) else text, warnings)

    def first_rows(self) -> list[list[str]]:
        """The rows among which the header is, if there is one."""
        return first_rows(self.content) if isinstance(self.content, str) else [list(self.content.columns)]

    def sheet(self, schema: Schema) -> Sheet:
        sheet = read_delimited(self.content, schema, str(self.path)) if isinstance(self.content, str) else self.content
        return replace(sheet, warnings=self.warnings + sheet.warnings)


def _read_bytes(path: Path) -> bytes:
    suffix = path.suffix.lower()
    try:
        with _open_zip(path) if suffix == ".zip" else path.open("rb") as stream:
            return unpack_whole(stream.read()) if suffix in SUFFIXES else stream.read()
    except _DAMAGE as error:
        raise UserError(f"{path} cannot be read ({error}). Check that it is whole and rightly named.") from error


def _read_text(path: Path, text_encoding: str) -> str:
    try:
        text = _read_bytes(path).decode(text_encoding)
    except (UnicodeError, LookupError) as error:
        raise UserError(
            f"{path} is not {text_encoding} text ({error}). Save it as UTF-8, or set data.text_encoding, "
            "for example to cp1252 or utf-16."
        ) from error
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def _tables_in(folder: Path) -> list[Path]:
    """Without hidden files, and without those by which Excel marks a workbook as open."""
    files = [
        path
        for path in sorted(folder.rglob("*"))
        if not path.is_dir() and not any(part.startswith((".", "~$")) for part in path.relative_to(folder).parts)
    ]
    groups = [[path for path in files if _format(path) in formats] for formats in (_TABLES, *_TABLES_IF_ALONE)]
    tables, *others = [group for group in groups if group] or [[]]
    if others:
        names = listed((path.name for group in others for path in group), 3)
        log.warning("%s: passed over %s beside the other tables. A glob reads files of any kind", folder, names)
    return tables


def _format(path: Path) -> str:
    """The suffix, or the one before a compression's."""
    return _uncompressed(path).suffix.lower()


def _uncompressed(path: Path) -> Path:
    return Path(path.stem) if path.suffix.lower() in _PACKED else path


def _open_zip(path: Path) -> IO[bytes]:
    with zipfile.ZipFile(path) as archive:
        members = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX/")]
        if len(members) != 1:
            raise UserError(f"{path} holds {len(members)} files. Unpack it, and name the table or its folder.")
        return archive.open(members[0])


def _read_parquet(content: bytes, file: str) -> Sheet:
    """Values become their shortest exact text, so that they mean what they would in a CSV file."""
    try:
        parquet = pyarrow.parquet.ParquetFile(pa.BufferReader(content))
        names = column_names(parquet.schema_arrow.names, file)
        table = parquet.read(use_threads=False)
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"{file} cannot be read as Parquet ({error}). Check that it is whole.") from error
    columns, warnings = {}, []
    for name, values in zip(names, table.columns, strict=True):
        try:
            columns[name] = pc.fill_null(values.cast(pa.string()), "").dictionary_encode().combine_chunks()
        except (pa.ArrowNotImplementedError, pa.ArrowInvalid):
            warnings.append(f"{file}: left out column {name!r}, as {values.type} is neither a number nor text")
    return Sheet(columns, warnings=tuple(warnings))
