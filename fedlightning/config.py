"""A run's settings: from a YAML file, overridden by flags."""

import argparse
import inspect
import pkgutil
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, is_dataclass
from pathlib import Path
from typing import Any, Literal

import jsonargparse
import yaml

from fedlightning import models, strategies
from fedlightning.config_files import (
    COMPONENTS,
    Overrides,
    as_flags,
    check_imports,
    dump_config,
    find_config,
    flatten,
    read_yaml,
)
from fedlightning.datamodules import partitioners, sources
from fedlightning.datamodules.clients import Clients
from fedlightning.datamodules.controls import Control
from fedlightning.datamodules.partitioners import Partitioner
from fedlightning.datamodules.splits import SplitSettings
from fedlightning.dataset import Dataset, Source
from fedlightning.errors import UserError, require
from fedlightning.federation.local import LocalSettings
from fedlightning.federation.ranks import Accelerator
from fedlightning.federation.records import BestBy
from fedlightning.models import Classifier
from fedlightning.models.references import ReferenceName
from fedlightning.strategies import Strategy
from fedlightning.tables.encoding import TableEncoding

_MAX_PROCESSES = 1024
_CLASSES = {
    name.casefold(): name
    for module in (sources, partitioners, models, strategies)
    for name, _ in inspect.getmembers(module, inspect.isclass)
}
_LOWER_CASE = (
    "accelerator",
    "best_by",
    "categories",
    "compile",
    "devices",
    "optimizer",
    "precision",
    "reference",
    "scaling",
    "schedule",
    "stack",
)


@dataclass(frozen=True)
class Config:
    """A run's settings.

    Args:
        data: The source of samples. `--data.help NAME` lists a source's settings.
        model: The model. `--model.help NAME` lists its settings.
        strategy: How the clients' updates combine: DynamicWeights, FedAvg, Uniform or FLAD.
        partition: How samples are dealt to clients. With null, the source's own clients stand.
        split: Which samples train, validate and test.
        encoding: How table rows become numbers.
        local: How a client trains.
        control: Pool the clients, train one alone, or keep a client or an attack type unseen.
        reference: Fit this scikit-learn model to the pooled training samples, in place of the federation.
        name: Runs go to logs/NAME/version_N.
        seed: Draws the sample, the split, the first weights, each round's clients and their batches.
        rounds: Rounds of training.
        patience: End the run when this many rounds have not raised the score of `best_by`.
        participation: The share of the clients that trains in a round.
        best_by: The validation score that picks the best round: the mean of the clients' balanced accuracies or
            F1, or the accuracy or F1 of their samples pooled.
        accelerator: With auto, GPUs if there are any.
        devices: GPUs or CPU processes. With auto, as many as there are and a round can use.
        threads: Threads in each process. Results on a CPU depend on this, and not on devices.
        compile: Compile the training step. With auto, for runs of 2,000 steps or more.
        stack: How many clients take their steps as one. With auto, several where a round has many small ones.
    """

    data: Source
    model: Callable[[Sequence[int], Sequence[str]], Classifier]
    strategy: Strategy
    partition: Partitioner | None = None
    split: SplitSettings = field(default_factory=SplitSettings)
    encoding: TableEncoding = field(default_factory=TableEncoding)
    local: LocalSettings = field(default_factory=LocalSettings)
    control: Control = field(default_factory=Control)
    reference: ReferenceName | None = None
    name: str = "run"
    seed: int = 0
    rounds: int = 20
    patience: int | None = None
    participation: float = 1.0
    best_by: BestBy = "client_balanced_accuracy"
    accelerator: Accelerator = "auto"
    devices: int | Literal["auto"] = "auto"
    threads: int = 1
    compile: bool | Literal["auto"] = "auto"
    stack: int | Literal["auto"] = "auto"

    def __post_init__(self) -> None:
        plain = self.name.strip(" .") and not re.search(r"[/\\\x00-\x1f]", self.name)
        require(bool(plain), f"name is {self.name!r}; it must be a plain folder name.")
        require(self.seed >= 0, f"seed is {self.seed}; it must be 0 or more.")
        require(self.rounds >= 1, f"rounds is {self.rounds}; it must be 1 or more.")
        require(
            self.patience is None or self.patience >= 1, f"patience is {self.patience}; it must be 1 or more, or null."
        )
        require(0 < self.participation <= 1, f"participation is {self.participation}; it must be above 0, up to 1.")
        for name, count in {"devices": self.devices, "threads": self.threads, "stack": self.stack}.items():
            fits = count == "auto" or 1 <= int(count) <= _MAX_PROCESSES
            require(fits, f"{name} is {count}; it must lie between 1 and {_MAX_PROCESSES}.")

    def deal(self, dataset: Dataset) -> Clients:
        added = self.data.additions(self.seed)
        return Clients.deal(dataset, self.split, self.partition, self.seed, self.control, added)


