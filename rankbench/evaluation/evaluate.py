"""Compute all metrics of one ranker in a single pass over its scores."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from rankbench.base.new_items import supports_new_items
from rankbench.base.ranker import Ranker, UserIndices
from rankbench.data.holdout import Holdout
from rankbench.evaluation.held_out import (
    add_new_items,
    allows_repeats,
    build_ranks,
    count_held_out_ranks,
    drop_new_items,
    exclude_repeats,
)
from rankbench.evaluation.histories import bind_holdout
from rankbench.evaluation.leaks import check_for_leak
from rankbench.evaluation.metrics import Hit, ListMetric, Metric, parse_metric
from rankbench.evaluation.new_items import (
    describe_missing_features,
    extend_ranker,
    restrict_to_new_items,
)
from rankbench.evaluation.partial_lists import PartialLists, PartialScorer
from rankbench.evaluation.per_item import compute_item_totals
from rankbench.evaluation.ranks import Counts, Ranks, Values
from rankbench.runtime.memory import translate_out_of_memory

_HEAD_FRACTION = 0.2
_DEFAULT_LIST_LENGTH = 10
_CURVE_CUTOFFS = (1, 2, 5, 10, 20, 50, 100)


@dataclass(frozen=True, eq=False)
class Evaluation:
    """The metric values of one fitted ranker on one holdout.

    Attributes
    ----------
    users : ndarray of shape (users,)
        The row indices of the evaluated users.
    per_user : dict of str to ndarray of shape (users,)
        The values of each metric, with NaN where it is undefined.
    overall : dict of str to float
        The metrics that have a single value for all lists, such as coverage.
    by_items : dict of str to dict
        `per_user` with only the "head" items, or only the "tail" items, counted as relevant.
    curves : dict of str to dict of int to float
        The mean of each accuracy metric at several cut-offs.
    notes : sequence of str
        Sentences to show under the table, after the ranker's label.
    by_group : dict of str to dict
        The accuracy metrics of `per_user` for each group that the protocol has, with NaN for the
        users outside the group. `results.schema.GROUPS` defines the groups.
    hits : dict of str to ndarray of shape (users,)
        hit@k at `get_list_length`, for "all" and for each group, whatever the metrics are.
    rank_counts : dict of str to ndarray of shape (test pairs, 2)
        The input of `recompute_metrics`. It is empty without `detail`, and for partial lists.
    item_totals : dict of str to ndarray of shape (2, items)
        If the items have features, the result of `compute_item_totals`.
    """

    users: UserIndices
    per_user: dict[str, Values]
    overall: dict[str, float] = field(default_factory=dict)
    by_items: dict[str, dict[str, Values]] = field(default_factory=dict)
    curves: dict[str, dict[int, float]] = field(default_factory=dict)
    notes: Sequence[str] = ()
    by_group: dict[str, dict[str, Values]] = field(default_factory=dict)
    hits: dict[str, Values] = field(default_factory=dict)
    rank_counts: dict[str, NDArray[np.int32]] = field(default_factory=dict)
    item_totals: dict[str, Values] = field(default_factory=dict)

    def compute_mean(self, metric: str) -> float:
        """Return the mean of `metric` over the users for whom it is defined."""
        if metric in self.overall:
            return self.overall[metric]
        return _compute_defined_mean(self.per_user[metric])


def evaluate(
    ranker: Ranker,
    holdout: Holdout,
    metrics: Sequence[str],
    threads: int = 1,
    *,
    detail: bool = False,
    progress: Callable[[int, int], None] | None = None,
) -> Evaluation:
    """Evaluate a fitted ranker on the held-out interactions.

    Parameters
    ----------
    ranker : Ranker
        Fitted on `holdout.train`. If the holdout has histories, it must be able to score them.
    metrics : sequence of str
        Metric names, such as "auc" and "ndcg@10".
    threads : int
        The number of threads, which does not affect the result.
    detail : bool
        Whether to compute the result's groups, `curves`, `hits` and `rank_counts`.
    progress : callable, optional
        Called after each block with the number of users done and the total number of users.

    Raises
    ------
    RankerError
        If the scores cannot be ranked, or if a ranker's partial lists leak the test set.
    """
    parsed = [parse_metric(name) for name in metrics]
    list_metrics = [metric for metric in parsed if isinstance(metric, ListMetric)]
    fitted, notes = ranker, tuple(describe_missing_features(ranker, holdout))
    with translate_out_of_memory():
        ranker = bind_holdout(ranker, holdout, threads)
    lists = _get_partial_lists(ranker, holdout)
    counts, exposures = count_held_out_ranks(
        ranker, holdout, list_metrics, lists, threads, progress
    )
    rankings = {"all": _Ranking(holdout, counts, lists)}
    if detail and (restricted := exclude_repeats(holdout)) and len(restricted.users):
        other_lists = _get_partial_lists(ranker, restricted)
        counts, _ = count_held_out_ranks(ranker, restricted, (), other_lists, threads, None)
        rankings["discoveries_only"] = _Ranking(restricted, counts, other_lists)
    if detail and supports_new_items(fitted) and (restricted := restrict_to_new_items(holdout)):
        with translate_out_of_memory():
            extended = bind_holdout(extend_ranker(fitted, restricted), restricted, threads)
        counts, _ = count_held_out_ranks(extended, restricted, (), None, threads, None)
        rankings["new_items"] = _Ranking(restricted, counts)
    result = _compute_accuracy(rankings, metrics, threads, detail)
    for metric in list_metrics:
        value = metric.measure(exposures[metric.k or 0])
        if lists and not lists.supports_cutoff(metric.k):
            value = value * np.nan
        if isinstance(value, np.ndarray):
            result.per_user[metric.name] = value
        else:
            result.overall[metric.name] = float(value)
    return replace(result, notes=tuple(lists.describe_gaps(parsed)) if lists else notes)


def recompute_metrics(
    stored: Evaluation, holdout: Holdout, metrics: Sequence[str], threads: int = 1
) -> Evaluation | None:
    """Return exactly what `evaluate(..., detail=True)` gives for other metrics, without a ranker.

    Accuracy metrics are computed from `stored.rank_counts`, and list metrics are copied. Return
    None if `stored` has no rank counts or lacks one of the list metrics.
    """
    names = [name for name in metrics if isinstance(parse_metric(name), ListMetric)]
    if not stored.rank_counts or set(names) - {*stored.per_user, *stored.overall}:
        return None
    holdouts = {
        "all": holdout,
        "discoveries_only": exclude_repeats(holdout) or holdout,
        "new_items": restrict_to_new_items(holdout) or holdout,
    }
    rankings = {key: _Ranking(holdouts[key], counts) for key, counts in stored.rank_counts.items()}
    result = _compute_accuracy(rankings, metrics, threads, detail=True)
    result.per_user.update({x: stored.per_user[x] for x in names if x in stored.per_user})
    result.overall.update({x: stored.overall[x] for x in names if x in stored.overall})
    return replace(result, notes=stored.notes)


class _Ranking(NamedTuple):
    holdout: Holdout
    counts: NDArray[np.integer]
    lists: PartialLists | None = None


def _compute_accuracy(
    rankings: dict[str, _Ranking], names: Sequence[str], threads: int, detail: bool
) -> Evaluation:
    metrics = [metric for metric in map(parse_metric, names) if isinstance(metric, Metric)]
    holdout, counts, lists = rankings["all"]
    ranks = build_ranks(holdout, counts, threads)
    if lists:
        check_for_leak(lists, ranks)
    ranks = add_new_items(ranks, holdout)
    result = Evaluation(holdout.users, _compute_per_user(metrics, ranks, lists))
    if not detail:
        return result
    is_head = np.isin(ranks.item, _find_head_items(holdout))
    for group, mask in (("head", is_head), ("tail", ~is_head)):
        result.by_items[group] = _compute_per_user(metrics, ranks.where(mask), lists)
    result.curves.update(_compute_curves(metrics, ranks, lists))
    if holdout.train.item_features is not None:
        item_count = len(holdout.relevant.item_ids)
        result.item_totals.update(compute_item_totals(metrics, ranks, lists, item_count))
    hit = Hit("hit", get_list_length(names))
    result.hits["all"] = _compute_per_user([hit], ranks, lists)[hit.name]
    for group, values in _evaluate_groups(rankings, ranks, [*metrics, hit], threads):
        result.hits[group], result.by_group[group] = values.pop(hit.name), values
    if not lists:
        result.rank_counts.update({k: x.counts.astype(np.int32) for k, x in rankings.items()})
    return result


def _evaluate_groups(
    rankings: dict[str, _Ranking], ranks: Ranks, metrics: Sequence[Metric], threads: int
) -> Iterator[tuple[str, dict[str, Values]]]:
    """Yield the name and the per-user values of each group that the protocol has."""
    holdout, _, lists = rankings["all"]
    users, seen = holdout.users, holdout.seen
    if seen is not None and allows_repeats(holdout):
        is_rebuy = _contains_pairs(seen, users[ranks.user], ranks.item)
        yield "rebuys", _compute_per_user(metrics, ranks.where(is_rebuy), lists)
        yield "discoveries", _compute_per_user(metrics, ranks.where(~is_rebuy), lists)
        if "discoveries_only" in rankings:
            restricted = rankings["discoveries_only"]
            yield "discoveries_only", _evaluate_restricted(restricted, users, metrics, threads)
        else:  # no user has a discovery
            yield "discoveries_only", {x.name: np.full(len(users), np.nan) for x in metrics}
    if holdout.newcomers is not None:
        is_newcomer = holdout.newcomers[users[ranks.user]]
        yield "known_users", _compute_per_user(metrics, ranks.where(~is_newcomer), lists)
        yield "newcomers", _compute_per_user(metrics, ranks.where(is_newcomer), lists)
    is_new_item = ranks.item >= len(holdout.train.item_ids)
    if holdout.train.item_features is not None and is_new_item.any():
        yield "known_items", _compute_per_user(metrics, ranks.where(~is_new_item), lists)
        if "new_items" in rankings:
            yield "new_items", _evaluate_restricted(rankings["new_items"], users, metrics, threads)
        else:  # the ranker cannot recommend them
            yield "new_items", _compute_per_user(metrics, ranks.where(is_new_item), lists)


def _evaluate_restricted(
    ranking: _Ranking, users: UserIndices, metrics: Sequence[Metric], threads: int
) -> dict[str, Values]:
    """Return the values of a ranking of some of `users`, with NaN for the others."""
    holdout, counts, lists = ranking
    ranks = add_new_items(build_ranks(holdout, counts, threads), holdout)
    columns = {metric.name: np.full(len(users), np.nan) for metric in metrics}
    for name, values in _compute_per_user(metrics, ranks, lists).items():
        columns[name][np.searchsorted(users, holdout.users)] = values
    return columns


def get_list_length(metrics: Sequence[str]) -> int:
    """Return the k of `Evaluation.hits`: the first cut-off in `metrics`, or else 10."""
    return next(filter(None, (parse_metric(name).k for name in metrics)), _DEFAULT_LIST_LENGTH)


def _contains_pairs(matrix: csr_array, users: UserIndices, items: Counts) -> NDArray[np.bool_]:
    """Return whether each (user, item) pair is stored. An item may lie beyond the last column."""
    rows, columns = matrix.tocoo().coords
    return np.isin(users << 32 | items, rows.astype(np.int64) << 32 | columns)


def _get_partial_lists(ranker: Ranker, holdout: Holdout) -> PartialLists | None:
    if isinstance(ranker, PartialScorer):
        return PartialLists.from_pairs(holdout, ranker.get_listed_pairs())
    return None


def _find_head_items(holdout: Holdout) -> NDArray[np.intp]:
    # A threshold on the count keeps equally popular items in the same group.
    popularity = holdout.train.users_per_item
    return np.flatnonzero(popularity > np.quantile(popularity, 1 - _HEAD_FRACTION, method="lower"))


def _compute_per_user(
    metrics: Sequence[Metric], ranks: Ranks, lists: PartialLists | None
) -> dict[str, Values]:
    columns = {}
    with np.errstate(invalid="ignore"):  # 0 / 0 for a user with no relevant item in a group
        for metric in metrics:
            metric_ranks = ranks if metric.k else drop_new_items(ranks)
            values = _compute_metric(metric, metric_ranks, metric.k or 0, lists)
            columns[metric.name] = np.where(metric_ranks.relevant, values, np.nan)
    return columns


def _compute_curves(
    metrics: Sequence[Metric], ranks: Ranks, lists: PartialLists | None
) -> dict[str, dict[int, float]]:
    cutoffs = [k for k in _CURVE_CUTOFFS if not lists or lists.supports_cutoff(k)]
    by_name = {metric.name.partition("@")[0]: metric for metric in metrics if metric.k}
    return {
        name: {k: _compute_defined_mean(_compute_metric(metric, ranks, k, lists)) for k in cutoffs}
        for name, metric in by_name.items()
    }


def _compute_metric(metric: Metric, ranks: Ranks, k: int, lists: PartialLists | None) -> Values:
    return lists.compute_metric(metric, ranks, k) if lists else metric.per_user(ranks, k)


def _compute_defined_mean(values: Values) -> float:
    defined = values[~np.isnan(values)]
    return float(defined.mean()) if len(defined) else np.nan
