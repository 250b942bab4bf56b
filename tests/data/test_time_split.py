"""Time splits: no row after a cut affects anything before it."""

from collections import Counter
from contextlib import suppress

import numpy as np
import pandas as pd
import pytest
from data_files import build_dataset, get_pairs
from hypothesis import HealthCheck, given, reject, settings
from hypothesis import strategies as st
from scripted_runs import inline_executor  # noqa: F401

import rankbench as rb
from rankbench.data.load import load_dataset
from rankbench.data.splits import split_dataset
from rankbench.experiment.export import export_split
from rankbench.experiment.spec_objects import load_spec_with_objects
from rankbench.spec.data import DataSpec
from rankbench.spec.loader import load_spec
from rankbench.spec.split import SplitSpec

SEEDS = st.integers(0, 10**6)
THRESHOLDS = st.tuples(st.integers(1, 4), st.integers(1, 3))


def draw_rows(seed, start, end, row_count=70):
    """Return (user, item, time) rows. Later periods have more users and items."""
    rng = np.random.default_rng(seed)
    columns = rng.integers((0, 0, start), (5 + end // 4, 8 + end // 2, end), (row_count, 3))
    return list(map(tuple, columns.tolist()))


def split_by_time(rows, thresholds, **options):
    protocol = {key: options.pop(key) for key in ("refit", "repeat_items") if key in options}
    with suppress(rb.InputError):
        spec = SplitSpec(method="time", **options)
        return split_dataset(
            build_dataset(rows).with_core(*thresholds), spec, validate=True, **protocol
        )[0]
    return reject()


def compute_core(rows, thresholds):
    """Return the count of each pair in the k-core, by removing one pair at a time."""
    counts = Counter((str(user), str(item)) for user, item, _ in rows)
    while True:
        degrees = [Counter(pair[axis] for pair in counts) for axis in (0, 1)]
        removable = [p for p in counts if any(degrees[a][p[a]] < thresholds[a] for a in (0, 1))]
        if not removable:
            return counts
        del counts[removable[0]]


@given(seeds=st.tuples(SEEDS, SEEDS, SEEDS), thresholds=THRESHOLDS, refit=st.booleans())
def test_rows_after_the_test_cut_change_nothing_before_it(seeds, thresholds, refit):
    options = {"test": 20, "validation": 0.2, "refit": refit}
    first, second = (
        split_by_time(
            draw_rows(seeds[0], 0, 20) + draw_rows(seed, 20, 30, count), thresholds, **options
        )
        for seed, count in zip(seeds[1:], (20, 90), strict=True)
    )
    assert first.final.train.matrix.shape == second.final.train.matrix.shape
    assert first.final.train.digest() == second.final.train.digest()
    assert first.tuning.digest() == second.tuning.digest()


@given(seed=SEEDS, thresholds=THRESHOLDS, refit=st.booleans())
def test_each_holdout_trains_on_the_core_of_the_rows_before_its_cut(seed, thresholds, refit):
    rows = draw_rows(seed, 0, 10) + draw_rows(seed + 1, 10, 20) + draw_rows(seed + 2, 20, 30)
    split = split_by_time(rows, thresholds, test=20, validation=10, refit=refit)
    periods = (split.tuning, 10, 10, 20), (split.final, 20 if refit else 10, 20, 30)
    for holdout, train_end, start, end in periods:
        core = compute_core([row for row in rows if row[2] < train_end], thresholds)
        users, items = map(set, zip(*core, strict=True))
        assert get_pairs(holdout.train) == core
        assert (set(holdout.train.user_ids), set(holdout.train.item_ids)) == (users, items)
        known = [(str(u), str(i), time) for u, i, time in rows if {str(u)} <= users]
        seen = {(u, i) for u, i, time in known if time < start}
        later = {(u, i) for u, i, time in known if start <= time < end} - seen
        rankable = {(u, i) for u, i in later if i in items}
        assert set(get_pairs(holdout.relevant)) == (later if thresholds[1] == 1 else rankable)
        assert list(holdout.relevant.item_ids[: len(items)]) == list(holdout.train.item_ids)
        assert holdout.rankable.nnz == len(rankable)
        assert holdout.excluded.nnz == sum(item in items for _, item in seen)


@settings(suppress_health_check=[HealthCheck.too_slow])
@given(seed=SEEDS, thresholds=THRESHOLDS, repeat_items=st.sampled_from(["exclude", "allow"]))
def test_a_fraction_counts_all_rows_whatever_the_core_and_repeat_rule(
    seed, thresholds, repeat_items
):
    times = np.random.default_rng(seed).permutation(200)
    rows = [(*row[:2], time) for row, time in zip(draw_rows(seed, 0, 40, 200), times, strict=True)]
    options = {"repeat_items": repeat_items}
    by_fraction = split_by_time(rows, thresholds, test=0.2, validation=0.1, **options)
    by_time = split_by_time(rows, thresholds, test=160, validation=140, **options)
    assert by_fraction.final.digest() == by_time.final.digest()
    assert by_fraction.tuning.digest() == by_time.tuning.digest()


@pytest.mark.usefixtures("inline_executor")
def test_every_dropped_row_is_counted_in_the_summary():
    before = "u,a u,b v,b v,c w,c w,a w,y x,a"
    after = "u,c u,y v,z w,z x,b new,a new,z"
    rows = [
        (*p.split(","), time) for time, text in enumerate((before, after)) for p in text.split()
    ]
    frame = pd.DataFrame(rows, columns=["user", "item", "time"])
    data = rb.Interactions.from_frame(frame, min_user_items=2, min_item_users=2)
    spec = {"data": data, "split": {"method": "time", "test": 1}, "rankers": ["popularity"]}
    summary = rb.run(spec).data
    assert (summary.users, summary.items) == (3, 3)
    assert (summary.interactions, summary.test_interactions) == (7, 1)
    assert summary.notes == (
        "Dropped 1 user, 1 item and 2 rows before the test cut "
        "for min_user_items: 2 and min_item_users: 2.",
        "The test rows start at 1: 7 of 15 rows.",
        "Dropped 2 test rows for 1 user new after the test cut.",
        "Dropped 1 test row for 1 user outside the k-core.",
        "Dropped 2 test rows for 1 item new after the test cut.",
        "Dropped 1 test row for 1 item outside the k-core.",
        "Training only, with no test item: 2 users.",
    )


def test_a_core_that_exists_only_with_later_rows_is_an_error():
    data = build_dataset([(0, 0, 1), (0, 1, 1), (1, 0, 1), (1, 1, 9)]).with_core(2, 2)
    with pytest.raises(rb.InputError, match="No rows before the test cut are left after min_"):
        split_dataset(data, SplitSpec(method="time", test=5), validate=False)


def test_the_api_gives_the_rows_of_a_spec(tmp_path):
    path, thresholds = tmp_path / "log.csv", {"min_user_items": 5, "min_item_users": 5}
    frame = pd.DataFrame(draw_rows(0, 0, 100, 450), columns=["user", "item", "time"])
    frame.to_csv(path, index=False)
    spec = SplitSpec(method="time")
    from_file = load_dataset(DataSpec(path=path, **thresholds))
    expected = split_dataset(from_file, spec, validate=False)[0].final
    assert len(expected.train.item_ids) < len(from_file.events.item_ids)
    for data in (rb.load(path, **thresholds), rb.Interactions.from_frame(frame, **thresholds)):
        assert rb.split(data, method="time").digest() == expected.digest()
    overrides = [f"data.{key}={value}" for key, value in thresholds.items()]
    _, datasets, _ = load_spec_with_objects(
        {"data": rb.load(path), "rankers": ["random"]}, overrides
    )
    (in_memory,) = datasets.values()
    assert split_dataset(in_memory, spec, validate=False)[0].final.digest() == expected.digest()


NEW_ITEM_ROWS = "user,item,time\nu,a,1\nv,b,1\nv,c,1\nw,b,1\nu,b,6\nu,0,7\nw,0,8\n"


@pytest.mark.parametrize("candidates", [None, 2])
def test_new_items_are_misses_in_the_top_k_and_absent_from_auc(tmp_path, candidates):
    (tmp_path / "log.csv").write_text(NEW_ITEM_ROWS)
    holdout = rb.split(rb.load(tmp_path / "log.csv"), method="time", test=6, candidates=candidates)
    expected = {
        "recall@10": [0.5, 0],
        "precision@10": [0.1, 0],
        "ndcg@10": [1 / (1 + 1 / np.log2(3)), 0],
        "map@10": [0.5, 0],
        "mrr@10": [1, 0],
        "hit@10": [1, 0],
        "auc": [1, np.nan],
    }
    per_user = rb.evaluate(rb.fit("popularity", holdout.train), holdout, list(expected)).per_user
    assert list(per_user["user"]) == ["u", "w"]
    for name, values in expected.items():
        assert per_user[name] == pytest.approx(values, nan_ok=True), name


@pytest.mark.usefixtures("inline_executor")
def test_a_run_and_an_export_work_when_every_test_item_is_new(tmp_path):
    (tmp_path / "log.csv").write_text("user,item,time\nu1,a,1\nu1,b,6\nu2,a,2\nu2,b,8\n")
    spec = {
        "data": {"path": tmp_path / "log.csv"},
        "split": {"method": "time", "test": 6},
        "metrics": ["recall@10", "auc", "coverage@10"],
        "rankers": ["popularity"],
    }
    results = rb.run(spec)
    assert results["popularity"].metrics["recall@10"].mean == 0
    assert "count 2 test pairs as missed" in results.data.notes[-1]
    export_split(load_spec(spec), tmp_path)
    assert list(pd.read_csv(tmp_path / "test.csv")["item"]) == ["b", "b"]


class LeastPopular(rb.Ranker):
    family = "baseline"

    def fit(self, train, context):
        self._scores = -train.matrix.sum(axis=0)

    def score(self, users):
        return np.tile(self._scores, (len(users), 1))


@pytest.mark.parametrize("minimum", [1, 5])
def test_the_least_popular_items_are_no_better_than_chance_on_noise(minimum):
    # Items are uniform, so popularity predicts nothing unless later rows chose the catalogue.
    item_count = 1500 if minimum > 1 else 6000
    rows = np.random.default_rng(0).integers((300, item_count, 1000), size=(9000, 3))
    data = rb.Interactions.from_dataset(build_dataset(rows).with_core(minimum, minimum))
    holdout = rb.split(data, method="time")
    metrics = rb.evaluate(rb.fit(LeastPopular, holdout.train), holdout, "auc")
    assert metrics["auc"] == pytest.approx(0.5, abs=0.03)
