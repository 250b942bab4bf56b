"""Gradient descent on the embeddings of new users, with the item embeddings fixed.

Each user starts from the mean embedding of their items. The optimizer is RMSprop with one second
moment for the whole vector, so a step does not depend on the scale of the loss. Its length is
proportional to the norm of the user's items, and decays linearly over STEP_COUNT steps.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from rankbench.backends.numba.jit import jit_inline, jit_kernel, jit_noalloc_kernel
from rankbench.backends.numba.sgd.batch import FactorTable
from rankbench.backends.numba.sgd.grid import Offsets
from rankbench.backends.numba.simd import (
    LANES,
    Floats,
    allocate_aligned,
    dot,
    exp,
    fma,
    load,
    pad_columns,
    reduce_sum,
    splat,
    store,
)
from rankbench.errors import RankerError

STEP_COUNT = 32
_RELATIVE_STEP_LENGTH, _SECOND_MOMENT_DECAY = 0.2, 0.7
_TINY = np.float32(1e-30)


class UserModel(NamedTuple):
    """The parts of a factor model that determine the embedding of a new user.

    Attributes
    ----------
    item_factors : ndarray of shape (item_count, dimension)
    penalty : float
        The L2 penalty on the user, for each example.
    bias_column : int
        The column that is 1 for all users, or -1.
    normalize : bool
        Whether user embeddings have unit norm.
    zero_column_count : int
        The number of leading columns that are 0 for all users.
    """

    item_factors: NDArray[np.floating[Any]]
    penalty: float
    bias_column: int = -1
    normalize: bool = False
    zero_column_count: int = 0


class UserDescent(NamedTuple):
    """The histories and the optimizer state. `table.user_values` holds the embeddings."""

    table: FactorTable
    indptr: Offsets
    items: NDArray[np.uint64]
    """With `indptr`, the histories in CSR format, with sorted indices."""
    prior_means: Floats
    """(users, width): the centre of each user's L2 penalty."""
    step_lengths: Floats
    second_moments: Floats
    gradient: Floats
    """(width,): the gradient of the loss in the current step."""
    penalty: np.float32
    normalize: bool
    zero_column_count: int


def create_descent(model: UserModel, histories: csr_array, slot_count: int) -> UserDescent:
    """Return the initial state for the (users, items) `histories`."""
    user_count, (item_count, dimension) = histories.shape[0], model.item_factors.shape
    # The kernels do not check bounds, and the factors may come from a file.
    last_column = max(model.bias_column, model.zero_column_count)
    if histories.shape[1] != item_count or last_column >= dimension:
        raise RankerError(
            f"item_factors has the shape {item_count, dimension}, which does not match the "
            f"parameters or the {histories.shape[1]:,} items of the histories."
        )
    items = pad_columns(model.item_factors)
    width = items.shape[1]
    embeddings = allocate_aligned(user_count, width)
    descent = UserDescent(
        table=FactorTable(items, embeddings, width, slot_count, model.bias_column),
        indptr=histories.indptr.astype(np.int64),
        items=histories.indices.astype(np.uint64),
        prior_means=allocate_aligned(user_count, width),
        step_lengths=np.zeros(user_count, np.float32),
        second_moments=np.zeros(user_count, np.float32),
        gradient=allocate_aligned(1, width)[0],
        penalty=np.float32(model.penalty),
        normalize=model.normalize,
        zero_column_count=model.zero_column_count,
    )
    _initialize_embeddings(descent)
    return descent


@jit_noalloc_kernel
def _initialize_embeddings(descent: UserDescent) -> None:
    table = descent.table
    for user in range(len(table.user_values)):
        items = descent.items[descent.indptr[user] : descent.indptr[user + 1]]
        embedding, weight = table.user_values[user], np.float32(1 / max(len(items), 1))
        squares = splat(0)
        for item in items:
            for column in range(0, table.width, LANES):
                vector = load(table.values[item], column)
                squares = fma(vector, vector, squares)
                store(embedding, column, fma(weight, vector, load(embedding, column)))
        descent.step_lengths[user] = _RELATIVE_STEP_LENGTH * np.sqrt(weight * reduce_sum(squares))
        for column in range(descent.zero_column_count):
            embedding[column] = 0
        _project_embedding(descent, embedding)


