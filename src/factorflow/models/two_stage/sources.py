"""The first stage: fits every source, merges their candidates, and builds the re-ranker's features."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import numpy as np

from factorflow.data.events import Events
from factorflow.linalg.jit import kernel
from factorflow.models.two_stage import content, embeddings, linear, neighbours
from factorflow.models.two_stage.contexts import CONTEXT_FEATURES, LONG, MEDIUM, SHORT, Contexts
from factorflow.models.two_stage.own_items import OWN_FEATURES, OwnItems
from factorflow.models.two_stage.retrieval import Candidates, Eligibility
from factorflow.models.two_stage.sequences import TrainingSequences, compute_time_quantiles
from factorflow.models.two_stage.trends import ITEM_FEATURES, MEAN_LOG_STEP, Trends
from factorflow.serialization import Serializable, stored_as

SOURCE_NAMES = (
    "trending",
    "transitions",
    "co_occurrence",
    "sequential_ridge",
    "ease",
    "content",
    "own_items",
)
"""In the order of the bits of `Candidates.sources`."""
TRENDING_COUNT, RIDGE_COUNT, EASE_COUNT, CONTENT_COUNT = 30, 50, 30, 40
CONTENT_EVIDENCE = 0.05
"""The co-occurrence that identical attributes are worth, in similar items and explanations."""
_GROUP_SIZES = {
    "neighbours": neighbours.FEATURE_COUNT,
    "linear": linear.FEATURE_COUNT,
    "embeddings": embeddings.FEATURE_COUNT,
    "content": content.FEATURE_COUNT,
    "item": len(ITEM_FEATURES),
    "context": len(CONTEXT_FEATURES),
    "history": 4,
    "relative": 12,
    "own": len(OWN_FEATURES),
}
COLUMNS = {
    name: slice(*bounds)
    for name, bounds in zip(_GROUP_SIZES, pairwise(accumulate(_GROUP_SIZES.values(), initial=0)), strict=True)
}
"""The columns of each group of features. Only a fit with repeats has the last group."""
_RELATIVE_FEATURES = {
    "transitions": ("neighbours", SHORT * neighbours.CHANNEL_COUNT + neighbours.FORWARD),
    "co_occurrence": ("neighbours", MEDIUM * neighbours.CHANNEL_COUNT + neighbours.NEARBY),
    "long_co_occurrence": ("neighbours", LONG * neighbours.CHANNEL_COUNT + neighbours.NEARBY),
    "ridge": ("linear", linear.RIDGE),
    "recent_ease": ("linear", linear.EASE_RECENT),
    "ease": ("linear", linear.EASE_ALL),
    "embeddings": ("embeddings", MEDIUM),
    "content": ("content", MEDIUM),
    "trend": ("item", 2),
    "own": ("own", OWN_FEATURES.index("visits_decayed_slowly")),
    "own_weeks": ("own", OWN_FEATURES.index("events_decayed_in_weeks")),
    "own_baskets": ("own", OWN_FEATURES.index("basket_shares")),
}
"""The features that are repeated as fractions of the query's largest value."""
_RELATIVE_COLUMNS = np.array([COLUMNS[group].start + index for group, index in _RELATIVE_FEATURES.values()])
RELATIVE_COLUMNS = {name: COLUMNS["relative"].start + index for index, name in enumerate(_RELATIVE_FEATURES)}


