"""The gradients of the sampled losses, as Triton functions.

Each returns the gradient with respect to `scores`, of shape (examples, slots). `positive` and
`negative` are slot masks, with the positives first. Other slots are ignored.
"""

import triton
import triton.language as tl


@triton.jit
def _differentiate_bpr(scores, positive, negative, positive_count, negative_count, setting):
    """The mean over the negatives of -ln σ(x_ui - x_uj)."""
    margins = scores - sum_slots(scores, positive)
    gradients = tl.sigmoid(margins) / negative_count
    return tl.where(positive, -sum_slots(gradients, negative), gradients)


@triton.jit
def _differentiate_logistic(scores, positive, negative, positive_count, negative_count, setting):
    """-ln σ(x_ui) - Σ_j ln σ(-x_uj)."""
    return tl.sigmoid(scores) - tl.where(positive, 1.0, 0.0)


@triton.jit
def _differentiate_hinge(scores, positive, negative, positive_count, negative_count, setting):
    """max(0, 1 - x_ui + x_uj), for one negative."""
    violated = sum_slots(scores, negative) + 1 > sum_slots(scores, positive)
    return tl.where(violated, tl.where(positive, -1.0, 1.0), 0.0)


@triton.jit
def _differentiate_plackett_luce(
    scores, positive, negative, positive_count, negative_count, temperature
):
    """-Σ_p ln(e^z_p / Σ_{n ≥ p} e^z_n) over the positives p, with z = score / temperature."""
    slots = tl.arange(0, scores.shape[1])[None, :]
    logits = tl.where(positive | negative, scores / temperature, -float("inf"))
    gradients = tl.zeros_like(scores) - tl.where(positive, 1.0, 0.0)
    for slot in range(positive_count):
        powers = tl.exp(logits - tl.max(logits, 1, keep_dims=True))
        gradients += powers / tl.sum(powers, 1, keep_dims=True)
        logits = tl.where(slots == slot, -float("inf"), logits)
    return gradients / temperature


@triton.jit
def _differentiate_lambdarank(scores, positive, negative, positive_count, negative_count, scale):
    """Each pair's -ln σ(x_ui - x_uj), times the change in DCG if the two swapped ranks."""
    slots = tl.arange(0, scores.shape[1])[None, :]
    scores = tl.where(positive | negative, scores, -float("inf"))
    ranks = 1 + tl.sum((scores[:, None, :] > scores[:, :, None]).to(tl.float32), 2)
    discounts = 1 / tl.log2(ranks + 1)
    gradients = tl.zeros_like(scores)
    for slot in range(positive_count):
        change = tl.abs(discounts - sum_slots(discounts, slots == slot))
        weights = change * tl.sigmoid(scores - sum_slots(scores, slots == slot))
        gradients += tl.where(negative, weights, 0.0)
        gradients -= tl.where(slots == slot, sum_slots(weights, negative), 0.0)
    return gradients * scale


@triton.jit
def sum_slots(values, mask):
    return tl.sum(tl.where(mask, values, 0.0), 1, keep_dims=True)


LOSS_GRADIENTS = {
    "bpr": _differentiate_bpr,
    "logistic": _differentiate_logistic,
    "hinge": _differentiate_hinge,
    "plackett-luce": _differentiate_plackett_luce,
    "lambdarank": _differentiate_lambdarank,
}
