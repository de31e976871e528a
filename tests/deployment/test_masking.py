import itertools
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedlightning.deployment.masking import Masker, unmasked_sum
from fedlightning.errors import UserError
from tests.deployment.conftest import trial_kits

CONTEXTS = (str(number).encode() for number in itertools.count())


def start(kits, folder, run_id="run"):
    return {site: Masker.start(kits[site], run_id, folder / site) for site in kits["coordinator"].sites}


def offers_of(maskers):
    return {site: masker.offer for site, masker in maskers.items()}


def agreed(kits, folder):
    maskers = start(kits, folder)
    for masker in maskers.values():
        masker.accept(offers_of(maskers))
    return maskers


@pytest.fixture(scope="module")
def maskers(federation, tmp_path_factory):
    return agreed(federation, tmp_path_factory.mktemp("masks"))


@pytest.mark.parametrize(("wide", "largest", "unit"), [(False, 2.0**29 - 1, 2**32), (True, 1e47, 2**96)])
@settings(max_examples=20)
@given(data=st.data())
def test_sums_are_exact_in_fixed_point(maskers, wide, largest, unit, data):
    value = st.floats(-largest, largest) | st.floats(-1, 1)
    rows = data.draw(st.lists(st.tuples(value, value, value), max_size=20))
    columns, context = np.array(rows).reshape(-1, 3).T, next(CONTEXTS)
    messages = [masker.mask(column, context, wide) for masker, column in zip(maskers.values(), columns, strict=True)]
    expected = [float(Fraction(sum(round(Fraction(x) * unit) for x in row), unit)) for row in rows]
    assert unmasked_sum(messages, wide).tolist() == expected


@pytest.mark.parametrize("wide", [False, True])
def test_a_message_or_a_partial_sum_passes_for_random(maskers, wide):
    zeros, context = np.zeros(4096 if wide else 16384), next(CONTEXTS)
    a, b = (np.frombuffer(maskers[site].mask(zeros, context, wide), np.uint64) for site in "AB")
    later = np.frombuffer(maskers["A"].mask(zeros, next(CONTEXTS), wide), np.uint64)
    for words in (a, b, a + b, a - later):
        counts = np.bincount(words.view(np.uint8), minlength=256)
        assert ((counts - counts.mean()) ** 2 / counts.mean()).sum() < 430  # χ² with 255 degrees: p < 1e-10
        assert np.abs(np.unpackbits(words.view(np.uint8)).reshape(-1, 64).mean(0) - 0.5).max() < 0.03  # 7.7 σ


@pytest.mark.parametrize("wide", [False, True])
def test_masks_that_do_not_cancel_are_noticed(maskers, wide):
    context = next(CONTEXTS)
    a, b, c = (masker.mask(np.ones(3), context, wide) for masker in maskers.values())
    other, flipped = maskers["C"].mask(np.ones(3), next(CONTEXTS), wide), bytes([c[0] ^ 1]) + c[1:]
    for messages in ([a], [a, b], [a, b, b], [a, b, other], [a, b, flipped]):
        with pytest.raises(UserError, match="do not cancel"):
            unmasked_sum(messages, wide)
    for messages in ([], [b""], [a, b, c[:-32]], [a[:-1], b[:-1], c[:-1]]):
        with pytest.raises(UserError, match="malformed"):
            unmasked_sum(messages, wide)


@pytest.mark.parametrize(
    ("value", "wide", "words"),
    [(np.nan, False, "finite"), (np.inf, True, "finite"), (-(2.0**29), False, "range"), (1e308, True, "range")],
)
def test_a_bad_value_is_an_error_and_uses_no_mask(maskers, value, wide, words):
    context = next(CONTEXTS)
    with pytest.raises(UserError, match=words):
        maskers["A"].mask(np.array([0, value]), context, wide)
    maskers["A"].mask(np.zeros(2), context, wide)


def test_a_mask_is_never_used_for_other_values_also_after_a_restart(federation, tmp_path):
    before = agreed(federation, tmp_path)["A"]
    message = before.mask(np.ones(4), b"round 1")
    after = Masker.start(federation["A"], "run", tmp_path / "A")
    assert (after.offer, after.mask(np.ones(4), b"round 1")) == (before.offer, message)
    for values, wide in [(np.zeros(4), False), (np.ones(3), False), (np.ones(4), True)]:
        with pytest.raises(UserError, match="use a mask again"):
            after.mask(values, b"round 1", wide)
    assert [path.stat().st_mode & 0o777 for path in (tmp_path / "A").iterdir()] == [0o600]
    assert Masker.start(federation["A"], "next run", tmp_path / "A").offer[:32] != before.offer[:32]


def test_only_the_rosters_first_offers_for_this_run_are_accepted(federation, strangers, tmp_path):
    maskers = start(federation, tmp_path)
    a, offers = maskers["A"], offers_of(maskers)
    again = start(federation, tmp_path / "again")
    for wrong, words in [
        ({"A": offers["A"], "B": offers["B"]}, "exactly the roster"),
        (offers | {"D": offers["C"]}, "exactly the roster"),
        (offers | {"B": offers["C"]}, "of B was altered"),
        (offers | {"B": b""}, "of B was altered"),
        (offers | {"B": start(strangers, tmp_path / "strangers")["B"].offer}, "of B was altered"),
        (offers | {"B": start(federation, tmp_path, "other run")["B"].offer}, "of B was altered"),
        (offers | {"A": again["A"].offer}, "not the one it holds"),
    ]:
        with pytest.raises(UserError, match=words):
            a.accept(wrong)
    with pytest.raises(UserError, match="before"):
        a.mask(np.ones(1), b"")
    a.accept(offers), a.accept(offers)
    with pytest.raises(UserError, match="not those that the run began with"):
        Masker.start(federation["A"], "run", tmp_path / "A").accept(offers | {"B": again["B"].offer})


def test_one_site_cannot_mask(tmp_path):
    with pytest.raises(UserError, match="at least two sites"):
        agreed(trial_kits(tmp_path / "kits", ["A"]), tmp_path)
