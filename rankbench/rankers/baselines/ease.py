"""EASE, a linear autoencoder with a closed-form solution."""

from collections.abc import Callable
from functools import partial
from math import sqrt
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray
from pydantic import PositiveFloat
from scipy.sparse import csr_array

from rankbench.backends.numba.inverse import invert_gram
from rankbench.backends.numba.sparse import CSRMatrix, multiply_both_sides, require_columns
from rankbench.base.context import Context
from rankbench.base.data_size import DataSize, interpolate_geometrically
from rankbench.base.device import DEVICE_DOC, Device, DeviceRanker, is_overridden
from rankbench.base.neighbours import NeighbourRanker, export_attributes
from rankbench.base.parameters import param
from rankbench.base.ranker import ScoreMatrix, UserIndices
from rankbench.data.interactions import Interactions
from rankbench.errors import RankerError
from rankbench.runtime.memory import require_memory, translate_out_of_memory
from rankbench.runtime.threads import open_thread_pool

if TYPE_CHECKING:
    import torch

    from rankbench.backends.torch.algebra import SparsePattern

_MAX_FLOAT32_CONDITION = 2e5  # up to this condition number, float32 does not change the rankings


def _choose_penalty(size: DataSize) -> float:
    multiplier = interpolate_geometrically(size.scale, {25e3: 100, 70e3: 45, 500e3: 40, 1e6: 20})
    return multiplier * sqrt(size.users_per_item)


class RidgeProblem(NamedTuple):
    """A generalisation of EASE's objective."""

    matrix: csr_array
    user_weights: NDArray[np.float64]
    """The diagonal of W: the weight of each user's squared error."""
    penalties: NDArray[np.float64]
    """The diagonal of Λ: the L2 penalty on the weights from each item."""
    item_scales: NDArray[np.float64]
    """Entry (i, j) of the solution is multiplied by `item_scales[i] / item_scales[j]`."""


class _GramSystem(NamedTuple):
    matrix: csr_array
    use_woodbury: bool
    diagonals: tuple[NDArray[np.float64], NDArray[np.float64]]
    """The `weights` and `penalties` of `invert_gram`."""
    dtype: DTypeLike


