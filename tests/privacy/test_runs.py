import json
import math
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
import yaml
from scipy import stats

import fedlightning
from fedlightning.callbacks import Callback
from fedlightning.config.reading import load_config
from fedlightning.datamodules.splits import SplitSettings, independent_split
from fedlightning.dataset import Feature, Names, Source, Split
from fedlightning.errors import RunFailed, UserError
from fedlightning.federation.agreement import agree
from fedlightning.federation.messages import Describe, Evaluate, Summarise, SummariseEncoded, to_bytes
from fedlightning.models import Classifier
from fedlightning.runs.export import export
from fedlightning.simulation.run import Simulation, simulated_backend
from fedlightning.strategies import FedAvg
from fedlightning.training import secret
from fedlightning.training.step import read_state
from tests.detection.traffic import polling, spoofed, write
from tests.samples import make_dataset, write_table, write_window_folders

QUICK = {"privacy.epsilon": 2, "rounds": 3, "local.epochs": 1, "participation": 1, "devices": 1, "compile": False}
QUICK |= {"local.batch_size": 1000}  # all clients then share one answer of the accountant


@pytest.fixture(scope="module")
def windows(tmp_path_factory):
    return {"data.path": str(write_window_folders(tmp_path_factory.mktemp("windows"), sizes=(230, 140)))} | QUICK


def ledgers(run):
    return [runs["run"] for runs in json.loads((run / "ledger.json").read_text())["clients"].values()]


def test_the_server_gets_no_exact_figure_and_no_seed_repeats_a_run(windows, tmp_path):
    seen = []

    class Spy(FedAvg):
        def aggregate(self, current, previous, updates):
            seen.extend(updates)
            return super().aggregate(current, previous, updates)

    run = fedlightning.fit("feddynst_flad", windows, strategy=Spy(), out=tmp_path / "a")
    assert run["privacy"] == {"epsilon": pytest.approx(1.99, abs=0.01), "delta": 1e-5, "unit": "window", "budget": 2}
    assert run["best_round"] == 3 and run["history"][0]["validation"]["accuracy"] > 0
    assert [update.samples for update in seen] == [
        sum(np.clip(each["counts"], 1, None)) for each in ledgers(run.path)
    ] * 3
    assert not any(update.losses for update in seen)
    assert "A window is not an incident" in (run.path / "report.html").read_text()
    again = fedlightning.fit("feddynst_flad", windows, out=tmp_path / "b", quiet=True)
    assert not torch.equal(read_state(run.model).weights, read_state(again.model).weights)
    assert fedlightning.test(again.path)["test"] == again["test"]


class Kill(Callback):
    """Between the training of round 2 and its checkpoint."""

    def on_round_end(self, progress, report):
        if progress.round == 2:
            raise KeyboardInterrupt


def test_a_repeated_round_is_paid_for_again(windows, tmp_path, caplog):
    fit = partial(fedlightning.fit, "feddynst_flad", windows | {"strategy": "Scaffold"}, out=tmp_path, quiet=True)
    with pytest.raises((KeyboardInterrupt, RunFailed)):
        fit(callbacks=[Kill()])
    before = ledgers(tmp_path)
    (tmp_path / "ledger.json").rename(tmp_path / "moved")
    with pytest.raises(UserError, match="is gone"):
        fit(resume=True)
    (tmp_path / "moved").rename(tmp_path / "ledger.json")
    run = fit(resume=True)
    assert run["rounds"] == 2 and "budget is spent" in caplog.text and run["privacy"]["epsilon"] <= 2
    assert [each["taken"] for each in before] == [2, 2] and ledgers(tmp_path) == [b | {"taken": 3} for b in before]


@pytest.mark.slow
@pytest.mark.parametrize("unit", ["sample", "client"])
def test_two_ranks_keep_one_ledger(windows, tmp_path, unit):
    flags = windows | {"devices": 2, "privacy.unit": unit, "upload.bits": 8, "model": "MLP", "participation": 0.5}
    run = fedlightning.fit("feddynst_flad", flags, out=tmp_path, quiet=True)
    assert 1.98 < run["privacy"]["epsilon"] <= 2 and sum(each["taken"] for each in ledgers(tmp_path)) == 3


