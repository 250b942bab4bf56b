"""The batches of a `SequenceRanker`, and the losses of next-item prediction."""

from collections.abc import Iterator
from math import ceil, e, inf, log2
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import csr_array
from torch import Tensor
from torch.nn.functional import softplus

from rankbench.runtime.threads import split_into_blocks

_CPU_BLOCK_LOGITS, _GPU_BLOCK_LOGITS = 1 << 20, 1 << 27
_LOOKAHEAD_EVENTS = 2


class SequenceBatch(NamedTuple):
    """Rows of consecutive events, without padding. A row can hold sequences of several users.

    All batches of one fit have the same shapes.

    Attributes
    ----------
    items, targets : Tensor of shape (rows, length)
        The item of each event, and the item of the user's next event.
    positions : Tensor of shape (rows, length)
        The number of earlier events of the same sequence in the row. A sequence starts at each 0.
    users : Tensor of shape (rows, length)
    candidates : Tensor of shape (candidate_count,)
        Distinct items, which all events of the batch share as negatives.
    is_negative : bool Tensor of shape (rows, length, candidate_count)
        False where the candidate is the target or, with `exclude_history`, an earlier item of
        the user, also one before the start of the row.
    candidate_weights : Tensor of shape (candidate_count,)
        Importance weights: a candidate's probability under uniform draws, divided by its actual
        one. A weighted sum has the expected value of the plain sum over uniform candidates,
        or with `correction`, of the sum over all items.
    """

    items: Tensor
    targets: Tensor
    positions: Tensor
    users: Tensor
    candidates: Tensor
    is_negative: Tensor
    candidate_weights: Tensor


