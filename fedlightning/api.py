"""`prepare`, `fit` and `test`: the public functions behind those commands."""

import logging
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from time import perf_counter
from typing import Any

from lightning import LightningModule
from lightning.fabric.loggers import Logger
from lightning.pytorch.callbacks import Callback as TrainerCallback

from fedlightning.callbacks import Callback
from fedlightning.config.files import Overrides, as_flags, changed_settings, dump_config, flatten, read_yaml
from fedlightning.config.objects import Data, Model, as_source
from fedlightning.config.reading import load_config, with_defaults
from fedlightning.config.settings import Config
from fedlightning.datamodules.clients import Clients, digest_of
from fedlightning.datamodules.sources import SitesFile, Table
from fedlightning.datamodules.splits import sample_hashes
from fedlightning.dataset import Dataset
from fedlightning.detection.detector import MANIFEST
from fedlightning.detection.drill import drill, drill_detector
from fedlightning.errors import RunFailed, require
from fedlightning.models import Classifier
from fedlightning.models.lightning_module import unwrapped
from fedlightning.reports import report
from fedlightning.runs.checkpoint import load_checkpoint
from fedlightning.runs.folder import RunFolder, choose_folder, claim_folder, write_whole
from fedlightning.runs.formats import RUN_FORMAT
from fedlightning.runs.migrations import kept_settings
from fedlightning.runs.trained import TrainedRun, own_models
from fedlightning.simulation.launchers import leads, outside_launch, require_system_that_trains
from fedlightning.simulation.ranks import choose_devices, pinned_threads, single_rank
from fedlightning.simulation.reference import score_reference
from fedlightning.simulation.run import Simulation, require_same_data, simulated_backend
from fedlightning.simulation.scoring import final_scores
from fedlightning.strategies import Strategy
from fedlightning.tables.encoding import TableEncoder
from fedlightning.training.step import read_state

log = logging.getLogger(__name__)

# A resumed run keeps its step's execution mode, and compares the data themselves, wherever they lie.
FREE_ON_RESUME: tuple[str, ...] = ("name", "devices", "accelerator", "compile", "stack", "data.path", "data.test_path")
FREE_ON_RESUME += ("timeout", "callbacks", "loggers")


class Fitted(dict[str, Any]):
    """What `metrics.json` holds, with the run's folder as `path` and the best round's `model`, on the CPU.

    A reference model is not kept.
    """

    path: Path
    model: LightningModule | None = None


def prepare(config: str | Path, overrides: Overrides = (), *, allow_import: Sequence[str] = ()) -> Clients:
    """Build the cache, and give the samples with their clients and splits.

    Args:
        config: A YAML file.
        overrides: Settings that win over the file's, such as `{"data.path": "sites.yaml", "seed": 1}`.
        allow_import: Packages whose classes the file may name.
    """
    settings, _ = load_config(config, overrides, allow_import)
    return _deal(settings, settings.data.load(settings.seed))


