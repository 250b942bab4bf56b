"""Read the scores or top-k lists of an external system."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from rankbench.data.events import Events
from rankbench.data.export import unescape_formula
from rankbench.data.readers.columns import assign_roles
from rankbench.data.readers.row_filter import RowFilter
from rankbench.data.readers.sources import open_files
from rankbench.data.readers.table import InputTable
from rankbench.data.readers.values import Numbers, read_numbers
from rankbench.errors import InputError
from rankbench.spec.data import DataSpec

_ORDER_ROLES = ("score", "rank")
_NUMBER_PATTERN = re.compile(r"[-−+(]?[.,]?\d[\d.,' ]*(e[-+]?\d+)?[%)]?", re.IGNORECASE)


@dataclass(frozen=True)
class ScoreFile:
    """The rows of a score file. `users` and `items` index `user_ids` and `item_ids`."""

    user_ids: NDArray[np.object_]
    item_ids: NDArray[np.object_]
    users: NDArray[np.int32]
    items: NDArray[np.int32]
    scores: NDArray[np.float64]
    """Higher is better: the score, or else the negated rank, or else the negated row index."""
    notes: tuple[str, ...]


def read_scores(path: Path, **selectors: str | int | None) -> ScoreFile:
    """Read a file of users, items, and optionally scores or ranks.

    Parameters
    ----------
    path : Path
        A file in any format that `data.path` accepts.
    **selectors : str, int or False
        The name or position of the `user`, `item`, `score` or `rank` column, or False if there is
        none. That is also the default column order without a header.
    """
    roles = dict.fromkeys(("user", "item", *_ORDER_ROLES)) | selectors
    if any(map(selectors.get, _ORDER_ROLES)):
        roles["rank" if selectors.get("score") else "score"] = False
    detects_order = all(roles[role] is None for role in _ORDER_ROLES)
    with open_files(path, DataSpec(path=path), roles) as table:
        table.columns_key = "params.columns"
        columns = assign_roles(table, roles)
        order_roles = [role for role in _ORDER_ROLES if role in columns]
        unused = []
        if detects_order and not order_roles:
            unused = [c for c in range(table.column_count) if c not in columns.values()]
        text_columns = [columns["user"], columns["item"], *unused]
        rows = RowFilter(table, table.load_columns(text_columns, columns.values()))
        (user_ids, users), (item_ids, items) = rows.read_ids(columns)
        _reject_numeric_columns(table, unused)
        values = {role: _read_values(rows, columns[role], role) for role in order_roles}
        pairs = Events(user_ids, item_ids, users, items).select_rows(rows.mask).remove_unused_ids()
        if detects_order and "score" in values:
            _reject_ambiguous_order(table, columns, pairs.users, values)
    scores = values["score"] if "score" in values else -values.get("rank", np.arange(len(pairs)))
    user_ids, item_ids = (
        np.array(list(map(unescape_formula, ids)), object) if table.separator else ids
        for ids in (pairs.user_ids, pairs.item_ids)
    )
    scores = np.asarray(scores, np.float64)
    return ScoreFile(user_ids, item_ids, pairs.users, pairs.items, scores, tuple(rows.notes))


def _read_values(rows: RowFilter, column: int, role: str) -> Numbers:
    numbers = read_numbers(rows.table, column, rows.mask, None)
    rows.table.check_cells(column, np.isnan(numbers) & rows.mask, f"is a missing {role}.")
    return numbers[rows.mask]


def _reject_numeric_columns(table: InputTable, columns: list[int]) -> None:
    """Raise an error if a column could hold the scores, before the row order is used instead."""
    names = []
    for column in columns:
        texts, codes = table.factorize_column(column)
        is_number = np.array([bool(_NUMBER_PATTERN.fullmatch(text)) for text in texts])
        if 2 * np.count_nonzero(is_number[codes]) > np.count_nonzero(codes):
            names.append(table.get_name(column))
    if names:
        raise InputError(
            f"{table.label} has no column named score or rank, but has numbers in "
            f"{', '.join(map(repr, names))}. Select the column that orders the items, as in "
            f"params.columns: {{score: {names[-1]!r}}} (higher is better) or {{rank: ...}} (lower "
            "is better), or set {score: false} to use the row order."
        )


def _reject_ambiguous_order(
    table: InputTable, columns: dict[str, int], users: NDArray[np.int32], values: dict[str, Numbers]
) -> None:
    """Raise an error if the detected score column contradicts the ranks, or could hold ranks."""
    scores, score_name = values["score"], table.get_name(columns["score"])
    if not table.names and _are_ranks(users, scores):
        raise InputError(
            f"{table.label} has no header, and column {score_name} could hold ranks or scores. Set "
            f"params.columns: {{rank: {score_name}}} if lower is better, or "
            f"{{score: {score_name}}} if higher is better."
        )
    if "rank" in values:
        order = np.lexsort((-scores, values["rank"], users))
        if ((np.diff(scores[order]) > 0) & (np.diff(users[order]) == 0)).any():
            raise InputError(
                f"{table.label}: the scores and the ranks order a user's items differently. Set "
                f"params.columns: {{score: {score_name!r}}} or "
                f"{{rank: {table.get_name(columns['rank'])!r}}} to choose one."
            )


def _are_ranks(users: NDArray[np.int32], values: Numbers) -> bool:
    """Return whether each user's values are consecutive integers that start at 0 or 1."""
    order = np.lexsort((values, users))
    values, is_first = values[order], np.diff(users[order], prepend=-1) != 0
    steps = np.diff(values, prepend=0)[~is_first]
    return bool(len(steps) and (steps == 1).all() and np.isin(values[is_first], (0, 1)).all())
