import bz2
import gzip
import lzma
import random
import zlib

import lz4.frame
import pytest
import zstandard

from fedlightning.compression import CHUNK_BYTES, unpack

PACKERS = [gzip.compress, bz2.compress, lzma.compress, zstandard.compress, lz4.frame.compress]
TEXT = bytes(random.Random(0).choices(b"abcd", k=200_000))


def given_before_the_next_chunk(chunk):
    def pipe():
        yield chunk
        raise BlockingIOError

    plain = bytearray()
    with pytest.raises(BlockingIOError):
        for piece in unpack(pipe()):
            plain += piece
    return plain


@pytest.mark.parametrize("pack", PACKERS)
def test_a_whole_member_is_passed_on_at_once(pack):
    assert given_before_the_next_chunk(pack(TEXT)) == TEXT


@pytest.mark.parametrize("size", [50, len(TEXT)])
def test_a_flushed_part_of_a_member_is_passed_on_at_once(size):
    text = TEXT[:size]
    gz, zst = zlib.compressobj(wbits=31), zstandard.ZstdCompressor().compressobj()
    lz = lz4.frame.LZ4FrameCompressor(auto_flush=True, block_size=lz4.frame.BLOCKSIZE_MAX4MB)
    for chunk in (
        gz.compress(text) + gz.flush(zlib.Z_SYNC_FLUSH),
        zst.compress(text) + zst.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK),
        lz.begin() + lz.compress(text),
        lzma.compress(text)[:-12],  # these two cannot flush from Python, so only their endings are missing
        bz2.compress(text)[:-4],
    ):
        assert given_before_the_next_chunk(chunk) == text


@pytest.mark.parametrize("pack", [gzip.compress, lz4.frame.compress])
def test_a_small_chunk_that_unpacks_to_much_comes_in_parts(pack):
    sizes = [len(piece) for piece in unpack([pack(bytes(3 * CHUNK_BYTES))])]
    assert (sum(sizes), max(sizes)) == (3 * CHUNK_BYTES, CHUNK_BYTES)


def test_padding_after_a_member_is_no_fault():
    assert b"".join(unpack([lzma.compress(b"a") + bytes(8), lzma.compress(b"b"), bytes(4)])) == b"ab"
