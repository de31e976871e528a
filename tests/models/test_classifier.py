"""What every model must do."""

import lightning
import pytest
import torch

from fedlightning.datamodules.clients import Clients
from fedlightning.datamodules.splits import SplitSettings
from fedlightning.dataset import WINDOW_CLASSES, Split
from fedlightning.errors import UserError
from fedlightning.models import FedDynST, RBTNet
from tests.samples import fit_encoder, make_dataset


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", [FedDynST, RBTNet])
def test_a_stock_trainer_fits_a_model_on_a_shard(kind):
    dataset = make_dataset(["benign", "flood"] * 100)
    dataset.x[1::2] += 3
    clients = Clients.deal(dataset, SplitSettings(), None, 0)
    (shard,) = clients.shards(32)
    encoder = fit_encoder(shard.parts(Split.TRAIN))
    shard.use(encoder, WINDOW_CLASSES)
    torch.manual_seed(0)
    model = kind(encoder.shape, WINDOW_CLASSES)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=4, **quiet)
    trainer.fit(model, shard)
    (scores,) = trainer.test(model, shard, verbose=False)
    assert min(scores[f"test/{name}"] for name in ("accuracy", "precision", "recall", "f1", "auc")) > 0.9


@pytest.mark.parametrize(
    ("kind", "shape", "settings", "message"),
    [
        (FedDynST, (8,), {}, "takes flow windows"),
        (FedDynST, (2, 5), {}, "model.kernel"),
        (FedDynST, (10, 5), {"eta": 1.5}, "model.eta"),
        (RBTNet, (8,), {"heads": 5}, "model.heads"),
        (RBTNet, (8,), {"dropout": 1.0}, "model.dropout"),
    ],
)
def test_a_setting_that_cannot_work_is_named(kind, shape, settings, message):
    with pytest.raises(UserError, match=message):
        kind(shape, WINDOW_CLASSES, **settings)
