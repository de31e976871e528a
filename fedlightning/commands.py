"""`prepare`, `fit` and `test`: the public functions behind those commands."""

import logging
import shlex
from collections.abc import Sequence
from pathlib import Path
from time import perf_counter
from typing import Any

from fedlightning import runs
from fedlightning.config import Config, load_config
from fedlightning.config_files import Overrides, as_flags, changed_settings, dump_config, flatten, read_yaml
from fedlightning.datamodules.clients import Clients, digest_of
from fedlightning.datamodules.sources import SitesFile, Table
from fedlightning.datamodules.splits import sample_hashes
from fedlightning.dataset import Dataset
from fedlightning.detection.detector import MANIFEST, Detector
from fedlightning.detection.drill import drill
from fedlightning.errors import require
from fedlightning.federation.evaluation import final_scores
from fedlightning.federation.ranks import choose_devices, pinned_threads, single_rank
from fedlightning.federation.shards import ResidentShards
from fedlightning.job import Job, score_reference
from fedlightning.launchers import leads
from fedlightning.reports import report
from fedlightning.tables.encoding import TableEncoder
from fedlightning.trained import TrainedRun

log = logging.getLogger(__name__)

# A resumed run keeps its path of the step, and compares the data themselves, wherever they lie.
FREE_ON_RESUME = ("name", "devices", "accelerator", "compile", "stack", "data.path", "data.test_path")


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
    config: str | Path,
    overrides: Overrides = (),
    *,
    out: str | Path | None = None,
    resume: bool = False,
    quiet: bool = False,
    allow_import: Sequence[str] = (),
) -> dict[str, Any]:
    """Prepare, train and test. Gives what `metrics.json` holds; under torchrun or srun, on rank 0 alone.

    Args:
        config: A YAML file.
        overrides: Settings that win over the file's, such as `{"data.path": "sites.yaml", "rounds": 5}`.
        out: The run folder, in place of `logs/NAME/version_N`.
        resume: Continue the run in `out`, or the newest of this name.
        quiet: Leave out the progress lines, the TensorBoard pictures and `report.html`.
        allow_import: Packages whose classes the file may name.
    """
    started = perf_counter()
    settings, resolved = load_config(config, overrides, allow_import)
    # Whatever can be refused is, before the data are read.
    run = runs.choose_folder(settings.name, out, resume) if leads() else runs.RunFolder(Path())
    if leads() and run.config.exists():
        _check_resumable(run, settings, resolved)
    choose_devices(settings.accelerator, settings.devices, useful=1)
    clients = _deal(settings, settings.data.load(settings.seed))
    job = None if settings.reference else Job.build(settings, clients, started)
    same = {key: value for key, value in flatten(resolved).items() if key not in FREE_ON_RESUME}
    if not leads():
        if job:
            job.launch(run, same, quiet)
        return {}
    with runs.claim_folder(settings.name, out, resume) as run:
        if job and run.checkpoint("last").exists():
            job.restore(run)
        run.metrics.unlink(missing_ok=True)
        runs.write_whole(run.config, dump_config(resolved).encode())
        try:
            if job:
                job.launch(run, same, quiet)
            else:
                run.write_metrics(score_reference(settings, clients, started))
        except KeyboardInterrupt:
            log.warning("Stopped. To go on, repeat the command with: --resume --out %s", shlex.quote(str(run.path)))
            raise
        if not quiet:
            log.info("The run and its report.html are in %s", report(run.path).parent)
        return run.read_metrics()


def test(run: str | Path, overrides: Overrides = (), *, allow_import: Sequence[str] = ()) -> dict[str, Any]:
    """Score a run's best model on its own test data or, where the overrides name other data, on all of those.

    Another sites file is a drill, whose attacks and false alerts are counted too.

    Args:
        run: A run folder or, for a drill alone, a detector's. Nothing is written to it.
        overrides: Such as `{"data.path": "other.yaml"}`.
        allow_import: Packages whose classes the run's config may name.
    """
    if Path(run, MANIFEST).is_file():
        return _test_detector(Detector.open(run), overrides)
    trained = TrainedRun.open(run, overrides, allow_import)
    folder, settings, resolved, facts, encoder, model = vars(trained).values()
    changes = changed_settings(read_yaml(folder.config), resolved)
    fixed = [change for key, change in changes.items() if not key.startswith(("data", *FREE_ON_RESUME, "threads"))]
    require(not fixed, f"test takes other data and devices, but no other settings: {'; '.join(fixed)}.")

    other_data = any(key.startswith("data") for key in changes)
    source = settings.data
    if other_data and isinstance(source, Table) and isinstance(encoder, TableEncoder) and source.path:
        path = source.test_path if "data.test_path" in changes and source.test_path else source.path
        source = source.for_model(path, encoder, facts["classes"])
    dataset = source.load(settings.seed)
    require(len(dataset) > 0, "The data hold no samples. Check data.path.")
    own = digest_of(dataset, sample_hashes(dataset)) == facts["data"]
    require(
        own or other_data,
        f"The data have changed since {run} was trained, so its test samples are unknown. "
        "Restore them, or name others with --data.path.",
    )
    kinds = ("table rows", "flow windows")
    require(dataset.windows == facts["windows"], f"The model takes {kinds[facts['windows']]}; give data of that kind.")
    if own:
        clients = _deal(settings, dataset)
    else:
        announce(dataset)
        log.info("These are not the run's own data, so all %s samples are scored.", f"{len(dataset):,}")
        clients = Clients.for_testing(dataset)

    fabric = single_rank(choose_devices(settings.accelerator, 1, useful=1)[0])
    data = ResidentShards(clients.shards(encoder, model.classes, settings.local.batch_size), fabric.device)
    with pinned_threads(settings.threads):
        scores = final_scores(fabric, model.to(fabric.device), data, clients.test_split)
    if not own:
        del scores["test_without_copies"]  # the training samples are not at hand
        if isinstance(source, SitesFile):
            scores["drill"] = drill(trained.detector(), source.captures())
    return {"format": runs.FORMAT, "simulated": dataset.simulated, "best_round": facts["round"], **scores}


def _test_detector(detector: Detector, overrides: Overrides) -> dict[str, Any]:
    flags = as_flags(overrides)
    alone = len(flags) == 1 and flags[0].startswith("--data.path=")
    require(alone, "A detector is tested on a labelled drill. Give --data.path a sites file, and no other setting.")
    captures = SitesFile(flags[0].partition("=")[2]).captures()
    return {"format": runs.FORMAT, "simulated": detector.manifest.simulated, "drill": drill(detector, captures)}


def _deal(settings: Config, dataset: Dataset) -> Clients:
    clients = settings.deal(dataset)
    announce(clients.dataset)
    return clients


def announce(dataset: Dataset) -> None:
    if dataset.simulated:
        log.warning("The data are simulated. Scores on them say nothing about a real network.")
    for warning in dataset.warnings:
        log.warning("%s", warning)


def _check_resumable(run: runs.RunFolder, settings: Config, resolved: dict[str, Any]) -> None:
    stored = read_yaml(run.config)
    free = list(FREE_ON_RESUME)
    if settings.local.schedule == "constant" and settings.rounds > stored["rounds"]:
        free.append("rounds")  # the rounds so far would have been the same
    changes = [change for key, change in changed_settings(stored, resolved).items() if key not in free]
    require(not changes, f"Cannot resume {run.path}: {'; '.join(changes)}. Repeat its settings, or start a new run.")
