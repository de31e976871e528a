"""A binary stream, compressed or not → chunks of its plain bytes."""

import bz2
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO, Any

import lz4.frame
import zstandard

CHUNK_BYTES = 1 << 21
MAGIC_BYTES = 6
ZSTD_INPUT_BYTES = 512  # zstandard cannot limit its output; this much input unpacks to 16 MiB at most


class BrokenStream(Exception):
    """The bytes so far were good, but the rest cannot be read. The message completes "the file ..."."""


CUT_OFF = "is cut off"


def plain_chunks(stream: IO[bytes]) -> Iterator[bytes]:
    """The stream's bytes, unpacked if its content says so. Uncompressed bytes are handed on as they arrive."""
    read_some = getattr(stream, "read1", stream.read)
    head = b""
    while len(head) < MAGIC_BYTES and (more := read_some(CHUNK_BYTES)):
        head += more
    for magic, unpack in _UNPACKERS.items():
        if head.startswith(magic):
            yield from _gathered(unpack(io.BufferedReader(_Rewound(head, read_some))))
            return
    yield head
    yield from iter(partial(read_some, CHUNK_BYTES), b"")


class _Rewound(io.RawIOBase):
    """A stream whose first bytes have been read already; a pipe cannot seek back to them."""

    def __init__(self, head: bytes, read_some: Callable[[int], bytes]) -> None:
        self._head, self._read_some = io.BytesIO(head), read_some

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._head.read(len(buffer)) or self._read_some(len(buffer))
        buffer[: len(data)] = data
        return len(data)


def _gathered(pieces: Iterator[bytes]) -> Iterator[bytes]:
    """Join a decompressor's small pieces into chunks, and keep what came before a failure."""
    chunk, problem = bytearray(), None
    try:
        for piece in pieces:
            chunk += piece
            if len(chunk) >= CHUNK_BYTES:
                yield bytes(chunk)
                chunk.clear()
    except EOFError:
        problem = CUT_OFF
    except (OSError, RuntimeError, zlib.error, lzma.LZMAError, zstandard.ZstdError) as error:  # lz4: RuntimeError
        problem = f"has damaged compressed data ({error})"
    yield bytes(chunk)
    if problem:
        raise BrokenStream(problem)


def _file_pieces(open_packed: Callable[[IO[bytes]], Any], packed: IO[bytes]) -> Iterator[bytes]:
    with open_packed(packed) as file:
        yield from iter(partial(file.read1, io.DEFAULT_BUFFER_SIZE * 8), b"")


def _zstd_pieces(packed: IO[bytes]) -> Iterator[bytes]:
    # zstandard's file object takes a cut-off frame for a proper end, so follow the frames here.
    decompressor = zstandard.ZstdDecompressor()
    frame = decompressor.decompressobj()
    for data in iter(partial(packed.read, ZSTD_INPUT_BYTES), b""):
        while data:
            if frame.eof:
                frame = decompressor.decompressobj()
            yield frame.decompress(data)
            data = frame.unused_data
    if not frame.eof:
        raise EOFError


_UNPACKERS: dict[bytes, Callable[[IO[bytes]], Iterator[bytes]]] = {
    b"\x1f\x8b": partial(_file_pieces, gzip.open),
    b"BZh": partial(_file_pieces, bz2.open),
    b"\xfd7zXZ\x00": partial(_file_pieces, lzma.open),
    b"\x04\x22\x4d\x18": partial(_file_pieces, lz4.frame.open),
    b"\x28\xb5\x2f\xfd": _zstd_pieces,
    b"\x50\x2a\x4d\x18": _zstd_pieces,  # a skippable frame, with which pzstd starts
}