def fit(
    config: str | Path | None = None,
    overrides: Overrides = (),
    *,
    model: Model | None = None,
    data: Data | None = None,
    strategy: Strategy | None = None,
    callbacks: Sequence[Callback | TrainerCallback] = (),
    loggers: Sequence[Logger] = (),
    out: str | Path | None = None,
    resume: bool = False,
    quiet: bool = False,
    allow_import: Sequence[str] = (),
) -> Fitted:
    """Prepare, train and test. Gives the metrics and the model; under torchrun or srun, on rank 0 alone.

    A run that is given objects stays in this process, unless `devices` asks for more.

    Args:
        config: A YAML file, or a shipped config's name. It may be left out if `model` and `data` are given.
        overrides: Settings that win over the file's, such as `{"data.path": "sites.yaml", "rounds": 5}`.
        model: In place of the config's: a LightningModule, which is copied, or a class or function that makes one.
            If that takes `shape` and `classes` first, it gets the data's.
        data: In place of the config's: a `Source`, or a LightningDataModule for each client, in a dict or a list.
        strategy: In place of the config's. It is copied.
        callbacks: Beside the config's: ours, for the rounds, or a Lightning Trainer's, for each client's training.
        loggers: Beside the config's.
        out: The run folder, in place of `logs/NAME/version_N`.
        resume: Continue the run in `out`, or the newest of this name.
        quiet: Leave out the progress lines, the TensorBoard pictures and `report.html`.
        allow_import: Packages whose classes the file may name.
    """
    started = perf_counter()
    require_system_that_trains()
    objects = {"model": model, "data": None if data is None else as_source(data), "strategy": strategy}
    given = {name: value for name, value in objects.items() if value is not None}
    settings, resolved = load_config(config, overrides, allow_import, **given)
    # Whatever can be refused is, before the data are read.
    run = choose_folder(settings.name, out, resume) if leads() else RunFolder(Path())
    if leads() and run.config.exists():
        real = any(Path(run.path, name).is_dir() for name in ("exchange", "site"))
        require(not real, f"{run.path} is a real federation's. Go on with it by serve or join.")
        stored, checkpoint = read_yaml(run.config), last_checkpoint(run)
        kept = {key: v for key, v in kept_settings(stored, checkpoint).items() if key.partition(".")[0] not in given}
        if kept:
            settings, resolved = load_config(config, [*as_flags(kept), *as_flags(overrides)], allow_import, **given)
        require_resumable(run, settings, changed_settings(with_defaults(stored), resolved, kept), stored["rounds"])
    settings = replace(settings, callbacks=[*settings.callbacks, *callbacks], loggers=[*settings.loggers, *loggers])
    if (given or callbacks or loggers) and settings.devices == "auto" and not outside_launch():
        settings = replace(settings, devices=1)  # another process would work on copies, if it could import them at all
    choose_devices(settings.accelerator, settings.devices, useful=1)
    clients = _deal(settings, settings.data.load(settings.seed))
    compared = {key: value for key, value in flatten(resolved).items() if key not in FREE_ON_RESUME}
    if not leads():
        if not settings.reference:
            Simulation.build(settings, clients).launch(settings, run, compared, quiet)
        return Fitted()

    simulation = None
    if not settings.reference:
        if checkpoint := last_checkpoint(run):
            require_same_data(run, checkpoint, clients.digest)
            log.info("Resuming %s after round %d.", run.path, checkpoint["round"])
        simulation = Simulation.build(settings, clients, checkpoint, run)
        simulation.progress.seconds["prepare"] += perf_counter() - started
    with claim_folder(settings.name, out, resume) as run, telling_how_to_resume(run):
        run.metrics.unlink(missing_ok=True)
        write_whole(run.config, dump_config(resolved).encode())
        if simulation:
            simulation.launch(settings, run, compared, quiet)
        else:
            run.write_metrics(score_reference(settings, clients, started))
        return fitted_run(run, simulation.agreement.model if simulation else None, quiet)


