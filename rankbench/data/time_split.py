"""Cut a data set in time, so that no event after a cut affects anything before it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import date
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from rankbench.data.dataset import Dataset, find_training_core
from rankbench.data.events import (
    HISTORY_PARTS,
    Events,
    Mask,
    argsort_by_user_and_time,
    compute_indptr,
)
from rankbench.data.holdout import Partition
from rankbench.data.split_methods import compute_fraction
from rankbench.data.timestamps import convert_to_seconds, format_timestamp
from rankbench.errors import InputError
from rankbench.spec.split import SplitSize, is_fraction, parse_duration
from rankbench.text import format_count

Times = NDArray[np.float64]


@dataclass(frozen=True)
class Window:
    """The cuts of one time split. Each period includes its start and excludes its end."""

    validation_start: float
    """Equal to `test_start` if there is no validation period."""
    test_start: float
    test_end: float


def find_windows(
    times: Times, test: SplitSize, validation: SplitSize | None, window_count: int
) -> list[Window]:
    """Return consecutive test periods, of which the last ends with the data.

    A fraction or a duration is the size of each. A date is the start of the first, and the time
    after it is divided equally. A fraction counts every event, including repeats.
    """
    last, counts = times.max(), range(window_count, 0, -1)
    if is_fraction(test):
        starts = [_find_fraction_cut(times, count * test, len(times)) for count in counts]
    elif isinstance(test, str):
        # The start is exclusive, so that 7d of data with whole dates has 7 dates and not 8.
        starts = [np.nextafter(last - count * parse_duration(test), np.inf) for count in counts]
    else:
        starts = list(np.linspace(_convert_cut(test, last), last, window_count, endpoint=False))
    _check_cut(starts[0], times, "test", window_count)
    windows = []
    for number, (start, end) in enumerate(pairwise([*map(float, starts), np.inf]), 1):
        if not ((times >= start) & (times < end)).any():
            raise InputError(
                f"split.windows: window {number} of {window_count} has no rows. It starts at "
                f"{format_timestamp(start)}. Increase split.test, or reduce split.windows."
            )
        validation_start = start
        if validation is not None:
            earlier = times[times < start]
            if is_fraction(validation):
                # Unless `test` is a fraction, the number of later rows must not move this cut.
                row_count = len(times) if is_fraction(test) else len(earlier)
                validation_start = _find_fraction_cut(earlier, validation, row_count)
            elif isinstance(validation, str):
                validation_start = start - parse_duration(validation)
            else:
                validation_start = _convert_cut(validation, earlier.max())
            _check_cut(validation_start, earlier, "validation", window_count)
        windows.append(Window(validation_start, start, end))
    return windows


def cut_dataset(
    dataset: Dataset, window: Window, part: int, refit: bool, new_user_history: int | None
) -> Partition:
    """Return the data of the holdout that evaluates `part`, with its own k-core and numbering.

    It has newcomers if `new_user_history` is set, and the new items of `part` unless there is
    `min_item_users`. The notes of its data set count the events that are dropped.
    """
    source, filters = dataset.without_core(), dataset.core_thresholds
    cuts = window.validation_start, window.test_start, window.test_end
    train_end, start, end = cuts[part - 1] if refit else cuts[0], cuts[part - 1], cuts[part]
    events, notes = _select_until(source.events, [train_end, start, end])
    assert events.times is not None
    parts = np.searchsorted(cuts[:2], events.times, "right").astype(np.uint8)
    is_trained, is_held_out = events.times < train_end, parts == part
    cut_name = "test" if train_end == window.test_start else "validation"
    if not (is_trained.any() and is_held_out.any()):
        raise InputError(f"Every purchase on one side of the {cut_name} cut was returned. Move it.")
    users, items, core_notes = find_training_core(events.select_rows(is_trained), filters, cut_name)

    is_new_user = ~events.find_users(is_trained)
    has_target = events.find_users(is_held_out & events.target_mask)
    newcomers = has_target & is_new_user & (new_user_history is not None)
    kept_users = users | newcomers
    new_items = np.zeros_like(items)
    if all(min_item_users == 1 for _, min_item_users in filters):
        new_items[events.items[is_held_out & kept_users[events.users]]] = True
        new_items &= ~items
    notes += [
        *core_notes,
        _describe_period(events.times[is_held_out], end, len(source.events.join_pieces())),
        *_describe_dropped(
            events, is_trained, is_held_out, kept_users, items | new_items, cut_name
        ),
    ]
    if new_user_history:
        parts[_select_first_events(events, newcomers, new_user_history)] = HISTORY_PARTS[part]

    user_ids = np.concatenate([events.user_ids[users], events.user_ids[newcomers]])
    item_ids = np.concatenate([events.item_ids[items], events.item_ids[new_items]])
    kept = replace(events, parts=parts).align_ids(user_ids, item_ids).sort_by_pair()
    assert kept.parts is not None
    groups = {
        "kept": kept_users,
        "new": is_new_user & ~newcomers,
        "filtered": ~is_new_user & ~users,
    }
    return Partition(
        replace(source, events=replace(kept, parts=None), notes=(*source.notes, *notes)),
        kept.parts,
        int(users.sum()),
        int(items.sum()),
        {name: int((has_target & is_member).sum()) for name, is_member in groups.items()},
    )


def _select_until(events: Events, period_ends: list[float]) -> tuple[Events, list[str]]:
    """Return the events before the last of `period_ends`, and a note on returned purchases.

    A purchase is dropped only if it was returned before the end of its own period.
    """
    assert events.times is not None
    events = events.select_rows(events.times < period_ends[-1])
    if events.times is None or events.return_times is None:
        return events, []
    ends = np.take(period_ends, np.searchsorted(period_ends, events.times, "right"))
    kept = events.drop_returned(events.return_times >= ends)
    count = len(events.join_pieces()) - len(kept)
    purchases = format_count(count, "returned purchase")
    note = f"Dropped {purchases}. A return after a cut does not change the rows before it."
    return kept, [note] if count else []


def _select_first_events(events: Events, users: Mask, count: int) -> NDArray[np.intp]:
    """Return the indices of the first `count` events of `users`, and of any tied with them."""
    indices = np.flatnonzero(users[events.users])
    keys = events.select_rows(indices).compute_order_keys()
    assert keys is not None
    order = argsort_by_user_and_time(events.users[indices], keys)
    indices, keys = indices[order], keys[order]
    sorted_users = events.users[indices]
    indptr = compute_indptr(sorted_users, len(users)).astype(np.intp)
    last_indices = np.minimum(indptr[:-1] + min(count, len(events)), indptr[1:]) - 1
    return np.asarray(indices[keys <= keys[last_indices[sorted_users]]])


def _find_fraction_cut(times: Times, fraction: float, row_count: int) -> float:
    """Return the time from which `times` has `fraction` of `row_count` rows."""
    count = int(compute_fraction(np.array(row_count), fraction, round_up=True).clip(1, len(times)))
    cut, first = np.partition(times, -count)[-count], times.min()
    # Equal times stay in one part, and the training part must not be empty.
    return float(cut if cut > first else np.min(times, where=times > first, initial=np.inf))


def _convert_cut(cut: float | date, last_time: float) -> float:
    return cut if not isinstance(cut, date) and cut <= last_time else convert_to_seconds(cut)


def _check_cut(cut: float, times: Times, setting: str, window_count: int) -> None:
    first, last = times.min(), times.max()
    if not first < cut <= last:
        raise InputError(
            f"split.{setting}{f' with windows: {window_count}' * (window_count > 1)} leaves no "
            f"{'training' if cut <= first else setting} rows: the "
            f"{'data runs' if setting == 'test' else 'rows before the test cut run'} from "
            f"{format_timestamp(first)} to {format_timestamp(last)}. "
            f"Set split.{setting} so that its cut is in between, or change split.method."
        )


def _describe_period(times: Times, end: float, row_count: int) -> str:
    until = f" and end at {format_timestamp(times.max())}" if end < np.inf else ""
    return (
        f"The test rows start at {format_timestamp(times.min())}{until}: "
        f"{len(times):,} of {format_count(row_count, 'row')}."
    )


def _describe_dropped(
    events: Events, is_trained: Mask, is_held_out: Mask, users: Mask, items: Mask, cut_name: str
) -> Iterator[str]:
    """Yield counts of the held-out events outside `users` or `items`."""
    for noun, indices, is_kept in (("user", events.users, users), ("item", events.items, items)):
        is_new = np.bincount(indices[is_trained], minlength=len(is_kept)) == 0
        reasons = {f"new after the {cut_name} cut": is_new, "outside the k-core": ~is_new}
        for reason, applies in reasons.items():
            if (is_dropped := is_held_out & (applies & ~is_kept)[indices]).any():
                is_held_out = is_held_out & ~is_dropped
                yield (
                    f"Dropped {format_count(is_dropped.sum(), 'test row')} for "
                    f"{format_count(len(np.unique(indices[is_dropped])), noun)} {reason}."
                )
