"""The ranking pipeline: retrieve, filter, re-rank and top-N. It also explains a score.

The ranker estimates the probability that a user interacts with an item. The rating model then re-ranks the
best candidates by the probability that the user rates them as relevant.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array
from scipy.special import ndtr

from factorflow.data.block import Block
from factorflow.data.events import Events
from factorflow.data.statistics import RatingScale
from factorflow.engine.local import LocalEngine
from factorflow.linalg.jit import kernel
from factorflow.linalg.top_k import select_top_k
from factorflow.models.base import Explanation, Ranking, SequenceRanking
from factorflow.models.matrices import get_interaction_weights, truncate_columns
from factorflow.models.rankers.popular import PopularityScorer
from factorflow.recommender.catalog import ItemFilter
from factorflow.recommender.cold_start import AttributeLifts
from factorflow.recommender.fold_in import CompositeScorer, transpose_columns
from factorflow.recommender.query import Queries
from factorflow.serialization import Serializable, stored_as

MIN_CANDIDATE_COUNT = 50
"""The number of items per query that the rating model re-ranks, unless 2n is larger."""
MIN_CAPPED_DEPTH = 30
"""The number of items per query that one round of `select_capped` chooses from, unless n is larger."""
MAX_BLOCKED_LIST_LENGTH = 4096
"""A query whose caps block more items is ranked alone, since a mask of the catalog then costs less."""
RELEVANCE_EXPONENT = 0.7
"""Below 1, because users tend to choose items that they will rate highly, which the ranker has captured."""
MAX_SCORES_PER_BATCH = 1 << 20
SEQUENCE_BATCH_SIZE = 64
"""The number of queries whose candidates and features fit in the processor's cache."""
MAX_EXHAUSTIVE_ITEM_COUNT = 30_000
"""Up to this catalog size, scoring every item costs no more than `Ranking.score_candidates`."""


class RetrievedItems(NamedTuple):
    """The scores of one set of items, which all queries of a batch share."""

    items: np.ndarray | None
    """Ascending item indices. None stands for the whole catalog."""
    scores: np.ndarray
    """(queries, items) float32 scores."""
    history_cells: tuple[np.ndarray, np.ndarray]
    """The row and the column in `scores` of each entry of the queries' histories."""


class Candidates(NamedTuple):
    """Each query's own items, as (queries, depth) arrays. A row with fewer items is padded with item −1."""

    items: np.ndarray
    scores: np.ndarray
    ratings: np.ndarray | None = None
    """None before re-ranking, and for implicit feedback."""

    @classmethod
    def concatenate(cls, parts: Sequence[Candidates], axis: int) -> Candidates:
        items, scores, ratings = zip(*parts, strict=True)
        all_ratings = None if ratings[0] is None else np.concatenate(ratings, axis)
        return cls(np.concatenate(items, axis), np.concatenate(scores, axis), all_ratings)

    def take(self, columns: np.ndarray) -> Candidates:
        """Returns the given `columns` of each row. Column −1 yields padding."""
        cells, is_padding = (np.arange(len(self.items))[:, None], columns), columns < 0
        return Candidates(
            np.where(is_padding, -1, self.items[cells]),
            np.where(is_padding, -np.inf, self.scores[cells]),
            None if self.ratings is None else self.ratings[cells],
        )

    def get_rows(self, rows: np.ndarray) -> Candidates:
        return Candidates(
            self.items[rows], self.scores[rows], None if self.ratings is None else self.ratings[rows]
        )

    def set_rows(self, rows: np.ndarray, source: Candidates) -> None:
        self.items[rows], self.scores[rows] = source.items, source.scores
        if self.ratings is not None:
            self.ratings[rows] = source.ratings


