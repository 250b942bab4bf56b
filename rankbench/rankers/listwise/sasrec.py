"""SASRec."""

from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveInt
from scipy.sparse import csr_array, diags_array, hstack

from rankbench.backends.layers import (
    Array,
    apply_dropout,
    apply_relu,
    build_causal_mask,
    compute_attention,
    embed_indices,
    normalize_layer,
)
from rankbench.base.device import is_overridden
from rankbench.base.parameters import param
from rankbench.base.ranker import ScoreMatrix
from rankbench.base.sequence_ranker import SequenceRanker
from rankbench.data.interactions import Interactions
from rankbench.errors import RankerError
from rankbench.runtime.memory import require_memory

if TYPE_CHECKING:  # a saved model scores without Torch
    from torch import Tensor, nn

    from rankbench.backends.torch.item_mixing import ConstantSparseMatrix
    from rankbench.backends.torch.sequences import SequenceBatch
    from rankbench.backends.torch.training import ModuleTrainer

_DISTANCE_SCALE = 4  # Adam's steps have one size, and attention logits need larger ones
_EMBEDDING_DEVIATION = 0.03
_BYTES_PER_WEIGHT = 24  # the weight, Adam's two moments, and three temporary copies


class SASRec(SequenceRanker):
    """Causal self-attention over a user's latest items, trained to predict each next item.

    The blocks normalise their inputs, and the input and output layers share the item embeddings.
    """

    paper = "Kang and McAuley, Self-Attentive Sequential Recommendation, ICDM 2018"
    uses_cuda_graph = True
    if TYPE_CHECKING:  # at run time, annotations are evaluated to find the parameters
        _mixing: ConstantSparseMatrix | None
        _step_embeddings: Tensor | None
    _mixing = _step_embeddings = None

    loss: Literal["bpr", "binary", "sampled-softmax", "softmax"] = param(
        "sampled-softmax", doc="The loss. softmax uses all items, and the others use negatives."
    )
    factors: PositiveInt = param(64, low=32, high=128, log=True, doc="Embedding dimension.")
    layers: Annotated[int, Field(ge=1, le=64)] = param(
        2, low=1, high=3, doc="Number of attention blocks."
    )
    heads: PositiveInt = param(2, doc="Number of attention heads in a block.")
    expansion: PositiveInt = param(2, doc="Width of the feed-forward layers, divided by factors.")
    position_encoding: Literal["relative", "absolute"] = param(
        "relative",
        doc="An attention bias for each distance, or an embedding for each position in the row.",
    )
    dropout: Annotated[float, Field(ge=0, lt=1)] = param(
        0.2, low=0.05, high=0.6, doc="Dropout probability of the input and of each block's outputs."
    )
    optimizer: Literal["muon", "adamw"] = param(
        "muon", doc="The optimiser of the blocks' matrices. All other weights use AdamW."
    )
    weight_decay: NonNegativeFloat = param(
        0.1, low=0.01, high=1, log=True, doc="Decoupled weight decay on all weights."
    )
    lookahead_weight: Annotated[float, Field(ge=0, le=1)] = param(
        0.0,
        doc="Weight of the item after the next one as a further target. The item after that has "
        "its square. Try 0.3 on sparse data.",
    )
    neighbour_weight: Annotated[float, Field(ge=0, le=100)] = param(
        0.0,
        doc="Weight of the mean id embedding of an item's neighbours in the training sequences, "
        "as a term of its embedding. Try 1 on sparse data.",
    )
    feature_weight: Annotated[float, Field(ge=0, le=100)] = param(
        0.0, doc="Weight of the embeddings of an item's features, as a term of its embedding."
    )

    def build_module(self, train: Interactions) -> nn.Module:
        import torch
        from torch import randn, zeros

        self._mixing = None
        width, hidden_width = self.factors, self.expansion * self.factors
        attention_width = self.heads * -(-width // self.heads)
        weights = {"embeddings": _EMBEDDING_DEVIATION * randn(len(train.item_ids), width)}
        weights |= {"output_scale": torch.ones(width), "output_bias": zeros(width)}
        if self.position_encoding == "absolute":
            weights["positions"] = 0.1 * randn(self.max_length, width)
        # Attention initially decays as a power of the distance, with another exponent in each head.
        exponents = torch.linspace(1.5, 0.5, self.heads)[:, None] / _DISTANCE_SCALE
        for layer in range(self.layers):
            weights |= {
                f"attention_input_{layer}": randn(width, 3 * attention_width) / (4 * width) ** 0.5,
                f"attention_output_{layer}": 0.02 * randn(attention_width, width),
                f"hidden_input_{layer}": randn(width, hidden_width) / (4 * width) ** 0.5,
                f"hidden_bias_{layer}": zeros(hidden_width),
                f"hidden_output_{layer}": 0.02 * randn(hidden_width, width),
            }
            if self.position_encoding == "relative":
                weights[f"distances_{layer}"] = -exponents * torch.arange(self.max_length).log1p()
        return torch.nn.ParameterDict(weights)

    def create_trainer(self, batch_size: int) -> ModuleTrainer:
        # Not in build_module, which a loaded model calls with other data than the training set.
        if self.neighbour_weight or self.feature_weight:
            self._initialize_mixing()
        return super().create_trainer(batch_size)

    def compute_loss(self, batch: SequenceBatch) -> Tensor:
        from rankbench.backends.torch.sequences import compute_next_item_loss

        self._step_embeddings = self._mix_embeddings()  # once for the input and the output layer
        queries = self.compute_queries(batch.items, batch.positions)
        outputs = self.compute_item_embeddings()
        self._step_embeddings = None
        kind = self.loss.removeprefix("sampled-")
        return compute_next_item_loss(queries, outputs, batch, kind, self.lookahead_weight)

    def compute_queries(self, items: Tensor, positions: Tensor) -> Tensor:
        dropout = self.dropout * self.module.training
        weights = {**self.module, "embeddings": self._mix_embeddings()}
        return self._run_network(weights, items, positions, dropout)  # type: ignore[no-any-return]

    def compute_item_embeddings(self) -> Tensor:
        return self._mix_embeddings()

    def compute_arrays(self) -> dict[str, Tensor]:
        return super().compute_arrays() | {"module.embeddings": self._mix_embeddings()}

    def compute_item_factors(self, features: csr_array) -> ScoreMatrix:
        return np.asarray(self._scale_features(features) @ self.weights["features"], np.float32)

    def describe_new_item_limitation(self) -> str:
        if self.feature_weight:
            return ""
        return "sasrec scores items from their features only if feature_weight is above 0."

    def get_hidden_matrices(self) -> list[Tensor]:
        if self.optimizer == "adamw":
            return []
        return [
            self.module[f"{name}_{layer}"]
            for layer in range(self.layers)
            for name in ("attention_input", "attention_output", "hidden_input", "hidden_output")
        ]

    def encode_sequences(self, items: Array, positions: Array, histories: Interactions) -> Array:
        is_on_gpu = "module" in vars(self) and self.module["embeddings"].is_cuda
        if is_on_gpu or is_overridden(self, "compute_queries"):
            return super().encode_sequences(items, positions, histories)
        return self._run_network(self.weights, items, positions, is_last_only=True)[:, 0]

    def choose_candidate_count(self, item_count: int) -> int:
        return item_count if self.loss == "softmax" else super().choose_candidate_count(item_count)

    def estimate_float_counts(self, user_count: int, item_count: int) -> tuple[int, int]:
        width = self.factors + self.heads
        block_width = (4 + 2 * self.expansion) * width
        weight_count = (item_count + self.layers * block_width) * width + user_count * width // 5
        block_floats = 3 * (block_width + self.heads * self.max_length)
        # A softmax keeps three bytes for each candidate, and the other losses keep five floats.
        loss_floats = self.choose_candidate_count(item_count) * (1 if "softmax" in self.loss else 6)
        return weight_count, self.layers * block_floats + loss_floats

    def _initialize_mixing(self) -> None:
        """Add the features' embeddings to the module, and build the matrix of the item sums."""
        import torch

        from rankbench.backends.torch.item_mixing import (
            ConstantSparseMatrix,
            compute_neighbour_weights,
        )

        train, item_count = self.train, len(self.train.item_ids)
        features, has_id = csr_array((item_count, 0)), np.ones(item_count, bool)
        if self.feature_weight:
            if train.item_features is None:
                raise RankerError(
                    f"feature_weight={self.feature_weight:g} needs data.item_features, but the "
                    "data has none. Add them, or set feature_weight to 0."
                )
            features = self._scale_features(train.item_features.matrix)
            has_id = train.users_per_item > 0  # the others are scored like new items
        require_memory(
            _BYTES_PER_WEIGHT * (item_count + features.shape[1]) * self.factors,
            f"Embeddings of {item_count:,} items and {features.shape[1]:,} features",
            "Reduce factors, or raise data.item_features.min_count.",
        )
        ids = diags_array(has_id, dtype=float, format="csr")
        if self.neighbour_weight:
            events = train.events
            neighbours = compute_neighbour_weights(events.items, events.users, item_count)
            ids += self.neighbour_weight * neighbours
        table = _EMBEDDING_DEVIATION * torch.randn(features.shape[1], self.factors)
        self.module["features"] = table.to(self._torch_device)
        self._mixing = ConstantSparseMatrix(hstack([ids, features], "csr"), self._torch_device)

    def _scale_features(self, features: csr_array) -> csr_array:
        """Limit the norm of each row to 1, and multiply it by `feature_weight`."""
        norms = np.sqrt(features.astype(float).power(2).sum(axis=1))
        return csr_array(diags_array(self.feature_weight / norms.clip(min=1)) @ features)

    def _mix_embeddings(self) -> Tensor:
        """Return each item's weighted sum of id and feature embeddings."""
        import torch

        if self._step_embeddings is not None:
            return self._step_embeddings
        if self._mixing is None:
            return self.module["embeddings"]  # type: ignore[no-any-return]
        return self._mixing @ torch.cat([self.module["embeddings"], self.module["features"]])

    def _run_network(
        self,
        weights: Any,
        items: Array,
        positions: Array,
        dropout: float = 0,
        is_last_only: bool = False,
    ) -> Array:
        """Return the queries of all columns or of the last one, on tensors or on arrays."""
        vectors = embed_indices(weights["embeddings"], items) * self.factors**0.5
        is_relative = self.position_encoding == "relative"
        if not is_relative:
            vectors = vectors + embed_indices(weights["positions"], positions)
        vectors, mask = apply_dropout(vectors, dropout), build_causal_mask(positions)
        for layer in range(self.layers):
            projections = normalize_layer(vectors) @ weights[f"attention_input_{layer}"]
            parts = projections.reshape(*items.shape, 3, self.heads, -1)
            queries, keys, values = parts.swapaxes(1, 2).swapaxes(0, 1)
            if is_last_only and layer == self.layers - 1:
                queries, vectors = queries[:, -1:], vectors[:, -1:]
            biases = _DISTANCE_SCALE * weights[f"distances_{layer}"] if is_relative else None
            mixed = compute_attention(queries, keys, values, mask, biases)
            vectors = vectors + apply_dropout(mixed @ weights[f"attention_output_{layer}"], dropout)
            hidden = normalize_layer(vectors) @ weights[f"hidden_input_{layer}"]
            hidden = apply_relu(hidden + weights[f"hidden_bias_{layer}"])
            vectors = vectors + apply_dropout(hidden @ weights[f"hidden_output_{layer}"], dropout)
        return normalize_layer(vectors) * weights["output_scale"] + weights["output_bias"]
