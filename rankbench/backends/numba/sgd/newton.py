"""Minimize the BPR objective with truncated Newton steps, alternating between users and items.

With one side fixed, the objective on a sample of triples is a convex logistic regression. A few
conjugate gradient iterations give the Newton direction, and a backtracking search the step length.
"""

from collections.abc import Callable

import numpy as np

from rankbench.backends.numba.jit import jit_noalloc_kernel
from rankbench.backends.numba.sgd.engine import SGDEngine
from rankbench.backends.numba.sgd.grid import RowIndices
from rankbench.backends.numba.sgd.losses import compute_softplus
from rankbench.backends.numba.simd import LANES, Floats, allocate_aligned, dot, load, splat, store
from rankbench.runtime.memory import require_memory
from rankbench.runtime.threads import split_into_blocks

_CG_ITERATIONS = 3
_MAX_HALVINGS = 20
_DAMPING = 1e-3  # keeps the Hessian positive definite for rows without triples or a penalty
_BYTES_PER_SAMPLED_ROW, _TABLE_COPIES = 40, 9  # at the peak of an epoch


def run_newton_epoch(engine: SGDEngine, step_scale: float) -> None:
    """Draw an epoch's triples, and take one Newton step on the users and one on the items.

    Parameters
    ----------
    engine
        Draws the triples and holds the table, which is updated in place.
    step_scale
        Multiplies each step. As it decays, the model averages the samples of several epochs
        instead of fitting the last one.
    """
    slot_count, pair_count = engine.table.slot_count, len(engine.grid.pairs)
    embeddings = engine.embeddings
    require_memory(
        _BYTES_PER_SAMPLED_ROW * slot_count * pair_count + _TABLE_COPIES * embeddings.nbytes,
        f"optimizer: newton, with {slot_count - 2:,} negatives for each of {pair_count:,} pairs,",
        "Lower negatives or factors, or use optimizer: sgd.",
    )
    examples = engine.draw_examples()
    penalties = sum_row_penalties(engine, examples)
    for on_users in (True, False):
        problem = NewtonSubproblem(engine, examples, penalties, on_users)
        embeddings[problem.rows] += step_scale * problem.compute_step()


def sum_row_penalties(engine: SGDEngine, examples: RowIndices) -> Floats:
    """Return each row's L2 penalty, summed over its occurrences, as a (users + items, 1) array."""
    counts = [np.bincount(rows, minlength=len(engine.embeddings)) for rows in examples]
    return np.asarray(engine.penalties @ counts, np.float32)[:, None]


