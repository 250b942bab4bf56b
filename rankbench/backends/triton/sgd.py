"""Train factor models on sampled losses on a GPU, with several trials in each kernel launch."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from scipy.sparse import csr_array
from torch import Tensor
from triton import cdiv, next_power_of_2

from rankbench.backends.torch.algebra import SparsePattern
from rankbench.backends.triton.sgd_kernels import (
    MAX_SUM,
    accumulate_gradients,
    apply_gradients,
    sample_examples,
)
from rankbench.backends.triton.sgd_losses import LOSS_GRADIENTS
from rankbench.errors import TooLargeError
from rankbench.runtime.stopwatch import exclude_from_timing

_SAMPLING_TILE = 128
_WARP_ITEMS, _WARP_WORDS = 8, 32
_UPDATE_TILE = {"ROWS": 16, "COLUMNS": 64}
_LAUNCH_OPTIONS = {"enable_fp_fusion": True}
_MAX_GRAPH_BATCHES = 64
_MAX_BUFFERED_SAMPLES = 1 << 25  # per trial; at least one batch is buffered
_MAX_INDEX = 2**31 - 1


@dataclass(frozen=True)
class TrialSettings:
    """The initial factors and the hyperparameters of one trial."""

    table: NDArray[np.float32]
    """The initial factors, of shape (users + items, width), zero-padded to a multiple of 16."""
    seed: int
    batch_count: int
    """The number of steps in an epoch."""
    max_step: float
    """The upper bound on a row's learning rate × its curvature in a batch."""
    loss: str
    """A key of LOSS_GRADIENTS."""
    loss_setting: float
    positive_count: int
    negative_count: int
    penalties: NDArray[np.float32]
    """The L2 penalty of the user, followed by that of each item of an example."""
    pool: int
    """Each negative is the highest-scoring of this many uniform draws."""
    draw_weights: NDArray[np.float32]
    """WARP's weight for each draw, or empty. WARP stops at the first violating negative."""
    bias_column: int
    """The column that is constant for users, or -1."""
    normalize: bool
    """Whether rows are normalised to unit length after each step."""

    @property
    def slot_count(self) -> int:
        return int(next_power_of_2(self.positive_count + self.negative_count))

    @property
    def launch_key(self) -> Hashable:
        """Trials with equal keys can share a FusedTrainer."""
        return self.loss, self.slot_count, len(self.draw_weights) > 0, self.batch_count


class _StateArrays(NamedTuple):
    """The factors, gradient sums and curvatures of all trials, concatenated."""

    table: Tensor
    sums: Tensor
    curvatures: Tensor


class _TrialArrays(NamedTuple):
    """The fields of TrialSettings and the offsets in shared buffers, indexed by trial."""

    learning_rate: Tensor
    diverged: Tensor
    seed: Tensor
    batch_size: Tensor
    max_step: Tensor
    loss_setting: Tensor
    positive_count: Tensor
    negative_count: Tensor
    penalties: Tensor
    pool: Tensor
    draw_weights: Tensor
    draw_weight_offset: Tensor
    bias_column: Tensor
    normalize: Tensor
    word_count: Tensor
    word_offset: Tensor
    row_offset: Tensor
    sample_offset: Tensor
    sample_stride: Tensor


