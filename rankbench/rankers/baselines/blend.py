"""A weighted sum of the scores of other rankers."""

from collections.abc import Callable, Collection, Mapping, Sequence
from copy import copy, deepcopy
from dataclasses import dataclass, replace
from itertools import count
from math import inf
from typing import Annotated, Any

import numpy as np
from pydantic import Field, NonNegativeFloat
from scipy.sparse import csr_array

from rankbench.base.context import Context
from rankbench.base.decay import may_use_weights
from rankbench.base.histories import explain_unsupported_histories
from rankbench.base.new_items import bind_new_items, explain_unsupported_new_items
from rankbench.base.overrides import uses_user_features
from rankbench.base.parameters import param
from rankbench.base.ranker import Ranker, ScoreMatrix, UserIndices, select_device
from rankbench.base.state import export_state, restore_state
from rankbench.data.interactions import Interactions
from rankbench.errors import ParameterError, RankerError

_TOP_COUNT = 100


@dataclass(frozen=True)
class Member:
    """A ranker in a blend, and the epoch after which its training stops, if any."""

    ranker: Ranker
    stop_after: int | None = None
    is_fitted: bool = False
    """Whether `ranker` is already fitted on the training data that the blend will receive."""


class Blend(Ranker):
    """A weighted sum of the standardised scores of other rows, with weights tuned on validation.

    Each member is fitted with the parameters and the seed of its own row. For each user, a member's
    scores are standardised by the mean and standard deviation of its 100 highest scores for items
    outside the user's history.
    """

    family = "baseline"
    paper = (
        "Vogt and Cottrell, Fusion Via a Linear Combination of Scores, Information Retrieval 1999"
    )
    _members: Sequence[Member] = ()

    rankers: Annotated[list[str], Field(min_length=2, max_length=10)] = param(
        doc="Labels of the rows to combine."
    )
    weights: list[NonNegativeFloat] | None = param(
        None, doc="A weight for each of rankers. By default they are tuned on the validation set."
    )

    def __init__(self, **params: Any) -> None:
        super().__init__(**params)
        if len(set(self.rankers)) < len(self.rankers):
            raise ParameterError(f"rankers has a label twice: {self.rankers}.", "rankers")
        weights, expected = self.weights, len(self.rankers)
        if weights is not None and (len(weights) != expected or not any(weights)):
            message = f"weights should be {expected} numbers that are not all 0, not {weights}."
            raise ParameterError(message, "weights")

    def set_members(self, members: Sequence[Member]) -> None:
        """Supply an unfitted ranker for each label in `rankers`, before `fit` or `set_state`."""
        if len(members) != len(self.rankers):
            raise RankerError(f"blend has {len(self.rankers)} rankers, but {len(members)} members.")
        self._members = tuple(members)
        vars(self)["thread_safe"] = all(member.ranker.thread_safe for member in members)

    def get_members(self) -> dict[str, Ranker]:
        """Return the members by label. It is empty before `set_members`."""
        return {label: m.ranker for label, m in zip(self.rankers, self._members, strict=False)}

    @property
    def uses_weights(self) -> bool:
        return any(map(may_use_weights, self.get_members().values()))

    def fit(self, train: Interactions, context: Context) -> None:
        if not self._members:
            raise RankerError(
                "blend combines other rows of a spec, so it cannot be fitted alone. "
                "Put it in a spec with those rows, or call set_members first."
            )
        for member in self._members:
            if member.is_fitted:
                continue
            # A copy of the matrix object, in case a member replaces one of its attributes.
            own_train = replace(train, matrix=copy(train.matrix))
            member.ranker.fit(own_train, _create_member_context(member, context))
        self._history = train.matrix

    def score(self, users: UserIndices) -> ScoreMatrix:
        return self._combine_scores(lambda ranker: ranker.score(users), self._history[users])

    def score_histories(self, histories: Interactions) -> ScoreMatrix:
        return self._combine_scores(
            lambda ranker: ranker.score_histories(histories), histories.matrix
        )

    def describe_history_limitation(self) -> str:
        for label, ranker in self.get_members().items():
            if reason := explain_unsupported_histories(ranker):
                return f"Its member {label} cannot score histories. {reason}"
        return ""

    def extend_catalogue(self, features: csr_array) -> Ranker:
        extended = copy(self)
        extended.set_members([Member(bind_new_items(m.ranker, features)) for m in self._members])
        if (history := vars(self).get("_history")) is not None:  # absent if saved without users
            shape = history.shape[0], history.shape[1] + features.shape[0]
            extended._history = csr_array((history.data, history.indices, history.indptr), shape)
        return extended

    def describe_new_item_limitation(self) -> str:
        for label, ranker in self.get_members().items():
            if reason := explain_unsupported_new_items(ranker):
                return f"Its member {label} cannot score new items. {reason}"
        return ""

    @property
    def uses_order(self) -> bool:
        return any(getattr(member.ranker, "uses_order", False) for member in self._members)

    def uses_user_features(self) -> bool:
        return any(map(uses_user_features, self.get_members().values()))

    def requires(self) -> tuple[str, ...]:
        return tuple(sorted({name for m in self._members for name in m.ranker.requires()}))

    def describe_device(self) -> str:
        devices = {member.ranker.describe_device() for member in self._members} - {"cpu"}
        return ", ".join(sorted(devices)) or "cpu"

    def get_state(self) -> dict[str, Any]:
        return {"_history": self._history} | self._export_members(include_users=True)

    def set_state(self, state: Mapping[str, Any]) -> None:
        if "_history" in state:
            self._history = state["_history"]
        for index, member in enumerate(self._members):
            prefix = f"{index}/"
            own = {k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)}
            restore_state(member.ranker, own)

    def get_user_state_keys(self) -> Collection[str]:
        return self.get_state().keys() - self._export_members(include_users=False).keys()

    def _export_members(self, include_users: bool) -> dict[str, Any]:
        return {
            f"{index}/{key}": value
            for index, member in enumerate(self._members)
            for key, value in export_state(member.ranker, include_users=include_users).items()
        }

    def _combine_scores(
        self, score_member: Callable[[Ranker], ScoreMatrix], history: csr_array
    ) -> ScoreMatrix:
        total, members = np.zeros(history.shape), self.get_members()
        weights = self.weights or [1 / len(members)] * len(members)
        for (label, ranker), weight in zip(members.items(), weights, strict=True):
            if weight:  # 0 × -inf would be NaN
                scores = np.array(score_member(ranker), np.float64)
                if scores.shape != total.shape or not (scores < inf).all():
                    raise RankerError(
                        f"The member {label} must return scores of shape {total.shape} without "
                        f"NaN or +inf. Their shape is {scores.shape}."
                    )
                mean, deviation = _compute_top_statistics(scores, history)
                scores -= mean
                scores *= weight / deviation
                total += scores
        return total


