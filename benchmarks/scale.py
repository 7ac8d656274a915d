"""Measures `factorflow train` with default settings, from Parquet to the registry, as the data grows."""

import json
import os
import tempfile
from pathlib import Path
from statistics import median

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import harness, serving
from factorflow.readers.datasets import SyntheticDataset

PAIR_COUNT = 3


def write_files(size, directory):
    (directory := Path(directory)).mkdir()
    for number, batch in enumerate(SyntheticDataset.parse(size).generate_batches()):
        pq.write_table(pa.table(batch), directory / f"{number:04}.parquet")
    return directory


def run_train(source, name, *options):
    process = harness.run_process(harness.FACTORFLOW, "train", source, "--name", name, "--json", *options)
    result = json.loads(process.stdout)
    summary = f"{process.seconds:.1f} s, {process.peak_gib:.2f} GiB, MAE {result['mae']:.4f}"
    print(f"       {name}: {summary}, nDCG {result['ndcg_at_10']:.4f}", flush=True)
    return process


def check_limit(label, value, limit, unit):
    harness.check_target(label, value <= limit, f"{value:.2f} {unit} (target {limit:g})")


def check_fixed_costs():
    check_limit(
        "--help",
        harness.time_calls(lambda: harness.run_process(harness.FACTORFLOW, "--help")).seconds,
        0.3,
        "s",
    )
    run_train("synthetic:100k", "warm-up")  # creates MLflow's database, and compiles
    seconds = [run_train(harness.MOVIELENS_1M, f"movielens-1m-{run}").seconds for run in range(3)]
    check_limit("MovieLens 1M", np.median(seconds), 10, "s")


def check_scaling(temporary_directory):
    runs = {
        size: run_train(write_files(size, temporary_directory / size), size)
        for size in ("2m", "10m", "20m", "100m")
    }
    check_limit("100M, time", runs["100m"].seconds, 600, "s")
    check_limit("100M, memory", runs["100m"].peak_gib, 8, "GiB")
    check_limit("20M, memory", runs["20m"].peak_gib, 3, "GiB")
    for small, large in (("2m", "20m"), ("10m", "100m")):
        check_limit(f"{small} to {large}", runs[large].seconds / runs[small].seconds, 12, "times as long")
    return runs


def check_skewed_shapes(temporary_directory, runs):
    write_files("10m:shop", temporary_directory / "shop")
    ratios = []
    for index in range(PAIR_COUNT):  # alternating, since the machine's speed drifts
        dense, shop = (run_train(temporary_directory / size, f"{size}-{index}") for size in ("10m", "shop"))
        ratios.append(shop.seconds / dense.seconds)
    check_limit("a shop's shape", median(ratios), 2.5, "times as long as 10M")
    bot_ratings = pd.DataFrame(
        {"user": "robot", "item": np.arange(100_000), "rating": np.arange(100_000) % 5 + 1}
    )
    bot_ratings.to_parquet(temporary_directory / "2m" / "robot.parquet")
    bot_run = run_train(temporary_directory / "2m", "robot")
    check_limit(
        "one user with 100,000 ratings", bot_run.seconds / runs["2m"].seconds, 2, "times as long as 2M"
    )


def main():
    with tempfile.TemporaryDirectory(prefix="factorflow-") as temporary_directory:
        os.environ.setdefault("FACTORFLOW_HOME", f"{temporary_directory}/home")
        check_fixed_costs()
        check_skewed_shapes(Path(temporary_directory), check_scaling(Path(temporary_directory)))
        for name in ("100m", "shop-0"):
            serving.measure_server(name, Path(temporary_directory))
