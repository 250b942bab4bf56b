"""iALS, matrix factorisation for implicit feedback."""

from collections.abc import Collection, Iterator
from functools import cached_property
from math import ceil
from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from scipy.sparse import csr_array

from rankbench.backends.numba.least_squares import FoldInSolver, allocate_factors, update_factors
from rankbench.backends.numba.simd import Floats
from rankbench.backends.numba.sparse import PANEL_WIDTH, CSRMatrix
from rankbench.base.context import Context
from rankbench.base.data_size import (
    DataSize,
    choose_factor_count,
    interpolate_by,
    interpolate_geometrically,
)
from rankbench.base.decay import Days, compute_pair_decay, get_end_time
from rankbench.base.device import DEVICE_DOC, Device, DeviceRanker
from rankbench.base.neighbours import export_attributes
from rankbench.base.parameters import param
from rankbench.base.ranker import FactorRanker
from rankbench.data.interactions import Interactions
from rankbench.runtime.memory import require_memory, translate_out_of_memory
from rankbench.runtime.stopwatch import exclude_from_timing
from rankbench.runtime.threads import limit_blas_threads, open_thread_pool

if TYPE_CHECKING:
    import torch

_MIN_RELATIVE_NORM = 1e-6  # a vector below this fraction of its matrix's largest norm is set to 0

_choose_alpha = interpolate_by("density", {0.0006: 50, 0.024: 4.5})


def _choose_factor_count(size: DataSize) -> int:
    return choose_factor_count(size, 256 if size.item_count < 30_000 else 512)


def _choose_penalty(size: DataSize) -> float:
    """λ / (1 + alpha) shrinks the singular values, so it follows those of a random matrix."""
    noise: float = 2 * (size.items_per_user * size.users_per_item) ** 0.25
    fraction = interpolate_geometrically(size.scale, {25e3: 1.0, 50e3: 0.6, 500e3: 0.45, 1e6: 0.17})
    fraction = min(
        fraction, interpolate_geometrically(size.density, {0.005: 1.0, 0.02: 0.55, 0.1: 0.45})
    )
    fraction *= interpolate_geometrically(
        size.items_per_user, {4: 2, 5: 1}
    )  # short histories need popularity
    return fraction * noise * (1 + _choose_alpha(size))


