"""`Features`, the matrix of encoded attributes that a ranker receives."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.sparse import csr_array, vstack

from rankbench.data.digest import compute_digest
from rankbench.data.features.encoder import FeatureEncoder
from rankbench.data.features.table import (
    Attribute,
    AttributeSource,
    AttributeTable,
    Ids,
    select_rows,
)
from rankbench.errors import InputError
from rankbench.text import format_count


@dataclass(frozen=True, eq=False)
class FeatureSpace:
    """All rows of `source`, encoded on first access by what is learned from `training_ids`."""

    source: AttributeSource
    training_ids: Ids

    @cached_property
    def encoder(self) -> FeatureEncoder:
        return FeatureEncoder.fit_ids(self.source.table, self.training_ids)

    @cached_property
    def matrix(self) -> csr_array:
        return self.encoder.encode_table(self.source.table)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.source, self.training_ids)


@dataclass(frozen=True, eq=False)
class _EncodedSpace(FeatureSpace):
    """Rows that `given_encoder` has already encoded, as the only attribute of `source`."""

    given_encoder: FeatureEncoder

    @cached_property
    def encoder(self) -> FeatureEncoder:
        return self.given_encoder

    @cached_property
    def matrix(self) -> csr_array:
        return self.source.table.attributes[""].matrix

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.source, self.training_ids, self.given_encoder)


@dataclass(frozen=True, eq=False, repr=False)
class Features:
    """The features of users or of items.

    Vocabularies and scales are learned only from the users or items with a training event.

    Attributes
    ----------
    matrix : csr_array of shape (row_count, feature_count)
        float32, read-only, with sorted int32 indices. A category is 1, a text is its tf-idf vector
        of unit length, a number is standardised, and a vector is unchanged. A missing value is 0.
    names : tuple of str
        The name of each column, such as "brand=acme", "title:lamp", "price" or "image[0]".
    slices : dict of slice
        The columns of each attribute.
    ids : object array of shape (row_count,)
    """

    space: FeatureSpace
    ids: Ids

    @staticmethod
    def from_matrix(matrix: Any, ids: Ids, names: Iterable[Any] | None = None) -> Features:
        """Copy a sparse or dense matrix of shape (len(ids), feature_count), without encoding it.

        NaN is a missing value. The default `names` are the column indices.
        """
        try:
            values = csr_array(matrix, dtype=np.float32, copy=True)
        except (TypeError, ValueError) as error:
            raise InputError(f"Expected a matrix of numbers as features: {error}") from error
        if values.ndim != 2 or values.shape[0] != len(ids):
            raise InputError(
                f"The features have shape {values.shape}, but need a row for each of "
                f"{format_count(len(ids), 'id')}."
            )
        if np.isinf(values.data).any():
            raise InputError("The features have a value that is infinite or too large for float32.")
        values.data[np.isnan(values.data)] = 0
        values.sum_duplicates()
        values.eliminate_zeros()
        labels = list(map(str, range(values.shape[1]) if names is None else names))
        if not len(labels) == len(set(labels)) == values.shape[1]:
            raise InputError(f"names must be {values.shape[1]:,} different names, one per column.")
        table = AttributeTable(ids, {"": Attribute("vector", np.array(labels, object), values)})
        return Features(FeatureSpace(AttributeSource(table), ids), ids)

    @staticmethod
    def from_encoded(matrix: csr_array, ids: Ids, encoder: FeatureEncoder) -> Features:
        """Wrap rows in the columns of `encoder`. Of several rows with one id, the last is used."""
        table = AttributeTable(ids, {"": Attribute("vector", np.empty(0, object), matrix)})
        return Features(_EncodedSpace(AttributeSource(table), ids[:0], encoder), ids)

    @staticmethod
    def from_state(state: Mapping[str, Any]) -> Features:
        """Reverse `get_state`."""
        ids, encoder = np.array(state["ids"], object), FeatureEncoder.from_state(state)
        if state["matrix"].shape != (shape := (len(ids), len(encoder.names))):
            raise ValueError(f"the features do not have the shape {shape}")
        return Features.from_encoded(state["matrix"], ids, encoder)

    def get_state(self) -> dict[str, Any]:
        """Return the rows and their encoder, as arrays and JSON values by name."""
        return {"ids": self.ids.tolist(), "matrix": self.matrix, **self.space.encoder.get_state()}

    @property
    def is_encoded(self) -> bool:
        """Whether the matrix or the names of any rows of the same space have been read."""
        return isinstance(self.space, _EncodedSpace) or "encoder" in vars(self.space)

    @cached_property
    def matrix(self) -> csr_array:
        matrix = select_rows(self.space.matrix, self.space.source.table.find_rows(self.ids))
        matrix.indices, matrix.indptr = (
            array.astype(np.int32, copy=False) for array in (matrix.indices, matrix.indptr)
        )
        for array in (matrix.data, matrix.indices, matrix.indptr):
            array.flags.writeable = False
        return matrix

    @property
    def names(self) -> tuple[str, ...]:
        return self.space.encoder.names

    @property
    def slices(self) -> dict[str, slice]:
        return self.space.encoder.slices

    def select_ids(self, ids: Ids) -> Features:
        """Return the features of `ids`, in the same columns. An unknown id has an empty row."""
        return Features(self.space, ids)

    def append_rows(self, other: Features) -> Features:
        """Add rows with the same columns. They replace the values of an id that both have."""
        matrix = vstack([self.matrix, other.matrix], format="csr")
        return Features.from_encoded(matrix, np.append(self.ids, other.ids), self.space.encoder)

    def remove_identifying_data(self) -> Features:
        """Return no rows, and omit each category or word that could identify a single row."""
        is_unique = np.bincount(self.matrix.indices, minlength=len(self.names)) == 1
        encoder = self.space.encoder.hide_labels(is_unique)
        return Features.from_encoded(self.matrix[:0], self.ids[:0], encoder)

    def compute_digest(self) -> str:
        """Return a hash of all that determines `matrix`, without reading a named data set's."""
        return compute_digest(self.space.source.digest, self.space.training_ids, self.ids)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.space, self.ids)

    def __repr__(self) -> str:
        return f"Features({len(self.ids):,} rows, {len(self.names):,} columns)"
