"""The diversity within each top-k list, as its exact expectation over the orders of tied items."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array, diags_array, hstack

from rankbench.data.features.table import select_rows
from rankbench.data.interactions import Interactions
from rankbench.errors import InputError
from rankbench.evaluation.metrics import Exposure, ListMetric
from rankbench.evaluation.ranks import Counts, Values


class Diversity(ListMetric):
    """The mean cosine distance between the item features of two items in the top k."""

    def build_item_vectors(self, train: Interactions) -> csr_array:
        """Return a matrix of shape (items, dimensions). Override it to compare other vectors."""
        if train.item_features is None or not train.item_features.matrix.nnz:
            raise InputError(
                f"{self.name} needs data.item_features with a column that is not report_only."
            )
        return train.item_features.matrix

    def measure(self, exposure: Exposure) -> Values:
        return exposure.diversity[self.name]


class CategoryDiversity(Diversity):
    """The mean cosine distance between the categories of two items in the top k."""

    def build_item_vectors(self, train: Interactions) -> csr_array:
        if train.item_features is not None:
            table = train.item_features.space.source.table
            if parts := [x.matrix for x in table.attributes.values() if x.kind == "categorical"]:
                return select_rows(hstack(parts, "csr"), table.find_rows(train.item_ids))
        raise InputError(f"{self.name} needs data.item_features with a categorical column.")


class UnitVectors:
    """The rows of a matrix of shape (items, dimensions), scaled to length 1 unless they are 0."""

    def __init__(self, matrix: csr_array) -> None:
        matrix = matrix.astype(np.float64)
        norms = np.sqrt(_multiply_rows(matrix, matrix))
        self._squared_norms = (norms > 0).astype(np.float64)
        self._matrix = (diags_array(1 / np.where(norms > 0, norms, 1)) @ matrix).tocsr()
        self._total_cosines = self._matrix @ self._matrix.sum(axis=0)

    def compute_diversity(
        self,
        is_above: Any,
        is_tied: Any,
        lengths: Counts,
        find_indices: Callable[[Any], NDArray[np.intp]] = np.flatnonzero,
    ) -> Values:
        """Return each list's expected mean distance, or NaN if it has fewer than two items.

        The sum of all cosines within a set is the squared length of the sum of its vectors, so
        the time is linear in k and in the number of tied items.

        Parameters
        ----------
        is_above, is_tied : bool array or tensor of shape (users, items)
            The candidates that score higher than the last item of a list, and equal to it.
        lengths : ndarray of shape (users,)
        find_indices : callable
            `np.flatnonzero` for the type of the masks.
        """
        user_count, item_count = is_above.shape

        def to_matrix(mask: Any) -> csr_array:
            coordinates = np.divmod(find_indices(mask), item_count)
            return csr_array((np.ones(len(coordinates[0])), coordinates), (user_count, item_count))

        # If most items tie, their sum is that of all items minus that of the others.
        has_large_tie = 2 * is_tied.sum(1) > item_count
        above, listed = to_matrix(is_above), to_matrix(is_tied != has_large_tie[:, None])
        is_complement = np.isin(np.arange(user_count), find_indices(has_large_tie))

        def sum_over_tied(values: Values) -> Values:
            sums = listed @ values
            return np.asarray(np.where(is_complement, values.sum() - sums, sums))

        above_sums, listed_sums = above @ self._matrix, listed @ self._matrix
        totals, norms = self._total_cosines, self._squared_norms
        within_above = _multiply_rows(above_sums, above_sums) - above @ norms
        between = _multiply_rows(above_sums, listed_sums)
        between = np.where(is_complement, above @ totals - between, between)
        within_tied = _multiply_rows(listed_sums, listed_sums) - sum_over_tied(norms)
        within_tied += is_complement * (totals.sum() - 2 * (listed @ totals))

        free_counts, tied_counts = lengths - above.sum(axis=1), sum_over_tied(np.ones(item_count))
        probability = free_counts / tied_counts.clip(min=1)
        pair_probability = probability * (free_counts - 1) / (tied_counts - 1).clip(min=1)
        cosines = within_above + 2 * probability * between + pair_probability * within_tied
        pair_counts = np.where(lengths > 1, lengths * (lengths - 1.0), np.nan)
        return np.asarray(np.clip(1 - cosines / pair_counts, 0, 2))


def _multiply_rows(first: csr_array, second: csr_array) -> Values:
    return np.asarray((first * second).sum(axis=1))