class SequenceBatches:
    """Each iteration is an epoch, in which every event but a user's first is a target.

    The users' sequences are concatenated in random order and cut into rows, so a long sequence is
    cut at other events in each epoch. The first events are repeated to fill the last rows.

    Parameters
    ----------
    items : array of shape (event_count,)
    indptr : array of shape (user_count + 1,)
        The items of user u are `items[indptr[u]:indptr[u + 1]]`, in order.
    item_count, max_length, batch_size, candidate_count : int
        `batch_size` is the maximum number of events in a batch, but a batch has at least one row.
    exponent : float
        Candidates are drawn in proportion to this power of 1 + their number of events.
    correction : bool
        Whether the weights estimate a sum over all items, and not over `candidate_count` of them.
    exclude_history : bool
        Whether the user's earlier items are excluded from the negatives.
    """

    def __init__(
        self,
        items: NDArray[np.int32],
        indptr: NDArray[np.int32],
        item_count: int,
        device: torch.device,
        *,
        max_length: int,
        batch_size: int,
        candidate_count: int,
        exponent: float,
        correction: bool,
        exclude_history: bool,
    ) -> None:
        self._items, self._indptr, self._device = items, indptr, device
        self._item_count, self._candidate_count = item_count, min(candidate_count, item_count)
        popularity = (np.bincount(items, minlength=item_count) + 1.0) ** exponent
        self._probabilities = _compute_inclusion_probabilities(popularity, self._candidate_count)
        scale = 1 if correction else self._candidate_count / item_count
        self._weights = (scale / self._probabilities).astype(np.float32)
        self._target_counts = (np.diff(indptr) - 1).clip(min=0)
        target_count = int(self._target_counts.sum())
        length = min(max_length, target_count)
        row_count = ceil(target_count / length)
        batch_count = ceil(row_count / max(batch_size // length, 1))
        self._shape = batch_count, ceil(row_count / batch_count), length
        self._users = np.arange(len(indptr) - 1, dtype=np.int32).repeat(np.diff(indptr))
        self._first_events = self._find_first_events() if exclude_history else None
        self._rng = np.random.default_rng(int(torch.randint(1 << 62, ())))

    def __len__(self) -> int:
        return self._shape[0]

    def __iter__(self) -> Iterator[SequenceBatch]:
        columns = np.arange(self._shape[2])
        for events in self._shuffle_events():
            users = self._users[events]
            positions = np.minimum(events - self._indptr[users], columns)
            fields = [self._items[events], self._items[events + 1], positions, users]
            fields.append((positions == 0).cumsum().reshape(events.shape) - 1)
            *tensors, sequences = self._copy_to_device(np.stack(fields))
            drawn = self._draw_candidates()
            candidates = self._copy_to_device(drawn)
            if self._first_events is None:
                is_negative = candidates != tensors[1][..., None]
            else:
                starts = events[positions == 0]
                counts = self._copy_to_device(self._count_negative_positions(starts, drawn))
                is_negative = torch.embedding(counts, sequences) > tensors[2].short()[..., None]
            weights = self._copy_to_device(self._weights[drawn])
            yield SequenceBatch(*tensors, candidates, is_negative, weights)  # type: ignore[call-arg]

    def _draw_candidates(self) -> NDArray[np.int64]:
        """Return a systematic sample, which has distinct items with the exact probabilities."""
        # In a fixed order, an item would be drawn with nearly the same other items each time.
        items = self._rng.permutation(self._item_count)
        points = np.arange(self._candidate_count) + self._rng.random()
        return items[self._probabilities[items[:-1]].cumsum().searchsorted(points)]

    def _shuffle_events(self) -> NDArray[np.int64]:
        """Return the indices of an epoch's input events, with shape (batches, rows, length)."""
        users = self._rng.permutation(len(self._target_counts))
        counts = self._target_counts[users]
        offsets = (self._indptr[users] - (counts.cumsum() - counts)).repeat(counts)
        batch_count, row_count, length = self._shape
        rows = np.resize(offsets + np.arange(len(offsets)), (batch_count * row_count, length))
        return rows[self._rng.permutation(len(rows))].reshape(self._shape)

    def _find_first_events(self) -> csr_array:
        """Return a (users, items) matrix with 1 + the index of each pair's first event."""
        keys = self._users.astype(np.int64) * self._item_count + self._items
        events = np.unique(keys, return_index=True)[1].astype(np.int32)
        shape = len(self._target_counts), self._item_count
        return csr_array((events + 1, (self._users[events], self._items[events])), shape)

    def _count_negative_positions(
        self, starts: NDArray[np.int64], candidates: NDArray[np.int64]
    ) -> NDArray[np.int16]:
        """Return for how many positions of each sequence a candidate has not yet been a target."""
        assert self._first_events is not None
        seen, length = self._first_events[self._users[starts]][:, candidates], self._shape[2]
        sequences = np.arange(len(starts)).repeat(np.diff(seen.indptr))
        counts = np.full(seen.shape, length, np.int16)
        counts[sequences, seen.indices] = (seen.data - 2 - starts[sequences]).clip(0, length)
        return counts

    def _copy_to_device(self, array: NDArray[Any]) -> Tensor:
        """Copy to the device. From pinned memory, the host does not wait for queued kernels."""
        tensor = torch.from_numpy(array)
        is_gpu = self._device.type == "cuda"
        return tensor.pin_memory().to(self._device, non_blocking=True) if is_gpu else tensor


def _compute_inclusion_probabilities(
    weights: NDArray[np.float64], count: int
) -> NDArray[np.float64]:
    """Return min(1, scale * weights), with the scale at which the sum is `count`."""
    descending = np.sort(weights)[::-1]
    # If the n largest are capped at 1, the others share count - n.
    scales = (count - np.arange(count)) / descending[::-1].cumsum()[::-1][:count]
    return np.minimum(scales.max() * weights, 1)


def compute_next_item_loss(
    queries: Tensor,
    item_embeddings: Tensor,
    batch: SequenceBatch,
    kind: str = "softmax",
    lookahead_weight: float = 0,
) -> Tensor:
    """Compute the mean loss of a batch's targets, whose scores are dot products.

    Parameters
    ----------
    queries : Tensor of shape (rows, length, dimension)
        The representation of each event's sequence, up to and including the event.
    item_embeddings : Tensor of shape (item_count, dimension)
    batch : SequenceBatch
    kind : {"softmax", "bpr", "binary"}
        With the target's score p and the negatives' scores n, the loss is ln(1 + Σ exp(n - p)),
        the mean of -ln σ(p - n), or -ln σ(p) plus the mean of -ln σ(-n). The sums and means
        use `batch.candidate_weights`, so they estimate those over uniform negatives.
    lookahead_weight : float
        p is the weighted mean score of the next three items of the sequence in the row, with the
        weights 1, `lookahead_weight` and its square.
    """
    if kind not in ("softmax", "bpr", "binary"):
        raise ValueError(f"kind must be 'softmax', 'bpr' or 'binary', not {kind!r}.")
    queries, is_negative = queries.flatten(0, 1), batch.is_negative.flatten(0, 1)
    indices = torch.cat([batch.targets.flatten(), batch.candidates])
    targets, candidates = torch.embedding(item_embeddings, indices).tensor_split([len(queries)])
    if lookahead_weight:
        targets = _average_next_targets(targets, batch.positions.flatten(), lookahead_weight)
    positive = (queries * targets).sum(dim=1)
    weights = batch.candidate_weights.to(queries.dtype)
    if kind == "softmax":
        return _SoftmaxLoss.apply(positive, queries, candidates, is_negative, weights)  # type: ignore[no-any-return]
    mask = is_negative.view(torch.uint8).to(queries.dtype)
    scores = queries @ candidates.T
    terms = softplus(scores - positive[:, None] if kind == "bpr" else scores)
    losses = (terms * mask) @ weights / (mask @ weights).clamp(min=1e-12)
    return (losses if kind == "bpr" else losses + softplus(-positive)).mean()


def _average_next_targets(targets: Tensor, positions: Tensor, decay: float) -> Tensor:
    """Average each of the (events, dimension) `targets` with the next ones of its sequence."""
    sums, weight_sums = targets, torch.ones_like(targets[:, :1])
    for lag in range(1, _LOOKAHEAD_EVENTS + 1):
        weights = decay**lag * (positions.roll(-lag) == positions + lag)[:, None].to(targets.dtype)
        sums, weight_sums = sums.addcmul(weights, targets.roll(-lag, 0)), weight_sums + weights
    return sums / weight_sums


class _SoftmaxLoss(torch.autograd.Function):
    """Computes the gradients with the loss, so one block of logits exists at a time."""

    @staticmethod
    def forward(
        ctx: Any,
        positive: Tensor,
        queries: Tensor,
        candidates: Tensor,
        is_negative: Tensor,
        weights: Tensor,
    ) -> Tensor:
        losses, query_gradients = torch.empty_like(positive), torch.empty_like(queries)
        candidate_gradients = torch.zeros_like(candidates)
        block_logits = _CPU_BLOCK_LOGITS if queries.is_cpu else _GPU_BLOCK_LOGITS
        # exp2 is twice as fast as exp on a CPU, so the logits are in base 2.
        scaled_candidates, scaled_positive = candidates * log2(e), positive[:, None] * log2(e)
        weighted_candidates = candidates * weights[:, None]
        masked = queries.new_full((), -inf)
        for rows in split_into_blocks(len(queries), max(block_logits // len(candidates), 64)):
            logits = queries[rows] @ scaled_candidates.T
            torch.where(is_negative[rows], logits, masked, out=logits)
            shifts = logits.amax(dim=1, keepdim=True).maximum(scaled_positive[rows])
            margins, exponentials = scaled_positive[rows] - shifts, logits.sub_(shifts).exp2_()
            sums = (exponentials @ weights)[:, None] + margins.exp2()
            losses[rows] = (sums.log() - margins / log2(e))[:, 0]
            torch.div(exponentials @ weighted_candidates, sums, out=query_gradients[rows])
            candidate_gradients.addmm_(exponentials.T, queries[rows] / sums)
        ctx.gradients = (-losses).expm1(), query_gradients, candidate_gradients * weights[:, None]
        return losses.mean()

    @staticmethod
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor | None, ...]:
        scale = output_gradient / len(ctx.gradients[0])
        return *(gradient * scale for gradient in ctx.gradients), None, None
