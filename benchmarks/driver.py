"""Measures the driver's share of the processor time of a default fit on Spark, after a warm-up."""

from typing import NamedTuple

import numpy as np
import psutil

import factorflow
from benchmarks import harness

MAX_SHARES = {"synthetic:10m": 0.04, "synthetic:5m:shop": 0.06, "synthetic:10m:events": 0.06}
WARM_UP_SOURCES = ("synthetic:500k:shop", "synthetic:200k:events")


class ProcessorSeconds(NamedTuple):
    driver: float
    jvm: float
    workers: float


def read_processor_seconds():
    """A worker that has exited is counted by its parent."""
    processes = psutil.Process().children(recursive=True)
    total = sum(sum(process.cpu_times()[:4]) for process in processes)
    jvm = sum(sum(process.cpu_times()[:2]) for process in processes if process.name() == "java")
    return ProcessorSeconds(sum(psutil.Process().cpu_times()[:2]), jvm, total - jvm)


def measure_fit(source):
    ratings = factorflow.read_ratings(source)
    before = read_processor_seconds()
    seconds = harness.time_calls(lambda: factorflow.fit(ratings, engine="spark"), 1, warm_up=0).seconds
    return seconds, ProcessorSeconds(*np.subtract(read_processor_seconds(), before))


def main():
    for source in WARM_UP_SOURCES:
        factorflow.fit(source, engine="spark")
    for source, max_share in MAX_SHARES.items():
        seconds, used = measure_fit(source)
        harness.check_target(
            f"the driver's share at {source}",
            used.driver <= max_share * sum(used),
            f"{used.driver / sum(used):.1%} (target {max_share:.0%}) of {sum(used):.1f} processor seconds: "
            f"driver {used.driver:.1f}, JVM {used.jvm:.1f}, workers {used.workers:.1f}; in {seconds:.1f} s",
        )
