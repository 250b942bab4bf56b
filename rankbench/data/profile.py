"""Profile the data for `rankbench init`, and choose its filters and its protocol."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rankbench.data.dataset import Dataset, compute_k_core
from rankbench.data.events import Events, Mask
from rankbench.data.load import apply_core_filter, build_dataset
from rankbench.data.questions import Answer, Question, apply_settings, list_questions
from rankbench.data.readers.columns import assign_roles
from rankbench.data.readers.header import match_columns
from rankbench.data.readers.inspection import (
    REJECTION_PATTERN,
    ColumnInfo,
    describe_columns,
    find_quantity_columns,
)
from rankbench.data.readers.row_filter import RowFilter
from rankbench.data.readers.rows import get_role_columns, read_events
from rankbench.data.readers.sources import open_files
from rankbench.data.readers.table import InputTable
from rankbench.data.readers.values import Numbers, read_numbers, read_signs
from rankbench.data.splits import split_dataset
from rankbench.data.time_split import find_windows
from rankbench.errors import InputError
from rankbench.spec.data import DataSpec
from rankbench.spec.paths import describe_paths
from rankbench.spec.split import SplitSpec

_CORE_THRESHOLDS = (1, 2, 3, 5, 10)
_MAX_CHOSEN_THRESHOLD = 5
_MIN_RETAINED_FRACTION = 0.7
_MIN_EVALUATED_USERS = 30
_DAY_SECONDS = 86_400
_MIN_DAYS_FOR_DURATION = 180
_MIN_REBUY_FRACTION = 0.1
"""From this fraction of rebuys, the protocol allows repeated items."""


class CoreSize(NamedTuple):
    """The size of the k-core with k = `threshold`."""

    threshold: int
    user_count: int
    item_count: int
    pair_count: int


class ProtocolChoice(NamedTuple):
    """A split and a k-core, with their effect on the data."""

    split: SplitSpec
    repeat_items: str
    spec: DataSpec
    """The given settings, with the chosen filters and k-core."""
    cores: tuple[CoreSize, ...]
    """With `method: time`, these are computed from the rows before the cut."""
    evaluated_user_count: int
    omitted_user_count: int


@dataclass(frozen=True)
class DataProfile:
    """The content of the data, and the settings chosen for it."""

    columns: list[ColumnInfo]
    roles: dict[str, str | int]
    """The name or position of each role's column."""
    decisions: list[tuple[Question, Answer]]
    event_counts: dict[str, int]
    """The row count of each event type, the most frequent first."""
    row_count: int
    dataset: Dataset
    """The data before the k-core filter."""
    rebuy_fraction: float
    """The fraction of events that repeat a pair at least a day after its first event."""
    protocol: ProtocolChoice

    @property
    def has_ambiguous_times(self) -> bool:
        return self.protocol.split.method == "time" and self.dataset.events.times is None

    @property
    def repeat_fraction(self) -> float:
        return 1 - len(self.dataset.pairs) / len(self.dataset.events)


class _OpenData(NamedTuple):
    table: InputTable
    roles: dict[str, int]
    mask: Mask
    """The rows that have a user and an item."""
    event_counts: dict[str, int]


def profile_data(spec: DataSpec, ask: Callable[[Question], Answer]) -> DataProfile:
    """Read `spec.path`, and choose the settings that `spec` leaves open.

    `ask` answers the question about each unused column that could change the meaning.
    """
    with _open_data(spec) as data:
        columns = describe_columns(data.table, data.roles)
        questions = list_questions(columns, list(data.event_counts), spec)
        decisions = [(question, ask(question)) for question in questions]
        answered = spec
        for _, answer in decisions:
            answered = apply_settings(answered, answer.settings)
        if answered.columns == spec.columns:
            return _build_profile(data, answered, decisions)
    with _open_data(answered) as data:  # the roles of an open table cannot change
        return _build_profile(data, answered, decisions)


@contextmanager
def _open_data(spec: DataSpec) -> Iterator[_OpenData]:
    assert spec.path is not None
    with open_files(spec.path, spec, get_role_columns(spec)) as table:
        roles = assign_roles(table, get_role_columns(spec), spec.item_separator)
        event_columns = [c for c in match_columns(table.names, "event") if c not in roles.values()]
        rows = RowFilter(table, table.load_columns([*roles.values(), *event_columns[:1]]))
        rows.read_ids(roles, spec.missing_ids)
        event_counts = _count_values(table, event_columns[0]) if event_columns else {}
        yield _OpenData(table, roles, rows.mask, event_counts)


def _build_profile(
    data: _OpenData, spec: DataSpec, decisions: list[tuple[Question, Answer]]
) -> DataProfile:
    assert spec.path is not None
    name, spec = describe_paths(spec.path), _choose_filters(data, spec)
    result = read_events(data.table, spec, data.roles)
    dataset = build_dataset(name, result, _set_core_threshold(spec, 1))
    rebuy_fraction = _measure_rebuys(dataset.events)
    repeat_items = "allow" if rebuy_fraction >= _MIN_REBUY_FRACTION else "exclude"
    return DataProfile(
        describe_columns(data.table, data.roles),
        result.columns,
        decisions,
        data.event_counts,
        result.row_count,
        dataset,
        rebuy_fraction,
        _choose_protocol(dataset, spec, repeat_items, "time" in result.columns),
    )


def _count_values(table: InputTable, column: int) -> dict[str, int]:
    texts, codes = table.factorize_column(column)
    counts: Counter[str] = Counter()
    for text, count in sorted(zip(texts, np.bincount(codes).tolist(), strict=True)):
        counts[text] += count
    return dict((+counts).most_common())


