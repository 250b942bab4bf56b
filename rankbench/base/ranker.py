"""The ranker contract: the base classes and their state."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array, issparse

from rankbench.base.context import Context
from rankbench.base.parameters import (
    Parameter,
    SearchDomain,
    collect_parameters,
    resolve_parameters,
)
from rankbench.data.interactions import Interactions
from rankbench.errors import RankerError, StateError

if TYPE_CHECKING:
    from torch import Tensor

FAMILIES = ("baseline", "pointwise", "pairwise", "listwise")

UserIndices = NDArray[np.intp]
ScoreMatrix = NDArray[np.floating[Any]]
FactorMatrix = NDArray[np.float32]


class Ranker(ABC):
    """A model that is fitted on training interactions and then scores all items for given users.

    A subclass sets `family` and implements `fit` and `score`; the other methods are optional. Its
    public annotated fields are its parameters, and `rankbench describe` shows its docstring.

    Parameters
    ----------
    **params
        Values for the declared parameters. They are validated and stored as attributes.
    """

    family: ClassVar[str]
    """One of FAMILIES."""
    paper: ClassVar[str] = ""
    """The citation that `rankbench describe` shows."""
    deterministic: ClassVar[bool] = False
    """Whether the scores are independent of the seed, so that one fit serves all runs."""
    personalized: ClassVar[bool] = True
    """Whether the conformance checks expect scores that depend on the user's interactions."""
    thread_safe: ClassVar[bool] = False
    """Whether `score` may be called concurrently. Each call must return a new array."""
    _configuration_names: ClassVar[tuple[str, ...]] = ("_given_names",)
    """The attributes that the constructor derives from the parameters. They are not state."""

    def __init__(self, **params: Any) -> None:
        vars(self).update(resolve_parameters(self.get_declared_parameters(), params))
        self._given_names = list(params)

    @abstractmethod
    def fit(self, train: Interactions, context: Context) -> None:
        """Fit the model.

        Parameters
        ----------
        train : Interactions
            The read-only training data. Some users and items may have no interactions.
        context : Context
            The random generator, thread count, device and epoch loop for this fit.
        """

    @abstractmethod
    def score(self, users: UserIndices) -> ScoreMatrix:
        """Score all items for users of the training data.

        Parameters
        ----------
        users : ndarray of shape (user_count,)
            Row indices of `train.matrix`.

        Returns
        -------
        ndarray of shape (user_count, item_count)
            Higher is better, and `-inf` means that the item is never recommended.
        """

    def score_histories(self, histories: Interactions) -> ScoreMatrix:
        """Score all items for users who are given by their interactions. Optional.

        Parameters
        ----------
        histories : Interactions
            A row for each user, over the items of the training data. The users may be new, or
            known ones with later events. Row indices are unrelated to those of the training data.

        Returns
        -------
        ndarray of shape (len(histories.user_ids), item_count)
        """
        raise RankerError(f"{type(self).__name__} does not implement score_histories.")

    def describe_history_limitation(self) -> str:
        """Return a sentence that says why histories cannot be scored with these parameters, or "".

        It is called before `fit`.
        """
        return ""

    def extend_catalogue(self, features: csr_array) -> Ranker:
        """Return a new fitted ranker that also scores items outside the training data. Optional.

        Parameters
        ----------
        features : csr_array of shape (new_item_count, feature_count)
            The new items, in the columns of `train.item_features`.

        Returns
        -------
        Ranker
            Its scores and histories have the new items after those of this ranker, which must not
            be modified.
        """
        raise RankerError(f"{type(self).__name__} does not implement extend_catalogue.")

    def describe_new_item_limitation(self) -> str:
        """Return why new items cannot be scored with these parameters, as a sentence, or ""."""
        return ""

    def uses_user_features(self) -> bool:
        """Return whether the fitted ranker's scores for histories depend on their `user_features`.

        It then also scores users who have features but no events.
        """
        return False

    def get_state(self) -> dict[str, Any]:
        """Return what `fit` learned. The default is every attribute that is not a parameter.

        Returns
        -------
        dict
            Numeric arrays, sparse matrices and JSON values by name. They are not copied.

        Raises
        ------
        StateError
            If an attribute has any other type. Then override `get_state` and `set_state`.
        """
        return validate_state(self, get_fitted_attributes(self))

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Restore the result of `get_state` in an unfitted ranker with the same parameters."""
        vars(self).update(state)

    def get_user_state_keys(self) -> Collection[str]:
        """Return the keys of `get_state` that hold data on individual users. Optional.

        A model can then be saved without them, so `set_state` and `score_histories` must work
        without them. If that is impossible, raise a `StateError` with the reason.
        """
        raise StateError(
            f"{type(self).__name__} does not declare which entries of its state hold user data. "
            "Implement get_user_state_keys."
        )

    def device_scorer(self) -> Callable[[UserIndices], Tensor] | None:
        """Return a `score` function whose result is a Torch tensor on a GPU, to rank it there."""
        return None

    def describe_device(self) -> str:
        """Return where `fit` computes on this machine: "cpu", or the name of the GPU."""
        return "cpu"

    def can_fit_together(self, train: Interactions) -> bool:
        """Return whether `fit_together` is faster on this machine than separate fits."""
        return False

    @classmethod
    def fit_together(
        cls, rankers: Sequence[Self], train: Interactions, contexts: Sequence[Context]
    ) -> None:
        """Fit several tuning trials, each to exactly the result of its own `fit`.

        Parameters
        ----------
        rankers : sequence of Ranker
            Instances of this class for which `can_fit_together` is true.
        train : Interactions
            The training data of all of them.
        contexts : sequence of Context
            One for each ranker.
        """
        for ranker, context in zip(rankers, contexts, strict=True):
            ranker.fit(train, context)

    @classmethod
    def get_declared_parameters(cls) -> dict[str, Parameter]:
        """Return the declaration of each parameter by name."""
        return collect_parameters(cls)

    @property
    def params(self) -> dict[str, Any]:
        """The value of each parameter by name."""
        return {name: getattr(self, name) for name in self.get_declared_parameters()}

    def search_space(self, taken: Collection[str] = ()) -> dict[str, SearchDomain]:
        """Return the domains that tuning searches. Override it if one depends on a parameter.

        Parameters
        ----------
        taken : collection of str
            The parameters to omit, because the spec sets or searches them itself.

        Returns
        -------
        dict
            A `Range` or a tuple of choices for each parameter.
        """
        return {
            name: parameter.search
            for name, parameter in self.get_declared_parameters().items()
            if parameter.search and name not in taken
        }

    def requires(self) -> tuple[str, ...]:
        """Return the optional modules that `fit` imports with these parameters, such as "torch"."""
        return ()

    def anneals(self) -> bool:
        """Return whether the learning rate decays, so that a plateau must not stop training."""
        return False

    def __repr__(self) -> str:
        values = ", ".join(f"{name}={value!r}" for name, value in self.params.items())
        return f"{type(self).__name__}({values})"


class FactorRanker(Ranker):
    """A ranker whose scores are dot products of user and item factors, which `fit` sets.

    Attributes
    ----------
    user_factors : ndarray of shape (user_count, dimension)
    item_factors : ndarray of shape (item_count, dimension)
    """

    thread_safe = True

    if TYPE_CHECKING:  # at run time, an annotation would declare a parameter
        user_factors: ScoreMatrix
        item_factors: ScoreMatrix

    def score(self, users: UserIndices) -> ScoreMatrix:
        return self.user_factors[users] @ self.item_factors.T

    def compute_user_factors(self, histories: Interactions) -> ScoreMatrix:
        """Fold in users: solve the model's objective for them with the item factors fixed.

        Optional. It provides `score_histories`, and may be called concurrently if `thread_safe`.

        Parameters
        ----------
        histories : Interactions
            As in `score_histories`. A row's result must not depend on the other rows.

        Returns
        -------
        ndarray of shape (len(histories.user_ids), dimension)
        """
        raise RankerError(f"{type(self).__name__} does not implement score_histories.")

    def compute_item_factors(self, features: csr_array) -> ScoreMatrix:
        """Return the factors of items outside the training data, from their features.

        Optional. It takes the place of `extend_catalogue`.

        Parameters
        ----------
        features : csr_array of shape (new_item_count, feature_count)
            In the columns of `train.item_features`.

        Returns
        -------
        ndarray of shape (new_item_count, dimension)
        """
        raise RankerError(f"{type(self).__name__} does not implement compute_item_factors.")

    def score_histories(self, histories: Interactions) -> ScoreMatrix:
        return self.compute_user_factors(histories) @ self.item_factors.T


def get_plain_factors(ranker: Ranker) -> tuple[FactorMatrix, FactorMatrix] | None:
    """Return the user and item factors if they are float32 and `score` is their dot product."""
    if getattr(ranker.score, "__func__", None) is not FactorRanker.score:
        return None
    assert isinstance(ranker, FactorRanker)
    users, items = ranker.user_factors, ranker.item_factors
    for factors in (users, items):
        if type(factors) is not np.ndarray or factors.dtype != np.float32 or factors.ndim != 2:
            return None
    return (users, items) if users.size and users.shape[1] == items.shape[1] else None


def select_device(ranker: Ranker, run_device: str | None) -> str:
    """Return `context.device`: the ranker's `device` parameter, else `run_device`, else "cpu"."""
    own_device = ranker.params.get("device")
    device = own_device if isinstance(own_device, str) else run_device
    return device if device and device != "auto" else "cpu"  # a GPU is used only on request


