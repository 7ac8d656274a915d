"""The scripts in `spark_jobs/` name their steps in strings, which no import or type check covers."""

import runpy

import pytest

from factorflow import paths
from factorflow.pipelines import spark_entrypoint

SCRIPTS = sorted(paths.get_shipped_directory("spark_jobs").glob("*.py"))


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.stem)
def test_job_script_references_an_existing_step(script, monkeypatch):
    step_names = []
    monkeypatch.setattr(spark_entrypoint, "run_job", step_names.append)
    runpy.run_path(str(script), run_name="__main__")
    assert step_names == [script.stem]
    assert callable(spark_entrypoint.resolve_step(script.stem))
