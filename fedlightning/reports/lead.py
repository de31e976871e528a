"""The top of a page: its heading, a run's result in sentences, and what was run on which data."""

from collections.abc import Iterator

from fedlightning.display import UNSENT_SCORES, best_validation, listed, privacy_statement
from fedlightning.reports.alarms import Alarms
from fedlightning.reports.details import weakest_client
from fedlightning.reports.formats import percent
from fedlightning.reports.results import Metrics, Results, Row, at, client_mean
from fedlightning.reports.settings import Settings, class_name, data_name, file_name, model_name

_CHOSEN_BY = {
    "client_balanced_accuracy": "highest mean of the clients' balanced accuracies",
    "client_f1": "highest mean of the clients' F1",
    "accuracy": "highest accuracy",
    "f1": "highest F1",
    "benign_error": "lowest threshold on the benign samples' error",
}
_CONTROLS = {
    "control.alone": "The client {} trains alone.",
    "control.unseen_client": "The client {} is left out of training, and its samples are the test set.",
    "control.unseen_attack": "The attack {} is left out of training, and tested.",
}


def heading(results: Results) -> str:
    return f"{model_name(results.config)} on {_data_name(results)}" if results.kind == "run" else results.title


def result_sentences(row: Row, settings: Settings) -> list[str]:
    """Of a single run. The first is the answer."""
    metrics = row.all_runs[0]
    test, model = metrics["test"], model_name(settings)
    if not test["samples"]:
        return [f"{model} has no score, as there are no test samples."]
    best = metrics["best_round"]
    model += f", as of round {best:,} of {metrics['rounds']:,}," if best else ", a reference model,"
    whose, samples = "this site's " if "site" in metrics else "", _count(test["samples"], f"test {_noun(metrics)}")
    answer = f"{model} classifies {percent(test['accuracy'])} of {whose}{samples} rightly."
    alarms = _alarms(Alarms.of([test]), _noun(metrics))
    return [" ".join([answer, *alarms]), *_weakest_class(metrics), *_weakest_client(row), *_against_others(metrics)]


def facts(results: Results) -> dict[str, str]:
    settings, runs = results.config, [metrics for row in results.rows for metrics in row.all_runs]
    if results.kind == "run":
        found = {
            "Model": _training(settings, runs[0]),
            "Data": _data(results, runs[0]),
            "Round": _choice(settings, runs[0]),
        }
        found["Sites"] = _view_of_sites(runs[0])
        found["Run"] = f"{results.title}, seed {settings['seed']}"
    else:
        seeds = sorted({seed for row in results.rows for seed in row.runs})
        found = {"Base" if results.kind == "study" else "First run": _training(settings, {})}
        at_base = (row for row in results.rows if row.runs and (row.changes == "" or results.search))
        of_base = next((row.all_runs[0] for row in at_base), {})
        found["Data"] = "" if results.mismatches else _data(results, of_base)
        found["Seeds"] = listed(seeds, 10)
    return {name: text for name, text in found.items() if text}


def privacy_warnings(results: Results) -> list[str]:
    most = "" if results.kind == "run" else "Of the private runs, the one that spent most. "
    return [f"{most}{privacy_statement(privacy)} {UNSENT_SCORES}" for privacy in results.privacy]


def time_warnings(results: Results) -> list[str]:
    """What each split in time order has left out. Of several seeds, the first speaks."""
    labels: dict[str, list[str]] = {}
    for row in results.rows:
        if row.runs and (notes := at("dataset", "time_notes")(row.all_runs[0])):
            labels.setdefault(" ".join(notes), []).append(row.label)
    if results.kind == "run":
        return list(labels)
    return [f"In {listed([f'“{name}”' for name in names], 3)}: {notes}" for notes, names in labels.items()]


def identical_warnings(results: Results) -> list[str]:
    return [
        f"The rows {' and '.join(map(repr, labels))} have identical results on every seed. "
        "The settings in which they differ had no effect."
        for labels in results.identical_rows
    ]


def _alarms(alarms: Alarms, noun: str) -> Iterator[str]:
    false = f"{_count(alarms.false_alarms, 'false alarm')} on {_count(alarms.benign, f'benign {noun}')}"
    found = f"{alarms.found:,} of {_count(alarms.attacks, f'attack {noun}')}"
    if alarms.attacks and alarms.benign:
        yield f"It finds {found}, with {false}."
    elif alarms.attacks:
        yield f"It finds {found}. No test {noun} is benign, so its false alarms are unknown."
    elif alarms.benign:
        yield f"It raises {false}. The test data hold no attack, so a model that never alerts would score as well."


def _weakest_class(metrics: Metrics) -> Iterator[str]:
    """Or the weakest attack type, where the classes are benign and attack."""
    noun, classes = "class", metrics["test"]["classes"].items()
    kinds = {name: (scores["recall"], scores["support"]) for name, scores in classes if scores["support"]}
    if len(labels := metrics.get("labels", {})) > len(kinds):
        noun, kinds = "label", {name: (each["accuracy"], each["samples"]) for name, each in labels.items()}
    name = min(kinds, key=lambda name: (kinds[name][0], -kinds[name][1]))
    recall, support = kinds[name]
    if len(kinds) > 2 and recall < 1:
        yield f"The weakest {noun} is {name}, with {round(recall * support):,} of {support:,} right."


