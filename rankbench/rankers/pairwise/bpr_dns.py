"""BPR with dynamic negative sampling."""

from typing import Annotated, Literal

from pydantic import Field

from rankbench.base.data_size import interpolate_by
from rankbench.base.parameters import param
from rankbench.base.sgd import declare_penalty
from rankbench.rankers.pairwise.bpr import BPR


class BPRDNS(BPR):
    """BPR whose negative is the highest-scoring of several uniform draws."""

    paper = (
        "Zhang, Chen, Wang and Yu, "
        "Optimizing Top-N Collaborative Filtering via Dynamic Negative Item Sampling, SIGIR 2013"
    )

    epochs = param(60, low=30, high=150, log=True)
    learning_rate = param(
        0.12,
        low=0.05,
        high=0.25,
        log=True,
        derive=interpolate_by("items_per_user", {10: 0.25, 35: 0.17, 65: 0.06}),
    )
    # Hard negatives give larger gradients than uniform ones, so the penalties are higher.
    user_regularization = declare_penalty(
        0.05, by_scale={25e3: 0.7, 70e3: 0.4, 140e3: 0.15, 190e3: 0.15, 1e6: 0.05}
    )
    positive_regularization = declare_penalty(
        0.015, by_scale={25e3: 0.015, 190e3: 0.001, 500e3: 0.01, 1e6: 0.015}
    )
    negative_regularization = declare_penalty(
        0.025, by_scale={70e3: 0.03, 190e3: 0.015, 500e3: 0.03, 1e6: 0.04}
    )
    sampler: Literal["hardest"] = param(
        "hardest", doc="Negative sampler. For other samplers, use bpr."
    )
    pool: Annotated[int, Field(ge=2)] = param(
        5,
        low=2,
        high=16,
        log=True,
        derive=interpolate_by("scale", {70e3: 2, 140e3: 4, 190e3: 4, 500e3: 8, 1e6: 32}),
        doc="Number of uniform draws for each negative.",
    )
