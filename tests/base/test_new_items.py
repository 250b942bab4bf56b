"""Scoring items outside the training data, through either optional method."""

from dataclasses import replace

import numpy as np
import pytest
from helpers import FeatureSumRanker, create_interactions
from scipy.sparse import csr_array

import rankbench as rb
from rankbench.base.histories import bind_histories
from rankbench.base.new_items import (
    bind_new_items,
    explain_unsupported_new_items,
    resize_histories,
)

FEATURES = np.array([[1, 0], [0, 1], [1, 1]], np.float32)
NEW = csr_array(np.array([[2, 0], [0, 3]], np.float32))


@pytest.fixture
def train():
    data = create_interactions([[1, 0, 0], [0, 1, 1]])
    return replace(data, item_features=rb.Features.from_matrix(FEATURES, data.item_ids))


def test_item_factors_append_columns_to_the_scores(train):
    ranker = rb.fit(FeatureSumRanker, train).ranker
    extended = bind_new_items(ranker, NEW)
    assert extended.score(np.arange(2)).tolist() == [[1, 0, 1, 2, 0], [1, 2, 3, 2, 6]]
    assert ranker.score(np.arange(2)).shape == (2, 3)


def test_fold_in_receives_only_the_trained_items(train):
    extended = bind_new_items(rb.fit(FeatureSumRanker, train).ranker, NEW)
    bound = bind_histories(extended, create_interactions([[0, 1, 0, 1, 0]]))
    assert bound.score(np.arange(1)).tolist() == [[0, 1, 1, 0, 3]]


def test_a_history_of_only_new_items_gets_their_mean_vector(train):
    extended = bind_new_items(rb.fit(FeatureSumRanker, train).ranker, NEW)
    histories = create_interactions([[0, 0, 0, 1, 1], [0, 0, 0, 0, 0]])
    assert bind_histories(extended, histories).user_factors.tolist() == [[1, 1.5], [0, 0]]


def test_resized_histories_keep_the_order_of_events():
    data = replace(create_interactions([[1, 1, 1]]), times=np.array([5.0, 3, 4]))
    longer = resize_histories(data, np.array([*data.item_ids, "new"], object))
    assert longer.matrix.shape == (1, 4)
    assert longer.events.items.tolist() == [1, 2, 0]
    assert resize_histories(data, data.item_ids[:2]).events.items.tolist() == [1, 0]


def test_random_keeps_its_scores_of_the_trained_items(train):
    ranker, users = rb.fit("random", train).ranker, np.arange(2)
    scores = bind_new_items(ranker, NEW).score(users)
    assert np.array_equal(scores[:, :3], ranker.score(users))
    assert len(np.unique(scores)) == 10


def test_unsupported_rankers_are_explained(train):
    class Rescored(FeatureSumRanker):
        def score(self, users):
            return -super().score(users)

    assert explain_unsupported_new_items(FeatureSumRanker()) == ""
    assert "overrides score, but not extend_catalogue" in explain_unsupported_new_items(Rescored())
    with pytest.raises(rb.RankerError, match="does not score items from their features"):
        bind_new_items(rb.fit("popularity", train).ranker, NEW)


def test_item_factors_of_another_shape_are_an_error(train):
    ranker = rb.fit(FeatureSumRanker, train).ranker
    with pytest.raises(rb.RankerError, match=r"compute_item_factors returned shape \(2, 1\)"):
        bind_new_items(ranker, NEW[:, :1])
