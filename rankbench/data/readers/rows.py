"""Convert an `InputTable` to events: apply the row filters, and count the rows they drop."""

from collections.abc import Container
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from rankbench.data.events import Events, Mask
from rankbench.data.readers.columns import assign_roles, find_unused_dates, resolve_column
from rankbench.data.readers.conditions import (
    check_values_exist,
    evaluate_condition,
    find_rejections,
    match_texts,
)
from rankbench.data.readers.header import RoleColumns, group_columns, match_columns
from rankbench.data.readers.inspection import (
    REJECTION_PATTERN,
    find_outcome_flags,
    find_quantity_columns,
)
from rankbench.data.readers.returns import (
    find_amount_column,
    find_purchases,
    find_returns,
    match_returns,
    read_amounts,
)
from rankbench.data.readers.row_filter import RowFilter
from rankbench.data.readers.table import DataSettingError, InputTable
from rankbench.data.readers.times import UnusableTimesError, read_times
from rankbench.data.readers.values import Numbers, read_numbers, read_signs
from rankbench.spec.data import Condition, DataSpec, EventTypes
from rankbench.text import format_count


@dataclass
class ReadResult:
    """The events of one input, and a record of how they were read."""

    events: Events
    """The rows that passed the filters, in input order."""
    rejected: Events
    """The dropped rows that express negative feedback."""
    row_count: int
    """The number of rows before filtering."""
    notes: list[str]
    missing_times_reason: str
    """Why `events.times` is None, if it is."""
    columns: dict[str, str | int] = field(default_factory=dict)
    """The name or position of each role's column."""
    format: str | None = None
    """As in `InputTable`."""


def get_role_columns(spec: DataSpec) -> RoleColumns:
    return dict(spec.columns)


def read_events(
    table: InputTable,
    spec: DataSpec,
    columns: dict[str, int] | None = None,
    is_partial: bool = False,
) -> ReadResult:
    """Read the events of a table, with the row filters of `spec`.

    Parameters
    ----------
    columns : dict, optional
        The result of `assign_roles`, if that was already called for `table`.
    is_partial : bool
        Whether the table is a small part of the data, such as a history. It may then lack values
        that `spec` selects, and all of its rows may be dropped.
    """
    columns = dict(columns or assign_roles(table, get_role_columns(spec), spec.item_separator))
    conditions = [
        (resolve_column(table, selector, "data.where"), condition)
        for selector, condition in spec.conditions.items()
    ]
    event_column = _find_event_column(table, spec)
    used_columns = {*columns.values(), *dict(conditions)}
    quantity_columns = [c for c in find_quantity_columns(table) if c not in used_columns]
    flag_columns = find_outcome_flags(table)
    if used_columns.intersection(flag_columns) or "rating" in columns:
        flag_columns = []
    text_columns = [
        columns["user"],
        columns["item"],
        *([] if event_column is None else [event_column]),
    ]
    row_count = table.load_columns(text_columns, [*used_columns, *quantity_columns, *flag_columns])
    rows = RowFilter(table, row_count, allows_empty=is_partial)
    (user_ids, users), (item_ids, items) = rows.read_ids(columns, spec.missing_ids)
    has_ids = rows.mask.copy()

    amount_column = find_amount_column(table, spec, columns, quantity_columns)
    is_return = has_ids & find_returns(table, spec, amount_column, event_column)
    for column, condition in conditions:
        check_values_exist(table, column, None if is_partial else condition.only, "where")
        is_match = evaluate_condition(table, column, condition, rows.mask | is_return, spec.decimal)
        rows.drop_rows(~is_match, f"for data.where on {table.get_name(column)}", "KEY=VALUE")
        if column not in (amount_column, event_column):
            is_return &= is_match
    type_weights = is_target = None
    if spec.events and event_column is not None:
        type_weights, is_target = _read_event_types(rows, event_column, spec.events, is_partial)
        conditions.append((event_column, Condition(only=tuple(spec.events.weights) or None)))
    for column in quantity_columns:
        is_dropped = read_signs(table, column) <= 0
        if spec.events:  # a view has no quantity
            is_dropped &= is_return | (False if is_target is None else is_target)
        rows.drop_rows(is_dropped, f"with {table.get_name(column)} 0 or less, as returns")
    if spec.returns == "drop" and "weight" in columns:
        is_return = read_signs(table, columns["weight"]) < 0
    rows.drop_rows(is_return, "as returns")
    is_rated_low = _filter_ratings(rows, columns.get("rating"), spec, dict(conditions))
    for column in flag_columns:
        _reject_negative_outcomes(rows, column)
    weights = _read_weights(rows, columns["weight"], spec) if "weight" in columns else None
    if type_weights is not None:
        weights = type_weights if weights is None else weights * type_weights

    is_return &= spec.returns != "drop"
    is_read = rows.mask | is_return
    times, reason = _read_event_times(rows, is_read, columns, spec)
    positions = np.arange(row_count, dtype=np.int32) if spec.order == "file" else None
    events = Events(
        user_ids, item_ids, users, items, weights, times, positions=positions, is_target=is_target
    ).select_rows(is_read)
    if is_return.any():
        is_purchase = find_purchases(is_target, type_weights)
        amounts = read_amounts(table, amount_column, is_read, spec) * (is_purchase | is_return)
        splits_weights = amount_column == columns.get("weight", -1)
        events = match_returns(events, is_return[is_read], amounts[is_read], splits_weights)

    if (is_rejection := has_ids & ~rows.mask).any():
        is_rejection &= find_rejections(table, columns, conditions, is_rated_low) | is_return
    return ReadResult(
        events.remove_unused_ids(),
        Events(user_ids, item_ids, users, items).select_rows(is_rejection).remove_unused_ids(),
        row_count,
        rows.notes,
        reason,
        {role: table.get_name(column) for role, column in columns.items()},
        table.format,
    )


