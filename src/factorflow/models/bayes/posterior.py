"""Compression of the sampler's draws into a posterior summary whose size does not depend on their number.

The factors rotate slowly as the chain runs, and the weak ones are unstable, so they can be averaged only over
a short window of sweeps. The summary is the truncated SVD of the mean of the windows' score matrices.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from factorflow.models.bayes.sampler import GibbsSampler, SideState
from factorflow.models.bayes.scorer import BayesScorer, FoldInPrior, LatentParameters
from factorflow.models.bayes.temporal import TemporalEffects
from factorflow.models.matrices import append_ones_column

TAG_PENALTY = 10.0


class SideStatistics(NamedTuple):
    """The statistics of one side, in one sample or averaged over a window."""

    rows: np.ndarray
    covariance: np.ndarray
    noise_scale: np.ndarray
    mean_square: np.ndarray
    """The mean square of each row's latent scores."""


class Window(NamedTuple):
    """The statistics of one sweep, or their average over consecutive sweeps."""

    users: SideStatistics
    items: SideStatistics
    noise_variance: float
    effects: list[np.ndarray]
    effect_variances: np.ndarray


def run_window(sampler: GibbsSampler, sweep_count: int) -> Window:
    """Advances `sampler` by `sweep_count` sweeps, and returns the average of their statistics."""
    total = _sample_statistics(sampler)
    for _ in range(sweep_count - 1):
        total = _map_leaves(np.add, total, _sample_statistics(sampler))
    return _map_leaves(lambda value: value / sweep_count, total)


def _sample_statistics(sampler: GibbsSampler) -> Window:
    sampler.run_sweep(is_burn_in=False)
    users, items = (
        SideStatistics(
            side.sample.rows,
            side.prior.covariance,
            1 / side.sample.weights,
            compute_mean_squares(side.sample.rows, other.sample.rows, other.counts),
        )
        for side, other in ((sampler.users, sampler.items), (sampler.items, sampler.users))
    )
    return Window(
        users, items, sampler.noise_variance, list(sampler.effects), sampler.effect_variances.copy()
    )


def _map_leaves(function: Callable[..., Any], *values: Any) -> Any:
    """Applies `function` to the corresponding leaves of `values`, which are nested lists and named tuples."""
    if not isinstance(values[0], tuple | list):
        return function(*values)
    results = [_map_leaves(function, *leaves) for leaves in zip(*values, strict=True)]
    return results if isinstance(values[0], list) else type(values[0])(*results)


def compute_mean_squares(
    rows: np.ndarray, others: np.ndarray, counts: np.ndarray, mean: float = 0
) -> np.ndarray:
    """Returns the mean square of each row's scores against `others`, weighted by their rating `counts`."""
    features = np.column_stack(
        [others[:, :-1], others[:, -1] + np.float32(mean), np.ones_like(others[:, -1])]
    )
    order = [*range(rows.shape[1] - 1), -1, -2]
    return compute_quadratic_form(
        append_ones_column(rows), compute_second_moment(features, counts)[order][:, order]
    )


