import json
import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from finished_runs import create_outcome, summarize_outcomes
from scripted_runs import inline_executor  # noqa: F401
from typer.testing import CliRunner

from rankbench.cli.app import app
from rankbench.experiment.verify import verify_run
from rankbench.results.comparison import compare_results
from rankbench.results.files import read_results
from rankbench.results.schema import Results

pytestmark = pytest.mark.usefixtures("inline_executor")

FIRST_RELEASE = Path(__file__).parents[1] / "fixtures" / "run-0.1.0"
PLUGIN = """
from pathlib import Path
from rankbench import Ranker

Path(__file__).with_name("imported").touch()

class Noisy(Ranker):
    family = "baseline"
    noise: float = 5.0

    def fit(self, train, context):
        noise = context.rng.normal(0, self.noise, train.matrix.shape)
        self._scores = train.matrix.sum(axis=0) + noise

    def score(self, users):
        return self._scores[users]

class Broken(Noisy):
    def fit(self, train, context):
        raise OSError(f"cannot open {__file__}")
"""
SPEC = """
data: {path: rows.csv}
runs: 2
split: {repeats: 2}
candidates: 10
rankers:
  - popularity
  - {ranker: "mine.py:Noisy", label: noisy, params: {noise: 2}}
  - {ranker: "mine.py:Broken", label: broken}
"""


def invoke_cli(*arguments):
    return CliRunner().invoke(app, [str(argument) for argument in arguments])


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    directory = tmp_path_factory.mktemp("original")
    rng = np.random.default_rng(0)
    rows = [f"u{user},i{item}" for user in range(60) for item in set(rng.geometric(0.08, 12))]
    (directory / "rows.csv").write_text("\n".join(["user,item", *rows, ""]))
    (directory / "mine.py").write_text(PLUGIN)
    (directory / "spec.yaml").write_text(SPEC)
    ran = invoke_cli("run", directory / "spec.yaml", "--out", directory / "run", "--threads", 1)
    assert "broken: failed" in ran.stdout
    assert str(directory) not in (directory / "run" / "results.json").read_text()
    (directory / "imported").unlink()
    return directory


@pytest.fixture
def run(original, tmp_path):
    """The run as someone else gets it: in another place, with its data and its plugin."""
    return shutil.copytree(original, tmp_path / "copy [1]") / "run"


def test_an_unmodified_run_is_verified_with_its_data_elsewhere_and_in_another_order(run, tmp_path):
    header, *rows = (run.parent / "rows.csv").read_text().splitlines()
    (tmp_path / "moved.csv").write_text("\n".join([header, *rows[::-1]]))
    (run.parent / "rows.csv").unlink()
    before = {path: path.stat().st_mtime_ns for path in run.rglob("*")}
    assert "--data" in invoke_cli("verify", run, "--trust").stderr
    verified = invoke_cli("verify", run, "--trust", "--data", tmp_path / "moved.csv")
    assert verified.exit_code == 0, verified.output
    assert verified.stdout.count("matches") == 2 * 3
    assert "Tolerance: 0.0001" in verified.stdout
    assert {path: path.stat().st_mtime_ns for path in run.rglob("*")} == before


def test_no_code_is_run_until_it_is_trusted(run):
    assert invoke_cli("report", run).exit_code == 0
    refused = invoke_cli("verify", run)
    assert (refused.exit_code, "mine.py" in refused.stderr) == (2, True)
    assert not (run.parent / "imported").exists()


def test_edits_to_the_record_and_to_the_other_files_are_each_named(run):
    record = json.loads((run / "results.json").read_text())
    record["rankers"][1]["metrics"]["ndcg@10"]["high"] += 1e-6
    record["rankers"][1]["metrics"]["auc"]["p"] += 0.001
    record["rankers"][0]["metrics"]["recall@20"]["mean"] -= 0.01
    (run / "results.json").write_text(json.dumps(record))
    table = pl.read_parquet(run / "per_user.parquet", glob=False)
    table.with_columns(pl.col("auc").reverse()).write_parquet(run / "per_user.parquet")
    verified = invoke_cli("verify", run, "--trust")
    assert verified.exit_code == 1
    differing = {
        line[8:].split(":")[0] for line in verified.stdout.splitlines() if line[:7] == "DIFFERS"
    }
    assert differing == {
        "rankers > noisy > metrics > ndcg@10 > high",
        "rankers > noisy > metrics > auc > p",
        "rankers > popularity > metrics > recall@20 > mean",
        "per_user.parquet > noisy > auc",
        "per_user.parquet > popularity > auc",
        *("table.md", "table.tex", "table.csv", "report.html"),
    }


