"""The plug-in API: the base classes of every rating model and ranker.

A model or ranker is a settings class. Its `fit` returns a frozen dataclass of arrays, which computes the
scores. Users and items are integer indices, and −1 stands for one that is absent from the training data.
docs/models.md has a complete example.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import ClassVar, NamedTuple, Protocol, Self

import numpy as np
from scipy.sparse import csr_array
from scipy.special import ndtri

from factorflow.data.dataset import Dataset
from factorflow.data.events import Events
from factorflow.errors import InvalidInputError
from factorflow.serialization import Serializable
from factorflow.settings import Settings


class Predictor(Protocol):
    """Any object that predicts ratings for (user, item) index pairs."""

    def predict(self, users: np.ndarray, items: np.ndarray, times: np.ndarray | None = None) -> np.ndarray:
        """Predicts one rating for each pair, as `Scorer.predict` does."""


class Scorer(Serializable, ABC):
    """A fitted rating model. Subclass it as a frozen dataclass with a unique `kind`."""

    @abstractmethod
    def predict(self, users: np.ndarray, items: np.ndarray, times: np.ndarray | None = None) -> np.ndarray:
        """Predicts a rating for each (user, item) pair.

        Args:
            users: (pairs,) user indices, −1 for an unknown user.
            items: (pairs,) item indices, −1 for an unknown item.
            times: (pairs,) Unix timestamps in seconds. None means the present.

        Returns:
            (pairs,) finite ratings, not clipped to the rating scale.
        """

    @abstractmethod
    def fold_in(self, rows: csr_array) -> Scorer:
        """Fits new users without changing the item parameters.

        Args:
            rows: (new users, items) ratings.

        Returns:
            A scorer whose user u is row u of `rows`, and which shares this scorer's item arrays. It must
            support `predict`, `explain` and serialisation. Its own `fold_in` is never called.
        """

    @abstractmethod
    def without_user(self, user: int) -> Self:
        """Removes a user from every array.

        Args:
            user: The index of the user to remove.

        Returns:
            A copy in which each larger user index is decremented by one.
        """

    def with_items(self, columns: csr_array) -> Self | None:
        """Fits new items without changing the user parameters.

        Args:
            columns: (new items, users) ratings.

        Returns:
            A copy with the new items appended, or None if the model cannot fold in items. They are then
            scored as unknown items.
        """
        return None

    def explain(self, user: int, history: csr_array, item: int) -> np.ndarray:
        """Attributes a prediction to the user's ratings.

        Args:
            user: The user's index.
            history: (1, items) ratings of that user.
            item: The index of the predicted item.

        Returns:
            (history.nnz,) contributions to the prediction, in the order of `history.data`. Zeros by default.
        """
        return np.zeros(history.nnz)

    def similarity(self, items: np.ndarray) -> np.ndarray | None:
        """Computes the similarity of some items to every item.

        Args:
            items: (n,) indices of known items.

        Returns:
            (n, all items) values, larger for more similar items, or None if the model defines no similarity.
        """
        return None

    def predict_variance(
        self, users: np.ndarray, items: np.ndarray, times: np.ndarray | None = None
    ) -> np.ndarray | None:
        """Predicts the variance of the rating around each prediction.

        Args:
            users: (pairs,) user indices, −1 for an unknown user.
            items: (pairs,) item indices, −1 for an unknown item.
            times: (pairs,) Unix timestamps in seconds. None means the present.

        Returns:
            (pairs,) variances, or None if the model does not estimate them.
        """
        return None

    def compute_interval_z_scores(self, levels: np.ndarray) -> np.ndarray:
        """Computes the half-widths of prediction intervals. The default assumes Gaussian errors.

        Args:
            levels: Coverage probabilities, each between 0 and 1.

        Returns:
            For each level, the half-width of the central interval, in standard deviations.
        """
        return ndtri((1 + levels) / 2)

    def get_diagnostics(self) -> dict[str, np.ndarray]:
        """Returns the training diagnostics to plot in the run.

        Returns:
            One-dimensional arrays, keyed by the names in `evaluation.plots.SERIES`.
        """
        return {}

    def render_reports(self, item_names: Sequence[str]) -> dict[str, str]:
        """Renders text reports to log in the run.

        Args:
            item_names: The display name of each item, by index.

        Returns:
            The content of each report, keyed by file name.
        """
        return {}


class Ranking(Serializable, ABC):
    """A fitted ranker. Subclass it as a frozen dataclass with a unique `kind`.

    It represents a user by their interaction history alone, so a new user needs no fold-in. A history's
    values are interaction weights: 1 for a rating, or the count for implicit feedback.
    """

    @abstractmethod
    def scores(self, histories: csr_array) -> np.ndarray:
        """Scores every item for each history.

        Args:
            histories: (rows, items) interaction weights.

        Returns:
            (rows, items) float32 scores, roughly proportional to the probability of an interaction.
        """

    def score_candidates(
        self, histories: csr_array, depth: int, allowed: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray] | None:
        """Scores only the candidate items that can reach a top-N result.

        Args:
            histories: (rows, items) interaction weights.
            depth: The number of top items that the caller needs for each row.
            allowed: A boolean mask of the items that the caller can use, or None for all.

        Returns:
            The candidates' ascending indices and their columns of `scores`, or None if the ranker must score
            every item. The candidates include every item in `histories`, and of the other allowed items
            each row's `depth` best and the `depth` most popular.
        """
        return None

    @abstractmethod
    def similarity(self, items: np.ndarray) -> np.ndarray | None:
        """Computes the similarity of some items to every item.

        Args:
            items: (n,) indices of known items.

        Returns:
            (n, all items) values, larger for more similar items, or None if the ranker defines no similarity.
        """

    @abstractmethod
    def explain(self, history: csr_array, item: int) -> np.ndarray:
        """Attributes an item's score to the interactions in a history.

        Args:
            history: (1, items) interaction weights.
            item: The index of the scored item.

        Returns:
            (history.nnz,) contributions to the score, in the order of `history.data`.
        """

    def compute_explanation_columns(self, history: csr_array, item: int) -> dict[str, np.ndarray]:
        """Computes additional columns for an explanation.

        Args:
            history: (1, items) interaction weights.
            item: The index of the scored item.

        Returns:
            (history.nnz,) arrays, keyed by column name.
        """
        return {}

    def with_items(self, columns: csr_array, histories: csr_array) -> Self | None:
        """Fits new items from their interactions.

        Args:
            columns: (new items, some users) interaction weights.
            histories: (the same users, existing items) interaction weights.

        Returns:
            A copy with the new items appended, or None if the ranker cannot fold in items.
        """
        return None


class Explanation(NamedTuple):
    """The reasons for one item's score. Each array has an element for each reason."""

    items: np.ndarray
    """The history item that is the reason, or −1 for a reason that involves none."""
    contributions: np.ndarray
    columns: dict[str, np.ndarray]
    """Further arrays, by column name."""


