"""Writes format-2.zip: a model with events and item attributes, and the results that it gave.

Run it only with the code of the commit that the archive is to represent.
"""

import json
import shutil
import tempfile
from pathlib import Path

import pandas as pd

import factorflow

ARCHIVE = Path(__file__).with_name("format-2.zip")
USERS = ["1", "7", "folded-in", "unknown"]


def compute_results(model):
    """Returns a list of rows for each kind of request."""
    frames = {
        "recommend": model.recommend(USERS),
        "filtered": model.recommend(USERS, where={"price": {"$lte": 20}}, max_per={"category": 3}),
        "similar": model.similar_items(["0", "41"]),
    }
    return {
        name: frame.drop(columns="rating", errors="ignore").to_dict("records")
        for name, frame in frames.items()
    }


def main():
    items = pd.DataFrame(
        {
            "item": item,
            "title": f"Product {item}",
            "category": f"aisle-{item // 40}",
            "price": item % 50 + 0.5,
        }
        for item in range(130)
    )
    model = factorflow.fit("synthetic:1500:events", items=items, repeats=True)
    model = model.fold_in(pd.DataFrame({"user": "folded-in", "item": [0, 41], "event": ["view", "purchase"]}))
    with tempfile.TemporaryDirectory() as directory:
        model.save(Path(directory, "model"))
        Path(directory, "results.json").write_text(json.dumps(compute_results(model)))
        shutil.make_archive(str(ARCHIVE.with_suffix("")), "zip", directory)


if __name__ == "__main__":
    main()
