"""Rebuys, discoveries and the summary, on a shop's log and against counts in plain Python."""

import csv
import io
import json
import re
from collections import Counter, defaultdict
from html import unescape

import numpy as np
import pytest
from scipy import stats
from scripted_runs import use_inline_executor
from typer.testing import CliRunner

import rankbench as rb
from rankbench.cli.app import app
from rankbench.experiment.examples import build_examples
from rankbench.report.files import render_report
from rankbench.report.headline import build_headline
from rankbench.report.summary import build_summary
from rankbench.report.table import build_table
from rankbench.report.table_model import ReportOptions
from rankbench.results.comparison import compare_results
from rankbench.results.schema import Results

CUT = 3000


def generate_log():
    """Users rebuy from a set of their own. Ten appear only after the cut, as does one item."""
    rng, rows = np.random.default_rng(0), []
    weights = 1 / np.arange(2, 32)
    for user in range(70):
        own = rng.choice(30, 3)
        for _ in range(30 if user < 60 else 4):
            item = (
                rng.choice(own) if rng.random() < 0.5 else rng.choice(30, p=weights / sum(weights))
            )
            rows.append((f"u{user}", f"i{item}", int(rng.integers(0 if user < 60 else CUT, 4000))))
    return [*rows, ("u0", "late<i>", 3999)]


LOG = generate_log()
SPEC = {
    "split": {"method": "time", "test": CUT},
    "repeat_items": "allow",
    "metrics": ["recall@3", "auc"],
    "rankers": ["popularity", "item-knn"],
}


def collect_items(is_test):
    items = defaultdict(set)
    for user, item, time in LOG:
        if (time >= CUT) == is_test:
            items[user].add(item)
    return dict(items)


HISTORY, TEST = collect_items(False), collect_items(True)


def count_popularity_hits(relevant, excluded=()):
    """Return the expected number of hits in the top 3, over the orders of tied items."""
    counts = Counter(item for items in HISTORY.values() for item in items)
    scores = [count for item, count in counts.items() if item not in excluded]
    return sum(
        np.clip((3 - sum(s > counts[item] for s in scores)) / scores.count(counts[item]), 0, 1)
        for item in relevant & counts.keys()
    )


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("shop")
    lines = ["user,item,timestamp", *(",".join(map(str, row)) for row in LOG)]
    (directory / "log.csv").write_text("\n".join(lines))
    with pytest.MonkeyPatch.context() as patch:
        use_inline_executor(patch)
        rb.run(SPEC | {"data": {"path": str(directory / "log.csv")}}, directory / "run")
        yield directory


@pytest.fixture(scope="module")
def results(directory):
    return rb.read_run(directory / "run")


@pytest.mark.parametrize("group", ["rebuys", "discoveries", "discoveries_only"])
def test_group_recall_matches_a_count(results, group):
    recalls = []
    for user in HISTORY.keys() & TEST.keys():
        relevant = TEST[user] & HISTORY[user] if group == "rebuys" else TEST[user] - HISTORY[user]
        excluded = HISTORY[user] if group == "discoveries_only" else ()
        if relevant:
            recalls.append(count_popularity_hits(relevant, excluded) / len(relevant))
    score = results["popularity"].by_group[group]["recall@3"]
    assert (score.mean, score.users) == (pytest.approx(np.mean(recalls)), len(recalls))


