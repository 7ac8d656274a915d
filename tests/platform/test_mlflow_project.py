import os

from mlflow import MlflowClient

from factorflow import paths
from factorflow.tracking import registry
from factorflow.tracking.config import get_tracking_uri
from tests.support.command import FACTORFLOW, run_cli
from tests.support.frames import make_checkerboard_ratings


def test_mlflow_run_resolves_source_in_callers_working_directory(tmp_path, name):
    make_checkerboard_ratings().to_csv(tmp_path / "my ratings.csv", index=False)
    settings = ("-P", "source=my ratings.csv", "-P", "k=3", "-P", f"name={name}", "-P", "ranker=none")
    registry.list_names()  # creates the database

    process = run_cli(
        *(
            "run",
            paths.get_shipped_directory("mlflow"),
            "--env-manager",
            "local",
            "--experiment-name",
            f"{name}-project",
            *settings,
        ),
        program=FACTORFLOW.with_name("mlflow"),
        cwd=tmp_path,
        MLFLOW_TRACKING_URI=get_tracking_uri(),
        PATH=f"{FACTORFLOW.parent}{os.pathsep}{os.environ['PATH']}",
    )

    assert process.returncode == 0, process.stderr
    client = MlflowClient(get_tracking_uri())
    [project_run] = client.search_runs([client.get_experiment_by_name(f"{name}-project").experiment_id])
    [version] = registry.list_versions(name)
    training = client.get_run(version.run_id).data
    assert training.params["k"] == "3"
    assert project_run.data.metrics["mae"] == training.metrics["mae"]
