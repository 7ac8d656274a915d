"""Usage: spark-submit sweep_measure.py RUN_DIRECTORY BATCH"""

from factorflow.pipelines.spark_entrypoint import run_job

if __name__ == "__main__":
    run_job("sweep_measure")
