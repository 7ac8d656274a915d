"""Runs the paper's study of 288 trials on MovieLens 1M: in one process, and as the DAG on Spark."""

import json
import tempfile
from typing import Any

import pandas as pd

from benchmarks.harness import FACTORFLOW, MOVIELENS_1M, check_target, run_process

VERIFIED_TRIALS = [(5, "zero", 0.2), (20, "mean", 0.8), (50, "item", 0.5), (100, "user", 0.9)]


def main() -> None:
    with tempfile.TemporaryDirectory() as home:

        def run_command(command: str, *arguments: Any) -> tuple[float, Any]:
            process = run_process(
                FACTORFLOW, command, MOVIELENS_1M, *arguments, "--json", FACTORFLOW_HOME=home
            )
            return process.seconds, json.loads(process.stdout)

        seconds, result = run_command("sweep")  # the first in its home, so it also creates MLflow's database
        check_target(
            "factorflow sweep", len(result["points"]) == 288 and seconds < 90, f"{seconds:.0f} s (limit 90)"
        )
        mae = _pivot_mae(result)
        _check_findings(mae, result["best"])

        differences = []
        for k, imputation, ratio in VERIFIED_TRIALS:
            settings = "--k", k, "--imputation", imputation, "--train-ratio", ratio
            trained = run_command("train", "--model", "svd", "--ranker", "none", *settings)[1]
            differences.append(abs(trained["mae"] - mae[imputation][ratio, k]))
        check_target(
            "a trial equals factorflow train",
            max(differences) < 1e-3,
            f"within {max(differences):.1e} at {len(differences)} trials",
        )

        seconds, result = run_command("sweep", "--airflow", "--name", "on-spark")
        difference = (_pivot_mae(result) - mae).abs().to_numpy().max()
        summary = f"{seconds:.0f} s (limit 600), every MAE within {difference:.1e} of the local engine's"
        check_target("the sweep DAG on Spark", seconds < 600 and difference < 1e-3, summary)


def _pivot_mae(result: dict[str, Any]) -> pd.DataFrame:
    return pd.DataFrame(result["points"]).pivot(
        index=["train_ratio", "k"], columns="imputation", values="mae"
    )


def _check_findings(mae: pd.DataFrame, best: dict[str, Any]) -> None:
    wins = int((mae.idxmin(axis="columns") == "mean").sum())
    summary = f"lowest at {wins} of {len(mae)} pairs of k and ratio; the winner has k={best['k']}"
    check_target(
        "the mean of both is the best imputation", best["imputation"] == "mean" and wins == len(mae), summary
    )
    band = mae["mean"][0.8].loc[20:100]
    summary = f"{band.min():.4f} to {band.max():.4f} (limits 0.720 and 0.734)"
    check_target("MAE at ratio 0.8, k from 20 to 100", band.between(0.720, 0.734).all(), summary)
    steps = mae["mean"].unstack().diff().dropna().to_numpy()
    check_target(
        "MAE falls as the ratio rises", steps.max() < 0, f"by {-steps.max():.4f} or more a step, at every k"
    )


if __name__ == "__main__":
    main()