def _find_event_column(table: InputTable, spec: DataSpec) -> int | None:
    """Return the column of event types, if `data.events` or `data.returns` needs it."""
    if spec.events and spec.events.column:
        return resolve_column(table, spec.events.column, "data.events.column")
    matches = match_columns(table.names, "event")
    if spec.events and len(matches) != 1:
        raise DataSettingError(
            f"{table.label}: cannot tell which column has the event types. Set data.events.column.",
            "events.column=NAME",
        )
    return matches[0] if matches and (spec.events or spec.returns == "net") else None


def _read_event_types(
    rows: RowFilter, column: int, types: EventTypes, is_partial: bool
) -> tuple[NDArray[np.float32] | None, Mask | None]:
    """Drop the rows of other types, and return each row's weight and whether it is a target."""
    table = rows.table
    if not is_partial:
        check_values_exist(table, column, (*types.weights, *types.targets), "events")
    texts, codes = table.factorize_column(column)
    weights = np.array(
        [not (types.weights or REJECTION_PATTERN.search(t)) for t in texts], np.float32
    )
    for name, weight in types.weights.items():
        weights[match_texts(texts, name)] = weight
    dropped = {texts[code] for code in np.unique(codes[rows.mask]) if not weights[code]}
    names = ", ".join(map(repr, sorted(dropped)[:5])) + ", …" * (len(dropped) > 5)
    rows.drop_rows((weights == 0)[codes], f"of the event type {names}", "KEY=VALUE")
    is_target = match_texts(texts, types.targets)[codes] if types.targets else None
    return weights[codes] if types.weights else None, is_target


def _reject_negative_outcomes(rows: RowFilter, column: int) -> None:
    table, name = rows.table, rows.table.get_name(column)
    is_negative = (read_signs(table, column) == 0) & rows.mask
    table.check_cells(
        column,
        is_negative,
        "may mean that the user did not choose the item, in "
        f"{format_count(is_negative.sum(), 'row')}. Set data.where: {{{name}: {{above: 0}}}} to "
        f"drop these rows, or {{{name}: {{}}}} to keep them.",
        "where.COLUMN.above=0",
    )


def _read_event_times(
    rows: RowFilter, mask: Mask, columns: dict[str, int], spec: DataSpec
) -> tuple[Numbers | None, str]:
    """Return the times, or None and the reason. An empty time column is removed from `columns`."""
    table = rows.table
    if (column := columns.get("time")) is not None and mask.any():
        try:
            if (times := read_times(table, column, mask, spec)) is not None:
                return times, ""
        except (UnusableTimesError, DataSettingError) as error:
            # A column that was chosen by its values alone must not fail a run that needs no times.
            is_named = any(column in group for group in group_columns(table.names, "time"))
            is_inferred = table.names and not (spec.columns.time or spec.time_format or is_named)
            if isinstance(error, DataSettingError) and not is_inferred:
                raise
            rows.notes.append(f"The times are not used: {error}")
            return None, str(error)
        del columns["time"]
    reason = f"There is no time column in {table.label}. Set data.columns.time to select one"
    if names := [repr(table.get_name(c)) for c in find_unused_dates(table, columns)]:
        reason += f", such as {' or '.join(names)}"
    return None, f"{reason}."


def _filter_ratings(
    rows: RowFilter, column: int | None, spec: DataSpec, condition_columns: Container[int]
) -> Mask:
    """Apply `min_rating`, and return the rows whose rating is too low for it or for `where`."""
    table, threshold = rows.table, spec.min_rating
    if column is None:
        if threshold is not None:
            raise DataSettingError(
                f"{table.label} has no rating column, which data.min_rating requires. "
                "Set data.columns.rating, or remove min_rating.",
                "columns.rating=3",
            )
        return np.zeros_like(rows.mask)
    ratings = read_numbers(table, column, rows.mask, spec.decimal)
    if threshold is None:
        table.check_cells(
            column,
            (ratings <= 0) & rows.mask,
            "may mean negative feedback. Set a threshold: data.min_rating: 1 drops this row, and "
            f"data.min_rating: {np.fmin.reduce(ratings[rows.mask], initial=0):g} keeps all rows.",
            "min_rating=1",
        )
    else:
        rows.drop_rows(np.isnan(ratings), "with no rating")
        highest = ratings.max(where=rows.mask, initial=-np.inf)
        hint = f" (the highest is {highest:g})" if highest < threshold else ""
        rows.drop_rows(ratings < threshold, f"rated below min_rating: {threshold:g}{hint}")
    if column in condition_columns:
        return np.asarray(ratings < np.fmin.reduce(ratings[rows.mask], initial=np.inf))
    return ratings < (-np.inf if threshold is None else threshold)


def _read_weights(rows: RowFilter, column: int, spec: DataSpec) -> NDArray[np.float32]:
    table, name = rows.table, rows.table.get_name(column)
    numbers = read_numbers(table, column, rows.mask, spec.decimal)
    table.check_cells(
        column,
        ~(numbers >= 0) & rows.mask,
        "is not a valid weight. To drop returns and empty cells, add "
        f"data.where: {{{name}: {{above: 0}}}}. To subtract returns, set data.returns: net.",
        "where.COLUMN.above=0",
    )
    table.check_cells(column, (numbers > 1e30) & rows.mask, "exceeds the maximum weight, 1e30.")
    weights = np.where(rows.mask, numbers, 0).astype(np.float32)
    rows.drop_rows(weights == 0, f"with {name} 0")
    return weights
