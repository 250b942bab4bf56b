from dataclasses import asdict, replace

import numpy as np
import pytest
from helpers import FixedFactors, FixedScores, create_holdout, create_interactions

from rankbench import RankerError
from rankbench.evaluation import scoring
from rankbench.evaluation.candidates import Candidates
from rankbench.evaluation.evaluate import evaluate, recompute_metrics
from rankbench.evaluation.top_k import compute_top_k

METRICS = ["auc", "ndcg@5", "map@5", "novelty@5"]


@pytest.fixture
def assignment():
    """The set of each (user, item) pair: 0 for none, 1 for training and 2 for test."""
    return np.random.default_rng(0).choice(3, (600, 50), p=[0.8, 0.1, 0.1])


def test_excluded_items_are_not_ranked():
    data = create_holdout([[1, 0, 0, 0]], [[0, 0, 1, 0]])
    data = replace(data, excluded=create_interactions([[1, 1, 0, 0]]).matrix)
    assert evaluate(FixedScores([[4, 3, 2, 1]]), data, ["ndcg@2"]).compute_mean("ndcg@2") == 1


def test_a_sample_limits_the_candidates():
    data = create_holdout([[1, 0, 0, 0, 0]], [[0, 0, 1, 0, 0]])
    data = replace(data, sample=create_interactions([[0, 1, 0, 0, 1]]).matrix)
    result = evaluate(FixedScores([[9, 8, 5, 7, 1]]), data, ["auc", "mrr@5", "coverage@5"])
    assert [result.compute_mean(name) for name in ("auc", "mrr@5", "coverage@5")] == [0.5, 0.5, 0.6]


def test_only_users_with_training_and_test_items_count():
    data = create_holdout([[1, 0, 0], [0, 0, 0], [1, 0, 0]], [[0, 0, 0], [0, 1, 0], [0, 1, 0]])
    assert evaluate(FixedScores(np.eye(3)), data, ["auc"]).users.tolist() == [2]


@pytest.mark.parametrize(
    ("scores", "message"),
    [
        ([[np.nan, 1, 2]], "NaN"),
        ([[0, np.inf, 2]], "inf"),
        ([[1, 2]], "shape"),
        ([["a", "b", "c"]], "real numbers"),
    ],
)
def test_invalid_scores_are_rejected(scores, message):
    with pytest.raises(RankerError, match=message):
        evaluate(FixedScores(scores), create_holdout([[1, 0, 0]], [[0, 1, 0]]), ["auc"])


@pytest.mark.parametrize("block_size", [1, 7])
def test_block_size_does_not_change_the_metrics(assignment, block_size, monkeypatch):
    ranker = FixedScores(np.random.default_rng(1).integers(0, 9, assignment.shape))
    data = create_holdout(assignment == 1, assignment == 2)
    expected = evaluate(ranker, data, METRICS)
    monkeypatch.setattr(scoring, "_BLOCK_USERS", block_size)
    np.testing.assert_equal(evaluate(ranker, data, METRICS, threads=2).per_user, expected.per_user)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])  # scored by the kernel and by BLAS
def test_thread_count_does_not_change_the_metrics_of_identical_items(assignment, dtype):
    rng = np.random.default_rng(2)
    users, items = (rng.standard_normal((count, 37), dtype) for count in (600, 25))
    ranker = FixedFactors(users, np.tile(items, (2, 1)))
    one, two = (
        evaluate(ranker, create_holdout(assignment == 1, assignment == 2), METRICS, n)
        for n in (1, 2)
    )
    np.testing.assert_equal(one.per_user, two.per_user)


def test_a_ranker_may_reuse_its_buffer(assignment):
    class BufferReusingRanker(FixedScores):
        _buffer = np.empty(assignment.shape)

        def score(self, users):
            return np.take(self._table, users, axis=0, out=self._buffer[: len(users)])

    scores, data = (
        np.random.default_rng(3).random(assignment.shape),
        create_holdout(assignment == 1, assignment == 2),
    )
    expected = evaluate(FixedScores(scores), data, METRICS).per_user
    np.testing.assert_equal(
        evaluate(BufferReusingRanker(scores), data, METRICS, threads=3).per_user, expected
    )


def test_head_and_tail_metrics_use_the_same_ranking():
    train = [[0, 1, 0, 0, 0], [1, 0, 0, 0, 0], [1, 0, 0, 0, 0]]  # item 0 is the head
    data = create_holdout(train, [[1, 0, 1, 0, 0], [0, 0, 1, 0, 0], [0] * 5])
    result = evaluate(FixedScores([[5, 4, 3, 2, 9]] * 3), data, ["mrr@3", "auc"], detail=True)
    np.testing.assert_allclose(result.by_items["head"]["mrr@3"], [1 / 2, np.nan])
    np.testing.assert_allclose(result.by_items["tail"]["mrr@3"], [1 / 3, 1 / 3])
    np.testing.assert_allclose(result.by_items["tail"]["auc"], [1 / 2, 1 / 3])
    assert [result.curves["mrr"][k] for k in (1, 2, 5)] == pytest.approx([0, 1 / 4, 5 / 12])


@pytest.mark.parametrize("k", [1, 7, 100])
def test_top_items_match_a_stable_sort(assignment, k):
    scores, requested = (
        np.random.default_rng(4).integers(0, 9, assignment.shape),
        np.arange(599, 0, -2),
    )
    candidates = Candidates.from_holdout(create_holdout(assignment, assignment))
    users, items, ranks, values = compute_top_k(
        FixedScores(scores), requested, candidates, 50, k, 2
    )
    expected = [
        (user, item, rank, scores[user, item])
        for user in requested
        for rank, item in enumerate(
            [i for i in np.argsort(-scores[user], kind="stable") if not assignment[user, i]][:k], 1
        )
    ]
    assert list(zip(users, items, ranks, values, strict=True)) == expected


@pytest.mark.parametrize("allows_repeats", [False, True])
def test_stored_rank_counts_give_other_metrics_exactly(assignment, allows_repeats):
    data = create_holdout(assignment == 1, assignment == 2)
    if allows_repeats:
        data = create_holdout(assignment == 1, (assignment == 2) | (assignment == 1)[::-1])
        data = replace(data, seen=data.excluded, excluded=data.excluded > 1)
    ranker = FixedScores(np.random.default_rng(5).integers(0, 9, assignment.shape))
    stored = evaluate(ranker, data, ["ndcg@10", "novelty@5", "coverage@5"], detail=True)
    metrics = ["coverage@5", "map@33", "auc", "novelty@5"]
    expected = evaluate(ranker, data, metrics, detail=True)
    assert len(expected.by_group) == 3 * allows_repeats
    np.testing.assert_equal(asdict(recompute_metrics(stored, data, metrics)), asdict(expected))
    assert recompute_metrics(stored, data, ["coverage@6"]) is None
