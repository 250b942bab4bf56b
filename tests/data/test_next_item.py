"""`targets: next` against a loop over rows, and what a ranker can see of a last item."""

import math
from collections import defaultdict
from typing import ClassVar

import numpy as np
import pandas as pd
import pytest
from data_files import get_pairs
from event_rows import (
    REPEAT_RULES,
    SEEDS,
    Row,
    build_dataset,
    count_pairs,
    create_splits,
    draw_rows,
    list_entries,
    split_or_reject,
)
from hypothesis import given
from hypothesis import strategies as st
from scripted_runs import inline_executor  # noqa: F401

import rankbench as rb
from rankbench.experiment.export import export_split
from rankbench.spec.loader import load_spec

NEXT = {"method": "time", "targets": "next"}


def list_sequences(interactions):
    events, sequences = interactions.events, defaultdict(list)
    for user, item, time in zip(events.users, events.items, events.times, strict=True):
        sequences[interactions.user_ids[user]].append((interactions.item_ids[item], time))
    return sequences


def find_targets(rows, start, end, repeat_items):
    """Return each user's last target in the period, with the rows before it in file order."""
    earlier, targets = defaultdict(list), {}
    for row in sorted(rows, key=lambda row: row.time):
        history = earlier[row.user]
        is_repeat = any(other.item == row.item and other.is_target for other in history)
        if start <= row.time < end and row.is_target and (repeat_items == "allow" or not is_repeat):
            targets[row.user] = row, history.copy()
        history.append(row)
    return targets


@given(SEEDS, REPEAT_RULES, st.booleans(), st.sampled_from([None, 0, 2]))
def test_the_target_is_the_last_event_and_the_history_all_before_it(
    seed, repeat_items, refit, min_length
):
    rows = draw_rows(seed)
    options = NEXT | {"test": 22, "validation": 15, "new_user_history": min_length}
    dataset = build_dataset(rows, "is_target", "positions")
    (split,) = split_or_reject(dataset, options, True, repeat_items=repeat_items, refit=refit)
    periods = (split.tuning, 15, 15, 22), (split.final, 22 if refit else 15, 22, math.inf)
    for holdout, train_end, start, end in periods:
        trained = [row for row in rows if row.time < train_end]
        assert get_pairs(holdout.train) == count_pairs(trained)
        users, items = {row.user for row in trained}, {row.item for row in trained}
        targets = {
            user: (target, history)
            for user, (target, history) in find_targets(rows, start, end, repeat_items).items()
            if user in users or (min_length is not None and len(history) >= min_length)
        }
        assert set(get_pairs(holdout.relevant)) == {row[:2] for row, _ in targets.values()}
        sequences, excluded = (
            list_sequences(holdout.history),
            list_entries(holdout.excluded, holdout),
        )
        for user, (_, history) in targets.items():
            known = [row for row in history if row.item in items]
            assert sequences[user] == [(row.item, row.time) for row in known]
            expected = {row[:2] for row in known if row.is_target and repeat_items == "exclude"}
            assert {pair for pair in excluded if pair[0] == user} == expected


def test_each_window_has_its_own_last_event():
    rows = [Row("u", f"item {time}", time, True, math.inf) for time in range(10)]
    rows += [Row("v", row.item, 0, True, math.inf) for row in rows]
    splits = create_splits(build_dataset(rows), NEXT | {"test": "3s", "windows": 2}, True)
    holdouts = [holdout for split in splits for holdout in (split.tuning, split.final)]
    for holdout, time in zip(holdouts, (3, 6, 6, 9), strict=True):
        assert get_pairs(holdout.relevant, "times") == {("u", f"item {time}"): time}
        assert [time for _, time in list_sequences(holdout.history)["u"]] == list(range(time))


@pytest.mark.parametrize("options", [NEXT | {"test": 5}, {"method": "leave-last-out"}])
def test_the_targets_that_depend_on_equal_times_are_counted(options):
    events = {"tied": "a1 b7 c7 d7", "distinct": "a1 b6 c6 d7", "duplicate": "a1 b6 d7 d7"}
    rows = [
        Row(user, item, int(time), True, math.inf)
        for user, text in events.items()
        for item, time in text.split()
    ]
    for repeat_items in ("exclude", "allow"):
        (split,) = create_splits(
            build_dataset(rows, "positions"), options, repeat_items=repeat_items
        )
        assert set(get_pairs(split.final.relevant)) == {(user, "d") for user in events}
        assert split.tied_targets == 1
        assert "the file's order for 1 user (33.3% of" in split.notes[0]
    drawn = set()
    for seed in range(12):
        (split,) = create_splits(build_dataset(rows), options | {"seed": seed})
        (item,) = (item for user, item in get_pairs(split.final.relevant) if user == "tied")
        drawn.add(item)
        assert split.tied_targets == 1
        assert "a seeded draw for 1 user" in split.notes[0]
    assert drawn == set("bcd")


