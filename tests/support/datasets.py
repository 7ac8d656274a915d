"""The real data sets, with their splits and metrics cached for the session."""

import os
from functools import cache
from pathlib import Path

import factorflow

DEFAULT_DATA_DIRECTORY = Path(__file__).parents[3] / "shared" / "data"
DATA_DIRECTORY = Path(os.environ.get("FACTORFLOW_TEST_DATA", DEFAULT_DATA_DIRECTORY)).absolute()
DATASETS = {
    "ml-1m": "ml-1m/ratings.dat.gz",
    "ml-100k": "ml-100k/u.data",
    "movietweetings": "movietweetings/ratings.dat",
    "filmtrust": "filmtrust/ratings.txt",
    "amazon": "amazon/musical_instruments.jsonl",
}


@cache
def split_dataset(data, name):
    return factorflow.read_ratings(data / DATASETS[name] if name in DATASETS else name).split(0.8, seed=0)


@cache
def compute_metrics(data, name, model="em-svd", ranker="ease"):
    train, test = split_dataset(data, name)
    return factorflow.evaluate(factorflow.fit(train, model, ranker=ranker), test)
