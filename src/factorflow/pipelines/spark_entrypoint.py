"""The steps that run on Spark, and the body of their scripts in `spark_jobs/`."""

import logging
import pkgutil
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from factorflow.engine.compat import prefer_installed_pyspark
from factorflow.errors import FactorflowError
from factorflow.runtime import tune_garbage_collector

STEP_REFERENCES = {
    "impute_and_normalise": "factorflow.pipelines.train:prepare_dataset",
    "decompose": "factorflow.pipelines.train:fit_models",
    "evaluate": "factorflow.pipelines.train:evaluate_model",
    "compare": "factorflow.pipelines.retrain.gate:compare_models",
    "publish_lists": "factorflow.pipelines.retrain.publishing:publish_recommendations",
    "sweep_measure": "factorflow.pipelines.sweep.trials:measure_batch",
}


def resolve_step(step_name: str) -> Callable[..., object]:
    """Imports a step's function, which takes the run's directory first."""
    return pkgutil.resolve_name(STEP_REFERENCES[step_name])


def run_job(step_name: str) -> None:
    """Calls a step with the run whose path is `sys.argv[1]`, and with the remaining arguments.

    The step is imported while Spark's Python workers start, since each takes seconds.
    """
    tune_garbage_collector()
    prefer_installed_pyspark()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("factorflow").setLevel(logging.INFO)
    from factorflow.engine.spark import SparkEngine
    from factorflow.tracking.config import configure_mlflow

    configure_mlflow()
    with ThreadPoolExecutor() as pool:
        worker_startup = pool.submit(SparkEngine().start_workers)
        step = resolve_step(step_name)
        worker_startup.result()
    from factorflow.workspace.run_directory import RunDirectory

    try:
        step(RunDirectory.from_path(sys.argv[1]), *sys.argv[2:])
    except (FactorflowError, OSError) as error:
        # The operator reads this line if the step could not record its error, as on a full disk.
        sys.exit(f"{type(error).__name__}: {error}")
