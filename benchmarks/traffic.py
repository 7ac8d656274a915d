"""Measures the bytes that a pass of `em-svd` over 64 blocks sends between processes, as executors are added.

The cluster is Spark's `local-cluster`, whose executors are separate JVMs. The count is that of the loopback
interface, which carries shuffles, broadcasts and results. It needs Linux, and an otherwise idle machine.
With fewer than four executors a broadcast sends less, and the fit uses that instead.
"""

import sys
import time
from unittest import mock

import numpy as np
import psutil

import factorflow
from benchmarks import harness
from factorflow.data.indexing import build_dataset
from factorflow.engine.compat import count_executors
from factorflow.models.exchange import RoutedExchange
from factorflow.models.rating.em_svd import EmSvd

SOURCE, BLOCK_COUNT, EXECUTOR_COUNTS = "synthetic:1m:shop", 64, (4, 8)
ROW_BYTES = 4 * (2 * EmSvd().k + 2)
TASK_OVERHEAD_FACTOR = 1.1


def count_used_columns(block):
    return len(np.unique(block.matrix.indices))


def measure_pass(executor_count):
    """Prints the bytes of a pass, those of the rows that its blocks use, and those of the rows themselves."""
    from factorflow.engine.spark import SparkEngine

    engine = SparkEngine()
    while count_executors(engine.context) < executor_count:
        time.sleep(0.1)
    data = build_dataset(factorflow.read_ratings(SOURCE), engine, BLOCK_COUNT)
    used_row_count = sum(blocks.sum(count_used_columns) for blocks in (data.by_user, data.by_item))
    pass_bytes, solve_side = [], RoutedExchange.solve_side

    def solve_and_measure(*arguments):
        before = psutil.net_io_counters(pernic=True)["lo"].bytes_sent
        sums = solve_side(*arguments)
        pass_bytes.append(psutil.net_io_counters(pernic=True)["lo"].bytes_sent - before)
        return sums

    with mock.patch.object(RoutedExchange, "solve_side", solve_and_measure):
        EmSvd(iterations=2).fit(data, np.random.default_rng(0))
    user_bytes, item_bytes = pass_bytes[2:]  # the first iteration also distributes the blocks
    sizes = user_bytes + item_bytes, used_row_count * ROW_BYTES, sum(data.shape) * ROW_BYTES
    print(*(size // 2 for size in sizes))


def main():
    for count in EXECUTOR_COUNTS:
        arguments = f"--master local-cluster[{count},1,1024] pyspark-shell"
        process = harness.run_process(
            sys.executable,
            "-m",
            "benchmarks.traffic",
            count,
            PYSPARK_SUBMIT_ARGS=arguments,
            SPARK_LOCAL_IP="127.0.0.1",
        )
        sent, used, table = (int(size) / 1e6 for size in process.stdout.split())
        harness.check_target(
            f"a pass on {count} executors sends only the rows that its blocks use",
            sent <= TASK_OVERHEAD_FACTOR * used,
            f"{sent:.0f} MB, for {used:.0f} MB of rows; a broadcast would be {table * (count + 1):.0f}",
        )


if __name__ == "__main__":
    measure_pass(int(sys.argv[1]))
