"""What is worked out from the clients' samples before the first round."""

import logging
from functools import reduce
from typing import Any

import numpy as np
import torch

from fedlightning.config.settings import Config
from fedlightning.datamodules.clients import Clients
from fedlightning.datamodules.controls import Control
from fedlightning.datamodules.shard import ClientShard, Encoder
from fedlightning.datamodules.wrapped import AsGiven
from fedlightning.dataset import Split
from fedlightning.errors import require
from fedlightning.federation.evaluation import CLIENTS_IN_DETAIL
from fedlightning.federation.records import Plan
from fedlightning.models import Classifier
from fedlightning.models.foreign import Foreign
from fedlightning.runs.formats import RUN_FORMAT
from fedlightning.seeds import Purpose, torch_seed
from fedlightning.simulation.audit import audit
from fedlightning.simulation.planning import can_stack, stack_that_pays
from fedlightning.simulation.ranks import choose_devices, pinned_threads
from fedlightning.tables.encoding import TableEncoder
from fedlightning.traffic.windows.scaling import WindowScaler

log = logging.getLogger(__name__)


def initial_model(settings: Config, encoder: Encoder, shards: list[ClientShard], clients: Clients) -> Classifier:
    with torch.random.fork_rng(devices=[]), pinned_threads(settings.threads):
        torch.default_generator.manual_seed(torch_seed(settings.seed, Purpose.INITIAL_WEIGHTS))
        model = settings.build_model(encoder.shape, clients.classes).cpu()
        summaries = (model.summarise(*part) for shard in shards for part in shard.parts(Split.TRAIN))
        model.absorb(reduce(torch.add, summaries))
        if balance := settings.local.class_balance:
            trained = torch.from_numpy(shards[0].pool.y[clients.dataset.split == Split.TRAIN])
            require(not model.hparams.get("class_balance"), "Set local.class_balance or model.class_balance, not both.")
            require(
                model.takes_class_weights(),
                "local.class_balance needs a Classifier whose loss calls mean_errors. Else weigh them in your loss.",
            )
            model.weigh_classes(trained.bincount(minlength=len(model.classes)), balance)
    if isinstance(model, Foreign):
        log.info("The model trains by its own training_step, and its optimiser takes the place of local's.")
    return model


def choose_stack(settings: Config, model: Classifier, shards: list[ClientShard], plan: Plan) -> int:
    if not can_stack(model, settings.strategy, plan):
        if settings.stack not in ("auto", 1):
            log.warning(
                "The step cannot be stacked with batch norm, a plain LightningModule, or a strategy's own batch sizes."
            )
        return 1
    kind = choose_devices(settings.accelerator, settings.devices, useful=1)[0]
    return stack_that_pays(model, shards, settings.local, plan, kind) if settings.stack == "auto" else settings.stack


def encode(settings: Config, clients: Clients) -> tuple[Encoder, list[ClientShard]]:
    dataset, sets = clients.dataset, clients.training_sets()
    encoder: Encoder
    if dataset.input_shape is not None:
        encoder = AsGiven(tuple(dataset.input_shape))
    else:
        encoder = WindowScaler.fit(sets) if dataset.windows else TableEncoder.fit(sets, settings.encoding)
    shards = clients.shards(encoder, clients.classes, settings.local.batch_size)
    trained = np.unique(shards[0].pool.y[dataset.split == Split.TRAIN])
    require(
        len(trained) > 1 or settings.control != Control(),  # such a control shows what a client without attacks learns
        f"Every training sample is of the class {clients.classes[trained[0]]!r}, which leaves nothing to learn. "
        "Give at least one client samples of another"
        + ("; or use --config plant, which mixes simulated floods into a sites file." if dataset.windows else "."),
    )
    return encoder, shards


def about_data(settings: Config, clients: Clients) -> dict[str, Any]:
    """The part of the metrics that no training changes."""
    simulated = clients.dataset.simulated
    counts = clients.label_counts(Split.TRAIN)
    counts = counts if len(counts) <= CLIENTS_IN_DETAIL else counts.sum().to_frame("all").T
    about = {"format": RUN_FORMAT, "name": settings.name, "simulated": simulated, "simulated_added": clients.added}
    return about | {"training": counts.to_dict("index"), "audit": audit(clients)}
