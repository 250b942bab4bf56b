"""The base class of rankers that are written as a Torch module. It imports without Torch."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from math import ceil
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np
from pydantic import PositiveInt
from scipy.sparse import csr_array

from rankbench.base.context import Context
from rankbench.base.device import DEVICE_DOC, Device, DeviceRanker, is_overridden
from rankbench.base.gradient import GradientRanker, require_negatives
from rankbench.base.overrides import is_built_in, is_overridden_below
from rankbench.base.parameters import param
from rankbench.base.ranker import FactorRanker, ScoreMatrix, UserIndices
from rankbench.data.features.features import Features
from rankbench.data.interactions import Interactions
from rankbench.errors import RankerError, StateError
from rankbench.runtime.memory import require_memory

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from rankbench.backends.torch.graph import NormalizedGraph
    from rankbench.backends.torch.training import ModuleTrainer

_STEPS_PER_EPOCH = 16  # a step may update all weights, so a fixed batch size takes quadratic time
_COPIES_PER_WEIGHT = 5  # the weight, its gradient, a partial gradient and Adam's two moments
_BYTES_PER_PAIR = 100  # the training pairs as tensors, and the sampler's buffers
_FEATURE_FIELDS = ("item_features", "user_features")
_MODEL_METHODS = ("build_module", "compute_loss", "compute_embeddings", "compute_arrays")


class TorchRanker(DeviceRanker, GradientRanker, FactorRanker):
    """A ranker that is a Torch module and a loss, trained with AdamW.

    A subclass sets `family`, and implements `build_module`, `compute_loss`, and either
    `compute_embeddings` or `compute_scores`. Torch's generator is seeded from the context.

    Attributes
    ----------
    module : torch.nn.Module
        The result of `build_module`, on the device.
    train : Interactions
    graph : NormalizedGraph
        The user-item graph of `train`, which is built on first use.
    epoch : int
        The index of the current epoch.
    """

    batch_unit: ClassVar[Literal["pair", "user"]] = "pair"
    """Whether `compute_loss` gets a `PairBatch` or a `UserBatch`."""
    # Constants, unless a subclass declares them as parameters.
    negatives = 1
    weight_decay = 0.0

    epochs = param(50, low=20, high=200, log=True)
    learning_rate = param(
        0.02, low=0.002, high=0.2, log=True, doc="Adam's learning rate in the first epoch."
    )
    batch_size: PositiveInt | None = param(
        None, doc="Number of examples in one step. The default depends on the size of the data."
    )
    device: Device = param("auto", doc=DEVICE_DOC)

    if TYPE_CHECKING:  # at run time, an annotation would declare a parameter
        module: Any
        _graph: NormalizedGraph | None
        item_messages: ScoreMatrix

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # The evaluator's kernels apply only while `score` is that of FactorRanker.
        if cls.compute_scores is not TorchRanker.compute_scores and cls.score is FactorRanker.score:
            cls.score = TorchRanker._score_with_module  # type: ignore[method-assign,assignment]
            cls.thread_safe = vars(cls).get("thread_safe", False)

    @abstractmethod
    def build_module(self, train: Interactions) -> torch.nn.Module:
        """Return an untrained module with all trainable parameters. It is moved to the device."""

    @abstractmethod
    def compute_loss(self, batch: Any) -> Tensor:
        """Return the mean loss of the examples in a `PairBatch` or a `UserBatch`, as a scalar."""

    def compute_embeddings(self) -> tuple[Tensor, Tensor]:
        """Return user and item vectors whose dot products are the scores.

        Returns
        -------
        users : Tensor of shape (user_count, dimension)
        items : Tensor of shape (item_count, dimension)
        """
        raise RankerError(f"{type(self).__name__} needs compute_embeddings or compute_scores.")

    def compute_scores(self, users: Tensor) -> Tensor:
        """Return the (len(users), item_count) scores of user indices, if they are no dot products.

        A saved model then needs Torch, and holds the training pairs to call `build_module`.
        """
        raise NotImplementedError

    def compute_item_messages(self) -> Tensor | None:
        """Return an (item_count, dimension) tensor to fold in users. Optional.

        A new user's vector is the sum over their items, divided by the square root of their number.
        """
        return None

    def compute_arrays(self) -> dict[str, Tensor]:
        """Return the tensors that scoring needs. Override it to keep more than the embeddings.

        After each epoch, each becomes an attribute as a NumPy array. They are the saved state.
        """
        arrays = dict(zip(("user_factors", "item_factors"), self.compute_embeddings(), strict=True))
        if (messages := self.compute_item_messages()) is not None:
            arrays["item_messages"] = messages
        return arrays

    def get_hidden_matrices(self) -> list[Tensor]:
        """Return the weight matrices of hidden layers that Muon updates instead of AdamW."""
        return []

    def choose_batch_size(self, train: Interactions) -> int:
        """Return the batch size that is used if `batch_size` is None."""
        example_count = len(train if self.batch_unit == "pair" else train.user_ids)
        return ceil(example_count / _STEPS_PER_EPOCH)

    def resolve_batch_size(self, train: Interactions) -> int:
        """Return the given or the default batch size, limited by the size of the data."""
        return min(self.batch_size or self.choose_batch_size(train), len(train))

    def estimate_float_counts(self, user_count: int, item_count: int) -> tuple[int, int]:
        """Return the approximate number of weights, and of activations for each example.

        `fit` refuses a model that does not fit in memory. The default assumes `factors` a node.
        """
        factors = self.params.get("factors")
        return (user_count + item_count) * (factors if isinstance(factors, int) else 0), 0

    @property
    def graph(self) -> NormalizedGraph:
        from rankbench.backends.torch.graph import NormalizedGraph

        if self._graph is None:
            self._graph = NormalizedGraph(self.train.matrix, self._torch_device)
        return self._graph

    def requires(self) -> tuple[str, ...]:
        return ("torch",)

    def fit(self, train: Interactions, context: Context) -> None:
        batch_size = self.resolve_batch_size(train)
        weight_count, activation_count = self.estimate_float_counts(*train.matrix.shape)
        float_count = _COPIES_PER_WEIGHT * weight_count + batch_size * activation_count
        require_memory(
            4 * float_count + _BYTES_PER_PAIR * len(train),
            f"A network of {weight_count:,} weights with batch_size={batch_size:,}",
            "Reduce factors, the other size parameters or batch_size.",
        )
        from rankbench.backends.torch.device import configure_torch

        with configure_torch(self.device, context.rng, context.threads) as device:
            self.initialize(train, device)
            trainer = self.create_trainer(batch_size)
            for epoch, learning_rate in self.iterate_learning_rates(context):
                self.epoch = epoch
                self.module.train()
                self.log_epoch_loss(trainer.train_epoch(learning_rate), epoch, context)
                self.update_arrays()
        self._graph = None  # frees the device's memory for evaluation

    def initialize(self, train: Interactions, device: torch.device) -> None:
        """Build the untrained module. `fit` calls it; a test may, to call `compute_loss`."""
        import torch

        self.train, self._torch_device, self.epoch = train, device, 0
        self._graph = None
        if not isinstance(module := self.build_module(train), torch.nn.Module):
            raise RankerError(
                f"build_module must return an nn.Module, not {type(module).__name__}."
            )
        self.module = module.to(device)

    def create_batches(self, batch_size: int) -> Iterable[Any]:
        """Return an iterable that yields the batches of one epoch each time it is iterated."""
        from rankbench.backends.torch.batches import PairBatches, UserBatches

        if self.batch_unit == "user":
            return UserBatches(self.train.matrix, self._torch_device, batch_size)
        require_negatives(self.train)
        return PairBatches(self.train.matrix, self._torch_device, batch_size, self.negatives)

    def create_trainer(self, batch_size: int) -> ModuleTrainer:
        """Return the optimiser loop of one fit."""
        from rankbench.backends.torch.training import ModuleTrainer

        arguments = self.create_batches(batch_size), self.compute_loss, self.weight_decay
        return ModuleTrainer(self.module, *arguments, hidden_matrices=self.get_hidden_matrices())

    def restore_module(self, train: Interactions, state: Mapping[str, Any]) -> None:
        """Build the module on the CPU, and load each weight from `state["module.NAME"]`."""
        import torch

        with torch.random.fork_rng([]):
            self.initialize(train, torch.device("cpu"))
        names = self.module.state_dict()
        self.module.load_state_dict({name: torch.tensor(state[f"module.{name}"]) for name in names})
        self.module.eval()

    def update_arrays(self) -> None:
        """Put the module in evaluation mode, and store the result of `compute_arrays`."""
        import torch

        self.module.eval()
        if not self._scores_with_module():
            with torch.no_grad():
                tensors = self.compute_arrays()
            self.set_state({name: t.detach().cpu().numpy() for name, t in tensors.items()})

    def get_state(self) -> dict[str, Any]:
        if not self._scores_with_module():
            return {name: getattr(self, name) for name in self._array_names}
        tensors, train = self.module.state_dict(), self.train
        state = {f"module.{name}": tensor.cpu().numpy() for name, tensor in tensors.items()}
        for name in _FEATURE_FIELDS:
            if (features := getattr(train, name)) and features.is_encoded:  # by `build_module`
                rows = features.get_state() | {"ids": list(map(str, range(len(features.ids))))}
                state |= {f"{name}.{key}": value for key, value in rows.items()}
        return state | {"matrix": train.matrix, "weights": train.weights, "times": train.times}

    def set_state(self, state: Mapping[str, Any]) -> None:
        if not self._scores_with_module():
            vars(self).update(state)
            self._array_names = list(state)
            return
        matrix = csr_array(state["matrix"])
        ids = (np.arange(count).astype(str).astype(object) for count in matrix.shape)
        train = Interactions(matrix, next(ids), next(ids), state["weights"], state["times"])
        features: dict[str, Any] = {}
        for name in _FEATURE_FIELDS:
            own = {k.partition(".")[2]: v for k, v in state.items() if k.startswith(f"{name}.")}
            features[name] = Features.from_state(own) if own else None
        self.restore_module(replace(train, **features), state)

    def compute_user_factors(self, histories: Interactions) -> ScoreMatrix:
        counts = histories.items_per_user.clip(min=1).astype(np.float32)
        return np.asarray(histories.matrix @ self.item_messages / np.sqrt(counts)[:, None])

    def describe_history_limitation(self) -> str:
        name, order = type(self).__name__, type(self).__mro__
        if self.score_histories.__func__ is not FactorRanker.score_histories:  # type: ignore[attr-defined]
            return ""
        provider = next(cls for cls in order if "compute_user_factors" in vars(cls))
        if provider is TorchRanker:
            if type(self).compute_item_messages is TorchRanker.compute_item_messages:
                return f"{name} implements neither compute_item_messages nor score_histories."
        elif is_built_in(provider):
            for method in _MODEL_METHODS:
                if is_overridden_below(self, method, provider):
                    return f"{name} overrides {method}, but not compute_user_factors."
        return ""

    def get_user_state_keys(self) -> Collection[str]:
        if self._scores_with_module() or is_overridden(self, "compute_arrays"):
            raise StateError(
                f"{type(self).__name__} does not declare which entries of its state hold user "
                "data. Implement get_user_state_keys."
            )
        return ("user_factors",)

    def device_scorer(self) -> Callable[[UserIndices], Tensor] | None:
        if type(self).score is not TorchRanker._score_with_module:
            return super().device_scorer()
        return None if self._torch_device.type == "cpu" else self._compute_score_tensor

    def _scores_with_module(self) -> bool:
        return type(self).compute_scores is not TorchRanker.compute_scores

    def _score_with_module(self, users: UserIndices) -> ScoreMatrix:
        return self._compute_score_tensor(users).cpu().numpy()

    def _compute_score_tensor(self, users: UserIndices) -> Tensor:
        import torch

        with torch.no_grad():
            return self.compute_scores(torch.tensor(users, device=self._torch_device)).detach()
