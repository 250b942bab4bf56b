"""Choose each user's held-out events, or hold out whole users or whole items."""

from dataclasses import dataclass
from fractions import Fraction
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rankbench.data.events import (
    HISTORY_PARTS,
    PART_NAMES,
    TRAIN,
    Events,
    Mask,
    PartLabels,
    argsort_by_user_and_time,
    argsort_stable,
    compute_indptr,
)
from rankbench.errors import InputError
from rankbench.spec.split import SplitSize, is_fraction
from rankbench.text import format_count

_ROWS_PER_BLOCK = 2**15


@dataclass(frozen=True)
class PerUserSelector:
    """Selects each user's held-out events, in groups: the events of a pair are held out together.

    Test events are selected from `population`, and validation events afterwards from the rest, so
    the test events do not depend on whether there are validation events.
    """

    population: Events
    """The target events that a fractional size refers to."""
    round_up: bool
    separate_repeats: bool
    """Whether the events of a pair at different times form separate groups."""

    def select_random(self, events: Events, size: SplitSize, rng: np.random.Generator) -> Mask:
        """Return the mask of all events of `size` random target pairs of each user."""
        targets = events.select_targets()
        users = targets.users[targets.is_first_of_pair]
        is_held_out = _rank_within_user(users, rng) >= self._count_kept(users, size)[users]
        return _expand_targets(events, _broadcast_to_events(is_held_out, targets.is_first_of_pair))

    def select_latest(self, events: Events, size: SplitSize, rng: np.random.Generator) -> Mask:
        """Return the mask of each user's latest `size` target groups, and of all later events.

        `rng` breaks ties.
        """
        all_keys = events.compute_order_keys()
        assert all_keys is not None
        targets, is_target = events.select_targets(), events.target_mask
        keys = all_keys if targets is events else all_keys[is_target]
        is_first = self._find_group_starts(targets)
        users, first_keys = targets.users[is_first], keys[is_first]
        ranks = _rank_within_user(users, rng, first_keys)
        is_held_out = ranks >= self._count_kept(users, size)[users]
        cuts = np.full(len(events.user_ids), np.inf)
        np.minimum.at(cuts, users[is_held_out], first_keys[is_held_out])
        # From the user's cut on, only the groups that tie with it stay in training. A later repeat
        # of a training pair must not add to its weight.
        is_kept = _broadcast_to_events(~is_held_out, is_first)
        is_kept = is_kept & (keys == _broadcast_to_events(first_keys, is_first))
        mask = all_keys >= cuts[events.users]
        mask[is_target] &= ~is_kept
        return np.asarray(mask)

    def _find_group_starts(self, events: Events) -> Mask:
        keys = events.times if events.positions is None else events.positions
        if not self.separate_repeats or keys is None:
            return events.is_first_of_pair
        return np.asarray(events.is_first_of_pair | np.append(True, keys[1:] != keys[:-1]))

    def _count_per_user(self, users: NDArray[np.int32]) -> NDArray[np.intp]:
        return np.diff(compute_indptr(users, len(self.population.user_ids))).astype(np.intp)

    def _count_kept(self, users: NDArray[np.int32], size: SplitSize) -> NDArray[np.int32]:
        """Return each user's number of training groups: at least 1, and not all of 2 or more."""
        assert isinstance(size, float | int)
        population = self.population
        totals = self._count_per_user(population.users[self._find_group_starts(population)])
        if is_fraction(size):
            held_out_counts = np.maximum(compute_fraction(totals, size, self.round_up), 1)
        else:
            held_out_counts = np.full_like(totals, min(size, 2**31))
        return np.maximum(self._count_per_user(users) - held_out_counts, 1).astype(np.int32)


def assign_folds(events: Events, fold_count: int, rng: np.random.Generator) -> NDArray[np.int64]:
    """Return the fold that tests each target event, or -1 if its user has one target pair."""
    targets = events.select_targets()
    users = targets.users[targets.is_first_of_pair]
    ranks = _rank_within_user(users, rng)
    # Each user starts at a random fold, or the first folds would get all remainders.
    folds = (ranks + rng.integers(fold_count, size=len(events.user_ids))[users]) % fold_count
    folds[np.bincount(users)[users] == 1] = -1
    return _broadcast_to_events(folds, targets.is_first_of_pair)


def select_fold(events: Events, fold: int, fold_count: int, rng: np.random.Generator) -> Mask:
    """Return the mask of all events of the pairs that `fold` tests."""
    return _expand_targets(events, assign_folds(events, fold_count, rng) == fold)


def hold_out_users(
    events: Events,
    sizes: dict[int, SplitSize],
    history: float,
    round_up: bool,
    rng: np.random.Generator,
) -> PartLabels:
    """Move random users to each part of `sizes`, and most of their pairs to its history part.

    A size is a number of users, or a fraction of those with at least two target pairs. `history`
    is the fraction of a user's target pairs that is input.
    """
    targets = events.select_targets()
    pair_counts = np.bincount(targets.users[targets.is_first_of_pair])
    eligible = rng.permutation(np.flatnonzero(pair_counts >= 2))
    is_relevant = PerUserSelector(targets, round_up, False).select_random(events, 1 - history, rng)
    parts, start = np.full(len(events), TRAIN, np.uint8), 0
    for part, size in sizes.items():
        end = start + _count_held_out(len(eligible), size, round_up)
        if end > len(eligible) or end >= events.find_users(events.target_mask).sum():
            raise InputError(
                f"split.{PART_NAMES[part]}: {size:g} leaves no training "
                f"users, because only {format_count(len(eligible), 'user')} with at least 2 items "
                "can be held out. Reduce it."
            )
        is_held_out = np.isin(events.users, eligible[start:end], kind="table")
        parts[is_held_out] = np.where(is_relevant[is_held_out], part, HISTORY_PARTS[part])
        start = end
    return parts


