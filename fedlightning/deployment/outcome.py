"""What a site takes home: a run folder with the final model, scored on its own data beside training alone."""

import logging
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from fedlightning.api import fit
from fedlightning.config.files import dump_config
from fedlightning.dataset import Split
from fedlightning.deployment.site import Site
from fedlightning.errors import UserError
from fedlightning.federation.agreement import Agreement
from fedlightning.federation.messages import Evaluate, Summarise
from fedlightning.federation.privacy import PrivacySettings
from fedlightning.federation.progress import Progress
from fedlightning.federation.server import ServerState
from fedlightning.federation.uploads import UploadSettings
from fedlightning.models.metrics import Scores
from fedlightning.runs.checkpoint import save_checkpoint
from fedlightning.runs.folder import RunFolder, write_whole
from fedlightning.runs.recorder import Recorder, checkpoint_metadata
from fedlightning.simulation.run import run_summary
from fedlightning.simulation.scoring import final_scores

log = logging.getLogger(__name__)


def store_outcome(site: Site, run: RunFolder, resolved: dict[str, Any], allow_import: Sequence[str]) -> None:
    """Nothing of this leaves the site. The history is the federation's."""
    finish, setup, backend, clients = site.state.finish, site.state.setup, site.backend, site.clients
    assert finish and setup
    best, name = finish.model, backend.names[0]
    own_models = backend.own_models(Evaluate(Split.TEST, best, finish.best_round), {})
    if finish.finetune:
        site.prepare_training(finish.finetune)
        updates = backend.finetune({0: finish.finetune})
        own_models |= {client: update.state for client, update in updates.items() if update.finite}
    scores = final_scores(
        lambda split, models: backend.predict(split, best, models), clients, setup.classes, own_models
    )

    description = site.client.shard.describe()._replace(classes=setup.classes)
    agreement = Agreement(description, setup, site.host.model.cpu(), [], clients.test_split)
    metadata = checkpoint_metadata(agreement, clients.dataset.simulated, clients.digest)
    write_whole(run.config, dump_config(resolved).encode())
    save_checkpoint(run.checkpoint("best"), agreement.model, best, metadata | {"round": finish.best_round})
    summary: dict[str, Any] = run_summary(site.settings, clients) | {
        "site": name,
        "sites": list(site.roster),
        "secure_aggregation": site.state.masked,
    }
    others = (
        setup.class_counts - site.client.shard.summarise(Summarise(description, site.settings.encoding)).class_counts
    )
    summary["training"]["other sites"] = dict(zip(setup.classes, np.maximum(others, 0).tolist(), strict=True))
    if privacy := site.privacy_spent():
        summary["privacy"] = privacy | {"site": name}
    scores |= _training_alone(name, run, allow_import, bool(privacy))

    state = ServerState(best, best, best, len(finish.history), finish.best_round)
    progress = Progress(state, site.mode.compiled, products=site.mode.products, history=finish.history)
    Recorder(run, agreement, metadata, summary).finish(progress, scores, {name: own_models[0]} if own_models else {})


def _training_alone(name: str, run: RunFolder, allow_import: Sequence[str], private: bool) -> Scores:
    log.info("The federation has ended. For comparison, this site now trains alone.")
    alone = {"control.alone": name, "strategy": "FedAvg", "participation": 1, "finetune.epochs": 0, "devices": 1}
    # Alone, nothing leaves the site, so it would train without noise and compression. Its split stays.
    for group, defaults in {"privacy": asdict(PrivacySettings()), "upload": asdict(UploadSettings())}.items():
        alone |= {f"{group}.{key}": value for key, value in defaults.items()}
    if private:
        alone["split.independent"] = True
    try:
        metrics = fit(run.config, alone, out=run.path / "alone", resume=True, quiet=True, allow_import=allow_import)
    except UserError as error:
        log.warning("This site cannot train alone, so there is nothing to compare with: %s", error)
        return {}
    return {"training_alone": metrics["clients"][name]}
