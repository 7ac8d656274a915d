"""The intrinsics rely on Numba's code generation internals, so a Numba upgrade can break them."""

import numpy as np
import pytest
from numba import njit

from factorflow.linalg.simd import (
    LANES,
    broadcast,
    compute_maximum,
    compute_rsqrt,
    count_trailing_zeros,
    gather_columns,
    load_broadcast,
    load_vector,
    pad_columns,
    prefetch_line,
    scatter_columns,
    store_vector,
)


def test_vector_intrinsics_match_numpy_at_unaligned_offsets():
    @njit
    def apply_intrinsics(values, result):
        prefetch_line(values, 1)
        vector = load_vector(values, 1)
        store_vector(result, 1, (vector + load_broadcast(values, 3)) * vector - broadcast(2.0))
        store_vector(result, 1 + LANES, compute_rsqrt(compute_maximum(vector, broadcast(4.0))))

    values, result = np.arange(LANES + 1, dtype=np.float32), np.zeros(2 * LANES + 2, np.float32)
    apply_intrinsics(values, result)
    vector = values[1:]
    assert result == pytest.approx([0, *((vector + 3) * vector - 2), *np.maximum(vector, 4) ** -0.5, 0])


def test_compute_maximum_matches_numpy():
    values = np.arange(LANES, dtype=np.float32)
    njit(lambda x: store_vector(x, 0, compute_maximum(load_vector(x, 0), broadcast(4.0))))(values)
    np.testing.assert_array_equal(values, np.maximum(np.arange(LANES), 4))


@pytest.mark.parametrize("count", [0, 3, 4, 9])
def test_gather_columns_and_scatter_columns_transpose_exactly_count_columns(count):
    rng = np.random.default_rng(0)
    rows, selected = rng.random((40, 11), np.float32), rng.permutation(40)[:LANES]
    vectors, copy, expected = np.zeros((10, LANES), np.float32), np.zeros_like(rows), np.zeros_like(rows)
    expected[selected, :count] = rows[selected, :count]

    gather_columns(rows, selected * 11, count, vectors)
    np.testing.assert_array_equal(vectors, expected[selected, :10].T)
    vectors[count:] = 1
    scatter_columns(copy, selected * 11, count, vectors)
    np.testing.assert_array_equal(copy, expected)


def test_count_trailing_zeros_finds_the_lowest_set_bit():
    count = njit(lambda word: count_trailing_zeros(word))
    assert [count(np.uint64(word)) for word in (1, 12, 2**63, 0)] == [0, 2, 63, 64]


def test_pad_columns_returns_aligned_rows_of_whole_vectors():
    result = pad_columns(np.ones((3, LANES)), 1)
    assert result.ctypes.data % 64 == 0
    np.testing.assert_array_equal(result, np.pad(np.ones((3, LANES)), [(0, 0), (0, LANES)]))
