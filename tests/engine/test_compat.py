"""Checks each use of PySpark's internals against the installed version."""

import gc
import io
import os
import pickle
import subprocess
import sys
from fractions import Fraction
from pathlib import Path

import pyspark

from factorflow.engine import compat
from factorflow.engine.spark_config import build_spark_environment

TERMINATE_SCRIPT = """
import psutil
from factorflow.engine import compat

compat.terminate_jvm()  # does nothing before the launch
compat.launch_jvm()
(jvm,) = psutil.Process().children()
compat.terminate_jvm()
assert jvm.wait(timeout=60) == 0
"""


def test_prefer_installed_pyspark_removes_only_the_installed_zip(monkeypatch):
    site_packages = Path(pyspark.__file__).resolve().parents[1]
    installed_zip, other_zip = site_packages / compat.SOURCE_ZIP, "/opt/spark/python/lib/pyspark.zip"
    assert installed_zip.is_file()
    monkeypatch.setattr(sys, "path", [str(installed_zip), other_zip, str(site_packages)])
    compat.prefer_installed_pyspark()
    assert sys.path == [other_zip, str(site_packages)]


def test_create_pickler_class_handles_closures_and_reducers():
    offset = 2
    pickler_class = compat.create_pickler_class({Fraction: lambda value: (str, (f"reduced {value}",))})
    pickler_class(output := io.BytesIO()).dump((lambda value: value + offset, Fraction(1, 2)))
    function, reduced = pickle.loads(output.getvalue())
    assert (function(1), reduced) == (3, "reduced 1/2")


def test_context_accessors_describe_a_local_spark(spark):
    compat.launch_jvm()  # does nothing when the JVM is running
    assert compat.get_active_context() is spark.context
    assert not compat.is_stopped(spark.context)
    assert compat.get_driver_heap_bytes(spark.context) > 400 << 20
    assert compat.get_max_task_attempts(spark.context) == 1
    assert compat.count_executors(spark.context) == 0


def test_terminate_jvm_ends_the_launched_process():
    environment = os.environ | build_spark_environment()
    subprocess.run([sys.executable, "-c", TERMINATE_SCRIPT], env=environment, check=True)


def test_run_worker_daemon_forks_spark_workers_with_preloaded_modules(spark):
    assert spark.distribute([0]).collect(lambda _: "factorflow.api" in sys.modules) == [True]


def test_skip_worker_cleanup_freezes_the_objects_of_a_spark_worker(spark):
    counts = spark.distribute([0]).map(abs).collect(lambda _: gc.get_freeze_count())
    assert counts[0] > 10_000
