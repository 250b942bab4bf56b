"""Mult-VAE."""

from math import ceil
from typing import TYPE_CHECKING, Annotated

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from rankbench.backends.numba.simd import Floats
from rankbench.base.parameters import param
from rankbench.base.torch_ranker import TorchRanker
from rankbench.data.interactions import Interactions

if TYPE_CHECKING:  # a saved model scores without Torch
    from torch import Tensor, nn

    from rankbench.backends.torch.batches import UserBatch


class MultVAE(TorchRanker):
    """A variational autoencoder with a softmax over the whole catalogue.

    The layer widths are items → hidden → factors → hidden → items, with tanh activations. One
    training example is one user.
    """

    family = "listwise"
    batch_unit = "user"
    paper = (
        "Liang, Krishnan, Hoffman and Jebara, "
        "Variational Autoencoders for Collaborative Filtering, WWW 2018"
    )

    factors: PositiveInt = param(64, low=16, high=256, log=True, doc="Latent dimension.")
    hidden: PositiveInt = param(256, low=64, high=800, log=True, doc="Width of the hidden layers.")
    epochs: PositiveInt = param(
        50, low=20, high=200, log=True, doc="Number of passes over the users."
    )
    learning_rate: PositiveFloat = param(
        0.003, low=3e-4, high=0.01, log=True, doc="Adam's learning rate in the first epoch."
    )
    dropout: Annotated[float, Field(ge=0, lt=1)] = param(
        0.5, low=0.1, high=0.9, doc="Dropout probability of the input items."
    )
    beta: NonNegativeFloat = param(
        0.2,
        low=0.02,
        high=2,
        log=True,
        doc="Weight of the KL divergence, reached after half of the epochs.",
    )
    weight_decay: NonNegativeFloat = param(
        0.1, low=0.001, high=3, log=True, doc="Decoupled weight decay (AdamW) on all weights."
    )

    if TYPE_CHECKING:  # set from compute_arrays
        _input: Floats
        _input_bias: Floats
        _encoder: Floats
        _encoder_bias: Floats
        _decoder: Floats
        _decoder_bias: Floats

    def build_module(self, train: Interactions) -> nn.Module:
        from torch import empty, nn, zeros

        def build_layer(input_width: int, output_width: int) -> nn.Linear:
            layer = nn.Linear(input_width, output_width)
            nn.init.xavier_uniform_(layer.weight)
            nn.init.zeros_(layer.bias)
            return layer

        module, item_count = nn.Module(), len(train.item_ids)
        # The input layer sums rows of its weights, since a dense input would be almost all zeros.
        module.input = nn.Parameter(nn.init.xavier_uniform_(empty(item_count, self.hidden)))
        module.input_bias = nn.Parameter(zeros(self.hidden))
        module.encoder = build_layer(self.hidden, 2 * self.factors)
        module.decoder = build_layer(self.factors, self.hidden)
        module.output = build_layer(self.hidden, item_count)
        return module

    def compute_loss(self, batch: UserBatch) -> Tensor:
        """Return the negative evidence lower bound, with the KL term's weight of this epoch."""
        import torch
        from torch.nn.functional import embedding_bag

        from rankbench.backends.torch.losses import compute_log_likelihood

        module, items, keep_probability = self.module, batch.items, 1 - self.dropout
        kept = (torch.rand(len(items), device=items.device) < keep_probability).nonzero()[:, 0]
        offsets = torch.searchsorted(kept, batch.offsets)
        sums = embedding_bag(items[kept], module.input, offsets, mode="sum")
        mean, log_variance = self._encode_histories(sums / keep_probability, batch.item_counts)
        latent = mean + torch.randn_like(mean) * (log_variance / 2).exp()
        logits = module.output(module.decoder(latent).tanh())
        likelihood = compute_log_likelihood(logits, batch.rows, items)
        divergence = (log_variance.exp() + mean.square() - 1 - log_variance).sum() / 2
        beta = self.beta * min(2 * (self.epoch + 1) / self.epochs, 1)
        return (beta * divergence - likelihood) / len(batch.users)

    def compute_embeddings(self) -> tuple[Tensor, Tensor]:
        """Return factors whose dot products are the logits at the latent mean."""
        import torch
        from torch.nn.functional import embedding_bag, pad

        module, matrix = self.module, self.train.matrix
        items, indptr = (
            torch.tensor(array, dtype=torch.int64, device=module.input.device)
            for array in (matrix.indices, matrix.indptr)
        )
        sums = embedding_bag(items, module.input.detach(), indptr[:-1], mode="sum")
        hidden = module.decoder(self._encode_histories(sums, indptr.diff())[0]).tanh()
        return pad(hidden, (0, 1), value=1), torch.column_stack([*module.output.parameters()])

    def compute_arrays(self) -> dict[str, Tensor]:
        module = self.module
        return super().compute_arrays() | {
            "_input": module.input,
            "_input_bias": module.input_bias,
            "_encoder": module.encoder.weight[: self.factors],
            "_encoder_bias": module.encoder.bias[: self.factors],
            "_decoder": module.decoder.weight,
            "_decoder_bias": module.decoder.bias,
        }

    def compute_user_factors(self, histories: Interactions) -> Floats:
        norms = np.sqrt(histories.items_per_user.clip(min=1).astype(np.float32))
        hidden = np.tanh(histories.matrix @ self._input / norms[:, None] + self._input_bias)
        # The rounding of a BLAS product would depend on the number of users.
        latent = np.einsum("uh,fh->uf", hidden, self._encoder) + self._encoder_bias
        hidden = np.tanh(np.einsum("uf,hf->uh", latent, self._decoder) + self._decoder_bias)
        return np.pad(hidden, ((0, 0), (0, 1)), constant_values=1)

    def choose_batch_size(self, train: Interactions) -> int:
        return min(ceil(len(train.user_ids) / 20), 500)  # the paper uses 500

    def estimate_float_counts(self, user_count: int, item_count: int) -> tuple[int, int]:
        weight_count = (2 * item_count + user_count + 3 * self.factors) * self.hidden
        return weight_count, 4 * item_count + 8 * self.hidden

    def _encode_histories(self, sums: Tensor, item_counts: Tensor) -> tuple[Tensor, ...]:
        """Return the latent mean and log variance, for inputs that are scaled to unit norm."""
        scales = item_counts.clamp(min=1).rsqrt()[:, None]
        hidden = self.module.input_bias.addcmul(sums, scales).tanh()
        return tuple(self.module.encoder(hidden).chunk(2, dim=1))
