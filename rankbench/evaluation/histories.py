"""Views of a ranker for a holdout: scores from histories, even empty ones, and for some items."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from rankbench.base.histories import DerivedRanker, bind_histories, supports_histories
from rankbench.base.overrides import uses_user_features
from rankbench.base.ranker import FactorRanker, Ranker, ScoreMatrix, UserIndices, get_plain_factors
from rankbench.data.features.features import Features
from rankbench.data.holdout import Holdout
from rankbench.data.interactions import Interactions
from rankbench.evaluation.partial_lists import PartialScorer
from rankbench.evaluation.scoring import require_shape


def bind_holdout(ranker: Ranker, holdout: Holdout, threads: int = 1) -> Ranker:
    """Return a ranker whose `score` gives the scores that are evaluated on `holdout`.

    `holdout.history_users` are scored from their histories, or by `create_fallback_ranker` if
    those are empty and the ranker uses no user features. The other users keep the scores of
    `ranker.score`.
    """
    if holdout.history is None or holdout.history_users is None:
        return ranker
    if isinstance(ranker, PartialScorer) and holdout.newcomers is None:
        return ranker  # its scores were computed elsewhere, for each user id
    users = holdout.users[holdout.history_users[holdout.users]]
    bound = bind_histories(ranker, holdout.history, users, threads)
    is_empty = holdout.known_item_counts == 0
    if not is_empty[users].any() or uses_user_features(ranker):
        return bound
    train = holdout.train
    fallback = create_fallback_ranker(
        ranker, train.item_ids, train.users_per_item, train.item_features
    )
    return _MaskedRanker(bound, fallback, is_empty)


def create_fallback_ranker(
    ranker: Ranker,
    item_ids: NDArray[np.object_],
    popularity: NDArray[Any],
    item_features: Features | None,
) -> Ranker:
    """Return a ranker that gives every user index the scores for an empty history.

    These are the scores of `ranker`, unless it cannot score histories or scores all items equally.
    Then they are `popularity`, of shape (items,).
    """
    if supports_histories(ranker):
        matrix, no_values = csr_array((1, len(item_ids)), dtype=np.float32), np.empty(0)
        user_ids = np.array([""], object)
        empty = Interactions(
            matrix,
            user_ids,
            item_ids,
            no_values.astype(np.float32),
            no_values,
            item_features=item_features,
        )
        scores = np.array(bind_histories(ranker, empty).score(np.zeros(1, np.intp)))
        require_shape(scores.shape, matrix.shape)
        if (scores != scores[0, 0]).any():
            return _ConstantRanker(scores)
    return _ConstantRanker(popularity.astype(np.float32)[None])


def select_items(ranker: Ranker, items: NDArray[np.intp], item_count: int) -> Ranker:
    """Return a ranker whose scores are the columns `items` of the `item_count` that it scores."""
    factors = get_plain_factors(ranker)
    if factors and len(factors[1]) == item_count:
        return _FactorView(factors[0], factors[1][items])
    return _ColumnView(ranker, items, item_count)


class _FactorView(DerivedRanker, FactorRanker):
    def __init__(self, user_factors: ScoreMatrix, item_factors: ScoreMatrix) -> None:
        self.user_factors, self.item_factors = user_factors, item_factors


class _ColumnView(DerivedRanker):
    def __init__(self, ranker: Ranker, items: NDArray[np.intp], item_count: int) -> None:
        vars(self)["thread_safe"] = ranker.thread_safe
        self._ranker, self._items, self._item_count = ranker, items, item_count

    def score(self, users: UserIndices) -> ScoreMatrix:
        scores = np.asarray(self._ranker.score(users))
        require_shape(scores.shape, (len(users), self._item_count))
        return scores.take(self._items, axis=1)


class _ConstantRanker(DerivedRanker):
    thread_safe = True

    def __init__(self, scores: ScoreMatrix) -> None:
        self._scores = scores

    def score(self, users: UserIndices) -> ScoreMatrix:
        return self._scores.repeat(len(users), axis=0)


class _MaskedRanker(DerivedRanker):
    """Takes the scores of the users in `mask` from `replacement`."""

    def __init__(self, ranker: Ranker, replacement: Ranker, mask: NDArray[np.bool_]) -> None:
        vars(self)["thread_safe"] = ranker.thread_safe
        self._ranker, self._replacement, self._mask = ranker, replacement, mask

    def score(self, users: UserIndices) -> ScoreMatrix:
        scores, others = np.asarray(self._ranker.score(users)), self._replacement.score(users)
        require_shape(scores.shape, others.shape)
        return np.where(self._mask[users, None], others, scores)
