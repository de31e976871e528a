import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import mutual_info_score

from fedlightning.dataset import WINDOW_CLASSES
from fedlightning.models import Batch, FedDynST, graphs
from tests.models.plain_feddynst import PlainFedDynST

PACKETS, FEATURES = 10, 7


def windows(count, seed=0):
    x = torch.randn(count, PACKETS, FEATURES, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    x[..., 1] += 2 * x[..., 0]
    x[..., 3] -= 2 * x[..., 2]
    x[::3, 4:] = 0
    return x


def model_and_batch(count=12, **settings):
    torch.manual_seed(1)
    model = FedDynST((PACKETS, FEATURES), WINDOW_CLASSES, **settings).double()
    x = windows(count)
    model.absorb(model.summarise(windows(200), None))
    noise = torch.rand(count, 64, dtype=torch.float64)
    return model, Batch(x, torch.arange(count) % 2, x.new_ones(count), noise)


def in_plain_layout(values):
    theta1, theta2 = values["graph_layer.theta"].chunk(2, 1)
    head = {name.removeprefix("head."): value for name, value in values.items() if name.startswith("head.")}
    head["convolution.weight"] = head["convolution.weight"].view(64, 3, FEATURES).transpose(1, 2)
    return head | {"theta1": theta1, "theta2": theta2, "w": values["graph_layer.critic"]}


@pytest.mark.parametrize("straight_through", [True, False])
def test_outputs_and_gradients_equal_the_plain_equations(straight_through):
    model, batch = model_and_batch(eta=0.25, mu=0.5, straight_through=straight_through)
    static_graph = model.heat_maps()["static graph"].double()
    plain = PlainFedDynST(static_graph, eta=0.25, mu=0.5, straight_through=straight_through).double().eval()
    plain.load_state_dict(in_plain_layout(dict(model.named_parameters())))

    torch.testing.assert_close(model(batch.x).softmax(1)[:, 1], plain(batch.x)[0].sigmoid(), rtol=1e-10, atol=1e-12)
    ours, theirs = model.loss(batch)[0], plain.loss(batch.x, batch.y, keep=batch.noise >= 0.5)
    torch.testing.assert_close(ours, theirs, rtol=1e-10, atol=1e-12)

    def gradients(loss, module):
        return torch.autograd.grad(loss, dict(module.named_parameters()).values(), materialize_grads=True)

    found = in_plain_layout(dict(zip(dict(model.named_parameters()), gradients(ours, model), strict=True)))
    for (name, _), expected in zip(plain.named_parameters(), gradients(theirs, plain), strict=True):
        torch.testing.assert_close(found[name], expected, rtol=1e-8, atol=1e-12)
    assert found["theta1"].any() == straight_through


def test_padding_under_the_mask_changes_no_loss():
    model, batch = model_and_batch(12)
    short = Batch(*(part[:5] for part in batch))
    padded = batch._replace(mask=(torch.arange(12) < 5).double())
    torch.testing.assert_close(model.loss(padded), model.loss(short))


def test_a_batch_of_one_has_no_information_loss():
    model, batch = model_and_batch(1)
    total, cross_entropy, information = model.loss(batch)
    assert information == 0
    assert total == cross_entropy > 0


def test_without_graphs_only_the_cnn_is_left():
    model, batch = model_and_batch(graphs=False)
    assert all(name.startswith("head.") for name in model.state_dict())
    assert model.loss(batch)[2] == 0


def test_dynamic_graphs_are_sparse_differ_between_windows_and_ignore_the_batch():
    model, batch = model_and_batch()
    found = graphs.dynamic_graph(batch.x, model.graph_layer.theta, model.graph_layer.identity, True)
    assert set(found.unique().tolist()) == {0, 1}
    assert torch.equal(found, found.mT)
    assert len(found.flatten(1).unique(dim=0)) == len(found)
    assert 0.3 < found.mean() < 0.8
    assert torch.equal(
        found[2:3], graphs.dynamic_graph(batch.x[2:3], model.graph_layer.theta, model.graph_layer.identity, True)
    )


def test_dense_propagation_equals_torch_geometric():
    model, batch = model_and_batch()
    from torch_geometric.nn import APPNP  # once the model has made it importable

    found = graphs.dynamic_graph(batch.x, model.graph_layer.theta, model.graph_layer.identity, False)
    for window, graph, ours in zip(batch.x, found, graphs.propagate(batch.x, found, 3, 0.3), strict=True):
        torch.testing.assert_close(ours.T, APPNP(K=3, alpha=0.3)(window.T, graph.nonzero().T))


@pytest.mark.parametrize(("propagation", "sparse_layer"), [("gcn", "GCNConv"), ("gat", "GATConv")])
def test_other_graph_layers_equal_torch_geometrics_sparse_ones(propagation, sparse_layer):
    model, batch = model_and_batch(4, propagation=propagation, layers=2, alpha=0.25)
    layer = model.graph_layer
    for weights in layer.parameters():
        torch.nn.init.normal_(weights)  # the biases start at 0

    def expected(branch, window, graph):
        first, second = (getattr(graphs.geometric_layers(), sparse_layer)(PACKETS, PACKETS).double() for _ in range(2))
        for sparse, dense in zip((first, second), branch.layers, strict=True):
            shapes = {name: value.shape for name, value in sparse.state_dict().items()}
            sparse.load_state_dict({name: value.view(shapes[name]) for name, value in dense.state_dict().items()})
        hidden = 0.75 * first(window.T, graph.nonzero().T) + 0.25 * window.T
        return (0.75 * second(hidden.relu(), graph.nonzero().T) + 0.25 * window.T).T

    dynamic_graphs = graphs.dynamic_graph(batch.x, layer.theta, layer.identity, False)
    for window, graph, static, dynamic in zip(batch.x, dynamic_graphs, *layer(batch.x), strict=True):
        torch.testing.assert_close(static, expected(layer.static, window, model.heat_maps()["static graph"]))
        torch.testing.assert_close(dynamic, expected(layer.dynamic, window, graph))


@pytest.mark.parametrize(("propagation", "learns_edges"), [("gcn", True), ("gat", False)])
def test_other_graph_layers_learn_their_weights(propagation, learns_edges):
    model, batch = model_and_batch(propagation=propagation)
    model.loss(batch)[0].backward()
    assert model.graph_layer.static.layers[0].lin.weight.grad.any()
    assert model.graph_layer.dynamic.layers[0].lin.weight.grad.any()
    assert (model.graph_layer.theta.grad is not None) == learns_edges


@given(st.integers(0, 10_000), st.integers(1, 29))
def test_mutual_information_of_merged_counts_equals_scikit_learn(seed, cut):
    x = windows(30, seed)
    found = graphs.mutual_information(graphs.count_pairs(x[:cut]) + graphs.count_pairs(x[cut:]))
    packets = x.numpy()[x.numpy().any(-1)]
    bins = np.digitize(packets, np.arange(-3.5, 4, 0.5))
    for i, j in [(0, 1), (2, 5), (4, 4)]:
        assert found[i, j] == pytest.approx(mutual_info_score(bins[:, i], bins[:, j]))


def test_the_static_graph_joins_features_above_the_mean():
    information = torch.tensor([[9.0, 5, 1], [5, 9, 0], [1, 0, 0]])  # the mean off the diagonal is 2
    assert graphs.static_graph(information).int().tolist() == [[1, 1, 0], [1, 1, 0], [0, 0, 1]]
