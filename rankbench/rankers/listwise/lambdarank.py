"""LambdaRank."""

import numpy as np
from pydantic import PositiveInt

from rankbench.backends.numba.jit import jit_callback
from rankbench.backends.numba.sgd.losses import LossBuffers, SampledLoss, compute_softplus
from rankbench.backends.numba.simd import (
    LANES,
    Floats,
    greater,
    load,
    maximum,
    sigmoid,
    splat,
    store,
)
from rankbench.base.fused import FusedRanker
from rankbench.base.parameters import param
from rankbench.base.sgd import declare_penalty


@jit_callback
def _differentiate_loss(buffers: LossBuffers) -> None:
    """Differentiate -ln σ(x_ui - x_uj) for each pair, weighted by |ΔNDCG| of swapping i and j."""
    scores, gradients, discounts = buffers.scores, buffers.gradients, buffers.scratch
    for item in range(len(scores)):
        rank = splat(1)
        for other in range(len(scores)):
            rank += greater(load(scores[other], 0), load(scores[item], 0))
        store(discounts[item], 0, rank + 1)
        store(gradients[item], 0, splat(0))
        for lane in range(LANES):
            discounts[item, lane] = np.float32(1) / np.log2(discounts[item, lane])
    for i in range(buffers.positive_count):
        for j in range(buffers.positive_count, len(scores)):
            delta = load(discounts[i], 0) - load(discounts[j], 0)
            inversion_probability = sigmoid(load(scores[j], 0) - load(scores[i], 0))
            gradient = maximum(delta, 0 - delta) * inversion_probability * buffers.setting
            store(gradients[i], 0, load(gradients[i], 0) - gradient)
            store(gradients[j], 0, load(gradients[j], 0) + gradient)


class LambdaRank(FusedRanker):
    """Matrix factorisation with a pairwise loss, weighted by the NDCG change in a sampled list."""

    family = "listwise"
    paper = "Burges, Ragno and Le, Learning to Rank with Nonsmooth Cost Functions, NIPS 2006"
    gpu_loss = "lambdarank"

    epochs = 50
    user_regularization = declare_penalty(0.06)
    positive_regularization = declare_penalty(0.02)
    negative_regularization = declare_penalty(0.04)
    positives: PositiveInt = param(
        2, low=1, high=8, log=True, doc="Number of positive items in an example."
    )
    negatives: PositiveInt = param(8, low=4, high=64, log=True)

    def create_loss(self) -> SampledLoss:
        ideal_dcg = np.sum(1 / np.log2(np.arange(self.positives) + 2))
        # The loss is multiplied by the number of positives, as the penalties are.
        scale = self.positives / ideal_dcg

        def compute_losses(scores: Floats) -> Floats:
            discounts = 1 / np.log2(2 + np.argsort(np.argsort(-scores, axis=0), axis=0))
            losses = np.zeros(scores.shape[1], np.float32)
            for i in range(count := self.positives):
                deltas = np.abs(discounts[i] - discounts[count:])
                losses += scale * (deltas * compute_softplus(scores[count:] - scores[i])).sum(
                    axis=0
                )
            return losses

        return SampledLoss(_differentiate_loss, self.positives, scale, evaluate=compute_losses)
