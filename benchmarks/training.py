"""Compares `svd` and `em-svd` with their peers on MovieLens 1M, after warm-up, on both engines."""

import statistics
import sys

import numpy as np
from sklearn.utils.extmath import randomized_svd

import factorflow
from benchmarks import harness, peers

K = 20


def evaluate_model(train, test, model, engine):
    """Returns the fit's seconds, MAE and diagnostics. The time includes reading and indexing `train`."""
    seconds, fitted = harness.time_calls(
        lambda: factorflow.fit(train, model, k=K, engine=engine, ranker="none"), repeats=5, warm_up=2
    )
    return seconds, factorflow.evaluate(fitted, test)["mae"], fitted.scorer.trained.get_diagnostics()


def build_imputed_matrix(train):
    users, items = (train[side].factorize()[0] for side in ("user", "item"))
    ratings = train["rating"].to_numpy(np.float32)
    user_means, item_means = (np.bincount(codes, ratings) / np.bincount(codes) for codes in (users, items))
    dense = np.add.outer(-user_means.astype(np.float32) / 2, item_means.astype(np.float32) / 2)
    dense[users, items] = ratings - user_means[users]
    return dense


def measure_median(peer, repeats=3):
    seconds, errors = zip(*[peer() for _ in range(repeats + 1)][1:], strict=True)
    return statistics.median(seconds), errors[-1]


def compare_local_engine(train, test):
    seconds, _, diagnostics = evaluate_model(train, test, "svd", "local")
    peer = harness.time_calls(
        lambda: randomized_svd(build_imputed_matrix(train), K, random_state=0)[1], repeats=5
    )
    relative_error = np.abs(peer.result / diagnostics["singular_values"] - 1).max()
    note = f"Its singular values are off by up to {relative_error:.1%}."
    harness.check_speedup("svd, local, against randomized_svd", seconds, peer.seconds, 4, note=note)

    seconds, mae, _ = evaluate_model(train, test, "em-svd", "local")
    peer_seconds, peer_mae = measure_median(
        lambda: peers.evaluate_cmfrec(train, test, k=50, reg=0.08, iterations=10)
    )
    note = f"MAE {mae:.4f} against {peer_mae:.4f}."
    harness.check_speedup("em-svd, local, against cmfrec", seconds, peer_seconds, 2, mae < peer_mae, note)

    script = "import factorflow, sys; factorflow.fit(sys.argv[1])"
    peak = harness.run_process(sys.executable, "-c", script, harness.MOVIELENS_1M).peak_gib
    harness.check_target(
        "the local fit's peak memory, ranker included", peak < 1, f"{peak:.2f} GiB (target 1)"
    )


def compare_spark_engine(train, test):
    from pyspark.mllib.linalg import Vectors
    from pyspark.mllib.linalg.distributed import RowMatrix

    context = peers.get_spark_session().sparkContext
    rows = RowMatrix(context.parallelize([Vectors.dense(row) for row in build_imputed_matrix(train)]))
    rows._java_matrix_wrapper._java_model.rows().cache().count()  # in Java, so no pass goes through Python
    peer = harness.time_calls(lambda: rows.computeSVD(K, computeU=True).s.toArray(), repeats=2)
    seconds, _, diagnostics = evaluate_model(train, test, "svd", "spark")
    relative_error = np.abs(diagnostics["singular_values"] / peer.result - 1).max()
    note = f"Singular values within {relative_error:.0e}."
    harness.check_speedup(
        "svd, Spark, against computeSVD", seconds, peer.seconds, 8, relative_error < 1e-4, note
    )

    peer_seconds, peer_mae = measure_median(
        lambda: peers.evaluate_spark_als(train, test, reg=0.08, iterations=15)
    )
    seconds, mae, _ = evaluate_model(train, test, "em-svd", "spark")
    note = f"MAE {mae:.4f} against {peer_mae:.4f}."
    harness.check_speedup("em-svd, Spark, against ALS", seconds, peer_seconds, 3, mae < peer_mae, note)


def main():
    train, test = peers.load_split(str(harness.MOVIELENS_1M))
    compare_local_engine(train, test)
    compare_spark_engine(train, test)
