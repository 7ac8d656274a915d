"""### Train a recommender

Reads the ratings, fits a model on Spark, evaluates it on a test set, and registers a version in MLflow.
A recommender's first version becomes its `champion`.

| If this fails | Do this |
|---|---|
| `ingest` | The log's last error names the file, the line and the cause. Fix it and trigger a new run. |
| a Spark task, without retries | A setting is invalid for the data, such as a large `k`. Trigger a new run. |
| a Spark task, after retries | Read Spark's output in the log, check `spark_default`, and clear the task. |
| `register` | Check that MLflow responds, and clear the task. It never registers a second version. |
"""

from airflow.sdk import chain, dag

from factorflow.orchestration import tasks
from factorflow.orchestration.operators import DAG_DEFAULTS, create_spark_task
from factorflow.orchestration.params import build_params
from factorflow.workspace.settings import TrainSettings


@dag(dag_id="factorflow_train", params=build_params(TrainSettings), doc_md=__doc__, **DAG_DEFAULTS)
def build_train_dag() -> None:
    run_path = tasks.ingest_train_sources()
    chain(
        create_spark_task("impute_and_normalise", run_path),
        create_spark_task("decompose", run_path),
        create_spark_task("evaluate", run_path),
        tasks.register_model(run_path),
    )


build_train_dag()
