"""Results by attribute, against pandas and SciPy, and in every format."""

import csv
import io
import re
import shutil
import subprocess
from html import unescape

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scripted_runs import InlineExecutor, use_inline_executor
from typer.testing import CliRunner

import rankbench as rb
from rankbench.cli.app import app
from rankbench.report.files import render_report
from rankbench.report.table_model import ReportOptions
from rankbench.results.comparison import compare_results
from rankbench.results.schema import Results

MARKUP = "=1+1 *a_b* & <i>[red]50%"
USERS = pd.DataFrame(
    {
        "user": [f"u{n}" for n in range(120)],
        "plan": [MARKUP] * 40
        + ["007"] * 30
        + ["7"] * 25
        + [f"secret{n}" for n in range(22)]
        + [""] * 3,
        "age": np.arange(120) % 60,
    }
)
ITEMS = pd.DataFrame(
    {"item": [f"i{n}" for n in range(60)], "genre": ["a"] * 20 + ["a|b"] * 15 + ["b"] * 25}
)
GROUP_BY = ["plan", {"attribute": "age", "bins": [20, 40]}, {"attribute": "genre", "min_size": 5}]


def generate_log():
    """The first 40 users prefer popular items, so that popularity serves them better."""
    rng, rows = np.random.default_rng(0), []
    for user in range(120):
        weights = 1 / np.arange(2, 62) ** (2 if user < 40 else 0.2)
        items = rng.choice(60, 12, replace=False, p=weights / weights.sum())
        rows += [(f"u{user}", f"i{item}", int(rng.integers(1000))) for item in items]
    return pd.DataFrame(rows, columns=["user", "item", "time"])


