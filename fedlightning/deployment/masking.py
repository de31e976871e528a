"""Secure sums by pairwise masks over a fixed roster (Bonawitz et al. 2017, without recovery from dropouts).

Each pair of sites agrees on a secret and expands it into a mask, which the first of the two adds to its values and the
second subtracts. Values are fixed-point words, added modulo a power of two, so the masks cancel exactly in the sum.
"""

import hashlib
import json
import os
import sqlite3
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from fedlightning.deployment.identity import SIGNATURE_BYTES, Kit
from fedlightning.deployment.storage import PRIVATE
from fedlightning.errors import UserError, require

_KEY_BYTES = 32
_OFFER_BYTES = _KEY_BYTES + SIGNATURE_BYTES
_PURPOSE = "masking key"


class OutOfRange(UserError):
    """A value does not fit the fixed-point words. It is never clipped."""


@dataclass(frozen=True)
class _FixedPoint:
    """Words are uint64, whose arithmetic wraps by itself, or for more bits Python's integers, reduced when written."""

    bits: int
    fraction_bits: int

    def encode(self, values: np.ndarray, site_count: int) -> np.ndarray:
        require(bool(np.isfinite(values).all()), "A value to be summed is not finite, so nothing was sent.")
        magnitude_bits = self.bits - 1 - (site_count - 1).bit_length()  # leaves room for every site's share
        with np.errstate(over="ignore"):
            scaled = np.rint(np.ldexp(values, self.fraction_bits))
        if not (np.abs(scaled) < 2.0**magnitude_bits).all():
            raise OutOfRange(
                f"A value to be summed is out of range, so nothing was sent: a secure sum over {site_count} sites "
                f"takes sizes below {2.0 ** (magnitude_bits - self.fraction_bits):.4g}."
            )
        if self.bits == 64:
            return scaled.astype(np.int64).view(np.uint64)
        return np.array([int(value) for value in scaled], dtype=object)

    def decode(self, words: np.ndarray) -> np.ndarray:
        half = 2 ** (self.bits - 1)
        signed = words.view(np.int64) if self.bits == 64 else (words + half) % (2 * half) - half
        return np.ldexp(signed.astype(np.float64), -self.fraction_bits)

    def from_bytes(self, data: bytes) -> np.ndarray:
        if self.bits == 64:
            return np.frombuffer(data, "<u8").astype(np.uint64)
        size = self.bits // 8
        return np.array([int.from_bytes(data[i : i + size], "little") for i in range(0, len(data), size)], dtype=object)

    def to_bytes(self, words: np.ndarray) -> bytes:
        if self.bits == 64:
            return words.astype("<u8").tobytes()
        return b"".join(word.to_bytes(self.bits // 8, "little") for word in words % 2**self.bits)


_NARROW, _WIDE = _FixedPoint(64, 32), _FixedPoint(256, 96)


class Masker:
    """One site's masks for one run. Its key, the accepted offers and the used contexts outlive a restart."""

    def __init__(self, kit: Kit, run_id: str, path: Path) -> None:
        self._kit, self._path = kit, path
        self._run = json.dumps([kit.roster_fingerprint, run_id]).encode()
        self._key = X25519PrivateKey.from_private_bytes(self._keep_first(b"key", os.urandom(_KEY_BYTES)))
        public = self._key.public_key().public_bytes_raw()
        self.offer = public + kit.sign(_PURPOSE, self._run + public)
        self._secrets: dict[str, bytes] = {}  # shared with each other site
        if offers := self._keep_first(b"offers", None):
            self._secrets = self._agree(offers)

    @classmethod
    def start(cls, kit: Kit, run_id: str, folder: Path) -> "Masker":
        require(not kit.is_coordinator, "The coordinator has no masks.")
        folder.mkdir(parents=True, exist_ok=True)
        path = folder / "masks.sqlite"
        path.touch(PRIVATE)  # SQLite gives its journal the same permissions
        return cls(kit, run_id, path)

    def accept(self, offers: Mapping[str, bytes]) -> None:
        """Take every site's offer, this site's among them. Once is enough, and the same offers may come again."""
        sites = self._kit.sites
        require(len(sites) >= 2, "Secure aggregation needs at least two sites: the sum of one is its own values.")
        require(
            sorted(offers) == sites,
            f"Secure aggregation needs keys from exactly the roster ({', '.join(sites)}), not from {sorted(offers)}.",
        )
        for site, offer in offers.items():
            self._kit.verify(site, _PURPOSE, self._run + offer[:_KEY_BYTES], offer[_KEY_BYTES:])
        require(offers[self._kit.name] == self.offer, "The masking key listed for this site is not the one it holds.")
        joined = b"".join(offers[site] for site in sites)
        secrets = self._agree(joined)
        require(
            self._keep_first(b"offers", joined) == joined,
            "These masking keys are not those that the run began with. A site that lost its folder needs a new run.",
        )
        self._secrets = secrets

    def mask(self, values: np.ndarray, context: bytes, wide: bool = False) -> bytes:
        """The flattened values and a check word, masked. All sites must give the same context, width and length."""
        require(bool(self._secrets), "Nothing can be masked before the sites' masking keys have been accepted.")
        ring = _WIDE if wide else _NARROW
        words = ring.encode(np.asarray(values, dtype=np.float64).ravel(), len(self._kit.sites))
        words = np.concatenate([words, words.sum(keepdims=True)])
        plain = ring.to_bytes(words)
        use = hashlib.sha256(bytes([wide]) + plain).digest()
        require(
            self._keep_first(b"context " + hashlib.sha256(context).digest(), use) == use,
            "Refused to use a mask again for other values, which would reveal their difference. Start a new run.",
        )
        for site, secret in self._secrets.items():
            key = _derive(secret, f"mask {ring.bits} {len(words)} ".encode() + hashlib.sha256(context).digest())
            stream = Cipher(algorithms.ChaCha20(key, bytes(16)), None).encryptor().update(bytes(len(plain)))
            words = words + ring.from_bytes(stream) if self._kit.name < site else words - ring.from_bytes(stream)
        return ring.to_bytes(words)

    def _agree(self, offers: bytes) -> dict[str, bytes]:
        """Each secret depends on all offers, so sites that were shown different ones get masks that do not cancel."""
        transcript, secrets = hashlib.sha256(self._run + offers).digest(), {}
        for index, site in enumerate(self._kit.sites):
            if site != self._kit.name:
                public = X25519PublicKey.from_public_bytes(offers[index * _OFFER_BYTES :][:_KEY_BYTES])
                try:
                    shared = self._key.exchange(public)
                except ValueError as error:
                    raise UserError(f"The masking key of {site} would keep nothing secret.") from error
                pair = json.dumps(sorted([site, self._kit.name])).encode()
                secrets[site] = _derive(shared, b"pair " + transcript + pair)
        return secrets

    def _keep_first(self, name: bytes, value: bytes | None) -> bytes:
        """The first value that this run ever gave for the name, once the disk has it. None only looks it up."""
        name = self._run + name
        try:
            with closing(sqlite3.connect(self._path)) as database, database:
                database.execute("PRAGMA synchronous = EXTRA")
                database.execute("CREATE TABLE IF NOT EXISTS kept (name BLOB PRIMARY KEY, value BLOB NOT NULL)")
                if value is not None:
                    database.execute("INSERT OR IGNORE INTO kept VALUES (?, ?)", (name, value))
                row = database.execute("SELECT value FROM kept WHERE name = ?", (name,)).fetchone()
        except sqlite3.Error as error:
            raise UserError(f"Cannot use {self._path}: {error}. If it is lost, the run must begin anew.") from error
        return row[0] if row else b""


def unmasked_sum(messages: Sequence[bytes], wide: bool = False) -> np.ndarray:
    """The sum of the values in every site's message, as a float64 vector."""
    ring = _WIDE if wide else _NARROW
    lengths = {len(message) for message in messages}
    require(
        len(lengths) == 1 and min(lengths) > 0 and min(lengths) % (ring.bits // 8) == 0,
        f"The masked messages are malformed: their lengths are {sorted(lengths)} bytes.",
    )
    total = ring.from_bytes(messages[0])
    for message in messages[1:]:
        total += ring.from_bytes(message)
    require(
        ring.to_bytes(total[:-1].sum(keepdims=True)) == ring.to_bytes(total[-1:]),
        "The masks do not cancel: a site's message is missing, damaged, or made for another request.",
    )
    return ring.decode(total[:-1])


def _derive(secret: bytes, label: bytes) -> bytes:
    return HKDF(SHA256(), _KEY_BYTES, salt=None, info=b"fedlightning " + label).derive(secret)
