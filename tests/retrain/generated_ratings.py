"""Generates ratings with the statistical properties of MovieLens 100K that the retrain tests depend on."""

import numpy as np
import pandas as pd

USER_COUNT, ITEM_COUNT, RATING_COUNT, FACTOR_COUNT = 900, 1500, 100_000, 3
MIN_RATINGS_PER_USER = 20
START_TIMESTAMP, SECONDS_BETWEEN_USERS = 880_000_000, 20_000


def generate_ratings(seed=0):
    """Returns RATING_COUNT ratings from 1 to 5 in time order, with integer ids that start at 1.

    - Item popularity is skewed, and falls with the id. That lets validation detect swapped columns.
    - Latent factors determine both which items a user rates and the ratings. So a factor model beats the
      bias baseline, and a personalised ranker beats the most popular items.
    - Users arrive in random order and rate mostly on arrival, so a late batch has new and returning users.
    """
    rng = np.random.default_rng(seed)
    affinity = rng.normal(size=(USER_COUNT, FACTOR_COUNT)) @ rng.normal(size=(FACTOR_COUNT, ITEM_COUNT))
    affinity /= np.sqrt(FACTOR_COUNT)
    log_popularity = -1.5 * np.log(np.arange(ITEM_COUNT) + 60.0)

    activity = rng.gamma(1.5, size=USER_COUNT)
    extra_count = RATING_COUNT - MIN_RATINGS_PER_USER * USER_COUNT
    counts = MIN_RATINGS_PER_USER + rng.multinomial(extra_count, activity / activity.sum())
    # The Gumbel top-k trick samples each user's items without replacement.
    item_order = np.argsort(-(log_popularity + affinity + rng.gumbel(size=affinity.shape)), axis=1)
    users, ranks = np.nonzero(np.arange(ITEM_COUNT) < counts[:, None])
    items = item_order[users, ranks]

    user_bias, item_bias = rng.normal(0, 0.1, USER_COUNT), rng.normal(0, 0.45, ITEM_COUNT)
    # Centred for each user, since users choose items of high affinity but rate them relative to each other.
    preferences = affinity[users, items]
    preferences -= (np.bincount(users, preferences) / counts)[users]
    scores = 3.5 + user_bias[users] + item_bias[items] + 0.8 * preferences
    ratings = np.round(scores + rng.normal(0, 0.5, RATING_COUNT)).clip(1, 5)

    is_return_visit = rng.random(RATING_COUNT) < 0.2
    delays = rng.exponential(np.where(is_return_visit, 50, 0.1) * SECONDS_BETWEEN_USERS)
    timestamps = START_TIMESTAMP + rng.permutation(USER_COUNT)[users] * SECONDS_BETWEEN_USERS + delays
    columns = {"user": users + 1, "item": items + 1, "rating": ratings, "timestamp": timestamps}
    return pd.DataFrame(columns).astype("int64").sort_values("timestamp", kind="stable", ignore_index=True)