def test_discoveries_only_equals_a_run_that_excludes_repeats(directory, results):
    data = {"path": str(directory / "log.csv")}
    metrics = [*SPEC["metrics"], "hit@3"]
    expected = rb.run(SPEC | {"data": data, "repeat_items": "exclude", "metrics": metrics})
    assert expected["item-knn"].by_group == {}
    for metric in SPEC["metrics"]:
        actual, score = (
            results["item-knn"].by_group["discoveries_only"][metric],
            expected["item-knn"].metrics[metric],
        )
        assert score.p is not None
        assert (actual.mean, actual.low, actual.p) == pytest.approx(
            (score.mean, score.low, score.p)
        )
    for ranker in expected.rankers:
        assert ranker.hit_rates == {"all": ranker.metrics["hit@3"].mean}
        assert results[ranker.label].hit_rates["discoveries_only"] == pytest.approx(
            ranker.hit_rates["all"]
        )
    first, second = (
        expected.per_user["hit@3"][expected.per_user["label"] == label]
        for label in (expected.hits.winner, expected.hits.other)
    )
    assert expected.hits.difference.p == pytest.approx(stats.ttest_rel(first, second).pvalue)


@pytest.mark.parametrize("format_name", ["terminal", "markdown", "latex", "csv", "html"])
def test_every_format_shows_the_groups_by_default_and_on_request(results, format_name):
    scores = results["item-knn"].by_group
    default = render_report([results], format_name, ReportOptions(digits=4))
    requested = render_report([results], format_name, ReportOptions(digits=4, by="repeats"))
    for group in ("rebuys", "discoveries", "discoveries_only"):
        assert group.replace("_", " ") in default
        assert str(round(scores[group]["recall@3"].mean, 4)) in default
        assert str(round(scores[group]["auc"].mean, 4)) in requested


def test_selected_metrics_have_no_group_columns_and_csv_has_their_p_values(results):
    table = build_table([results], ReportOptions(("auc",), times=False))
    assert [column.name for column in table.columns] == ["auc"]
    rows = csv.DictReader(io.StringIO(render_report([results], "csv", ReportOptions())))
    p_values = {row["label"]: row["rebuys: recall@3 p"] for row in rows}
    assert float(p_values["item-knn"]) == results["item-knn"].by_group["rebuys"]["recall@3"].p


def test_the_headline_counts_the_users_left_out(results):
    omitted_count = len(TEST.keys() - HISTORY.keys())
    expected = f"leaves out {omitted_count} of the {len(TEST)} users in the test period"
    assert expected in build_headline(results)
    assert (
        f"{omitted_count} of the {len(TEST)} test users left out"
        in build_table([results]).caption[0]
    )


def test_the_summary_compares_the_simple_baseline_with_the_other_model(results):
    summary = build_summary(results)
    rates = {ranker.label: ranker.hit_rates["all"] for ranker in results.rankers}
    assert (
        summary.title
        == f"With popularity, {rates['popularity']:.1%} of users have a hit in their list of 3."
    )
    assert f"The best other model, item-knn, reaches {rates['item-knn']:.1%}." in summary.result
    assert (summary.groups[0].rates, len(summary.groups)) == (rates, 4)
    assert summary.sections["What was left out"][0].startswith(f"10 of the {len(TEST)} users")
    assert "buy-again" in " ".join(summary.sections["Keep in mind"])


def test_verify_detects_edited_groups_and_accepts_results_without_them(results):
    def verify(record):
        return all(check.matches for check in compare_results(Results(**record), results))

    edits = [
        lambda record: record["rankers"][1]["by_group"]["rebuys"]["auc"].update(mean=0.123),
        lambda record: record["rankers"][1]["hit_rates"].update(all=0.123),
        lambda record: record["hits"]["other_rates"].update(all=0.123),
        lambda record: record["data"]["splits"][0].update(omitted_users={"new": 9}),
    ]
    for edit in edits:
        edit(record := json.loads(results.model_dump_json()))
        assert not verify(record)
    record = json.loads(results.model_dump_json())
    del record["hits"], record["data"]["splits"][0]["omitted_users"]
    for ranker in record["rankers"]:
        del ranker["by_group"], ranker["hit_rates"]
    assert verify(record)


