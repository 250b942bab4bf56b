"""Checks of the optional parts of the contract. Each applies only to a ranker that uses it."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from math import isfinite

import numpy as np

from rankbench.base.conformance.checks import (
    check_batches,
    check_finite,
    check_read_only,
    check_reproducibility,
)
from rankbench.base.conformance.fixture import (
    EMPTY_ROW_ADVICE,
    MIN_AUC,
    ContractViolation,
    NotApplicable,
    RankerUnderTest,
    are_close,
    require_finite,
)
from rankbench.base.histories import find_history_provider, supports_histories
from rankbench.base.overrides import find_implementation, is_built_in
from rankbench.base.ranker import Ranker, select_device
from rankbench.base.sequence_ranker import SequenceRanker
from rankbench.base.state import export_state, restore_state
from rankbench.errors import RankerError, StateError


def check_events(test: RankerUnderTest) -> None:
    """train.events is also handled when the data has no timestamps"""
    if "events" not in vars(test.accessed_train):
        raise NotApplicable
    advice = "Handle train.events.times being None, or raise a RankerError that says so."
    try:
        scores = test.score(test.fit(test.data.to_interactions(has_times=False)))
    except RankerError:
        return
    except Exception as error:
        raise ContractViolation(
            f"It fails without timestamps ({type(error).__name__}: {error}). {advice}"
        ) from error
    require_finite(scores, advice)


def check_device(test: RankerUnderTest) -> None:
    """It can be fitted and scored on each available context.device"""
    if "device" not in test.context_accesses:
        raise NotApplicable
    for device in dict.fromkeys(select_device(test.fitted, name) for name in _list_devices()):
        ranker = test.fit(device=device)
        scores = test.score(ranker)
        require_finite(scores, f"This is with context.device = {device!r}.")
        if device == "cpu" and (description := ranker.describe_device()) != "cpu":
            raise ContractViolation(
                f"context.device is 'cpu', but describe_device returns {description!r}."
            )
        scorer = ranker.device_scorer()
        if scorer and not are_close(np.asarray(scorer(test.users).cpu()), scores, tolerance=1e-3):
            raise ContractViolation(
                f"With context.device = {device!r}, device_scorer and score give different scores."
            )


def check_causality(test: RankerUnderTest) -> None:
    """compute_queries reads only the earlier events of the same sequence"""
    if not isinstance(ranker := test.fitted, SequenceRanker):
        raise NotApplicable
    import torch

    batch = next(iter(ranker.create_batches(2 * ranker.max_length)))
    items, positions = batch.items, batch.positions
    with torch.no_grad():
        expected = ranker.compute_queries(items, positions).cpu().numpy()
        for column in range(min(items.shape[1], 64)):
            window = 0, slice(column - int(positions[0, column]), column + 1)
            other_items = (items + 1) % len(ranker.train.item_ids)
            other_items[window] = items[window]
            actual = ranker.compute_queries(other_items, positions).cpu().numpy()
            if not are_close(actual[window], expected[window]):
                raise ContractViolation(
                    "A query changed with a later event or another sequence, so training can read "
                    "its target. Column c may depend only on the columns c - positions[row, c] to "
                    "c of its row."
                )


def check_logged_metrics(test: RankerUnderTest) -> None:
    """The values passed to context.log_metrics are finite"""
    if not test.logged_metrics:
        raise NotApplicable
    for name, value in test.logged_metrics:
        if not isfinite(value):
            raise ContractViolation(
                f"context.log_metrics got {name} = {value}. Look for an overflow, or a mean over "
                "no examples."
            )


def check_histories(test: RankerUnderTest) -> None:
    """score_histories scores new users from their interactions"""
    if not supports_histories(test.fitted):
        raise NotApplicable
    with _skip_errors_unless_implemented(test, find_history_provider(test.fitted)):
        _check_history_scores(test, test.converged)


def _check_history_scores(test: RankerUnderTest, ranker: Ranker) -> None:
    training_scores = test.score(ranker)
    # A shuffled subset, so that using a row index as a training user gives an AUC near 0.5.
    new_users = test.data.select_users(np.random.default_rng(0).permutation(test.users)[:100])
    scores = test.score_histories(ranker, new_users)
    require_finite(scores, "It was returned by score_histories.")
    require_finite(
        test.score_histories(ranker, new_users.add_empty_rows()),
        f"The input of score_histories can have empty rows and columns. {EMPTY_ROW_ADVICE}",
    )
    if not are_close(test.score(ranker), training_scores):
        raise ContractViolation("score_histories changed the results of score. Modify a copy.")
    if test.cls.personalized and (auc := new_users.compute_auc(scores)) < MIN_AUC:
        raise ContractViolation(
            f"The AUC of score_histories is {auc:.2f}, but {MIN_AUC} is required. Compute row n "
            "from row n of histories, which is unrelated to row n of the training data."
        )
    if not are_close(test.score_histories(ranker, new_users.select_users(slice(9))), scores[:9]):
        raise ContractViolation(
            "score_histories gives a user other scores in another batch. Use no statistics over "
            "the batch and no random draws."
        )


def check_state(test: RankerUnderTest) -> None:
    """set_state(get_state()) gives a new instance the same scores"""
    ranker = test.fit()
    providers = [find_implementation(ranker, name) for name in ("get_state", "set_state")]
    with _skip_errors_unless_implemented(test, *providers):
        restored = copy_through_state(test, ranker, include_users=True)
        is_equal = test.matches_reference(test.score(restored))
        if is_equal and supports_histories(ranker):
            is_equal = _have_equal_history_scores(test, restored, ranker)
        if not is_equal:
            raise ContractViolation(
                "The restored ranker gives other scores. get_state must return everything that "
                "scoring reads, and set_state must restore it."
            )


def check_user_state(test: RankerUnderTest) -> None:
    """get_user_state_keys lists all user data, and histories do not need it"""
    if not (provider := find_implementation(test.fitted, "get_user_state_keys")):
        raise NotApplicable
    ranker = test.fit()
    with _skip_errors_unless_implemented(test, provider):
        # Other sizes, such as a parameter, are unlikely to equal this user count.
        smaller = test.fit(test.data.select_users(slice(397)).to_interactions())
        for key, value in export_state(smaller, include_users=False).items():
            if {397, 398} & set(getattr(value, "shape", ())):  # 398 for an indptr
                raise ContractViolation(
                    f"{key!r} has an entry for each user. Add it to get_user_state_keys."
                )
        restored = copy_through_state(test, ranker, include_users=False)
        if not _have_equal_history_scores(test, restored, ranker):
            raise ContractViolation("score_histories depends on an entry in get_user_state_keys.")


@contextmanager
def _skip_errors_unless_implemented(
    test: RankerUnderTest, *providers: type | None
) -> Iterator[None]:
    """Fail only for optional methods that the author wrote, and not for unsupported state."""
    try:
        yield
    except Exception as error:
        is_own = all(cls and is_built_in(cls) == is_built_in(test.cls) for cls in providers)
        if is_own and not isinstance(error, StateError):
            raise
        raise NotApplicable(str(error) or type(error).__name__) from error


def copy_through_state(test: RankerUnderTest, ranker: Ranker, include_users: bool) -> Ranker:
    restored = test.create_ranker()
    restore_state(restored, deepcopy(export_state(ranker, include_users=include_users)))
    return restored


def _have_equal_history_scores(test: RankerUnderTest, first: Ranker, second: Ranker) -> bool:
    data = test.data.select_users(slice(20))
    return are_close(test.score_histories(first, data), test.score_histories(second, data))


def _list_devices() -> list[str]:
    torch = sys.modules.get("torch")  # imported by now if the ranker uses it
    return ["cpu", "cuda"] if torch and torch.cuda.is_available() else ["cpu"]


OPTIONAL_CHECKS = {
    check_events: check_read_only,
    check_device: check_finite,
    check_causality: check_finite,
    check_logged_metrics: check_finite,
    check_histories: check_batches,
    check_state: check_reproducibility,
    check_user_state: check_batches,
}
