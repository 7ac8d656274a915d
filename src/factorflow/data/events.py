"""Event sequences: each user's interactions in time order, and their aggregation into matrix entries."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from factorflow.data.splits import NO_TIME
from factorflow.errors import InvalidInputError
from factorflow.linalg.jit import kernel
from factorflow.linalg.segments import counts_to_indptr, expand_ranges, group_by_row
from factorflow.linalg.simd import count_trailing_zeros

MAX_EVENT_TYPES = 255
UNTYPED = 0
"""The code of an event without a type. Its weight is 1."""

type EventWeights = dict[str, float]
"""The weight of each event type. A type's code is its 1-based index in this dict."""


@dataclass(frozen=True)
class Events:
    """One sequence of events per row, in time order. Ties keep the source's order.

    Row r has the elements `indptr[r] : indptr[r + 1]` of each other array.
    """

    indptr: np.ndarray
    """(rows + 1,) int64."""
    items: np.ndarray
    """int32 item indices."""
    values: np.ndarray
    """float32 ratings, or for implicit feedback the results of `compute_event_values`."""
    times: np.ndarray | None = None
    """int64 Unix timestamps in seconds, or NO_TIME, which sorts first."""
    types: np.ndarray | None = None
    """uint8 codes of the types in `event_weights`."""
    event_weights: EventWeights = field(default_factory=dict)

    @classmethod
    def from_entries(cls, entries: EventEntries, row_count: int, first_row: int = 0) -> Events:
        """Groups `entries` into `row_count` rows from `first_row` on, and sorts each row by time."""
        rows = entries.rows - np.int32(first_row)
        indptr = counts_to_indptr(np.bincount(rows, minlength=row_count))
        order = group_by_row(rows, indptr)
        if entries.times is not None:
            _sort_rows_by_time(indptr, order, entries.times.take(order))
        return cls(indptr, *_take_columns(entries, order), entries.event_weights)

    def __len__(self) -> int:
        return len(self.indptr) - 1

    @property
    def counts(self) -> np.ndarray:
        """The number of events in each row."""
        return self.indptr[1:] - self.indptr[:-1]

    def compute_rows(self) -> np.ndarray:
        """Returns the row of each event."""
        return np.repeat(np.arange(len(self), dtype=np.int32), self.counts)

    def get_times(self) -> np.ndarray:
        """Returns `times`, or NO_TIME for each event if that is None."""
        return np.full(len(self.items), NO_TIME) if self.times is None else self.times

    def get_weights(self) -> np.ndarray:
        """Returns the float32 weight of each event's type."""
        if self.types is None:
            return np.ones(len(self.items), np.float32)
        return np.array([1, *self.event_weights.values()], np.float32)[self.types]

    def filter(self, mask: np.ndarray) -> Events:
        """Returns the same rows, with only the events where `mask` is true."""
        selected = np.flatnonzero(mask)
        return Events(
            np.searchsorted(selected, self.indptr), *_take_columns(self, selected), self.event_weights
        )

    def take_ranges(self, starts: np.ndarray, stops: np.ndarray) -> Events:
        """Returns a row for each range of events, such as a user's events before some time."""
        indptr, indices = expand_ranges(starts, stops - starts)
        return Events(indptr, *_take_columns(self, indices), self.event_weights)

    def take_rows(self, rows: np.ndarray) -> Events:
        return self.take_ranges(self.indptr[rows], self.indptr[rows + 1])

    def map_items(self, item_indices: np.ndarray) -> Events:
        """Replaces each item i with `item_indices[i]`, and drops the events where that is negative."""
        items = item_indices.take(self.items).astype(np.int32, copy=False)
        return replace(self, items=items).filter(items >= 0)

    def to_entries(self, row_indices: np.ndarray | None = None) -> EventEntries:
        """Returns the events as entries, in which row r is `row_indices[r]` if that is given."""
        rows = self.compute_rows() if row_indices is None else np.repeat(row_indices, self.counts)
        return EventEntries(
            rows.astype(np.int32), self.items, self.values, self.times, self.types, self.event_weights
        )

    def merge(self, later: Events) -> Events:
        """Merges each row with the same row of `later`, whose events come last among ties."""
        return Events.from_entries(
            EventEntries.concatenate([self.to_entries(), later.to_entries()]), len(self)
        )

    def aggregate(self, item_count: int, *, has_ratings: bool) -> Events:
        """Merges each row's events by item, in item order, with each pair's latest time and no types.

        A pair gets its last rating, or the sum of its implicit values. A sum that is not positive, as after a
        return, leaves nothing.
        """
        indptr, last_events, values = _aggregate_rows(
            self.indptr, self.items, self.values, item_count, has_ratings
        )
        times = None if self.times is None else self.times.take(last_events)
        return Events(indptr, self.items.take(last_events), values, times)

    def select_opposed(self, item_count: int) -> Events:
        """Returns an event for each pair whose implicit values have a negative sum, as after a dislike."""
        if not (self.values < 0).any():
            return Events(np.zeros_like(self.indptr), self.items[:0], self.values[:0])
        return replace(self, values=-self.values).aggregate(item_count, has_ratings=False)


