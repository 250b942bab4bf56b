"""Score items outside the training data from their features."""

from dataclasses import replace
from inspect import getattr_static

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from rankbench.base.histories import DerivedRanker, check_shape, explain_unsupported_histories
from rankbench.base.overrides import (
    find_implementation,
    is_built_in,
    is_overridden_below,
    uses_user_features,
)
from rankbench.base.ranker import FactorRanker, Ranker, ScoreMatrix
from rankbench.data.events import Events
from rankbench.data.interactions import Interactions
from rankbench.errors import RankerError
from rankbench.runtime.threads import limit_blas_threads


def supports_new_items(ranker: Ranker) -> bool:
    """Return whether `bind_new_items` accepts the ranker. It need not be fitted."""
    return not explain_unsupported_new_items(ranker)


def explain_unsupported_new_items(ranker: Ranker) -> str:
    """Return why the ranker cannot score new items, as a sentence, or "" if it can."""
    name, method = type(ranker).__name__, "extend_catalogue"
    if find_implementation(ranker, "describe_new_item_limitation") and (
        reason := ranker.describe_new_item_limitation()
    ):
        return reason
    scorer = provider = find_implementation(ranker, method)
    if not provider and isinstance(ranker, FactorRanker):
        method = "compute_item_factors"
        scorer, provider = FactorRanker, find_implementation(ranker, method)
    if not (provider and scorer):
        return f"{name} does not score items from their features."
    # An inherited implementation does not know about a plugin's changes to the model.
    if is_overridden_below(ranker, "score", scorer):
        return f"{name} overrides score, but not extend_catalogue."
    if is_built_in(provider) and is_overridden_below(ranker, "fit", provider):
        return f"{name} overrides fit, but not {method}."
    return ""


def bind_new_items(ranker: Ranker, features: csr_array) -> Ranker:
    """Return a ranker whose items are those of `ranker`, followed by new ones.

    Parameters
    ----------
    ranker : Ranker
        A fitted ranker. It is not modified.
    features : csr_array of shape (new_item_count, feature_count)
        In the columns of `train.item_features`.

    Returns
    -------
    Ranker
        Its scores have a column for each old and new item, and so must its histories: see
        `resize_histories`. It is a plain FactorRanker if `ranker` has `compute_item_factors`.
    """
    if reason := explain_unsupported_new_items(ranker):
        raise RankerError(reason)
    with limit_blas_threads():
        if find_implementation(ranker, "extend_catalogue"):
            extended = ranker.extend_catalogue(features)
            if not isinstance(extended, Ranker) or extended is ranker:
                raise RankerError("extend_catalogue must return a new ranker, such as a copy.")
            return extended
        assert isinstance(ranker, FactorRanker)
        return _ExtendedFactorRanker(ranker, features)


def resize_histories(histories: Interactions, item_ids: NDArray[np.object_]) -> Interactions:
    """Append empty columns or drop the last ones, so that the items are `item_ids`."""
    events = histories.events
    positions = np.arange(len(events), dtype=np.int32)
    columns = events.users, events.items, events.weights, events.times
    resized = Events(histories.user_ids, item_ids, *columns, positions=positions)
    item_features = histories.item_features
    return replace(
        Interactions.from_events(resized.select_rows(events.items < len(item_ids)).sort_by_pair()),
        user_features=histories.user_features,
        item_features=item_features and item_features.select_ids(item_ids),
    )


class _ExtendedFactorRanker(DerivedRanker, FactorRanker):
    """Folds users in from the trained items alone, which are all that `ranker` knows."""

    def __init__(self, ranker: FactorRanker, features: csr_array) -> None:
        vars(self)["thread_safe"] = ranker.thread_safe
        self._ranker, trained = ranker, ranker.item_factors
        factors = ranker.compute_item_factors(features)
        check_shape(factors, (features.shape[0], trained.shape[1]), "compute_item_factors")
        self.user_factors = ranker.user_factors
        self.item_factors = np.concatenate([trained, factors], dtype=trained.dtype)

    def compute_user_factors(self, histories: Interactions) -> ScoreMatrix:
        item_ids = histories.item_ids[: len(self._ranker.item_factors)]
        trained = resize_histories(histories, item_ids)
        factors = np.array(self._ranker.compute_user_factors(trained))
        # Otherwise a user who has only new items would be scored like one without events.
        rows = np.flatnonzero((trained.items_per_user == 0) & (histories.items_per_user > 0))
        sums = histories.matrix[rows] @ self.item_factors
        factors[rows] += sums / histories.items_per_user[rows, None]
        return factors

    def compute_item_factors(self, features: csr_array) -> ScoreMatrix:
        return self._ranker.compute_item_factors(features)

    def describe_history_limitation(self) -> str:
        ranker = self._ranker
        if getattr_static(ranker, "score_histories") is not FactorRanker.score_histories:
            return f"{type(ranker).__name__} overrides score_histories, but not extend_catalogue."
        return explain_unsupported_histories(ranker)

    def uses_user_features(self) -> bool:
        return uses_user_features(self._ranker)
