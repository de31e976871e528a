"""A Flower app in plain NumPy. Training adds 1 to every weight, so the server can check that each round counted."""

import json
from pathlib import Path
from time import perf_counter, sleep

import numpy as np
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

client = ClientApp()
server = ServerApp()


@client.train()
def train(message: Message, context: Context) -> Message:
    [weights] = message.content["arrays"].to_numpy_ndarrays()
    content = {"arrays": ArrayRecord([weights + 1]), "metrics": MetricRecord({"num-examples": 1})}
    return Message(RecordDict(content), reply_to=message)


@client.evaluate()
def evaluate(message: Message, context: Context) -> Message:
    return Message(RecordDict({"metrics": MetricRecord({"num-examples": 1})}), reply_to=message)


def count_answers(replies: list[RecordDict], weighted_by: str) -> MetricRecord:
    return MetricRecord({"answers": len(replies)})


@server.main()
def main(grid: Grid, context: Context) -> None:
    settings, ends = context.run_config, []
    while len(list(grid.get_node_ids())) < settings["sites"]:  # FedAvg would begin with two
        sleep(0.5)
    result = FedAvg(train_metrics_aggr_fn=count_answers, evaluate_metrics_aggr_fn=count_answers).start(
        grid,
        ArrayRecord([np.zeros(settings["weights"], np.float32)]),
        settings["rounds"],
        evaluate_fn=lambda round_number, arrays: ends.append(perf_counter()),
    )
    steps = [*result.train_metrics_clientapp.values(), *result.evaluate_metrics_clientapp.values()]
    assert [step["answers"] for step in steps] == [settings["sites"]] * 2 * settings["rounds"], "a site did not answer"
    assert np.allclose(result.arrays.to_numpy_ndarrays(), settings["rounds"])
    Path(settings["round-ends"]).write_text(json.dumps(ends))