class IALS(DeviceRanker, FactorRanker):
    """Weighted matrix factorisation of all user-item pairs, by alternating least squares.

    It minimises Σ c (p − w·h)² + Σ λ|w|² + Σ λ|h|², where p = 1 and c = 1 + alpha for a training
    pair, and p = 0 and c = 1 for any other. Scaling λ by frequency follows Rendle et al. (2022).
    """

    family = "pointwise"
    paper = (
        "Hu, Koren and Volinsky, Collaborative Filtering for Implicit Feedback Datasets, ICDM 2008"
    )

    factors: PositiveInt = param(
        64, low=16, high=128, log=True, derive=_choose_factor_count, doc="Embedding dimension."
    )
    epochs: PositiveInt = param(10, doc="Number of alternations between user and item updates.")
    alpha: NonNegativeFloat = param(
        8.0,
        low=1.5,
        high=40,
        log=True,
        derive=_choose_alpha,
        doc="Additional confidence of a training pair.",
    )
    regularization: PositiveFloat = param(
        60.0,
        low=12,
        high=300,
        log=True,
        derive=_choose_penalty,
        doc="L2 penalty λ of a user or item with the mean total confidence.",
    )
    frequency_scaling: Annotated[float, Field(ge=0, le=1)] = param(
        1.0,
        low=0,
        high=1,
        doc="Exponent ν: each row's λ is proportional to its total confidence^ν.",
    )
    confidence: Literal["binary", "linear", "log"] = param(
        "binary", doc="Multiplier of alpha: 1, the pair's weight, or log₂(1 + weight)."
    )
    half_life: Days = param(
        None, doc="Age in days at which an event adds half as much confidence. null for no decay."
    )
    steps: PositiveInt = param(
        2, doc="Conjugate gradient steps per vector and epoch. steps = factors solves exactly."
    )
    device: Device = param("cpu", doc=DEVICE_DOC)

    @property
    def uses_weights(self) -> bool:
        return self.confidence != "binary"

    def fit(self, train: Interactions, context: Context) -> None:
        width = PANEL_WIDTH * ceil(self.factors / PANEL_WIDTH)
        require_memory(
            4 * sum(train.matrix.shape) * width + 40 * self.factors**2 + 32 * len(train),
            f"iALS with {self.factors:,} factors",
            "Reduce factors.",
        )
        self._end_time = get_end_time(train, half_life=self.half_life)
        if gpu := self.find_gpu():
            self._fit_on_gpu(train, context, gpu)
        else:
            self._fit_on_cpu(train, context)

    def compute_user_factors(self, histories: Interactions) -> Floats:
        # SciPy's constructor and row sums would take longer than solving for one user.
        (user_count, item_count), values = histories.matrix.shape, self._weigh_pairs(histories)
        users = np.arange(user_count).repeat(histories.items_per_user)
        totals = item_count + np.bincount(users, values, user_count)
        penalties = self._scale_penalty(totals, self._mean_user_confidence).astype(np.float32)
        extra = CSRMatrix.from_matrix(histories.matrix)._replace(values=values.astype(np.float32))
        return self._fold_in_solver.solve_rows(extra, penalties)

    def get_state(self) -> dict[str, Any]:
        return export_attributes(self, "_fold_in_solver")

    def get_user_state_keys(self) -> Collection[str]:
        return ("user_factors",)

    @cached_property
    def _fold_in_solver(self) -> FoldInSolver:
        return FoldInSolver(self.item_factors)

    def _iterate_epochs(self, context: Context, extra_confidence: csr_array) -> Iterator[int]:
        """Yield the epochs, keeping the state for fold-in current for validation between them."""
        self._mean_user_confidence = float(_sum_confidence(extra_confidence).mean())
        for epoch in context.epochs(self.epochs):
            vars(self).pop("_fold_in_solver", None)
            yield epoch

    def _fit_on_cpu(self, train: Interactions, context: Context) -> None:
        users, items = (allocate_factors(count, self.factors) for count in train.matrix.shape)
        self.user_factors, self.item_factors = users[:, : self.factors], items[:, : self.factors]
        with open_thread_pool(context.threads) as pool:
            # The initialisation takes as long as half an epoch, so it overlaps with the setup.
            initialization = pool.submit(self._initialize_item_factors, context.rng)
            extra = self._compute_extra_confidence(train)
            by_user, by_item = pool.map(CSRMatrix.from_matrix, (extra, extra.T))
            user_penalties, item_penalties = pool.map(self._compute_penalties, (extra, extra.T))
            initialization.result()
            settings = self.factors, self.steps, _MIN_RELATIVE_NORM, pool
            for _ in self._iterate_epochs(context, extra):
                update_factors(users, items, by_user, user_penalties, *settings)
                update_factors(items, users, by_item, item_penalties, *settings)

    @translate_out_of_memory()
    def _fit_on_gpu(self, train: Interactions, context: Context, gpu: torch.device) -> None:
        with exclude_from_timing():  # starting Triton and CUDA takes longer than a small fit
            import torch

            from rankbench.backends.triton.least_squares import AlternatingLeastSquares

            torch.zeros(1, device=gpu)

        user_count, item_count = train.matrix.shape
        generator = torch.Generator(gpu).manual_seed(int(context.rng.integers(1 << 63)))
        noise = torch.randn((item_count, self.factors), generator=generator, device=gpu)
        extra = self._compute_extra_confidence(train)
        solver = AlternatingLeastSquares(extra, noise * self._initial_scale, self._scale_penalty)
        # Pinned memory speeds up the copy to the host after each epoch.
        table = torch.empty(solver.table.shape, device="cpu", pin_memory=gpu.type == "cuda")
        self.user_factors, self.item_factors = np.split(table.numpy(), [user_count])
        for _ in self._iterate_epochs(context, extra):
            with limit_blas_threads():
                solver.train_epoch(self.steps, _MIN_RELATIVE_NORM)
            table.copy_(solver.table)

    @property
    def _initial_scale(self) -> float:
        return float(0.1 / self.factors**0.5)

    def _initialize_item_factors(self, rng: np.random.Generator) -> None:
        noise = rng.standard_normal(self.item_factors.shape, np.float32)
        np.multiply(noise, self._initial_scale, out=self.item_factors)

    def _compute_extra_confidence(self, train: Interactions) -> csr_array:
        matrix = train.matrix
        return csr_array((self._weigh_pairs(train), matrix.indices, matrix.indptr), matrix.shape)

    def _weigh_pairs(self, pairs: Interactions) -> Floats:
        """Return c − 1 for each of `pairs`."""
        weights: Any = pairs.weights if self.uses_weights else pairs.matrix.data
        if self.half_life is not None:
            _, recency, frequency = compute_pair_decay(pairs, self.half_life, self._end_time)
            weights = (recency * frequency if self.uses_weights else recency).astype(np.float32)
        if self.confidence == "log":
            weights = np.log2(1 + weights)
        return np.asarray(self.alpha * weights)

    def _compute_penalties(self, extra_confidence: csr_array) -> Floats:
        """Return each row's λ."""
        return np.asarray(self._scale_penalty(_sum_confidence(extra_confidence)), np.float32)

    def _scale_penalty(self, totals: Any, mean: float | None = None) -> Any:
        """Return λ from each row's total confidence, in an array or a tensor."""
        return self.regularization * (totals / (mean or totals.mean())) ** self.frequency_scaling


def _sum_confidence(extra_confidence: csr_array) -> NDArray[np.float64]:
    return np.asarray(extra_confidence.shape[1] + extra_confidence.sum(axis=1).astype(np.float64))
