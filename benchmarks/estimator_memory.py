"""The peak memory of a Spark Estimator's rank, on a table and on one with ten times the rows.

    python benchmarks/estimator_memory.py torch lightning keras

Each table is a single row group, which is the hardest layout to stream. The ranks start through horovod.run, so Spark
need not be running.
"""

import argparse
import importlib
import re
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

import horovod
from horovod.spark.common.backend import Backend
from horovod.spark.common.store import Store

WIDTH = 128


class MeasuringBackend(Backend):
    peak_mib = 0.0

    def run(self, fn: Callable, args: tuple = (), kwargs: None = None, env: None = None) -> list:
        def measured() -> tuple[object, int]:
            result = fn(*args)
            return result, int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1])

        results, peaks = zip(*horovod.run(measured, num_proc=self.num_processes()), strict=True)
        self.peak_mib = max(peaks) / 1024
        return list(results)

    def num_processes(self) -> int:
        return 2


def estimator_of(framework: str) -> object:
    module = importlib.import_module(f"horovod.spark.{framework}")
    if framework == "keras":
        import keras

        model = keras.Sequential([keras.Input((WIDTH,)), keras.layers.Dense(1)])
        return module.KerasEstimator(model=model, optimizer="sgd", loss="mse")
    model = torch.nn.Linear(WIDTH, 1)
    return module.TorchEstimator(
        model=model, optimizer=torch.optim.SGD(model.parameters(), 0.01), loss=torch.nn.MSELoss()
    )


def write_table(store: Store, rows: int) -> None:
    values = np.random.default_rng(0).standard_normal(rows * WIDTH, np.float32)
    table = pa.table({"x": pa.FixedSizeListArray.from_arrays(values, WIDTH), "y": values[::WIDTH]})
    Path(folder := store.get_localized_path(store.get_train_data_path(rows))).mkdir()
    pq.write_table(table, f"{folder}/part", row_group_size=rows, use_dictionary=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("frameworks", nargs="+", choices=["torch", "lightning", "keras"])
    parser.add_argument("--rows", type=int, default=100_000, help="of the smaller table")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        store, backend, sizes = Store.create(folder), MeasuringBackend(), (args.rows, 10 * args.rows)
        for rows in sizes:
            write_table(store, rows)
        for framework in args.frameworks:
            estimator = estimator_of(framework).setParams(
                feature_cols=["x"], label_cols=["y"], batch_size=512, verbose=0
            )
            for rows in sizes:
                estimator.setParams(store=store, backend=backend).fit_on_parquet(dataset_idx=rows)
                print(f"{framework}, {rows:,} rows ({rows * WIDTH * 4 / 2**20:.0f} MiB): {backend.peak_mib:,.0f} MiB")


if __name__ == "__main__":
    main()
