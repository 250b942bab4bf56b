"""The base class of factor models with a sampled loss. It imports without Torch."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from math import isfinite
from typing import Any, Literal

import numpy as np
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from rankbench.backends.numba.sgd.batch import FactorTable
from rankbench.backends.numba.sgd.engine import SGDEngine, fill_random_factors
from rankbench.backends.numba.sgd.fold_in import fold_in_sampled
from rankbench.backends.numba.sgd.grid import Grid
from rankbench.backends.numba.sgd.losses import SampledLoss
from rankbench.backends.numba.sgd.optimizers import UpdateRule, scale_penalties
from rankbench.backends.numba.sgd.samplers import SamplingKernel
from rankbench.backends.numba.sgd.user_descent import UserModel
from rankbench.backends.numba.simd import LANES, Floats, allocate_aligned
from rankbench.base.context import Context
from rankbench.base.data_size import choose_factor_count, interpolate_by
from rankbench.base.gradient import GradientRanker, require_negatives
from rankbench.base.parameters import Parameter, Range, SearchDomain, collect_parameters, param
from rankbench.base.ranker import FactorRanker
from rankbench.base.sampler import (
    BUILT_IN_SAMPLERS,
    ItemWeights,
    Sampler,
    SamplerReference,
    compute_valid_weights,
    find_sampler,
)
from rankbench.data.interactions import Interactions
from rankbench.errors import InputError, ParameterError
from rankbench.runtime.memory import require_memory
from rankbench.runtime.threads import open_kernel_pool

MAX_SAMPLED_ITEMS = 1 << 16
"""The limit on the items drawn for one example. A thread's buffers take 2 KB for each."""

_SAMPLE_SIZES = ("positives", "negatives", "pool", "max_draws")
_SAMPLER_PARAMETERS = {"pool", "exponent", "mean_rank"}  # which BPR declares for every sampler
_PENALTIES = ("user_regularization", "positive_regularization", "negative_regularization")
_ADAM_RATE, _ADAM_RATE_RANGE = 0.003, Range(3e-4, 0.03, log=True)


def declare_penalty(
    default: float, doc: str = "", by_scale: dict[float, float] | None = None
) -> Any:
    """Declare an L2 penalty that is searched around `default`, as each loss has its own scale.

    `by_scale` maps values of `DataSize.scale` to the default for such data.
    """
    low, high = round(default / 4, 6), round(default * 5, 6)
    derive = interpolate_by("scale", by_scale) if by_scale else None
    return param(default, low=low, high=high, log=True, derive=derive, doc=doc)


def declare_factor_count() -> Any:
    """Declare `factors` with a default that depends on the number of items."""
    return param(64, low=32, high=128, log=True, derive=choose_factor_count)


def declare_item_bias() -> Any:
    """Declare `item_bias`. Without it, the shortest histories score far below popularity."""
    return param(False, derive=lambda size: size.items_per_user < 5)


class _CombinedParameters:
    """`get_declared_parameters` that, on an instance, includes the parameters of its sampler."""

    def __get__(self, ranker: SGDRanker | None, cls: type) -> Callable[[], dict[str, Parameter]]:
        if ranker is None or not (sampler := getattr(ranker, "_sampler_class", None)):
            return partial(collect_parameters, cls)
        return partial(ranker.combine_parameters, sampler)