def answers(config, overrides):
    """All that the first client says but for its noisy counts and its updates."""
    settings, _ = load_config(config, QUICK | overrides)
    clients = settings.deal(settings.data.load(0))
    backend = simulated_backend(settings, clients)
    agreement, ask = agree(backend, settings.build_model, settings.encoding), partial(backend.host.answer, 0)
    said = [ask(Describe()), ask(Summarise(agreement.description, settings.encoding))[1:], ask(SummariseEncoded())]
    said += [ask(Evaluate(split, read_state(agreement.model))) for split in (Split.VALIDATION, Split.TEST)]
    return to_bytes([said, clients.dataset.x[len(clients.dataset) - clients.added :]])


def test_other_captures_change_no_answer_and_no_simulated_window(tmp_path):
    found = []
    for stations in (5, 12):
        (
            write(tmp_path / f"{stations}.pcap", polling(60, stations=stations)),
            write(tmp_path / "f.pcap", spoofed(stations * 9, 0, 20)),
        )
        entries = [{"files": f"{stations}.pcap", "label": "benign"}, {"files": "f.pcap", "label": f"flood{stations}"}]
        (tmp_path / "sites.yaml").write_text(yaml.safe_dump({"clients": {"pumps": entries}}))
        flags = {"data.path": str(tmp_path / "sites.yaml"), "data.simulated_episodes": 20, "model": "FedDynST"}
        found.append(answers("plant", flags))
    assert found[0] == found[1]


TABLE = {"data.label": "verdict", "data.classes": ["Normal", "DoS", "Probe"], "data.categorical": ["kind"]}
TABLE |= {"partition.clients": 2, "model.blocks": 1, "model.hidden": 8, "model.width": 12}


def test_other_rows_change_no_answer(tmp_path):
    (tmp_path / "b.csv").write_text(
        "level,noise,kind,verdict\n"
        + "".join(f"{n},10.0.0.{n},secret,{'DoS' if n % 2 else 'Normal'}\n" for n in range(99))
    )
    first, second = write_table(tmp_path / "a.csv"), tmp_path / "b.csv"
    assert len({answers("rbtnet_table", TABLE | {"data.path": str(path)}) for path in (first, second)}) == 1


@pytest.mark.slow
def test_a_private_detector_holds_no_exact_figure(tmp_path):
    flags = QUICK | TABLE | {"data.path": str(write_table(tmp_path / "a.csv", 3000)), "privacy.epsilon": 8, "rounds": 8}
    run = fedlightning.fit("rbtnet_table", flags | {"local.batch_size": 300}, out=tmp_path / "run", quiet=True)
    folder = export(run.path, tmp_path / "detector")
    card, manifest = (folder / "README.md").read_text(), (folder / "detector.json").read_text()
    assert "for one row" in card and "## Scores" not in card and "icmp" not in card + manifest
    assert json.loads(manifest)["attack_scores"] == []


@pytest.mark.parametrize("rows", [False, True])
def test_taking_a_sample_away_moves_no_other(rows):
    rng = np.random.default_rng(0)
    x = rng.integers(3, size=(600, 2)).astype(float) if rows else None
    data = make_dataset(rng.choice(["benign", "flood"], 600), groups=rng.integers(200, size=600), x=x)
    fewer = data[np.arange(1, 600)]
    if rows:  # without that row, the categories and labels may have other codes
        data = replace(data, features=(Feature("a", "category", ("x", "y", "z")), Feature("b")))
        features, label = (Feature("a", "category", ("z", "y", "x")), Feature("b")), fewer.label
        fewer = replace(fewer, features=features, x=np.c_[2 - fewer.x[:, 0], fewer.x[:, 1]])
        fewer = replace(fewer, label=Names(1 - label.codes, label.names[::-1]))
    before, after = (independent_split(each, SplitSettings(0.1, 0.2, 0.2), False, 3) for each in (data, fewer))
    same = (data.x == data.x[0]).reshape(600, -1).all(1) & (data.label.codes == data.label.codes[0])
    assert np.array_equal(before[~same], after[~same[1:]]) and np.array_equal(before[same][:-1], after[same[1:]])
    assert np.bincount(before) / 600 == pytest.approx([0.54, 0.18, 0.18, 0.1], abs=0.1)


