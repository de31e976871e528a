"""The training step as a CUDA graph. Launching its many small kernels one by one takes longer than running them."""

import torch
from torch import Tensor

from fedlightning.models import Batch
from fedlightning.training.step import Carry, Rates, Step
from fedlightning.training.torch_internals import copy_each


class Replay:
    """As `repeat(step)`, for up to as many batches as it was captured with. Call it on its own `stream`.

    The graph reads each batch from a buffer, by a counter on the device, so a step is one launch. The carry that it
    gives is its own, and changes with the next call.
    """

    def __init__(self, step: Step, carry: Carry, batches: Batch, rates: Rates) -> None:
        self.step = step  # the graph reads tensors that the step holds
        self.carry = carry.like([value.clone() for value in carry.flat()])
        self.batches, self.rates = Batch(*map(Tensor.clone, batches)), Rates(*map(Tensor.clone, rates))
        self.cursor = batches.y.new_zeros(1)
        # cuBLAS keeps a workspace for each stream, which graphs that run at once must not share.
        self.stream, self.graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            self._advance()  # libraries set themselves up on a first call, which cannot be captured
            self.stream.synchronize()
            self.graph.capture_begin()
            try:
                self._advance()
            finally:
                self.graph.capture_end()

    def __call__(self, carry: Carry, batches: Batch, rates: Rates) -> Carry:
        count = len(batches.y)
        buffers = [*self.carry.flat(), *(part[:count] for part in self.batches), *self.rates]
        _copy(buffers, [*carry.flat(), *batches, *rates])
        self.cursor.zero_()
        for _ in range(count):
            self.graph.replay()
        return self.carry

    def _advance(self) -> None:
        batch = Batch(*(part.index_select(0, self.cursor)[0] for part in self.batches))
        _copy(self.carry.flat(), self.step(self.carry, batch, self.rates).flat())
        self.cursor += 1


def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    """In one kernel for each type of number."""
    for dtype in dict.fromkeys(target.dtype for target in targets):
        if pairs := [(t, s) for t, s in zip(targets, sources, strict=True) if t.dtype == dtype and t is not s]:
            copy_each([target for target, _ in pairs], [source for _, source in pairs])
