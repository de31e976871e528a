"""`join`: a site of a real federation. It answers the coordinator's requests, and can be killed at any moment."""

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fedlightning.api import Fitted, fitted_run
from fedlightning.config.files import Overrides, as_flags, dump_config
from fedlightning.config.reading import load_config
from fedlightning.deployment.identity import Kit
from fedlightning.deployment.ledger import LEDGER_FILE
from fedlightning.deployment.links import Request, SiteLink, site_link
from fedlightning.deployment.masking import Masker, OutOfRange
from fedlightning.deployment.outcome import store_outcome
from fedlightning.deployment.protocol import VERSION, Invitation, Masked, Masking, Stop, ToMask, from_bytes
from fedlightning.deployment.record import readable, record_sent
from fedlightning.deployment.site import Site, SiteState
from fedlightning.deployment.storage import store
from fedlightning.deployment.terms import (
    require_agreed,
    require_site_flags,
    sets_own_budget,
    shared_settings,
    site_settings,
)
from fedlightning.errors import UserError, require
from fedlightning.federation.messages import Summarise, to_bytes
from fedlightning.runs.folder import RunFolder, locked, require_unused
from fedlightning.runs.formats import SITE_FORMAT, from_stored, require_format
from fedlightning.simulation.launchers import require_system_that_trains
from fedlightning.simulation.ranks import pinned_threads

log = logging.getLogger(__name__)

_EACH_ROUND = """\
Once, for some models: counts over the scaled training samples, such as FedDynST's pairs of features.
In each round: the change of the model's weights and buffers, the number of samples and steps, and the mean losses.
After each round and at the end: counts of right and wrong predictions, their summed loss, and a histogram of scores."""
_EACH_PRIVATE_ROUND = """\
Under privacy, those class counts are noisy, and `join` draws them anew. The statistics come from no real sample.
Once, for some models: counts over simulated windows.
In each round: the change of the weights by DP-SGD, the noisy number of samples, and the number of steps.
No losses and no scores. At the start and the end, unmasked: the budget, and the ε that is spent."""


def join(
    overrides: Overrides = (),
    *,
    kit: str | Path,
    out: str | Path,
    exchange: str | Path | None = None,
    secure_aggregation: bool = True,
    disclose: Sequence[str] = (),
    config: str | Path | None = None,
    once: bool = False,
    allow_import: Sequence[str] = (),
) -> Fitted:
    """Train with the other sites. Gives the final model and its scores here, or nothing while the run goes on.

    Args:
        overrides: The site's own settings, such as `{"data.path": "site.yaml"}`.
        kit: The site's kit.
        out: The site's folder, which becomes a run folder. Giving it again goes on with its run.
        exchange: Carry the messages as files in this folder, in place of the network.
        secure_aggregation: With false here, at every other site and at the coordinator, answers are not masked.
        disclose: The table columns whose texts may leave the site, and `classes` for the names of its classes.
        config: Join only if the coordinator's settings are this file's.
        once: Answer the one request that lies in `exchange`, and return.
        allow_import: Packages whose classes the coordinator's settings may name.
    """
    require(exchange is not None or not once, "--once needs --exchange.")
    member = _Member.open(kit, out, overrides, not secure_aggregation, disclose, config, allow_import)
    if not member.folder.is_dir():
        require_unused(member.run.path, "site", set())
    member.folder.mkdir(parents=True, exist_ok=True)
    with locked(member.run.path, "site"):
        state = member.restore()
        with site_link(member.kit, member.folder, exchange) as link:
            member.take_part(link, once)
        if state.stopped:
            raise UserError(f"The run has ended without a model. {state.stopped}")
        if not state.finish:
            return Fitted()
        site = member.site()
        with pinned_threads(site.settings.threads):
            if not member.run.metrics.exists():
                store_outcome(site, member.run, member.resolved, allow_import)
            return fitted_run(member.run, site.host.model.cpu(), quiet=False)


