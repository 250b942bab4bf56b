"""Non-negative elastic-net regression of each column of a binary matrix on the others.

Coordinate descent needs a column's dot product with the residuals, which costs a random memory
access for each of its entries. For the longest columns, the *head*, it is cheaper to update that
product from the Gram matrix whenever a weight changes. These are the naive and the covariance
updates of Friedman, Hastie and Tibshirani (2010), and both give the same iterates.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from rankbench.backends.numba.jit import jit_inline, jit_kernel
from rankbench.backends.numba.neighbour_table import (
    NeighbourBlock,
    append_top_k,
    build_neighbour_table,
)
from rankbench.backends.numba.simd import LANES, Floats, load, store
from rankbench.backends.numba.similarity import compute_neighbour_bounds
from rankbench.backends.numba.sparse import (
    PANEL_WIDTH,
    ColumnIndices,
    CSRMatrix,
    add_weighted_rows,
    create_panel_from_rows,
    get_row_slice,
    multiply_rows,
)
from rankbench.runtime.memory import require_memory
from rankbench.runtime.threads import map_in_threads, split_into_blocks

_ZERO = np.float32(0)
_MAX_CACHED_ROWS = 1 << 15  # up to this many, the residuals stay in the CPU cache without a head
_ACCESS_COST = 100  # of a random row of the residuals, in multiply-adds of a covariance update
_MAX_GRAM_ENTRIES_PER_PAIR = 4
_MIN_SAVING = 0.3  # as a fraction of a sweep; a smaller one is lost to reading the offsets


class _HeadGram(NamedTuple):
    """The entries of XᵀX that involve a head column."""

    positions: NDArray[np.int64]
    """For each column, its index in the head, or -1."""
    rows: Floats
    """Of shape (head columns, columns)."""
    columns: Floats
    """The transpose of `rows`."""


class _DescentState(NamedTuple):
    """The iterate for a panel of targets Y. H is the head of X, and T has its other columns."""

    weights: Floats
    """Of shape (features, PANEL_WIDTH)."""
    residuals: Floats
    """R = Y − T W_T, as a flattened panel."""
    head_products: Floats
    """RᵀH, of shape (PANEL_WIDTH, head columns)."""
    offsets: Floats
    """−(H W_H)ᵀX, of shape (PANEL_WIDTH, columns), which the dot products with R lack."""


def solve_elastic_net(
    matrix: csr_array,
    l1: float,
    l2: float,
    k: int,
    tolerance: float,
    max_sweeps: int,
    threads: int,
) -> csr_array:
    """Minimise |x − Xw|² / 2 + l2 |w|² / 2 + l1 |w|₁ with w ≥ 0, for each column x of X.

    A panel of target columns shares each sweep over the data.

    Parameters
    ----------
    matrix : csr_array of shape (rows, columns)
    k : int
        The number of weights to keep for each target.
    tolerance : float
        The descent stops after a sweep that changes no weight by more, or after `max_sweeps`.

    Returns
    -------
    csr_array of shape (columns, columns)
        Row i holds the weights for target column i.
    """
    by_row, by_column = CSRMatrix.from_matrix(matrix), CSRMatrix.from_matrix(matrix.T)
    penalties = np.float32(l1), np.float32(l2)

    def run_coordinate_descent(
        targets: NDArray[np.intp], gram: _HeadGram, sweep_count: int
    ) -> tuple[ColumnIndices, Floats]:
        overlaps = multiply_rows(by_column, by_row, targets)
        # A column whose overlap with every target is at most l1 has zero weights.
        features = np.flatnonzero(overlaps.max(axis=0) > l1).astype(np.uint32)
        state = _DescentState(
            weights=np.zeros((len(features), PANEL_WIDTH), np.float32),
            residuals=create_panel_from_rows(by_column, targets).ravel(),
            head_products=np.zeros((PANEL_WIDTH, len(gram.rows)), np.float32),
            offsets=np.zeros((PANEL_WIDTH, by_column.row_count), np.float32),
        )
        state.head_products[: len(targets)] = overlaps[:, gram.positions >= 0]
        # The minimum does not depend on the coordinate order, but a fixed order converges slowly.
        rng = np.random.default_rng(0)
        for _ in range(sweep_count):
            order = rng.permutation(len(features))
            max_change = _sweep_coordinates(
                by_column, gram, features, order, int(targets[0]), state, *penalties
            )
            if max_change <= tolerance:
                break
        return features, state.weights

    gram = _compute_head_gram(by_column, by_row, np.arange(0), threads)
    if by_row.row_count > _MAX_CACHED_ROWS:
        # The cost of a head depends on the number of nonzero weights, which a sample shows.
        sample = np.arange(by_column.row_count)[by_column.row_count // 2 :][:PANEL_WIDTH]
        features, weights = run_coordinate_descent(sample, gram, 2)
        weight_counts = np.bincount(features, (weights > 0).sum(axis=1), by_column.row_count)
        head = _select_head(by_column, weight_counts)
        gram = _compute_head_gram(by_column, by_row, head, threads)

    def fill_block(block: NeighbourBlock) -> None:
        features, weights = run_coordinate_descent(block.rows, gram, max_sweeps)
        _append_weights(block, features, weights.T.copy())

    return build_neighbour_table(compute_neighbour_bounds(matrix.T), k, fill_block, threads).weights


def _select_head(by_column: CSRMatrix, weight_counts: NDArray[Any]) -> NDArray[np.intp]:
    """Return the head in ascending order, given each column's nonzero weights in a panel."""
    sizes = np.diff(by_column.indptr.astype(np.int64))
    # A head column is updated for each weight, and each of its own updates all columns.
    savings = _ACCESS_COST * sizes - weight_counts.sum() - weight_counts * len(sizes)
    best = np.argsort(-savings, stable=True)[: int(_MAX_GRAM_ENTRIES_PER_PAIR * sizes.mean())]
    head: NDArray[np.intp] = np.sort(best[savings[best] > 0])
    return head if savings[head].sum() > _MIN_SAVING * _ACCESS_COST * sizes.sum() else head[:0]


