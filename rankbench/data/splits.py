"""Split a data set into holdouts according to a protocol."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from threading import Lock
from typing import Any, overload

import numpy as np

from rankbench.data.dataset import Dataset
from rankbench.data.events import (
    PART_NAMES,
    TEST,
    TEST_HISTORY,
    TRAIN,
    VALIDATION,
    Events,
    Mask,
    PartLabels,
)
from rankbench.data.holdout import Holdout, Partition, Split, sample_candidates
from rankbench.data.holdout_builder import HoldoutBuilder
from rankbench.data.split_methods import (
    PerUserSelector,
    assign_folds,
    hold_out_items,
    hold_out_users,
    label_next_items,
    select_fold,
)
from rankbench.data.split_notes import count_omitted_users, count_tied_targets, describe_split
from rankbench.data.time_split import Window, cut_dataset, find_windows
from rankbench.errors import InputError
from rankbench.spec.experiment import Experiment
from rankbench.spec.section import NestedValueError, format_key_path
from rankbench.spec.split import (
    DEFAULT_HISTORY,
    HELD_OUT_METHODS,
    TEMPORAL_METHODS,
    SplitSize,
    SplitSpec,
)
from rankbench.text import format_count

_SELECTION_STREAM, _CANDIDATE_STREAM = range(2)
_CACHE_SIZE = 2


def split_dataset(
    dataset: Dataset,
    spec: SplitSpec,
    *,
    validate: bool,
    refit: bool = True,
    repeat_items: str = "exclude",
    candidates: int | None = None,
    validation_in_history: bool = False,
) -> Sequence[Split]:
    """Return one `Split` for each repeat, fold and window, computed on demand.

    The first is computed at once, so that this call raises the errors in the settings.

    Parameters
    ----------
    validate
        Whether to build `Split.tuning`, which is None otherwise.
    refit, repeat_items, candidates, validation_in_history
        The top-level keys of a spec with these names.
    """
    spec = _resolve_spec(dataset, spec, refit, repeat_items, validation_in_history)
    # Workers receive this copy.
    unfiltered = dataset.unfiltered if spec.method == "time" else None
    dataset = replace(dataset.without_extras(), unfiltered=unfiltered)
    allow_repeats = repeat_items == "allow"
    splitter = _Splitter(
        dataset, spec, validate, refit, allow_repeats, candidates, validation_in_history
    )
    splitter.require_filled_folds()
    splits = LazySplits(splitter.compute_split, spec.count)
    _ = splits[0]
    return splits


def split_by_spec(
    experiment: Experiment, dataset: Dataset, validate: bool = False
) -> Sequence[Split]:
    """Split `dataset` by the spec's protocol. With `validate`, each split has a validation set."""
    return split_dataset(
        dataset,
        experiment.split,
        validate=validate,
        refit=experiment.refit,
        repeat_items=experiment.repeat_items,
        candidates=experiment.candidates,
        validation_in_history=experiment.validation_in_history,
    )


class LazySplits(Sequence[Split]):
    """Computes a split when it is read, and caches the two most recently used. Thread-safe.

    `compute_split` must be deterministic and picklable. The cache is not pickled.
    """

    def __init__(self, compute_split: Callable[[int], Split], split_count: int) -> None:
        self._get_split = lru_cache(_CACHE_SIZE)(compute_split)
        self._indices = range(split_count)
        # Concurrent readers wait for one computation, which bounds the peak memory.
        self._lock = Lock()

    def __len__(self) -> int:
        return len(self._indices)

    @overload
    def __getitem__(self, index: int) -> Split: ...
    @overload
    def __getitem__(self, index: slice) -> list[Split]: ...
    def __getitem__(self, index: int | slice) -> Split | list[Split]:
        if isinstance(index, slice):
            return [self[selected] for selected in self._indices[index]]
        with self._lock:
            return self._get_split(self._indices[index])

    def __iter__(self) -> Iterator[Split]:
        # Sequence's own iterator would end silently on an IndexError from `compute_split`.
        return map(self.__getitem__, self._indices)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._get_split.__wrapped__, len(self))

    def __repr__(self) -> str:
        return f"LazySplits(split_count={len(self)})"


