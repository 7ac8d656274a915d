"""Measures the fixed costs of the services: `up`, the demo, and the train DAG on MovieLens 1M."""

import tempfile
from functools import partial
from statistics import median

from benchmarks.harness import FACTORFLOW, MOVIELENS_1M, check_target, run_process
from benchmarks.scale import PAIR_COUNT, check_limit
from infra.ports import reserve_port


def main() -> None:
    with tempfile.TemporaryDirectory() as home:
        ports = ("--airflow-port", reserve_port(), "--mlflow-port", reserve_port())
        for label in ("up, in a new home", "up, again"):
            try:
                seconds = run_process(FACTORFLOW, "up", *ports, FACTORFLOW_HOME=home).seconds
            finally:
                stop_seconds = run_process(FACTORFLOW, "down", FACTORFLOW_HOME=home).seconds
            check_target(label, seconds < 40, f"{seconds:.0f} s (target 40 s); down {stop_seconds:.0f} s")

    with tempfile.TemporaryDirectory() as home:
        train = partial(run_process, FACTORFLOW, "train", FACTORFLOW_HOME=home)
        check_limit("The demo, in a new home", train("sample", "--airflow").seconds, 90, "s")
        train(MOVIELENS_1M)  # compiles the kernels that the demo does not use
        pairs = [(train(MOVIELENS_1M, "--airflow"), train(MOVIELENS_1M)) for _ in range(PAIR_COUNT)]
        for dag, command in pairs:
            print(
                f"The DAG: {dag.seconds:.1f} s, {dag.peak_gib:.1f} GiB. The command: {command.seconds:.1f} s"
            )
        check_limit("The DAG on MovieLens 1M", median(dag.seconds for dag, _ in pairs), 60, "s")
        ratio = median(dag.seconds / command.seconds for dag, command in pairs)
        check_limit("The DAG beside the command", ratio, 3.5, "times as long")
