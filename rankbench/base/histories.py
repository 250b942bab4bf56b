"""Score users from their interactions, with a ranker's `score_histories` or its fold-in."""

from dataclasses import dataclass
from functools import cached_property
from inspect import getattr_static
from typing import NoReturn

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from rankbench.base.context import Context
from rankbench.base.overrides import find_implementation, is_built_in, is_overridden_below
from rankbench.base.ranker import FactorRanker, Ranker, ScoreMatrix, UserIndices
from rankbench.data.events import UserEvents
from rankbench.data.interactions import Interactions
from rankbench.errors import RankerError
from rankbench.runtime.threads import limit_blas_threads, map_in_threads, split_into_blocks

_FOLD_IN_BLOCK_SIZE = 512


def supports_histories(ranker: Ranker) -> bool:
    """Return whether `bind_histories` accepts the ranker. It need not be fitted."""
    return not explain_unsupported_histories(ranker)


def explain_unsupported_histories(ranker: Ranker) -> str:
    """Return why the ranker cannot score histories, as a sentence, or "" if it can."""
    name = type(ranker).__name__
    if find_implementation(ranker, "describe_history_limitation") and (
        reason := ranker.describe_history_limitation()
    ):
        return reason
    if not (provider := find_history_provider(ranker)):
        return f"{name} does not implement score_histories."
    # An inherited implementation does not know about a plugin's changes to the model.
    scorer = FactorRanker if _uses_fold_in(ranker) else provider
    if is_overridden_below(ranker, "score", scorer):
        return f"{name} overrides score, but not score_histories."
    if is_built_in(provider) and is_overridden_below(ranker, "fit", provider):
        method = "compute_user_factors" if _uses_fold_in(ranker) else "score_histories"
        return f"{name} overrides fit, but not {method}."
    return ""


def find_history_provider(ranker: Ranker) -> type | None:
    """Return the class that implements the ranker's `score_histories` or its fold-in."""
    method = "compute_user_factors" if _uses_fold_in(ranker) else "score_histories"
    return find_implementation(ranker, method)


def bind_histories(
    ranker: Ranker, histories: Interactions, users: UserIndices | None = None, threads: int = 1
) -> Ranker:
    """Return a ranker whose `score(rows)` scores those rows of `histories`.

    Parameters
    ----------
    ranker : Ranker
        A fitted ranker. It is not modified.
    histories : Interactions
        A row for each user, over the items of the training data.
    users : ndarray of shape (user_count,), optional
        The rows to score from `histories`. Any other row keeps the score of the training user
        with that index. Default: all rows.
    threads : int
        The number of threads for fold-in. It does not change the result.

    Returns
    -------
    Ranker
        With fold-in, a plain FactorRanker whose user factors have been computed. Otherwise, a
        ranker that calls `score_histories` in each `score`, and is thread-safe if `ranker` is.
    """
    if reason := explain_unsupported_histories(ranker):
        raise RankerError(reason)
    if isinstance(ranker, FactorRanker) and _uses_fold_in(ranker):
        return _FoldedInRanker(ranker, histories, users, threads)
    return _HistoryRanker(ranker, histories, users)


def select_histories(histories: Interactions, users: UserIndices) -> Interactions:
    """Return the given rows of `histories`, in time proportional to their size."""
    matrix, features = histories.matrix, histories.user_features
    indptr, pairs = _gather_rows(matrix.indptr, users)
    shape = len(users), matrix.shape[1]
    return _HistoryRows(
        csr_array((matrix.data[pairs], matrix.indices[pairs], indptr), shape),
        histories.user_ids[users],
        histories.item_ids,
        histories.weights[pairs],
        None if histories.times is None else histories.times[pairs],
        item_features=histories.item_features,
        user_features=features and features.select_ids(histories.user_ids[users]),
        source=histories,
        source_rows=users.copy(),
    )


def _uses_fold_in(ranker: Ranker) -> bool:
    return getattr_static(ranker, "score_histories") is FactorRanker.score_histories


