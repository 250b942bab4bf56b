"""Train a factor table on a CPU, on a softmax loss whose negatives a group of examples shares.

The scores of a group are one matrix product, so hundreds of negatives cost as much as a few that
are drawn for each example.
"""

from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass
from queue import SimpleQueue
from typing import NamedTuple

import numpy as np

from rankbench.backends.numba.sgd import shared_softmax_kernels as kernels
from rankbench.backends.numba.sgd.batch import FactorTable
from rankbench.backends.numba.sgd.grid import RowIndices
from rankbench.backends.numba.sgd.optimizers import BETA1, BETA2
from rankbench.backends.numba.sgd.shared_batches import SharedBatches
from rankbench.backends.numba.simd import allocate_aligned
from rankbench.runtime.memory import require_memory
from rankbench.runtime.tasks import TaskGroup
from rankbench.runtime.threads import split_into_blocks

_TASKS_PER_THREAD = 4


class SoftmaxObjective(NamedTuple):
    """The settings of a softmax loss. The last three need shared negatives."""

    temperature: float
    cosine: bool
    user_penalty: float
    positive_penalty: float
    negative_penalty: float
    negative_weight: float = 0.0
    """If not 0, the loss is this × logsumexp(negatives) - positive, as in BSL."""
    dropout: float = 0.0
    """The dropout probability on the user's embedding."""
    weight_decay: float = 0.0
    """AdamW's decoupled weight decay."""


@dataclass
class SharedSoftmaxTrainer:
    """Minimizes `objective` with AdamW, and updates `table.values` after each epoch.

    Groups, and then rows, are independent of each other, so the thread count changes no result.

    Attributes
    ----------
    batches, table, objective
        The examples, the model and the loss.
    rng
        The source of the dropout masks.
    executor, thread_count
        As in `TaskGroup`.
    """

    batches: SharedBatches
    table: FactorTable
    objective: SoftmaxObjective
    rng: np.random.Generator
    executor: Executor
    thread_count: int

    def __post_init__(self) -> None:
        table, batches, objective, width = (
            self.table,
            self.batches,
            self.objective,
            self.table.width,
        )
        size, negative_count = batches.group_size, batches.negative_count
        shape = batches.group_count, 2 * size + negative_count
        buffer_count = min(self.thread_count, batches.group_count)
        row_count = 3 * len(table.values) + shape[0] * shape[1]
        require_memory(
            4
            * (row_count * width + buffer_count * negative_count * (width + kernels.TILE_QUERIES)),
            f"Training with {negative_count:,} shared negatives",
            "Reduce shared_by, negatives or factors.",
        )
        # A row has the embedding before any normalization, and then Adam's two moments.
        self._values, self._step_count = allocate_aligned(len(table.values), 3 * width), 0
        self._values[:, :width] = table.values
        negative_penalty = objective.negative_penalty * size / negative_count
        penalties = [objective.user_penalty, objective.positive_penalty, negative_penalty]
        column_penalties = np.repeat(penalties, [size, size, negative_count]).astype(np.float32)
        self._gradients = kernels.BatchGradients(
            sources=np.zeros(shape, np.uint32),
            scales=np.zeros(shape, np.float32),
            vectors=allocate_aligned(shape[0] * shape[1], width),
            penalties=np.tile(column_penalties, shape[0]),
            losses=np.zeros(shape[0]),
        )
        self._settings = kernels.KernelSettings(
            group_size=size,
            user_count=batches.user_count,
            width=width,
            bias_column=table.bias_column,
            cosine=objective.cosine,
            temperature=float(objective.temperature),
            negative_weight=float(objective.negative_weight),
            dropout=float(objective.dropout),
        )
        self._free_buffers: SimpleQueue[kernels.GroupBuffers] = SimpleQueue()
        for _ in range(buffer_count):
            self._free_buffers.put(kernels.GroupBuffers.allocate_buffers(negative_count, width))

    def train_epoch(self, learning_rate: float) -> float:
        """Return the mean loss of an example, which is not finite if training has diverged."""
        loss_sum, group_count, values = 0.0, 0, self.table.values
        for rows in self.batches:
            loss_sum += self.train_batch(rows, learning_rate)
            group_count += len(rows)
        values[:] = self._values[:, : self.table.width]
        if self.objective.cosine:
            with np.errstate(all="ignore"):  # the caller reports divergence
                values /= np.sqrt(np.vecdot(values, values)).clip(min=kernels.MIN_NORM)[:, None]
        return loss_sum / (group_count * self.batches.group_size)

    def train_batch(self, rows: RowIndices, learning_rate: float) -> float:
        """Take one step on one array of `batches`, and return its summed loss."""
        values, gradients, settings = self._values, self._gradients, self._settings
        seed, self._step_count = (
            np.uint64(self.rng.bit_generator.random_raw()),
            self._step_count + 1,
        )
        correction = np.sqrt(1 - BETA2**self._step_count) / (1 - BETA1**self._step_count)
        step_size = np.float32(learning_rate * correction)
        decay = np.float32(1 - learning_rate * self.objective.weight_decay)

        def differentiate_groups(groups: slice) -> None:
            buffers = self._free_buffers.get()
            try:
                kernels.differentiate_groups(
                    values, rows, groups.start, groups.stop, gradients, buffers, settings, seed
                )
            finally:
                self._free_buffers.put(buffers)

        def update_rows(block: slice) -> None:
            offsets, order = occurrences
            workspace = allocate_aligned(1, settings.width)[0]
            kernels.update_rows(
                *(values, block.start, block.stop, offsets, order),
                *(gradients, workspace, settings, step_size, decay),
            )

        tasks = self._start_tasks(differentiate_groups, len(rows))
        occurrences = kernels.sort_occurrences(rows.ravel(), len(values))
        tasks.wait_for_tasks()
        self._start_tasks(update_rows, len(values)).wait_for_tasks()
        return float(gradients.losses[: len(rows)].sum())

    def _start_tasks(self, function: Callable[[slice], None], length: int) -> TaskGroup:
        """Start to call `function` on blocks that cover `range(length)`."""
        blocks = split_into_blocks(length, -(-length // (_TASKS_PER_THREAD * self.thread_count)))
        return TaskGroup(
            lambda index: function(blocks[index]), len(blocks), self.executor, self.thread_count
        )
