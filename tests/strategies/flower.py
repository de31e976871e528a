"""Flower's aggregates of the updates in a JSON file. It runs in `.venv-flower`, as Flower's pins conflict with ours."""

import json
import os
import sys

os.environ["FLWR_TELEMETRY_ENABLED"] = "0"

import numpy as np
from flwr.common import Code, FitRes, Status, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import strategy
from flwr.supercore.differential_privacy import compute_clip_model_update


def aggregates(name, settings, start, rounds):
    """Each round's clients move the last aggregate by their changes."""
    current, max_norm = [np.array(part) for part in start], settings.pop("max_norm", None)
    server = getattr(strategy, name)(initial_parameters=ndarrays_to_parameters(current), **settings)
    for number, clients in enumerate(rounds, 1):
        results = []
        for samples, changes in clients:
            arrays = [part + change for part, change in zip(current, changes, strict=True)]
            if max_norm:
                compute_clip_model_update(arrays, current, max_norm)
            results.append((None, FitRes(Status(Code.OK, ""), ndarrays_to_parameters(arrays), samples, {})))
        current = parameters_to_ndarrays(server.aggregate_fit(number, results, [])[0])
        yield [part.tolist() for part in current]


if __name__ == "__main__":
    print(json.dumps([list(aggregates(*case)) for case in json.load(sys.stdin)]))
