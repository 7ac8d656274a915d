"""Measures `em-svd` on a standalone cluster of one and of two one-core workers, and fits a cost model."""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np

import factorflow
from benchmarks import harness
from factorflow.data.indexing import build_dataset
from factorflow.engine.local import LocalEngine
from factorflow.models.rating.em_svd import EmSvd
from factorflow.readers.datasets import SyntheticDataset
from tests.platform.cluster import Cluster

SIZES = ("2m", "10m", "20m")
FIT_SCRIPT = """import json, sys, time, numpy, factorflow
from factorflow.data.indexing import build_dataset
from factorflow.engine.compat import count_executors
from factorflow.engine.spark import SparkEngine
from factorflow.models.rating.em_svd import EmSvd
engine, seconds = SparkEngine(), []
while count_executors(engine.context) < int(sys.argv[1]):
    time.sleep(0.1)
for size in ("1m", *sys.argv[2:]):
    data = build_dataset(factorflow.read_ratings(f"synthetic:{size}"), engine)
    started = time.perf_counter()
    EmSvd().fit(data, numpy.random.default_rng(0))
    seconds.append(time.perf_counter() - started)
print(json.dumps(seconds[1:]))"""


def time_fits(cluster, workers):
    arguments = (
        f"--master {cluster.url} --conf spark.driver.host=127.0.0.1 --executor-memory 2g pyspark-shell"
    )
    process = harness.run_process(
        sys.executable, "-c", FIT_SCRIPT, workers, *SIZES, PYSPARK_SUBMIT_ARGS=arguments
    )
    return np.array(json.loads(process.stdout))


def measure_thread_speedup(size):
    """Returns the speedup of two local threads over one. Unlike workers, they share no core with a driver."""
    ratings = factorflow.read_ratings(f"synthetic:{size}")

    def time_fit(threads):
        data = build_dataset(ratings, LocalEngine(threads))
        return harness.time_calls(lambda: EmSvd().fit(data, np.random.default_rng(0)), repeats=1).seconds

    return time_fit(1) / time_fit(2)


def main():
    with tempfile.TemporaryDirectory(prefix="factorflow-") as temporary_directory:
        cluster, seconds = Cluster(Path(temporary_directory)), {}
        try:
            for workers in (1, 2):
                cluster.add_worker(f"worker-{workers}", hidden=tempfile.mkdtemp(dir=temporary_directory))
                # Without affinity, a single worker's JVM would also use the other core.
                cluster.workers[f"worker-{workers}"].cpu_affinity([workers - 1])
                seconds[workers] = time_fits(cluster, workers)
        finally:
            cluster.stop()
    millions = np.array([SyntheticDataset.parse(size).size / 1e6 for size in SIZES])
    terms = np.array([[1, size / workers, size] for workers in seconds for size in millions])
    measured = np.concatenate(list(seconds.values()))
    costs = np.linalg.lstsq(terms, measured)[0]
    print("       seconds = {:.2f} + {:.3f} × millions / workers + {:.3f} × millions".format(*costs))
    for (_, millions_per_worker, size), actual, modelled in zip(terms, measured, terms @ costs, strict=True):
        print(
            f"       {size:g}M on {size / millions_per_worker:g}: {actual:.1f} s, modelled {modelled:.1f} s"
        )
    note = f"Two local threads against one: {measure_thread_speedup(SIZES[-1]):.2f}×."
    harness.check_speedup("two workers against one, at 20M", seconds[2][-1], seconds[1][-1], 1.6, note=note)
