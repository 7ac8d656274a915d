"""Usage: spark-submit impute_and_normalise.py RUN_DIRECTORY"""

from factorflow.pipelines.spark_entrypoint import run_job

if __name__ == "__main__":
    run_job("impute_and_normalise")