def test_changed_data_and_a_changed_split_are_caught_before_any_fit(run):
    record = (run / "results.json").read_text()
    edited = json.loads(record)
    edited["spec"]["split"]["seed"] = 1
    (run / "results.json").write_text(json.dumps(edited))
    assert "the split is not that of the run" in invoke_cli("verify", run, "--trust").stdout
    (run / "results.json").write_text(record)
    with (run.parent / "rows.csv").open("a") as rows:
        rows.write("u0,new\n")
    verified = invoke_cli("verify", run, "--trust")
    assert (verified.exit_code, "the data is not that of the run" in verified.stdout) == (1, True)
    assert not (run.parent / "imported").exists()


def test_a_ranker_that_no_longer_runs_is_not_verified_and_affects_no_other(run):
    (run.parent / "mine.py").write_text(PLUGIN.replace("context.rng", "context.missing"))
    verified = invoke_cli("verify", run, "--trust")
    assert (verified.exit_code, verified.stdout.count("matches")) == (1, 3)
    assert "NOT RUN noisy" in verified.stdout
    assert "DIFFERS" not in verified.stdout


def test_a_difference_after_editing_a_plugin_is_attributed_to_its_source(run):
    (run.parent / "mine.py").write_text(PLUGIN.replace("+ noise", "- noise"))
    verified = invoke_cli("verify", run, "--trust")
    changes = [line for line in verified.stdout.splitlines() if line.startswith("CHANGED")]
    assert changes == ["CHANGED noisy: its source code has changed since the run."]


def test_a_run_of_the_first_release_is_still_verified():
    verified = invoke_cli("verify", FIRST_RELEASE)
    assert verified.exit_code == 0, verified.output


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"split": {"method": "time"}}, "method: time"), ({"candidates": 1000}, "candidates")],
)
def test_a_protocol_that_changed_since_the_first_release_is_named(change, cause, tmp_path):
    record = json.loads((FIRST_RELEASE / "results.json").read_text())
    record["spec"] |= change
    record["data"]["splits"][0]["digest"] = "of the old protocol"
    (tmp_path / "results.json").write_text(json.dumps(record))
    verified = invoke_cli("verify", tmp_path)
    assert verified.exit_code == 1
    assert f"CHANGED The protocol of {cause}" in verified.stdout


def find_floats(tree, key_path=()):
    for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
        if isinstance(value, dict | list):
            yield from find_floats(value, (*key_path, key))
        elif isinstance(value, float):
            yield tree, key, (*key_path, key)


def create_results(level):
    rows = [
        create_outcome("bpr", 0.3, metrics=["auc"]),
        create_outcome("a", level, runs=2, metrics=["auc"]),
    ]
    return summarize_outcomes(rows, metrics=["auc"], runs=2)


def test_any_edited_value_is_detected():
    fresh = create_results(0.31)
    record = fresh.model_dump(mode="json")
    figures = list(find_floats({key: record[key] for key in ("rankers", "metrics")}))
    assert len(figures) > 60
    for parent, key, key_path in figures:
        parent[key] += 0.001
        caught = not all(check.matches for check in compare_results(Results(**record), fresh))
        assert caught != str(key).endswith("_seconds"), key_path
        parent[key] -= 0.001


def test_only_differences_within_the_tolerance_match():
    assert all(
        check.matches
        for check in compare_results(create_results(0.31), create_results(0.31 + 5e-5))
    )
    assert not all(
        check.matches
        for check in compare_results(create_results(0.31), create_results(0.31 + 2e-4))
    )
    assert all(
        check.matches
        for check in compare_results(create_results(0.31), create_results(0.31 + 2e-4), 1e-3)
    )


def test_swaps_that_cancel_in_the_mean_are_rounding_too():
    """Two swaps can leave a fit's mean as it is, and move a small group's."""
    fresh = create_results(0.31)
    record = fresh.model_dump(mode="json")
    (ranker,) = (row for row in record["rankers"] if row["label"] == "a")
    ranker["metrics"]["auc"]["low"] += 3e-9
    assert not all(check.matches for check in compare_results(Results(**record), fresh))
    ranker["fits"][0]["digest"] = "of other values by user"
    assert all(check.matches for check in compare_results(Results(**record), fresh))


def test_one_ranker_can_be_verified_alone_without_trusting_the_others(run):
    stored = read_results(run)
    verification = verify_run(stored, run, label="popularity")
    assert {
        check.key_path[1] for check in verification.checks if check.key_path[0] == "rankers"
    } == {"popularity"}
    assert all(check.matches for check in verification.checks)
    assert not verification.skipped
    assert not (run.parent / "imported").exists()
