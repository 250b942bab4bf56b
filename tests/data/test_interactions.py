"""Interactions from frames and matrices, and edited ones."""

import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import polars as pl
import pytest
from data_files import build_dataset, get_pairs, load_file
from scipy.sparse import coo_array, csr_array, csr_matrix
from scripted_runs import inline_executor  # noqa: F401

import rankbench as rb
from rankbench.data.splits import split_dataset
from rankbench.spec.split import SplitSpec

COLUMNS = {
    "who": [17850, 17850, None, 17850, 12],
    "sku": ["007", "7", "7", "007", "7"],
    "stars": [5.0, 4.0, 5.0, 5.0, 1.0],
    "date": np.array(
        ["2024-01-01", "2024-01-02", "2024-01-03", "2024-01-04", "2024-01-05"], "M8[ms]"
    ),
}
FRAMES = {
    "pandas": pd.DataFrame(COLUMNS),
    "pandas, other types": pd.DataFrame(COLUMNS).astype({"who": "Int64", "sku": "category"}),
    "pandas, index": pd.DataFrame(COLUMNS).set_index("sku"),
    "polars": pl.DataFrame(COLUMNS),
}


@pytest.mark.parametrize("kind", FRAMES)
def test_a_frame_follows_the_rules_of_a_file(kind, tmp_path):
    actual = rb.Interactions.from_frame(FRAMES[kind], user="who", min_rating=4)
    FRAMES["polars"].write_csv(tmp_path / "rows.csv")
    file = load_file(tmp_path / "rows.csv", columns={"user": "who"}, min_rating=4)
    data = actual.to_dataset()
    assert get_pairs(actual) == {("17850", "007"): 2, ("17850", "7"): 1}
    assert (data.digest, data.notes) == (file.digest, file.notes)
    (split,) = split_dataset(data, SplitSpec(method="time", test="2024-01-02"), validate=False)
    assert get_pairs(split.final.train) == {("17850", "007"): 1}


@pytest.mark.parametrize(
    ("frame", "options", "message"),
    [
        (FRAMES["pandas"], {}, "no user column"),
        (FRAMES["pandas"], {"min_ratin": 4}, "Did you mean 'min_rating'"),
        (FRAMES["pandas"], {"min_rating": "high"}, "min_rating"),
        (
            pd.DataFrame({"user": [1, 2], "item": [1, 2], "rating": [1, 0]}),
            {},
            "row 2, column rating",
        ),
        ([(1, 2)], {}, "not list"),
    ],
)
def test_an_invalid_frame_is_an_error(frame, options, message):
    with pytest.raises(rb.InputError, match=message):
        rb.Interactions.from_frame(frame, **options)


def test_a_matrix_keeps_its_layout_and_is_not_modified():
    matrix = csr_matrix(coo_array(([2.0, 0, 1], ([0, 0, 2], [1, 0, 0])), shape=(3, 2)))
    actual = rb.Interactions.from_matrix(matrix, user_ids="cba")
    assert get_pairs(actual) == {("c", "1"): 2, ("a", "0"): 1}
    assert (matrix.nnz, matrix.data.flags.writeable) == (3, True)
    assert actual.to_dataset().pairs.digest() == actual.digest()
    assert not pickle.loads(pickle.dumps(actual)).weights.flags.writeable


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([[1, -1]],), r"-1 at \[0, 1\]"),
        (([[np.nan]],), "nan"),
        (([[0]],), "no entry"),
        (([1, 2],), "users x items"),
        (([[1], [1]], "aa"), "2 different ids"),
    ],
)
def test_an_invalid_matrix_is_an_error(arguments, message):
    with pytest.raises(rb.InputError, match=message):
        rb.Interactions.from_matrix(*arguments)


ROWS = np.random.default_rng(0).integers((12, 15, 100), size=(220, 3))


def read_rows(rows, **options):
    return rb.Interactions.from_frame(
        pd.DataFrame(rows, columns=["user", "item", "time"]), **options
    )


def keep_users(data, user_count):
    end = data.matrix.indptr[user_count]
    columns = {"weights": data.weights[:end], "times": data.times[:end]}
    return replace(
        data, matrix=data.matrix[:user_count], user_ids=data.user_ids[:user_count], **columns
    )


def zero_first_entry(data):
    matrix = data.matrix.copy()
    matrix.data[0] = 0
    return replace(data, matrix=matrix)


