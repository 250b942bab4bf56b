"""Stored runs verify only if the rounding is unchanged: one bit can select another negative."""

import hashlib

import numpy as np
import pytest

import rankbench as rb
from rankbench.base.registry import find_ranker


@pytest.mark.parametrize(
    ("ranker", "params", "released_digest"),
    [
        ("bpr", {"factors": 16}, "1bbc77"),
        ("bpr", {"factors": 8, "sampler": "hardest"}, "675000"),
        ("bpr", {"factors": 16, "optimizer": "adam"}, "29203a"),
        ("bpr", {"factors": 64, "optimizer": "adam"}, "a41661"),
        ("warp", {"factors": 16}, "c1cd4b"),
    ],
)
def test_factors_have_the_bits_of_the_first_release(ranker, params, released_digest):
    train = rb.Interactions.from_matrix(np.random.default_rng(0).random((100, 80)) < 0.2)
    params = find_ranker(ranker)(epochs=3, **params).params  # all of them, as a run records
    factors = rb.fit(ranker, train, **params).ranker.user_factors
    assert hashlib.md5(factors.tobytes()).hexdigest().startswith(released_digest)
