"""Fold-in approaches the minimum of each model's exact objective, which SciPy finds."""

from functools import cache

import numpy as np
import pytest
from helpers import create_interactions
from scipy.optimize import minimize
from scipy.special import log_expit, log_softmax, logsumexp

from rankbench import Context, LossRanker, RankerError, bpr_loss
from rankbench.base.histories import bind_histories, select_histories
from rankbench.base.registry import find_ranker

RNG = np.random.default_rng(0)
AFFINITIES = RNG.normal(size=(120, 3)) @ RNG.normal(size=(3, 90)) + RNG.normal(size=90)
PAIRS = AFFINITIES + RNG.logistic(size=AFFINITIES.shape) > 2.5
TRAIN, HISTORIES = create_interactions(PAIRS[:100]), PAIRS[100:]
ITEM_PROBABILITIES = PAIRS[:100].mean(axis=0)


class SquaredHinge(LossRanker):
    def loss(self, positive, negatives):
        return (1 - positive[:, None] + negatives).relu().square().mean() / 4


class TorchBPR(LossRanker):
    def loss(self, positive, negatives):
        return bpr_loss(positive, negatives)


@cache
def fit_ranker(name, **params):
    ranker = (find_ranker(name) if isinstance(name, str) else name)(factors=5, epochs=30, **params)
    ranker.fit(TRAIN, Context())
    return ranker


def compute_bpr(scores, mask, negative_weights=1):
    losses = -log_expit(scores[mask, None] - scores[~mask]).mean(axis=0)
    return np.average(losses, weights=np.broadcast_to(negative_weights, mask.shape)[~mask])


def compute_hardest_of_four(scores, mask):
    ranks = np.where(mask, np.inf, scores).argsort().argsort()
    return compute_bpr(scores, mask, (ranks + 1.0) ** 4 - ranks**4.0)


def compute_logistic(scores, mask):
    return -log_expit(scores[mask]).mean() - 4 * log_expit(-scores[~mask]).mean()


def compute_squared_hinge(scores, mask):
    return np.mean((1 - scores[mask, None] + scores[~mask]).clip(0) ** 2) / 4


def compute_full_softmax(scores, mask):
    return -log_softmax(scores / 0.5)[mask].mean()


# With as many negatives as items, each draw without replacement has every item once.
SHARED = {"shared_by": 8, "negatives": 90, "temperature": 0.5}


def compute_shared_softmax(scores, mask):
    return -log_expit(scores[mask] / 0.5 - logsumexp(scores[~mask] / 0.5)).mean()


def compute_bilateral_softmax(scores, mask):
    return 1.5 * logsumexp(scores[~mask] / 0.5) - scores[mask].mean() / 0.5


@pytest.mark.parametrize(
    ("name", "params", "compute_loss"),
    [
        ("bpr", {}, compute_bpr),
        ("bpr", {"item_bias": True, "negatives": 3, "user_regularization": 0.3}, compute_bpr),
        (
            "bpr",
            {"sampler": "popularity", "exponent": 1},
            lambda scores, mask: compute_bpr(scores, mask, ITEM_PROBABILITIES),
        ),
        ("bpr-dns", {"pool": 4}, compute_hardest_of_four),
        ("logistic-mf", {}, compute_logistic),
        (SquaredHinge, {"negatives": 2}, compute_squared_hinge),
        ("softmax-mf", {"full": True, "temperature": 0.5}, compute_full_softmax),
        ("softmax-mf", {"full": True, "temperature": 0.5, "cosine": True}, compute_full_softmax),
        ("softmax-mf", SHARED | {"item_bias": True}, compute_shared_softmax),
        ("bsl-mf", SHARED | {"negative_weight": 1.5, "cosine": True}, compute_bilateral_softmax),
        (
            "softmax-mf",
            {"negatives": 1, "temperature": 0.5, "cosine": True},
            lambda scores, mask: compute_bpr(scores / 0.5, mask),
        ),
    ],
)
def test_fold_in_removes_most_of_the_excess_objective(name, params, compute_loss):
    ranker = fit_ranker(name, **params)
    embeddings = ranker.compute_user_factors(create_interactions(HISTORIES))
    np.testing.assert_array_equal(embeddings[:, 5:], np.ones((20, int(ranker.item_bias))))
    if is_cosine := params.get("cosine"):
        np.testing.assert_allclose(np.linalg.norm(embeddings, axis=1), 1, rtol=1e-5)

    def compute_objective(user, mask):
        user = user / np.linalg.norm(user) if is_cosine else user
        scores = ranker.item_factors @ np.append(user, [1] * ranker.item_bias)
        return compute_loss(scores, mask) + ranker.user_regularization * (user @ user) / 2

    excesses = []
    for embedding, mask in zip(embeddings[:, :5].astype(float), HISTORIES, strict=True):
        start = ranker.item_factors[mask, :5].mean(axis=0, dtype=float)
        minimum = minimize(compute_objective, start, (mask,)).fun
        excesses.append([compute_objective(user, mask) - minimum for user in (embedding, start)])
    final_excess, initial_excess = np.mean(excesses, axis=0)
    assert final_excess < min(initial_excess / 4, 0.01)  # the sampling error alone is about 0.002


