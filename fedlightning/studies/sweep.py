"""`sweep`: run a study, and report on it."""

import json
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import torch

from fedlightning.api import FREE_ON_RESUME, announce, fit
from fedlightning.config.files import Overrides, as_flags, changed_settings, dump_config, find_config, read_yaml
from fedlightning.config.reading import load_config, with_defaults
from fedlightning.config.settings import Config
from fedlightning.datamodules.clients import Clients
from fedlightning.dataset import Split
from fedlightning.errors import UserError, require
from fedlightning.reports import report
from fedlightning.reports.results import Results, StudyFolder, read_results
from fedlightning.runs.folder import locked, require_unused, write_whole
from fedlightning.runs.formats import STUDY_FORMAT, read_stored
from fedlightning.runs.migrations import kept_settings
from fedlightning.simulation.launchers import outside_launch, require_system_that_trains
from fedlightning.simulation.processes import run_tasks
from fedlightning.simulation.ranks import choose_devices
from fedlightning.studies.arms import Arms
from fedlightning.studies.search import score_to_pick_by
from fedlightning.studies.study import MAX_SEEDS, Settings, read_study

log = logging.getLogger(__name__)


def sweep(
    config: str | Path,
    overrides: Overrides = (),
    *,
    out: str | Path | None = None,
    base: str | Path | None = None,
    seeds: int | None = None,
    allow_import: Sequence[str] = (),
) -> Results:
    """Run what the study folder still lacks, one run on each device at a time, and write its report.

    Args:
        config: A study file.
        overrides: Settings that win over the base config's, such as `{"data.path": "sites.yaml", "devices": 2}`.
        out: The study folder, in place of `logs/STUDY/BASE`.
        base: The config that the methods change, in place of the study's own.
        seeds: How many seeds to run, counting up from the base's.
        allow_import: Packages whose classes the files may name.
    """
    require_system_that_trains()
    require(not outside_launch(), "A sweep starts its own processes, on one machine. Run it without torchrun or srun.")
    study = read_study(find_config(config), allow_import)
    seeds = study.seeds if seeds is None else seeds
    require(
        isinstance(seeds, int) and 1 <= seeds <= MAX_SEEDS, f"seeds is {seeds}; it must lie between 1 and {MAX_SEEDS}."
    )
    bases = {str(base): {}} if base else study.bases
    settings, resolved, clients = _choose_base(bases, overrides, allow_import)
    folder = StudyFolder(Path(out or Path("logs", Path(config).stem, settings.name)))
    if folder.base.exists() and (kept := kept_settings(read_yaml(folder.base))):
        settings, resolved, clients = _choose_base(bases, [*as_flags(kept), *as_flags(overrides)], allow_import)
    arms = Arms(resolved, Path(config), allow_import, _begun_arms(folder))
    manifest: dict[str, Any] = {
        "format": STUDY_FORMAT,
        "title": study.title,
        "base": settings.name,
        "simulated": clients.dataset.simulated,
        "samples": len(clients.dataset),
        "data": clients.digest,
        "seeds": list(range(settings.seed, settings.seed + seeds)),
        "target": study.target,
        "quoted": study.quoted,
        "rows": arms.rows(study),
        "failed": {},
    }
    if study.search:
        manifest["search"] = {"kind": study.search, "by": score_to_pick_by(study.pick_by, settings.best_by)}
        require(
            bool((clients.dataset.split == Split.VALIDATION).any()),
            "A search picks by validation, and there are no validation samples. Raise split.validation.",
        )
        if arms.any_private():
            log.warning("A search picks by exact validation scores, which are outside the ε. Its runs' ε add up.")
    fit_arm = partial(fit, folder.base, resume=True, quiet=True, allow_import=allow_import)
    tasks = {
        folder.name_of(run): partial(_on_device, partial(fit_arm, arm | {"seed": seed, "devices": 1}, out=run.path))
        for name, arm in arms.folders.values()
        for seed in manifest["seeds"]
        if not (run := folder.run(name, seed)).metrics.exists()
    }
    kind, devices = choose_devices(settings.accelerator, settings.devices, useful=max(len(tasks), 1))

    _check_continues(folder, resolved, clients.digest)
    folder.path.mkdir(parents=True, exist_ok=True)
    try:
        with (
            locked(folder.path, "sweep"),
            closing(run_tasks(tasks, devices, settings.threads)) as outcomes,
        ):
            _check_continues(folder, resolved, clients.digest)  # another sweep may have held the folder meanwhile
            write_whole(folder.base, dump_config(resolved).encode())
            _store(folder, manifest)
            finished = len(arms.folders) * seeds - len(tasks)
            log.info(
                f"{len(tasks):,} runs to do and {finished:,} finished, from {settings.name}, on {devices} × {kind}."
            )
            for count, (name, failure) in enumerate(outcomes, 1):
                outcome = f"{name} failed: {failure}" if failure else name
                log.info("%*d/%d  %s", len(str(len(tasks))), count, len(tasks), outcome)
                if failure:
                    manifest["failed"][name] = str(failure).splitlines()[-1]
                    _store(folder, manifest)
            log.info("The study and its report.html are in %s", report(folder.path).parent)
    except KeyboardInterrupt:
        log.warning("Stopped. To go on, repeat the command.")
        raise
    return read_results(folder.path)


def _on_device(run: Callable[[], object], device: int) -> None:
    """In a worker, which keeps its GPU from run to run. Only failures are told."""
    logging.getLogger("fedlightning").setLevel(logging.CRITICAL)
    if (gpus := torch.cuda.device_count()) > 1:  # counting them does not start CUDA
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        os.environ["CUDA_VISIBLE_DEVICES"] = visible.split(",")[device % gpus] if visible else str(device % gpus)
    run()


def _choose_base(
    bases: Mapping[str, Settings], overrides: Overrides, allow_import: Sequence[str]
) -> tuple[Config, dict[str, Any], Clients]:
    """The first config that can read the data."""
    refusals: dict[str, str] = {}
    for path, changes in bases.items():
        try:
            settings, resolved = load_config(path, [*as_flags(changes), *as_flags(overrides)], allow_import)
            clients = settings.deal(settings.data.load(settings.seed))
        except UserError as error:
            refusals.setdefault(str(error).replace(path, "the base config"), Path(path).name)
        else:
            announce(clients.dataset)
            return settings, resolved, clients
    reasons = "\n\n".join(f"{name}: {reason}" for reason, name in refusals.items())
    raise UserError(
        f"None of the study's base configs can run. Mend what yours says, or name it with --base.\n\n{reasons}"
    )


def _begun_arms(folder: StudyFolder) -> set[str]:
    rows = read_stored(folder.manifest, STUDY_FORMAT)["rows"] if folder.manifest.exists() else []
    return {part["folder"] for row in rows for part in row["parts"]}


def _check_continues(folder: StudyFolder, resolved: dict[str, Any], digest: str) -> None:
    """Finished runs count only if they come from the same base config and data."""
    if not folder.manifest.exists():
        require_unused(folder.path, "study", {"base.yaml", "base.partial", "study.partial"})
        return
    changed = changed_settings(with_defaults(read_yaml(folder.base)), resolved)
    changes = [change for key, change in changed.items() if key not in FREE_ON_RESUME]
    if not changes and read_stored(folder.manifest, STUDY_FORMAT)["data"] != digest:
        changes = ["the data have changed"]
    require(not changes, f"{folder.path} holds another study: {'; '.join(changes)}. Give another --out.")


def _store(folder: StudyFolder, manifest: dict[str, Any]) -> None:
    write_whole(folder.manifest, json.dumps(manifest, indent=1).encode())
