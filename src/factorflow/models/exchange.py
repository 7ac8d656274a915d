"""Passes factor rows between the blocks of users and the blocks of items, for an alternating method.

Each side has a table with a row for each user or item. Solving a block of one side reads the other side's
rows of that block's columns, and replaces the block's own rows.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any, NamedTuple

import numpy as np

from factorflow.data.block import Block
from factorflow.data.dataset import Dataset
from factorflow.data.query_sampling import find_run_starts
from factorflow.engine.base import PartitionedCollection, add_results
from factorflow.linalg.segments import counts_to_indptr, group_by_row
from factorflow.linalg.simd import allocate_aligned, pad_columns
from factorflow.models.matrices import drop_empty_columns

USERS, ITEMS = range(2)
MIN_ROUTED_ROW_COUNT = 100_000
"""With fewer users and items, a shuffle's fixed cost exceeds that of collecting and broadcasting them."""
DRIVER_COPY_COUNT = 3
"""Passing a row through the driver costs about as much as this many routed copies."""

type RowTransform = Callable[[np.ndarray], None]
"""Modifies any number of a table's rows in place."""
type BlockSolver = Callable[[Block, np.ndarray, np.ndarray], Any]
"""Takes a block, a row of the other side for each of its columns, and an array to write its own rows to.

Returns the block's sums. The other side's rows are padded as by `pad_columns`, and its own may be.
"""


class FactorExchange(ABC):
    """Holds both sides' float32 tables during a fit. The sides are solved in turn, USERS first."""

    @abstractmethod
    def solve_side(self, side: int, transform: RowTransform, solve: BlockSolver) -> Any:
        """Replaces the table of `side`, and returns the total of the blocks' sums.

        `solve` gets the other side's rows after `transform`. They are undefined until that side is solved.
        """

    @abstractmethod
    def collect_side[T](self, side: int, function: Callable[[np.ndarray], T]) -> list[T]:
        """Returns `function` of consecutive ranges of the rows, which may be padded."""


def create_exchange(data: Dataset, item_rows: np.ndarray) -> FactorExchange:
    """Returns the exchange that copies less for `data`. `item_rows` is the initial table of ITEMS."""
    if data.engine.shares_memory:
        return SharedExchange(data, item_rows)
    if sum(data.shape) < MIN_ROUTED_ROW_COUNT:
        return ReplicatedExchange(data, item_rows)
    counts = np.concatenate([data.summary.user_counts, data.summary.item_counts])
    routed_copy_count = np.minimum(counts, len(data.by_user)).mean()
    is_routed = routed_copy_count <= data.engine.parallelism + DRIVER_COPY_COUNT
    return (RoutedExchange if is_routed else ReplicatedExchange)(data, item_rows)


class SharedExchange(FactorExchange):
    """The tasks are threads, which read and write the tables in place."""

    def __init__(self, data: Dataset, item_rows: np.ndarray) -> None:
        self._blocks = data.by_user, data.by_item
        self._tables = allocate_aligned(len(data.users), item_rows.shape[1]), pad_columns(item_rows)
        self._ranges = [
            data.engine.distribute(np.array_split(table, data.engine.parallelism)) for table in self._tables
        ]

    def solve_side(self, side: int, transform: RowTransform, solve: BlockSolver) -> Any:
        self._ranges[1 - side].collect(transform)
        table, other_table = self._tables[side], self._tables[1 - side]
        return self._blocks[side].sum(lambda block: solve(block, other_table, table[block.rows]))

    def collect_side[T](self, side: int, function: Callable[[np.ndarray], T]) -> list[T]:
        return self._ranges[side].collect(function)


@dataclass(frozen=True)
class _ReceivedRows:
    """Consecutive chunks of the other side's rows. Blocks that share an instance share one padded copy."""

    chunks: list[np.ndarray]
    transform: RowTransform

    @cached_property
    def table(self) -> np.ndarray:
        width = self.chunks[0].shape[1]
        table = allocate_aligned(sum(map(len, self.chunks)), width)
        np.concatenate(self.chunks, out=table[:, :width])
        self.transform(table)
        return table


