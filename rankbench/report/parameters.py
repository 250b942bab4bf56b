"""The appendix table: each ranker's search ranges, and the values that were chosen or fixed."""

from collections.abc import Sequence
from typing import Any

from rankbench.errors import InputError
from rankbench.report import protocol
from rankbench.report.ordering import get_run_titles, select_rankers
from rankbench.report.table_model import (
    ReportOptions,
    ResultTable,
    TableCell,
    TableColumn,
    TableRow,
)
from rankbench.results.schema import RankerResult, Results, SearchRecord
from rankbench.text import format_value, to_single_line

_MAX_LISTED_VALUES = 3
_CAPTION = (
    "Search ranges and chosen parameters. Several values are those of different runs or splits. "
    "Parameters that are not listed have their defaults for the data."
)


def build_parameter_table(runs: Sequence[Results], options: ReportOptions) -> ResultTable:
    """Return a row for each ranker and each parameter that was searched, inherited or fixed."""
    titles = [to_single_line(title) for title in get_run_titles(runs)]
    names = ["Range", *(titles if len(runs) > 1 else ["Chosen"])]
    rows = []
    for ranker in select_rankers(runs, options.rankers, options.order):
        by_run = [describe_ranges(results, ranker.label) for results in runs]
        for parameter in dict.fromkeys(name for ranges in by_run for name in ranges):
            ranges = dict.fromkeys(x[parameter] for x in by_run if parameter in x)
            values = (_format_chosen(results, ranker.label, parameter) for results in runs)
            texts = map(to_single_line, ["; ".join(ranges), *values])
            cells = [TableCell(x, csv_values={n: x}) for n, x in zip(names, texts, strict=True)]
            rows.append(
                TableRow(to_single_line(parameter), to_single_line(ranker.label), cells, [])
            )
    if not rows:
        raise InputError("No parameter was searched or set in the spec, so there is none to list.")
    caption = protocol.build_caption(dict(zip(titles, runs, strict=True)), ("tuning",))
    return ResultTable(
        columns=[TableColumn("", name) for name in names],
        rows=rows,
        caption=[_CAPTION, *map(to_single_line, caption)],
        notes=[],
        options=options,
        reference="",
        latex_labels=protocol.get_latex_labels(runs),
    )


def describe_ranges(results: Results, label: str) -> dict[str, str]:
    """Return where the value of each parameter came from, except for those with their default."""
    ranges = _describe_own_ranges(results, label)
    parents = {row.label: row.inherit for row in results.settings.rankers}
    while parent := parents.pop(label, None):  # `pop` ends a cycle in an edited file
        ranges = dict.fromkeys(_describe_own_ranges(results, parent), f"as in {parent}") | ranges
        label = parent
    return ranges


def _describe_own_ranges(results: Results, label: str) -> dict[str, str]:
    ranges = {}
    for ranker in (ranker for ranker in results.finished if ranker.label == label):
        ranges = dict.fromkeys(find_searched_parameters(ranker), "not recorded")
        ranges |= {name: _format_range(search) for name, search in ranker.search.items()}
    fixed = (name for row in results.settings.rankers if row.label == label for name in row.params)
    return ranges | dict.fromkeys(fixed, "fixed")


def find_searched_parameters(ranker: RankerResult) -> list[str]:
    """Return the searched parameters or, for results without ranges, those that trials varied."""
    trials = [trial.params for trial in ranker.trials] or [{}]
    varied = (name for name in trials[0] if any(x.get(name) != trials[0][name] for x in trials))
    return list(ranker.search or varied)


def _format_range(search: SearchRecord) -> str:
    if search.choices:
        return f"{{{', '.join(map(format_value, search.choices))}}}"
    return f"{search.low:g} to {search.high:g}{', log scale' * search.log}"


def _format_chosen(results: Results, label: str, parameter: str) -> str:
    fits = (fit for ranker in results.finished if ranker.label == label for fit in ranker.fits)
    values: list[Any] = [fit.params[parameter] for fit in fits if parameter in fit.params]
    texts = list(map(format_value, values))
    if len(texts) > _MAX_LISTED_VALUES or len(set(texts)) == 1:  # otherwise, one for each fit
        texts = list(dict.fromkeys(texts))
    if len(texts) > _MAX_LISTED_VALUES and all(isinstance(x, int | float) for x in values):
        return f"{format_value(min(values))} to {format_value(max(values))}"
    return ", ".join(texts)
