"""`Interactions`, the data type of the API and of rankers, and its conversions."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array, csr_matrix

from rankbench.data.dataset import Dataset
from rankbench.data.event_restoration import restore_events, select_restorable_events
from rankbench.data.events import Events, Pairs, UserEvents
from rankbench.data.features.features import Features, FeatureSpace
from rankbench.errors import InputError, RankerError
from rankbench.text import format_count

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False, repr=False)
class Interactions(Pairs):
    """Distinct user-item pairs, with the events behind them. Every array is read-only.

    The parts of a holdout share their numbering, so some rows and columns may be empty.

    Attributes
    ----------
    matrix : csr_array of shape (user_count, item_count)
        float32 ones, with sorted int32 indices.
    user_ids, item_ids : object arrays of shape (user_count,) and (item_count,)
        The id of each row and of each column, as text.
    weights : float32 array of shape (pair_count,)
        The summed weight of each pair's events, in the order of `matrix.indices`.
    times : float64 array of shape (pair_count,), or None
        The time of each pair's first event, in seconds since 1970 and in the same order.
    item_features, user_features : Features or None
        A row for each column of `matrix`, and for each row.
    """

    origin: Dataset | None = None
    """The source of `load` or `from_frame`, with its notes, filters and rejected pairs."""
    repeats: Events | None = None
    """Sorted events: at least those of repeated pairs, and all if they have an order or targets."""
    item_features: Features | None = None
    user_features: Features | None = None

    @staticmethod
    def from_frame(frame: Any, **options: Any) -> Interactions:
        """Read a pandas or Polars frame by the same rules as a file.

        Parameters
        ----------
        frame
            One row for each event.
        **options
            Settings of a spec's `data` section, such as `min_rating`. Name a column directly, as
            in `user="customer"`, or under `columns`.
        """
        from rankbench.data.load import load_frame  # deferred, because it imports DuckDB

        return Interactions.from_dataset(load_frame(frame, options))

    @staticmethod
    def from_matrix(
        matrix: Any, user_ids: Iterable[Any] | None = None, item_ids: Iterable[Any] | None = None
    ) -> Interactions:
        """Copy a matrix of counts.

        Parameters
        ----------
        matrix : sparse or dense matrix of shape (user_count, item_count)
            Non-negative counts, which become the weights. 0 means no interaction.
        user_ids, item_ids
            Distinct ids, which are converted to text. Default: the row and column indices.
        """
        counts = _convert_to_counts(matrix)
        pattern = counts.indices.astype(np.int32), counts.indptr.astype(np.int32)
        return Interactions(
            csr_array((np.ones(counts.nnz, np.float32), *pattern), counts.shape),
            _convert_ids(user_ids, counts.shape[0], "user_ids"),
            _convert_ids(item_ids, counts.shape[1], "item_ids"),
            counts.data,
        )

    @staticmethod
    def from_events(events: Events) -> Interactions:
        """Merge sorted events into pairs, and keep the events that the pairs do not imply."""
        repeats = select_restorable_events(events) or None
        return Interactions(**vars(events.merge_pairs()), repeats=repeats)

    @staticmethod
    def from_dataset(dataset: Dataset) -> Interactions:
        """Return all pairs of `dataset`, with a reference to it for `to_dataset`."""
        # `replace` omits the cached pairs, which would be pickled twice.
        pairs = Interactions(**vars(dataset.pairs), origin=replace(dataset), repeats=dataset.events)
        return attach_features(pairs, dataset)

    @cached_property
    def events(self) -> UserEvents:
        """Every event, including repeats, sorted by user and time. Computed on first access.

        A pair that was built by hand, or whose weight or time was edited, has exactly one event.
        """
        _check_shapes(self)
        return restore_events(_convert_to_events(self), self.repeats).group_by_user()

    @property
    def has_order(self) -> bool:
        """Whether `events` is in chronological order, from times or from `order: file`."""
        return self.times is not None or getattr(self.repeats, "positions", None) is not None

    def require_order(self) -> None:
        """Check that `events` is in chronological order. A sequence model calls this in `fit`.

        Raises
        ------
        RankerError
            If the data has neither times nor `order: file`.
        """
        if not self.has_order:
            raise RankerError(
                "The ranker needs the order of each user's events, but the data has no times. "
                "Name a time column in data.columns or, if the rows are in chronological order, "
                "set data.order: file."
            )

    def with_item_features(self, source: Any, **options: Any) -> Interactions:
        """Return a copy with other `item_features`, which splits and runs also use.

        Parameters
        ----------
        source : path, data frame, matrix of shape (item_count, feature_count), or None
            A matrix is used as it is, and its rows are in the order of `item_ids`.
        **options
            For a path or a frame, the keys of a spec's `item_features`, such as `categorical`. For
            a matrix, the `names` of its columns, and the `ids` of its rows if they differ.
        """
        return self._replace_features("item", source, options)

    def with_user_features(self, source: Any, **options: Any) -> Interactions:
        """Return a copy with other `user_features`. The arguments are as for items."""
        return self._replace_features("user", source, options)

    def _replace_features(self, role: str, source: Any, options: dict[str, Any]) -> Interactions:
        from rankbench.data.features.load import load_given_attributes  # imports DuckDB

        ids, features = getattr(self, f"{role}_ids"), None
        if source is not None:
            others = self.origin.list_ids(role)[1] if self.origin else []
            attributes = load_given_attributes(source, options, role, ids, others)
            counts = self.users_per_item if role == "item" else self.items_per_user
            features = Features(FeatureSpace(attributes, ids[counts > 0]), ids)
        changes: dict[str, Any] = {f"{role}_features": features}
        return replace(self, **changes)

    def build_seen_matrix(self) -> csr_array:
        """Return the pairs with a target event, which are those that the repeat rule excludes."""
        if self.repeats is None or self.repeats.is_target is None:
            return self.matrix
        events = restore_events(_convert_to_events(self), self.repeats)
        return events.select_targets().merge_pairs().matrix

    def to_frame(self) -> pd.DataFrame:
        """Return one row for each of `events`, which `from_frame` reads back. Requires pandas.

        The columns are `user`, `item`, `weight` and, if there are times, `time` in seconds.
        """
        import pandas as pd

        return pd.DataFrame(build_event_columns(self))

    def to_dataset(self, name: str = "data") -> Dataset:
        """Return the data set to split: `origin`, unless the other fields were edited."""
        _check_fields(self)
        items, users = (
            one.space.source if one else None for one in (self.item_features, self.user_features)
        )
        return self._build_dataset(name).with_attributes(items, users)

    def _build_dataset(self, name: str) -> Dataset:
        origin = self.origin
        # `dataclasses.replace` copies `origin` to Interactions with other pairs.
        if origin and self.matrix.data.all() and self.digest() == origin.pairs.digest():
            return replace(origin, name=name)
        events = _convert_to_events(self)
        if not origin:
            return Dataset(name, restore_events(events, self.repeats))
        return replace(
            origin,
            name=name,
            events=restore_events(events, origin.events, with_parts=True),
            notes=(),
            missing_times_reason=Dataset.missing_times_reason,
            unfiltered=None,
        )

    def __repr__(self) -> str:
        user_count, item_count = self.matrix.shape
        return f"Interactions({user_count:,} users, {item_count:,} items, {len(self):,} pairs)"


def build_event_columns(interactions: Interactions) -> dict[str, Any]:
    """Return the columns of `Interactions.to_frame` as arrays."""
    events = interactions.events
    columns = {
        "user": np.asarray(interactions.user_ids, object)[events.users],
        "item": np.asarray(interactions.item_ids, object)[events.items],
        "weight": events.weights,
    }
    return columns if events.times is None else columns | {"time": events.times}


def attach_features(train: Interactions, dataset: Dataset) -> Interactions:
    """Return `train` with the attributes of `dataset`, encoded by the rows that have an event."""
    items, users = dataset.item_attributes, dataset.user_attributes
    if items:
        space = FeatureSpace(items, train.item_ids[train.users_per_item > 0])
        train = replace(train, item_features=Features(space, train.item_ids))
    if users:
        space = FeatureSpace(users, train.user_ids[train.items_per_user > 0])
        train = replace(train, user_features=Features(space, train.user_ids))
    return train


def share_features(train: Interactions, other: Interactions) -> Interactions:
    """Return `other` with the features of its own ids, in the columns of those of `train`."""
    items, users = train.item_features, train.user_features
    return replace(
        other,
        item_features=items and items.select_ids(other.item_ids),
        user_features=users and users.select_ids(other.user_ids),
    )


def normalize_interactions[T: Interactions](interactions: T) -> T:
    """Convert the matrix to the form that rankers assume: float32 ones, sorted int32 indices.

    Many rankers read only the indices, so they would train on an entry that was set to 0.
    """
    _check_fields(interactions)
    matrix = interactions.matrix
    if (
        isinstance(matrix, csr_array)
        and (matrix.dtype, matrix.indices.dtype) == (np.float32, np.int32)
        and matrix.has_canonical_format
        and (matrix.data == 1).all()
    ):
        return interactions
    pairs = _convert_to_events(interactions).merge_pairs()
    return replace(interactions, matrix=pairs.matrix, weights=pairs.weights, times=pairs.times)


def _convert_to_counts(matrix: Any) -> csr_array:
    try:
        counts = csr_array(matrix, dtype=np.float32, copy=True)
    except (TypeError, ValueError) as error:
        raise InputError(f"Expected a users x items matrix of numbers: {error}") from error
    if counts.ndim != 2:
        raise InputError(f"Expected a users x items matrix, not shape {counts.shape}.")
    counts.sum_duplicates()
    counts.eliminate_zeros()
    if not counts.nnz:
        raise InputError("The matrix has no entry above 0.")
    if (is_invalid := ~np.isfinite(counts.data) | (counts.data < 0)).any():
        row, column = (int(axis[is_invalid.argmax()]) for axis in counts.tocoo().coords)
        raise InputError(
            f"The matrix has {counts.data[is_invalid][0]:g} at [{row}, {column}], but counts must "
            "be finite and non-negative. Set the entries that are not interactions to 0."
        )
    return counts


def _convert_ids(values: Iterable[Any] | None, count: int, name: str) -> NDArray[np.object_]:
    ids = [str(value) for value in (range(count) if values is None else values)]
    if len(ids) != count or len(set(ids)) != count:
        raise InputError(
            f"{name} must be {count:,} different ids, to match the matrix. "
            f"It has {len(ids):,}, of which {len(set(ids)):,} are different."
        )
    return np.array(ids, object)


def _check_fields(pairs: Pairs) -> None:
    _check_shapes(pairs)
    if not pairs.matrix.data.any():
        raise InputError("Interactions.matrix has no entry other than 0.")


def _check_shapes(pairs: Pairs) -> None:
    """Raise unless the ids, weights and times have the lengths that the matrix implies."""
    matrix = pairs.matrix
    if not isinstance(matrix, csr_array | csr_matrix):
        raise InputError(f"Interactions.matrix must be a csr_array, not {type(matrix).__name__}.")
    lengths = {
        "user_ids": (matrix.shape[0], "row"),
        "item_ids": (matrix.shape[1], "column"),
        "weights": (matrix.nnz, "stored value"),
        "times": (matrix.nnz, "stored value"),
    }
    for name, (length, noun) in lengths.items():
        if (values := getattr(pairs, name)) is not None and np.shape(values) != (length,):
            raise InputError(
                f"Interactions.{name} has shape {np.shape(values)}, but matrix has "
                f"{format_count(length, noun)}. Replace both together, or use "
                "Interactions.from_matrix."
            )


def _convert_to_events(pairs: Pairs) -> Events:
    """Return one event for each nonzero entry of the matrix, sorted by pair."""
    return Events.from_pairs(pairs).select_rows(pairs.matrix.data != 0).sort_by_pair()
