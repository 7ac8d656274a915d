"""One block's part of a Gibbs step: samples all the parameters of its rows, given the other side.

A side is all the users, or all the items. Latent scores are resampled in each step, so a block has no state.
"""

from typing import NamedTuple

import numpy as np

from factorflow.data.block import Block, replace_values
from factorflow.data.splits import NO_TIME
from factorflow.linalg.ridge import DesignMatrix, solve_rows
from factorflow.linalg.sparse import compute_paired_dots
from factorflow.models.bayes.likelihood import Likelihood, sample_keyed_normals
from factorflow.models.bayes.temporal import TimeBins
from factorflow.models.matrices import append_ones_column


class LocalTerm(NamedTuple):
    """A temporal term restricted to one block. The slots of its ratings are `slots[slot_indices]`."""

    slots: np.ndarray
    slot_indices: np.ndarray
    loadings: np.ndarray


class PreparedBlock(NamedTuple):
    """A block of ratings with the data that every step reuses."""

    block: Block
    """Its values are ratings encoded by the likelihood."""
    terms: list[LocalTerm]


class SideSample(NamedTuple):
    """The current sample of one side's parameters."""

    rows: np.ndarray
    """(n, k + 1): factors, then the bias."""
    weights: np.ndarray
    """The noise variance of a rating is `noise_variance` / (user weight × item weight)."""
    keys: np.ndarray
    """For each row, the uint64 that seeds its random draws."""


class EffectPrior(NamedTuple):
    """The Gaussian prior of a temporal term, with a standard normal draw for each slot."""

    mean: float
    variance: float
    normals: np.ndarray


class StepInputs(NamedTuple):
    """The inputs that the driver sends to every block for one step."""

    sampled: SideSample
    other: SideSample
    likelihood: Likelihood
    noise_variance: float
    prior_means: np.ndarray
    precision: np.ndarray
    precision_scale: np.ndarray
    """The multiplier of each row's prior precision."""
    weight_shape: float
    gammas: np.ndarray
    """For each row, a draw from Gamma(weight_shape + count / 2)."""
    effects: list[np.ndarray]
    effect_priors: dict[int, EffectPrior]
    """By term index, for the terms that belong to the sampled side."""
    relaxation: float
    fit_likelihood: bool


class EffectSample(NamedTuple):
    """The sampled effects of one temporal term in one block."""

    slots: np.ndarray
    values: np.ndarray
    gradients: np.ndarray
    """The derivative of the log-likelihood in the prior mean, with the effect integrated out."""
    information: np.ndarray
    """The negative second derivative."""


class BlockSample(NamedTuple):
    """The result of one step for one block."""

    rows: np.ndarray
    weights: np.ndarray
    sse: np.ndarray
    """Each row's sum of squared residuals, weighted by the other side's noise weights."""
    effects: dict[int, EffectSample]
    derivatives: np.ndarray
    """From `Likelihood.compute_derivatives`. Empty unless the step fits the likelihood."""


def prepare_block(
    block: Block, likelihood: Likelihood, time_bins: TimeBins | None, by_user: bool
) -> PreparedBlock:
    """Encodes the ratings of `block`, and computes their temporal terms. Its rows are users if `by_user`."""
    terms = []
    if time_bins is not None:
        times = np.full(block.matrix.nnz, NO_TIME) if block.times is None else block.times
        pair = block.compute_entry_rows(), block.matrix.indices
        users, items = pair if by_user else pair[::-1]
        for slots, loadings in time_bins.compute_terms(users, items, times):
            unique_slots, slot_indices = np.unique(slots, return_inverse=True)
            terms.append(
                LocalTerm(unique_slots, slot_indices.astype(np.int32), loadings * (times != NO_TIME))
            )
    return PreparedBlock(
        Block(block.start, replace_values(block.matrix, likelihood.encode(block.matrix.data))), terms
    )


def sample_block(prepared: PreparedBlock, step: StepInputs) -> BlockSample:
    """Samples the latent scores, noise weights, temporal effects, factors and biases of one block."""
    block, other = prepared.block, step.other
    rows, weights, keys = (array[block.rows] for array in step.sampled)
    codes, columns, counts = block.matrix.data, block.matrix.indices, block.counts

    features = append_ones_column(other.rows[:, :-1])
    left, right = append_ones_column(rows), np.column_stack([features, other.rows[:, -1]])
    fitted = compute_paired_dots(
        left, np.repeat(np.arange(len(rows), dtype=np.int32), counts), right, columns
    )
    for effects, term in zip(step.effects, prepared.terms, strict=True):
        fitted += effects[term.slots].take(term.slot_indices) * term.loadings

    other_scales = np.sqrt(other.weights)
    column_scales = other_scales.take(columns)
    inverse_stds = np.repeat(np.sqrt(weights / np.float32(step.noise_variance)), counts) * column_scales
    pair_keys = np.repeat(keys, counts) + other.keys.take(columns)
    derivatives = np.zeros(0)
    if step.fit_likelihood:
        derivatives = step.likelihood.compute_derivatives(codes, fitted, inverse_stds)
    # Scaling each residual by √(its column's weight) leaves a single weight for the whole row.
    residuals = step.likelihood.sample_residuals(codes, fitted, inverse_stds, pair_keys) * column_scales

    sse = block.sum_rows(residuals**2)
    gamma_rates = step.weight_shape + sse / (2 * step.noise_variance)
    weights = (step.gammas[block.rows] / gamma_rates).astype(np.float32)
    precisions = weights / step.noise_variance

    effect_samples = {}
    for term_index, prior in step.effect_priors.items():
        term = prepared.terms[term_index]
        old, loadings = step.effects[term_index][term.slots], term.loadings * column_scales
        weighted_loadings = np.repeat(precisions, counts) * loadings
        data_precision = np.bincount(term.slot_indices, weighted_loadings * loadings, len(old))
        shrinkage = 1 / (1 + prior.variance * data_precision)  # posterior / prior variance
        gradients = shrinkage * (
            np.bincount(term.slot_indices, weighted_loadings * residuals, len(old))
            + data_precision * (old - prior.mean)
        )
        new = prior.mean + prior.variance * gradients
        new += np.sqrt(prior.variance * shrinkage) * prior.normals[term.slots]
        residuals -= (new - old).astype(np.float32).take(term.slot_indices) * loadings
        effect_samples[term_index] = EffectSample(term.slots, new, gradients, data_precision * shrinkage)

    # Over-relaxation (Adler, 1981): step past the conditional mean, with the noise scaled
    # to keep the posterior invariant. Successive samples are anticorrelated, so their mean converges faster.
    precision_scale = step.precision_scale[block.rows]
    noise_stds = np.sqrt((2 / step.relaxation - 1) / precision_scale)
    change = solve_rows(
        replace_values(block.matrix, residuals),
        DesignMatrix(features * other_scales[:, None]),
        step.precision,
        prior_mean=step.prior_means[block.rows] - rows,
        row_weight=precisions / precision_scale,
        noise=sample_keyed_normals(keys, rows.shape[1]) * noise_stds[:, None],
    ).coefficients
    return BlockSample(rows + np.float32(step.relaxation) * change, weights, sse, effect_samples, derivatives)
