"""Your own captures, labelled and given to clients by a sites file."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from pathlib import Path

from fedlightning.dataset import BENIGN, BENIGN_NAMES, Dataset, Names, Source, benign_class
from fedlightning.errors import UserError, require
from fedlightning.synthetic.mixing import SIMULATOR, mixed_windows
from fedlightning.traffic.capture.inspection import inspect, render_text
from fedlightning.traffic.windows.extract import Caps, Capture, WindowSettings, extract, missed_rules
from fedlightning.traffic.windows.rules import IGNORE
from fedlightning.traffic.windows.sites_file import EXAMPLE, Entry, read_sites_file

CAPTURES_SHOWN = 3
MAX_EPISODES = 100_000
SIMILARITY = 0.8


@dataclass
class SitesFile(Source):
    """Flow windows from the captures that a sites file lists.

    Args:
        path: The sites file: YAML that gives each client its capture files and labelling rules.
        window: How flows are cut into windows.
        caps: The most windows that are sampled from one capture.
        simulated_episodes: For each client, so many slots of simulated floods and harmless traffic, mixed into its
            benign captures. They train and validate, and are never tested.
        attack_types: Give each attack type a class of its own, in place of the one class `attack`.
        simulator: The edition of the simulated episodes. Runs that began with 1 keep it; it gives more false alarms.
    """

    path: str | None = None
    window: WindowSettings = field(default_factory=WindowSettings)
    caps: Caps = field(default_factory=Caps)
    simulated_episodes: int = 0
    attack_types: bool = False
    simulator: int = SIMULATOR

    def load(self, seed: int) -> Dataset:
        entries = self.entries()
        dataset = Dataset.concatenate([self._load_entry(entry, seed) for entry in entries])
        for code, client in enumerate(dataset.client.names):
            if code not in dataset.client.codes:
                files = [_holdings(entry) for entry in entries if entry.client == client]
                raise UserError(
                    f"{self.path}: client {client!r} has no windows, as all its packets are skipped or ignored. "
                    f"Correct its labels, or remove it. Its captures hold:\n\n" + "\n\n".join(files)
                )
        doubts = (f"{self.path}: {doubt}" for doubt in _doubts(entries, dataset.label.names))
        dataset = replace(dataset, warnings=(*dataset.warnings, *doubts))
        return dataset.with_attack_types() if self.attack_types else dataset

    def additions(self, seed: int, backgrounds: bool = True) -> Dataset | None:
        """Without `backgrounds`, nothing in them comes from the captures."""
        count = self.simulated_episodes
        require(0 <= count <= MAX_EPISODES, f"data.simulated_episodes is {count}; give 0 to {MAX_EPISODES:,}.")
        require(1 <= self.simulator <= SIMULATOR, f"data.simulator is {self.simulator}; give 1 to {SIMULATOR}.")
        if not count:
            return None
        sites: dict[str, list[Capture]] = {}
        for entry in self.entries():
            sites.setdefault(entry.client, []).extend(entry.captures if backgrounds else ())
        added = Dataset.concatenate(
            [mixed_windows(*site, self.window, count, seed, self.simulator) for site in sites.items()]
        )
        return added.with_attack_types() if self.attack_types else added

    def captures(self) -> list[Capture]:
        return [capture for entry in self.entries() for capture in entry.captures]

    def entries(self) -> list[Entry]:
        if not self.path:
            raise UserError(f"Give --data.path a sites file, which lists each client's captures:\n{EXAMPLE}")
        return read_sites_file(Path(self.path).expanduser(), self.only_client)

    def _load_entry(self, entry: Entry, seed: int) -> Dataset:
        parts = [extract(capture, self.window, self.caps, seed) for capture in entry.captures]
        # A glob's files share the rules, and an attack may be in only one of them.
        if missed := set.intersection(*map(missed_rules, entry.captures, parts)):
            index = min(missed)
            shadowed = ", or only packets that an earlier rule takes" if index else ""
            raise UserError(
                f"{self.path}, line {entry.rule_lines[index]}: the rule ({entry.captures[0].rules[index]}) matches "
                f"no packet{shadowed}. Correct or remove it. The entry holds:\n\n{_holdings(entry)}"
            )
        dataset = Dataset.concatenate(parts)
        return replace(dataset, client=Names.repeat(entry.client, len(dataset)))


def _holdings(entry: Entry) -> str:
    summaries = [inspect(capture.files, rotated=True)[0] for capture in entry.captures[:CAPTURES_SHOWN]]
    more = len(entry.captures) - len(summaries)
    return render_text(summaries) + (f"\n\n`inspect` shows the other {more}." if more else "")


def _doubts(entries: list[Entry], labels: tuple[str, ...]) -> Iterator[str]:
    """What is legal in a sites file but seldom meant."""
    for label in labels:
        misspelt = get_close_matches(label.lower(), (*BENIGN_NAMES, IGNORE), cutoff=SIMILARITY)
        if label != BENIGN and (misspelt or benign_class([label])):
            yield f"the label {label!r} counts as an attack type. Only `{BENIGN}` and `{IGNORE}` do not."
    owners: dict[Path, str] = {}
    for entry in entries:
        for capture in entry.captures:
            for owner in sorted({owners.setdefault(file.resolve(), entry.client) for file in capture.files}):
                if owner != entry.client:
                    yield f"clients {owner!r} and {entry.client!r} both read {capture.name}."
