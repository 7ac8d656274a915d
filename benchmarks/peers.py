"""The peer libraries that several benchmarks compare with, each at the fastest settings found for it."""

import os
import time
from functools import cache
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

import factorflow


@cache
def load_split(source: str) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Returns the 80/20 split of `source` as DataFrames with integer ids, which every peer accepts."""
    train, test = factorflow.read_ratings(source).split(0.8, seed=0)
    return _to_integer_frame(train), _to_integer_frame(test)


def _to_integer_frame(ratings: Any) -> pd.DataFrame:
    types = pa.schema({"user": pa.int32(), "item": pa.int32(), "rating": pa.float32()})
    return pa.Table.from_batches(
        batch.select(types.names).cast(types) for batch in ratings.batches
    ).to_pandas()


def compute_mae(predicted: np.ndarray, train: pd.DataFrame, test: pd.DataFrame) -> float:
    filled = np.where(np.isnan(predicted), train["rating"].mean(), predicted)
    return float(
        np.abs(np.clip(filled, train["rating"].min(), train["rating"].max()) - test["rating"]).mean()
    )


@cache
def get_spark_session() -> Any:
    """Returns the session for factorflow and Spark ML, with Spark ML's fastest JVM options."""
    from pyspark.sql import SparkSession

    from factorflow.engine.spark import SparkEngine

    os.environ.setdefault("SPARK_SUBMIT_OPTS", "-XX:+UseParallelGC")
    os.environ.setdefault("SPARK_DRIVER_MEMORY", "8g")
    session = SparkSession(SparkEngine().context)
    session.conf.set("spark.sql.execution.arrow.pyspark.enabled", "true")
    session.conf.set("spark.sql.shuffle.partitions", session.sparkContext.defaultParallelism)
    return session


def cache_on_spark(frame: pd.DataFrame) -> Any:
    session = get_spark_session()
    table = session.createDataFrame(frame).repartition(session.sparkContext.defaultParallelism)
    return table.localCheckpoint()


def fit_spark_als(train: pd.DataFrame, reg: float, iterations: int, rank: int = 20) -> tuple[float, Any]:
    """Returns the seconds and the model of a fit on centred, cached ratings, with one block per core."""
    from pyspark.ml.recommendation import ALS

    table = cache_on_spark(train[["user", "item"]].assign(rating=train["rating"] - train["rating"].mean()))
    als = ALS(rank=rank, regParam=reg, maxIter=iterations, seed=0)
    started = time.perf_counter()
    model = als.setNumBlocks(get_spark_session().sparkContext.defaultParallelism).fit(table)
    return time.perf_counter() - started, model


def evaluate_spark_als(
    train: pd.DataFrame, test: pd.DataFrame, reg: float, iterations: int
) -> tuple[float, float]:
    """Returns the seconds to fit Spark's ALS on `train`, and its MAE on `test`."""
    seconds, model = fit_spark_als(train, reg, iterations)
    scored = model.transform(cache_on_spark(test[["user", "item", "rating"]])).toPandas()
    return seconds, compute_mae(scored["prediction"].to_numpy() + train["rating"].mean(), train, scored)


def evaluate_cmfrec(
    train: pd.DataFrame, test: pd.DataFrame, k: int, reg: float, iterations: int
) -> tuple[float, float]:
    """Returns the seconds to fit cmfrec by conjugate gradients in float32, and its MAE on `test`."""
    from cmfrec import CMF

    names = {"user": "UserId", "item": "ItemId", "rating": "Rating"}
    table = train[list(names)].rename(columns=names)
    model = CMF(
        k=k,
        lambda_=reg,
        scale_lam=True,
        niter=iterations,
        use_float=True,
        finalize_chol=False,
        precompute_for_predictions=False,
    )
    started = time.perf_counter()
    model.fit(table)
    seconds = time.perf_counter() - started
    return seconds, compute_mae(model.predict(test["user"], test["item"]), train, test)
