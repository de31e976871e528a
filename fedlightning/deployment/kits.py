"""The `kits` command: identities for a trial, or for real sites whose private keys never leave them."""

import re
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from fedlightning.deployment.identity import (
    CERTIFICATE_FILE,
    COORDINATOR,
    KEY_FILE,
    ROSTER_FILE,
    Roster,
    fingerprint_of,
    public_key,
    read_key,
    require_distinct_keys,
    require_site_names,
    split_address,
)
from fedlightning.deployment.storage import SHARED, store
from fedlightning.errors import UserError, require

DEFAULT_DAYS = 365


def kits(
    out: str | Path,
    *,
    sites: Sequence[str] | None = None,
    request: str | None = None,
    approve: Sequence[str | Path] | None = None,
    complete: str | Path | None = None,
    coordinator: str | None = None,
    fingerprint: str | None = None,
    days: int | None = None,
) -> str:
    """Do one of `sites`, `request`, `approve` and `complete`, and return what to tell the user."""
    steps = [step for step in (sites, request, approve, complete) if step is not None]
    require(len(steps) == 1, "Give one of --sites, --request, --approve and --complete.")
    require((fingerprint is None) == (complete is None), "--complete and --fingerprint go together.")
    if request is not None or complete is not None:
        require(coordinator is None and days is None, "--coordinator and --days go with --sites or --approve.")
        if request is not None:
            return _request(Path(out), request)
        return _complete(Path(out), Path(str(complete)), str(fingerprint))
    if coordinator is None:
        raise UserError("Give --coordinator HOST:PORT, where sites connect. Links by --exchange never use it.")
    split_address(coordinator)
    days = DEFAULT_DAYS if days is None else days
    require(0 < days <= 36500, f"--days must be between 1 and 36500, not {days}.")
    if sites is not None:
        return _trial(Path(out), list(sites), coordinator, days)
    return _approve(Path(out), [Path(path) for path in approve or ()], coordinator, days)


def _trial(out: Path, sites: list[str], address: str, days: int) -> str:
    require_site_names(sites)
    _require_empty(out)
    keys = {name: _new_key(out / name) for name in (COORDINATOR, *sites)}
    roster = _issue(keys[COORDINATOR], {name: keys[name].public_key() for name in sites}, address, days)
    for name in keys:
        _install(out / name, name, roster, roster.signed(keys[COORDINATOR]))
    return (
        f"{out} holds a kit for each of {', '.join(keys)}.\nRoster fingerprint: {roster.fingerprint}\n"
        "This machine has seen every private key. Real sites begin with `kits --request NAME`."
    )


def _request(out: Path, name: str) -> str:
    require_site_names([name])
    path = out / f"{name}.request"
    key = read_key(out) if path.exists() else _new_key(out)
    request = x509.CertificateSigningRequestBuilder().subject_name(_subject(name)).sign(key, None)
    store(path, request.public_bytes(Encoding.PEM), SHARED)
    return f"Send {path} to the coordinator, and nothing else.\n{_describe_key(name, key.public_key())}"


def _approve(out: Path, paths: list[Path], address: str, days: int) -> str:
    """In a kit that exists, the coordinator keeps its key: the same requests then give the same fingerprint."""
    requests = [_read_request(path) for path in paths]
    require_site_names([name for name, _ in requests])
    require_distinct_keys(dict(requests))
    if (out / ROSTER_FILE).exists():
        key = read_key(out)
        owner = Roster.read(out / ROSTER_FILE).name_of(key.public_key())
        require(owner == COORDINATOR, f"{out} is a site's kit. Give the coordinator's, or a new folder, as --out.")
    else:
        key = _new_key(out)
    roster = _issue(key, dict(requests), address, days)
    _install(out, COORDINATOR, roster, roster.signed(key))
    advice = f"Send {out / ROSTER_FILE} to every site, and tell them its fingerprint by another channel."
    return f"{_describe(roster)}\n{advice}"


def _complete(out: Path, path: Path, fingerprint: str) -> str:
    key, roster = read_key(out), Roster.read(path)
    require(
        re.sub(r"[\s:-]", "", fingerprint.lower()) == roster.fingerprint.replace("-", ""),
        f"{path} does not have that fingerprint: it is mistyped, or this is another roster. Ask the coordinator.",
    )
    name = roster.name_of(key.public_key())
    if name is None or not (out / f"{name}.request").exists():
        raise UserError(f"{path} does not list the key of {out} under the name it asked for. Send its request again.")
    roster.require_current(name, path)
    _install(out, name, roster, path.read_bytes())
    return (
        f"{_describe(roster)}\nThe kit of {name} is complete. Ask each other site for its roster fingerprint, "
        "not through the coordinator. Join only if all are the same, and you know every site on this list."
    )


def _issue(key: Ed25519PrivateKey, site_keys: dict[str, Ed25519PublicKey], address: str, days: int) -> Roster:
    """The coordinator's certificate is its own authority. A site's is good only for connecting to it."""
    now = datetime.now(UTC)
    certificates = {}
    for name, party_key in ({COORDINATOR: key.public_key()} | site_keys).items():
        is_authority = name == COORDINATOR
        builder = (
            x509.CertificateBuilder()
            .subject_name(_subject(name))
            .issuer_name(_subject(COORDINATOR))
            .public_key(party_key)
            .serial_number(x509.random_serial_number())
            .not_valid_before(now - timedelta(days=1))  # for clocks that are behind
            .not_valid_after(now + timedelta(days=days))
            .add_extension(x509.BasicConstraints(ca=is_authority, path_length=None), critical=True)
        )
        if not is_authority:
            builder = builder.add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.CLIENT_AUTH]), critical=True)
        certificates[name] = builder.sign(key, None)
    return Roster(address, certificates)


def _read_request(path: Path) -> tuple[str, Ed25519PublicKey]:
    try:
        request = x509.load_pem_x509_csr(path.read_bytes())
        (name,) = request.subject.get_attributes_for_oid(NameOID.COMMON_NAME)
        require(request.is_signature_valid, f"{path} was altered. Have the site send it again.")
        return str(name.value), public_key(request)
    except (ValueError, UnsupportedAlgorithm, x509.InvalidVersion) as error:
        raise UserError(f"{path} is not a signing request that `kits --request` made.") from error


def _new_key(folder: Path) -> Ed25519PrivateKey:
    _require_empty(folder)
    key = Ed25519PrivateKey.generate()
    store(folder / KEY_FILE, key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
    return key


def _require_empty(folder: Path) -> None:
    unused = not folder.exists() or (folder.is_dir() and not any(folder.iterdir()))
    require(unused, f"{folder} is in use, and keys are never overwritten. Give an --out that is new or empty.")


def _install(folder: Path, name: str, roster: Roster, roster_file: bytes) -> None:
    store(folder / CERTIFICATE_FILE, roster.certificates[name].public_bytes(Encoding.PEM), SHARED)
    store(folder / ROSTER_FILE, roster_file, SHARED)


def _subject(name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])


def _describe_key(name: str, key: Ed25519PublicKey) -> str:
    return f"Key of {name}: {fingerprint_of(key.public_bytes_raw())}"


def _describe(roster: Roster) -> str:
    lines = [_describe_key(name, roster.keys[name]) for name in roster.sites]
    return "\n".join([*lines, f"Coordinator: {roster.address}", f"Roster fingerprint: {roster.fingerprint}"])
