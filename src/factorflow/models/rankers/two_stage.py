"""The default ranker for data with timestamps: cheap candidate sources, and a re-ranker of the next event."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Literal, Self

import numpy as np

from factorflow.data.dataset import Dataset
from factorflow.data.events import Events
from factorflow.data.query_sampling import Holdout, SampledQueries, TimeHoldout
from factorflow.engine.local import LocalEngine
from factorflow.errors import InvalidInputError
from factorflow.linalg.jit import kernel
from factorflow.linalg.segments import counts_to_indptr
from factorflow.linalg.top_k import select_top_k
from factorflow.models.base import Explanation, SequenceRanker, SequenceRanking
from factorflow.models.two_stage import embeddings, linear, neighbours
from factorflow.models.two_stage.reranker import Examples, Reranker
from factorflow.models.two_stage.sequences import (
    HOLDOUT_FRACTION,
    LastEventHoldout,
    SequenceSelector,
    TrainingSequences,
    sample_queries,
)
from factorflow.models.two_stage.sources import (
    CONTENT_EVIDENCE,
    RELATIVE_COLUMNS,
    SOURCE_NAMES,
    CandidateSources,
)
from factorflow.serialization import stored_as

PRIOR_WEIGHTS = {
    "transitions": 0.3,
    "co_occurrence": 0.3,
    "ridge": 0.2,
    "ease": 0.2,
    "content": 0.2,
    "trend": 0.2,
    "own": 0.6,
}
"""The blend from which the re-ranker starts, and which it keeps if there are too few queries."""
EXAMPLE_BATCH_SIZE = 128


class TwoStage(SequenceRanker):
    """P(next item | history, time) = softmax of a small neural network over about 150 candidates.

    The candidates and their features come from transitions, co-occurrence, a sequential ridge regression,
    EASE, item embeddings, content, trends and the user's own items. The network learns from held-out events,
    with sources that were fitted without them. The sources are then fitted again on all events. An empty
    history gets the trending items.
    """

    uses_tags: ClassVar[bool] = True

    holdout: Literal["time", "last"] = "time"
    """What the re-ranker learns from: the newest tenth of all events, or each user's last events, for data
    that has an order but no shared clock."""

    def fit(self, data: Dataset, rng: np.random.Generator, *, repeats: bool) -> TwoStageRanking:
        if not data.has_events:
            raise InvalidInputError(
                "The ranker two-stage needs timestamps, and this data has none. Choose ease."
            )
        item_count = len(data.items) if data.item_features is None else data.item_features.matrix.shape[0]
        holdout = self._build_holdout(data)

        def fit_sources(excluded: Holdout | None) -> CandidateSources:
            sequences = TrainingSequences(data, item_count, SequenceSelector(data.has_ratings, excluded))
            return CandidateSources.fit(sequences, rng, repeats=repeats)

        queries = sample_queries(data, holdout, repeats=repeats)
        if not len(queries.times):
            sources = fit_sources(None)
            return TwoStageRanking(sources, Reranker.from_prior(_build_prior(sources)), {})
        sources = fit_sources(holdout)
        trend_column = sources.trends.select_trend_column(queries.targets.items)
        reranker, source_shares = data.engine.run(
            _fit_reranker, _set_trend_column(sources, trend_column), queries, repeats, *rng.spawn(1)
        )
        del sources
        return TwoStageRanking(_set_trend_column(fit_sources(None), trend_column), reranker, source_shares)

    def _build_holdout(self, data: Dataset) -> Holdout:
        if self.holdout == "last" or not data.has_timestamps:
            return LastEventHoldout.from_dataset(data)
        cutoff = data.compute_time_quantile(1 - HOLDOUT_FRACTION)
        assert data.summary.time_range is not None
        # If nearly all events share the first timestamp, nothing would be left to fit the sources on.
        return TimeHoldout(max(cutoff, data.summary.time_range[0] + 1))

    def estimate_driver_bytes(self, data: Dataset) -> int:
        head_size = linear.get_head_size(data.summary.event_count, len(data.items))
        pair_count = min(
            len(data.items) * neighbours.MAX_NEIGHBOURS,
            data.summary.event_count * 2 * neighbours.WINDOW,
            neighbours.MAX_ENTRY_COUNT,
        )
        element_count = min(len(data.items) * embeddings.RANK, embeddings.MAX_ELEMENT_COUNT)
        return linear.HEAD_COPIES * 4 * head_size**2 + 2 * 20 * pair_count + 3 * 4 * element_count


def _set_trend_column(sources: CandidateSources, column: int) -> CandidateSources:
    return replace(sources, trends=replace(sources.trends, trend_column=column))


def _build_prior(sources: CandidateSources) -> np.ndarray:
    prior = np.zeros(sources.feature_count, np.float32)
    prior[[RELATIVE_COLUMNS[name] for name in PRIOR_WEIGHTS]] = list(PRIOR_WEIGHTS.values())
    return prior


def _fit_reranker(
    sources: CandidateSources, queries: SampledQueries, repeats: bool, rng: np.random.Generator
) -> tuple[Reranker, dict[str, dict[str, float]]]:
    """Also returns the recall of each source. It is one task, so that the examples' features never move."""
    examples, source_shares = _build_examples(sources, queries, repeats)
    return Reranker.fit(examples, _build_prior(sources), rng), source_shares


