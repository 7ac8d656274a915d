"""Compares bayes-svd with myFM, Spark ALS, em-svd and the published records. myFM takes most of the time."""

import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse import csr_array, csr_matrix, eye_array, hstack

import factorflow
from benchmarks import peers
from benchmarks.harness import DATA, MOVIELENS_1M, check_speedup, check_target, time_calls

SMALL_DATASETS = (
    "ml-100k/u.data",
    "movietweetings/ratings.dat",
    "filmtrust/ratings.txt",
    "amazon/musical_instruments.jsonl",
)
SWEEP_COUNTS = (4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 160)
fit_bayes_svd = partial(factorflow.fit, model="bayes-svd", ranker="none")


def compute_errors(predicted: np.ndarray, test: pd.DataFrame) -> tuple[float, float]:
    residuals = np.clip(predicted, 1, 5) - test["rating"].to_numpy()
    return float(np.abs(residuals).mean()), float(np.sqrt(np.mean(residuals**2)))


def evaluate_myfm(train: pd.DataFrame, test: pd.DataFrame, sweeps: int) -> tuple[float, float, float]:
    """Returns myFM's fit seconds, MAE and RMSE at rank 24, with implicit features for users and items."""
    from myfm import MyFMRegressor, RelationBlock

    shape = tuple(max(train[side].max(), test[side].max()) + 1 for side in ("user", "item"))
    rated = csr_array((np.ones(len(train)), (train["user"], train["item"])), shape=shape)
    features = [
        csr_matrix(
            hstack(
                [
                    eye_array(interactions.shape[0]),
                    interactions / np.sqrt(np.maximum(interactions.sum(1), 1))[:, None],
                ]
            )
        )
        for interactions in (rated, rated.T)
    ]

    def build_relation_blocks(frame: pd.DataFrame) -> list[Any]:
        return [
            RelationBlock(frame[side].tolist(), matrix)
            for side, matrix in zip(("user", "item"), features, strict=True)
        ]

    model, relations = MyFMRegressor(rank=24, random_seed=0), build_relation_blocks(train)
    ratings = np.array(train["rating"], np.float64)
    started = time.perf_counter()
    model.fit(None, ratings, X_rel=relations, n_iter=sweeps, group_shapes=[*shape, *shape[::-1]])
    return time.perf_counter() - started, *compute_errors(
        model.predict(None, build_relation_blocks(test), n_workers=2), test
    )


def time_to_target(
    train: pd.DataFrame, test: pd.DataFrame, metric_index: int, target_error: float, **settings: Any
) -> Any:
    """Returns the seconds, sweep count and error of the shortest fit that reaches `target_error`.

    If none does, returns those of the longest. `metric_index` is 0 for MAE and 1 for RMSE.
    """
    for sweeps in SWEEP_COUNTS:
        fit_model = partial(fit_bayes_svd, train, sweeps=sweeps, **settings)
        error = compute_errors(fit_model().predict(test["user"], test["item"]), test)[metric_index]
        if error <= target_error:
            break
    return time_calls(fit_model, warm_up=0).seconds, sweeps, error


def compare_with_myfm(source: Path, sweeps: int = 200) -> None:
    train, test = peers.load_split(str(source))
    seconds, peer_mae, peer_rmse = evaluate_myfm(train, test, sweeps)
    target_seconds, sweep_count, error = time_to_target(train, test, 1, peer_rmse)
    note = f"RMSE {error:.4f} after {sweep_count} sweeps."
    check_speedup("time to myFM's RMSE", target_seconds, seconds, 10, error <= peer_rmse, note)

    timing = time_calls(partial(fit_bayes_svd, train), repeats=1, warm_up=0)
    mae, rmse = compute_errors(timing.result.predict(test["user"], test["item"]), test)
    summary = f"MAE {mae:.4f} against {peer_mae:.4f}, RMSE {rmse:.4f} against {peer_rmse:.4f}"
    check_target("beats myFM", mae < peer_mae and rmse < peer_rmse, f"{summary}, in {timing.seconds:.1f} s")


def compare_with_em_svd(source: Path) -> None:
    train, test = factorflow.read_ratings(source).split(0.8, seed=0)
    model, frame, name = fit_bayes_svd(train), test.to_pandas(), source.parent.name
    rmse, em_svd_rmse = (
        factorflow.evaluate(fitted, test)["rmse"] for fitted in (model, fit_bayes_svd(train, model="em-svd"))
    )
    check_target(
        f"{name}, no worse than em-svd", rmse <= em_svd_rmse, f"RMSE {rmse:.4f} against {em_svd_rmse:.4f}"
    )
    low, high = model.interval(frame["user"], frame["item"], 0.9, frame.get("timestamp"))
    coverage = np.mean((low <= frame["rating"]) & (frame["rating"] <= high))
    check_target(f"{name}, 90% intervals", 0.87 <= coverage <= 0.93, f"cover {coverage:.1%}")


def compare_with_records() -> None:
    directory = DATA / "ml-100k"
    train, test = (factorflow.read_ratings(directory / f"u1.{part}").to_pandas() for part in ("base", "test"))
    rmse = factorflow.evaluate(fit_bayes_svd(train.drop(columns="timestamp")), test)["rmse"]
    check_target("u1 from ratings alone", rmse < 0.885, f"RMSE {rmse:.4f} (target 0.885)")
    rmse = factorflow.evaluate(fit_bayes_svd(train, items=directory / "u.item"), test)["rmse"]
    check_target(
        "u1 with time and tags",
        rmse < 0.8808,
        f"RMSE {rmse:.4f} (record 0.8808)",
    )

    splits = (factorflow.read_ratings(MOVIELENS_1M).split(0.9, seed) for seed in range(3))
    tags = MOVIELENS_1M.with_name("movies.dat")
    rmses = [factorflow.evaluate(fit_bayes_svd(train, items=tags), test)["rmse"] for train, test in splits]
    print(
        f"       ml-1m at 90/10 with genres: RMSE {np.mean(rmses):.4f} {np.round(rmses, 4)} (record 0.8140)"
    )


def compare_with_spark_als(source: Path) -> None:
    train, test = peers.load_split(str(source))
    peers.evaluate_spark_als(train, test, 0.08, 2)  # warms up the JVM
    runs = [peers.evaluate_spark_als(train, test, reg, 15) for reg in (0.06, 0.08, 0.1)]
    seconds, best = min(run[0] for run in runs), min(run[1] for run in runs)
    target_seconds, sweep_count, error = time_to_target(train, test, 0, best, engine="spark")
    note = f"MAE {error:.4f} after {sweep_count} sweeps, against {best:.4f}."
    check_speedup("on Spark, time to ALS's best MAE", target_seconds, seconds, 1, error <= best, note)
    local_rmse, spark_rmse = (
        compute_errors(
            fit_bayes_svd(train, sweeps=40, engine=engine).predict(test["user"], test["item"]), test
        )[1]
        for engine in ("local", "spark")
    )
    check_target(
        "Spark gives the local RMSE",
        abs(local_rmse - spark_rmse) < 0.001,
        f"{spark_rmse:.6f} against {local_rmse:.6f}",
    )


def main() -> None:
    compare_with_myfm(MOVIELENS_1M)
    for source in (MOVIELENS_1M, *(DATA / name for name in SMALL_DATASETS)):
        compare_with_em_svd(source)
    compare_with_records()
    compare_with_spark_als(MOVIELENS_1M)
