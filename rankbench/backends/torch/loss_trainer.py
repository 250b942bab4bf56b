"""Differentiate a plugin's loss, which may have its own parameters or read ids and embeddings."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy

import numpy as np
import torch
from torch import Tensor, nn

from rankbench.backends.numba.sgd.batch import FactorTable
from rankbench.backends.numba.sgd.grid import RowIndices
from rankbench.backends.numba.simd import Floats
from rankbench.backends.torch.adam import DenseAdam
from rankbench.backends.torch.losses import GENERATOR_LOCK, wrap_as_sum
from rankbench.errors import RankerError

_FOLD_IN_FLOATS, _MAX_FOLD_IN_EXAMPLES = 1 << 18, 1024
_PROBE_SIZE = 16
_ID_SLOTS: dict[str, int | slice] = {"users": 0, "positive_items": 1, "negative_items": np.s_[2:]}
_VECTOR_SLOTS: dict[str, int | slice] = {
    "user_embeddings": 0,
    "positive_embeddings": 1,
    "negative_embeddings": np.s_[2:],
}
REQUEST_SLOTS = _ID_SLOTS | _VECTOR_SLOTS
"""The slots of an example for each parameter that a loss can have besides the scores."""


class ExampleLoss:
    """Calls a loss with the scores, and with the requested data of the current examples.

    Parameters
    ----------
    function : callable
        Takes the positive and the negative scores, and `requests` as keyword arguments.
    requests : collection of str
        Keys of `REQUEST_SLOTS`.
    factor_count : int
        The number of columns of an embedding that `function` receives.
    """

    def __init__(
        self, function: Callable[..., Tensor], requests: Collection[str] = (), factor_count: int = 0
    ) -> None:
        self._function, self.requests, self.factor_count = function, requests, factor_count
        self.vector_requests = [name for name in requests if name in _VECTOR_SLOTS]
        self.inputs: dict[str, Tensor] = {}

    def set_examples(self, ids: Tensor, vectors: Tensor) -> None:
        """Set `inputs` from (slots, examples) ids and (slots, examples, width) vectors."""
        for name in self.requests:
            source = ids if name in _ID_SLOTS else vectors[..., : self.factor_count]
            self.inputs[name] = source.transpose(0, 1)[:, REQUEST_SLOTS[name]]

    def __call__(self, positive: Tensor, negatives: Tensor) -> Tensor:
        inputs = dict(self.inputs)
        for name, value in inputs.items():
            if len(value) != len(positive):  # `wrap_as_sum` probes with 3 examples, and then twice
                inputs[name] = value[torch.arange(len(positive)) % 3 % len(value)]
        return self._function(positive, negatives, **inputs)


class LossDifferentiator:
    """Differentiates a loss with autograd, and trains its own parameters with Adam.

    Parameters
    ----------
    loss : ExampleLoss
        Returns the loss of each example, or their mean or sum.
    table : FactorTable
        The model, with one positive in an example.
    device : torch.device
    parameters : sequence of Tensor
        The trainable tensors of `loss`.
    rate_ratio : float
        The learning rate of `parameters` divided by that of the factors.
    """

    def __init__(
        self,
        loss: ExampleLoss,
        table: FactorTable,
        device: torch.device,
        parameters: Sequence[Tensor] = (),
        rate_ratio: float = 1.0,
    ) -> None:
        self.loss, self._parameters, self._rate_ratio = loss, parameters, rate_ratio
        ids = torch.zeros(table.slot_count, 1, dtype=torch.int64, device=device)
        vectors = torch.linspace(0.1, 1, table.slot_count * table.width, device=device)
        loss.set_examples(ids, vectors.view(table.slot_count, 1, table.width))
        with _freeze_parameters(parameters):  # so that any other trainable tensor is an error
            self._summed_loss = wrap_as_sum(loss, table.slot_count - 2, device)
        self._score_count = table.slot_count - 1
        self._optimizers = [DenseAdam(tensor.detach()) for tensor in parameters]

    def is_separable(self) -> bool:
        """Return whether the loss takes no embeddings, and treats each example on its own."""
        if self.loss.vector_requests:
            return False
        gradients = []
        for example_count in (_PROBE_SIZE, 3 * _PROBE_SIZE):
            # The first examples are the same in both calls.
            scores = torch.arange(example_count * self._score_count).view(example_count, -1).sin()
            scores = scores.T.contiguous().requires_grad_()
            total = self._summed_loss(scores[0], scores[1:].T) + 0 * scores.sum()
            gradients.append(torch.autograd.grad(total, scores)[0][:, :_PROBE_SIZE])
        return torch.allclose(gradients[0], gradients[1], rtol=1e-3, atol=1e-6)

    def compute_gradients(
        self, positive: Tensor, negatives: Tensor, vector_gradients: Tensor, learning_rate: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the summed loss and the gradients of the scores, and train the parameters.

        If the loss has requests, call its `set_examples` first.

        Parameters
        ----------
        positive : Tensor of shape (examples,)
        negatives : Tensor of shape (examples, negatives)
        vector_gradients : Tensor of shape (slots, examples or more, width)
            Receives the direct gradients of the requested embeddings. The rest is not written.
        learning_rate : float
            That of the factors.
        """
        names = self.loss.vector_requests
        leaves = [positive, negatives, *(self.loss.inputs[name] for name in names)]
        for leaf in leaves:
            leaf.requires_grad_()
        total = self._summed_loss(positive, negatives)
        gradients = torch.autograd.grad(total, [*leaves, *self._parameters], materialize_grads=True)
        for name, gradient in zip(names, gradients[2:], strict=False):
            out = vector_gradients.transpose(0, 1)[: len(positive), :, : self.loss.factor_count]
            out[:, REQUEST_SLOTS[name]] = gradient
        for optimizer, gradient in zip(self._optimizers, gradients[len(leaves) :], strict=True):
            optimizer.apply_gradient(gradient, learning_rate * self._rate_ratio)
        return total, gradients[0], gradients[1]