@jit_inline
def apply_gradient(descent: UserDescent, user: int, step: int, example_count: int) -> None:
    """Add the penalty of `example_count` examples to `gradient`, take a step and zero it."""
    table, gradient, width = descent.table, descent.gradient, descent.table.width
    embedding, prior_mean = table.user_values[user], descent.prior_means[user]
    # On the unit sphere the penalty is constant, and the radial component is removed instead.
    radial = dot(gradient, embedding, width)
    scale = -radial if descent.normalize else descent.penalty * np.float32(example_count)
    for column in range(0, width, LANES):
        deviation = load(embedding, column) - load(prior_mean, column)
        store(gradient, column, fma(scale, deviation, load(gradient, column)))
    if table.bias_column >= 0:
        gradient[table.bias_column] = 0
    for column in range(descent.zero_column_count):
        gradient[column] = 0
    squared_norm = dot(gradient, gradient, width)
    moment = descent.second_moments[user]
    moment += np.float32(max(1 / (step + 1), 1 - _SECOND_MOMENT_DECAY) * (squared_norm - moment))
    descent.second_moments[user] = moment
    length = descent.step_lengths[user] * np.float32((STEP_COUNT - step) / STEP_COUNT)
    rate = -length / np.sqrt(moment + _TINY)
    for column in range(0, width, LANES):
        store(embedding, column, fma(rate, load(gradient, column), load(embedding, column)))
        store(gradient, column, splat(0))
    _project_embedding(descent, embedding)


@jit_inline
def _project_embedding(descent: UserDescent, embedding: Floats) -> None:
    """Restore the model's constraints: a unit norm, or the constant of the bias column."""
    if descent.normalize:
        squared_norm = dot(embedding, embedding, len(embedding))
        scale = np.float32(1) / np.sqrt(squared_norm + _TINY)
        for column in range(0, len(embedding), LANES):
            store(embedding, column, scale * load(embedding, column))
    if descent.table.bias_column >= 0:
        embedding[descent.table.bias_column] = 1


def fold_in_full_softmax(model: UserModel, histories: csr_array, temperature: float) -> Floats:
    """Return the (users, dimension) embeddings for the softmax loss over all items."""
    descent = create_descent(model, histories, slot_count=0)
    _run_softmax_steps(descent, np.float32(1 / temperature))
    return descent.table.user_values[:, : model.item_factors.shape[1]]


@jit_kernel
def _run_softmax_steps(descent: UserDescent, inverse_temperature: np.float32) -> None:
    table, item_count = descent.table, len(descent.table.values)
    # The scores, then their exponentials, then the gradient of the mean loss by each score.
    weights = np.zeros(-(-item_count // LANES) * LANES, np.float32)
    for user in range(len(table.user_values)):
        items = descent.items[descent.indptr[user] : descent.indptr[user + 1]]
        for step in range(STEP_COUNT if len(items) else 0):
            max_score = np.float32(-np.inf)
            for item in range(item_count):
                weights[item] = dot(table.user_values[user], table.values[item], table.width)
                max_score = max(max_score, weights[item])
            weights[item_count:] = -np.inf
            total = exponentiate_scores(weights, max_score, inverse_temperature)
            weights *= inverse_temperature / total
            for positive in items:
                weights[positive] -= inverse_temperature / np.float32(len(items))
            for item in range(item_count):
                add_item_vector(descent, item, weights[item])
            apply_gradient(descent, user, step, 1)


@jit_inline
def exponentiate_scores(scores: Floats, max_score: np.float32, scale: np.float32) -> np.float32:
    """Overwrite `scores` with exp((score - `max_score`) × `scale`), and return their sum."""
    sums = splat(0)
    for offset in range(0, len(scores), LANES):
        store(scores, offset, exp((load(scores, offset) - max_score) * scale))
        sums += load(scores, offset)
    return np.float32(reduce_sum(sums))


@jit_inline
def add_item_vector(descent: UserDescent, item: int, weight: np.float32) -> None:
    """Add `weight` times the embedding of `item` to `descent.gradient`."""
    row, gradient = descent.table.values[item], descent.gradient
    for column in range(0, descent.table.width, LANES):
        store(gradient, column, fma(weight, load(row, column), load(gradient, column)))
