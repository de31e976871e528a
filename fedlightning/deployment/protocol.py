"""What a coordinator and its sites say to each other, beside the federation's own messages.

A request's payload is a list of items, and the answer is a list with an entry for each.
"""

from typing import Any, NamedTuple

from fedlightning import __version__
from fedlightning.deployment.sums import Sums
from fedlightning.federation import messages
from fedlightning.federation.messages import Description, Train
from fedlightning.strategies import ModelState
from fedlightning.training.products import Products

VERSION = __version__


class Invitation(NamedTuple):
    """Asks for an `Introduction`. `settings` are the run's, without any that name a file or a device."""

    version: str
    settings: dict[str, Any]


class Introduction(NamedTuple):
    """All that a site sends before it is known whether sums will be masked. `privacy` gives its budget."""

    description: Description
    simulated: bool
    adds_simulated: bool
    allows_unmasked: bool
    masking_key: str
    privacy: dict[str, Any] | None = None


class Masking(NamedTuple):
    """Every site's signed masking key, or None if all have allowed answers without masks."""

    keys: dict[str, str] | None


class Begin(NamedTuple):
    """How the training step is built."""

    compiled: bool
    batch_size: int
    products: Products | None = None


class Round(NamedTuple):
    """With masking, every site gets this and answers, and those that are no `trainers` add zeros."""

    request: Train
    trainers: list[str]


class Weigh(NamedTuple):
    """Asks for the last round's weighted change, where the weight depends on the sum of all trainers' losses."""

    loss_sum: float
    clients: int


class Finish(NamedTuple):
    """The best round's model, the federation's history, and the request for fine-tuning, if any.

    A private site answers with the `privacy` of its metrics.
    """

    model: ModelState
    best_round: int
    history: list[dict[str, Any]]
    finetune: Train | None


class Stop(NamedTuple):
    """Either side ends the run, for a reason that another try would not mend."""

    reason: str


class ToMask(NamedTuple):
    """An answer at the site, before masking: its sums, and what they stand for, for the site's record."""

    sums: Sums
    contents: Any


class Masked(NamedTuple):
    """A `Sums` under masks, as arrays of bytes."""

    narrow: Any
    wide: Any


def from_bytes(content: bytes) -> Any:
    ours = (Invitation, Introduction, Masking, Begin, Round, Weigh, Finish, Stop, Masked, Sums, ToMask)
    return messages.from_bytes(content, (*messages.RECORDS, *ours))
