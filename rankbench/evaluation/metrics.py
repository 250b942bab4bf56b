"""The base classes of metrics, the built-in metrics, and their lookup by name.

Each built-in metric is the exact expectation over all orders of tied items. See McSherry and
Najork, "Computing Information Retrieval Performance Measures Efficiently in the Presence of Tied
Scores", ECIR 2008.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from rankbench.base import entry_points
from rankbench.errors import InputError
from rankbench.evaluation.ranks import Counts, Ranks, Values

ENTRY_POINT_GROUP = "rankbench.metrics"


@dataclass
class Exposure:
    """The contents of all users' top-k lists, as expectations over the orders of tied items.

    Attributes
    ----------
    shown : ndarray of shape (items,)
        The expected number of lists that contain each item.
    missed : ndarray of shape (items,)
        The probability that no list contains each item.
    surprise : ndarray of shape (users,)
        The mean over each user's list of -log2(the item's fraction of the training users).
    diversity : dict of str to ndarray of shape (users,)
        The values of each `Diversity` metric with this cut-off.
    """

    shown: Values
    missed: Values
    surprise: Values
    diversity: dict[str, Values] = field(default_factory=dict)

    def add_block(self, block: Exposure, stop: int) -> None:
        """Add the lists of a block of users, which ends before the user at index `stop`."""
        self.shown += block.shown
        self.missed *= block.missed
        users = slice(stop - len(block.surprise), stop)
        self.surprise[users] = block.surprise
        for name, values in block.diversity.items():
            self.diversity[name][users] = values


class BaseMetric:
    """The common base of `Metric` and `ListMetric`. `rankbench list` shows a metric's docstring.

    Attributes
    ----------
    has_cutoff : bool
        Whether the metric is written with a cut-off, as in `ndcg@10`.
    higher_is_better : bool
        The direction for tuning and for sorting tables.
    name : str
        The name as written in the spec, including the cut-off.
    k : int or None
        The cut-off.
    """

    has_cutoff: ClassVar[bool] = True
    higher_is_better: ClassVar[bool] = True

    def __init__(self, name: str, k: int | None) -> None:
        self.name = name
        self.k = k


class Metric(BaseMetric, ABC):
    """Base class of accuracy metrics, which are computed from the ranks of the relevant items."""

    @abstractmethod
    def per_user(self, ranks: Ranks, k: int) -> Values:
        """Compute the metric for each user.

        Parameters
        ----------
        ranks : Ranks
            The ranks of the relevant items.
        k : int
            The cut-off, or 0 if the metric has none. It can differ from `self.k`.

        Returns
        -------
        ndarray of shape (ranks.users,)
            NaN where the metric is undefined.
        """


class ListMetric(BaseMetric, ABC):
    """Base class of metrics of the items in the top-k lists, regardless of their relevance."""

    @abstractmethod
    def measure(self, exposure: Exposure) -> Values | float:
        """Return an array of shape (users,), or a single value for all lists together."""


def parse_metric(text: str) -> Metric | ListMetric:
    """Return the metric with a name such as `auc` or `ndcg@10`, or raise `InputError`."""
    name, separator, cutoff = text.partition("@")
    metric_class = entry_points.load_plugin(ENTRY_POINT_GROUP, name)
    if not (isinstance(metric_class, type) and issubclass(metric_class, Metric | ListMetric)):
        raise InputError(f"The metric {name!r} must be a subclass of Metric or ListMetric.")
    if not metric_class.has_cutoff and separator:
        raise InputError(f"The metric {name} has no cut-off: write {name!r}, not {text!r}.")
    if metric_class.has_cutoff and not re.fullmatch(r"[1-9][0-9]{0,8}", cutoff):
        raise InputError(f"{text!r} needs a cut-off from 1 to 999999999, such as {name}@10.")
    return metric_class(text, int(cutoff) if separator else None)


class AUC(Metric):
    """The probability that a relevant item outscores an irrelevant one; a tie counts half."""

    has_cutoff = False

    def per_user(self, ranks: Ranks, k: int) -> Values:
        return ranks.total(ranks.beaten) / ranks.relevant


class Recall(Metric):
    """The fraction of the relevant items that are in the top k."""

    def per_user(self, ranks: Ranks, k: int) -> Values:
        return _count_hits(ranks, k) / ranks.relevant


class CappedRecall(Metric):
    """The number of hits in the top k, divided by min(k, number of relevant items)."""

    def per_user(self, ranks: Ranks, k: int) -> Values:
        return _count_hits(ranks, k) / np.minimum(ranks.relevant, k)


class Precision(Metric):
    """The number of hits in the top k, divided by k."""

    def per_user(self, ranks: Ranks, k: int) -> Values:
        return _count_hits(ranks, k) / k


class NDCG(Metric):
    """The sum of 1 / log2(rank + 1) over the hits in the top k, divided by its maximum."""

    def per_user(self, ranks: Ranks, k: int) -> Values:
        def compute_discount(position: Counts) -> Values:
            return 1 / np.log2(position + 1)

        top, max_hit_counts = ranks.top(k), np.minimum(ranks.relevant, k)
        gains = _sum_position_weights(compute_discount, top.above, top.places(k)) / top.tied
        ideal = _sum_position_weights(
            compute_discount, np.zeros_like(max_hit_counts), max_hit_counts
        )
        return top.total(gains) / ideal


class MAP(Metric):
    """The sum of the precision at each hit in the top k, divided by the maximum number of hits."""

    def per_user(self, ranks: Ranks, k: int) -> Values:
        top = ranks.top(k)
        position_counts = top.places(k)
        reciprocals = _sum_position_weights(lambda rank: 1 / rank, top.above, position_counts)
        # The probability that an earlier position within the tie holds another relevant item.
        probability = (top.relevant_tied - 1) / np.maximum(top.tied - 1, 1)
        tie_term = probability * (position_counts - (top.above + 1) * reciprocals)
        precision = ((top.relevant_above + 1) * reciprocals + tie_term) / top.tied
        return top.total(precision) / np.minimum(ranks.relevant, k)


class Hit(Metric):
    """1 if the top k contains a relevant item, and 0 otherwise."""

    def per_user(self, ranks: Ranks, k: int) -> Values:
        values = np.zeros(ranks.users)
        for users, _, probability in _iterate_first_hits(ranks, k):
            values[users] += probability
        return values


class MRR(Metric):
    """The reciprocal rank of the first hit, or 0 if the top k contains no hit."""

    def per_user(self, ranks: Ranks, k: int) -> Values:
        values = np.zeros(ranks.users)
        for users, position, probability in _iterate_first_hits(ranks, k):
            values[users] += probability / position
        return values


class Coverage(ListMetric):
    """The fraction of the catalogue that is in at least one user's top k."""

    def measure(self, exposure: Exposure) -> float:
        return float(1 - exposure.missed.mean())


