"""The source of trending items, and the statistics that describe each item to the re-ranker."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from factorflow.data.block import Block
from factorflow.data.events import Events
from factorflow.data.query_sampling import find_first_occurrences
from factorflow.linalg.jit import kernel
from factorflow.models.two_stage.retrieval import Eligibility, get_slots, retrieve_in_order
from factorflow.models.two_stage.sequences import (
    TIME_QUANTILE_COUNT,
    SequenceSelector,
    TrainingSequences,
    compute_decays,
    compute_time_ranks,
)
from factorflow.serialization import Serializable, stored_as

HALF_LIVES = (np.inf, 0.15, 0.03, 0.005)
"""As fractions of all events. The first columns of the item features are the shares under these decays."""
ITEM_FEATURES = (
    *(f"share_{half_life}" for half_life in HALF_LIVES),
    *(f"growth_{half_life}" for half_life in HALF_LIVES[1:]),
    "age",
    "idle_time",
    "repeat_rate",
    "mean_weight",
    "mean_log_step",
    "mean_log_remaining_steps",
)
MEAN_LOG_STEP = ITEM_FEATURES.index("mean_log_step")
PRIOR_COUNT = 3
"""An item's means are shrunk towards the overall mean, as if it also had this many average events."""
MEDIAN_SAMPLE_SIZE = 4096
"""A new item starts from the median features of at most this many items."""
_EVENTS, _USERS, _WEIGHT, _LOG_STEP, _LOG_REMAINING, _DECAYED = range(6)


