"""The users of a model: how each is scored, and which items each may be offered."""

from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from rankbench.base.histories import select_histories
from rankbench.base.ranker import UserIndices
from rankbench.data.dataset import Dataset
from rankbench.data.events import Events, Mask, find_indices
from rankbench.data.holdout import Holdout, Split
from rankbench.data.interactions import Interactions
from rankbench.evaluation.candidates import Candidates, UserItems
from rankbench.model.event_merging import merge_events

FOLDED_IN, NO_HISTORY = -1, -2
"""The values of `UserData.ranker_rows` for users who have no trained scores."""


@dataclass(frozen=True, eq=False)
class UserData:
    """Users with their interactions. Every matrix has shape (user_count, item_count)."""

    user_ids: NDArray[np.object_]
    item_ids: NDArray[np.object_]
    ranker_rows: UserIndices
    """Each user's index for `Ranker.score`, or FOLDED_IN, or NO_HISTORY."""
    seen: csr_array
    history: Interactions | None = None
    """The input of the users who are FOLDED_IN."""
    rejected: csr_array | None = None
    """Pairs that are never recommended, whatever the repeat rule is."""
    sampled: csr_array | None = None
    """With `candidates: N`, the only unseen pairs that may be recommended."""
    has_list: Mask | None = None
    """The users who can get a list, if not all can."""
    candidate_items: Mask | None = None
    """With held-out items, the only items that may be recommended."""
    filtered_item_ids: NDArray[np.object_] = field(default_factory=lambda: np.empty(0, object))
    """The items whose rows were all dropped by filters. Features can add them to the model."""
    filtered_seen: csr_array | None = None
    filtered_rejected: csr_array | None = None
    """As `seen` and `rejected`, but with a column for each of `filtered_item_ids`."""
    allow_repeats: bool = False
    is_holdout: bool = False
    """Whether the lists are those of an evaluation."""
    latest_time: float | None = None
    """The time of the last training event, which stands in for a history's missing times."""
    settings: dict[str, Any] = field(default_factory=dict)
    """The keys of the spec's `data` section that also apply to a history file."""

    @cached_property
    def row_by_id(self) -> dict[str, int]:
        """The index of each user who can get a list."""
        rows = self.listed_rows
        return dict(zip(self.user_ids[rows].tolist(), rows.tolist(), strict=True))

    @cached_property
    def has_untrained_users(self) -> bool:
        return bool((self.ranker_rows < 0).any())

    @cached_property
    def column_by_id(self) -> dict[str, int]:
        return {item_id: column for column, item_id in enumerate(self.item_ids.tolist())}

    @cached_property
    def _candidates(self) -> dict[bool | None, Candidates]:
        return {}

    def get_candidates(self, keep_seen: bool | None = None) -> Candidates:
        """Return each user's eligible items. `keep_seen` overrides `allow_repeats`."""
        if keep_seen not in self._candidates:
            self._candidates[keep_seen] = self._build_candidates(keep_seen)
        return self._candidates[keep_seen]

    def _build_candidates(self, keep_seen: bool | None) -> Candidates:
        if (listed := self.sampled) is not None:
            if keep_seen is not None:
                listed = (
                    listed + self.seen if keep_seen else listed > listed.multiply(self.seen > 0)
                )
        else:
            keeps_seen = self.allow_repeats if keep_seen is None else keep_seen
            listed = csr_array(self.seen.shape, dtype=np.float32) if keeps_seen else self.seen
            listed = listed if self.rejected is None else listed + self.rejected
        listed = listed if listed.has_sorted_indices else listed.sorted_indices()
        return Candidates(UserItems.from_matrix(listed), is_inclusive=self.sampled is not None)

    def select_histories(self, rows: UserIndices) -> Interactions:
        """Return the input of the users at `rows`, which is empty for one with NO_HISTORY."""
        if self.history is None:
            return _build_history(None, self.user_ids[rows], self.item_ids)
        return select_histories(self.history, rows)

    @cached_property
    def listed_rows(self) -> UserIndices:
        if self.has_list is None:
            return np.arange(len(self.user_ids))
        return np.flatnonzero(self.has_list)

    @staticmethod
    def from_holdout(holdout: Holdout) -> UserData:
        """Return the users and rules of an evaluation, which does not mask rejected pairs."""
        has_input = holdout.known_item_counts > 0
        rows = np.arange(len(has_input))
        if holdout.history_users is not None:
            rows[holdout.history_users] = FOLDED_IN
        sampled = None if holdout.sample is None else holdout.sample + holdout.rankable
        has_list = has_input if holdout.newcomers is None else has_input | holdout.newcomers
        return UserData(
            holdout.user_ids,
            holdout.train.item_ids,
            np.where(has_input, rows, NO_HISTORY),
            holdout.train.matrix + holdout.excluded if holdout.seen is None else holdout.seen,
            holdout.history,
            sampled=sampled,
            has_list=has_list if sampled is None else has_list & (np.diff(sampled.indptr) > 0),
            candidate_items=holdout.candidate_items,
            allow_repeats=not holdout.excluded.nnz,
            is_holdout=True,
            latest_time=_find_latest_time(holdout.train),
        )

    @staticmethod
    def from_interactions(train: Interactions) -> UserData:
        """Return the users of `train`, and those whom the filters of its source dropped."""
        if isinstance(train, TrainingSet) and (holdout := train.get_holdout()):
            users = UserData.from_holdout(holdout)
            if train.matrix is holdout.train.matrix:
                return users
            return replace(users, seen=users.seen + pad_matrix(train.matrix, len(users.user_ids)))
        user_ids, item_ids, origin = train.user_ids, train.item_ids, train.origin
        rows = np.where(train.items_per_user > 0, np.arange(len(user_ids)), NO_HISTORY)
        users = UserData(
            user_ids,
            item_ids,
            rows,
            train.build_seen_matrix(),
            latest_time=_find_latest_time(train),
        )
        if not origin:
            return users
        # A user whom a program has removed from `train` is not added again.
        known_ids = np.append(user_ids, origin.events.user_ids)
        new_ids = _append_ids(known_ids, origin.dropped, origin.rejected)[len(known_ids) :]
        user_ids = np.append(user_ids, new_ids)
        history = _build_history(origin.dropped, new_ids, item_ids, offset=train.user_ids)
        new_rows = np.where(history.items_per_user[len(rows) :] > 0, FOLDED_IN, NO_HISTORY)
        seen = pad_matrix(users.seen, len(user_ids))
        if train.item_features is not None:
            users = _add_filtered_items(users, user_ids, origin)
        return replace(
            users,
            user_ids=user_ids,
            ranker_rows=np.append(rows, new_rows),
            seen=seen + history.build_seen_matrix() if len(history) else seen,
            history=history if len(history) else None,
            rejected=origin.build_rejected_matrix(history) if origin.rejected else None,
            settings=origin.settings,
        )

    def add_history(
        self, train: Interactions, new: Interactions, rejected: Events | None
    ) -> UserData:
        """Return the users of `new` and `rejected`. A known user's stored events are kept.

        `train` holds the events of the trained users. Events of unknown items are ignored.
        """
        user_ids = _append_ids(new.user_ids, rejected)
        if len(user_ids) > len(new.user_ids) or not np.array_equal(new.item_ids, self.item_ids):
            new = _build_history(get_events(new), user_ids, self.item_ids)
        rows = np.array([self.row_by_id.get(user_id, -1) for user_id in user_ids], np.intp)
        history, seen = new, new.build_seen_matrix()
        has_matching_times = (new.times is None) == (self.latest_time is None)
        ranker_rows = np.where(new.items_per_user > 0, FOLDED_IN, NO_HISTORY)
        rejections = _build_history(rejected, user_ids, self.item_ids).matrix
        if (rows >= 0).any() or not has_matching_times:
            known = np.flatnonzero(rows >= 0)
            shape = len(user_ids), len(self.user_ids)
            selector = csr_array((np.ones(len(known), np.float32), (known, rows[known])), shape)
            seen += (selector @ self.seen).sorted_indices()
            if self.rejected is not None:
                rejections += (selector @ self.rejected).sorted_indices()
            stored = self._get_stored_events(train, rows[known], user_ids)
            events, has_new_events = merge_events(stored, get_events(new), self.latest_time)
            history = Interactions.from_events(events)
            unchanged = known[~has_new_events[known]]
            ranker_rows[unchanged] = self.ranker_rows[rows[unchanged]]
        return UserData(
            user_ids,
            self.item_ids,
            ranker_rows,
            seen,
            history,
            rejections if rejections.nnz else None,
            allow_repeats=self.allow_repeats,
        )

    def _get_stored_events(
        self, train: Interactions, rows: UserIndices, user_ids: NDArray[np.object_]
    ) -> list[Events]:
        """Return the events of the users at `rows`, numbered by `user_ids`."""
        ranker_rows = self.ranker_rows[rows]
        sources = [(train, ranker_rows[ranker_rows >= 0])]
        if self.history is not None:
            sources.append((self.history, rows[ranker_rows == FOLDED_IN]))
        selections = (
            _copy_pairs(select_histories(source, selected), source.repeats)
            for source, selected in sources
        )
        return [get_events(pairs).align_ids(user_ids, self.item_ids) for pairs in selections]


