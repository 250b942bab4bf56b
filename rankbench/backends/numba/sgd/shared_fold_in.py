"""Fold in users on a softmax loss whose negatives all of a user's examples share.

The scores of the negatives depend only on the user, so a step computes them once. Every user gets
the same negatives, and a result depends only on that user's items.
"""

import math

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from rankbench.backends.numba.jit import jit_noalloc_kernel
from rankbench.backends.numba.sgd.grid import RowIndices
from rankbench.backends.numba.sgd.samplers import SamplingKernel
from rankbench.backends.numba.sgd.user_descent import (
    STEP_COUNT,
    UserDescent,
    UserModel,
    add_item_vector,
    apply_gradient,
    create_descent,
    exponentiate_scores,
)
from rankbench.backends.numba.simd import (
    LANES,
    Floats,
    dot,
)

_GROUP_COUNT = 4  # draws of the negatives in each step, whose gradients are averaged


def fold_in_shared_softmax(
    model: UserModel,
    histories: csr_array,
    sampler: SamplingKernel,
    negative_count: int,
    temperature: float,
    negative_weight: float = 0.0,
) -> Floats:
    """Return the (users, dimension) embeddings for the loss of `SoftmaxObjective`.

    Negatives are drawn without replacement, and those in a user's history are skipped.
    """
    descent, rng = create_descent(model, histories, slot_count=0), np.random.default_rng(0)
    item_count, dimension = model.item_factors.shape
    candidates = sampler.build_candidates(
        np.arange(item_count, dtype=np.uint32), model.item_factors, rng
    )
    shape = STEP_COUNT, _GROUP_COUNT, negative_count
    copies = np.tile(candidates, (-(-math.prod(shape) // len(candidates)), 1))
    _run_steps(
        descent,
        np.resize(rng.permuted(copies, axis=1), shape),
        np.zeros(item_count, np.bool_),
        np.zeros(-(-negative_count // LANES) * LANES, np.float32),
        np.float32(1 / temperature),
        np.float32(negative_weight),
    )
    return descent.table.user_values[:, :dimension]


@jit_noalloc_kernel
def _run_steps(
    descent: UserDescent,
    negatives: RowIndices,
    in_history: NDArray[np.bool_],
    powers: Floats,
    inverse_temperature: np.float32,
    negative_weight: np.float32,
) -> None:
    table = descent.table
    # The steps are the outer loop, so that their negatives stay in the cache.
    for step in range(STEP_COUNT):
        for user in range(len(table.user_values)):
            items = descent.items[descent.indptr[user] : descent.indptr[user + 1]]
            embedding, example_count = table.user_values[user], 0
            for item in items:
                in_history[item] = True
            for group in negatives[step, : negatives.shape[1] if len(items) else 0]:
                powers[:], max_score = -np.inf, np.float32(-np.inf)
                for index in range(len(group)):
                    if not in_history[group[index]]:
                        powers[index] = dot(embedding, table.values[group[index]], table.width)
                        max_score = max(max_score, powers[index])
                if max_score == -np.inf:
                    continue
                total = exponentiate_scores(powers, max_score, inverse_temperature)
                log_sum_gradient = np.float32(0)
                for item in items:
                    weight = inverse_temperature
                    if not negative_weight:  # times 1 - the probability of the positive
                        score = dot(embedding, table.values[item], table.width)
                        weight *= total / (total + np.exp((score - max_score) * weight))
                    log_sum_gradient += weight * (negative_weight or np.float32(1))
                    add_item_vector(descent, item, -weight)
                scale = log_sum_gradient / total
                for index in range(len(group)):
                    add_item_vector(descent, group[index], powers[index] * scale)
                example_count += len(items)
            for item in items:
                in_history[item] = False
            if example_count:
                apply_gradient(descent, user, step, example_count)
