"""The sources of transitions and co-occurrence: the items that occur near each item in users' sequences.

Blocks count the pairs exactly. The counts are shuffled by item and pruned there, one range of items at a
time, which bounds the memory for any number of events.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from factorflow.data.block import Block, build_csr, compute_block_bounds
from factorflow.data.events import Events
from factorflow.linalg.jit import kernel
from factorflow.linalg.segments import counts_to_indptr, expand_ranges, group_by_row
from factorflow.models.two_stage.contexts import (
    MEDIUM,
    SHORT,
    VIEW_COUNT,
    VISIT_GAP_SECONDS,
    Contexts,
    compute_elapsed_seconds,
)
from factorflow.models.two_stage.retrieval import (
    Candidates,
    Eligibility,
    get_slots,
    mark_items,
    number_items,
    retrieve_from_rows,
)
from factorflow.models.two_stage.sequences import (
    SequenceSelector,
    TrainingSequences,
    compute_decays,
    compute_time_ranks,
)
from factorflow.serialization import Serializable, stored_as

WINDOW, MIN_WINDOW, MAX_PAIR_COUNT = 20, 5, 40_000_000
"""The window shrinks as far as MIN_WINDOW if a log would otherwise have more than MAX_PAIR_COUNT pairs."""
FORWARD, BACKWARD, NEARBY, RECENT = range(4)
"""The channels of a pair (i, j). FORWARD counts j up to 3 steps after i, and BACKWARD before it. NEARBY
counts j within WINDOW steps. RECENT is NEARBY within one visit, weighted towards the newest events."""
CHANNEL_COUNT = 4
MAX_NEIGHBOURS, MIN_NEIGHBOURS, MAX_ENTRY_COUNT = 200, 20, 12_000_000
RECENT_HALF_LIFE = 0.15
MAX_PAIRS_PER_PASS = 40_000_000
FEATURE_CONTEXT_LENGTH = 50
FEATURE_COUNT = VIEW_COUNT * CHANNEL_COUNT


class PairCounts(NamedTuple):
    """Rows of a sparse (items, items) matrix with CHANNEL_COUNT values for each entry."""

    indptr: np.ndarray
    items: np.ndarray
    values: np.ndarray
    """(entries, CHANNEL_COUNT) float32."""

    @classmethod
    def stack(cls, parts: list[PairCounts]) -> PairCounts:
        indptr = counts_to_indptr(np.concatenate([np.diff(part.indptr) for part in parts]))
        return cls(indptr, *(np.concatenate([part[field] for part in parts]) for field in (1, 2)))


@dataclass(frozen=True)
class Neighbours(Serializable, kind="two-stage-neighbours", since=2):
    """Each item's strongest neighbours, as the fields of `PairCounts`, normalised by the items' counts."""

    indptr: np.ndarray = stored_as("indptr")
    items: np.ndarray = stored_as("items")
    values: np.ndarray = stored_as("values")

    @classmethod
    def fit(
        cls, sequences: TrainingSequences, step_counts: np.ndarray, time_quantiles: np.ndarray
    ) -> Neighbours:
        """`step_counts` has the number of steps of each item in `sequences`."""
        data, counts = sequences.data, step_counts.astype(np.float32)
        window = int(np.clip(MAX_PAIR_COUNT / (2 * step_counts.sum() + 1), MIN_WINDOW, WINDOW))
        indexes = data.by_user.map(_index_block, sequences.selector, len(counts), time_quantiles, window)
        pair_bounds, parallelism = indexes.sum(_StepIndex.compute_pair_bounds), data.engine.parallelism
        pass_count = int(pair_bounds.sum()) // MAX_PAIRS_PER_PASS + 1
        bounds = compute_block_bounds(pair_bounds, pass_count * parallelism)
        limit = np.clip(
            MAX_ENTRY_COUNT // max(int(np.count_nonzero(counts)), 1), MIN_NEIGHBOURS, MAX_NEIGHBOURS
        )
        parts = []
        for first in range(0, len(bounds) - 1, parallelism):
            plan = _PassPlan(bounds[first : first + parallelism + 1], counts, int(limit))
            merged = indexes.shuffle(_count_block_pairs, _merge_pair_counts, len(plan.bounds) - 1, plan)
            parts += merged.collect(PairCounts._make)
        return cls(*PairCounts.stack(parts))

    def get_matrix(self, channel: int) -> csr_array:
        return build_csr(self.indptr, self.items, self.values[:, channel].copy(), len(self.indptr) - 1)

    def compute_similarity(self, items: np.ndarray) -> np.ndarray:
        """Returns the (len(items), all items) co-occurrence."""
        return self._take_rows(items).toarray()

    def get_incoming(self, items: np.ndarray, item: int) -> np.ndarray:
        """Returns the co-occurrence from each of `items` to `item`."""
        rows = Block(0, self._take_rows(items))
        return rows.sum_rows(rows.matrix.data * (rows.matrix.indices == item))

    def _take_rows(self, items: np.ndarray) -> csr_array:
        indptr, entries = expand_ranges(self.indptr[items], self.indptr[items + 1] - self.indptr[items])
        return build_csr(indptr, self.items[entries], self.values[entries, NEARBY], len(self.indptr) - 1)

    def retrieve_transitions(self, contexts: Contexts, eligibility: Eligibility) -> list[np.ndarray]:
        return [self._retrieve(contexts, eligibility, FORWARD, SHORT, 5, 30)]

    def retrieve_co_occurrences(self, contexts: Contexts, eligibility: Eligibility) -> list[np.ndarray]:
        return [
            self._retrieve(contexts, eligibility, NEARBY, MEDIUM, 20, 50),
            self._retrieve(contexts, eligibility, RECENT, SHORT, 5, 20),
        ]

    def _retrieve(
        self, contexts: Contexts, eligibility: Eligibility, channel: int, view: int, length: int, count: int
    ) -> np.ndarray:
        """Returns the `count` best items by `channel`, for the last `length` items weighted by `view`."""
        query = contexts.indptr, contexts.items, contexts.views[:, view], length
        matrix = self.indptr, self.items, self.values[:, channel]
        return retrieve_from_rows(*query, *matrix, eligibility, get_slots(len(self.indptr)), count)

    def write_features(self, contexts: Contexts, candidates: Candidates, features: np.ndarray) -> None:
        """Writes each channel's sum under each view to column view × CHANNEL_COUNT + channel."""
        slots = get_slots(len(self.indptr))
        _sum_neighbours(contexts, candidates, self.indptr, self.items, self.values, slots, features)

    def with_items(self, item_count: int, events: Events, step_counts: np.ndarray) -> Neighbours:
        """Appends rows up to `item_count`, and adds the pairs of `events` that involve a new item."""
        old_count = len(self.indptr) - 1
        indptr = np.pad(self.indptr, (0, item_count - old_count), mode="edge")
        if not len(events.items):
            return Neighbours(indptr, self.items, self.values)
        counted = _StepIndex.from_events(events, item_count, np.empty(0, np.int64)).count_pairs(0, item_count)
        new = _prune_rows([counted], 0, step_counts.astype(np.float32), MAX_NEIGHBOURS)
        rows = np.repeat(np.arange(item_count), np.diff(new.indptr))
        is_new = (rows >= old_count) | (new.items >= old_count)
        offsets = indptr[rows[is_new] + 1]
        return Neighbours(
            indptr + counts_to_indptr(np.bincount(rows[is_new], minlength=item_count)),
            np.insert(self.items, offsets, new.items[is_new]),
            np.insert(self.values, offsets, new.values[is_new], axis=0),
        )


