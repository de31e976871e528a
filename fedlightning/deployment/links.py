"""Numbered requests and their answers, as opaque bytes, between a coordinator and its sites over either carrier."""

import logging
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

from fedlightning.deployment.carrier import Carrier, Notes
from fedlightning.deployment.envelopes import (
    ANSWER,
    RECEIPT,
    REFUSAL,
    REQUEST,
    Fault,
    Header,
    Message,
    Unreadable,
    request_digest,
    seal,
    unseal,
)
from fedlightning.deployment.folder import FolderCarrier
from fedlightning.deployment.identity import COORDINATOR, Kit
from fedlightning.deployment.storage import store
from fedlightning.display import printable
from fedlightning.errors import UserError, require

log = logging.getLogger(__name__)

DELIVERY_SECONDS = 15.0  # longer than the longest pause between a site's attempts to connect


@dataclass(frozen=True)
class Request:
    run_id: str
    number: int
    payload: bytes
    digest: bytes  # of roster, run, number and payload: the same at all sites that were sent the same bytes


@contextmanager
def coordinator_link(
    kit: Kit, run_id: str, folder: Path, exchange: str | Path | None = None
) -> Iterator["CoordinatorLink"]:
    """`folder` keeps the link's state across restarts. Without `exchange`, messages go over the network."""
    require(kit.is_coordinator, f"{kit.path} is the kit of the site {kit.name}. Give the coordinator's kit.")
    notes = Notes()
    with closing(_open_carrier(kit, exchange, notes)) as carrier:
        yield CoordinatorLink(kit, run_id, folder, carrier, notes)


@contextmanager
def site_link(kit: Kit, folder: Path, exchange: str | Path | None = None) -> Iterator["SiteLink"]:
    """`folder` keeps the last answer across restarts. Without `exchange`, messages go over the network."""
    require(not kit.is_coordinator, f"{kit.path} is the coordinator's kit. Give a site's kit.")
    notes = Notes()
    with closing(_open_carrier(kit, exchange, notes)) as carrier:
        link = SiteLink(kit, folder, carrier, notes)
        try:
            yield link
        except Exception:  # not Ctrl-C. The last answer may tell the coordinator what went wrong.
            link.close()
            raise
        link.close()


class CoordinatorLink:
    def __init__(self, kit: Kit, run_id: str, folder: Path, carrier: Carrier, notes: Notes) -> None:
        self._kit, self._folder, self._carrier, self._notes = kit, folder, carrier, notes
        self._run_id, self._number = run_id, -1
        self._started_ns = self._first_start_ns()
        self._answers: dict[str, Message] = {}  # each site's last
        for site in kit.sites:
            stored = _read_stored(kit, self._answer_path(site))
            if stored and stored.header.run_id == run_id:
                self._accept(stored)

    def ask(
        self, number: int, requests: Mapping[str, bytes], quorum: int | None = None, wait_seconds: float = 0
    ) -> dict[str, bytes]:
        """The answers by site, in the order of names.

        Waits for every site that is asked or, with a quorum, until that many have answered and `wait_seconds` have
        passed since the call.
        """
        needed = len(requests) if quorum is None else quorum
        if number <= self._number or not requests.keys() <= set(self._kit.sites):
            raise ValueError(
                f"Request {number} must have a higher number than the last, and be for sites of the roster."
            )
        require(quorum is None or 0 < quorum <= len(requests), f"A quorum must be from 1 to {len(requests)} sites.")
        self._number = number
        awaited = self._post_requests(requests)
        deadline, reminder = time.monotonic() + wait_seconds, _Reminder()
        while awaited:
            has_quorum = len(requests) - len(awaited) >= needed
            seconds = min(max(deadline - time.monotonic(), 0), 1) if has_quorum else 1
            for origin, data in self._carrier.receive(seconds):
                self._take(origin, data, awaited)
            if has_quorum and seconds == 0:
                break
            if awaited and reminder.is_due():
                log.info("Request %d waits for %s.", number, ", ".join(map(self._carrier.describe, awaited)))
        return {site: self._answers[site].payload for site in sorted(requests) if site not in awaited}

    def _post_requests(self, requests: Mapping[str, bytes]) -> dict[str, str]:
        """Returns the digest of each request that has no stored answer."""
        roster, awaited = self._kit.roster_fingerprint, {}
        for site, payload in sorted(requests.items()):
            digest = request_digest(roster, self._run_id, self._number, payload).hex()
            last = self._answers[site].header if site in self._answers else None
            if last and last.number >= self._number:
                require(
                    last.request_digest == digest,
                    f"{site} has already answered request {last.number}, and would refuse this request {self._number}, "
                    "which is older or differs. The run's settings or files have changed: start a new run.",
                )
                continue
            header = Header(REQUEST, COORDINATOR, site, roster, self._run_id, self._started_ns, self._number, digest)
            self._carrier.post(site, REQUEST, seal(self._kit, header, payload))
            awaited[site] = digest
        return awaited

    def _take(self, origin: str, data: bytes, awaited: dict[str, str]) -> None:
        try:
            message = _read(self._kit, data)
        except Unreadable as error:
            self._notes.set_aside(origin, error.fault)
            return
        header, site = message.header, message.header.sender
        if header.run_id != self._run_id:
            self._notes.set_aside(origin, Fault.OTHER_RUN)
        elif awaited.get(site) != header.request_digest:
            is_repeated = site in self._answers and self._answers[site].header == header
            self._notes.set_aside(origin, Fault.REPEATED if is_repeated else Fault.STALE)
        elif header.kind == REFUSAL:
            reason = printable(message.payload[:500].decode(errors="replace"))
            self._notes.warn(f"{site} refused request {header.number}: {reason}")
        else:
            store(self._answer_path(site), data)  # before the receipt, after which the site may be gone
            self._accept(message)
            del awaited[site]

    def _accept(self, answer: Message) -> None:
        site = answer.header.sender
        self._answers[site] = answer
        self._carrier.post(site, REQUEST, None)
        if self._carrier.is_live:
            self._carrier.post(site, RECEIPT, _reply(self._kit, answer.header, RECEIPT, b""))

    def _answer_path(self, site: str) -> Path:
        return self._folder / f"answer-{site}.message"

    def _first_start_ns(self) -> int:
        path = self._folder / "started"
        with suppress(FileNotFoundError, ValueError):
            started_ns, run_id = path.read_bytes().split(b" ", 1)
            if run_id == self._run_id.encode():
                return int(started_ns)
        now_ns = time.time_ns()
        store(path, f"{now_ns} {self._run_id}".encode())
        return now_ns


