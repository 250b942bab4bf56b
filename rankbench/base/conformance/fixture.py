"""The synthetic data of the conformance checks, and the wrapper that fits and scores a ranker."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import inf
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from threadpoolctl import threadpool_limits

from rankbench.base.context import Context
from rankbench.base.ranker import Ranker, select_device
from rankbench.data.events import Events
from rankbench.data.features.features import Features
from rankbench.data.interactions import Interactions

PairMask = NDArray[np.bool_]
ScoreSnapshot = NDArray[np.float64]

SHORT_FIT_EPOCHS = 3
"""Most checks stop training after this many epochs. Only those of accuracy need all of them."""

MIN_AUC = 0.75
"""The AUC on ClusteredData that a personalized ranker must reach. Random scores give 0.5."""

EMPTY_ROW_ADVICE = "Guard divisions by a count, as in counts.clip(min=1)."

_CLUSTER_COUNT, _USERS_PER_CLUSTER, _ITEMS_PER_CLUSTER = 5, 80, 24
_SEEN_ITEMS_PER_USER, _MAX_REPEATS = 16, 3


class ContractViolation(Exception):
    """A failed check. The message says what to change."""


class NotApplicable(Exception):
    """The check does not apply to this ranker. It is shown as skipped only if it has a message."""


@dataclass(frozen=True, eq=False)
class ClusteredData:
    """Clusters of users, each with its own items, so that popularity has an AUC of 0.5.

    Attributes
    ----------
    relevant : bool array of shape (user_count, item_count)
        Whether the item belongs to the user's cluster.
    event_counts : int array of shape (user_count, item_count)
        The number of events of each pair. It is 1 to 3 for some of the relevant pairs, else 0.
    first_times : float array of shape (user_count, item_count)
        The time of each pair's first event.
    user_features, item_features : float32 arrays of shape (user_count, 7) and (item_count, 7)
        An indicator of the cluster, and two unrelated numbers.
    """

    relevant: PairMask
    event_counts: NDArray[np.int64]
    first_times: NDArray[np.float64]
    user_features: NDArray[np.float32]
    item_features: NDArray[np.float32]

    @classmethod
    def create_default(cls) -> ClusteredData:
        rng = np.random.default_rng(0)
        user_clusters = rng.permutation(np.repeat(np.arange(_CLUSTER_COUNT), _USERS_PER_CLUSTER))
        item_clusters = rng.permutation(np.repeat(np.arange(_CLUSTER_COUNT), _ITEMS_PER_CLUSTER))
        relevant = user_clusters[:, None] == item_clusters
        keys = np.where(relevant, rng.random(relevant.shape), np.inf)
        seen = keys <= np.sort(keys)[:, _SEEN_ITEMS_PER_USER - 1, None]
        event_counts, first_times = np.zeros(seen.shape, np.int64), np.zeros(seen.shape)
        rng = np.random.default_rng(1)
        event_counts[seen] = rng.integers(1, _MAX_REPEATS + 1, seen.sum())
        first_times[seen] = rng.uniform(1.6e9, 1.7e9, seen.sum())
        features = (
            np.hstack(
                [np.eye(_CLUSTER_COUNT)[clusters], rng.normal(0, 0.2, (len(clusters), 2))],
                dtype=np.float32,
            )
            for clusters in (user_clusters, item_clusters)
        )
        return cls(relevant, event_counts, first_times, *features)

    @property
    def seen(self) -> PairMask:
        return self.event_counts > 0

    def add_empty_rows(self) -> ClusteredData:
        """Return a copy in which the first, a middle and the last user and item have no events.

        The first two users and items have no features.
        """
        event_counts = self.event_counts.copy()
        event_counts[[0, 7, -1], :] = event_counts[:, [0, 7, -1]] = 0
        users, items = self.user_features.copy(), self.item_features.copy()
        users[:2] = items[:2] = 0
        return replace(self, event_counts=event_counts, user_features=users, item_features=items)

    def remove_item_events(self, item_count: int) -> ClusteredData:
        """Return a copy in which the first `item_count` items have no events."""
        is_kept = np.arange(self.seen.shape[1]) >= item_count
        return replace(self, event_counts=self.event_counts * is_kept)

    def append_items(self, item_count: int) -> ClusteredData:
        """Return a copy in which the first `item_count` items are repeated after the last one."""
        items = np.r_[: self.seen.shape[1], :item_count]
        return replace(self._select_pairs(np.s_[:, items]), item_features=self.item_features[items])

    def select_users(self, users: NDArray[np.intp] | slice) -> ClusteredData:
        return replace(self._select_pairs(users), user_features=self.user_features[users])

    def _select_pairs(self, index: Any) -> ClusteredData:
        names = "relevant", "event_counts", "first_times"
        return replace(self, **{name: getattr(self, name)[index] for name in names})

    def to_interactions(self, *, has_times: bool = True, user_prefix: str = "") -> Interactions:
        """Return new read-only Interactions. The ids are the indices, with `user_prefix`."""
        user_ids, item_ids = (
            np.array([f"{prefix}{index:03}" for index in range(count)], object)
            for prefix, count in zip((user_prefix, ""), self.seen.shape, strict=True)
        )
        events = np.argwhere(self.event_counts[..., None] > np.arange(_MAX_REPEATS))
        users, items, repeat_index = np.ascontiguousarray(events.T, np.int32)
        times = self.first_times[users, items] + 1e7 * repeat_index if has_times else None
        return replace(
            Interactions.from_events(Events(user_ids, item_ids, users, items, times=times)),
            user_features=Features.from_matrix(self.user_features, user_ids),
            item_features=Features.from_matrix(self.item_features, item_ids),
        )

    def compute_auc(self, scores: ScoreSnapshot) -> float:
        """Return the probability that an unseen relevant item outranks an irrelevant one."""
        held_out = scores[self.relevant & ~self.seen].reshape(len(scores), -1, 1)
        irrelevant = scores[~self.relevant].reshape(len(scores), 1, -1)
        return float(np.mean(held_out > irrelevant) + np.mean(held_out == irrelevant) / 2)

    def compute_new_item_auc(self, scores: ScoreSnapshot) -> float:
        """Return the same probability among the items without events."""
        is_new = ~self.seen.any(axis=0)
        scores, relevant = scores[:, is_new], self.relevant[:, is_new]
        first, second = scores[:, :, None], scores[:, None, :]
        is_compared = relevant[:, :, None] & ~relevant[:, None, :]
        return float(np.mean((first > second) + (first == second) / 2, where=is_compared))


@dataclass(frozen=True)
class _RecordingContext(Context):
    """A Context that records which of its attributes the ranker reads."""

    accessed: set[str] = field(default_factory=set)

    def __getattribute__(self, name: str) -> Any:
        super().__getattribute__("accessed").add(name)
        return super().__getattribute__(name)


@dataclass(frozen=True)
class RankerUnderTest:
    """A ranker class with its parameters, and the fits that several checks share."""

    cls: type[Ranker]
    params: Mapping[str, Any]
    data: ClusteredData = field(default_factory=ClusteredData.create_default)
    logged_metrics: list[tuple[str, float]] = field(default_factory=list)
    """The names and values passed to `context.log_metrics` in all fits so far."""
    context_accesses: set[str] = field(default_factory=set)
    """The attributes of `context` that were read in all fits so far."""

    def create_ranker(self, **overrides: Any) -> Ranker:
        return self.cls(**{**self.params, **overrides})

    def fit(
        self,
        train: Interactions | None = None,
        *,
        seed: int = 0,
        threads: int = 1,
        device: str | None = None,
        epochs: float = SHORT_FIT_EPOCHS,
        on_epoch_end: Callable[[Ranker], object] = lambda ranker: None,
    ) -> Ranker:
        """Build and fit a new ranker.

        The default `train` is writable, so that writing to it fails one check instead of all.
        """
        ranker = self.create_ranker()

        def after_epoch(done: int, total: int) -> bool:
            on_epoch_end(ranker)
            return done >= epochs

        context = _RecordingContext(
            np.random.default_rng(seed),
            threads,
            after_epoch,
            select_device(ranker, device),
            lambda values: self.logged_metrics.extend(values.items()),
            self.context_accesses,
        )
        if train is None:
            train = make_writable(self.data.to_interactions())
        with threadpool_limits(threads):
            ranker.fit(train, context)
        return ranker

    def score(self, ranker: Ranker, users: ArrayLike | None = None) -> ScoreSnapshot:
        """Return a validated copy of the scores of `users`, by default all of them."""
        rows = np.array(self.users if users is None else users, np.intp)
        return self._copy_scores(ranker.score(rows), len(rows), "score")

    def score_histories(self, ranker: Ranker, data: ClusteredData) -> ScoreSnapshot:
        """Return a validated copy of the scores of `data`'s users, who get new ids."""
        scores = ranker.score_histories(data.to_interactions(user_prefix="new-"))
        return self._copy_scores(scores, len(data.seen), "score_histories")

    @property
    def users(self) -> NDArray[np.intp]:
        return np.arange(len(self.data.seen))

    @cached_property
    def fitted(self) -> Ranker:
        """The first fit, which stops after SHORT_FIT_EPOCHS."""
        return self.fit()

    @cached_property
    def converged(self) -> Ranker:
        """A fit with all of its epochs."""
        return self.fit(epochs=inf)

    @cached_property
    def accessed_train(self) -> Interactions:
        """Training data after a fit. It holds only the cached properties that `fit` read."""
        self.fit(train := self.data.to_interactions())
        return train

    @cached_property
    def reference_scores(self) -> ScoreSnapshot:
        """The first scores of the first fit."""
        return self.score(self.fitted)

    def matches_reference(self, scores: ScoreSnapshot, tolerance: float = 1e-4) -> bool:
        return are_close(scores, self.reference_scores, tolerance)

    def _copy_scores(self, scores: Any, user_count: int, method: str) -> ScoreSnapshot:
        shape = (user_count, self.data.seen.shape[1])
        if np.shape(scores) != shape or np.asarray(scores).dtype.kind not in "fiub":
            raise ContractViolation(
                f"{method} returned {_describe_value(scores)}, but shape {shape} is expected. "
                "Return a dense numeric array with a row for each user that is requested and "
                "train.matrix.shape[1] columns."
            )
        return np.array(np.asarray(scores), np.float64)