@dataclass(frozen=True, eq=False, repr=False)
class TrainingSet(Interactions):
    """The training set of a split in the Python API, with its holdout for `recommend`.

    `fit_models` removes the holdout before a ranker receives the data.
    """

    holdout: Holdout | None = None

    def get_holdout(self) -> Holdout | None:
        """Return the holdout, unless the ids have been changed since the split."""
        if (
            self.holdout
            and np.array_equal(self.user_ids, self.holdout.train.user_ids)
            and np.array_equal(self.item_ids, self.holdout.train.item_ids)
        ):
            return self.holdout
        return None


def attach_holdouts(split: Split) -> Split:
    """Return the split with a `TrainingSet` as the `train` of each holdout."""

    def wrap_train(holdout: Holdout) -> Holdout:
        values = {field.name: getattr(holdout.train, field.name) for field in fields(Interactions)}
        return replace(holdout, train=TrainingSet(**values, holdout=holdout))

    tuning = split.tuning and wrap_train(split.tuning)
    return replace(split, final=wrap_train(split.final), tuning=tuning)


def get_events(interactions: Interactions) -> Events:
    """Return all events sorted by pair, including repeats."""
    if not len(interactions):
        return Events.from_pairs(interactions)
    events = interactions.to_dataset().events
    return events if events.parts is None else replace(events, parts=None).sort_by_pair()


