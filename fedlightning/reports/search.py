"""A search's trials, ranked by validation. No test score is read here."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any, NamedTuple

from fedlightning.display import CHOOSABLE_SCORES, best_validation

SEARCH_KINDS = {"grid": "Grid search", "random": "Random search", "one_at_a_time": "Search of one setting at a time"}
Runs = Mapping[int, Sequence[dict[str, Any]]]  # each seed's metrics


class Trial(NamedTuple):
    """A method at one choice of values.

    Attributes:
        row: Its place among the study's rows.
        scores: The validation score of each seed that has one.
        loss: The mean validation loss, which breaks a tie.
        state: `done`, `failed`, `not finished`, or `no score` if validation cannot give the score.
    """

    row: int
    method: str
    values: dict[str, str]
    scores: list[float]
    loss: float
    state: str

    @property
    def in_words(self) -> str:
        return ", ".join(f"{key} = {value}" for key, value in self.values.items()) or "the base config"


class Winner(NamedTuple):
    """A method's best trial, by its place among the study's rows. None while the search goes on, or if all failed."""

    method: str
    label: str
    row: int | None


@dataclass(frozen=True)
class Search:
    """`trials` are in the order of the methods, and each method's from the best down."""

    kind: str
    by: str
    trials: list[Trial]

    @classmethod
    def of(cls, study: dict[str, Any], runs: Sequence[Runs]) -> "Search":
        """From what `study.json` holds, and each of its rows' runs."""
        by, trials = study["search"]["by"], []
        for place, (row, by_seed) in enumerate(zip(study["rows"], runs, strict=True)):
            scores, losses = _validation(by_seed, by), _validation(by_seed, "loss")
            absent = [seed for seed in study["seeds"] if seed not in by_seed]
            names = (f"runs/{part['folder']}/seed_{seed}" for part in row["parts"] for seed in absent)
            state = "not finished" if absent else "done" if len(scores) == len(by_seed) else "no score"
            state = "failed" if any(name in study["failed"] for name in names) else state
            trials.append(Trial(place, row["method"], row["values"], scores, fmean(losses or [0]), state))
        methods, sign = list(dict.fromkeys(trial.method for trial in trials)), 1 if by == "loss" else -1
        trials.sort(key=lambda t: (methods.index(t.method), t.state != "done", sign * fmean(t.scores or [0]), t.loss))
        return cls(study["search"]["kind"], by, trials)

    @property
    def unfinished(self) -> int:
        return sum(trial.state == "not finished" for trial in self.trials)

    @property
    def best(self) -> dict[str, Trial | None]:
        """Each method's winner. None is named before all trials have ended, as each new leader would show its test."""
        leaders: dict[str, Trial | None] = {}
        for trial in self.trials:
            leaders.setdefault(trial.method, trial if trial.state == "done" and not self.unfinished else None)
        return leaders

    @property
    def winners(self) -> list[Winner]:
        return [
            Winner(method, f"{method} (winner)", trial.row) if trial else Winner(method, method, None)
            for method, trial in self.best.items()
        ]

    @property
    def title(self) -> str:
        return f"{SEARCH_KINDS[self.kind]}, by validation {CHOOSABLE_SCORES[self.by]}"

    @property
    def note(self) -> str:
        return (
            "The best round's score on the clients' validation samples pooled: its mean and standard deviation over "
            "the seeds. The lower validation loss breaks a tie. A winner's score here flatters it, as it was chosen "
            "for it. Only a winner's test scores are given."
        ) + (" A dash is the base config's value." if self.kind == "one_at_a_time" else "")

    @property
    def sentence(self) -> str:
        score = f"validation {CHOOSABLE_SCORES[self.by]}"
        if self.unfinished:
            return (
                f"{self.unfinished:,} of the search's {len(self.trials):,} trials have not finished, so there is no "
                "winner yet, and no test score."
            )
        parts = []
        for method, best in self.best.items():
            own = [trial for trial in self.trials if trial.method == method]
            if best:
                found = f"{best.in_words} wins, with a {score} of {fmean(best.scores):.4f}"
                parts.append(f"Of {len(own):,} trial(s) of {method}, {found}.")
            else:
                parts.append(f"No trial of {method} has a {score} on every seed, so none wins.")
        return " ".join(parts)

    def rows(self) -> list[dict[str, Any]]:
        """A table's rows: each trial's values and validation score."""
        best, rows = self.best, []
        keys = dict.fromkeys(key for trial in sorted(self.trials) for key in trial.values)
        for trial in self.trials:
            scores, outcome = trial.scores, "winner" if trial == best[trial.method] else trial.state
            rows.append(
                {"": trial.method}
                | {key: trial.values.get(key) for key in keys}
                | {
                    f"validation {CHOOSABLE_SCORES[self.by]}": fmean(scores) if scores else None,
                    "deviation": stdev(scores) if len(scores) > 1 else None,
                    "outcome": "" if outcome == "done" else outcome,
                }
            )
        return rows


def _validation(runs: Runs, key: str) -> list[float]:
    """For each seed that has the score, its mean over that seed's runs."""
    by_seed = ([best_validation(metrics).get(key) for metrics in parts] for parts in runs.values())
    defined = ([score for score in scores if score is not None] for scores in by_seed)
    return [fmean(scores) for scores in defined if scores]