@pytest.mark.parametrize(
    "flags",
    [
        {"patience": 2},
        {"finetune.epochs": 1},
        {"strategy": "FLAD"},
        {"strategy": "Ditto"},
        {"split.max_per_class": 5},
        {"local.precision": "bfloat16"},
        {"privacy.unit": "client", "strategy": "FedPer"},
        {"privacy.epsilon": 0},
        {"privacy.epsilon": None, "privacy.delta": 1e-6},
    ],
    ids=str,
)
def test_what_would_break_the_guarantee_is_refused(windows, flags):
    with pytest.raises(UserError, match=r"privacy\.epsilon"):
        settings, _ = load_config("feddynst_flad", windows | flags)
        Simulation.build(settings, settings.deal(settings.data.load(0)))


def test_class_names_must_be_stated(tmp_path):
    with pytest.raises(UserError, match=r"data\.classes"):
        answers("rbtnet_table", {"data.path": str(write_table(tmp_path / "a.csv")), "data.label": "verdict"})


class Slots(Classifier):
    """A sample names a weight, and its gradient pushes that one alone, far beyond the clipping."""

    def __init__(self, shape, classes, slots=2000):
        super().__init__(shape, classes)
        self.weights = torch.nn.Parameter(torch.zeros(slots))

    def forward(self, x):
        return self.weights[x[:, 0, :2].long()]

    def loss(self, batch):
        return self.mean_errors(-1000 * self(batch.x)[:, 0], batch)


class Canaries(Source):
    def __init__(self, slots, clients):
        self.slots, self.clients = slots, clients

    def load(self, seed):
        x = np.repeat(self.slots, 2).reshape(-1, 1, 2).astype(np.float32)
        labels, clients = np.resize(["benign", "flood"], len(x)), [f"c{n % self.clients}" for n in range(len(x))]
        return replace(make_dataset(labels, clients, x=x), split=np.zeros(len(x), np.int8))


def audited_epsilon(out, clients, **flags):
    """A lower bound at 99.99% confidence, from guessing which canaries were planted (Steinke et al. 2023)."""
    planted = np.random.default_rng(0).random(2000) < 0.5
    flags = QUICK | {"local.optimizer": "sgd", "local.batch_size": 4000, "local.learning_rate": 100} | flags
    run = fedlightning.fit(
        None, flags, model=Slots, data=Canaries(np.flatnonzero(planted), clients), out=out, quiet=True
    )
    order = run.model.weights.detach().numpy().argsort()
    right = planted[order[-200:]].sum() + (~planted[order[:200]]).sum()
    chance = stats.beta.ppf(1e-4, right, 400 - right + 1)
    return math.log(chance / (1 - chance)), run["privacy"]


@pytest.mark.slow
@pytest.mark.parametrize(("unit", "clients"), [("sample", 1), ("client", 2000)])
def test_canaries_show_less_than_the_stated_epsilon_but_not_without_the_noise(unit, clients, tmp_path, monkeypatch):
    flags = {"privacy.unit": unit, "rounds": 2 if unit == "sample" else 1}
    found, stated = audited_epsilon(tmp_path / "noisy", clients, **flags)
    assert 0 < found < stated["epsilon"] <= 2
    monkeypatch.setattr(secret, "normal", torch.zeros)
    assert audited_epsilon(tmp_path / "plain", clients, **flags)[0] > stated["epsilon"]


def test_whole_clients_are_drawn_in_secret_clipped_and_noised(tmp_path):
    flags = QUICK | {
        "privacy.unit": "client",
        "participation": 0.5,
        "privacy.clip_norm": 0.01,
        "local.optimizer": "sgd",
    }
    run = fedlightning.fit(None, flags, model=Slots, data=Canaries(np.arange(20), 20), out=tmp_path, quiet=True)
    (ledger,) = ledgers(tmp_path)
    assert (ledger["rate"], ledger["taken"], run["privacy"]["unit"]) == (0.5, 3, "client") and 10 < run["steps"] < 50
    assert all(len(entry["clients"]) == 20 for entry in run["history"])
    expected = ledger["noise_multiplier"] * 0.01 * math.sqrt(3) / 10
    assert float(run.model.weights.detach().std()) == pytest.approx(expected, rel=0.1)
