"""One Spark application for all tasks of a DAG that runs in a single process, which is then its driver.

Starting a JVM and its Python workers takes longer than most steps do on small data. Under a scheduler each
task has its own process, perhaps on another machine, and submits its own application.
"""

import gc
import re
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

from airflow.sdk import Connection
from airflow.sdk.exceptions import AirflowNotFoundException

from factorflow.engine.compat import terminate_jvm
from factorflow.pipelines.spark_entrypoint import resolve_step

LOCAL_MASTER = re.compile(r"local(\[.+\])?")
SWITCH_INTERVAL_SECONDS = 0.0005


class SharedApplication:
    def __init__(self) -> None:
        self._startup: Future[None] | None = None

    @property
    def is_available(self) -> bool:
        return self._startup is not None

    def start_if_local(self, connection_id: str) -> None:
        """Starts Spark in the background, if the connection's master is local. A cluster's cores would be
        withheld from other applications while the tasks without Spark run."""
        with suppress(AirflowNotFoundException):
            if master := LOCAL_MASTER.fullmatch(Connection.get(connection_id).host or ""):
                from factorflow.engine.spark import SparkEngine

                # Each of the many calls to the JVM would wait an interval for Airflow to yield the GIL.
                sys.setswitchinterval(SWITCH_INTERVAL_SECONDS)
                self._startup = ThreadPoolExecutor().submit(lambda: SparkEngine(master[0]).start_workers())

    def run_step(self, step_name: str, run_path: str, *arguments: str) -> None:
        """Runs a step. A failure ends the application, a possible cause, so a retry submits its own."""
        from factorflow.workspace.run_directory import RunDirectory

        assert self._startup is not None
        try:
            step = resolve_step(step_name)
            self._startup.result()
            gc.freeze()  # or the collection below would scan all of Airflow's objects
            step(RunDirectory.from_path(run_path), *arguments)
        except BaseException:
            self._startup = None
            terminate_jvm()
            raise
        gc.collect()  # unpersists the step's partitions


shared_application = SharedApplication()