def _weakest_client(row: Row) -> Iterator[str]:
    attacked = [alarms for alarms in row.client_alarms.values() if alarms.attacks]
    if len(attacked) > 1 and (weakest := weakest_client(row)) and weakest[1].found < weakest[1].attacks:
        name, alarms = weakest
        yield f"The weakest client is {name}, which finds {alarms.found:,} of its {_count(alarms.attacks, 'attack')}."
        if (poor := sum(2 * alarms.found < alarms.attacks for alarms in attacked)) > 1:
            yield f"Of {len(attacked):,} clients with attacks, {poor:,} find less than half."


def _against_others(metrics: Metrics) -> Iterator[str]:
    own, shared = (client_mean("accuracy", key)(metrics) for key in ("clients", "clients_global"))
    if own is not None and shared is not None:
        yield (
            f"The clients use their own models, whose mean accuracy on their own test samples is {percent(own)}. "
            f"The global model, whose scores lead this page, has {percent(shared)} there."
        )
    if own is not None and (alone := metrics.get("training_alone", {}).get("accuracy")) is not None:
        yield (
            f"On its own test samples, this site scores {percent(own)} with the federation, "
            f"and {percent(alone)} trained alone."
        )


def _training(settings: Settings, metrics: Metrics) -> str:
    model = model_name(settings)
    if settings.get("reference"):
        parts = [f"{model}, fitted by scikit-learn to all clients' samples pooled, without a federation."]
    elif settings.get("control.pooled"):
        parts = [f"{model}, trained on all clients' samples pooled."]
    else:
        clients = metrics.get("dataset", {}).get("clients") or len(metrics.get("clients", ()))
        among = f" by {_count(clients, 'client')}" if clients else ""
        if "sites" in metrics:
            masked = "with" if metrics.get("secure_aggregation") else "without"
            among = f" by {_count(len(metrics['sites']), 'site')}, {masked} secure aggregation"
        parts = [f"{model}, trained under {class_name(settings, 'strategy')}{among}."]
    parts += [text.format(settings[key]) for key, text in _CONTROLS.items() if settings.get(key) is not None]
    if settings.get("split.benign_only"):
        parts.append("It learns from benign samples alone.")
    if metrics.get("bad_clients"):
        parts.append(f"Simulated bad clients: {listed(metrics['bad_clients'])}.")
    return " ".join(parts)


def _data_name(results: Results) -> str:
    metrics = next((metrics for row in results.rows for metrics in row.all_runs), {})
    if "sites" in metrics and "site" not in metrics:
        return f"the {'simulated ' if results.simulated else ''}data of {listed(metrics['sites'], 3)}"
    return data_name(results.config, results.simulated)


def _data(results: Results, metrics: Metrics) -> str:
    settings, text = results.config, _data_name(results).removeprefix("the data of ")
    if "site" in metrics:
        text += f", at the site {metrics['site']}"
    if settings.get("data.test_path"):
        text += f", tested on {file_name(settings['data.test_path'])}"
    if metrics:
        dataset, test = metrics.get("dataset"), metrics["test"]
        text += f": {dataset['train']:,} training, {dataset['validation']:,} validation and " if dataset else ": "
        text += _count(test["samples"], f"test {_noun(metrics)}")
        text += f", in {len(test['classes'])} classes" if "classes" in test else ""
    text += "."
    if "time" in settings.get("split.by", ""):
        text += " The split is in time order."
    if settings.get("partition") and "sites" not in metrics:
        text += f" Clients are made by the partitioner {class_name(settings, 'partition')}."
    return text


def _view_of_sites(metrics: Metrics) -> str:
    if "site" in metrics:
        return "All test scores here are on this site's samples. The curves by round are the whole federation's."
    if metrics.get("secure_aggregation"):
        return "The coordinator sees no single site's scores or weight. Each site's page has its scores and its audit."
    return "The audit needs the samples, so each site's page has its own." if "sites" in metrics else ""


def _choice(settings: Settings, metrics: Metrics) -> str:
    best, rounds = metrics["best_round"], metrics["rounds"]
    if not best:
        return ""
    if settings.get("privacy.epsilon") and best == rounds:
        return f"{best:,}, the last, as private clients send no scores to choose by."
    if not best_validation(metrics) and best == rounds:
        return f"{best:,}, the last, as there are no validation scores to choose by."
    score = _CHOSEN_BY.get(settings["best_by"], settings["best_by"])
    return f"{best:,} of {rounds:,}, chosen for the {score} in validation."


def _noun(metrics: Metrics) -> str:
    return {"rows": "row", "windows": "window"}.get(at("dataset", "kind")(metrics), "sample")


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
