"""What a run says about the data's weights, and about the tuned weights of a blend."""

import numpy as np
import pytest
from scripted_runs import inline_executor  # noqa: F401

import rankbench as rb
from rankbench.report.headline import build_headline

pytestmark = pytest.mark.usefixtures("inline_executor")

COUNTS = np.random.default_rng(0).poisson(0.6, (60, 30))


def run_rankers(counts, *rankers):
    return rb.run({"data": rb.Interactions.from_matrix(counts), "rankers": list(rankers)})


@pytest.mark.parametrize(
    ("counts", "confidence", "expected"),
    [(COUNTS, "binary", True), (COUNTS, "log", False), (COUNTS > 0, "binary", False)],
    ids=["unused", "used", "absent"],
)
def test_weights_that_no_ranker_uses_are_noted(counts, confidence, expected):
    results = run_rankers(counts, {"ranker": "ials", "params": {"confidence": confidence}})
    assert any("no ranker in this table uses" in note for note in results.notes) == expected


def test_blend_with_tuned_weights_is_not_called_untuned():
    blend = {"ranker": "blend", "params": {"rankers": ["ease", "popularity"]}}
    results = run_rankers(COUNTS, "ease", "popularity", blend)
    assert "Untuned in this run: ease." in build_headline(results)
    assert "blend weights, selected by" in results.to_markdown()
