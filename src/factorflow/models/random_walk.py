"""Item-to-item weights from a two-step random walk, item → user → item, for any number of items.

Both steps are sampled by id hash, so the result does not depend on the blocks. Each block of users sends a
range of items only the users that those items step to.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array, hstack

from factorflow.data.block import Block, build_csr, compute_block_bounds, filter_entries, replace_values
from factorflow.data.dataset import Dataset
from factorflow.data.indexing import choose_block_count
from factorflow.linalg.hashing import splitmix64
from factorflow.linalg.jit import kernel
from factorflow.linalg.top_k import multiply_top_k
from factorflow.models.matrices import drop_empty_columns, stack_rows, transpose_matrix

NEIGHBOUR_COUNT = 24
# The walk samples about this many interactions per row, which bounds the cost of a popular item or a bot.
USER_SAMPLE_SIZE, ITEM_SAMPLE_SIZE = 64, 512


class _WalkPlan(NamedTuple):
    bounds: np.ndarray
    """The items of each partition."""
    user_keys: np.ndarray
    item_keys: np.ndarray
    item_counts: np.ndarray
    in_head: np.ndarray
    ridge: float


class _Steps(NamedTuple):
    """The steps between a range of items and those users of one block that the items have sampled."""

    to_users: csr_array
    """(range of items, sampled users)."""
    to_items: csr_array
    """(sampled users, all items) probabilities."""


def compute_random_walk_weights(data: Dataset, in_head: np.ndarray, ridge: float) -> csr_array:
    """Returns the (items, items) probabilities of the walk.

    Each row holds at most NEIGHBOUR_COUNT entries. Pairs with both items in the mask `in_head` are excluded.
    A row with n interactions is shrunk by n / (n + √ridge).
    """
    if in_head.all():
        return build_csr(np.zeros(len(in_head) + 1), np.empty(0), np.empty(0), len(in_head))
    counts = data.summary.item_counts
    sample_counts = np.minimum(counts, ITEM_SAMPLE_SIZE)
    bounds = compute_block_bounds(sample_counts, choose_block_count(int(sample_counts.sum()), data.engine))
    plan = _WalkPlan(bounds, data.users.keys, data.items.keys, counts, in_head, ridge)
    return stack_rows(
        data.by_user.shuffle(_sample_steps, _walk_items, len(bounds) - 1, plan).collect(csr_array)
    )


def estimate_random_walk_bytes(data: Dataset) -> int:
    """Estimates the walk's driver memory: two copies of its result, at 8 bytes per entry."""
    return 2 * 8 * NEIGHBOUR_COUNT * len(data.items)


def _sample_steps(block: Block, plan: _WalkPlan) -> Iterator[_Steps]:
    matrix, keys = block.matrix, (plan.user_keys[block.rows], plan.item_keys)
    from_user, from_item = _compute_sample_masks(matrix.indptr, matrix.indices, *keys, plan.item_counts)
    to_items, to_users = (
        filter_entries(from_user, matrix),
        transpose_matrix(filter_entries(from_item, matrix)),
    )
    to_items = _spread_weights(to_items, 1)
    for start, stop in pairwise(plan.bounds):
        sampled, users = drop_empty_columns(to_users[start:stop])
        yield _Steps(sampled, to_items[users])


def _walk_items(index: int, chunks: list[_Steps], plan: _WalkPlan) -> csr_array:
    """Computes the rows of the items in the partition `index`."""
    items = slice(*plan.bounds[index : index + 2].tolist())
    counts, to_items = plan.item_counts[items], stack_rows(chunk.to_items for chunk in chunks)
    to_users = stack_rows([hstack([chunk.to_users for chunk in chunks], format="csr")])
    to_users = _spread_weights(to_users, counts / (counts + np.sqrt(plan.ridge)))
    weights = multiply_top_k(to_users, to_items, NEIGHBOUR_COUNT, (plan.in_head[items], plan.in_head))
    return filter_entries(weights.indices != Block(items.start, weights).compute_entry_rows(), weights)


def _spread_weights(matrix: csr_array, totals: np.ndarray | float) -> csr_array:
    """Returns `matrix` with equal values in each row, which sum to that row's element of `totals`."""
    counts = np.diff(matrix.indptr)
    return replace_values(matrix, np.repeat(totals / np.maximum(counts, 1), counts))


@kernel
def _compute_sample_masks(
    indptr: np.ndarray,
    items: np.ndarray,
    user_keys: np.ndarray,
    item_keys: np.ndarray,
    item_counts: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Returns whether each entry is in its user's sample, and whether it is in its item's."""
    from_user, from_item = np.ones(len(items), np.bool_), np.ones(len(items), np.bool_)
    for user, user_key in enumerate(user_keys):
        start, stop = indptr[user], indptr[user + 1]
        for entry in range(start, stop):
            item = items[entry]
            if stop - start > USER_SAMPLE_SIZE:
                from_user[entry] = _is_sampled(user_key - item_keys[item], stop - start, USER_SAMPLE_SIZE)
            if item_counts[item] > ITEM_SAMPLE_SIZE:
                from_item[entry] = _is_sampled(
                    item_keys[item] - user_key, item_counts[item], ITEM_SAMPLE_SIZE
                )
    return from_user, from_item


@kernel
def _is_sampled(key: np.uint64, count: int, sample_size: int) -> np.bool_:
    """Returns True with the probability `sample_size` / `count`."""
    return np.int64(splitmix64(key) >> np.uint64(32)) * count < sample_size << 32
