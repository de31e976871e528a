"""A site's answers. Its own settings decide what it reads and what leaves it, whatever the coordinator asks."""

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fedlightning.api import announce
from fedlightning.config.settings import Config
from fedlightning.datamodules.sources import Table
from fedlightning.dataset import Split
from fedlightning.deployment import sums
from fedlightning.deployment.protocol import Begin, Finish, Introduction, Masking, Round, ToMask, Weigh
from fedlightning.deployment.record import readable
from fedlightning.display import shown_loss
from fedlightning.errors import UserError, require
from fedlightning.federation.client import ClientState
from fedlightning.federation.messages import Description, Evaluate, Setup, Summarise, SummariseEncoded, Train
from fedlightning.simulation.ranks import choose_devices, single_rank
from fedlightning.simulation.run import simulated_backend
from fedlightning.strategies import ModelState, Update
from fedlightning.strategies.strategy import Weighing
from fedlightning.tables.labels import class_key
from fedlightning.tables.names import name_key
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

    def introduction(self, masking_key: bytes) -> Introduction:
        """Of a table's categories it names those that its training rows have."""
        dataset, description = self.clients.dataset, self.client.shard.describe()
        rows, features = self.clients.rows_of(Split.TRAIN), list(description.features)
        for column, feature in enumerate(features):
            if feature.kind == "category":
                codes = np.unique(dataset.x[rows, column])
                used = [feature.categories[int(code)] for code in codes[~np.isnan(codes)]]
                features[column] = replace(feature, categories=tuple(sorted(used)))
        description = description._replace(features=tuple(features))
        added = self.clients.added > 0
        return Introduction(description, dataset.simulated, added, self.allows_unmasked, masking_key.hex())

    def texts_to_allow(self, description: Description) -> list[str]:
        """The columns whose texts the description names, and `classes` unless the run's settings list them."""
        source, columns = self.settings.data, [each.name for each in description.features if each.categories]
        listed = [
            *(getattr(source, "classes", None) or ()),
            *(source.own_schema().classes if isinstance(source, Table) else ()),
        ]
        public = description.kind == "windows" or set(map(class_key, description.classes)) <= set(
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
            case _:
                raise ValueError(f"it holds a {type(item).__name__}")
        return None

    def prepare_training(self, request: Train) -> None:
        """The step is built for the first request, whose gradient terms all later ones have."""
        if self._has_trainer:
            return
        assert self.state.begin
        settings, host, (compiled, batch_size) = self.settings, self.host, self.state.begin
        compiled = compiled if settings.compile == "auto" else settings.compile
        wanted = ExecutionMode(compiled=compiled, replays=int(host.data.device.type == "cuda"))
        choice = TrainerChoice.of(host.model.cpu(), settings.local, batch_size)
        host.move_to(self.backend.fabric.device)
        host.trainer, self.mode = choice.build(host.model, host.data, wanted, self.client.task(request).extras)
        self._has_trainer = True

    def _set_up(self, setup: Setup) -> None:
        self.backend.share(setup)
        self.client.steps, self._has_trainer = self.settings.strategy.client_steps(self.host.model), False
        self.host.move_to(self.backend.fabric.device)

    def _round(self, item: Round) -> Any:
        state, request, update = self.state, item.request, None
        require(
            not state.masked or len(set(item.trainers) & set(self.roster)) >= 2,
            "The coordinator asks for a round of one site, whose update a sum cannot hide.",
        )
        if self.settings.site in item.trainers:
            self.prepare_training(request)
            update = self.host.answer(0, request)
            state.client = list(self.client.state)
            log.info("round %d  loss %.4f", request.round, shown_loss(update.losses))
            if not update.finite:
                log.warning("This site's update in round %d is not finite, and will not count.", request.round)
        if not state.masked:
            return update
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
