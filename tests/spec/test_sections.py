"""The data and split sections of a spec."""

import pytest

from rankbench import InputError
from rankbench.spec.loader import load_spec

FILE, GIVEN = {"path": "a.csv"}, {"train": "a", "test": "b"}


def build_spec(data, **top_level):
    return load_spec({"data": data, "rankers": ["bpr"], **top_level})


@pytest.mark.parametrize(
    ("data", "top_level", "message"),
    [
        ({}, {}, "exactly one of"),
        ({**FILE, "dataset": "ml-1m"}, {}, "exactly one of"),
        ({"train": "a"}, {}, "both train and test"),
        ({"dataset": "ml1m"}, {}, "Did you mean 'ml-1m'"),
        ({"dataset": "ml-1m", "separator": ";"}, {}, "separator: applies to your own files"),
        ({"dataset": "gowalla", "min_rating": 4}, {}, "min_rating: does not apply"),
        ({**FILE, "synthetic": {"users": 9}}, {}, "only with dataset: synthetic"),
        ({"dataset": "synthetic", "synthetic": {"interactions": 9}}, {}, "must lie between"),
        ({**FILE, "encoding": "zip"}, {}, "no encoding"),
        ({**FILE, "time_format": "dd/mm"}, {}, "day-first"),
        ({**FILE, "columns": {"user": 0}}, {}, "columns.user"),
        (FILE, {"split": {"folds": 3}}, "folds: does not apply to method: random"),
        (FILE, {"split": {"method": "kfold", "test": 0.2}}, "test: does not apply"),
        (FILE, {"split": {"method": "time", "repeats": 2}}, "repeats: does not apply"),
        (FILE, {"split": {"test": 20}}, "fraction between 0 and 1"),
        (FILE, {"split": {"test": "2024-01-01"}}, "fraction between 0 and 1"),
        (FILE, {"split": {"test": 0.6, "validation": 0.4}}, "no training rows"),
        (FILE, {"split": {"method": "leave-random-out", "test": 0.2}}, "use method: random"),
        (FILE, {"repeat_items": "allow"}, "allow needs"),
        (FILE, {"split": {"test": "30d"}}, "fraction between 0 and 1 with method: random"),
        (FILE, {"split": {"method": "time", "test": "3m"}}, r"30d \(in s, min, h, d or w\)"),
        (FILE, {"split": {"method": "time", "test": "0d"}}, "a duration such as 30d"),
        (FILE, {"split": {"windows": 2}}, "windows: does not apply"),
        (FILE, {"split": {"new_user_history": 0}}, "new_user_history: does not apply"),
        (FILE, {"split": {"method": "time", "windows": 5}}, "5 times test: 0.2 is 1 or more"),
        (
            FILE,
            {"split": {"method": "time", "windows": 2, "validation": "2024-01-01"}},
            "not as a date",
        ),
        (FILE, {"split": {"method": "held-out-users", "history": 1}}, "less than 1"),
        (FILE, {"split": {"method": "held-out-users", "test": 1.5}}, "or a count"),
        (FILE, {"validation_in_history": True}, "needs split.method time or leave-last-out"),
        (FILE, {"split": {"method": "time"}, "validation_in_history": True}, "needs refit: false"),
        (FILE, {"refit": False}, "needs split.validation"),
        (GIVEN, {"split": {"method": "random"}}, "only validation and seed"),
        ({"dataset": "gowalla"}, {"split": {"test": 0.2}}, "only validation and seed"),
        (
            {**GIVEN, "validation": "c"},
            {"split": {"validation": 0.1}},
            "already gives the validation rows",
        ),
    ],
)
def test_what_does_not_apply_is_an_error(data, top_level, message):
    with pytest.raises(InputError, match=message):
        build_spec(data, **top_level)


@pytest.mark.parametrize(
    ("data", "split", "caption"),
    [
        (FILE, {}, "a random 20% of each user's items held out (rounded up)"),
        (FILE, {"method": "kfold", "repeats": 2}, "5 folds of each user's items, 2 times"),
        (FILE, {"method": "time", "test": "30d", "windows": 2}, "the latest 30 days held out"),
        (FILE, {"method": "time", "test": "1w"}, "the latest week held out"),
        (
            FILE,
            {"method": "held-out-users"},
            "10% of the users held out, with 80% of their items as input",
        ),
        (
            FILE,
            {"method": "held-out-users", "test": 3000, "history": 0.5},
            "3,000 users held out, with 50% of their items as input",
        ),
        (FILE, {"method": "leave-last-out"}, "each user's latest item held out"),
        (FILE, {"method": "leave-random-out", "test": 2}, "2 random items of each user held out"),
        (FILE, {"method": "time", "test": "2024-01-31"}, "cut in time at 2024-01-31"),
        ({**GIVEN, "where": {"a": [1, "b"], "c": {"min": 1}}}, {}, "given training and test files"),
        (
            {"dataset": "synthetic", "synthetic": {"users": 9}},
            {"method": "time"},
            "the latest 20% of all rows held out",
        ),
    ],
)
def test_a_spec_is_described_and_loads_back_from_its_dump(data, split, caption):
    original = build_spec(data, split=split)
    reloaded = load_spec(original.model_dump(mode="json"))
    assert (reloaded.data, reloaded.split) == (original.data, original.split)
    assert original.split.format_description() == caption