@dataclass(frozen=True)
class Trends(Serializable, kind="two-stage-trends", since=2):
    features: np.ndarray = stored_as("features")
    """(items, ITEM_FEATURES) float32. A share of 1 is that of the average item."""
    counts: np.ndarray = stored_as("counts")
    """The number of events of each item."""
    trend_column: int = stored_as("trend_column", default=2)
    """The share that ranks the items for an empty history."""

    @classmethod
    def fit(cls, sequences: TrainingSequences, time_quantiles: np.ndarray, *, repeats: bool) -> Trends:
        arguments = sequences.selector, sequences.item_count, time_quantiles, repeats
        sums, rank_ranges = sequences.data.by_user.reduce(_merge_sums, _sum_block, *arguments)
        counts, decayed = sums[:, _EVENTS], sums[:, _DECAYED:]
        totals = np.maximum(decayed.sum(axis=0), 1e-9)
        shares = decayed / totals * max(np.count_nonzero(counts), 1)
        expected = decayed[:, :1] * totals[1:] / totals[0]
        overall = sums.sum(axis=0) / max(counts.sum(), 1)
        means = (sums + PRIOR_COUNT * overall)[:, _USERS:_DECAYED] / (counts + PRIOR_COUNT)[:, None]
        means[:, 0] = 1 - means[:, 0]
        ages = np.where(counts[:, None] > 0, np.abs(rank_ranges), 0) / TIME_QUANTILE_COUNT
        features = np.column_stack([shares, (decayed[:, 1:] + 1) / (expected + 1), ages, means])
        return cls(features.astype(np.float32), counts.astype(np.float32))

    @cached_property
    def scores(self) -> np.ndarray:
        """Each item's probability for an empty history. All-time counts break ties."""
        scores = (
            self.features[:, self.trend_column] + np.float32(0.01) * self.features[:, 0] + np.float32(1e-6)
        )
        return scores / scores.sum()

    @cached_property
    def _orders(self) -> list[np.ndarray]:
        """The items by descending `scores`, and by descending share over a longer time."""
        longer = self.features[:, 1 if self.trend_column > 1 else 2]
        return [_argsort_descending(scores) for scores in (self.scores, longer)]

    def retrieve(self, eligibility: Eligibility, count: int) -> list[np.ndarray]:
        """The first result has each query's `count` best items by `scores`, or all that are eligible."""
        orders, allowed, slots = self._orders, eligibility.allowed, get_slots(len(self.counts))
        if len(allowed) and np.count_nonzero(allowed) * 64 <= len(allowed):
            # Scanning the order for so few items would read most of it.
            items = np.flatnonzero(allowed).astype(np.int32)
            if len(items) < 16 * count:
                return [
                    retrieve_in_order(
                        items[np.argsort(-self.scores[items], kind="stable")], eligibility, slots, count
                    )
                ]
        return [
            retrieve_in_order(order, eligibility, slots, size)
            for order, size in zip(orders, (count, 10), strict=True)
        ]

    def select_trend_column(self, target_items: np.ndarray) -> int:
        """Returns the share whose top items best predict `target_items`, by discounted cumulative gain."""
        target_counts = np.bincount(target_items, minlength=len(self.counts))
        top_items = np.argsort(-self.features[:, : len(HALF_LIVES)], axis=0, kind="stable")[:50]
        return int(np.argmax(1 / np.log2(np.arange(len(top_items)) + 2) @ target_counts[top_items]))

    def with_items(self, item_count: int, events: Events) -> Trends:
        """Appends items up to `item_count`, with their share of the events in `events`."""
        counts = np.bincount(events.items, minlength=item_count)[len(self.counts) :].astype(np.float32)
        sample = self.features[:: len(self.features) // MEDIAN_SAMPLE_SIZE + 1]
        features = np.tile(np.median(sample, axis=0), (len(counts), 1))
        shares = counts / (self.counts[self.counts > 0].mean() if self.counts.any() else 1)
        features[:, : len(HALF_LIVES)] = shares[:, None]
        features[:, ITEM_FEATURES.index("age") : ITEM_FEATURES.index("repeat_rate")] = 0
        return replace(
            self, features=np.vstack([self.features, features]), counts=np.append(self.counts, counts)
        )


def _argsort_descending(scores: np.ndarray) -> np.ndarray:
    """Returns the stable order of the non-negative float32 `scores`, whose bits sort as the numbers do.

    Every new item invalidates the order, and NumPy's stable argsort of floats is several times slower.
    """
    keys = np.arange(len(scores)) - (scores.view(np.int32).astype(np.int64) << 32)
    return np.sort(keys).astype(np.int32)  # the low half is the index


def _sum_block(
    block: Block, selector: SequenceSelector, item_count: int, time_quantiles: np.ndarray, repeats: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Returns each item's sums, and the maxima of its events' time ranks and of their negatives."""
    events = selector.select_positive(block)
    is_first = find_first_occurrences(events.indptr, events.items, item_count)
    weights = events.values if selector.has_ratings else events.get_weights()
    decays = np.column_stack([compute_decays(half_life) for half_life in HALF_LIVES])
    sums = np.zeros((item_count, _DECAYED + len(HALF_LIVES)))
    rank_ranges = np.full((item_count, 2), -TIME_QUANTILE_COUNT, np.int64)
    ranks = compute_time_ranks(events, time_quantiles)
    _accumulate_events(
        events.indptr, events.items, is_first, weights, ranks, decays, repeats, sums, rank_ranges
    )
    return sums, rank_ranges


def _merge_sums(left: tuple[np.ndarray, ...], right: tuple[np.ndarray, ...]) -> tuple[np.ndarray, np.ndarray]:
    return left[0] + right[0], np.maximum(left[1], right[1])


@kernel
def _accumulate_events(
    indptr: np.ndarray,
    items: np.ndarray,
    is_first: np.ndarray,
    weights: np.ndarray,
    ranks: np.ndarray,
    decays: np.ndarray,
    repeats: bool,
    sums: np.ndarray,
    rank_ranges: np.ndarray,
) -> None:
    for row in range(len(indptr) - 1):
        for event in range(indptr[row], indptr[row + 1]):
            item, rank = items[event], ranks[event]
            sums[item, _EVENTS] += 1
            sums[item, _USERS] += is_first[event]
            sums[item, _WEIGHT] += weights[event]
            sums[item, _LOG_STEP] += np.log(np.float32(event - indptr[row] + 1))
            sums[item, _LOG_REMAINING] += np.log(np.float32(indptr[row + 1] - event))
            if repeats or is_first[event]:
                for index in range(decays.shape[1]):
                    sums[item, _DECAYED + index] += decays[rank, index]
            rank_ranges[item, 0] = max(rank_ranges[item, 0], rank)
            rank_ranges[item, 1] = max(rank_ranges[item, 1], -rank)
