"""`serve`: the server of a real federation. It reads no data, and leaves an ordinary run folder."""

import logging
import secrets
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from time import perf_counter
from typing import Any

import pandas as pd

from fedlightning.api import FREE_ON_RESUME, Fitted, fitted_run, last_checkpoint, telling_how_to_resume
from fedlightning.config.files import Overrides, as_flags, changed_settings, dump_config, flatten, read_yaml
from fedlightning.config.reading import load_config
from fedlightning.config.settings import Config
from fedlightning.dataset import Split, benign_class
from fedlightning.deployment.backend import SitesBackend, Stopped
from fedlightning.deployment.identity import Kit
from fedlightning.deployment.links import coordinator_link
from fedlightning.deployment.protocol import VERSION, Begin, Finish, Invitation, Masking
from fedlightning.deployment.storage import store
from fedlightning.deployment.terms import require_fit_for_sites, shared_settings
from fedlightning.errors import UserError, require
from fedlightning.federation.agreement import Agreement, agree, require_two_classes
from fedlightning.federation.messages import Evaluate
from fedlightning.federation.progress import Progress
from fedlightning.federation.rounds import run_rounds
from fedlightning.federation.server import Server
from fedlightning.models.attacks import AttackOdds
from fedlightning.models.metrics import Scores
from fedlightning.runs.checkpoint import unpack_progress
from fedlightning.runs.folder import RunFolder, claim_folder, write_whole
from fedlightning.runs.recorder import Recorder, checkpoint_metadata
from fedlightning.simulation.launchers import require_system_that_trains
from fedlightning.simulation.ranks import pinned_threads
from fedlightning.tables.names import natural_order

log = logging.getLogger(__name__)

ALL_SITES = "all sites"
_UNMASKED = "--secure_aggregation false to serve and to every join"


def serve(
    config: str | Path,
    overrides: Overrides = (),
    *,
    kit: str | Path,
    out: str | Path | None = None,
    exchange: str | Path | None = None,
    resume: bool = False,
    secure_aggregation: bool = True,
    quorum: int | None = None,
    wait_seconds: float = 60.0,
    allow_import: Sequence[str] = (),
) -> Fitted:
    """Train with the sites of the kit's roster, each of which calls `join`. Gives the metrics and the model.

    Args:
        config: A YAML file, or a shipped config's name.
        overrides: Settings that win over the file's.
        kit: The coordinator's kit.
        out: The run folder, in place of `logs/NAME/version_N`.
        exchange: Carry the messages as files in this folder, in place of the network.
        resume: Continue the run in `out`, or the newest of this name.
        secure_aggregation: With false here and at every site, answers are not masked.
        quorum: Without masking, go on once so many sites have answered and `wait_seconds` have passed.
        wait_seconds: How long a request waits for more sites than the quorum.
        allow_import: Packages whose classes the file may name.
    """
    require_system_that_trains()
    identity, flags = Kit.open(kit), as_flags(overrides)
    require(identity.is_coordinator, f"{kit} is the kit of the site {identity.name}. Give the coordinator's kit.")
    if not any(flag.startswith("--partition") for flag in flags):  # the sites take the place of the config's clients
        flags.append("--partition=null")
    settings, resolved = load_config(config, flags, allow_import)
    require_fit_for_sites(settings, resolved)
    sites = sorted(identity.sites, key=natural_order)
    require(quorum is None or 1 <= quorum <= len(sites), f"quorum is {quorum}; give 1 to {len(sites)}.")
    if secure_aggregation:
        _require_maskable(settings, len(sites), quorum)

    with claim_folder(settings.name, out, resume) as run, telling_how_to_resume(run), pinned_threads(settings.threads):
        folder = _begin_or_continue(run, resolved)
        with coordinator_link(identity, (folder / "run").read_text(), folder, exchange) as link:
            backend = SitesBackend(link, sites, folder, quorum, wait_seconds)
            log.info("Inviting %s. The roster's fingerprint is %s.", ", ".join(sites), identity.roster_fingerprint)
            backend.invite(Invitation(VERSION, shared_settings(resolved)))
            started = perf_counter()
            try:
                agreement, server, progress = _set_up(settings, backend, secure_aggregation, run)
            except Stopped:
                raise
            except UserError as error:
                backend.stop(str(error))
            except (AttributeError, LookupError, TypeError, ValueError) as error:
                log.debug("The setup failed", exc_info=True)
                backend.stop(f"The sites' summaries are malformed, or do not suit the model: {error!r}.")
            progress.seconds["prepare"] += perf_counter() - started
            recorder = _recorder(settings, resolved, run, backend, agreement)
            recorder.start_clock(progress)
            try:
                run_rounds(server, progress, recorder.callbacks)
            except UserError as error:
                if not server.is_over(progress.state) or progress.best_round:
                    raise
                backend.stop(str(error))
            with progress.timing("evaluate"):
                scores = _test(settings, backend, server, agreement, progress)
        recorder.finish(progress, scores, {})
        return fitted_run(run, agreement.model, quiet=False)


def _require_maskable(settings: Config, sites: int, quorum: int | None) -> None:
    require(
        not settings.strategy.needs_single_updates,
        f"{type(settings.strategy).__name__} needs each site's own update or scores, and secure aggregation gives the "
        f"coordinator only their sum. Choose another strategy, or give {_UNMASKED}.",
    )
    require(
        not settings.upload.compresses, f"Masked values cannot be compressed. Leave out upload, or give {_UNMASKED}."
    )
    require(quorum is None, f"A masked sum needs every site. For a quorum, give {_UNMASKED}.")
    require(
        settings.participation * sites >= 2 - 1e-9,
        f"A round would have one site, whose update a sum cannot hide. Raise participation, or give {_UNMASKED}.",
    )


