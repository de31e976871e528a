"""Who won among rows that compare, in words."""

from dataclasses import replace
from statistics import fmean

from fedlightning.display import listed
from fedlightning.reports.joining import joining_sentence
from fedlightning.reports.results import (
    MEAN_OVER_ALL,
    Measure,
    Results,
    Row,
    at,
    paired_difference,
    tested_alike,
    validation_f1,
)

_ACCURACY, _F1 = at("test", "accuracy"), at("test", "f1")


def verdicts(results: Results) -> list[tuple[str, str]]:
    """A sentence or three for each group of rows, with the group's name."""
    if results.search:
        tested = [
            f"{row.label} has a test accuracy of {_accuracy(row)}." for row in results.rows if row.spread(_ACCURACY)
        ]
        return [("", " ".join([results.search.sentence, *tested]))]
    by_value = results.kind == "study" and len({row.method for row in results.rows}) == 1
    groups = results.groups
    if results.kind == "study" and not by_value:  # the group's name says the rest of a label
        groups = {name: [replace(row, label=row.method) for row in rows] for name, rows in groups.items()}
    federations = {row.method for row in results.rows if row.federated}
    means_first = sorted(groups, key=lambda name: groups[name][0].value != MEAN_OVER_ALL)
    found = [(name, _verdict(groups[name], by_value, federations)) for name in means_first]
    return [("Joining", sentence), *found] if (sentence := joining_sentence(results)) else found


def _verdict(group: list[Row], by_value: bool, federations: set[str]) -> str:
    """A setting's values are ranked by validation, since the reader may go on to use the best."""
    rows = [row for row in group if row.spread(_ACCURACY)]
    if not rows:
        return "No run has a test score yet."
    waiting = [row.label for row in group if not row.runs]
    unfinished = f" Not compared, for want of a finished run: {listed(waiting)}." if waiting else ""
    if len(rows) == 1:
        return f"{rows[0].label} has a test accuracy of {_accuracy(rows[0])}.{unfinished}"
    if not _tested_alike(rows):
        first, *_, last = _ranked(rows, _ACCURACY)
        return (
            "These rows are tested on different samples, so none wins. The test accuracy runs from "
            f"{_accuracy(last)} ({last.label}) to {_accuracy(first)} ({first.label}).{unfinished}"
        )
    if by_value and all(row.spread(validation_f1) for row in rows):
        leader, text = _contest(rows, validation_f1, "validation F1")
        return f"{text} The test accuracy of {leader.label} is {_accuracy(leader)}.{unfinished}"
    leader, text = _contest(rows, _ACCURACY, "test accuracy")
    if all(row.spread(_F1) for row in rows) and (by_f1 := _ranked([leader, *rows], _F1)[0]) is not leader:
        text += f" By F1, {by_f1.label} is ahead: {_figures(by_f1, leader, _F1)}."
    if leader.method not in federations and len(federated := [row for row in rows if row.method in federations]) > 1:
        text += f" Among the federations: {_contest(federated, _ACCURACY, 'test accuracy')[1]}"
    return text + unfinished


def _contest(rows: list[Row], measure: Measure, score: str) -> tuple[Row, str]:
    """The leader wins if its paired 95% interval against every other row lies above zero."""

    def beats(row: Row, other: Row) -> bool:
        gap = paired_difference(row, other, measure)
        return gap is not None and gap.low is not None and gap.low > 0

    ranked = _ranked(rows, measure)
    # In an unfinished study, two rows may share more seeds than those by which all are ranked.
    leader = next((row for row in ranked if not any(beats(other, row) for other in ranked)), ranked[0])
    others = [row for row in ranked if row is not leader]
    close, beaten = [row for row in others if not beats(leader, row)], [row for row in others if beats(leader, row)]
    rival = (close or beaten)[0]
    gap, figures = paired_difference(leader, rival, measure), f"{score} {_figures(leader, rival, measure)}"
    if gap is None:
        text = f"{leader.label} and {rival.label} share no seed, and so no split: {figures}, which may be chance."
    elif gap.low is None:
        standing = "is ahead of" if gap.mean > 0 else "is behind" if gap.mean else "is level with"
        text = f"{leader.label} {standing} {rival.label}: {figures}. That rests on 1 pair of runs"
        text += ", and one seed cannot tell it from chance." if gap.mean else "."
    else:
        pairs = len(_shared_seeds([leader, rival], measure))
        outcome = f"The seeds cannot tell {leader.label} from {_names(close)}" if close else f"{leader.label} wins"
        text = (
            f"{outcome}: {figures} for {rival.label}, a difference of {gap.mean:+.4f} "
            f"(95% interval {gap.low:+.4f} to {gap.high:+.4f}, from {pairs} pairs of runs)."
        )
    return leader, text + (f" {leader.label} does beat {_names(beaten)}." if close and beaten else "")


def _shared_seeds(rows: list[Row], measure: Measure) -> set[int]:
    return set.intersection(*(set(row.by_seed(measure)) for row in rows))


def _means(rows: list[Row], measure: Measure) -> list[float]:
    """Over the seeds that all have, if there are any."""
    shared = _shared_seeds(rows, measure)
    return [fmean(v for seed, v in row.by_seed(measure).items() if seed in shared or not shared) for row in rows]


def _figures(row: Row, other: Row, measure: Measure) -> str:
    return "{:.4f} against {:.4f}".format(*_means([row, other], measure))


def _names(rows: list[Row]) -> str:
    names = [f"“{row.label}”" if "," in row.label or " and " in row.label else row.label for row in rows]
    return " and ".join(names) if len(names) == 2 else listed(names, 3)


def _ranked(rows: list[Row], measure: Measure) -> list[Row]:
    """From the best down."""
    return [row for _, row in sorted(zip(_means(rows, measure), rows, strict=True), key=lambda each: -each[0])]


def _tested_alike(rows: list[Row]) -> bool:
    seeds = {seed for row in rows for seed in row.runs}
    return all(tested_alike([row.runs[seed][0] for row in rows if seed in row.runs]) for seed in seeds)


def _accuracy(row: Row) -> str:
    return f"{fmean(row.by_seed(_ACCURACY).values()):.4f}"
