"""The common representation of all input formats: rows of text cells in DuckDB."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby, product
from typing import Any, Literal

import duckdb
import numpy as np
from numpy.typing import NDArray

from rankbench.data.database import Database, quote_literal
from rankbench.data.events import Mask
from rankbench.errors import InputError

WHITESPACE = " \t\n\xa0\u2009\u202f\u200b\ufeff"
MISSING_VALUES = ("", "na", "n/a", "#n/a", "nan", "nat", "null", "none", "-", "\\n")
"""Lowercase spellings of a missing number or time."""
_SAMPLE_ROW_COUNT, _SAMPLE_CELL_COUNT = 1000, 50_000
_NOT_SMALL_INTEGER = 10**7
_SMALL_INTEGER_PATTERN = re.compile(r"0|[1-9]\d{0,6}")
_NUMBER_PATTERN = re.compile(r"-?[\d.]+")

_Storage = Literal["integer", "number", "text"]


class DataSettingError(InputError):
    """An input error that a setting in the spec's `data` section resolves.

    `example` is an assignment to that setting, such as `columns.user=1`.
    """

    def __init__(self, message: str, example: str = "KEY=VALUE") -> None:
        super().__init__(message)
        self.example = example


class Constant(str):
    """An SQL literal that gives the value of a column in every row of one file."""


@dataclass(frozen=True)
class FileScan:
    """How DuckDB reads one file."""

    label: str
    """The name of the file in messages."""
    function: str
    """A table function whose first argument is a list of files."""
    target: str
    """The file, as an SQL literal."""
    options: str
    """The other arguments, each after a comma."""
    expressions: tuple[str | None, ...]
    """For each column, the SQL expression that yields its text, or None if the file lacks it."""
    list_columns: frozenset[int] = frozenset()
    """The columns whose expressions yield lists. Each element becomes a row."""
    locate_row: Callable[[int], str] = lambda row: f"row {row + 1:,}"
    """Maps a row index to its location in messages."""
    diagnose_error: Callable[[], InputError | None] = lambda: None
    """Searches the file for the cause of a parse error."""
    float_lists: dict[str | None, str] = field(default_factory=dict)
    """The SQL name of each column that is stored as lists of floats, by its text expression."""


def build_source(scans: Sequence[FileScan], csv_options: str = "") -> str:
    """Return SQL for the rows of `scans` in order, with the columns `v0`, `v1` and so on."""

    def get_layout(scan: FileScan) -> tuple[object, ...]:
        expressions = ("" if isinstance(sql, Constant) else sql for sql in scan.expressions)
        return scan.function, scan.options, scan.list_columns, *expressions

    selections = []
    # One call reads its files in parallel, whereas the branches of a union run in sequence.
    for _, group in groupby(scans, get_layout):
        first, *_ = files = list(group)
        columns = [
            f"[{', '.join(str(file.expressions[index]) for file in files)}][file_index::INT + 1]"
            if isinstance(sql, Constant)
            else sql or "NULL::VARCHAR"
            for index, sql in enumerate(first.expressions)
        ]
        selection = ", ".join(f"{sql} AS v{index}" for index, sql in enumerate(columns))
        targets = ", ".join(file.target for file in files)
        options = first.options + (csv_options if first.function == "read_csv" else "")
        query = f"SELECT {selection} FROM {first.function}([{targets}]{options})"
        if first.list_columns:
            # An empty list yields one row, which is then counted as dropped.
            template = "unnest(if(len(v{0}) > 0, v{0}, [NULL])) AS v{0}"
            replacements = ", ".join(map(template.format, first.list_columns))
            query = f"SELECT * REPLACE ({replacements}) FROM ({query})"
        selections.append(query)
    return f"({' UNION ALL '.join(selections)})"


@dataclass
class InputTable:
    """Files or a data frame, parsed on demand. Column indices start at 0.

    `load_columns` copies the required columns to the DuckDB table `cells`, which the other
    methods query.
    """

    database: Database
    scans: list[FileScan]
    names: Sequence[str] | None
    """The header, or None if there is none."""
    separator: str | None = None
    """The field separator, if the input is delimited text."""
    format: str | None = None
    """The value of `data.format` that other files of the same data set need, if any."""
    notes: list[str] = field(default_factory=list)
    label: str = ""
    """The name of the input in messages. The default is that of the first file."""
    columns_key: str = "data.columns"
    """The spec key that selects the columns of this input."""
    is_matrix: bool = False
    """Whether the rows are the entries of a sparse matrix."""
    _storage: dict[int, _Storage] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.label = self.label or self.scans[0].label

    @property
    def column_count(self) -> int:
        return len(self.scans[0].expressions)

    @cached_property
    def sample(self) -> list[list[str]]:
        """For each column, its trimmed values in the first rows."""
        limit = min(_SAMPLE_ROW_COUNT, _SAMPLE_CELL_COUNT // self.column_count)
        rows = self.fetch_rows(f"FROM {build_source(self.scans)} LIMIT {limit}")
        rows = [[(cell or "").strip(WHITESPACE) for cell in row] for row in rows]
        rows = [row for row in rows if any(row)]
        return [[row[column] for row in rows] for column in range(self.column_count)]

    def fetch_rows(self, query: str) -> list[Any]:
        """Run a query that parses the input, and convert a parse error to an InputError."""
        try:
            return self.database.execute(query).fetchall()
        except duckdb.Error as error:
            scan = self._find_invalid_scan()
            fallback = InputError(f"{scan.label}: {summarize_error(error)}")
            raise scan.diagnose_error() or fallback from error

    def _find_invalid_scan(self) -> FileScan:
        for scan in self.scans[:-1]:
            try:
                self.database.execute(f"SELECT count(COLUMNS(*)) FROM {build_source([scan])}")
                self.database.fetchall()
            except duckdb.Error:
                return scan
        return self.scans[-1]

    def transform_column(self, column: int, template: Callable[[Sequence[str]], str]) -> None:
        """Replace a column by the SQL that `template` builds from the expressions of a file."""
        for index, scan in enumerate(self.scans):
            expressions = list(scan.expressions)
            if expressions[column] is not None:
                expressions[column] = template([sql or "NULL" for sql in expressions])
            self.scans[index] = replace(scan, expressions=tuple(expressions))

    def load_columns(self, text_columns: Iterable[int], number_columns: Iterable[int] = ()) -> int:
        """Parse the input, keep only these columns, and return the row count.

        A column whose first value is numeric is stored as numbers, which halves time and memory.
        The input is parsed again if the text of such a column is needed later.
        """
        self._storage = {}
        for column in number_columns:
            is_number = _NUMBER_PATTERN.fullmatch(self.get_first_value(column))
            self._storage[column] = "number" if is_number else "text"
        for column in text_columns:
            is_integer = _SMALL_INTEGER_PATTERN.fullmatch(self.get_first_value(column))
            self._storage[column] = "integer" if is_integer else "text"
        required = self._find_last_required_column()
        is_padded = (
            f"v{required} IS NULL AND v{self.column_count - 1} IS NULL" if required else "false"
        )
        row_count = self._parse_input(f"{is_padded} AS is_padded")
        if required and self.has_row("is_padded"):
            self._check_row_lengths(required)
        return row_count

    def load_texts(self, columns: Iterable[int]) -> int:
        """Parse the input, keep these columns as text, and return the row count."""
        self._storage = dict.fromkeys(columns, "text")
        return self._parse_input()

    def select_float_lists(self, column: int) -> str | None:
        """Return SQL for the rows of `column` as `v0`, if all files store lists of floats."""
        names = [scan.float_lists.get(scan.expressions[column]) for scan in self.scans]
        if None in names:
            return None
        pairs = zip(self.scans, names, strict=True)
        return build_source([replace(scan, expressions=(name,)) for scan, name in pairs])

    def load_text(self, column: int) -> str:
        """Ensure that a column is stored as text, and return its SQL name in `cells`."""
        if self._storage.get(column) != "text":
            self._storage[column] = "text"
            self._parse_input()
        return f"text{column}"

    def _parse_input(self, *extra_columns: str) -> int:
        for scan, column in product(self.scans, self._storage):
            if scan.expressions[column] is None:
                raise InputError(
                    f"{scan.label} has no column {self.get_name(column)!r}, unlike other files of "
                    "the data. Select only the files with interactions, by a glob or a list."
                )
        casts = (
            f"{self._build_cast(f'v{column}', storage)} AS {storage}{column}"
            for column, storage in self._storage.items()
        )
        selection = ", ".join([*casts, *extra_columns])
        query = f"CREATE TABLE cells AS SELECT {selection} FROM {build_source(self.scans)}"
        return int(self.fetch_rows(f"DROP TABLE IF EXISTS cells; {query}")[0][0])

    def _build_cast(self, cell: str, storage: _Storage) -> str:
        if storage == "integer":  # only if the cast is reversible, which excludes 007
            is_exact = f"strlen({cell}) < 8 AND try_cast({cell} AS UINTEGER)::VARCHAR = {cell}"
            return f"if({cell} IS NULL, -1, if({is_exact}, {cell}::INTEGER, {_NOT_SMALL_INTEGER}))"
        if storage == "number":  # in delimited text, 1.500 can mean 1500
            has_group = f"{cell} LIKE '%.___' AND strlen({cell}) < 9" if self.separator else "false"
            return flag_unparsed(f"if({has_group}, NULL, try_cast({cell} AS DOUBLE))", cell)
        return cell

    def _check_row_lengths(self, column: int) -> None:
        """Raise an error for a row that ends before `column`: any of its values could be absent."""
        # DuckDB reads both an absent and an empty value as NULL, unless `nullstr` is set.
        source = build_source(self.scans, ", nullstr = chr(1), strict_mode = false")
        rows = f"(SELECT row_number() OVER () - 1 AS row, * FROM {source})"
        for (row,) in self.fetch_rows(
            f"SELECT row FROM {rows} WHERE v{column} IS NULL AND v1 <> '' LIMIT 1"
        ):
            raise InputError(
                f"{self.locate_row(row)}: the row ends before column {self.get_name(column)}. Add "
                f"the missing values, or a {self.separator!r} for each one that is empty."
            )

    def _find_last_required_column(self) -> int | None:
        """Return the last column that is loaded or numeric, and filled in half of the rows."""
        for column in reversed(range(2, self.column_count if self.separator else 0)):
            is_numeric = _NUMBER_PATTERN.match(self.get_first_value(column))
            is_filled = 2 * sum(map(bool, self.sample[column])) >= len(self.sample[column])
            is_in_all_files = all(scan.expressions[column] for scan in self.scans)
            if (column in self._storage or is_numeric) and is_filled and is_in_all_files:
                return column
        return None

    def fetch_array(self, expression: str, source: str = "cells") -> NDArray[Any]:
        """Evaluate a non-NULL SQL expression for each row of `source`, in order."""
        result = self.database.execute(f"SELECT {expression} AS value FROM {source}")
        return np.asarray(result.fetchnumpy()["value"])

    def has_row(self, condition: str) -> bool:
        """Return whether any row satisfies an SQL condition."""
        return bool(len(self.fetch_array("true", f"cells WHERE {condition} LIMIT 1")))

    def cast_numbers(self, column: int) -> NDArray[np.float64]:
        """Cast a column to floats: NaN if a value is missing, infinity if it needs parsing."""
        if self._storage.get(column) == "number":
            return self.fetch_array(f"number{column}")
        return self.fetch_array(self._build_cast(self.load_text(column), "number"))

    def factorize_column(self, column: int) -> tuple[list[str], NDArray[np.int32]]:
        """Return the distinct values of a column, trimmed, and each row's index into them.

        The first value is `''`.
        """
        if self._storage[column] == "integer" and not self.has_row(
            f"integer{column} = {_NOT_SMALL_INTEGER}"
        ):
            integers = self.fetch_array(f"integer{column}")
            is_used = np.zeros(integers.max() + 2, bool)  # the last entry is for -1, an empty cell
            is_used[integers] = True
            codes = np.append(np.cumsum(is_used[:-1], dtype=np.int32), np.int32(0))
            return ["", *map(str, np.flatnonzero(is_used[:-1]).tolist())], codes[integers]
        cell = self.load_text(column)
        self.database.execute(
            "CREATE OR REPLACE TABLE texts AS SELECT *, row_number() OVER ()::INTEGER AS code "
            f"FROM (SELECT {cell} AS text FROM cells WHERE text <> '' GROUP BY 1)"
        )
        texts = [text.strip(WHITESPACE) for text in self.fetch_array("text", "texts")]
        joined = self.database.execute(
            "SELECT cells.rowid::INTEGER AS row, coalesce(code, 0) AS code "
            f"FROM cells LEFT JOIN texts ON {cell} = text"
        ).fetchnumpy()
        codes = np.empty_like(joined["code"])
        codes[joined["row"]] = joined["code"]  # a join does not preserve the row order
        return ["", *texts], codes

    def get_name(self, column: int) -> str | int:
        """Return a column's name, or its position from 1 if it has none."""
        return self.names[column] if self.names and self.names[column] else column + 1

    def get_first_value(self, column: int) -> str:
        """Return a column's first non-empty value in `sample`, or `''`."""
        return next(filter(None, self.sample[column]), "")

    def locate_row(self, row: int) -> str:
        """Return the file and the line of a row."""
        scan = self.scans[-1]
        for candidate in self.scans[:-1]:
            row_count = self.fetch_rows(f"SELECT count(*) FROM {build_source([candidate])}")[0][0]
            if row < row_count:
                scan = candidate
                break
            row -= row_count
        location = f"pair {row + 1:,}" if scan.list_columns else scan.locate_row(row)
        return f"{scan.label}, {location}"

    def fetch_value(self, column: int, mask: Mask) -> str:
        """Return a column's text in the first row that `mask` selects."""
        cell = f"coalesce({self.load_text(column)}, '')"
        return str(self.fetch_array(cell, f"cells WHERE rowid = {mask.argmax()}")[0])

    def describe_cell(self, column: int, mask: Mask) -> str:
        """Return the location and the value of a column in the first row that `mask` selects."""
        text = self.fetch_value(column, mask)
        excerpt = text if len(text) <= 60 else f"{text[:60]}…"
        return f"{self.locate_row(int(mask.argmax()))}, column {self.get_name(column)}: {excerpt!r}"

    def check_cells(self, column: int, is_invalid: Mask, problem: str, example: str = "") -> None:
        """Raise an error for the first invalid cell. `example` is as in `DataSettingError`."""
        if is_invalid.any():
            message = f"{self.describe_cell(column, is_invalid)} {problem}"
            raise DataSettingError(message, example) if example else InputError(message)


def flag_unparsed(number: str, cell: str) -> str:
    """Return SQL for `number`, with NULL replaced by NaN if `cell` is missing, else by infinity."""
    missing_values = ", ".join(map(quote_literal, MISSING_VALUES))
    is_missing = f"lower(trim(coalesce({cell}, ''))) IN ({missing_values})"
    return f"coalesce({number}, if({is_missing}, 'nan', 'inf')::DOUBLE)"


def summarize_error(error: duckdb.Error) -> str:
    """Return the first line of a DuckDB error, without its type and the temporary file's name."""
    line = str(error).partition("\n")[0].split(" Error: ", 1)[-1]
    return re.sub(r' in file ".*?"(?=,)', "", line)[:300]
