"""Render results as a self-contained HTML page."""

import hashlib
from base64 import b64encode
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, Any

from rankbench.report.attributes import describe_largest_gap
from rankbench.report.breakdowns import REQUIREMENTS, group_scores
from rankbench.report.headline import build_headline, describe_significance
from rankbench.report.ordering import (
    CONTENDER_MARGIN,
    find_contenders,
    get_row_id,
    get_run_titles,
    hide_other_rows,
    select_rankers,
)
from rankbench.report.parameters import describe_ranges, find_searched_parameters
from rankbench.report.protocol import (
    describe_protocol,
    describe_validation,
    get_split_noun,
)
from rankbench.report.summary import build_summary
from rankbench.report.table import build_table
from rankbench.report.table_model import ReportOptions, ResultTable
from rankbench.results.files import format_spec
from rankbench.results.schema import Results
from rankbench.text import format_number, format_params, format_seconds, format_value

if TYPE_CHECKING:
    from jinja2 import Template

PAGE_OPTIONS = ReportOptions(show="intervals")


def render_page(
    runs: Sequence[Results], options: ReportOptions = PAGE_OPTIONS, examples: Sequence[object] = ()
) -> str:
    """Return an HTML document with the table of `runs`, and each run's summary, plots and protocol.

    `examples` is the result of `experiment.examples.build_examples`.
    """
    options = replace(options, show=options.show or PAGE_OPTIONS.show, parameters=False)
    titles = get_run_titles(runs)
    return _load_template("page.html").render(
        digest=hash_results(runs),
        table=build_table(runs, options),
        examples=examples,
        contender_margin=CONTENDER_MARGIN,
        runs=[_build_run_context(*run, options) for run in zip(titles, runs, strict=True)],
    )


def render_html_table(table: ResultTable) -> str:
    """Return an HTML fragment with the table and its caption."""
    return _load_template("table.html").render(table=table)


def hash_results(runs: Sequence[Results]) -> str:
    """Return the digest that the page embeds, which shows whether the page is up to date."""
    return hashlib.sha256("".join(r.model_dump_json() for r in runs).encode()).hexdigest()


def _build_run_context(title: str, results: Results, options: ReportOptions) -> dict[str, Any]:
    from rankbench.report.plots import build_plots

    contenders = options.rankers or find_contenders(results)
    figures: dict[str, list[dict[str, str]]] = {}
    for plot in build_plots(results, options.rankers):
        image = b64encode(plot.render_image("svg")).decode()
        figure = {"title": plot.title, "name": plot.name, "image": image}
        figures.setdefault(plot.section, []).append(figure)
    return {
        "title": title,
        "results": results,
        "rankers": select_rankers([results]),
        "summary": build_summary(results),
        "headline": build_headline(results),
        "significance": describe_significance(results),
        "protocol": describe_protocol(results),
        "figures": figures,
        "split_noun": get_split_noun(results),
        "breakdowns": {
            by: _build_breakdowns(results, replace(options, by=by, gaps=False))
            for by in REQUIREMENTS
        },
        "attributes": [
            {
                "summary": one,
                "sentence": describe_largest_gap(results, one),
                "scores": _build_breakdowns(results, replace(options, by=one.name, gaps=False)),
                "gaps": _build_breakdowns(results, replace(options, by=one.name, gaps=True)),
            }
            for one in results.data.attributes
        ],
        "spec": format_spec(results.spec),
        "outsiders": [r.label for r in results.finished if r.label not in contenders],
        "ranges": {r.label: describe_ranges(results, r.label) for r in results.rankers},
        "searched": {r.label: find_searched_parameters(r) for r in results.rankers},
        "validation": describe_validation(results),
    }


def _build_breakdowns(results: Results, options: ReportOptions) -> dict[str, ResultTable]:
    """Return a table for each metric that has values by `options.by`, the main metric first."""
    labels = tuple(x for x in options.rankers if any(x == row.label for row in results.rankers))
    shown = hide_other_rows(results, labels) if labels else results
    by_metric: list[Mapping[str, object]] = [
        scores for row in group_scores(shown, options.by).values() for scores in row.values()
    ]
    if options.gaps:
        attributes = (row.by_attribute[options.by or ""] for row in shown.finished)
        by_metric = [gaps for attribute in attributes for gaps in attribute.gaps.values()]
    measured = {metric for values in by_metric for metric in values}
    return {
        metric: build_table(
            [results],
            replace(options, metrics=(metric,), times=False, rankers=labels, ours=(), caption=None),
        )
        for metric in dict.fromkeys([results.main_metric, *results.metrics])
        if metric in measured
    }


@cache
def _load_template(name: str) -> Template:
    from jinja2 import Environment, PackageLoader, StrictUndefined

    environment = Environment(
        loader=PackageLoader("rankbench.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "format_number": format_number,
        "format_seconds": format_seconds,
        "format_params": format_params,
        "format_value": format_value,
        "get_row_id": get_row_id,
        "format_integer": "{:,}".format,
    }
    return environment.get_template(name)