@pytest.fixture(scope="module", autouse=True)
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("attributes")
    for name, frame in {"log": generate_log(), "users": USERS, "items": ITEMS}.items():
        frame.to_csv(directory / f"{name}.csv", index=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        use_inline_executor(patch)
        yield directory


def create_spec(report_only=(), **settings):
    data = {
        "path": "log.csv",
        "user_features": {"path": "users.csv", "categorical": "plan", "numeric": "age"},
        "item_features": {"path": "items.csv", "categorical": "genre"},
    }
    data["user_features"]["report_only"] = list(report_only)
    metrics = ["recall@10", "auc", "diversity@5", "coverage@5"]
    spec = {"data": data, "metrics": metrics, "rankers": ["popularity", "random"]}
    return spec | {"group_by": GROUP_BY} | settings


@pytest.fixture(scope="module")
def results():
    return rb.run(create_spec(), "run")


def invoke_report(*arguments):
    return CliRunner().invoke(app, ["report", "run", *arguments], env={"COLUMNS": "200"})


def test_groups_of_users_match_pandas_and_scipy(results):
    plan, age, _ = results.data.attributes
    sizes = [(group.name, group.size) for group in plan.groups]
    assert sizes == [(MARKUP, 40), ("007", 30), ("7", 25), ("(other)", 22)]
    assert (plan.merged_values, plan.omitted) == (22, 3)
    assert [group.name for group in age.groups] == ["<20", "20 to <40", "≥40"]
    frame = pd.DataFrame(results.per_user).pivot(index="user", columns="label", values="recall@10")
    frame = frame.join(USERS.set_index("user"))
    frame["age"] = pd.cut(
        frame["age"], [0, 20, 40, 99], right=False, labels=[x.name for x in age.groups]
    )
    frame["plan"] = frame["plan"].str.replace(r"secret\d+", "(other)", regex=True)
    for attribute in (plan, age):
        actual, p_values = results.to_frame(attribute.name), {}
        for group in attribute.groups:
            is_member = frame[attribute.name] == group.name
            members, values = frame[is_member], frame["popularity"]
            row = actual.loc["popularity", group.name, "recall@10"]
            interval = stats.ttest_1samp(values[is_member], 0).confidence_interval()
            assert (row["low"], row["high"]) == pytest.approx(interval)
            assert row["gap"] == pytest.approx(values[is_member].mean() - values[~is_member].mean())
            expected = stats.ttest_rel(members["random"], members["popularity"]).pvalue
            assert actual.loc["random", group.name, "recall@10"]["p"] == pytest.approx(expected)
            p_values[group.name] = compute_gap_p(values, is_member, ~is_member)
        smallest = min(p_values, key=p_values.get)
        expected = min(1, len(p_values) * p_values[smallest])
        assert actual.loc["popularity", smallest, "recall@10"]["gap_p"] == pytest.approx(expected)
    gap = results["popularity"].by_attribute["plan"].largest_gap["recall@10"]
    means = frame.groupby("plan")["popularity"].mean()[[MARKUP, "007", "7"]]
    assert (gap.best, gap.worst) == (MARKUP, means.idxmin())
    masks = (frame["plan"] == name for name in (gap.best, gap.worst))
    assert gap.p == pytest.approx(3 * compute_gap_p(frame["popularity"], *masks))
    assert gap.p < 0.05


def compute_gap_p(values, first, second):
    a, b = values[first], values[second]
    variance = max(a.sem() ** 2 + b.sem() ** 2, values.var() * (1 / len(a) + 1 / len(b)))
    return 2 * stats.t(min(len(a), len(b)) - 1).sf(abs(a.mean() - b.mean()) / variance**0.5)


@pytest.mark.parametrize(
    "split", [{"folds": 2, "method": "kfold"}, {"method": "time", "test": 0.2, "windows": 2}]
)
def test_groups_of_items_match_a_count_of_hits(split):
    results = rb.run(create_spec(split=split, rankers=["popularity"]))
    rows = []
    for one in rb.splits(rb.load("log.csv"), **split):
        holdout, counts = one.final, one.final.train.users_per_item
        for user in holdout.users:
            scores = counts[holdout.excluded[[user]].toarray()[0] == 0]
            for item in holdout.relevant.matrix[[user]].indices:
                hit = 0  # for an item that is new after the cut
                if item < len(counts):
                    free_count = 10 - (scores > counts[item]).sum()
                    hit = np.clip(free_count / (scores == counts[item]).sum(), 0, 1)
                rows.append((holdout.relevant.item_ids[item], hit))
    frame = pd.DataFrame(rows, columns=["item", "hit"]).merge(ITEMS)
    for group in results.data.attributes[2].groups:
        members = frame[frame["genre"].str.contains(group.name)]
        assert (group.size, group.interactions) == (members["item"].nunique(), len(members))
        scores = results["popularity"].by_attribute["genre"].scores[group.name]
        assert scores.keys() == {"recall@10", "auc"}
        assert scores["recall@10"].mean == pytest.approx(members["hit"].mean())


def test_values_stay_text_in_every_format_and_rare_ones_are_not_stored(results, directory):
    assert str(results).count(f"for {MARKUP}. That gap is significant") == 1
    terminal = invoke_report("--by", "plan").stdout
    assert f"plan: {MARKUP} (40 users)" in terminal
    assert re.search(rf"popularity .* {re.escape(MARKUP)} +\d+ +\+0\.\d+ +< 0.001", terminal)
    assert results.to_markdown(by="plan").count(r"=1+1 \*a\_b\* \& \<i\>\[red\]50%") >= 2
    rows = csv.DictReader(io.StringIO(invoke_report("--by", "plan", "--format", "csv").stdout))
    assert next(rows)["largest gap in recall@10: best"] == f"'{MARKUP}"
    page = (directory / "run/report.html").read_text("utf-8")
    assert "<i>" not in page
    assert f"plan: {MARKUP} (40 users)" in unescape(page)
    assert re.findall("<h2>By (plan|age|genre)</h2>", page) == ["plan", "age", "genre"]
    assert page.count("<figcaption>largest gap in recall@10") == 3
    assert "secret" not in page + (directory / "run/results.json").read_text("utf-8")


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex with booktabs")
def test_a_wide_table_is_stacked_within_the_margins(results, tmp_path):
    table = results.to_latex(by="plan", metrics=["recall@10", "auc"], show="intervals")
    assert table.count(r"\begin{tabular}") > 1
    preamble = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
    document = [preamble, table, results.to_latex(by="age", gaps=True), r"\end{document}"]
    (tmp_path / "t.tex").write_text("\n".join(document), "utf-8")
    command = ["pdflatex", "-interaction=nonstopmode", "t.tex"]
    assert b"Overfull" not in subprocess.check_output(command, cwd=tmp_path)


def test_the_table_of_gaps_marks_groups_against_the_rest(results):
    text = invoke_report("--by", "plan", "--gaps", "--ranker", "popularity").stdout
    gap = results["popularity"].by_attribute["plan"].gaps[MARKUP]["recall@10"]
    assert re.search(rf"popularity +\+{gap.mean:.4f}\+", text)
    assert "+ better, - worse than the other users" in text
    assert "Test: two-sided t-test between groups of users." in text
    assert "against popularity, Holm-corrected, over items" in results.to_markdown(by="genre")


def test_a_run_without_the_attribute_adds_no_columns(results):
    other = rb.run(create_spec(group_by=[], name="other"))
    header = render_report([results, other], "markdown", ReportOptions(by="age")).splitlines()[0]
    assert (header.count("age: "), "other" in header) == (3, False)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--by pla", "Did you mean 'plan'.*group_by"),
        ("--by genre --metrics diversity@5", "Groups of items need an accuracy metric"),
        ("--gaps", "--gaps needs --by"),
        ("--gaps --by activity", "--gaps needs --by"),
        ("--gaps --by other", "no values by 'other'"),
    ],
)
def test_invalid_report_options_are_explained(results, arguments, message):
    printed = invoke_report(*arguments.split())
    assert (printed.exit_code, bool(re.search(message, printed.stderr))) == (2, True)