EDITS = {
    "weights": lambda data: replace(data, weights=np.log1p(data.weights, dtype=np.float64)),
    "times": lambda data: replace(data, times=100 - data.times),
    "user_ids": lambda data: replace(data, user_ids=data.user_ids[::-1]),
    "item_ids": lambda data: replace(data, item_ids=[f"i{item}" for item in data.item_ids]),
    "fewer users": lambda data: keep_users(data, 6),
    "explicit zero": zero_first_entry,
}


@pytest.mark.parametrize("name", EDITS)
def test_a_split_has_the_rows_that_were_passed(name):
    edited = EDITS[name](read_rows(ROWS))
    holdout = rb.split(edited)
    users, items = edited.matrix.nonzero()
    keys = [(edited.user_ids[u], edited.item_ids[i]) for u, i in zip(users, items, strict=True)]
    for column in ("weights", "times"):
        expected = dict(zip(keys, getattr(edited, column)[edited.matrix.data != 0], strict=True))
        actual = get_pairs(holdout.train, column) | get_pairs(holdout.relevant, column)
        assert actual == pytest.approx(expected)


@pytest.mark.usefixtures("inline_executor")
def test_a_run_has_the_rows_that_were_passed():
    edited = keep_users(read_rows(ROWS), 6)
    summary = rb.run({"data": edited, "rankers": ["popularity"]}).data
    assert (summary.users, summary.interactions, summary.notes) == (6, len(edited), ())


@pytest.mark.parametrize("minimum", [1, 3])
def test_unchanged_pairs_keep_their_repeats_and_core_for_a_cut_in_time(minimum):
    options = {"method": "time", "test": 60, "repeat_items": "allow"}
    edited = keep_users(read_rows(ROWS, min_item_users=minimum), 6)
    expected = read_rows(ROWS[ROWS[:, 0] < 6], min_item_users=minimum)
    assert rb.split(edited, **options).digest() == rb.split(expected, **options).digest()


def test_edited_pairs_stay_in_their_given_parts():
    rows = [(0, 0, 0), (0, 1, 0), (0, 1, 0), (0, 2, 0), (1, 0, 0), (1, 2, 0)]
    data = rb.Interactions.from_dataset(build_dataset(rows, parts=[0, 0, 2, 2, 2, 0]))
    holdout = rb.split(replace(data, weights=np.array([7, 2, 8, 1, 1])))
    assert get_pairs(holdout.train) == {("0", "0"): 7, ("0", "1"): 1, ("1", "2"): 1}
    assert get_pairs(holdout.relevant) == {("0", "2"): 8, ("1", "0"): 1}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weights": np.ones(3)}, r"weights has shape \(3,\), but matrix has \d+ stored values"),
        ({"user_ids": np.array(["u"], object)}, "user_ids has shape .* 12 rows"),
        ({"times": None}, "needs times. The data has no times"),
    ],
)
def test_an_inconsistent_edit_is_an_error(changes, message):
    with pytest.raises(rb.InputError, match=message):
        rb.split(replace(read_rows(ROWS), **changes), method="time")


def test_fit_ignores_entries_that_were_set_to_zero():
    data = read_rows(ROWS)
    train = rb.fit("popularity", zero_first_entry(data)).train
    assert train.matrix.indices.tolist() == data.matrix.indices[1:].tolist()
    assert train.weights.tolist() == data.weights[1:].tolist()
    assert train.times.tolist() == data.times[1:].tolist()


def test_fit_sorts_the_indices_of_an_edited_matrix_with_their_weights():
    data = rb.Interactions.from_matrix([[1, 2, 3]])
    unsorted = csr_array((np.ones(3), [2, 0, 1], [0, 3]))
    train = rb.fit("popularity", replace(data, matrix=unsorted)).train
    assert (train.matrix.indices.tolist(), train.weights.tolist()) == ([0, 1, 2], [2, 3, 1])
    assert (train.matrix.dtype, train.matrix.indices.dtype) == (np.float32, np.int32)


def test_fit_refuses_weights_that_do_not_match_the_matrix():
    data = read_rows(ROWS)
    with pytest.raises(rb.InputError, match="weights has shape"):
        rb.fit("popularity", replace(data, weights=data.weights[1:]))


def test_an_order_comes_from_times_or_from_the_file():
    frame = pd.DataFrame({"user": ["a", "a", "a"], "item": ["y", "x", "y"]})
    rb.Interactions.from_frame(frame, order="file").require_order()
    rb.Interactions.from_frame(frame.assign(time=[1, 2, 3])).require_order()
    with pytest.raises(rb.RankerError, match=r"needs the order.*data\.order: file"):
        rb.Interactions.from_frame(frame).require_order()
