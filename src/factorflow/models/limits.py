"""Size limits, which an algorithm checks before it starts to fit."""

import numpy as np
from scipy.sparse import csr_array

from factorflow.data.dataset import Dataset
from factorflow.errors import InvalidInputError

MAX_RATINGS = 50_000_000
MAX_COMPARISONS = 100_000_000_000
SCALABLE_MODEL, SCALABLE_RANKER = "the model em-svd", "the ranker als"


def check_size_limit(limit: int, size: float, cost_template: str, alternative: str = SCALABLE_MODEL) -> None:
    """Raises an error that recommends `alternative` if `size` exceeds `limit`.

    `cost_template` describes the size, with {} for its value: "slim would store {} weights".
    """
    if size > limit:
        raise InvalidInputError(
            f"{cost_template.format(f'{size:,.0f}')}, and its limit is {limit:,}. "
            f"Choose {alternative}, which scales to this size."
        )


def collect_matrix(data: Dataset, name: str, alternative: str = SCALABLE_MODEL) -> csr_array:
    """Collects all ratings on the driver for the algorithm `name`, if there are at most `MAX_RATINGS`."""
    check_size_limit(
        MAX_RATINGS, len(data), f"{name} would hold all {{}} ratings on one machine", alternative
    )
    return data.matrix()


def count_comparisons(counts: np.ndarray) -> float:
    """Returns the number of ordered pairs of entries that share a column, given each column's count."""
    return float(np.square(counts, dtype=np.float64).sum())


def collect_pairwise_input(
    data: Dataset, counts: np.ndarray, name: str, alternative: str = SCALABLE_MODEL
) -> csr_array:
    """Collects all ratings for an algorithm that compares pairs of rows, within `MAX_COMPARISONS`.

    `counts` holds the ratings per user if items are compared, and per item if users are compared.
    """
    check_size_limit(
        MAX_COMPARISONS, count_comparisons(counts), f"{name} would compare {{}} pairs of ratings", alternative
    )
    return collect_matrix(data, name, alternative)
