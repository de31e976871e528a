"""From a study to its rows, and the arms that fill them. An arm is one config, run once for each seed."""

import hashlib
import json
import logging
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from fedlightning.config.files import flatten
from fedlightning.config.reading import resolve_config
from fedlightning.config.settings import Config
from fedlightning.datamodules.clients import Clients
from fedlightning.dataset import SIMULATED_LABELS, benign_class
from fedlightning.errors import UserError
from fedlightning.studies.effects import Candidate, require_effects, require_searchable, require_used
from fedlightning.studies.search import drawn, grid, require_same_validation
from fedlightning.studies.study import EACH, Settings, Study

log = logging.getLogger(__name__)

_SLUG_LENGTH = 60
# By strategy, the defaults of release 0.1.0 that have changed since. A study that began with them goes on with them.
_EARLIER_DEFAULTS = {name: {"strategy.server_learning_rate": 0.1} for name in ("FedAdagrad", "FedAdam", "FedYogi")}


@dataclass
class Arms:
    """Rows that resolve to the same config share an arm.

    Attributes:
        base: The resolved base config.
        begun: The folder names of the arms that the study folder already lists.
        folders: Each arm's folder name and settings, by a digest of how it differs from the base.
    """

    base: dict[str, Any]
    path: Path
    allow_import: Sequence[str]
    begun: Collection[str] = ()
    folders: dict[str, tuple[str, Settings]] = field(default_factory=dict)
    _resolved: dict[str, tuple[Config, dict[str, Any]]] = field(default_factory=dict)

    def rows(self, study: Study) -> list[dict[str, Any]]:
        """The rows as `study.json` stores them. Every arm's settings are checked on the way."""
        if study.search in ("grid", "random"):
            return self._trials(study)
        rows = []
        compared: dict[tuple[str, ...], dict[str, Candidate]] = defaultdict(dict)
        for factor, value, varied in self._settings(study):
            for method, method_settings in study.methods.items():
                settings = method_settings | varied
                name = f"{method} {factor} {value}" if factor else method
                with _in_row(name):
                    parts = self._added_parts(name, settings)
                    at_base = bool(factor) and self._digest(settings) == self._digest(method_settings)
                candidate = self._candidate(settings)
                if factor and len(study.vary[factor]) == 1:  # there is no other value to compare with
                    require_used(f"row {name!r}", candidate, self._candidate(method_settings))
                compared["values", factor, method][name] = compared["methods", factor, str(value)][name] = candidate
                rows.append({"method": method, "factor": factor, "value": str(value), "base": at_base, "parts": parts})
        for group in compared.values():
            require_effects(group)
        return self._distinct(rows) if study.search else rows

    def any_private(self) -> bool:
        return any(self._resolve(settings)[0].privacy.epsilon for _, settings in self.folders.values())

    def _trials(self, study: Study) -> list[dict[str, Any]]:
        """The rows of a grid or a random search. Each method tries the same values."""
        rows, seed = [], self._resolve({})[0].seed
        trials = list(grid(study.vary) if study.search == "grid" else drawn(study.vary, study.trials or 0, seed))
        for method, method_settings in study.methods.items():
            candidates = []
            for values, varied in trials:
                words = ", ".join(f"{key} = {value}" for key, value in values.items())
                with _in_row(f"{method}, {words}"):
                    parts = self._added_parts(" ".join([method, *values.values()]), method_settings | varied)
                candidates.append(self._candidate(method_settings | varied))
                row = {"method": method, "factor": "trial", "value": words, "base": False, "parts": parts}
                rows.append(row | {"values": values})
            require_searchable(method, candidates)
        return self._distinct(rows)

    def _distinct(self, rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """A search's rows, without those that repeat an arm of their method. All must validate on the same samples."""
        configs = {folder: flatten(self._resolve(settings)[1]) for folder, settings in self.folders.values()}
        distinct: dict[tuple[str, str], dict[str, Any]] = {}
        firsts: dict[str, dict[str, Any]] = {}
        for row in rows:
            folder = row["parts"][0]["folder"]
            require_same_validation(firsts.setdefault(row["method"], configs[folder]), configs[folder])
            values = {} if row["base"] else {row["factor"]: row["value"]}
            distinct.setdefault((row["method"], folder), {"values": values} | row)
        return list(distinct.values())

    def _added_parts(self, name: str, settings: Settings) -> list[dict[str, Any]]:
        return [
            {"folder": self._add(f"{name} {client or ''}", settings | alone), "alone": client}
            for client, alone in self._parts(settings)
        ]

    def _settings(self, study: Study) -> Iterator[tuple[str, Any, Settings]]:
        for factor, values in (study.vary or {"": {"": {}}}).items():
            if values == EACH:
                counts = self._clients({}).label_counts()
                others = (benign_class(counts.columns.tolist()), *SIMULATED_LABELS)
                attacks = [label for label in counts if label not in others and counts[label].any()]
                values = self._training_clients({}) if factor.endswith("client") else attacks
            named = values.items() if isinstance(values, dict) else ((value, {factor: value}) for value in values)
            yield from ((factor, value, settings) for value, settings in named)

    def _parts(self, settings: Settings) -> list[tuple[str | None, Settings]]:
        if settings.get("control.alone") != EACH:
            return [(None, {})]
        return [(name, {"control.alone": name}) for name in self._training_clients(settings | {"control.alone": None})]

    def _training_clients(self, settings: Settings) -> list[str]:
        return self._clients(settings).split_counts().query("train > 0").index.tolist()

    def _clients(self, settings: Settings) -> Clients:
        config = self._resolve(settings)[0]
        return config.deal(config.data.load(config.seed))

    def _candidate(self, settings: Settings) -> Candidate:
        config, resolved = self._resolve(settings)
        return Candidate(config, flatten(resolved), cache(lambda: config.data.load(config.seed)))

    def _add(self, name: str, settings: Settings) -> str:
        slug = "-".join(re.findall(r"[a-z0-9_]+", name.lower()))[:_SLUG_LENGTH]

        def folder(settings: Settings) -> str:
            return f"{slug}-{self._digest(settings)}".lstrip("-")

        earlier = _EARLIER_DEFAULTS.get(flatten(self._resolve(settings)[1])["strategy"]) if self.begun else None
        if earlier and folder(settings) not in self.begun and folder(earlier | settings) in self.begun:
            log.info("The row %r goes on with the defaults that it began with: %s.", name.strip(), earlier)
            settings = earlier | settings
        return self.folders.setdefault(self._digest(settings), (folder(settings), settings))[0]

    def _digest(self, settings: Settings) -> str:
        base, arm = flatten(self.base), flatten(self._resolve(settings)[1])
        changes = {key: value for key, value in arm.items() if key not in base or base[key] != value}
        return hashlib.sha256(json.dumps(changes, sort_keys=True, default=str).encode()).hexdigest()[:8]

    def _resolve(self, settings: Settings) -> tuple[Config, dict[str, Any]]:
        if (key := repr(settings)) not in self._resolved:
            self._resolved[key] = resolve_config(self.base, settings, self.allow_import, self.path)
        return self._resolved[key]


@contextmanager
def _in_row(name: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"In the study's row {name!r}: {error}") from error
