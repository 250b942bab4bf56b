"""Item embeddings that are fixed, sparse linear combinations of the rows of a trained table."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import csr_array
from torch import Tensor
from torch.nn.functional import embedding_bag

_LAG_WEIGHTS = 1.0, 0.7
_MAX_NEIGHBOURS = 32  # so that the time of a step does not grow with the number of events


def compute_neighbour_weights(
    items: NDArray[np.int32], users: NDArray[np.int32], item_count: int
) -> csr_array:
    """Return the share of each item among the events next to those of each other item.

    Parameters
    ----------
    items, users : array of shape (event_count,)
        The events of each user are consecutive and in order.

    Returns
    -------
    csr_array of shape (item_count, item_count)
        An event at distance 1 counts 1, and one at distance 2 counts 0.7. Each row is divided by
        its sum, and then keeps its 32 largest entries. Ties keep the lower column.
    """
    counts = csr_array((item_count, item_count))
    for lag, weight in enumerate(_LAG_WEIGHTS, 1):
        starts = np.flatnonzero(users[:-lag] == users[lag:])
        pairs = items[starts], items[starts + lag]
        directed = csr_array((np.ones(len(starts)), pairs), counts.shape)
        counts += weight * (directed + directed.T)
    counts.sort_indices()
    rows, columns = counts.tocoo().coords
    order = np.lexsort((-counts.data, rows))
    kept = order[np.arange(len(order)) - counts.indptr[rows] < _MAX_NEIGHBOURS]
    shares = counts.data[kept] / counts.sum(axis=1)[rows[kept]]
    return csr_array((shares, (rows[kept], columns[kept])), counts.shape)


class ConstantSparseMatrix:
    """A sparse matrix on a device, whose product with a dense tensor is differentiable.

    The backward pass multiplies by the stored transpose, so it needs no scatter or sort.
    """

    def __init__(self, matrix: csr_array, device: torch.device) -> None:
        self._operands = [
            (
                torch.tensor(operand.indices, dtype=torch.int64, device=device),
                torch.tensor(operand.indptr[:-1], dtype=torch.int64, device=device),
                torch.tensor(operand.data, dtype=torch.float32, device=device),
            )
            for operand in (matrix, matrix.T.tocsr())
        ]

    def __matmul__(self, dense: Tensor) -> Tensor:
        return _SparseProduct.apply(dense, *self._operands)  # type: ignore[no-any-return]


class _SparseProduct(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, dense: Tensor, matrix: tuple[Tensor, ...], transpose: tuple[Tensor, ...]
    ) -> Tensor:
        ctx.operands = transpose, matrix
        columns, starts, values = matrix
        table = dense.detach().contiguous()
        return embedding_bag(columns, table, starts, mode="sum", per_sample_weights=values)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _SparseProduct.apply(gradient, *ctx.operands), None, None