@dataclass(frozen=True)
class _Splitter:
    dataset: Dataset
    spec: SplitSpec
    validate: bool
    refit: bool
    allow_repeats: bool
    candidates: int | None
    validation_in_history: bool

    def compute_split(self, index: int) -> Split:
        partition = self._create_partitioner(index)
        test = partition(TEST)
        final = self._build_holdout(test, TEST, index)
        tuning = None
        if self.validate:
            tuning = self._build_holdout(partition(VALIDATION), VALIDATION, index)
        tie_count = count_tied_targets(test, self.spec, self.allow_repeats)
        notes = tuple(describe_split(test, final, self.spec, tie_count))
        dataset = test.dataset if self.spec.method == "time" else None
        return Split(tuning, final, notes, dataset, count_omitted_users(test, final), tie_count)

    def require_filled_folds(self) -> None:
        """Raise if any fold of any repeat has no test row."""
        spec = self.spec
        if not spec.folds:
            return
        events = self.dataset.events.select_targets()
        max_item_count = np.bincount(events.users[events.is_first_of_pair]).max()
        if not 2 <= max_item_count < spec.folds:  # such a user has an item in every fold
            return
        for repeat in range(spec.repeats):
            rng = self._create_rng(_SELECTION_STREAM, TEST, repeat)
            folds = assign_folds(events, spec.folds, rng)
            if empty_count := spec.folds - len(np.unique(folds[folds >= 0])):
                raise InputError(
                    f"split.folds: {spec.folds} leaves {format_count(empty_count, 'fold')} without "
                    f"a test row, because no user has more than {max_item_count} items. "
                    f"Set split.folds to {max_item_count} or less."
                )

    @property
    def _validation_size(self) -> SplitSize | None:
        return self.spec.validation_size if self.validate or not self.refit else None

    @cached_property
    def _windows(self) -> list[Window]:
        times, spec = self.dataset.without_core().events.join_pieces().times, self.spec
        assert times is not None
        return find_windows(times, spec.test or 0, self._validation_size, spec.count)

    def _create_partitioner(self, index: int) -> Callable[[int], Partition]:
        """Return a function from the evaluated part to the data of that holdout."""
        dataset, spec = self.dataset, self.spec
        if spec.method == "time":
            return partial(self._cut_in_time, self._windows[index])
        parts = self._assign_parts(*divmod(index, spec.folds or 1))
        shape = len(dataset.events.user_ids), len(dataset.events.item_ids)
        return lambda part: Partition(dataset, parts, *shape)

    def _cut_in_time(self, window: Window, part: int) -> Partition:
        history_length = self.spec.new_user_history
        if self.spec.targets != "next":
            return cut_dataset(self.dataset, window, part, self.refit, history_length)
        # 0 keeps the newcomers without labelling a history.
        partition = cut_dataset(self.dataset, window, part, self.refit, history_length and 0)
        events, rng = partition.dataset.events, self._create_rng(_SELECTION_STREAM, part)
        min_lengths = np.zeros(len(events.user_ids), np.intp)
        min_lengths[partition.user_count :] = min(history_length or 0, len(events))
        parts = label_next_items(
            events, partition.parts, part, min_lengths, self.allow_repeats, rng
        )
        return replace(partition, parts=parts)

    def _assign_parts(self, repeat: int, fold: int) -> PartLabels:
        events, spec, validation_size = self.dataset.events, self.spec, self._validation_size
        round_up, history = spec.round != "down", spec.history or DEFAULT_HISTORY
        if events.parts is not None:
            parts = events.parts.copy()
        elif spec.method in HELD_OUT_METHODS:
            sizes = {TEST: spec.test or 0} | (
                {VALIDATION: validation_size} if validation_size else {}
            )
            rng = self._create_rng(_SELECTION_STREAM, TEST, repeat)
            if spec.method == "held-out-items":
                return hold_out_items(events, sizes, round_up, rng)
            return hold_out_users(events, sizes, history, round_up, rng)
        else:
            parts = self._select_part(events, spec.test or 0, TEST, repeat, fold) * np.uint8(TEST)
        if validation_size is None or VALIDATION in parts:
            return parts
        remaining = events.select_rows(is_train := parts == TRAIN)
        if TEST_HISTORY in parts:  # validate as the given files test: on held-out users
            rng = self._create_rng(_SELECTION_STREAM, VALIDATION)
            sizes = {VALIDATION: validation_size}
            parts[is_train] = hold_out_users(remaining, sizes, history, round_up, rng)
        else:
            parts[is_train] = self._select_part(
                remaining, validation_size, VALIDATION, repeat, fold
            )
        return parts

    def _select_part(
        self, events: Events, size: SplitSize, part: int, repeat: int, fold: int
    ) -> Mask:
        """Return the mask of the events that each user holds out for `part`."""
        spec, population = self.spec, self.dataset.events
        stream = (repeat,) if part == TEST else (repeat, fold)
        rng = self._create_rng(_SELECTION_STREAM, part, *stream)
        if spec.folds and part == TEST:
            return select_fold(events, fold, spec.folds, rng)
        if population.parts is not None:  # a test file must not affect the validation size
            population = events
        is_temporal = spec.method in TEMPORAL_METHODS
        selector = PerUserSelector(
            population.select_targets(), spec.round != "down", self.allow_repeats and is_temporal
        )
        return (selector.select_latest if is_temporal else selector.select_random)(
            events, size, rng
        )

    def _build_holdout(self, partition: Partition, part: int, index: int) -> Holdout:
        builder = HoldoutBuilder(
            self.spec, self.refit, self.allow_repeats, self.validation_in_history
        )
        holdout = builder.build_holdout(partition, part)
        if not self.candidates:
            return holdout
        rng = self._create_rng(_CANDIDATE_STREAM, part, index)
        return replace(holdout, sample=sample_candidates(holdout, self.candidates, rng))

    def _create_rng(self, *stream: int) -> np.random.Generator:
        return np.random.default_rng([self.spec.seed, *stream])


def _resolve_spec(
    dataset: Dataset, spec: SplitSpec, refit: bool, repeat_items: str, validation_in_history: bool
) -> SplitSpec:
    """Return `spec` as it applies to `dataset`, or raise if they conflict."""
    events, parts = dataset.events, dataset.events.parts
    files = [] if parts is None else [PART_NAMES[part] for part in np.unique(parts)]
    try:
        spec = spec.apply_protocol(files, refit, repeat_items, validation_in_history)
    except NestedValueError as error:
        raise InputError(f"{format_key_path(error.keys)}: {error}") from None
    if spec.method in TEMPORAL_METHODS and events.times is None:
        advice = " If the rows are in chronological order, set data.order: file."
        if spec.method == "time" or events.positions is None:
            raise InputError(
                f"split.method: {spec.method} needs times. {dataset.missing_times_reason}"
                f"{advice * (spec.method != 'time')}"
            )
    if not (events.target_mask if parts is None else events.target_mask[parts == TRAIN]).any():
        raise InputError("No training row has one of the event types in data.events.targets.")
    return spec
