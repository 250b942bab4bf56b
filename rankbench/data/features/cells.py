"""Parse the cells of one column as categories, numbers, text or vectors, and merge rows by id."""

import json
import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from rankbench.data.events import Mask
from rankbench.data.features.table import Attribute, Ids, select_rows
from rankbench.data.readers.table import WHITESPACE, InputTable
from rankbench.data.readers.values import encode_ids, read_numbers
from rankbench.errors import InputError, format_source_install_hint
from rankbench.spec.features import FeatureSpec

# "NA" and "None" are not among them, because both are also the names of categories.
_MISSING_MARKERS = {"", "null", "\\n", "#n/a", "<na>", "n/a", "nan", "(null)"}
_MAX_NUMBER = float(np.finfo(np.float32).max)
_LIST_PATTERN = re.compile(r"\[.*\]|\{[^:]*\}", re.DOTALL)
_ELEMENT_PATTERN = re.compile(r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'|[^][{},\s][^][{},]*""")
_INTEGER_AS_FLOAT = re.compile(r"-?\d+\.0")
_PLAIN_PUNCTUATION = str.maketrans("\u2018\u2019\u201c\u201d\u2013\u2014", "''\"\"--")
_CONFLICT = "differs from the value in an earlier row with the same id. Keep one row for each id."


@dataclass(frozen=True)
class CellReader:
    """Reads attributes from the loaded columns of `table`, with one row for each id.

    `owners` has shape (row_count,), and gives the index of each row's id, or -1 to ignore the row.
    """

    table: InputTable
    spec: FeatureSpec
    owners: NDArray[np.int32]
    id_count: int

    @cached_property
    def _is_used(self) -> Mask:
        return self.owners >= 0

    def read_categories(self, column: int) -> Attribute:
        """Return the union of the categories in each id's rows."""
        texts, texts_by_id = self._read_texts(column)
        is_sequence = str(self.table.get_name(column)).endswith(":token_seq")  # RecBole's format
        separator = " " if is_sequence else self.spec.list_separator
        lists = [
            [_normalize_category(x) for x in split_list(text, separator) if not self._is_missing(x)]
            for text in texts
        ]
        elements = [element for one in lists for element in one]
        labels, codes = encode_ids((elements, np.arange(len(elements), dtype=np.int32)))
        indptr = np.cumsum([0, *map(len, lists)])
        ones = np.ones(len(codes), np.float32)
        matrix = texts_by_id @ csr_array((ones, codes, indptr), (len(texts), len(labels)))
        return Attribute("categorical", labels, matrix.sign().sorted_indices())

    def read_text(self, column: int) -> Attribute:
        """Return the word counts of the distinct texts of each id."""
        texts, texts_by_id = self._read_texts(column)
        try:
            from sklearn.feature_extraction.text import CountVectorizer
        except ImportError as error:
            hint = format_source_install_hint('".[features]"')
            raise InputError(
                f"The text attribute {self.table.get_name(column)!r} needs scikit-learn, which is "
                f"not installed. List only other columns in {self.table.columns_key}, or install "
                f"it. {hint}"
            ) from error
        vectorizer = CountVectorizer(preprocessor=_normalize_text, dtype=np.float32)
        if not any(map(vectorizer.build_analyzer(), texts)):
            return Attribute("text", np.empty(0, object), csr_array((self.id_count, 0)))
        matrix = texts_by_id @ csr_array(vectorizer.fit_transform(texts))
        return Attribute("text", vectorizer.get_feature_names_out(), matrix.sorted_indices())

    def read_number(self, column: int) -> Attribute:
        return Attribute.from_numbers(self._read_numbers(column))

    def read_components(self, columns: Sequence[int]) -> Attribute:
        """Return the vectors that have one component in each of `columns`."""
        labels = np.array([str(self.table.get_name(column)) for column in columns], object)
        values = np.empty((self.id_count, len(columns)), np.float32)
        for index, column in enumerate(columns):
            values[:, index] = np.nan_to_num(self._read_numbers(column))
        return Attribute("vector", labels, csr_array(values))

    def read_vectors(self, column: int) -> Attribute:
        """Return the vectors of a column whose cells are lists of numbers."""
        table = self.table
        table.fetch_rows(f"CREATE OR REPLACE TABLE vectors AS {self._select_vectors(column)}")
        lengths = table.fetch_array("len(vector)", "vectors")
        values = table.fetch_array("coalesce(unnest(vector), 'inf'::FLOAT)", "vectors")
        indptr, has_vector = np.append(0, lengths.cumsum()), self._is_used & (lengths > 0)
        is_invalid = np.zeros(len(lengths), bool)
        is_invalid[np.searchsorted(indptr, np.flatnonzero(np.isinf(values)), "right") - 1] = True
        problem = "is not a list of numbers, such as [0.5, -1.2]."
        table.check_cells(column, is_invalid & has_vector, problem)
        dimension = int(np.bincount(lengths[has_vector], minlength=1).argmax())
        problem = f"does not have {dimension:,} numbers, as most vectors do."
        table.check_cells(column, has_vector & (lengths != dimension), problem)
        values = np.nan_to_num(values[np.repeat(has_vector, lengths)], copy=False)
        vectors = values.reshape(has_vector.sum(), dimension)
        first_indices = self._merge_rows(column, vectors, has_vector)
        labels = np.array(list(map(str, range(dimension))), object)
        return Attribute("vector", labels, select_rows(csr_array(vectors), first_indices))

    def read_entries(self) -> Attribute:
        """Return the rows of a sparse matrix, whose table has a row, a column and a value."""
        texts, codes = self.table.factorize_column(1)
        labels, codes = _prune_labels(*encode_ids((texts, codes[self._is_used])))
        values = self._read_finite_numbers(2)[self._is_used].astype(np.float32)
        shape = self.id_count, len(labels)
        matrix = csr_array((values, (self.owners[self._is_used], codes)), shape)
        return Attribute("vector", labels, matrix)

    def _select_vectors(self, column: int) -> str:
        """Return a query for each row's `vector`, with NULL for an element that is not a number."""
        if source := self.table.select_float_lists(column):  # faster than parsing their text
            return f"SELECT coalesce(try_cast(v0 AS FLOAT[]), []) AS vector FROM {source}"
        cell = self.table.load_text(column)
        inner = f"""trim(replace({cell}, '"', ''), '[](){{}} \n')"""
        parts = (
            f"if(contains({cell}, ','), string_split({inner}, ','), "
            f"regexp_split_to_array({inner}, '[\\s;|]+'))"
        )
        markers = ", ".join(f"'{marker}'" for marker in (*_MISSING_MARKERS, "na", "none"))
        return (
            f"SELECT if(lower(coalesce({inner}, '')) IN ({markers}), [], "
            f"try_cast({parts} AS FLOAT[])) AS vector FROM cells"
        )

    def _is_missing(self, text: str) -> bool:
        markers = self.spec.missing_values
        return text.lower() in _MISSING_MARKERS if markers is None else text in ("", *markers)

    def _read_texts(self, column: int) -> tuple[Ids, csr_array]:
        """Return the distinct values of the used rows, and a 0/1 matrix of ids by values."""
        texts, codes = self.table.factorize_column(column)
        texts = ["" if self._is_missing(text) else text for text in texts]
        distinct, codes = _prune_labels(*encode_ids((texts, codes[self._is_used])))
        ones, shape = np.ones(len(codes), np.float32), (self.id_count, len(distinct))
        return distinct, csr_array((ones, (self.owners[self._is_used], codes)), shape).sign()

    def _read_finite_numbers(self, column: int) -> NDArray[np.float64]:
        numbers = read_numbers(self.table, column, self._is_used, self.spec.decimal)
        is_too_large = self._is_used & (np.abs(numbers) > _MAX_NUMBER)
        self.table.check_cells(column, is_too_large, f"exceeds the limit of {_MAX_NUMBER:.1e}.")
        return numbers

    def _read_numbers(self, column: int) -> NDArray[np.float64]:
        """Return the number of each id, or NaN."""
        numbers = self._read_finite_numbers(column)
        has_number = self._is_used & ~np.isnan(numbers)
        numbers = numbers[has_number]
        return np.append(numbers, np.nan)[self._merge_rows(column, numbers[:, None], has_number)]

    def _merge_rows(
        self, column: int, values: NDArray[np.floating], mask: Mask
    ) -> NDArray[np.intp]:
        """Return the index of each id's first row in `values`, or -1. Its others must be equal.

        `values` has a row for each row of the table in `mask`.
        """
        owners, first_indices = self.owners[mask], np.full(self.id_count, -1)
        distinct_owners, indices = np.unique(owners, return_index=True)
        first_indices[distinct_owners] = indices
        if len(indices) < len(owners):
            differs = np.zeros_like(mask)
            differs[mask] = (values != values[first_indices[owners]]).any(axis=1)
            self.table.check_cells(column, differs, _CONFLICT)
        return first_indices


def split_list(text: str, separator: str | bool) -> list[str]:
    """Split a cell: a list as JSON, Python or SQL write it, or else text at `separator`."""
    if not isinstance(separator, str):
        return [text]
    is_list = _LIST_PATTERN.fullmatch(text)
    elements = (
        map(_unquote_element, _ELEMENT_PATTERN.findall(text)) if is_list else text.split(separator)
    )
    return [element.strip(WHITESPACE) for element in elements]


def _unquote_element(element: str) -> str:
    if len(element) < 2 or element[0] != element[-1] or element[0] not in "\"'":
        return element
    with suppress(ValueError):
        return str(json.loads(element))
    return re.sub(r"\\(.)", r"\1", element[1:-1])


def _normalize_category(text: str) -> str:
    """Give one spelling to the values that pandas and spreadsheets write in different ways."""
    if text.lower() in ("true", "false"):
        return text.lower()
    if _INTEGER_AS_FLOAT.fullmatch(text):
        return text.removesuffix(".0")
    return unicodedata.normalize("NFKC", text).translate(_PLAIN_PUNCTUATION)


def _normalize_text(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


def _prune_labels(labels: Ids, codes: NDArray[np.int32]) -> tuple[Ids, NDArray[np.int32]]:
    used_codes, new_codes = np.unique(codes, return_inverse=True)
    return labels[used_codes], new_codes.astype(np.int32)