def preview(
    overrides: Overrides = (),
    *,
    kit: str | Path,
    out: str | Path,
    exchange: str | Path | None = None,
    secure_aggregation: bool = True,
    config: str | Path | None = None,
    allow_import: Sequence[str] = (),
) -> str:
    """What `join` would send under the settings of `config` or, without one, of the coordinator. Sends nothing."""
    member = _Member.open(kit, out, overrides, not secure_aggregation, (), config, allow_import)
    require(not member.state_path.exists(), f"This site has joined already. {member.record} lists what it has sent.")
    if member.agreed is None:
        with site_link(member.kit, member.folder, exchange) as link:
            request = link.next_request()
        assert request
        member.accept(_items(request)[0])
    else:
        member.accept(Invitation(VERSION, member.agreed))
    site = member.site(pays=False)
    introduction = site.introduction(b"")
    summary = site.host.answer(0, Summarise(introduction.description, site.settings.encoding))
    how = "Masked, so that the coordinator learns only the sums over all sites"
    if not secure_aggregation:
        how = "As they are if everyone turns secure aggregation off, and otherwise masked"
    needed = " ".join(map(repr, site.texts_to_allow(introduction.description)))
    described = json.dumps(readable(introduction.description), ensure_ascii=False)
    parts = [
        f"The run's settings:\n{dump_config(member.state.settings)}",
        f"Sent once, as it is, with a masking key:\n{described}\n",
        f"That needs: --disclose {needed}\n" if needed else "",
        f"{how}:\nOnce: {json.dumps(readable(summary), ensure_ascii=False)}",
        _EACH_PRIVATE_ROUND if site.client.privacy else _EACH_ROUND,
    ]
    return "\n".join(filter(None, parts))


