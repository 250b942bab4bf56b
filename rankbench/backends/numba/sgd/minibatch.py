"""Train a factor table in mini-batches, with a Python function that differentiates the loss.

A call of that function costs as much as thousands of compiled updates, so a mini-batch is large.
It is drawn from the cells of one diagonal of the grid. These cover all users and items and share
none, so threads can sample, score and update them in any order with the same result.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from rankbench.backends.numba.jit import compile_callback, specialize_kernel
from rankbench.backends.numba.sgd import minibatch_kernels as kernels
from rankbench.backends.numba.sgd.batch import ExampleBatch, FactorTable, get_unrolled_width
from rankbench.backends.numba.sgd.grid import (
    Cell,
    Grid,
    RowIndices,
    allocate_bitmap,
    assign_item_blocks,
    copy_item_block,
    fill_cells,
)
from rankbench.backends.numba.sgd.optimizers import UpdateRule
from rankbench.backends.numba.sgd.samplers import SamplingKernel
from rankbench.backends.numba.simd import Floats
from rankbench.runtime.tasks import TaskGroup

Differentiator = Callable[[Floats], tuple[Floats, Floats]]
"""Maps (slots - 1, examples) scores to the two gradients of `UpdateSettings`."""

_MAX_CELL_COUNT = 4  # the loss runs on one thread, so more threads would gain little
_MIN_CELL_EXAMPLES = 4000


@dataclass
class MiniBatchEngine:
    """Trains a factor table in place. A step applies the summed gradients of a mini-batch.

    Attributes
    ----------
    matrix : csr_array of shape (users, items)
        The training pairs.
    batch_size
        The largest number of examples in a step. Each has one positive.
    use_adam
        Whether to use lazy Adam instead of SGD.
    table, item_factors, sampler, penalties, rng, executor, thread_count
        As in `SGDEngine`.
    """

    matrix: csr_array
    batch_size: int
    use_adam: bool
    table: FactorTable
    item_factors: Floats
    sampler: SamplingKernel
    penalties: Floats
    rng: np.random.Generator
    executor: Executor
    thread_count: int

    def __post_init__(self) -> None:
        self._validate_table()
        table, size, item_count = self.table, self.batch_size, self.matrix.shape[1]
        step_count = -(-self.matrix.nnz // size)
        limit = min(size // _MIN_CELL_EXAMPLES, step_count // 2, _MAX_CELL_COUNT)
        limit = min(limit, self.sampler.get_max_block_count(item_count))
        self._grid = Grid.from_matrix(self.matrix, limit // 2 * 2)
        self._blocks = blocks = range(len(self._grid.cell_offsets))
        self._minibatch = kernels.MiniBatch.allocate_buffers(table.slot_count, size, len(blocks))
        self._columns = self._minibatch.shuffled_columns[:0]
        self._bitmaps = [allocate_bitmap(self._grid) for _ in blocks]
        self._thread_state = threading.local()
        self._kernels: dict[Any, Callable[..., Any]] = {}
        no_gradients = np.zeros((0, 0), np.float32), np.zeros((0, 0, 0), np.float32)
        self._no_update = kernels.UpdateSettings(
            *no_gradients, self.penalties, np.float32(0), False
        )
        self._callbacks = self._compile_callbacks()

    def _validate_table(self) -> None:
        """Reject a table that the kernels would overrun, since they do not check bounds."""
        (user_count, item_count), shape = self.matrix.shape, self.table.values.shape
        row_count = user_count + 2 * item_count
        column_count = UpdateRule(self.use_adam).count_columns(self.table.width)
        if shape[0] < row_count or shape[1] < column_count:
            raise ValueError(
                f"table.values must have at least the shape {(row_count, column_count)}, with "
                f"the buffer rows and the optimizer state, but has the shape {shape}."
            )

    def gather_rows(self) -> RowIndices:
        """Return the (slots, examples) rows of `table.values` that the loss is called on."""
        return self._minibatch.rows.take(self._columns, axis=1)

    def gather_ids(self) -> NDArray[np.int64]:
        """Return the (slots, examples) user and item indices that the loss is called on."""
        ids = self._grid.source_rows.take(self.gather_rows()).astype(np.int64)
        ids[1:] -= self.matrix.shape[0]
        return ids

    def train_epoch(self, learning_rate: float, differentiate: Differentiator) -> None:
        """Draw as many positives as there are training pairs, and train on them."""
        grid, values, user_count = self._grid, self.table.values, self.matrix.shape[0]
        shuffle_seed, *seeds = self.rng.bit_generator.random_raw(1 + len(self._blocks))
        assign_item_blocks(grid, shuffle_seed)

        def prepare_block(block: int) -> None:
            self._call_kernel(fill_cells, grid, block)
            self._call_kernel(copy_item_block, grid, block, values, True)

        preparation = self._start_tasks(prepare_block)
        block_items = (grid.source_rows[a:b] - user_count for a, b in pairwise(grid.buffer_offsets))
        self._candidates = [
            grid.buffer_row_of_item.take(
                self.sampler.build_candidates(items, self.item_factors, self.rng)
            )
            for items in block_items
        ]
        self._sampler_settings = self.sampler.compute_settings(self.item_factors)
        preparation.wait_for_tasks()
        for diagonal, seed in enumerate(seeds):
            self._train_diagonal(diagonal, seed, np.float32(learning_rate), differentiate)
        for block in self._blocks:
            self._call_kernel(copy_item_block, grid, block, values, False)

    def _train_diagonal(
        self, diagonal: int, seed: np.uint64, rate: np.float32, differentiate: Differentiator
    ) -> None:
        """Train on the cell of each user block b and the item block b + `diagonal`."""
        minibatch, blocks, cells = self._minibatch, self._blocks, {}
        item_blocks = [(block + diagonal) % len(blocks) for block in blocks]
        pair_counts = np.diff(self._grid.cell_offsets)[blocks, item_blocks]
        # Each cell's share is rounded up, and the total must not exceed `batch_size`.
        step_count = -(-int(pair_counts.sum()) // (self.batch_size - len(blocks) + 1))
        capacities = -(-pair_counts // max(step_count, 1))
        minibatch.ranges[:, 0] = capacities.cumsum() - capacities

        def advance_cell(step: int, update: kernels.UpdateSettings, block: int) -> None:
            if not step:
                cells[block] = self._build_cell(block, item_blocks[block])
            start, end = (
                len(cells[block].pairs) * n // (step_count or 1) for n in (step, step + 1)
            )
            task = kernels.CellTask(
                cell_index=block,
                first_item_row=int(self._grid.buffer_offsets[item_blocks[block]]),
                example_count=end - start if step < step_count else 0,
                seed=seed,
                stream_index=step * len(blocks) + block,
            )
            self._call_kernel(
                kernels.advance_cell,
                *(self.table, minibatch, cells[block], task, update, self._sampler_settings),
                *(*self._get_thread_buffers(), *self._callbacks),
            )

        update = self._no_update
        for step in range(step_count + 1):
            # A task finishes one step and starts the next, so the threads meet once in each.
            self._start_tasks(partial(advance_cell, step, update)).wait_for_tasks()
            self.sampler.raise_pending_error()
            count = self._call_kernel(kernels.shuffle_examples, minibatch, seed, -1 - step)
            self._columns, update = minibatch.shuffled_columns[:count], self._no_update
            if count:
                gradients = differentiate(minibatch.scores.take(self._columns, axis=1))
                update = kernels.UpdateSettings(*gradients, self.penalties, rate, self.use_adam)

    def _build_cell(self, block: int, item_block: int) -> Cell:
        grid, candidates, bitmap = self._grid, self._candidates[item_block], self._bitmaps[block]
        word_count, is_exact, stride = self._call_kernel(
            kernels.fill_bitmap, grid, block, item_block, candidates, bitmap
        )
        pairs = grid.pairs[slice(*grid.cell_offsets[block, item_block : item_block + 2])]
        return Cell(pairs, candidates, bitmap[:word_count], is_exact, np.uint64(stride))

    def _get_thread_buffers(self) -> tuple[ExampleBatch, kernels.GradientSums]:
        if not hasattr(self._thread_state, "buffers"):
            table, item_count = self.table, np.diff(self._grid.buffer_offsets).max()
            self._thread_state.buffers = (
                ExampleBatch.allocate_buffers(
                    table.slot_count, 1, self.sampler.count_scratch_rows()
                ),
                kernels.GradientSums.allocate_buffers(item_count, table.width),
            )
        return self._thread_state.buffers  # type: ignore[no-any-return]

    def _start_tasks(self, function: Callable[[int], None]) -> TaskGroup:
        return TaskGroup(function, len(self._blocks), self.executor, self.thread_count)

    def _call_kernel(self, kernel: Callable[..., Any], *arguments: Any) -> Any:
        """Call `kernel` without Numba's type dispatch, which is slow for named tuples."""
        if kernel not in self._kernels:
            self._kernels[kernel] = specialize_kernel(kernel, *arguments)
        return self._kernels[kernel](*arguments)

    def _compile_callbacks(self) -> tuple[Any, Any, Any]:
        """Return the callbacks of `advance_cell`. Only the arguments' types matter."""
        table, minibatch, (batch, sums) = self.table, self._minibatch, self._get_thread_buffers()
        cell = Cell(self._grid.pairs, self._columns, self._columns, True, np.uint64(0))
        sample = self.sampler.get_callback(width := get_unrolled_width(table))
        update, score = kernels.create_callbacks(width, table.slot_count == 3)
        return (
            compile_callback(update, table, minibatch, 0, 0, self._no_update, sums),
            compile_callback(sample, table, cell, batch, 0, self.penalties, np.uint64(0)),
            compile_callback(score, table, minibatch, 0),
        )
