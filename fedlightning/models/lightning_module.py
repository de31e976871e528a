"""A LightningModule that knows nothing of fedlightning, as a `Classifier`."""

from collections.abc import Sequence
from typing import Any

import torch
from lightning import LightningModule
from torch import Tensor

from fedlightning.errors import UserError, require
from fedlightning.models.classifier import Classifier, with_zero_logit


class WrappedModule(Classifier):
    """Its values keep the module's own names, so that the module's `load_from_checkpoint` opens a run's checkpoints."""

    def __init__(self, module: LightningModule, shape: Sequence[int], classes: Sequence[str]) -> None:
        super().__init__(shape, classes)
        self.module, name = module, type(module).__name__
        module.configure_model()
        try:
            with torch.no_grad():  # this also gives lazy layers their sizes
                found = list(self.eval()(torch.zeros(2, *shape)).shape)
        except (RuntimeError, NotImplementedError, TypeError, AttributeError) as error:
            raise UserError(f"{name}.forward must take a batch of samples of shape {list(shape)}: {error}") from error
        wanted = [2, len(classes)]
        require(found == wanted, f"For 2 samples, {name}.forward gives {found}; it must give the logits {wanted}.")

    def forward(self, x: Tensor) -> Tensor:
        logits = self.module(x)
        return with_zero_logit(logits.view(-1, 1)) if logits.numel() == len(x) and len(self.classes) == 2 else logits

    def takes_class_weights(self) -> bool:
        return False

    @property
    def hparams(self) -> Any:
        return self.module.hparams

    def named_parameters(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.named_parameters(*args, **kwargs)

    def named_buffers(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.named_buffers(*args, **kwargs)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.load_state_dict(*args, **kwargs)


def as_classifier(model: LightningModule, shape: Sequence[int], classes: Sequence[str]) -> Classifier:
    return model if isinstance(model, Classifier) else WrappedModule(model, shape, classes)


def unwrapped(model: Classifier) -> LightningModule:
    return model.module if isinstance(model, WrappedModule) else model