class SequenceRanking(Serializable, ABC):
    """A fitted ranker that predicts the next event from an ordered history, with its own retrieval."""

    @abstractmethod
    def rank(
        self,
        events: Events,
        times: np.ndarray,
        allowed: np.ndarray | None,
        depth: int,
        *,
        repeats: bool,
        blocked: Sequence[np.ndarray] = (),
    ) -> tuple[np.ndarray, np.ndarray]:
        """Finds the most probable next items of each history.

        Args:
            events: One history for each query. It may be empty, and may have items beyond the fitted ones.
            times: (queries,) request times, as Unix timestamps in seconds.
            allowed: A boolean mask over the fitted items, or None to allow them all.
            depth: The number of items for each query.
            repeats: Whether the items in a history are eligible.
            blocked: Empty, or for each query the further items that are not eligible.

        Returns:
            (queries, depth) items and their float32 probabilities, best first. A row is padded with item −1
            only if no other item is eligible.
        """

    @abstractmethod
    def score_item(
        self, events: Events, times: np.ndarray, item: int, depth: int, *, repeats: bool
    ) -> np.ndarray:
        """Computes the probability that one item is next, whether or not `rank` would retrieve it.

        Args:
            events: One history for each query.
            times: (queries,) request times, as Unix timestamps in seconds.
            item: The index of the scored item.
            depth: As for `rank`.
            repeats: Whether the items in a history are eligible.

        Returns:
            (queries,) float32 probabilities, or −inf where the item is not eligible.
        """

    @abstractmethod
    def get_trending_scores(self) -> np.ndarray:
        """Returns each item's probability for an empty history.

        Returns:
            (items,) float32 probabilities.
        """

    @abstractmethod
    def similarity(self, items: np.ndarray) -> np.ndarray:
        """Computes the similarity of some items to every item.

        Args:
            items: (n,) indices of fitted items.

        Returns:
            (n, all items) values, larger for more similar items, and 0 for unrelated ones.
        """

    @abstractmethod
    def explain(self, events: Events, time: int, item: int, *, repeats: bool) -> Explanation:
        """Attributes an item's score to the items in a history, and to the item's trend.

        Args:
            events: One history.
            time: The request time, as a Unix timestamp in seconds.
            item: The index of the scored item.
            repeats: Whether the items in the history are eligible.

        Returns:
            The reasons, with their kind in the column reason.
        """

    @abstractmethod
    def with_items(self, item_count: int, events: Events, tags: Sequence[Sequence[str]] = ()) -> Self:
        """Appends items, without changing the statistics of the fitted ones.

        Args:
            item_count: The number of items, including the new ones.
            events: The histories in which the new items occur.
            tags: The tag names of each new item, or nothing if they have none.

        Returns:
            A copy that covers `item_count` items.
        """

    @abstractmethod
    def get_source_shares(self) -> dict[str, dict[str, float]]:
        """Returns what each candidate source contributed on the fit's validation queries.

        Returns:
            For each source, its `recall` of the next items, and the `unique_recall` that no other source has.
            Empty if there were no such queries.
        """


