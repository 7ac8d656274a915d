"""Every operation works on a home that the release wrote, extracted at another path."""

import os
import shutil
import sys
from pathlib import Path

import pandas as pd
import pytest

import factorflow
from tests.compatibility.conftest import extract_archive
from tests.compatibility.make_archive import FORGOTTEN_USER
from tests.compatibility.outputs import assert_outputs_match
from tests.serving.server_fixtures import serve_in_subprocess
from tests.support.command import run_cli_json


@pytest.fixture
def shop(tmp_path, monkeypatch):
    """The working directory, which holds the home, the source, the config file and the published lists."""
    monkeypatch.chdir(extract_archive(tmp_path / "shop"))
    monkeypatch.setenv("FACTORFLOW_HOME", str(Path.cwd() / ".factorflow"))
    return Path.cwd()


def load_version(version):
    return factorflow.load(f"models:/films/{version}")


def assert_published_by(version):
    published = pd.read_parquet("published").sort_values(["user", "rank"], ignore_index=True)
    expected = load_version(version).recommend(published["user"].unique(), n=3)
    assert published["user"].nunique() > 190
    assert published["item"].tolist() == expected["item"].tolist()


@pytest.mark.parametrize("version", ["1", "2", "3"])
def test_load_reproduces_each_version(shop, expected, version):
    assert_outputs_match(load_version(version), expected["versions"][version])


def test_models_reports_the_recorded_state(shop):
    [status] = run_cli_json("models")["recommenders"]
    assert status["champion"] == 3
    assert [version["verdict"] for version in status["versions"]] == [None, "promoted", "promoted"]
    assert [Path(entry["file"]).name for entry in status["set_aside"]] == ["doubled.csv"]
    assert_published_by(3)


def test_retrain_then_rollback(shop):
    shutil.copy("next.csv", "inbox/04.csv")
    result = run_cli_json("retrain")
    assert (result["verdict"], result["champion"]) == ("promoted", 4)
    valid_rows = pd.concat(map(pd.read_csv, shop.glob("inbox/0*.csv")))
    assert result["ratings"] == (valid_rows["user"] != FORGOTTEN_USER).sum()
    assert not load_version(4).recommend(FORGOTTEN_USER)["known_user"].any()
    assert_published_by(4)
    assert run_cli_json("retrain")["verdict"] == "skipped"

    assert [run_cli_json("rollback")["champion"] for _ in range(2)] == [3, 2]
    assert_published_by(2)


def test_rollback_publishes_to_the_directory_of_the_copy(shop):
    assert run_cli_json("rollback")["lists"] == str(shop / "published")
    assert_published_by(2)


def test_prune_keeps_the_champion_and_its_predecessor(shop, expected):
    assert run_cli_json("prune", "--keep", "1", "--yes")["versions"] == [1]
    assert len(list(shop.glob(".factorflow/artifacts/**/MLmodel"))) == 2
    for version in ("2", "3"):
        assert_outputs_match(load_version(version), expected["versions"][version])


def test_forget_leaves_versions_that_the_stock_mlflow_server_loads(shop, expected):
    """The server runs the release's bundled code on the model that `forget` saved again."""
    result = run_cli_json("forget", "u17")
    assert (result["versions"], result["list_rows"]) == (3, 3)
    assert "u17" not in set(pd.read_parquet("published")["user"])
    for part in shop.glob(".factorflow/store/**/*.parquet"):
        assert "u17" not in set(pd.read_parquet(part)["user"])

    mlflow = Path(sys.executable).with_name("mlflow")
    environment = os.environ | {
        "MLFLOW_TRACKING_URI": f"sqlite:///{shop}/.factorflow/mlflow.db",
        "PATH": f"{mlflow.parent}{os.pathsep}{os.environ['PATH']}",
    }
    command = (mlflow, "models", "serve", "-m", "models:/films@champion", "--env-manager", "local")
    body = {
        "dataframe_records": [{"user": "u0"}, {"user": "u17"}],
        "params": {"operation": "recommend", "n": 5},
    }
    with serve_in_subprocess(*command, env=environment) as client:
        rows = client.post("/invocations", json=body).raise_for_status().json()["predictions"]
    assert [row["item"] for row in rows[:5]] == [
        row["item"] for row in expected["versions"]["3"]["recommend"][:5]
    ]
    assert [row["known_user"] for row in rows] == [True] * 5 + [False] * 5
