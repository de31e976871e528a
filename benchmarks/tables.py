"""Time reading and encoding a table on a cold cache: python -m benchmarks.tables PATH SCHEMA"""

import argparse
import os
import tempfile
import time

from fedlightning.datamodules.partitioners import IID
from fedlightning.datamodules.sources.table import Table
from fedlightning.tables.encoding import TableEncoder, TableEncoding


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path")
    parser.add_argument("schema")
    parser.add_argument("--scaling", choices=["log", "rank"], default="log")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as cache:
        os.environ["FEDLIGHTNING_CACHE"] = cache
        start = time.perf_counter()
        dataset = Table(arguments.path, arguments.schema).load(seed=0)
        read = time.perf_counter()
        clients = IID(clients=10).assign(dataset, seed=0)
        shards = (dataset[clients.codes == client] for client in range(10))
        encoding = TableEncoding(arguments.scaling)
        summaries = [TableEncoder.summarise(shard, dataset.features, encoding) for shard in shards]
        encoder = TableEncoder.merge(summaries, dataset.x.shape[1:], dataset.features, encoding)
        fitted = time.perf_counter()
        rows, width = encoder(dataset).shape
        end = time.perf_counter()
    print(
        f"{rows:,} rows, {width} inputs: read and cache {read - start:.2f} s, partition and fit {fitted - read:.2f} s, "
        f"encode {end - fitted:.2f} s, total {end - start:.2f} s"
    )


if __name__ == "__main__":
    main()
