"""`prepare`, `fit`, `test`, `predict` and `importance`: the public functions behind those commands."""

import logging
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from os import PathLike
from pathlib import Path
from time import perf_counter
from typing import Any

import pandas as pd
from lightning import LightningModule
from lightning.fabric.loggers import Logger
from lightning.pytorch.callbacks import Callback as TrainerCallback
from pandas.api.types import is_string_dtype

from fedlightning.callbacks import Callback
from fedlightning.config.files import Overrides, as_flags, changed_settings, dump_config, flatten, read_yaml
from fedlightning.config.objects import Data, Model, as_source
from fedlightning.config.reading import load_config, with_defaults
from fedlightning.config.settings import Config
from fedlightning.datamodules.clients import Clients
from fedlightning.datamodules.sources import SitesFile
from fedlightning.dataset import Dataset
from fedlightning.detection.detector import MANIFEST
from fedlightning.detection.drill import drill, drill_detector
from fedlightning.errors import RunFailed, UserError, require
from fedlightning.evaluation.importance import check_options, importance_of
from fedlightning.evaluation.predictions import predictions_of
from fedlightning.evaluation.samples import Samples, open_run, unlabelled_samples
from fedlightning.evaluation.scores import other_scores, own_scores
from fedlightning.models import Classifier
from fedlightning.models.lightning_module import unwrapped
from fedlightning.reports import report
from fedlightning.runs.checkpoint import load_checkpoint
from fedlightning.runs.folder import RunFolder, choose_folder, claim_folder, write_whole
from fedlightning.runs.formats import RUN_FORMAT
from fedlightning.runs.migrations import kept_settings
from fedlightning.simulation.launchers import leads, outside_launch, require_system_that_trains
from fedlightning.simulation.ranks import choose_devices
from fedlightning.simulation.reference import score_reference
from fedlightning.simulation.run import Simulation, require_same_data
from fedlightning.strategies import Strategy
from fedlightning.traffic.capture.listing import as_cell, csv_rows

log = logging.getLogger(__name__)

# A resumed run keeps its step's execution mode, and compares the data themselves, wherever they lie.
FREE_ON_RESUME: tuple[str, ...] = ("name", "devices", "accelerator", "compile", "stack", "data.path", "data.test_path")
FREE_ON_RESUME += ("timeout", "callbacks", "loggers")


class Fitted(dict[str, Any]):
    """What `metrics.json` holds, with the run's folder as `path` and the best round's `model`, on the CPU.

    A reference model is not kept. `test`, `predict`, `importance` and `report` take this in place of the folder.
    """

    path: Path
    model: LightningModule | None = None

    def __fspath__(self) -> str:
        return str(self.path)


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


def test(
    run: str | PathLike[str],
    overrides: Overrides = (),
    *,
    benign: str | Sequence[str] = (),
    allow_import: Sequence[str] = (),
) -> dict[str, Any]:
    """Score a run's best model on its own test data or, where the overrides name other data, on all of those.

    Samples of a class that the model does not know count in `attack_against_benign` alone. Another sites file is a
    drill, whose attacks and false alerts are counted too.

    Args:
        run: A run folder or, for a drill alone, a detector's. Nothing is written to it.
        overrides: Such as `{"data.path": "other.yaml"}`.
        benign: Labels of the data, or the class of the model, that are no attack, where their names do not say so.
        allow_import: Packages whose classes the run's config may name.
    """
    run = Path(run)
    if (run / MANIFEST).is_file():
        require(not benign, "A detector has its benign class from export. Leave out --benign.")
        return drill_detector(run, overrides)
    trained = open_run(run, overrides, allow_import, "test")
    samples, source = Samples.read(trained, benign), trained.settings.data
    announce(samples.dataset)
    if samples.own:
        if trained.has_other_data:
            log.info("These are the run's own samples, so its test samples alone are scored.")
        scores = own_scores(samples)
    else:
        log.info("These are not the run's own data, so all %s samples are scored.", f"{len(samples.dataset):,}")
        scores = other_scores(samples, allow_import)
        if isinstance(source, SitesFile):
            scores["drill"] = drill(trained.detector(), source.captures())
    simulated, best_round = samples.dataset.simulated, trained.metadata["round"]
    return {"format": RUN_FORMAT, "simulated": simulated, "best_round": best_round, **scores}


def predict(
    run: str | PathLike[str],
    overrides: Overrides = (),
    *,
    out: str | Path | None = None,
    split: str | None = None,
    client: str | None = None,
    details: bool = False,
    allow_import: Sequence[str] = (),
) -> pd.DataFrame:
    """A row for each sample, in the order of the data: `client`, `label`, `predicted`, and `p_CLASS` for each class.

    Args:
        run: A run folder.
        overrides: Such as `{"data.path": "other.csv"}`, for all samples of other data. A table needs no labels.
        out: A CSV file to write them to.
        split: Which of the run's own samples: `test` (the global test set; the default), `validation`, `train`,
            or `all`.
        client: In place of the global model, this client's own, from a personalised run.
        details: Add each sample's place in the data (`sample`), its `file`, and its label as read (`type`).
        allow_import: Packages whose classes the run's config may name.
    """
    trained = open_run(Path(run), overrides, allow_import, "predict", client)
    try:
        parts = [Samples.read(trained, keep_unlabelled=True)]
    except UserError as error:
        parts = unlabelled_samples(trained, error)
    for samples in parts:
        announce(samples.dataset)
    return _written(pd.concat([predictions_of(samples, split, details) for samples in parts], ignore_index=True), out)


def importance(
    run: str | PathLike[str],
    overrides: Overrides = (),
    *,
    out: str | Path | None = None,
    split: str | None = None,
    score: str = "f1",
    repeats: int = 5,
    max_samples: int = 5000,
    client: str | None = None,
    benign: str | Sequence[str] = (),
    allow_import: Sequence[str] = (),
) -> pd.DataFrame:
    """Permutation importance: a row for each `feature`, with its `importance` and `deviation`, the greatest first.

    They are the mean and the standard deviation of how much worse the score gets when that feature is shuffled among
    the samples. The frame's `attrs["baseline"]` is the score with nothing shuffled.

    Args:
        run: A run folder.
        overrides: Such as `{"data.path": "other.csv"}`, for all samples of other data.
        out: A CSV file to write the rows to.
        split: Which of the run's own samples: `validation` (the default), `test`, `train` or `all`.
        score: `f1`, `accuracy`, `balanced_accuracy`, `auc` or `loss`.
        repeats: How often each feature is shuffled.
        max_samples: Of more samples, so many are drawn.
        client: In place of the global model, this client's own, from a personalised run.
        benign: As for `test`.
        allow_import: Packages whose classes the run's config may name.
    """
    check_options(score, repeats, max_samples)
    samples = Samples.read(open_run(Path(run), overrides, allow_import, "importance", client), benign)
    announce(samples.dataset)
    return _written(importance_of(samples, split, score, repeats, max_samples), out)


def _written(table: pd.DataFrame, out: str | Path | None) -> pd.DataFrame:
    """With `out`, also as a CSV file, in which no name is taken for a formula."""
    if out is not None:
        cell = cache(as_cell)
        columns = (map(cell, c) if is_string_dtype(c) else c.tolist() for _, c in table.items())
        with csv_rows(Path(out), list(map(cell, table.columns)), [], "--out") as write_rows:
            write_rows(zip(*columns, strict=True))
    return table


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
