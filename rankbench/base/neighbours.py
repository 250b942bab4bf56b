"""Base classes of the rankers that score with a matrix of neighbour weights."""

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveInt
from scipy.sparse import csr_array, issparse, sparray

from rankbench.backends.numba.neighbour_table import NeighbourTable
from rankbench.backends.numba.simd import Floats
from rankbench.backends.numba.similarity import SimilarityMeasure, find_nearest_neighbours
from rankbench.backends.numba.sparse import CSRMatrix, multiply_rows
from rankbench.base.parameters import param
from rankbench.base.ranker import Ranker, ScoreMatrix, UserIndices, get_fitted_attributes
from rankbench.data.interactions import Interactions


class NeighbourRanker(Ranker):
    """A ranker whose scores are `_history @ _weights`, both of which `fit` sets.

    `_history` is the training matrix. `_weights` has shape (items, items), and may be dense.
    """

    family = "baseline"
    deterministic = True
    thread_safe = True

    if TYPE_CHECKING:  # at run time, an annotation would declare a parameter
        _history: CSRMatrix
        _weights: Any

    def score(self, users: UserIndices) -> ScoreMatrix:
        return multiply_rows(self._history, self._weights, users)

    def score_histories(self, histories: Interactions) -> ScoreMatrix:
        return multiply_rows(CSRMatrix.from_matrix(histories.matrix), self._weights, slice(None))

    def get_state(self) -> dict[str, Any]:
        return export_attributes(self)

    def set_state(self, state: Mapping[str, Any]) -> None:
        restore_attributes(self, state, "_history", "_weights")

    def get_user_state_keys(self) -> Collection[str]:
        return ("_history",)

    def _set_matrices(self, history: csr_array, weights: sparray) -> None:
        self._history, self._weights = map(CSRMatrix.from_matrix, (history, weights))


def export_attributes(ranker: Ranker, *caches: str) -> dict[str, Any]:
    """Return the attributes other than parameters and `caches`, with CSRMatrix as SciPy arrays."""
    return {
        name: value.to_scipy() if isinstance(value, CSRMatrix) else value
        for name, value in get_fitted_attributes(ranker, *caches).items()
    }


def restore_attributes(ranker: Ranker, state: Mapping[str, Any], *matrices: str) -> None:
    """Reverse `export_attributes`. The sparse values among `matrices` become CSRMatrix."""
    for name, value in state.items():
        is_matrix = name in matrices and issparse(value)
        vars(ranker)[name] = CSRMatrix.from_matrix(value) if is_matrix else value


class KNNRanker(NeighbourRanker):
    """The parameters and similarity measures of item-based and user-based nearest neighbours."""

    neighbours: PositiveInt = param(
        100, low=5, high=1000, log=True, doc="Number of nearest neighbours to keep."
    )
    similarity: Literal["cosine", "jaccard", "pearson"] = param(
        "cosine",
        choices=("cosine", "jaccard", "pearson"),
        doc="Similarity measure. pearson is the cosine of mean-centred vectors.",
    )
    shrink: NonNegativeFloat = param(
        0.0,
        low=0,
        high=200,
        doc="Constant added to the similarity's denominator, which discounts small overlaps.",
    )
    asymmetry: Annotated[float, Field(ge=0, le=1)] = param(
        0.5,
        low=0,
        high=1,
        doc="Exponent of the neighbour's squared norm in the denominator; the other vector's is "
        "1 − asymmetry, so 0.5 is the standard cosine (Aiolli 2013). Ignored by jaccard.",
    )
    symmetric: bool = param(
        False, choices=(False, True), doc="Whether to add the weight matrix to its transpose."
    )

    def _find_neighbours(self, matrix: csr_array, threads: int) -> NeighbourTable:
        """Return the similarities of each row of `matrix` to its nearest rows."""
        measure = self._create_measure(matrix.sum(axis=1), matrix.shape[1])
        weights, thresholds = find_nearest_neighbours(matrix, measure, self.neighbours, threads)
        return NeighbourTable(weights + weights.T if self.symmetric else weights, thresholds)

    def _create_measure(self, sizes: Floats, column_count: int) -> SimilarityMeasure:
        ones = np.ones(column_count, np.float32)
        if self.similarity == "jaccard":
            return SimilarityMeasure(ones, sizes, sizes, sizes, self.shrink, jaccard=True)
        centred = self.similarity == "pearson"
        # A centred row's squared norm is at least ½, unless the row is constant.
        squares = np.maximum(sizes * (1 - sizes / column_count), 0.5) if centred else sizes
        norms: tuple[Any, Any] = squares ** (1 - self.asymmetry), squares**self.asymmetry
        return SimilarityMeasure(ones, sizes, *norms, self.shrink, centred=centred)
