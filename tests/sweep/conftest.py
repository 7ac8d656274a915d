import pytest

from factorflow.tracking.client import open_client
from tests.support.frames import make_checkerboard_ratings


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    """The path of a CSV file of checkerboard ratings."""
    path = tmp_path_factory.mktemp("sweep") / "ratings.csv"
    make_checkerboard_ratings().to_csv(path, index=False)
    return str(path)


@pytest.fixture
def get_logged_runs():
    """A function that returns the only parent run in the experiment `name`, and its child runs."""

    def get_runs(name):
        with open_client() as client:
            runs = client.search_runs([client.get_experiment_by_name(name).experiment_id])
        (parent,) = (run for run in runs if "mlflow.parentRunId" not in run.data.tags)
        children = [run for run in runs if run is not parent]
        assert {run.data.tags["mlflow.parentRunId"] for run in children} <= {parent.info.run_id}
        return parent, children

    return get_runs
