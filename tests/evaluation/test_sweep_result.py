import numpy as np

from factorflow.evaluation.significance import ConfidenceInterval
from factorflow.evaluation.sweep_result import CRITERIA, RankedCandidate, SweepResult, TrialResult, UserScores


def make_result(*ranked):
    """Builds a result from (imputation, k, lower bound of the gap to the winner) tuples, best first."""
    candidates = [
        RankedCandidate(
            TrialResult(
                index,
                f"{imputation} {k}",
                {"model": "svd", "imputation": imputation, "k": k},
                0.8,
                {"mae": 0.7},
                "",
            ),
            0.7,
            ConfidenceInterval(low + 0.001, low, low + 0.002),
        )
        for index, (imputation, k, low) in enumerate(ranked)
    ]
    return SweepResult(
        "films", "", CRITERIA["mae"], [candidate.trial for candidate in candidates], candidates, []
    )


def test_smallest_tied_k_ignores_candidates_with_other_settings():
    result = make_result(
        ("mean", 30, 0), ("mean", 40, -1e-4), ("item", 5, -1e-4), ("mean", 20, -1e-4), ("mean", 10, 1e-4)
    )
    assert result.format_summary()[1].endswith("is not statistically significant.")
    assert result.format_summary()[2] == "The smallest k that ties with it is 20."


def test_smallest_tied_k_is_the_winner_if_its_lead_is_significant():
    result = make_result(("mean", 30, 0), ("mean", 20, 1e-4))
    assert result.format_summary()[1].endswith("is statistically significant.")
    assert result.find_smallest_tied_k() is result.winner


def test_criterion_gap_is_positive_for_higher_mae_and_lower_ndcg():
    low, high = (UserScores(np.linspace(0, top, 50), np.ones(50)) for top in (0.5, 1))
    assert CRITERIA["mae"].estimate_gap(high, winner=low).low > 0
    assert CRITERIA["ndcg"].estimate_gap(low, winner=high).low > 0
