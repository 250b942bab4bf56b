"""iALS on a GPU: preconditioned conjugate gradients, with one Triton program for each vector.

The fixed vectors y are rotated so that their Gram matrix Σ yyᵀ is diag(eigenvalues). With the
excess confidence e = c − 1 of a row's training pairs, its vector x solves
(diag(eigenvalues) + λI + Σ e yyᵀ) x = Σ (1 + e) y.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from scipy.sparse import csr_array
from torch import Tensor

from rankbench.backends.torch.algebra import SparsePattern
from rankbench.backends.triton.launch import launch_kernel

_ELEMENTS_PER_WARP = 1024
_LONG_ROW_PAIR_COUNT = 512
"""A row with more pairs gets more warps, so that it does not determine the kernel's duration."""
_WARP_COUNTS = (16, 1)


class _RowSystems(NamedTuple):
    """The terms of the linear systems of all users, or of all items."""

    starts: Tensor
    columns: Tensor
    excess_confidences: Tensor
    """With `starts` and `columns`, the CSR matrix of e."""
    penalties: Tensor
    mean_confidences: Tensor
    """A row's preconditioner is eigenvalues × mean confidence + λ."""


class AlternatingLeastSquares:
    """The factors and the training pairs of iALS on a device.

    Parameters
    ----------
    excess_confidences
        The confidence of each training pair minus 1, of shape (users, items).
    item_factors
        The initial values, of shape (items, factors), on the device to train on.
    compute_penalties
        Maps the total confidence of each user, or of each item, to its λ.

    Attributes
    ----------
    table
        The user factors followed by the item factors, of shape (users + items, factors).
    """

    def __init__(
        self,
        excess_confidences: csr_array,
        item_factors: Tensor,
        compute_penalties: Callable[[Tensor], Tensor],
    ) -> None:
        device, self._user_count = item_factors.device, excess_confidences.shape[0]
        by_user = SparsePattern.from_matrix(excess_confidences, device)
        values = torch.tensor(excess_confidences.data, device=device).float()
        by_item, order = by_user.transpose()
        self._user_systems = _create_systems(by_user, values, compute_penalties)
        self._item_systems = _create_systems(by_item, values[order], compute_penalties)
        self._user_groups, self._item_groups = _group_rows(by_user), _group_rows(by_item)
        self.table = torch.nn.functional.pad(item_factors, (0, 0, self._user_count, 0))

    def train_epoch(self, steps: int, negligible_norm: float) -> None:
        """Update the user factors and then the item factors, by `steps` iterations each.

        A vector is set to 0 if its norm is below `negligible_norm` × the largest of its side.
        """
        users, items = slice(self._user_count), slice(self._user_count, None)
        for free, fixed, systems, groups in (
            (users, items, self._user_systems, self._user_groups),
            (items, users, self._item_systems, self._item_groups),
        ):
            gram = self.table[fixed].T @ self.table[fixed]
            basis = torch.from_numpy(_diagonalize_gram(gram.cpu().numpy())).to(gram.device)
            self.table = self.table @ basis[:-1]
            vectors = self.table[free]
            for rows, warp_count in zip(groups, _WARP_COUNTS, strict=True):
                _solve_rows(vectors, self.table[fixed], rows, systems, basis[-1], steps, warp_count)
            norms = torch.linalg.vector_norm(vectors, dim=1, keepdim=True)
            vectors.masked_fill_(norms < negligible_norm * norms.max(), 0)


def _create_systems(
    pattern: SparsePattern,
    excess_confidences: Tensor,
    compute_penalties: Callable[[Tensor], Tensor],
) -> _RowSystems:
    sums = torch.segment_reduce(excess_confidences, "sum", offsets=pattern.starts, unsafe=True)
    penalties = compute_penalties(pattern.column_count + sums.double()).float()
    means = 1 + sums / pattern.column_count
    return _RowSystems(pattern.starts, pattern.columns, excess_confidences, penalties, means)