def _compute_head_gram(
    by_column: CSRMatrix, by_row: CSRMatrix, head: NDArray[np.intp], threads: int
) -> _HeadGram:
    shape = len(head), by_column.row_count
    require_memory(
        8 * shape[0] * shape[1],
        f"The overlaps of {shape[0]:,} × {shape[1]:,} items",
        "Keep fewer items with data.min_item_users.",
    )
    positions, rows = np.full(shape[1], -1), np.zeros(shape, np.float32)
    positions[head] = np.arange(len(head))

    def fill_block(block: slice) -> None:
        multiply_rows(by_column, by_row, head[block], add_to=rows[block])

    map_in_threads(fill_block, split_into_blocks(len(head), LANES), threads)
    return _HeadGram(positions, rows, rows.T.copy())


@jit_kernel
def _sweep_coordinates(
    by_column: CSRMatrix,
    gram: _HeadGram,
    features: ColumnIndices,
    order: NDArray[np.int64],
    first_target: int,
    state: _DescentState,
    l1: np.float32,
    l2: np.float32,
) -> float:
    """Minimise over each feature's weights in `order`, and return the largest absolute change."""
    weights, residuals, head_products, offsets = state
    step, max_change = np.empty(PANEL_WIDTH, np.float32), 0.0
    for n in order:
        feature, weight = features[n], weights[n]
        entries, position = get_row_slice(by_column, feature), gram.positions[feature]
        rows, ones = by_column.columns[entries], by_column.values[entries]
        squared_norm = np.float32(len(rows))
        for k in range(PANEL_WIDTH):
            step[k] = squared_norm * weight[k] - l1
        for k in range(PANEL_WIDTH if len(gram.rows) else 0):
            step[k] += offsets[k, feature] + (head_products[k, position] if position >= 0 else 0)
        if position < 0:
            add_weighted_rows(rows, ones, residuals, PANEL_WIDTH, step)
        for k in range(PANEL_WIDTH):
            optimum = max(step[k] / (squared_norm + l2), _ZERO)
            optimum = _ZERO if feature == first_target + k else optimum
            step[k], weight[k] = optimum - weight[k], optimum
        if position >= 0:
            _subtract_outer_product(offsets, step, gram.rows[position])
        else:
            _subtract_outer_product(head_products, step, gram.columns[feature])
            _subtract_from_rows(residuals, rows, step)
        max_change = max(max_change, float(_compute_max_norm(step)))
    return max_change


@jit_inline
def _subtract_outer_product(matrix: Floats, left: Floats, right: Floats) -> None:
    for k in range(len(left) if len(right) else 0):
        weight, row = left[k], matrix[k]
        if weight != 0:
            for column in range(len(right)):
                row[column] -= weight * right[column]


@jit_inline
def _subtract_from_rows(flat_panel: Floats, rows: ColumnIndices, step: Floats) -> None:
    for k in range(0, PANEL_WIDTH, LANES):
        if _compute_max_norm(step[k : k + LANES]) > 0:
            change = load(step, k)
            for row in rows:
                offset = row * PANEL_WIDTH + k
                store(flat_panel, offset, load(flat_panel, offset) - change)


@jit_inline
def _compute_max_norm(values: Floats) -> np.float32:
    norm = _ZERO
    for value in values:
        norm = max(norm, abs(value))
    return norm


@jit_kernel
def _append_weights(block: NeighbourBlock, features: ColumnIndices, weights: Floats) -> None:
    for target in range(len(block.indptr) - 1):
        append_top_k(block, target, features, weights[target])