class NewtonSubproblem:
    """The objective on `examples` as a function of the user factors or of the item factors."""

    def __init__(
        self, engine: SGDEngine, examples: RowIndices, penalties: Floats, on_users: bool
    ) -> None:
        user_count = len(engine.grid.indptr) - 1
        self.rows = slice(0, user_count) if on_users else slice(user_count, len(penalties))
        self._engine, self._examples, self._on_users = engine, examples, on_users
        self._penalties, self._negative_count = penalties[self.rows], len(examples) - 2
        self._embeddings = engine.embeddings
        self._buffer = allocate_aligned(*self._embeddings.shape)

    def compute_step(self) -> Floats:
        """Return a change of the factors that does not increase the objective."""
        factors = self._embeddings[self.rows]
        margins = self.compute_margins(factors)
        from scipy.special import expit  # slow to import, and a saved model never needs it

        residuals = expit(-margins)
        curvatures = residuals * (1 - residuals) / self._negative_count
        gradient = self.compute_gradient(factors, residuals)

        def multiply_hessian(vector: Floats) -> Floats:
            product = self._backpropagate_margins(curvatures * self.compute_margins(vector))
            return product + (self._penalties + _DAMPING) * vector

        counts = np.bincount(self._examples.ravel(), minlength=len(self._embeddings))
        preconditioner = (1 / (counts[self.rows, None] + 1)).astype(np.float32)
        step = _solve_conjugate_gradients(multiply_hessian, -gradient, preconditioner)
        margin_step, initial = self.compute_margins(step), self.compute_objective(factors, margins)
        for _ in range(_MAX_HALVINGS):
            if self.compute_objective(factors + step, margins + margin_step) <= initial:
                return step
            step /= 2
            margin_step /= 2
        return 0 * step

    def compute_objective(self, factors: Floats, margins: Floats) -> float:
        """Return the objective, given `margins = compute_margins(factors)`."""
        softplus = compute_softplus(-margins)
        penalty = np.sum(self._penalties * factors**2, dtype=float) / 2
        return float(softplus.sum(dtype=float) / self._negative_count + penalty)

    def compute_gradient(self, factors: Floats, residuals: Floats) -> Floats:
        """Return the gradient of the objective, given `residuals = σ(-margins)`."""
        loss_gradient = self._backpropagate_margins(residuals / np.float32(-self._negative_count))
        return self._zero_constant_column(loss_gradient + self._penalties * factors)

    def compute_margins(self, factors: Floats) -> Floats:
        """Return x_ui - x_uj as an (examples, negatives) array, with `factors` on this side."""
        self._buffer[self.rows] = factors
        tables = self._buffer, self._embeddings
        users, items = tables if self._on_users else tables[::-1]
        margins = np.empty((self._examples.shape[1], self._negative_count), np.float32)
        outputs = slice(0, len(margins))
        self._run_in_threads(_fill_margins, outputs, users, items, self._examples, margins)
        return margins

    def _backpropagate_margins(self, gradients: Floats) -> Floats:
        """Apply the transpose of the linear map `compute_margins`."""
        self._buffer[self.rows] = 0
        kernel = _add_user_gradients if self._on_users else _add_item_gradients
        inputs = self._embeddings, self._examples, gradients
        self._run_in_threads(kernel, self.rows, *inputs, self._buffer)
        return self._zero_constant_column(self._buffer[self.rows].copy())

    def _zero_constant_column(self, gradient: Floats) -> Floats:
        if self._on_users and self._engine.table.bias_column >= 0:
            gradient[:, self._engine.table.bias_column] = 0
        return gradient

    def _run_in_threads(self, kernel: Callable[..., None], outputs: slice, *arrays: object) -> None:
        # One thread sums each output row in example order, so the partition changes no bit.
        def run_block(block: slice) -> None:
            kernel(*arrays, outputs.start + block.start, outputs.start + block.stop)

        count = outputs.stop - outputs.start
        blocks = split_into_blocks(count, count // self._engine.thread_count + 1)
        list(self._engine.executor.map(run_block, blocks))


def _solve_conjugate_gradients(
    multiply: Callable[[Floats], Floats], target: Floats, preconditioner: Floats
) -> Floats:
    """Solve `multiply(x) = target` approximately, with a diagonal preconditioner."""
    solution, residual, direction = np.zeros_like(target), target.copy(), preconditioner * target
    squared_norm = _sum_products(residual, direction)
    for _ in range(_CG_ITERATIONS):
        product = multiply(direction)
        if not (curvature := _sum_products(direction, product)) > 0:  # the residual is exactly 0
            break
        solution += squared_norm / curvature * direction
        residual -= squared_norm / curvature * product
        previous, squared_norm = squared_norm, _sum_products(residual, preconditioner * residual)
        direction = preconditioner * residual + squared_norm / previous * direction
    return solution


def _sum_products(left: Floats, right: Floats) -> np.float32:
    """Return the inner product without BLAS, whose summation order depends on the processor."""
    return np.float32((left * right).sum())


@jit_noalloc_kernel
def _fill_margins(
    users: Floats, items: Floats, examples: RowIndices, out: Floats, start: int, end: int
) -> None:
    for example in range(start, end):
        user = users[examples[0, example]]
        positive_score = dot(user, items[examples[1, example]], len(user))
        for index in range(out.shape[1]):
            negative = items[examples[2 + index, example]]
            out[example, index] = positive_score - dot(user, negative, len(user))


@jit_noalloc_kernel
def _add_user_gradients(
    embeddings: Floats, examples: RowIndices, gradients: Floats, out: Floats, start: int, end: int
) -> None:
    for example in range(len(gradients)):
        if start <= examples[0, example] < end:
            user, positive = out[examples[0, example]], embeddings[examples[1, example]]
            for index, gradient in enumerate(gradients[example]):
                negative = embeddings[examples[2 + index, example]]
                for column in range(0, len(user), LANES):
                    difference = load(positive, column) - load(negative, column)
                    store(user, column, load(user, column) + gradient * difference)


@jit_noalloc_kernel
def _add_item_gradients(
    embeddings: Floats, examples: RowIndices, gradients: Floats, out: Floats, start: int, end: int
) -> None:
    for example in range(len(gradients)):
        user = embeddings[examples[0, example]]
        for slot in range(1, len(examples)):
            if start <= examples[slot, example] < end:
                item = out[examples[slot, example]]
                gradient = splat(
                    gradients[example].sum() if slot == 1 else -gradients[example, slot - 2]
                )
                for column in range(0, len(user), LANES):
                    store(item, column, load(item, column) + gradient * load(user, column))
