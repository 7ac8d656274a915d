"""The input and the output of a ranking request: a batch of queries, and their top-N items."""

import time
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from scipy.sparse import csr_array

from factorflow.data.events import Events
from factorflow.data.vocabulary import UNKNOWN
from factorflow.recommender.catalog import ItemCatalog
from factorflow.recommender.fold_in import CompositeScorer
from factorflow.recommender.history import CompositeHistory, Histories


@dataclass(frozen=True, eq=False)
class Queries:
    """A batch of ranking queries, each of which is a user with an ordered history and a request time.

    A history that is not stored is folded into copies of `history_store` and `scorer`, so no stage
    has a case for one.
    """

    users: np.ndarray
    """(queries,) indices into `history_store` and `scorer`, or UNKNOWN."""
    history_store: CompositeHistory
    scorer: CompositeScorer | None
    """None for implicit feedback."""
    item_count: int
    times: np.ndarray | None = None
    """(queries,) Unix timestamps in seconds. None means the present."""
    latest_time: int | None = None
    """The time of the latest event that the recommender has seen."""

    def with_events(self, events: Events) -> Queries:
        """Returns queries in which each row of `events` replaces a history. An empty row changes nothing."""
        has_ratings, trained = self.scorer is not None, self.history_store.trained
        store = CompositeHistory(trained, Histories.from_events(events, has_ratings=has_ratings))
        users, has_events = np.arange(len(trained), len(trained) + len(events)), events.counts > 0
        if not (is_complete := has_events.all()):
            users = np.where(has_events, users, np.where(self.users < len(trained), self.users, UNKNOWN))
        scorer = self.scorer and self.scorer.with_folded_users(store.get_rows(users, self.item_count))
        queries = Queries(users, store, scorer, self.item_count, self.times, self.latest_time)
        if is_complete:  # fills the caches: gathering the events again would add a tenth to a request
            vars(queries).update(events=events, has_history=has_events)
        return queries

    def with_latest_time(self, time: int) -> Queries:
        """Returns queries whose `latest_time` is at least `time`, unless it is None. They keep the caches."""
        if self.latest_time is None or time <= self.latest_time:
            return self
        queries = object.__new__(Queries)
        vars(queries).update(vars(self), latest_time=time)
        return queries

    def __len__(self) -> int:
        return len(self.users)

    def __getitem__(self, rows: slice | np.ndarray) -> Queries:
        return replace(self, users=self.users[rows], times=None if self.times is None else self.times[rows])

    @cached_property
    def histories(self) -> csr_array:
        """(queries, items) ratings. They are gathered on first use, so a large batch can be sliced first."""
        return self.history_store.get_rows(self.users, self.item_count)

    @cached_property
    def events(self) -> Events:
        """Each query's history in time order."""
        return self.history_store.get_events(self.users)

    @cached_property
    def has_history(self) -> np.ndarray:
        is_gathered = "events" in vars(self)
        return (self.events.counts if is_gathered else self.history_store.get_counts(self.users)) > 0

    def get_request_times(self) -> np.ndarray:
        """Returns `times`, or by default `latest_time` unless that is later than now."""
        if self.times is not None:
            return self.times
        now = int(time.time())
        return np.full(len(self), now if self.latest_time is None else min(self.latest_time, now))

    def predict_ratings(self, items: np.ndarray) -> np.ndarray:
        """Returns each query's unclipped ratings of its row of the (queries, n) indices `items`."""
        assert self.scorer is not None
        times = None if self.times is None else np.repeat(self.times, items.shape[1])
        ratings = self.scorer.predict(np.repeat(self.users, items.shape[1]), items.ravel(), times)
        return ratings.reshape(items.shape)


class TopNResult(NamedTuple):
    """The top-N items of each query, in rank order."""

    items: np.ndarray
    """(queries, n) item indices. A row with fewer than n items is padded with −1."""
    scores: np.ndarray
    ratings: np.ndarray | None
    """(queries, n) predicted ratings. None for implicit feedback."""
    has_history: np.ndarray
    catalog: ItemCatalog

    def to_dicts(self) -> list[dict[str, Any]]:
        """Returns a dict for each query: lists under item, score, rating and title, and known_user."""
        items = self.items[is_filled := self.items >= 0]
        columns = {
            "item": self.catalog.ids.get_ids(items),
            "score": self.scores[is_filled].tolist(),
            "rating": [None] * len(items) if self.ratings is None else self.ratings[is_filled].tolist(),
            "title": self.catalog.get_titles(items),
        }
        bounds = pairwise([0, *is_filled.sum(axis=1).cumsum().tolist()])
        return [
            {name: values[start:stop] for name, values in columns.items()} | {"known_user": has_history}
            for (start, stop), has_history in zip(bounds, self.has_history.tolist(), strict=True)
        ]

    def to_table(self, user_ids: pa.Array) -> pa.Table:
        """Returns the columns of `Recommender.recommend`. `user_ids` has the id of each query's user."""
        rows, ranks = cells = np.nonzero(self.items >= 0)
        ratings = np.full(len(rows), np.nan) if self.ratings is None else self.ratings[cells]
        columns = {
            "user": user_ids.take(rows),
            "rank": (ranks + 1).astype(np.int32),
            "item": self.catalog.ids.text.take(self.items[cells]),
            "score": self.scores[cells].astype(np.float64),
            "rating": pa.array(ratings, pa.float64(), from_pandas=True),
            "known_user": self.has_history[rows],
        }
        return self.catalog.build_table(self.items[cells], columns)