@dataclass(frozen=True)
class RankingPipeline(Serializable, kind="lister"):
    """The fitted candidate sources, and the stages that turn their scores into top-N results."""

    popularity: PopularityScorer = stored_as("bestsellers")
    """The source for a query without a history. It covers every item."""
    ranking: Ranking | SequenceRanking | None = stored_as("ranking")
    """The source for the other queries. If None, their items are scored by predicted rating."""
    ranked_item_count: int = stored_as("items_reached")
    """The number of items that `ranking` covers. An item with a larger index scores 0."""
    rating_error: float = stored_as("typical_error")
    """The assumed standard deviation of the rating model's errors."""
    repeat_rate: float | None = stored_as("repeat_rate", default=None)
    """The fraction of (user, item) pairs that were repeated. None excludes the items in a query's history."""
    attribute_lifts: AttributeLifts | None = stored_as("attribute_lifts", default=None, since=2)
    """Personalises the result of a user who has attributes but no history."""
    frequency_weight: float | None = stored_as("frequency_weight", default=None, since=2)
    """With repeats, an item that the user took c times gains this × log c times the query's best score, so
    that a staple ranks first on any ranker's scale."""

    @property
    def item_count(self) -> int:
        return len(self.popularity.user_fractions)

    def rank(
        self, queries: Queries, item_filter: ItemFilter, n: int, scale: RatingScale, *, parallel: bool = False
    ) -> tuple[Candidates, np.ndarray]:
        """Returns the top `n` items of each query, and `queries.has_history`, in bounded memory."""
        if len(batches := self._split_queries(queries)) == 1:
            return self._rank_batch(queries, item_filter, n, scale), queries.has_history

        def rank_batch(rows: slice) -> tuple[Candidates, np.ndarray]:
            return self.rank(queries[rows], item_filter, n, scale)

        results = (
            LocalEngine().distribute(batches).collect(rank_batch) if parallel else map(rank_batch, batches)
        )
        top_n, has_history = zip(*results, strict=True)
        return Candidates.concatenate(top_n, axis=0), np.concatenate(has_history)

    def score_item(self, queries: Queries, item: int, scale: RatingScale) -> np.ndarray:
        """Returns each query's score of `item`, as in an unfiltered result, or −inf if it is not eligible."""
        if not isinstance(ranking := self.ranking, SequenceRanking):
            only_item = ItemFilter(np.arange(self.item_count) == item)
            return self.rank(queries, only_item, 1, scale, parallel=True)[0].scores[:, 0]

        def score_batch(rows: slice) -> np.ndarray:
            batch, repeats = queries[rows], self.repeat_rate is not None
            scores = ranking.score_item(
                batch.events, batch.get_request_times(), item, _get_depth(batch, 1), repeats=repeats
            )
            candidates = Candidates(np.full((len(batch), 1), item, np.int32), scores[:, None])
            return self._rerank_candidates(batch, candidates, batch.has_history, scale).scores[:, 0]

        return np.concatenate(LocalEngine().distribute(self._split_queries(queries)).collect(score_batch))

    def _rank_batch(
        self, queries: Queries, item_filter: ItemFilter, n: int, scale: RatingScale
    ) -> Candidates:
        n, depth = min(n, queries.item_count), _get_depth(queries, n)
        if item_filter.caps is None:
            return self._run_stages(queries, item_filter.allowed, depth, n, scale)
        depth = max(depth, MIN_CAPPED_DEPTH)

        def rank_rows(rows: slice, allowed: np.ndarray | None) -> Candidates:
            return self._run_stages(queries[rows], allowed, depth, depth, scale)

        def rank_unblocked(rows: np.ndarray, blocked: Sequence[np.ndarray]) -> Candidates:
            return self._run_stages(queries[rows], item_filter.allowed, depth, depth, scale, blocked)

        can_block = isinstance(self.ranking, SequenceRanking) and self.attribute_lifts is None
        return select_capped(
            rank_rows, item_filter, queries.item_count, n, rank_unblocked if can_block else None
        )

    def _run_stages(
        self,
        queries: Queries,
        allowed: np.ndarray | None,
        depth: int,
        n: int,
        scale: RatingScale,
        blocked: Sequence[np.ndarray] = (),
    ) -> Candidates:
        candidates = self._retrieve_candidates(queries, allowed, depth, blocked)
        is_personalised = queries.has_history
        if self.attribute_lifts and (has_tags := self.attribute_lifts.has_tags(queries.users)).any():
            cold = self._retrieve_by_attributes(self.attribute_lifts, queries.users[has_tags], allowed, depth)
            candidates.items[has_tags], candidates.scores[has_tags] = cold
            is_personalised = is_personalised | has_tags
        reranked = self._rerank_candidates(queries, candidates, is_personalised, scale)
        return _select_top_n(reranked, n, scale)

    def _retrieve_candidates(
        self, queries: Queries, allowed: np.ndarray | None, depth: int, blocked: Sequence[np.ndarray]
    ) -> Candidates:
        """Returns each query's `depth` best eligible items, best first. See `SequenceRanking.rank`."""
        if isinstance(self.ranking, SequenceRanking):
            times, repeats = queries.get_request_times(), self.repeat_rate is not None
            return Candidates(
                *self.ranking.rank(queries.events, times, allowed, depth, repeats=repeats, blocked=blocked)
            )
        opposed = None
        if queries.scorer is None and queries.history_store.has_details:
            opposed = queries.events.select_opposed(queries.item_count)
        required_count = depth if opposed is None else depth + len(opposed.items)
        # No variable holds the score matrix: freeing it before re-ranking avoids page faults in each batch.
        return self._filter_items(
            self._retrieve_items(queries, allowed, required_count), opposed, allowed, depth
        )

    def _retrieve_by_attributes(
        self, lifts: AttributeLifts, users: np.ndarray, allowed: np.ndarray | None, depth: int
    ) -> tuple[np.ndarray, np.ndarray]:
        ranking = self.ranking
        base_scores = (
            ranking.get_trending_scores()
            if isinstance(ranking, SequenceRanking)
            else self.popularity.user_fractions
        )
        scores = lifts.compute_lifts(users, self.item_count) * base_scores
        return select_top_k(mask_scores(scores, allowed), depth)

    def _retrieve_items(self, queries: Queries, allowed: np.ndarray | None, depth: int) -> RetrievedItems:
        """Scores a set of items that includes each query's `depth` best among those in `allowed`."""
        histories = usable = queries.histories
        if isinstance(self.ranking, Ranking):
            usable = self._get_weights(histories, queries.scorer)
            items, scores = self._score_with_ranker(self.ranking, usable, histories, allowed, depth)
        else:
            items, scores = _score_with_rating_model(queries, allowed)
        popularity, columns = self.popularity.user_fractions, histories.indices
        if items is not None:
            popularity, columns = popularity[items], np.searchsorted(items, columns)
        scores[np.diff(usable.indptr) == 0] = popularity
        history_cells = Block(0, histories).compute_entry_rows(), columns
        if self.repeat_rate is not None:
            bonus = self.repeat_rate * histories.data / (histories.data + 1)
            if self.frequency_weight:
                best_scores = np.maximum(scores.max(axis=1), 1e-3)[history_cells[0]]
                bonus += self.frequency_weight * best_scores * np.log(np.maximum(histories.data, 1))
            scores[history_cells] += bonus
        return RetrievedItems(items, scores, history_cells)

    def _score_with_ranker(
        self,
        ranking: Ranking,
        weights: csr_array,
        histories: csr_array,
        allowed: np.ndarray | None,
        depth: int,
    ) -> tuple[np.ndarray | None, np.ndarray]:
        """Returns the items and the scores of `RetrievedItems`. An item that `ranking` lacks scores 0."""
        count, subset = self.ranked_item_count, None
        if self.item_count > MAX_EXHAUSTIVE_ITEM_COUNT:
            subset = ranking.score_candidates(weights, depth, None if allowed is None else allowed[:count])
        items, scores = subset or (None, ranking.scores(weights))
        if count < self.item_count:
            if items is not None:
                own_items = histories.indices[histories.indices >= count] - count
                unranked = self._unranked_popularity.add_most_popular(
                    own_items, depth, None if allowed is None else allowed[count:]
                )
                items = np.concatenate([items, unranked + count])
            padded = np.zeros((len(scores), self.item_count if items is None else len(items)), np.float32)
            padded[:, : scores.shape[1]] = scores
            return items, padded
        return items, np.ascontiguousarray(scores, np.float32)

    @cached_property
    def _unranked_popularity(self) -> PopularityScorer:
        return replace(
            self.popularity, user_fractions=self.popularity.user_fractions[self.ranked_item_count :]
        )

    def _filter_items(
        self, retrieved: RetrievedItems, opposed: Events | None, allowed: np.ndarray | None, depth: int
    ) -> Candidates:
        """Returns each query's `depth` best eligible items, best first. Overwrites `retrieved.scores`."""
        items, scores, history_cells = retrieved
        if self.repeat_rate is None:
            scores[history_cells] = -np.inf
        if opposed is not None and len(opposed.items):
            scores[_find_cells(opposed, items)] = -np.inf
        mask_scores(scores, allowed if allowed is None or items is None else allowed.take(items))
        columns, top_scores = select_top_k(scores, depth)
        return Candidates(columns if items is None else np.append(items, np.int32(-1))[columns], top_scores)

    def _rerank_candidates(
        self, queries: Queries, candidates: Candidates, is_personalised: np.ndarray, scale: RatingScale
    ) -> Candidates:
        """Predicts the candidates' ratings, and weights their scores by the probability of relevance."""
        if queries.scorer is None:
            return candidates
        ratings, scores = queries.predict_ratings(candidates.items), candidates.scores
        if self.ranking is not None:
            relevance = ndtr(((ratings - scale.relevance_threshold) / self.rating_error).astype(np.float32))
            weighted = scores * np.maximum(relevance, 1e-9) ** RELEVANCE_EXPONENT
            scores = np.where((scores > 0) & is_personalised[:, None], weighted, scores)
        return Candidates(candidates.items, scores, ratings)

    def explain_score(self, query: Queries, item: int) -> Explanation:
        """Returns the reasons for the score of `item` in one `query`.

        The rating model's contributions are used if the ranker's are all zero.
        """
        if isinstance(self.ranking, SequenceRanking):
            time, repeats = int(query.get_request_times()[0]), self.repeat_rate is not None
            return self.ranking.explain(query.events, time, item, repeats=repeats)
        history, columns = query.histories, {}
        contributions = np.zeros(history.nnz)
        if item >= 0 and history.nnz:
            is_covered = history.indices < self.ranked_item_count
            if self.ranking is not None and item < self.ranked_item_count and is_covered.any():
                weights = self._get_weights(history, query.scorer)
                contributions[is_covered] = self.ranking.explain(weights, item)
                columns = self.ranking.compute_explanation_columns(weights, item)
            if query.scorer is not None and not contributions.any():
                contributions, columns = query.scorer.explain(int(query.users[0]), history, item), {}
        return Explanation(history.indices, np.where(history.indices == item, 0, contributions), columns)

    def with_items(
        self,
        events: Events,
        rows: csr_array,
        scorer: CompositeScorer | None,
        tags: Sequence[Sequence[str]] = (),
    ) -> RankingPipeline:
        """Returns a copy that covers every column of `rows`.

        Args:
            events: The histories of the users of the new items.
            rows: The same histories, aggregated.
            scorer: None for implicit feedback.
            tags: The tag names of each new item, or nothing if they have none.
        """
        weights, item_count = self._get_weights(rows, scorer), rows.shape[1]
        popularity = self.popularity.with_items(transpose_columns(rows, self.item_count), weights)
        ranking: Ranking | SequenceRanking | None = None
        if isinstance(self.ranking, SequenceRanking):
            ranking = self.ranking.with_items(item_count, events, tags)
        elif self.ranking is not None:
            columns = get_interaction_weights(
                transpose_columns(rows, self.ranked_item_count), scorer is not None
            )
            ranking = self.ranking.with_items(columns, weights)
        if ranking is None:
            return replace(self, popularity=popularity)
        return replace(self, popularity=popularity, ranking=ranking, ranked_item_count=item_count)

    def with_item_count(self, item_count: int, tags: Sequence[Sequence[str]] = ()) -> RankingPipeline:
        """Appends items that have no events, or removes such items if `ranking` does not cover them.

        Only a SequenceRanking learns of new items, with `tags` as the tag names of each.
        """
        if item_count == self.item_count:
            return self
        fractions = self.popularity.user_fractions[:item_count]
        popularity = replace(
            self.popularity, user_fractions=np.pad(fractions, (0, item_count - len(fractions)))
        )
        if not isinstance(self.ranking, SequenceRanking):
            return replace(self, popularity=popularity)
        no_events = Events(np.zeros(1, np.int64), np.empty(0, np.int32), np.empty(0, np.float32))
        ranking = self.ranking.with_items(item_count, no_events, tags)
        return replace(self, popularity=popularity, ranking=ranking, ranked_item_count=item_count)

    def without_user(self, user: int) -> RankingPipeline:
        return replace(self, attribute_lifts=self.attribute_lifts and self.attribute_lifts.without_user(user))

    def to_popularity_baseline(self) -> RankingPipeline:
        """Returns a copy that retrieves the most popular items for every query."""
        return replace(self, ranking=self.popularity, ranked_item_count=self.item_count, attribute_lifts=None)

    def _get_weights(self, histories: csr_array, scorer: CompositeScorer | None) -> csr_array:
        """Returns `histories` as the input of `ranking`. `scorer` is None if their values are counts."""
        return get_interaction_weights(
            truncate_columns(histories, self.ranked_item_count), scorer is not None
        )

    def _split_queries(self, queries: Queries) -> list[slice]:
        is_sequential = isinstance(self.ranking, SequenceRanking)
        return self.split_into_batches(len(queries), SEQUENCE_BATCH_SIZE if is_sequential else None)

    def split_into_batches(self, row_count: int, batch_size: int | None = None) -> list[slice]:
        """Returns at least one slice, so that an empty request gets arrays of the usual types."""
        batch_size = batch_size or max(MAX_SCORES_PER_BATCH // self.item_count, 32)
        return [slice(start, start + batch_size) for start in range(0, row_count or 1, batch_size)]


def select_capped(
    rank_rows: Callable[[slice, np.ndarray | None], Candidates],
    item_filter: ItemFilter,
    item_count: int,
    n: int,
    rank_unblocked: Callable[[np.ndarray, Sequence[np.ndarray]], Candidates] | None = None,
) -> Candidates:
    """Returns each query's `n` best items that stay within `item_filter.caps`.

    `rank_rows(rows, allowed)` returns at least `n` columns of ranked candidates for the queries `rows`, and
    exactly `n` if there are no caps. A query whose candidates run out is ranked again among the items that
    can still be added, so each round adds at least one. `rank_unblocked(rows, blocked)` does that for several
    queries at once, given the items that each cannot add.
    """
    allowed, caps = item_filter
    candidates = rank_rows(slice(None), allowed)
    if caps is None:
        return candidates
    result = candidates.take(caps.select(candidates.items, n))
    rows = np.flatnonzero((result.items[:, -1] < 0) & (candidates.items[:, -1] >= 0))
    while len(rows):
        batch: dict[int, np.ndarray] = {}
        for row in rows.tolist():
            blocked = caps.list_blocked(result.items[row])
            if rank_unblocked and len(blocked) <= MAX_BLOCKED_LIST_LENGTH:
                batch[row] = blocked
                continue
            remaining = np.ones(item_count, bool) if allowed is None else allowed.copy()
            remaining[blocked] = False
            candidates.set_rows(np.array([row]), rank_rows(slice(row, row + 1), remaining))
        if rank_unblocked and batch:
            batch_rows = np.array(list(batch))
            candidates.set_rows(batch_rows, rank_unblocked(batch_rows, list(batch.values())))
        merged = Candidates.concatenate([result.get_rows(rows), candidates.get_rows(rows)], axis=1)
        selected = merged.take(caps.select(merged.items, n))
        # A probability among fewer candidates is larger, but a score must not rise with the rank.
        result.set_rows(rows, selected._replace(scores=np.minimum.accumulate(selected.scores, axis=1)))
        rows = rows[(selected.items[:, -1] < 0) & (merged.items[:, -1] >= 0)]
    return result


def mask_scores(scores: np.ndarray, allowed: np.ndarray | None) -> np.ndarray:
    """Sets the columns of `scores` that are not `allowed` to −inf, in place. Returns `scores`."""
    if allowed is not None:
        _mask_columns(scores, allowed)
    return scores


@kernel
def _mask_columns(scores: np.ndarray, allowed: np.ndarray) -> None:
    for row in range(len(scores)):
        for column in range(len(allowed)):
            scores[row, column] = scores[row, column] if allowed[column] else -np.inf


def _get_depth(queries: Queries, n: int) -> int:
    """Returns the number of candidates to retrieve for a result of `n` items."""
    return min(n if queries.scorer is None else max(MIN_CANDIDATE_COUNT, 2 * n), queries.item_count)


def _score_with_rating_model(
    queries: Queries, allowed: np.ndarray | None
) -> tuple[np.ndarray | None, np.ndarray]:
    """Returns the items and the scores of `RetrievedItems`."""
    items = np.arange(queries.item_count, dtype=np.int32)
    if allowed is not None:
        is_required = allowed.copy()
        is_required[queries.histories.indices] = True
        items = items[is_required]
    scores = queries.predict_ratings(np.tile(items, (len(queries), 1))).astype(np.float32)
    return None if allowed is None else items, scores


def _find_cells(events: Events, items: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """Returns the row, and the column in `RetrievedItems.scores`, of each of `events` among `items`."""
    if items is None:
        return events.compute_rows(), events.items
    events = events.filter(np.isin(events.items, items))
    return events.compute_rows(), np.searchsorted(items, events.items)


def _select_top_n(candidates: Candidates, n: int, scale: RatingScale) -> Candidates:
    """Returns the `n` best candidates per query, with ratings clipped to `scale`. Ties keep their order."""
    if candidates.ratings is None:  # without re-ranking there are n candidates, already in order
        return candidates
    order, scores = select_top_k(candidates.scores, n)
    rows = np.arange(len(order))[:, None]
    items = np.where(order < 0, -1, candidates.items[rows, order])
    return Candidates(items, scores, scale.clip(candidates.ratings[rows, order]))