class _StepIndex(NamedTuple):
    """A block's steps, and where each item occurs among them. A pass reads only its own items' steps."""

    items: np.ndarray
    windows: np.ndarray
    """(steps, 4) uint8: the steps in the window before and after each, in its sequence and in its visit."""
    time_ranks: np.ndarray
    item_indptr: np.ndarray
    occurrences: np.ndarray
    """Item i is at the steps `occurrences[item_indptr[i] : item_indptr[i + 1]]`."""

    @classmethod
    def from_events(
        cls, events: Events, item_count: int, time_quantiles: np.ndarray, window: int = WINDOW
    ) -> _StepIndex:
        item_indptr = counts_to_indptr(np.bincount(events.items, minlength=item_count))
        return cls(
            events.items,
            np.minimum(_measure_windows(events.indptr, events.get_times()), window),
            compute_time_ranks(events, time_quantiles).astype(np.uint16),
            item_indptr,
            group_by_row(events.items, item_indptr).astype(np.int32),
        )

    def compute_pair_bounds(self) -> np.ndarray:
        """Returns an upper bound on each item's number of distinct neighbours."""
        item_count, pair_counts = len(self.item_indptr) - 1, self.windows[:, 0] + self.windows[:, 1]
        return np.minimum(np.bincount(self.items, pair_counts, item_count), item_count).astype(np.int64)

    def count_pairs(self, start: int, stop: int) -> PairCounts:
        """Returns the rows of the items from `start` to `stop`."""
        return PairCounts(*_accumulate_pairs(self, start, stop, compute_decays(RECENT_HALF_LIFE)))


