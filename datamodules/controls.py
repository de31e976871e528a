"""Changes to who trains on what, for a study's controls. They follow the split, so all runs of a seed share it."""

from dataclasses import dataclass

import numpy as np

from fedlightning.dataset import Dataset, Names, Split
from fedlightning.errors import require

POOLED = "(pooled)"


@dataclass(frozen=True)
class Control:
    """Departures from the whole federation.

    Args:
        pooled: One client trains on all training samples.
        alone: Only this client trains and validates.
        unseen_client: This client neither trains nor validates, and all its samples are the global test set.
        unseen_attack: No client trains or validates on this attack type. All its samples, with the benign test
            samples, are the global test set. A table's classes then are `benign` and `attack`, as those of windows are.
    """

    pooled: bool = False
    alone: str | None = None
    unseen_client: str | None = None
    unseen_attack: str | None = None

    def __post_init__(self) -> None:
        require(not self.pooled or self.alone is None, "Set control.pooled or control.alone, not both.")
        both = self.unseen_client is not None and self.unseen_attack is not None
        require(not both, "Set control.unseen_client or control.unseen_attack, not both.")

    def hold_out(self, dataset: Dataset, client: Names, split: np.ndarray) -> None:
        """Make what stays unseen the global test set, in place."""
        unseen = np.zeros(len(split), bool)
        if self.unseen_client is not None:
            unseen = _named(client, self.unseen_client, "unseen_client")
            split[split == Split.GLOBAL_TEST] = Split.UNDECIDED
        elif self.unseen_attack is not None:
            unseen, is_attack = _named(dataset.label, self.unseen_attack, "unseen_attack"), dataset.is_attack
            require(
                bool(is_attack[unseen].all()),
                f"control.unseen_attack is {self.unseen_attack}; it must be an attack type.",
            )
            tested = split >= Split.TEST
            split[tested | np.isin(dataset.group, dataset.group[unseen])] = Split.UNDECIDED
            split[tested & ~is_attack] = Split.GLOBAL_TEST
        split[unseen] = Split.GLOBAL_TEST

    def regroup(self, client: Names, split: np.ndarray) -> Names:
        """Each sample's client. With `alone`, the others' training and validation samples leave `split`, in place."""
        if self.alone is not None:
            split[~_named(client, self.alone, "alone") & (split < Split.TEST)] = Split.UNDECIDED
        if self.pooled:
            return Names(np.where(split == Split.TRAIN, len(client.names), client.codes), (*client.names, POOLED))
        return client


def _named(values: Names, name: str, setting: str) -> np.ndarray:
    require(
        name in values.names, f"control.{setting} needs {name!r}, but the data have {', '.join(values.names[:50])}."
    )
    return values.codes == values.names.index(name)
