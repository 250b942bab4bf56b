"""The sentences of a table's caption, which state the protocol."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean, stdev

from rankbench.results.comparison import has_first_protocol
from rankbench.results.records import Score
from rankbench.results.schema import RankerResult, Results, SplitRecord
from rankbench.spec.split import is_fraction
from rankbench.text import (
    format_count,
    join_names,
    to_single_line,
)

FITTED_MODELS, CHOSEN_SETTINGS = "these fitted models", "the chosen settings"
TEST_NAMES = {"t": "paired t-test", "permutation": "paired permutation test"}
_UNTUNABLE_RANKERS = ("popularity", "random", "external")


def get_test_scope(results: Results) -> str:
    """Return what the tests are limited to, or "" if they cover the seeds and any searches."""
    if results.settings.runs == 1:
        return FITTED_MODELS
    search_runs = {trial.run for ranker in results.finished for trial in ranker.trials}
    is_tuned_once = search_runs == {0} and any(
        ranker.trials and (results.settings.tune or ranker.fits[-1].run)
        for ranker in results.finished
    )
    return CHOSEN_SETTINGS if is_tuned_once else ""


def has_windows(results: Results) -> bool:
    """Return whether the splits are rolling windows in time."""
    return results.settings.split.method == "time" and len(results.data.splits) > 1


def get_split_noun(results: Results) -> str:
    return "window" if has_windows(results) else "split"


def compute_split_scores(ranker: RankerResult, split: int) -> dict[str, Score]:
    """Return each metric's mean and standard deviation over the runs on one split."""
    scores = {}
    for metric in ranker.metrics:
        values = [fit.metrics.get(metric) for fit in ranker.fits if fit.split == split]
        defined = [value for value in values if value is not None]
        spread = stdev(defined) if len(defined) > 1 else None
        scores[metric] = Score(mean=fmean(defined) if defined else None, spread=spread)
    return scores


def count_omitted_users(results: Results) -> Counter[str]:
    """Return the number of the test data's users who are not evaluated, by reason."""
    return sum((Counter(split.omitted_users) for split in _get_test_periods(results)), Counter())


def count_test_users(results: Results) -> tuple[int, int]:
    """Return how many of the test data's users are not evaluated, and their total number."""
    omitted_count = count_omitted_users(results).total()
    return omitted_count, omitted_count + sum(s.evaluated_users for s in _get_test_periods(results))


def _get_test_periods(results: Results) -> tuple[SplitRecord, ...]:
    """Windows are different periods, whereas other splits divide the same data again."""
    return results.data.splits if has_windows(results) else results.data.splits[:1]


def find_untuned_labels(results: Results) -> list[str]:
    """Return the rows that have parameters, but neither a search nor tuned ones to inherit."""
    tuned = {ranker.label for ranker in results.finished if any(t.number for t in ranker.trials)}
    tuned |= find_tuned_blends(results)
    rows = results.settings.rankers
    while heirs := {row.label for row in rows if row.inherit in tuned} - tuned:
        tuned |= heirs
    return [
        ranker.label
        for ranker in results.finished
        if ranker.params and ranker.ranker not in _UNTUNABLE_RANKERS
        if ranker.label not in tuned
    ]


def find_tuned_blends(results: Results) -> set[str]:
    """Return the labels of the blends whose weights were tuned, which takes a single trial."""
    return {row.label for row in results.finished if row.ranker == "blend" and row.trials}


def describe_samplers(results: Results) -> list[str]:
    """Return a note for each `bpr` row with a non-uniform sampler that its label does not name."""
    notes = []
    for ranker in results.finished:
        samplers = {
            fit.params.get("sampler", "uniform") for fit in ranker.fits if ranker.ranker == "bpr"
        }
        if unnamed := sorted(name for name in samplers - {"uniform"} if name not in ranker.label):
            notes.append(f"{ranker.label} is not plain BPR: its sampler is {join_names(unnamed)}.")
    return notes


def format_data_name(results: Results) -> str:
    data = results.data
    return data.name + " (synthetic)" * (data.synthetic and "synthetic" not in data.name)


