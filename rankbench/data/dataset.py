"""A data set that is ready to split, and its k-core filter."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from rankbench.data.digest import compute_digest
from rankbench.data.events import TEST, Events, Mask, Pairs, compute_indptr, find_indices
from rankbench.data.features.table import AttributeSource, DeferredSource
from rankbench.errors import InputError
from rankbench.text import format_count

CoreThresholds = tuple[int, int]
"""`min_user_items` and `min_item_users`."""

_VECTORISED_ROUNDS = 16


@dataclass(frozen=True, eq=False)
class Dataset:
    """The events of one data source after filtering, with what reports state about them."""

    name: str
    events: Events
    """The k-core of the whole data, sorted by pair. Every occurrence of a pair is kept."""
    notes: tuple[str, ...] = ()
    """Sentences that count the rows that were dropped or merged."""
    synthetic: bool = False
    citation: str = ""
    terms: str = ""
    missing_times_reason: str = "The data has no times."
    """The explanation in the error of a temporal split, if `events.times` is None."""
    rejected: Events | None = None
    """The dropped rows with negative feedback, unsorted and with their own ids. In no digest."""
    unfiltered: Dataset | None = None
    """The data before any k-core and returns, if it has times. A time split applies them itself."""
    core_thresholds: tuple[CoreThresholds, ...] = ()
    """The k-core filters that were applied, in order."""
    dropped: Events | None = None
    """The events of the users whom a k-core removed, with their own ids. In no digest."""
    dropped_item_events: Events | None = None
    """The events of the items that a k-core removed, likewise."""
    settings: dict[str, Any] = field(default_factory=dict)
    """The settings of the `data` section by which further files of this kind are read."""
    item_attributes: AttributeSource | None = None
    user_attributes: AttributeSource | None = None

    @cached_property
    def pairs(self) -> Pairs:
        """The distinct pairs of all parts."""
        return self.events.merge_pairs()

    @cached_property
    def digest(self) -> str:
        """A hash of the events and of the user's attributes, whatever the files' row order is."""
        events = self.events
        digests = [self.pairs.digest()]
        if not events.is_first_of_pair.all():
            digests.append(compute_digest(events.is_first_of_pair, events.weights, events.times))
        for name in ("positions", "is_target"):
            if (column := getattr(events, name)) is not None:
                digests.append(compute_digest(name, column))
        for name in ("item_attributes", "user_attributes"):
            if (source := getattr(self, name)) and not isinstance(source, DeferredSource):
                digests.append(compute_digest(name, source.digest))
        return compute_digest(*digests, events.parts)

    def list_ids(self, role: str) -> tuple[NDArray[np.object_], list[NDArray[np.object_]]]:
        """Return the ids of the "user" or "item" `role`, and those in the filtered rows."""
        others = self.unfiltered and self.unfiltered.events, self.dropped, self.rejected
        ids, *other_ids = (getattr(x, f"{role}_ids") for x in (self.events, *filter(None, others)))
        return ids, other_ids

    def with_attributes(
        self, items: AttributeSource | None, users: AttributeSource | None
    ) -> Dataset:
        """Replace the attributes of the items and of the users, and their notes."""
        old, new = (
            [note for source in sources if source for note in source.notes]
            for sources in ((self.item_attributes, self.user_attributes), (items, users))
        )
        return replace(
            self,
            item_attributes=items,
            user_attributes=users,
            notes=(*(note for note in self.notes if note not in old), *new),
            unfiltered=self.unfiltered and self.unfiltered.with_attributes(items, users),
        )

    def without_returned(self) -> Dataset:
        """Drop the purchases that were returned. Raises if nothing else remains.

        A time split still reads them from `unfiltered`, because a return after a cut must not
        change the events before it.
        """
        events = self.events
        if events.return_times is None:
            return self
        is_kept = np.isinf(events.return_times)
        if not is_kept.any():
            raise InputError(f"{self.name}: every purchase was returned, so no rows are left.")
        kept, notes = events.drop_returned(is_kept), self.notes
        if count := len(events.join_pieces()) - len(kept):
            notes += (f"Dropped {format_count(count, 'returned purchase')}.",)
        supports_time_split = events.times is not None and events.parts is None
        return replace(
            self,
            events=kept.remove_unused_ids(),
            notes=notes,
            unfiltered=self.without_extras() if supports_time_split else None,
        )

    def with_core(self, min_user_items: int, min_item_users: int) -> Dataset:
        """Return the k-core, with a note that counts what it drops. Raises if it is empty."""
        thresholds = min_user_items, min_item_users
        if thresholds == (1, 1):
            return self
        core = _require_core(self.events, thresholds, "").remove_unused_ids()
        supports_time_split = core.times is not None and core.parts is None
        events = self.events

        def append_dropped(earlier: Events | None, is_dropped: Mask) -> Events | None:
            dropped = events.select_rows(is_dropped).remove_unused_ids()
            return (earlier.concatenate(dropped) if earlier else dropped) or None

        is_dropped_user = (find_indices(events.user_ids, core.user_ids) < 0)[events.users]
        is_dropped_item = (find_indices(events.item_ids, core.item_ids) < 0)[events.items]
        return replace(
            self,
            events=core,
            dropped=append_dropped(self.dropped, is_dropped_user),
            dropped_item_events=append_dropped(self.dropped_item_events, is_dropped_item),
            notes=(*self.notes, *_describe_dropped(self.events, core, thresholds, "")),
            unfiltered=self.without_core().without_extras() if supports_time_split else None,
            core_thresholds=(*self.core_thresholds, thresholds),
        )

    def without_core(self) -> Dataset:
        """Return the data before any k-core filter and returns, which is what a time split cuts."""
        return self.unfiltered or self

    def without_extras(self) -> Dataset:
        """Return a copy without the cached properties and the events that no split reads."""
        return replace(self, rejected=None, dropped=None, dropped_item_events=None)

    def build_rejected_matrix(self, target: Pairs) -> csr_array:
        """Return the pairs that users rated low, rejected or returned.

        Parameters
        ----------
        target
            Defines the rows and columns. Pairs are matched by id, and other ids are ignored.

        Returns
        -------
        csr_array of the shape of `target.matrix`
            float32 ones, with sorted int32 indices.
        """
        if not self.rejected:
            return csr_array(target.matrix.shape, dtype=np.float32)
        aligned = self.rejected.align_ids(target.user_ids, target.item_ids)
        return aligned.sort_by_pair().merge_pairs().matrix


def compute_k_core(events: Events, min_user_items: int, min_item_users: int) -> Events:
    """Return the largest subset of sorted `events` that meets both thresholds. It may be empty.

    The events of a given test file count towards neither, so they cannot affect the training rows.
    """
    return _select_core(events, min_user_items, min_item_users).remove_unused_ids()


def find_training_core(
    train: Events, filters: Sequence[CoreThresholds], cut_name: str
) -> tuple[Mask, Mask, list[str]]:
    """Return masks of the users and of the items that `filters` keep in `train`, and notes.

    `train` holds the events before a cut in time, which the notes and errors call `cut_name`.
    """
    scope, notes = f" before the {cut_name} cut", []
    for thresholds in filters:
        core = _require_core(train, thresholds, scope)
        notes += _describe_dropped(
            train.remove_unused_ids(), core.remove_unused_ids(), thresholds, scope
        )
        train = core
    users = np.bincount(train.users, minlength=len(train.user_ids)) > 0
    items = np.bincount(train.items, minlength=len(train.item_ids)) > 0
    return users, items, notes


def _select_core(events: Events, min_user_items: int, min_item_users: int) -> Events:
    """Return the events of the k-core, without renumbering them."""
    is_counted = events.is_first_of_pair
    if events.parts is not None:
        is_counted = is_counted & (events.parts != TEST)
    users, items = events.users[is_counted], events.items[is_counted]
    # Each round reads every pair. Real data needs few rounds, but a chain needs one for each pair.
    for _ in range(_VECTORISED_ROUNDS):
        user_surplus = _compute_surplus(users, len(events.user_ids), min_user_items)
        item_surplus = _compute_surplus(items, len(events.item_ids), min_item_users)
        kept_users, kept_items = user_surplus >= 0, item_surplus >= 0
        is_kept = kept_users[users] & kept_items[items]
        if is_kept.all():
            break
        last_pairs = users, items
        users, items = users[is_kept], items[is_kept]
    else:
        kept_users, kept_items = _peel_nodes(*last_pairs, user_surplus, item_surplus)
    return events.select_rows(kept_users[events.users] & kept_items[events.items])


def _compute_surplus(nodes: NDArray[np.int32], node_count: int, minimum: int) -> NDArray[np.intp]:
    """Return the degree of each user or item minus `minimum`. A minimum of 1 removes no node."""
    return np.bincount(nodes, minlength=node_count) - (min(minimum, 2**31) if minimum > 1 else 0)


def _peel_nodes(
    users: NDArray[np.int32],
    items: NDArray[np.int32],
    user_surplus: NDArray[np.intp],
    item_surplus: NDArray[np.intp],
) -> tuple[Mask, Mask]:
    """Remove users and items one at a time, visiting each pair at most twice.

    Returns masks of the users and of the items that remain.
    """
    shape = len(user_surplus), len(item_surplus)
    by_user = csr_array((np.ones(len(items), bool), items, compute_indptr(users, shape[0])), shape)
    graphs = by_user, by_user.tocsc()
    surpluses = user_surplus.tolist(), item_surplus.tolist()
    stack = [(axis, node) for axis in (0, 1) for node, n in enumerate(surpluses[axis]) if n < 0]
    while stack:
        axis, node = stack.pop()
        graph, surplus = graphs[axis], surpluses[1 - axis]
        for neighbour in graph.indices[graph.indptr[node] : graph.indptr[node + 1]].tolist():
            surplus[neighbour] -= 1
            if surplus[neighbour] == -1:
                stack.append((1 - axis, neighbour))
    return np.array(surpluses[0]) >= 0, np.array(surpluses[1]) >= 0


def _require_core(events: Events, thresholds: CoreThresholds, scope: str) -> Events:
    """Return the events of the k-core, or raise an error that names the setting to lower."""
    if len(core := _select_core(events, *thresholds)):
        return core
    settings = _get_active_settings(thresholds)
    causes = [name for name, single in settings.items() if not len(_select_core(events, *single))]
    matrix = events.merge_pairs().matrix
    raise InputError(
        f"No rows{scope} are left after {' and '.join(causes or settings)}"
        f"{'' if causes else ', applied in turn until both hold'}. Before filtering, a user has at "
        f"most {format_count(matrix.sum(axis=1).max(), 'item')} and an item at most "
        f"{format_count(matrix.sum(axis=0).max(), 'user')}. Lower the minimum."
    )


def _describe_dropped(
    events: Events, core: Events, thresholds: CoreThresholds, scope: str
) -> list[str]:
    if len(core) == len(events):
        return []
    return [
        f"Dropped {format_count(len(events.user_ids) - len(core.user_ids), 'user')}, "
        f"{format_count(len(events.item_ids) - len(core.item_ids), 'item')} and "
        f"{format_count(len(events) - len(core), 'row')}{scope} "
        f"for {' and '.join(_get_active_settings(thresholds))}."
    ]


def _get_active_settings(thresholds: CoreThresholds) -> dict[str, CoreThresholds]:
    """Map the text of each setting above 1 to the thresholds with only that setting."""
    settings = {
        f"min_user_items: {thresholds[0]}": (thresholds[0], 1),
        f"min_item_users: {thresholds[1]}": (1, thresholds[1]),
    }
    return {name: single for name, single in settings.items() if single != (1, 1)}
