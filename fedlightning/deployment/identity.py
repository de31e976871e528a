"""A kit: one party's private key, and the roster that pins everybody's public key."""

import hashlib
import json
import re
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.serialization import Encoding, load_pem_private_key

from fedlightning.errors import UserError, require
from fedlightning.runs.formats import read_stored

COORDINATOR = "coordinator"
KEY_FILE, CERTIFICATE_FILE, ROSTER_FILE = "key.pem", "certificate.pem", "roster.json"
ROSTER_FORMAT = 1
SIGNATURE_BYTES = 64


class BadSignature(UserError):
    """The data were altered, or were not signed by that party for that purpose."""


@dataclass(frozen=True)
class Roster:
    address: str  # the coordinator's HOST:PORT
    certificates: dict[str, x509.Certificate]  # of the coordinator and every site

    @property
    def sites(self) -> list[str]:
        return sorted(self.certificates.keys() - {COORDINATOR})

    @cached_property
    def keys(self) -> dict[str, Ed25519PublicKey]:
        return {name: public_key(certificate) for name, certificate in self.certificates.items()}

    @cached_property
    def fingerprint(self) -> str:
        """Of names and keys alone, so that a run outlives renewed certificates and a new address."""
        keys = sorted((name, key.public_bytes_raw().hex()) for name, key in self.keys.items())
        return fingerprint_of(json.dumps(keys).encode())

    def name_of(self, key: object) -> str | None:
        return next((name for name, pinned in self.keys.items() if pinned == key), None)

    def signed(self, coordinator_key: Ed25519PrivateKey) -> bytes:
        """The content of a roster file."""
        certificates = {name: item.public_bytes(Encoding.PEM).decode() for name, item in self.certificates.items()}
        signature = coordinator_key.sign(self.statement("address", self.address.encode())).hex()
        stored = {"format": ROSTER_FORMAT, "address": self.address, "certificates": certificates}
        return json.dumps(stored | {"signature": signature}, indent=2).encode()

    @classmethod
    def read(cls, path: Path) -> "Roster":
        stored = read_stored(path, ROSTER_FORMAT)
        try:
            texts = stored["certificates"]
            roster = cls(stored["address"], {n: x509.load_pem_x509_certificate(t.encode()) for n, t in texts.items()})
            statement = roster.statement("address", roster.address.encode())
            roster.keys[COORDINATOR].verify(bytes.fromhex(stored["signature"]), statement)
            for certificate in roster.certificates.values():
                certificate.verify_directly_issued_by(roster.certificates[COORDINATOR])
        except (ValueError, KeyError, TypeError, AttributeError, InvalidSignature, UnsupportedAlgorithm) as error:
            raise UserError(f"{path} is damaged or was altered. Get the roster from the coordinator again.") from error
        require_site_names(roster.sites)
        require_distinct_keys(roster.keys)
        split_address(roster.address)
        return roster

    def require_current(self, name: str, place: Path) -> None:
        now = datetime.now(UTC)
        for certificate in (self.certificates[name], self.certificates[COORDINATOR]):
            start, end = certificate.not_valid_before_utc, certificate.not_valid_after_utc
            require(start <= now, f"{place} is valid only from {start:%Y-%m-%d}. Check this machine's clock.")
            require(
                now <= end,
                f"{place} expired on {end:%Y-%m-%d}. The coordinator renews kits by repeating `kits --approve`.",
            )

    def statement(self, purpose: str, data: bytes) -> bytes:
        """What is signed. Its first word keeps it apart from what TLS and certificates sign with the same key."""
        return b"\0".join([b"fedlightning", self.fingerprint.encode(), purpose.encode(), hashlib.sha256(data).digest()])


class Kit:
    """Who this party is, and whom it trusts."""

    def __init__(self, path: Path, name: str, key: Ed25519PrivateKey, roster: Roster) -> None:
        self.path, self.name, self.roster = path, name, roster
        self.sites = roster.sites
        self.is_coordinator = name == COORDINATOR
        self.roster_fingerprint = roster.fingerprint
        self._key = key

    @classmethod
    def open(cls, path: str | Path) -> "Kit":
        path = Path(path)
        key = read_key(path)
        require((path / ROSTER_FILE).is_file(), f"The kit {path} has no roster yet. Run `kits --complete`.")
        roster = Roster.read(path / ROSTER_FILE)
        name = roster.name_of(key.public_key())
        if name is None:
            raise UserError(f"{path} is a stranger's kit: its key is not on its roster. Get a kit of this federation.")
        roster.require_current(name, path)
        return cls(path, name, key, roster)

    def sign(self, purpose: str, data: bytes) -> bytes:
        """A signature that holds only for this purpose and this roster."""
        return self._key.sign(self.roster.statement(purpose, data))

    def verify(self, signer: str, purpose: str, data: bytes, signature: bytes) -> None:
        """Raise `BadSignature` unless that party of the roster signed the data for this purpose."""
        if signer not in self.roster.keys:
            raise BadSignature(f"{signer!r} is not on the roster.")
        try:
            self.roster.keys[signer].verify(signature, self.roster.statement(purpose, data))
        except InvalidSignature as error:
            raise BadSignature(f"The {purpose} of {signer} was altered, or signed by someone else.") from error


def read_key(kit_folder: Path) -> Ed25519PrivateKey:
    path = kit_folder / KEY_FILE
    require(path.is_file(), f"{kit_folder} is not a kit: it has no {KEY_FILE}. Give one party's folder from `kits`.")
    try:
        key = load_pem_private_key(path.read_bytes(), password=None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, Ed25519PrivateKey):
        raise UserError(f"{path} is damaged, or was not written by `kits`. Restore it from a copy.")
    return key


def public_key(holder: x509.Certificate | x509.CertificateSigningRequest) -> Ed25519PublicKey:
    key = holder.public_key()
    if not isinstance(key, Ed25519PublicKey):
        raise ValueError("not an Ed25519 key")
    return key


def fingerprint_of(data: bytes) -> str:
    """160 bits of SHA-256, in groups that can be read out over the telephone."""
    return hashlib.sha256(data).digest()[:20].hex("-", 2)


def require_site_names(names: list[str]) -> None:
    """Names become folder names, also on disks that ignore case."""
    require(bool(names), "A federation needs at least one site.")
    taken = {COORDINATOR}
    for name in names:
        require(
            re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}", name) is not None,
            f"{name!r} cannot name a site. Use up to 64 of A-Z, a-z, 0-9, '.', '_' and '-', the first no punctuation.",
        )
        require(name.lower() not in taken, f"The name {name} is taken. Names must differ by more than their case.")
        taken.add(name.lower())


def require_distinct_keys(keys: dict[str, Ed25519PublicKey]) -> None:
    owners: dict[bytes, str] = {}
    for name, key in keys.items():
        owner = owners.setdefault(key.public_bytes_raw(), name)
        require(owner == name, f"{owner} and {name} have the same key. Each party needs a key of its own.")


def split_address(address: str) -> tuple[str, int]:
    found = re.fullmatch(r"(?:\[([\da-fA-F:.]+)\]|((?:[\w-]{1,63}\.)*[\w-]{1,63})):(\d{1,5})", address, re.ASCII)
    if not found or not 0 < int(found[3]) < 2**16:
        raise UserError(f"The coordinator's address must be HOST:PORT, such as hub.example.org:8002, not {address!r}.")
    return found[1] or found[2], int(found[3])