class Spy(rb.Ranker):
    """Records every array that can be reached from its arguments."""

    family = "baseline"
    arrays: ClassVar[list] = []

    def record_arrays(self, value):
        if isinstance(value, np.ndarray):
            self.arrays.append(value.tolist())
            value = [value.base]
        if isinstance(value, list | tuple | dict):
            children = value.values() if isinstance(value, dict) else value
        else:
            children = vars(value).values() if hasattr(value, "__dict__") else ()
        for child in children:
            self.record_arrays(child)

    def fit(self, train, context):
        self.record_arrays([train, train.events])

    def score(self, users):
        raise AssertionError("Every user has a history.")

    def score_histories(self, histories):
        self.record_arrays([histories, histories.events])
        return np.zeros(histories.matrix.shape)


@pytest.mark.parametrize(
    "options",
    [
        NEXT | {"test": 1000},
        NEXT | {"test": 1000, "validation": 500, "refit": False, "repeat_items": "allow"},
        {
            "method": "leave-last-out",
            "validation": 1,
            "refit": False,
            "validation_in_history": True,
        },
    ],
)
def test_nothing_that_a_ranker_receives_depends_on_a_target_or_its_time(options, monkeypatch):
    def record_inputs(seed):
        rng, rows = np.random.default_rng(seed), []
        for user in range(20):
            items = (user + np.arange(20)) % 20
            rows += [(user, items[step], 200 * step + user + 1) for step in range(8)]
            rows.append((user, rng.choice(items[8:]), rng.integers(2000, 3000)))
        frame = pd.DataFrame(rows, columns=["user", "item", "time"])
        holdout = rb.split(rb.Interactions.from_frame(frame, order="file"), **options)
        monkeypatch.setattr(Spy, "arrays", [])
        assert (
            len(rb.evaluate(rb.fit(Spy, holdout.train), holdout, threads=1).per_user["user"]) == 20
        )
        return Spy.arrays, get_pairs(holdout.relevant)

    (first_inputs, first_targets), (second_inputs, second_targets) = map(record_inputs, (0, 1))
    assert first_targets != second_targets
    assert first_inputs == second_inputs != []


@pytest.mark.usefixtures("inline_executor")
def test_a_run_states_the_protocol_and_marks_rankers_without_histories(tmp_path):
    class WithoutHistories(rb.FactorRanker):
        family = "baseline"

        def fit(self, train, context):
            raise AssertionError("An unsupported ranker is not fitted.")

    rows = [row[:3] for row in draw_rows(0)]
    pd.DataFrame(rows, columns=["user", "item", "time"]).to_csv(tmp_path / "log.csv", index=False)
    spec = {"data": {"path": tmp_path / "log.csv"}, "split": NEXT | {"test": 20}}
    results = rb.run(spec | {"rankers": ["popularity", WithoutHistories]})
    assert [row.status for row in results.rankers] == ["ok", "unsupported"]
    (record,) = results.data.splits
    assert record.test_interactions == record.evaluated_users > record.tied_targets > 0
    caption = results.to_markdown()
    assert "predicting each user's last event after the cut" in caption
    assert f"{record.tied_targets} target" in caption


@pytest.mark.parametrize("targets", ["all", "next"])
def test_the_python_api_evaluates_newcomers(targets):
    rows = ["u a 1", "u b 2", "v a 1", "v b 2", "w a 3", "w b 6", "new a 6", "new b 7"]
    frame = pd.DataFrame(map(str.split, rows), columns=["user", "item", "time"])
    options = {"method": "time", "test": 5, "targets": targets, "new_user_history": 1}
    holdout = rb.split(rb.Interactions.from_frame(frame), **options)
    values = rb.evaluate(rb.fit("sequential-ease", holdout.train), holdout, "hit@1").per_user
    assert dict(zip(values["user"], values["hit@1"], strict=True)) == {"w": 1, "new": 1}


def test_targets_applies_only_to_a_time_split():
    with pytest.raises(
        rb.InputError, match="targets: does not apply to method: random, only to time"
    ):
        create_splits(build_dataset(draw_rows(0)), {"targets": "next"})


def test_an_export_has_each_users_events_in_order_without_the_target(tmp_path):
    (tmp_path / "log.csv").write_text("user,item\nu,c\nv,b\nu,a\nu,c\nv,a\nu,d\nu,b\nv,d\n")
    spec = {
        "data": {"path": tmp_path / "log.csv", "order": "file"},
        "split": {"method": "leave-last-out", "validation": 1},
        "refit": False,
        "validation_in_history": True,
        "rankers": ["popularity"],
    }
    export_split(load_spec(spec), tmp_path / "split")
    expected = {"train": ["cac", "b"], "test-history": ["cacd", "ba"], "test": ["b", "d"]}
    for name, sequences in expected.items():
        rows = pd.read_csv(tmp_path / f"split/{name}.csv")
        assert rows.groupby("user")["item"].sum().tolist() == sequences
