"""Runs the train DAG with default settings on 100M ratings, with the source and the store in a real HDFS."""

import os
import tempfile
from pathlib import Path

from benchmarks.scale import check_limit, run_train, write_files
from factorflow.storage.path import StoragePath
from infra.local_hdfs import Hdfs


def main():
    with tempfile.TemporaryDirectory(prefix="factorflow-") as temporary_directory:
        files, hdfs = (
            write_files("100m", Path(temporary_directory, "files")),
            Hdfs(Path(temporary_directory, "hdfs")),
        )
        hdfs.start()
        try:
            os.environ.update(
                FACTORFLOW_HOME=f"{temporary_directory}/home",
                FACTORFLOW_STORE=f"{hdfs.url}/store",
                FACTORFLOW_WEBHDFS_URL=hdfs.webhdfs_url,
            )
            source = StoragePath.parse(f"{hdfs.url}/ratings")
            for file in files.iterdir():
                (source / file.name).write_bytes(file.read_bytes())
            check_limit("the DAG at 100M", run_train(source, "100m", "--airflow").seconds, 1200, "s")
        finally:
            hdfs.stop()
