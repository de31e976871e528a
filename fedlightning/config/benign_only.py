"""What training on benign samples alone asks of a run's other settings."""

from typing import TYPE_CHECKING

from fedlightning.errors import require
from fedlightning.models import Autoencoder, Classifier

if TYPE_CHECKING:
    from fedlightning.config.settings import Config

_OWN_MODELS = "as the threshold is the global model's"


def require_fit_for_benign_only(settings: "Config") -> None:
    """Also refuses the score that goes with `split.benign_only`, where that is not set."""
    if not settings.split.benign_only:
        require(settings.best_by != "benign_error", "best_by benign_error needs split.benign_only and an Autoencoder.")
        return
    strategy, faults, name = settings.strategy, settings.faults, type(settings.strategy).__name__
    reads_scores = strategy.replaces("assign") or strategy.replaces("review")
    refused = {
        "privacy.epsilon, under which clients send no counts to set the threshold by": settings.privacy.epsilon,
        f"best_by {settings.best_by}, by which attacks would choose the round; give benign_error": settings.best_by
        != "benign_error",
        "split.validation 0, as the threshold comes from validation samples": not settings.split.validation,
        f"the strategy {name}, which is steered by scores on attacks": reads_scores,
        f"the strategy {name}, {_OWN_MODELS}": strategy.replaces("own_state"),
        f"finetune.epochs, {_OWN_MODELS}": settings.finetune.epochs,
        "reference, whose models learn from attacks": settings.reference,
        "local.class_balance, as there is one class to learn": settings.local.class_balance,
        "faults.behaviour flip_labels, as no label is learnt": faults.bad_clients and faults.behaviour == "flip_labels",
        "control.unseen_attack, as every attack is unseen": settings.control.unseen_attack,
        "data.attack_types, as no attack is learnt": getattr(settings.data, "attack_types", False),
        "data.simulated_episodes, which hold floods": getattr(settings.data, "simulated_episodes", 0),
    }
    for setting, present in refused.items():
        require(not present, f"split.benign_only does not go with {setting}. Change one of them.")


def require_fitting_model(settings: "Config", model: Classifier) -> None:
    if not settings.split.benign_only:
        require(
            not isinstance(model, Autoencoder),
            "An Autoencoder learns benign samples alone. Set split.benign_only to true, and best_by to benign_error.",
        )
        return
    require(
        isinstance(model, Autoencoder),
        "split.benign_only needs the model Autoencoder, or a subclass of it: a classifier learns from attacks.",
    )
    require(
        not any(step.personalises for step in settings.strategy.client_steps(model)),
        f"split.benign_only does not go with the strategy {type(settings.strategy).__name__}, {_OWN_MODELS}.",
    )
