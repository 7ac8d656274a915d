import numpy as np
import pytest

import factorflow
from factorflow.data.indexing import build_dataset
from factorflow.data.splits import build_training_filter
from factorflow.models import exchange
from factorflow.models.exchange import (
    ITEMS,
    USERS,
    ReplicatedExchange,
    RoutedExchange,
    SharedExchange,
    create_exchange,
)
from factorflow.models.rating import em_svd


@pytest.fixture(scope="module")
def ratings():
    return factorflow.read_ratings("synthetic:3k:shop")


def test_routed_exchange_gives_a_block_exactly_the_rows_of_its_columns(local, ratings):
    # The filter leaves some of the blocks without rows.
    data = build_dataset(ratings, local, block_count=200).filter(build_training_filter(0.1, seed=0))
    assert 0 in data.by_user.collect(lambda block: block.matrix.shape[0])
    routed = RoutedExchange(data, np.arange(len(data.items))[:, None])

    def list_columns(block, other_rows, rows):
        rows[:, 0] = np.arange(block.rows.start, block.rows.stop)
        return [other_rows[:, 0].tolist()]

    for side, blocks in [(USERS, data.by_user), (ITEMS, data.by_item), (USERS, data.by_user)]:
        expected = blocks.collect(lambda block: (-np.unique(block.matrix.indices)).tolist())
        assert routed.solve_side(side, lambda rows: np.negative(rows, out=rows), list_columns) == expected


@pytest.mark.parametrize(
    ("min_row_count", "expected_type"), [(0, RoutedExchange), (10**6, ReplicatedExchange)]
)
def test_em_svd_on_spark_equals_the_local_fit(
    local, spark, ratings, monkeypatch, min_row_count, expected_type
):
    monkeypatch.setattr(exchange, "MIN_ROUTED_ROW_COUNT", min_row_count)
    datasets = [build_dataset(ratings, engine, block_count=3) for engine in (local, spark)]
    types = [type(create_exchange(data, np.empty((0, 1)))) for data in datasets]
    assert types == [SharedExchange, expected_type]
    users, items = (
        np.arange(len(datasets[0].users)),
        np.arange(len(datasets[0].users)) % len(datasets[0].items),
    )
    expected, actual = (
        em_svd.EmSvd(k=5, iterations=3).fit(data, np.random.default_rng(0)).predict(users, items)
        for data in datasets
    )
    assert actual == pytest.approx(expected, abs=1e-4)


def test_create_exchange_replicates_the_rows_of_a_dense_matrix(spark, monkeypatch):
    monkeypatch.setattr(exchange, "MIN_ROUTED_ROW_COUNT", 0)
    monkeypatch.setattr(type(spark), "parallelism", 2)
    data = build_dataset(factorflow.read_ratings("synthetic:5k"), spark, block_count=12)
    assert isinstance(create_exchange(data, np.empty(0)), ReplicatedExchange)