def _gather_rows(
    indptr: NDArray[np.int32], rows: UserIndices
) -> tuple[NDArray[np.int32], NDArray[np.intp]]:
    """Return the `indptr` of the selected CSR rows, and the indices of their elements."""
    lengths = indptr[rows + 1] - indptr[rows]
    new_indptr = np.append(0, lengths.cumsum()).astype(np.int32)
    return new_indptr, np.arange(new_indptr[-1]) + (indptr[rows] - new_indptr[:-1]).repeat(lengths)


@dataclass(frozen=True, eq=False, repr=False)
class _HistoryRows(Interactions):
    """Rows of `source`. Their events are sliced from its events, if a ranker reads them."""

    source: Interactions | None = None
    source_rows: UserIndices | None = None

    def require_order(self) -> None:
        assert self.source is not None
        self.source.require_order()

    @cached_property
    def events(self) -> UserEvents:
        assert self.source is not None
        assert self.source_rows is not None
        events = self.source.events
        indptr, indices = _gather_rows(events.indptr, self.source_rows)
        users = np.arange(len(self.source_rows), dtype=np.int32).repeat(np.diff(indptr))
        times = None if events.times is None else events.times[indices]
        return UserEvents(users, events.items[indices], times, events.weights[indices], indptr)


class DerivedRanker(Ranker):
    """A view of a fitted ranker, which only scores."""

    def fit(self, train: Interactions, context: Context) -> NoReturn:
        raise TypeError(
            f"{type(self).__name__} is derived from a fitted ranker, and cannot be fitted."
        )


class _FoldedInRanker(DerivedRanker, FactorRanker):
    def __init__(
        self, ranker: FactorRanker, histories: Interactions, users: UserIndices | None, threads: int
    ) -> None:
        self.item_factors = ranker.item_factors
        row_count, dimension = len(histories.user_ids), self.item_factors.shape[1]
        self.user_factors = np.zeros((row_count, dimension), self.item_factors.dtype)
        if users is not None:
            trained = ranker.user_factors[:row_count]
            self.user_factors[: len(trained)] = trained
        rows = np.arange(row_count) if users is None else users

        def fold_in(block: slice) -> None:
            factors = ranker.compute_user_factors(select_histories(histories, rows[block]))
            check_shape(factors, (len(rows[block]), dimension), "compute_user_factors")
            self.user_factors[rows[block]] = factors

        blocks = split_into_blocks(len(rows), _FOLD_IN_BLOCK_SIZE)
        if ranker.thread_safe and threads > 1 and len(blocks) > 1:
            map_in_threads(fold_in, blocks, threads)
        else:
            with limit_blas_threads():
                for block in blocks:
                    fold_in(block)


class _HistoryRanker(DerivedRanker):
    def __init__(self, ranker: Ranker, histories: Interactions, users: UserIndices | None) -> None:
        vars(self)["thread_safe"] = ranker.thread_safe
        self._ranker, self._histories = ranker, histories
        self._uses_history = np.full(len(histories.user_ids), users is None)
        if users is not None:
            self._uses_history[users] = True

    def score(self, users: UserIndices) -> ScoreMatrix:
        mask = self._uses_history[users]
        if not mask.any():
            return self._ranker.score(users)
        new_scores = self._ranker.score_histories(select_histories(self._histories, users[mask]))
        item_count = len(self._histories.item_ids)
        check_shape(new_scores, (int(mask.sum()), item_count), "score_histories")
        if mask.all():
            return new_scores
        new_scores = np.array(new_scores)  # the next call may reuse the ranker's buffer
        trained_scores = np.asarray(self._ranker.score(users[~mask]))
        check_shape(trained_scores, (int((~mask).sum()), item_count), "score")
        scores = np.empty((len(users), item_count), np.result_type(new_scores, trained_scores))
        scores[mask], scores[~mask] = new_scores, trained_scores
        return scores


def check_shape(array: ScoreMatrix, expected: tuple[int, int], method: str) -> None:
    """Assigning an array of another shape could broadcast without an error."""
    if (shape := tuple(np.shape(array))) != expected:
        raise RankerError(f"{method} returned shape {shape}, but {expected} is expected.")
