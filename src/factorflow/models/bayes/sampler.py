"""The Gibbs sampler: its state on the driver, and the draws that depend on a whole side."""

from dataclasses import dataclass

import numpy as np

from factorflow.data.dataset import Dataset
from factorflow.engine.base import PartitionedCollection
from factorflow.models.bayes.gibbs_step import (
    EffectPrior,
    EffectSample,
    PreparedBlock,
    SideSample,
    StepInputs,
    prepare_block,
    sample_block,
)
from factorflow.models.bayes.likelihood import Likelihood
from factorflow.models.bayes.prior import INITIAL_DEVIATION, Covariates, Prior
from factorflow.models.bayes.temporal import ITEM_DRIFT, PERIOD_BIASES, USER_DRIFT, TimeBins

INITIAL_NOISE_VARIANCE = 0.7
INITIAL_EFFECT_VARIANCE = 0.02
MEAN_EFFECT_VARIANCE = 0.2  # the mean of an exponential prior on an effect's variance
USER_SHAPE, ITEM_SHAPE = 8.0, 20.0  # shape of the Gamma prior, with mean 1, on a row's noise weight
RELAXATION = 1.7  # 1 is standard Gibbs sampling; 2 is a reflection about the conditional mean


@dataclass
class SideState:
    """The data, the prior and the current sample of all users, or of all items."""

    blocks: PartitionedCollection[PreparedBlock]
    counts: np.ndarray
    prior: Prior
    sample: SideSample
    weight_shape: float
    terms: tuple[int, ...]
    """The indices of the temporal terms that are sampled with this side."""


class GibbsSampler:
    """A Markov chain over the parameters of a model of `data` with `k` factors."""

    def __init__(self, data: Dataset, k: int, likelihood: Likelihood, rng: np.random.Generator) -> None:
        self.rng, self.likelihood, self.noise_variance = rng, likelihood, INITIAL_NOISE_VARIANCE
        self.noise_levels: list[float] = []
        self.time_bins = TimeBins.from_dataset(data)
        slot_counts = self.time_bins.slot_counts if self.time_bins else []
        self.effects = [np.zeros(size + 1, np.float32) for size in slot_counts]
        self.effect_means = np.zeros(len(slot_counts))
        self.effect_variances = np.full(len(slot_counts), INITIAL_EFFECT_VARIANCE)
        self.users = self._initialise_side(data, k, by_user=True)
        self.items = self._initialise_side(data, k, by_user=False)

    def _initialise_side(self, data: Dataset, k: int, by_user: bool) -> SideState:
        if by_user:
            blocks, transposed, ids, tags = data.by_user, data.by_item, data.users, data.user_features
            counts, shape, terms = data.summary.user_counts, USER_SHAPE, [USER_DRIFT, *PERIOD_BIASES]
        else:
            blocks, transposed, ids, tags = data.by_item, data.by_user, data.items, data.item_features
            counts, shape, terms = data.summary.item_counts, ITEM_SHAPE, [ITEM_DRIFT]
        rows = self.rng.standard_normal((len(ids), k + 1), np.float32) * np.float32(INITIAL_DEVIATION)
        rows[:, -1] = 0
        return SideState(
            blocks.map(prepare_block, self.likelihood, self.time_bins, by_user),
            counts,
            Prior(Covariates.from_blocks(blocks, transposed, counts, tags, self.rng), k + 1, counts.mean()),
            SideSample(rows, np.ones(len(ids), np.float32), ids.keys),
            shape,
            tuple(terms) if self.time_bins else (),
        )

    def run_sweep(self, is_burn_in: bool) -> None:
        """Samples all items and then all users. If `is_burn_in`, also fits the likelihood's parameters."""
        self._sample_side(self.items, self.users, fit_likelihood=False)
        self._sample_side(self.users, self.items, fit_likelihood=is_burn_in)
        self.noise_levels.append(self.noise_variance**0.5)

    def _sample_side(self, side: SideState, other: SideState, fit_likelihood: bool) -> None:
        """Samples `side` given `other`, then its hyperparameters and the noise variance."""
        rng = self.rng
        step = StepInputs(
            side.sample._replace(keys=side.sample.keys ^ rng.integers(2**64, dtype=np.uint64)),
            other.sample,
            self.likelihood,
            self.noise_variance,
            side.prior.means,
            np.linalg.inv(side.prior.covariance),
            side.prior.precision_scale,
            side.weight_shape,
            rng.standard_gamma(side.weight_shape + side.counts / 2),
            self.effects,
            {term: self._build_effect_prior(term) for term in side.terms},
            RELAXATION,
            fit_likelihood,
        )
        samples = side.blocks.collect(sample_block, step)
        rows, weights, sse = (np.concatenate([sample[index] for sample in samples]) for index in range(3))
        side.sample = side.sample._replace(rows=rows, weights=weights)
        side.prior.resample(rows, rng)
        self.noise_variance = float(
            (weights @ sse + INITIAL_NOISE_VARIANCE) / rng.chisquare(side.counts.sum() + 1)
        )
        for term in side.terms:
            self._update_effects(term, [sample.effects[term] for sample in samples])
        if fit_likelihood:
            derivatives = np.sum([sample.derivatives for sample in samples], axis=0)
            self.likelihood = self.likelihood.update_parameters(derivatives)

    def _build_effect_prior(self, term: int) -> EffectPrior:
        normals = self.rng.standard_normal(len(self.effects[term]), np.float32)
        return EffectPrior(self.effect_means[term], self.effect_variances[term], normals)

    def _update_effects(self, term: int, samples: list[EffectSample]) -> None:
        """Stores the sampled effects of `term`, and updates their prior by Fisher scoring.

        Most slots have few ratings, so Gibbs sampling of the prior would mix slowly.
        """
        by_slot = np.zeros((3, len(self.effects[term])))
        for slots, *values in samples:
            by_slot[:, slots] = values
        by_slot[:, -1] = 0
        self.effects[term], gradients, information = by_slot[0].astype(np.float32), *by_slot[1:]
        if term not in PERIOD_BIASES:  # a nonzero mean would be confounded with the user bias
            gradient = gradients.sum() - self.effect_means[term] / INITIAL_EFFECT_VARIANCE
            self.effect_means[term] += gradient / (information.sum() + 1 / INITIAL_EFFECT_VARIANCE)
        variance = self.effect_variances[term]
        gradient = gradients @ gradients - information.sum() - 2 / MEAN_EFFECT_VARIANCE
        step = gradient / (information @ information + 1 / MEAN_EFFECT_VARIANCE**2)
        self.effect_variances[term] = max(variance + np.clip(step, -variance, variance) / 2, 1e-4)
