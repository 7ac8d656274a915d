import numpy as np
import pytest

from factorflow.data.block import Block, build_csr
from factorflow.linalg.simd import pad_columns
from factorflow.models.rating import em_svd


@pytest.mark.parametrize("k", [1, 5, 13, 20, 29, 50])
def test_solve_block_returns_the_sums_of_the_rows_that_it_stores(k, monkeypatch):
    monkeypatch.setattr(em_svd, "CHUNK_ROWS", 200)
    rng, mean = np.random.default_rng(k), 3.0
    counts = rng.integers(2, 60, size=450)
    columns = np.concatenate([rng.choice(80, count, replace=False) for count in counts])
    matrix = build_csr(np.append(0, counts.cumsum()), columns, rng.normal(mean, size=len(columns)), 80)
    other_table = np.column_stack([rng.normal(size=(80, k)), [[1, -mean]] * 80, rng.random((80, k))])
    coefficients = rng.normal(size=(2, k + 1)).astype(np.float32)
    table = np.empty((len(counts), 2 * k + 2), np.float32)

    moments, variance_sums, _ = em_svd._solve_block(
        np.ones(k + 1), coefficients, 2, mean, 0.5, Block(0, matrix), pad_columns(other_table), table
    )

    rows = np.column_stack([counts**0, np.log(counts / 2), table[:, :k], -table[:, k + 1] - mean])
    assert moments == pytest.approx(rows.T @ rows, rel=1e-4, abs=1e-3)
    assert variance_sums[:, :k] == pytest.approx(np.stack([counts**0, counts]) @ table[:, k + 2 :], rel=1e-4)
