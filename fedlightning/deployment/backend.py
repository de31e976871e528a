"""The server's backend for real sites, over either carrier, with or without masking."""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from fedlightning.deployment import sums
from fedlightning.deployment.links import CoordinatorLink
from fedlightning.deployment.masking import unmasked_sum
from fedlightning.deployment.protocol import Finish, Introduction, Masked, Round, Stop, Weigh, from_bytes
from fedlightning.deployment.storage import store
from fedlightning.errors import UserError, require
from fedlightning.federation.backend import Backend, Delivery, Evaluation
from fedlightning.federation.ledger import sample_unit
from fedlightning.federation.messages import (
    Description,
    Evaluate,
    Request,
    Setup,
    Summarise,
    SummariseEncoded,
    Summary,
    Train,
    to_bytes,
)
from fedlightning.federation.uploads import expanded
from fedlightning.models.metrics import BINS, Tally
from fedlightning.strategies import ModelState, Update

log = logging.getLogger(__name__)

# A request's number follows from its place in the run, so a restarted coordinator asks the same under the same number.
_FIRST_ROUND = 10
_TRAIN, _WEIGH, _TALLY, _EVALUATE, _TEST = range(5)


class Stopped(UserError):
    """The run has ended early, and the sites have been told."""


class SitesBackend(Backend):
    """Keeps the answers that a resume would ask for again in `journal`: those of the setup and of the last rounds.

    Attributes:
        notices: What goes to every site with the next request, and needs no answer.
        weighs_by_loss: Whether a round first sums the losses, for the sites' weights.
        sets_threshold: Whether a round takes one more trip, for `tally`.
    """

    loss_names: Sequence[str]

    def __init__(
        self, link: CoordinatorLink, names: Sequence[str], journal: Path, quorum: int | None, wait_seconds: float
    ) -> None:
        self.link, self.names, self.journal = link, names, journal
        self.quorum, self.wait_seconds = quorum, wait_seconds
        self.masked, self.weighs_by_loss, self.sets_threshold = False, False, False
        self.notices: list[Any] = []
        self.introductions: list[Introduction] = []
        self._number, self._ahead = 0, dict[int, Train]()
        self._trained_ahead: dict[int, Any] | None = None
        self._spent: dict[int, Any] = {}

    def invite(self, invitation: object) -> list[Introduction]:
        self.introductions = list(self._ask_all(invitation))  # type: ignore[arg-type]
        for name, answer in zip(self.names, self.introductions, strict=True):
            sound = isinstance(answer, Introduction) and isinstance(answer.description, Description)
            require(sound, f"The first answer of {name} is malformed.")
        return self.introductions

    def ask(self, requests: Mapping[int, Request]) -> Iterator[tuple[int, Any]]:
        """During the setup, which waits for every site."""
        answers = self._exchange(self._number + 1, {site: [request] for site, request in requests.items()}, None)
        return ((site, entries[0]) for site, entries in answers.items())

    def describe(self) -> list[Description]:
        return [introduction.description for introduction in self.introductions]

    def summarise(self, request: Summarise) -> list[Summary]:
        answers = super().summarise(request)
        return [sums.as_summary(_total(answers), request)] if self.masked else answers

    def share(self, setup: Setup) -> None:
        self.classes = setup.classes
        self.notices.append(setup)

    def summarise_encoded(self) -> Tensor:
        if not self.masked:
            return super().summarise_encoded()
        answers = list(self._ask_all(SummariseEncoded()))
        template, total = answers[0][0], _total([masked for _, masked in answers])
        return torch.tensor(np.concatenate(total)).to(template.dtype).view(template.shape[1:])

    def send_ahead(self, requests: Mapping[int, Train]) -> None:
        self._ahead = dict(requests)

    def train(self, requests: Mapping[int, Train]) -> Delivery:
        number = next(iter(requests.values())).round
        answers, self._trained_ahead = self._trained_ahead, None
        if answers is None:
            items: dict[int, list[Any]] = {site: [item] for site, item in self._rounds(requests).items()}
            answers = {site: entries[0] for site, entries in self._exchange_in(number, _TRAIN, items).items()}
        if not self.masked:
            sound = {site: update for site, update in answers.items() if self._is_update(site, update, requests[site])}
            return Delivery.of(sound, requests)
        if self.weighs_by_loss:
            loss_sum, clients = _total(list(answers.values())).wide.tolist()
            items = {site: [Weigh(loss_sum, round(clients))] for site in answers}
            answers = {site: entries[0] for site, entries in self._exchange_in(number, _WEIGH, items).items()}
        updates, left_out = sums.as_updates(_total(list(answers.values())), requests, self.loss_names)
        if left_out:
            log.warning("Round %d leaves out %d update(s) that are not finite. Their sites log it.", number, left_out)
        return Delivery(updates)

    def evaluate(self, request: Evaluate, models: Mapping[int, ModelState]) -> Evaluation:
        items: dict[int, list[Any]] = {
            site: [request._replace(model=models.get(site, request.model))] for site in range(len(self.names))
        }
        for site, item in self._rounds(self._ahead).items():
            items[site].append(item)
        answers = self._exchange_in(request.personal_round or 0, _EVALUATE, items)
        if self._ahead:
            self._trained_ahead = {site: entries[1] for site, entries in answers.items() if len(entries) > 1}
        self._ahead = {}
        return self._tallies({site: entries[0] for site, entries in answers.items()})[1]

    def tally(self, request: Evaluate, round_number: int) -> Tally:
        answers = self._exchange_in(round_number, _TALLY, {site: [request] for site in range(len(self.names))})
        return self._tallies({site: entries[0] for site, entries in answers.items()})[0]

    def finish(
        self, last_round: int, tests: Sequence[Evaluate], finishes: Sequence[Finish]
    ) -> list[tuple[Tally, Evaluation]]:
        """Test, and give each site its model."""
        items = {site: [*tests, finish] for site, finish in enumerate(finishes)}
        answers = self._exchange_in(last_round, _TEST, items)
        self._spent = {site: entries[-1] for site, entries in answers.items()}
        if absent := [name for site, name in enumerate(self.names) if site not in answers]:
            self._path(self._number).unlink()
            log.warning(
                "%s did not take the final model. To offer it again, repeat this with --resume.", ", ".join(absent)
            )
        return [self._tallies({site: entries[i] for site, entries in answers.items()}) for i in range(len(tests))]

    def privacy(self) -> dict[str, Any] | None:
        """The largest ε and δ that the sites state, if all are private. One that did not finish counts its budget."""
        stated: list[Any] = [self._spent.get(site) or each.privacy for site, each in enumerate(self.introductions)]
        with suppress(TypeError, KeyError, ValueError):
            largest = {key: max(float(each[key]) for each in stated) for key in ("epsilon", "delta", "budget")}
            if all(map(math.isfinite, largest.values())):
                return largest | {"unit": sample_unit(self.introductions[0].description.kind)}
        if any(stated):
            log.warning("Not every site is private, so the model has no ε as a whole. Each private site has its own.")
        return None

    def stop(self, reason: str, failed: Sequence[str] = ()) -> NoReturn:
        """Tell the sites why the run ends. Those that have `failed` are gone already."""
        log.info("The run cannot go on. Telling the sites, which Ctrl-C skips: %s", reason)
        requests = {name: to_bytes([Stop(reason)]) for name in self.names if name not in failed}
        with suppress(KeyboardInterrupt):
            self.link.ask(self._number + 1, requests)
        raise Stopped(f"{reason} Then start a new run, with new --out folders.")

    def _rounds(self, requests: Mapping[int, Train]) -> dict[int, Round]:
        trainers = [self.names[site] for site in requests]
        if self.masked and requests:  # masks cancel only if every site gets the same bytes, and answers
            requests = dict.fromkeys(range(len(self.names)), next(iter(requests.values())))
        return {site: Round(request, trainers) for site, request in requests.items()}

    def _tallies(self, answers: Mapping[int, Any]) -> tuple[Tally, Evaluation]:
        if self.masked:
            return sums.as_tally(_total(list(answers.values())), self.classes)
        sound = {self.names[site]: tally for site, tally in answers.items() if self._is_tally(site, tally)}
        require(bool(sound), "No site sent scores that can be read.")
        pooled = Tally.total(list(sound.values()))
        return pooled, Evaluation.of(pooled, sound, self.classes)

    def _is_update(self, site: int, update: Any, request: Train) -> bool:
        def layout(state: ModelState) -> list[Any]:
            return [(name, value.shape, value.dtype) for name, value in (("", state.weights), *state.buffers.items())]

        with suppress(AttributeError, TypeError, ValueError, IndexError):
            update = expanded(update, request.model)
            gradients = [None if each is None else each.shape for each in (update.gradient, request.correction)]
            if (
                isinstance(update, Update)
                and layout(update.state) == layout(request.model)
                and gradients[0] == gradients[1]
                and list(update.losses) in ([], list(self.loss_names))
                and all(isinstance(value, float) for value in (*update.losses.values(), *update.logged.values()))
                and (type(update.samples), type(update.steps)) == (int, int)
                and 0 < update.samples < 2**53
            ):
                return True
        log.warning("The update of %s in round %d is malformed, and is left out.", self.names[site], request.round)
        return False

    def _is_tally(self, site: int, tally: Any) -> bool:
        size = len(self.classes)
        with suppress(AttributeError, TypeError, ValueError):
            shapes = tally.confusion.shape, np.shape(tally.histograms)
            if isinstance(tally, Tally) and shapes == ((size, size), (size, 2, BINS)) and tally.loss_sum >= 0:
                return True
        log.warning("The scores of %s are malformed, and are left out.", self.names[site])
        return False

    def _exchange_in(self, round_number: int, phase: int, items: Mapping[int, list[Any]]) -> dict[int, list[Any]]:
        phases = [_TRAIN, _WEIGH, *([_TALLY] if self.sets_threshold else []), _EVALUATE, _TEST]
        number = _FIRST_ROUND + round_number * len(phases) + phases.index(phase)
        quorum = None if self.quorum is None or self.notices else min(self.quorum, len(items))
        answers = self._exchange(number, items, quorum)
        for old in range(max(_FIRST_ROUND, number - 3 * len(phases)), number - 2 * len(phases)):
            self._path(old).unlink(missing_ok=True)
        return answers

    def _exchange(self, number: int, items: Mapping[int, list[Any]], quorum: int | None) -> dict[int, list[Any]]:
        """Each site's entries for its items."""
        notices, self.notices, self._number, path = self.notices, [], number, self._path(number)
        if path.exists():
            payloads = {name: content.tobytes() for name, content in from_bytes(path.read_bytes()).items()}
        else:
            requests = {self.names[site]: to_bytes([*notices, *each]) for site, each in items.items()}
            payloads = self.link.ask(number, requests, quorum, self.wait_seconds)
            store(path, to_bytes({name: np.frombuffer(content, np.uint8) for name, content in payloads.items()}))
        answers, reasons = {}, {}
        for site in (site for site in sorted(items) if self.names[site] in payloads):
            try:
                entries = list(from_bytes(payloads[self.names[site]]))
            except (ValueError, TypeError, UserError):
                entries = []
            if entries and isinstance(entries[0], Stop):
                reasons[self.names[site]] = f"{self.names[site]} has stopped: {str(entries[0].reason)[:500]}"
            answers[site] = ([None] * len(items[site]) + entries)[-len(items[site]) :]
        if reasons:
            self.stop(" ".join(reasons.values()), list(reasons))
        return answers

    def _path(self, number: int) -> Path:
        return self.journal / f"{number}.answers"


def _total(answers: Sequence[Any]) -> sums.Sums:
    sound = all(isinstance(each, Masked) and all(isinstance(part, np.ndarray) for part in each) for each in answers)
    require(sound, "A site's masked answer is malformed, so there is no sum. The last checkpoint stays whole.")
    narrow, wide = ([part.tobytes() for part in parts] for parts in zip(*answers, strict=True))
    return sums.Sums(unmasked_sum(narrow), unmasked_sum(wide, wide=True))
