"""A site's answers. Its own settings decide what it reads and what leaves it, whatever the coordinator asks."""

import hashlib
import logging
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from fedlightning.api import announce
from fedlightning.config.settings import Config
from fedlightning.datamodules.sources import Table
from fedlightning.dataset import WINDOW_CLASSES, Split
from fedlightning.deployment import sums
from fedlightning.deployment.ledger import SiteLedger
from fedlightning.deployment.protocol import Begin, Finish, Introduction, Masking, Round, ToMask, Weigh
from fedlightning.deployment.record import readable
from fedlightning.display import number, shown_loss
from fedlightning.errors import UserError, require
from fedlightning.federation.client import ClientState
from fedlightning.federation.messages import Describe, Description, Evaluate, Setup, Summarise, SummariseEncoded, Train
from fedlightning.federation.plan import Plan
from fedlightning.federation.uploads import expanded
from fedlightning.models.classifier import batch_norm_layers
from fedlightning.simulation.ranks import choose_devices, single_rank
from fedlightning.simulation.run import simulated_backend
from fedlightning.strategies import ModelState, Update
from fedlightning.strategies.strategy import Weighing
from fedlightning.tables.labels import class_key
from fedlightning.tables.names import name_key, natural_order
from fedlightning.training.choice import TrainerChoice
from fedlightning.training.modes import ExecutionMode

log = logging.getLogger(__name__)

CLASSES = "classes"  # among the things that a site may allow to be named


@dataclass
class SiteState:
    """All that a restarted site needs. It is stored, with the answer, before the answer is masked or sent.

    Attributes:
        settings: As the coordinator sent them.
        data: The digest of the site's samples.
        transcript: A digest of all requests so far. Masks depend on it, so sites that were told different things
            give no sum.
        answer: The entries for the request of this `number` and `digest`, before masking.
        trained: The last round's request and update, until they are weighed.
        models: The global model before the last round's, and that one.
        budget: The ε and δ with which the site joined, if it is private.
        account: This run's name in the site's privacy ledger.
    """

    settings: dict[str, Any] = field(default_factory=dict)
    data: str = ""
    masked: bool = True
    setup: Setup | None = None
    begin: Begin | None = None
    client: list[Any] = field(default_factory=lambda: [{}, 0, {}])
    transcript: str = ""
    number: int = -1
    digest: str = ""
    answer: list[Any] = field(default_factory=list)
    trained: tuple[Train, Update | None] | None = None
    models: list[ModelState] = field(default_factory=list)
    finish: Finish | None = None
    stopped: str | None = None
    budget: list[float] = field(default_factory=list)
    account: str = field(default_factory=lambda: secrets.token_hex(8))

    def note(self, number: int, digest: bytes) -> None:
        self.number, self.digest = number, digest.hex()
        self.transcript = hashlib.sha256(self.transcript.encode() + digest).hexdigest()


