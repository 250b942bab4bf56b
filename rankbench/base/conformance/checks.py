"""Checks of the required contract. Each function's docstring is shown as its description."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from rankbench.base.conformance.fixture import (
    EMPTY_ROW_ADVICE,
    MIN_AUC,
    ContractViolation,
    NotApplicable,
    RankerUnderTest,
    get_arrays,
    make_writable,
    require_finite,
)
from rankbench.base.data_size import DataSize
from rankbench.base.defaults import derive_defaults
from rankbench.base.parameters import Range
from rankbench.base.ranker import Ranker
from rankbench.errors import InputError

_DATA_SIZES = DataSize(20, 10, 50), DataSize(6000, 4000, 10**6), DataSize(10**6, 10**6, 10**7)


def check_shape(test: RankerUnderTest) -> None:
    """score returns a row for each requested user and a column for each item"""
    test.reference_scores  # noqa: B018
    test.score(test.fitted, [1])


def check_finite(test: RankerUnderTest) -> None:
    """No score is NaN or +inf"""
    require_finite(
        test.reference_scores,
        "Look for a division by zero, a logarithm of zero or a learning rate that is too high.",
    )


def check_reproducibility(test: RankerUnderTest) -> None:
    """The same seed gives the same scores"""
    if not test.matches_reference(test.score(test.fit())):
        raise ContractViolation(
            "Two fits with the same seed differ. Draw all random numbers from context.rng, seed "
            "other libraries from it, and keep no state in the class or the module."
        )


def check_batches(test: RankerUnderTest) -> None:
    """A user's scores do not depend on the other users in the batch"""
    shuffled = np.random.default_rng(0).permutation(test.users)
    scores = np.empty_like(test.reference_scores)
    for users in np.split(shuffled, [1, 2, 9, 100]):
        scores[users] = test.score(test.fitted, users)
    if not test.matches_reference(scores):
        raise ContractViolation(
            "The scores changed with other batches and another order of users. Compute row n from "
            "users[n] alone: no statistics over the batch, no dropout and no random draws."
        )


def check_read_only(test: RankerUnderTest) -> None:
    """The training data is not modified"""
    advice = "All rankers share the training data, so modify a copy, such as train.matrix.copy()."
    train = make_writable(test.data.to_interactions())
    test.score(test.fit(train))
    actual = get_arrays(train)
    for name, expected in get_arrays(test.data.to_interactions()).items():
        if not np.array_equal(actual[name], expected) or actual[name].dtype != expected.dtype:
            raise ContractViolation(f"train.{name} was modified. {advice}")
    try:
        test.score(test.fit(test.data.to_interactions()))
    except Exception as error:
        raise ContractViolation(f"It fails on read-only arrays ({error}). {advice}") from error


def check_empty_rows(test: RankerUnderTest) -> None:
    """Users and items without training interactions or features get valid scores"""
    ranker = test.fit(make_writable(test.data.add_empty_rows().to_interactions()))
    require_finite(
        test.score(ranker),
        f"A split can leave a user or an item without interactions, and a row of features can be "
        f"empty. {EMPTY_ROW_ADVICE}",
    )


def check_determinism(test: RankerUnderTest) -> None:
    """With deterministic = True, the scores do not depend on the seed"""
    if not test.cls.deterministic:
        raise NotApplicable
    if not test.matches_reference(test.score(test.fit(seed=1)), tolerance=1e-3):
        raise ContractViolation(
            "Another seed gives other scores, but a deterministic ranker is fitted only once. "
            "Remove `deterministic = True`."
        )


def check_thread_count(test: RankerUnderTest) -> None:
    """The scores do not depend on context.threads"""
    if not test.matches_reference(test.score(test.fit(threads=2)), tolerance=1e-3):
        raise ContractViolation(
            "1 and 2 threads give different scores. Partition the work and the random draws by "
            "the data, never by context.threads, and let no two threads write to the same element."
        )


def check_thread_safety(test: RankerUnderTest) -> None:
    """With thread_safe = True, score can be called concurrently"""
    if not test.cls.thread_safe:
        raise NotApplicable
    with ThreadPoolExecutor(4) as pool:
        scores = list(map(np.asarray, pool.map(test.fitted.score, np.split(test.users, 8))))
    if not test.matches_reference(np.concatenate(scores)):
        raise ContractViolation(
            "Concurrent calls of score give wrong results. Return a new array from each call and "
            "keep no state between calls, or set `thread_safe = False`."
        )


def check_intermediate_scores(test: RankerUnderTest) -> None:
    """score works after each epoch, and calling it does not affect training"""
    intermediate_scores = []

    def record_scores(ranker: Ranker) -> None:
        try:
            intermediate_scores.append(test.score(ranker))
        except Exception as error:
            raise ContractViolation(
                f"score failed after an epoch ({type(error).__name__}: {error}). Early stopping "
                "and pruning call it there, so set what it needs inside the context.epochs loop."
            ) from error

    scores = test.score(test.fit(on_epoch_end=record_scores))
    if not intermediate_scores:
        raise NotApplicable
    if not test.matches_reference(scores):
        raise ContractViolation(
            "Calling score after each epoch changed the final scores. In score, draw nothing from "
            "context.rng and cache nothing that training invalidates."
        )


def check_search_space(test: RankerUnderTest) -> None:
    """The bounds and choices of the search space are valid parameter values"""
    if not (space := test.create_ranker().search_space(test.params)):
        raise NotApplicable
    for name, domain in space.items():
        for value in (domain.low, domain.high) if isinstance(domain, Range) else domain:
            try:
                test.create_ranker(**{name: value})
            except InputError as error:
                raise ContractViolation(
                    f"Tuning may try {name} = {value!r}, but: {error} Change the range in param()."
                ) from error


def check_derived_defaults(test: RankerUnderTest) -> None:
    """The defaults from derive are valid parameter values for small and large data"""
    ranker = test.create_ranker()
    for size in _DATA_SIZES:
        try:
            if not (defaults := derive_defaults(ranker, size)):
                raise NotApplicable
            test.create_ranker(**defaults)
        except InputError as error:
            raise ContractViolation(
                f"{error} Change derive in param(), so that it gives a valid value for {size}."
            ) from error


def check_accuracy(test: RankerUnderTest) -> None:
    """With personalized = True, it learns the clusters in synthetic data"""
    if not test.cls.personalized:
        raise NotApplicable
    scores = test.score(test.converged)
    require_finite(scores, "Training diverged in its later epochs. Lower the learning rate.")
    auc = test.data.compute_auc(scores)
    if auc < 1 - MIN_AUC:
        raise ContractViolation(
            f"The AUC is {auc:.2f}, far below the 0.5 of random scores. "
            "Higher scores must mean better items."
        )
    if auc < MIN_AUC:
        raise ContractViolation(
            f"The AUC is {auc:.2f}, but {MIN_AUC} is required; random scores give 0.5. Check the "
            "update rule and the default number of epochs. If the scores are meant to be the same "
            "for all users, set `personalized = False`."
        )


REQUIRED_CHECKS = {
    check_shape: None,
    check_finite: check_shape,
    check_reproducibility: check_finite,
    check_batches: check_finite,
    check_read_only: check_shape,
    check_empty_rows: check_finite,
    check_determinism: check_reproducibility,
    check_thread_count: check_reproducibility,
    check_thread_safety: check_batches,
    check_intermediate_scores: check_reproducibility,
    check_search_space: None,
    check_derived_defaults: None,
    check_accuracy: check_finite,
}
"""The checks in order, each with the check that must pass before it can run."""