@pytest.mark.parametrize(
    ("group_by", "message"),
    [
        ("plam", "no attribute 'plam'. Did you mean 'plan'"),
        (["age", "age"], "'age' is listed twice"),
        ({"attribute": "plan", "bins": 3}, "categorical, so it has no bins"),
        ({"attribute": "age", "bins": [40, 20]}, "increasing bounds"),
        ({"attribute": "age", "min_size": 1}, "min_size"),
    ],
)
def test_an_invalid_group_by_is_refused(group_by, message):
    with pytest.raises(rb.InputError, match=message):
        rb.run(create_spec(group_by=group_by), "refused")


def test_an_attribute_of_both_files_needs_a_prefix():
    spec = {"data": {"dataset": "synthetic", "synthetic": {"users": 60, "items": 60}}}
    spec["rankers"] = ["popularity"]
    with pytest.raises(rb.InputError, match=r"Write user\.category or item\.category"):
        rb.run(spec | {"group_by": "category"})
    results = rb.run(spec | {"group_by": "item.category"})
    assert [one.entity for one in results.data.attributes] == ["item"]
    assert "No value of item.category has 20 evaluated items" in str(results.notes)


def test_report_only_attributes_are_the_default_and_numbers_get_quartiles():
    (age,) = rb.run(create_spec(["age"], group_by=None)).data.attributes
    expected = [("<15", 30), ("15 to <30", 30), ("30 to <45", 30), ("≥45", 30)]
    assert [(group.name, group.size) for group in age.groups] == expected


@pytest.mark.parametrize(
    ("method", "attribute"), [("held-out-users", "age"), ("held-out-items", "genre")]
)
def test_disjoint_groups_average_to_the_overall_score(method, attribute):
    """Precision is a sum over the test items, so that also holds for groups of items."""
    data = rb.load("log.csv").with_user_features(USERS, numeric="age")
    data = data.with_item_features(ITEMS.assign(genre=["a", "b"] * 30), categorical="genre")
    split = {"method": method, "test": 0.5}
    spec = {"data": data, "split": split, "metrics": ["precision@5"], "runs": 2}
    spec |= {"rankers": ["random", "popularity"], "significance": "permutation"}
    results = rb.run(spec | {"group_by": {"attribute": attribute, "min_size": 2}})
    (summary,), row = results.data.attributes, results["random"]
    total = sum(
        (group.interactions or group.size)
        * row.by_attribute[attribute].scores[group.name]["precision@5"].mean
        for group in summary.groups
    )
    assert total / results.data.evaluated_users == pytest.approx(row.metrics["precision@5"].mean)


def test_a_page_without_a_finished_row_has_no_groups():
    class Fails(rb.Ranker):
        family = "baseline"
        fit = score = None

    with pytest.warns(match="failed"):
        results = rb.run(create_spec(rankers=[Fails]))
    assert "By plan" not in str(results) + render_report([results], "html", ReportOptions())


def test_adding_an_attribute_repeats_no_fit(results, directory, monkeypatch):
    shutil.copytree(directory / "run", directory / "extended")
    monkeypatch.setattr(InlineExecutor, "execute_job", None)
    monkeypatch.setattr("rankbench.report.plots.build_plots", lambda *_: [])
    extended = rb.run(create_spec(group_by=[*GROUP_BY, "item.genre"]), "extended")
    by_attribute = extended["random"].by_attribute
    assert by_attribute["item.genre"].scores == results["random"].by_attribute["genre"].scores


def test_verify_checks_the_gaps(results):
    assert rb.read_run("run") == results
    assert rb.verify("run").passed
    assert rb.verify("run", "random").passed
    stored = results.model_dump()
    stored["rankers"][0]["by_attribute"]["plan"]["largest_gap"]["auc"]["mean"] += 0.01
    checks = compare_results(Results.model_validate(stored), results, 1e-4)
    assert [check.key_path[-3:] for check in checks if not check.matches] == [
        ("largest_gap", "auc", "mean")
    ]
