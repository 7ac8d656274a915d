"""What the candidate sources share: eligibility, top-k retrieval, and the merged candidates."""

import threading
from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np

from factorflow.linalg.jit import kernel
from factorflow.linalg.segments import counts_to_indptr
from factorflow.linalg.top_k import select_top_k

BLOCKED = -1
_thread_state = threading.local()


class Eligibility(NamedTuple):
    """The items that each query may get: those in `allowed`, except for the query's blocked ones."""

    blocked_indptr: np.ndarray
    blocked_items: np.ndarray
    allowed: np.ndarray
    """A boolean mask over the items. An empty array allows them all."""

    def with_blocked(self, blocked: Sequence[np.ndarray]) -> Eligibility:
        """Also blocks the items `blocked[q]` for each query q, unless `blocked` is empty."""
        if not blocked:
            return self
        own_items = np.split(self.blocked_items, self.blocked_indptr[1:-1])
        rows = [np.concatenate(pair) for pair in zip(own_items, blocked, strict=True)]
        indptr = counts_to_indptr(np.array([len(row) for row in rows]))
        return Eligibility(indptr, np.concatenate(rows), self.allowed)


class Candidates(NamedTuple):
    """Query q has the elements `indptr[q] : indptr[q + 1]` of the other arrays."""

    indptr: np.ndarray
    items: np.ndarray
    sources: np.ndarray
    """Bit s is set if source s retrieved the item."""

    @classmethod
    def merge(cls, retrieved: Sequence[Sequence[np.ndarray]], item_count: int) -> Candidates:
        """Unites the (queries, k) item arrays of each source, which are padded with −1."""
        arrays = [items for source in retrieved for items in source]
        bits = np.repeat(
            [1 << index for index, source in enumerate(retrieved) for _ in source],
            [items.shape[1] for items in arrays],
        )
        return cls(*_merge_rows(np.concatenate(arrays, axis=1), bits, get_slots(item_count)))


def get_slots(item_count: int) -> np.ndarray:
    """Returns this thread's int32 array of zeros, which a kernel uses to map items to its own indices.

    The kernel resets what it wrote, so a request's cost does not grow with the catalog.
    """
    if len(slots := getattr(_thread_state, "slots", ())) < item_count:
        slots = _thread_state.slots = np.zeros(item_count, np.int32)
    return cast(np.ndarray, slots)


@kernel
def mark_items(slots: np.ndarray, items: np.ndarray, value: int) -> None:
    for item in items:
        slots[np.uint32(item)] = value


@kernel
def number_items(slots: np.ndarray, items: np.ndarray) -> None:
    """Sets the slot of each of `items` to its 1-based index."""
    for index in range(len(items)):
        slots[np.uint32(items[index])] = index + 1


@kernel
def retrieve_from_rows(
    query_indptr: np.ndarray,
    query_rows: np.ndarray,
    query_weights: np.ndarray,
    max_row_count: int,
    indptr: np.ndarray,
    items: np.ndarray,
    values: np.ndarray,
    eligibility: Eligibility,
    slots: np.ndarray,
    count: int,
) -> np.ndarray:
    """Sums each query's first `max_row_count` weighted rows of a CSR matrix.

    Returns the top eligible items as (queries, count), padded with −1.
    """
    blocked_indptr, blocked_items, allowed = eligibility
    top_items = np.full((len(query_indptr) - 1, count), -1, np.int32)
    for query in range(len(top_items)):
        start = query_indptr[query]
        stop, capacity = min(query_indptr[query + 1], start + max_row_count), 0
        for row in query_rows[start:stop]:
            capacity += indptr[row + 1] - indptr[row]
        touched, sums, touched_count = np.empty(capacity, np.int32), np.empty(capacity, np.float32), 0
        blocked = blocked_items[blocked_indptr[query] : blocked_indptr[query + 1]]
        mark_items(slots, blocked, BLOCKED)
        for index in range(start, stop):
            row, weight = query_rows[index], query_weights[index]
            for entry in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
                item = np.uint32(items[entry])
                slot = slots[item]
                if slot > 0:
                    sums[np.uint32(slot - 1)] += weight * values[entry]
                elif slot == 0 and values[entry] > 0 and (not len(allowed) or allowed[item]):
                    touched[touched_count], sums[touched_count] = item, weight * values[entry]
                    touched_count += 1
                    slots[item] = touched_count
        mark_items(slots, blocked, 0)
        mark_items(slots, touched[:touched_count], 0)
        for rank, index in enumerate(select_top_k(sums[:touched_count].reshape(1, -1), count)[0][0]):
            top_items[query, rank] = touched[index] if index >= 0 else -1
    return top_items


@kernel
def retrieve_in_order(
    order: np.ndarray, eligibility: Eligibility, slots: np.ndarray, count: int
) -> np.ndarray:
    """Returns each query's first `count` eligible items of `order`, as (queries, count), padded with −1."""
    blocked_indptr, blocked_items, allowed = eligibility
    top_items = np.full((len(blocked_indptr) - 1, count), -1, np.int32)
    for query in range(len(top_items)):
        blocked, found_count = blocked_items[blocked_indptr[query] : blocked_indptr[query + 1]], 0
        mark_items(slots, blocked, BLOCKED)
        for item in order:
            if (not len(allowed) or allowed[item]) and slots[item] == 0:
                top_items[query, found_count] = item
                found_count += 1
                if found_count == count:
                    break
        mark_items(slots, blocked, 0)
    return top_items


@kernel
def _merge_rows(
    retrieved: np.ndarray, source_bits: np.ndarray, slots: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    indptr, count = np.zeros(len(retrieved) + 1, np.int64), 0
    items, sources = np.empty(retrieved.size, np.int32), np.zeros(retrieved.size, np.uint8)
    for query in range(len(retrieved)):
        for column, item in enumerate(retrieved[query]):
            if item >= 0:
                if not slots[item]:
                    items[count] = item
                    count += 1
                    slots[item] = count
                sources[slots[item] - 1] |= source_bits[column]
        mark_items(slots, items[indptr[query] : count], 0)
        indptr[query + 1] = count
    return indptr, items[:count], sources[:count]
