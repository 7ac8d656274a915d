import numpy as np
import pytest
from scipy.sparse import random_array

from factorflow.linalg.top_k import multiply_top_k, select_top_k


@pytest.mark.parametrize(
    ("columns", "count", "levels"), [(5, 5, 3), (1000, 1, 4), (1000, 7, 3), (3001, 50, 10**6)]
)
def test_select_top_k_matches_a_stable_sort_and_skips_negative_infinity(columns, count, levels):
    rng = np.random.default_rng(0)
    scores = rng.integers(levels, size=(40, columns)).astype(np.float32)
    scores[rng.random(scores.shape) < np.linspace(0, 1, 40)[:, None] ** 0.1] = -np.inf
    order = np.argsort(-scores, axis=1, kind="stable")[:, :count]
    expected = np.where(np.isinf(np.take_along_axis(scores, order, axis=1)), -1, order)
    assert np.array_equal(select_top_k(scores, count)[0], expected)


def test_multiply_top_k_matches_the_dense_product():
    left, right = (
        random_array(s, density=0.05, format="csr", dtype=np.float32, rng=0) for s in [(30, 60), (60, 500)]
    )
    full = (left @ right).toarray()
    expected = np.where(full >= np.sort(full)[:, [-4]], full, 0)
    assert multiply_top_k(left, right, 4).toarray() == pytest.approx(expected, abs=1e-6)


def test_multiply_top_k_skips_only_the_entries_in_both_masks():
    left, right = (
        random_array(s, density=0.2, format="csr", dtype=np.float32, rng=0) for s in [(30, 60), (60, 50)]
    )
    masks = np.arange(30) % 2 == 0, np.arange(50) % 3 == 0
    full = np.where(np.outer(*masks), 0, (left @ right).toarray())
    expected = np.where(full >= np.sort(full)[:, [-4]], full, 0)
    assert multiply_top_k(left, right, 4, masks).toarray() == pytest.approx(expected, abs=1e-6)