@contextmanager
def _freeze_parameters(parameters: Sequence[Tensor]) -> Iterator[None]:
    for parameter in parameters:
        parameter.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in parameters:
            parameter.requires_grad_(True)


def create_example_differentiator(
    loss: ExampleLoss, item_factors: Floats
) -> Callable[[RowIndices, Floats], Floats]:
    """Return the `differentiate_examples` of `fold_in_sampled`.

    `loss` is always called with one shape, so the result for a user does not depend on the number
    of examples. If it draws random numbers, they are the same in each call.
    """
    items = torch.tensor(item_factors)

    def compute_gradients(rows: RowIndices, users: Tensor, batch_size: int) -> Tensor:
        ids = torch.tensor(np.pad(rows, ((0, 0), (0, batch_size - rows.shape[1])), "edge")).long()
        embeddings, vectors = users[ids[0]].requires_grad_(), items[ids[1:]]
        loss.set_examples(ids, torch.cat([embeddings.detach()[None], vectors]))
        torch.default_generator.manual_seed(0)
        summed_loss = wrap_as_sum(loss, len(rows) - 2, torch.device("cpu"))
        loss.set_examples(ids, torch.cat([embeddings[None], vectors]))
        scores = (vectors * embeddings).sum(dim=2)
        total = summed_loss(scores[0], scores[1:].T) + 0 * scores.sum()
        return torch.autograd.grad(total, embeddings)[0][: rows.shape[1]]

    def differentiate_examples(rows: RowIndices, user_embeddings: Floats) -> Floats:
        users, result = torch.tensor(user_embeddings), np.zeros_like(user_embeddings)
        batch_size = max(_FOLD_IN_FLOATS // (len(rows) * items.shape[1]) // 64, 1) * 64
        batch_size = min(batch_size, _MAX_FOLD_IN_EXAMPLES)
        with seed_generator(), torch.enable_grad():
            for start in range(0, rows.shape[1], batch_size):
                batch = rows[:, start : start + batch_size]
                gradients = compute_gradients(batch, users, batch_size)
                if start == 0:
                    _check_independence(
                        gradients[0], compute_gradients(batch[:, :1], users, batch_size)[0]
                    )
                np.add.at(result, batch[0], gradients.numpy())
        return result

    return differentiate_examples


def _check_independence(in_batch: Tensor, alone: Tensor) -> None:
    if (in_batch - alone).norm() > 1e-3 * alone.norm() + 1e-6:
        raise RankerError(
            "New users cannot be scored, because the loss of an example depends on the other "
            "examples in its batch. Implement compute_user_factors."
        )


@contextmanager
def seed_generator() -> Iterator[None]:
    """Seed Torch's CPU generator with 0 for one thread, and restore it afterwards."""
    with GENERATOR_LOCK, torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        yield


def find_tensor_attributes(owner: object) -> dict[str, Tensor | nn.Module]:
    """Return the instance attributes of `owner` that are tensors or modules."""
    return {k: value for k, value in vars(owner).items() if isinstance(value, Tensor | nn.Module)}


def move_attributes(owner: object, device: torch.device | str) -> list[Tensor]:
    """Move the tensors and modules of `owner` to `device`, and return the trainable tensors."""
    tensors: list[Tensor] = []
    for value in find_tensor_attributes(owner).values():
        if isinstance(value, Tensor):
            value.data = value.data.to(device)
            tensors.append(value)
        else:
            tensors += value.to(device).parameters()
    return [tensor for tensor in dict.fromkeys(tensors) if tensor.requires_grad]


def export_attributes(owner: object) -> dict[str, np.ndarray]:
    """Return copies of the tensors of `owner`. That of a module has the key `module.tensor`."""
    tensors: dict[str, Tensor] = {}
    for name, value in find_tensor_attributes(owner).items():
        tensors |= (
            {name: value} if isinstance(value, Tensor) else value.state_dict(prefix=f"{name}.")
        )
    return {name: tensor.numpy(force=True).copy() for name, tensor in tensors.items()}


def import_attributes(owner: object, arrays: Mapping[str, np.ndarray]) -> None:
    """Replace the tensors and modules of `owner` with constant CPU copies that hold `arrays`."""
    for name, value in find_tensor_attributes(owner).items():
        if isinstance(value, nn.Module):
            module = vars(owner)[name] = deepcopy(value).cpu().eval().requires_grad_(False)
            keys = module.state_dict()
            module.load_state_dict({key: torch.tensor(arrays[f"{name}.{key}"]) for key in keys})
    vars(owner).update(
        {name: torch.tensor(array) for name, array in arrays.items() if "." not in name}
    )
