"""Small generated ratings, and conversions to and from a `Dataset`."""

import numpy as np
import pandas as pd

import factorflow
from factorflow.data.indexing import build_dataset


def make_checkerboard_ratings(users=120, items=60, density=0.5, noise=0.3, seed=0):
    """Returns star ratings that are high where the user and item indices have the same parity."""
    rng = np.random.default_rng(seed)
    user, item = np.nonzero(rng.random((users, items)) < density)
    exact = np.where((user + item) % 2 == 0, 4.4, 1.8)
    rating = np.clip(np.round(exact + rng.normal(0, noise, len(user))), 1, 5)
    return pd.DataFrame({"user": [f"u{n}" for n in user], "item": [f"i{n}" for n in item], "rating": rating})


def make_dataset(source, engine, blocks=None):
    return build_dataset(factorflow.read_ratings(source), engine, blocks)


def to_rating_dict(data):
    """Returns the ratings of the Dataset `data` as {(user, item): value}."""
    entries = data.matrix().tocoo()
    pairs = zip(data.users.get_ids(entries.row), data.items.get_ids(entries.col), strict=True)
    return dict(zip(pairs, entries.data.tolist(), strict=True))
