import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from fedlightning.dataset import WINDOW_CLASSES
from fedlightning.models.metrics import Tally


def score(classes, logits, y):
    return Tally.of(logits, y).scores(classes)


def draw(seed, classes, scale=3):
    rng = torch.Generator().manual_seed(seed)
    y = torch.cat([torch.arange(classes), torch.randint(classes, (30,), generator=rng)])
    return (torch.randn(len(y), classes, generator=rng) + torch.eye(classes)[y]) * scale, y


@given(st.integers(0, 10_000), st.sampled_from([0.01, 3]))
def test_binary_scores_equal_scikit_learn(seed, scale):
    logits, y = draw(seed, 2, scale)
    scores, predicted = score(WINDOW_CLASSES, logits, y), logits.argmax(1)
    expected = {
        "accuracy": metrics.accuracy_score(y, predicted),
        "precision": metrics.precision_score(y, predicted),
        "recall": metrics.recall_score(y, predicted),
        "f1": metrics.f1_score(y, predicted),
        "auc": metrics.roc_auc_score(y, logits[:, 1] - logits[:, 0]),
        "balanced_accuracy": metrics.balanced_accuracy_score(y, predicted),
        "false_positive_rate": predicted[y == 0].double().mean().item(),
        "loss": metrics.log_loss(y, logits.double().softmax(1)),
    }
    assert {name: scores[name] for name in expected} == pytest.approx(expected, abs=1e-6)


@given(st.integers(0, 10_000))
def test_multiclass_scores_equal_scikit_learn(seed):
    logits, y = draw(seed, 5)
    scores, predicted = score("abcde", logits, y), logits.argmax(1)
    assert scores["confusion"] == metrics.confusion_matrix(y, predicted).tolist()
    assert [c["support"] for c in scores["classes"].values()] == y.bincount().tolist()
    for average, found in (("macro", scores), ("weighted", scores["weighted"])):
        expected = metrics.precision_recall_fscore_support(y, predicted, average=average, zero_division=0)[:3]
        auc = metrics.roc_auc_score(y, logits.double().softmax(1), average=average, multi_class="ovr")
        assert [found[name] for name in ("precision", "recall", "f1", "auc")] == pytest.approx(
            [*expected, auc], abs=1e-6
        )


def test_a_benign_only_client_has_undefined_attack_scores():
    scores = score(WINDOW_CLASSES, torch.tensor([[0.0, -1], [0, -2]]), torch.tensor([0, 0]))
    assert [scores[name] for name in ("precision", "recall", "f1", "auc")] == [None] * 4
    assert scores["accuracy"] == scores["balanced_accuracy"] == 1


def test_a_class_that_neither_occurs_nor_is_predicted_is_left_out_of_the_macro_mean():
    scores = score("abc", torch.eye(3)[[0, 1, 1]], torch.tensor([0, 0, 1]))
    assert scores["f1"] == pytest.approx(2 / 3)
    assert scores["classes"]["c"] == {"support": 0, "precision": None, "recall": None, "f1": None, "auc": None}


def test_no_samples_give_no_scores():
    scores = score("ab", torch.zeros(0, 2), torch.zeros(0).long())
    assert scores.pop("samples") == 0
    assert set(scores.values()) == {None}


@given(st.integers(0, 1000))
def test_the_curves_pass_through_scikit_learns_points(seed):
    rng = np.random.default_rng(seed)
    y = np.r_[0, 1, rng.integers(2, size=60)]
    logit = rng.normal(y)
    found = Tally.of(torch.tensor(np.c_[0 * logit, logit]), torch.tensor(y)).curves(WINDOW_CLASSES)
    false, true, _ = metrics.roc_curve(y, logit)
    assert found["roc"][1] == pytest.approx([true[false <= rate].max() for rate in found["roc"][0]], abs=1e-4)
    precision, recall, _ = metrics.precision_recall_curve(y, logit)
    expected = [precision[recall >= level][-1] for level in found["precision_recall"][0]]
    assert found["precision_recall"][1] == pytest.approx(expected, abs=1e-4)


@given(st.integers(0, 1000), st.sampled_from([40, 100, -100, 5000]))
def test_the_auc_and_the_curves_keep_the_order_of_confident_samples(seed, shift):
    logits, y = draw(seed, 2)
    plain, shifted = (Tally.of(logits.double() + torch.tensor([0, by]), y) for by in (0, shift))
    expected = metrics.roc_auc_score(y, logits[:, 1] - logits[:, 0])
    assert shifted.scores(WINDOW_CLASSES)["auc"] == pytest.approx(expected)
    assert shifted.curves(WINDOW_CLASSES) == plain.curves(WINDOW_CLASSES)


@given(st.integers(0, 1000), st.integers(0, 33))
def test_clients_tallies_add_up_to_the_pooled_scores(seed, cut):
    logits, y = draw(seed, 3)
    parts = [Tally.of(logits[rows], y[rows], exact=False) for rows in (slice(cut), slice(cut, None))]
    summed, pooled = Tally.total(parts).scores("abc"), score("abc", logits, y)
    assert (summed["confusion"], summed["loss"]) == (pooled["confusion"], pytest.approx(pooled["loss"]))
    assert summed["auc"] == pytest.approx(pooled["auc"], abs=0.01)