@dataclass(frozen=True)
class EventEntries:
    """Events in source order, each with its row. The other fields are those of `Events`."""

    rows: np.ndarray
    items: np.ndarray
    values: np.ndarray
    times: np.ndarray | None = None
    types: np.ndarray | None = None
    event_weights: EventWeights = field(default_factory=dict)

    @classmethod
    def concatenate(cls, chunks: Sequence[EventEntries]) -> EventEntries:
        """Joins `chunks`. An event type keeps the weight that it has in the first chunk that names it."""
        event_weights = merge_event_weights(chunk.event_weights for chunk in chunks)
        times = types = None
        if any(chunk.times is not None for chunk in chunks):
            times = np.concatenate([_fill_missing(chunk.times, chunk, NO_TIME, np.int64) for chunk in chunks])
        if event_weights:
            types = np.concatenate(
                [
                    encode_event_types(chunk.event_weights, event_weights, untyped_first=True).take(
                        _fill_missing(chunk.types, chunk, UNTYPED, np.uint8)
                    )
                    for chunk in chunks
                ]
            )
        return cls(
            np.concatenate([chunk.rows for chunk in chunks]),
            np.concatenate([chunk.items for chunk in chunks]),
            np.concatenate([chunk.values for chunk in chunks]),
            times,
            types,
            event_weights,
        )

    def take(self, indices: np.ndarray) -> EventEntries:
        return EventEntries(self.rows.take(indices), *_take_columns(self, indices), self.event_weights)


def compute_event_values(counts: Any, weights: Any) -> np.ndarray:
    """Returns count × weight, which is negative if either is: a refund of −2 units undoes two purchases."""
    magnitudes = np.abs(np.multiply(counts, weights, dtype=np.float32))
    return np.where((np.asarray(counts) < 0) | (np.asarray(weights) < 0), -magnitudes, magnitudes)


def merge_event_weights(tables: Iterable[EventWeights]) -> EventWeights:
    """Returns the types of all `tables` in order of first occurrence, each with its first weight."""
    merged: EventWeights = {}
    for table in tables:
        merged |= {name: weight for name, weight in table.items() if name not in merged}
    if len(merged) > MAX_EVENT_TYPES:
        raise InvalidInputError(
            f"There are {len(merged):,} event types, and the limit is {MAX_EVENT_TYPES}. "
            "Drop some with a weight of 0 in event_weights."
        )
    return merged


def encode_event_types(
    names: Iterable[str], event_weights: EventWeights, *, untyped_first: bool = False
) -> np.ndarray:
    """Returns the code of each of `names`, after UNTYPED if `untyped_first`. An absent name is UNTYPED."""
    codes = {name: code for code, name in enumerate(event_weights, start=1)}
    return np.array([UNTYPED] * untyped_first + [codes.get(name, UNTYPED) for name in names], np.uint8)


def _fill_missing(column: np.ndarray | None, entries: EventEntries, value: int, dtype: type) -> np.ndarray:
    return np.full(len(entries.rows), value, dtype) if column is None else column


def _take_columns(
    events: Events | EventEntries, indices: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None, np.ndarray | None]:
    return (
        events.items.take(indices),
        events.values.take(indices),
        None if events.times is None else events.times.take(indices),
        None if events.types is None else events.types.take(indices),
    )


@kernel
def _sort_rows_by_time(indptr: np.ndarray, order: np.ndarray, times: np.ndarray) -> None:
    """Stably sorts each row's part of `order` by its part of `times`."""
    for row in range(len(indptr) - 1):
        start, stop = indptr[row], indptr[row + 1]
        for index in range(start + 1, stop):
            if times[index] < times[index - 1]:
                unsorted = order[start:stop].copy()
                for rank, source in enumerate(np.argsort(times[start:stop], kind="mergesort")):
                    order[start + rank] = unsorted[source]
                break


@kernel
def _aggregate_rows(
    indptr: np.ndarray, items: np.ndarray, values: np.ndarray, item_count: int, has_ratings: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the matrix's `indptr`, and the last event and the value of each of its entries, in CSR order.

    A row sets a bit in `item_bits` for each of its items, and scanning the bits sorts them. `word_bits` has a
    bit for each non-zero word of `item_bits`, so that a short row need not scan every word.
    """
    item_bits = np.zeros(item_count // 64 + 1, np.uint64)
    word_bits = np.zeros(item_count // 64**2 + 1, np.uint64)
    last_by_item, totals = np.empty(item_count, np.int32), np.empty(item_count, np.float32)
    last_events, entry_values = np.empty(len(items), np.int32), np.empty(len(items), np.float32)
    entry_indptr, count = np.zeros_like(indptr), 0
    for row in range(len(indptr) - 1):
        for event in range(indptr[row], indptr[row + 1]):
            item, value = np.uint64(items[np.uint64(event)]), values[np.uint64(event)]
            if _set_bit(item_bits, item):
                _set_bit(word_bits, item // np.uint64(64))
            elif not has_ratings:
                value += totals[item]
            last_by_item[item], totals[item] = event, value
        for group in range(len(word_bits)):
            while word_bits[group]:
                word = _pop_bit(word_bits, np.uint64(group))
                while item_bits[word]:
                    item = _pop_bit(item_bits, word)
                    last_events[count], entry_values[count] = last_by_item[item], totals[item]
                    count += has_ratings or totals[item] > 0
        entry_indptr[row + 1] = count
    return entry_indptr, last_events[:count], entry_values[:count].copy()


@kernel
def _set_bit(words: np.ndarray, bit: np.uint64) -> bool:
    """Sets the bit at index `bit` of the bitset `words`. Returns True if it was not set before."""
    word, mask = bit // np.uint64(64), np.uint64(1) << (bit % np.uint64(64))
    previous = words[word]
    words[word] = previous | mask
    return not previous & mask


@kernel
def _pop_bit(words: np.ndarray, word: np.uint64) -> np.uint64:
    """Clears the lowest set bit of `words[word]`, and returns its index in the bitset `words`."""
    bits = words[word]
    words[word] = bits & (bits - np.uint64(1))
    return word * np.uint64(64) + count_trailing_zeros(bits)