def load_config(
    path: str | Path, overrides: Overrides = (), allow_import: Sequence[str] = ()
) -> tuple[Config, dict[str, Any]]:
    """The settings as objects, and resolved as plain values that repeat the run from any folder.

    `overrides` are flags, or values by dotted key. The file may name classes of the packages in `allow_import`.
    """
    return resolve_config(read_yaml(find_config(path)), overrides, allow_import, path)


def resolve_config(
    stored: dict[str, Any], overrides: Overrides, allow_import: Sequence[str], path: str | Path
) -> tuple[Config, dict[str, Any]]:
    """As `load_config`, from the values that `path` holds."""
    check_imports(stored, allow_import, path)
    # A class is chosen before its settings are, wherever its flag stands.
    chooser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for component in COMPONENTS:
        chooser.add_argument(f"--{component}")
    chosen, flags = chooser.parse_known_args(as_flags(overrides))
    stored, classes = (
        _respelled(stored),
        _respelled({key: name for key, name in vars(chosen).items() if name is not None}),
    )
    if classes.get("model", stored_model := flatten(stored).get("model")) != stored_model:
        stored = {key: value for key, value in stored.items() if key != "model"}  # its sizes would not suit another
    parser = _parser()
    parser.add_argument("--stored", action="config")
    try:
        values = parser.parse_args(["--stored", yaml.safe_dump(stored), *as_flags(classes), *flags])
        values.pop("stored")
        resolved = yaml.safe_load(dump_config(values.clone().as_dict()))  # as a stored config reads back
        _require_values(Config, resolved, f"In {path} or a flag, ")
        objects = parser.instantiate(values)
    except jsonargparse.ArgumentError as error:
        raise UserError(f"In {path} or a flag: {error}") from error
    return Config(**vars(objects)), _lasting(resolved)


def print_settings(*flags: str) -> None:
    """Print the help of all settings, or with `--model.help NAME` and the like, of one class's."""
    parser = _parser(usage=argparse.SUPPRESS, add_help=False)
    try:
        print(parser.parse_args(flags) if flags else parser.format_help())
    except jsonargparse.ArgumentError as error:
        raise UserError(str(error)) from error


def _parser(**options: Any) -> jsonargparse.ArgumentParser:
    jsonargparse.set_loader("fedlightning", _load_value, exceptions=(yaml.YAMLError,))
    options |= {"parser_mode": "fedlightning", "exit_on_error": False, "allow_abbrev": False}
    parser = jsonargparse.ArgumentParser(prog="fedlightning", **options)
    parser.add_class_arguments(Config)
    return parser


def _load_value(text: str) -> Any:
    """jsonargparse reads every text as YAML, which makes null of a name such as `#1` or `~`."""
    value = jsonargparse.get_loader("yaml")(text)
    return text if value is None and text.strip().lower() != "null" else value


def _respelled(value: Any, key: str = "") -> Any:
    """Shipped classes and fixed words in their own letter case."""
    if isinstance(value, dict):
        return {inner_key: _respelled(inner, str(inner_key)) for inner_key, inner in value.items()}
    if isinstance(value, str) and key in (*COMPONENTS, "class_path"):
        return _CLASSES.get(value.casefold(), value)
    return value.lower() if isinstance(value, str) and key in _LOWER_CASE else value


def _require_values(owner: Any, values: dict[str, Any], where: str) -> None:
    """jsonargparse takes null for any setting, also for one that cannot be null."""
    for key, parameter in inspect.signature(owner).parameters.items():
        value, hint = values.get(key, ""), parameter.annotation
        nullable = parameter.default is None or re.search("None|Optional|Any|empty", str(hint))
        require(value is not None or bool(nullable), f"{where}{key} has no value. Give it one, or remove it.")
        if isinstance(value, dict) and "class_path" in value:
            _require_values(pkgutil.resolve_name(value["class_path"]), value.get("init_args", {}), f"{where}{key}.")
        elif isinstance(value, dict) and is_dataclass(hint):
            _require_values(hint, value, f"{where}{key}.")


def _lasting(resolved: dict[str, Any]) -> dict[str, Any]:
    """With absolute paths, and shipped classes by name alone, as their modules may move."""
    for component in filter(None, map(resolved.get, COMPONENTS)):
        component["class_path"] = re.sub(r"^fedlightning\..*\.", "", component["class_path"])
    data = resolved["data"].get("init_args", {})
    for key, value in data.items():
        if isinstance(value, str) and (key.endswith("path") or Path(value).suffix in (".yaml", ".yml")):
            data[key] = str(Path(value).expanduser().resolve())
    return resolved