def compute_second_moment(rows: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Returns the second moment matrix of (factors, 1) over `rows`, weighted by their rating `counts`."""
    features = append_ones_column(rows[:, :-1])
    return features.T @ (features * (counts / counts.sum()).astype(np.float32)[:, None])


def compute_quadratic_form(rows: np.ndarray, metric: np.ndarray) -> np.ndarray:
    """Returns xᵀ metric x for each row x."""
    return np.einsum("ij,ij->i", rows @ metric, rows)


def summarise_posterior(sampler: GibbsSampler, windows: list[Window], rank: int) -> BayesScorer:
    """Compresses `windows` into a scorer with at most `rank` factors."""
    users = _WindowStack(sampler.users, [window.users for window in windows])
    items = _WindowStack(sampler.items, [window.items for window in windows])
    user_root, item_root = users.compute_gram_root(), items.compute_gram_root()
    left, singular_values, right = np.linalg.svd(user_root.T @ item_root / len(windows))
    rank = max(min(rank, int(np.sum(singular_values > 1e-6 * singular_values[0]))), 1)
    scale = np.maximum(singular_values[:rank], 1e-12) ** -0.5
    users.project(item_root @ right[:rank].T * scale, items.centres)
    items.project(user_root @ left[:, :rank] * scale, users.centres)

    products = np.sum(users.centres[:, :-1] * items.centres[:, :-1], axis=1)
    temporal_effects = None
    if sampler.time_bins:
        effects = zip(*(window.effects for window in windows), strict=True)
        variances = np.mean([window.effect_variances for window in windows], axis=0)
        temporal_effects = TemporalEffects(
            sampler.time_bins, tuple(np.mean(values, axis=0) for values in effects), variances
        )
    mean = float(np.mean(products + users.centres[:, -1] + items.centres[:, -1]))
    user_variance, item_variance = _decompose_variance(users, items, mean)
    user_parameters, user_prior = users.build_parameters(items, user_variance)
    item_parameters, item_prior = items.build_parameters(users, item_variance)
    size = np.sqrt(len(users.rows) * len(items.rows))
    return BayesScorer(
        mean,
        float(np.mean([window.noise_variance for window in windows])),
        sampler.likelihood,
        user_parameters,
        item_parameters,
        user_prior,
        item_prior,
        temporal_effects,
        {"singular_values": singular_values[:rank] * size, "noise_levels": np.array(sampler.noise_levels)},
    )


class _WindowStack:
    """One side's window averages, concatenated by column. Rows are weighted by √(rating count)."""

    def __init__(self, side: SideState, windows: list[SideStatistics]) -> None:
        self.side, self.windows = side, windows
        self.row_weights = (np.sqrt(side.counts) / np.sqrt(side.counts).sum()).astype(np.float32)
        self.centres = np.array([self.row_weights @ window.rows for window in windows])

    def compute_gram_root(self) -> np.ndarray:
        """Returns R such that R Rᵀ is the weighted Gram matrix of the centred, concatenated factors."""
        centred = np.hstack([window.rows[:, :-1] for window in self.windows])
        centred -= self.centres[:, :-1].ravel()
        centred *= np.sqrt(self.row_weights)[:, None]
        eigenvalues, eigenvectors = np.linalg.eigh((centred.T @ centred).astype(np.float64))
        return eigenvectors * np.sqrt(np.maximum(eigenvalues, 0))

    def project(self, basis: np.ndarray, other_centres: np.ndarray) -> None:
        """Sets `rows` and `covariance` to their averages over the windows, projected onto `basis`.

        The product of a row's factors with the other side's centre is added to the row's bias.
        """
        window_count, width = len(self.windows), basis.shape[1] + 1
        self.rows = np.zeros((len(self.row_weights), width), np.float32)
        self.covariance = np.eye(width) * 1e-6
        for index, (window, window_basis) in enumerate(
            zip(self.windows, np.split(basis, window_count), strict=True)
        ):
            projection = np.block([[window_basis, other_centres[index, :-1, None]], [np.zeros(width - 1), 1]])
            self.rows += (window.rows - self.centres[index]) @ (projection / window_count).astype(np.float32)
            self.covariance += projection.T @ window.covariance @ projection / window_count

    def build_parameters(
        self, other: _WindowStack, posterior_variance: np.ndarray
    ) -> tuple[LatentParameters, FoldInPrior]:
        """Returns this side's parameters and its fold-in prior.

        The parameters hold the rated rows, then the unrated rows that have tags, then the unknown row.
        """
        side, rows, covariates = self.side, self.rows, self.side.prior.covariates
        noise_scale = np.mean([window.noise_scale for window in self.windows], axis=0)

        # Interaction covariates absorb much of the tags' effect, so unrated rows are regressed on tags alone.
        tags, mean_row = covariates.tags, rows.mean(axis=0)
        tag_counts = tags.sum(axis=0)
        gram = (tags.T @ tags).toarray() - np.outer(tag_counts, tag_counts / len(rows))
        slopes = np.linalg.solve(gram + TAG_PENALTY * np.eye(len(tag_counts)), tags.T @ (rows - mean_row))
        tag_estimates = covariates.all_tags @ slopes + (mean_row - tag_counts @ slopes / len(rows))
        metric = compute_second_moment(other.rows, other.side.counts)
        error_variances = [
            np.mean(compute_quadratic_form(rows - estimate, metric) + posterior_variance)
            for estimate in (tag_estimates[: len(rows)], mean_row)
        ]
        unrated_count = len(tag_estimates) - len(rows)

        implicit_factors = other.side.prior.covariates.components @ other.slopes[2:]
        table = np.vstack([rows, tag_estimates[len(rows) :], mean_row])
        result = LatentParameters.from_table(
            table,
            np.concatenate([posterior_variance, np.repeat(error_variances, [unrated_count, 1])]),
            np.append(noise_scale, np.full(unrated_count + 1, noise_scale.mean())),
            np.pad(implicit_factors, [(0, unrated_count + 1), (0, 0)]),
        )
        precision, min_count = np.linalg.inv(self.covariance), int(side.counts.min())
        return result, FoldInPrior(precision, self.slopes[:2], min_count, side.weight_shape, np.diag(metric))

    @cached_property
    def slopes(self) -> np.ndarray:
        """The regression coefficients of the projected rows on the dense covariates."""
        return self.side.prior.fit_dense_slopes(self.rows)


def _decompose_variance(users: _WindowStack, items: _WindowStack, mean: float) -> list[np.ndarray]:
    """Decomposes the posterior variance of a score into a term for each user and a term for each item."""
    totals = [
        np.mean([window.mean_square for window in side.windows], axis=0)
        - compute_mean_squares(side.rows, other.rows, other.side.counts, mean)
        for side, other in ((users, items), (items, users))
    ]
    # Each row's total includes the other side's mean term, which the smallest total estimates.
    overall = np.average(totals[0], weights=users.side.counts)
    offsets = np.array([max(total.min(), 1e-9) for total in totals])
    offsets *= overall / offsets.sum()
    return [np.maximum(total - offset, 0) for total, offset in zip(totals, offsets, strict=True)]
