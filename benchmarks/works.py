"""The work that the benchmarks time, all on simulated data."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fedlightning.datamodules.sources import EdgeIIoTset
from fedlightning.datamodules.sources.cicddos2019 import TABLE_1
from fedlightning.dataset import Dataset, Feature, Names, Source, Split
from fedlightning.runs.cache import cached_dataset

ROOT = Path(__file__).parents[1]


@dataclass
class DrawnWindows(Source):
    """Windows drawn from the simulated plant's, with replacement.

    Args:
        clients: So many clients of 50 to 500 windows. With 0, the 13 clients and sizes of FedDynST's Table 1.
    """

    clients: int = 0

    def load(self, seed: int) -> Dataset:
        return cached_dataset(self, [Path(__file__)], self._draw)

    def _draw(self) -> Dataset:
        rng, plant = np.random.default_rng(0), EdgeIIoTset().load(0)
        sizes = rng.integers(50, 501, self.clients) if self.clients else [2 * n for _, n in TABLE_1.rows]
        drawn = plant[rng.integers(len(plant), size=sum(sizes))]
        client = Names(np.arange(len(sizes), dtype=np.int32).repeat(sizes), tuple(map(str, range(len(sizes)))))
        return replace(drawn, client=client, group=np.arange(len(drawn)))


@dataclass
class MadeUpRows(Source):
    """Rows as wide as KDD Cup 99's, of five classes that are noisy clusters.

    Args:
        rows: How many.
    """

    rows: int = 20_000

    def load(self, seed: int) -> Dataset:
        rng = np.random.default_rng(0)
        label = rng.integers(5, size=self.rows, dtype=np.int32)
        return Dataset(
            x=rng.normal(size=(5, 41))[label] / 2 + rng.normal(size=(self.rows, 41)),
            features=tuple(Feature(f"column {index}") for index in range(41)),
            label=Names(label, tuple("abcde")),
            client=Names.repeat("all", self.rows),
            origin=Names.repeat("made up", self.rows),
            length=np.ones(self.rows, np.int16),
            group=np.arange(self.rows),
            split=np.full(self.rows, Split.UNDECIDED, np.int8),
            simulated=True,
        )


class Work(NamedTuple):
    """With `compile_when_warm`, the warm run asks for the compiling that a run this short does not repay."""

    title: str
    config: Path
    flags: list[str]
    compile_when_warm: bool = False


def crowd(clients: int) -> Work:
    flags = f"--data=benchmarks.works.DrawnWindows --data.clients={clients} --participation={100 / clients}"
    return _work(
        f"{clients:,} clients, 100 a round, LUCID's CNN",
        "feddynst_edge",
        f"{flags} --model=LucidCNN --local.batch_size=32",
    )


def _work(title: str, config: str, flags: str = "") -> Work:
    return Work(title, ROOT / "configs" / f"{config}.yaml", [*flags.split(), "--strategy=FedAvg"])


def _rbtnet(precision: str) -> Work:
    flags = f"--data=benchmarks.works.MadeUpRows --rounds=3 --local.precision={precision}"
    return _work(f"FL-RBTNet, ten clients, {precision}", "rbtnet_kdd", flags)._replace(compile_when_warm=True)


WORKS = {
    "edge": _work("FedDynST, Edge-IIoTset's client sizes", "feddynst_edge"),
    "cic": _work(
        "FedDynST, CICDDoS2019's client sizes",
        "feddynst_cic",
        "--data=benchmarks.works.DrawnWindows --rounds=2",
    ),
    "crowd": crowd(1000),
    "rbtnet": _rbtnet("float32"),
    "rbtnet-bfloat16": _rbtnet("bfloat16"),
}