def _build_examples(
    sources: CandidateSources, queries: SampledQueries, repeats: bool
) -> tuple[Examples, dict[str, dict[str, float]]]:
    """Returns the queries that have a target among their candidates, and the recall of each source."""
    count = len(queries.times)
    batches = [
        np.arange(start, min(start + EXAMPLE_BATCH_SIZE, count))
        for start in range(0, count, EXAMPLE_BATCH_SIZE)
    ]
    parts, hits, target_counts = zip(
        *LocalEngine().distribute(batches).collect(_label_candidates, sources, queries, repeats), strict=True
    )
    indptr = counts_to_indptr(np.concatenate([np.diff(part.indptr) for part in parts]))
    examples = Examples(indptr, *(np.concatenate([part[field] for part in parts]) for field in (1, 2, 3)))
    bits, target_count = np.concatenate(hits), sum(target_counts)
    return examples, {
        name: {
            "recall": np.count_nonzero(bits & 1 << index) / target_count,
            "unique_recall": np.count_nonzero(bits == 1 << index) / target_count,
        }
        for index, name in enumerate(SOURCE_NAMES)
    }


def _label_candidates(
    rows: np.ndarray, sources: CandidateSources, queries: SampledQueries, repeats: bool
) -> tuple[Examples, np.ndarray, int]:
    """Returns the examples of the queries `rows`, the sources of each retrieved target, and the target count.

    A query weighs as much as its strongest event type, which its targets share in proportion to theirs.
    """
    histories, targets = queries.histories.take_rows(rows), queries.targets.take_rows(rows)
    eligibility = sources.build_eligibility(histories, None, repeats=repeats)
    candidates, features = sources.generate(histories, queries.times[rows], eligibility)
    target_keys, inverse = np.unique(
        targets.compute_rows() * np.int64(sources.item_count) + targets.items, return_inverse=True
    )
    target_weights = np.zeros(len(target_keys), np.float32)
    np.maximum.at(target_weights, inverse, targets.get_weights())
    candidate_rows = np.repeat(np.arange(len(rows)), np.diff(candidates.indptr))
    keys = candidate_rows * sources.item_count + candidates.items
    matches = np.minimum(np.searchsorted(target_keys, keys), len(target_keys) - 1)
    labels = np.where(target_keys[matches] == keys, target_weights[matches], 0)
    totals, maxima = np.bincount(candidate_rows, labels, len(rows)), np.zeros(len(rows))
    np.maximum.at(maxima, candidate_rows[labels > 0], labels[labels > 0])
    labels = (labels * (maxima / np.maximum(totals, 1e-9))[candidate_rows]).astype(np.float32)
    examples = Examples(candidates.indptr, features, labels, queries.user_keys[rows])
    return examples.take(np.flatnonzero(totals)), candidates.sources[labels > 0], len(target_keys)


