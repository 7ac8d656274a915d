import fcntl
from pathlib import Path

import pandas as pd
import pytest
from click.testing import CliRunner

from factorflow.cli.serving import recommend_items
from factorflow.pipelines.retrain import publishing
from factorflow.pipelines.user_deletion import delete_user
from factorflow.tracking import model_io
from factorflow.tracking.client import open_client
from tests.retrain.harness import RetrainHarness
from tests.support.frames import make_checkerboard_ratings


def test_delete_user_rewrites_the_output_of_recommend_all(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (harness := RetrainHarness(name, tmp_path / "input")).deliver_file("01.csv", make_checkerboard_ratings())
    harness.retrain(model="mf", ranker="none")

    checked_names = []

    def require_output_lock(module, function_name):
        function = getattr(module, function_name)

        def call_with_lock_check(*arguments, **options):
            # The lock keeps `forget` from running between loading and publishing.
            lock_path = (harness.recommender_directory.path / "locks" / "lists").path
            with Path(lock_path).open("rb") as lock_file, pytest.raises(BlockingIOError):
                fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            checked_names.append(function_name)
            return function(*arguments, **options)

        patch.setattr(module, function_name, call_with_lock_check)

    with monkeypatch.context() as patch:
        require_output_lock(model_io, "load_model")
        require_output_lock(publishing, "write_recommendations")
        CliRunner().invoke(
            recommend_items, ["--all", "--out", "lists", "--name", name], catch_exceptions=False
        )
    assert checked_names == ["load_model", "write_recommendations"]
    assert "u7" in set(pd.read_parquet(tmp_path / "lists").user)
    monkeypatch.chdir(tmp_path / "input")
    assert delete_user(name, "u7")["list_rows"] == 10
    assert "u7" not in set(pd.read_parquet(tmp_path / "lists").user)


def test_delete_user_rewrites_output_that_was_written_under_a_new_model_name(name, tmp_path):
    (harness := RetrainHarness(name, tmp_path / "input")).deliver_file("01.csv", make_checkerboard_ratings())
    harness.retrain(model="mf", ranker="none")
    with open_client() as client:
        client.rename_registered_model(name, f"{name}-renamed")
    arguments = ["--all", "--out", str(tmp_path / "lists"), "--name", f"{name}-renamed"]
    CliRunner().invoke(recommend_items, arguments, catch_exceptions=False)

    assert delete_user(name, "u7")["list_rows"] == 10
    assert "u7" not in set(pd.read_parquet(tmp_path / "lists").user)
