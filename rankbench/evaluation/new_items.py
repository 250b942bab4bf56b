"""Evaluate the items without a training row: those that are new after a cut, or held out."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from scipy.sparse import csr_array

from rankbench.base.new_items import (
    bind_new_items,
    explain_unsupported_new_items,
    resize_histories,
)
from rankbench.base.overrides import is_built_in
from rankbench.base.ranker import Ranker
from rankbench.data.holdout import Holdout
from rankbench.data.interactions import Interactions, share_features
from rankbench.evaluation.partial_lists import PartialScorer


def restrict_to_new_items(holdout: Holdout) -> Holdout | None:
    """Return a holdout whose only candidates are the new items, which extend `train`'s columns.

    Ranking them together with the known items would favour them, because each is known to be
    chosen after the cut. Returns None without item features, or without a relevant new item.
    """
    train, relevant, history = holdout.train, holdout.relevant, holdout.history
    item_count, item_ids = len(train.item_ids), relevant.item_ids
    if train.item_features is None or not relevant.matrix[holdout.users, item_count:].nnz:
        return None
    is_new = np.arange(len(item_ids)) >= item_count
    matrix = _prepend_columns(relevant.matrix[:, item_count:], item_count)
    pattern = train.matrix.data, train.matrix.indices, train.matrix.indptr
    wide_matrix = csr_array(pattern, (len(train.user_ids), len(item_ids)))
    assert holdout.excluded_new_items is not None
    return Holdout(
        share_features(train, replace(train, matrix=wide_matrix, item_ids=item_ids, repeats=None)),
        share_features(train, Interactions(matrix, relevant.user_ids, item_ids, matrix.data)),
        _prepend_columns(holdout.excluded_new_items, item_count),
        history=None if history is None else resize_histories(history, item_ids),
        history_users=holdout.history_users,
        newcomers=holdout.newcomers,
        candidate_items=is_new,
    )


def extend_ranker(ranker: Ranker, holdout: Holdout) -> Ranker:
    """Return a ranker that also scores the new items of a holdout from `restrict_to_new_items`."""
    items, features = holdout.ranked_items, holdout.train.item_features
    assert features is not None
    # A named data set reads its feature files on first access, which `random` must not cause.
    rows = features.matrix[items] if ranker.personalized else csr_array((len(items), 0))
    return bind_new_items(ranker, rows)


def describe_missing_features(ranker: Ranker, holdout: Holdout) -> Iterator[str]:
    """Yield a note if a built-in ranker has no information on the held-out items.

    A plugin may read `train.item_features` without implementing a method for new items.
    """
    if holdout.candidate_items is None or isinstance(ranker, PartialScorer):
        return
    if is_built_in(type(ranker)) and (reason := explain_unsupported_new_items(ranker)):
        yield f"{reason} Such scores for held-out items are no better than chance."


def _prepend_columns(matrix: csr_array, column_count: int) -> csr_array:
    shape = matrix.shape[0], column_count + matrix.shape[1]
    return csr_array((matrix.data, matrix.indices + column_count, matrix.indptr), shape)
