import sys
from pathlib import Path

from factorflow.pipelines.spark_entrypoint import STEP_REFERENCES
from tests.conftest import ROOT
from tests.support.command import run_cli, run_cli_json
from tests.support.examples import read_examples

UV = Path(sys.executable).with_name("uv")


def test_wheel_works_outside_the_checkout_with_and_without_airflow(tmp_path, name):
    def run_uv(*arguments):
        process = run_cli(*arguments, "--no-config", program=UV, cwd=tmp_path)
        assert process.returncode == 0, process.stderr

    run_uv("build", "--wheel", "--out-dir", tmp_path, ROOT)
    run_uv("venv", "--python", sys.executable, "env")
    (wheel,), bin_directory = tmp_path.glob("*.whl"), tmp_path / "env" / "bin"
    install = ("pip", "install", "--python", bin_directory / "python", "-c", ROOT / "constraints.txt")
    run_uv(*install, wheel)
    assert not list((tmp_path / "env").glob("lib/*/site-packages/pyspark*"))
    assert (
        run_cli("inspect", "synthetic:10k", program=bin_directory / "factorflow", cwd=tmp_path).returncode
        == 0
    )

    run_uv(*install, f"{wheel}[airflow]")
    (tmp_path / "examples.py").write_text(examples := read_examples(ROOT / "docs" / "cluster.md"))
    assert "register_dags" in examples
    result = run_cli(
        "examples.py", program=bin_directory / "python", cwd=tmp_path, AIRFLOW_HOME=tmp_path / "airflow"
    )
    assert result.returncode == 0, result.stderr

    installed_jobs = (tmp_path / "env").glob("lib/*/site-packages/factorflow/spark_jobs/*.py")
    assert {job.stem for job in installed_jobs} == STEP_REFERENCES.keys()
    train = ("train", "synthetic:10k", "--airflow", "--name", name, "--model", "svd", "--ranker", "none")
    assert run_cli_json(*train, program=bin_directory / "factorflow", cwd=tmp_path)["version"] == 1
