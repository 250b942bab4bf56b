"""Checks of a ranker that reads features, or that scores new items or new users from them."""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from rankbench.base.conformance.checks import check_empty_rows, check_read_only
from rankbench.base.conformance.fixture import (
    MIN_AUC,
    ContractViolation,
    NotApplicable,
    RankerUnderTest,
    are_close,
    make_writable,
    require_finite,
)
from rankbench.base.conformance.optional_checks import copy_through_state
from rankbench.base.histories import explain_unsupported_histories, supports_histories
from rankbench.base.new_items import bind_new_items, supports_new_items
from rankbench.base.overrides import uses_user_features
from rankbench.errors import RankerError, StateError

_NEW_ITEM_COUNT = 30


def check_missing_features(test: RankerUnderTest) -> None:
    """Data without item or user features is handled"""
    if not (fields := _find_read_features(test)):
        raise NotApplicable
    for field in fields:
        advice = f"Handle train.{field} being None, or raise a RankerError that names data.{field}."
        changes: dict[str, Any] = {field: None}
        try:
            scores = test.score(test.fit(replace(test.data.to_interactions(), **changes)))
        except RankerError:
            continue
        except Exception as error:
            raise ContractViolation(
                f"It fails without {field} ({type(error).__name__}: {error}). {advice}"
            ) from error
        require_finite(scores, advice)


def check_new_items(test: RankerUnderTest) -> None:
    """A new item is scored like a training item with the same features and no events"""
    if not supports_new_items(test.fitted):
        raise NotApplicable
    data, item_count = test.data.remove_item_events(_NEW_ITEM_COUNT), test.data.seen.shape[1]
    ranker = test.fit(make_writable(data.to_interactions()), epochs=np.inf)
    expected = test.score(ranker)
    features = csr_array(data.item_features[:_NEW_ITEM_COUNT])
    extended = replace(test, data=data.append_items(_NEW_ITEM_COUNT))
    scores = extended.score(bind_new_items(ranker, features))
    require_finite(scores, f"The items from {item_count} on are new.")
    if not are_close(test.score(ranker), expected):
        raise ContractViolation("Scoring new items changed the fitted ranker. Modify a copy.")
    if not are_close(scores[:, :item_count], expected):
        raise ContractViolation(
            "New items changed the scores of the others. Append their columns, and learn nothing "
            "from their features."
        )
    if test.cls.personalized and not are_close(scores[:, item_count:], scores[:, :_NEW_ITEM_COUNT]):
        raise ContractViolation(
            "A new item's scores differ from those of an empty column of train.matrix with the "
            "same features. Evaluation on held-out items measures the latter, so compute both in "
            "the same way, without an id embedding or statistics over the new items."
        )
    if test.cls.personalized and (auc := data.compute_new_item_auc(expected)) < MIN_AUC:
        raise ContractViolation(
            f"The AUC among items without events is {auc:.2f}, but {MIN_AUC} is required. Score "
            "them from train.item_features."
        )
    if supports_histories(extended_ranker := bind_new_items(ranker, features)):
        users = slice(20)
        actual = extended.score_histories(extended_ranker, extended.data.select_users(users))
        if not are_close(
            actual[:, :item_count], test.score_histories(ranker, data.select_users(users))
        ):
            raise ContractViolation("New items changed the results of score_histories.")
    try:
        restored = copy_through_state(test, ranker, include_users=True)
    except StateError:
        return
    if not are_close(extended.score(bind_new_items(restored, features)), scores):
        raise ContractViolation(
            "The restored ranker gives new items other scores. Add what encodes them to get_state."
        )


def check_user_features(test: RankerUnderTest) -> None:
    """uses_user_features tells whether new users are scored from their features"""
    is_declared = uses_user_features(test.fitted)
    if not (is_declared or "user_features" in _find_read_features(test)):
        raise NotApplicable
    if reason := explain_unsupported_histories(test.fitted):
        if is_declared:
            raise ContractViolation(f"uses_user_features returns True, but: {reason}")
        raise NotApplicable
    ranker, users = test.converged, test.data.select_users(slice(100))
    histories = users.to_interactions(user_prefix="new-")
    scores = np.array(ranker.score_histories(histories), np.float64)
    featureless = np.array(
        ranker.score_histories(replace(histories, user_features=None)), np.float64
    )
    require_finite(featureless, "histories.user_features can be None.")
    if not is_declared:
        if not are_close(featureless, scores):
            raise ContractViolation(
                "The scores of histories depend on their user_features, which a saved model "
                "supplies only if uses_user_features returns True. Implement it."
            )
        return
    users = replace(users, event_counts=np.zeros_like(users.event_counts))
    scores = test.score_histories(ranker, users)
    require_finite(scores, "A user can have features and no events.")
    if test.cls.personalized and (auc := users.compute_auc(scores)) < MIN_AUC:
        raise ContractViolation(
            f"The AUC of users who have features and no events is {auc:.2f}, but {MIN_AUC} is "
            "required. Read histories.user_features, or let uses_user_features return False."
        )


def _find_read_features(test: RankerUnderTest) -> list[str]:
    """Return the fields of the training data whose matrix `fit` reads."""
    fields = "item_features", "user_features"
    return [name for name in fields if "matrix" in vars(getattr(test.accessed_train, name))]


FEATURE_CHECKS = {
    check_missing_features: check_read_only,
    check_new_items: check_empty_rows,
    check_user_features: check_read_only,
}