def _group_rows(pattern: SparsePattern) -> tuple[Tensor, ...]:
    """Return the indices of the long rows and of the other rows, each by decreasing length."""
    lengths, rows = pattern.starts.diff().sort(descending=True, stable=True)
    return rows.tensor_split([int((lengths > _LONG_ROW_PAIR_COUNT).sum())])


def _diagonalize_gram(gram: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return the eigenvectors as columns, with the eigenvalues as an additional last row."""
    eigenvalues, eigenvectors = np.linalg.eigh(gram.astype(np.float64))
    return np.vstack([eigenvectors, eigenvalues.clip(min=0)], dtype=np.float32)


def _solve_rows(
    free: Tensor,
    fixed: Tensor,
    rows: Tensor,
    systems: _RowSystems,
    eigenvalues: Tensor,
    steps: int,
    warp_count: int,
) -> None:
    """Update `free[rows]` in place. A row without pairs gets its exact solution, 0."""
    lane_count = triton.next_power_of_2(free.shape[1])
    chunk_size = max(warp_count * _ELEMENTS_PER_WARP // lane_count, 1)
    tensors = free, fixed, rows, systems, eigenvalues
    sizes = steps, free.shape[1], lane_count, chunk_size
    launch_kernel(_solve_row, len(rows), *tensors, *sizes, num_warps=warp_count)


@triton.jit(do_not_specialize=["steps"], do_not_specialize_on_alignment=["rows"])
def _solve_row(
    free,
    fixed,
    rows,
    systems,
    eigenvalues,
    steps,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    CHUNK: tl.constexpr,
):
    row, k = tl.load(rows + tl.program_id(0)), tl.arange(0, LANES)
    start = tl.load(systems.starts + row)
    pair_count = (tl.load(systems.starts + row + 1) - start).to(tl.int32)
    pairs = systems.columns + start, systems.excess_confidences + start, pair_count
    spectrum, penalty = tl.load(eigenvalues + k, k < WIDTH, 1), tl.load(systems.penalties + row)
    diagonal = spectrum + penalty
    preconditioner = spectrum * tl.load(systems.mean_confidences + row) + penalty

    x = tl.load(free + row * WIDTH + k, k < WIDTH, 0)
    residual = _sum_pairs(x, 1.0, fixed, pairs, WIDTH, LANES, CHUNK) - diagonal * x
    direction, previous_error = tl.zeros_like(x), float("inf")
    for _ in range(steps):
        scaled_residual = residual / preconditioner
        error = tl.sum(residual * scaled_residual)
        if error >= 1e-30:  # below this, the divisors underflow to 0
            direction = scaled_residual + error / previous_error * direction
            change = _sum_pairs(direction, 0.0, fixed, pairs, WIDTH, LANES, CHUNK)
            change -= diagonal * direction
            step_size, previous_error = -error / tl.sum(direction * change), error
            x += step_size * direction
            residual += step_size * change
    tl.store(free + row * WIDTH + k, tl.where(pair_count > 0, x, 0), k < WIDTH)


@triton.jit
def _sum_pairs(
    x, target, fixed, pairs, WIDTH: tl.constexpr, LANES: tl.constexpr, CHUNK: tl.constexpr
):
    """Return Σ (target + e (target − x·y)) y over the pairs of one row."""
    columns, excess_confidences, pair_count = pairs
    k = tl.arange(0, LANES)[None, :]
    total = tl.zeros((CHUNK, LANES), tl.float32)
    for start in range(0, pair_count, CHUNK):
        pair = start + tl.arange(0, CHUNK)
        in_row = pair < pair_count
        column = tl.load(columns + pair, in_row, 0).to(tl.int64)
        e = tl.load(excess_confidences + pair, in_row, 0)
        y = tl.load(fixed + column[:, None] * WIDTH + k, in_row[:, None] & (k < WIDTH), 0)
        total += (target + e * (target - tl.sum(y * x[None, :], 1)))[:, None] * y
    return tl.sum(total, 0)