class Site:
    """A host of one client. Where `state.masked`, every answer that tells of the samples is a `ToMask`."""

    def __init__(self, settings: Config, state: SiteState, roster: Sequence[str], allows_unmasked: bool) -> None:
        self.settings, self.state, self.roster, self.allows_unmasked = settings, state, roster, allows_unmasked
        require(
            state.masked or allows_unmasked,
            "This run began without masking. To go on with it, give --secure_aggregation false again.",
        )
        budget = [settings.privacy.epsilon, settings.privacy.delta] if settings.privacy.epsilon else []
        require(
            state.number < 0 or state.budget == budget,
            f"This site joined with {'ε = {:g} and δ = {:g}'.format(*state.budget) if state.budget else 'no privacy'}. "
            "Repeat its --privacy flags, or begin a new run with another --out.",
        )
        state.budget = budget
        self.clients = settings.deal(settings.data.load(settings.seed))
        announce(self.clients.dataset)
        require(
            state.data in ("", self.clients.digest),
            "This site's data have changed since it joined. Restore them, or begin a new run with another --out.",
        )
        state.data, self.backend = self.clients.digest, simulated_backend(settings, self.clients)
        self.backend.fabric = single_rank(choose_devices(settings.accelerator, settings.devices, useful=1)[0])
        self.host, self.client = self.backend.host, self.backend.host.clients[0]
        self.client.state, self.mode = ClientState(*state.client), ExecutionMode()
        self._has_trainer = False
        if state.setup:
            self._set_up(state.setup)

    def keep_ledger(self, path: Path) -> None:
        """Without this, as for a preview, what a private site pays is forgotten."""
        if not (privacy := self.client.privacy):
            return
        settings, names = self.settings, sorted(self.roster, key=natural_order)
        privacy.ledger = SiteLedger(privacy.ledger.epsilon, privacy.ledger.delta, self.state.account, path)
        require(
            self.state.setup is None or self.state.account in privacy.ledger.accounts,
            f"{path} lacks this run, so the privacy that it has spent is unknown. Restore it from a copy.",
        )
        privacy.ledger.require_room()
        plan = Plan.draw(
            [1] * len(names), settings.strategy, settings.local, settings.rounds, settings.participation, settings.seed
        )
        privacy.rounds = max(1, sum(names.index(self.client.shard.name) in chosen for chosen in plan.clients))

    def privacy_spent(self) -> dict[str, Any] | None:
        """Over all runs of this site."""
        privacy = self.client.privacy
        return privacy.settings.summary(privacy.ledger.spent(), privacy.describe().kind) if privacy else None

    def introduction(self, masking_key: bytes) -> Introduction:
        """Of a table's categories it names those that its training rows have; under privacy, none."""
        dataset, description, privacy = self.clients.dataset, self.host.answer(0, Describe()), self.client.privacy
        rows, features = self.clients.rows_of(Split.TRAIN), list(description.features)
        for column, feature in enumerate(features):
            if feature.kind == "category" and not privacy:
                codes = np.unique(dataset.x[rows, column])
                used = [feature.categories[int(code)] for code in codes[~np.isnan(codes)]]
                features[column] = replace(feature, categories=tuple(sorted(used)))
        description = description._replace(features=tuple(features))
        added = self.clients.added > 0
        budget = privacy.settings.summary(privacy.ledger.epsilon, description.kind) if privacy else None
        return Introduction(description, dataset.simulated, added, self.allows_unmasked, masking_key.hex(), budget)

    def texts_to_allow(self, description: Description) -> list[str]:
        """The columns whose texts the description names, and `classes` unless the run's settings list them."""
        source, columns = self.settings.data, [each.name for each in description.features if each.categories]
        listed = [
            *(getattr(source, "classes", None) or ()),
            *(source.own_schema().classes if isinstance(source, Table) else ()),
        ]
        public = description.classes == WINDOW_CLASSES or set(map(class_key, description.classes)) <= set(
            map(class_key, listed)
        )
        return columns if public else [CLASSES, *columns]

    def require_allowed(self, description: Description, allowed: Sequence[str]) -> None:
        needed = self.texts_to_allow(description)
        if missing := [name for name in needed if name_key(name) not in map(name_key, allowed)]:
            raise UserError(
                f"Names cannot be summed, so the coordinator and the other sites would learn this site's texts in: "
                f"{', '.join(missing)}. Nothing was sent. --preview shows them. To allow that, give "
                f"--disclose {' '.join(map(repr, needed))}; or have the coordinator leave the columns out with "
                "data.drop, and list the classes in data.classes."
            )

    def answer(self, item: Any) -> Any:
        state = self.state
        match item:
            case Masking():
                require(
                    item.keys is not None or self.allows_unmasked, "The coordinator asks for answers without masks."
                )
                state.masked = item.keys is not None
                require(not (state.masked and self.settings.upload.compresses), "Masked values cannot be compressed.")
            case Setup():
                state.setup = item
                self._set_up(item)
            case Begin():
                state.begin = item
            case Summarise():
                summary = self.host.answer(0, item)
                return ToMask(sums.of_summary(summary, item), readable(summary)) if state.masked else summary
            case SummariseEncoded():
                counts = self.host.answer(0, item)
                if not state.masked:
                    return counts
                values = sums.Sums.of([], [counts]) if counts.is_floating_point() else sums.Sums.of([counts])
                return [counts[None][:0], ToMask(values, readable(counts))]  # the empty tensor gives type and shape
            case Evaluate():
                tally = self.host.answer(0, item)
                return ToMask(sums.of_tally(tally, self.host.model.classes), readable(tally)) if state.masked else tally
            case Round():
                return self._round(item)
            case Weigh():
                return self._weighed(item.loss_sum, item.clients)
            case Finish():
                state.finish = item
                return self.privacy_spent()
            case _:
                raise ValueError(f"it holds a {type(item).__name__}")
        return None

    def prepare_training(self, request: Train) -> None:
        """The step is built for the first request, whose gradient terms all later ones have."""
        if self._has_trainer:
            return
        assert self.state.begin
        settings, host, (compiled, batch_size, products) = self.settings, self.host, self.state.begin
        compiled = compiled if settings.compile == "auto" else settings.compile
        products = products if settings.compile else None
        wanted = ExecutionMode(1, compiled, int(host.data.device.type == "cuda"), products)
        choice = TrainerChoice.of(host.model.cpu(), settings.local, batch_size, private=settings.privacy.per_sample)
        host.move_to(self.backend.fabric.device)
        host.trainer, self.mode = choice.build(host.model, host.data, wanted, self.client.plain_task(request).extras)
        self._has_trainer = True

    def _set_up(self, setup: Setup) -> None:
        self.backend.share(setup)
        if self.client.privacy and not self.state.settings["privacy"]["epsilon"]:
            require(
                not batch_norm_layers(self.settings.model(self.host.model.shape, setup.classes)),
                "The model has batch norm, which tells of the samples. The coordinator must give privacy.epsilon too, "
                "so that all sites use group norm in its place.",
            )
        self.client.steps, self._has_trainer = self.settings.strategy.client_steps(self.host.model), False
        self.host.move_to(self.backend.fabric.device)

    def _round(self, item: Round) -> Any:
        state, request, update, sent = self.state, item.request, None, None
        require(
            not state.masked or len(set(item.trainers) & set(self.roster)) >= 2,
            "The coordinator asks for a round of one site, whose update a sum cannot hide.",
        )
        if self.settings.site in item.trainers:
            self.prepare_training(request)
            sent = self.host.answer(0, request)
            state.client, update = list(self.client.state), expanded(sent, request.model)
            log.info("round %d  loss %s", request.round, number(shown_loss(update.losses)))
            if self.client.privacy and not update.steps:
                log.warning("The privacy budget is spent, so this site sends the model back untrained.")
            if not update.finite:
                log.warning("This site's update in round %d is not finite, and will not count.", request.round)
        if not state.masked:
            return sent
        state.trained = request, update if update and update.finite else None
        if not self.settings.strategy.weighs_by_loss:
            return self._weighed(0.0, 0)
        if not state.models or not state.models[-1].weights.equal(request.model.weights):
            state.models = [*(state.models[-1:] or [request.model]), request.model]
        counted = state.trained[1]
        loss = abs(self.settings.strategy.ranked_loss(counted)) if counted else 0
        return ToMask(sums.Sums.of([], [loss, counted is not None]), {"loss": loss})

    def _weighed(self, loss_sum: float, clients: int) -> ToMask:
        """An update is weighed once. Two sums with different weights could give a single one away."""
        state, weight = self.state, 0.0
        require(state.masked and state.trained is not None, "The coordinator asks for an update a second time.")
        assert state.trained and state.setup
        (request, update), state.trained = state.trained, None
        if update:
            previous = state.models[0] if state.models else request.model
            weighing = Weighing(request.model, previous, int(state.setup.class_counts.sum()), loss_sum, clients)
            weight = self.settings.strategy.client_weight(update, weighing)
        contents = {"weight": weight, "update": readable(update)}
        return ToMask(sums.of_update(update, weight, request, self.host.model.loss_names), contents)
