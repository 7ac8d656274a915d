"""Every use of PySpark's private API and internal layout, each with the reason for it.

tests/engine/test_compat.py checks them against the installed PySpark. This module imports pyspark only inside
functions, so that `prefer_installed_pyspark` can run first.
"""

import gc
import pickle
import runpy
import sys
import zipimport
from collections import ChainMap
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pyspark import SparkContext

SOURCE_ZIP = Path("pyspark", "python", "lib", "pyspark.zip")


def prefer_installed_pyspark() -> None:
    """Removes the installed package's source zip from `sys.path`. Only entry points call it.

    Spark puts that zip first, and each process would then compile the code that is installed already.
    """
    entries = {Path(entry).resolve(): entry for entry in sys.path}
    for directory in entries:
        if zip_entry := entries.get(directory / SOURCE_ZIP):
            sys.path[:] = [entry for entry in sys.path if entry != zip_entry]


def get_active_context() -> SparkContext | None:
    """Returns the running context. The public `getOrCreate` would start one, with the default serializer."""
    from pyspark import SparkContext

    return SparkContext._active_spark_context


def launch_jvm() -> None:
    """Starts or connects to the JVM. Until then, `SparkConf` lacks the values from spark-defaults.conf."""
    from pyspark import SparkContext

    SparkContext._ensure_initialized()


def terminate_jvm() -> None:
    """Makes a JVM that this process launched exit. `SparkContext.stop` leaves it running, with its heap."""
    from pyspark import SparkContext

    if gateway := SparkContext._gateway:
        gateway.proc.stdin.close()


def is_stopped(context: SparkContext) -> bool:
    """Returns whether `context` has stopped, which PySpark has no public test for."""
    return context._jsc is None


def get_driver_heap_bytes(context: SparkContext) -> int:
    """Returns the JVM's heap limit. `spark.driver.memory` is unset if the environment chose the limit."""
    jvm: Any = context._jvm
    return jvm.java.lang.Runtime.getRuntime().maxMemory()


def get_max_task_attempts(context: SparkContext) -> int:
    """Returns the scheduler's limit. A local master ignores `spark.task.maxFailures`."""
    return context._jsc.sc().taskScheduler().maxTaskFailures()


def count_executors(context: SparkContext) -> int:
    """Returns the number of registered executors, which PySpark's status tracker does not report."""
    return context._jsc.sc().getExecutorMemoryStatus().size() - 1  # the driver is listed too


def create_pickler_class(reducers: dict[type, Callable[[Any], Any]]) -> type[pickle.Pickler]:
    """Returns a pickler that handles closures, and uses `reducers` for their types.

    It extends PySpark's vendored cloudpickle, which is the only copy that every executor has.
    """
    from pyspark import cloudpickle

    class Pickler(cloudpickle.Pickler):
        dispatch_table = ChainMap(reducers, cloudpickle.Pickler.dispatch_table)  # noqa: RUF012

    return Pickler


def run_worker_daemon() -> None:
    """Runs PySpark's daemon, which a module named in `spark.python.daemon.module` must hand over to."""
    runpy.run_module("pyspark.daemon", run_name="__main__")


def skip_worker_cleanup() -> None:
    """Leaves a worker nothing to do between tasks, which no setting achieves.

    A worker collects garbage and re-reads every zip file that it has an importer for. Together they cost more
    than a pass over a million ratings.
    """
    gc.freeze()
    for entry, importer in list(sys.path_importer_cache.items()):
        if isinstance(importer, zipimport.zipimporter):
            del sys.path_importer_cache[entry]
