"""The entry point of `mlflow run`: python project.py [--SETTING VALUE]..."""

import os
import sys

import psutil

from factorflow.errors import FactorflowError
from factorflow.tracking.config import configure_mlflow
from factorflow.workspace.settings import TrainSettings


def main(arguments: list[str]) -> None:
    """Trains with the settings in `arguments`, and copies the metrics to the run of `mlflow run`."""
    # MLflow starts this in the project's directory, but paths and the default home refer to the caller's.
    os.chdir(next(parent for parent in psutil.Process().parents() if parent.name() != "bash").cwd())
    # MLflow passes its run only in this variable, and would resume that run if the variable stayed set.
    project_run_id = os.environ.pop("MLFLOW_RUN_ID")
    configure_mlflow()  # before MLflow is imported
    from factorflow.pipelines.train import run_training
    from factorflow.tracking import runs

    names = (option.removeprefix("--").replace("-", "_") for option in arguments[::2])
    result = run_training(TrainSettings.from_values(**dict(zip(names, arguments[1::2], strict=True))))
    metrics = {name: value for name, value in result.items() if isinstance(value, float)}
    tags = {runs.TRAINING_RUN_TAG: result["run_id"], runs.MODEL_URI_TAG: result["model_uri"]}
    runs.log_batch(project_run_id, metrics=metrics, tags=tags)
    print(f"Registered {result['model_uri']}")


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except FactorflowError as error:
        sys.exit(f"Error: {error}")
