"""The array types of interaction data: events, in which a pair may repeat, and distinct pairs."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from rankbench.data.digest import compute_digest

Mask = NDArray[np.bool_]
PartLabels = NDArray[np.uint8]
"""The part of each event. The events of a history part are input for evaluating held-out users."""

TRAIN, VALIDATION, TEST, VALIDATION_HISTORY, TEST_HISTORY = range(5)
PART_NAMES = ("train", "validation", "test", "validation_history", "test_history")
HISTORY_PARTS = {VALIDATION: VALIDATION_HISTORY, TEST: TEST_HISTORY}


@dataclass(frozen=True, eq=False)
class ReadOnlyArrays:
    """Base of the dataclasses whose array fields are read-only, also after unpickling."""

    def __post_init__(self) -> None:
        _set_read_only(*vars(self).values())

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickle drops the read-only flag, so call the constructor. Cached properties are omitted.
        return type(self), tuple(getattr(self, field.name) for field in fields(self))


@dataclass(frozen=True, eq=False, repr=False)
class Pairs(ReadOnlyArrays):
    """Distinct user-item pairs. `Interactions` extends it, and documents the fields."""

    matrix: csr_array
    user_ids: NDArray[np.object_]
    item_ids: NDArray[np.object_]
    weights: NDArray[np.float32]
    times: NDArray[np.float64] | None = None

    @property
    def items_per_user(self) -> NDArray[np.int32]:
        """The number of pairs of each user, with shape (user_count,)."""
        return np.asarray(np.diff(self.matrix.indptr))

    @property
    def users_per_item(self) -> NDArray[np.intp]:
        """The number of pairs of each item, with shape (item_count,)."""
        return np.bincount(self.matrix.indices, minlength=self.matrix.shape[1])

    def digest(self) -> str:
        """Return a hash of the ids, the pairs, their weights and their times."""
        pattern = self.matrix.indptr, self.matrix.indices
        return compute_digest(self.user_ids, self.item_ids, *pattern, self.weights, self.times)

    def __post_init__(self) -> None:
        super().__post_init__()
        _set_read_only(self.matrix.data, self.matrix.indices, self.matrix.indptr)

    def __len__(self) -> int:
        return int(self.matrix.nnz)


@dataclass(frozen=True, eq=False)
class UserEvents(ReadOnlyArrays):
    """Every event of some `Interactions`, sorted by user and then time. Read-only.

    Events with equal times, or without times, are in file order with `order: file`, and otherwise
    in item order.

    Attributes
    ----------
    users, items : int32 arrays of shape (event_count,)
        The row and the column of each event in `Interactions.matrix`.
    times : float64 array of shape (event_count,), or None
        Seconds since 1970. None if the data has no times.
    weights : float32 array of shape (event_count,)
        The weights of a pair's events sum to its entry in `Interactions.weights`.
    indptr : int32 array of shape (user_count + 1,)
        The events of user `u` are at `indptr[u]:indptr[u + 1]`.
    """

    users: NDArray[np.int32]
    items: NDArray[np.int32]
    times: NDArray[np.float64] | None
    weights: NDArray[np.float32]
    indptr: NDArray[np.int32]

    def __len__(self) -> int:
        return len(self.users)


@dataclass(frozen=True, eq=False)
class Events(ReadOnlyArrays):
    """An event log as columns of equal length. `users` and `items` are indices into the ids.

    The methods on pairs require the order of `sort_by_pair`, which `select` with a mask preserves.
    """

    user_ids: NDArray[np.object_]
    item_ids: NDArray[np.object_]
    users: NDArray[np.int32]
    items: NDArray[np.int32]
    weights: NDArray[np.float32] | None = None
    """None if every event has weight 1."""
    times: NDArray[np.float64] | None = None
    parts: PartLabels | None = None
    """Set only for data that is presplit into training, validation and test files."""
    positions: NDArray[np.int32] | None = None
    """With `order: file`, each event's row index in the input, which breaks ties in time."""
    is_target: Mask | None = None
    """Whether each event counts as a hit. None if all do."""
    return_times: NDArray[np.float64] | None = None
    """When each purchase was returned, or infinity. See `Dataset.without_returned`."""
    piece_groups: NDArray[np.int32] | None = None
    """A partial return splits a purchase into pieces, which share a number here. Otherwise -1."""

    @classmethod
    def from_pairs(cls, pairs: Pairs) -> Events:
        """Return one event for each stored entry of `pairs.matrix`, in storage order."""
        users = np.repeat(np.arange(len(pairs.user_ids), dtype=np.int32), pairs.items_per_user)
        items = pairs.matrix.indices.astype(np.int32, copy=False)
        weights = np.asarray(pairs.weights, np.float32)
        times = None if pairs.times is None else np.asarray(pairs.times, np.float64)
        user_ids, item_ids = np.asarray(pairs.user_ids, object), np.asarray(pairs.item_ids, object)
        return cls(user_ids, item_ids, users, items, weights, times)

    def __len__(self) -> int:
        return len(self.users)

    def get_columns(self) -> dict[str, Any]:
        """Return the per-event arrays that are not None, by field name."""
        names = [field.name for field in fields(self) if not field.name.endswith("_ids")]
        return {name: column for name in names if (column := getattr(self, name)) is not None}

    def select_rows(self, rows: Mask | NDArray[np.intp]) -> Events:
        """Return the events at a boolean mask or at indices, with the same ids."""
        if rows.dtype == bool:
            return self if rows.all() else self.select_rows(np.flatnonzero(rows))
        columns = self.get_columns()
        return replace(self, **{name: column.take(rows) for name, column in columns.items()})

    def sort_by_pair(self) -> Events:
        """Sort by user, item, part, time and then all other columns, which gives a unique order."""
        keys = self.pair_keys
        order = argsort_stable(keys)
        keys.sort()
        # lexsort is slow, and only the events of repeated pairs need it.
        equals_next = keys[1:] == keys[:-1]
        tied = np.flatnonzero(np.append(equals_next, False) | np.append(False, equals_next))
        rows = order[tied]
        columns = self.get_columns()
        names = ("return_times", "is_target", "weights", "positions", "times", "parts")
        tiebreakers = [columns[name][rows] for name in names if name in columns]
        order[tied] = rows[np.lexsort([*tiebreakers, keys[tied]])]
        del keys
        return self.select_rows(order)

    def remove_unused_ids(self) -> Events:
        """Drop the users and items that have no event, and renumber the others."""
        user_ids, users = _remove_unused_ids(self.user_ids, self.users)
        item_ids, items = _remove_unused_ids(self.item_ids, self.items)
        return replace(self, user_ids=user_ids, item_ids=item_ids, users=users, items=items)

    def align_ids(self, user_ids: NDArray[np.object_], item_ids: NDArray[np.object_]) -> Events:
        """Renumber the events by these ids, and drop those whose user or item is not among them."""
        users = find_indices(self.user_ids, user_ids)[self.users]
        items = find_indices(self.item_ids, item_ids)[self.items]
        aligned = replace(self, user_ids=user_ids, item_ids=item_ids, users=users, items=items)
        return aligned.select_rows((users >= 0) & (items >= 0))

    def concatenate(self, other: Events) -> Events:
        """Append `other`, which has the same columns, and number its new ids after these."""
        user_ids = np.array([*dict.fromkeys([*self.user_ids, *other.user_ids])], object)
        item_ids = np.array([*dict.fromkeys([*self.item_ids, *other.item_ids])], object)
        appended = other.align_ids(user_ids, item_ids).get_columns()
        columns = {name: np.append(c, appended[name]) for name, c in self.get_columns().items()}
        return replace(self, user_ids=user_ids, item_ids=item_ids, **columns)

    @property
    def pair_keys(self) -> NDArray[np.int64]:
        """A new array with each event's pair as one integer, which sorts by user and then item."""
        return self.users * np.int64(len(self.item_ids)) + self.items

    @cached_property
    def is_first_of_pair(self) -> Mask:
        """Whether each event is the first of its pair."""
        is_first = np.ones(len(self), bool)
        is_first[1:] = (self.users[1:] != self.users[:-1]) | (self.items[1:] != self.items[:-1])
        return is_first

    def find_repeats(self) -> NDArray[np.intp]:
        """Return the indices of all events whose pair occurs more than once."""
        is_first = self.is_first_of_pair
        return np.flatnonzero(~(is_first & np.append(is_first[1:], True)))

    def expand_to_pairs(self, mask: Mask) -> Mask:
        """Return the mask of all events whose pair has an event in `mask`."""
        repeats = self.find_repeats()
        pair_indices = np.cumsum(self.is_first_of_pair[repeats])
        expanded = mask.copy()
        expanded[repeats] = (np.bincount(pair_indices, mask[repeats]) > 0)[pair_indices]
        return expanded

    def merge_pairs(self) -> Pairs:
        """Return each pair once, with the time of its first event and the sum of its weights."""
        first = self.select_rows(self.is_first_of_pair)
        ones = np.ones(len(first), np.float32)
        weights = ones if first.weights is None else first.weights
        if first is not self:
            later = np.flatnonzero(~self.is_first_of_pair)
            later_weights = 1 if self.weights is None else self.weights[later]
            weights = weights.copy()
            np.add.at(weights, later - np.arange(len(later)) - 1, later_weights)
        shape = len(self.user_ids), len(self.item_ids)
        matrix = csr_array((ones, first.items, compute_indptr(first.users, shape[0])), shape)
        return Pairs(matrix, self.user_ids, self.item_ids, weights, first.times)

    def compute_order_keys(self) -> NDArray[np.float64] | None:
        """Return keys that sort the events by time and then by position, or None without either."""
        if self.positions is None:
            return self.times
        if self.times is None:
            return self.positions.astype(np.float64)
        keys = np.unique(self.times, return_inverse=True)[1] << 32 | self.positions
        return np.asarray(np.unique(keys, return_inverse=True)[1], np.float64)

    @property
    def target_mask(self) -> Mask:
        """`is_target`, also where that is None."""
        return np.broadcast_to(True, len(self)) if self.is_target is None else self.is_target

    def find_users(self, mask: Mask) -> Mask:
        """Return the mask of the users who have an event in `mask`."""
        return np.bincount(self.users[mask], minlength=len(self.user_ids)) > 0

    def drop_returned(self, is_kept: Mask) -> Events:
        """Return the events in `is_kept`, with the pieces of each purchase joined again."""
        events = replace(self, return_times=None).select_rows(is_kept)
        groups, events = events.piece_groups, replace(events, piece_groups=None)
        if groups is None or events.weights is None:
            return events
        pieces = np.flatnonzero(groups >= 0)
        _, first, inverse = np.unique(groups[pieces], return_index=True, return_inverse=True)
        weights, is_whole = events.weights.copy(), groups < 0
        weights[pieces[first]] = np.bincount(inverse, weights[pieces])
        is_whole[pieces[first]] = True
        return replace(events, weights=weights).select_rows(is_whole).sort_by_pair()

    def join_pieces(self) -> Events:
        """Return the events as they were before any return."""
        return self if self.piece_groups is None else self.drop_returned(np.ones(len(self), bool))

    def select_targets(self) -> Events:
        """Return the events that count as hits."""
        return self if self.is_target is None else self.select_rows(self.is_target)

    def group_by_user(self) -> UserEvents:
        """Sort each user's events by `compute_order_keys`. Ties keep their order."""
        events = self
        if (keys := self.compute_order_keys()) is not None:
            events = self.select_rows(argsort_by_user_and_time(self.users, keys))
        weights = np.ones(len(self), np.float32) if events.weights is None else events.weights
        indptr = compute_indptr(events.users, len(self.user_ids))
        return UserEvents(events.users, events.items, events.times, weights, indptr)


