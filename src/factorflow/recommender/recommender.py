"""The public class that `fit` and `load` return. It validates arguments and maps ids to indices and back."""

# pandas is imported on first use, and `inspect.signature` must not evaluate the annotations that name it.
from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse import csr_array
from scipy.special import ndtr

from factorflow.data.block import Block
from factorflow.data.dataset import Dataset
from factorflow.data.events import EventEntries, Events, compute_event_values, encode_event_types
from factorflow.data.features import FeatureTable
from factorflow.data.indexing import build_dataset
from factorflow.data.splits import parse_times
from factorflow.data.statistics import DatasetStatistics, RatingScale
from factorflow.data.vocabulary import UNKNOWN, SegmentedVocabulary, Vocabulary, encode_ids
from factorflow.engine.local import LocalEngine, limit_blas_threads
from factorflow.errors import InvalidInputError
from factorflow.models import registry
from factorflow.models.base import SequenceRanking
from factorflow.readers.events import resolve_event_weight
from factorflow.recommender.attributes import ItemAttributes
from factorflow.recommender.audience import AudienceFinder, list_named_users
from factorflow.recommender.calibration import Calibration
from factorflow.recommender.catalog import ItemCatalog
from factorflow.recommender.filter_syntax import Where
from factorflow.recommender.fold_in import (
    CompositeScorer,
    count_kept_segments,
    list_entries,
    set_default_time,
)
from factorflow.recommender.history import CompositeHistory
from factorflow.recommender.item_updates import (
    derive_tags,
    reindex_catalog,
    replace_item_table,
    update_catalog,
)
from factorflow.recommender.query import Queries, TopNResult
from factorflow.recommender.ranking import RankingPipeline
from factorflow.recommender.settings import FitSettings
from factorflow.recommender.similarity import find_similar_items
from factorflow.serialization import Serializable, load_object, save_object, stored_as
from factorflow.storage.path import StoragePath

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, repr=False, eq=False)
class Recommender(Serializable, kind="recommender"):
    """An immutable, fitted rating model and ranker, with the users' histories.

    A parameter that takes ids accepts one id, a list, an array or a column. Ids are compared as text, so 7
    finds "7". A time is a date, a datetime, ISO 8601 text or a Unix timestamp in seconds.
    """

    settings: dict[str, Any] = stored_as("settings")
    scale: RatingScale = stored_as("scale")
    users: SegmentedVocabulary = stored_as("users")
    items: SegmentedVocabulary = stored_as("items")
    histories: CompositeHistory = stored_as("histories")
    scorer: CompositeScorer | None = stored_as("scorer")
    """None for implicit feedback."""
    pipeline: RankingPipeline = stored_as("lister")
    titles: pa.LargeStringArray | None = stored_as("titles", default=None)
    calibration: Calibration | None = stored_as("calibration", default=None)
    latest_time: int | None = stored_as("latest_time", default=None, since=2)
    """The Unix timestamp of the latest event, in seconds. None if the histories keep no times."""
    event_watermark: int | None = stored_as("event_watermark", default=None, since=2)
    """The sequence number of the last live event in the training data. A server applies the later ones."""
    attributes: ItemAttributes | None = stored_as("attributes", default=None, since=2)
    """None without an item table."""

    def __repr__(self) -> str:
        model = self.settings["model"] if self.has_ratings else "no ratings"
        sizes = f"{len(self.users):,} users, {len(self.items):,} items"
        return f"<Recommender: {model}, ranker {self.settings['ranker']}, {sizes}>"

    @property
    def has_ratings(self) -> bool:
        """Whether the training data had ratings. False for implicit feedback, such as purchases or clicks."""
        return self.scorer is not None

    @property
    def rating_scorer(self) -> CompositeScorer:
        """The fitted rating model. Raises InvalidInputError for implicit feedback."""
        if self.scorer is None:
            raise InvalidInputError(
                "This recommender learned from purchases or clicks, so it has no ratings to predict."
            )
        return self.scorer

    @property
    def item_names(self) -> pa.LargeStringArray:
        """Each item's title, or its id if it has no title."""
        return self.items.text if self.titles is None else pc.coalesce(self.titles, self.items.text)

    @property
    def catalog(self) -> ItemCatalog:
        """The items' ids, titles and attributes, with the cache of their filters."""
        return self._catalog

    def predict(self, users: Any, items: Any, time: Any = None) -> np.ndarray:
        """Predicts the rating of each (user, item) pair. An unknown id gets the model's fallback, not NaN.

        Args:
            users: The user id of each pair, or one id for all pairs.
            items: The item id of each pair, or one id for all pairs.
            time: The time of each pair, or one time for all pairs. None means the present.

        Returns:
            (pairs,) ratings, clipped to the rating scale.

        Example:
            >>> import factorflow, pandas as pd
            >>> rows = [(1, 7, 5), (1, 8, 4), (2, 7, 5), (2, 9, 1), (3, 7, 4)]
            >>> model = factorflow.fit(pd.DataFrame(rows, columns=["user", "item", "rating"]))
            >>> model.predict([1, 2], 8).shape
            (2,)
        """
        pairs = self._find_pairs(users, items)
        return self.scale.clip(self.rating_scorer.predict(*pairs, _parse_times(time, len(pairs[0]))))

    def interval(
        self, users: Any, items: Any, level: float = 0.9, time: Any = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Computes a prediction interval for each pair. The first call runs `calibrate` if that is needed.

        Args:
            users: The user id of each pair, or one id for all pairs.
            items: The item id of each pair, or one id for all pairs.
            level: The fraction of true ratings that the intervals should contain, between 0 and 1.
            time: The time of each pair, or one time for all pairs. None means the present.

        Returns:
            The (pairs,) lower bounds and upper bounds, clipped to the rating scale.

        Example:
            >>> import factorflow, pandas as pd
            >>> rows = [(1, 7, 5), (1, 8, 4), (2, 7, 5), (2, 9, 1), (3, 7, 4)]
            >>> model = factorflow.fit(pd.DataFrame(rows, columns=["user", "item", "rating"]))
            >>> low, high = model.interval(1, 9, level=0.8)
            >>> (low <= high).tolist()
            [True]
        """
        if not 0 < level < 1:
            raise InvalidInputError(f"The level is {level}. It must lie between 0 and 1, such as 0.9.")
        pairs, scorer = self._find_pairs(users, items), self.rating_scorer
        times = _parse_times(time, len(pairs[0]))
        predicted = self.scale.clip(scorer.predict(*pairs, times))
        if (variance := scorer.predict_variance(*pairs, times)) is None:
            half_widths = self._ensure_calibration().compute_half_widths(
                self.histories.get_counts(pairs[0]), level
            )
        else:
            half_widths = scorer.trained.compute_interval_z_scores(np.array(level)) * np.sqrt(variance)
        return self.scale.clip(predicted - half_widths), self.scale.clip(predicted + half_widths)

    def chance_of_like(self, users: Any, items: Any) -> np.ndarray:
        """Estimates the probability of a rating in the top 30% of the scale, such as 4 or 5 of five stars.

        The first call runs `calibrate` if that is needed.

        Args:
            users: The user id of each pair, or one id for all pairs.
            items: The item id of each pair, or one id for all pairs.

        Returns:
            (pairs,) probabilities.

        Example:
            >>> import factorflow, pandas as pd
            >>> rows = [(1, 7, 5), (1, 8, 4), (2, 7, 5), (2, 9, 1), (3, 7, 4)]
            >>> model = factorflow.fit(pd.DataFrame(rows, columns=["user", "item", "rating"]))
            >>> model.chance_of_like(1, [8, 9]).shape
            (2,)
        """
        pairs = self._find_pairs(users, items)
        predicted = self.rating_scorer.predict(*pairs)
        if (variance := self.rating_scorer.predict_variance(*pairs)) is None:
            return self._ensure_calibration().predict_relevance(predicted)
        return ndtr((predicted - self.scale.relevance_threshold) / np.sqrt(variance))

    def calibrate(self, data: Dataset | None = None, settings: FitSettings | None = None) -> Self:
        """Measures the errors that `interval` and `chance_of_like` use, by fitting the rating model again.

        Args:
            data: The training data. By default it is rebuilt from the stored histories.
            settings: The settings of the fit. By default they are the stored ones.

        Returns:
            A calibrated copy, whose calibration `save` stores. It is this same object if that is calibrated
            already, has no ratings, or has a rating model that predicts its own variance.

        Example:
            >>> import factorflow, pandas as pd
            >>> rows = [(1, 7, 5), (1, 8, 4), (2, 7, 5), (2, 9, 1), (3, 7, 4)]
            >>> model = factorflow.fit(pd.DataFrame(rows, columns=["user", "item", "rating"]))
            >>> calibrated = model.calibrate()
            >>> calibrated is model, calibrated.calibrate() is calibrated
            (False, True)
        """
        unknown = np.array([UNKNOWN], np.int32)
        if (
            self.calibration
            or self.scorer is None
            or self.scorer.predict_variance(unknown, unknown) is not None
        ):
            return self
        data = self._rebuild_training_data() if data is None else data
        settings = settings or FitSettings.from_values(**self.settings)
        with limit_blas_threads():
            calibration = Calibration.fit(settings.build_rating_model(), data, settings.seed)
        return replace(self, calibration=calibration)

    def recommend(
        self,
        users: Any,
        n: int = 10,
        exclude: Any = None,
        among: Any = None,
        *,
        time: Any = None,
        where: Where | None = None,
        max_per: Where | None = None,
    ) -> pd.DataFrame:
        """Recommends items to each user, on all cores. An unknown user gets trending or popular items.

        Args:
            users: The user ids.
            n: The maximum number of items per user.
            exclude: The ids of items that must not be recommended.
            among: The ids of the only items that may be recommended. None allows every item.
            time: The request time of each user, or one time for all. None means that of the latest event.
            where: A filter on the items' attributes, such as `{"price": {"$lte": 100}}`, or its JSON text.
            max_per: The most items in a result that may share a column's value, such as `{"brand": 2}`.

        Returns:
            The columns user, rank, item, score, rating and known_user, and title if the items have titles.

        Example:
            >>> import factorflow, pandas as pd
            >>> rows = [(1, 7, 5), (1, 8, 4), (2, 7, 5), (2, 9, 1), (3, 7, 4)]
            >>> model = factorflow.fit(pd.DataFrame(rows, columns=["user", "item", "rating"]))
            >>> model.recommend([1, 2], n=1)[["user", "item"]].to_numpy().tolist()
            [['1', '9'], ['2', '8']]
        """
        user_ids = encode_ids(users)
        queries = self.build_queries(user_ids, time)
        result = self.rank(queries, n, exclude, among, where=where, max_per=max_per, parallel=True)
        return result.to_table(user_ids.dictionary_decode()).to_pandas(use_threads=False)

    def rank(
        self,
        queries: Queries,
        n: int = 10,
        exclude: Any = None,
        among: Any = None,
        *,
        where: Where | None = None,
        max_per: Where | None = None,
        parallel: bool = False,
    ) -> TopNResult:
        """Runs queries through the ranking pipeline. It is `recommend` without the cost of a DataFrame.

        Args:
            queries: The result of one of this recommender's `build_` methods.
            n: The maximum number of items per query.
            exclude: The ids of items that must not be recommended.
            among: The ids of the only items that may be recommended. None allows every item.
            where: A filter on the items' attributes, such as `{"price": {"$lte": 100}}`, or its JSON text.
            max_per: The most items in a result that may share a column's value, such as `{"brand": 2}`.
            parallel: Whether a large batch uses all cores instead of the calling thread.

        Returns:
            The top items. Its `to_dicts()` returns a dict for each query, with lists under item, score,
            rating and title, and a boolean under known_user.

        Example:
            >>> import factorflow, pandas as pd
            >>> rows = [(1, 7, 5), (1, 8, 4), (2, 7, 5), (2, 9, 1), (3, 7, 4)]
            >>> model = factorflow.fit(pd.DataFrame(rows, columns=["user", "item", "rating"]))
            >>> (result,) = model.rank(model.build_queries(["1"])).to_dicts()
            >>> result["item"], result["known_user"]
            (['9'], True)
        """
        n, item_filter = _validate_top_n(n), self.catalog.build_filter(exclude, among, where, max_per)
        top_n, has_history = self.pipeline.rank(queries, item_filter, n, self.scale, parallel=parallel)
        return TopNResult(*top_n, has_history, self.catalog)

    def build_queries(self, users: Any, time: Any = None) -> Queries:
        """Builds a query for each user id, with the user's stored history. An unknown user's is empty.

        Args:
            users: The user ids.
            time: The request time of each query, or one time for all. None means that of the latest event.

        Returns:
            The queries, for `rank`.

        Example:
            >>> import factorflow, pandas as pd
            >>> rows = [(1, 7, 5), (1, 8, 4), (2, 7, 5), (2, 9, 1), (3, 7, 4)]
            >>> model = factorflow.fit(pd.DataFrame(rows, columns=["user", "item", "rating"]))
            >>> len(model.build_queries([1, 2, "unknown"], time="2024-06-01"))
            3
        """
        return self.build_indexed_queries(self.users.find_indices(users), time)

    def build_indexed_queries(self, users: np.ndarray, time: Any = None) -> Queries:
        """Builds queries as `build_queries` does, for users whose indices are known already.

        Args:
            users: (queries,) int32 indices into `self.users`, −1 for an unknown user.
            time: The request time of each query, or one time for all. None means that of the latest event.

        Returns:
            The queries, for `rank`.

        Example:
            >>> import factorflow, pandas as pd
            >>> rows = [(1, 7, 5), (1, 8, 4), (2, 7, 5), (2, 9, 1), (3, 7, 4)]
            >>> model = factorflow.fit(pd.DataFrame(rows, columns=["user", "item", "rating"]))
            >>> len(model.build_indexed_queries(model.users.find_indices([1, 2])))
            2
        """
        times = _parse_times(time, len(users))
        return Queries(users, self.histories, self.scorer, len(self.items), times, self.latest_time)

    def build_event_queries(self, events: Events, users: Any = None, time: Any = None) -> Queries:
        """Builds a query for each row of events that are not stored in this recommender. It is not changed.

        Args:
            events: One row for each query, with indices into `self.items`, as `encode_events` returns.
            users: The user id of each row, whose stored history is merged with it. None for no such merge.
            time: The request time of each query, or one time for all. None means that of the latest event.

        Returns:
            The queries, for `rank`.

        Example:
            >>> import factorflow, pandas as pd
            >>> rows = [(1, 7, 5), (1, 8, 4), (2, 7, 5), (2, 9, 1), (3, 7, 4)]
            >>> model = factorflow.fit(pd.DataFrame(rows, columns=["user", "item", "rating"]))
            >>> queries = model.build_event_queries(model.encode_events([8], ratings=[5]), users=[3])
            >>> model.rank(queries).to_dicts()[0]["item"]
            ['9']
        """
        events = set_default_time(events, self.latest_time)
        if users is None:
            return self.build_indexed_queries(np.full(len(events), UNKNOWN), time).with_events(events)
        queries = self.build_queries(users, time)
        is_any_known = queries.users.max(initial=UNKNOWN) > UNKNOWN
        return queries.with_events(queries.events.merge(events) if is_any_known else events)

    def encode_events(
        self, items: Any, ratings: Any = None, counts: Any = None, timestamps: Any = None, types: Any = None
    ) -> Events:
        """Converts one user's events to a history. Unknown items, and types with a weight of 0, are dropped.

        Args:
            items: The item id of each event, in order.
            ratings: The rating of each event. None for implicit feedback.
            counts: For implicit feedback, the quantity of each event, negative for a return. None means 1.
            timestamps: The Unix timestamp of each event, in seconds. None means that of the latest event.
            types: For implicit feedback, the name of each event's type, such as "view", or None.

        Returns:
            One row of events in time order, for `build_event_queries`.

        Example:
            >>> import factorflow, pandas as pd
            >>> model = factorflow.fit(pd.DataFrame({"user": [1, 1, 2], "item": [7, 8, 7]}))
            >>> model.encode_events([7, 8], types=["view", "purchase"]).values.tolist()
            [1.0, 5.0]
        """
        indices = self.items.find_indices(items)
        if ratings is None and self.has_ratings and len(indices):
            raise InvalidInputError("Each item needs a rating.")
        for name, column in {
            "ratings": ratings,
            "counts": counts,
            "timestamps": timestamps,
            "types": types,
        }.items():
            if column is not None and np.shape(column) != indices.shape:
                raise InvalidInputError(f"There are {len(indices):,} items but {np.size(column):,} {name}.")
        amounts = counts if ratings is None else ratings
        values = np.ones(len(indices), np.float32) if amounts is None else np.array(amounts, np.float32)
        is_retained, codes, event_weights = indices >= 0, None, {}
        if self.has_ratings:
            self.scale.validate_ratings(values)
        elif types is not None:
            event_weights = {name: self.get_event_weight(name) for name in dict.fromkeys(types) if name}
            codes = encode_event_types(types, event_weights)
            values = compute_event_values(values, [event_weights.get(name, 1) for name in types])
        times = None if timestamps is None else np.array(timestamps, np.int64)
        entries = EventEntries(np.zeros(len(indices), np.int32), indices, values, times, codes, event_weights)
        is_retained &= self.has_ratings | (values != 0)
        return Events.from_entries(
            entries if is_retained.all() else entries.take(np.flatnonzero(is_retained)), 1
        )

    def get_event_weight(self, name: str) -> float:
        """Returns the weight that an event type had in training, or else its default weight.

        Args:
            name: The type's name, in any letter case. An unknown one raises InvalidInputError.

        Returns:
            The weight: negative for a type that undoes or opposes an interaction, and 0 for one to drop.

        Example:
            >>> import factorflow, pandas as pd
            >>> factorflow.fit(pd.DataFrame({"user": [1, 1, 2], "item": [7, 8, 7]})).get_event_weight("cart")
            3.0
        """
        if (weight := resolve_event_weight(name, self.histories.event_weights)) is None:
            raise InvalidInputError(
                f"The event type {name!r} is unknown. "
                f"Train with event_weights, as in {name}:1, to give it a weight."
            )
        return float(weight)

    def build_anonymous_query(self, items: Any, ratings: Any = None, time: Any = None) -> Queries:
        """Builds a query for a user who is known only by a history. Nothing is stored.

        Args:
            items: The ids of the items in the history, oldest first. Unknown items are ignored.
            ratings: The rating of each item, of which a repeated item keeps the last. None for implicit
                feedback.
            time: The request time. None means that of the latest event.

        Returns:
            One query, for `rank`.

        Example:
            >>> import factorflow, pandas as pd
            >>> rows = [(1, 7, 5), (1, 8, 4), (2, 7, 5), (2, 9, 1), (3, 7, 4)]
            >>> model = factorflow.fit(pd.DataFrame(rows, columns=["user", "item", "rating"]))
            >>> model.rank(model.build_anonymous_query([7, 9], [5, 2])).to_dicts()[0]["item"]
            ['8']
        """
        return self.build_event_queries(self.encode_events(items, ratings), time=time)

    def similar_items(
        self,
        items: Any,
        n: int = 10,
        exclude: Any = None,
        among: Any = None,
        where: Where | None = None,
        *,
        max_per: Where | None = None,
    ) -> pd.DataFrame:
        """Finds the most similar items to each item, by the ranker's similarity or else the rating model's.

        Args:
            items: The item ids. An unknown item gets no rows.
            n: The maximum number of similar items per item.
            exclude: The ids of items that must not be returned.
            among: The ids of the only items that may be returned. None allows every item.
            where: A filter on the items' attributes, such as `{"price": {"$lte": 100}}`, or its JSON text.
            max_per: The most items in a result that may share a column's value, such as `{"brand": 2}`.

        Returns:
            The columns item, rank, similar and score, and title if the items have titles. With `among`,
            `where` or `max_per`, popular items that pass the filter follow the related ones, up to `n`.

        Example:
            >>> import factorflow, pandas as pd
            >>> rows = [(1, 7, 5), (1, 8, 4), (2, 7, 5), (2, 9, 1), (3, 7, 4)]
            >>> model = factorflow.fit(pd.DataFrame(rows, columns=["user", "item", "rating"]))
            >>> model.similar_items(8, n=1)["similar"].tolist()
            ['7']
        """
        indices = self.items.find_indices(items)
        indices = indices[indices >= 0]
        n, item_filter = _validate_top_n(n), self.catalog.build_filter(exclude, among, where, max_per)
        fill = among is not None or bool(where) or bool(max_per)
        similar, scores, _ = find_similar_items(
            self.pipeline, self.scorer, indices, item_filter, n, fill=fill
        )
        rows, ranks = cells = np.nonzero(similar >= 0)
        columns = {
            "item": self.items.text.take(indices[rows]),
            "rank": (ranks + 1).astype(np.int32),
            "similar": self.items.text.take(similar[cells]),
            "score": scores[cells].astype(np.float64),
        }
        return self.catalog.build_table(similar[cells], columns).to_pandas(use_threads=False)

    def recommend_users(self, items: Any, n: int = 100) -> pd.DataFrame:
        """Finds the users for whom each item scores highest. Anonymous visits are left out.

        Args:
            items: The item ids. An unknown item, or one that the setting `item_filter` hides, gets no rows.
            n: The maximum number of users per item.

        Returns:
            The columns item, rank, user and score. A user who has the item appears only with `repeats`.

        Example:
            >>> import factorflow, pandas as pd
            >>> rows = [(1, 7, 5), (1, 8, 4), (2, 7, 5), (2, 9, 1), (3, 7, 4)]
            >>> model = factorflow.fit(pd.DataFrame(rows, columns=["user", "item", "rating"]))
            >>> sorted(model.recommend_users(8)["user"])
            ['2', '3']
        """
        indices, visible = self.items.find_indices(items), self.catalog.visible_items
        indices = indices[(indices >= 0) & (visible is None or visible[indices])]
        users = list_named_users(self.users)
        users = users[self.histories.get_counts(users) > 0]
        finder = AudienceFinder(self.pipeline, self.scale, self.build_indexed_queries, users)
        rows, ranks, top_users, scores = finder.find_users(indices, _validate_top_n(n))
        columns = {
            "item": self.items.text.take(indices[rows]),
            "rank": ranks,
            "user": self.users.text.take(top_users),
            "score": scores,
        }
        return pa.table(columns).to_pandas(use_threads=False)

    def explain(self, user: Any, item: Any, n: int = 5) -> pd.DataFrame:
        """Finds the items in a user's history that contribute most to an item's score.

        Args:
            user: One user id.
            item: One item id.
            n: The maximum number of history items to return.

        Returns:
            The columns item, rating and contribution, any that the ranker adds, and title if the items have
            titles. Only positive contributions are listed, largest first. The ranker two-stage adds reason:
            "related" for an item that led to this one, "buy again" for the item itself, or "trending",
            whose row has no item.

        Example:
            >>> import factorflow, pandas as pd
            >>> rows = [(1, 7, 5), (1, 8, 4), (2, 7, 5), (2, 9, 1), (3, 7, 4)]
            >>> model = factorflow.fit(pd.DataFrame(rows, columns=["user", "item", "rating"]))
            >>> model.explain(2, 8)["item"].tolist()
            ['7']
        """
        return self.explain_query(self.build_queries([user]), item, n).to_pandas(use_threads=False)

    def explain_query(self, query: Queries, item: Any, n: int = 5) -> pa.Table:
        """Explains an item's score as `explain` does, for a history that need not be stored.

        Args:
            query: One query, from one of this recommender's `build_` methods.
            item: One item id.
            n: The maximum number of history items to return.

        Returns:
            An Arrow table with the columns of `explain`.

        Example:
            >>> import factorflow, pandas as pd
            >>> rows = [(1, 7, 5), (1, 8, 4), (2, 7, 5), (2, 9, 1), (3, 7, 4)]
            >>> model = factorflow.fit(pd.DataFrame(rows, columns=["user", "item", "rating"]))
            >>> model.explain_query(model.build_anonymous_query([7], [5]), 8)["item"].to_pylist()
            ['7']
        """
        (index,), n = self.items.find_indices([item]), _validate_top_n(n)
        items, contributions, ranker_columns = self.pipeline.explain_score(query, int(index))
        positive = np.flatnonzero(contributions > 0)
        top = positive[np.argsort(-contributions[positive], kind="stable")[:n]]
        ratings = dict(zip(query.histories.indices, query.histories.data.tolist(), strict=True))
        indices = pa.array(items[top], mask=items[top] < 0)
        columns = {
            "item": self.items.text.take(indices),
            "rating": pa.array(
                [ratings.get(item) if self.has_ratings else None for item in items[top]], pa.float64()
            ),
            "contribution": contributions[top],
        } | {name: values[top] for name, values in ranker_columns.items()}
        return self.catalog.build_table(indices, columns)

    def search_items(self, text: str, n: int = 10, where: Where | None = None) -> dict[str, list[Any]]:
        """Finds the items whose id equals a text, or whose name contains each of its words.

        Args:
            text: The words, in any order and case. An item's name is its title, or its id if it has no title.
            n: The maximum number of items to return.
            where: A filter on the items' attributes, as for `recommend`.

        Returns:
            Lists under item and title. Whole names come first, then whole words, prefixes and parts of words,
            each by popularity.

        Example:
            >>> import factorflow, pandas as pd
            >>> rows = [(1, 7, 5), (1, 8, 4), (2, 7, 5), (2, 9, 1), (3, 7, 4)]
            >>> model = factorflow.fit(pd.DataFrame(rows, columns=["user", "item", "rating"]))
            >>> model.search_items("7")
            {'item': ['7'], 'title': [None]}
        """
        top = self.catalog.search_items(
            text, self.pipeline.popularity.user_fractions, _validate_top_n(n), where
        )
        return {"item": self.items.get_ids(top), "title": self.catalog.get_titles(top)}

    def update_items(self, rows: Iterable[Mapping[str, Any]], *, skip_invalid: bool = False) -> Self:
        """Changes items' attributes, and adds items, without retraining. No item's index changes.

        Args:
            rows: A dict for each change, with the id under item and the new values by column. None clears a
                value, title sets the title, and an unknown column is added.
            skip_invalid: Whether to drop a value that does not fit its column, instead of raising an error.

        Returns:
            A new recommender that shares this one's other arrays. This one is unchanged.

        Example:
            >>> import factorflow, pandas as pd
            >>> rows = [(1, 7, 5), (1, 8, 4), (2, 7, 5), (2, 9, 1), (3, 7, 4)]
            >>> model = factorflow.fit(pd.DataFrame(rows, columns=["user", "item", "rating"]))
            >>> updated = model.update_items([{"item": 8, "stock": 0}, {"item": 10, "stock": 3}])
            >>> updated.recommend(3, where={"stock": {"$gt": 0}})["item"].tolist()
            ['10']
        """
        return self._with_catalog(update_catalog(self.catalog, rows, skip_invalid=skip_invalid))

    def replace_items(self, items: Any) -> Self:
        """Replaces the item table without retraining. An item that it lacks then matches no filter.

        Args:
            items: Any source that the setting `items` accepts.

        Returns:
            A new recommender with the table's titles, attributes and new items. This one is unchanged.

        Example:
            >>> import factorflow, pandas as pd
            >>> rows = [(1, 7, 5), (1, 8, 4), (2, 7, 5), (2, 9, 1), (3, 7, 4)]
            >>> model = factorflow.fit(pd.DataFrame(rows, columns=["user", "item", "rating"]))
            >>> replaced = model.replace_items(pd.DataFrame({"item": [8, 9], "price": [20, 5]}))
            >>> replaced.recommend(3, where={"price": {"$lt": 10}})["item"].tolist()
            ['9']
        """
        from factorflow.readers.features import read_features  # see fold_in

        table = items if isinstance(items, FeatureTable) else read_features(items, "item")
        return self._with_catalog(replace_item_table(self.catalog, table))

    def fold_in(self, ratings: Any, **settings: Any) -> Self:
        """Adds events, users and items without retraining. An event without a time follows the stored ones.

        Args:
            ratings: `Ratings`, or any source that `read_ratings` accepts.
            **settings: The reading settings, as for `read_ratings`.

        Returns:
            A new recommender that shares this one's arrays. This one is unchanged.

        Example:
            >>> import factorflow, pandas as pd
            >>> rows = [(1, 7, 5), (1, 8, 4), (2, 7, 5), (2, 9, 1), (3, 7, 4)]
            >>> model = factorflow.fit(pd.DataFrame(rows, columns=["user", "item", "rating"]))
            >>> extended = model.fold_in(pd.DataFrame({"user": [4], "item": [7], "rating": [5]}))
            >>> len(model.users), len(extended.users)
            (3, 4)
        """
        # Imported here, so that loading and serving a model do not import the readers.
        from factorflow.readers.settings import ReadSettings
        from factorflow.readers.sources import read_ratings

        source = read_ratings(ratings, ReadSettings.from_values(**settings), self.histories.event_weights)
        data = build_dataset(source, LocalEngine(threads=1), keep_order=True)
        if data.has_ratings != self.has_ratings:
            feedback = "ratings" if self.has_ratings else "purchases or clicks"
            raise InvalidInputError(
                f"This recommender learned from {feedback}, and can fold in only more of those."
            )
        if self.has_ratings:
            self.scale.validate_ratings(np.array([data.summary.min_rating, data.summary.max_rating]))
        fitted = self._fitted_items
        items = fitted.with_segment(data.items[fitted.find_indices(data.items) < 0])
        event_counts = [len(segment.items) for segment in self.histories.folded_segments]
        # A segment's scorer cannot learn of new items, so they make all folded-in users one segment.
        kept_count = 0 if items is not fitted else count_kept_segments(event_counts, data.summary.event_count)
        return self._refit_folded_users(kept_count, data, items)

    def without_user(self, user: Any) -> Self:
        """Removes a user's id, history and parameters.

        Args:
            user: One user id.

        Returns:
            A copy without the user, or this same object if the user is unknown.

        Example:
            >>> import factorflow, pandas as pd
            >>> rows = [(1, 7, 5), (1, 8, 4), (2, 7, 5), (2, 9, 1), (3, 7, 4)]
            >>> model = factorflow.fit(pd.DataFrame(rows, columns=["user", "item", "rating"]))
            >>> len(model.without_user(1).users)
            2
        """
        if self.users.find_indices([user])[0] == UNKNOWN:
            return self
        if len(self.histories.folded_segments) > 1:
            return self._merge_segments().without_user(user)
        # A trained user who has also been folded in has two indices.
        indices = {int(users.find_indices([user])[0]) for users in (self.users, self._trained_users)} - {
            UNKNOWN
        }
        histories, scorer, pipeline = self.histories, self.scorer, self.pipeline
        for index in sorted(indices, reverse=True):
            histories, scorer = histories.without_user(index), scorer and scorer.without_user(index)
            pipeline = pipeline.without_user(index)
        users = self.users.without_id(user)
        reduced = replace(self, users=users, histories=histories, scorer=scorer, pipeline=pipeline)
        if histories.folded is None:
            return reduced
        if not len(folded := histories.folded_segments[0]):
            return replace(reduced, users=reduced._trained_users, histories=replace(histories, folded=None))
        rows = histories.get_rows(len(histories.trained) + np.arange(len(folded)), len(self.items))
        return replace(reduced, scorer=scorer and scorer.with_folded_users(rows))

    def save(self, directory: str | os.PathLike[str] | StoragePath) -> None:
        """Saves the recommender as JSON and array files, atomically replacing any model in the directory.

        Args:
            directory: A path, or an hdfs:// or s3:// URI. A directory that holds other files is rejected.

        Example:
            >>> import factorflow, pandas as pd
            >>> rows = [(1, 7, 5), (1, 8, 4), (2, 7, 5), (2, 9, 1), (3, 7, 4)]
            >>> model = factorflow.fit(pd.DataFrame(rows, columns=["user", "item", "rating"]))
            >>> model.save("my-model")
        """
        save_object(self._merge_segments(), StoragePath.parse(directory), registry.find_kind_modules)

    @classmethod
    def load(cls, directory: str | os.PathLike[str] | StoragePath, *, memory_map: bool = True) -> Recommender:
        """Loads a recommender that `save` wrote. `factorflow.load` also accepts MLflow models.

        Args:
            directory: A path, or an hdfs:// or s3:// URI.
            memory_map: Whether to map the arrays. If false they are copied, so the files may be overwritten.

        Returns:
            The recommender.

        Example:
            >>> import factorflow, pandas as pd
            >>> rows = [(1, 7, 5), (1, 8, 4), (2, 7, 5), (2, 9, 1), (3, 7, 4)]
            >>> model = factorflow.fit(pd.DataFrame(rows, columns=["user", "item", "rating"]))
            >>> model.save("my-model")
            >>> type(model).load("my-model", memory_map=False)
            <Recommender: em-svd, ranker ease, 3 users, 3 items>
        """
        return load_object(StoragePath.parse(directory), registry.find_kind_modules, memory_map=memory_map)

    @cached_property
    def _catalog(self) -> ItemCatalog:
        return ItemCatalog(self.items, self.titles, self.attributes, self.settings.get("item_filter"))

    @property
    def _trained_users(self) -> SegmentedVocabulary:
        return SegmentedVocabulary(
            self.users.segments[: len(self.users.segments) - len(self.histories.folded_segments)]
        )

    @property
    def _fitted_items(self) -> SegmentedVocabulary:
        """`items` without the last segments that only the item table refers to, which `fold_in` reorders."""
        count = max(self.pipeline.ranked_item_count, self.scorer.item_count if self.scorer else 0)
        if count < len(self.items):
            count = max(
                [count, *(int(part.items.max(initial=0)) + 1 for part in self.histories.folded_segments)]
            )
        ends = np.cumsum([len(segment) for segment in self.items.segments])
        return SegmentedVocabulary(self.items.segments[: np.searchsorted(ends, count) + 1])

    def _find_pairs(self, users: Any, items: Any) -> tuple[np.ndarray, np.ndarray]:
        """Returns the indices of the ids `users` and `items`, broadcast to the same length."""
        rows, columns = self.users.find_indices(users), self.items.find_indices(items)
        if len(rows) != len(columns) and 1 not in (len(rows), len(columns)):
            raise InvalidInputError(
                f"There are {len(rows):,} users but {len(columns):,} items. Pass as many, or one."
            )
        rows, columns = np.broadcast_arrays(rows, columns)
        return rows, columns

    def _ensure_calibration(self) -> Calibration:
        """Calls `calibrate` at most once. The result is cached outside the fields, which are immutable."""
        if "_cached_calibration" not in vars(self):
            vars(self)["_cached_calibration"] = self.calibrate().calibration
        return vars(self)["_cached_calibration"]

    def _rebuild_training_data(self) -> Dataset:
        users, items, engine = self.users.segments[0], self.items.segments[0], LocalEngine()
        block = Block(0, self.histories.get_rows(np.arange(len(users)), len(items)))
        return Dataset(engine, users, items, engine.distribute([block]), DatasetStatistics.from_block(block))

    def _refit_folded_users(self, kept_count: int, data: Dataset | None, items: SegmentedVocabulary) -> Self:
        """Fits the users of `data` and those after the first `kept_count` folded-in segments together.

        `items` are `_fitted_items` and the new items of `data`.
        """
        trained, latest_time = self._trained_users, self.latest_time
        kept = SegmentedVocabulary(self.users.segments[: len(trained.segments) + kept_count])
        vocabularies = [*self.users.segments[len(kept.segments) :], *([] if data is None else [data.users])]
        users = Vocabulary.from_values(pa.concat_arrays([vocabulary.text for vocabulary in vocabularies]))
        entries = [self.histories.get_events(self.users.find_indices(users)).to_entries()]
        if data is not None:
            if latest_time is not None and data.summary.time_range is not None:
                latest_time = max(latest_time, data.summary.time_range[1])
            entries += list_entries(data, users, items, latest_time)
        events = Events.from_entries(EventEntries.concatenate(entries), len(users))
        histories = self.histories.with_folded_users(
            events, len(items), kept_count, has_ratings=self.has_ratings
        )
        rows = histories.get_rows(len(kept) + np.arange(len(users)), len(items))
        extended = (
            self._with_items(items, events, rows, users) if len(items) > len(self._fitted_items) else self
        )
        kept_sizes = [len(segment) for segment in kept.segments[len(trained.segments) :]]
        scorer = extended.scorer and extended.scorer.with_folded_users(rows, kept_sizes)
        return replace(
            extended,
            users=kept.with_segment(users),
            histories=histories,
            scorer=scorer,
            latest_time=latest_time,
        )

    def _merge_segments(self) -> Self:
        """Returns a recommender whose folded-in users are in one segment, as the stored format requires."""
        if len(self.histories.folded_segments) <= 1:
            return self
        return self._refit_folded_users(0, None, self._fitted_items)

    def _with_items(
        self, items: SegmentedVocabulary, events: Events, rows: csr_array, users: Vocabulary
    ) -> Self:
        """Extends `_fitted_items` to `items`. `rows` aggregate the `events` of the new items' `users`."""
        count = len(self._fitted_items)
        others = Vocabulary.from_values(self.items.text[count:])
        catalog = reindex_catalog(
            self.catalog, items.with_segment(others[items.find_indices(others) < 0]), count
        )
        pipeline = self.pipeline.with_item_count(count).with_items(events, rows, self.scorer)
        scorer = self.scorer and self.scorer.with_items(rows, self._trained_users.find_indices(users))
        return replace(self, pipeline=pipeline, scorer=scorer)._with_catalog(catalog)

    def _with_catalog(self, catalog: ItemCatalog) -> Self:
        """Returns a copy with `catalog`, whose items beyond those of the pipeline have no events."""
        new_items, tags = np.arange(self.pipeline.item_count, len(catalog.ids)), []
        if len(new_items) and catalog.attributes and isinstance(self.pipeline.ranking, SequenceRanking):
            tags = derive_tags(catalog.attributes, new_items)
        pipeline = self.pipeline.with_item_count(len(catalog.ids), tags)
        updated = replace(
            self, items=catalog.ids, titles=catalog.titles, attributes=catalog.attributes, pipeline=pipeline
        )
        vars(updated)["_catalog"] = catalog  # keeps its search index
        return updated


def _validate_top_n(n: int) -> int:
    if not isinstance(n, int | np.integer) or n < 1:
        raise InvalidInputError(f"n is {n!r}. It must be a whole number of at least 1.")
    return int(n)


def _parse_times(time: Any, count: int) -> np.ndarray | None:
    return None if time is None else parse_times(time, count)
