"""Objects that a Python caller gives in place of a config's classes."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import is_dataclass
from typing import Any

from lightning import LightningDataModule, LightningModule

from fedlightning.config.files import is_plain
from fedlightning.datamodules.wrapped import DataModules
from fedlightning.dataset import Source
from fedlightning.errors import require
from fedlightning.models import Classifier

Model = LightningModule | Callable[..., LightningModule]
Data = Source | Mapping[str, LightningDataModule] | Sequence[LightningDataModule]
_SIZES = ["shape", "classes"]


def takes_sizes(factory: Any) -> bool:
    """Whether this class or function makes its model from a sample's shape and the classes."""
    ours = inspect.isclass(factory) and issubclass(factory, Classifier)
    return ours or list(inspect.signature(factory).parameters)[:2] == _SIZES


def as_factory(model: Model) -> Callable[[Sequence[int], Sequence[str]], LightningModule]:
    """A model that is given whole is copied, and stays as it is."""
    if isinstance(model, LightningModule):
        return lambda shape, classes: deepcopy(model)
    require(
        (callable(model) and not hasattr(model, "forward")) or inspect.isclass(model),
        "model must be a LightningModule.",
    )
    return model if takes_sizes(model) else lambda shape, classes: model()


def as_source(data: Data) -> Source:
    if isinstance(data, Source):
        return data
    require(
        isinstance(data, Mapping | list | tuple), "data must be a Source, or a LightningDataModule for each client."
    )
    return DataModules(dict(data) if isinstance(data, Mapping) else {f"client_{n}": d for n, d in enumerate(data)})


def described(value: Any) -> dict[str, Any]:
    """As a config names it: the class, with those of its settings that it keeps as plain values."""
    if inspect.isclass(value) or inspect.isfunction(value):
        return {"class_path": f"{value.__module__}.{value.__qualname__}"}
    kept = vars(value) | dict(getattr(value, "hparams", {}))
    names = [name for name in inspect.signature(type(value)).parameters if name in kept]
    names = names[2:] if names[:2] == _SIZES else names
    settings = {name: _setting(kept[name]) for name in names}
    return described(type(value)) | {"init_args": {name: own for name, own in settings.items() if is_plain(own)}}


def _setting(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _setting(inner) for key, inner in value.items()}
    if isinstance(value, LightningDataModule):
        return described(value)
    return vars(value) if is_dataclass(value) else str(value) if hasattr(value, "__fspath__") else value