def get_fitted_attributes(ranker: Ranker, *caches: str) -> dict[str, Any]:
    """Return the attributes other than the parameters, what they determine, and `caches`."""
    excluded = {*ranker.get_declared_parameters(), *ranker._configuration_names, *caches}
    return {name: value for name, value in vars(ranker).items() if name not in excluded}


def validate_state(ranker: Ranker, state: Any) -> dict[str, Any]:
    """Return `state` as a dict, with NumPy scalars as 0-dimensional arrays."""
    ranker_name = type(ranker).__name__
    if not isinstance(state, Mapping) or not all(isinstance(name, str) for name in state):
        raise StateError(f"{ranker_name}.get_state must return a dict with str keys.")
    for name, value in state.items():
        is_array = type(value) is np.ndarray or isinstance(value, np.generic) or issparse(value)
        if not (value.dtype.kind in "biuf" if is_array else _is_json_value(value)):
            dtype = f" and dtype {value.dtype}" if is_array else ""
            raise StateError(
                f"The state of {ranker_name} has {name!r} of type {type(value).__name__}{dtype}, "
                "but only numeric arrays, sparse matrices and JSON values are supported. "
                "Implement get_state and set_state to convert it."
            )
    return {
        name: np.asarray(value) if isinstance(value, np.generic) else value
        for name, value in state.items()
    }


def _is_json_value(value: Any) -> bool:
    """Return whether JSON preserves the value's type. It does not for a tuple or an int key."""
    if type(value) is dict:
        return all(type(key) is str and _is_json_value(item) for key, item in value.items())
    if type(value) is list:
        return all(map(_is_json_value, value))
    return value is None or type(value) in (bool, int, float, str)
