"""From what earlier releases stored to what this one reads. Nothing here writes to the disk."""

from collections.abc import Sequence
from typing import Any

from fedlightning.strategies import ClientStep
from fedlightning.strategies.drift import ControlVariate
from fedlightning.strategies.personal import KeepLayers
from fedlightning.strategies.state import unpacked

_FORMAT_1_KEYS = {"data", "model", "strategy", "partition", "split", "encoding", "local", "seed", "rounds", "threads"}
_EDITIONS = (("data", "SitesFile", "simulator"), ("model", "FloodNet", "edition"))  # settings that came with a second


def is_format_1_config(stored: dict[str, Any]) -> bool:
    """Format 1 had no `draws`."""
    return _is_stored_config(stored) and "draws" not in stored


def upgraded_config(stored: dict[str, Any]) -> dict[str, Any]:
    """Format 1 drew one split for all clients, and seeded each by its position."""
    for component, setting in _first_editions(stored):
        stored = stored | {component: stored[component] | {"init_args": stored[component]["init_args"] | {setting: 1}}}
    return stored | {"draws": "by_position"} if is_format_1_config(stored) else stored


def kept_settings(stored: dict[str, Any], checkpoint: dict[str, Any] | None = None) -> dict[str, Any]:
    """The flags under which the command that once made this stored config still means the same.

    They hold a run of format 1 to its draws, its partitioner, its server's rate, and the table columns that its
    checkpoint has. Today's defaults and guesses may give others. Any run keeps its simulator and its FloodNet.
    """
    kept: dict[str, Any] = {f"{component}.{setting}": 1 for component, setting in _first_editions(stored)}
    if upgraded_config(stored).get("draws") != "by_position":
        return kept
    kept["draws"] = "by_position"
    data, strategy = (stored[component].get("init_args", {}) for component in ("data", "strategy"))
    if stored["data"]["class_path"] == "Table" and checkpoint and (checkpoint["format"] == 1 or data["columns"]):
        rules = checkpoint["encoder"]["rules"]
        kept["data.columns"] = [rule["name"] for rule in rules]
        kept["data.categorical"] = [rule["name"] for rule in rules if "categories" in rule]
    if data.get("client_column") and stored["partition"]:
        kept["partition"] = stored["partition"]
    if stored["strategy"]["class_path"] in ("FedAdagrad", "FedAdam", "FedYogi"):
        kept["strategy.server_learning_rate"] = strategy["server_learning_rate"]
    return kept


def upgraded_checkpoint(stored: dict[str, Any], names: Sequence[str], steps: Sequence[ClientStep]) -> dict[str, Any]:
    """Format 1 had one flat record of progress, in which the server's strategy held its clients' state."""
    if stored["format"] > 1:
        return stored
    old = dict(stored["progress"])
    run = {
        key: old.pop(key)
        for key in ("compiled", "stack", "steps", "seconds", "logging_seconds", "history")
        if key in old
    }
    old["strategy"], memory = _without_clients(old.get("strategy", {}), steps)
    old["best_strategy"], best_memory = _without_clients(old.get("best_strategy", {}), steps)
    clients = {names[client]: [memory[client], old["round"], best_memory.get(client, {})] for client in memory}
    return stored | {"progress": run | {"server": old, "clients": clients}}


def _is_stored_config(stored: dict[str, Any]) -> bool:
    """A config as a run or a study stored it lists every setting."""
    return stored.keys() >= _FORMAT_1_KEYS | {"best_by", "accelerator", "control", "reference"}


def _first_editions(stored: dict[str, Any]) -> list[tuple[str, str]]:
    """The components of a stored config that are of their first edition, or older than the setting that names it."""
    return [
        (component, setting)
        for component, name, setting in _EDITIONS
        if _is_stored_config(stored)
        and isinstance(chosen := stored[component], dict)
        and chosen.get("class_path") == name
        and isinstance(settings := chosen.get("init_args"), dict)
        and settings.get(setting, 1) == 1
    ]


def _without_clients(strategy: dict[str, Any], steps: Sequence[ClientStep]) -> tuple[dict[str, Any], dict[int, Any]]:
    strategy, memories = dict(strategy), dict[int, dict[str, Any]]()
    if strategy and any(isinstance(step, ControlVariate) for step in steps):
        memories = {client: {"variate": variate} for client, variate in unpacked(strategy.pop("variates")).items()}
    if strategy and any(isinstance(step, KeepLayers) for step in steps):
        del strategy["own_weights"], strategy["own_buffers"]
        for client, (weights, buffers) in unpacked(strategy.pop("kept")).items():
            layers = {f"layers.{name}": value for name, value in buffers.items()}
            memories[client] = memories.get(client, {}) | {"layers": weights} | layers
    return strategy, memories