class SGDRanker(GradientRanker, FactorRanker):
    """A factor model that the Numba engine trains. A subclass implements `create_loss`."""

    _configuration_names = ("_given_names", "_sampler", "_sampler_class")
    get_declared_parameters = _CombinedParameters()
    _item_weights: ItemWeights = None

    factors: PositiveInt = param(64, low=32, high=256, log=True, doc="Embedding dimension.")
    epochs: PositiveInt = param(
        100,
        low=30,
        high=200,
        log=True,
        doc="Number of epochs. Each draws as many positives as there are training pairs.",
    )
    learning_rate: PositiveFloat = param(
        0.08,
        low=0.02,
        high=0.25,
        log=True,
        doc=f"Learning rate in the first epoch. With optimizer: adam, the default is {_ADAM_RATE}.",
    )
    optimizer: Literal["sgd", "adam"] = param(
        "sgd", doc="Update rule. adam updates the moments of the sampled rows only."
    )
    regularization: NonNegativeFloat | None = param(
        None, doc="Default for the user, positive and negative regularization."
    )
    user_regularization: NonNegativeFloat = declare_penalty(
        0.025, "L2 penalty on the user embedding of an example."
    )
    positive_regularization: NonNegativeFloat = declare_penalty(
        0.005, "L2 penalty on each positive item's embedding."
    )
    negative_regularization: NonNegativeFloat = declare_penalty(
        0.01, "L2 penalty on the negative items' embeddings, averaged over the negatives."
    )
    negatives: PositiveInt = param(1, doc="Number of negative items in an example.")
    sampler: SamplerReference = param(
        "uniform",
        doc="Negative sampler: uniform, popularity, hardest, adaptive, an installed one or "
        "file.py:Class. It is tuned only if the spec searches it.",
    )
    item_bias: bool = param(False, doc="Whether a learned item bias is added to the scores.")
    init_scale: PositiveFloat = param(0.1, doc="Approximate norm of the initial embeddings.")

    def __init__(self, **params: Any) -> None:
        if params.get("regularization") is not None:
            params = dict.fromkeys(_PENALTIES, params["regularization"]) | params
        if self._is_switched_to_adam(params.get("optimizer")):
            params = {"learning_rate": _ADAM_RATE} | params
        self._sampler_class = self._find_sampler_class(params)
        super().__init__(**params)
        names = self._sampler_class.get_declared_parameters()
        self._sampler = self._sampler_class(**{name: getattr(self, name) for name in names})
        for name in _SAMPLE_SIZES:
            if isinstance(size := getattr(self, name, None), int) and size > MAX_SAMPLED_ITEMS:
                message = f"{name} must be at most {MAX_SAMPLED_ITEMS:,}, not {size:,}."
                raise ParameterError(message, name)
        if not isinstance(pool := self._sampler.pool, int) or pool < 1:
            raise ParameterError(f"pool must be a positive integer, not {pool!r}.", "pool")
        if (draw_count := self.negatives * pool) > MAX_SAMPLED_ITEMS:
            raise ParameterError(
                f"negatives × pool must be at most {MAX_SAMPLED_ITEMS:,}, not {draw_count:,}.",
                "negatives" if self.negatives >= pool else "pool",
            )

    @classmethod
    def combine_parameters(cls, sampler: type[Sampler]) -> dict[str, Parameter]:
        """Return the declarations of the ranker's parameters and of those of `sampler`."""
        own, added = collect_parameters(cls), sampler.get_declared_parameters()
        # A ranker can redeclare a parameter of a built-in sampler, as bpr-dns does.
        return own | added | (own if sampler in BUILT_IN_SAMPLERS.values() else {})

    @classmethod
    def _is_switched_to_adam(cls, optimizer: Any) -> bool:
        """Return whether `optimizer` is Adam, although the declared learning rates are for SGD."""
        rankers = (base for base in cls.__mro__ if issubclass(base, SGDRanker))
        owner = next(base for base in rankers if "learning_rate" in vars(base))
        return bool(optimizer == "adam" != collect_parameters(owner)["optimizer"].default)

    @classmethod
    def _find_sampler_class(cls, params: dict[str, Any]) -> type[Sampler]:
        own = collect_parameters(cls)
        value = own["sampler"].validate("sampler", params.get("sampler", own["sampler"].default))
        try:
            sampler = find_sampler(value)
        except InputError as error:
            raise ParameterError(str(error), "sampler") from None
        for name in own.keys() & sampler.get_declared_parameters().keys() - _SAMPLER_PARAMETERS:
            raise ParameterError(
                f"{name} is a parameter of both {cls.__name__} and {sampler.__name__}. Rename it "
                "in the sampler.",
                "sampler",
            )
        return sampler

    def require_no_selection(self, setting: str) -> None:
        """Raise an error if the sampler does more than to weight the items."""
        if type(self._sampler.create_kernel(None)) is not SamplingKernel:
            raise ParameterError(
                f"With {setting}, a sampler can only weight the items, but "
                f"{self._sampler_class.__name__} depends on the scores.",
                "sampler",
            )

    @abstractmethod
    def create_loss(self) -> SampledLoss:
        """Return the loss of one example."""

    def create_sampling_kernel(self) -> SamplingKernel:
        """Return the backends' form of the sampler. It needs `initialize_factors` first."""
        return self._sampler.create_kernel(self._item_weights)

    def create_update_rule(self) -> UpdateRule:
        """Return the rule that applies the gradients."""
        return UpdateRule(use_adam=self.optimizer == "adam")

    def count_factors(self) -> int:
        """Return the number of columns of `item_factors`, without the bias."""
        return self.factors

    def count_row_columns(self, width: int) -> int:
        """Return the length of a row of the engine's table, for vectors of `width` columns."""
        return self.create_update_rule().count_columns(width)

    def create_engine(
        self, train: Interactions, table: FactorTable, max_block_count: int, **fields: Any
    ) -> SGDEngine:
        """Return the engine for the initialized `table`, given its other `fields` but the grid."""
        return SGDEngine(table, grid=Grid.from_matrix(train.matrix, max_block_count), **fields)

    def search_space(self, taken: Collection[str] = ()) -> dict[str, SearchDomain]:
        space = super().search_space([*taken, *_PENALTIES] if "regularization" in taken else taken)
        if self._is_switched_to_adam(self.optimizer) and "learning_rate" in space:
            space["learning_rate"] = _ADAM_RATE_RANGE
        return space

    def fit(self, train: Interactions, context: Context) -> None:
        with self.open_engine(train, context) as engine:
            for epoch, learning_rate in self.iterate_learning_rates(context):
                if not engine.train_epoch(learning_rate):
                    raise self.create_divergence_error(epoch)
                if (loss := engine.estimate_loss()) is not None and isfinite(loss):
                    context.log_metrics(loss=loss)

    def compute_user_factors(self, histories: Interactions) -> Floats:
        loss, sampler = self.create_loss(), self.create_sampling_kernel()
        model = self.create_user_model(loss.positive_count)
        return fold_in_sampled(model, histories.matrix, loss, sampler, self.negatives)

    def create_user_model(self, positive_count: int = 1) -> UserModel:
        """Return the fitted items, with the penalty and the constraints on a user's embedding."""
        return UserModel(
            item_factors=self.item_factors,
            penalty=self.user_regularization * positive_count,
            bias_column=self.count_factors() if self.item_bias else -1,
            normalize=self.create_update_rule().normalize,
        )

    def get_user_state_keys(self) -> Collection[str]:
        return ("user_factors",)

    @contextmanager
    def open_engine(self, train: Interactions, context: Context) -> Iterator[SGDEngine]:
        """Initialize the factors, and yield an engine that trains them in place."""
        table = self.initialize_factors(train, context, for_engine=True)
        loss, sampler = self.create_loss(), self.create_sampling_kernel()
        max_block_count = sampler.get_max_block_count(len(train.item_ids))
        if loss.positive_count > 1:  # a cell needs that many items of a typical user
            typical_degree = np.average(train.items_per_user, weights=train.items_per_user)
            max_block_count = min(max_block_count, int(typical_degree / loss.positive_count))
        with open_kernel_pool(context.threads) as executor:
            yield self.create_engine(
                train,
                table,
                max_block_count,
                item_factors=self.item_factors,
                sampler=sampler,
                loss=loss,
                update_rule=self.create_update_rule(),
                penalties=self.compute_penalties(loss.positive_count),
                rng=context.rng,
                executor=executor,
                thread_count=context.threads,
            )

    def initialize_factors(
        self, train: Interactions, context: Context, *, for_engine: bool = False
    ) -> FactorTable:
        """Return a random factor table, and make `user_factors` and `item_factors` views of it.

        With `for_engine`, the table also has the buffer rows and optimizer state of `SGDEngine`.
        """
        require_negatives(train)
        self._item_weights = compute_valid_weights(self._sampler, train)
        (user_count, item_count), rule = train.matrix.shape, self.create_update_rule()
        factor_count = self.count_factors()
        row_count, dimension = user_count + item_count, factor_count + self.item_bias
        width = -(-dimension // LANES) * LANES
        shape = row_count, width
        if for_engine:
            shape = row_count + item_count, self.count_row_columns(width)
        purpose = f"A model of {self.factors:,} factors"
        require_memory(4 * shape[0] * shape[1], purpose, "Reduce factors.")
        values = allocate_aligned(*shape)
        embeddings = values[:row_count]
        fill_random_factors(embeddings, factor_count, self.init_scale, context.rng, context.threads)
        embeddings[:user_count, factor_count:dimension] = 1
        self.user_factors, self.item_factors = np.split(embeddings[:, :dimension], [user_count])
        if rule.normalize:
            for factors in (self.user_factors, self.item_factors):
                factors /= np.linalg.norm(factors, axis=1, keepdims=True)
        slot_count = 1 + self.create_loss().positive_count + self.negatives
        bias_column = factor_count if self.item_bias else -1
        return FactorTable(values, values, width, slot_count, bias_column)

    def compute_penalties(self, positive_count: int = 1) -> Floats:
        """Return the L2 penalty on each row of an example: the user, positives, then negatives."""
        user, positive, negative = (getattr(self, name) for name in _PENALTIES)
        return scale_penalties((user, positive, negative), positive_count, self.negatives)
