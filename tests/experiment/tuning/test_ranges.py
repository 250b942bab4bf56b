"""Defaults and ranges that follow the data, and ranges that widen during a search."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import TypeAdapter
from scripted_runs import get_recorded_values

from rankbench.base.parameters import Parameter, Range
from rankbench.base.search_space import create_dimension
from rankbench.experiment.planner import plan_rankers
from rankbench.spec.loader import load_spec

pytestmark = pytest.mark.usefixtures("inline_executor")

# The trials train on 101 pairs, and the final fit on these and the 100 validation pairs.
PLUGIN = """
class Sized(Scripted):
    count: int = param(10, low=5, high=40, log=True, derive=lambda size: size.pair_count)

class Undefined(Scripted):
    x: float = param(1.0, derive=lambda size: 1 / (size.user_count - 101))

class Peak(Scripted):
    x: float = param(4.0, low=1, high=4, log=True)
    top: float = 10
    def train(self, context):
        self.validation = self.test = min(self.x / self.top, self.top / self.x)
"""


@pytest.fixture(autouse=True)
def write_plugin(workspace):
    workspace.write_plugin(PLUGIN)
    workspace.defaults = {"runs": 1}


@pytest.mark.parametrize("settings", [{}, {"early_stopping": {"patience": 2}}])
def test_an_untuned_fit_records_the_default_for_its_own_training_set(workspace, settings):
    (row,) = workspace.run("mine.py:Sized", **settings).rankers
    assert row.params == row.fits[0].params == {"count": 201}


def test_a_search_derives_its_first_trial_and_its_range_without_the_validation_set(workspace):
    (row,) = workspace.run("mine.py:Sized", tune={"trials": 4}).rankers
    assert row.trials[0].params == {"count": 101}
    assert (row.search["count"].low, row.search["count"].high) == pytest.approx(
        (50.5, 404), abs=0.5
    )
    assert all(50 <= trial.params["count"] <= 404 for trial in row.trials)


def test_the_values_and_ranges_of_a_spec_do_not_follow_the_data(workspace):
    fixed = {"ranker": "mine.py:Sized", "label": "fixed", "params": {"count": 10}}
    searched = {"ranker": "mine.py:Sized", "search": {"count": {"low": 5, "high": 40}}}
    first, second = workspace.run(fixed, searched, tune={"trials": 4}).rankers
    assert first.params == {"count": 10}
    assert (second.search["count"].low, second.search["count"].high) == (5, 40)


def test_a_default_that_cannot_be_derived_fails_only_its_row(workspace):
    failed, other = workspace.run("mine.py:Undefined", "mine.py:Sized").rankers
    assert (failed.status, other.status) == ("failed", "ok")
    assert "The default of x cannot be derived" in failed.message
    assert "ZeroDivisionError" in failed.message


def test_a_declared_range_widens_within_the_budget_and_resumes(workspace):
    results = workspace.run("mine.py:Peak", tune={"trials": 16})
    (row,) = results.rankers
    assert len(row.trials) == 16
    assert row.params["x"] == pytest.approx(10, rel=0.15)
    assert row.search["x"].low == 1
    assert row.search["x"].high >= max(trial.params["x"] for trial in row.trials)
    assert row.notes == ()

    workspace.run(
        "mine.py:Peak", tune={"trials": 8}, options={"fresh": True, "out": workspace.out / "b"}
    )
    resumed = workspace.run(
        "mine.py:Peak", tune={"trials": 16}, options={"out": workspace.out / "b"}
    )
    assert get_recorded_values(resumed) == get_recorded_values(results)


def test_widening_ends_after_two_steps_with_a_note(workspace):
    spec = {"ranker": "mine.py:Peak", "params": {"top": 40}}
    (row,) = workspace.run(spec, tune={"trials": 32}).rankers
    assert row.search["x"].high == 16
    assert "high edge of its range (1 to 16)" in row.notes[0]


def test_the_range_of_a_spec_never_widens(workspace):
    spec = {"ranker": "mine.py:Peak", "search": {"x": {"low": 1, "high": 4, "log": True}}}
    (row,) = workspace.run(spec, tune={"trials": 12}).rankers
    assert max(trial.params["x"] for trial in row.trials) == row.search["x"].high == 4
    assert "high edge of its range (1 to 4)" in row.notes[0]


@given(st.integers(0, 98), st.integers(1, 99), st.lists(st.booleans(), max_size=8))
def test_a_widened_fraction_contains_the_initial_range_and_stays_a_fraction(start, width, sides):
    parameter = Parameter(0.5, adapter=TypeAdapter(float))
    domain = Range(start / 100, min(start + width, 100) / 100)
    dimension = initial = create_dimension("x", domain, parameter, is_declared=True)
    for is_high in sides:
        best_value = dimension.high if is_high else dimension.low
        dimension = dimension.widen_range(best_value, initial, parameter)
    assert 0 <= dimension.low <= domain.low < domain.high <= dimension.high <= 1
    assert dimension.high - dimension.low <= 2.1 * (domain.high - domain.low)


def test_a_range_respects_the_rankers_limit_on_a_parameter_of_its_sampler(workspace):
    spec = load_spec(workspace.write_spec("bpr-dns", tune={"trials": 8}))
    (plan,), _ = plan_rankers(spec)
    parameter, pool = plan.get_parameters(plan.resolve_params({}))["pool"], plan.space["pool"]
    assert pool.widen_range(2, pool, parameter).low == 2
