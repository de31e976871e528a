import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fedlightning
from fedlightning.federation.messages import from_bytes, to_bytes
from fedlightning.federation.uploads import Packed, UploadSettings, compress, expanded
from fedlightning.strategies import ModelState, Update
from fedlightning.training.step import read_state
from tests.samples import write_window_folders


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (UploadSettings(keep=0.5), [0, -6, 0, 3]),
        (UploadSettings(bits=1), [3, -3, 3, 3]),
        (UploadSettings(bits=3, keep=0.75), [0, -6, 2, 4]),
    ],
)
def test_by_hand(settings, expected):
    assert Packed.of(torch.tensor([1.0, -6, 2, 3]), settings).unpacked(4).tolist() == expected


@given(st.integers(1, 700), st.sampled_from([1, 2, 5, 8, 16, 32]), st.sampled_from([0.01, 0.3, 1.0]))
def test_nothing_is_lost_and_the_bytes_are_those_of_the_message(size, bits, keep):
    changes = torch.randn(3, size, generator=torch.Generator().manual_seed(size))
    start, memory, arrived = ModelState(torch.ones(size), {}), {}, torch.zeros(size)
    for change in changes:
        update = Update(ModelState(start.weights + change, {}), 1, {})
        sent, memory = compress(update, start, memory, UploadSettings(bits, keep))
        message = to_bytes(sent)
        arrived += expanded(from_bytes(message), start).state.weights - start.weights
    torch.testing.assert_close(arrived + memory["unsent change"], changes.sum(0), atol=1e-5, rtol=0)
    assert len(message) - 8 - int.from_bytes(message[:8]) == sent.nbytes
    assert sent.nbytes <= math.ceil(keep * size) * bits / 8 + (size / 8 if keep < 1 else 0) + 14


def test_only_changed_buffers_are_sent():
    start = ModelState(torch.zeros(2), {"graph": torch.ones(9), "mean": torch.zeros(1)})
    update = Update(start._replace(buffers=start.buffers | {"mean": torch.ones(1)}), 1, {})
    sent, _ = compress(update, start, {}, UploadSettings(keep=0.5))
    assert list(sent.rest.state.buffers) == ["mean"]
    torch.testing.assert_close(expanded(sent, start).state, update.state)


def test_a_compressed_run_counts_its_bytes_and_resumes_to_the_same_weights(tmp_path):
    flags = {"data.path": str(write_window_folders(tmp_path / "data")), "strategy": "Scaffold", "participation": 1}
    flags |= {"local.epochs": 1, "devices": 1, "upload.bits": 4, "rounds": 3}
    whole = fedlightning.fit("flad_cnn", flags, out=tmp_path / "whole", quiet=True)
    fedlightning.fit("flad_cnn", flags | {"rounds": 2}, out=tmp_path / "parts", quiet=True)
    parts = fedlightning.fit("flad_cnn", flags, out=tmp_path / "parts", resume=True, quiet=True)
    size = len(read_state(whole.model).weights)
    each = math.ceil(size / 2) + 4 * math.ceil(size / 256)
    assert whole["history"][0]["bytes"] == {"down": 4 * 2 * 4 * size, "up": 4 * 2 * each}
    assert [entry["validation"] for entry in whole["history"]] == [entry["validation"] for entry in parts["history"]]