def _create_member_context(member: Member, context: Context) -> Context:
    """Return the context that the member has in its own row, so that it fits the same model."""
    epoch_counts = count(1)  # across all stages of its training
    return Context(
        deepcopy(context.rng),
        context.threads,
        lambda done, total: next(epoch_counts) >= (member.stop_after or inf),
        select_device(member.ranker, context.device),
    )


def _compute_top_statistics(
    scores: ScoreMatrix, history: csr_array
) -> tuple[ScoreMatrix, ScoreMatrix]:
    """Return the mean and a positive deviation of each row's top unseen scores, as columns."""
    unseen, first = scores.copy(), max(scores.shape[1] - _TOP_COUNT, 0)
    unseen[history.tocoo().coords] = -inf
    unseen.partition(first, axis=1)
    mean, deviation = _compute_finite_statistics(np.sort(unseen[:, first:], axis=1))
    if (is_constant := deviation[:, 0] == 0).any():  # other items can still differ
        deviation[is_constant] = _compute_finite_statistics(scores[is_constant])[1]
    return mean, np.where(deviation > 0, deviation, 1)


def _compute_finite_statistics(scores: ScoreMatrix) -> tuple[ScoreMatrix, ScoreMatrix]:
    """Return each row's mean and standard deviation without -inf. Equal values give exactly 0."""
    is_finite = scores > -inf
    counts = is_finite.sum(axis=1, keepdims=True).clip(min=1)
    maxima = np.nan_to_num(scores.max(axis=1, keepdims=True), neginf=0)
    offsets = np.where(is_finite, scores - maxima, 0)
    mean = offsets.sum(axis=1, keepdims=True) / counts
    variance = (is_finite * (offsets - mean) ** 2).sum(axis=1, keepdims=True) / counts
    return maxima + mean, np.sqrt(variance)
