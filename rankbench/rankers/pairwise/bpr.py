"""Bayesian Personalized Ranking."""

from collections.abc import Collection
from importlib.util import find_spec
from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveInt

from rankbench.backends.numba.jit import jit_callback
from rankbench.backends.numba.sgd.fold_in import fold_in_sampled
from rankbench.backends.numba.sgd.losses import LossBuffers, SampledLoss, compute_softplus
from rankbench.backends.numba.sgd.newton import run_newton_epoch
from rankbench.backends.numba.simd import Floats, load, sigmoid, splat, store
from rankbench.base.context import Context
from rankbench.base.data_size import interpolate_by
from rankbench.base.device import DEVICE_DOC, Device, is_overridden, reject_overrides
from rankbench.base.fused import FusedRanker
from rankbench.base.parameters import Range, SearchDomain, param
from rankbench.base.sampler import AdaptiveSampler, HardestSampler, PopularitySampler, Sampler
from rankbench.base.sgd import declare_factor_count, declare_item_bias, declare_penalty
from rankbench.data.interactions import Interactions
from rankbench.errors import ParameterError
from rankbench.runtime.threads import limit_blas_threads

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from rankbench.backends.numba.sgd.batch import FactorTable
    from rankbench.backends.torch.loss_trainer import LossDifferentiator

_SAMPLER_PARAMETERS = {"hardest": "pool", "popularity": "exponent", "adaptive": "mean_rank"}
_NEWTON_DEFAULTS = {"epochs": 25, "negatives": 4}


@jit_callback
def differentiate_bpr(buffers: LossBuffers) -> None:
    """Differentiate the mean of -ln σ(x_ui - x_uj) over the negatives j."""
    scores, gradients = buffers.scores, buffers.gradients
    positive_score, positive_gradient = load(scores[0], 0), splat(0)
    for j in range(1, len(scores)):
        gradient = sigmoid(load(scores[j], 0) - positive_score) * (1 / (len(scores) - 1))
        store(gradients[j], 0, gradient)
        positive_gradient -= gradient
    store(gradients[0], 0, positive_gradient)


def _evaluate_bpr(scores: Floats) -> Floats:
    return np.asarray(compute_softplus(scores[1:] - scores[0]).mean(axis=0))


BPR_LOSS = SampledLoss(differentiate_bpr, evaluate=_evaluate_bpr)


def _copy_parameter(sampler: type[Sampler], name: str) -> Any:
    return sampler.get_declared_parameters()[name]


