"""`max_per`: limits on the number of items in a result that share an attribute's value."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.sparse import hstack

from factorflow.linalg.jit import kernel
from factorflow.recommender.attributes import AttributeColumn

MAX_LIMIT = np.iinfo(np.int32).max


@dataclass(frozen=True)
class ValueCaps:
    """An item counts towards each of its values in `columns`. A null counts towards nothing."""

    columns: tuple[AttributeColumn, ...]
    limits: tuple[int, ...]

    def select(self, items: np.ndarray, n: int) -> np.ndarray:
        """Walks each row of the ranked `items`, and skips an item if one of its values has reached its limit.

        Returns:
            The (rows, n) indices within their rows of the first `n` other items, padded with −1.
        """
        return _select_within_limits(items, *self._groups, n)

    def list_blocked(self, items: np.ndarray) -> np.ndarray:
        """Returns the items that cannot be added to the result `items`, which is padded with −1.

        Those of `items` are among them, and an item may be repeated.
        """
        blocked = [items := items[items >= 0]]
        for column, limit in zip(self.columns, self.limits, strict=True):
            codes, counts = np.unique(column.find_codes(items), return_counts=True)
            blocked.append(column.find_items(codes[counts >= limit]))
        return np.concatenate(blocked, dtype=np.int32)

    @cached_property
    def _groups(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The indptr and the indices of an (items, values of all columns) matrix, and each value's limit."""
        matrices = [column.values_by_item for column in self.columns]
        matrix = hstack(matrices, format="csr")
        limits = [min(limit, MAX_LIMIT) for limit in self.limits]
        repeated = np.repeat(np.array(limits, np.int32), [each.shape[1] for each in matrices])
        return matrix.indptr.astype(np.int64), matrix.indices.astype(np.int32), repeated


@kernel
def _select_within_limits(
    items: np.ndarray, indptr: np.ndarray, groups: np.ndarray, limits: np.ndarray, n: int
) -> np.ndarray:
    selected, counts = np.full((len(items), n), -1, np.int32), np.zeros(len(limits), np.int32)
    for row in range(len(items)):
        selected_count = 0
        for index, item in enumerate(items[row]):
            if item < 0 or selected_count == n:
                continue
            is_within_limits = True
            for group in groups[indptr[item] : indptr[item + 1]]:
                is_within_limits &= counts[group] < limits[group]
            if is_within_limits:
                for group in groups[indptr[item] : indptr[item + 1]]:
                    counts[group] += 1
                selected[row, selected_count] = index
                selected_count += 1
        for index in selected[row, :selected_count]:
            for group in groups[indptr[items[row, index]] : indptr[items[row, index] + 1]]:
                counts[group] = 0
    return selected