VARIANTS = [
    *(("bpr", {"sampler": name}) for name in ("uniform", "popularity", "hardest", "adaptive")),
    *((name, {}) for name in ("listmle", "lambdarank", "lightgcn", "mult-vae", TorchBPR)),
    ("softmax-mf", {"cosine": True}),
    # At their default rates, the trained users of these have not converged on so few pairs.
    ("softmax-mf", {"full": True, "learning_rate": 0.1}),
    ("softmax-mf", {"shared_by": 8, "negatives": 20, "sampler": "popularity"}),
    ("warp", {"learning_rate": 0.1}),
]


@pytest.mark.parametrize(("name", "params"), VARIANTS)
def test_a_result_depends_on_neither_other_users_nor_threads(name, params):
    ranker = fit_ranker(name, **params)
    item_factors = ranker.item_factors.copy()
    # The last two users have no items and all items.
    pairs = np.vstack([np.tile(HISTORIES, (26, 1)), np.zeros(90), np.ones(90)])
    histories = create_interactions(pairs)
    expected = ranker.compute_user_factors(histories)
    assert np.isfinite(expected).all()
    np.testing.assert_array_equal(expected[:20], expected[500:520])
    for rows in (np.array([7]), np.array([521, 520, 3, 12])):
        actual = ranker.compute_user_factors(select_histories(histories, rows))
        np.testing.assert_array_equal(actual, expected[rows])
    bound = bind_histories(ranker, histories, threads=3)
    np.testing.assert_array_equal(bound.user_factors, expected)
    np.testing.assert_array_equal(ranker.item_factors, item_factors)


@pytest.mark.parametrize(("name", "params"), VARIANTS)
def test_a_training_user_gets_about_the_trained_scores(name, params):
    ranker, users = fit_ranker(name, **params), np.flatnonzero(TRAIN.items_per_user >= 10)
    folded_in, trained = ranker.score_histories(TRAIN)[users], ranker.score(users)
    assert np.corrcoef(folded_in.ravel(), trained.ravel())[0, 1] > 0.95


def test_a_torch_loss_takes_the_steps_of_the_compiled_loss():
    rng = np.random.default_rng(1)
    state = {"item_factors": rng.normal(size=(900, 5)).astype(np.float32)}
    plugin, compiled = (cls(factors=5, negatives=2) for cls in (TorchBPR, find_ranker("bpr")))
    for model in (plugin, compiled):
        model.set_state(state)
    # A long history takes several tiles in each step.
    histories = create_interactions(rng.random((4, 900)) < [[0.01], [0.33], [0], [0.2]])
    expected = compiled.compute_user_factors(histories)
    np.testing.assert_allclose(plugin.compute_user_factors(histories), expected, atol=1e-4)


@pytest.mark.parametrize("shape", [(89, 17), (90, 16)])
def test_item_factors_of_another_shape_are_rejected(shape):
    ranker = find_ranker("bpr")(factors=16, item_bias=True)
    ranker.set_state({"item_factors": np.ones(shape, np.float32)})
    with pytest.raises(RankerError, match="item_factors has the shape"):
        ranker.compute_user_factors(TRAIN)
