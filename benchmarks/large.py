"""Compares `em-svd` with cmfrec at 10M and 100M generated ratings, and with Spark ALS at 10M."""

import os

import factorflow
from benchmarks import harness, peers

SIZES = os.environ.get("FACTORFLOW_BENCH_SIZES", "10m 100m").split()
BEST_PENALTY = 0.04  # at 10M, 0.03 and 0.05 give both peers a higher MAE


def evaluate_model(train, test, warm_up=0, **settings):
    seconds, model = harness.time_calls(lambda: factorflow.fit(train, ranker="none", **settings), 1, warm_up)
    return seconds, factorflow.evaluate(model, test)["mae"]


def find_best_peer_result(evaluate_peer, grid):
    """Returns the shortest time in `grid` whose MAE is within 0.0005 of the best, and the best MAE."""
    results = {settings: evaluate_peer(*settings) for settings in grid}
    for settings, (seconds, mae) in results.items():
        print(f"       {settings}: {seconds:.1f} s, MAE {mae:.4f}", flush=True)
    best = min(mae for _, mae in results.values())
    return min(result for result in results.values() if result[1] <= best + 0.0005)[0], best


def compare_with_cmfrec(size):
    train, test = peers.load_split(f"synthetic:{size}")
    grid = [(20, BEST_PENALTY, 6)] + [(20, BEST_PENALTY, 10)] * (len(train) < 2e7)
    peer_seconds, peer_mae = find_best_peer_result(
        lambda *settings: peers.evaluate_cmfrec(train, test, *settings), grid
    )
    seconds, mae = evaluate_model(train, test)
    note = f"MAE {mae:.4f} against {peer_mae:.4f}."
    harness.check_speedup(f"{size}, local, against cmfrec", seconds, peer_seconds, 2, mae <= peer_mae, note)


def compare_with_spark_als():
    train, test = peers.load_split("synthetic:10m")
    peers.evaluate_spark_als(train[:1_000_000], test[:1000], 0.04, 10)  # warms up the JIT compiler
    grid = [(BEST_PENALTY, 6), (BEST_PENALTY, 10)]
    peer_seconds, peer_mae = find_best_peer_result(
        lambda *settings: peers.evaluate_spark_als(train, test, *settings), grid
    )
    seconds, mae = evaluate_model(train, test, warm_up=1, engine="spark")
    harness.check_target(
        "10m, Spark, untuned", mae <= peer_mae, f"{seconds:.1f} s, MAE {mae:.4f} against {peer_mae:.4f}"
    )
    for iterations in range(2, 9):
        seconds, mae = evaluate_model(train, test, engine="spark", iterations=iterations)
        if mae <= peer_mae:
            break
    note = f"MAE {mae:.4f} after {iterations} iterations."
    harness.check_speedup("10m, Spark, to ALS's best MAE", seconds, peer_seconds, 4, mae <= peer_mae, note)


def main():
    factorflow.fit(peers.load_split("synthetic:100k")[0], ranker="none")
    for size in SIZES:
        compare_with_cmfrec(size)
    peers.load_split.cache_clear()
    compare_with_spark_als()