class BPR(FusedRanker):
    """Matrix factorisation trained to score a user's items above sampled negatives."""

    family = "pairwise"
    paper = (
        "Rendle, Freudenthaler, Gantner and Schmidt-Thieme, "
        "BPR: Bayesian Personalized Ranking from Implicit Feedback, UAI 2009"
    )
    gpu_loss = "bpr"

    factors = declare_factor_count()
    item_bias = declare_item_bias()
    epochs = param(
        100, low=40, high=200, log=True, derive=interpolate_by("items_per_user", {45: 150, 65: 100})
    )
    learning_rate = param(
        0.08,
        low=0.03,
        high=0.16,
        log=True,
        derive=interpolate_by("items_per_user", {45: 0.2, 65: 0.1}),
    )
    user_regularization = declare_penalty(0.025, by_scale={25e3: 0.3, 190e3: 0.045, 1e6: 0.008})
    positive_regularization = declare_penalty(0.005, by_scale={190e3: 0.001, 1e6: 0.002})
    negative_regularization = declare_penalty(
        0.01, by_scale={25e3: 0.08, 140e3: 0.017, 500e3: 0.02, 1e6: 0.004}
    )
    optimizer: Literal["sgd", "adam", "newton"] = param(  # type: ignore[assignment]
        "sgd",
        doc="Update rule. adam is lazy Adam, with moments by row. newton has no learning rate.",
    )
    # These are declared for every sampler, so that a spec can search `sampler` along with them.
    pool: PositiveInt = _copy_parameter(HardestSampler, "pool")
    exponent: Annotated[NonNegativeFloat, Field(le=10)] = _copy_parameter(
        PopularitySampler, "exponent"
    )
    mean_rank: Annotated[float, Field(ge=1)] = _copy_parameter(AdaptiveSampler, "mean_rank")
    backend: Literal["numpy", "torch"] = param(
        "numpy", doc="numpy trains with Numba, and torch with PyTorch. A GPU needs torch."
    )
    device: Device = param("auto", doc=DEVICE_DOC)
    batch_size: PositiveInt | None = param(
        None, doc="For backend: torch, the examples in one step. The default depends on the data."
    )

    def __init__(self, **params: Any) -> None:
        if params.get("optimizer") == "newton":
            params = _NEWTON_DEFAULTS | params
        if str(params.get("device")).startswith("cuda"):
            params = {"backend": "torch"} | params
        super().__init__(**params)
        if self.backend == "torch" and self.optimizer == "newton":
            raise ParameterError("optimizer: newton needs backend: numpy.", "optimizer")
        if self.backend == "numpy" and self.device.startswith("cuda"):
            raise ParameterError(f"device: {self.device} needs backend: torch.", "device")

    def create_loss(self) -> SampledLoss:
        return BPR_LOSS

    def loss(self, positive: Tensor, negatives: Tensor) -> Tensor:
        """Return the loss of each example, for the Torch backend. See `bpr_loss`."""
        from rankbench.backends.torch.losses import bpr_loss

        return bpr_loss(positive, negatives, reduction="none")

    def fit(self, train: Interactions, context: Context) -> None:
        self._reject_unused_overrides()
        is_fused = self.find_gpu() is not None and not self.find_unsupported_setting(train)
        if self.backend == "torch" and not is_fused:
            self._fit_with_torch(train, context)
        elif self.optimizer == "newton":
            with self.open_engine(train, context) as engine, limit_blas_threads():
                for _, learning_rate in self.iterate_learning_rates(context):
                    run_newton_epoch(engine, step_scale=learning_rate / self.learning_rate)
        else:
            super().fit(train, context)

    def _fit_with_torch(self, train: Interactions, context: Context) -> None:
        from rankbench.backends.torch.cpu_factors import open_factor_trainer
        from rankbench.backends.torch.device import configure_torch, find_device

        is_cpu = find_device(self.device).type == "cpu"  # as `open_factor_trainer` decides
        table = self.initialize_factors(train, context, for_engine=is_cpu)
        with (
            configure_torch(self.device, context.rng, context.threads) as device,
            open_factor_trainer(
                train.matrix,
                table,
                self.item_factors,
                differentiator=self._create_differentiator(train, table, device),
                sampler=self.create_sampling_kernel(),
                penalties=self.compute_penalties(),
                use_adam=self.optimizer == "adam",
                batch_size=self.batch_size,
                device=device,
                rng=context.rng,
                thread_count=context.threads,
            ) as trainer,
        ):
            for epoch, learning_rate in self.iterate_learning_rates(context):
                self.log_epoch_loss(trainer.train_epoch(learning_rate), epoch, context)

    def _create_differentiator(
        self, train: Interactions, table: FactorTable, device: torch.device
    ) -> LossDifferentiator:
        from rankbench.backends.torch.loss_trainer import ExampleLoss, LossDifferentiator

        return LossDifferentiator(ExampleLoss(self.loss), table, device)

    def compute_user_factors(self, histories: Interactions) -> Floats:
        if not self._has_custom_torch_loss():
            return super().compute_user_factors(histories)
        return fold_in_sampled(
            self.create_user_model(),
            histories.matrix,
            SampledLoss(differentiate_bpr),
            self.create_sampling_kernel(),
            self.negatives,
            **self._get_fold_in_callbacks(histories),
        )

    def _get_fold_in_callbacks(self, histories: Interactions) -> dict[str, Any]:
        from rankbench.backends.torch.losses import create_score_differentiator

        return {"differentiate_tiles": create_score_differentiator(self.loss, self.negatives)}

    def describe_history_limitation(self) -> str:
        if self._has_custom_torch_loss() and not find_spec("torch"):
            return f"The loss of {type(self).__name__} needs torch, which is not installed."
        return ""

    def _has_custom_torch_loss(self) -> bool:
        return self.backend == "torch" and is_overridden(self, "loss")

    def find_unsupported_setting(self, train: Interactions) -> str | None:
        if is_overridden(self, "loss") or is_overridden(self, "create_update_rule"):
            return "an overridden loss or create_update_rule"
        return super().find_unsupported_setting(train)

    def get_batch_size(self) -> int | None:
        return self.batch_size

    def _reject_unused_overrides(self) -> None:
        """Numba calls `create_loss`, Torch calls `loss`, and Newton's method uses neither."""
        if self.optimizer == "newton":
            reject_overrides(self, "optimizer: newton", "create_loss", "loss", "create_update_rule")
        elif self.backend == "torch":
            unused = [] if is_overridden(self, "loss") else ["create_loss"]
            reject_overrides(self, "backend: torch", "create_update_rule", *unused)
        elif not is_overridden(self, "create_loss"):
            reject_overrides(self, "backend: numpy", "loss")

    def requires(self) -> tuple[str, ...]:
        return ("torch",) if self.backend == "torch" else ()

    def search_space(self, taken: Collection[str] = ()) -> dict[str, SearchDomain]:
        space = super().search_space(taken)
        searched = space.get("sampler", (self.sampler,))  # a subclass may declare choices
        assert isinstance(searched, tuple)
        unused = {name for sampler, name in _SAMPLER_PARAMETERS.items() if sampler not in searched}
        if "sampler" not in space:
            unused -= self._sampler_class.get_declared_parameters().keys()
        if self.optimizer == "newton":
            unused.add("learning_rate")
            if "epochs" in space:
                space["epochs"] = Range(10, 60, log=True)
        return {name: domain for name, domain in space.items() if name not in unused}