def _choose_filters(data: _OpenData, spec: DataSpec) -> DataSpec:
    """Add the settings that remove negative feedback and rows without a time."""
    table, roles, mask, event_counts = data
    conditions: dict[int, dict[str, Any]] = {}
    settings: dict[str, Any] = {}
    if "weight" in roles and not spec.returns:
        signs = read_signs(table, roles["weight"])[mask]
        if roles["weight"] in find_quantity_columns(table) and (signs < 0).any():
            settings["returns"] = "net"
        elif (signs <= 0).any():
            conditions[roles["weight"]] = {"above": 0}
    if not spec.events and (rejections := list(filter(REJECTION_PATTERN.search, event_counts))):
        conditions[match_columns(table.names, "event")[0]] = {"exclude": rejections}
        settings["returns"] = spec.returns or "net"
    if "time" in roles and 0 < np.isnan(table.cast_numbers(roles["time"]))[mask].mean() < 1:
        conditions[roles["time"]] = {"exclude": ""}
    if "rating" in roles and spec.min_rating is None:
        ratings = read_numbers(table, roles["rating"], mask, spec.decimal)
        settings["min_rating"] = _choose_rating_threshold(ratings[mask])
    where = {str(table.get_name(column)): rule for column, rule in conditions.items()}
    settings["where"] = {name: rule for name, rule in where.items() if name not in spec.where}
    return apply_settings(spec, settings)


def _choose_rating_threshold(ratings: Numbers) -> float | None:
    """Return the lowest positive feedback: 4 out of 5, or the median if that is lower."""
    ratings = ratings[np.isfinite(ratings)]
    positive = ratings[ratings > 0]
    if not len(positive) or ratings.min() == ratings.max():
        return None
    is_scale = positive.max() <= 100  # larger values are counts or prices
    bound = min(0.75 * positive.max(), np.median(positive)) if is_scale else 0
    return float(positive[positive >= bound].min())


def _measure_rebuys(events: Events) -> float:
    """Return `DataProfile.rebuy_fraction`. Repeats within an order or a visit do not count."""
    if events.times is None:
        return 0
    is_first = events.is_first_of_pair
    first_times = events.times[is_first][is_first.cumsum() - 1]
    return float(np.mean(events.times - first_times >= _DAY_SECONDS))


def _choose_protocol(
    dataset: Dataset, spec: DataSpec, repeat_items: str, has_time_column: bool
) -> ProtocolChoice:
    """Prefer `time` if it evaluates enough users, and else the method that evaluates more."""

    def assess_protocol(**split: Any) -> ProtocolChoice:
        return _assess_split(dataset, spec, SplitSpec.model_validate(split), repeat_items)

    if (times := dataset.events.times) is None:
        # With ambiguous times, `method: time` makes the run ask for data.time_format.
        untimed_method = "leave-last-out" if spec.order else "random"
        return assess_protocol(method="time" if has_time_column else untimed_method)
    min_user_count = min(_MIN_EVALUATED_USERS, len(dataset.events.user_ids) / 4)
    by_time = assess_protocol(method="time")
    if np.ptp(times) >= _MIN_DAYS_FOR_DURATION * _DAY_SECONDS:
        by_duration = assess_protocol(method="time", test="30d")
        if by_duration.evaluated_user_count >= max(
            _MIN_EVALUATED_USERS, by_time.evaluated_user_count / 2
        ):
            return by_duration
    if by_time.evaluated_user_count >= min_user_count:
        return by_time
    by_user = assess_protocol(method="leave-last-out")
    return max(by_time, by_user, key=lambda choice: choice.evaluated_user_count)


def _assess_split(
    dataset: Dataset, spec: DataSpec, split: SplitSpec, repeat_items: str
) -> ProtocolChoice:
    """Choose the k-core for a split, unless `spec` has one, and count the evaluated users."""
    events, user_counts = dataset.events, (0, 0)
    if split.method == "time" and events.times is not None:
        with suppress(InputError):  # all times are equal
            events = _select_before_cut(dataset.without_core().events, split)
    cores = tuple(_measure_core(events, threshold) for threshold in _CORE_THRESHOLDS)
    if spec.min_user_items == spec.min_item_users == 1:
        min_pair_count = _MIN_RETAINED_FRACTION * cores[0].pair_count
        thresholds = (core.threshold for core in cores if core.pair_count >= min_pair_count)
        spec = _set_core_threshold(spec, min(max(thresholds), _MAX_CHOSEN_THRESHOLD))
    filtered = apply_core_filter(dataset, spec)
    with suppress(InputError):
        first = split_dataset(filtered, split, validate=False, repeat_items=repeat_items)[0]
        user_counts = len(first.final.users), sum(first.omitted_users.values())
    return ProtocolChoice(split, repeat_items, spec, cores, *user_counts)


def _select_before_cut(events: Events, split: SplitSpec) -> Events:
    """Return the training events of a time split. A return after the cut does not affect them."""
    times = events.join_pieces().times
    assert times is not None
    assert events.times is not None
    cut = find_windows(times, split.test or 0, None, 1)[0].test_start
    events = events.select_rows(events.times < cut)
    return (
        events if events.return_times is None else events.drop_returned(events.return_times >= cut)
    )


def _measure_core(events: Events, threshold: int) -> CoreSize:
    core = compute_k_core(events, threshold, threshold)
    pair_count = int(core.is_first_of_pair.sum())
    return CoreSize(threshold, len(core.user_ids), len(core.item_ids), pair_count)


def _set_core_threshold(spec: DataSpec, threshold: int) -> DataSpec:
    return spec.model_copy(update={"min_user_items": threshold, "min_item_users": threshold})
