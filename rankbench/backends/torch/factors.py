"""Train a factor table with Torch, on a sampled loss or on the softmax over all items."""

from collections.abc import Iterator

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor
from torch.nn.functional import normalize

from rankbench.backends.numba.sgd.batch import FactorTable
from rankbench.backends.numba.sgd.minibatch_kernels import MAX_ROW_OCCURRENCES
from rankbench.backends.numba.sgd.samplers import SamplingKernel
from rankbench.backends.numba.sgd.selector import SelectorKernel
from rankbench.backends.numba.sgd.shared_softmax import SoftmaxObjective
from rankbench.backends.numba.simd import Floats
from rankbench.backends.torch.adam import LazyAdam
from rankbench.backends.torch.loss_trainer import LossDifferentiator
from rankbench.backends.torch.losses import compute_log_likelihood
from rankbench.backends.torch.sampling import PairSampler, create_proposal
from rankbench.backends.torch.training import TorchTrainer
from rankbench.runtime.threads import split_into_blocks

_MAX_BATCH_FLOATS = {"cpu": 1 << 21, "cuda": 1 << 27}
_NEGATIVES_PER_DRAW = 1 << 18
_MAX_SOFTMAX_USERS, _MAX_SOFTMAX_SCORES, _MIN_SOFTMAX_BATCHES = 256, 1 << 25, 16


class _TableTrainer[Batch](TorchTrainer[Batch]):
    """Trains a factor table on a device, and updates `table.values` after each epoch."""

    def __init__(self, table: FactorTable, device: torch.device) -> None:
        self._host_values, self._bias_column = torch.from_numpy(table.values), table.bias_column
        self._values = self._host_values.to(device)

    def train_epoch(self, learning_rate: float) -> float:
        mean_loss = super().train_epoch(learning_rate)
        if self._values is not self._host_values:
            self._host_values.copy_(self._values)
        return mean_loss