@dataclass(frozen=True)
class CandidateSources(Serializable, kind="two-stage-sources", since=2):
    trends: Trends = stored_as("trends")
    neighbours: neighbours.Neighbours = stored_as("neighbours")
    linear: linear.LinearModels = stored_as("linear")
    embeddings: embeddings.Embeddings = stored_as("embeddings")
    content: content.Content | None = stored_as("content")
    rating_range: tuple[float, float] | None = stored_as("rating_range")
    """None for implicit feedback."""
    has_own_features: bool = stored_as("has_own_features")

    @classmethod
    def fit(
        cls, sequences: TrainingSequences, rng: np.random.Generator, *, repeats: bool
    ) -> CandidateSources:
        data = sequences.data
        time_quantiles = compute_time_quantiles(data, sequences.selector)
        trends = Trends.fit(sequences, time_quantiles, repeats=repeats)
        pairs = neighbours.Neighbours.fit(sequences, trends.counts, time_quantiles)
        terms = content.Content.fit(data.item_features, trends.features[:, 1])
        co_occurrences = pairs.get_matrix(neighbours.NEARBY)
        return cls(
            trends,
            pairs,
            linear.LinearModels.fit(sequences, trends.features[:, 0]),
            data.engine.run(
                embeddings.Embeddings.fit, co_occurrences, terms and terms.vectors, *rng.spawn(1)
            ),
            terms,
            (data.summary.min_rating, data.summary.max_rating) if data.has_ratings else None,
            repeats,
        )

    @property
    def item_count(self) -> int:
        return len(self.trends.counts)

    @property
    def feature_count(self) -> int:
        return COLUMNS["own"].stop if self.has_own_features else COLUMNS["own"].start

    def build_eligibility(self, events: Events, allowed: np.ndarray | None, *, repeats: bool) -> Eligibility:
        """Blocks the items in each history, or with `repeats` only those that the user has opposed."""
        if repeats:
            events = (
                events.select_opposed(self.item_count)
                if self.rating_range is None
                else events.filter(np.zeros(0, bool))
            )
        return Eligibility(events.indptr, events.items, np.zeros(0, np.bool_) if allowed is None else allowed)

    def generate(
        self,
        events: Events,
        times: np.ndarray,
        eligibility: Eligibility,
        min_count: int = 0,
        required_item: int | None = None,
    ) -> tuple[Candidates, np.ndarray]:
        """Returns each query's candidates, and their (candidates, feature_count) features.

        Args:
            events: The history of each query.
            times: The request time of each query.
            eligibility: The items that may be candidates.
            min_count: A query gets at least this many candidates, if there are as many eligible items.
            required_item: A further candidate of every query, even if it is not eligible.
        """
        strengths = self.compute_strengths(events)
        contexts = Contexts.from_events(events, strengths, times)
        head_scores = self.linear.score(contexts)
        own = (
            OwnItems.from_events(events, strengths, times, self.item_count) if self.has_own_features else None
        )
        retrieved = [
            self.trends.retrieve(eligibility, max(TRENDING_COUNT, min_count)),
            self.neighbours.retrieve_transitions(contexts, eligibility),
            self.neighbours.retrieve_co_occurrences(contexts, eligibility),
            [self.linear.retrieve(head_scores[linear.RIDGE], eligibility, RIDGE_COUNT)],
            [self.linear.retrieve(head_scores[linear.EASE_ALL], eligibility, EASE_COUNT)],
            [] if self.content is None else [self.content.retrieve(contexts, eligibility, CONTENT_COUNT)],
            [] if own is None else own.retrieve(eligibility, self.item_count),
        ]
        if required_item is not None:
            retrieved[0].append(np.full((len(events), 1), required_item, np.int32))
        candidates = Candidates.merge(retrieved, self.item_count)
        features = np.zeros((len(candidates.items), self.feature_count), np.float32)
        self.neighbours.write_features(contexts, candidates, features)
        self.linear.write_features(contexts, head_scores, candidates, features[:, COLUMNS["linear"]])
        self.embeddings.write_features(contexts, candidates, features[:, COLUMNS["embeddings"]])
        if self.content is not None:
            self.content.write_features(contexts, candidates, features[:, COLUMNS["content"]])
        if own is not None:
            own.write_features(candidates, self.item_count, features[:, COLUMNS["own"]])
        _write_item_features(
            contexts,
            candidates,
            self.trends.features,
            features[:, COLUMNS["item"].start : COLUMNS["history"].stop],
        )
        relative_columns = _RELATIVE_COLUMNS[self.feature_count > _RELATIVE_COLUMNS]
        _write_relative_features(candidates.indptr, relative_columns, COLUMNS["relative"].start, features)
        return candidates, features

    def attribute_item(
        self, events: Events, time: int, item: int, *, repeats: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the items of one history, followed by −1 for the trend, and each one's evidence for `item`.

        Evidence is on the scale of a probability: the item's weight in the history times its co-occurrence
        and content similarity with `item`, the fraction of the user's visits that had `item`, or its share of
        the trend, which counts as one more item of the history.
        """
        strengths, times = self.compute_strengths(events), np.array([time])
        contexts = Contexts.from_events(events, strengths, times)
        items, inverse = np.unique(np.append(contexts.items, item), return_inverse=True)
        similarities = self.neighbours.get_incoming(items, item)
        if self.content is not None:
            similarities += CONTENT_EVIDENCE * self.content.compute_cosines(items, item)
        evidence = similarities * np.bincount(inverse[:-1], contexts.views[:, MEDIUM], len(items))
        own = OwnItems.from_events(events, strengths, times, self.item_count)
        evidence[items == item] = (
            repeats * own.features[own.items == item, OWN_FEATURES.index("visit_share")].sum()
        )
        return np.append(items, -1), np.append(evidence, self.trends.scores[item] / (1 + len(contexts.items)))

    def compute_strengths(self, events: Events) -> np.ndarray:
        """Returns the interest that each event shows. It is negative for a negative event."""
        if self.rating_range is None:
            return np.copysign(np.sqrt(np.abs(events.get_weights())), events.values)
        low, high = self.rating_range
        return np.clip(0.25 + (events.values - low) / ((high - low) or 1), 0.25, 1.25, dtype=np.float32)

    def with_items(self, item_count: int, events: Events, tags: Sequence[Sequence[str]]) -> CandidateSources:
        events = events.filter(self.compute_strengths(events) > 0)
        trends = self.trends.with_items(item_count, events)
        return replace(
            self,
            trends=trends,
            neighbours=self.neighbours.with_items(item_count, events, trends.counts),
            linear=self.linear.with_items(item_count),
            embeddings=self.embeddings.with_items(item_count),
            content=self.content and self.content.with_items(item_count, tags),
        )


@kernel
def _write_item_features(
    contexts: Contexts, candidates: Candidates, item_features: np.ndarray, features: np.ndarray
) -> None:
    """Writes the groups item, context and history. The last compares the candidate with the history."""
    item_size, context_size = item_features.shape[1], contexts.features.shape[1]
    for query in range(len(contexts.indptr) - 1):
        popularity = growth = log_step = 0.0
        for index in range(contexts.indptr[query], contexts.indptr[query + 1]):
            item, weight = contexts.items[index], contexts.views[index, MEDIUM]
            popularity += weight * np.log(item_features[item, 0] + np.float32(0.01))
            growth += weight * item_features[item, 4]
            log_step += weight * item_features[item, MEAN_LOG_STEP]
        popularity = np.exp(popularity)
        for candidate in range(candidates.indptr[query], candidates.indptr[query + 1]):
            item, row = candidates.items[candidate], features[candidate]
            for column in range(item_size):
                row[column] = item_features[item, column]
            for column in range(context_size):
                row[item_size + column] = contexts.features[query, column]
            row[-4], row[-3], row[-2] = popularity, growth, item_features[item, 0] / popularity
            row[-1] = item_features[item, MEAN_LOG_STEP] - log_step


@kernel
def _write_relative_features(
    indptr: np.ndarray, columns: np.ndarray, first_column: int, features: np.ndarray
) -> None:
    for query in range(len(indptr) - 1):
        for index, column in enumerate(columns):
            largest = np.float32(1e-9)
            for candidate in range(indptr[query], indptr[query + 1]):
                largest = max(largest, abs(features[candidate, column]))
            for candidate in range(indptr[query], indptr[query + 1]):
                features[candidate, first_column + index] = features[candidate, column] / largest