def get_latex_labels(runs: Sequence[Results]) -> dict[str, str]:
    rows = (row for results in runs for row in results.settings.rankers)
    return {to_single_line(row.label): to_single_line(row.latex) for row in rows if row.latex}


def list_caveats(results: Results) -> list[str]:
    """Return the facts without which the scores would be misread."""
    candidates = results.settings.candidates or 0
    sampled = f"Ranked against {format_count(candidates, 'sampled item')}."
    return ["Synthetic data."] * results.data.synthetic + [sampled] * _is_sampled(results)


def count_catalogue_items(results: Results) -> int:
    """Return the number of items that can be candidates."""
    return results.data.splits[0].candidate_items or results.data.items


def _is_sampled(results: Results) -> bool:
    return 0 < (results.settings.candidates or 0) < count_catalogue_items(results)


def describe_protocol(
    results: Results, is_contrast: bool = False, unit: str = "user"
) -> dict[str, str]:
    """Return one sentence for each aspect in which runs must agree to be comparable.

    With `is_contrast`, the tests are against the strongest other row and not the reference.
    `unit` is "user" or "item", whichever the tests treat as the sample.
    """
    return {
        "data": _describe_data(results),
        "split": _describe_split(results),
        "candidates": _describe_candidates(results),
        "tuning": _describe_tuning(results),
        "test": _describe_test(results, is_contrast, unit),
    }


def describe_validation(results: Results) -> str:
    """Return a sentence on the size and origin of the validation set, or "" if none was used."""
    split, record = results.settings.split, results.data.splits[0]
    if not any(ranker.trials for ranker in results.rankers):
        return ""
    size = split.validation_size
    if results.spec["data"].get("validation"):
        origin = "the given validation file"
    elif split.method == "given":
        origin = f"drawn at random from the training file (split.validation: {size})"
    else:
        origin = f"taken from the rows outside the test set by the method {split.method}"
        origin += f" (split.validation: {f'{size * 100:g}%' if is_fraction(size) else size})"
    count = record.validation_interactions
    return f"{format_count(count, 'interaction')}, {origin}." if count else f"{origin}."


def build_caption(
    runs: dict[str, Results],
    aspects: Sequence[str] = (),
    is_contrast: bool = False,
    unit: str = "user",
) -> list[str]:
    """Return the protocol of `runs`, keyed by title. An aspect that they share is stated once."""
    protocols = {title: describe_protocol(x, is_contrast, unit) for title, x in runs.items()}
    sentences = []
    first_protocol = next(iter(protocols.values()))
    for aspect in aspects or first_protocol:
        first = first_protocol[aspect]
        if all(protocol[aspect] == first for protocol in protocols.values()):
            sentences.append(f"{aspect.capitalize()}: {first}")
        else:
            sentences += [f"{aspect.capitalize()} ({t}): {p[aspect]}" for t, p in protocols.items()]
    return sentences


def describe_mismatches(runs: Sequence[Results]) -> list[str]:
    """Return a warning if the protocols of `runs` differ, and otherwise an empty list."""
    protocols = [describe_protocol(results) for results in runs]
    aspects = [a for a in protocols[0] if a != "data" and len({p[a] for p in protocols}) > 1]
    versions = {(results.data.name, results.data.digest) for results in runs}
    if len(versions) > len({name for name, _ in versions}):
        aspects.insert(0, "the rows of one data set")
    if not aspects:
        return []
    return [f"Protocols differ in {join_names(aspects)}, so the runs are not directly comparable."]