class Algorithm(Settings):
    """The hyperparameters and resource estimates of a rating model or ranker."""

    uses_tags: ClassVar[bool] = False
    """If true, the fitted result covers every row of the dataset's tags, including ids with no rating."""
    factor_copy_count: ClassVar[int] = 4
    """The number of (users + items, k) arrays on the driver during a fit: old and new means and variances."""

    def resolve_rank(self, data: Dataset, setting: str = "k") -> int:
        """Resolves the factorisation rank for a dataset.

        Args:
            data: The training data.
            setting: The name of the setting that holds the rank.

        Returns:
            The setting's value. A default is reduced to the matrix's smaller dimension.

        Raises:
            InvalidInputError: An explicitly set value exceeds that dimension.
        """
        rank, (user_count, item_count) = getattr(self, setting), data.shape
        if rank > min(user_count, item_count) and setting in self.model_fields_set:
            raise InvalidInputError(
                f"{setting}={rank} is larger than the matrix: the training ratings have {user_count:,} users "
                f"and {item_count:,} items. Choose a {setting} of at most {min(user_count, item_count):,}."
            )
        return min(rank, user_count, item_count)

    def estimate_driver_bytes(self, data: Dataset) -> int:
        """Estimates the part of a fit's driver memory that grows with the data.

        Args:
            data: The training data.

        Returns:
            The estimate in bytes.
        """
        if "k" not in type(self).model_fields:
            return 0
        return sum(data.shape) * (self.resolve_rank(data) + 1) * self.factor_copy_count * 4


class Model(Algorithm, ABC):
    """The settings of a rating model. Each field is a hyperparameter, documented by its docstring."""

    @abstractmethod
    def fit(self, data: Dataset, rng: np.random.Generator) -> Scorer:
        """Fits the model.

        Args:
            data: The training ratings.
            rng: The only source of randomness, so that a seed reproduces the fit.

        Returns:
            The fitted scorer.
        """

    def fit_each_k(self, data: Dataset, ks: Sequence[int], seed: int) -> Iterator[Scorer]:
        """Fits the model once for each rank. Override it if the fits can share work.

        Args:
            data: The training ratings.
            ks: The values of the setting `k`, which the model must have.
            seed: The random seed of each fit.

        Yields:
            One scorer for each value in `ks`, in order.
        """
        for k in ks:
            yield self.model_copy(update={"k": k}).fit(data, np.random.default_rng(seed))


class Ranker(Algorithm, ABC):
    """The settings of a ranker. Each field is a hyperparameter, documented by its docstring."""

    @abstractmethod
    def fit(self, data: Dataset, rng: np.random.Generator) -> Ranking:
        """Fits the ranker.

        Args:
            data: The training ratings or interaction counts.
            rng: The only source of randomness, so that a seed reproduces the fit.

        Returns:
            The fitted ranking.
        """


class SequenceRanker(Algorithm, ABC):
    """The settings of a ranker that learns from the order of events."""

    @abstractmethod
    def fit(self, data: Dataset, rng: np.random.Generator, *, repeats: bool) -> SequenceRanking:
        """Fits the ranker.

        Args:
            data: The training data, whose blocks have their events.
            rng: The only source of randomness, so that a seed reproduces the fit.
            repeats: Whether an item that is in a user's history counts as a next item.

        Returns:
            The fitted ranking.
        """
