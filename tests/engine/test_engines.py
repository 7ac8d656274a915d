import gc
import operator
import os
import subprocess
import sys
import tempfile
import threading

import numpy as np
import pyarrow as pa
import pytest

from factorflow import InvalidInputError, ServiceUnavailableError
from factorflow.engine.local import LocalEngine
from tests.support.waiting import wait_until


def test_reduce_combines_results_in_partition_order(engine):
    partitions = engine.distribute(range(19)).map(operator.mul, 2)  # more than one level of Spark's tree
    assert partitions.reduce(operator.add, lambda value: [value]) == list(range(0, 38, 2))


def test_shuffle_merges_chunks_in_source_order(engine):
    partitions = engine.distribute(["ab", "cd", "ef"])
    shuffled = partitions.shuffle(
        lambda text, _: text, lambda _, chunks, separator: separator.join(chunks), 2, "-"
    )
    assert shuffled.collect(str) == ["a-c-e", "b-d-f"]


def test_collect_keeps_the_message_of_an_invalid_input_error(engine):
    def reject_value(value):
        raise InvalidInputError("line 3 is wrong.")

    with pytest.raises(InvalidInputError, match=r"^line 3 is wrong\.$"):
        engine.distribute([1]).collect(reject_value)


def test_local_engine_spills_beyond_its_budget_and_deletes_the_files(monkeypatch, tmp_path):
    monkeypatch.setenv("FACTORFLOW_MEMORY_MB", "8")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    partitions = LocalEngine().distribute(range(10)).map(lambda value: np.full(100_000, value))
    assert len(list(tmp_path.iterdir())) == 8
    assert partitions.sum(np.sum) == 4_500_000
    del partitions
    gc.collect()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("stage", "error_type"),
    [
        ("collect", FileNotFoundError),
        ("map", ServiceUnavailableError),
        ("split", InvalidInputError),
        ("merge", InvalidInputError),
        ("reduce", InvalidInputError),
    ],
)
def test_engine_raises_a_task_error_with_its_type_and_whole_message(engine, stage, error_type):
    def fail_on_one(value, *_):
        if value == 1:
            raise error_type("first line\nsecond line")
        return value

    def split_lazily(value):
        yield value
        yield fail_on_one(value)

    partitions = engine.distribute(range(2))
    run_stage = {
        "collect": lambda: partitions.collect(fail_on_one),
        "map": lambda: partitions.map(fail_on_one).map(abs).collect(str),
        "split": lambda: partitions.shuffle(split_lazily, lambda _, chunks: sum(chunks), 2).collect(str),
        "merge": lambda: partitions.shuffle(lambda value: [value] * 2, fail_on_one, 2).collect(str),
        "reduce": lambda: engine.distribute(range(17)).sum(fail_on_one),
    }[stage]
    with pytest.raises(error_type, match=r"^first line\nsecond line$"):
        run_stage()


def test_spark_engine_distributes_only_the_slice_of_a_record_batch(spark):
    batch = pa.record_batch({"value": np.arange(100_000)}).slice(10, 2)
    (received,) = spark.distribute([batch]).collect(
        lambda each: (each.to_pydict(), each.get_total_buffer_size())
    )
    assert received[0] == {"value": [10, 11]}
    assert received[1] < 1000


def test_spark_engine_leaves_the_callers_environment_and_path_unchanged():
    program = """
import os, sys
for name in ("JAVA_HOME", "PYSPARK_PYTHON", "PYSPARK_SUBMIT_ARGS"):
    os.environ.pop(name, None)
environment, path = dict(os.environ), list(sys.path)
from factorflow.engine.spark import SparkEngine
assert (dict(os.environ), sys.path) == (environment, path)
engine = SparkEngine()
assert engine.distribute([1]).collect(lambda _: sys.prefix) == [sys.prefix]
changed = {name for name, _ in os.environ.items() ^ environment.items()}
assert changed <= {"SPARK_AUTH_SOCKET_TIMEOUT", "SPARK_BUFFER_SIZE"}, changed  # PySpark sets these for itself
engine.context.stop()
from factorflow.engine import compat
assert compat.is_stopped(engine.context) and compat.get_active_context() is None
"""
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=600)
    assert process.returncode == 0, process.stderr[-3000:]


def test_spark_keeps_a_broadcast_until_its_last_descendant_is_freed(spark, monkeypatch):
    from pyspark import Broadcast

    released = []
    monkeypatch.setattr(Broadcast, "unpersist", lambda broadcast: released.append(repr(broadcast.value)))
    child = spark.distribute([1, 2]).map(operator.add, 101).map(operator.mul, 102)
    assert "(101,)" not in released
    assert child.collect(int) == [102 * 102, 103 * 102]
    del child
    wait_until(lambda: {"(101,)", "(102,)"} <= set(released))


def test_spark_never_calls_the_jvm_from_the_thread_that_frees_a_collection(spark, monkeypatch):
    from pyspark import RDD

    threads = []
    monkeypatch.setattr(RDD, "unpersist", lambda _: threads.append(threading.current_thread()))
    spark.distribute([1]).map(abs)
    assert threading.current_thread() not in wait_until(lambda: threads)


def test_shuffle_into_merges_each_target_with_its_chunks_in_source_order(engine):
    targets = engine.distribute(["x", "y"])
    for sources, expected in ((["ab", "cd", "ef"], ["x:ace", "y:bdf"]), (["gh"], ["x:g", "y:h"])):
        merged = engine.distribute(sources).shuffle_into(
            targets, list, lambda target, chunks, separator: target + separator + "".join(chunks), ":"
        )
        assert merged.collect(str) == expected


def test_aggregate_finishes_the_result_of_reduce(engine):
    partitions = engine.distribute(range(19))
    assert partitions.aggregate(operator.add, tuple, lambda value, step: [value + step], 1) == (
        *range(1, 20),
    )


def test_spark_runs_and_finishes_outside_the_driver(spark):
    process_ids = spark.run(os.getpid), spark.distribute([1]).aggregate(max, lambda _: os.getpid(), abs)
    assert all(isinstance(process_id, int) and process_id != os.getpid() for process_id in process_ids)
