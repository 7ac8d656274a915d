"""A driver with a small heap, a small message limit and the user's own garbage collector."""

import json
import os
import subprocess
import sys

import pytest

from tests.platform.cluster import Cluster
from tests.support.waiting import wait_until

SPARK_DEFAULTS = """
spark.driver.extraJavaOptions -XX:+UseG1GC
spark.rpc.message.maxSize 1
spark.default.parallelism 2
"""
PROGRAM = """
import json, os, tempfile
import numpy as np, pandas as pd
import factorflow
from factorflow.engine.spark import SparkEngine

def fit_large_frame():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({name: rng.integers(1, 900, 400_000) for name in ("user", "item")})
    frame["rating"] = rng.integers(1, 6, len(frame))
    spark, local = (
        factorflow.fit(frame, model="bias", ranker="none", engine=name).predict([1, 2], [3, 4])
        for name in ("spark", "local")
    )
    return bool(np.allclose(spark, local, atol=1e-4))

def collect_large_results():
    arrays = engine.distribute([1, 2]).collect(lambda first: np.arange(first, first + 35_000_000))
    return [[int(array[0]), len(array), bool((np.diff(array) == 1).all())] for array in arrays]

def retry_transient_error():
    def fail_once(marker):
        if not os.path.exists(marker):
            open(marker, "w").close()
            raise factorflow.ServiceUnavailableError("HDFS is restarting.")
        return "retried"

    with tempfile.TemporaryDirectory() as directory:
        return engine.distribute([f"{directory}/marker"]).collect(fail_once)

def raise_persistent_error():
    def fail(_):
        raise factorflow.ServiceUnavailableError("HDFS is down.")

    return engine.distribute([1]).collect(fail)

engine, outcomes = SparkEngine(), {}
for case in (fit_large_frame, retry_transient_error, raise_persistent_error, collect_large_results):
    try:
        outcomes[case.__name__] = case()
    except Exception as error:
        outcomes[case.__name__] = f"{type(error).__name__}: {error}"[:1000]
engine.context.stop()
print(json.dumps(outcomes))
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    cluster = Cluster(tmp_path_factory.mktemp("cluster"))
    try:
        cluster.add_worker("worker")
        wait_until(lambda: cluster.get_status()["aliveworkers"] == 1)
        yield cluster
    finally:
        cluster.stop()


@pytest.fixture(scope="module")
def outcomes(cluster, tmp_path_factory):
    """Each case's result or error. They share one driver, which starts only if -XX:+UseG1GC works."""
    directory = tmp_path_factory.mktemp("spark")
    (directory / "spark-defaults.conf").write_text(f"spark.master {cluster.url}{SPARK_DEFAULTS}")
    environment = {name: value for name, value in os.environ.items() if "SPARK" not in name} | {
        "SPARK_CONF_DIR": str(directory),
        "SPARK_DRIVER_MEMORY": "480m",
        "SPARK_LOCAL_IP": "127.0.0.1",
    }
    process = subprocess.run(
        [sys.executable, "-c", PROGRAM], env=environment, cwd=directory, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stdout + process.stderr[-3000:]
    return json.loads(process.stdout.splitlines()[-1])


def test_fit_distributes_a_frame_larger_than_the_rpc_message_limit(outcomes):
    assert outcomes["fit_large_frame"] is True


def test_collect_returns_results_larger_than_the_driver_heap(outcomes):
    assert outcomes["collect_large_results"] == [[1, 35_000_000, True], [2, 35_000_000, True]]


def test_collect_retries_a_transient_error_before_raising_it(outcomes):
    assert outcomes["retry_transient_error"] == ["retried"]
    assert outcomes["raise_persistent_error"] == "ServiceUnavailableError: HDFS is down."