class ReplicatedExchange(FactorExchange):
    """The driver holds the tables, and broadcasts a whole one to every executor."""

    def __init__(self, data: Dataset, item_rows: np.ndarray) -> None:
        self._blocks = data.by_user, data.by_item
        self._tables = [[], [item_rows]]

    def solve_side(self, side: int, transform: RowTransform, solve: BlockSolver) -> Any:
        self._tables[side] = []  # frees the rows that this pass replaces
        received = _ReceivedRows(self._tables[1 - side], transform)
        results = self._blocks[side].collect(_solve_block, received, solve)
        self._tables[side] = [rows for rows, _ in results]
        return reduce(add_results, (sums for _, sums in results))

    def collect_side[T](self, side: int, function: Callable[[np.ndarray], T]) -> list[T]:
        return list(map(function, self._tables[side]))


class _RoutedBlock(NamedTuple):
    block: Block
    """The block without its empty columns."""
    columns: np.ndarray
    """The original index of each remaining column."""
    routes: list[np.ndarray]
    """For each block of the other side, the rows of this block that it uses."""


class _SolvedBlock(NamedTuple):
    rows: np.ndarray
    sums: Any
    routes: list[np.ndarray]


class RoutedExchange(FactorExchange):
    """The tables stay on the engine, and a shuffle sends each block only the rows of its non-empty columns.

    A row is therefore copied at most once for each of its ratings, however many executors there are.
    """

    def __init__(self, data: Dataset, item_rows: np.ndarray) -> None:
        sides = data.by_user, data.by_item
        starts = [np.array(blocks.collect(_get_start)) for blocks in sides]
        self._blocks = [blocks.map(_route_block, starts[1 - side]) for side, blocks in enumerate(sides)]
        self._initial_item_rows = item_rows
        self._tables: dict[int, PartitionedCollection[_SolvedBlock]] = {}

    def solve_side(self, side: int, transform: RowTransform, solve: BlockSolver) -> Any:
        blocks, other_table = self._blocks[side], self._tables.get(1 - side)
        if other_table is None:
            table = blocks.map(_solve_initial_block, self._initial_item_rows, transform, solve)
        else:
            table = other_table.shuffle_into(blocks, _split_rows, _solve_routed_block, transform, solve)
        self._tables[side] = table
        return table.sum(_get_sums)

    def collect_side[T](self, side: int, function: Callable[[np.ndarray], T]) -> list[T]:
        return self._tables[side].collect(_apply_to_rows, function)


def _solve_block(block: Block, received: _ReceivedRows, solve: BlockSolver) -> tuple[np.ndarray, Any]:
    """Returns the block's new rows and its sums."""
    rows = np.empty((block.matrix.shape[0], received.chunks[0].shape[1]), np.float32)
    return rows, solve(block, received.table, rows)


def _get_start(block: Block) -> int:
    return block.start


def _route_block(block: Block, other_starts: np.ndarray) -> _RoutedBlock:
    matrix = block.matrix
    targets = np.searchsorted(other_starts, matrix.indices, side="right") - 1
    is_first = find_run_starts(matrix.indptr, targets)
    rows, targets = block.compute_entry_rows()[is_first] - block.start, targets[is_first]
    indptr = counts_to_indptr(np.bincount(targets, minlength=len(other_starts)))
    compact, columns = drop_empty_columns(matrix)
    routes = np.split(rows[group_by_row(targets.astype(np.int32), indptr)], indptr[1:-1])
    return _RoutedBlock(Block(block.start, compact), columns.astype(np.int32), routes)


def _solve_initial_block(routed: _RoutedBlock, table: np.ndarray, *functions: Any) -> _SolvedBlock:
    return _solve_routed_block(routed, [table.take(routed.columns, axis=0)], *functions)


def _solve_routed_block(
    routed: _RoutedBlock, chunks: list[np.ndarray], transform: RowTransform, solve: BlockSolver
) -> _SolvedBlock:
    return _SolvedBlock(*_solve_block(routed.block, _ReceivedRows(chunks, transform), solve), routed.routes)


def _split_rows(solved: _SolvedBlock) -> Iterator[np.ndarray]:
    return (solved.rows.take(route, axis=0) for route in solved.routes)


def _get_sums(solved: _SolvedBlock) -> Any:
    return solved.sums


def _apply_to_rows[T](solved: _SolvedBlock, function: Callable[[np.ndarray], T]) -> T:
    return function(solved.rows)
