"""The base class of plugins that train BPR's model with another loss."""

import inspect
import sys
from abc import abstractmethod
from collections.abc import Mapping
from copy import copy
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from pydantic import PositiveFloat

from rankbench.backends.numba.sgd.batch import FactorTable
from rankbench.base.context import Context
from rankbench.base.parameters import param
from rankbench.base.ranker import get_fitted_attributes, validate_state
from rankbench.data.interactions import Interactions
from rankbench.errors import RankerError, suggest_name
from rankbench.rankers.pairwise.bpr import BPR

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from rankbench.backends.torch.loss_trainer import LossDifferentiator

_TENSOR_PREFIX, _MODULES_KEY = "loss.", "loss_modules"


class LossRanker(BPR):
    """BPR's model, samplers, parameters and search ranges, with a custom loss."""

    paper = ""

    optimizer: Literal["sgd", "adam"] = param(
        "sgd", doc="Update rule. adam updates the moments of the sampled rows only."
    )
    backend: Literal["torch"] = param("torch", doc="Always torch, which differentiates the loss.")
    loss_learning_rate: PositiveFloat = param(
        0.01, doc="Adam's first learning rate for the trainable tensors of the loss, if it has any."
    )

    @abstractmethod
    def loss(self, positive: Tensor, negatives: Tensor) -> Tensor:
        """Compute the loss from the scores. The L2 penalties are added by the trainer.

        An override can add any of the other parameters below, by name and without a default.

        Parameters
        ----------
        positive : Tensor of shape (batch,)
            The score of each example's positive item.
        negatives : Tensor of shape (batch, N)
            The scores of each example's N negative items.
        users, positive_items : int64 Tensor of shape (batch,)
            Row and column indices of `train.matrix`. With `users`, new users cannot be scored.
        negative_items : int64 Tensor of shape (batch, N)
        user_embeddings, positive_embeddings : Tensor of shape (batch, factors)
            The gradient of the loss flows through them, as it does through the scores.
        negative_embeddings : Tensor of shape (batch, N, factors)

        Returns
        -------
        Tensor
            The loss of each example, or their mean or sum.
        """

    def initialize_loss(self, train: Interactions) -> None:
        """Create the tensors and modules that `loss` uses, as attributes. Optional.

        It is called at the start of each fit, with Torch's generator seeded. The attributes are
        moved to the device and saved with the model. Those with `requires_grad`, such as an
        `nn.Parameter` or the weights of an `nn.Module`, are trained together with the factors.
        """

    def fit(self, train: Interactions, context: Context) -> None:
        from rankbench.backends.torch.loss_trainer import move_attributes

        vars(self).pop("_restored_state", None)
        super().fit(train, context)
        move_attributes(self, "cpu")

    def _create_differentiator(
        self, train: Interactions, table: FactorTable, device: torch.device
    ) -> LossDifferentiator:
        from rankbench.backends.torch import loss_trainer

        self.initialize_loss(train)
        return loss_trainer.LossDifferentiator(
            loss_trainer.ExampleLoss(self.loss, self._find_requests(), self.factors),
            table,
            device,
            parameters=loss_trainer.move_attributes(self, device),
            rate_ratio=self.loss_learning_rate / self.learning_rate,
        )

    def _find_requests(self) -> list[str]:
        """Return the required parameters of `loss` that follow the two scores."""
        from rankbench.backends.torch.loss_trainer import REQUEST_SLOTS

        names = [
            parameter.name
            for parameter in list(inspect.signature(self.loss).parameters.values())[2:]
            if parameter.default is parameter.empty
            and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        ]
        for name in names:
            if name not in REQUEST_SLOTS:
                raise RankerError(
                    f"{type(self).__name__}.loss has the unknown parameter {name!r}. "
                    f"{suggest_name(name, REQUEST_SLOTS)}"
                )
        return names

    def describe_history_limitation(self) -> str:
        if "users" in inspect.signature(self.loss).parameters:
            return f"The loss of {type(self).__name__} takes users, and a new user has no index."
        return super().describe_history_limitation()

    def _get_fold_in_callbacks(self, histories: Interactions) -> dict[str, Any]:
        from rankbench.backends.torch import loss_trainer

        # A copy with constant tensors, since fold-in can run concurrently, or between two epochs.
        frozen, state = copy(self), self._get_loss_state()
        if not vars(frozen).keys() >= set(state.pop(_MODULES_KEY, ())):
            attributes = dict(vars(frozen))
            with loss_trainer.seed_generator():
                frozen.initialize_loss(histories)  # only to recreate the modules of a loaded model
            vars(frozen).update(attributes)
        arrays = {key.removeprefix(_TENSOR_PREFIX): array for key, array in state.items()}
        loss_trainer.import_attributes(frozen, arrays)
        if not (requests := self._find_requests()):
            return BPR._get_fold_in_callbacks(frozen, histories)
        loss = loss_trainer.ExampleLoss(frozen.loss, requests, self.factors)
        callback = loss_trainer.create_example_differentiator(loss, self.item_factors)
        return {"differentiate_examples": callback}

    def get_state(self) -> dict[str, Any]:
        state = get_fitted_attributes(self, "_restored_state", *self._find_tensors())
        return validate_state(self, state | self._get_loss_state())

    def set_state(self, state: Mapping[str, Any]) -> None:
        # The tensors stay arrays until fold-in, so that a saved model scores without Torch.
        keys = {key for key in state if key.startswith(_TENSOR_PREFIX) or key == _MODULES_KEY}
        self._restored_state = {key: state[key] for key in keys}
        super().set_state({key: value for key, value in state.items() if key not in keys})

    def _find_tensors(self) -> dict[str, Any]:
        if not sys.modules.get("torch"):  # without its import, no tensor exists
            return {}
        from rankbench.backends.torch.loss_trainer import find_tensor_attributes

        return find_tensor_attributes(self)

    def _get_loss_state(self) -> dict[str, Any]:
        """Return the tensors as arrays, and the names of the modules."""
        if "_restored_state" in vars(self) or not (attributes := self._find_tensors()):
            return dict(vars(self).get("_restored_state", {}))
        from rankbench.backends.torch.loss_trainer import export_attributes

        arrays: dict[str, np.ndarray] = export_attributes(self)
        state: dict[str, Any] = {_TENSOR_PREFIX + name: array for name, array in arrays.items()}
        return state | {_MODULES_KEY: [name for name in attributes if name not in arrays]}
