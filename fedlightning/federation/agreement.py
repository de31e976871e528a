"""Before the first round: the server merges what the clients say of their data into one encoder and one model."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from fedlightning.dataset import Feature, Split
from fedlightning.errors import UserError, require
from fedlightning.federation.backend import Backend
from fedlightning.federation.encoders import ENCODERS, encoder_from_state
from fedlightning.federation.messages import Description, Setup, Summarise
from fedlightning.models import Autoencoder, Classifier
from fedlightning.tables.encoding import TableEncoding
from fedlightning.tables.labels import class_key
from fedlightning.tables.names import listed, name_key, natural_order

BuildModel = Callable[[Sequence[int], Sequence[str]], Classifier]


class Agreement(NamedTuple):
    """`samples` are each client's training samples, or the clients' mean where the server learns sums alone."""

    description: Description
    setup: Setup
    model: Classifier
    samples: list[int]
    test_split: Split


def agree(
    backend: Backend,
    build_model: BuildModel,
    encoding: TableEncoding,
    class_balance: float = 0.0,
    stored_encoder: dict[str, Any] | None = None,
) -> Agreement:
    """A resumed run gives its `stored_encoder`, and keeps it."""
    description = merge_descriptions(backend.describe(), backend.names)
    summaries = backend.summarise(Summarise(description, encoding))
    statistics = [part for summary in summaries for part in summary.statistics]
    if stored_encoder:
        encoder = encoder_from_state(stored_encoder)
    else:
        encoder = ENCODERS[description.kind].merge(statistics, description.shape, description.features, encoding)
    setup = Setup(description.classes, encoder.state(), np.sum([summary.class_counts for summary in summaries], 0))
    model = build_model(encoder.shape, description.classes)
    backend.share(setup)
    if type(model).summarise is not Classifier.summarise:
        setup = setup._replace(model_counts=backend.summarise_encoded())
        backend.share(setup)
    set_up_model(model, setup, class_balance)

    samples = [int(summary.class_counts.sum()) for summary in summaries]
    if len(samples) < len(backend.names):
        samples = [-(-sum(samples) // len(backend.names))] * len(backend.names)
    # Where no global test set is set aside, the clients' test samples together are it.
    test_split = Split.GLOBAL_TEST if any(summary.global_test_samples for summary in summaries) else Split.TEST
    return Agreement(description, setup, model, samples, test_split)


def set_up_model(model: Classifier, setup: Setup, class_balance: float) -> None:
    """Give the model what follows from all clients' samples. The server does this, and so does a client elsewhere."""
    model.absorb(torch.zeros(0) if setup.model_counts is None else setup.model_counts)
    require(not (class_balance and model.class_balance), "Set local.class_balance or model.class_balance, not both.")
    if balance := class_balance or model.class_balance:
        require(
            model.takes_class_weights(),
            "local.class_balance needs a Classifier whose loss calls mean_errors. Else weigh them in your loss.",
        )
        model.weigh_classes(torch.from_numpy(setup.class_counts), balance)


def require_two_classes(agreement: Agreement) -> None:
    if isinstance(agreement.model, Autoencoder):
        return
    trained, windows = np.flatnonzero(agreement.setup.class_counts), agreement.description.kind == "windows"
    remedy = "Give at least one client samples of another"
    if windows:
        remedy += "; or use --config plant, which mixes simulated floods into a sites file"
    remedy += f"; or learn benign samples alone, with --config autoencoder_{'sites' if windows else 'table'}"
    require(
        len(trained) > 1,
        f"Every training sample is of the class {agreement.setup.classes[trained[0]]!r}, which leaves nothing to "
        f"learn. {remedy}.",
    )


def merge_descriptions(descriptions: Sequence[Description], names: Sequence[str]) -> Description:
    """Clients must have the same features, in any order if they are a table's columns. Classes and categories unite."""
    first = descriptions[0]
    others = {name: each for name, each in zip(names, descriptions, strict=True) if each != first}
    for name, other in others.items():
        require(other.kind == first.kind, f"{names[0]} has {first.kind}, but {name} has {other.kind}.")
        _require_same_features({names[0]: first, name: other})
        require(other.shape == first.shape, f"{names[0]} has samples of shape {first.shape}, but {name} {other.shape}.")
    if not others:
        return first
    categories: dict[str, set[str]] = {}
    for feature in (feature for each in (first, *others.values()) for feature in each.features):
        categories.setdefault(name_key(feature.name), set()).update(feature.categories)
    features = [replace(each, categories=tuple(sorted(categories[name_key(each.name)]))) for each in first.features]
    return first._replace(features=tuple(features), classes=_united([each.classes for each in descriptions]))


def _require_same_features(pair: dict[str, Description]) -> None:
    columns: dict[str, dict[str, Feature]] = {
        client: {name_key(feature.name): feature for feature in each.features} for client, each in pair.items()
    }
    for one, other in (tuple(pair), tuple(pair)[::-1]):
        if lacking := [feature.name for key, feature in columns[one].items() if key not in columns[other]]:
            raise UserError(
                f"{other} lacks the column {listed(lacking)}, which {one} has. Leave it out everywhere with "
                f"data.drop or, if {other} left it out by a guess, name it in data.keep."
            )
        for key, feature in columns[one].items():
            require(
                feature.kind != "category" or columns[other][key].kind == "category",
                f"The column {feature.name!r} holds categories at {one}, but numbers at {other}. "
                "Name it in data.categorical or in data.numeric.",
            )


def _united(lists: Sequence[Sequence[str]]) -> tuple[str, ...]:
    """All classes, in an order that keeps each list's, and is the natural one where the lists leave it open."""
    spellings = {class_key(name): name for classes in reversed(lists) for name in classes}
    waiting, united = [list(map(class_key, classes)) for classes in lists], list[str]()
    while waiting := [keys for keys in waiting if keys]:
        heads, later = {keys[0] for keys in waiting}, {key for keys in waiting for key in keys[1:]}
        united.append(min(heads - later or heads, key=natural_order))
        waiting = [[key for key in keys if key != united[-1]] for keys in waiting]
    return tuple(spellings[key] for key in united)