def _index_block(
    block: Block, selector: SequenceSelector, item_count: int, time_quantiles: np.ndarray, window: int
) -> _StepIndex:
    return _StepIndex.from_events(selector.select_steps(block), item_count, time_quantiles, window)


class _PassPlan(NamedTuple):
    bounds: np.ndarray
    """The items of each partition of this pass."""
    step_counts: np.ndarray
    max_neighbours: int


def _count_block_pairs(index: _StepIndex, plan: _PassPlan) -> Iterator[PairCounts]:
    return (index.count_pairs(start, stop) for start, stop in pairwise(plan.bounds.tolist()))


def _merge_pair_counts(index: int, chunks: list[PairCounts], plan: _PassPlan) -> PairCounts:
    return _prune_rows(chunks, int(plan.bounds[index]), plan.step_counts, plan.max_neighbours)


def _prune_rows(chunks: list[PairCounts], first_item: int, step_counts: np.ndarray, limit: int) -> PairCounts:
    """Sums `chunks`, which have the same rows, normalises them, and keeps `limit` entries in each row."""
    column_scales = (step_counts + 1) ** np.float32(-0.4)
    # Ties are broken by item, since the order in which a row's entries are met depends on the blocks.
    priority_scales = column_scales * (1 + 1e-3 * (np.arange(len(step_counts)) * 0.6180339887 % 1))
    scales = step_counts[first_item:] + 1, column_scales, priority_scales.astype(np.float32)
    return PairCounts(*_merge_and_prune(*PairCounts.stack(chunks), len(chunks), *scales, limit))


@kernel
def _measure_windows(indptr: np.ndarray, times: np.ndarray) -> np.ndarray:
    windows = np.zeros((len(times), 4), np.uint8)
    for row in range(len(indptr) - 1):
        start, stop = indptr[row], indptr[row + 1]
        for step in range(start + 1, stop):
            windows[step, 0] = min(step - start, WINDOW)
            if compute_elapsed_seconds(times[step - 1], times[step]) < VISIT_GAP_SECONDS:
                windows[step, 2] = min(windows[step - 1, 2] + 1, WINDOW)
        for step in range(stop - 2, start - 1, -1):
            windows[step, 1] = min(stop - 1 - step, WINDOW)
            if windows[step + 1, 2]:
                windows[step, 3] = min(windows[step + 1, 3] + 1, WINDOW)
    return windows


