import json
import sys
from pathlib import Path

import pytest

import factorflow
from factorflow.local_services.environment import build_airflow_environment, migrate_airflow
from factorflow.tracking import registry
from tests.dags.model_plugin import install_model_plugin
from tests.support.command import run_cli

FRAGILE_MODEL = """
from pathlib import Path

from factorflow.models.rating.bias import Bias


class Fragile(Bias):
    def fit(self, data, rng):
        if Path(__file__).with_name("broken").exists():
            raise OSError("injected failure")
        return super().fit(data, rng)
"""


def test_sweep_dag_completes_after_a_failed_task_is_cleared(source, name, tmp_path, get_logged_runs):
    python_path = install_model_plugin(tmp_path, "fragile", FRAGILE_MODEL)
    (tmp_path / "broken").touch()
    grid = {"model": "fragile,bias,svd", "k": [1, 12], "fits_per_task": 4, "register_winner": True}
    (tmp_path / "conf.json").write_text(json.dumps({"source": source, "name": name, **grid}))
    migrate_airflow(environment := build_airflow_environment() | {"PYTHONPATH": python_path})

    process = run_cli(
        Path(__file__).with_name("clear_failed_task.py"), tmp_path, program=sys.executable, **environment
    )

    assert process.returncode == 0, process.stdout[-3000:] + process.stderr[-3000:]
    before, after = json.loads((tmp_path / "outcomes.json").read_text())
    failing_task, passing_task = (
        "measure fragile train_ratio=0.8; bias train_ratio=0.8",
        "measure svd k=1,12 train_ratio=0.8",
    )
    assert before["state"] == "failed"
    states = [before["tasks"][task][0] for task in (failing_task, passing_task, "report", "register")]
    assert states == ["failed", "success", "failed", "upstream_failed"]
    page = (tmp_path / "report.html").read_text()
    assert "<b>fragile</b>: OSError: injected failure" in page
    assert "All 3 measured points" in page

    assert after["state"] == "success"
    assert after["tasks"][passing_task] == before["tasks"][passing_task]
    parent, children = get_logged_runs(name)
    assert sorted(child.data.params["model"] for child in children) == ["bias", "fragile", "svd", "svd"]
    for run in (parent, *children):
        assert (run.info.status, run.data.tags.get("factorflow.failure")) == ("FINISHED", None)
    assert [version.run_id for version in registry.list_versions(name)] == [parent.info.run_id]
    train, test = factorflow.read_ratings(source).split(0.8)
    local_metrics = factorflow.evaluate(factorflow.fit(train, "svd", k=1, ranker="none"), test)
    assert parent.data.metrics["best_mae"] == pytest.approx(local_metrics["mae"], abs=1e-3)
