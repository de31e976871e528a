"""Attacks found and false alarms, counted from confusion matrices."""

from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple

from fedlightning.dataset import benign_class


class Alarms(NamedTuple):
    """An attack is found if it is taken for any class but the benign one. Without such a class, all counts are 0."""

    attacks: int = 0
    found: int = 0
    benign: int = 0
    false_alarms: int = 0

    @classmethod
    def of(cls, tests: Iterable[dict[str, Any]]) -> "Alarms":
        attacks = found = benign = false_alarms = 0
        for scores in tests:
            if (place := _benign_place(tuple(scores.get("classes", ())))) is not None:
                for index, line in enumerate(scores["confusion"]):
                    samples = sum(line)
                    if index == place:
                        benign, false_alarms = benign + samples, false_alarms + samples - line[place]
                    else:
                        attacks, found = attacks + samples, found + samples - line[place]
        return cls(attacks, found, benign, false_alarms)

    @property
    def weakness(self) -> tuple[float, int, int]:
        """Lowest for the one that misses the largest share of its attacks."""
        return self.found / self.attacks if self.attacks else 1, self.found - self.attacks, -self.false_alarms


@cache
def _benign_place(classes: Sequence[str]) -> int | None:
    return None if (benign := benign_class(classes)) is None else classes.index(benign)
