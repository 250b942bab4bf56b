"""Match returns to the earlier purchases that they cancel."""

import re
from dataclasses import replace

import numpy as np

from rankbench.data.events import Events, Mask
from rankbench.data.readers.inspection import find_quantity_columns
from rankbench.data.readers.table import InputTable
from rankbench.data.readers.values import Numbers, read_numbers, read_signs
from rankbench.spec.data import DataSpec

_RETURN_PATTERN = re.compile(r"(return|refund|cancel)(?!l?ing|l?able)", re.IGNORECASE)


def find_amount_column(
    table: InputTable, spec: DataSpec, columns: dict[str, int], unassigned_quantities: list[int]
) -> int | None:
    """Return the column whose negative values are returns to match.

    By default, this excludes a column that the spec names, whose rows it decides itself.
    """
    candidates = unassigned_quantities
    if spec.returns == "net":
        candidates = find_quantity_columns(table) or [columns[r] for r in columns if r == "weight"]
    return candidates[0] if candidates else None


def find_returns(
    table: InputTable, spec: DataSpec, amount_column: int | None, event_column: int | None
) -> Mask | bool:
    """Return the rows with a negative amount, or with an event type such as `refund`."""
    is_return = False if amount_column is None else read_signs(table, amount_column) < 0
    if event_column is not None:
        texts, codes = table.factorize_column(event_column)
        weighted = {str(name).casefold() for name in spec.events.weights} if spec.events else ()
        matches = [
            _RETURN_PATTERN.search(text) and text.casefold() not in weighted for text in texts
        ]
        is_return |= np.array(matches, bool)[codes]
    return is_return


def find_purchases(is_target: Mask | None, type_weights: np.ndarray | None) -> Mask | bool:
    """Return the events that a return can cancel: the targets, or the type of highest weight."""
    if is_target is not None:
        return is_target
    return True if type_weights is None else np.asarray(type_weights == type_weights.max())


def read_amounts(table: InputTable, column: int | None, mask: Mask, spec: DataSpec) -> Numbers:
    """Return the units of each row, which are 1 where the table gives none."""
    if column is None:
        return np.ones(len(mask))
    amounts = np.abs(read_numbers(table, column, mask, spec.decimal))
    return np.where(np.isfinite(amounts) & (amounts > 0), amounts, 1)


def match_returns(
    events: Events, is_return: Mask, quantities: Numbers, splits_weights: bool
) -> Events:
    """Remove the returns from `events`, and set `return_times` for the purchases that they cancel.

    A return cancels the latest units that the user bought of the item at or before its time, so
    it never depends on later events.

    Parameters
    ----------
    events : Events
        Purchases, returns and other events.
    is_return : ndarray of bool, shape (event_count,)
    quantities : ndarray of float64, shape (event_count,)
        The units of each purchase and return. It is 0 for other events.
    splits_weights : bool
        Whether weights are proportional to `quantities`. A partial return then splits a purchase
        into a returned and a kept event. Otherwise, only a complete return has an effect.
    """
    return_times, kept_units = np.full(len(events), np.inf), quantities.copy()
    piece_rows, piece_units, piece_times = list[int](), list[float](), list[float]()
    rows, keys = _sort_affected_rows(events, is_return, quantities)
    times = np.zeros(len(rows)) if events.times is None else events.times[rows]
    purchases, previous_key = list[int](), -1
    for row, key, time in zip(rows.tolist(), keys.tolist(), times.tolist(), strict=True):
        if key != previous_key:
            purchases, previous_key = [], key
        if not is_return[row]:
            purchases.append(row)
            continue
        units = quantities[row]
        while purchases and units >= kept_units[purchases[-1]] * (1 - 1e-9):  # 0.1 + 0.2 is 0.3
            units -= kept_units[purchases[-1]]
            return_times[purchases.pop()] = time
        if purchases and units > quantities[row] * 1e-9:
            kept_units[purchases[-1]] -= units
            piece_rows.append(purchases[-1])
            piece_units.append(units)
            piece_times.append(time)

    selected = np.flatnonzero(~is_return)
    if not (splits_weights and piece_rows and events.weights is not None):
        has_effect = np.isfinite(return_times).any()
        return replace(events, return_times=return_times if has_effect else None).select_rows(
            selected
        )
    units = np.concatenate([kept_units[selected], piece_units])
    return_times = np.concatenate([return_times[selected], piece_times])
    selected = np.concatenate([selected, piece_rows])
    fractions = np.divide(units, quantities[selected], np.ones(len(units)), where=units > 0)
    weights = (events.weights[selected] * fractions).astype(np.float32)
    groups = np.where(np.isin(selected, piece_rows), selected, -1).astype(np.int32)
    return replace(
        events.select_rows(selected),
        weights=weights,
        return_times=return_times,
        piece_groups=groups,
    )


def _sort_affected_rows(
    events: Events, is_return: Mask, quantities: Numbers
) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows and the pair keys of the pairs with a return, in the order of matching."""
    keys = events.pair_keys
    rows = np.flatnonzero(np.isin(keys, keys[is_return]) & (quantities > 0))
    columns = (events.weights, quantities, is_return, events.positions, events.times, keys)
    rows = rows[np.lexsort([column[rows] for column in columns if column is not None])]
    return rows, keys[rows]
