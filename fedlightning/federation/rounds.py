"""The loop over the rounds, with its timings, history and callbacks."""

import logging
from collections.abc import Sequence
from time import perf_counter

from fedlightning.errors import require
from fedlightning.federation.backend import Evaluation
from fedlightning.federation.progress import Callback, Progress, RoundReport
from fedlightning.federation.server import RoundResult, Server
from fedlightning.strategies.state import restore_state
from fedlightning.training import heartbeat

log = logging.getLogger(__name__)


def run_rounds(server: Server, progress: Progress, callbacks: Sequence[Callback]) -> None:
    """Train the rounds that remain."""
    restore_state(server.strategy, progress.state.strategy)
    validating = "train" if server.backend.sends_ahead else "evaluate"  # the clients then also train, which is longer
    announce(callbacks, progress, "on_fit_start", server.plan, progress)
    with progress.timing(validating):
        validation = server.validate(progress.state)
    if progress.round == 0:
        with progress.timing("train"):
            announce(callbacks, progress, "on_round_end", progress, RoundReport(validation.exact or validation))

    while not server.is_over(progress.state):
        if server.backend.budget_is_spent:
            log.warning("The privacy budget is spent, so training stops after round %d.", progress.round)
            require(progress.best_round > 0, "No round was finished within the privacy budget. Start a new run.")
            break
        heartbeat.mark("assigning the clients' work", round_number=progress.round + 1)
        with progress.timing("train"):
            state, result = server.train_round(progress.state, validation.clients)
        with progress.timing(validating):
            validation = server.validate(state)
        progress.state = state
        report = _report(server, progress, result, validation.exact or validation)
        if report.updates:
            progress.state = server.keep_if_best(state, validation)
        progress.steps += sum(update.steps for update in (result.delivery.hidden or result.delivery).updates.values())
        progress.history.append(report.as_history(progress.round))
        with progress.timing("train"):
            announce(callbacks, progress, "on_round_end", progress, report)

    heartbeat.mark("finishing", round_number=0)
    require(
        progress.best_round > 0,
        "No round had a finite update. Lower local.learning_rate or, if clients drop out, faults.dropout.",
    )


def announce(callbacks: Sequence[Callback], progress: Progress, hook: str, *arguments: object) -> None:
    started = perf_counter()
    for callback in callbacks:
        heartbeat.mark(f"calling the callbacks' {hook}")
        getattr(callback, hook)(*arguments)
    progress.logging_seconds += perf_counter() - started


def _report(server: Server, progress: Progress, result: RoundResult, validation: Evaluation) -> RoundReport:
    names, chosen, arrived = server.backend.names, server.plan.clients[progress.round - 1], result.delivery.updates
    aggregated = {names[client]: update for client, update in result.aggregated.items()}
    size = server.strategy.message_bytes(progress.state.current)
    moved = result.delivery.hidden or result.delivery
    return RoundReport(
        validation,
        {name: update for name, update in aggregated.items() if update.samples},
        {figure: dict(zip(aggregated, values, strict=True)) for figure, values in result.figures.items()},
        left_out=[names[client] for client in sorted(arrived) if client not in result.aggregated],
        devices=result.delivery.devices,
        dropped=[names[client] for client in chosen if client not in arrived and client not in result.aggregated],
        stragglers=[names[client] for client in result.delivery.stragglers],
        bytes_down=size * len(moved.updates if result.delivery.hidden else chosen),
        bytes_up=sum(moved.compressed_bytes.get(client, size) for client in moved.updates),
    )
