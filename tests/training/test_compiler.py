"""What compiling a step leaves on the disk."""

import pytest
import torch

from fedlightning.training.compiler import _for_cpu
from fedlightning.training.torch_internals import trace


@pytest.mark.slow
def test_a_damaged_step_is_compiled_again_and_no_source_is_left_behind(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDLIGHTNING_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    inputs = [torch.arange(3.0)]
    graph = trace(lambda x: (x + x,), inputs, {})
    assert _for_cpu(graph, inputs)(list(inputs))[0].tolist() == [0, 2, 4]
    (package,) = tmp_path.glob("cache/steps/*/step.pt2")
    package.write_bytes(package.read_bytes()[:1000])
    assert _for_cpu(graph, inputs)(list(inputs))[0].tolist() == [0, 2, 4]
    assert not [path for path in (tmp_path / "inductor").rglob("*") if path.is_file()]
