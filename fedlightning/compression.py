"""Unpacks gzip, bzip2, xz, zstd and lz4, known by their first bytes, for captures and tables alike."""

import bz2
import io
import lzma
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import IO, Any

import lz4.frame

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".lz4")
CHUNK_BYTES = 1 << 21
MAGIC_BYTES = 6
PIECE_BYTES = 1 << 16  # the most that goes into or comes out of one call; a call that fails loses its output
_ERRORS = (OSError, RuntimeError, zlib.error, lzma.LZMAError, zstd.ZstdError)  # the first two: bzip2's and lz4's


@dataclass(frozen=True)
class Fault:
    """A place where bytes are missing or wrong. `text` completes the sentence "The file ..."."""

    text: str


CUT_OFF = Fault("is cut off")


def read_chunks(stream: IO[bytes]) -> Iterator[bytes]:
    """The stream's bytes as they arrive."""
    return iter(partial(getattr(stream, "read1", stream.read), CHUNK_BYTES), b"")


def unpack(chunks: Iterable[bytes]) -> Iterator[bytes | Fault]:
    """The plain bytes, and the faults between them. All that a chunk holds is given before the next is awaited."""
    chunks, head = iter(chunks), b""
    while len(head) < MAGIC_BYTES and (more := next(chunks, b"")):
        head += more
    chunks = chain([head], chunks)
    for magic, new_decompressor in _DECOMPRESSORS.items():
        if head.startswith(magic):
            members = _Members(magic, new_decompressor)
            for chunk in chunks:
                yield from _gathered(members.feed(chunk))
            if members.unfinished:
                yield CUT_OFF
            return
    yield from chunks


def unpack_whole(packed: bytes) -> bytes:
    """Raises `OSError` unless the bytes are compressed, whole and undamaged."""
    if not packed.startswith(tuple(_DECOMPRESSORS)):
        raise OSError("it is not compressed")
    plain = io.BytesIO()
    for chunk in unpack([packed]):
        if isinstance(chunk, Fault):
            raise OSError(f"it {chunk.text}")
        plain.write(chunk)
    return plain.getvalue()


class _Members:
    """Unpacks the members of a stream, each an archive of its own. After damage it goes on at the next one."""

    def __init__(self, magic: bytes, new_decompressor: Callable[[], Any]) -> None:
        self._magic, self._new_decompressor = magic, new_decompressor
        self._decompressor: Any = None
        self._searched: bytes | None = None  # after damage, the last bytes in which no member started

    @property
    def unfinished(self) -> bool:
        return self._decompressor is not None

    def feed(self, chunk: bytes) -> Iterator[bytes | Fault]:
        for start in range(0, len(chunk), PIECE_BYTES):
            data = chunk[start : start + PIECE_BYTES]
            while data := data if self.unfinished else self._start_member(data):
                try:
                    yield from self._pieces(data)
                except _ERRORS as error:
                    yield Fault(f"has damaged compressed data ({error})")
                    data, self._decompressor, self._searched = data[1:], None, b""
                    continue
                if not self._decompressor.eof:
                    break
                data, self._decompressor = self._decompressor.unused_data or b"", None

    def _start_member(self, data: bytes) -> bytes:
        """The data from the next member's start on, if that is among them."""
        if self._searched is None:
            data = data.lstrip(b"\0")  # gzip and xz allow padding between members
        else:
            before, magic, after = (self._searched + data).partition(self._magic)
            data, self._searched = magic + after, None if magic else before[-MAGIC_BYTES:]
        if data:
            self._decompressor = self._new_decompressor()
        return data

    def _pieces(self, data: bytes) -> Iterator[bytes]:
        # `needs_input` is not enough: lz4 sets it while it still holds output.
        while (piece := self._decompressor.decompress(data, PIECE_BYTES)) or not self._decompressor.needs_input:
            yield piece
            if self._decompressor.eof:
                return
            data = b""


def _gathered(pieces: Iterator[bytes | Fault]) -> Iterator[bytes | Fault]:
    """Join small pieces into chunks, which are quicker to read."""
    chunk = bytearray()
    for piece in pieces:
        if isinstance(piece, bytes):
            chunk += piece
        if len(chunk) >= CHUNK_BYTES or isinstance(piece, Fault):
            yield bytes(chunk)
            chunk.clear()
        if isinstance(piece, Fault):
            yield piece
    yield bytes(chunk)


class _Gzip:
    """zlib's decompressor with the interface of bzip2's."""

    needs_input, eof, unused_data = True, False, b""

    def __init__(self) -> None:
        self._zlib = zlib.decompressobj(wbits=16 + zlib.MAX_WBITS)  # 16 asks for gzip's header

    def decompress(self, data: bytes, max_length: int) -> bytes:
        piece = self._zlib.decompress(self._zlib.unconsumed_tail + data, max_length)
        self.eof, self.unused_data = self._zlib.eof, self._zlib.unused_data
        return piece


_DECOMPRESSORS: dict[bytes, Callable[[], Any]] = {
    b"\x1f\x8b\x08": _Gzip,
    b"BZh": bz2.BZ2Decompressor,
    b"\xfd7zXZ\x00": lzma.LZMADecompressor,
    b"\x04\x22\x4d\x18": lz4.frame.LZ4FrameDecompressor,
    b"\x28\xb5\x2f\xfd": zstd.ZstdDecompressor,
    b"\x50\x2a\x4d\x18": zstd.ZstdDecompressor,  # a skippable frame, with which pzstd starts
}
