"""Restore the repeated events behind merged user-item pairs, unless a pair was edited."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rankbench.data.events import TEST, TRAIN, Events


def select_restorable_events(events: Events) -> Events:
    """Return the events that their merged pairs do not imply."""
    if events.positions is None and events.is_target is None:
        return events.select_rows(events.find_repeats())
    return events


def restore_events(merged: Events, original: Events | None, with_parts: bool = False) -> Events:
    """Replace each pair of `merged` by its events in `original`, if they give its weight and time.

    Otherwise its summed weight would carry later repeats across a cut in time. A pair that was
    edited or added remains one event. `with_parts` also restores the parts of given files.
    """
    if not original:
        return merged
    with_parts = with_parts and original.parts is not None
    if not (source := original if with_parts else select_restorable_events(original)):
        return merged
    if source.weights is None:
        source = replace(source, weights=np.ones(len(source), np.float32))
    source = source.align_ids(merged.user_ids, merged.item_ids).sort_by_pair()
    unedited = Events.from_pairs(source.merge_pairs())
    unedited_indices, indices = _match_pairs(unedited, merged)

    # An edited pair has the labels of its first event, and is a target if any of its events is.
    defaults: dict[str, Any] = {"positions": np.int32(2**31 - 1), "is_target": True}
    if with_parts and source.parts is not None and TEST in source.parts:
        defaults["parts"] = np.uint8(TRAIN)
    labels = source.get_columns()
    if source.is_target is not None:
        labels["is_target"] = source.expand_to_pairs(source.is_target)
    columns = merged.get_columns()
    for name in defaults.keys() & labels.keys():
        columns[name] = np.full(len(merged), defaults[name])
        columns[name][indices] = labels[name][source.is_first_of_pair][unedited_indices]

    is_same = np.ones(len(indices), bool)
    for before, after in ((unedited.weights, merged.weights), (unedited.times, merged.times)):
        if after is not None:
            is_same &= before is not None and before[unedited_indices] == after[indices]
    if is_same.any():
        is_restored = np.zeros(len(unedited), bool)
        is_restored[unedited_indices[is_same]] = True
        restored = source.select_rows(is_restored[np.cumsum(source.is_first_of_pair) - 1])
        columns = {
            name: np.append(np.delete(column, indices[is_same]), getattr(restored, name))
            for name, column in columns.items()
        }
    return replace(merged, **columns).sort_by_pair()


def _match_pairs(left: Events, right: Events) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return the index of the first event of each shared pair in sorted `left` and `right`."""
    left_indices = np.flatnonzero(left.is_first_of_pair)
    keys = left.pair_keys[left_indices]
    right_keys = right.pair_keys
    right_indices = np.searchsorted(right_keys, keys)
    is_shared = np.append(right_keys, -1)[right_indices] == keys
    return left_indices[is_shared], right_indices[is_shared]
