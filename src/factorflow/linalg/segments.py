"""Index arithmetic for rows of different lengths that are stored one after another, as in a CSR matrix."""

import numpy as np

from factorflow.linalg.jit import kernel


def counts_to_indptr(counts: np.ndarray) -> np.ndarray:
    """Returns 0 followed by the cumulative sums of `counts`: the `indptr` of rows with those lengths."""
    indptr = np.zeros(len(counts) + 1, np.int64)
    np.add.accumulate(counts, dtype=np.int64, out=indptr[1:])
    return indptr


def expand_ranges(starts: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Concatenates the ranges of `counts[r]` indices from `starts[r]` on. Returns their `indptr` and them."""
    indptr = counts_to_indptr(counts)
    return indptr, (starts - indptr[:-1]).repeat(counts) + np.arange(indptr[-1])


@kernel
def group_by_row(rows: np.ndarray, indptr: np.ndarray) -> np.ndarray:
    """Returns the order of a stable counting sort of `rows`."""
    cursors, order = indptr.copy(), np.empty(len(rows), np.int64)
    for index in range(len(rows)):
        row = np.uint64(rows[index])
        order[np.uint64(cursors[row])] = index
        cursors[row] += 1
    return order