def test_ids_appear_only_in_requested_examples(directory):
    assert not re.search(r"\bUser u\d", (directory / "run" / "report.html").read_text("utf-8"))
    arguments = ["report", str(directory / "run"), "--examples", "50"]
    assert "--format html" in CliRunner().invoke(app, arguments).stderr
    html = CliRunner().invoke(app, [*arguments, "--format", "html"]).stdout
    examples = re.findall(r"User (u\d+)</th>(.*?)</tbody>", html, re.S)
    assert len({user for user, _ in examples}) == 50
    assert "late<i>" not in html
    for user, rows in examples:
        history, relevant, *lists = re.findall(r'text long">(.*?)</td>', rows)
        assert (set(history.split(", ")), set(unescape(relevant).split(", "))) == (
            HISTORY[user],
            TEST[user],
        )
        assert len(lists) == 2
        for entries in lists:
            items = set(re.findall(r"\bi\d+", entries))
            assert len(items) == 3
            assert set(re.findall(r"(i\d+)&nbsp;✓", entries)) == items & TEST[user]


def run_split(directory, **split):
    data = {"path": str(directory / "log.csv")}
    return rb.run(SPEC | {"data": data, "split": {"method": "time", **split}})


def test_windows_are_aligned_by_user_id_and_show_their_spread(directory):
    results = run_split(directory, test="500s", windows=2)
    data = rb.load(directory / "log.csv")
    splits = rb.splits(data, method="time", test="500s", windows=2, repeat_items="allow")
    values, means = defaultdict(list), []
    for split in splits:
        window = rb.evaluate(rb.fit("popularity", split.final.train), split.final, "recall@3")
        means.append(window["recall@3"])
        for user, value in zip(window.per_user["user"], window.per_user["recall@3"], strict=True):
            values[user].append(value)
    assert len({len(split.final.user_ids) for split in splits}) == 2
    is_selected = results.per_user["label"] == "popularity"
    users, actual = (results.per_user[name][is_selected] for name in ("user", "recall@3"))
    expected = {user: np.mean(user_values) for user, user_values in values.items()}
    assert dict(zip(users, actual, strict=True)) == pytest.approx(expected)

    def get_cells(**options):
        table = build_table([results], ReportOptions(("recall@3",), times=False, **options))
        return next(row.cells for row in table.rows if row.label == "popularity")

    assert get_cells()[0].uncertainty == f"± {np.std(means, ddof=1):.4f}"
    assert [cell.value for cell in get_cells(by="splits")] == pytest.approx(means)
    assert any(note.startswith("Last window: ") for note in results.data.notes)
    html = render_report([results], "html", ReportOptions())
    assert re.search(r"best in [12] of 2 windows.*<h2>By window</h2>", html, re.S)


def test_newcomers_are_a_group_beside_unchanged_known_users(directory, results):
    with_newcomers = run_split(directory, test=CUT, new_user_history=0)
    newcomers = TEST.keys() - HISTORY.keys()
    expected = np.mean([count_popularity_hits(TEST[user]) / len(TEST[user]) for user in newcomers])
    for ranker in with_newcomers.finished:  # with no history, item-knn falls back to popularity
        groups = ranker.by_group
        assert groups["newcomers"]["recall@3"].mean == pytest.approx(expected)
        known_mean = results[ranker.label].metrics["recall@3"].mean
        assert groups["known_users"]["recall@3"].mean == pytest.approx(known_mean)
    assert len(with_newcomers.finished) == 2
    assert "leaves out" not in build_headline(with_newcomers)
    assert "newcomers: recall@3" in render_report([with_newcomers], "markdown", ReportOptions())


def test_examples_of_windows_come_from_the_latest_one(directory):
    split = {"method": "time", "test": "500s", "windows": 2}
    spec = SPEC | {"data": {"path": str(directory / "log.csv")}, "split": split}
    rb.run(spec | {"rankers": ["popularity"]}, directory / "windows")
    cut = max(time for _, _, time in LOG) - 500
    for example in build_examples(directory / "windows", 5):
        rows = [(item, time) for user, item, time in LOG if user == example.user]
        assert set(example.history) == {item for item, time in rows if time <= cut}
