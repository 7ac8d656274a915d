"""Builds a Dataset from record batches: indexes the ids, and shuffles the rows by user.

The first pass over the sources counts the ids, which fixes the vocabularies and the blocks' bounds. The
second sends each row to its block, which sorts its users' events and aggregates them into a matrix.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from factorflow.data.block import Block, compute_block_bounds
from factorflow.data.dataset import Dataset
from factorflow.data.events import (
    EventEntries,
    Events,
    EventWeights,
    compute_event_values,
    encode_event_types,
    merge_event_weights,
)
from factorflow.data.interactions import Ratings, get_timestamps_ms, group_batches, to_seconds
from factorflow.data.statistics import DatasetStatistics
from factorflow.data.vocabulary import Vocabulary, encode_ids
from factorflow.engine.base import Engine
from factorflow.engine.local import LocalEngine
from factorflow.errors import InvalidInputError
from factorflow.linalg.jit import kernel

RATINGS_PER_BLOCK = 4_000_000
MAX_UNMERGED_RATIO = 8
MAX_DRIVER_COUNTED_RATINGS = 2_000_000
"""The driver counts the ids of this many in-memory ratings in less time than Spark needs for two stages."""

type SourceReader = Callable[[Any], Sequence[pa.RecordBatch]]


class _IdCounts(NamedTuple):
    """The result of the first pass. Each table has the columns id and count, and their counts add up."""

    users: list[pa.Table]
    items: list[pa.Table]
    rating_flags: frozenset[bool]
    """Holds True if some batch has a rating column, and False if some batch has none."""
    has_timestamps: bool
    event_weights: EventWeights


class _ShufflePlan(NamedTuple):
    read_source: SourceReader
    users: Vocabulary
    items: Vocabulary
    bounds: np.ndarray
    has_ratings: bool
    has_events: bool
    event_weights: EventWeights


def build_dataset(
    ratings: Ratings, engine: Engine, block_count: int | None = None, *, keep_order: bool = False
) -> Dataset:
    """Indexes the in-memory `ratings` on `engine`. See `index_sources`."""
    if not len(ratings):
        raise InvalidInputError("There are no ratings to work on.")
    size = min(-(-len(ratings) // engine.parallelism), RATINGS_PER_BLOCK)
    slices = (batch.slice(start, size) for batch in ratings.batches for start in range(0, len(batch), size))
    sources = list(group_batches(slices, size))
    is_counted_on_driver = not engine.shares_memory and len(ratings) <= MAX_DRIVER_COUNTED_RATINGS
    counting_engine = LocalEngine() if is_counted_on_driver else None
    data = index_sources(
        sources, list, engine, block_count, keep_order=keep_order, counting_engine=counting_engine
    )
    return replace(data, is_random_part=ratings.is_random_part)


def index_sources(
    sources: Sequence[Any],
    read_source: SourceReader,
    engine: Engine,
    block_count: int | None = None,
    *,
    keep_order: bool = False,
    counting_engine: Engine | None = None,
) -> Dataset:
    """Builds a Dataset from the rows of `sources`.

    Args:
        sources: The arguments for `read_source`, oldest first.
        read_source: Returns a source's record batches. It runs on the engine, twice for each source.
        engine: The engine that holds the blocks.
        block_count: The maximum number of blocks. By default, a multiple of the engine's parallelism.
        keep_order: Whether the blocks keep their events even if these have no timestamps and no types.
        counting_engine: The engine of the first pass, if it is not `engine`.
    """
    partitions = engine.distribute(sources)
    counted = counting_engine.distribute(sources) if counting_engine else partitions
    counts = counted.aggregate(_merge_id_counts, _sort_id_counts, _count_source_ids, read_source)
    if len(counts.rating_flags) > 1:
        raise InvalidInputError("Some of the source's files have a rating column and others have none.")
    users, items = (Vocabulary(table["id"].combine_chunks()) for (table,) in (counts.users, counts.items))
    user_counts = counts.users[0]["count"].to_numpy()
    bounds = compute_block_bounds(
        user_counts, block_count or choose_block_count(int(user_counts.sum()), engine)
    )
    has_ratings, event_weights = True in counts.rating_flags, dict(sorted(counts.event_weights.items()))
    has_events = keep_order or counts.has_timestamps or bool(event_weights)
    plan = _ShufflePlan(read_source, users, items, bounds, has_ratings, has_events, event_weights)
    blocks = partitions.shuffle(_partition_source, _merge_chunks, len(bounds) - 1, plan)
    statistics = blocks.reduce(DatasetStatistics.merge, DatasetStatistics.from_block)
    return Dataset(
        engine,
        users,
        items,
        blocks,
        statistics,
        has_ratings,
        has_events=has_events,
        event_weights=event_weights,
    )


def choose_block_count(entry_count: int, engine: Engine) -> int:
    """Returns the least multiple of the engine's parallelism that keeps blocks within RATINGS_PER_BLOCK."""
    return -(-entry_count // (RATINGS_PER_BLOCK * engine.parallelism)) * engine.parallelism


def _count_source_ids(source: Any, read_source: SourceReader) -> _IdCounts:
    batches = read_source(source)
    users, items = ([_count_ids(batch[name]) for batch in batches] for name in ("user", "item"))
    if len(batches) > 1:
        users, items = [_sum_counts(users)], [_sum_counts(items)]
    return _IdCounts(
        users,
        items,
        frozenset("rating" in batch.schema.names for batch in batches),
        any("timestamp" in batch.schema.names for batch in batches),
        merge_event_weights(map(_get_event_weights, batches)),
    )


def _get_event_weights(batch: pa.RecordBatch) -> EventWeights:
    """Returns the weights of the event types that occur in `batch`."""
    if "event" not in batch.schema.names:
        return {}
    weights = np.zeros(len(batch["event"].dictionary))
    weights[batch["event"].indices.to_numpy()] = batch["weight"].to_numpy()
    names = batch["event"].dictionary.to_pylist()
    return {name: weight for name, weight in zip(names, weights.tolist(), strict=True) if weight}


def _count_ids(ids: pa.DictionaryArray) -> pa.Table:
    counts = np.bincount(ids.indices.to_numpy(), minlength=len(ids.dictionary))
    return pa.table({"id": ids.dictionary, "count": counts}).filter(counts > 0)


def _sum_counts(tables: list[pa.Table]) -> pa.Table:
    table = pa.concat_tables(tables)
    ids = encode_ids(table["id"])
    counts = np.bincount(ids.indices.to_numpy(), table["count"].to_numpy())
    return pa.table({"id": ids.dictionary, "count": counts.astype(np.int64)})


def _merge_tables(tables: list[pa.Table]) -> list[pa.Table]:
    """Sums `tables` once the later ones outgrow the first, so that a chain of merges takes linear time."""
    return tables if sum(map(len, tables)) <= MAX_UNMERGED_RATIO * len(tables[0]) else [_sum_counts(tables)]


def _sort_id_counts(counts: _IdCounts) -> _IdCounts:
    with ThreadPoolExecutor() as pool:
        users, items = pool.map(
            lambda tables: [_sum_counts(tables).sort_by("id")], (counts.users, counts.items)
        )
    return counts._replace(users=users, items=items)


def _merge_id_counts(left: _IdCounts, right: _IdCounts) -> _IdCounts:
    return _IdCounts(
        _merge_tables(left.users + right.users),
        _merge_tables(left.items + right.items),
        left.rating_flags | right.rating_flags,
        left.has_timestamps or right.has_timestamps,
        merge_event_weights([left.event_weights, right.event_weights]),
    )


def _partition_source(source: Any, plan: _ShufflePlan) -> Iterator[EventEntries]:
    chunks = [_index_batch(batch, plan) for batch in plan.read_source(source)]
    return partition_by_row(EventEntries.concatenate(chunks), plan.bounds)


def _index_batch(batch: pa.RecordBatch, plan: _ShufflePlan) -> EventEntries:
    """Converts `batch` to entries whose times are in milliseconds, which order the events within a second."""
    column = next((batch[name] for name in ("rating", "count") if name in batch.schema.names), None)
    values = np.ones(len(batch), np.float32) if column is None else column.to_numpy().astype(np.float32)
    types = None
    if "event" in batch.schema.names:
        codes = encode_event_types(batch["event"].dictionary.to_pylist(), plan.event_weights)
        types = codes.take(batch["event"].indices.to_numpy())
        values = compute_event_values(values, batch["weight"].to_numpy())
    rows, items = plan.users.find_indices(batch["user"]), plan.items.find_indices(batch["item"])
    return EventEntries(rows, items, values, get_timestamps_ms(batch), types, plan.event_weights)


def _merge_chunks(block_index: int, chunks: list[EventEntries], plan: _ShufflePlan) -> Block:
    start, stop = plan.bounds[block_index : block_index + 2].tolist()
    events = Events.from_entries(EventEntries.concatenate(chunks), stop - start, start)
    events = replace(events, times=to_seconds(events.times))
    block = Block.from_events(start, events, len(plan.items), has_ratings=plan.has_ratings)
    return block if plan.has_events else replace(block, events=None)


def partition_by_row(entries: EventEntries, bounds: np.ndarray) -> Iterator[EventEntries]:
    """Returns the entries of each block of rows `bounds[i] : bounds[i + 1]`, in their original order."""
    row_blocks = np.repeat(np.arange(len(bounds) - 1, dtype=np.int32), np.diff(bounds))
    order, offsets = _sort_by_block(entries.rows, row_blocks, len(bounds) - 1)
    return (entries.take(order[start:stop]) for start, stop in pairwise(offsets))


@kernel
def _sort_by_block(
    rows: np.ndarray, row_blocks: np.ndarray, block_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the order of a stable counting sort of `rows` by block, and each block's offset in it."""
    offsets = np.zeros(block_count + 2, np.int64)
    for row in rows:
        offsets[np.uint64(row_blocks[np.uint64(row)] + 2)] += 1
    offsets, order = np.cumsum(offsets), np.empty(len(rows), np.int64)
    for index, row in enumerate(rows):
        slot = np.uint64(row_blocks[np.uint64(row)] + 1)
        order[np.uint64(offsets[slot])] = index
        offsets[slot] += 1
    return order, offsets[:-1]
