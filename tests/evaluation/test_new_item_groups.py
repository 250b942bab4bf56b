"""Item features in the holdouts of a split, and the groups of known and new items."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from helpers import FeatureSumRanker
from scripted_runs import inline_executor  # noqa: F401

import rankbench as rb
from rankbench.base.context import Context
from rankbench.evaluation.evaluate import evaluate, recompute_metrics
from rankbench.rankers.baselines.blend import Blend, Member

CUT = 600
METRICS = ["precision@5", "auc"]


@pytest.fixture(scope="module")
def frame():
    rng, times = np.random.default_rng(0), np.arange(800)
    columns = {"user": rng.integers(5 + times // 20), "item": rng.integers(20 + times // 8)}
    return pd.DataFrame(columns).astype(str).assign(time=times).drop_duplicates(["user", "item"])


@pytest.fixture(scope="module")
def vectors(frame):
    items = frame.item.unique()
    return pd.DataFrame(np.random.default_rng(1).standard_normal((len(items), 4)), items)


@pytest.fixture(scope="module")
def data(frame, vectors):
    data = rb.Interactions.from_frame(frame)
    features = rb.Features.from_matrix(vectors.loc[data.item_ids].to_numpy(), data.item_ids)
    return replace(data, item_features=features)


@pytest.mark.parametrize("options", [{}, {"targets": "next", "new_user_history": 1}])
def test_new_items_are_ranked_among_themselves(frame, vectors, data, options):
    holdout = rb.split(data, method="time", test=CUT, **options)
    result = evaluate(rb.fit(FeatureSumRanker, holdout.train).ranker, holdout, METRICS, detail=True)
    known, new = np.split(holdout.relevant.item_ids, [len(holdout.train.item_ids)])
    expected = []
    for user in holdout.user_ids[result.users]:
        rows = frame[frame.user == user]
        is_test = rows.time == rows.time.max() if options else rows.time >= CUT
        earlier, targets = set(rows.item[~is_test]), set(rows.item[is_test]) & set(new)
        profile = vectors.loc[list(earlier & set(known))].sum()
        top = (vectors.loc[list(set(new) - earlier)] @ profile).nlargest(5).index
        expected.append(len(targets & set(top)) / 5 if targets else np.nan)
    is_compared = holdout.known_item_counts[result.users] > 0
    values = result.by_group["new_items"]["precision@5"]
    assert np.nanmax(expected) > 0
    assert values[is_compared] == pytest.approx(np.array(expected)[is_compared], nan_ok=True)
    recomputed = recompute_metrics(result, holdout, METRICS)
    np.testing.assert_equal(recomputed.by_group, result.by_group)


def test_a_ranker_without_features_misses_every_new_item(data):
    holdout = rb.split(data, method="time", test=CUT)
    result = evaluate(rb.fit("popularity", holdout.train).ranker, holdout, METRICS, detail=True)
    known, new = (result.by_group[name]["precision@5"] for name in ("known_items", "new_items"))
    assert np.nanmax(new) == 0
    assert np.nan_to_num(known) == pytest.approx(result.per_user["precision@5"])


def test_a_blend_scores_new_items_as_its_members_do(data):
    holdout, blend = rb.split(data, method="time", test=CUT), Blend(rankers=["a", "b"])
    blend.set_members([Member(FeatureSumRanker()), Member(FeatureSumRanker())])
    blend.fit(holdout.train, Context(np.random.default_rng(0)))
    actual, expected = (
        evaluate(ranker, holdout, METRICS, detail=True).by_group["new_items"]["auc"]
        for ranker in (blend, blend.get_members()["a"])
    )
    assert actual == pytest.approx(expected, nan_ok=True)


@pytest.mark.usefixtures("inline_executor")
def test_a_run_reports_the_groups(data):
    spec = {"data": data, "split": {"method": "time", "test": CUT}}
    results = rb.run(spec | {"rankers": ["popularity", "random", FeatureSumRanker]})
    popularity, *others = (row.by_group["new_items"]["ndcg@10"].mean for row in results.rankers)
    assert popularity == 0 < min(others)
    assert "new items" in results.to_markdown()


def test_a_ranker_without_features_gets_a_note_on_held_out_items(data):
    holdout = rb.split(data, method="held-out-items")
    notes, plugin_notes = (
        evaluate(rb.fit(ranker, holdout.train).ranker, holdout, METRICS).notes
        for ranker in ("popularity", FeatureSumRanker)
    )
    assert "no better than chance" in notes[0]
    assert not plugin_notes
