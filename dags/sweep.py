"""### Compare settings

Fits and evaluates every combination of the values in the form, such as `5,10,20` for `k`. The default is the
paper's grid for `svd`, 288 trials. Name several models to compare them at their defaults.

In MLflow each trial is a child of the run `sweep`, whose artifacts hold the plots and `report.html`.
The tasks after `report` are skipped unless `register_winner` is set.

| If this fails | Do this |
|---|---|
| `ingest` | The log's last error names the setting, or the file and line. Fix it and trigger a new run. |
| a `measure` task | The report names its trials. Clear it, with downstream tasks: finished fits are kept. |
| `report` | It fails whenever a `measure` task did. Otherwise check that MLflow responds, and clear it. |
| another Spark task | Read Spark's output in the log, check `spark_default`, and clear the task. |
| `register` | Check that MLflow responds, and clear the task. It never registers a second version. |
"""

from airflow.sdk import chain, dag

from factorflow.orchestration import tasks
from factorflow.orchestration.operators import DAG_DEFAULTS, create_spark_task
from factorflow.orchestration.params import build_params
from factorflow.pipelines.sweep.settings import SweepSettings


@dag(dag_id="factorflow_sweep", params=build_params(SweepSettings), doc_md=__doc__, **DAG_DEFAULTS)
def build_sweep_dag() -> None:
    run_path = tasks.ingest_sweep_sources()
    batches = tasks.plan_batches(run_path)
    chain(
        create_spark_task("impute_and_normalise", run_path),
        batches,
        tasks.create_trial_tasks(batches),
        tasks.write_report(batches),
        tasks.skip_unless_registering(),
        create_spark_task("decompose", run_path),
        create_spark_task("evaluate", run_path),
        tasks.register_best_model(run_path),
    )


build_sweep_dag()
