"""Runs Airflow and MLflow as local processes, for `up`, `down` and `--airflow`."""
