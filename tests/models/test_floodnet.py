from pathlib import Path

import pytest
import torch

from fedlightning.dataset import WINDOW_CLASSES
from fedlightning.errors import UserError
from fedlightning.models import FloodNet
from fedlightning.models.floodnet import TCP_FLAG_BITS, TCP_NUMBERS, TCP_WINDOW
from fedlightning.traffic.capture.packets import TCP_FLAGS
from fedlightning.traffic.windows.features import WITH_CONTEXT

NAMES = [feature.name for feature in WITH_CONTEXT]
STORED = Path(__file__).parents[1] / "stored/format_1/plant/checkpoints/best.ckpt"


def model_and_windows(busy, packets=10):
    torch.manual_seed(0)
    windows = torch.randn(16, packets, len(NAMES))
    windows[..., -1] = 1 if busy else -1
    return FloodNet(windows.shape[1:], WINDOW_CLASSES), windows


def test_the_features_lie_where_the_network_expects_them():
    assert (NAMES[TCP_WINDOW], *NAMES[TCP_NUMBERS]) == ("tcp_window", "tcp_sequence", "tcp_acknowledgement")
    assert NAMES[TCP_FLAG_BITS] == [f"has_{flag}" for flag in TCP_FLAGS]


@pytest.mark.parametrize("packets", [1, 9, 10, 20])
@pytest.mark.parametrize("busy", [True, False])
def test_a_fingerprint_counts_only_in_a_quiet_window(busy, packets):
    model, windows = model_and_windows(busy, packets)
    other = windows.clone()
    other[..., TCP_WINDOW] += 0.1
    assert torch.equal(model(windows), model(other)) == busy


def test_a_strange_value_raises_no_alarm_in_a_quiet_window():
    model, windows = model_and_windows(busy=False)
    torch.nn.init.constant_(model.packets[-1].bias, 20)
    assert (model(windows)[:, 1] > 0).all()
    windows[:, 0, NAMES.index("tcp_flags")] = 30  # as a SYN that asks for ECN is, where training had none
    assert (model(windows)[:, 1] < 0).all()


def test_lightning_loads_a_checkpoint_of_either_edition(tmp_path):
    old = FloodNet.load_from_checkpoint(STORED)
    stored = torch.load(STORED, weights_only=True)
    assert old.edition == 1 and torch.equal(old.each_packet.weight, stored["state_dict"]["each_packet.weight"])
    model, windows = model_and_windows(busy=True)
    torch.save(stored | {"state_dict": model.state_dict(), "hyper_parameters": dict(model.hparams)}, tmp_path / "new")
    assert torch.equal(FloodNet.load_from_checkpoint(tmp_path / "new")(windows), model(windows))
    with pytest.raises(UserError, match=r"model\.edition is 3"):
        FloodNet(windows.shape[1:], WINDOW_CLASSES, edition=3)
