"""Merge the events of a new history into those that a model stores for the same users."""

from dataclasses import replace
from typing import Any

import numpy as np

from rankbench.data.events import Events, Mask


def merge_events(
    stored: list[Events], new: Events, latest_time: float | None
) -> tuple[Events, Mask]:
    """Append `new` to `stored`, and return which users have an event that was not stored.

    An event counts as stored if its pair and, where both have one, its time match. So a file with
    a user's whole log gives the same result as one with only the latest events.
    """
    old = _concatenate_events(
        [events for events in stored if len(events)] or stored[:1], latest_time
    )
    old_keys, new_keys = old.pair_keys, new.pair_keys
    if old.times is not None and new.times is not None:
        time_ranks = np.unique(np.append(old.times, new.times), return_inverse=True)[1]
        pair_ranks = np.unique(np.append(old_keys, new_keys), return_inverse=True)[1]
        old_keys, new_keys = np.split(pair_ranks << 32 | time_ranks, [len(old)])
    new = new.select_rows(~np.isin(new_keys, old_keys))
    has_new_events = np.bincount(new.users, minlength=len(new.user_ids)) > 0
    return _concatenate_events([old, new], latest_time).sort_by_pair(), has_new_events


def _concatenate_events(parts: list[Events], latest_time: float | None) -> Events:
    """Join events in this order. They have times only if the training data has."""
    first = parts[0]
    if latest_time is None:
        parts = [part if part.times is None else _rank_in_time(part) for part in parts]

    def join_column(name: str, default: Any) -> Any:
        columns = [getattr(part, name) for part in parts]
        pairs = zip(columns, map(len, parts), strict=True)
        return np.concatenate(
            [np.full(size, default) if one is None else one for one, size in pairs]
        )

    times = None if latest_time is None else join_column("times", latest_time)
    positions = None
    if any(part.positions is not None for part in parts):  # each part follows the previous one
        part_indices = np.repeat(np.arange(len(parts)), [len(part) for part in parts])
        keys = part_indices << 32 | join_column("positions", 0)
        positions = np.unique(keys, return_inverse=True)[1].astype(np.int32)
    users, items = join_column("users", 0), join_column("items", 0)
    weights = join_column("weights", np.float32(1))
    return Events(first.user_ids, first.item_ids, users, items, weights, times, positions=positions)


def _rank_in_time(events: Events) -> Events:
    """Return `events` with positions that preserve their order when their times are dropped."""
    ranks = np.unique(events.compute_order_keys(), return_inverse=True)[1]  # type: ignore[call-overload]
    return replace(events, positions=ranks.astype(np.int32))
