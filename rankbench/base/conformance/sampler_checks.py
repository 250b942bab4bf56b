"""Checks of a `Sampler`: first of its own methods, and then of a ranker that uses it."""

import numpy as np

from rankbench.base.conformance.checks import (
    check_derived_defaults,
    check_finite,
    check_reproducibility,
    check_search_space,
    check_shape,
    check_thread_count,
)
from rankbench.base.conformance.fixture import (
    EMPTY_ROW_ADVICE,
    ContractViolation,
    RankerUnderTest,
    get_arrays,
    make_writable,
)
from rankbench.base.conformance.optional_checks import check_state
from rankbench.base.sampler import Sampler, compute_valid_weights, find_sampler
from rankbench.errors import RankerError


def check_item_weights(test: RankerUnderTest) -> None:
    """compute_item_weights gives valid and repeatable weights, also for items without users"""
    for data in (test.data, test.data.add_empty_rows()):
        train = make_writable(data.to_interactions())
        try:
            with np.errstate(all="ignore"):
                first, second = (
                    compute_valid_weights(_build_sampler(test), train) for _ in range(2)
                )
        except RankerError as error:
            advice = "" if data is test.data else f" {EMPTY_ROW_ADVICE}"
            raise ContractViolation(f"{error}{advice}") from error
        actual = get_arrays(train)
        for name, expected in get_arrays(data.to_interactions()).items():
            if not np.array_equal(actual[name], expected):
                raise ContractViolation(f"train.{name} was modified. Modify a copy.")
        if first is not None and (second is None or not np.array_equal(first, second)):
            raise ContractViolation("Two calls give different weights. Use no random numbers.")


def check_selection(test: RankerUnderTest) -> None:
    """select_negatives returns one candidate for each example, and draws only from rng"""
    sampler = _build_sampler(test)
    if type(sampler).select_negatives is Sampler.select_negatives:
        return
    if sampler.pool == 1:
        raise ContractViolation("pool is 1, so there is nothing to select. Set it in the class.")
    scores = np.random.default_rng(0).normal(size=(200, 1 + sampler.pool)).astype(np.float32)
    # All scores are about equal at the start of training, and can be large at its end.
    for batch in (scores, scores[:1], 0 * scores, 200 * scores):
        first, second = (
            np.asarray(
                sampler.select_negatives(
                    batch[:, 0].copy(), batch[:, 1:].copy(), np.random.default_rng(0)
                )
            )
            for _ in range(2)
        )
        is_index = first.dtype.kind in "iu" and ((first >= 0) & (first < sampler.pool)).all()
        if first.shape != (len(batch),) or not is_index:
            raise ContractViolation(
                f"For candidate_scores of shape {batch[:, 1:].shape}, it must return integers from "
                f"0 to {sampler.pool - 1} with shape {(len(batch),)}. It returned {first.dtype} "
                f"with shape {first.shape}, starting with {first.ravel()[:3].tolist()}."
            )
        if not np.array_equal(first, second):
            raise ContractViolation(
                "Two calls with the same arguments differ. Draw all random numbers from rng, and "
                "keep no state between calls."
            )


def _build_sampler(test: RankerUnderTest) -> Sampler:
    cls, ranker = find_sampler(test.params["sampler"]), test.create_ranker()
    return cls(**{name: getattr(ranker, name) for name in cls.get_declared_parameters()})


SAMPLER_CHECKS = {
    check_item_weights: None,
    check_selection: check_item_weights,
    check_shape: check_selection,
    check_finite: check_shape,
    check_reproducibility: check_finite,
    check_thread_count: check_reproducibility,
    check_state: check_reproducibility,
    check_search_space: None,
    check_derived_defaults: None,
}
"""Accuracy is not checked: in the clustered data, the hardest negatives are the held-out items."""