class FactorTrainer(_TableTrainer[Tensor]):
    """Minimizes the objective of the Numba engine in batches, with Torch operations for a GPU.

    Parameters
    ----------
    matrix : csr_array of shape (users, items)
        The training pairs.
    table
        The model, with one positive in an example. It is updated in place.
    sampler
        The proposal and the selection of the negatives.
    differentiator
        The loss.
    penalties : ndarray of shape (slots,)
        The L2 penalty on each row of an example. It is not part of the reported loss.
    use_adam
        Whether to use lazy Adam instead of SGD.
    batch_size
        The number of examples whose gradients are summed, or None to derive it from `matrix`.
    device
        Where to train.
    """

    def __init__(
        self,
        matrix: csr_array,
        table: FactorTable,
        *,
        sampler: SamplingKernel,
        differentiator: LossDifferentiator,
        penalties: Floats,
        use_adam: bool,
        batch_size: int | None,
        device: torch.device,
    ) -> None:
        self._user_count, self._negative_count = matrix.shape[0], table.slot_count - 2
        self._sampler, self._draw_count = sampler, self._negative_count * sampler.pool
        self._batch_size = batch_size or choose_batch_size(matrix, table, sampler, device)
        super().__init__(table, device)
        self._differentiator = differentiator
        self._pairs = PairSampler(matrix, device)
        self._penalties = torch.tensor(penalties, device=device)
        self._adam = LazyAdam(self._values) if use_adam else None
        self._row_buffer, self._user_buffer = (self._values.new_empty(0) for _ in range(2))

    def iterate_batches(self) -> Iterator[Tensor]:
        """Yield (slots, examples) row indices of the table: users, positives, then negatives."""
        user_count, batch_size, draw_count = self._user_count, self._batch_size, self._draw_count
        factors = self._values[:user_count], self._values[user_count:]
        proposal = create_proposal(self._sampler, *factors)
        block_size = batch_size * max(1, _NEGATIVES_PER_DRAW // (batch_size * draw_count))
        for block in split_into_blocks(self._pairs.pair_count, block_size):
            users, positives = self._pairs.draw_positives(block.stop - block.start)
            negatives, is_valid = self._pairs.draw_negatives(users, draw_count, proposal)
            examples = torch.vstack([users, positives, negatives.T])
            examples[1:] += user_count
            examples = examples if is_valid.all() else examples[:, is_valid]
            for columns in split_into_blocks(examples.shape[1], batch_size):
                batch = examples[:, columns]
                yield self._select_negatives(batch) if self._sampler.pool > 1 else batch

    def train_batch(self, batch: Tensor, learning_rate: float) -> tuple[Tensor, int]:
        updates = self._row_buffer.resize_(*batch.shape, self._values.shape[1])
        user_update, *items = updates
        user = self._user_buffer.resize_(user_update.shape)
        for rows, vectors in zip(batch, [user, *items], strict=True):
            torch.index_select(self._values, 0, rows, out=vectors)
        scores = torch.stack([torch.mul(item, user, out=user_update).sum(dim=1) for item in items])
        # Autograd differentiates only the loss. The dot products are differentiated in place below.
        example_loss, direct_gradients = self._differentiator.loss, updates[:0]
        if example_loss.requests:
            ids = torch.cat([batch[:1], batch[1:] - self._user_count])
            vectors = self._values[batch] if example_loss.vector_requests else direct_gradients
            example_loss.set_examples(ids, vectors)
            direct_gradients = torch.zeros_like(vectors)
        loss, positive, negatives = self._differentiator.compute_gradients(
            scores[0], scores[1:].T, direct_gradients, learning_rate
        )
        scale = 1 if self._adam else -learning_rate
        gradients = scale * torch.vstack([positive, negatives.T])[:, :, None]
        penalties = scale * self._penalties
        torch.mul(user, penalties[0], out=user_update)
        for item, gradient, penalty in zip(items, gradients, penalties[1:], strict=True):
            user_update.addcmul_(gradient, item)
            item.mul_(penalty).addcmul_(gradient, user)
        if example_loss.vector_requests:
            updates.add_(direct_gradients, alpha=scale)
        if self._bias_column >= 0:
            user_update[:, self._bias_column] = 0
        rows, updates = batch.flatten(), updates.flatten(0, 1)
        if self._adam:
            rows, directions = self._adam.compute_directions(rows, updates)
            updates = directions.mul_(-learning_rate)
        self._values.index_add_(0, rows, updates)
        # Adding 0 × the scores makes a bounded loss NaN when the scores have diverged.
        return loss + 0 * scores.sum(), batch.shape[1]

    def _select_negatives(self, batch: Tensor) -> Tensor:
        """Replace each negative's `pool` candidates with the one that the sampler selects."""
        rows = torch.cat([batch[:1], batch[2:]])
        buffer = self._row_buffer.resize_(rows.numel(), self._values.shape[1])
        torch.index_select(self._values, 0, rows.flatten(), out=buffer)
        vectors, shape = buffer.view(*rows.shape, -1), (self._negative_count, -1, batch.shape[1])
        scores = vectors[1:].mul_(vectors[0]).sum(dim=2).view(shape)
        if isinstance(self._sampler, SelectorKernel):
            positive_scores = (vectors[0] * self._values[batch[1]]).sum(dim=1)
            indices = self._sampler.select_indices(
                positive_scores.repeat(self._negative_count).cpu().numpy(),
                scores.transpose(1, 2).flatten(0, 1).cpu().numpy(),
                seed=int(torch.randint(1 << 62, ())),
            )
            selected = batch.new_tensor(indices.astype(np.int64)).view(shape[0], 1, -1)
        else:
            selected = scores.max(dim=1, keepdim=True).indices
        return torch.cat([batch[:2], batch[2:].reshape(shape).gather(1, selected)[:, 0]])


def choose_batch_size(
    matrix: csr_array, table: FactorTable, sampler: SamplingKernel, device: torch.device
) -> int:
    """Return the default number of examples whose gradients are summed."""
    max_degree = max(np.bincount(matrix.indices).max(), np.diff(matrix.indptr).max())
    row_count = 2 + (table.slot_count - 2) * sampler.pool
    limit = _MAX_BATCH_FLOATS[device.type] // (row_count * table.width)
    return max(1, int(min(MAX_ROW_OCCURRENCES * matrix.nnz / max_degree, limit)))


def compute_full_softmax_loss(
    objective: SoftmaxObjective, users: Tensor, items: Tensor, pairs: csr_array
) -> Tensor:
    """Return the loss over all items and the penalties, summed over `pairs`.

    Parameters
    ----------
    users : Tensor of shape (batch, factors)
    items : Tensor of shape (items, factors)
    pairs : csr_array of shape (batch, items)
    """
    if objective.cosine:
        users, items = normalize(users), normalize(items)
    rows, positives = (
        torch.tensor(indices, device=users.device).long() for indices in pairs.tocoo().coords
    )
    logits = (users / objective.temperature) @ items.T
    penalty: Tensor = (
        objective.user_penalty * users.square().sum(1)[rows].sum()
        + objective.positive_penalty * items.square().sum(1)[positives].sum()
        + objective.negative_penalty * items.square().sum(1).mean() * len(rows)
    )
    return penalty / 2 - compute_log_likelihood(logits, rows, positives)


class FullSoftmaxTrainer(_TableTrainer[tuple[Tensor, csr_array]]):
    """Minimizes `objective` with lazy Adam, on batches of users that `rng` shuffles."""

    def __init__(
        self,
        matrix: csr_array,
        table: FactorTable,
        objective: SoftmaxObjective,
        rng: np.random.Generator,
        device: torch.device,
    ) -> None:
        super().__init__(table, device)
        self._matrix, self._objective, self._rng = matrix, objective, rng
        self._active_users = np.flatnonzero(np.diff(matrix.indptr))
        self._item_rows = torch.arange(matrix.shape[0], sum(matrix.shape), device=device)
        self._adam = LazyAdam(self._values)

    def iterate_batches(self) -> Iterator[tuple[Tensor, csr_array]]:
        """Yield user indices with their rows of the training matrix."""
        order = self._rng.permutation(self._active_users)
        limit = min(_MAX_SOFTMAX_USERS, _MAX_SOFTMAX_SCORES // len(self._item_rows))
        batch_size = max(1, min(limit, len(order) // _MIN_SOFTMAX_BATCHES))
        for block in split_into_blocks(len(order), batch_size):
            yield torch.tensor(order[block], device=self._values.device), self._matrix[order[block]]

    def train_batch(
        self, batch: tuple[Tensor, csr_array], learning_rate: float
    ) -> tuple[Tensor, int]:
        users, pairs = batch
        rows = torch.cat([users, self._item_rows])
        vectors = self._values[rows].requires_grad_()
        loss = compute_full_softmax_loss(
            self._objective, vectors[: len(users)], vectors[len(users) :], pairs
        )
        gradients = torch.autograd.grad(loss, vectors)[0]
        if self._bias_column >= 0:
            gradients[: len(users), self._bias_column] = 0
        unique_rows, directions = self._adam.compute_directions(rows, gradients)
        self._values.index_add_(0, unique_rows, directions, alpha=-learning_rate)
        if self._objective.cosine:
            self._values[rows] = normalize(self._values[rows])
        return loss, pairs.nnz
