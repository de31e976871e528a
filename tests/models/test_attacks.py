"""Attack against benign, and recall at fixed false positives, beside scikit-learn."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from fedlightning.models.attacks import AttackOdds, attack_against_benign
from fedlightning.models.metrics import Tally

BENIGN = 1


def made_up(seed, samples, decimals=6):
    """Logits and classes of three classes. Few decimals make ties."""
    rng = np.random.default_rng(seed)
    y = rng.choice(3, samples, p=[0.2, 0.7, 0.1])
    return torch.tensor((rng.normal(size=(samples, 3)) + 2 * np.eye(3)[y]).round(decimals)), torch.tensor(y)


def odds_of(logits, y):
    return AttackOdds.of(logits, y != BENIGN, BENIGN)


@given(st.integers(0, 1000))
def test_attack_against_benign_agrees_with_scikit_learn(seed):
    logits, y = made_up(seed, 200)
    truth, flagged, chance = y != BENIGN, logits.argmax(1) != BENIGN, 1 - logits.softmax(1)[:, BENIGN]
    found = attack_against_benign(logits, truth, BENIGN)
    assert found["confusion"] == metrics.confusion_matrix(truth, flagged).tolist()
    assert found["f1"] == pytest.approx(metrics.f1_score(truth, flagged))
    assert found["auc"] == pytest.approx(metrics.roc_auc_score(truth, chance))
    assert found["loss"] == pytest.approx(metrics.log_loss(truth, chance))


@given(st.integers(0, 1000), st.sampled_from([0, 6]))
def test_a_threshold_is_the_lowest_that_keeps_validation_within_its_target(seed, decimals):
    validation, test = odds_of(*made_up(seed, 3000, decimals)), odds_of(*made_up(seed + 1, 500, decimals))
    for point in validation.thresholds():
        benign, threshold = validation.odds[validation.benign], point["threshold"]
        assert (benign > threshold).mean() <= point["target"] < (benign >= threshold).mean()
        (right, false), (missed, caught) = metrics.confusion_matrix(test.attacks, test.odds > threshold)
        shares = {"recall": caught / (caught + missed), "false_positive_rate": false / (false + right)}
        assert test.reached(point) == point | shares


@pytest.mark.parametrize(
    ("benign", "thresholds"), [(0, [None, None]), (99, [None, None]), (100, [None, 98]), (1000, [998, 989])]
)
def test_too_few_benign_samples_set_no_threshold(benign, thresholds):
    odds = AttackOdds(np.arange(benign), np.ones(benign, bool), np.zeros(benign, bool))
    points = [odds.reached(point) for point in odds.thresholds()]
    assert [point["threshold"] for point in points] == thresholds
    assert [point["recall"] for point in points] == [None, None]


def test_the_bins_of_real_sites_give_true_shares_near_the_exact_ones():
    samples = made_up(0, 5000)
    exact, binned = odds_of(*samples), AttackOdds.of_bins(Tally.of(*samples, exact=False), BENIGN)
    for point, finer in zip(binned.thresholds(), exact.thresholds(), strict=True):
        assert binned.reached(point) == exact.reached(point)
        assert finer["threshold"] <= point["threshold"] < finer["threshold"] + 0.07


@given(st.lists(st.integers(0, 30), min_size=1, max_size=6), st.sampled_from([0, 6]))
def test_clients_counted_at_once_score_as_each_alone(sizes, decimals):
    logits, y = made_up(0, sum(sizes), decimals)
    parts = zip(Tally.of_each(logits, y, sizes, with_auc=True), logits.split(sizes), y.split(sizes), strict=True)
    for tally, *part in parts:
        assert tally.scores("abc") == Tally.of(*part).scores("abc")
