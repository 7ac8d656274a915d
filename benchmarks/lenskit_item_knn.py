"""Measures LensKit's item k-NN for `classics`, in LensKit's environment: PYTHON FILE TRAIN TEST SETTINGS."""

import json
import statistics
import sys
import time

import numpy as np
import pandas as pd
from lenskit.data import ItemList, RecQuery, from_interactions_df
from lenskit.knn import ItemKNNScorer


def main(train_file: str, test_file: str, settings: str) -> None:
    train, test = (
        pd.read_parquet(file).rename(columns={"user": "user_id", "item": "item_id"})
        for file in (train_file, test_file)
    )
    data = from_interactions_df(train)
    # Queries are built beforehand and passed directly to the scorer, which avoids the pipeline's overhead.
    test = test[test["user_id"].isin(train["user_id"])].sort_values("user_id", kind="stable")
    queries = [
        (RecQuery(user_id=user, history_items=data.user_row(user)), ItemList(rows["item_id"].to_numpy()))
        for user, rows in test.groupby("user_id")
    ]
    durations = []
    for _ in range(4):
        started = time.perf_counter()
        scorer = ItemKNNScorer(**json.loads(settings))
        scorer.train(data)
        predicted = np.concatenate([scorer(query, items).scores() for query, items in queries])
        durations.append(time.perf_counter() - started)
    ratings = train["rating"]
    errors = np.nan_to_num(predicted, nan=ratings.mean()).clip(ratings.min(), ratings.max()) - test["rating"]
    print(
        json.dumps({"seconds": statistics.median(durations[1:]), "rmse": float(np.sqrt(np.mean(errors**2)))})
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