def hold_out_items(
    events: Events, sizes: dict[int, SplitSize], round_up: bool, rng: np.random.Generator
) -> PartLabels:
    """Move all events of random items to each part of `sizes`.

    A size is a number of items, or a fraction of those with a target event.
    """
    eligible = rng.permutation(np.unique(events.select_targets().items))
    item_parts, start = np.full(len(events.item_ids), TRAIN, np.uint8), 0
    for part, size in sizes.items():
        end = start + _count_held_out(len(eligible), size, round_up)
        if end >= len(eligible):
            raise InputError(
                f"split.{PART_NAMES[part]}: {size:g} leaves no training items, because the data "
                f"has only {format_count(len(eligible), 'item')}. Reduce it."
            )
        item_parts[eligible[start:end]] = part
        start = end
    return item_parts[events.items]


def label_next_items(
    events: Events,
    parts: PartLabels,
    part: int,
    min_history_lengths: NDArray[np.integer],
    allow_repeats: bool,
    rng: np.random.Generator,
) -> PartLabels:
    """Return `parts` with the events of `part` before each user's last target as its history.

    Unless `allow_repeats`, a target is the first target event of its pair. `rng` breaks ties, and
    the events of other items that tie with the target are history too. All events of `part` are
    history for a user with fewer than `min_history_lengths[user]` before the target.
    """
    is_eligible = events.target_mask.copy()
    if not allow_repeats:
        is_eligible[events.target_mask] = events.select_targets().is_first_of_pair
    period = events.select_rows(is_in_part := parts == part)
    keys, users = period.compute_order_keys(), period.users
    assert keys is not None
    order = rng.permutation(np.flatnonzero(is_eligible[is_in_part]))
    order = order[argsort_by_user_and_time(users[order], keys[order])]
    targets = order[np.diff(users[order], append=-1) != 0]

    user_count = len(events.user_ids)
    cuts, target_items = np.full(user_count, -np.inf), np.full(user_count, -1)
    cuts[users[targets]], target_items[users[targets]] = keys[targets], period.items[targets]
    is_tied = (keys == cuts[users]) & (period.items != target_items[users])
    is_history = (keys < cuts[users]) | is_tied
    history_users = np.append(events.users[parts < part], users[is_history])
    is_history |= (np.bincount(history_users, minlength=user_count) < min_history_lengths)[users]
    labels = parts.copy()
    labels[is_in_part] = np.where(is_history, HISTORY_PARTS[part], part)
    return labels


def compute_fraction(totals: NDArray[np.intp], fraction: float, round_up: bool) -> NDArray[np.intp]:
    """Return `fraction` of each of `totals`, rounded up or down to an integer."""
    # Rational arithmetic, because 0.1 * 30 is above 3 in floating point.
    numerator, denominator = Fraction(fraction).limit_denominator(10**6).as_integer_ratio()
    return (totals * numerator + (denominator - 1 if round_up else 0)) // denominator


def _count_held_out(total: int, size: SplitSize, round_up: bool) -> int:
    """Return the number of users or items for a count or a fraction of `total`: at least 1."""
    assert isinstance(size, float | int)
    return max(int(compute_fraction(np.array(total), size, round_up) if size < 1 else size), 1)


def _expand_targets(events: Events, target_mask: Mask) -> Mask:
    """Return the mask of all events of the pairs in a mask of the target events."""
    if events.is_target is None:
        return target_mask
    mask = np.zeros(len(events), bool)
    mask[events.is_target] = target_mask
    return events.expand_to_pairs(mask)


def _broadcast_to_events(group_values: NDArray[Any], is_first: Mask) -> NDArray[Any]:
    """Return the value of its group for each event. `is_first` marks the start of each group."""
    return group_values if is_first.all() else group_values[np.cumsum(is_first, dtype=np.int32) - 1]


def _rank_within_user(
    users: NDArray[np.int32], rng: np.random.Generator, times: NDArray[np.float64] | None = None
) -> NDArray[np.int32]:
    """Return each row's rank from 0 among its user's rows: by `times` if given, then at random."""
    indptr = compute_indptr(users, users[-1])
    ranks = np.empty(len(users), np.int32)
    # Sort whole users, in blocks that fit the CPU cache.
    edges = np.unique([*indptr[users[::_ROWS_PER_BLOCK]], len(users)])
    for start, end in pairwise(edges):
        order = start + rng.permutation(end - start)
        if times is None:
            order = order[argsort_stable(users[order])]
        else:
            order = order[argsort_by_user_and_time(users[order], times[order])]
        ranks[order] = np.arange(start, end) - indptr[users[start:end]]
    return ranks
