"""Each faulty sampler fails the check that names its fault."""

import numpy as np
import pytest
from typer.testing import CliRunner

from rankbench import Sampler
from rankbench.base.conformance.runner import run_checks
from rankbench.cli.app import app


def get_failures(**members):
    cls = type("Faulty", (Sampler,), {"pool": 3} | members)
    results = (result for result in run_checks(cls, {}) if result.status == "failed")
    return {result.name: result.reason for result in results}


@pytest.mark.parametrize(
    ("compute", "message"),
    [
        (lambda train: train.items_per_user, "the shape (120,)"),
        (lambda train: 1 / train.users_per_item, "Guard divisions"),
        (lambda train: np.random.default_rng().random(120), "different weights"),
        (lambda train: train.weights.fill(2), "train.weights was modified"),
    ],
)
def test_invalid_item_weights(compute, message):
    failures = get_failures(compute_item_weights=staticmethod(compute))
    assert list(failures) == ["item_weights"]
    assert message in failures["item_weights"]


@pytest.mark.parametrize(
    ("select", "pool", "message"),
    [
        (lambda _, scores, rng: scores.max(axis=1), 3, "returned float32"),
        (lambda _, scores, rng: scores.argmax(axis=0), 3, "with shape (3,)"),
        (lambda _, scores, rng: scores.argmax(axis=1) + 1, 3, "from 0 to 2"),
        (lambda _, s, rng: np.random.default_rng().integers(3, size=len(s)), 3, "from rng"),
        (lambda _, scores, rng: scores.argmax(axis=1), 1, "nothing to select"),
        (lambda _, scores, rng: scores.argmax(axis=2), 3, "test_sampler_checks.py, line"),
    ],
)
def test_invalid_selection(select, pool, message):
    failures = get_failures(select_negatives=staticmethod(select), pool=pool)
    assert list(failures) == ["selection"]
    assert message in failures["selection"]


def test_commands_know_samplers():
    def invoke_command(*arguments):
        result = CliRunner().invoke(app, arguments)
        assert result.exit_code == 0, result.output
        return result.stdout

    assert "hardest" in invoke_command("list").partition("Samplers")[2]
    assert "2 to 16" in invoke_command("describe", "hardest")
    assert "9 passed" in invoke_command("check", "hardest", "--set", "pool=5")