class SiteLink:
    def __init__(self, kit: Kit, folder: Path, carrier: Carrier, notes: Notes) -> None:
        self._kit, self._carrier, self._notes = kit, carrier, notes
        self._path = folder / "last-answer.message"
        self._answered: Header | None = None  # the last answer's, which binds the folder to its run
        self._handed_out: Header | None = None  # the request that the caller is working on
        self._awaits_receipt = False
        carrier.post(COORDINATOR, REFUSAL, None)
        if stored := _read_stored(kit, self._path):
            require(stored.header.sender == kit.name, f"{folder} belongs to another site. Use another --out.")
            self._send_answer(stored.header, self._path.read_bytes())

    @property
    def last_answered(self) -> int | None:
        return self._answered.number if self._answered else None

    def next_request(self, wait: bool = True) -> Request | None:
        """The newest request that was neither answered nor handed out. None only if `wait` is false."""
        reminder = _Reminder()
        while True:
            arrivals, newest = self._receive_requests(1 if wait else 0), None
            # From the newest to the oldest, so that all but the first new one are stale.
            arrivals.sort(key=lambda item: (item[1].header.run_started_ns, item[1].header.number), reverse=True)
            for origin, message in arrivals:
                if self._is_new(origin, message.header):
                    self._handed_out, newest = message.header, message
            if newest:
                header = newest.header
                return Request(header.run_id, header.number, newest.payload, bytes.fromhex(header.request_digest))
            if not wait:
                return None
            if reminder.is_due():
                log.info("Waiting for %s.", self._carrier.describe(COORDINATOR))

    def answer(self, request: Request, payload: bytes) -> None:
        """Store the answer, then send it. A request gets one answer, which is then repeated whenever needed."""
        if self._handed_out is None or self._handed_out.request_digest != request.digest.hex():
            raise ValueError(f"Request {request.number} has been answered, or a newer one has been handed out.")
        data = _reply(self._kit, self._handed_out, ANSWER, payload)
        store(self._path, data)
        header, self._handed_out = self._handed_out, None
        self._send_answer(header, data)

    def close(self) -> None:
        """Wait briefly for the coordinator's receipt of the last answer. Leaving the `with` block does this too."""
        deadline = time.monotonic() + DELIVERY_SECONDS
        with suppress(UserError):
            while self._awaits_receipt and time.monotonic() < deadline:
                self._receive_requests(deadline - time.monotonic())
        if self._awaits_receipt:
            log.warning("The coordinator did not confirm the last answer. If it still waits, start this site again.")
            self._awaits_receipt = False

    def _send_answer(self, header: Header, data: bytes) -> None:
        self._answered, self._awaits_receipt = header, self._carrier.is_live
        self._carrier.post(COORDINATOR, ANSWER, data)

    def _receive_requests(self, seconds: float) -> list[tuple[str, Message]]:
        requests = []
        try:
            for origin, data in self._carrier.receive(seconds):
                if message := self._open(origin, data):
                    self._note_delivery(message.header)
                    if message.header.kind == REQUEST:
                        requests.append((origin, message))
        except UserError:
            self._awaits_receipt = False  # this coordinator will send none
            raise
        return requests

    def _open(self, origin: str, data: bytes) -> Message | None:
        try:
            return _read(self._kit, data)
        except Unreadable as error:
            if self._carrier.is_live and error.fault in (Fault.OTHER_VERSION, Fault.STRANGER):
                # The coordinator cannot read this either, and so logs the same fault.
                header = Header(REFUSAL, self._kit.name, COORDINATOR, self._kit.roster_fingerprint, "", 0, 0, "")
                self._carrier.post(COORDINATOR, REFUSAL, seal(self._kit, header, b""))
                raise UserError(f"The coordinator's message is {error.fault.value}.") from error
            self._notes.set_aside(origin, error.fault)
            return None

    def _note_delivery(self, header: Header) -> None:
        last = self._answered
        if last and header.run_id == last.run_id:
            is_receipt = header.kind == RECEIPT and header.request_digest == last.request_digest
            if is_receipt or header.number > last.number:
                self._awaits_receipt = False

    def _is_new(self, origin: str, header: Header) -> bool:
        answered, latest = self._answered, self._handed_out or self._answered
        if latest is None:
            return True
        if header.run_id != latest.run_id:
            may_be_leftover = answered is None or not self._carrier.is_live
            if may_be_leftover and header.run_started_ns < latest.run_started_ns:
                self._notes.warn(f"Set aside {origin}. It is of another, earlier run. To join that, use another --out.")
                return False
            if answered is None:
                return True
            self._refuse(header, "its folder belongs to another run. It must join with another --out.")
            self._awaits_receipt = False
            raise UserError(
                f"The coordinator has begun another run, and {self._path.parent} belongs to an earlier one. "
                "Use another --out to join it."
            )
        if header.number > latest.number:
            return True
        if header.request_digest == latest.request_digest:
            self._notes.set_aside(origin, Fault.REPEATED)
        elif header.number == latest.number:
            self._notes.warn(f"Refused {origin}. It is request {header.number} again, but with other content.")
            self._refuse(header, "it has had that number with other content. Start a new run.")
        else:
            self._notes.set_aside(origin, Fault.STALE)
            if self._carrier.is_live:
                self._refuse(header, f"it has already had request {latest.number}.")
        return False

    def _refuse(self, request: Header, reason: str) -> None:
        self._carrier.post(COORDINATOR, REFUSAL, _reply(self._kit, request, REFUSAL, reason.encode()))