def _describe_data(results: Results) -> str:
    data, filters = results.data, results.settings.data
    clauses = [format_data_name(results) + " (generated, not real behaviour)" * data.synthetic]
    if filters.where:
        clauses.append(f"rows filtered by {join_names(list(filters.where))}")
    if targets := filters.events.get("targets"):
        clauses.append(f"only {join_names(list(map(str, targets)))} events count as hits")
    if filters.min_rating is not None:
        clauses.append(f"ratings of at least {filters.min_rating:g}")
    if filters.min_user_items > 1:
        clauses.append(f"users with at least {filters.min_user_items} items")
    if filters.min_item_users > 1:
        clauses.append(f"items with at least {filters.min_item_users} users")
    if max(filters.min_user_items, filters.min_item_users) > 1 and _filters_before_cut(results):
        clauses[-1] += " before the cut"
    test_set = f"{data.test_interactions:,} in the {'first ' * (len(data.splits) > 1)}test set"
    omitted_count, total = count_test_users(results)
    omitted = f"; {omitted_count:,} of the {total:,} test users left out"
    omitted = (omitted + ", counted in each window" * has_windows(results)) * bool(omitted_count)
    tie_count = sum(split.tied_targets for split in _get_test_periods(results))
    ties = f"; {format_count(tie_count, 'target')} decided by the order of equal times"
    ties = (ties + ", over all windows" * has_windows(results)) * bool(tie_count)
    return (
        f"{', '.join(clauses)}; {format_count(data.users, 'user')}, "
        f"{format_count(data.items, 'item')}, {format_count(data.interactions, 'interaction')} "
        f"({test_set}); {format_count(data.evaluated_users, 'user')} evaluated{omitted}{ties}."
    )


def _describe_split(results: Results) -> str:
    settings, split_count = results.settings, len(results.data.splits)
    clauses = [settings.split.format_description()]
    if settings.split.seed:
        clauses.append(f"seed {settings.split.seed}")
    if has_windows(results):
        clauses.append(f"{split_count} consecutive windows of that size")
    if split_count > 1:
        clauses.append(f"each user's mean over {split_count} {get_split_noun(results)}s")
    if not settings.refit:
        clauses.append("no refit on the validation set")
    if settings.validation_in_history:
        clauses.append("every ranker gets the validation events as part of each user's history")
    if (event_count := settings.split.new_user_history) is not None:
        given = f"their first {format_count(event_count, 'event')}" if event_count else "no history"
        if settings.split.targets == "next":
            given = f"at least {format_count(event_count, 'earlier event')}"
        clauses.append(f"newcomers are evaluated too, given {given}")
    return "; ".join(clauses) + "."


def _filters_before_cut(results: Results) -> bool:
    """Return whether the k-core and the catalogue come from the rows before a cut in time."""
    return results.settings.split.method == "time" and not has_first_protocol(results)


def _describe_candidates(results: Results) -> str:
    settings = results.settings
    allows_repeats = settings.repeat_items == "allow"
    has_held_out_items = settings.split.method == "held-out-items"
    if settings.candidates and _is_sampled(results):
        noun = f"sampled {'held-out ' * has_held_out_items}item"
        return (
            f"{format_count(settings.candidates, noun)} per user and the test items"
            f"{', repeats allowed' * allows_repeats}; not comparable with full ranking."
        )
    if has_held_out_items:
        return "only the held-out items, none of which has a training row."
    items = "all items with a training row" if _filters_before_cut(results) else "all items"
    return f"{items}, {'including' if allows_repeats else 'except'} those in the user's history."


def _describe_tuning(results: Results) -> str:
    settings, metric, clauses = results.settings, results.main_metric, []
    if settings.tune:
        searches = f" in each of {settings.runs} searches" * (not get_test_scope(results))
        clauses.append(f"{format_count(settings.tune.trials, 'trial')} per ranker{searches}")
    if settings.early_stopping:
        clauses.append(f"early stopping with patience {settings.early_stopping.patience}")
    if find_tuned_blends(results):
        clauses.append("blend weights")
    if not clauses:
        return "none in this run; the parameters are the defaults or those in the spec."
    return f"{join_names(clauses)}, selected by {metric} on the validation set."


def _describe_test(results: Results, is_contrast: bool, unit: str) -> str:
    if not (results.tested or is_contrast):
        is_shown = any(ranker.label == results.baseline for ranker in results.rankers)
        return f"none against {results.baseline if is_shown else 'the reference, which is hidden'}."
    settings, scope = results.settings, get_test_scope(results)
    runs = f" and {settings.runs} {'searches' if settings.tune and not scope else 'seeds'}"
    opponent = f"{results.baseline}, Holm-corrected"
    if is_contrast:
        opponent = "the strongest other row, Bonferroni-corrected for all rows that it could be"
    return (
        f"two-sided {TEST_NAMES[settings.significance]} against {opponent}, "
        f"over {unit}s{runs * (settings.runs > 1)}"
        f"{f', for {scope} only' * bool(scope)}."
    )
