"""The format of a checkpoint."""

import io
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import lightning
import torch

from fedlightning.config.files import is_plain
from fedlightning.errors import UserError, require
from fedlightning.federation.client import Client, ClientState
from fedlightning.federation.progress import Progress
from fedlightning.federation.server import ServerState
from fedlightning.models import Classifier
from fedlightning.runs.folder import write_whole
from fedlightning.runs.formats import CHECKPOINT_FORMAT, from_stored, require_format
from fedlightning.strategies import ModelState
from fedlightning.training.step import state_dict_of

_STATES = ("current", "previous", "best")


def save_checkpoint(path: Path, model: Classifier, state: ModelState, ours: dict[str, Any]) -> None:
    """A Lightning checkpoint of tensors and plain values only; what is ours lies under the key `fedlightning`."""
    checkpoint = {
        "pytorch-lightning_version": lightning.__version__,
        "state_dict": state_dict_of(model, state),
        "hyper_parameters": {name: value for name, value in model.hparams.items() if is_plain(value)},
        "fedlightning": {"format": CHECKPOINT_FORMAT, **ours},
    }
    content = io.BytesIO()
    torch.save(checkpoint, content)
    write_whole(path, content.getvalue())


def load_checkpoint(path: Path) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    """The `state_dict`, and what is ours."""
    require(path.is_file(), f"{path} does not exist. Give the folder of a run that has finished a round.")
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        state_dict, ours = checkpoint["state_dict"], checkpoint["fedlightning"]
    except Exception as error:  # torch.load raises half a dozen types for a damaged file
        raise UserError(
            f"{path} is damaged, or is not a checkpoint of fedlightning. Restore it from a copy."
        ) from error
    require_format(path, ours["format"], CHECKPOINT_FORMAT)
    return state_dict, ours


def pack_progress(progress: Progress, clients: Sequence[Client]) -> dict[str, Any]:
    """All that a resumed run needs in order to go on as if it had never stopped."""
    server = vars(progress.state) | {name: getattr(progress.state, name)._asdict() for name in _STATES}
    states = {client.shard.name: list(client.state) for client in clients if client.state.trained_round}
    run = {name: value for name, value in vars(progress).items() if name != "state"}
    return run | {"server": server, "clients": states}


def unpack_progress(packed: dict[str, Any]) -> tuple[Progress, dict[str, ClientState]]:
    server = from_stored(ServerState, packed["server"] | {n: ModelState(**packed["server"][n]) for n in _STATES})
    history = [json.loads(entry) if isinstance(entry, str) else entry for entry in packed["history"]]
    states = {name: ClientState(*state) for name, state in packed["clients"].items()}
    return from_stored(Progress, packed | {"state": server, "history": history}), states
