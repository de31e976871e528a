"""Permutation importance: how much worse a model scores when one feature is shuffled among the samples."""

import logging

import numpy as np
import pandas as pd
from torch import Tensor

from fedlightning.dataset import Dataset
from fedlightning.display import CHOOSABLE_SCORES
from fedlightning.errors import require
from fedlightning.evaluation.samples import Samples
from fedlightning.models.attacks import attack_against_benign
from fedlightning.models.metrics import Tally
from fedlightning.seeds import Purpose, generator, key_of_name

log = logging.getLogger(__name__)

_MAX_REPEATS = 1000


def check_options(score: str, repeats: int, max_samples: int) -> None:
    require(score in CHOOSABLE_SCORES, f"score is {score!r}; choose from {', '.join(CHOOSABLE_SCORES)}.")
    require(2 <= repeats <= _MAX_REPEATS, f"repeats is {repeats}; a spread takes 2 or more, up to {_MAX_REPEATS:,}.")
    require(max_samples >= 2, f"max_samples is {max_samples}; shuffling takes 2 or more.")


def importance_of(samples: Samples, split: str | None, score: str, repeats: int, max_samples: int) -> pd.DataFrame:
    """Features are shuffled as they were read, so a column that the encoder spreads over many inputs stays one."""
    (rows, words), seed = samples.rows(split, default="validation"), samples.run.settings.seed
    words = f"{len(rows):,} {'simulated ' if samples.dataset.simulated else ''}{words}"
    if len(rows) > max_samples:
        rows = generator(seed, Purpose.IMPORTANCE).permutation(rows)
        repeated = pd.Series(samples.dataset.label.codes[rows]).duplicated()  # a macro mean needs each class
        rows = np.sort(rows[np.argsort(repeated.to_numpy(), kind="stable")[:max_samples]])
        words = f"{max_samples:,} of {words}"
    part, y, logits = samples.dataset[rows], samples.targets(rows), samples.logits(samples.dataset, rows)
    benign = samples.benign if samples.unknown_classes() else None
    name = CHOOSABLE_SCORES[score] + ("" if benign is None else " of attack against benign")

    def scored(logits: Tensor) -> float:
        if benign is None:
            found = Tally.of(logits, y).scores(samples.classes)[score]
        else:
            found = attack_against_benign(logits, y != benign, benign)[score]
        require(found is not None, f"The {name} is undefined on {words}, which have one class. Try --score loss.")
        return float(found)

    baseline, sign = scored(logits), -1 if score == "loss" else 1
    falls = np.zeros((len(part.features), repeats))
    log.info("Shuffling each of %s features %s times, on %s.", f"{len(part.features):,}", f"{repeats:,}", words)
    for column, feature in enumerate(part.features):
        for repeat in range(repeats):
            donors = generator(seed, Purpose.IMPORTANCE, repeat + 1, key_of_name(feature.name)).permutation(len(part))
            changed, shuffled = shuffle(part, column, donors)
            after = logits.clone()
            after[changed] = samples.logits(shuffled, np.arange(len(changed)))
            falls[column, repeat] += sign * (baseline - scored(after))
    columns = {"importance": falls.mean(1), "deviation": falls.std(1, ddof=1)}
    table = pd.DataFrame({"feature": [feature.name for feature in part.features], **columns})
    table = table.sort_values("importance", ascending=False, kind="stable", ignore_index=True)
    if part.simulated:
        table["data"] = "simulated"
    table.attrs = {"score": name, "baseline": baseline, "samples": words, "repeats": repeats}
    return table


def shuffle(dataset: Dataset, column: int, donors: np.ndarray) -> tuple[np.ndarray, Dataset]:
    """Each sample takes one feature from its donor. Gives the rows that this changes, and those samples.

    A window keeps its length: it takes its donor's packets in turn, and starts over if those are fewer.
    """
    before = dataset.x[..., column]
    values = before[donors]
    if dataset.windows:
        packets = np.arange(before.shape[1])
        values = np.take_along_axis(values, packets % dataset.length[donors, None], 1)
        values = np.where(packets < dataset.length[:, None], values, before)
    same = (values == before) | (np.isnan(values) & np.isnan(before))
    changed = np.flatnonzero(~same.reshape(len(dataset), -1).all(1))
    shuffled = dataset[changed]
    shuffled.x[..., column] = values[changed]
    return changed, shuffled
