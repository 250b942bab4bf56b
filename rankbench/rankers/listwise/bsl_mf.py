"""Matrix factorisation with the bilateral softmax loss."""

from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from rankbench.backends.numba.jit import jit_callback
from rankbench.backends.numba.sgd.losses import LossBuffers, SampledLoss
from rankbench.backends.numba.simd import Floats, exp, load, maximum, splat, store
from rankbench.base.data_size import DataSize, interpolate_by, interpolate_geometrically
from rankbench.base.parameters import Range, SearchDomain, param
from rankbench.data.interactions import Interactions
from rankbench.errors import ParameterError
from rankbench.rankers.listwise.softmax_mf import SoftmaxMF

_UNSHARED_DEFAULTS = {"optimizer": "sgd", "negatives": 8, "dropout": 0, "weight_decay": 0}


def _choose_negative_weight(size: DataSize) -> float:
    """A higher weight favours popular items, which helps short histories in a large catalogue."""
    by_history = interpolate_geometrically(size.items_per_user, {10: 1.45, 24: 1.22, 45: 1.1})
    by_density = interpolate_geometrically(size.density, {0.005: 1.45, 0.03: 1.1})
    return max(
        min(by_history, by_density),
        interpolate_geometrically(size.items_per_user, {3: 1.45, 5: 1.1}),
    )


@jit_callback
def _differentiate_loss(buffers: LossBuffers) -> None:
    """Differentiate w ln Σ_j e^(x_uj / τ) - x_ui / τ, where τ and w are the two settings."""
    scores, gradients, scale = buffers.scores, buffers.gradients, splat(1 / buffers.setting)
    max_score, total = load(scores[1], 0), splat(0)
    for j in range(2, len(scores)):
        max_score = maximum(max_score, load(scores[j], 0))
    for j in range(1, len(scores)):
        store(gradients[j], 0, exp((load(scores[j], 0) - max_score) * scale))
        total += load(gradients[j], 0)
    for j in range(1, len(scores)):
        store(gradients[j], 0, load(gradients[j], 0) * (buffers.second_setting * scale / total))
    store(gradients[0], 0, -scale)


class BSLMF(SoftmaxMF):
    """Matrix factorisation with a softmax loss on cosines that weights the negatives' term.

    An example costs negative_weight × logsumexp(negative scores / temperature) minus the positive
    score / temperature.
    """

    paper = (
        "Wu, Chen, Wu, Shi, Zhang and Wang, "
        "BSL: Understanding and Improving Softmax Loss for Recommendation, ICDE 2024"
    )

    epochs = param(
        40,
        low=15,
        high=100,
        log=True,
        derive=interpolate_by("items_per_user", {25: 40, 35: 20, 65: 12}),
    )
    learning_rate = param(0.05, low=0.015, high=0.15, log=True, doc="Rate in the first epoch.")
    optimizer = "adam"
    regularization = user_regularization = positive_regularization = negative_regularization = 0.0
    negatives: PositiveInt = param(
        400, low=100, high=1000, log=True, derive=interpolate_by("scale", {500e3: 200, 1e6: 400})
    )
    item_bias = False
    shared_by = 512
    full: Literal[False] = param(False, doc="Always false. For all items, use softmax-mf.")
    cosine: Literal[True] = param(True, doc="Always true, so the penalties have no effect.")
    temperature = param(
        0.08,
        low=0.04,
        high=0.16,
        log=True,
        derive=interpolate_by("scale", {70e3: 0.3, 140e3: 0.18, 500e3: 0.14, 1e6: 0.08}),
    )
    negative_weight: PositiveFloat = param(
        1.22,
        low=1.0,
        high=1.4,
        derive=_choose_negative_weight,
        doc="Multiplier of the negatives' log-sum-exp.",
    )
    dropout: Annotated[float, Field(ge=0, lt=1)] = param(
        0.1, doc="Dropout probability on the user's embedding. It needs shared_by above 1."
    )
    weight_decay: NonNegativeFloat = param(
        0.2,
        doc="Decoupled weight decay (AdamW). Without it the norms grow, so that the steps of the "
        "directions shrink early. It needs shared_by above 1.",
    )

    def __init__(self, **params: Any) -> None:
        super().__init__(**params)
        for name in ("dropout", "weight_decay"):
            if getattr(self, name) and self.shared_by == 1:
                raise ParameterError(f"{name} needs shared_by above 1.", name)

    def get_mode_defaults(self) -> dict[str, Any]:
        return {"regularization": 0} | (_UNSHARED_DEFAULTS if self.shared_by == 1 else {})

    def get_shared_loss_settings(self) -> dict[str, Any]:
        return {
            name: getattr(self, name) for name in ("negative_weight", "dropout", "weight_decay")
        }

    def create_loss(self) -> SampledLoss:
        settings = self.temperature, self.negative_weight
        return SampledLoss(_differentiate_loss, 1, *settings, evaluate=self._evaluate_loss)

    def _evaluate_loss(self, scores: Floats) -> Floats:
        logits = scores / np.float32(self.temperature)
        return np.asarray(self.negative_weight * np.logaddexp.reduce(logits[1:]) - logits[0])

    def find_unsupported_setting(self, train: Interactions) -> str | None:
        return "shared_by: 1"

    def get_mode_domains(self) -> dict[str, SearchDomain]:
        return {"negatives": Range(2, 64, log=True)} if self.shared_by == 1 else {}
