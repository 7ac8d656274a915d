"""The low-rank source: item vectors from co-occurrence and content, which relate items that share no user."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import cholesky, solve_triangular
from scipy.sparse import csr_array

from factorflow.data.block import replace_values
from factorflow.linalg.jit import kernel
from factorflow.linalg.simd import LANES, broadcast, load_vector, prefetch_line, store_vector
from factorflow.linalg.sparse import sparse_matmul
from factorflow.models.matrices import stack_rows
from factorflow.models.two_stage.contexts import VIEW_COUNT, Contexts
from factorflow.models.two_stage.retrieval import Candidates
from factorflow.serialization import Serializable, stored_as

RANK, MIN_RANK, MAX_ELEMENT_COUNT = 96, 32, 32_000_000
POWER_ITERATIONS = 3
CONTENT_WEIGHT = 2
RECENT_ITEM_COUNT = 8
FEATURE_COUNT = VIEW_COUNT + 2


@dataclass(frozen=True)
class Embeddings(Serializable, kind="two-stage-embeddings", since=2):
    directions: np.ndarray = stored_as("directions")
    """(items, rank) float32 unit vectors, whose rank is even. An item without neighbours has zeros."""
    norms: np.ndarray = stored_as("norms")

    @classmethod
    def fit(cls, co_occurrences: csr_array, terms: csr_array | None, rng: np.random.Generator) -> Embeddings:
        """Finds the leading eigenvectors of √C + √Cᵀ + T Tᵀ, by subspace iteration.

        C is `co_occurrences`. T is the (items, terms) matrix `terms`, with frequent terms scaled down.
        """
        item_count = co_occurrences.shape[0]
        roots = replace_values(co_occurrences, np.sqrt(co_occurrences.data))
        matrix = stack_rows([roots + roots.T])
        if terms is not None:
            term_sizes = np.bincount(terms.indices, terms.data**2, terms.shape[1])
            terms = replace_values(
                terms, terms.data * CONTENT_WEIGHT * (term_sizes[terms.indices] + 1) ** -0.3
            )

        def multiply(vectors: np.ndarray) -> np.ndarray:
            product = sparse_matmul(matrix, vectors)
            return product if terms is None else product + terms @ (terms.T @ vectors)

        rank = min(int(np.clip(MAX_ELEMENT_COUNT // item_count, MIN_RANK, RANK)), item_count + 1) // 2 * 2
        vectors = rng.standard_normal((item_count, rank), np.float32)
        for _ in range(POWER_ITERATIONS):
            vectors = _orthonormalise(multiply(vectors))
        vectors = multiply(vectors)
        # The Gram matrix has the squares of the eigenvalues, and a vector is weighted by their square roots.
        eigenvalues, rotation = np.linalg.eigh((vectors.T @ vectors).astype(np.float64))
        scales = np.maximum(eigenvalues, 1e-6 * eigenvalues[-1] + 1e-12) ** -0.25
        vectors = vectors @ (rotation * scales).astype(np.float32)
        norms = np.linalg.norm(vectors, axis=1)
        return cls(vectors / np.maximum(norms, 1e-9)[:, None], norms / max(norms.mean(), 1e-9))

    def write_features(self, contexts: Contexts, candidates: Candidates, features: np.ndarray) -> None:
        """Writes the mean cosine under each view of the history, the largest recent one, and the norm."""
        _compare_vectors(contexts, candidates, self.directions, self.norms, features)

    def with_items(self, item_count: int) -> Embeddings:
        new_count = item_count - len(self.norms)
        return replace(
            self,
            directions=np.pad(self.directions, [(0, new_count), (0, 0)]),
            norms=np.pad(self.norms, (0, new_count)),
        )


def _orthonormalise(vectors: np.ndarray) -> np.ndarray:
    """Uses the Cholesky factor of the Gram matrix, which is several times faster than a QR decomposition."""
    gram = (vectors.T @ vectors).astype(np.float64)
    factor = cholesky(gram + (1e-5 * np.trace(gram) / len(gram) + 1e-12) * np.eye(len(gram)))
    return vectors @ solve_triangular(factor, np.eye(len(gram))).astype(np.float32)


@kernel
def _compare_vectors(
    contexts: Contexts,
    candidates: Candidates,
    directions: np.ndarray,
    norms: np.ndarray,
    features: np.ndarray,
) -> None:
    """The lanes of `probes` hold the mean direction under each view, and then the last items' directions."""
    rank, cosines = directions.shape[1], np.empty(LANES, np.float32)
    for query in range(len(contexts.indptr) - 1):
        vectors, start = np.zeros((LANES, rank), np.float32), contexts.indptr[query]
        for index in range(start, contexts.indptr[query + 1]):
            direction = directions[contexts.items[index]]
            for view in range(VIEW_COUNT):
                weight, vector = contexts.views[index, view], vectors[view]
                for dimension in range(rank):
                    vector[dimension] += weight * direction[dimension]
            if index - start < RECENT_ITEM_COUNT:
                for dimension in range(rank):
                    vectors[VIEW_COUNT + index - start, dimension] = direction[dimension]
        probes = vectors.T.copy()
        for candidate in range(candidates.indptr[query], candidates.indptr[query + 1]):
            item, later = candidates.items[candidate], min(candidate + 2, len(candidates.items) - 1)
            for dimension in range(0, rank, LANES):
                prefetch_line(directions, candidates.items[later] * rank + dimension)
            even = odd = broadcast(0.0)  # two accumulators shorten the dependency chain
            for dimension in range(0, rank, 2):
                even += broadcast(directions[item, dimension]) * load_vector(probes, dimension * LANES)
                odd += broadcast(directions[item, dimension + 1]) * load_vector(
                    probes, (dimension + 1) * LANES
                )
            store_vector(cosines, 0, even + odd)
            largest = np.float32(0)
            for lane in range(VIEW_COUNT):
                features[candidate, lane] = cosines[lane]
            for lane in range(VIEW_COUNT, VIEW_COUNT + RECENT_ITEM_COUNT):
                largest = max(largest, cosines[lane])
            features[candidate, VIEW_COUNT], features[candidate, VIEW_COUNT + 1] = largest, norms[item]
