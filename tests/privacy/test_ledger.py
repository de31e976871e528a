import subprocess
import sys

import numpy as np
import pytest
from prv_accountant import PoissonSubsampledGaussianMechanism, PRVAccountant

from fedlightning.errors import UserError
from fedlightning.federation.ledger import Ledger, epsilon_of


def oracle(noise, rate, steps, delta):
    """The independent accountant's lower bound and estimate."""
    accountant = PRVAccountant([PoissonSubsampledGaussianMechanism(rate, noise)], 0.01, delta / 1000, [steps])
    return accountant.compute_epsilon(delta, [steps])[:2]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("noise", "rate", "steps"), [(1.0, 0.01, 2000), (6.0, 0.25, 120)])
def test_epsilon_equals_an_independent_accountants(noise, rate, steps):
    estimate = oracle(noise, rate, steps, 1e-5)[1]
    assert estimate <= epsilon_of(noise, rate, steps, 1e-5, budget=2) <= estimate + 0.012


@pytest.mark.slow
def test_the_accountant_leaves_logging_alone():
    code = "import logging; from fedlightning.federation.ledger import epsilon_of; epsilon_of(9, 1, 1, 1e-5, 2)"
    subprocess.run([sys.executable, "-c", f"{code}; assert not logging.getLogger().handlers"], check=True)


def spent_ledger():
    ledger = Ledger(2, 1e-5, "first")
    counts = ledger.noisy_counts(np.array([5000, 0]))
    assert np.array_equal(ledger.noisy_counts(np.array([1, 1])), counts) and abs(counts[0] - 5000) < 500
    ledger.plan(0.25, 10)
    ledger.plan(0.5, 1000)
    assert [ledger.take(4) for _ in range(4)] == [4, 4, 2, 0] and ledger.is_spent
    return ledger


@pytest.mark.filterwarnings("ignore")
def test_a_plan_uses_the_budget_and_no_more():
    ledger = spent_ledger()
    assert 1.97 < 0.05 + oracle(ledger.account.noise_multiplier, 0.25, 10, 1e-5)[1] < ledger.spent() <= 2


@pytest.mark.filterwarnings("ignore")
def test_another_run_needs_a_higher_budget_and_shares_delta():
    accounts = spent_ledger().accounts
    with pytest.raises(UserError, match="budget is spent"):
        Ledger(2, 1e-5, "second", accounts).noisy_counts(np.array([5, 5]))
    ledger = Ledger(4, 1e-5, "second", accounts)
    ledger.noisy_counts(np.array([5, 5])), ledger.plan(0.25, 10), ledger.take(10)
    total = sum(each.counts_epsilon + oracle(each.noise_multiplier, 0.25, 10, 5e-6)[1] for each in accounts.values())
    assert 3.9 < total < ledger.spent() <= 4
    with pytest.raises(UserError, match="budget is spent"):
        Ledger(3, 1e-5, "first", accounts).require_room()
