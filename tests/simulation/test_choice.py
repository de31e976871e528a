"""A run chooses how it takes its steps once, and keeps to that."""

import pytest
import torch

import fedlightning
from fedlightning.config import settings as config
from fedlightning.federation import plan
from fedlightning.federation.plan import Plan
from fedlightning.training.products import fastest_products
from tests.samples import write_window_folders
from tests.test_commands import FLAD, SMALL, assert_same_result


@pytest.fixture
def fit(tmp_path, monkeypatch):
    small = SMALL | {"data.path": write_window_folders(tmp_path / "windows")}
    monkeypatch.setattr(plan, "_STEPS_WORTH_TRACING", 1)
    monkeypatch.setattr("fedlightning.training.products._LARGE", 0)
    return lambda name, more, **options: fedlightning.fit(
        FLAD, small | more, out=tmp_path / name, quiet=True, **options
    )


def stored_products(run):
    return torch.load(run.path / "checkpoints/last.ckpt", weights_only=True)["fedlightning"]["progress"]["products"]


@pytest.mark.parametrize(
    ("steps", "stack", "expected"),
    [
        (4999, 10, (False, False)),
        (499, 1, (False, False)),
        (4999, 1, (True, False)),
        (5000, 1, (True, True)),
        (49_999, 10, (True, False)),
    ],
)
def test_the_steps_decide_what_repays(steps, stack, expected):
    planned = Plan([1], [[0]], [steps], 1)
    assert (planned.repays_tracing(stack), planned.repays_compiling(stack)) == expected


def test_a_traced_run_resumes_bit_equal_on_more_ranks_and_another_processor(fit, monkeypatch):
    whole, _ = fit("whole", {}), fit("resumed", {"rounds": 2})
    monkeypatch.setattr(config, "fastest_products", lambda: "torch")
    resumed = fit("resumed", {"devices": 2}, resume=True)
    assert stored_products(whole) == stored_products(resumed) == fastest_products()
    assert_same_result(whole.path, resumed.path)


def test_a_run_of_an_earlier_release_is_not_traced_when_it_resumes(fit):
    whole, stopped = fit("whole", {"compile": False}), fit("resumed", {"rounds": 2, "compile": False})
    checkpoint = torch.load(stopped.path / "checkpoints/last.ckpt", weights_only=True)
    del checkpoint["fedlightning"]["progress"]["products"]
    torch.save(checkpoint, stopped.path / "checkpoints/last.ckpt")
    assert stored_products(fit("resumed", {}, resume=True)) is None
    assert_same_result(whole.path, stopped.path)
