"""Association rules between pairs of items (Agrawal, Imieliński and Swami, 1993)."""

from dataclasses import dataclass

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveInt
from scipy.sparse import csr_array

from factorflow.data.block import Block
from factorflow.data.dataset import Dataset
from factorflow.linalg.similarity import iterate_overlaps, select_neighbours
from factorflow.models.base import Ranker, Ranking
from factorflow.models.item_item import ItemItemScorer
from factorflow.models.limits import SCALABLE_RANKER, collect_pairwise_input
from factorflow.models.matrices import map_row_blocks, stack_rows, transpose_matrix
from factorflow.serialization import stored_as


class Rules(Ranker):
    """score(u, j) = the sum of the confidences of the rules i → j, over the items i in u's history.

    A rule's support is the fraction of all users who interacted with both items. Its confidence is the
    fraction of i's users who interacted with j, and its lift is that confidence divided by j's support. An
    empty history gives scores of zero.
    """

    min_users: PositiveInt = 2
    """The minimum support of a rule, as a number of users."""
    min_confidence: float = Field(0.01, ge=0, le=1)
    """The minimum confidence of a rule."""
    min_lift: NonNegativeFloat = 1.25
    """The minimum lift of a rule. A lift of 1 means that the two items are independent."""
    kept: PositiveInt = 50
    """The number of rules stored for each antecedent item: those with the highest confidence."""

    def fit(self, data: Dataset, rng: np.random.Generator) -> RuleScorer:
        interactions = collect_pairwise_input(data, data.summary.user_counts, "rules", SCALABLE_RANKER)
        item_support = data.summary.item_counts / len(data.users)
        rules = map_row_blocks(
            data.engine, transpose_matrix(interactions), interactions, _mine_rules, self, item_support
        )
        return RuleScorer(ItemItemScorer(stack_rows(rules)), item_support)


def _mine_rules(
    block: Block, interactions: csr_array, settings: Rules, item_support: np.ndarray
) -> csr_array:
    chunks, counts = [], block.counts
    for pairs in iterate_overlaps(block.matrix, interactions, block.start):
        confidence = pairs.counts / counts[pairs.rows, None]
        min_confidences = np.maximum(settings.min_confidence, settings.min_lift * item_support[pairs.others])
        mask = (pairs.counts >= settings.min_users) & (confidence >= min_confidences)
        chunks.append(select_neighbours(confidence * mask, pairs.others, settings.kept, len(item_support)))
    return stack_rows(chunks)


@dataclass(frozen=True)
class RuleScorer(Ranking, kind="rules"):
    """The mined rules, as item-to-item weights equal to their confidence."""

    confidence: ItemItemScorer = stored_as("confidence")
    item_support: np.ndarray = stored_as("shares")
    """(items,) fraction of all users who interacted with each item."""

    def scores(self, histories: csr_array) -> np.ndarray:
        return self.confidence.scores(histories)

    def similarity(self, items: np.ndarray) -> np.ndarray:
        return self.confidence.similarity(items)

    def explain(self, history: csr_array, item: int) -> np.ndarray:
        return self.confidence.explain(history, item)

    def compute_explanation_columns(self, history: csr_array, item: int) -> dict[str, np.ndarray]:
        confidence = self.explain(history, item)
        support, lift = confidence * self.item_support[history.indices], confidence / self.item_support[item]
        return {"support": support, "confidence": confidence, "lift": lift}