def test(run: str | Path, overrides: Overrides = (), *, allow_import: Sequence[str] = ()) -> dict[str, Any]:
    """Score a run's best model on its own test data or, where the overrides name other data, on all of those.

    Another sites file is a drill, whose attacks and false alerts are counted too.

    Args:
        run: A run folder or, for a drill alone, a detector's. Nothing is written to it.
        overrides: Such as `{"data.path": "other.yaml"}`.
        allow_import: Packages whose classes the run's config may name.
    """
    if Path(run, MANIFEST).is_file():
        return drill_detector(run, overrides)
    trained = TrainedRun.open(run, overrides, allow_import)
    settings, changes, metadata, encoder = trained.settings, trained.changes, trained.metadata, trained.encoder
    fixed = [change for key, change in changes.items() if not key.startswith(("data", *FREE_ON_RESUME, "threads"))]
    require(not fixed, f"test takes other data and devices, but no other settings: {'; '.join(fixed)}.")

    other_data = any(key.startswith("data") for key in changes)
    require(
        other_data or metadata["data"] is not None, f"The data of {run} are at its sites. Name others with --data.path."
    )
    source = settings.data
    if other_data:
        source.only_client = None
    if other_data and isinstance(source, Table) and isinstance(encoder, TableEncoder) and source.path:
        path = source.test_path if "data.test_path" in changes and source.test_path else source.path
        source = source.for_model(path, encoder, metadata["classes"])
    dataset = source.load(settings.seed)
    require(len(dataset) > 0, "The data hold no samples. Check data.path.")
    original = settings.of_site(dataset)
    own_data = digest_of(original, sample_hashes(original)) == metadata["data"]
    require(
        own_data or other_data,
        f"The data have changed since {run} was trained, so its test samples are unknown. "
        "Restore them, or name others with --data.path.",
    )
    kinds = ("table rows", "flow windows")
    require(
        dataset.windows == metadata["windows"], f"The model takes {kinds[metadata['windows']]}; give data of that kind."
    )
    if own_data:
        clients = _deal(settings, dataset)
    else:
        announce(dataset)
        log.info("These are not the run's own data, so all %s samples are scored.", f"{len(dataset):,}")
        clients = Clients.for_testing(dataset)

    backend, classes = simulated_backend(settings, clients), trained.model.classes
    backend.fabric, states = (
        single_rank(choose_devices(settings.accelerator, 1, useful=1)[0]),
        own_models(trained.folder),
    )
    backend.host.adopt(trained.model, encoder, backend.fabric.device)
    personal = {client: states[name] for client, name in enumerate(backend.names) if name in states}
    with pinned_threads(settings.threads):
        best = read_state(trained.model)
        scores = final_scores(lambda split, models: backend.predict(split, best, models), clients, classes, personal)
    if not own_data:
        del scores["test_without_copies"]  # the training samples are not at hand
        if isinstance(source, SitesFile):
            backend.host.load(best)
            scores["drill"] = drill(trained.detector(), source.captures())
    return {"format": RUN_FORMAT, "simulated": dataset.simulated, "best_round": metadata["round"], **scores}


def _deal(settings: Config, dataset: Dataset) -> Clients:
    clients = settings.deal(dataset)
    announce(clients.dataset)
    return clients


def announce(dataset: Dataset) -> None:
    if dataset.simulated:
        log.warning("The data are simulated. Scores on them say nothing about a real network.")
    for warning in dataset.warnings:
        log.warning("%s", warning)


def last_checkpoint(run: RunFolder) -> dict[str, Any] | None:
    return load_checkpoint(run.checkpoint("last"))[1] if leads() and run.checkpoint("last").exists() else None


def require_resumable(run: RunFolder, settings: Config, changes: dict[str, str], stored_rounds: int) -> None:
    free = list(FREE_ON_RESUME)
    if settings.local.schedule == "constant" and settings.rounds > stored_rounds:
        free.append("rounds")  # the rounds so far would have been the same
    refused = [change for key, change in changes.items() if key not in free]
    require(not refused, f"Cannot resume {run.path}: {'; '.join(refused)}. Repeat its settings, or start a new run.")


@contextmanager
def telling_how_to_resume(run: RunFolder) -> Iterator[None]:
    try:
        yield
    except (KeyboardInterrupt, RunFailed):
        log.warning("Stopped. To go on, repeat the command with: --resume --out %s", shlex.quote(str(run.path)))
        raise


def fitted_run(run: RunFolder, model: Classifier | None, quiet: bool) -> Fitted:
    """Writes the report, unless `quiet`, and gives the model the best round's weights."""
    if not quiet:
        log.info("The run and its report.html are in %s", report(run.path).parent)
    fitted = Fitted(run.read_metrics())
    fitted.path = run.path
    if model:
        model.load_state_dict(load_checkpoint(run.checkpoint("best"))[0])
        fitted.model = unwrapped(model.eval())
    return fitted