class EASE(DeviceRanker, NeighbourRanker):
    """Predicts each item from all the others by ridge regression.

    The weights B minimise |X − XB|² + λ|B|² with a zero diagonal. They are a dense items × items
    matrix, so memory grows with the square of the number of items.
    """

    paper = "Steck, Embarrassingly Shallow Autoencoders for Sparse Data, WWW 2019"

    regularization: PositiveFloat = param(
        300.0,
        low=30,
        high=3000,
        log=True,
        derive=_choose_penalty,
        doc="L2 penalty λ on the weights.",
    )
    device: Device = param("cpu", doc=DEVICE_DOC)

    def fit(self, train: Interactions, context: Context) -> None:
        problem = self._create_problem(train.matrix)
        matrix, user_weights, penalties, item_scales = problem
        user_count, item_count = matrix.shape
        # With P = (XᵀWX + Λ)⁻¹, B[i, j] = −P[i, j] / P[j, j]. By the Woodbury identity and with
        # R = Λ / λ, −λRPR = Xᵀ(XR⁻¹Xᵀ + λW⁻¹)⁻¹X − R, which needs only a users × users inverse.
        use_woodbury = user_count < 0.8 * item_count
        ratios = penalties / self.regularization
        diagonals = user_weights, penalties
        if use_woodbury:
            diagonals = 1 / ratios, self.regularization / user_weights
        system = _GramSystem(matrix, use_woodbury, diagonals, _select_dtype(problem))
        try:
            gpu = self.find_gpu()
            weights = (
                _invert_on_gpu(system, gpu) if gpu else _invert_on_cpu(system, context.threads)
            )
        except np.linalg.LinAlgError:
            raise RankerError(
                f"EASE's Gram matrix is singular with regularization={self.regularization:g}. "
                "Raise regularization."
            ) from None
        convert = weights.new_tensor if gpu else partial(np.asarray, dtype=weights.dtype)
        diagonal = np.diag_indices(item_count)
        if use_woodbury:
            weights[diagonal] -= convert(ratios)
            item_scales = item_scales / ratios
        if (item_scales != 1).any():
            weights *= convert(item_scales[:, None])  # the next line divides by the column's scale
        weights /= -weights[diagonal]
        weights[diagonal] = 0
        self._history, self._weights = CSRMatrix.from_matrix(train.matrix), weights
        if gpu:
            self._device_history = _copy_to_gpu(train.matrix, gpu)

    def score(self, users: UserIndices) -> ScoreMatrix:
        if isinstance(self._weights, np.ndarray):
            return super().score(users)
        return self._score_on_gpu(users).cpu().numpy()

    @translate_out_of_memory()
    def score_histories(self, histories: Interactions) -> ScoreMatrix:
        if isinstance(self._weights, np.ndarray):
            return super().score_histories(histories)
        require_columns(CSRMatrix.from_matrix(histories.matrix), len(self._weights))
        pattern = _copy_to_gpu(histories.matrix, self._weights.device)
        return pattern.multiply(self._weights).cpu().numpy()

    def device_scorer(self) -> Callable[[UserIndices], torch.Tensor] | None:
        on_cpu = isinstance(self._weights, np.ndarray) or is_overridden(self, "score")
        return None if on_cpu else self._score_on_gpu

    def get_state(self) -> dict[str, Any]:
        state = export_attributes(self, "_device_history")
        if not isinstance(self._weights, np.ndarray):
            state["_weights"] = self._weights.cpu().numpy()
        return state

    def _create_problem(self, matrix: csr_array) -> RidgeProblem:
        user_ones, item_ones = map(np.ones, matrix.shape)
        return RidgeProblem(matrix, user_ones, self.regularization * item_ones, item_ones)

    @translate_out_of_memory()
    def _score_on_gpu(self, users: UserIndices) -> torch.Tensor:
        return self._device_history.select_rows(users).multiply(self._weights)


def _select_dtype(problem: RidgeProblem) -> DTypeLike:
    matrix, user_weights, penalties, _ = problem
    row_sums = (user_weights * matrix.sum(axis=1)) @ matrix  # of XᵀWX, which bound its eigenvalues
    return np.float32 if (row_sums < _MAX_FLOAT32_CONDITION * penalties).all() else np.float64


def _invert_on_cpu(system: _GramSystem, threads: int) -> Any:
    """Return P, or with `use_woodbury` Xᵀ(XR⁻¹Xᵀ + λW⁻¹)⁻¹X."""
    matrix, use_woodbury, diagonals, dtype = system
    user_count, item_count = matrix.shape
    require_memory(
        (item_count**2 + use_woodbury * user_count**2) * np.dtype(dtype).itemsize,
        f"EASE on {item_count:,} items",
        "Use slim, rp3beta or ials, or keep fewer items with data.min_item_users.",
    )
    with open_thread_pool(threads) as pool:
        if not use_woodbury:
            return invert_gram(matrix.T.tocsr(), *diagonals, dtype, pool)
        inverse = invert_gram(matrix, *diagonals, dtype, pool)
        return multiply_both_sides(CSRMatrix.from_matrix(matrix.T), inverse, pool)


@translate_out_of_memory()
def _invert_on_gpu(system: _GramSystem, gpu: torch.device) -> Any:
    """Return the same matrix as `_invert_on_cpu`, as a tensor that stays on the GPU."""
    from rankbench.backends.torch import algebra

    matrix, use_woodbury, diagonals, dtype = system
    by_user = _copy_to_gpu(matrix, gpu)
    by_item, _ = by_user.transpose()
    inverse = algebra.invert_gram(by_user if use_woodbury else by_item, *diagonals, dtype)
    return algebra.multiply_both_sides(by_item, inverse) if use_woodbury else inverse


@translate_out_of_memory()
def _copy_to_gpu(matrix: csr_array, gpu: torch.device) -> SparsePattern:
    from rankbench.backends.torch.algebra import SparsePattern

    return SparsePattern.from_matrix(matrix, gpu)
