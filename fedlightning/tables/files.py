"""Find local table files, and read one by its format."""

import bz2
import glob
import gzip
import lzma
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import lz4.frame
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet
import zstandard

from fedlightning.errors import UserError
from fedlightning.tables.arff import is_arff, read_arff
from fedlightning.tables.delimited import read_delimited
from fedlightning.tables.names import listed
from fedlightning.tables.schema import Schema
from fedlightning.tables.sheet import Sheet, column_names

_PARQUET = (".parquet", ".pq")
_TABLES = (".csv", ".tsv", ".arff", *_PARQUET)
_UNSUPPORTED = (".xlsx", ".xls", ".ods", ".json", ".jsonl", ".tar", ".tgz", ".7z", ".rar", ".pcap", ".pcapng", ".hdf5")
# lz4 reports damage as a RuntimeError, and zipfile a password.
_DAMAGE = (OSError, EOFError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, zstandard.ZstdError)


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
            f"{setting}: {pattern} holds no {', '.join(_TABLES)} file. Name the file itself, or use a glob. "
            f"It holds {listed(sorted(entry.name for entry in matches[0].iterdir())) or 'nothing'}."
        )
    if odd := [str(file) for file in files if not file.is_file()]:
        raise UserError(f"{setting}: {odd[0]} is a broken link, a pipe or a device. Give regular files.")
    return list({file.resolve(): file for file in files}.values())


def read_sheet(path: Path, schema: Schema, text_encoding: str) -> Sheet:
    if _format(path) in _UNSUPPORTED:
        raise UserError(f"{path} is a {_format(path)} file. Give a CSV, TSV, Parquet or ARFF file.")
    try:
        with _OPENERS.get(path.suffix.lower(), open)(path, "rb") as stream:
            content = stream.read()
    except _DAMAGE as error:
        raise UserError(f"{path} cannot be read ({error}). Check that it is whole and rightly named.") from error
    if _format(path) in _PARQUET:
        return _read_parquet(content, str(path))
    try:
        text = content.decode(text_encoding)
    except (UnicodeError, LookupError) as error:
        raise UserError(
            f"{path} is not {text_encoding} text ({error}). Save it as UTF-8, or set data.text_encoding, "
            "for example to cp1252 or utf-16."
        ) from error
    del content
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    if not text or text.isspace():
        raise UserError(f"{path} is empty. Export or download it again.")
    if _format(path) == ".arff" or is_arff(text):
        return read_arff(text, str(path))
    return read_delimited(text, schema, str(path))


def _tables_in(folder: Path) -> list[Path]:
    tables = (path for path in sorted(folder.rglob("*")) if _format(path) in _TABLES and not path.is_dir())
    return [path for path in tables if not any(part.startswith(".") for part in path.relative_to(folder).parts)]


def _format(path: Path) -> str:
    """The suffix, or the one before a compression's."""
    return (Path(path.stem) if path.suffix.lower() in _OPENERS else path).suffix.lower()


def _open_zip(path: Path, mode: str) -> IO[bytes]:
    with zipfile.ZipFile(path) as archive:
        members = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX/")]
        if len(members) != 1:
            raise UserError(f"{path} holds {len(members)} files. Unpack it, and name the table or its folder.")
        return archive.open(members[0])


_OPENERS: dict[str, Callable[..., Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": zstandard.open,
    ".lz4": lz4.frame.open,
    ".zip": _open_zip,
}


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