def are_close(actual: ScoreSnapshot, expected: ScoreSnapshot, tolerance: float = 1e-4) -> bool:
    """Return whether the scores differ by at most `tolerance` times the range of `expected`."""
    finite = expected[np.isfinite(expected)]
    margin = tolerance * np.ptp(finite) if finite.size else 0
    return np.allclose(actual, expected, rtol=1e-6, atol=margin)


def require_finite(scores: ScoreSnapshot, advice: str) -> None:
    # -inf is valid: it ranks last, and marks an item that is never recommended.
    if len(invalid := np.argwhere(~(scores < inf))):
        user, item = invalid[0]
        raise ContractViolation(
            f"User {user} has the score {scores[user, item]} for item {item}. {advice}"
        )


def get_arrays(train: Interactions) -> dict[str, NDArray[Any]]:
    """Return every array of the training data by its attribute path, such as "matrix.data"."""
    owners = {"matrix.": train.matrix, "": train, "events.": train.events}
    for name in ("item_features", "user_features"):
        if features := getattr(train, name):
            owners[f"{name}.matrix."] = features.matrix
    return {
        prefix + name: value
        for prefix, owner in owners.items()
        for name, value in vars(owner).items()
        if isinstance(value, np.ndarray)
    }


def make_writable(train: Interactions) -> Interactions:
    for array in get_arrays(train).values():
        if isinstance(array.base, np.ndarray):  # a view cannot be writable unless its base is
            array.base.flags.writeable = True
        array.flags.writeable = True
    return train


def _describe_value(value: Any) -> str:
    shape, dtype = getattr(value, "shape", None), getattr(value, "dtype", "unknown")
    kind = "None" if value is None else f"a value of type {type(value).__name__}"
    return kind if shape is None else f"{kind}, shape {tuple(shape)} and dtype {dtype}"
