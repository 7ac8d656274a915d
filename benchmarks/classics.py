"""Compares the classic models with Surprise's and LensKit's. Surprise's SVD++ takes most of the time.

LensKit needs PyTorch, so it runs in a separate environment: set LENSKIT_PYTHON to that interpreter.
"""

import json
import os
import tempfile
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import surprise

import factorflow
from benchmarks import harness
from factorflow.data.interactions import Ratings
from factorflow.models.rating.item_knn import ItemKnn
from factorflow.models.registry import list_model_names

RMSE_TOLERANCE = 0.003


class Peer(NamedTuple):
    model: str
    settings: dict[str, Any]
    target: float
    default_factory: Callable[[], Any]
    fastest_factory: Callable[[], Any]
    """The same model, with no more factors than factorflow's and the cheapest similarity."""

    @property
    def label(self) -> str:
        return " ".join([self.model, *self.settings.values()])


def _build_knn_factory(similarity: str, user_based: bool) -> Callable[[], Any]:
    options = {"name": similarity, "user_based": user_based}
    return partial(surprise.KNNBaseline, sim_options=options, verbose=False)


_bias = partial(surprise.BaselineOnly, verbose=False)
_svd, _nmf = partial(surprise.SVD, random_state=0), partial(surprise.NMF, random_state=0)
_svd_plus_plus = partial(surprise.SVDpp, cache_ratings=True, random_state=0)
_small_svd = partial(_svd, n_factors=20)
PEERS = [
    Peer("bias", {}, 2, _bias, _bias),
    Peer("mf", {"solver": "als"}, 2, _svd, _small_svd),
    Peer("mf", {"solver": "sgd"}, 2, _svd, _small_svd),
    Peer("nmf", {}, 2, _nmf, _nmf),
    Peer("slope-one", {}, 5, surprise.SlopeOne, surprise.SlopeOne),
    Peer("item-knn", {}, 5, _build_knn_factory("pearson_baseline", False), _build_knn_factory("msd", False)),
    Peer("user-knn", {}, 5, _build_knn_factory("pearson_baseline", True), _build_knn_factory("msd", True)),
    Peer("svd++", {}, 5, _svd_plus_plus, _svd_plus_plus),
]


class Result(NamedTuple):
    seconds: float
    """The time to fit and to predict the test set."""
    mae: float
    rmse: float


class Split:
    """A train/test split. Indexing the ids is timed for factorflow, but not for a peer."""

    def __init__(self, name: str, train: Ratings, test: Ratings) -> None:
        self.name, self.ratings = name, train
        self.train, self.test = (ratings.to_pandas()[["user", "item", "rating"]] for ratings in (train, test))
        self._peer_results: dict[Callable[[], Any], Result] = {}

    def build_result(self, seconds: float, predicted: Any) -> Result:
        errors = predicted - self.test["rating"].to_numpy(float)
        return Result(seconds, np.abs(errors).mean(), np.sqrt(np.mean(errors**2)))

    def evaluate_model(self, model: str, settings: dict[str, Any], repeats: int = 1) -> Result:
        def fit_and_predict() -> np.ndarray:
            fitted = factorflow.fit(self.ratings, model, ranker="none", **settings)
            return fitted.predict(self.test["user"], self.test["item"])

        return self.build_result(*harness.time_calls(fit_and_predict, repeats, warm_up=0))

    @cached_property
    def _surprise_data(self) -> tuple[Any, list[Any]]:
        trainset = surprise.Dataset.load_from_df(self.train, surprise.Reader()).build_full_trainset()
        return trainset, list(self.test.itertuples(index=False, name=None))

    def evaluate_peer(self, factory: Callable[[], Any]) -> Result:
        if factory not in self._peer_results:
            trainset, testset = self._surprise_data
            seconds, predictions = harness.time_calls(
                lambda: factory().fit(trainset).test(testset), 1, warm_up=0
            )
            self._peer_results[factory] = self.build_result(
                seconds, np.array([prediction.est for prediction in predictions])
            )
        return self._peer_results[factory]


def compare_with_mean(split: Split) -> None:
    mean_mae = split.build_result(0, split.train["rating"].mean()).mae
    for model in list_model_names():
        result = split.evaluate_model(model, {})
        summary = (
            f"MAE {result.mae:.4f} against {mean_mae:.4f}; RMSE {result.rmse:.4f}; {result.seconds:.2f} s"
        )
        harness.check_target(
            f"{model} is 5% under the mean on {split.name}", result.mae <= 0.95 * mean_mae, summary
        )


def check_accuracy_against_surprise(split: Split) -> None:
    for peer in PEERS:
        rmse = split.evaluate_model(peer.model, peer.settings).rmse
        peer_rmse = min(
            split.evaluate_peer(factory).rmse for factory in (peer.default_factory, peer.fastest_factory)
        )
        label = f"{peer.label} is as accurate as Surprise on {split.name}"
        harness.check_target(
            label, rmse <= peer_rmse + RMSE_TOLERANCE, f"RMSE {rmse:.4f} against {peer_rmse:.4f}"
        )


def check_speed(label: str, result: Result, seconds: float, rmse: float, target: float) -> None:
    is_accurate, note = result.rmse <= rmse + RMSE_TOLERANCE, f"RMSE {result.rmse:.4f} against {rmse:.4f}"
    harness.check_speedup(label, result.seconds, seconds, target, is_accurate, note)


def check_speed_against_surprise(split: Split) -> None:
    for peer in PEERS:
        result, peer_result = (
            split.evaluate_model(peer.model, peer.settings, repeats=3),
            split.evaluate_peer(peer.fastest_factory),
        )
        check_speed(
            f"{peer.label} beside Surprise on {split.name}",
            result,
            peer_result.seconds,
            peer_result.rmse,
            peer.target,
        )


def check_speed_against_lenskit(split: Split) -> None:
    label = f"item-knn beside LensKit on {split.name}"
    if not (python := os.environ.get("LENSKIT_PYTHON")):
        harness.check_target(label, False, "not measured. Set LENSKIT_PYTHON to a Python that has LensKit.")
        return
    settings = json.dumps({"max_nbrs": ItemKnn().neighbours, "save_nbrs": ItemKnn().kept})
    with tempfile.TemporaryDirectory() as directory:
        files = Path(directory, "train.parquet"), Path(directory, "test.parquet")
        for file, ratings in zip(files, (split.train, split.test), strict=True):
            ratings.astype({"user": "int32", "item": "int32"}).to_parquet(file)
        process = harness.run_process(
            python, Path(__file__).with_name("lenskit_item_knn.py"), *files, settings
        )
    peer_result = json.loads(process.stdout.splitlines()[-1])
    check_speed(
        label, split.evaluate_model("item-knn", {}, repeats=3), peer_result["seconds"], peer_result["rmse"], 2
    )


def load_u1() -> Split:
    train_and_test = (
        factorflow.read_ratings(harness.DATA / "ml-100k" / name) for name in ("u1.base", "u1.test")
    )
    return Split("u1", *train_and_test)


def load_movielens_1m() -> Split:
    return Split("MovieLens 1M", *factorflow.read_ratings(harness.MOVIELENS_1M).split(0.8, seed=0))


def main() -> None:
    small, large = load_u1(), load_movielens_1m()
    compare_with_mean(small)  # this also compiles every kernel
    check_accuracy_against_surprise(small)
    compare_with_mean(large)
    check_speed_against_lenskit(large)
    check_speed_against_surprise(large)