def _begin_or_continue(run: RunFolder, resolved: dict[str, Any]) -> Path:
    """Gives the folder of the exchange's state, in which the file `run` names this run to the sites."""
    folder = run.path / "exchange"
    if run.config.exists():
        require((folder / "run").exists() or not run.checkpoint("last").exists(), f"{run.path} is a simulated run.")
        changes = changed_settings(read_yaml(run.config), resolved)
        refused = [change for key, change in changes.items() if key not in FREE_ON_RESUME]
        require(not refused, f"Cannot resume {run.path}: {'; '.join(refused)}. The sites have agreed to its settings.")
    write_whole(run.config, dump_config(resolved).encode())
    if not (folder / "run").exists():
        store(folder / "run", secrets.token_hex(16).encode())
    return folder


def _set_up(
    settings: Config, backend: SitesBackend, wants_masking: bool, run: RunFolder
) -> tuple[Agreement, Server, Progress]:
    introductions = dict(zip(backend.names, backend.introductions, strict=True))
    insisting = [name for name, introduction in introductions.items() if not introduction.allows_unmasked]
    choice = run.path / "exchange" / "masked"  # a resume keeps it
    if not choice.exists():
        store(choice, b"yes" if wants_masking or insisting else b"no")
    backend.masked = choice.read_bytes() == b"yes"
    if backend.masked:
        if insisting and not wants_masking:
            log.warning("Secure aggregation stays on, as %s did not turn it off.", ", ".join(insisting))
        _require_maskable(settings, len(backend.names), backend.quorum)
    else:
        log.warning("Secure aggregation is off: the coordinator sees each site's summaries, updates and scores.")
    keys = {name: introduction.masking_key for name, introduction in introductions.items()}
    backend.notices.append(Masking(keys if backend.masked else None))

    agreement = agree(backend, settings.build_model, settings.encoding, settings.local.class_balance)
    require_two_classes(agreement)
    server, progress = settings.start_server(backend, agreement)
    steps = server.strategy.client_steps(agreement.model)
    require(
        backend.quorum is None or not steps,
        f"Under {type(server.strategy).__name__}, a site that answers too late would remember a round that did not "
        "count. Leave out the quorum.",
    )
    backend.loss_names, backend.weighs_by_loss = agreement.model.loss_names, server.strategy.weighs_by_loss
    backend.sets_threshold = server.false_positive_rate is not None
    backend.sends_ahead = not any(step.personalises for step in steps)  # those must know the best round as they train
    if checkpoint := last_checkpoint(run):
        progress = unpack_progress(checkpoint["progress"])[0]
        log.info("Resuming %s after round %d.", run.path, progress.round)
    backend.notices.append(Begin(progress.compiled, server.plan.batch_size, progress.products))
    log.info(
        f"Training {type(agreement.model).__name__} with {type(server.strategy).__name__} on "
        f"{agreement.setup.class_counts.sum():,} samples of {len(backend.names):,} sites: {settings.rounds} rounds."
    )
    return agreement, server, progress


def _recorder(
    settings: Config, resolved: dict[str, Any], run: RunFolder, backend: SitesBackend, agreement: Agreement
) -> Recorder:
    simulated = any(introduction.simulated for introduction in backend.introductions)
    if simulated:
        log.warning("The data are simulated. Scores on them say nothing about a real network.")
    counts = pd.DataFrame([agreement.setup.class_counts], [ALL_SITES], list(agreement.setup.classes))
    summary = {
        "name": settings.name,
        "simulated": simulated,
        "simulated_added": any(introduction.adds_simulated for introduction in backend.introductions),
        "training": counts.to_dict("index"),
        "sites": list(backend.names),
        "secure_aggregation": backend.masked,
    }
    if settings.upload.compresses:
        summary["upload"] = asdict(settings.upload)
    recorder = Recorder(run, agreement, checkpoint_metadata(agreement, simulated, None), summary)
    recorder.add_callbacks(settings, flatten(resolved), counts, False, [] if backend.masked else backend.names)
    return recorder


def _test(settings: Config, backend: SitesBackend, server: Server, agreement: Agreement, progress: Progress) -> Scores:
    """The best round's scores from the sites' counts. With that request, the sites get their model."""
    state, classes = server.return_to_best(progress.state), agreement.setup.classes
    models, finetuning = server.models_by_client(state.best), server.finetune_requests(state, settings.finetune)
    finishes = [
        Finish(models.get(site, state.best), state.best_round, progress.history, finetuning.get(site))
        for site in range(len(backend.names))
    ]
    tests = [Evaluate(split, state.best) for split in (agreement.test_split, Split.TEST, Split.VALIDATION)]
    (tally, test), (_, each), (validation, _) = backend.finish(state.round, tests, finishes)
    scores: Scores = {"test": test.pooled, "clients": each.clients, "curves": tally.curves(classes)}
    if (benign := benign_class(classes)) is not None and validation.confusion.any():  # private sites send none
        tested, validated = (AttackOdds.of_bins(each, classes.index(benign)) for each in (tally, validation))
        scores["recall_at_false_positives"] = [tested.reached(point) for point in validated.thresholds()]
    if agreement.description.kind == "windows":
        # The odds against the first class, benign, among the samples of all others.
        against_benign = validation._replace(histograms=[validation.histograms[0][::-1, ::-1]])
        scores["validation_attack_scores"] = against_benign.percentiles(0)
    if privacy := backend.privacy():
        scores["privacy"] = privacy
    return scores