@dataclass
class _Member:
    """A site's own terms, and its state on the disk. `agreed` are the settings that it insists on, if any."""

    kit: Kit
    run: RunFolder
    flags: list[str]
    allows_unmasked: bool
    disclosed: Sequence[str]
    agreed: dict[str, Any] | None
    allow_import: Sequence[str]

    def __post_init__(self) -> None:
        self.folder, self.record = self.run.path / "site", self.run.path / "sent.jsonl"
        self.state_path, self.state = self.folder / "state", SiteState()
        self.resolved: dict[str, Any] = {}
        self._site: Site | None = None

    @classmethod
    def open(
        cls,
        kit: str | Path,
        out: str | Path,
        overrides: Overrides,
        allows_unmasked: bool,
        disclosed: Sequence[str],
        config: str | Path | None,
        allow_import: Sequence[str],
    ) -> "_Member":
        require_system_that_trains()
        require_site_flags(flags := as_flags(overrides))
        identity = Kit.open(kit)
        require(not identity.is_coordinator, f"{kit} is the coordinator's kit. Give a site's kit.")
        agreed = shared_settings(load_config(config, ["--partition=null"], allow_import)[1]) if config else None
        return cls(identity, RunFolder(Path(out)), flags, allows_unmasked, disclosed, agreed, allow_import)

    def restore(self) -> SiteState:
        if self.state_path.exists():
            try:
                stored = from_bytes(self.state_path.read_bytes())
            except ValueError as error:
                raise UserError(
                    f"{self.state_path} is damaged. The run must begin anew, with another --out."
                ) from error
            require_format(self.state_path, stored["format"], SITE_FORMAT)
            self.state = from_stored(SiteState, stored)
        return self.state

    def site(self, pays: bool = True) -> Site:
        """The data are read when they are first needed."""
        if self._site is None:
            if self.agreed is not None:
                require_agreed(self.state.settings, self.agreed)
            settings, self.resolved = site_settings(self.state.settings, self.kit.name, self.flags, self.allow_import)
            ledger = self.kit.path / LEDGER_FILE
            require(
                self.state.number >= 0 or not ledger.exists() or sets_own_budget(self.flags),
                f"This site has trained privately before ({ledger}). Give --privacy.epsilon, its budget over all runs; "
                "or null, to give that privacy up.",
            )
            with pinned_threads(settings.threads):
                site = Site(settings, self.state, self.kit.sites, self.allows_unmasked)
            if pays:
                site.keep_ledger(ledger)
            self._site = site
        return self._site

    def accept(self, invitation: Any) -> None:
        require(isinstance(invitation, Invitation), "The run began without this folder. Give the --out that joined it.")
        require(
            invitation.version == VERSION,
            f"The coordinator runs fedlightning {invitation.version}, and this site {VERSION}. Install the same.",
        )
        self.state.settings = invitation.settings

    def take_part(self, link: SiteLink, once: bool) -> None:
        state = self.state
        # A site that was killed between storing its last answer and sending it must still send it.
        while not (state.finish or state.stopped) or link.last_answered != state.number:
            request = link.next_request(wait=not once)
            if request is None:
                log.info("No new request lies in the exchange folder.")
                return
            masker = Masker.start(self.kit, request.run_id, self.folder)
            items = _items(request)
            if request.number != state.number:
                self._work(request, items, masker)
            else:
                require(
                    request.digest.hex() == state.digest, f"Request {request.number} came again with other content."
                )
            link.answer(request, self._payload(request, items, masker))
            if once and not (state.finish or state.stopped):
                log.info("Request %d is answered. Carry the exchange folder to the coordinator.", request.number)
                return

    def _work(self, request: Request, items: list[Any], masker: Masker) -> None:
        state, answer = self.state, list[Any]()
        try:
            for item in items:
                if isinstance(item, Stop):
                    state.stopped = f"The coordinator says: {str(item.reason)[:2000]}"
                    answer.append(None)
                elif not state.settings:
                    self.accept(item)
                    answer.append(self.site().introduction(masker.offer))
                    self.site().require_allowed(answer[0].description, self.disclosed)
                    log.info(
                        "Joining as %s. The roster's fingerprint is %s.", self.kit.name, self.kit.roster_fingerprint
                    )
                else:
                    if isinstance(item, Masking) and item.keys is not None:
                        masker.accept({name: bytes.fromhex(key) for name, key in item.keys.items()})
                    with pinned_threads(self.site().settings.threads):
                        answer.append(self.site().answer(item))
        except (ValueError, TypeError, LookupError, AttributeError, AssertionError, RuntimeError) as error:
            log.debug("Request %d failed", request.number, exc_info=True)
            raise UserError(f"Cannot answer request {request.number}, so nothing was sent: {error!r}") from error
        state.note(request.number, request.digest)
        state.answer = answer
        self._store()

    def _payload(self, request: Request, items: list[Any], masker: Masker) -> bytes:
        """The stored answer, with every `ToMask` in it masked. It is recorded first."""

        def masked(entry: Any, place: str) -> Any:
            if isinstance(entry, ToMask):
                context = f"{self.state.transcript} {place}"
                parts = (
                    masker.mask(entry.sums.narrow, f"{context} narrow".encode()),
                    masker.mask(entry.sums.wide, f"{context} wide".encode(), True),
                )
                return Masked(*(np.frombuffer(part, np.uint8) for part in parts))
            return [masked(inner, f"{place}.{i}") for i, inner in enumerate(entry)] if type(entry) is list else entry

        try:
            sent = masked(self.state.answer, "")
        except OutOfRange as error:
            self.state.stopped = f"{error} Lower local.learning_rate."
            sent = self.state.answer = [Stop(self.state.stopped)]
            self._store()
        contents = [
            {"answers": type(item).__name__, "masked": _holds_sums(entry), "values": readable(entry)}
            for item, entry in zip(items, self.state.answer, strict=False)
            if entry is not None
        ]
        record_sent(self.record, request.number, contents, payload := to_bytes(sent))
        return payload

    def _store(self) -> None:
        store(self.state_path, to_bytes({"format": SITE_FORMAT, **vars(self.state)}))


def _holds_sums(entry: Any) -> bool:
    return isinstance(entry, ToMask) or (type(entry) is list and any(map(_holds_sums, entry)))


def _items(request: Request) -> list[Any]:
    try:
        items = from_bytes(request.payload)
    except ValueError as error:
        raise UserError(
            f"The coordinator's request {request.number} is malformed, so nothing was sent: {error}"
        ) from error
    require(isinstance(items, list) and bool(items), f"The coordinator's request {request.number} is empty.")
    return items
