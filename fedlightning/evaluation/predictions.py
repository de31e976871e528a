"""`predict`: a row for each sample."""

import logging

import numpy as np
import pandas as pd

from fedlightning.dataset import Names
from fedlightning.evaluation.samples import Samples

log = logging.getLogger(__name__)


def predictions_of(samples: Samples, split: str | None, details: bool) -> pd.DataFrame:
    """A label that is no class of the model stays as the data have it."""
    dataset, classes = samples.dataset, samples.classes
    rows, words = samples.rows(split, default="test")
    log.info("Predicting %s %s.", f"{len(rows):,}", words)
    logits = samples.logits(dataset, rows).nan_to_num().double()
    places = zip(dataset.label.names, samples.class_of_label, strict=True)
    labels = Names(dataset.label.codes, tuple(classes[index] if index >= 0 else name for name, index in places))

    def texts(names: Names) -> np.ndarray:
        return np.array(names.names, object)[names.codes[rows]]

    columns = {"client": texts(dataset.client), "label": texts(labels)}
    columns["predicted"] = np.array(classes, object)[logits.argmax(1).numpy()]
    columns |= {f"p_{name}": shares for name, shares in zip(classes, logits.softmax(1).T.numpy(), strict=True)}
    if details:
        columns |= {"sample": rows, "file": texts(dataset.origin), "type": texts(dataset.label)}
    if dataset.simulated:
        columns["data"] = np.full(len(rows), "simulated", object)
    return pd.DataFrame(columns)