@dataclass(frozen=True)
class TwoStageRanking(SequenceRanking, kind="two-stage", since=2):
    sources: CandidateSources = stored_as("sources")
    reranker: Reranker = stored_as("reranker")
    source_shares: dict[str, dict[str, float]] = stored_as("source_shares")

    def rank(
        self,
        events: Events,
        times: np.ndarray,
        allowed: np.ndarray | None,
        depth: int,
        *,
        repeats: bool,
        blocked: Sequence[np.ndarray] = (),
    ) -> tuple[np.ndarray, np.ndarray]:
        eligibility = self.sources.build_eligibility(events, allowed, repeats=repeats).with_blocked(blocked)
        if not len(events.items):
            items = self.sources.trends.retrieve(eligibility, depth)[0]
            return items, np.where(items < 0, -np.inf, self.get_trending_scores()[items])
        candidates, features = self.sources.generate(events, times, eligibility, depth)
        probabilities = self.reranker.predict(candidates.indptr, features)
        arguments = events.counts == 0, self.get_trending_scores(), depth
        return _select_best(candidates.indptr, candidates.items, probabilities, *arguments)

    def score_item(
        self, events: Events, times: np.ndarray, item: int, depth: int, *, repeats: bool
    ) -> np.ndarray:
        eligibility = self.sources.build_eligibility(events, None, repeats=repeats)
        candidates, features = self.sources.generate(events, times, eligibility, depth, required_item=item)
        scores = self.reranker.predict(candidates.indptr, features)[candidates.items == item]
        blocked_rows = np.repeat(np.arange(len(events)), np.diff(eligibility.blocked_indptr))
        scores[blocked_rows[eligibility.blocked_items == item]] = -np.inf
        return scores

    def get_trending_scores(self) -> np.ndarray:
        return self.sources.trends.scores

    def similarity(self, items: np.ndarray) -> np.ndarray:
        similarity = self.sources.neighbours.compute_similarity(items)
        if self.sources.content is not None:
            similarity += CONTENT_EVIDENCE * self.sources.content.compute_similarity(items)
        return similarity

    def explain(self, events: Events, time: int, item: int, *, repeats: bool) -> Explanation:
        """The reasons' contributions are the shares of the sources' evidence for `item`, and sum to 1."""
        if item < 0:
            return Explanation(np.empty(0, np.int32), np.empty(0), {"reason": np.empty(0, str)})
        items, evidence = self.sources.attribute_item(events, time, item, repeats=repeats)
        reasons = np.select([items < 0, items == item], ["trending", "buy again"], "related")
        return Explanation(items, evidence / evidence.sum(), {"reason": reasons})

    def with_items(self, item_count: int, events: Events, tags: Sequence[Sequence[str]] = ()) -> Self:
        return replace(self, sources=self.sources.with_items(item_count, events, tags))

    def get_source_shares(self) -> dict[str, dict[str, float]]:
        return self.source_shares


@kernel
def _select_best(
    indptr: np.ndarray,
    items: np.ndarray,
    scores: np.ndarray,
    is_cold: np.ndarray,
    cold_scores: np.ndarray,
    depth: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Returns each query's `depth` best candidates. A query in `is_cold` uses `cold_scores` instead."""
    top_items = np.full((len(is_cold), depth), -1, np.int32)
    top_scores = np.full((len(is_cold), depth), -np.inf, np.float32)
    for query in range(len(is_cold)):
        start, stop = indptr[query], indptr[query + 1]
        if is_cold[query]:
            for index in range(start, stop):
                scores[index] = cold_scores[items[index]]
        indices, values = select_top_k(scores[start:stop].reshape(1, -1), depth)
        for rank in range(min(depth, stop - start)):
            top_items[query, rank], top_scores[query, rank] = items[start + indices[0, rank]], values[0, rank]
    return top_items, top_scores
