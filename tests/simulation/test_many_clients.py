"""What is done for many clients at once equals what each would do alone."""

from statistics import fmean

import pytest
import torch

from fedlightning.config.reading import load_config
from fedlightning.dataset import WINDOW_CLASSES, Split
from fedlightning.federation.backend import Evaluation, ranking_scores
from fedlightning.models.metrics import Tally
from fedlightning.simulation.run import Simulation
from tests.samples import write_table, write_window_folders
from tests.test_commands import FLAD, SMALL_RBTNET, TABLE


@pytest.mark.parametrize("config", [FLAD, TABLE], ids=["windows", "rows"])
def test_samples_that_are_encoded_together_have_the_same_bits(config, tmp_path):
    rows = SMALL_RBTNET | {"partition.clients": 7}
    flags = rows | {"data.path": write_table(tmp_path / "rows.csv", 300, 0)} if config == TABLE else {}
    settings, _ = load_config(config, flags or {"data.path": write_window_folders(tmp_path / "windows")})
    data = Simulation.build(settings, settings.deal(settings.data.load(0))).backend.host.data
    for split in (Split.TRAIN, Split.VALIDATION, Split.GLOBAL_TEST):
        for clients in ([2, 0], range(len(data.shards)), [0]):  # none, some and all of them are held
            alone = zip(*(data.shards[client].tensors(split) for client in clients), strict=True)
            torch.testing.assert_close(data.get(clients, split), tuple(map(torch.cat, alone)), rtol=0, atol=0)


@pytest.mark.parametrize("classes", [WINDOW_CLASSES, ("a", "b", "c")])
@pytest.mark.parametrize("count", [5, 300])
def test_the_clients_means_are_those_of_their_own_scores(count, classes):
    torch.manual_seed(0)
    sizes = [index % 5 for index in range(count)]
    logits, y = torch.randn(sum(sizes), len(classes)), torch.randint(len(classes), [sum(sizes)])
    tallies = {str(index): tally for index, tally in enumerate(Tally.of_each(logits, y, sizes))}
    found, alone = (
        Evaluation.of(Tally.of(logits, y), tallies, classes),
        {n: t.scores(classes) for n, t in tallies.items()},
    )
    assert dict(found.clients) == alone
    each = [ranking_scores(scores) for scores in alone.values() if scores["samples"]]
    assert found.client_means == {key: fmean(scores[key] for scores in each) for key in each[0]}