class Novelty(ListMetric):
    """The mean over the top k of -log2(the item's fraction of the training users), in bits."""

    def measure(self, exposure: Exposure) -> Values:
        return exposure.surprise


class Gini(ListMetric):
    """The Gini coefficient of the items' counts in the top-k lists: 0 if all counts are equal."""

    higher_is_better = False

    def measure(self, exposure: Exposure) -> float:
        counts, item_count = np.sort(exposure.shown), len(exposure.shown)
        weights = np.arange(1 - item_count, item_count, 2)
        return float(np.sum(weights * counts) / (item_count * counts.sum()))


def _count_hits(ranks: Ranks, k: int) -> Values:
    top = ranks.top(k)
    return top.total(top.places(k) / top.tied)


def _sum_position_weights(
    get_weight: Callable[[Counts], Values], offsets: Counts, lengths: Counts
) -> Values:
    """Return the sum of the weights of the positions from `offset + 1` to `offset + length`."""
    ends = offsets + lengths
    prefix_sums = np.zeros(ends.max(initial=0) + 1)
    np.cumsum(get_weight(np.arange(1, len(prefix_sums))), out=prefix_sums[1:])
    return np.asarray(prefix_sums[ends] - prefix_sums[offsets])


def _iterate_first_hits(ranks: Ranks, k: int) -> Iterator[tuple[Counts, Counts, Values]]:
    """Yield users, a position in each one's top k, and the probability of a first hit there."""
    top = ranks.top(k)
    entries = np.flatnonzero(np.diff(top.user, prepend=-1))  # each user's best-ranked entry
    miss_probability = np.ones(len(entries))
    offset = 0
    while len(entries):
        position = top.above[entries] + offset + 1
        hit_rate = top.relevant_tied[entries] / (top.tied[entries] - offset)
        yield top.user[entries], position, miss_probability * hit_rate
        is_active = (hit_rate < 1) & (position < k)
        entries = entries[is_active]
        miss_probability = (miss_probability * (1 - hit_rate))[is_active]
        offset += 1
