"""Compares the top 10 for all users, and the `als` ranker, with Spark and implicit on MovieLens 1M."""

import sys
import tempfile

import numpy as np
import pandas as pd
from implicit.cpu.als import AlternatingLeastSquares
from scipy.sparse import csr_matrix
from threadpoolctl import threadpool_limits

import factorflow
from benchmarks import harness, peers

# The fastest settings found at which implicit reaches its best nDCG.
IMPLICIT_SETTINGS = {"factors": 64, "regularization": 40.0, "alpha": 2.0, "random_state": 0}
WRITE_RECOMMENDATIONS_SCRIPT = """import factorflow, sys
from factorflow.engine.local import LocalEngine
from factorflow.recommender.batch import write_recommendations
from factorflow.storage.path import StoragePath
write_recommendations(factorflow.load(sys.argv[1]), LocalEngine(), StoragePath.parse(sys.argv[2]))"""


def compute_ndcg(recommendations, test):
    relevant = test[test["rating"] >= 4]
    gains = (
        1
        / np.log2(
            recommendations.merge(relevant, on=["user", "item"])[["user", "rank"]].set_index("user") + 1
        )
    )["rank"]
    ideal = (
        relevant.groupby("user").size().clip(upper=10).map(lambda n: np.sum(1 / np.log2(np.arange(n) + 2)))
    )
    return (gains.groupby("user").sum().reindex(ideal.index, fill_value=0) / ideal).mean()


def build_interaction_matrix(train):
    return csr_matrix((np.ones(len(train), np.float32), (train["user"], train["item"])))


def fit_implicit(train, iterations):
    model = AlternatingLeastSquares(iterations=iterations, **IMPLICIT_SETTINGS)
    model.fit(build_interaction_matrix(train), show_progress=False)
    return model


def evaluate_implicit(model, train, test):
    users = np.unique(train["user"])
    items, _ = model.recommend(users, build_interaction_matrix(train)[users], N=10)
    ranks = np.tile(np.arange(1, 11), len(users))
    return compute_ndcg(
        pd.DataFrame({"user": np.repeat(users, 10), "item": items.ravel(), "rank": ranks}), test
    )


def evaluate_model(model, train, test):
    return compute_ndcg(model.recommend(np.unique(train["user"])).astype({"user": int, "item": int}), test)


def compare_with_implicit(train, test, model):
    users, interactions = np.unique(train["user"]), train[["user", "item"]]
    timing = harness.time_calls(lambda: factorflow.fit(interactions, ranker="als"), repeats=5)
    ndcg = evaluate_model(timing.result, train, test)
    with threadpool_limits(1, "blas"):  # as implicit recommends
        curve = {
            n: evaluate_implicit(fit_implicit(train, n), train, test) for n in (2, 4, 6, 7, 8, 9, 10, 15)
        }
        iterations = min((n for n, value in curve.items() if value >= ndcg), default=max(curve))
        peer = harness.time_calls(lambda: fit_implicit(train, iterations))
    note = f"nDCG {ndcg:.4f} takes it {iterations} iterations; its best is {max(curve.values()):.4f}."
    harness.check_speedup(
        "als against implicit, to the same nDCG", timing.seconds, peer.seconds, 2, note=note
    )

    seen = build_interaction_matrix(train)[users]
    peer_seconds = []
    for threads in (1, None):
        with threadpool_limits(threads, "blas"):
            peer_seconds.append(
                harness.time_calls(lambda: peer.result.recommend(users, seen, N=10), repeats=9).seconds
            )
    seconds = harness.time_calls(lambda: model.recommend(users), repeats=9).seconds
    note = f"nDCG {evaluate_model(model, train, test):.4f} against {curve[iterations]:.4f}."
    harness.check_speedup("top-10 for all users against implicit", seconds, min(peer_seconds), 1, note=note)
    return seconds


def main():
    train, test = peers.load_split(str(harness.MOVIELENS_1M))
    seconds = compare_with_implicit(train, test, factorflow.fit(train))

    _, als = peers.fit_spark_als(train, reg=0.08, iterations=15)
    peer = harness.time_calls(lambda: als.recommendForAllUsers(10).write.format("noop").mode("append").save())
    harness.check_speedup("top-10 for all users against recommendForAllUsers", seconds, peer.seconds, 5)

    with tempfile.TemporaryDirectory() as temporary_directory:
        shop = factorflow.fit("synthetic:1m:shop")
        shop.save(f"{temporary_directory}/model")
        process = harness.run_process(
            sys.executable,
            "-c",
            WRITE_RECOMMENDATIONS_SCRIPT,
            f"{temporary_directory}/model",
            f"{temporary_directory}/lists",
        )
    label = f"top-10 for {len(shop.users):,} users over {len(shop.items):,} items"
    harness.check_target(
        label, process.peak_gib < 2, f"{process.peak_gib:.2f} GiB (target 2), {process.seconds:.1f} s"
    )
