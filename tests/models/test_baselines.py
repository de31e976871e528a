import numpy as np
import pytest
import torch
from sklearn.tree import DecisionTreeClassifier
from torch import nn

import fedlightning
from fedlightning.dataset import WINDOW_CLASSES
from fedlightning.errors import UserError
from fedlightning.models import LSTM, FedDDoS, LucidCNN
from fedlightning.models.references import Reference
from tests.samples import write_table, write_window_folders
from tests.test_commands import FLAD, SMALL, TABLE


def test_lucids_network_is_a_convolution_over_packets_and_a_maximum():
    model, x = LucidCNN((10, 4), WINDOW_CLASSES, filters=5), torch.randn(3, 10, 4)
    maps = nn.functional.conv2d(x[:, None], model.convolution.weight.view(5, 1, 3, 4), model.convolution.bias)
    torch.testing.assert_close(model(x).softmax(1)[:, 1:], model.output(maps.relu().amax((2, 3))).sigmoid())


def test_lucids_gradients_equal_finite_differences():
    torch.manual_seed(0)
    model, x = LucidCNN((6, 3), WINDOW_CLASSES, filters=4).double(), torch.randn(3, 6, 3).double().requires_grad_()

    def logits(x, weight):
        return torch.func.functional_call(model, {"convolution.weight": weight}, x)

    assert torch.autograd.gradcheck(logits, (x, model.convolution.weight))


def test_the_lstm_equals_torchs_over_the_rows_of_the_square():
    model, lstm, x = LSTM((9,), "abc", hidden=4), nn.LSTM(3, 4, batch_first=True), torch.randn(2, 9)
    lstm.load_state_dict({f"{name}_l0": value for name, value in model.cell.state_dict().items()})
    torch.testing.assert_close(model(x), model.output(lstm(x.view(2, 3, 3))[0][:, -1]))


def test_fedddos_keeps_the_features_that_correlate_most_over_all_clients_real_packets():
    torch.manual_seed(0)
    y = torch.arange(60) % 2
    x = torch.randn(60, 4, 6) + y[:, None, None] * torch.tensor([0, -3, 0.1, 0, 1, 0.6])
    x[:, :, 3], x[::2, 2:] = 7, 0
    model, real = FedDDoS((4, 6), WINDOW_CLASSES), x.any(2)
    model.absorb(model.summarise(x[:25], y[:25]) + model.summarise(x[25:], y[25:]))
    labels = y[:, None].expand(60, 4)[real]
    strength = {f: abs(np.corrcoef(x[real][:, f], labels)[0, 1]) for f in (0, 1, 2, 4, 5)}
    assert model.selected.tolist() == sorted(sorted(strength, key=strength.get)[-3:])


def test_a_reference_gives_scikit_learns_probabilities_in_the_places_of_its_classes():
    x, y = torch.randn(200, 3), torch.randint(2, (200,)) * 2
    expected = DecisionTreeClassifier(max_depth=5, random_state=1).fit(x, y).predict_proba(x)
    found = Reference("tree", "abc", x, y, seed=1)(x).softmax(1)
    np.testing.assert_allclose(found, np.insert(expected, 1, 0, axis=1), atol=1e-9)


@pytest.mark.parametrize("model", ["LucidCNN", "MLP", "FedDDoS"])
def test_a_window_baseline_learns(model, tmp_path):
    settings = SMALL | {"data.path": write_window_folders(tmp_path / "data"), "model": model}
    assert fedlightning.fit(FLAD, settings, out=tmp_path / "run", quiet=True)["test"]["accuracy"] > 0.9


@pytest.mark.parametrize(
    "choice",
    [
        *({"model": model} for model in ("RNN", "LSTM", "CNNGRU", "MLP")),
        *({"reference": name} for name in ("tree", "boosting", "forest", "knn")),
    ],
    ids=str,
)
def test_a_table_baseline_learns(choice, tmp_path):
    settings = SMALL | {"data.path": write_table(tmp_path / "rows.csv"), "data.label": "verdict", "local.epochs": 8}
    settings |= {"partition.clients": 2, "encoding.scaling": "log"}
    assert fedlightning.fit(TABLE, settings | choice, out=tmp_path / "run")["test"]["f1"] > 0.95
    if "reference" in choice:
        with pytest.raises(UserError, match="reference model"):
            fedlightning.test(tmp_path / "run")