@kernel
def _accumulate_pairs(
    index: _StepIndex, first_item: int, stop_item: int, decays: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    items, windows, time_ranks, item_indptr, occurrences = index
    item_count, capacity = len(item_indptr) - 1, 0
    for item in range(first_item, stop_item):
        capacity += min((item_indptr[item + 1] - item_indptr[item]) * 2 * WINDOW, item_count)
    weights = np.zeros((2 * WINDOW + 1, CHANNEL_COUNT), np.float32)
    for distance in range(1, WINDOW + 1):
        weights[WINDOW + distance, FORWARD] = 0.4 ** (distance - 1) * (distance <= 3)
        weights[WINDOW - distance, BACKWARD] = weights[WINDOW + distance, FORWARD]
        weights[WINDOW + distance, NEARBY] = distance**-0.7
        weights[WINDOW - distance, NEARBY] = 0.6 * distance**-0.7
    indptr, slots, count = np.zeros(stop_item - first_item + 1, np.int64), np.zeros(item_count, np.int32), 0
    columns, sums = np.empty(capacity, np.int32), np.empty((capacity, CHANNEL_COUNT), np.float32)
    for row, item in enumerate(range(first_item, stop_item)):
        for step in occurrences[item_indptr[item] : item_indptr[item + 1]]:
            visit_start, visit_end = -np.int64(windows[step, 2]), np.int64(windows[step, 3])
            decay = decays[time_ranks[step]]
            for distance in range(-np.int64(windows[step, 0]), np.int64(windows[step, 1]) + 1):
                other = np.uint32(items[np.uint64(step + distance)])
                if other == item:
                    continue
                if slots[other] <= indptr[row]:  # a slot of an earlier row is stale
                    columns[count] = other
                    for channel in range(CHANNEL_COUNT):
                        sums[count, channel] = 0
                    count += 1
                    slots[other] = count
                slot, offset = np.uint32(slots[other] - 1), np.uint64(WINDOW + distance)
                for channel in range(RECENT):
                    sums[slot, channel] += weights[offset, channel]
                sums[slot, RECENT] += weights[offset, NEARBY] * decay * (visit_start <= distance <= visit_end)
        indptr[row + 1] = count
    return indptr, columns[:count].copy(), sums[:count].copy()


@kernel
def _merge_and_prune(
    indptr: np.ndarray,
    items: np.ndarray,
    values: np.ndarray,
    chunk_count: int,
    row_totals: np.ndarray,
    column_scales: np.ndarray,
    priority_scales: np.ndarray,
    limit: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    row_count, item_count = (len(indptr) - 1) // chunk_count, len(column_scales)
    slots, touched = np.zeros(item_count, np.int32), np.empty(item_count, np.int32)
    sums, priorities = np.empty((item_count, CHANNEL_COUNT), np.float32), np.empty(item_count, np.float32)
    capacity = min(len(items), row_count * limit)
    kept_indptr, kept_items = np.zeros(row_count + 1, np.int64), np.empty(capacity, np.int32)
    kept_values, kept_count = np.empty((capacity, CHANNEL_COUNT), np.float32), 0
    for row in range(row_count):
        count = 0
        for chunk_row in range(row, len(indptr) - 1, row_count):
            for entry in range(indptr[chunk_row], indptr[chunk_row + 1]):
                item = items[entry]
                is_new = slots[item] == 0
                if is_new:
                    touched[count] = item
                    count += 1
                    slots[item] = count
                slot = slots[item] - 1
                for channel in range(CHANNEL_COUNT):
                    sums[slot, channel] = values[entry, channel] + (0 if is_new else sums[slot, channel])
        kept = touched[:count]
        if count > limit:
            for slot in range(count):
                total = sums[slot, FORWARD] + sums[slot, NEARBY] + sums[slot, RECENT]
                priorities[slot] = total * priority_scales[touched[slot]]
            kept = kept[
                priorities[:count] > np.partition(priorities[:count], count - limit - 1)[count - limit - 1]
            ]
        row_total, row_scale = row_totals[row], row_totals[row] ** -0.6
        for item in np.sort(kept):
            kept_items[kept_count] = item
            for channel in range(CHANNEL_COUNT):
                scale = 1 / row_total if channel < NEARBY else row_scale * column_scales[item]
                kept_values[kept_count, channel] = sums[slots[item] - 1, channel] * scale
            kept_count += 1
        mark_items(slots, touched[:count], 0)
        kept_indptr[row + 1] = kept_count
    return kept_indptr, kept_items[:kept_count].copy(), kept_values[:kept_count].copy()


@kernel
def _sum_neighbours(
    contexts: Contexts,
    candidates: Candidates,
    indptr: np.ndarray,
    items: np.ndarray,
    values: np.ndarray,
    slots: np.ndarray,
    features: np.ndarray,
) -> None:
    for query in range(len(contexts.indptr) - 1):
        offset, start = candidates.indptr[query], contexts.indptr[query]
        query_items = candidates.items[offset : candidates.indptr[query + 1]]
        number_items(slots, query_items)
        for index in range(start, min(contexts.indptr[query + 1], start + FEATURE_CONTEXT_LENGTH)):
            row = contexts.items[index]
            for entry in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
                slot = slots[np.uint32(items[entry])]
                if slot:
                    candidate = np.uint64(offset + slot - 1)
                    for view in range(VIEW_COUNT):
                        for channel in range(CHANNEL_COUNT):
                            term = contexts.views[index, view] * values[entry, channel]
                            features[candidate, view * CHANNEL_COUNT + channel] += term
        mark_items(slots, query_items, 0)