class FusedTrainer:
    """Trains several trials in shared kernel launches.

    Parameters
    ----------
    matrix
        The training pairs, of shape (users, items), with sorted indices.
    trials
        Trials with equal `launch_key`.
    device
        The current CUDA device, or the CPU under Triton's interpreter.

    Attributes
    ----------
    tables
        Each trial's factors on `device`, of shape (users + items, width).
    """

    def __init__(
        self, matrix: csr_array, trials: Sequence[TrialSettings], device: torch.device
    ) -> None:
        self._device, self._first_trial, self._shape = device, trials[0], matrix.shape
        batch_count, row_count = trials[0].batch_count, sum(matrix.shape)
        batch_sizes = np.array([cdiv(matrix.nnz, batch_count * t.positive_count) for t in trials])
        strides = batch_sizes * [1 + t.positive_count + t.pool * t.negative_count for t in trials]
        table_sizes = [trial.table.size for trial in trials]
        if (largest := max(*strides, *table_sizes)) > _MAX_INDEX:
            raise TooLargeError(
                f"The model or a batch has {largest:,} elements, but the limit on a GPU is "
                f"{_MAX_INDEX:,}. Reduce factors, batch_size or the number of sampled items."
            )
        buffered_count = max(1, _MAX_BUFFERED_SAMPLES // int(strides.max()))
        self._replay_count = cdiv(batch_count, min(buffered_count, _MAX_GRAPH_BATCHES))
        self._graph_batch_count = cdiv(batch_count, self._replay_count)
        self._max_batch_size = int(batch_sizes.max())

        with exclude_from_timing():  # the first allocation of a process creates the CUDA context
            self._launch_counter = self._upload_array([0])
        self._pairs = SparsePattern.from_matrix(matrix, device)
        self._pair_users, items = self._pairs.expand_rows().int(), self._pairs.columns
        # The fixed-point range allows a gradient of 8 in each example of the most frequent row.
        max_degree = int(torch.maximum(self._pairs.starts.diff().max(), items.bincount().max()))
        self._scale = MAX_SUM.value / (8 * max(max_degree / batch_count, 128))

        table = torch.empty(sum(table_sizes), dtype=torch.float32, device=device)
        self.tables = [part.view(row_count, -1) for part in table.split(table_sizes)]
        for part, trial in zip(self.tables, trials, strict=True):
            part.copy_(torch.from_numpy(trial.table))
        sums, curvatures = items.new_zeros(len(table)), items.new_zeros(len(trials) * row_count)
        self._state = _StateArrays(table, sums, curvatures)
        self._samples = items.new_empty(int(strides.sum()) * self._graph_batch_count)
        self._arrays = self._upload_trials(trials, batch_sizes, strides)
        self._replay = self._capture_graph() if device.type == "cuda" else self._launch_batches

    def train_epoch(self, learning_rates: Sequence[float]) -> list[bool]:
        """Train one epoch and return whether each trial diverged. A rate of 0 skips a trial."""
        rates = torch.tensor(learning_rates, dtype=torch.float32, device="cpu")
        self._arrays.learning_rate.copy_(rates, non_blocking=True)
        for _ in range(self._replay_count):
            self._replay()
        return [bool(flag) for flag in self._arrays.diverged.tolist()]

    def _capture_graph(self) -> Callable[[], None]:
        """Capture a CUDA graph, since Python's launch overhead exceeds the kernels' duration."""
        with exclude_from_timing():  # compiles the kernels; all learning rates are still 0
            self._launch_sampling()
            self._launch_step(0)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.capture_begin()  # `torch.cuda.graph` would empty the allocator's cache first
            try:
                self._launch_batches()
            finally:
                graph.capture_end()
        return graph.replay

    def _launch_batches(self) -> None:
        self._launch_sampling()
        for batch_index in range(self._graph_batch_count):
            self._launch_step(batch_index)
        self._launch_counter += 1

    def _launch_sampling(self) -> None:
        grid = cdiv(self._max_batch_size, _SAMPLING_TILE), self._graph_batch_count, len(self.tables)
        buffers = self._arrays, self._pairs, self._pair_users, self._samples, self._launch_counter
        counts = len(self._pair_users), *self._shape, self._first_trial.batch_count
        sample_examples[grid](*buffers, *counts, _SAMPLING_TILE, **_LAUNCH_OPTIONS)

    def _launch_step(self, batch_index: int) -> None:
        trial, trial_count, row_count = self._first_trial, len(self.tables), sum(self._shape)
        example_count = max(1, _WARP_ITEMS // trial.slot_count)
        accumulate_gradients[cdiv(self._max_batch_size, example_count), trial_count](
            self._arrays,
            self._state,
            self._samples,
            batch_index,
            self._scale,
            differentiate_loss=LOSS_GRADIENTS[trial.loss],
            FIRST_VIOLATOR=len(trial.draw_weights) > 0,
            EXAMPLES=example_count,
            SLOTS=trial.slot_count,
            WORDS=_WARP_WORDS,
            # As few warps as possible: Triton exchanges tiles between warps in shared memory.
            num_warps=cdiv(trial.slot_count, _WARP_ITEMS),
            **_LAUNCH_OPTIONS,
        )
        apply_gradients[cdiv(row_count, _UPDATE_TILE["ROWS"]), trial_count](
            self._arrays,
            self._state,
            self._shape[0],
            row_count,
            self._scale,
            **_UPDATE_TILE,
            **_LAUNCH_OPTIONS,
        )

    def _upload_trials(
        self, trials: Sequence[TrialSettings], batch_sizes: NDArray[Any], strides: NDArray[Any]
    ) -> _TrialArrays:
        def upload_field(name: str, dtype: torch.dtype = torch.int32) -> Tensor:
            return self._upload_array([getattr(trial, name) for trial in trials], dtype)

        def upload_offsets(sizes: ArrayLike) -> Tensor:
            return self._upload_array(np.cumsum(sizes) - np.asarray(sizes), torch.int64)

        penalties = np.zeros((len(trials), 1 + trials[0].slot_count))
        for row, trial in zip(penalties, trials, strict=True):
            row[: len(trial.penalties)] = trial.penalties
        draw_weights = [trial.draw_weights for trial in trials]
        return _TrialArrays(
            learning_rate=self._upload_array(np.zeros(len(trials)), torch.float32),
            diverged=self._upload_array(np.zeros(len(trials))),
            seed=upload_field("seed", torch.int64),
            batch_size=self._upload_array(batch_sizes),
            max_step=upload_field("max_step", torch.float32),
            loss_setting=upload_field("loss_setting", torch.float32),
            positive_count=upload_field("positive_count"),
            negative_count=upload_field("negative_count"),
            penalties=self._upload_array(penalties, torch.float32),
            pool=upload_field("pool"),
            draw_weights=self._upload_array(np.concatenate(draw_weights), torch.float32),
            draw_weight_offset=upload_offsets([len(weights) for weights in draw_weights]),
            bias_column=upload_field("bias_column"),
            normalize=upload_field("normalize"),
            word_count=self._upload_array([trial.table.shape[1] // 2 for trial in trials]),
            word_offset=upload_offsets([trial.table.size // 2 for trial in trials]),
            row_offset=upload_offsets([len(trial.table) for trial in trials]),
            sample_offset=upload_offsets(strides * self._graph_batch_count),
            sample_stride=self._upload_array(strides, torch.int64),
        )

    def _upload_array(self, values: ArrayLike, dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.tensor(np.asarray(values), dtype=dtype, device=self._device)
