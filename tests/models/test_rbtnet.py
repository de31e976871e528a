import itertools

import numpy as np
import pytest
import torch
from torch import nn

from fedlightning.federation.agreement import set_up_model
from fedlightning.federation.messages import Setup
from fedlightning.models import Batch, RBTNet
from fedlightning.models.rbtnet import BiLSTM
from fedlightning.training.probe import needs_of

CLASSES = ("a", "b", "c")


def test_the_bilstm_equals_torch():
    ours, theirs = BiLSTM(5, 4).double(), nn.LSTM(5, 4, batch_first=True, bidirectional=True).double()
    for direction, suffix in enumerate(["l0", "l0_reverse"]):
        values = {name.removesuffix(f"_{suffix}"): value for name, value in theirs.state_dict().items()}
        ours.from_input[direction].load_state_dict(
            {"weight": values["weight_ih"], "bias": values["bias_ih"] + values["bias_hh"]}
        )
        ours.from_state[direction].load_state_dict({"weight": values["weight_hh"]})
    x = torch.randn(3, 6, 5, dtype=torch.float64, requires_grad=True)
    found, expected = ours(x), theirs(x)[0]
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(out.square().sum(), x) for out in (found, expected)))


@pytest.mark.parametrize("switches", list(itertools.product([True, False], repeat=3)))
@pytest.mark.parametrize("width", [1, 41])
def test_each_module_can_be_switched_off(switches, width):
    on = dict(zip(["resnet", "bilstm", "transformer"], switches, strict=True))
    model = RBTNet((width,), CLASSES, **on)
    assert {name: hasattr(model.body, name) for name in on} == on
    batch = Batch(torch.randn(1, width), torch.tensor([2]), torch.ones(1), torch.rand(1, model.noise_width))
    assert model.loss(batch)[0].isfinite()
    assert bool(needs_of(model).whole_batches) == on["resnet"]


@pytest.mark.parametrize(("blocks", "convolutions", "expected"), [(4, 2, 9), (2, 3, 7), (6, 1, 7)])
def test_blocks_and_convolutions_are_settings(blocks, convolutions, expected):
    model = RBTNet((41,), CLASSES, blocks=blocks, convolutions=convolutions)
    assert sum(isinstance(module, nn.Conv2d) for module in model.modules()) == expected


def test_full_class_balance_gives_every_class_the_same_total_weight():
    model = RBTNet((4,), CLASSES, class_balance=1.0)
    set_up_model(model, Setup(model.classes, {}, np.array([6, 2, 1])), class_balance=0)
    assert model.class_weights.tolist() == pytest.approx([3 / 6, 3 / 2, 3 / 1])
