"""Matrix factorisation with the softmax loss."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from pydantic import PositiveFloat, PositiveInt

from rankbench.backends.numba.sgd.losses import SampledLoss, create_plackett_luce_loss
from rankbench.backends.numba.sgd.optimizers import UpdateRule
from rankbench.backends.numba.sgd.shared_batches import SharedBatches
from rankbench.backends.numba.sgd.shared_fold_in import fold_in_shared_softmax
from rankbench.backends.numba.sgd.shared_softmax import SharedSoftmaxTrainer, SoftmaxObjective
from rankbench.backends.numba.sgd.user_descent import fold_in_full_softmax
from rankbench.backends.numba.simd import Floats
from rankbench.base.context import Context
from rankbench.base.data_size import interpolate_by
from rankbench.base.device import DEVICE_DOC, Device, reject_overrides
from rankbench.base.fused import FusedRanker
from rankbench.base.parameters import Range, SearchDomain, param
from rankbench.base.sgd import declare_factor_count, declare_item_bias, declare_penalty
from rankbench.data.interactions import Interactions
from rankbench.errors import ParameterError
from rankbench.runtime.threads import open_kernel_pool

if TYPE_CHECKING:
    from rankbench.backends.torch.training import TorchTrainer

_COSINE_DEFAULTS = {
    "temperature": 0.2,
    "learning_rate": 0.02,
    "regularization": 0,
    "epochs": 30,
    "item_bias": False,
}
_SHARED_DEFAULTS = {"optimizer": "adam", "learning_rate": 0.02, "epochs": 30, "negatives": 128}
_FULL_DEFAULTS = {"optimizer": "adam", "learning_rate": 0.02, "epochs": 30}


class SoftmaxMF(FusedRanker):
    """Matrix factorisation with a softmax loss over sampled negatives or over all items.

    With full: true, this is ListNet's top-one loss (Cao et al., ICML 2007), trained with Adam on
    PyTorch. With shared_by above 1, it is also trained with Adam, and many negatives cost little.
    """

    family = "listwise"
    paper = (
        "Wu, Wang, Gao, Chen, Fu and Qiu, "
        "On the Effectiveness of Sampled Softmax Loss for Item Recommendation, ACM TOIS 2024"
    )
    gpu_loss = "plackett-luce"

    epochs = 50
    factors = declare_factor_count()
    item_bias = declare_item_bias()
    learning_rate = param(
        0.08,
        low=0.03,
        high=0.16,
        log=True,
        derive=interpolate_by("items_per_user", {35: 0.17, 65: 0.1}),
    )
    user_regularization = declare_penalty(
        0.08, by_scale={70e3: 0.6, 140e3: 0.16, 500e3: 0.1, 1e6: 0.04}
    )
    positive_regularization = declare_penalty(0.03, by_scale={190e3: 0.012, 500e3: 0.025})
    negative_regularization = declare_penalty(0.06, by_scale={190e3: 0.07, 1e6: 0.03})
    negatives: PositiveInt = param(
        8, low=2, high=32, log=True, derive=interpolate_by("scale", {70e3: 4, 190e3: 8, 500e3: 16})
    )
    shared_by: PositiveInt = param(
        1, doc="Number of examples that share their negatives, such as 512."
    )
    full: bool = param(False, doc="Whether the softmax is over all items instead of a sample.")
    cosine: bool = param(
        False,
        doc="Whether scores are cosines. Tuning then searches temperature, not the penalties.",
    )
    temperature: PositiveFloat = param(1.0, doc="Divisor of the scores in the softmax.")
    device: Device = param("auto", doc=DEVICE_DOC)

    def __init__(self, **params: Any) -> None:
        super().__init__(**params)  # validates the parameters that select other defaults
        super().__init__(**self.get_mode_defaults() | params)
        if self.full and self.shared_by > 1:
            raise ParameterError("full: true samples no negatives to share.", "shared_by")
        if self.full and self.sampler != "uniform":
            raise ParameterError(
                "full: true samples no negatives, so it has no sampler.", "sampler"
            )
        if self.shared_by > 1:
            self.require_no_selection(f"shared_by: {self.shared_by}")
        if self._get_trainer_setting() and self.optimizer != "adam":
            raise ParameterError(
                f"{self._get_trainer_setting()} needs optimizer: adam.", "optimizer"
            )
        if self.cosine and not self._get_trainer_setting() and self.optimizer != "sgd":
            raise ParameterError(
                "cosine: true needs optimizer: sgd, full: true or shared_by above 1.", "optimizer"
            )
        if self.cosine and self.item_bias:
            raise ParameterError("cosine: true needs item_bias: false.", "item_bias")

    def get_mode_defaults(self) -> dict[str, Any]:
        """Return the defaults that depend on `cosine`, `full` and `shared_by`."""
        defaults = _FULL_DEFAULTS if self.full else _SHARED_DEFAULTS if self.shared_by > 1 else {}
        return (_COSINE_DEFAULTS if self.cosine else {}) | defaults

    def get_mode_domains(self) -> dict[str, SearchDomain]:
        """Return the search ranges that depend on `cosine`, `full` and `shared_by`."""
        domains: dict[str, SearchDomain] = {}
        if self.cosine:
            domains["temperature"] = Range(0.05, 0.5, log=True)
            domains["learning_rate"] = Range(1e-3, 0.05, log=True)
        if self.cosine or self._get_trainer_setting():
            domains["epochs"] = Range(10, 100, log=True)
        if self.shared_by > 1:
            domains["negatives"] = Range(32, 1024, log=True)
        return domains

    def get_shared_loss_settings(self) -> dict[str, Any]:
        """Return further fields of `SoftmaxObjective`."""
        return {}

    def _get_trainer_setting(self) -> str | None:
        """Return the setting that replaces the SGD engine with another trainer, if any."""
        if self.full:
            return "full: true"
        return f"shared_by: {self.shared_by}" if self.shared_by > 1 else None

    def create_loss(self) -> SampledLoss:
        return create_plackett_luce_loss(1, self.temperature)

    def create_update_rule(self) -> UpdateRule:
        return UpdateRule(normalize=True) if self.cosine else super().create_update_rule()

    def fit(self, train: Interactions, context: Context) -> None:
        if setting := self._get_trainer_setting():
            reject_overrides(
                self, setting, "create_loss", "create_sampling_kernel", "create_update_rule"
            )
            with self._open_trainer(train, context) as trainer:
                for epoch, learning_rate in self.iterate_learning_rates(context):
                    self.log_epoch_loss(trainer.train_epoch(learning_rate), epoch, context)
        else:
            super().fit(train, context)

    @contextmanager
    def _open_trainer(
        self, train: Interactions, context: Context
    ) -> Iterator[SharedSoftmaxTrainer | TorchTrainer[Any]]:
        objective = SoftmaxObjective(
            temperature=self.temperature,
            cosine=self.cosine,
            user_penalty=self.user_regularization,
            positive_penalty=self.positive_regularization,
            negative_penalty=self.negative_regularization,
            **self.get_shared_loss_settings(),
        )
        table, rng, threads = self.initialize_factors(train, context), context.rng, context.threads
        if not self.full:
            sizes = self.shared_by, self.negatives, table.width
            batches = SharedBatches(train.matrix, *sizes, self.create_sampling_kernel(), rng)
            if self.find_gpu() is None:
                with open_kernel_pool(max(threads - 1, 1)) as executor:
                    yield SharedSoftmaxTrainer(batches, table, objective, rng, executor, threads)
                return
        from rankbench.backends.torch.device import configure_torch
        from rankbench.backends.torch.factors import FullSoftmaxTrainer
        from rankbench.backends.torch.shared_negatives import SharedNegativeTrainer

        with configure_torch(self.device, rng, threads) as device:
            if self.full:
                yield FullSoftmaxTrainer(train.matrix, table, objective, rng, device)
            else:
                yield SharedNegativeTrainer(batches, table, objective, device)

    def compute_user_factors(self, histories: Interactions) -> Floats:
        if not self._get_trainer_setting():
            return super().compute_user_factors(histories)
        model, matrix = self.create_user_model(), histories.matrix
        if self.full:
            return fold_in_full_softmax(model, matrix, self.temperature)
        settings = self.temperature, self.get_shared_loss_settings().get("negative_weight", 0)
        sampler = self.create_sampling_kernel()
        return fold_in_shared_softmax(model, matrix, sampler, self.negatives, *settings)

    def requires(self) -> tuple[str, ...]:
        return ("torch",) if self.full or self.device.startswith("cuda") else ()

    def find_unsupported_setting(self, train: Interactions) -> str | None:
        return self._get_trainer_setting() or super().find_unsupported_setting(train)

    def search_space(self, taken: Collection[str] = ()) -> dict[str, SearchDomain]:
        unused = ["regularization"] * self.cosine + ["negatives"] * self.full
        space = super().search_space([*taken, *unused])
        space |= self.get_mode_domains()
        return {name: domain for name, domain in space.items() if name not in taken}