def compute_indptr(users: NDArray[np.int32], user_count: int) -> NDArray[np.int32]:
    """Return the CSR row pointers of sorted `users`, with shape (user_count + 1,)."""
    return np.searchsorted(users, np.arange(user_count + 1, dtype=np.int32)).astype(np.int32)


def argsort_stable(keys: NDArray[np.integer]) -> NDArray[np.intp]:
    """Return the stable `argsort` of non-negative integers, several times faster than NumPy's."""
    index_bits = len(keys).bit_length()
    if int(keys.max(initial=0)).bit_length() + index_bits > 63:
        return np.argsort(keys, kind="stable")
    packed = keys.astype(np.int64)  # the key in the high bits, and its index in the low bits
    packed <<= index_bits
    packed |= np.arange(len(keys), dtype=np.int32)
    packed.sort()
    packed &= 2**index_bits - 1
    return packed


def argsort_by_user_and_time(
    users: NDArray[np.int32], times: NDArray[np.float64]
) -> NDArray[np.intp]:
    """Return `np.lexsort([times, users])`, computed with the faster `argsort_stable`."""
    order = argsort_stable(np.unique(times, return_inverse=True)[1])
    return order[argsort_stable(users[order])]


def find_indices(ids: NDArray[np.object_], known_ids: NDArray[np.object_]) -> NDArray[np.int32]:
    """Return the index of each id in `known_ids`, or -1."""
    indices = {known_id: index for index, known_id in enumerate(known_ids)}
    return np.array([indices.get(one_id, -1) for one_id in ids], np.int32)


def _set_read_only(*values: object) -> None:
    for value in values:
        if isinstance(value, np.ndarray):
            value.flags.writeable = False


def _remove_unused_ids(
    ids: NDArray[np.object_], indices: NDArray[np.int32]
) -> tuple[NDArray[np.object_], NDArray[np.int32]]:
    is_used = np.zeros(len(ids), bool)
    is_used[indices] = True
    if is_used.all():
        return ids, indices
    return ids[is_used], (np.cumsum(is_used, dtype=np.int32) - 1)[indices]