def _find_latest_time(train: Interactions) -> float | None:
    if train.times is None or not len(train):
        return None
    repeat_times = train.repeats.times if train.repeats else None  # `times` has only first events
    return float(max(train.times.max(), -np.inf if repeat_times is None else repeat_times.max()))


def _copy_pairs(pairs: Interactions, repeats: Events | None) -> Interactions:
    arrays = pairs.matrix, pairs.user_ids, pairs.item_ids, pairs.weights, pairs.times
    return Interactions(*arrays, repeats=repeats)


def _append_ids(user_ids: NDArray[np.object_], *parts: Events | None) -> NDArray[np.object_]:
    """Append the users who have an event in one of `parts` and are not among `user_ids`."""
    for events in filter(None, parts):
        candidates = events.remove_unused_ids().user_ids
        user_ids = np.append(user_ids, candidates[find_indices(candidates, user_ids) < 0])
    return user_ids


def _add_filtered_items(
    users: UserData, user_ids: NDArray[np.object_], origin: Dataset
) -> UserData:
    parts = origin.dropped_item_events, origin.rejected
    ids = np.array([*dict.fromkeys(x for part in parts if part for x in part.item_ids)], object)
    if not len(ids := ids[find_indices(ids, users.item_ids) < 0]):
        return users
    seen, rejected = (_build_history(events, user_ids, ids) for events in parts)
    return replace(
        users,
        filtered_item_ids=ids,
        filtered_seen=seen.build_seen_matrix() if len(seen) else None,
        filtered_rejected=rejected.matrix if len(rejected) else None,
    )


def _build_history(
    events: Events | None,
    user_ids: NDArray[np.object_],
    item_ids: NDArray[np.object_],
    offset: NDArray[np.object_] | None = None,
) -> Interactions:
    """Return the events of these users and items, after an empty row for each id of `offset`."""
    no_rows = np.empty(0, np.int32)
    events = (
        events.align_ids(user_ids, item_ids)
        if events
        else Events(user_ids, item_ids, no_rows, no_rows)
    )
    if offset is not None:
        events = replace(
            events, user_ids=np.append(offset, user_ids), users=events.users + len(offset)
        )
    return Interactions.from_events(replace(events, parts=None).sort_by_pair())


def pad_matrix(matrix: csr_array, row_count: int, column_count: int | None = None) -> csr_array:
    """Append empty rows and columns, up to these counts."""
    indptr = np.pad(matrix.indptr, (0, row_count - matrix.shape[0]), "edge")
    shape = row_count, column_count or matrix.shape[1]
    return csr_array((matrix.data, matrix.indices, indptr), shape)
