"""`test`: a run's scores on its own test samples, or on all samples of other data."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
from torch import Tensor

from fedlightning.datamodules.clients import Clients
from fedlightning.datamodules.splits import sample_hashes
from fedlightning.dataset import WINDOW_CLASSES, Dataset, Split, benign_class
from fedlightning.errors import UserError, require
from fedlightning.evaluation.samples import Samples
from fedlightning.models.attacks import AttackOdds, attack_against_benign
from fedlightning.models.metrics import Scores
from fedlightning.runs.trained import TrainedRun, own_models
from fedlightning.seeds import key_of_name
from fedlightning.simulation.ranks import choose_devices, pinned_threads, single_rank
from fedlightning.simulation.run import simulated_backend
from fedlightning.simulation.scoring import Predictions, class_scores, final_scores
from fedlightning.strategies import ModelState
from fedlightning.tables.encoding import TableEncoder
from fedlightning.tables.names import name_key
from fedlightning.training.step import read_state, state_dict_of

log = logging.getLogger(__name__)


def own_scores(samples: Samples) -> Scores:
    """In the batches that `fit` took, so that they equal its scores to the last digit."""
    run, settings = samples.run, samples.run.settings
    backend = simulated_backend(settings, samples.clients)
    backend.fabric = single_rank(choose_devices(settings.accelerator, 1, useful=1)[0])
    backend.host.adopt(run.model, run.encoder, backend.fabric.device)
    best, benign = read_state(run.model), None if samples.benign is None else samples.classes[samples.benign]
    with pinned_threads(settings.threads):
        return final_scores(
            lambda split, models: backend.predict(split, best, models),
            samples.clients,
            samples.classes,
            _personal_models(samples),
            benign,
        )


def other_scores(samples: Samples, allow_import: Sequence[str]) -> Scores:
    """By class on the samples whose class the model knows, and as attack against benign on all."""
    dataset, unknown, everything = samples.dataset, samples.unknown_classes(), np.arange(len(samples.dataset))
    logits, y = samples.logits(dataset, everything), samples.targets(everything)
    copied = _copied_in_training(samples, allow_import)
    scores: Scores = {"samples": len(y), "trained_on": None if copied is None else int(copied.sum())}
    scores |= {"unknown_classes": unknown} | _of_known_classes(samples, logits, y, copied)
    if (benign := samples.benign) is None:
        return scores

    is_attack, flagged = y != benign, (logits.nan_to_num().argmax(1) != benign).numpy()
    if is_attack.all() and not dataset.windows and (unknown or samples.classes == WINDOW_CLASSES):
        log.warning("No label means benign, so all samples count as attacks. If one does, name it with --benign.")
    scores["attack_against_benign"] = attack_against_benign(logits, is_attack, benign)
    if copied is not None:
        scores["attack_against_benign_without_copies"] = attack_against_benign(
            logits[~copied], is_attack[~copied], benign
        )
    by_label = pd.Series(flagged).groupby(np.asarray(dataset.label.codes)).agg(["size", "mean"])
    scores["flagged"] = {
        dataset.label.names[code]: {
            "samples": size,
            "share": share,
            "attack": bool(samples.class_of_label[code] != benign),
        }
        for code, size, share in by_label.itertuples()
    }
    stored = samples.run.folder.read_metrics() if samples.run.folder.metrics.exists() else {}
    if "recall_at_false_positives" in stored and samples.classes[benign] == benign_class(samples.classes):
        odds = AttackOdds.of(logits, is_attack, benign)
        scores["recall_at_false_positives"] = list(map(odds.reached, stored["recall_at_false_positives"]))
    return scores


def _of_known_classes(samples: Samples, logits: Tensor, y: Tensor, copied: np.ndarray | None) -> Scores:
    known, model = np.flatnonzero(y >= 0), samples.run.model
    clients = Clients.for_testing(samples.dataset[known]) if len(known) < len(y) else samples.clients
    rows, best = known[clients.rows_of(Split.TEST)], read_state(model)

    def predict(split: Split, models: Mapping[int, ModelState]) -> Predictions:
        found = logits.clone()
        for client, state in models.items():
            theirs = rows[samples.dataset.client.codes[rows] == client]
            model.load_state_dict(state_dict_of(model, state))
            found[theirs] = samples.logits(samples.dataset, theirs)
        model.load_state_dict(state_dict_of(model, best))
        return found[rows], y[rows]

    personal, copied = _personal_models(samples), None if copied is None else copied[rows]
    return class_scores(predict, (logits[rows], y[rows]), clients, samples.classes, personal, copied)


def _personal_models(samples: Samples) -> dict[int, ModelState]:
    states = own_models(samples.run.folder)
    return {client: states[name] for client, name in enumerate(samples.dataset.client.names) if name in states}


def _copied_in_training(samples: Samples, allow_import: Sequence[str]) -> np.ndarray | None:
    """For each sample, whether the run trained on one with the same features. None if its data are not at hand."""
    digest = samples.run.metadata["data"]
    try:
        require(digest is not None, "they are at the run's sites")
        settings = TrainedRun.open(samples.run.folder.path, (), allow_import).settings
        clients = settings.deal(settings.data.load(settings.seed))
        require(clients.digest == digest, "they have changed since")
    except (UserError, OSError) as error:
        log.warning("How many of these samples were trained on is unknown. That takes the run's own data: %s", error)
        return None
    if settings.site is not None:
        log.warning("Copies are counted among the training samples of the site %s alone.", settings.site)
    trained = _hashes(clients.dataset, samples.run)[clients.dataset.split == Split.TRAIN]
    return pd.Series(_hashes(samples.dataset, samples.run)).isin(trained).to_numpy()


def _hashes(dataset: Dataset, run: TrainedRun) -> np.ndarray:
    """Equal for equal samples of two files, whatever the order of their columns and the codes of their categories."""
    if not isinstance(run.encoder, TableEncoder):
        return sample_hashes(dataset)
    order = np.argsort([name_key(feature.name) for feature in dataset.features])
    x = np.asarray(dataset.x)[:, order]
    for cells, feature in zip(x.T, (dataset.features[column] for column in order), strict=True):
        if feature.kind == "category":
            keys = np.array([*(key_of_name(name) >> 11 for name in feature.categories), np.nan])  # exact in float64
            cells[:] = keys[np.nan_to_num(cells, nan=-1).astype(np.int64)]
    return sample_hashes(replace(dataset, x=x))
