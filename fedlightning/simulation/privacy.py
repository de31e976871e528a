"""Privacy in a simulation. The simulator sees all samples, so its exact scores are kept from the server."""

import json
import math
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from fedlightning.errors import UserError, require
from fedlightning.federation.backend import Delivery, Evaluation
from fedlightning.federation.host import Host
from fedlightning.federation.ledger import Ledger
from fedlightning.federation.messages import Evaluate, Train
from fedlightning.federation.plan import Plan
from fedlightning.federation.privacy import PrivacySettings
from fedlightning.models.metrics import Tally
from fedlightning.runs.folder import write_whole
from fedlightning.runs.formats import LEDGER_FORMAT, read_stored
from fedlightning.simulation.backend import SimulatedBackend
from fedlightning.simulation.faults import Faults
from fedlightning.simulation.ranks import gather
from fedlightning.strategies import ModelState, Update
from fedlightning.training import secret


class PrivateBackend(SimulatedBackend):
    """Hides single samples. Rank 0 stores the ledgers in `ledger_path` before any step that they pay for."""

    ledger_path: Path

    def __init__(self, host: Host, faults: Faults, settings: PrivacySettings) -> None:
        super().__init__(host, faults)
        self.settings = settings
        self.privacies = {n: client.privacy for n, client in enumerate(host.clients) if client.privacy}
        self.ledgers = {self.names[number]: privacy.ledger for number, privacy in self.privacies.items()}

    def expect(self, plan: Plan) -> None:
        """A client spreads its budget over the rounds for which it is drawn."""
        rounds = Counter(client for chosen in plan.clients for client in chosen)
        for number, privacy in self.privacies.items():
            privacy.rounds = rounds[number]

    @property
    def budget_is_spent(self) -> bool:
        return all(privacy.ledger.is_spent for privacy in self.privacies.values() if privacy.rounds)

    def spent(self) -> float:
        return max(ledger.spent() for ledger in self.ledgers.values())

    def evaluate(self, request: Evaluate, models: Mapping[int, ModelState]) -> Evaluation:
        nothing = Tally.of(torch.zeros(0, len(self.classes)), torch.zeros(0, dtype=torch.int64))
        return Evaluation.of(nothing, {}, self.classes)._replace(exact=super().evaluate(request, models))

    def before_training(self) -> None:
        if self.fabric.is_global_zero:
            write_whole(
                self.ledger_path, json.dumps({"format": LEDGER_FORMAT, "clients": self.state_dict()}, indent=1).encode()
            )
        gather(self.fabric, None)

    def state_dict(self) -> dict[str, Any]:
        return {name: ledger.state_dict() for name, ledger in self.ledgers.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, ledger in self.ledgers.items():
            ledger.load_state_dict(state[name])

    def read_ledgers(self, path: Path, has_trained: bool) -> None:
        require(
            path.exists() or not has_trained,
            f"{path} is gone, so the privacy that the run has spent is unknown. Restore it, or start a new run.",
        )
        try:
            if path.exists():
                self.load_state_dict(read_stored(path, LEDGER_FORMAT)["clients"])
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise UserError(f"{path} is damaged, or is another run's. Restore it, or start a new run.") from error


class ClientLevelBackend(PrivateBackend):
    """Hides whole clients (McMahan et al. 2018). It stands for an aggregator that the clients trust.

    The server asks all clients. A secret Poisson sample of them trains, and each gets to answer with the noisy mean.
    """

    def __init__(self, host: Host, faults: Faults, settings: PrivacySettings, participation: float) -> None:
        super().__init__(host, faults, settings)
        assert settings.epsilon
        self.participation, self.ledger = participation, Ledger(settings.epsilon, settings.delta)
        self.ledgers = {"all clients": self.ledger}

    def expect(self, plan: Plan) -> None:
        self.ledger.plan(self.participation, plan.rounds)

    @property
    def budget_is_spent(self) -> bool:
        return self.ledger.is_spent

    def train(self, requests: Mapping[int, Train]) -> Delivery:
        asked, start, bound = list(requests), next(iter(requests.values())).model, self.settings.clip_norm or 1.0
        if not self.ledger.take(1):
            return Delivery({})
        # All ranks go by the first one's secrets.
        secrets = secret.chosen(len(asked), self.participation), secret.normal(len(start.weights))
        drawn, noise = gather(self.fabric, secrets)[0]
        delivery = super().train({asked[place]: requests[asked[place]] for place in drawn.tolist()})
        total = noise.double() * self.ledger.account.noise_multiplier * bound
        for _, update in sorted(delivery.updates.items()):
            change = update.state.weights.double() - start.weights
            if math.isfinite(length := float(change.norm())):
                total += change * bound / max(length, bound)
        mean = start._replace(weights=(start.weights + total / (self.participation * len(asked))).to(start.weights))
        return Delivery({client: Update(mean, 1, {}, client=client) for client in asked}, hidden=delivery)
