"""Check the layout of a table against its values: column order, matrices and lists of items."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from rankbench.data.database import quote_literal
from rankbench.data.readers.header import RoleColumns, match_columns
from rankbench.data.readers.table import DataSettingError, InputTable
from rankbench.data.readers.value_types import (
    NUMERIC_TYPES,
    are_interchangeable,
    detect_list_separator,
    get_value_type,
    has_fractions,
    infer_value_type,
    is_value_matrix,
    parse_sample,
)
from rankbench.errors import InputError

ID_ROLES = ("user", "item")
MIN_EVIDENCE_ROWS = 10


def is_table_of_pairs(table: InputTable) -> bool:
    """Return whether the table has two columns with unknown names, in which ids recur."""
    if table.column_count != 2 or any(match_columns(table.names, role) for role in ID_ROLES):
        return False
    return all(
        len(values) - len(set(values)) >= MIN_EVIDENCE_ROWS
        and infer_value_type(values) in ("text", "number")
        and not has_fractions(values)
        for values in table.sample
    )


def assign_by_position(
    table: InputTable, roles: RoleColumns, given: dict[str, int]
) -> dict[str, int]:
    """Use the order of `roles` for a table without a header, if the values support it."""
    columns = dict(given)
    has_time_third = table.column_count == 3 and _contains_times(table, 2)
    for position, (role, selector) in enumerate(roles.items()):
        column = position
        if has_time_third and role in ("rating", "time"):
            column = 2 if role == "time" else table.column_count
        elif position >= 2 and ((columns["user"], columns["item"]) != (0, 1) or position >= 4):
            continue
        if selector is None and column < table.column_count and column not in columns.values():
            columns[role] = column
        elif selector is None and role in ID_ROLES:
            names = format_names(table, range(table.column_count))
            raise create_role_error(table, role, f"found no {role} column among {names}", position)
    if "item" not in given:
        reject_matrix(table)
    for role, column in columns.items():
        if role not in given and (content := _find_contradiction(table, role, columns)):
            raise DataSettingError(
                f"{table.label} has no header, and column {column + 1} holds {content}, not "
                f"{role}s. Its columns are {_describe_columns(table)}. Set their positions, as in "
                f"{table.columns_key}: {{user: 1, item: 3}}, with false for a role that is absent.",
                "columns.user=1",
            )
    return columns


def _contains_times(table: InputTable, column: int) -> bool:
    """Serial dates are excluded here, because counts can be in their range."""
    value_type, numbers = get_value_type(table, column), parse_sample(table.sample[column][:100])
    return value_type == "date" or (value_type == "timestamp" and numbers.min(initial=1e6) >= 1e6)


def _find_contradiction(table: InputTable, role: str, columns: dict[str, int]) -> str | None:
    """Describe the values of a column that got `role` by its position, if they do not fit it."""
    values, value_type = table.sample[columns[role]], get_value_type(table, columns[role])
    if role not in ID_ROLES:
        is_valid = value_type in (*NUMERIC_TYPES, "empty") or role == "time"
        return None if is_valid else "times" if value_type in ("date", "clock") else "text"
    if value_type in ("date", "clock") and re.search(r"(19|20)\d\d\b|:", min(filter(None, values))):
        return "times"
    if has_fractions(values):
        return "fractions"
    if len(values) < 2 * MIN_EVIDENCE_ROWS or "rating" not in columns:
        return None
    distinct, third = set(values), set(table.sample[columns["rating"]])
    # The third column has the variety of ids, and this one has the range of another role.
    if len(third) > 11 and not has_fractions(list(third)):
        if role == "item" and distinct <= {"1", "2", "3", "4", "5"}:
            return "ratings"
        if all(re.fullmatch(r"1\d{9}(\d{3})?", text) for text in distinct) and (
            len(distinct) > 0.9 * len(values) and "time" not in columns
        ):
            return "times"
    return None


def reject_matrix(table: InputTable) -> None:
    """Raise an error if each row holds one user and all of that user's items."""
    if is_value_matrix(table.sample):
        raise DataSettingError(
            f"{table.label} looks like a matrix with one column per item. Convert it to one row "
            "per user and item, as pandas.melt does, or pass it to Interactions.from_matrix. "
            f"If it has one event per row, set {table.columns_key}.user and .item.",
            "columns.item=2",
        )
    if not table.names and are_interchangeable(table.sample):
        raise DataSettingError(
            f"{table.label} has no header, and looks like a user and a list of items on each line. "
            f"If so, set data.format: lists. Otherwise set {table.columns_key}.user and .item.",
            "format=lists",
        )


def expand_item_lists(
    table: InputTable, columns: dict[str, int], separator: str | bool | None
) -> None:
    """Give each item of a list its own row. Lists in other roles' columns are read in parallel."""
    item = columns["item"]
    for role in ID_ROLES:
        is_user_list = role == "user" and get_value_type(table, columns[role]) == "list"
        if is_user_list or re.fullmatch(r"\{.*:.*\}", table.get_first_value(columns[role])):
            raise InputError(
                f"{table.label}: column {table.get_name(columns[role])!r} holds "
                f"{'lists' if is_user_list else 'objects'}, not {role} ids. Write one record per "
                "event, for example with pandas' to_json(orient='records') or explode."
            )
    if separator is None and get_value_type(table, item) != "list":
        if detected := detect_list_separator(table.sample[item]):
            raise DataSettingError(
                f"{table.label}: column {table.get_name(item)!r} looks like lists of items, such "
                f"as {table.get_first_value(item)[:60]!r}. Set data.item_separator: {detected!r} "
                "to split them, or false if each value is one id.",
                f"item_separator=\"'{detected}'\"",
            )
        return
    lists = frozenset([item, *(c for c in columns.values() if get_value_type(table, c) == "list")])
    for column in lists:
        table.transform_column(column, partial(_build_list, column, column == item and separator))
    table.scans = [replace(scan, list_columns=lists) for scan in table.scans]
    table.notes.append(f"Read each value of {table.get_name(item)!r} as a list of items.")


def _build_list(column: int, separator: str | bool | None, sql: Sequence[str]) -> str:
    if isinstance(separator, str):
        return f"string_split(trim({sql[column]}, '[]'), {quote_literal(separator)})"
    return f"coalesce(try_cast({sql[column]} AS VARCHAR[]), [{sql[column]}])"


def _describe_columns(table: InputTable) -> str:
    columns = range(min(table.column_count, 8))
    return ", ".join(f"{c + 1} ({table.get_first_value(c)[:24]!r})" for c in columns)


def create_role_error(table: InputTable, role: str, problem: str, column: int) -> InputError:
    return DataSettingError(
        f"{table.label}: {problem}. Set {table.columns_key}.{role} to its name or position, "
        f"as in columns: {{{role}: {column + 1}}}.",
        f"columns.{role}={column + 1}",
    )


def format_names(table: InputTable, columns: Sequence[int], separator: str = ", ") -> str:
    names = [repr(table.get_name(column))[:42] for column in columns[:20]]
    return separator.join(names) + (", …" if len(columns) > 20 else "")
