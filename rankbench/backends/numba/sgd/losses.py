"""The interface of a sampled loss, and the Plackett-Luce loss that several rankers share."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from rankbench.backends.numba.jit import jit_callback
from rankbench.backends.numba.simd import (
    LANES,
    Floats,
    allocate_aligned,
    exp,
    load,
    maximum,
    splat,
    store,
)


class LossBuffers(NamedTuple):
    """The input and output of a loss for LANES examples.

    Each array has the shape (positives + negatives, LANES), with the positives first.
    """

    scores: Floats
    gradients: Floats
    """The output: the derivative of the loss with respect to each score."""
    scratch: Floats
    positive_count: int
    setting: float
    second_setting: float


class SampledLoss(NamedTuple):
    """A loss on the scores of one user's positives and sampled negatives.

    Attributes
    ----------
    differentiate
        A `jit_callback` that reads `LossBuffers.scores` and writes `LossBuffers.gradients`.
    positive_count
        The number of positives in an example.
    setting, second_setting
        Scalars that are passed to `differentiate`, such as a temperature.
    evaluate
        Maps scores of shape (items, examples) to the loss of each example, for learning curves.
    """

    differentiate: Callable[[LossBuffers], None]
    positive_count: int = 1
    setting: float = 0.0
    second_setting: float = 0.0
    evaluate: Callable[[Floats], Floats] | None = None

    def allocate_buffers(self, negative_count: int) -> LossBuffers:
        """Return zeroed buffers for examples with `negative_count` negatives."""
        item_count = self.positive_count + negative_count
        scores, gradients, scratch = (allocate_aligned(item_count, LANES) for _ in range(3))
        settings = float(self.setting), float(self.second_setting)
        return LossBuffers(scores, gradients, scratch, self.positive_count, *settings)


def compute_softplus(x: Floats) -> Floats:
    """Return ln(1 + e^x) without overflow, several times as fast as `np.logaddexp`."""
    return np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))


def create_plackett_luce_loss(positive_count: int, temperature: float) -> SampledLoss:
    """Return the loss of `differentiate_plackett_luce`."""

    def compute_losses(scores: Floats) -> Floats:
        logits = scores / np.float32(temperature)
        log_denominators = np.logaddexp.accumulate(logits[::-1])[::-1]
        return np.asarray((log_denominators - logits)[:positive_count].sum(axis=0))

    return SampledLoss(
        differentiate_plackett_luce, positive_count, temperature, evaluate=compute_losses
    )


@jit_callback
def differentiate_plackett_luce(buffers: LossBuffers) -> None:
    """Differentiate -Σ_p ln(e^z_p / Σ_{n ≥ p} e^z_n), where p ranges over the positives.

    z is the score divided by the temperature `setting`. One positive gives the softmax loss.
    """
    scores, probabilities, scale = buffers.scores, buffers.scratch, splat(1 / buffers.setting)
    negatives = range(buffers.positive_count, len(scores))
    # The running maximum is subtracted from each exponent, so that no sum overflows.
    max_score, negative_sum = load(scores[-1], 0), splat(0)
    for n in negatives:
        max_score = maximum(max_score, load(scores[n], 0))
    for n in negatives:
        store(probabilities[n], 0, exp((load(scores[n], 0) - max_score) * scale))
        negative_sum += load(probabilities[n], 0)
    denominator = negative_sum
    for p in range(buffers.positive_count - 1, -1, -1):
        previous_max, max_score = max_score, maximum(max_score, load(scores[p], 0))
        numerator = exp((load(scores[p], 0) - max_score) * scale)
        denominator = denominator * exp((previous_max - max_score) * scale) + numerator
        store(probabilities[p], 0, numerator / denominator)
    # The sum, over the positions up to p, of the probability of choosing an item at p or later.
    expected_count = splat(0)
    for p in range(buffers.positive_count):
        expected_count += 1
        store(buffers.gradients[p], 0, (expected_count * load(probabilities[p], 0) - 1) * scale)
        expected_count *= 1 - load(probabilities[p], 0)
    negative_scale = expected_count / negative_sum * scale
    for n in negatives:
        store(buffers.gradients[n], 0, load(probabilities[n], 0) * negative_scale)
