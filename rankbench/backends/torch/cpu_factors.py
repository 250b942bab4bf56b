"""Train a factor table on a CPU. Torch differentiates the loss, and Numba does all the rest."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from math import nan
from typing import Any

import numpy as np
import torch
from scipy.sparse import csr_array
from torch.nn.functional import embedding

from rankbench.backends.numba.sgd.batch import FactorTable
from rankbench.backends.numba.sgd.minibatch import MiniBatchEngine
from rankbench.backends.numba.sgd.samplers import SamplingKernel
from rankbench.backends.numba.simd import Floats
from rankbench.backends.torch.device import limit_torch_threads
from rankbench.backends.torch.factors import FactorTrainer, choose_batch_size
from rankbench.backends.torch.loss_trainer import LossDifferentiator
from rankbench.runtime.memory import require_memory
from rankbench.runtime.threads import open_kernel_pool

_BYTES_PER_SLOT = 64  # its row index and score, with the temporaries of a typical loss
_VECTOR_COPIES = 4
_MEAN_OCCURRENCES = 16  # with 32, the highest searched learning rates diverge
_MIN_STEP_COUNT = 7.5  # in an epoch; the engine rounds it up for each diagonal
_MAX_BATCH_SCORES = 1 << 18


@contextmanager
def open_factor_trainer(
    matrix: csr_array,
    table: FactorTable,
    item_factors: Floats,
    *,
    differentiator: LossDifferentiator,
    sampler: SamplingKernel,
    penalties: Floats,
    use_adam: bool,
    batch_size: int | None,
    device: torch.device,
    rng: np.random.Generator,
    thread_count: int,
) -> Iterator[FactorTrainer | CPUFactorTrainer]:
    """Yield the trainer for `device`. See `FactorTrainer` and `MiniBatchEngine`."""
    settings: dict[str, Any] = {"sampler": sampler, "penalties": penalties, "use_adam": use_adam}
    size = batch_size or choose_batch_size(matrix, table, sampler, device)
    if device.type != "cpu":  # a GPU allocation fails immediately, but the CPU overcommits
        settings |= {"differentiator": differentiator, "device": device}
        yield FactorTrainer(matrix, table, batch_size=size, **settings)
        return
    # A larger batch would slow Adam's progress, and change a loss that compares examples.
    is_separable = not (batch_size or use_adam) and differentiator.is_separable()
    size = min(max(size, _choose_large_batch_size(matrix, table) * is_separable), matrix.nnz)
    vector_bytes = _VECTOR_COPIES * 4 * table.width if differentiator.loss.vector_requests else 0
    require_memory(
        size * table.slot_count * (_BYTES_PER_SLOT + vector_bytes),
        f"A batch of {size:,} examples with {table.slot_count - 2:,} negatives each",
        "Reduce batch_size or negatives.",
    )
    with open_kernel_pool(max(thread_count - 1, 1)) as executor:
        settings |= {"rng": rng, "executor": executor, "thread_count": thread_count}
        engine = MiniBatchEngine(matrix, size, table=table, item_factors=item_factors, **settings)
        yield CPUFactorTrainer(engine, differentiator)


def _choose_large_batch_size(matrix: csr_array, table: FactorTable) -> int:
    """Return the size at which a row of an average pair occurs _MEAN_OCCURRENCES times."""
    degrees = np.diff(matrix.indptr), np.bincount(matrix.indices)
    mean_degree = max(np.average(degree, weights=degree) for degree in degrees)
    step_count = max(mean_degree / _MEAN_OCCURRENCES, _MIN_STEP_COUNT)
    return min(int(matrix.nnz / step_count), _MAX_BATCH_SCORES // (table.slot_count - 1))


class CPUFactorTrainer:
    """Takes the steps of `FactorTrainer` with `engine`, on the loss of `differentiator`."""

    def __init__(self, engine: MiniBatchEngine, differentiator: LossDifferentiator) -> None:
        self._engine, self._differentiator, table = engine, differentiator, engine.table
        slot_count = table.slot_count if differentiator.loss.vector_requests else 0
        self._vector_gradients = torch.zeros(
            slot_count, engine.batch_size, table.width, dtype=torch.float32
        )
        self._loss_sum, self._example_count = 0.0, 0

    def train_epoch(self, learning_rate: float) -> float:
        """Return the mean loss of an example, which is not finite if training has diverged."""
        self._loss_sum, self._example_count = 0.0, 0
        # Operations on scores are too small to divide, and each would wait for every thread.
        is_large = self._differentiator.loss.vector_requests
        with limit_torch_threads(self._engine.thread_count if is_large else 1):
            self._engine.train_epoch(
                learning_rate, partial(self._differentiate_scores, learning_rate)
            )
        return self._loss_sum / max(self._example_count, 1)

    def _differentiate_scores(self, learning_rate: float, scores: Floats) -> tuple[Floats, Floats]:
        loss, engine = self._differentiator.loss, self._engine
        vectors = self._vector_gradients
        if loss.vector_requests:
            rows = torch.from_numpy(engine.gather_rows().view(np.int32))
            vectors = embedding(rows, torch.from_numpy(engine.table.values))
        if loss.requests:
            loss.set_examples(torch.from_numpy(engine.gather_ids()), vectors)
        # NumPy slices and joins the arrays, since its calls cost a fraction of Torch's.
        inputs = torch.from_numpy(scores[0]), torch.from_numpy(scores[1:].T)
        total, positive, negatives = self._differentiator.compute_gradients(
            *inputs, self._vector_gradients, learning_rate
        )
        # A bounded loss stays finite when the scores have diverged.
        self._loss_sum += total.item() if np.isfinite(scores).all() else nan
        self._example_count += scores.shape[1]
        scores[0], scores[1:] = positive.numpy(), negatives.numpy().T
        return scores, self._vector_gradients.numpy()