class _Reminder:
    """Due after 10 seconds, and then at intervals that double up to an hour."""

    def __init__(self) -> None:
        self._interval = 10.0
        self._due = time.monotonic() + self._interval

    def is_due(self) -> bool:
        if time.monotonic() < self._due:
            return False
        self._interval = min(2 * self._interval, 3600)
        self._due = time.monotonic() + self._interval
        return True


def _open_carrier(kit: Kit, exchange: str | Path | None, notes: Notes) -> Carrier:
    if exchange is not None:
        return FolderCarrier(kit, Path(exchange), notes)
    require(
        find_spec("nvflare") is not None,
        "A network link needs NVFlare: install the extra `network`. With --exchange DIR, files carry the run.",
    )
    from fedlightning.deployment.network import NetworkCarrier

    return NetworkCarrier(kit, notes)


def _read(kit: Kit, data: bytes) -> Message:
    message = unseal(kit, data)
    if message.header.recipient != kit.name or kit.is_coordinator == (message.header.sender == COORDINATOR):
        raise Unreadable(Fault.MISDIRECTED)
    return message


def _reply(kit: Kit, to: Header, kind: str, payload: bytes) -> bytes:
    return seal(kit, replace(to, kind=kind, sender=to.recipient, recipient=to.sender), payload)


def _read_stored(kit: Kit, path: Path) -> Message | None:
    try:
        return unseal(kit, path.read_bytes()) if path.exists() else None
    except Unreadable as error:
        cause = "was written under another roster" if error.fault is Fault.STRANGER else "is damaged"
        raise UserError(f"{path} {cause}. Restore it and its kit from a copy, or use another --out.") from error
